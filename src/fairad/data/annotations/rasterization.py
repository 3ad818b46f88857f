"""Rasterize the shapes of an annotation to a mask."""

import base64
import io
import math
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from fairad.data.annotations.records import (
    MAX_COORDINATE,
    REEXPORT_HINT,
    AnnotationShape,
    ImageAnnotation,
    is_normal_class,
)
from fairad.data.masks import DefectMask, align_mask_to_image
from fairad_schemas.errors import InvalidFileError

# LabelMe's defaults.
_LINE_WIDTH = 10
_POINT_RADIUS = 5


def rasterize_annotation(
    annotation: ImageAnnotation,
    name: str,
    image_shape: tuple[int, ...],
    image_orientation: int,
    normal_classes: Collection[str],
) -> DefectMask:
    canvas = Image.new("L", annotation.image_size or (image_shape[1], image_shape[0]))
    shapes = annotation.get_defect_shapes(normal_classes)
    try:
        for shape in annotation.shapes:
            if shape.is_hole or not is_normal_class(shape.label, normal_classes):
                _draw_shape(canvas, shape, annotation.has_normalized_coordinates)
    except (ValueError, TypeError, KeyError, IndexError, OSError) as error:
        raise InvalidFileError(name, f"has a shape that cannot be drawn ({error})", REEXPORT_HINT) from error
    pixels = np.asarray(align_mask_to_image(canvas, name, image_shape, image_orientation)) > 0
    has_boxes = any(shape.shape_type in ("box", "rotated_box") for shape in shapes)
    return DefectMask(pixels, "box" if has_boxes else "outline")


def _draw_shape(canvas: Image.Image, shape: AnnotationShape, has_normalized_coordinates: bool) -> None:
    x_scale, y_scale = canvas.size if has_normalized_coordinates else (1, 1)
    points = [(round(x * x_scale), round(y * y_scale)) for x, y in shape.points]
    draw = ImageDraw.Draw(canvas)
    fill = 0 if shape.is_hole else 1
    if shape.shape_type == "box":
        left = min(x for x, _ in points)
        top = min(y for _, y in points)
        right = max(x for x, _ in points)
        bottom = max(y for _, y in points)
        if has_normalized_coordinates:  # these denote pixel edges, so the upper bounds are exclusive
            right = max(right - 1, left)
            bottom = max(bottom - 1, top)
        draw.rectangle((left, top, right, bottom), fill=fill)
    elif shape.shape_type in ("polygon", "rotated_box"):
        draw.polygon(points * 2 if len(points) == 1 else points, fill=fill, outline=fill)  # Pillow needs two points
    elif shape.shape_type == "line":
        draw.line(points, fill=fill, width=_LINE_WIDTH)
    elif shape.shape_type == "circle":
        draw.circle(points[0], radius=math.dist(*points), fill=fill)
    elif shape.shape_type == "point":
        for point in points:
            draw.circle(point, radius=_POINT_RADIUS, fill=fill)
    elif isinstance(shape.encoded_mask, str):
        patch = Image.open(io.BytesIO(base64.b64decode(shape.encoded_mask)), formats=["PNG"])
        canvas.paste(fill, points[0], Image.fromarray(np.asarray(patch.convert("L")) > 0))
    elif isinstance(shape.encoded_mask, tuple):
        (left, top), (right, bottom) = points
        run_values = np.arange(len(shape.encoded_mask)) % 2 == 1
        pixels = np.repeat(run_values, shape.encoded_mask).reshape(bottom - top, right - left)
        canvas.paste(fill, (left, top), Image.fromarray(pixels))
    elif shape.shape_type == "pixels":
        canvas.paste(fill, (0, 0), _decode_coco_segmentation(shape.encoded_mask, *canvas.size))


def _decode_coco_segmentation(segmentation: Any, width: int, height: int) -> Image.Image:
    """Decode a list of polygons, or a compressed or uncompressed run-length encoding (RLE)."""
    from pycocotools import mask as coco_mask

    if isinstance(segmentation, list):
        if any(len(polygon) < 6 or max(map(abs, polygon)) > MAX_COORDINATE for polygon in segmentation):
            raise ValueError(f"a polygon has fewer than 3 points, or a coordinate beyond {MAX_COORDINATE:,.0f}")
        rle = coco_mask.merge(coco_mask.frPyObjects(segmentation, height, width))
    elif segmentation["size"] != [height, width]:
        raise ValueError(f"its run-length encoding has the size {segmentation['size']}, not {[height, width]}")
    elif isinstance(segmentation["counts"], list):
        rle = coco_mask.frPyObjects(segmentation, height, width)
    else:
        rle = segmentation
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return Image.fromarray(coco_mask.decode(rle) > 0)
