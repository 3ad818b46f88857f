"""Hash every file of a category, and derive the dataset version from the hashes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fairad.data.manifest import Category, Sample
from fairad.runtime.threads import map_in_threads
from fairad_schemas.digests import compute_rows_digest, compute_text_digest
from fairad_warehouse.files import compute_file_sha256

UNREADABLE_FILE_HASH = ""


@dataclass(frozen=True)
class HashedImage:
    """A row of the table `dataset_images`."""

    path: str
    given_split: str | None
    is_anomaly: bool
    defect_type: str | None
    given_group: str | None
    content_sha256: str
    mask_sha256: str | None


@dataclass(frozen=True)
class HashedManifest:
    category: Category
    images: list[HashedImage]
    """In the order of `category.samples`."""

    @cached_property
    def version(self) -> str:
        return compute_rows_digest(vars(image).values() for image in self.images)

    def select_samples(self, paths: Collection[str]) -> HashedManifest:
        exclusion_reasons = {image.path: "not in the test set" for image in self.images if image.path not in paths}
        selected_images = [image for image in self.images if image.path in paths]
        return HashedManifest(self.category.exclude_samples(exclusion_reasons), selected_images)


def build_hashed_manifest(category: Category) -> HashedManifest:
    return HashedManifest(category, map_in_threads(_hash_sample, category.samples, f"Hashing {category.name}"))


def _hash_sample(sample: Sample) -> HashedImage:
    return HashedImage(
        path=sample.path,
        given_split=sample.split,
        is_anomaly=sample.is_anomaly,
        defect_type=sample.defect_type,
        given_group=sample.group,
        content_sha256=_hash_file(sample.file),
        mask_sha256=_hash_masks(sample.masks),
    )


def _hash_masks(files: Sequence[Path]) -> str | None:
    hashes = [_hash_file(file) for file in files]
    if len(hashes) > 1:
        return compute_text_digest("\n".join(hashes))
    if not hashes or hashes[0] == UNREADABLE_FILE_HASH:
        return None
    return hashes[0]


def _hash_file(file: Path) -> str:
    try:
        return compute_file_sha256(file)
    except OSError:
        return UNREADABLE_FILE_HASH  # decoding fails too, and reports this file together with all other invalid ones
