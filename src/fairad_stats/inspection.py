"""The metrics of an inspection run that are computed from its image scores."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from fairad_schemas.arrays import Array, Bools, Floats
from fairad_schemas.protocols import InspectionProtocol
from fairad_stats.bootstrap import sample_group_weights
from fairad_stats.estimate import Estimate
from fairad_stats.image import (
    ScoredSamples,
    compute_oracle_metrics,
    compute_ranking_metrics,
    compute_threshold_metrics,
    estimate_auroc,
    estimate_rate,
)
from fairad_stats.threshold import (
    ThresholdRule,
    compute_excess_fpr_p_value,
    compute_expected_fpr,
    compute_shift_p_value,
    compute_threshold,
)

_THRESHOLD_METRICS = (
    "true_positives",
    "false_positives",
    "false_negatives",
    "true_negatives",
    "precision",
    "recall",
    "f1_score",
    "false_alarm_rate",
)
_CATEGORY_THRESHOLD_METRICS = ("f1_score", "recall", "false_alarm_rate")


@dataclass(frozen=True)
class EvaluationSet:
    """The properties of a test partition that determine its bootstrap weights."""

    groups: tuple[str, ...]
    is_anomaly: tuple[bool, ...]
    is_pixel_excluded: tuple[bool, ...]
    """Whether each image is excluded from the pixel metrics."""
    test_digest: str
    dataset_version: str

    def get_pixel_weights(self, resamples: int) -> Floats:
        weights = _get_bootstrap_weights(self, resamples)
        return np.ascontiguousarray(weights[:, ~np.array(self.is_pixel_excluded)])

    def to_scored_samples(self, scores: Sequence[float], resamples: int) -> ScoredSamples:
        return ScoredSamples(
            scores=np.array(scores, np.float64),
            is_anomaly=np.array(self.is_anomaly),
            groups=np.array(self.groups),
            weights=_get_bootstrap_weights(self, resamples),
        )


@dataclass(frozen=True)
class FacetResult:
    facet: str
    name: str
    image_count: int
    metric: str
    estimate: Estimate

    def to_row(self) -> dict[str, Any]:
        columns = {"facet": self.facet, "name": self.name, "images": self.image_count, "metric": self.metric}
        return columns | self.estimate.to_row()


def compute_image_metrics(
    samples: ScoredSamples, threshold: float | None, validation: tuple[Array, Array], protocol: InspectionProtocol
) -> dict[str, Estimate]:
    """`validation` is the scores and the groups of the validation images."""
    metrics = compute_ranking_metrics(samples) | compute_oracle_metrics(samples)
    if threshold is None:
        undefined = Estimate(None, reason="there are no validation scores, so no threshold")
        return metrics | dict.fromkeys(_THRESHOLD_METRICS, undefined)
    metrics |= compute_threshold_metrics(samples, threshold)
    validation_scores, _ = validation
    if not len(validation_scores):  # the threshold is that of a stored model
        return metrics

    normal_test = (samples.scores[~samples.is_anomaly], samples.groups[~samples.is_anomaly])
    rule = ThresholdRule.from_protocol(protocol)
    return metrics | {
        "expected_false_alarm_rate": Estimate(compute_expected_fpr(*validation, rule)),
        "shift_p_value": Estimate(compute_shift_p_value(*validation, *normal_test)),
        "excess_alarms_p_value": Estimate(compute_excess_fpr_p_value(*validation, *normal_test, rule)),
    }


def compute_category_threshold_metrics(
    samples: ScoredSamples, validation: tuple[Array, Array], protocol: InspectionProtocol
) -> dict[str, Estimate]:
    """Evaluate a multi-class model at a threshold computed from the validation scores of this category only."""
    threshold = compute_threshold(*validation, ThresholdRule.from_protocol(protocol)).value
    metrics = compute_threshold_metrics(samples, threshold)
    category_metrics = {f"own_{name}": metrics[name] for name in _CATEGORY_THRESHOLD_METRICS}
    return {"own_threshold": Estimate(threshold)} | category_metrics


def compute_facet_metrics(
    samples: ScoredSamples,
    facets: Mapping[str, Sequence[str | None]],
    threshold: float | None,
    per_image_aupimo: Sequence[float | None],
) -> Iterator[FacetResult]:
    """Yield the metrics for each value of each facet. `facets` maps a facet to its value for each image."""
    aupimo_values = np.array(per_image_aupimo, np.float64)
    for facet, image_values in facets.items():
        for facet_value in sorted(filter(None, set(image_values))):
            mask: Bools = np.array([value == facet_value for value in image_values])
            estimates = {"image_auroc": estimate_auroc(samples.select_rows(mask | ~samples.is_anomaly))}
            if threshold is not None:
                estimates["recall"] = estimate_rate(samples, samples.scores > threshold, mask)
            if not np.isnan(aupimo_values[mask]).all():
                estimates["pixel_aupimo"] = Estimate(float(np.nanmean(aupimo_values[mask])))
            for metric, estimate in estimates.items():
                yield FacetResult(facet, facet_value, int(mask.sum()), metric, estimate)


@lru_cache(maxsize=1)  # comparable runs are evaluated consecutively
def _get_bootstrap_weights(test_set: EvaluationSet, resamples: int) -> Floats:
    # The seed depends only on the data, so all models share the resamples, and categories are independent.
    seed = int(test_set.test_digest[:8] + test_set.dataset_version[:8], 16)
    labels = list(zip(test_set.is_anomaly, test_set.is_pixel_excluded, strict=True))
    weights = sample_group_weights(test_set.groups, labels, resamples, seed)
    weights.flags.writeable = False
    return weights
