"""Classify a category's image files as dataset images, masks or files to ignore, by name and by content."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from fairad.data.directory_names import contains_mask_directory, get_directory_pattern, parse_directory_name
from fairad.data.filesystem import FileEntry
from fairad.data.label_overrides import LabelOverrides, PathComponents
from fairad.data.layouts.directory_tree import MAX_ILLUSTRATION_COUNT, DirectoryTree
from fairad.data.layouts.filename_matching import has_mask_filename
from fairad.data.masks import ImageContentType, classify_image_file
from fairad.runtime.threads import map_in_threads

ILLUSTRATION_REASON = "an illustration, lying loose beside the folders of photos"

_DEPTH_MAP_REASON = "a depth map"
_SAMPLE_COUNT_PER_BATCH = 3
_CONTENT_TYPE_PRECEDENCE: tuple[ImageContentType, ...] = ("natural", "mask", "ambiguous")


@dataclass
class ImageRoles:
    images: list[FileEntry] = field(default_factory=list)
    masks: list[FileEntry] = field(default_factory=list)
    mask_candidates: list[FileEntry] = field(default_factory=list)
    """Files whose content is a mask although their name is not, in a category that has natural images."""
    ignored_files: list[FileEntry] = field(default_factory=list)


class _BatchKey(NamedTuple):
    """Files with the same key are assumed to have the same content type, since decoding all of them is slow."""

    directory_pattern: PathComponents
    suffix: str
    has_mask_name: bool
    has_shared_stem: bool
    """Another file in the directory has the same stem, as with `1.jpg` and `1.png`."""


def assign_image_roles(
    files: Sequence[FileEntry], category_root: PathComponents, tree: DirectoryTree, overrides: LabelOverrides
) -> ImageRoles:
    roles = ImageRoles()
    stem_counts = Counter((file.directories, file.stem.casefold()) for file in files)
    ignore_reasons = {
        directory: _get_ignore_reason(directory, category_root, tree)
        for directory in {file.directories for file in files}
    }
    if _has_root_illustrations(files, category_root, tree, overrides):
        ignore_reasons[category_root] = ILLUSTRATION_REASON

    batches: dict[_BatchKey, list[FileEntry]] = defaultdict(list)
    for file in files:
        stem = file.stem.casefold()
        reason = ignore_reasons[file.directories]
        if not reason and stem.endswith("_depth") and (file.directories, stem.removesuffix("_depth")) in stem_counts:
            reason = _DEPTH_MAP_REASON
        if reason:
            roles.ignored_files.append(replace(file, file_type="ignored", reason=reason))
            continue
        subdirectories = file.directories[len(category_root) :]
        key = _BatchKey(
            directory_pattern=get_directory_pattern(subdirectories),
            suffix=file.suffix.casefold(),
            has_mask_name=has_mask_filename(file) or contains_mask_directory(subdirectories),
            has_shared_stem=stem_counts[file.directories, stem] > 1,
        )
        batches[key].append(file)

    batch_content_types = map_in_threads(_classify_batch, list(batches.values()))
    has_natural_images = any("natural" in content_types for content_types in batch_content_types)
    for (key, batch), content_types in zip(batches.items(), batch_content_types, strict=True):
        for file, content_type in zip(batch, content_types, strict=True):
            if _is_mask(key, content_type):
                roles.masks.append(file)
            elif (
                content_type == "mask"
                and has_natural_images
                and not overrides.match_path_or_ancestor(file.path_components)
            ):
                roles.mask_candidates.append(file)
            else:
                roles.images.append(file)
    return roles


def _has_root_illustrations(
    files: Sequence[FileEntry], category_root: PathComponents, tree: DirectoryTree, overrides: LabelOverrides
) -> bool:
    root_files = [file for file in files if file.directories == category_root]
    if len(root_files) > MAX_ILLUSTRATION_COUNT or not tree.find_normal_subdirectory(category_root):
        return False
    return not any(overrides.match_path_or_ancestor(file.path_components) for file in root_files)


def _get_ignore_reason(directory: PathComponents, category_root: PathComponents, tree: DirectoryTree) -> str:
    for depth in range(len(category_root) + 1, len(directory) + 1):
        ancestor = directory[:depth]
        if tree.get_label_override(ancestor):
            continue
        siblings = tree.list_image_subdirectories(ancestor[:-1])
        is_depth_directory = parse_directory_name(ancestor[-1]).is_depth_directory
        # A sibling with an empty pairing key is a generic image directory, such as `rgb`.
        if is_depth_directory and any(not parse_directory_name(sibling[-1]).pairing_key for sibling in siblings):
            return _DEPTH_MAP_REASON
        if depth == len(category_root) + 1 and len(siblings) > 1 and tree.is_documentation(ancestor):
            return "an illustration in a folder of documentation"
    return ""


def _classify_batch(files: Sequence[FileEntry]) -> list[ImageContentType]:
    """Classify a few evenly spaced files, and all files only if those contradict each other."""
    indices = {
        round(step * (len(files) - 1) / (_SAMPLE_COUNT_PER_BATCH - 1)) for step in range(_SAMPLE_COUNT_PER_BATCH)
    }
    sampled_types = {classify_image_file(Path(files[index].filesystem_path)) for index in sorted(indices)}
    if sampled_types >= {"natural", "mask"}:
        return [classify_image_file(Path(file.filesystem_path)) for file in files]
    return [min(sampled_types, key=_CONTENT_TYPE_PRECEDENCE.index)] * len(files)


def _is_mask(key: _BatchKey, content_type: ImageContentType) -> bool:
    if content_type == "natural":
        return False
    if key.has_mask_name:
        return True
    # Of two files with the same stem, a JPEG is more likely the image.
    return key.has_shared_stem and (content_type == "mask" or key.suffix not in (".jpg", ".jpeg"))
