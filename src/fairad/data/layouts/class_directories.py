"""Read a classification dataset with one directory per class, optionally below `train`, `val` and `test`."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from fairad.data.directory_names import parse_directory_name, tokenize_name
from fairad.data.filesystem import FileEntry, collect_broken_file_issues, walk_directory
from fairad.data.label_overrides import LabelOverrides, PathComponents, format_override_options
from fairad.data.layouts.directory_tree import MAX_ILLUSTRATION_COUNT, DirectoryTree
from fairad.data.layouts.filename_matching import ImageNameIndex
from fairad.data.layouts.image_roles import ILLUSTRATION_REASON, assign_image_roles
from fairad.data.manifest import PredefinedSplit, summarize_ignored_files
from fairad_schemas.errors import ValidationIssue, format_truncated_list, pluralize_count, raise_if_errors

# A class is suspicious if its size is below both limits.
_MIN_CLASS_SIZE = 10
_MIN_FRACTION_OF_MEDIAN_SIZE = 0.1
_NON_CLASS_TOKENS = {"thumbs", "thumbnails", "previews", "checkpoints", "cache", "copy", "duplicates", "logs", "plots"}


@dataclass(frozen=True)
class LabeledImage:
    path: str
    file: Path
    label: str
    split: PredefinedSplit | None


def read_class_directories(
    root: Path, overrides: LabelOverrides, kept_classes: Collection[str]
) -> tuple[list[LabeledImage], list[str]]:
    """Return the labeled images, and notes about the ignored files. `kept_classes` are never treated as suspicious."""
    files = walk_directory(root, overrides)
    issues = collect_broken_file_issues(files)
    tree = DirectoryTree(files, overrides)
    base = _find_base_directory(tree)
    images, ignored_files = _select_class_images(tree, base, overrides, kept_classes)
    ignored_files += [file for file in files if file.file_type in ("text", "ignored")]
    has_splits = any(parse_directory_name(child[-1]).split for child in tree.list_image_subdirectories(base))
    class_depth = len(base) + (2 if has_splits else 1)

    images_by_directory = defaultdict(list)
    for image in images:
        images_by_directory[image.directories[:class_depth]].append(image)
    labeled_images = []
    for directory, members in images_by_directory.items():
        is_at_class_depth = len(directory) == class_depth
        split = parse_directory_name(directory[-2]).split if has_splits and is_at_class_depth else None
        if is_at_class_depth and (split or not has_splits):
            labeled_images += [
                LabeledImage(file.path, Path(file.filesystem_path), directory[-1], split) for file in members
            ]
        elif len(directory) <= len(base) and len(members) <= MAX_ILLUSTRATION_COUNT:
            ignored_files += [replace(file, reason=ILLUSTRATION_REASON) for file in members]
        else:
            suffixes = () if is_at_class_depth else {file.suffix for file in members}
            cause = f"contains {pluralize_count(len(members), 'image')} outside the class and split directories"
            hint = f"Move them, or exclude them with {format_override_options('skip', directory, suffixes)}"
            issues.append(ValidationIssue("/".join(directory) or ".", cause, hint))
    raise_if_errors(str(root), [*issues, *_find_suspicious_classes(labeled_images, kept_classes)])
    return labeled_images, summarize_ignored_files((file.reason, file.path) for file in ignored_files)


def _find_base_directory(tree: DirectoryTree) -> PathComponents:
    """Return the parent of the class or split directories, which may be inside a wrapper directory."""
    children = tree.list_image_subdirectories(())
    is_wrapped = len(children) == 1 and len(tree.list_image_subdirectories(children[0])) > 1
    return children[0] if is_wrapped else ()


def _select_class_images(
    tree: DirectoryTree, base: PathComponents, overrides: LabelOverrides, kept_classes: Collection[str]
) -> tuple[list[FileEntry], list[FileEntry]]:
    """Return the images to use and those to ignore.

    Handwriting resembles masks, so a file counts as a mask only if its name matches another image.
    """
    kept_names = set(kept_classes)
    kept_files = [file for file in tree.images_by_directory[()] if not kept_names.isdisjoint(file.directories)]
    other_files = [file for file in tree.images_by_directory[()] if kept_names.isdisjoint(file.directories)]
    roles = assign_image_roles(other_files, base, tree, overrides)
    name_index = ImageNameIndex([*kept_files, *roles.images], priority_key=lambda _: 0)
    masks = [file for file in roles.masks if name_index.find_images_for_mask(file)]
    images = {*kept_files, *roles.images, *roles.mask_candidates, *roles.masks} - set(masks)
    ignored_files = [*roles.ignored_files, *(replace(file, reason="a mask") for file in masks)]
    return sorted(images, key=lambda file: file.path_components), ignored_files


def _find_suspicious_classes(
    images: Sequence[LabeledImage], kept_classes: Collection[str]
) -> Iterator[ValidationIssue]:
    class_sizes = Counter(image.label for image in images)
    for name, size in sorted(class_sizes.items()):
        parsed_name = parse_directory_name(name)
        is_too_small = size < min(_MIN_CLASS_SIZE, _MIN_FRACTION_OF_MEDIAN_SIZE * median(class_sizes.values()))
        has_non_class_name = (
            parsed_name.is_unlabeled_directory
            or parsed_name.is_output_directory
            or not _NON_CLASS_TOKENS.isdisjoint(tokenize_name(name))
        )
        if (is_too_small or has_non_class_name) and name not in kept_classes:
            other_sizes = [f"{label} {count:,}" for label, count in class_sizes.most_common() if label != name]
            comparison = format_truncated_list(other_sizes, 3)
            yield ValidationIssue(
                f"The directory '{name}'",
                f"may not be a class: it contains {pluralize_count(size, 'image')}, compared with {comparison}",
                f"Pass {format_override_options('skip', (name,))} or --keep {shlex.quote(name)}",
            )
