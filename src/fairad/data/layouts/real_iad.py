"""Read Real-IAD, which has one JSON index per category and five views per group."""

from functools import partial
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, ValidationError

from fairad.data.label_overrides import LabelOverrides
from fairad.data.layouts.ledger import record_mask_files, record_unlisted_files
from fairad.data.manifest import (
    SKIPPED_REASON,
    Category,
    CategoryReaders,
    LedgerEntry,
    PredefinedSplit,
    Sample,
    normalize_unicode,
)
from fairad_schemas.errors import InputError

_INDEX_DIRECTORY_NAME = "realiad_jsons"
_RESOLUTION_DIRECTORY_NAMES = ("realiad_1024", "realiad_512", "realiad_256", "realiad_raw")


class _View(BaseModel):
    image_path: str
    anomaly_class: str
    mask_path: str | None = None


class _CategoryIndex(BaseModel):
    train: list[_View]
    test: list[_View]


def is_real_iad_directory(directory: Path) -> bool:
    if (directory / _INDEX_DIRECTORY_NAME).is_dir():
        return True
    return directory.name in _RESOLUTION_DIRECTORY_NAMES and (directory.parent / _INDEX_DIRECTORY_NAME).is_dir()


def create_real_iad_readers(directory: Path, overrides: LabelOverrides) -> CategoryReaders:
    """`directory` is the dataset root, or one of its resolution directories."""
    if directory.name in _RESOLUTION_DIRECTORY_NAMES:
        root = directory.parent
        image_directory = directory
    else:
        root = directory
        image_directory = next((root / name for name in _RESOLUTION_DIRECTORY_NAMES if (root / name).is_dir()), root)
    index_directory = root / _INDEX_DIRECTORY_NAME
    if (index_directory / _INDEX_DIRECTORY_NAME).is_dir():
        index_directory /= _INDEX_DIRECTORY_NAME
    dataset_name = normalize_unicode(root.name)
    readers: CategoryReaders = {}
    for index_file in sorted(index_directory.glob("*.json")):
        category_directory = image_directory / index_file.stem
        if category_directory.is_dir():
            reader = partial(_read_category, index_file, category_directory, dataset_name, overrides)
            readers[normalize_unicode(index_file.stem)] = reader
    return readers


def _read_category(index_file: Path, directory: Path, dataset_name: str, overrides: LabelOverrides) -> Category:
    try:
        index = _CategoryIndex.model_validate_json(index_file.read_bytes())
    except ValidationError as error:
        raise InputError(f"{index_file} is not a Real-IAD index: {error.errors()[0]['msg']}.") from error
    all_samples = [_create_sample(view, "train", directory) for view in index.train]
    all_samples += [_create_sample(view, "test", directory) for view in index.test]
    skipped_paths = {
        sample.path
        for sample in all_samples
        if overrides.match_path_or_ancestor((directory.name, *sample.path.split("/"))) == "skip"
    }
    category = Category(
        name=normalize_unicode(index_file.stem),
        dataset=dataset_name,
        layout="realiad",
        directory=directory,
        samples=[sample for sample in all_samples if sample.path not in skipped_paths],
        other_files=[LedgerEntry(path, "set aside", SKIPPED_REASON) for path in skipped_paths],
    )
    record_mask_files(category, [(mask, sample.path) for sample in category.samples for mask in sample.masks])
    record_unlisted_files(category, [directory], recursive=True)
    return category


def _create_sample(view: _View, split: PredefinedSplit, directory: Path) -> Sample:
    """As in the official loader, a view without a mask is normal, even in an anomalous group."""
    masks = (directory / view.mask_path,) if view.mask_path and view.anomaly_class != "OK" else ()
    return Sample(
        path=normalize_unicode(view.image_path),
        file=directory / view.image_path,
        is_anomaly=bool(masks),
        split=split,
        defect_type=view.anomaly_class if masks else None,
        masks=masks,
        group=normalize_unicode(str(PurePosixPath(view.image_path).parent)),
    )
