"""Complete the ledger of a dataset whose images are listed in an index file, such as a table or Real-IAD's JSON."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path

from fairad.data.filesystem import compute_relative_path, walk_directory
from fairad.data.ground_truth import is_annotation_file
from fairad.data.label_overrides import PathComponents
from fairad.data.manifest import LISTED_REASON, Category, FileRole, LedgerEntry


def record_mask_files(category: Category, masks: Iterable[tuple[Path, str]]) -> None:
    """Add ledger entries for `masks`, which are pairs of a mask file and its image's path."""
    image_paths_by_mask = defaultdict(list)
    for mask_file, image_path in masks:
        image_paths_by_mask[compute_relative_path(category.directory, mask_file)].append(image_path)
    sample_paths = {sample.path for sample in category.samples}
    for mask_path, image_paths in image_paths_by_mask.items():
        if mask_path not in sample_paths:
            role: FileRole = "annotation" if is_annotation_file(Path(mask_path)) else "mask"
            image = image_paths[0] if len(image_paths) == 1 else None
            category.other_files.append(LedgerEntry(mask_path, role, LISTED_REASON, image))


def record_unlisted_files(
    category: Category, directories: Sequence[Path], recursive: bool, other_category_paths: Collection[str] = ()
) -> None:
    """Add ledger entries for the files in `directories` that neither this category nor another one lists."""
    recorded_paths = {
        *other_category_paths,
        *(entry.path for entry in category.build_ledger()),
        *(sample.path for sample in category.unlabeled_samples),
    }

    def get_exclusion_reason(prefix: str, path: PathComponents) -> str:
        """A listed file needs no classification, and may be a test image that must not be opened."""
        return LISTED_REASON if _join_path(prefix, path) in recorded_paths else ""

    for directory in filter(Path.is_dir, directories):
        prefix = compute_relative_path(category.directory, directory)
        for file in walk_directory(directory, None, recursive, partial(get_exclusion_reason, prefix)):
            path = _join_path(prefix, file.path_components)
            if path not in recorded_paths:
                recorded_paths.add(path)
                reason = "a picture that is not listed" if file.file_type == "image" else file.reason
                category.other_files.append(LedgerEntry(path, "set aside", reason))


def _join_path(prefix: str, path: PathComponents) -> str:
    return "/".join((prefix, *path)).removeprefix("./")
