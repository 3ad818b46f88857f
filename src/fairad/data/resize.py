"""Antialiased resizing in float32, which matches torchvision without importing it."""

from functools import lru_cache

import cv2
import numpy as np
import scipy

from fairad_schemas.arrays import Array, Floats

BICUBIC_COEFFICIENTS = (1.5, -2.5, 0.0, 1.0), (-0.5, 2.5, -4.0, 2.0)
"""The polynomials of the Keys cubic kernel, for distances in [0, 1) and in [1, 2)."""


def resize_image(pixels: Array, height: int, width: int, bicubic: bool = False) -> Floats:
    """Resize an `(H, W, C)` array without rescaling its values."""
    input_height, input_width, channel_count = pixels.shape
    if _is_grayscale_rgb(pixels):
        channel = resize_image(cv2.extractChannel(pixels, 0)[..., None], height, width, bicubic)
        return np.asarray(cv2.cvtColor(channel, cv2.COLOR_GRAY2RGB))
    vertical_matrix = build_resize_matrix(input_height, height, 1, bicubic)
    horizontal_matrix = build_resize_matrix(input_width, width, channel_count, bicubic)
    rows = vertical_matrix @ pixels.reshape(input_height, -1).astype(np.float32, copy=False)
    # OpenCV transposes several times as fast as NumPy.
    return np.asarray(cv2.transpose(horizontal_matrix @ cv2.transpose(rows))).reshape(height, width, channel_count)


@lru_cache(maxsize=256)
def build_resize_matrix(
    input_size: int, output_size: int, channel_count: int = 1, bicubic: bool = False
) -> scipy.sparse.csr_array:
    """Return the weights that resize one axis, with a triangle or Keys cubic kernel scaled to the coarser grid."""
    kernel_scale = max(input_size / output_size, 1)
    radius = 2 * kernel_scale if bicubic else kernel_scale
    centers = (np.arange(output_size) + 0.5) * input_size / output_size
    input_indices = (np.floor(centers - radius)[:, None] + np.arange(np.ceil(2 * radius) + 1)).astype(np.int64)
    distances = np.abs(input_indices + 0.5 - centers[:, None]) / kernel_scale
    weights = _evaluate_cubic_kernel(distances) if bicubic else np.clip(1 - distances, 0, None)
    weights[(input_indices < 0) | (input_indices >= input_size)] = 0
    weights /= weights.sum(axis=1, keepdims=True)
    output_indices, taps = weights.nonzero()
    coordinates = (output_indices, input_indices[output_indices, taps])
    matrix = scipy.sparse.coo_array((weights[output_indices, taps], coordinates), shape=(output_size, input_size))
    return scipy.sparse.kron(matrix, scipy.sparse.eye_array(channel_count), format="csr").astype(np.float32)


def _is_grayscale_rgb(pixels: Array) -> bool:
    if pixels.shape[2] != 3 or pixels.dtype not in (np.uint8, np.uint16):
        return False
    middle_row = pixels[len(pixels) // 2]
    if (middle_row != middle_row[:, :1]).any():  # rejects most color images early
        return False
    red, green, blue = cv2.split(pixels)
    return np.array_equal(red, green) and np.array_equal(green, blue)


def _evaluate_cubic_kernel(distances: Floats) -> Floats:
    pieces = [np.polyval(coefficients, distances) for coefficients in BICUBIC_COEFFICIENTS]
    return np.asarray(np.select([distances < 1, distances < 2], pieces))
