"""Pixel-level thresholds from the anomaly maps of the validation images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairad_schemas.arrays import Floats

_SEGMENTATION_STD_FACTOR = 3


@dataclass(frozen=True)
class PixelThresholds:
    quantile: float
    segmentation: float
    """The baseline threshold of MVTec AD 2: the mean plus three standard deviations."""


def compute_pixel_thresholds(maps: Sequence[Floats], quantile: float) -> PixelThresholds | None:
    """Return the thresholds of all pixels pooled, or None if `maps` is empty."""
    if not len(maps):
        return None
    sizes, means, variances = np.transpose(
        [(scores.size, scores.mean(dtype=np.float64), scores.var(dtype=np.float64)) for scores in maps]
    )
    mean = np.average(means, weights=sizes)
    std = math.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes))
    pixel_count = int(sizes.sum())
    rank_from_top = pixel_count - math.ceil((pixel_count - 1) * quantile)
    return PixelThresholds(
        quantile=_find_kth_largest(maps, rank_from_top),
        segmentation=float(np.float32(mean + _SEGMENTATION_STD_FACTOR * std)),
    )


def _find_kth_largest(maps: Sequence[Floats], k: int) -> float:
    """Load one map at a time, and retain fewer than 2k scores between maps."""
    candidates = np.empty(0, np.float32)
    lower_bound = -np.inf
    for scores in maps:
        candidates = np.concatenate([candidates, scores[scores > lower_bound]])
        if len(candidates) >= 2 * k:
            candidates = np.partition(candidates, -k)[-k:]
            lower_bound = candidates[0]
    return float(np.partition(candidates, -k)[-k])
