"""Decision thresholds from held-out scores of normal images, and their false positive rates (FPR)."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import scipy

from fairad_schemas.arrays import Array
from fairad_schemas.protocols import CalibrationProtocol, InspectionProtocol
from fairad_stats.intervals import (
    compute_effective_sample_size,
    compute_intraclass_correlation,
    compute_thresholded_correlation,
)

DEFAULT_TARGET_FPR = 0.05
FPR_BOUND_CONFIDENCE = 0.95
MIN_VALIDATION_IMAGE_COUNT = 5
_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True)
class ThresholdRule:
    """How a threshold follows from held-out scores."""

    name: Literal["quantile", "conformal", "cross_fit"]
    """`cross_fit` is the conformal rule applied to cross-fitted scores."""
    level: float | None
    """The quantile or the target FPR. None selects `DEFAULT_TARGET_FPR`, or the lowest attainable FPR if higher."""
    counts_groups: bool = True
    """Whether the conformal rank counts groups. Otherwise it counts images."""

    @classmethod
    def from_protocol(cls, protocol: InspectionProtocol | CalibrationProtocol) -> Self:
        if isinstance(protocol, CalibrationProtocol):
            return cls("cross_fit", protocol.false_alarms)
        name, level = protocol.threshold_rule
        return cls(name, level, counts_groups=protocol.conformal_groups)


@dataclass(frozen=True)
class CalibratedThreshold:
    value: float
    level: float
    """The quantile, or the FPR that the threshold guarantees on average over calibration sets."""
    quantile: float
    """The position of `value` among the sorted scores, from 0 to 1."""
    fpr_upper_bound: float | None = None
    """Bounds the FPR of this threshold with `FPR_BOUND_CONFIDENCE`; None for the quantile rule."""


def compute_threshold(scores: Array, groups: Array, rule: ThresholdRule) -> CalibratedThreshold:
    """Compute the threshold above which an image is anomalous.

    The conformal rule gives each group a total weight of 1 (Lee, Barber and Willett, 2023).

    Args:
        scores: Held-out scores of normal images.
        groups: The group id of each score.
        rule: The rule to apply. A target FPR needs `compute_min_calibration_size` groups.
    """
    scores = np.asarray(scores, np.float64)
    if rule.name == "quantile":
        assert rule.level is not None
        return CalibratedThreshold(float(np.quantile(scores, rule.level)), rule.level, rule.level)

    unit_ids = groups if rule.counts_groups else np.arange(len(scores))
    _, group_indices, group_sizes = np.unique(unit_ids, return_inverse=True, return_counts=True)
    group_count = len(group_sizes)
    target_fpr = rule.level or max(DEFAULT_TARGET_FPR, compute_min_target_fpr(group_count))
    weights = 1 / group_sizes[group_indices]
    order = np.argsort(scores, kind="stable")
    required_weight = (group_count + 1) * (1 - target_fpr) - _ROUNDING_TOLERANCE
    index = np.flatnonzero(weights[order].cumsum() >= required_weight)[0]
    value = float(scores[order[index]])

    accepted_count = math.floor(weights[scores <= value].sum() + _ROUNDING_TOLERANCE)
    upper_bound = 1.0
    if accepted_count:
        upper_bound = scipy.special.betaincinv(group_count + 1 - accepted_count, accepted_count, FPR_BOUND_CONFIDENCE)
    return CalibratedThreshold(value, target_fpr, float(index / max(len(scores) - 1, 1)), float(upper_bound))


def compute_min_flagging_fpr(scores: Array, groups: Array, score: float) -> float | None:
    """Return the lowest target FPR whose conformal threshold is below `score`, or None if there is none.

    This is the conformal p-value of `score` among the held-out `scores`, in which each group has a total weight of 1.
    """
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    lower_weight = float((1 / group_sizes[group_indices])[np.asarray(scores) < score].sum())
    return 1 - lower_weight / (len(group_sizes) + 1) if lower_weight else None


def compute_min_target_fpr(group_count: int) -> float:
    """Return the lowest FPR that a conformal threshold can guarantee with `group_count` calibration groups."""
    return 1 / (group_count + 1)


def compute_min_calibration_size(target_fpr: float) -> int:
    """Return the number of calibration groups that a conformal threshold needs to guarantee `target_fpr`."""
    return math.ceil(1 / target_fpr - _ROUNDING_TOLERANCE) - 1


def compute_expected_fpr(scores: Array, groups: Array, rule: ThresholdRule) -> float:
    alpha, beta = _get_fpr_beta_parameters(scores, groups, compute_threshold(scores, groups, rule))
    return alpha / (alpha + beta)


def compute_excess_fpr_p_value(
    validation_scores: Array, validation_groups: Array, test_scores: Array, test_groups: Array, rule: ThresholdRule
) -> float:
    """Return the probability of at least this many false positives, if the normal images are exchangeable."""
    threshold = compute_threshold(validation_scores, validation_groups, rule)
    alpha, beta = _get_fpr_beta_parameters(validation_scores, validation_groups, threshold)
    trial_count = max(round(_count_independent_samples(test_scores, test_groups)), 1)
    false_positive_count = round(float((test_scores > threshold.value).mean()) * trial_count)
    return float(scipy.stats.betabinom.sf(false_positive_count - 1, trial_count, alpha, beta))


def compute_shift_p_value(
    validation_scores: Array, validation_groups: Array, test_scores: Array, test_groups: Array
) -> float:
    """Return the Mann-Whitney p-value, on group means, that validation and normal test scores share a distribution."""
    validation_means = _compute_group_means(validation_scores, validation_groups)
    test_means = _compute_group_means(test_scores, test_groups)
    if not np.ptp(np.concatenate([validation_means, test_means])):
        return 1.0
    return float(scipy.stats.mannwhitneyu(validation_means, test_means).pvalue)


def _get_fpr_beta_parameters(scores: Array, groups: Array, threshold: CalibratedThreshold) -> tuple[float, float]:
    """The true FPR is beta-distributed: a new normal score is equally likely to have any rank among `scores`."""
    sample_size = _count_independent_samples(scores, groups)
    rank = 1 + (sample_size - 1) * threshold.quantile
    return sample_size + 1 - rank, rank


def _count_independent_samples(scores: Array, groups: Array) -> float:
    correlation = compute_thresholded_correlation(compute_intraclass_correlation(scores, groups))
    return compute_effective_sample_size(groups, correlation)


def _compute_group_means(scores: Array, groups: Array) -> Array:
    _, group_indices = np.unique(groups, return_inverse=True)
    return np.bincount(group_indices, scores) / np.bincount(group_indices)
