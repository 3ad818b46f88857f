"""Index a dataset's directories, and find those that are categories."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fairad.data.annotations.formats import SIDECAR_SUFFIXES
from fairad.data.directory_names import BinaryLabel, infer_label_among, parse_directory_name
from fairad.data.filesystem import FileEntry
from fairad.data.label_overrides import LabelOverrides, PathComponents
from fairad.data.masks import classify_image_file

MAX_ILLUSTRATION_COUNT = 5
"""Up to this many images outside the labeled directories are treated as illustrations, and ignored."""

_MAX_DOCUMENTATION_IMAGE_COUNT = 2 * MAX_ILLUSTRATION_COUNT


class DirectoryTree:
    """The directories that contain images or possible sidecars at any depth. The root is the empty tuple."""

    def __init__(self, files: Sequence[FileEntry], overrides: LabelOverrides) -> None:
        self._overrides = overrides
        self._child_names: dict[PathComponents, set[str]] = defaultdict(set)
        self.images_by_directory: dict[PathComponents, list[FileEntry]] = defaultdict(list)
        """Includes the images in subdirectories."""
        for file in files:
            if file.file_type == "image":
                for depth in range(len(file.directories) + 1):
                    self.images_by_directory[file.directories[:depth]].append(file)
        sidecars = [file for file in files if file.file_type == "text" and file.suffix.casefold() in SIDECAR_SUFFIXES]
        for directory in {file.directories for file in (*self.images_by_directory[()], *sidecars)}:
            for depth, name in enumerate(directory):
                self._child_names[directory[:depth]].add(name)

        # These queries are mutually recursive, and are memoized per instance.
        self.list_image_subdirectories = cache(self._list_image_subdirectories)
        self.find_normal_subdirectory = cache(self._find_normal_subdirectory)
        self.has_normal_descendant = cache(self._has_normal_descendant)
        self.get_label = cache(self._get_label)
        self.is_category = cache(self._is_category)
        self.contains_category = cache(self._contains_category)

    def get_label_override(self, directory: PathComponents) -> BinaryLabel | None:
        override = self._overrides.match_path(directory)
        return None if override == "skip" else override

    def is_documentation(self, directory: PathComponents) -> bool:
        if not directory or not parse_directory_name(directory[-1]).is_documentation_directory:
            return False
        return len(self.images_by_directory[directory]) <= _MAX_DOCUMENTATION_IMAGE_COUNT

    def _list_image_subdirectories(self, directory: PathComponents) -> list[PathComponents]:
        children = [(*directory, name) for name in sorted(self._child_names[directory])]
        return [child for child in children if self.images_by_directory.get(child)]

    def _get_label(self, directory: PathComponents) -> BinaryLabel | None:
        """A name such as `defect_dataset` is not a label if the directory contains a normal one among others."""
        if override := self.get_label_override(directory):
            return override
        parsed_name = parse_directory_name(directory[-1])
        label = infer_label_among(directory[-1], self._child_names[directory[:-1]])
        if label is None:
            return None
        if label == "bad" and parsed_name.is_label_only:
            normal_child = self.find_normal_subdirectory(directory)
            has_plain_normal_child = normal_child is not None and parse_directory_name(normal_child).is_label_only
            is_container = has_plain_normal_child and len(self.list_image_subdirectories(directory)) > 1
        else:
            is_container = self.has_normal_descendant(directory, require_anomalous_sibling=label == "good")
        return None if is_container else label

    def _find_normal_subdirectory(self, directory: PathComponents) -> str | None:
        children = self.list_image_subdirectories(directory)
        return next((child[-1] for child in children if self.get_label(child) == "good"), None)

    def _has_normal_descendant(self, directory: PathComponents, require_anomalous_sibling: bool = False) -> bool:
        children = self.list_image_subdirectories(directory)
        labels = [self.get_label(child) for child in children]
        if "good" in labels and (not require_anomalous_sibling or "bad" in labels):
            return True
        return any(self.has_normal_descendant(child, require_anomalous_sibling) for child in children)

    def _is_category(self, directory: PathComponents) -> bool:
        """A category has label, split or mask subdirectories, and is not merely the parent of several categories."""
        children = self.list_image_subdirectories(directory)
        split_children = {child for child in children if self._is_split_directory(child)}
        labeled_children = {child for child in children if self.get_label(child)}
        all_children = [(*directory, name) for name in self._child_names[directory]]
        mask_children = {child for child in all_children if self._contains_masks(child)}
        structural_children = split_children | labeled_children | mask_children
        subcategories = [
            child for child in children if child not in structural_children and self.contains_category(child)
        ]
        if mask_children and any(parse_directory_name(child[-1]).is_generic_container for child in subcategories):
            return True
        return bool(structural_children) and (len(subcategories) < 2 or len(split_children) > 1)

    def _contains_category(self, directory: PathComponents) -> bool:
        if self.is_category(directory):
            return True
        return any(map(self.contains_category, self.list_image_subdirectories(directory)))

    def _is_split_directory(self, directory: PathComponents) -> bool:
        if parse_directory_name(directory[-1]).split is None:
            return False
        return not any(parse_directory_name(child[-1]).split for child in self.list_image_subdirectories(directory))

    def _contains_masks(self, directory: PathComponents) -> bool:
        if not parse_directory_name(directory[-1]).is_mask_directory:
            return False
        images = self.images_by_directory.get(directory)
        return not images or classify_image_file(Path(images[0].filesystem_path)) != "natural"


@dataclass(frozen=True)
class CategoryDirectory:
    directory: PathComponents
    files: list[FileEntry]
    uncategorized_files: list[FileEntry]
    """The dataset's files that are outside every category."""


def find_category_directories(files: Sequence[FileEntry], tree: DirectoryTree) -> list[CategoryDirectory]:
    """Return the categories in sorted order, or an empty list if there are no images."""
    if not tree.images_by_directory[()]:
        return []
    category_roots = set(_iter_category_roots((), tree))

    @cache
    def find_category_root(directory: PathComponents) -> PathComponents | None:
        ancestors = (directory[:depth] for depth in range(len(directory) + 1))
        return next((ancestor for ancestor in ancestors if ancestor in category_roots), None)

    files_by_root: dict[PathComponents | None, list[FileEntry]] = defaultdict(list)
    for file in files:
        files_by_root[find_category_root(file.directories)].append(file)
    return [CategoryDirectory(root, files_by_root[root], files_by_root[None]) for root in sorted(category_roots)]


def _iter_category_roots(directory: PathComponents, tree: DirectoryTree) -> Iterator[PathComponents]:
    """An unstructured image directory counts as a category, so that it is reported instead of silently ignored."""
    if tree.is_category(directory) or not tree.contains_category(directory):
        yield directory
        return
    for child in tree.list_image_subdirectories(directory):
        if not tree.is_documentation(child):
            yield from _iter_category_roots(child, tree)
