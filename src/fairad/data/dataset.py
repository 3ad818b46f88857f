"""Detect a dataset's layout, read its categories, and resolve its splits so that no anomaly is used for training."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from fairad.data.filesystem import (
    UNSUPPORTED_FILE_REASON,
    FileEntry,
    collect_broken_file_issues,
    require_existing_path,
    to_absolute_path,
    walk_directory,
)
from fairad.data.label_overrides import OVERRIDE_NAMES, LabelOverrides
from fairad.data.layouts.directory_layout import read_directory_layout
from fairad.data.layouts.directory_tree import MAX_ILLUSTRATION_COUNT, DirectoryTree, find_category_directories
from fairad.data.layouts.filename_labels import collect_filename_label_issues
from fairad.data.layouts.parquet_images import has_embedded_images
from fairad.data.layouts.real_iad import create_real_iad_readers, is_real_iad_directory
from fairad.data.layouts.table_layout import (
    VISA_TABLE_PATH,
    create_embedded_image_readers,
    create_table_readers,
    create_visa_readers,
)
from fairad.data.manifest import TEST_SET_REASON, Category, CategoryReaders, PredefinedSplit, Sample, normalize_unicode
from fairad.data.tables import TABLE_SUFFIXES, find_table_file
from fairad.data.validation_data import find_test_files, resolve_validation_splits
from fairad.runtime.arguments import PathLike, ensure_list
from fairad_schemas.errors import InputError, ValidationIssue, format_suggestion, pluralize_count, raise_if_errors

NO_TEST_SET_NOTE_PREFIX = "There is no test set"

_LAYOUTS = ("folders", "table", "visa", "realiad")
_LEGACY_FOLDERS_ALIASES = ("mvtec", "mpdd", "btad", "loco", "mvtec2", "mvtec3d")
"""Earlier releases accepted these for the layout `folders`, so the context of a stored run may contain one."""


@dataclass(frozen=True)
class Dataset:
    categories: list[Category]
    """The requested categories."""
    all_category_names: list[str]


@dataclass(frozen=True)
class DataSource:
    """A dataset's path, with the options for reading it."""

    data: PathLike
    categories: str | Sequence[str] = ()
    layout: str | None = None
    good: str | Sequence[str] = ()
    bad: str | Sequence[str] = ()
    skip: str | Sequence[str] = ()
    skips_test_set: bool = False
    """Whether to read only the training and validation images, for `--evaluate-on validation`."""

    @classmethod
    def from_context(cls, context: Mapping[str, Any], category: str) -> Self:
        layout = context.get("layout")
        if layout in _LEGACY_FOLDERS_ALIASES:
            layout = "folders"
        patterns: dict[str, tuple[str, ...]] = {name: tuple(context.get(name, ())) for name in OVERRIDE_NAMES}
        skips_test_set = bool(context.get("skips_test_set"))
        return cls(context.get("data") or os.devnull, category, layout, **patterns, skips_test_set=skips_test_set)

    def to_context(self) -> dict[str, Any]:
        """Return the JSON values that a run stores in order to read the same data again."""
        data = str(to_absolute_path(Path(self.data)))
        return {"data": data, "layout": self.layout, "skips_test_set": self.skips_test_set, **self._get_patterns()}

    def load_dataset(self) -> Dataset:
        data = to_absolute_path(Path(self.data))
        overrides = LabelOverrides(data, **self._get_patterns(), skips_test_set=self.skips_test_set)
        return read_dataset(data, ensure_list(self.categories), self.layout, overrides)

    def _get_patterns(self) -> dict[str, list[str]]:
        return {name: list(map(str, ensure_list(getattr(self, name)))) for name in OVERRIDE_NAMES}


def read_dataset(
    data: Path, category_names: Sequence[str] = (), layout: str | None = None, overrides: LabelOverrides | None = None
) -> Dataset:
    """Read the named categories (default: all) from a dataset root, a category directory or a table."""
    if layout is not None and layout not in _LAYOUTS:
        raise InputError(f"--layout must be one of {', '.join(_LAYOUTS)}, got '{layout}'.")
    data = to_absolute_path(data)
    require_existing_path(data)
    overrides = overrides or LabelOverrides(data)
    readers = _create_readers(data, layout, overrides)
    if not readers:
        raise InputError(f"{data} contains no dataset in the layout {layout}.")

    requested_names = list(dict.fromkeys(map(normalize_unicode, category_names))) or list(readers)
    errors = [
        f"{data} has no '{name}'. {format_suggestion(name, readers)}" for name in requested_names if name not in readers
    ]
    raise_if_errors("--category", errors)
    resolve_splits = resolve_validation_splits if overrides.skips_test_set else resolve_predefined_splits
    categories = []
    for name in requested_names:
        category = resolve_splits(readers[name]())
        category = replace(category, problems=[*category.problems, *collect_filename_label_issues(category)])
        categories.append(_add_duplicate_path_issues(category))
    if len(requested_names) == len(readers):  # otherwise a pattern may apply to a category that was not read
        overrides.require_all_patterns_matched(data)
    return Dataset(categories, list(readers))


def resolve_predefined_splits(category: Category) -> Category:
    """Return the category with splits that a splitter can use: anomalous images are only ever test images."""
    splits = {sample.split for sample in category.samples}
    if splits <= {None}:
        return category
    if "test" in splits:
        return _resolve_splits_with_test_set(category)
    return _resolve_splits_without_test_set(category)


def _resolve_splits_with_test_set(category: Category) -> Category:
    has_training_split = any(sample.split == "train" for sample in category.samples)
    samples = []
    issues = list(category.problems)
    exclusion_reasons = {}
    for sample in category.samples:
        if sample.is_anomaly and sample.split in ("train", "validation"):
            exclusion_reasons[sample.path] = f"a defect among the {sample.split} images, beside a test set"
        elif sample.split:
            samples.append(sample)
        elif sample.is_anomaly:
            samples.append(replace(sample, split="test"))
        elif not has_training_split:
            samples.append(replace(sample, split="train"))
        else:
            hint = "Move such images to train or test, or exclude them with --skip."
            issues.append(ValidationIssue(sample.path, "has no split, though other images have", hint))
            samples.append(sample)
    return replace(category, samples=samples, problems=issues).exclude_samples(exclusion_reasons)


def _resolve_splits_without_test_set(category: Category) -> Category:
    """Use the validation split as the test set if it has normal images. Otherwise the splitter samples one."""
    normal_splits = {sample.split for sample in category.samples if not sample.is_anomaly}
    is_validation_tested = "validation" in normal_splits and len(normal_splits) > 1

    def get_split(sample: Sample) -> PredefinedSplit | None:
        if not is_validation_tested:
            return None
        return "test" if sample.is_anomaly or sample.split == "validation" else "train"

    anomalous_images = pluralize_count(sum(sample.is_anomaly for sample in category.samples), "defective image")
    normal_images = "the good validation images" if is_validation_tested else "a seeded sample of the good ones"
    note = (
        f"{NO_TEST_SET_NOTE_PREFIX}, so the {anomalous_images} are tested, with {normal_images}. "
        "No defect is used for training."
    )
    samples = [replace(sample, split=get_split(sample)) for sample in category.samples]
    return replace(category, samples=samples, notes=[*category.notes, note])


def _create_readers(data: Path, layout: str | None, overrides: LabelOverrides) -> CategoryReaders:
    if data.is_file():
        if data.suffix.casefold() not in TABLE_SUFFIXES:
            raise InputError(f"{data} is neither a directory nor a table ({', '.join(TABLE_SUFFIXES)}).")
        if has_embedded_images(data):
            return create_embedded_image_readers(data, [data], overrides)
        return create_table_readers(data, overrides, scan_table_directory=False)

    layouts = _LAYOUTS if layout is None else (layout,)
    table_file = find_table_file(data) if "table" in layouts else None
    if table_file and has_embedded_images(table_file):
        return create_embedded_image_readers(data, [table_file], overrides)
    if table_file:
        return create_table_readers(table_file, overrides, scan_table_directory=True)
    if "visa" in layouts and (data / VISA_TABLE_PATH).is_file():
        return create_visa_readers(data, overrides)
    if "realiad" in layouts and is_real_iad_directory(data):
        return create_real_iad_readers(data, overrides)
    # `data` may be one category of VisA or Real-IAD, whose index files are in the dataset root.
    if "visa" in layouts and (data.parent / VISA_TABLE_PATH).is_file() and (data / "Data").is_dir():
        return _select_reader(create_visa_readers(data.parent, overrides), data)
    if "realiad" in layouts and is_real_iad_directory(data.parent):
        return _select_reader(create_real_iad_readers(data.parent, overrides), data)
    test_files = find_test_files(data) if overrides.skips_test_set else set()
    files = walk_directory(
        data, overrides, get_exclusion_reason=lambda path: TEST_SET_REASON if path in test_files else ""
    )
    if "table" in layouts and (parquet_files := _find_embedded_image_files(files)):
        return create_embedded_image_readers(data, parquet_files, overrides)
    if "folders" in layouts:
        return _create_directory_readers(data, files, overrides)
    return {}


def _find_embedded_image_files(files: Sequence[FileEntry]) -> list[Path]:
    """Return the Parquet files with embedded images, unless the directory has more image files than illustrations."""
    if sum(file.file_type == "image" for file in files) > MAX_ILLUSTRATION_COUNT:
        return []
    candidates = (file for file in files if file.file_type == "text" or file.reason == UNSUPPORTED_FILE_REASON)
    return list(filter(has_embedded_images, (Path(file.filesystem_path) for file in candidates)))


def _select_reader(readers: CategoryReaders, category_directory: Path) -> CategoryReaders:
    name = normalize_unicode(category_directory.name)
    return {name: readers[name]} if name in readers else {}


def _create_directory_readers(data: Path, files: Sequence[FileEntry], overrides: LabelOverrides) -> CategoryReaders:
    tree = DirectoryTree(files, overrides)
    category_directories = find_category_directories(files, tree)
    if not category_directories:
        raise_if_errors(str(data), collect_broken_file_issues(files))
        raise InputError(
            f"{data} contains {pluralize_count(len(files), 'file')} and no usable image. Expected directories such as "
            "train/good and test/<defect>, or good and bad, or a table with the columns image and label."
        )
    name_counts = Counter(entry.directory[-1:] for entry in category_directories)
    readers: CategoryReaders = {}
    for entry in category_directories:
        directory = data.joinpath(*entry.directory)
        is_name_unique = name_counts[entry.directory[-1:]] == 1
        name = normalize_unicode(directory.name) if is_name_unique else "/".join(entry.directory)
        empty_category = Category(name, normalize_unicode(directory.parent.name), "folders", directory)
        readers[name] = partial(read_directory_layout, empty_category, entry, tree, overrides)
    return readers


def _add_duplicate_path_issues(category: Category) -> Category:
    path_counts = Counter(entry.path for entry in category.build_ledger())
    issues = [
        ValidationIssue(path, f"is listed {count} times", "Keep one.")
        for path, count in path_counts.items()
        if count > 1
    ]
    return replace(category, problems=[*category.problems, *issues])
