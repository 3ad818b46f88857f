"""A paired test of two models on shared bootstrap resamples, and Holm's correction for multiple comparisons."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from fairad_schemas.arrays import Floats
from fairad_stats.bootstrap import UPPER_QUANTILE

MIN_DIFFERENCE = 1e-12
"""A smaller difference between metric values is rounding error."""
_MIN_VARIANCE = 1e-24


@dataclass(frozen=True)
class SeedEstimates:
    """One model's metric on one category: a value and a row of replicates for each seed."""

    values: Floats
    replicates: Floats


@dataclass(frozen=True)
class PairedDifference:
    value: float
    interval: tuple[float, float] | None
    """None if the replicates have no variance, which does not imply that the difference is certain."""
    p_value: float


def compute_paired_difference(
    first: Sequence[SeedEstimates], second: Sequence[SeedEstimates], group_counts: Sequence[int]
) -> PairedDifference:
    """Test the mean over categories of `first` − `second`.

    `group_counts` has the group count of each category's minority class. The bootstrap underestimates the variance
    of few groups, so the test applies Bessel's correction and Student's t distribution. The variance between seeds
    is added.
    """
    pairs = list(zip(first, second, strict=True))
    difference = float(np.mean([model.values.mean() - baseline.values.mean() for model, baseline in pairs]))
    if min(group_counts) < 2:
        return PairedDifference(difference, None, 1)

    variance_components: list[tuple[float, int]] = []  # (variance, degrees of freedom)
    for (model, baseline), group_count in zip(pairs, group_counts, strict=True):
        replicates = model.replicates.mean(axis=0) - baseline.replicates.mean(axis=0)
        variance_components.append((replicates.var(ddof=1) * group_count / (group_count - 1), group_count - 1))
        for seed_values in (model.values, baseline.values):
            seed_count = len(seed_values)
            if seed_count > 1:
                variance_components.append((float(seed_values.var(ddof=1)) / seed_count, seed_count - 1))
    variances, component_degrees = np.array(variance_components).T
    total_variance = variances.sum()
    if total_variance < _MIN_VARIANCE:
        if abs(difference) < MIN_DIFFERENCE:
            return PairedDifference(difference, None, 1.0)
        # All resamples agree, so use the sign test: the probability that all groups favor the same model.
        return PairedDifference(difference, None, min(2.0 ** (1 - sum(group_counts)), 1.0))

    standard_error = np.sqrt(total_variance) / len(group_counts)
    degrees_of_freedom = total_variance**2 / (variances**2 / component_degrees).sum()  # Welch-Satterthwaite
    half_width = float(special.stdtrit(degrees_of_freedom, UPPER_QUANTILE) * standard_error)
    p_value = float(2 * special.stdtr(degrees_of_freedom, -abs(difference) / standard_error))
    return PairedDifference(difference, (max(difference - half_width, -1), min(difference + half_width, 1)), p_value)


def adjust_p_values_holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return [min(float(p_value), 1.0) for p_value in adjusted]
