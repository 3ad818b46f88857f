"""Global image statistics for drift and validity, which are sensitive to lighting and optics but not to defects."""

from dataclasses import dataclass

import cv2
import numpy as np

from fairad.data.images import compute_white_level
from fairad.data.region import ImageShape, Region, resize_mask_nearest
from fairad_schemas.arrays import Array

THUMBNAIL_SIDE_LENGTH = 256
MASK_EROSION_SIZE = 5
EPSILON_FRACTION = 0.01
"""This fraction of the white level is added before a logarithm or a division, to suppress noise in dark images."""

_MAP_SAMPLE_SIDE_LENGTH = 128


@dataclass(frozen=True)
class ImageStatistics:
    is_grey: bool
    brightness: float
    """The geometric mean, in the image's value range."""
    contrast: float
    sharpness: float
    warmth: float
    """The ratio of the red mean to the blue mean."""
    lean_x: float
    lean_y: float
    """The offset of the bright pixels from the dark ones along each axis, as a fraction of the side length."""


def compute_image_statistics(pixels: Array, region: Region | None) -> ImageStatistics:
    shape = (pixels.shape[0], pixels.shape[1])
    thumbnail = _downscale_image(pixels[region.get_crop_slices(shape)] if region else pixels)
    mask = _build_statistics_mask(region, shape, thumbnail.shape[:2])
    red, green, blue, _ = cv2.mean(thumbnail, mask)
    white_level = 255 if pixels.dtype == np.uint8 else compute_white_level(int(thumbnail.max()))
    epsilon = EPSILON_FRACTION * white_level

    grayscale = cv2.cvtColor(thumbnail.astype(np.float32), cv2.COLOR_RGB2GRAY)
    mean, standard_deviation = (value.item() for value in cv2.meanStdDev(grayscale, mask=mask))
    deviations = (grayscale - mean) * mask
    total_deviation = float(np.abs(deviations).sum()) + epsilon
    mean_log = cv2.mean(np.log(grayscale + epsilon), mask)[0]
    mean_laplacian = cv2.mean(np.abs(cv2.Laplacian(grayscale, cv2.CV_32F)), mask)[0]
    return ImageStatistics(
        is_grey=red == green == blue,
        brightness=max(float(np.exp(mean_log)) - epsilon, 0),
        contrast=standard_deviation / (mean + epsilon),
        sharpness=mean_laplacian / (standard_deviation + epsilon / 10),
        warmth=(red + epsilon) / (blue + epsilon),
        lean_x=_compute_first_moment(deviations.sum(axis=0)) / total_deviation,
        lean_y=_compute_first_moment(deviations.sum(axis=1)) / total_deviation,
    )


def compute_map_level(anomaly_map: Array) -> float:
    """Return the map's lower quartile, which is robust even to a large defect."""
    row_step, column_step = (length // _MAP_SAMPLE_SIDE_LENGTH + 1 for length in anomaly_map.shape[:2])
    values = anomaly_map[::row_step, ::column_step]
    region_values = values[values > values.min()]  # a map is at its minimum outside the region of interest
    return float(np.quantile(region_values if region_values.size else values, 0.25))


def _downscale_image(pixels: Array) -> Array:
    """Downscale by an integer factor, for which OpenCV is fastest."""
    factor = max(int(np.sqrt(pixels.shape[0] * pixels.shape[1]) / THUMBNAIL_SIDE_LENGTH + 0.5), 1)
    factor = min(factor, *pixels.shape[:2])
    height = pixels.shape[0] // factor
    width = pixels.shape[1] // factor
    cropped = np.ascontiguousarray(pixels[: height * factor, : width * factor])
    return cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)


def _build_statistics_mask(region: Region | None, image_shape: ImageShape, thumbnail_shape: tuple[int, ...]) -> Array:
    """Return a nonempty uint8 mask of the thumbnail pixels to measure."""
    if region:
        cropped_mask = region.get_mask(image_shape)[region.get_crop_slices(image_shape)]
        mask = resize_mask_nearest(cropped_mask, thumbnail_shape).view(np.uint8)
        # Downscaling mixes outside pixels into the region's border.
        eroded_mask = cv2.erode(mask, np.ones((MASK_EROSION_SIZE, MASK_EROSION_SIZE), np.uint8))
        if eroded_mask.any():
            return eroded_mask
        if mask.any():
            return mask
    return np.ones(thumbnail_shape, np.uint8)


def _compute_first_moment(profile: Array) -> float:
    return float(profile @ np.linspace(0, 1, len(profile)))
