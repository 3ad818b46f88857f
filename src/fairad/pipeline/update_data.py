"""Assemble the images of an update: those of the model, the regression cases of its name, and the new ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fairad.data.hashed_manifest import build_hashed_manifest
from fairad.data.manifest import Category, Sample
from fairad.data.splitters.update import ADDED_PATH_PREFIX
from fairad.pipeline.dataset_origin import DatasetOrigin, find_unchanged_samples
from fairad.pipeline.decoding import DecodeOptions, decode_images
from fairad.pipeline.training_overlap import TRAINING_PARTITIONS
from fairad_schemas.errors import InputError, RunError, format_truncated_list, pluralize_count, raise_if_errors
from fairad_schemas.protocols import InspectionProtocol
from fairad_warehouse.model_registry import list_versions
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.store import Warehouse

_MISSING_FILE = Path()
_PATH_DIGEST_LENGTH = 8


@dataclass(frozen=True)
class _Image:
    sample: Sample
    pixel_sha256: str


@dataclass(frozen=True)
class UpdateData:
    category: Category
    """All images of the next version."""
    added_paths: frozenset[str]
    """The images that the model does not have, or has with the other label."""
    relocated_paths: frozenset[str]
    """The model's images whose files were lost, and are in the new data."""
    messages: list[str]

    @property
    def needs_audit(self) -> bool:
        """Unless the user has grouped both sides, only the audit can tell whether a new image shows a known part."""
        paths = {sample.path for sample in self.category.samples}
        grouped_sides = {
            sample.path in self.added_paths
            for sample in self.category.samples
            if sample.group and sample.group not in paths  # the audit names a group after one of its images
        }
        return bool(self.added_paths) and len(grouped_sides) < 2


def assemble_update_data(run: StoredRun, name: str, new_category: Category, warehouse: Warehouse) -> UpdateData:
    """Merge `new_category` into the images of `run`. Images are matched by their pixels, and the newest label wins.

    Raises:
        InputError: A new image is invalid or has both labels, or the file of a known image is missing or changed.
    """
    model_images = _read_run_images(run, TRAINING_PARTITIONS)
    images = _merge_images(model_images, _read_regression_cases(name, warehouse))
    known_labels = {image.pixel_sha256: image.sample.is_anomaly for image in images}
    new_images = _decode_new_images(new_category)
    missing_paths = {image.sample.path for image in images if image.sample.file == _MISSING_FILE}
    images = _merge_images(images, _rename_new_images(new_images, images))
    _require_files(images, run)

    samples = [image.sample for image in images]
    model_keys = {_get_key(image) for image in model_images}
    added_paths = frozenset(image.sample.path for image in images if _get_key(image) not in model_keys)
    metadata = run.require_metadata()
    dataset = run.read_table("runs")["dataset"][0].as_py()
    category = Category(metadata.identity.category, dataset, new_category.layout, new_category.directory, samples)
    relocated_paths = frozenset(missing_paths.intersection(sample.path for sample in samples))
    return UpdateData(category, added_paths, relocated_paths, _describe_known_images(new_images, known_labels))


def _get_key(image: _Image) -> tuple[str, bool]:
    return image.pixel_sha256, image.sample.is_anomaly


def _read_run_images(run: StoredRun, partitions: Sequence[str]) -> list[_Image]:
    files = {sample.path: sample.file for sample in find_unchanged_samples(run, partitions)}
    groups = {row["path"]: row["given_group"] for row in run.read_table("dataset_images").to_pylist()}
    images = []
    for row in run.read_table("split_manifest").to_pylist():
        if row["partition"] in partitions:
            path = row["path"]
            file = files.get(path, _MISSING_FILE)
            sample = Sample(path, file, row["is_anomaly"], defect_type=row["defect_type"], group=groups[path])
            images.append(_Image(sample, row["pixel_sha256"]))
    return images


def _read_regression_cases(name: str, warehouse: Warehouse) -> list[_Image]:
    """Return those of the name's latest intact update, so that they survive a rollback and a new `fit`."""
    for version in reversed(list_versions(warehouse, name)):
        with suppress(InputError, RunError):  # a corrupt or deleted run, which the gate reports until it is retired
            run = warehouse.find_run(version.run_id)
            if "updated_run" in run.require_metadata().identity.evidence:
                run.verify_files(["split_manifest.parquet", "dataset_images.parquet"])
                return [image for image in _read_run_images(run, ["withheld"]) if image.sample.is_anomaly]
    return []


def _decode_new_images(category: Category) -> list[_Image]:
    decoded_images = decode_images(build_hashed_manifest(category), DecodeOptions(InspectionProtocol(image_only=True)))
    images = [
        _Image(sample, metadata.pixel_sha256)
        for sample, (metadata, _) in zip(category.samples, decoded_images, strict=True)
    ]
    normal_paths = {image.pixel_sha256: image.sample.path for image in images if not image.sample.is_anomaly}
    errors = [
        f"{image.sample.path} is defective, and its copy {normal_paths[image.pixel_sha256]} is good. Remove one."
        for image in images
        if image.sample.is_anomaly and image.pixel_sha256 in normal_paths
    ]
    raise_if_errors(category.name, errors)
    return images


def _rename_new_images(new_images: Sequence[_Image], known_images: Iterable[_Image]) -> list[_Image]:
    """Give each distinct image its path in the next version. A group that is named after an image follows it."""
    paths_by_key = {_get_key(image): image.sample.path for image in known_images}
    new_paths = {}
    for image in new_images:
        # With the hash, since operators' directories are emptied and their file names are used again.
        path = f"{ADDED_PATH_PREFIX}{image.pixel_sha256[:_PATH_DIGEST_LENGTH]}/{image.sample.path.lstrip('/')}"
        new_paths[image.sample.path] = paths_by_key.setdefault(_get_key(image), path)
    renamed_images: dict[str, _Image] = {}
    for image in new_images:
        sample = image.sample
        group = sample.group and new_paths.get(sample.group, sample.group)
        sample = replace(sample, path=new_paths[sample.path], split=None, masks=(), group=group)
        renamed_images.setdefault(sample.path, replace(image, sample=sample))
    return list(renamed_images.values())


def _merge_images(known_images: Sequence[_Image], newer_images: Sequence[_Image]) -> list[_Image]:
    """A newer image replaces the known ones with the other label. To one with its label it only adds what it lacks."""
    newer_by_hash = {image.pixel_sha256: image.sample for image in newer_images}
    known_keys = set(map(_get_key, known_images))
    known_groups = {image.pixel_sha256: image.sample.group for image in known_images}
    images = [
        replace(image, sample=replace(image.sample, group=image.sample.group or known_groups.get(image.pixel_sha256)))
        for image in newer_images
        if _get_key(image) not in known_keys
    ]
    for image in known_images:
        sample = image.sample
        newer = newer_by_hash.get(image.pixel_sha256, sample)
        if newer.is_anomaly == sample.is_anomaly:
            file = newer.file if sample.file == _MISSING_FILE else sample.file
            images.append(replace(image, sample=replace(sample, file=file, group=sample.group or newer.group)))
    return images


def _require_files(images: Iterable[_Image], run: StoredRun) -> None:
    missing_paths = sorted(image.sample.path for image in images if image.sample.file == _MISSING_FILE)
    if missing_paths:
        raise InputError(
            f"An update needs all of the model's images, and {len(missing_paths):,} are missing or have changed: "
            f"{format_truncated_list(missing_paths)}. Restore them in {DatasetOrigin.from_run(run).source.data}, or "
            "add them to DATA, which is searched by content. To drop them, start again with `fairad fit --name`."
        )


def _describe_known_images(new_images: Iterable[_Image], known_labels: dict[str, bool]) -> list[str]:
    paths_by_change = defaultdict(list)
    for image in new_images:
        paths_by_change[known_labels.get(image.pixel_sha256), image.sample.is_anomaly].append(image.sample.path)
    messages = []
    if known_count := len(paths_by_change[False, False]) + len(paths_by_change[True, True]):
        messages.append(f"The model already has {pluralize_count(known_count, 'image')}, with the same label.")
    if paths := paths_by_change[False, True]:
        messages.append(f"Now defective, so no longer trained on: {format_truncated_list(paths)}.")
    if paths := paths_by_change[True, False]:
        messages.append(f"Now good, so no longer regression cases: {format_truncated_list(paths)}.")
    return messages
