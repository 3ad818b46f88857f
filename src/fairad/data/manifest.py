"""The layout-independent description of a category: its samples, and a ledger with the role of every file."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from fairad_schemas.errors import ValidationIssue, format_truncated_list, pluralize_count

PredefinedSplit = Literal["train", "validation", "test"]
FileRole = Literal["good", "defective", "mask", "annotation", "set aside"]

# Roles and reasons are stored in the table `ledger`.
SKIPPED_REASON = "--skip"
LISTED_REASON = "listed"
TEST_SET_REASON = "in the test set, which is not opened"
EXCLUDED_IMAGE_MASK_REASON = "belongs to a photo that is set aside"
STRAY_COPY_REASON = "a stray copy"
"""In the ledger, it is followed by the path of the original."""

_MAX_LISTED_DEFECT_TYPE_COUNT = 12
_MAX_LISTED_FILE_COUNT = 3
_MAX_LISTED_DIRECTORY_COUNT = 10


@dataclass(frozen=True)
class Sample:
    path: str
    """The image's key in every table: a machine-independent POSIX path relative to the category directory."""
    file: Path
    is_anomaly: bool
    split: PredefinedSplit | None = None
    defect_type: str | None = None
    masks: tuple[Path, ...] = ()
    """Mask images or annotation files. The ground truth is their union."""
    group: str | None = None

    @property
    def role(self) -> FileRole:
        return "defective" if self.is_anomaly else "good"


@dataclass(frozen=True)
class LedgerEntry:
    """The role of one file, and the reason for it."""

    path: str
    role: FileRole
    reason: str
    image: str | None = None
    """For a mask or annotation of exactly one image, that image's path."""


@dataclass
class AnnotationCounts:
    """The numbers of shapes and whole-image labels in a category's annotation files."""

    read: int = 0
    matched: int = 0
    excluded: int = 0
    """Those of images that are skipped, or that belong to another category."""


@dataclass(frozen=True)
class Category:
    name: str
    dataset: str
    layout: str
    directory: Path
    """The base directory of sample and ledger paths."""
    samples: list[Sample] = field(default_factory=list)
    """Sorted by path."""
    other_files: list[LedgerEntry] = field(default_factory=list)
    """The ledger entries of all files that are not samples."""
    label_reasons: dict[str, str] = field(default_factory=dict)
    """The ledger reason of each sample, by path."""
    problems: list[ValidationIssue] = field(default_factory=list)
    """Layout errors. They are deferred, so that they are reported together with decoding errors."""
    unlabeled_samples: list[Sample] = field(default_factory=list)
    """Images whose label could not be inferred. Each is covered by an entry of `problems`."""
    notes: list[str] = field(default_factory=list)
    normal_classes: frozenset[str] = frozenset()
    """Annotation classes that are not defects."""
    annotation_counts: AnnotationCounts | None = None
    """None for a layout whose index file assigns the annotation files."""

    def __post_init__(self) -> None:
        self.samples.sort(key=lambda sample: sample.path)

    @property
    def has_masks(self) -> bool:
        return any(sample.masks for sample in self.samples) or any(entry.role == "mask" for entry in self.other_files)

    def exclude_samples(self, reasons: Mapping[str, str]) -> Self:
        """Return a copy without the samples in `reasons` (ledger reasons by path), and without their masks."""
        other_files = [
            LedgerEntry(entry.path, "set aside", EXCLUDED_IMAGE_MASK_REASON) if entry.image in reasons else entry
            for entry in self.other_files
        ]
        other_files += [LedgerEntry(path, "set aside", reason) for path, reason in reasons.items()]
        samples = [sample for sample in self.samples if sample.path not in reasons]
        return replace(self, samples=samples, other_files=other_files)

    def build_ledger(self) -> list[LedgerEntry]:
        sample_entries = [
            LedgerEntry(sample.path, sample.role, self.label_reasons.get(sample.path, LISTED_REASON))
            for sample in self.samples
        ]
        return sorted([*sample_entries, *self.other_files], key=lambda entry: entry.path)


CategoryReaders = dict[str, Callable[[], Category]]
"""A lazy reader for each category name."""


def normalize_unicode(name: str) -> str:
    """Return valid NFC text: macOS stores decomposed accents, and old archives have names that are not UTF-8."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def summarize_category(category: Category) -> list[str]:
    ledger = category.build_ledger()
    role_counts = Counter(entry.role for entry in ledger)
    if role_counts["defective"]:
        counts = [f"{role_counts['good']:,} good and {pluralize_count(role_counts['defective'], 'defective image')}"]
    else:
        counts = [pluralize_count(role_counts["good"], "good image")]
    counts += [pluralize_count(role_counts[role], role) for role in ("mask", "annotation") if role_counts[role]]
    lines = [f"{category.name}: {', '.join(counts)}."]

    defect_type_counts = Counter(sample.defect_type for sample in category.samples if sample.defect_type)
    if len(defect_type_counts) > 1:
        defect_types = [f"{name} {count:,}" for name, count in sorted(defect_type_counts.items())]
        lines.append(f"Defect types: {format_truncated_list(defect_types, _MAX_LISTED_DEFECT_TYPE_COUNT)}.")
    lines += summarize_ignored_files((entry.reason, entry.path) for entry in ledger if entry.role == "set aside")
    return lines + category.notes


def summarize_ignored_files(reasons_and_paths: Iterable[tuple[str, str]]) -> list[str]:
    """Return one line per reason."""
    paths_by_reason = defaultdict(list)
    for reason, path in reasons_and_paths:
        paths_by_reason[shorten_reason(reason)].append(path)
    lines = []
    for reason, paths in paths_by_reason.items():
        examples = format_truncated_list(paths, _MAX_LISTED_FILE_COUNT)
        lines.append(f"Set aside {pluralize_count(len(paths), 'file')} ({reason}): {examples}")
    return lines


def shorten_reason(reason: str) -> str:
    """Remove the path of the original from a stray copy's reason, so that files can be grouped by reason."""
    return STRAY_COPY_REASON if reason.startswith(STRAY_COPY_REASON) else reason


def format_unlabeled_hint(category: Category) -> str:
    """Return the hint for an error about unlabeled directories, which shows how the others were labeled."""
    if not category.unlabeled_samples:
        return ""
    hint = "For a directory with both labels, `fairad scan DATA --out images.csv` writes a table to fill in."
    counts = Counter((sample.path.rpartition("/")[0] or ".", sample.role) for sample in category.samples)
    if not counts:
        return hint
    directories = [f"{directory} ({count:,} {role})" for (directory, role), count in counts.items()]
    directory_list = format_truncated_list(directories, _MAX_LISTED_DIRECTORY_COUNT)
    return f"The other directories were read as: {directory_list}.\n{hint}"
