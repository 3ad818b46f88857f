"""Read a dataset for `--evaluate-on validation`: identify the test set by names alone, and exclude it unopened."""

from dataclasses import replace
from pathlib import Path

from fairad.data.directory_names import contains_mask_directory, parse_directory_name, tokenize_name
from fairad.data.filesystem import FileEntry, walk_directory
from fairad.data.images import IMAGE_SUFFIXES
from fairad.data.label_overrides import PathComponents
from fairad.data.layouts.directory_labels import infer_split
from fairad.data.layouts.filename_matching import ImageNameIndex, has_mask_filename
from fairad.data.manifest import TEST_SET_REASON, Category, PredefinedSplit
from fairad_schemas.errors import InputError, ValidationIssue

_SPLIT_HINT = (
    "Next to train and test, put normal images in val/good, anomalous ones in val/<defect>, and their masks in "
    "ground_truth/val/<defect>. Or write a table with `fairad scan DATA --out images.csv`, set its column split to "
    "train, validation or test, and pass it as DATA. Use parts that are in no other split."
)


def find_test_files(root: Path) -> set[PathComponents]:
    """Return the files in test directories, and the masks and annotations of those images. No file is opened."""
    files = walk_directory(root, get_exclusion_reason=lambda _: TEST_SET_REASON)
    images = [file for file in files if _get_split(file) and _is_image(file) and not has_mask_filename(file)]
    name_index = ImageNameIndex(images, priority_key=_get_mask_priority)

    def is_test_file(file: FileEntry) -> bool:
        if split := _get_split(file):
            return split == "test"
        if _is_image(file) and not has_mask_filename(file) and not contains_mask_directory(file.directories):
            return False
        if matches := name_index.find_images_for_mask(file):
            return all(_get_split(image) == "test" for image in matches)
        # A file for a whole split, such as `instances_test.json` or `test-00000-of-00001.parquet`.
        splits = {parse_directory_name(token).split for token in tokenize_name(file.stem)}
        return not _is_image(file) and splits - {None} == {"test"}

    return {file.path_components for file in files if is_test_file(file)}


def resolve_validation_splits(category: Category) -> Category:
    """Return the category with only its normal training images and its validation images.

    Raises:
        InputError: It lacks a labeled validation set, or a test set.
    """
    reasons = {sample.path: TEST_SET_REASON for sample in category.samples if sample.split == "test"}
    for sample in category.samples:
        if sample.is_anomaly and sample.split == "train":
            reasons[sample.path] = "a defect among the train images, beside a test set"
    category = category.exclude_samples(reasons)
    if not category.problems:  # otherwise labels may be missing, and decoding reports why
        _require_splits(category)
    issues = [
        ValidationIssue(sample.path, "has no split", "Move such images to train, val or test, or pass them to --skip.")
        for sample in category.samples
        if sample.split is None
    ]
    return replace(category, problems=[*category.problems, *issues])


def _require_splits(category: Category) -> None:
    subject = f"--evaluate-on=validation: {category.name}"
    labels = [sample.is_anomaly for sample in category.samples if sample.split == "validation"]
    if len(set(labels)) < 2:
        raise InputError(
            f"{subject} needs normal and anomalous validation images, and has {labels.count(False):,} and "
            f"{labels.count(True):,}.\n{_SPLIT_HINT}"
        )
    if not any(entry.reason == TEST_SET_REASON for entry in category.other_files):
        raise InputError(
            f"{subject} has no test set, so `fairad run` uses its validation images as the test set.\n{_SPLIT_HINT}"
        )


def _is_image(file: FileEntry) -> bool:
    return file.suffix.casefold() in IMAGE_SUFFIXES


def _get_split(file: FileEntry) -> PredefinedSplit | None:
    """The innermost name decides, since a directory above the category may have any name."""
    return infer_split(file.directories[::-1])


def _get_mask_priority(image: FileEntry) -> int:
    """As in the directory layout, a mask belongs to an anomalous image first, and then to a test image."""
    is_normal = any(parse_directory_name(name).label == "good" for name in image.directories)
    return 2 * is_normal + (_get_split(image) != "test")
