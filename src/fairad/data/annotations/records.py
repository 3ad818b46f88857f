"""The records that every annotation reader returns, and the parsing that the readers share."""

import json
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from fairad.data.directory_names import parse_directory_name
from fairad.data.images import MAX_MEGAPIXELS, MAX_PIXEL_COUNT

Point = tuple[float, float]
ShapeType = Literal["polygon", "box", "rotated_box", "circle", "line", "point", "pixels"]

MAX_COORDINATE = 1e6
REEXPORT_HINT = "Export it again from the annotation tool."

_BACKGROUND_CLASSES = {"_background_", "__ignore__", "background"}


@dataclass(frozen=True)
class AnnotationShape:
    label: str
    shape_type: ShapeType
    points: tuple[Point, ...] = ()
    encoded_mask: Any = None
    """A COCO segmentation, the Base64 PNG of a LabelMe mask, or the run lengths of a CVAT mask as a tuple."""
    is_hole: bool = False
    """The shape erases the shapes before it."""


@dataclass(frozen=True)
class ImageAnnotation:
    shapes: tuple[AnnotationShape, ...] = ()
    image_size: tuple[int, int] | None = None
    """Width and height, if the file specifies them."""
    has_normalized_coordinates: bool = False
    """Coordinates are fractions of the image's width and height."""
    tags: tuple[str, ...] = ()
    """Classes of the whole image."""
    image_name: str | None = None
    """The image's path as the file gives it. None in a sidecar, which is matched by its own file name."""
    subset: str = ""
    """The split that the file gives, which distinguishes images of the same name."""

    @property
    def annotation_count(self) -> int:
        return len(self.shapes) + len(self.tags)

    def get_defect_shapes(self, normal_classes: Collection[str] = ()) -> list[AnnotationShape]:
        return [shape for shape in self.shapes if not is_normal_class(shape.label, normal_classes)]


@dataclass(frozen=True, eq=False)
class AnnotationFile:
    """Hashed by identity, so that a cache key does not traverse all annotations."""

    format_name: str
    annotations: tuple[ImageAnnotation, ...]

    @property
    def is_sidecar(self) -> bool:
        return len(self.annotations) == 1 and self.annotations[0].image_name is None


def is_normal_class(name: str, normal_classes: Collection[str] = ()) -> bool:
    """`normal_classes` are those that `--good` names."""
    is_background = name.casefold() in _BACKGROUND_CLASSES
    return is_background or name in normal_classes or parse_directory_name(name).label == "good"


def decode_text(content: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark, or else Windows-1252."""
    encoding = json.detect_encoding(content)
    try:
        return content.decode(encoding)
    except UnicodeDecodeError:
        return content.decode("cp1252" if encoding == "utf-8" else encoding, "replace")


def parse_points(pairs: Iterable[Any]) -> tuple[Point, ...]:
    points = tuple((float(x), float(y)) for x, y in pairs)
    if not points or not all(abs(value) < MAX_COORDINATE for point in points for value in point):
        raise ValueError(f"a shape has no points, or a coordinate beyond {MAX_COORDINATE:,.0f}")
    return points


def create_box(
    label: str, left: float, top: float, right: float, bottom: float, rotation: float = 0
) -> AnnotationShape:
    """The bounds are inclusive. `rotation` is in degrees, clockwise around the center."""
    if not rotation % 360:
        return AnnotationShape(label, "box", parse_points([(left, top), (right, bottom)]))
    corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
    center = ((left + right) / 2, (top + bottom) / 2)
    return AnnotationShape(label, "rotated_box", rotate_points(corners, center, rotation))


def rotate_points(points: Iterable[Point], center: Point, degrees: float) -> tuple[Point, ...]:
    origin = complex(*center)
    factor = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    rotated_points = (origin + (complex(*point) - origin) * factor for point in points)
    return parse_points((point.real, point.imag) for point in rotated_points)


def parse_image_size(raw_width: Any, raw_height: Any) -> tuple[int, int] | None:
    width = int(float(raw_width or 0))
    height = int(float(raw_height or 0))
    if width * height > MAX_PIXEL_COUNT:
        raise ValueError(f"its image size {width}×{height} exceeds {MAX_MEGAPIXELS} megapixels")
    return (width, height) if width > 0 and height > 0 else None
