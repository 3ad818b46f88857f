"""The interface that every splitter implements."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from fairad.data.manifest import Category
from fairad_schemas.digests import compute_text_digest
from fairad_schemas.metadata import SeenImage
from fairad_schemas.protocols import InspectionProtocol


@dataclass(frozen=True)
class Split:
    """Image paths by partition."""

    fit: list[str]
    validation: list[str]
    test: list[str]
    spare: list[str] = field(default_factory=list)
    """The fit images that a few-shot sample did not select."""
    folds: list[list[str]] | None = None
    """The fit images by cross-validation fold, where cross-fitting replaces the validation partition."""
    corrections: list[str] = field(default_factory=list)
    """The fit images that an update added. They are in no fold."""
    withheld: list[str] = field(default_factory=list)
    """The regression cases of an updated model, and the other images of their groups."""

    @property
    def held_out(self) -> list[str]:
        """The images whose scores set the threshold."""
        if self.folds is None:
            return self.validation
        corrections = set(self.corrections)
        return [path for path in self.fit if path not in corrections]

    @property
    def partitions(self) -> dict[str, list[str]]:
        return {"fit": self.fit, "validation": self.validation, "test": self.test}

    @property
    def digests(self) -> dict[str, str]:
        return {f"{name}_digest": compute_text_digest("\n".join(paths)) for name, paths in self.partitions.items()}


@dataclass(frozen=True)
class SplitInput:
    category: Category
    groups: Mapping[str, str]
    """The group id of each path. A splitter must keep a group within one partition."""
    pixel_hashes: Mapping[str, str]
    """The SHA-256 of the decoded pixels of each path."""
    protocol: InspectionProtocol
    reference_images: frozenset[SeenImage] = frozenset()
    """A stored model's images, with the groups that they share with near-duplicates in `category`."""


@dataclass(frozen=True)
class SplitResult:
    split: Split
    protocol: InspectionProtocol
    """The input protocol with the parameters that identify this split, which determine the protocol's name."""
    leaks: dict[str, str] = field(default_factory=dict)
    """The paths that are in no partition, each mapped to an image that it would leak into."""
    seen_images: tuple[SeenImage, ...] = ()
    """The images that the test partition must not overlap, for a stored model."""
    updated_run_id: str | None = None
    """The run whose images this split extends."""


class Splitter(Protocol):
    @property
    def required_checks(self) -> tuple[str, ...]:
        """The ids of the gate checks that verify this split, in addition to those that apply to every run."""

    def split(self, data: SplitInput) -> SplitResult:
        """Assign the images to partitions. The result must depend on `data` and the splitter's fields alone."""


def list_group_members(paths: Iterable[str], groups: Mapping[str, str]) -> list[list[str]]:
    """Return the sorted paths of each group, in the order of each group's first path."""
    members = defaultdict(list)
    for path in sorted(paths):
        members[groups[path]].append(path)
    return list(members.values())
