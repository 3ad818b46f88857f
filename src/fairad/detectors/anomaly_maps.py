"""Anomaly map post-processing that the built-in detectors share."""

from functools import cache
from typing import Any, Literal

import numpy as np
from scipy.ndimage import gaussian_filter1d

from fairad_schemas.arrays import Floats

BoundaryMode = Literal["mirror", "reflect"]
"""As in `scipy.ndimage`."""


@cache
def build_blur_matrix(
    size: int, sigma: float, mode: BoundaryMode = "mirror", upsampled_size: int | None = None
) -> Floats:
    """Return the float32 matrix that applies a Gaussian blur along one axis. The result is cached: do not modify it.

    Args:
        size: The length of the input axis.
        sigma: The standard deviation, in output pixels.
        mode: How the axis is extended beyond its ends.
        upsampled_size: If set, nearest-neighbor upsampling to this length precedes the blur.
    """
    matrix = np.eye(size, dtype=np.float32)
    if upsampled_size is not None:
        matrix = matrix[np.arange(upsampled_size) * size // upsampled_size]
    blur_matrix: Floats = gaussian_filter1d(matrix, sigma, axis=0, mode=mode)
    return blur_matrix


def blur_maps(maps: Any, shape: tuple[int, int], sigma: float, mode: BoundaryMode = "reflect") -> Any:
    """Blur the last two axes of an array or a symbolic ONNX tensor, which have the lengths `shape`."""
    row_blur, column_blur = (build_blur_matrix(length, sigma, mode) for length in shape)
    return row_blur @ maps @ column_blur.T


def compute_top_k(value_count: int, fraction: float) -> int:
    """Return how many of a map's highest values are averaged into the image score."""
    return max(round(fraction * value_count), 1)
