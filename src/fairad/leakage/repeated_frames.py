"""Find repeated frames of one part: bursts, video frames and re-encoded copies. This needs no model and no baseline.

After alignment and exposure correction, two frames of one part differ by white noise, and two parts by structure.
A Gaussian blur removes most of the variance of white noise, and little of the variance of structure.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from fairad.data.images import compute_white_level, decode_image, read_bytes
from fairad.leakage.groups import find_connected_components
from fairad_schemas.arrays import Array, Bools, Floats

_Window = tuple[slice, slice]

_THUMBNAIL_SIZE = 128
_MIN_THUMBNAIL_SIZE = 32
_DESCRIPTOR_SIZE = 16
_NEIGHBOR_COUNT = 2
_QUERY_BATCH_SIZE = 512
_MAX_SHIFT = 8
_MAX_GAIN = 2.5
_MAX_OVERLAY_FRACTION = 0.03
_MAX_SUBPIXEL_AREA_FRACTION = 1 / 8
"""Subpixel alignment needs a thumbnail with little noise. In a noisy one, similar parts differ only in position."""

_BLUR_KERNEL = np.asarray(cv2.getGaussianKernel(11, 1.5), np.float32)
_BLUR_NOISE_GAIN = float(np.square(_BLUR_KERNEL).sum()) ** 2
"""The factor by which the blur reduces the variance of white noise."""

# In gray levels
_CLIPPING_RANGE = (3, 240)
_CLIPPING_TOLERANCE = 4
_ROUNDING_VARIANCE = 0.25
_MAX_SENSOR_VARIANCE = 12**2
_MAX_SMALL_IMAGE_SENSOR_VARIANCE = 1.5**2
_SMALL_IMAGE_PIXEL_COUNT = 96**2
"""In fewer pixels, stronger noise hides the difference between similar parts."""

# Relative to blurred white noise
_MAX_RESIDUAL_VARIANCE = 2.0
_MAX_RESIDUAL_PEAK = 10.0
_MIN_DETAIL_VARIANCE = 5.0
_MIN_UNCLIPPED_PIXEL_COUNT = 200


@dataclass(frozen=True)
class Thumbnail:
    """A small grayscale copy of an image, with what is needed to model its noise."""

    pixels: Array
    area_fraction: float
    """Its pixel count relative to the original's. Downscaling reduces the variance of white noise by this factor."""
    jpeg_variance: float
    """The variance of the original's JPEG quantization error at the lowest frequencies; 0 for other formats."""


def create_thumbnail(pixels: Array, content: bytes) -> Thumbnail:
    """Create the thumbnail of the RGB image `pixels`, which was decoded from `content`."""
    height, width = pixels.shape[:2]
    gray = cv2.cvtColor(np.ascontiguousarray(pixels), cv2.COLOR_RGB2GRAY)
    size = (min(width, _THUMBNAIL_SIZE), min(height, _THUMBNAIL_SIZE))
    resized = cv2.resize(gray, size, interpolation=cv2.INTER_AREA)
    if resized.dtype != np.uint8:
        white_level = compute_white_level(int(np.quantile(resized, 0.999)))  # a hot pixel must not set the scale
        resized = cv2.convertScaleAbs(resized, alpha=255 / white_level)
    return Thumbnail(resized, resized.size / gray.size, _read_jpeg_variance(content))


def read_thumbnail(file: Path, display_path: str) -> Thumbnail:
    content = read_bytes(file, display_path)
    return create_thumbnail(decode_image(content, display_path), content)


def save_thumbnails(file: Path, thumbnails: Sequence[Thumbnail]) -> None:
    np.savez(
        file,
        pixels=np.concatenate([thumbnail.pixels.ravel() for thumbnail in thumbnails]),
        shapes=[thumbnail.pixels.shape for thumbnail in thumbnails],
        area_fractions=[thumbnail.area_fraction for thumbnail in thumbnails],
        jpeg_variances=[thumbnail.jpeg_variance for thumbnail in thumbnails],
    )


def load_thumbnails(file: Path) -> list[Thumbnail]:
    with np.load(file) as archive:
        shapes = archive["shapes"]
        flat_arrays = np.split(archive["pixels"], shapes.prod(axis=1).cumsum()[:-1])
        fields = zip(flat_arrays, shapes, archive["area_fractions"], archive["jpeg_variances"], strict=True)
    return [
        Thumbnail(pixels.reshape(shape), float(area_fraction), float(jpeg_variance))
        for pixels, shape, area_fraction, jpeg_variance in fields
    ]


def compute_global_descriptor(thumbnail: Thumbnail) -> Floats:
    """Return the coarse appearance as a unit vector, which is invariant to exposure."""
    size = (_DESCRIPTOR_SIZE, _DESCRIPTOR_SIZE)
    descriptor = cv2.resize(thumbnail.pixels.astype(np.float32), size, interpolation=cv2.INTER_AREA).ravel()
    descriptor = descriptor - descriptor.mean()
    return np.asarray(descriptor / (np.linalg.norm(descriptor) or 1), np.float32)


def group_repeated_frames(thumbnails: Sequence[Thumbnail]) -> list[int]:
    """Return for each thumbnail the lowest index in its group of repeated frames."""
    descriptors = np.array([compute_global_descriptor(thumbnail) for thumbnail in thumbnails])
    indices = range(len(thumbnails))
    is_repeated_by_pair: dict[tuple[int, int], bool] = {}
    # The nearest neighbors may divide a long burst into several groups, so repeat with one frame of each group.
    roots = list(indices)
    while True:
        for first, second in set(_iter_neighbor_pairs(descriptors, roots)) - is_repeated_by_pair.keys():
            is_repeated_by_pair[first, second] = is_repeated_frame(thumbnails[first], thumbnails[second])
        endpoints = [
            (index, pair) for pair, is_repeated in is_repeated_by_pair.items() if is_repeated for index in pair
        ]
        groups = find_connected_components(indices, endpoints)
        remaining_roots = sorted(set(groups))
        if len(remaining_roots) == len(roots):
            return groups
        roots = remaining_roots


def is_repeated_frame(first: Thumbnail, second: Thumbnail) -> bool:
    """Return True if the images have structure above their noise, and differ only by noise, exposure and a shift."""
    if first.pixels.shape != second.pixels.shape or min(first.pixels.shape) < _MIN_THUMBNAIL_SIZE:
        return False
    # The target has the higher contrast, since a gain below 1 would shrink the residual of any pair.
    source, target = sorted((first.pixels.astype(np.float32), second.pixels.astype(np.float32)), key=np.std)
    if target.std() > _MAX_GAIN * source.std():
        return False
    overlay = _find_fixed_overlay(target, source)
    target[overlay] = target.mean()
    source[overlay] = source.mean()
    target_window, source_window = _find_overlap_windows(target, source)
    target = target[target_window]
    source = source[source_window]
    is_visible = ~(overlay[target_window] | overlay[source_window])
    is_unclipped = _find_unclipped_pixels(target, source) & is_visible
    pixel_count = np.count_nonzero(is_unclipped)
    if pixel_count < _MIN_UNCLIPPED_PIXEL_COUNT:
        return False
    aligns_subpixel = max(first.area_fraction, second.area_fraction) <= _MAX_SUBPIXEL_AREA_FRACTION
    residual = _compute_residual(target, source, is_unclipped, aligns_subpixel) * is_visible

    # A fine texture also looks like white noise in a thumbnail, but is stronger than any sensor's noise.
    is_small = first.pixels.size < _SMALL_IMAGE_PIXEL_COUNT
    max_sensor_variance = _MAX_SMALL_IMAGE_SENSOR_VARIANCE if is_small else _MAX_SENSOR_VARIANCE
    max_sensor_variance *= first.area_fraction + second.area_fraction
    sensor_variance = min(float(np.square(residual).sum()) / pixel_count, max_sensor_variance)
    jpeg_variance = first.jpeg_variance * first.area_fraction + second.jpeg_variance * second.area_fraction
    noise_variance = (sensor_variance + jpeg_variance + _ROUNDING_VARIANCE) * _BLUR_NOISE_GAIN

    squared_residual = np.square(_blur_image(residual)) / noise_variance
    return bool(
        squared_residual.sum() / pixel_count <= _MAX_RESIDUAL_VARIANCE
        and squared_residual.max() <= _MAX_RESIDUAL_PEAK**2
        and _compute_detail_variance(target) >= _MIN_DETAIL_VARIANCE * noise_variance
    )


def _read_jpeg_variance(content: bytes) -> float:
    if not content.startswith(b"\xff\xd8"):
        return 0.0
    with Image.open(io.BytesIO(content)) as image:
        luminance_table = next(iter(getattr(image, "quantization", {}).values()), [0] * 64)
    steps = np.reshape(luminance_table, (8, 8))[:2, :2]
    return float(np.square(steps).mean()) / 12


def _iter_neighbor_pairs(descriptors: Floats, indices: list[int]) -> Iterator[tuple[int, int]]:
    """Pair each of `indices` with its nearest neighbors among them, lower index first."""
    candidates = descriptors[indices]
    for start in range(0, len(indices), _QUERY_BATCH_SIZE):
        similarities = candidates[start : start + _QUERY_BATCH_SIZE] @ candidates.T
        rows = np.arange(len(similarities))
        similarities[rows, start + rows] = -np.inf
        for _ in range(min(_NEIGHBOR_COUNT, len(indices) - 1)):
            columns = similarities.argmax(axis=1)
            similarities[rows, columns] = -np.inf
            for query, neighbor in zip((start + rows).tolist(), columns.tolist(), strict=True):
                yield indices[min(query, neighbor)], indices[max(query, neighbor)]


def _blur_image(image: Floats) -> Floats:
    return np.asarray(cv2.sepFilter2D(image, -1, _BLUR_KERNEL, _BLUR_KERNEL))


def _find_fixed_overlay(target: Floats, source: Floats) -> Bools:
    """Return the mask of a small white area in both images, such as glare or a caption, which no shift moves."""
    is_white = np.minimum(target, source) >= _CLIPPING_RANGE[1]
    if is_white.mean() > _MAX_OVERLAY_FRACTION:
        return np.zeros_like(is_white)
    return np.asarray(cv2.dilate(is_white.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0)


def _find_overlap_windows(target: Floats, source: Floats) -> tuple[_Window, _Window]:
    """Return the crops that remove a small shift, found by cross-correlation of the high-pass images."""
    height, width = target.shape
    target_spectrum = np.fft.rfft2(target - cv2.blur(target, (9, 9)))
    source_spectrum = np.fft.rfft2(source - cv2.blur(source, (9, 9)))
    correlation = np.fft.irfft2(target_spectrum * source_spectrum.conj(), (height, width))
    shifts = np.arange(-_MAX_SHIFT, _MAX_SHIFT + 1)
    row_index, column_index = divmod(int(correlation[np.ix_(shifts, shifts)].argmax()), len(shifts))

    def create_window(rows: int, columns: int) -> _Window:
        return slice(max(rows, 0), height + min(rows, 0)), slice(max(columns, 0), width + min(columns, 0))

    row_shift = shifts[row_index]
    column_shift = shifts[column_index]
    return create_window(row_shift, column_shift), create_window(-row_shift, -column_shift)


def _find_unclipped_pixels(target: Floats, source: Floats) -> Bools:
    low, high = _CLIPPING_RANGE
    is_in_range = (np.minimum(target, source) > low) & (np.maximum(target, source) < high)
    return np.asarray(cv2.erode(is_in_range.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0)


def _compute_residual(target: Floats, source: Floats, is_unclipped: Bools, aligns_subpixel: bool) -> Floats:
    """Return `target` minus its least-squares fit from `source`, with gain, offset and optionally a shift."""
    gradients = []
    if aligns_subpixel:
        gradients = [cv2.Sobel(source, -1, 1, 0, ksize=1), cv2.Sobel(source, -1, 0, 1, ksize=1)]
    regressors = np.stack([source, *gradients, np.ones_like(source)])
    # Fit on blurred images, in which the noise of `source` does not bias the gain.
    design = np.array([_blur_image(regressor * is_unclipped).ravel() for regressor in regressors], np.float64)
    response = _blur_image(target * is_unclipped).ravel()
    coefficients = np.linalg.lstsq(design @ design.T, design @ response)[0].astype(np.float32)
    residual = target - np.tensordot(coefficients, regressors, axes=1).clip(0, 255)
    # A clipped pixel does not follow the gain, so it counts only beyond the change that the gain can cause.
    tolerance = 255 * abs(coefficients[0] - 1) + _CLIPPING_TOLERANCE
    return np.asarray(np.where(is_unclipped, residual, residual - residual.clip(-tolerance, tolerance)))


def _compute_detail_variance(image: Floats) -> float:
    """Return the variance of a band-pass of `image`, which excludes both noise and uneven lighting."""
    blurred = _blur_image(image)
    detail = blurred - cv2.GaussianBlur(blurred, (0, 0), 4)
    return float(detail[_MAX_SHIFT:-_MAX_SHIFT, _MAX_SHIFT:-_MAX_SHIFT].var())
