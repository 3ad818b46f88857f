"""Read a category from a directory tree. Labels come from directory names, or else from masks and annotations."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

from fairad.data.annotations.formats import SIDECAR_SUFFIXES
from fairad.data.directory_names import contains_mask_directory, get_directory_pattern, parse_directory_name
from fairad.data.filesystem import FileEntry
from fairad.data.ground_truth import NORMAL_IMAGE_WITH_DEFECT_CAUSE, DefectClassReader
from fairad.data.images import IMAGE_SUFFIXES
from fairad.data.label_overrides import LabelOverrides, PathComponents, format_override_options
from fairad.data.layouts.annotation_classes import AnnotationClasses
from fairad.data.layouts.directory_labels import DirectoryLabel, infer_directory_label, infer_split
from fairad.data.layouts.directory_tree import MAX_ILLUSTRATION_COUNT, CategoryDirectory, DirectoryTree
from fairad.data.layouts.file_copies import find_nested_copies, find_renamed_copies
from fairad.data.layouts.filename_matching import has_mask_filename
from fairad.data.layouts.ground_truth_matching import GroundTruthIndex, build_ground_truth_index
from fairad.data.layouts.image_roles import ILLUSTRATION_REASON, assign_image_roles
from fairad.data.layouts.label_issues import (
    MISSING_LABEL,
    UNMATCHED_MASK,
    Ambiguity,
    UnlabeledFiles,
    iter_ambiguous_class_issues,
    iter_unlabeled_file_issues,
    iter_unlisted_image_issues,
    iter_unread_label_file_issues,
)
from fairad.data.layouts.unread_label_files import find_unread_label_files
from fairad.data.layouts.view_groups import assign_view_groups
from fairad.data.manifest import (
    SKIPPED_REASON,
    STRAY_COPY_REASON,
    TEST_SET_REASON,
    Category,
    LedgerEntry,
    PredefinedSplit,
    Sample,
)
from fairad.runtime.threads import map_collecting_errors
from fairad_schemas.errors import InvalidFileError, ValidationIssue


def read_directory_layout(
    category: Category, category_directory: CategoryDirectory, tree: DirectoryTree, overrides: LabelOverrides
) -> Category:
    """Fill the empty `category` from the files of `category_directory`."""
    return _DirectoryLayoutReader(category, category_directory, tree, overrides).read_category()


class _DirectoryLayoutReader:
    def __init__(
        self, category: Category, category_directory: CategoryDirectory, tree: DirectoryTree, overrides: LabelOverrides
    ) -> None:
        self._category = category
        self._root = category_directory.directory
        self._files = category_directory.files
        self._uncategorized_files = category_directory.uncategorized_files
        self._tree = tree
        self._overrides = overrides
        self._get_directory_label = cache(lambda directory: infer_directory_label(directory, self._root, tree))
        self._unlabeled_files: UnlabeledFiles = defaultdict(list)

    def read_category(self) -> Category:
        image_files = [file for file in self._files if file.file_type == "image"]
        renamed_copies = find_renamed_copies(image_files, lambda file: self._get_label(file).label)
        image_files = [file for file in image_files if file not in renamed_copies]
        roles = assign_image_roles(image_files, self._root, self._tree, self._overrides)
        unlabeled_images = [image for image in roles.images if self._get_label(image) == DirectoryLabel()]
        nested_copies = find_nested_copies(unlabeled_images, self._get_split)
        self._ignore_copies(renamed_copies | nested_copies)
        images = [image for image in roles.images if image not in nested_copies]
        ground_truth = build_ground_truth_index(
            images=images,
            excluded_images=[*sorted(nested_copies, key=self._get_path), *filter(_is_skipped_image, self._files)],
            other_images=[*roles.ignored_files, *renamed_copies, *self._list_images_outside_category()],
            roles=roles,
            text_files=self._list_text_files(),
            category_root=self._root,
            priority_key=self._get_mask_priority,
        )
        annotations = [item for items in ground_truth.annotations_by_image.values() for item in items]
        classes = AnnotationClasses(annotations, ground_truth.mask_classes, self._overrides)
        self._category.other_files.extend(ground_truth.ledger_entries)
        self._category.problems.extend(ground_truth.issues)
        for file in ground_truth.unmatched_mask_candidates:
            self._unlabeled_files[file.directories, UNMATCHED_MASK].append(file)

        self._label_images(images, ground_truth, classes)
        self._report_unread_label_files(images, ground_truth)
        unusable_files = [file for file in self._files if file.file_type in ("ignored", "broken")]
        for file in (*roles.ignored_files, *unusable_files):
            self._ignore_file(file, file.reason)
        self._record_uncategorized_files()
        self._report_unlabeled_files()
        samples = assign_view_groups(self._category.samples)
        return replace(
            self._category,
            samples=samples,
            normal_classes=classes.normal_classes,
            annotation_counts=ground_truth.annotation_counts,
        )

    def _list_text_files(self) -> list[FileEntry]:
        """A label file may be above the category, as `annotations.xml` is next to `images/train`."""
        files = [file for file in (*self._files, *self._uncategorized_files) if file.file_type == "text"]
        # The table layout reads `images.csv`, unless --layout=folders declines it.
        unused_tables = [file for file in files if not file.directories and file.stem == "images"]
        unused_tables = [file for file in unused_tables if file.suffix.casefold() not in SIDECAR_SUFFIXES]
        for file in unused_tables:
            self._ignore_file(file, file.reason)
        return [file for file in files if file not in unused_tables]

    def _list_images_outside_category(self) -> list[FileEntry]:
        if not any(file.file_type == "text" for file in self._uncategorized_files):
            return []
        images = [*self._tree.images_by_directory[()], *filter(_is_skipped_image, self._uncategorized_files)]
        return [image for image in images if image.directories[: len(self._root)] != self._root]

    def _get_path(self, file: FileEntry) -> str:
        return file.get_relative_path(self._root)

    def _get_split(self, file: FileEntry) -> PredefinedSplit | None:
        return infer_split(file.directories[len(self._root) :])

    def _get_label(self, image: FileEntry) -> DirectoryLabel:
        directory_label = self._get_directory_label(image.directories)
        override = self._overrides.match_path(image.path_components)
        if override == "good":
            return DirectoryLabel("good", "--good")
        if override == "bad":
            return DirectoryLabel("bad", "--bad", directory_label.defect_type or "defect")
        return directory_label

    def _get_mask_priority(self, image: FileEntry) -> int:
        """Lower is preferred: a mask is assigned to an anomalous image first, and then to a test image."""
        is_normal = self._get_label(image).label == "good"
        return 2 * is_normal + (self._get_split(image) != "test")

    def _ignore_file(self, file: FileEntry, reason: str) -> None:
        if file.file_type == "broken":
            hint = f"Restore it, or exclude it with {format_override_options('skip', file.path_components)}"
            self._category.problems.append(ValidationIssue(self._get_path(file), reason, hint))
        self._category.other_files.append(LedgerEntry(self._get_path(file), "set aside", reason))

    def _ignore_copies(self, originals: Mapping[FileEntry, FileEntry]) -> None:
        for copy, original in originals.items():
            self._ignore_file(copy, f"{STRAY_COPY_REASON} of {self._get_path(original)}")

    def _label_images(
        self, images: list[FileEntry], ground_truth: GroundTruthIndex, classes: AnnotationClasses
    ) -> None:
        masks_by_image = ground_truth.files_by_image
        labels = {image: self._get_label(image) for image in images}
        images_to_inspect = [
            image for image in images if labels[image].label != "bad" and ground_truth.has_ground_truth(image)
        ]
        classes_by_image = self._read_defect_classes(images_to_inspect, ground_truth, classes)
        unlabeled_images = [image for image in images_to_inspect if not labels[image].label]
        self._category.problems.extend(iter_ambiguous_class_issues(unlabeled_images, ground_truth, classes, self._root))
        annotated_patterns = {get_directory_pattern(image.directories) for image in unlabeled_images}
        listing_files_by_pattern = {
            get_directory_pattern(image.directories): file for image, file in ground_truth.listing_files.items()
        }
        # --good with a listing file declares that the images it omits are normal.
        normal_omitting_files = {
            file
            for file in set(ground_truth.listing_files.values())
            if self._overrides.match_path(file.path_components) == "good"
        }
        unlisted_images: dict[FileEntry, list[FileEntry]] = defaultdict(list)
        # An ambiguous name is harmless if every image below it has ground truth.
        unresolved_directories = {
            label.ambiguous_directory
            for image, label in labels.items()
            if label.ambiguity_reason and not ground_truth.has_ground_truth(image)
        }
        root_image_count = sum(image.directories == self._root and not label.label for image, label in labels.items())
        has_root_illustrations = root_image_count <= MAX_ILLUSTRATION_COUNT < len(images) - root_image_count
        if annotated_patterns or not any(labels[image].label == "bad" for image in masks_by_image):
            # A misnamed mask could leave an anomalous image labeled as normal.
            self._category.problems.extend(ground_truth.orphan_mask_issues)

        for image, label in labels.items():
            defect_classes = classes_by_image.get(image, set())
            masks = masks_by_image.get(image, ())
            subdirectories = image.directories[len(self._root) :]
            has_ground_truth = ground_truth.has_ground_truth(image)
            listing_file = listing_files_by_pattern.get(get_directory_pattern(image.directories))
            self._report_contradiction(image, label, defect_classes, ground_truth, classes)
            if label.label:
                self._add_sample(image, label, masks)
            elif label.ambiguity_reason and label.ambiguous_directory in unresolved_directories:
                ambiguity = Ambiguity("the directory", label.ambiguity_reason)
                self._unlabeled_files[label.ambiguous_directory, ambiguity].append(image)
            elif listing_file and not has_ground_truth and listing_file not in normal_omitting_files:
                unlisted_images[listing_file].append(image)
            elif get_directory_pattern(image.directories) in annotated_patterns:
                self._add_sample(image, _infer_label_from_ground_truth(defect_classes, has_ground_truth), masks)
            elif _is_generic_training_directory(subdirectories, has_annotations=bool(annotated_patterns)):
                self._add_sample(image, DirectoryLabel("good", "among the training images"), masks)
            elif not subdirectories and has_root_illustrations:
                self._ignore_file(image, ILLUSTRATION_REASON)
            else:
                self._unlabeled_files[image.directories, MISSING_LABEL].append(image)
        self._add_unlabeled_samples(unlisted_images.values())
        self._category.problems.extend(iter_unlisted_image_issues(unlisted_images, self._root))

    def _report_contradiction(
        self,
        image: FileEntry,
        label: DirectoryLabel,
        defect_classes: set[str],
        ground_truth: GroundTruthIndex,
        classes: AnnotationClasses,
    ) -> None:
        path = self._get_path(image)
        if image in ground_truth.listing_files and image not in ground_truth.files_by_image:
            is_normal = classes.is_tagged_normal(ground_truth.annotations_by_image[image])
            is_contradicted = bool(defect_classes) if label.label == "good" else label.label == "bad" and is_normal
            if is_contradicted and not self._overrides.match_path(image.path_components):
                file = ground_truth.listing_files[image]
                cause = f"has another label in {self._get_path(file)} than its directory gives"
                hint = f"Correct one, or ignore the file with {format_override_options('skip', file.path_components)}"
                self._category.problems.append(ValidationIssue(path, cause, hint))
        elif label.label == "good" and defect_classes:
            hint = "Remove the mask if the part is good. Otherwise move the image, or pass it to --bad or --skip."
            self._category.problems.append(ValidationIssue(path, NORMAL_IMAGE_WITH_DEFECT_CAUSE, hint))

    def _report_unread_label_files(self, images: list[FileEntry], ground_truth: GroundTruthIndex) -> None:
        if not ground_truth.unread_files:
            return
        images_without_evidence = [
            image for image in images if not self._get_label(image).label and not ground_truth.has_ground_truth(image)
        ]
        files = find_unread_label_files(ground_truth.unread_files, images_without_evidence, ground_truth.files_by_image)
        self._category.problems.extend(iter_unread_label_file_issues(files, self._root))

    def _read_defect_classes(
        self, images: Sequence[FileEntry], ground_truth: GroundTruthIndex, classes: AnnotationClasses
    ) -> dict[FileEntry, set[str]]:
        reader = DefectClassReader(classes.normal_classes)

        def read_image_classes(image: FileEntry) -> tuple[FileEntry, set[str]]:
            masks = ground_truth.files_by_image.get(image, ())
            drawn_classes = reader.read_defect_classes(Path(image.filesystem_path), masks, self._get_path(image))
            return image, drawn_classes or classes.get_defect_tags(ground_truth.annotations_by_image.get(image, ()))

        results, errors = map_collecting_errors(read_image_classes, images)
        self._category.problems.extend(error.issue for error in errors if isinstance(error, InvalidFileError))
        return dict(results)

    def _create_sample(self, image: FileEntry, defect_type: str | None = None, masks: tuple[Path, ...] = ()) -> Sample:
        return Sample(
            path=self._get_path(image),
            file=Path(image.filesystem_path),
            is_anomaly=defect_type is not None,
            split=self._get_split(image),
            defect_type=defect_type,
            masks=masks,
        )

    def _add_sample(self, image: FileEntry, label: DirectoryLabel, masks: tuple[Path, ...]) -> None:
        sample = self._create_sample(image, label.defect_type, masks if label.label == "bad" else ())
        self._category.samples.append(sample)
        self._category.label_reasons[sample.path] = label.reason

    def _record_uncategorized_files(self) -> None:
        image_counts = Counter(file.directories for file in self._uncategorized_files if file.file_type == "image")
        for file in self._uncategorized_files:
            directory = file.directories
            if file.file_type == "text":
                continue  # recorded with the ground truth
            if file.file_type != "image":
                self._ignore_file(file, file.reason)
            elif image_counts[directory] <= MAX_ILLUSTRATION_COUNT or self._tree.is_documentation(directory):
                self._ignore_file(file, "an illustration, outside every category")
            else:
                skip_option = format_override_options("skip", directory, {file.suffix})
                hint = f"Move such images into a category, or exclude them with {skip_option}"
                self._category.problems.append(ValidationIssue(self._get_path(file), "is outside every category", hint))

    def _add_unlabeled_samples(self, file_lists: Iterable[list[FileEntry]]) -> None:
        self._category.unlabeled_samples.extend(map(self._create_sample, chain.from_iterable(file_lists)))

    def _report_unlabeled_files(self) -> None:
        self._add_unlabeled_samples(self._unlabeled_files.values())
        issues = iter_unlabeled_file_issues(self._unlabeled_files, self._root, self._tree, bool(self._category.samples))
        self._category.problems.extend(issues)


def _is_skipped_image(file: FileEntry) -> bool:
    if file.reason not in (SKIPPED_REASON, TEST_SET_REASON) or file.suffix.casefold() not in IMAGE_SUFFIXES:
        return False
    return not has_mask_filename(file) and not contains_mask_directory(file.directories)


def _infer_label_from_ground_truth(defect_classes: set[str], has_ground_truth: bool) -> DirectoryLabel:
    if defect_classes:
        defect_type = next(iter(defect_classes)) if len(defect_classes) == 1 else "combined"
        return DirectoryLabel("bad", "a defect is marked on it", defect_type)
    return DirectoryLabel("good", "nothing is marked on it" if has_ground_truth else "it has no mask or annotation")


def _is_generic_training_directory(subdirectories: PathComponents, has_annotations: bool) -> bool:
    """In an annotated dataset, an unannotated validation directory has probably lost its annotations."""
    normal_splits = ("train",) if has_annotations else ("train", "validation")
    if infer_split(subdirectories) not in normal_splits:
        return False
    return all(parse_directory_name(name).is_generic_container for name in subdirectories)
