"""Read YOLO's text files, with boxes or polygons."""

import re
from collections.abc import Mapping
from pathlib import Path

from fairad.data.annotations.class_names import find_yolo_class_names
from fairad.data.annotations.records import AnnotationFile, AnnotationShape, ImageAnnotation, create_box, parse_points

YOLO_FORMAT_NAME = "YOLO"

_CLASS_ID_PATTERN = re.compile(r"\d+(\.0*)?(e\+\d+)?")  # NumPy writes 0 as 0.0 or 0.000e+00
_MIN_VALUE_COUNT = 4


def read_yolo(file: Path, text: str) -> AnnotationFile | None:
    rows = [line.split() for line in text.splitlines() if line.strip()]
    if rows and not (_CLASS_ID_PATTERN.fullmatch(rows[0][0]) and len(rows[0]) > _MIN_VALUE_COUNT):
        return None
    class_names = find_yolo_class_names(file.parent) if rows else {}
    shapes = tuple(_parse_row(row, class_names) for row in rows)
    return AnnotationFile(YOLO_FORMAT_NAME, (ImageAnnotation(shapes, has_normalized_coordinates=True),))


def _parse_row(row: list[str], class_names: Mapping[int, str]) -> AnnotationShape:
    class_value, *values = map(float, row)
    if not class_value.is_integer() or len(values) < _MIN_VALUE_COUNT:
        raise ValueError(f"a line needs an integer class id and at least {_MIN_VALUE_COUNT} coordinates")
    if not all(-0.5 <= value <= 1.5 for value in values):
        raise ValueError("YOLO coordinates must be fractions of the image size, from 0 to 1")
    label = class_names.get(int(class_value), f"class {int(class_value)}")
    if len(values) in (4, 5):  # the fifth value is a confidence
        x, y, width, height = values[:4]
        return create_box(label, x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return AnnotationShape(label, "polygon", parse_points(zip(values[::2], values[1::2], strict=False)))
