"""Analytic confidence intervals that remain valid near 0 and 1, where a bootstrap interval collapses to a point."""

from collections.abc import Callable
from statistics import NormalDist

import numpy as np
import scipy

from fairad_schemas.arrays import Array
from fairad_stats.bootstrap import LOWER_QUANTILE, UPPER_QUANTILE

_Z_CRITICAL = NormalDist().inv_cdf(UPPER_QUANTILE)
_AUROC_MARGIN = 1e-12
_RECALL_GRID_SIZE = 2000
_BOUNDARY_TOLERANCE = 1e-9


def compute_intraclass_correlation(scores: Array, groups: Array) -> float:
    """Return the intraclass correlation of the score ranks, by one-way ANOVA.

    It uses scores, because predictions have no variance when all of them are correct.
    """
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    sample_count = len(scores)
    group_count = len(group_sizes)
    if group_count == sample_count:
        return 0.0
    if group_count == 1:
        return 1.0
    ranks = scipy.stats.rankdata(scores)
    group_means = np.bincount(group_indices, ranks) / group_sizes
    mean_square_between = (group_sizes * (group_means - ranks.mean()) ** 2).sum() / (group_count - 1)
    mean_square_within = ((ranks - group_means[group_indices]) ** 2).sum() / (sample_count - group_count)
    adjusted_group_size = (sample_count - (group_sizes**2).sum() / sample_count) / (group_count - 1)
    denominator = mean_square_between + (adjusted_group_size - 1) * mean_square_within
    if denominator == 0:
        return 1.0
    correlation = max(float((mean_square_between - mean_square_within) / denominator), 0.0)
    # With few groups the estimate can be low by chance, so it is shrunk toward 1 with the weight of two groups.
    return (correlation * (group_count - 1) + 2) / (group_count + 1)


def compute_effective_sample_size(groups: Array, correlation: float) -> float:
    """Return the sample count divided by Kish's design effect."""
    _, group_sizes = np.unique(groups, return_counts=True)
    design_effect = 1 + ((group_sizes**2).sum() / len(groups) - 1) * correlation
    return float(len(groups) / design_effect)


def compute_thresholded_correlation(score_correlation: float) -> float:
    """Return the maximum, over all thresholds, of the correlation of two thresholded Gaussian scores."""
    return float(2 / np.pi * np.arcsin(score_correlation))


def compute_clopper_pearson_interval(rate: float, sample_size: float) -> tuple[float, float]:
    """Return the exact binomial interval. `sample_size` may be fractional."""
    successes = rate * sample_size
    failures = (1 - rate) * sample_size
    lower = scipy.special.betaincinv(successes, failures + 1, LOWER_QUANTILE) if rate > 0 else 0
    upper = scipy.special.betaincinv(successes + 1, failures, UPPER_QUANTILE) if rate < 1 else 1
    return float(lower), float(upper)


def compute_auroc_interval(auroc: float, positive_count: float, negative_count: float) -> tuple[float, float]:
    """Return Newcombe's score interval: every true AUROC from which `auroc` is within 1.96 standard errors."""
    mean_class_size = (positive_count + negative_count) / 2
    pair_count = positive_count * negative_count

    def compute_excess_deviation(theta: float) -> float:
        """Positive if the true AUROC `theta` is outside the interval."""
        variance_factor = 1 + (mean_class_size - 1) * ((1 - theta) / (2 - theta) + theta / (1 + theta))
        return (auroc - theta) ** 2 - _Z_CRITICAL**2 * theta * (1 - theta) * variance_factor / pair_count

    interior_point = min(max(auroc, _AUROC_MARGIN), 1 - _AUROC_MARGIN)
    lower = _find_interval_limit(compute_excess_deviation, 0, interior_point)
    upper = _find_interval_limit(compute_excess_deviation, 1, interior_point)
    return min(lower, auroc), max(upper, auroc)


def compute_binormal_average_precision(auroc: float, prevalence: float) -> float:
    """Return the average precision at `auroc` if the scores of both classes are Gaussian with equal variance."""
    recall = (np.arange(_RECALL_GRID_SIZE) + 0.5) / _RECALL_GRID_SIZE
    fpr = scipy.special.ndtr(scipy.special.ndtri(recall) - np.sqrt(2) * scipy.special.ndtri(auroc))
    return float(np.mean(prevalence * recall / (prevalence * recall + (1 - prevalence) * fpr)))


def widen_pixel_interval(
    metric: str, value: float, interval: tuple[float, float], group_count: int
) -> tuple[float, float]:
    """Widen the bootstrap interval of a pixel metric where resamples cannot show its uncertainty.

    That is at 0 and 1, and for AUPIMO, which is near 0 or 1 on most images: the groups of one kind may all be absent
    from the sample. The Clopper-Pearson limit bounds their fraction.
    """
    if metric != "pixel_aupimo" and min(value, 1 - value) > _BOUNDARY_TOLERANCE:
        return interval
    lower, upper = interval
    _, unobserved_fraction = compute_clopper_pearson_interval(0, group_count)
    return min(lower, value * (1 - unobserved_fraction)), max(upper, value + (1 - value) * unobserved_fraction)


def _find_interval_limit(function: Callable[[float], float], boundary: float, interior_point: float) -> float:
    """Return the root of `function` between the two points, or `boundary` if `function` is not positive there."""
    if function(boundary) > 0:
        return float(scipy.optimize.brentq(function, boundary, interior_point))
    return float(boundary)
