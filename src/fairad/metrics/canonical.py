"""Resize anomaly maps and masks to the protocol's resolution, identically for every model."""

from functools import lru_cache

import cv2
import numpy as np

from fairad_schemas.arrays import Array, Bools, Floats
from fairad_schemas.errors import RunError
from fairad_stats.rng import StableGenerator


def resize_anomaly_map(anomaly_map: Array, shape: tuple[int, int]) -> Floats:
    """Resize bilinearly in float32, with half-pixel centers and no antialiasing. The rounding varies by machine."""
    scores = _validate_anomaly_map(anomaly_map)
    if scores.shape == shape:
        return scores
    return np.asarray(cv2.resize(scores, shape[::-1], interpolation=cv2.INTER_LINEAR))


def resize_anomaly_map_reproducibly(anomaly_map: Array, shape: tuple[int, int]) -> Floats:
    """Like `resize_anomaly_map`, with the same rounding on every machine, for a map that the gate resizes again."""
    scores = _validate_anomaly_map(anomaly_map)
    if scores.shape == shape:
        return scores
    if _is_opencv_equivalent(scores.shape, shape):  # it is faster
        return resize_anomaly_map(scores, shape)
    return _interpolate_bilinearly(scores, shape)


def resize_defect_mask(mask: Bools, shape: tuple[int, int]) -> Bools:
    return cv2.resize(mask.astype(np.uint8), shape[::-1], interpolation=cv2.INTER_NEAREST) > 0


def _validate_anomaly_map(anomaly_map: Array) -> Floats:
    if anomaly_map.ndim != 2 or not anomaly_map.size:
        raise RunError(f"an anomaly map must be 2-D and not empty, got shape {anomaly_map.shape}")
    with np.errstate(over="ignore"):
        scores = np.ascontiguousarray(anomaly_map, np.float32)
    if not np.isfinite(scores).all():
        raise RunError("an anomaly map contains NaN or infinite values")
    return scores


@lru_cache(maxsize=1024)
def _is_opencv_equivalent(source_shape: tuple[int, int], shape: tuple[int, int]) -> bool:
    probe = StableGenerator(0).random(source_shape, np.float32)
    return np.array_equal(resize_anomaly_map(probe, shape), _interpolate_bilinearly(probe, shape))


def _interpolate_bilinearly(scores: Floats, shape: tuple[int, int]) -> Floats:
    """Round as OpenCV does with Intel IPP on AVX2, which is its default on x86. Stored runs depend on this rounding."""
    return _interpolate_rows(np.ascontiguousarray(_interpolate_rows(scores.T, shape[1]).T), shape[0])


def _interpolate_rows(scores: Floats, row_count: int) -> Floats:
    coordinates = (np.arange(row_count) + 0.5) * (len(scores) / row_count) - 0.5
    fractions, source_rows = np.modf(coordinates.clip(min=0))
    differences = np.diff(scores, axis=0, append=scores[-1:])
    output = np.empty((row_count, scores.shape[1]), np.float32)
    for index in range(len(scores)):
        rows = slice(*np.searchsorted(source_rows, [index, index + 1]))
        # The product of two float32 values is exact in float64, as in a fused multiply-add.
        products = fractions[rows, None].astype(np.float32) * differences[index].astype(np.float64)
        np.add(products, scores[index], out=output[rows])
    return output
