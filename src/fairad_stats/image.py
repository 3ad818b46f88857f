"""Image-level metrics with confidence intervals."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fairad_schemas.arrays import Array, Bools, Floats
from fairad_schemas.errors import RunError
from fairad_schemas.metric_names import PRESORTED_PERCENTS
from fairad_stats import curves, intervals
from fairad_stats.bootstrap import compute_percentile_interval
from fairad_stats.estimate import Estimate


@dataclass(frozen=True)
class ScoredSamples:
    """Scored samples, with their bootstrap weights of shape `(resamples, samples)`."""

    scores: Floats
    is_anomaly: Bools
    groups: Array
    weights: Floats

    def __post_init__(self) -> None:
        if not np.isfinite(self.scores).all():
            raise RunError("The scores contain NaN or infinite values.")
        if self.is_anomaly.all() or not self.is_anomaly.any():
            raise RunError(
                "Image metrics need both normal and anomalous images; "
                f"{np.count_nonzero(self.is_anomaly)} of {len(self.is_anomaly)} are anomalous."
            )

    def select_rows(self, mask: Bools) -> Self:
        return type(self)(self.scores[mask], self.is_anomaly[mask], self.groups[mask], self.weights[:, mask])

    def count_by_score(self, weights: Floats | None = None) -> tuple[Floats, Floats]:
        """Return the anomalous and normal counts at each distinct score, descending. Default: one row of ones."""
        if weights is None:
            weights = np.ones((1, len(self.scores)))
        order = np.argsort(-self.scores, kind="stable")
        bin_starts = np.flatnonzero(np.diff(self.scores[order], prepend=np.inf))
        anomalous_counts, normal_counts = (
            np.add.reduceat((weights * class_mask)[:, order], bin_starts, axis=1)
            for class_mask in (self.is_anomaly, ~self.is_anomaly)
        )
        return anomalous_counts, normal_counts

    def compute_effective_size(self, mask: Bools, is_thresholded: bool) -> float:
        """Return the effective sample size of the samples in `mask`, summed over the two classes."""
        effective_size = 0.0
        for class_mask in (self.is_anomaly, ~self.is_anomaly):
            if not (mask & class_mask).any():
                continue
            correlation = intervals.compute_intraclass_correlation(self.scores[class_mask], self.groups[class_mask])
            if is_thresholded:
                correlation = intervals.compute_thresholded_correlation(correlation)
            effective_size += intervals.compute_effective_sample_size(self.groups[mask & class_mask], correlation)
        return effective_size


def estimate_auroc(samples: ScoredSamples) -> Estimate:
    auroc = float(curves.compute_auroc(*samples.count_by_score())[0])
    anomalous_size = samples.compute_effective_size(samples.is_anomaly, is_thresholded=False)
    normal_size = samples.compute_effective_size(~samples.is_anomaly, is_thresholded=False)
    return Estimate(auroc, intervals.compute_auroc_interval(auroc, anomalous_size, normal_size))


def compute_ranking_metrics(samples: ScoredSamples) -> dict[str, Estimate]:
    histograms = samples.count_by_score(np.vstack([np.ones(len(samples.scores)), samples.weights]))
    auroc = estimate_auroc(samples)
    assert auroc.value is not None and auroc.interval is not None

    average_precisions = curves.compute_average_precision(*histograms)
    average_precision = float(average_precisions[0])
    replicates = average_precisions[1:]
    bootstrap_lower, bootstrap_upper = compute_percentile_interval(average_precision, replicates)
    # With few misranked pairs the bootstrap interval collapses, so it is joined with the transformed AUROC interval.
    prevalence = float(samples.is_anomaly.mean())
    binormal_lower, binormal_upper, binormal_value = (
        intervals.compute_binormal_average_precision(area, prevalence) for area in (*auroc.interval, auroc.value)
    )
    lower = max(min(bootstrap_lower, average_precision + binormal_lower - binormal_value), 0)
    upper = min(max(bootstrap_upper, average_precision + binormal_upper - binormal_value), 1)
    return {
        "image_auroc": Estimate(auroc.value, auroc.interval, curves.compute_auroc(*histograms)[1:]),
        "image_average_precision": Estimate(min(average_precision, 1), (lower, upper), replicates),
    }


def estimate_rate(samples: ScoredSamples, is_success: Bools, mask: Bools) -> Estimate:
    """Estimate the proportion of `is_success` among the samples in `mask`."""
    rate = float(is_success[mask].mean())
    effective_size = samples.compute_effective_size(mask, is_thresholded=True)
    return Estimate(rate, intervals.compute_clopper_pearson_interval(rate, effective_size))


def compute_threshold_metrics(samples: ScoredSamples, threshold: float) -> dict[str, Estimate]:
    is_flagged = samples.scores > threshold
    is_anomaly = samples.is_anomaly
    confusion_masks = {
        "true_positives": is_flagged & is_anomaly,
        "false_positives": is_flagged & ~is_anomaly,
        "false_negatives": ~is_flagged & is_anomaly,
        "true_negatives": ~is_flagged & ~is_anomaly,
    }
    tp, fp, fn, tn = (samples.weights @ mask for mask in confusion_masks.values())
    recall = estimate_rate(samples, is_flagged, is_anomaly)
    fpr = estimate_rate(samples, is_flagged, ~is_anomaly)
    if is_flagged.any():
        precision = estimate_rate(samples, is_anomaly, is_flagged)
    else:
        precision = Estimate(None, reason="no image was flagged")
    # F1 = 2J / (1 + J), where the Jaccard index J = TP / (TP + FP + FN) is a proportion with an exact interval.
    jaccard = estimate_rate(samples, is_flagged & is_anomaly, is_flagged | is_anomaly)
    assert jaccard.value is not None and jaccard.interval is not None
    f1_lower, f1_upper, f1 = (2 * value / (1 + value) for value in (*jaccard.interval, jaccard.value))

    confusion_counts = {name: Estimate(float(mask.sum())) for name, mask in confusion_masks.items()}
    return confusion_counts | {
        "precision": precision,
        "recall": Estimate(recall.value, recall.interval, tp / (tp + fn)),
        "f1_score": Estimate(f1, (f1_lower, f1_upper), 2 * tp / (2 * tp + fp + fn)),
        "false_alarm_rate": Estimate(fpr.value, fpr.interval, fp / (fp + tn)),
    }


def compute_oracle_metrics(samples: ScoredSamples) -> dict[str, Estimate]:
    """Return the metrics whose threshold is tuned on the test scores. They are optimistic, so they have no interval."""
    true_positives, false_positives = (counts[0].cumsum() for counts in samples.count_by_score())
    f1_scores = 2 * true_positives / (true_positives + false_positives + true_positives[-1])
    values = {"oracle_f1_max": f1_scores.max()}
    normal_scores = samples.scores[~samples.is_anomaly]
    anomalous_scores = samples.scores[samples.is_anomaly]
    for percent in PRESORTED_PERCENTS:
        values[f"oracle_pg{percent}"] = (normal_scores < np.quantile(anomalous_scores, percent / 100)).mean()
        values[f"oracle_pb{percent}"] = (anomalous_scores > np.quantile(normal_scores, 1 - percent / 100)).mean()
    return {name: Estimate(float(value)) for name, value in values.items()}
