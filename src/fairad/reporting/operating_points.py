"""The error counts that other thresholds would have had on a test set."""

from dataclasses import dataclass

import numpy as np

from fairad_schemas.arrays import Floats

_MIN_DIGIT_COUNT = 5
_FLOAT64_DIGIT_COUNT = 17


@dataclass(frozen=True)
class OperatingPoint:
    threshold: float
    false_positive_count: int
    false_negative_count: int
    is_frozen: bool


def compute_operating_points(
    normal_scores: Floats, anomalous_scores: Floats, frozen_threshold: float | None
) -> list[OperatingPoint]:
    """Return the frozen threshold and the Pareto front of the two error counts, by descending threshold.

    Each threshold is rounded to as few digits as keep its counts.
    """
    scores = np.unique([*normal_scores, *anomalous_scores])
    bounds = _compute_interval_bounds(scores)
    fp_counts = len(normal_scores) - np.searchsorted(np.sort(normal_scores), bounds[:-1], side="right")
    fn_counts = np.searchsorted(np.sort(anomalous_scores), bounds[:-1], side="right")
    # An interval is dominated if a neighbor has fewer errors of one type and no more of the other.
    is_on_front = (np.diff(fp_counts, prepend=-1) != 0) & (np.diff(fn_counts, append=-1) != 0)
    thresholds, frozen_index = _list_thresholds(scores, frozen_threshold)
    if frozen_index is not None:
        is_on_front[frozen_index] = True
    return [
        OperatingPoint(
            threshold=_round_within_interval(thresholds[index], scores),
            false_positive_count=int(fp_counts[index]),
            false_negative_count=int(fn_counts[index]),
            is_frozen=index == frozen_index,
        )
        for index in reversed(np.flatnonzero(is_on_front).tolist())
    ]


def list_distinct_thresholds(scores: Floats, frozen_threshold: float | None) -> tuple[list[float], int | None]:
    """Return one threshold for each set of flagged images, ascending, and the index of the frozen one among them."""
    scores = np.unique(scores)
    thresholds, frozen_index = _list_thresholds(scores, frozen_threshold)
    return [_round_within_interval(threshold, scores) for threshold in thresholds], frozen_index


def _list_thresholds(sorted_scores: Floats, frozen_threshold: float | None) -> tuple[list[float], int | None]:
    """Return the midpoint of each interval between scores. The frozen threshold replaces that of its interval."""
    bounds = _compute_interval_bounds(sorted_scores)
    midpoints = (bounds[:-1] + bounds[1:]) / 2
    # The midpoint of adjacent floats may round up.
    thresholds: list[float] = np.where(midpoints < bounds[1:], midpoints, bounds[:-1]).tolist()
    if frozen_threshold is None:
        return thresholds, None
    frozen_index = int(np.searchsorted(sorted_scores, frozen_threshold, side="right"))
    thresholds[frozen_index] = float(frozen_threshold)
    return thresholds, frozen_index


def _compute_interval_bounds(sorted_scores: Floats) -> Floats:
    """Every threshold in [bounds[i], bounds[i + 1]) has the same counts. The first interval flags every image."""
    margin = max(np.ptp(sorted_scores) / 50 or 1, np.spacing(np.abs(sorted_scores).max()))
    return np.concatenate([sorted_scores[:1] - margin, sorted_scores, sorted_scores[-1:] + margin])


def _round_within_interval(threshold: float, sorted_scores: Floats) -> float:
    interval_index = np.searchsorted(sorted_scores, threshold, side="right")
    for digit_count in range(_MIN_DIGIT_COUNT, _FLOAT64_DIGIT_COUNT):
        rounded = float(f"{threshold:.{digit_count}g}")
        if np.searchsorted(sorted_scores, rounded, side="right") == interval_index:
            return rounded
    return threshold
