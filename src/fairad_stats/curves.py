"""Ranking metrics from score histograms, vectorized over resamples.

A histogram has the shape `(resamples, bins)`, in descending order of score.
"""

import numpy as np

from fairad_schemas.arrays import Array, Floats


def compute_auroc(positives: Array, negatives: Array) -> Floats:
    negatives_below = negatives.sum(axis=1, keepdims=True) - negatives.cumsum(axis=1) + negatives / 2
    pair_counts = positives.sum(axis=1) * negatives.sum(axis=1)
    return np.asarray((positives * negatives_below).sum(axis=1) / pair_counts)


def compute_average_precision(positives: Array, negatives: Array) -> Floats:
    true_positives = positives.cumsum(axis=1)
    precision = true_positives / np.maximum(true_positives + negatives.cumsum(axis=1), 1)
    return np.asarray((positives * precision).sum(axis=1) / positives.sum(axis=1))


def compute_partial_area(fpr_before: Array, fpr_after: Array, fpr_limit: float) -> Floats:
    """Return the mean over [0, `fpr_limit`] of a curve that rises linearly from 0 at `fpr_before` to 1 at `fpr_after`.

    That is the detected fraction of one bin, with ties interpolated linearly.
    """
    ramp_width = np.clip(fpr_limit - fpr_before, 0, fpr_after - fpr_before)
    ramp_area = np.divide(
        ramp_width**2 / 2, fpr_after - fpr_before, out=np.zeros_like(ramp_width), where=ramp_width > 0
    )
    return np.asarray(np.minimum((ramp_area + np.maximum(fpr_limit - fpr_after, 0)) / fpr_limit, 1))


def compute_aupro(region_overlaps: Array, negatives: Array, fpr_limit: float) -> Floats:
    negative_counts = negatives.sum(axis=1, keepdims=True)
    false_positives = negatives.cumsum(axis=1)
    # Bins beyond the FPR limit add no area.
    bin_count = int((false_positives < fpr_limit * negative_counts).sum(axis=1).max()) + 1
    fpr_before = (false_positives - negatives)[:, :bin_count] / negative_counts
    fpr_after = false_positives[:, :bin_count] / negative_counts
    areas = compute_partial_area(fpr_before, fpr_after, fpr_limit)
    return np.asarray((region_overlaps[:, :bin_count] * areas).sum(axis=1) / region_overlaps.sum(axis=1))
