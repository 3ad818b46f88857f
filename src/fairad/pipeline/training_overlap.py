"""Find the images that a stored model has seen, and their near-duplicates in new data."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from fairad.data.hashed_manifest import HashedManifest, build_hashed_manifest
from fairad.data.manifest import Sample
from fairad.leakage.near_duplicate_groups import apply_near_duplicate_groups
from fairad.leakage.repeated_frames import Thumbnail, load_thumbnails, read_thumbnail, save_thumbnails
from fairad.pipeline.dataset_origin import find_unchanged_samples, read_content_hashes
from fairad.pipeline.prepared_category import ImageProvider
from fairad.runtime.threads import map_in_threads
from fairad_schemas.metadata import SeenImage
from fairad_schemas.protocols import InspectionProtocol
from fairad_warehouse.reader import StoredFit, StoredRun
from fairad_warehouse.store import Warehouse

TRAINING_PARTITIONS = ("fit", "validation", "withheld")
"""The images that a model has seen. An update keeps all those of its predecessor."""
_REFERENCE_PATH_PREFIX = "(seen)/"
_THUMBNAILS_FILE_NAME = "thumbnails.npz"


def read_seen_images(run: StoredRun, partitions: Collection[str]) -> set[SeenImage]:
    """Return the pixel hash and the user-defined group of each image in these partitions of `run`."""
    groups = {row["path"]: row["given_group"] for row in run.read_table("dataset_images").to_pylist()}
    # An audit names a group after one of its images, and that name is meaningless in another dataset.
    user_groups = {path: group for path, group in groups.items() if group not in groups}
    return {
        SeenImage(pixel_sha256=row["pixel_sha256"], given_group=user_groups.get(row["path"]))
        for row in run.read_table("split_manifest").to_pylist()
        if row["partition"] in partitions
    }


def find_training_images(run: StoredRun) -> dict[Sample, str]:
    """Return the pixel hash of each seen image of `run` whose file is unchanged."""
    pixel_hashes = {row["path"]: row["pixel_sha256"] for row in run.read_table("split_manifest").to_pylist()}
    return {
        Sample(_REFERENCE_PATH_PREFIX + sample.path, sample.file, is_anomaly=False): pixel_hashes[sample.path]
        for sample in find_unchanged_samples(run, TRAINING_PARTITIONS)
    }


def write_training_thumbnails(fit_directory: Path, image_provider: ImageProvider) -> None:
    """Store what `test` needs to recognize the fit and validation images once their files are gone."""
    split = image_provider.data.split
    cache = image_provider.populate_cache()
    files = [cache.get_thumbnail_file(path) for path in (*split.fit, *split.validation)]
    save_thumbnails(fit_directory / _THUMBNAILS_FILE_NAME, [load_thumbnails(file)[0] for file in files])


def load_training_thumbnails(run: StoredRun, fit: StoredFit, warehouse: Warehouse) -> list[Thumbnail] | None:
    """Return the thumbnails of all images that the model has seen, or None if they are not available.

    An export has none, since they show the user's parts. Then the warehouse's fit or the image files supply them.
    """
    thumbnails: list[Thumbnail] = []
    partitions: Collection[str] = TRAINING_PARTITIONS
    for candidate in (fit, warehouse.get_fit(fit.id)):
        file = candidate.directory / _THUMBNAILS_FILE_NAME
        if candidate.metadata and file.exists():
            candidate.verify_files([file.name])
            thumbnails = load_thumbnails(file)
            partitions = ["withheld"]  # they are no part of the fit
            break
    samples = find_unchanged_samples(run, partitions)
    if len(samples) < len(read_content_hashes(run, partitions)):
        return None
    label = "Reading training images"
    return thumbnails + map_in_threads(lambda sample: read_thumbnail(sample.file, sample.path), samples, label)


def group_near_duplicates(
    manifest: HashedManifest,
    reference_images: Mapping[Sample, str],
    protocol: InspectionProtocol,
    warehouse: Warehouse,
    frame_groups: Mapping[str, int] | None,
) -> tuple[HashedManifest, frozenset[SeenImage]]:
    """Audit `manifest` together with `reference_images`, which maps samples to pixel hashes and may be empty.

    `frame_groups` are those of a search among the images of `manifest` alone, if there was one.

    Returns:
        The manifest with the audit's groups, and the reference images with theirs.
    """
    category = manifest.category
    combined = manifest
    if reference_images:
        combined = build_hashed_manifest(replace(category, samples=[*category.samples, *reference_images]))
    combined = apply_near_duplicate_groups(combined, protocol, warehouse, None if reference_images else frame_groups)
    reference_hashes = {sample.path: pixel_sha256 for sample, pixel_sha256 in reference_images.items()}
    seen_images = frozenset(
        SeenImage(pixel_sha256=reference_hashes[image.path], given_group=image.given_group)
        for image in combined.images
        if image.path in reference_hashes
    )
    samples = [sample for sample in combined.category.samples if sample.path not in reference_hashes]
    images = [image for image in combined.images if image.path not in reference_hashes]
    return HashedManifest(replace(category, samples=samples), images), seen_images
