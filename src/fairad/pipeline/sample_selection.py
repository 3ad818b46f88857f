"""Select the samples of a dataset that `fit` trains on, and those that `test` and `stress` evaluate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fairad.data.dataset import NO_TEST_SET_NOTE_PREFIX, DataSource
from fairad.data.hashed_manifest import HashedManifest, build_hashed_manifest
from fairad.data.layouts.label_issues import MISSING_LABEL
from fairad.data.manifest import Category
from fairad.pipeline.dataset_origin import DatasetOrigin, read_content_hashes
from fairad_schemas.errors import InputError, format_truncated_list
from fairad_warehouse.reader import StoredRun

_NOT_IN_TEST_SET_REASON = "not in the test set"


def label_unlabeled_as_normal(source: DataSource) -> DataSource:
    """Label all images as normal, if no image has a label and no directory name is ambiguous."""
    if source.good or source.bad:
        return source
    categories = source.load_dataset().categories
    causes = [issue.cause for category in categories for issue in category.problems]
    has_labels = any(category.samples for category in categories)
    if causes and not has_labels and all(cause == MISSING_LABEL.cause for cause in causes):
        return replace(source, good="**")
    return source


def select_training_samples(category: Category) -> Category:
    """Exclude anomalous images, test images, and all images that share a group with one."""
    excluded_groups = {sample.group for sample in category.samples if sample.is_anomaly or sample.split == "test"}
    reasons = {}
    for sample in category.samples:
        if sample.split == "test":
            reasons[sample.path] = "in the test set"
        elif sample.is_anomaly:
            reasons[sample.path] = "defective"
        elif sample.group is not None and sample.group in excluded_groups:
            reasons[sample.path] = "shows a part that is defective or in the test set"
    return _exclude_samples(category, reasons)


def select_model_category(categories: Sequence[Category], fit_category_name: str) -> Category:
    """Return the only category, or else the model's own."""
    matches = [category for category in categories if len(categories) == 1 or category.name == fit_category_name]
    if not matches:
        names = format_truncated_list([category.name for category in categories])
        raise InputError(
            f"The model was fitted on {fit_category_name}, and the data has {names}. Choose one with --category."
        )
    return _exclude_samples(matches[0], {})


def select_test_samples(categories: Sequence[Category], fit_category_name: str) -> Category:
    """Return the model's category without its predefined training and validation images."""
    category = select_model_category(categories, fit_category_name)
    excluded_paths = [sample.path for sample in category.samples if sample.split not in (None, "test")]
    return _exclude_samples(category, dict.fromkeys(excluded_paths, _NOT_IN_TEST_SET_REASON))


def select_stored_test_samples(run: StoredRun, origin: DatasetOrigin) -> HashedManifest:
    """Return the test images of `run` from `origin`. Raise `InputError` if one is missing or modified."""
    stored_hashes = read_content_hashes(run, ["test"])
    category = origin.load_category()
    if category is None:
        raise InputError(f"The data of run {run.id} is not at {origin.source.data}. Pass its location with --data.")
    excluded_paths = [sample.path for sample in category.samples if sample.path not in stored_hashes]
    manifest = build_hashed_manifest(_exclude_samples(category, dict.fromkeys(excluded_paths, _NOT_IN_TEST_SET_REASON)))
    hashes = {image.path: image.content_sha256 for image in manifest.images}
    changed_paths = [path for path, sha256 in stored_hashes.items() if hashes.get(path) != sha256]
    if changed_paths:
        raise InputError(
            f"These test images have changed or are missing since run {run.id}: {format_truncated_list(changed_paths)}."
        )
    return manifest


def _exclude_samples(category: Category, reasons: Mapping[str, str]) -> Category:
    """Also drops the note about a sampled test set, since these commands sample none."""
    notes = [note for note in category.notes if not note.startswith(NO_TEST_SET_NOTE_PREFIX)]
    return replace(category.exclude_samples(reasons), notes=notes)
