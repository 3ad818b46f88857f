"""Compare an image size with those of a model's fit images, and select the size of a portable file."""

import re
from collections import Counter
from collections.abc import Collection

from fairad.data.region import ImageShape
from fairad.pipeline.stored_model import StoredModel
from fairad_schemas.errors import InputError, format_truncated_list

_SIZE_TOLERANCE = 0.05


def count_image_shapes(model: StoredModel) -> Counter[ImageShape]:
    """Count the fit images by shape. A model of release 0.1.0 has only the manifest of its run."""
    rows = model.fit.read_table("good_looks").to_pylist() or model.run.read_table("split_manifest").to_pylist()
    return Counter((row["height"], row["width"]) for row in rows)


def describe_size_mismatch(shape: ImageShape, fit_heights: Collection[int], fit_widths: Collection[int]) -> str | None:
    """Return a phrase that completes the sentence "The image is ...", or None if `shape` is within the range."""
    height, width = shape
    if _is_size_in_range(width, fit_widths) and _is_size_in_range(height, fit_heights):
        return None
    return f"{width}×{height}, and the model was fitted on {_format_range(fit_widths)}×{_format_range(fit_heights)}"


def select_portable_shape(model: StoredModel, image_size: str | None) -> ImageShape:
    """Return the shape that `image_size` names as WIDTHxHEIGHT, or else the one shape of the fit images."""
    shapes = [shape for shape, _ in count_image_shapes(model).most_common()]
    if image_size is None:
        if len(shapes) == 1:
            return shapes[0]
        sizes = format_truncated_list([f"{width}x{height}" for height, width in shapes])
        raise InputError(
            f"--portable fixes the input size, but the fit images have {len(shapes)} sizes: {sizes}. "
            "Pass the camera's size as --image-size, or export without --portable, which takes any size."
        )
    match = re.fullmatch(r"(\d+)[x×](\d+)", str(image_size))
    if not match:
        raise InputError(f"--image-size must be WIDTHxHEIGHT, such as 1280x960, got {image_size!r}.")
    shape = (int(match[2]), int(match[1]))
    if mismatch := describe_size_mismatch(shape, *zip(*shapes, strict=True)):
        raise InputError(f"--image-size is {mismatch}. The threshold does not cover that: fit on images of that size.")
    if model.preprocessing.region:
        model.preprocessing.region.require_compatible_shape(shape, "--image-size")
    return shape


def _is_size_in_range(size: int, fit_sizes: Collection[int]) -> bool:
    return bool(min(fit_sizes) * (1 - _SIZE_TOLERANCE) <= size <= max(fit_sizes) * (1 + _SIZE_TOLERANCE))


def _format_range(values: Collection[int]) -> str:
    if min(values) == max(values):
        return str(min(values))
    return f"{min(values)}–{max(values)}"
