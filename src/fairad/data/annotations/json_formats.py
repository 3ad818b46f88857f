"""Read LabelMe, COCO and Hugging Face's `metadata.jsonl`."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from fairad.data.annotations.records import (
    AnnotationFile,
    AnnotationShape,
    ImageAnnotation,
    ShapeType,
    create_box,
    parse_image_size,
    parse_points,
)
from fairad.data.tables import format_cell

_LABELME_HOLE_CLASSES = ("_background_", "__ignore__")
_LABELME_SHAPE_TYPES: dict[str | None, ShapeType] = {
    None: "polygon",
    "polygon": "polygon",
    "oriented_rectangle": "polygon",
    "line": "line",
    "linestrip": "line",
    "point": "point",
    "points": "point",
    "rectangle": "box",
    "circle": "circle",
    "mask": "pixels",
}


def read_json(_file: Path, text: str) -> AnnotationFile | None:
    may_be_labelme = '"shapes"' in text
    may_be_coco = '"annotations"' in text and '"file_name"' in text
    if not may_be_labelme and not may_be_coco:
        return None
    document = json.loads(text)
    if not isinstance(document, dict):
        return None
    if "shapes" in document:
        return AnnotationFile("LabelMe", (_parse_labelme(document),))
    if "images" in document and "annotations" in document:
        return AnnotationFile("COCO", _parse_coco(document))
    return None


def read_json_lines(_file: Path, text: str) -> AnnotationFile | None:
    first_line = text.lstrip().partition("\n")[0]
    if '"file_name"' not in first_line:
        return None
    rows = [json.loads(line) for line in text.split("\n") if line.strip()]
    if not any("label" in row or "labels" in row or "objects" in row for row in rows):
        return None
    return AnnotationFile("Hugging Face metadata", tuple(map(_parse_metadata_row, rows)))


def _parse_labelme(document: dict[str, Any]) -> ImageAnnotation:
    shapes = tuple(
        AnnotationShape(
            label=str(shape["label"]),
            shape_type=_LABELME_SHAPE_TYPES[shape.get("shape_type")],
            points=parse_points(shape["points"]),
            encoded_mask=shape.get("mask"),
            is_hole=shape["label"] in _LABELME_HOLE_CLASSES,
        )
        for shape in document["shapes"]
    )
    tags = tuple(name for name, is_set in (document.get("flags") or {}).items() if is_set)
    return ImageAnnotation(shapes, parse_image_size(document.get("imageWidth"), document.get("imageHeight")), tags=tags)


def _parse_coco(document: dict[str, Any]) -> tuple[ImageAnnotation, ...]:
    # Ids are compared as text, since tools mix 1, 1.0 and "1".
    class_names = {format_cell(entry["id"]): str(entry["name"]) for entry in document.get("categories", ())}
    images_by_id: dict[str, dict[str, Any]] = {}
    for image in document["images"]:
        image_id = format_cell(image["id"])
        if images_by_id.setdefault(image_id, image)["file_name"] != image["file_name"]:
            raise ValueError(f"two images have the id {image_id}")
    shapes_by_image_id = defaultdict(list)
    for annotation in document["annotations"]:
        image_id = format_cell(annotation["image_id"])
        if image_id not in images_by_id:
            raise ValueError(f"an annotation has the image_id {image_id}, which is not in `images`")
        label = class_names.get(format_cell(annotation.get("category_id")), "defect")
        shapes_by_image_id[image_id].append(_parse_coco_shape(annotation, label))
    return tuple(
        ImageAnnotation(
            tuple(shapes_by_image_id[image_id]),
            parse_image_size(image.get("width"), image.get("height")),
            image_name=str(image["file_name"]),
        )
        for image_id, image in images_by_id.items()
    )


def _parse_coco_shape(annotation: dict[str, Any], label: str) -> AnnotationShape:
    segmentation = annotation.get("segmentation")
    if isinstance(segmentation, list):
        segmentation = [polygon for polygon in segmentation if polygon != []]
    if segmentation:
        return AnnotationShape(label, "pixels", encoded_mask=segmentation)
    attributes = annotation.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None  # written by CVAT
    return _parse_coco_box(annotation["bbox"], label, float(rotation or 0))


def _parse_coco_box(box: list[Any], label: str, rotation: float = 0) -> AnnotationShape:
    x, y, width, height = map(float, box)
    return create_box(label, x, y, x + width - 1, y + height - 1, rotation)


def _parse_metadata_row(row: dict[str, Any]) -> ImageAnnotation:
    shapes: tuple[AnnotationShape, ...] = ()
    if "objects" in row:
        boxes = row["objects"]["bbox"]
        classes = row["objects"].get("category") or row["objects"].get("categories") or ["defect"] * len(boxes)
        labels = [name if isinstance(name, str) else f"class {name}" for name in classes]
        shapes = tuple(_parse_coco_box(box, label) for box, label in zip(boxes, labels, strict=True))
    value = row.get("label", row.get("labels", [] if "objects" in row else None))
    tags = tuple(map(format_cell, value if isinstance(value, list) else [value]))
    return ImageAnnotation(shapes, tags=tags, image_name=str(row["file_name"]))
