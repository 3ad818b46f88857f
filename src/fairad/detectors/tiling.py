"""Split an image into overlapping tiles, and stitch the tiles' anomaly maps together."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import product

import numpy as np

from fairad.data.region import CropSlices, ImageShape
from fairad.metrics.canonical import resize_anomaly_map
from fairad_schemas.arrays import Array, Floats


def compute_tile_stride(tile_length: int, overlap: float) -> Fraction:
    """Return the maximum offset between adjacent tiles. A fraction makes the tile count independent of rounding."""
    return Fraction(tile_length * (1 - overlap)).limit_denominator(1000)


def compute_tile_boxes(image_shape: ImageShape, tile_shape: ImageShape, overlap: float) -> list[CropSlices]:
    """Return evenly spaced tiles that cover the image, in row-major order.

    Adjacent tiles overlap by at least the fraction `overlap` of their side length.
    """
    row_slices = _compute_axis_slices(image_shape[0], tile_shape[0], overlap)
    column_slices = _compute_axis_slices(image_shape[1], tile_shape[1], overlap)
    return list(product(row_slices, column_slices))


def compute_blend_weights(tile_shape: ImageShape) -> Floats:
    """Return a 2-D Hann window. It is almost 0 at the border, so that overlapping tiles leave no seam."""
    row_weights, column_weights = (np.sin(np.pi * (np.arange(length) + 0.5) / length) ** 2 for length in tile_shape)
    return np.outer(row_weights, column_weights).astype(np.float32)


def stitch_tile_maps(
    maps: Sequence[Array], boxes: Sequence[CropSlices], image_shape: ImageShape, tile_shape: ImageShape
) -> Floats:
    """Return the weighted average of the tiles' maps. Pixels that no tile covers get the minimum of the others."""
    stitched_map = np.zeros(image_shape, np.float32)
    weight_sums = np.zeros(image_shape, np.float32)
    weights = compute_blend_weights(tile_shape)
    for anomaly_map, box in zip(maps, boxes, strict=True):
        stitched_map[box] += weights * resize_anomaly_map(anomaly_map, tile_shape)
        weight_sums[box] += weights
    is_covered = weight_sums > 0
    np.divide(stitched_map, weight_sums, out=stitched_map, where=is_covered)
    stitched_map[~is_covered] = stitched_map.min(where=is_covered, initial=np.inf)
    return stitched_map


def _compute_axis_slices(image_length: int, tile_length: int, overlap: float) -> list[slice]:
    last_start = image_length - tile_length
    tile_count = math.ceil(last_start / compute_tile_stride(tile_length, overlap)) + 1
    interval_count = max(tile_count - 1, 1)
    # `index * last_start / interval_count`, rounded half up in integer arithmetic.
    starts = ((2 * index * last_start + interval_count) // (2 * interval_count) for index in range(tile_count))
    return [slice(start, start + tile_length) for start in starts]
