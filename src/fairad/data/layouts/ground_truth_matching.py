"""Assign each mask and annotation of a category to its image."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from fairad.data.annotations.class_names import (
    YAML_SUFFIXES,
    find_mask_class_names,
    find_yolo_class_names,
    is_class_file,
)
from fairad.data.annotations.formats import read_annotations
from fairad.data.annotations.path_matching import AnnotationMatcher, PathSuffixIndex
from fairad.data.annotations.records import REEXPORT_HINT, AnnotationFile, ImageAnnotation
from fairad.data.annotations.yolo import YOLO_FORMAT_NAME
from fairad.data.directory_names import contains_mask_directory
from fairad.data.filesystem import UNSUPPORTED_FILE_REASON, FileEntry
from fairad.data.ground_truth import UNKNOWN_ANNOTATION_FORMAT_CAUSE, is_annotation_file
from fairad.data.label_overrides import PathComponents, format_override_options
from fairad.data.layouts.filename_matching import ImageNameIndex
from fairad.data.layouts.image_roles import ImageRoles
from fairad.data.manifest import EXCLUDED_IMAGE_MASK_REASON, AnnotationCounts, FileRole, LedgerEntry
from fairad_schemas.errors import InvalidFileError, ValidationIssue, format_truncated_list, pluralize_count

_MATCHED_MASK_REASON = "bears its photo's name"
_ORPHAN_REASON = "a mask or annotation that bears no photo's name"
_AMBIGUOUS_MATCH_REASON = "fits several photos"
_CLASS_FILE_REASON = "names the classes"
_ORPHAN_CAUSE = "annotates an image that does not exist"


@dataclass
class GroundTruthIndex:
    files_by_image: dict[FileEntry, tuple[Path, ...]] = field(default_factory=dict)
    """The files that define each image's mask."""
    annotations_by_image: dict[FileEntry, list[ImageAnnotation]] = field(default_factory=dict)
    listing_files: dict[FileEntry, FileEntry] = field(default_factory=dict)
    """For each image that a file such as COCO's lists, that file."""
    mask_classes: set[str] = field(default_factory=set)
    annotation_counts: AnnotationCounts = field(default_factory=AnnotationCounts)
    unread_files: list[FileEntry] = field(default_factory=list)
    ledger_entries: list[LedgerEntry] = field(default_factory=list)
    issues: list[ValidationIssue] = field(default_factory=list)
    orphan_mask_issues: list[ValidationIssue] = field(default_factory=list)
    """These are errors only if a label could depend on them."""
    unmatched_mask_candidates: list[FileEntry] = field(default_factory=list)

    def has_ground_truth(self, image: FileEntry) -> bool:
        return image in self.files_by_image or image in self.annotations_by_image


def build_ground_truth_index(
    images: Sequence[FileEntry],
    excluded_images: Sequence[FileEntry],
    other_images: Sequence[FileEntry],
    roles: ImageRoles,
    text_files: Sequence[FileEntry],
    category_root: PathComponents,
    priority_key: Callable[[FileEntry], int],
) -> GroundTruthIndex:
    """Match the ground truth of `images`.

    `excluded_images` are matched too, so that their masks are not assigned to other images of the same name. So are
    `other_images`, such as those of other categories, but only by files that list their images.
    """
    excluded = set(excluded_images)
    name_index = ImageNameIndex(
        [*images, *excluded_images], priority_key=lambda image: 2 * priority_key(image) + (image in excluded)
    )
    builder = _GroundTruthIndexBuilder(name_index, images, [*excluded_images, *other_images], category_root)
    for file in roles.masks:
        builder.add_mask(file)
    for file in roles.mask_candidates:
        builder.add_mask_candidate(file)
    for file in text_files:
        builder.add_text_file(file)
    return builder.build_index()


class _GroundTruthIndexBuilder:
    def __init__(
        self,
        name_index: ImageNameIndex,
        images: Sequence[FileEntry],
        excluded_images: Sequence[FileEntry],
        category_root: PathComponents,
    ) -> None:
        self._name_index = name_index
        self._images_by_path = {image.filesystem_path: image for image in (*images, *excluded_images)}
        self._excluded_images = set(excluded_images)
        self._root = category_root
        self._index = GroundTruthIndex()
        self._files_by_image: dict[FileEntry, list[Path]] = defaultdict(list)
        self._class_files: list[FileEntry] = []
        self._yolo_directories: set[Path] = set()

    def add_mask(self, file: FileEntry) -> None:
        images = self._name_index.find_images_for_mask(file)
        if not images:
            hint = "Name such files after their images, restore the images, or exclude the files with --skip."
            self._index.orphan_mask_issues.append(ValidationIssue(self._get_path(file), _ORPHAN_CAUSE, hint))
        elif len(images) > 1 and not self._excluded_images.issuperset(images):
            self._report_ambiguous_match(self._get_path(file), images)
        self._record_sidecar(file, images, "mask", _MATCHED_MASK_REASON)

    def add_mask_candidate(self, file: FileEntry) -> None:
        """Its mask directory has an arbitrary name, so try to match it with each directory omitted in turn."""
        for depth in reversed(range(len(self._root), len(file.directories))):
            directories = (*file.directories[:depth], *file.directories[depth + 1 :])
            images = self._name_index.find_images_for_mask(replace(file, directories=directories))
            if len(images) == 1 and images[0] not in self._excluded_images:
                self._record_sidecar(file, images, "mask", _MATCHED_MASK_REASON)
                return
        self._index.unmatched_mask_candidates.append(file)

    def add_text_file(self, file: FileEntry) -> None:
        if is_class_file(Path(file.filesystem_path)):
            self._class_files.append(file)
            self._ignore_file(file, _CLASS_FILE_REASON)
        elif annotation_file := self._read_annotations(file):
            self._match_annotations(file, annotation_file)
        else:
            self._ignore_file(file, UNSUPPORTED_FILE_REASON)

    def build_index(self) -> GroundTruthIndex:
        mask_directories: set[Path] = set()
        for image, files in self._files_by_image.items():
            # If an image has both, the mask was rendered from the annotation.
            mask_files = [file for file in files if not is_annotation_file(file)]
            self._index.files_by_image[image] = tuple(mask_files or files)
            mask_directories.update(file.parent for file in mask_files)
        try:
            self._check_class_files(mask_directories)
        except InvalidFileError as error:
            self._index.issues.append(error.issue)
        return self._index

    @cached_property
    def _path_index(self) -> PathSuffixIndex[str]:
        return PathSuffixIndex((path, path) for path in self._images_by_path)

    def _get_path(self, file: FileEntry) -> str:
        return file.get_relative_path(self._root)

    def _read_annotations(self, file: FileEntry) -> AnnotationFile | None:
        """Return None for an unusable file, and record an issue if it is certainly ground truth."""
        path = self._get_path(file)
        issue = None
        try:
            annotation_file = read_annotations(Path(file.filesystem_path), path)
            if annotation_file and annotation_file.annotations:
                return annotation_file
        except InvalidFileError as error:
            issue = error.issue
        images = self._name_index.find_images_for_mask(file)
        if images and self._excluded_images.issuperset(images):
            return None
        is_in_mask_directory = contains_mask_directory(file.directories[len(self._root) :])
        if issue and (file.suffix.casefold() != ".txt" or is_in_mask_directory or images):
            self._index.issues.append(issue)
        elif is_in_mask_directory and images:
            hint = "Export such files again in one of these formats, or exclude their images with --skip."
            self._index.issues.append(ValidationIssue(path, UNKNOWN_ANNOTATION_FORMAT_CAUSE, hint))
        else:
            self._index.unread_files.append(file)
        return None

    def _match_annotations(self, file: FileEntry, annotation_file: AnnotationFile) -> None:
        """Assign every annotation of any format to exactly one image, or record an issue."""
        path = Path(file.filesystem_path)
        counts = self._index.annotation_counts
        counts.read += sum(annotation.annotation_count for annotation in annotation_file.annotations)
        matched_images = []
        matches = self._find_images(file, annotation_file)
        if not annotation_file.is_sidecar and not any(images or item.annotation_count for item, images in matches):
            hint = f"{REEXPORT_HINT} If it is of another dataset, exclude it with --skip."
            self._index.issues.append(ValidationIssue(self._get_path(file), "lists none of the images", hint))
        for annotation, images in matches:
            subject = self._get_path(file)
            if annotation.image_name is not None:
                subject = f"{annotation.image_name[-120:]} in {subject}"
            included_images = [image for image in images if image not in self._excluded_images]
            if len(included_images) == 1:
                counts.matched += annotation.annotation_count
                self._index.annotations_by_image.setdefault(included_images[0], []).append(annotation)
                matched_images += included_images
            elif included_images:
                self._report_ambiguous_match(subject, included_images)
            elif images:
                counts.excluded += annotation.annotation_count
            elif annotation.annotation_count:
                hint = "Restore the images, correct their names, or exclude the annotation file with --skip."
                self._index.issues.append(ValidationIssue(subject, _ORPHAN_CAUSE, hint))
            if annotation.image_name is None:
                self._record_sidecar(file, included_images or images, "annotation", annotation_file.format_name)
                if annotation.shapes and annotation_file.format_name == YOLO_FORMAT_NAME:
                    self._yolo_directories.add(path.parent)
                return

        has_shapes = any(annotation.shapes for annotation in annotation_file.annotations)
        for image in matched_images:
            self._index.listing_files[image] = file
            if has_shapes:
                self._files_by_image[image].append(path)
        reason = f"{annotation_file.format_name}, of {pluralize_count(len(matched_images), 'photo')}"
        self._index.ledger_entries.append(LedgerEntry(self._get_path(file), "annotation", reason))

    def _find_images(
        self, file: FileEntry, annotation_file: AnnotationFile
    ) -> list[tuple[ImageAnnotation, list[FileEntry]]]:
        if annotation_file.is_sidecar:
            return [(annotation_file.annotations[0], self._name_index.find_images_for_mask(file))]
        matches = AnnotationMatcher(Path(file.filesystem_path), annotation_file).match_images(self._path_index)
        return [(annotation, [self._images_by_path[path] for path in paths]) for annotation, paths in matches]

    def _record_sidecar(self, file: FileEntry, images: list[FileEntry], role: FileRole, reason: str) -> None:
        if not images:
            self._ignore_file(file, _ORPHAN_REASON if role == "mask" else UNSUPPORTED_FILE_REASON)
        elif self._excluded_images.issuperset(images):
            self._ignore_file(file, EXCLUDED_IMAGE_MASK_REASON)
        elif len(images) > 1:
            self._ignore_file(file, _AMBIGUOUS_MATCH_REASON)
        else:
            self._files_by_image[images[0]].append(Path(file.filesystem_path))
            entry = LedgerEntry(self._get_path(file), role, reason, self._get_path(images[0]))
            self._index.ledger_entries.append(entry)

    def _report_ambiguous_match(self, name: str, images: list[FileEntry]) -> None:
        image_paths = format_truncated_list([self._get_path(image) for image in images], 3)
        hint = "Include the image's directory in the path, or exclude a duplicate with --skip."
        subject = f"{name}, which could belong to {image_paths},"
        self._index.issues.append(ValidationIssue(subject, "matches several images", hint))

    def _ignore_file(self, file: FileEntry, reason: str) -> None:
        self._index.ledger_entries.append(LedgerEntry(self._get_path(file), "set aside", reason))

    def _check_class_files(self, mask_directories: set[Path]) -> None:
        """Collect the mask classes, and report a class file that the masks or YOLO files do not find."""
        mask_class_names = [find_mask_class_names(directory) for directory in mask_directories]
        self._index.mask_classes.update(name for names in mask_class_names for name in names.values())
        yolo_class_names = [find_yolo_class_names(directory) for directory in self._yolo_directories]
        for file in self._class_files:
            if not all(yolo_class_names if file.suffix.casefold() in YAML_SUFFIXES else mask_class_names):
                skip_option = format_override_options("skip", file.path_components)
                hint = f"Copy it into each directory of masks or YOLO files, or exclude it with {skip_option}"
                cause = "names classes, but is not next to the files with their ids"
                self._index.issues.append(ValidationIssue(self._get_path(file), cause, hint))
