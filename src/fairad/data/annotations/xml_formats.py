"""Read Pascal VOC and CVAT for images."""

import math
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from fairad.data.annotations.records import (
    AnnotationFile,
    AnnotationShape,
    ImageAnnotation,
    ShapeType,
    create_box,
    parse_image_size,
    parse_points,
    rotate_points,
)

_CVAT_POINT_SHAPE_TYPES: dict[str, ShapeType] = {"polygon": "polygon", "polyline": "line", "points": "point"}
_ELLIPSE_VERTEX_COUNT = 72


def read_xml(_file: Path, text: str) -> AnnotationFile | None:
    if "annotation" not in text:
        return None
    root = ElementTree.fromstring(text)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]  # without the namespace
    if root.tag == "annotation":
        return AnnotationFile("Pascal VOC", (_parse_voc(root),))
    if root.tag == "annotations" and root.find("image") is not None:
        return AnnotationFile("CVAT", tuple(map(_parse_cvat_image, root.findall("image"))))
    return None


def _parse_voc(root: Element) -> ImageAnnotation:
    shapes = []
    for element in root.iter("object"):
        # Pascal VOC coordinates are 1-based.
        bounds = [float(element.findtext(f"bndbox/{tag}", "")) - 1 for tag in ("xmin", "ymin", "xmax", "ymax")]
        shapes.append(create_box(element.findtext("name", "defect").strip(), *bounds))
    if not shapes and root.find(".//bndbox") is not None:
        raise ValueError("it has a <bndbox> outside an <object>")
    return ImageAnnotation(tuple(shapes), parse_image_size(root.findtext("size/width"), root.findtext("size/height")))


def _parse_cvat_image(image: Element) -> ImageAnnotation:
    return ImageAnnotation(
        shapes=tuple(_parse_cvat_shape(element) for element in image if element.tag != "tag"),
        image_size=parse_image_size(image.get("width"), image.get("height")),
        tags=tuple(element.attrib["label"] for element in image.findall("tag")),
        image_name=image.attrib["name"],
        subset=image.get("subset", ""),
    )


def _parse_cvat_shape(element: Element) -> AnnotationShape:
    def get_numbers(*names: str) -> list[float]:
        return [float(element.attrib[name]) for name in names]

    label = element.attrib["label"]
    rotation = float(element.get("rotation", 0))
    if element.tag == "box":
        left, top, right, bottom = get_numbers("xtl", "ytl", "xbr", "ybr")
        return create_box(label, left, top, right - 1, bottom - 1, rotation)
    if element.tag == "ellipse":
        x, y, x_radius, y_radius = get_numbers("cx", "cy", "rx", "ry")
        angles = [math.tau * index / _ELLIPSE_VERTEX_COUNT for index in range(_ELLIPSE_VERTEX_COUNT)]
        vertices = [(x + x_radius * math.cos(angle), y + y_radius * math.sin(angle)) for angle in angles]
        return AnnotationShape(label, "polygon", rotate_points(vertices, (x, y), rotation))
    if element.tag == "mask":
        left, top, width, height = get_numbers("left", "top", "width", "height")
        run_lengths = tuple(map(int, element.attrib["rle"].split(",")))
        if not parse_image_size(width, height) or min(run_lengths) < 0 or sum(run_lengths) != width * height:
            raise ValueError("the run lengths of a <mask> do not sum to its area")
        return AnnotationShape(label, "pixels", parse_points([(left, top), (left + width, top + height)]), run_lengths)
    if element.tag not in _CVAT_POINT_SHAPE_TYPES:
        raise ValueError(f"the shape <{element.tag}> is not supported")
    points = parse_points(pair.split(",") for pair in element.attrib["points"].split(";"))
    return AnnotationShape(label, _CVAT_POINT_SHAPE_TYPES[element.tag], points)
