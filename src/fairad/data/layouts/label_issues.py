"""The validation errors of a directory layout, each with the options that resolve it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fairad.data.filesystem import FileEntry
from fairad.data.ground_truth import UNKNOWN_ANNOTATION_FORMAT_CAUSE
from fairad.data.label_overrides import OVERRIDE_NAMES, PathComponents, format_override_options
from fairad.data.layouts.annotation_classes import AnnotationClasses
from fairad.data.layouts.directory_tree import DirectoryTree
from fairad.data.layouts.ground_truth_matching import GroundTruthIndex
from fairad_schemas.errors import ValidationIssue, format_truncated_list, pluralize_count

_MAX_LISTED_DIRECTORY_COUNT = 8


@dataclass(frozen=True)
class Ambiguity:
    """Why some images could not be labeled. Its error message reads `<subject> <directories> <cause>`."""

    subject: str
    cause: str


MISSING_LABEL = Ambiguity("the images in", "have no label")
UNMATCHED_MASK = Ambiguity("the images in", "look like masks, but match no image name")

type UnlabeledFiles = dict[tuple[PathComponents, Ambiguity], list[FileEntry]]
"""The files that could not be labeled, by the directory to name in the error."""


def iter_unlabeled_file_issues(
    unlabeled_files: UnlabeledFiles, root: PathComponents, tree: DirectoryTree, has_samples: bool
) -> Iterator[ValidationIssue]:
    """Yield one issue per ambiguity. `has_samples` is whether any image of the category at `root` has a label."""
    files_by_ambiguity: dict[Ambiguity, dict[PathComponents, list[FileEntry]]] = defaultdict(dict)
    for (directory, ambiguity), files in unlabeled_files.items():
        files_by_ambiguity[ambiguity][directory] = files
    for ambiguity, files_by_directory in files_by_ambiguity.items():
        descriptions = [
            f"{'/'.join(directory) or '.'} ({pluralize_count(len(files), 'image')})"
            for directory, files in files_by_directory.items()
        ]
        subject = f"{ambiguity.subject} {format_truncated_list(descriptions, _MAX_LISTED_DIRECTORY_COUNT)}"
        directory, files = next(iter(files_by_directory.items()))
        # A directory pattern would also label the subdirectories, and the root may have no name.
        has_subdirectories = files[0].directories == directory and bool(tree.list_image_subdirectories(directory))
        suffixes = {file.suffix for file in files} if directory == root or has_subdirectories else ()
        good, bad, skip = (format_override_options(override, directory, suffixes) for override in OVERRIDE_NAMES)
        if directory and directory == root and not has_samples:
            skip = format_override_options("skip", directory)
        hint = f"Pass {good} if all are good, {bad} if all are defective, or {skip} to exclude them"
        hint += "; and likewise for the others." if len(files_by_directory) > 1 else "."
        yield ValidationIssue(subject, ambiguity.cause, hint)


def iter_unlisted_image_issues(
    images_by_listing_file: Mapping[FileEntry, Sequence[FileEntry]], root: PathComponents
) -> Iterator[ValidationIssue]:
    for listing_file, images in images_by_listing_file.items():
        paths = format_truncated_list([image.get_relative_path(root) for image in images], 3)
        good_option = format_override_options("good", listing_file.path_components)
        hint = f"Pass {good_option} if all images that it omits are good, or name them with --good, --bad or --skip."
        cause = f"does not list {pluralize_count(len(images), 'image')}: {paths}"
        yield ValidationIssue(listing_file.get_relative_path(root), cause, hint)


def iter_ambiguous_class_issues(
    images: Sequence[FileEntry], ground_truth: GroundTruthIndex, classes: AnnotationClasses, root: PathComponents
) -> Iterator[ValidationIssue]:
    files_by_class: dict[str, str] = {}
    for image in images:
        for name in classes.find_ambiguous_classes(ground_truth.annotations_by_image.get(image, ())):
            file = ground_truth.listing_files.get(image)
            file_name = file.get_relative_path(root) if file else ground_truth.files_by_image[image][0].name
            if name:
                files_by_class.setdefault(name, file_name)
            else:
                hint = "Fill in the labels, or name the images with --good, --bad or --skip."
                yield ValidationIssue(image.get_relative_path(root), f"has a blank label in {file_name}", hint)
    if files_by_class:
        names = sorted(files_by_class)
        subject = f"the class {format_truncated_list([repr(name[:60]) for name in names])}"
        good, bad = (format_override_options(override, (names[0][:60],)) for override in OVERRIDE_NAMES[:2])
        cause = f"in {files_by_class[names[0]]} may be good, or may be a defect"
        yield ValidationIssue(subject, cause, f"Name each class with an option such as {good} or {bad}")


def iter_unread_label_file_issues(files: Sequence[FileEntry], root: PathComponents) -> Iterator[ValidationIssue]:
    for file in files:
        hint = (
            "Export it again in one of these formats, exclude its images with --skip, "
            "or give a table with the columns image and label as DATA. "
            f"Only if it holds no labels, pass {format_override_options('skip', files[0].path_components)}"
        )
        cause = f"may hold labels, but is damaged or {UNKNOWN_ANNOTATION_FORMAT_CAUSE}"
        yield ValidationIssue(file.get_relative_path(root), cause, hint)
