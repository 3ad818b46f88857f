"""Read an image's ground truth from mask images and annotation files."""

import hashlib
from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from fairad.data.annotations.class_names import find_mask_class_names
from fairad.data.annotations.formats import LABEL_FILE_SUFFIXES, read_annotations
from fairad.data.annotations.path_matching import AnnotationMatcher
from fairad.data.annotations.rasterization import rasterize_annotation
from fairad.data.annotations.records import AnnotationFile, ImageAnnotation, is_normal_class
from fairad.data.directory_names import parse_directory_name
from fairad.data.images import decode_image, read_bytes
from fairad.data.manifest import Sample
from fairad.data.masks import ClassIds, DefectMask, classify_image_content, decode_mask, format_mask_name
from fairad_schemas.errors import InputError, InvalidFileError

UNKNOWN_ANNOTATION_FORMAT_CAUSE = "is not a LabelMe, YOLO, COCO, Pascal VOC, CVAT, Roboflow or Hugging Face annotation"
NORMAL_IMAGE_WITH_DEFECT_CAUSE = "is labeled good, but its mask marks a defect"


def is_annotation_file(file: Path) -> bool:
    return file.suffix.casefold() in LABEL_FILE_SUFFIXES


def read_defect_mask(
    sample: Sample, shape: tuple[int, ...], orientation: int, normal_classes: Collection[str]
) -> DefectMask:
    """Return the union of the sample's masks and annotations. `orientation` is the image's EXIF orientation."""
    masks = []
    for file in sample.masks:
        name = format_mask_name(file, sample.path)
        if is_annotation_file(file):
            annotation = _read_image_annotation(file, sample.file)
            mask = rasterize_annotation(annotation, name, shape, orientation, normal_classes)
        else:
            content = read_bytes(file, name)
            mask = decode_mask(content, name, shape, orientation, _find_class_ids(file.parent, normal_classes))
            _reject_natural_image(mask, content, name)
        masks.append(mask)
    union = np.logical_or.reduce([mask.pixels for mask in masks])
    return DefectMask(union, min(mask.decoding_rule for mask in masks))


class DefectClassReader:
    """Reads an image's defect classes without decoding the image. Identical mask files are decoded once."""

    def __init__(self, normal_classes: Collection[str]) -> None:
        self._normal_classes = normal_classes
        self._has_defect_by_digest: dict[tuple[bytes, ClassIds | None], bool] = {}
        self._get_class_ids = cache(lambda directory: _find_class_ids(directory, normal_classes))

    def read_defect_classes(self, image_file: Path, mask_files: Sequence[Path], image_path: str) -> set[str]:
        """Return the annotated classes. A nonempty mask image has the class `defect`."""
        classes: set[str] = set()
        for file in mask_files:
            if is_annotation_file(file):
                annotation = _read_image_annotation(file, image_file)
                labels = [shape.label for shape in annotation.get_defect_shapes(self._normal_classes)]
                tags = [tag for tag in annotation.tags if tag not in self._normal_classes]
                classes.update(labels or [tag for tag in tags if parse_directory_name(tag).label == "bad"])
            elif self._has_defect(file, format_mask_name(file, image_path)):
                classes.add("defect")
        return classes

    def _has_defect(self, mask_file: Path, name: str) -> bool:
        content = read_bytes(mask_file, name)
        class_ids = self._get_class_ids(mask_file.parent)
        key = (hashlib.sha256(content).digest(), class_ids)
        if key not in self._has_defect_by_digest:
            mask = decode_mask(content, name, image_shape=None, class_ids=class_ids)
            _reject_natural_image(mask, content, name)
            self._has_defect_by_digest[key] = bool(mask.pixels.any())
        return self._has_defect_by_digest[key]


def _find_class_ids(mask_directory: Path, normal_classes: Collection[str]) -> ClassIds | None:
    names = find_mask_class_names(mask_directory)
    if not names:
        return None
    normal_ids = {class_id for class_id, name in names.items() if is_normal_class(name, normal_classes)}
    if parse_directory_name(names.get(0, "")).label != "bad":  # tables call the background `void`, `unlabeled`, etc.
        normal_ids.add(0)
    return ClassIds(frozenset(normal_ids), frozenset(names.keys() - normal_ids))


def _read_image_annotation(annotation_file: Path, image_file: Path) -> ImageAnnotation:
    annotations = read_annotations(annotation_file, annotation_file.name)
    if annotations is None:
        raise InvalidFileError(annotation_file.name, UNKNOWN_ANNOTATION_FORMAT_CAUSE)
    if annotations.is_sidecar:
        return annotations.annotations[0]
    annotation = _get_matcher(annotation_file, annotations).find_annotation(str(image_file))
    if annotation is None:
        hint = "Correct the image's path in that file."
        raise InvalidFileError(image_file.name, f"does not match exactly one image in {annotation_file.name}", hint)
    return annotation


@lru_cache(maxsize=16)
def _get_matcher(file: Path, annotations: AnnotationFile) -> AnnotationMatcher:
    return AnnotationMatcher(file, annotations)


def _reject_natural_image(mask: DefectMask, content: bytes, name: str) -> None:
    # The check decodes the file again, so it is limited to masks with many levels or mostly foreground.
    is_suspicious = mask.decoding_rule == "half_scale" or mask.pixels.mean() > 0.5
    if is_suspicious and _is_natural_image(content, name):
        raise InvalidFileError(name, "looks like a camera image, not a mask", "Rename it, or exclude it with --skip.")


def _is_natural_image(content: bytes, name: str) -> bool:
    try:
        return classify_image_content(decode_image(content, name)) == "natural"
    except InputError:  # floating-point values are valid in a mask, but not in an image
        return False
