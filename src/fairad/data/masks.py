"""Decode mask images of any encoding to boolean arrays, and distinguish masks from natural images."""

from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Literal, cast

import cv2
import numpy as np
import PIL
from PIL import Image

from fairad.data.images import apply_orientation, decode_image, open_image, read_bytes, require_single_frame
from fairad.runtime.content_cache import get_or_compute
from fairad_schemas.arrays import Array, Bools
from fairad_schemas.errors import InputError, InvalidFileError

ImageContentType = Literal["natural", "mask", "ambiguous"]

MAX_CLASS_COUNT = 32
IGNORE_INDEX = 255
_VOC_IGNORE_COLOR = [224, 224, 192]
_MIN_LOSSY_LEVEL = 8
_RINGING_KERNEL_SIZE = 31
_MIN_FLAT_FRACTION = 0.2
"""Class ids fill areas, so at least this fraction of their pixels has a zero gradient. Soft edges have less."""
_SAMPLE_SIDE_LENGTH = 512


@dataclass(frozen=True)
class DefectMask:
    pixels: Bools
    decoding_rule: str


@dataclass(frozen=True)
class ClassIds:
    """The pixel values of a class table."""

    normal: frozenset[int]
    anomalous: frozenset[int]


def format_mask_name(mask_file: Path, image_path: str) -> str:
    """Return the name of a mask for error messages."""
    return f"the mask {mask_file.name} of {image_path}"


def decode_mask(
    content: bytes,
    name: str,
    image_shape: tuple[int, ...] | None,
    image_orientation: int = 1,
    class_ids: ClassIds | None = None,
) -> DefectMask:
    """Decode and binarize a mask. With `image_shape`, also align it with its EXIF-oriented image."""
    with open_image(content, name) as image:
        require_single_frame(image, name)
        is_lossy_webp = image.format == "WEBP" and b"VP8L" not in content[:64]
        is_lossy = is_lossy_webp or image.format in ("JPEG", "MPO", "AVIF")
        if is_lossy:
            image.draft("L", image.size)  # JPEG stores luma at full resolution, and chroma at half
        aligned = align_mask_to_image(image, name, image_shape, image_orientation)
        if class_ids and not is_lossy and (mask := _decode_class_ids(aligned, class_ids, name)):
            return mask
        levels = np.asarray(aligned.convert("L")) if is_lossy else _extract_levels(aligned)
    if not np.isfinite(levels.max()):
        raise InvalidFileError(name, "holds NaN or infinite values")
    mask = _binarize_lossy_levels(levels, name) if is_lossy else binarize_levels(levels)
    if _get_border_pixels(mask.pixels).all() and 0.5 < mask.pixels.mean() < 1:
        raise InvalidFileError(name, "looks inverted (its whole border is foreground)", "Draw defects light on black.")
    return mask


def align_mask_to_image(
    mask: Image.Image, name: str, image_shape: tuple[int, ...] | None, image_orientation: int
) -> Image.Image:
    aligned = apply_orientation(mask)
    if image_shape is None:
        return aligned
    if aligned.size[::-1] != image_shape and image_orientation != 1:
        # The annotation tool ignored EXIF, so the mask needs the same rotation as its image.
        aligned = apply_orientation(mask, image_orientation)
    if aligned.size[::-1] != image_shape:
        cause = f"is {mask.width}×{mask.height}, but its image is {image_shape[1]}×{image_shape[0]}"
        raise InvalidFileError(name, cause, "Save it at the size of its image, or pass --image-only.")
    return aligned


def classify_image_file(file: Path) -> ImageContentType:
    namespace = f"content type {cv2.__version__} {PIL.__version__} {np.__version__}"
    try:
        content = read_bytes(file, file.name)
        result = get_or_compute(namespace, content, lambda: classify_image_content(decode_image(content, file.name)))
        return cast(ImageContentType, result)
    except InputError:
        return "ambiguous"  # the error is reported when the file is decoded for use


def classify_image_content(pixels: Array) -> ImageContentType:
    """A mask is piecewise constant, whereas a natural image has noise or texture, at least on the object."""
    step = max(max(pixels.shape[:2]) // _SAMPLE_SIDE_LENGTH, 1)
    channels = np.moveaxis(pixels[::step, ::step], 2, 0)
    levels = reduce(np.maximum, channels).astype(np.float32)
    flat_fraction = float(_find_flat_pixels(levels).mean())
    level_count = len(np.unique(levels))
    foreground = levels[levels > levels.max() / 2]
    is_foreground_uniform = (
        level_count <= MAX_CLASS_COUNT or np.median(np.abs(foreground - np.median(foreground))) <= 0.015 * levels.max()
    )
    has_textured_object = not is_foreground_uniform and foreground.size > 0.1 * levels.size
    if level_count > 4 and (flat_fraction < _MIN_FLAT_FRACTION or has_textured_object):
        return "natural"
    has_black_background = (levels == 0).mean() >= 0.5
    is_foreground_tiny = foreground.size < 0.02 * levels.size
    if has_black_background and flat_fraction >= 0.5 and (is_foreground_uniform or is_foreground_tiny):
        return "mask"
    return "ambiguous"


def _decode_class_ids(image: Image.Image, class_ids: ClassIds, name: str) -> DefectMask | None:
    """Return None if the mask is not drawn in the values of its class table."""
    values = np.asarray(image)
    if image.mode == "RGB" and (values == values[..., :1]).all():
        values = values[..., 0]
    if values.ndim != 2 or image.mode == "1":
        return None
    unknown_values = values[~np.isin(values, [0, *class_ids.normal, *class_ids.anomalous])]
    if unknown_values.size and not np.isin(values, list(class_ids.normal - {0})).any():
        return None
    if (unknown_values != IGNORE_INDEX).any():
        cause = f"has the pixel value {unknown_values.min()}, which its class table does not list"
        raise InvalidFileError(name, cause, "Add the class to the table.")
    return DefectMask(np.isin(values, list(class_ids.anomalous)), "not_background")


def _extract_levels(image: Image.Image) -> Array:
    """Return one value per pixel, with the minimum on the background."""
    if image.mode in ("P", "L") and _has_ignore_index(image):
        indices = np.asarray(image)
        return np.where(indices == IGNORE_INDEX, np.uint8(0), indices)
    if image.mode == "1":
        return np.asarray(image.convert("L"))
    if image.mode in ("L", "I", "F") or image.mode.startswith("I;16"):
        return np.asarray(image)

    rgba = np.asarray(image.convert("RGBA"))
    red, green, blue, alpha = np.moveaxis(rgba, 2, 0)
    if alpha.min() < alpha.max():
        visible_colors = rgba[alpha > 0, :3]
        is_color_on_black = visible_colors.max() > 0 and (visible_colors.max(axis=1) == 0).mean() > 0.5
        if not is_color_on_black:
            return np.asarray(alpha)
    packed_colors = red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    if image.mode == "P" and packed_colors.min() == packed_colors.max():
        return np.asarray(image)
    is_grayscale = (red == green).all() and (green == blue).all()
    border_colors, counts = np.unique(_get_border_pixels(packed_colors), return_counts=True)
    if is_grayscale or border_colors[0] == 0:
        return np.asarray(np.maximum(np.maximum(red, green), blue))
    background_color = border_colors[counts.argmax()]
    return np.asarray(packed_colors != background_color, np.uint8)


def _has_ignore_index(image: Image.Image) -> bool:
    """Detect the Pascal VOC convention, where 255 alongside small class ids marks unlabeled pixels."""
    values = np.flatnonzero(image.histogram())
    if values[0] != 0 or values[-1] != IGNORE_INDEX or values[-2] > MAX_CLASS_COUNT:
        return False
    if image.mode == "P":
        palette = image.getpalette() or []
        return len(values) > 2 or palette[-3:] == _VOC_IGNORE_COLOR
    if len(values) == 2:
        return False
    # The small values may instead be the interpolated edge of a resized 0/255 mask.
    indices = np.asarray(image)
    is_class_id = (indices > 0) & (indices < IGNORE_INDEX)
    return bool((is_class_id & _find_flat_pixels(indices)).sum() > _MIN_FLAT_FRACTION * is_class_id.sum())


def _find_flat_pixels(levels: Array) -> Bools:
    """Return the pixels whose 3×3 neighborhood is constant."""
    gradient = cv2.morphologyEx(levels.astype(np.float32), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    return np.asarray(gradient == 0)


def _get_border_pixels(pixels: Array) -> Array:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def binarize_levels(levels: Array) -> DefectMask:
    min_level = levels.min()
    max_level = levels.max()
    foreground = levels > (min_level if min_level < max_level else 0)
    full_scale = _infer_full_scale(levels.dtype, max_level)
    if max_level <= full_scale / 8 or not (foreground & (levels < max_level)).any():
        return DefectMask(foreground, "not_background")
    # A blurred thin line never reaches the level at which it was drawn, so its maximum is not that level.
    is_drawn_at_max_level = max_level <= full_scale / 2 or bool(_find_flat_pixels(levels)[levels == max_level].any())
    threshold = (float(max_level) if is_drawn_at_max_level else full_scale) / 2
    weak_foreground = foreground & (levels <= threshold)
    if weak_foreground.any() and _has_soft_edges(levels, foreground, weak_foreground):
        return DefectMask(levels > threshold, "half_scale")
    return DefectMask(foreground, "not_background")


def _infer_full_scale(dtype: np.dtype, max_level: float) -> int:
    if dtype.kind == "f" and max_level <= 1:
        return 1
    return 255 if max_level <= 255 else 65535


def _has_soft_edges(levels: Array, foreground: Bools, weak_foreground: Bools) -> bool:
    """Class ids are few and fill areas, whereas a soft edge has many values or is nowhere flat."""
    level_count = len(np.unique(levels[foreground]))
    if level_count <= 3:
        return False
    if level_count > MAX_CLASS_COUNT:
        return True
    return bool((_find_flat_pixels(levels) & weak_foreground).sum() < _MIN_FLAT_FRACTION * weak_foreground.sum())


def _binarize_lossy_levels(luma: Array, name: str) -> DefectMask:
    """Threshold each defect at half of its local maximum, since class colors differ in luma."""
    background_level = int(np.median(_get_border_pixels(luma)))
    levels = luma if background_level > 127 else cv2.absdiff(luma, np.full_like(luma, background_level))
    if 0 < levels.max() < _MIN_LOSSY_LEVEL:
        raise InvalidFileError(name, "is too faint to distinguish from compression noise", "Save masks as PNG.")
    local_max = cv2.dilate(levels, np.ones((_RINGING_KERNEL_SIZE, _RINGING_KERNEL_SIZE), np.uint8))
    return DefectMask((levels > local_max / 2) & (local_max >= _MIN_LOSSY_LEVEL), "half_scale")
