"""The stratified group bootstrap. Resamples are rows of weights, so that one matrix product evaluates all of them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import scipy

from fairad_schemas.arrays import Array, Bools, Floats
from fairad_stats.rng import StableGenerator

CONFIDENCE_LEVEL = 0.95
LOWER_QUANTILE = (1 - CONFIDENCE_LEVEL) / 2
UPPER_QUANTILE = 1 - LOWER_QUANTILE
_EPSILON = 1e-12


def sample_group_weights(groups: Sequence[Hashable], labels: Sequence[Hashable], resamples: int, seed: int) -> Floats:
    """Return how often each sample is drawn, as `(resamples, samples)`. Groups with one label set form a stratum."""
    _, group_indices = np.unique(np.asarray(groups), return_inverse=True)
    labels_by_group: dict[int, set[Hashable]] = defaultdict(set)
    for group, label in zip(group_indices.tolist(), labels, strict=True):
        labels_by_group[group].add(label)
    strata: dict[frozenset[Hashable], list[int]] = defaultdict(list)
    for group in sorted(labels_by_group):
        strata[frozenset(labels_by_group[group])].append(group)

    rng = StableGenerator(seed)
    group_weights = np.empty((resamples, len(labels_by_group)))
    for stratum in strata.values():
        probabilities = np.full(len(stratum), 1 / len(stratum))
        group_weights[:, stratum] = rng.multinomial(len(stratum), probabilities, resamples)
    return group_weights[:, group_indices]


def count_minority_class_groups(weights: Floats, is_anomaly: Bools) -> int:
    """Return the group count of the class with fewer groups. Samples of one group have identical weight columns."""
    return min(len({column.tobytes() for column in weights.T[mask]}) for mask in (is_anomaly, ~is_anomaly))


def compute_percentile_interval(
    value: float, replicates: Array, upper_replicates: Array | None = None
) -> tuple[float, float]:
    """Return the percentile interval of `replicates`, extended to contain `value`.

    If `upper_replicates` is given, the upper limit is computed from it instead.
    """
    if upper_replicates is None:
        lower, upper = np.quantile(replicates, [LOWER_QUANTILE, UPPER_QUANTILE])
    else:
        lower = np.quantile(replicates, LOWER_QUANTILE)
        upper = np.quantile(upper_replicates, UPPER_QUANTILE)
    return min(float(lower), value), max(float(upper), value)


def compute_small_sample_interval(value: float, replicates: Array, group_count: int) -> tuple[float, float]:
    """Return an interval for a proportion. With few groups, replicates understate its variance and skewness.

    It is the union of the percentile interval, rescaled from the normal to Student's t distribution, and a
    t interval on the logit scale.
    """
    if group_count < 2:
        return 0.0, 1.0
    if np.ptp(replicates) < _EPSILON:
        # All sampled groups agree. The Clopper-Pearson limit bounds the fraction of groups that would not.
        unobserved_fraction = 1 - LOWER_QUANTILE ** (1 / group_count)
        return value * (1 - unobserved_fraction), value + (1 - value) * unobserved_fraction

    degrees_of_freedom = group_count - 1
    t_quantile = scipy.special.stdtrit(degrees_of_freedom, UPPER_QUANTILE)
    critical_value = t_quantile * np.sqrt(group_count / degrees_of_freedom)
    scale = critical_value / scipy.special.ndtri(UPPER_QUANTILE)
    lower, upper = (value + (limit - value) * scale for limit in compute_percentile_interval(value, replicates))

    expit_slope = max(value * (1 - value), np.mean(replicates * (1 - replicates)), _EPSILON)
    half_width = critical_value * np.std(replicates, ddof=1) / expit_slope
    logit_lower, logit_upper = scipy.special.expit(scipy.special.logit(value) + np.array([-half_width, half_width]))
    return float(max(min(lower, logit_lower), 0)), float(min(max(upper, logit_upper), 1))
