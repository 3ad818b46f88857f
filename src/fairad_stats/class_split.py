"""Statistics of the class-split study: mean class leakage, the AUROC of each round, and the diagnostic rates.

The SQL view `class_split_metrics` computes the intervals of the leakage and the rates. The bootstrap intervals here
only verify those that earlier releases stored, which are too narrow and are never printed.
"""

from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from fairad_schemas.arrays import Array, Bools, Floats, Ints
from fairad_stats.bootstrap import compute_percentile_interval
from fairad_stats.estimate import Estimate
from fairad_stats.image import ScoredSamples, estimate_auroc


def compute_chance_leakage(classes: Ints) -> float:
    """Return the probability that two random samples have different classes."""
    return float(1 - ((np.bincount(classes) / len(classes)) ** 2).sum())


def estimate_class_auroc(scores: Floats, is_held_out: Bools, groups: Array) -> Estimate:
    return estimate_auroc(ScoredSamples(scores, is_held_out, groups, weights=np.empty((0, len(scores)))))


def estimate_mean(values: Floats, weights: Floats) -> Estimate:
    mean = float(values.mean())
    return Estimate(mean, compute_percentile_interval(mean, weights @ values / weights.sum(axis=1)))


def compute_auroc_replicates(scores: Floats, is_positive: Bools, weights: Floats) -> Floats:
    """Approximate the AUROC for each row of `weights` to first order.

    Each sample contributes the fraction of its pairs with the other class that are ranked correctly.
    """
    is_negative = ~is_positive
    ranks = rankdata(scores)
    # For each class, one column has the contributions and the next one is the class indicator.
    terms = np.zeros((len(scores), 4))
    terms[is_positive, 0] = (ranks[is_positive] - rankdata(scores[is_positive])) / is_negative.sum()
    terms[is_positive, 1] = 1
    terms[is_negative, 2] = 1 - (ranks[is_negative] - rankdata(scores[is_negative])) / is_positive.sum()
    terms[is_negative, 3] = 1
    positive_sums, positive_counts, negative_sums, negative_counts = (weights @ terms).T
    auroc = terms[is_positive, 0].mean()
    return np.asarray(positive_sums / positive_counts + negative_sums / negative_counts - auroc)


def estimate_round_auroc(samples: ScoredSamples) -> Estimate:
    auroc = estimate_auroc(samples)
    replicates = compute_auroc_replicates(samples.scores, samples.is_anomaly, samples.weights)
    return Estimate(auroc.value, auroc.interval, replicates)


def compute_diagnostic_rates(aurocs: Array, epsilon: float) -> dict[str, Floats]:
    """Return each rate averaged over the scorers. `aurocs` has the shape `(..., scorers, classes)`."""
    offsets = np.round(aurocs - 0.5, 12)  # 0.55 − 0.5 exceeds 0.05 in floating point
    above_chance_rate = (offsets > epsilon).mean(axis=-1)
    below_chance_rate = (offsets < -epsilon).mean(axis=-1)
    rates_by_scorer = {
        "mean_auroc": aurocs.mean(axis=-1),
        "auroc_variance": aurocs.var(axis=-1),
        "inversion_rate": (offsets < 0).mean(axis=-1),
        "near_random_rate": (np.abs(offsets) <= epsilon).mean(axis=-1),
        "direction_instability": 1 - np.maximum(above_chance_rate, below_chance_rate),
    }
    return {name: rates.mean(axis=-1) for name, rates in rates_by_scorer.items()}


def estimate_diagnostic_rates(rounds: Sequence[Sequence[Estimate]], epsilon: float) -> dict[str, Estimate]:
    """`rounds` has, for each held-out class, the AUROC of each scorer with its replicates."""
    aurocs = np.array([[auroc.value for auroc in round_aurocs] for round_aurocs in rounds]).T
    auroc_replicates = np.array([[auroc.replicates for auroc in round_aurocs] for round_aurocs in rounds]).T
    rates = compute_diagnostic_rates(aurocs, epsilon)
    rate_replicates = compute_diagnostic_rates(auroc_replicates, epsilon)
    return {
        name: Estimate(float(rate), compute_percentile_interval(float(rate), rate_replicates[name]))
        for name, rate in rates.items()
    }
