"""Compute each pixel metric exactly, and its bootstrap replicates from histograms of the scores."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fairad.data.annotations.loco import LocoAnomalyType
from fairad.metrics import aupimo
from fairad.metrics.pixel_test_set import PerImagePixelMetrics, PixelTestSet
from fairad.metrics.pixel_thresholds import PixelThresholds
from fairad.metrics.ranking import (
    DefectScores,
    FalsePositiveCounts,
    PixelRanking,
    count_at_or_above,
)
from fairad.runtime.threads import map_in_threads
from fairad_schemas.arrays import Array, Bools, Floats, Ints
from fairad_schemas.metric_names import AUPRO_FPR_LIMIT, STRICT_FPR_LIMIT
from fairad_schemas.protocols import InspectionProtocol
from fairad_stats import curves
from fairad_stats.bootstrap import compute_small_sample_interval, count_minority_class_groups
from fairad_stats.estimate import Estimate
from fairad_stats.intervals import widen_pixel_interval

_RESAMPLE_BATCH_SIZE = 64
"""The histograms of this many resamples fit in the processor's cache."""
_DEFECT_SIZE_LIMITS = {"small": 0.005, "medium": 0.05, "large": np.inf}
"""Exclusive upper limits on the fraction of an image's pixels that are defect pixels."""


@dataclass
class MetricAccumulator:
    """The exact value of each metric, and its value on binned scores for each row of `weights`."""

    weights: Floats
    """Row 0 is all ones and measures the binning error. The other rows are the distinct bootstrap resamples."""
    resample_rows: Ints
    """The row of each resample. Most resamples of a small test set are repeats."""
    exact_values: dict[str, float] = field(default_factory=dict)
    binned_values: dict[str, Floats] = field(default_factory=dict)

    @classmethod
    def from_resamples(cls, weights: Floats | None, image_count: int) -> Self:
        unit_weights = np.ones((1, image_count))
        if weights is None:
            return cls(unit_weights, np.empty(0, int))
        distinct_weights, indices = np.unique(weights, axis=0, return_inverse=True)
        return cls(np.vstack([unit_weights, distinct_weights]), indices + 1)

    def add_metric(self, name: str, exact_value: float, binned_values: Floats) -> None:
        self.exact_values[name] = exact_value
        self.binned_values[name] = binned_values

    def compute_estimates(self, has_defect: Bools) -> dict[str, Estimate]:
        if len(self.weights) == 1:
            return {name: Estimate(value) for name, value in self.exact_values.items()}
        group_count = count_minority_class_groups(self.weights[1:], has_defect)
        estimates = {}
        for name, value in self.exact_values.items():
            binned_values = self.binned_values[name]
            replicates = np.clip(binned_values[self.resample_rows] - binned_values[0] + value, 0, 1)
            interval = compute_small_sample_interval(value, replicates, group_count)
            estimates[name] = Estimate(value, widen_pixel_interval(name, value, interval, group_count), replicates)
        return estimates


def add_ranking_metrics(
    accumulator: MetricAccumulator,
    test_set: PixelTestSet,
    ranking: PixelRanking,
    bin_edges: Floats,
    false_positives: FalsePositiveCounts,
) -> None:
    indices = test_set.defect_indices
    anomalous_images = [test_set.per_image[index] for index in indices]
    defects = [test_set.defects[index] for index in indices]
    pairs = list(zip(anomalous_images, defects, strict=True))
    map_in_threads(lambda pair: _set_image_ranking_metrics(*pair, ranking), pairs)

    weights = accumulator.weights
    negatives = _compute_histograms(weights, false_positives.get_counts(bin_edges))
    positives = _compute_histograms(
        weights[:, indices], [count_at_or_above(image.scores, bin_edges) for image in defects]
    )
    overlaps = _compute_histograms(weights[:, indices], [image.sum_region_overlaps(bin_edges) for image in defects])

    def compute_binned_values(start: int) -> list[Floats]:
        rows = slice(start, start + _RESAMPLE_BATCH_SIZE)
        return [
            curves.compute_auroc(positives[rows], negatives[rows]),
            curves.compute_average_precision(positives[rows], negatives[rows]),
            curves.compute_aupro(overlaps[rows], negatives[rows], AUPRO_FPR_LIMIT),
            curves.compute_aupro(overlaps[rows], negatives[rows], STRICT_FPR_LIMIT),
        ]

    batches = map_in_threads(compute_binned_values, range(0, len(weights), _RESAMPLE_BATCH_SIZE))
    aurocs, average_precisions, aupros, strict_aupros = np.concatenate(batches, axis=1)
    for name, weight_field, binned_values in (
        ("auroc", "defect_pixels", aurocs),
        ("average_precision", "defect_pixels", average_precisions),
        ("aupro", "regions", aupros),
        ("aupro_05", "regions", strict_aupros),
    ):
        value = _compute_weighted_mean(
            (getattr(image, name), getattr(image, weight_field)) for image in anomalous_images
        )
        accumulator.add_metric(f"pixel_{name}", value, binned_values)


def add_aupimo(
    accumulator: MetricAccumulator,
    test_set: PixelTestSet,
    aupimo_result: aupimo.AupimoResult,
    false_positives: FalsePositiveCounts,
    protocol: InspectionProtocol,
) -> None:
    rates = test_set.compute_pimo_rates(false_positives, aupimo_result.bootstrap_thresholds)
    binned_values = aupimo.bootstrap_aupimo(rates, test_set.has_defect, accumulator.weights, protocol)
    accumulator.add_metric("pixel_aupimo", float(np.nanmean(aupimo_result.per_image)), binned_values)


def add_f1_metrics(
    accumulator: MetricAccumulator,
    test_set: PixelTestSet,
    false_positives: FalsePositiveCounts,
    thresholds: PixelThresholds,
) -> None:
    quantile_counts = test_set.count_positives(false_positives, get_next_float32(thresholds.quantile))
    segmentation_counts = test_set.count_positives(false_positives, get_next_float32(thresholds.segmentation))
    for index, image in enumerate(test_set.per_image):
        image.true_positives, image.false_positives = quantile_counts[index]
        image.seg_true_positives, image.seg_false_positives = segmentation_counts[index]
    for name, counts in (("pixel_f1", quantile_counts), ("pixel_seg_f1", segmentation_counts)):
        f1_scores = test_set.compute_f1(counts, accumulator.weights)
        accumulator.add_metric(name, float(f1_scores[0]), f1_scores)


def add_spro_metrics(
    accumulator: MetricAccumulator,
    test_set: PixelTestSet,
    loco_defects: Mapping[LocoAnomalyType, Mapping[int, DefectScores]],
    bin_edges: Floats,
    false_positives: FalsePositiveCounts,
) -> None:
    """Evaluate each anomaly type on its own images and the normal images, and average the two types."""
    for anomaly_type, defects_by_index in loco_defects.items():
        anomalous_indices = list(defects_by_index)
        evaluated_indices = test_set.normal_indices + anomalous_indices
        type_defects = list(defects_by_index.values())
        ranking = test_set.rank_defects(type_defects, evaluated_indices)
        for index, defects in defects_by_index.items():
            test_set.per_image[index].spro = ranking.get_defect_ranks(defects).compute_aupro(STRICT_FPR_LIMIT)
            test_set.per_image[index].spro_defects = defects.region_count
        value = _compute_weighted_mean(
            (test_set.per_image[index].spro, defects.region_count) for index, defects in defects_by_index.items()
        )

        # A resample without an image of this type falls back to unit weights.
        contains_type = accumulator.weights[:, anomalous_indices].any(axis=1, keepdims=True)
        weights = np.where(contains_type, accumulator.weights, 1)
        cumulative_overlaps = [defects.sum_region_overlaps(bin_edges) for defects in type_defects]
        overlaps = _compute_histograms(weights[:, anomalous_indices], cumulative_overlaps)
        cumulative_negatives = false_positives.get_counts(bin_edges)[evaluated_indices]
        negatives = _compute_histograms(weights[:, evaluated_indices], cumulative_negatives)
        binned_values = curves.compute_aupro(overlaps, negatives, STRICT_FPR_LIMIT)
        accumulator.add_metric(f"pixel_spro_{anomaly_type}", value, binned_values)

    if len(loco_defects) == 2:
        first_name, second_name = (f"pixel_spro_{anomaly_type}" for anomaly_type in loco_defects)
        value = (accumulator.exact_values[first_name] + accumulator.exact_values[second_name]) / 2
        binned_values = (accumulator.binned_values[first_name] + accumulator.binned_values[second_name]) / 2
        accumulator.add_metric("pixel_spro", value, binned_values)


def get_next_float32(threshold: float) -> np.float32:
    """Return the value for which `score >= value` is equivalent to `score > threshold` in float32."""
    return np.float32(np.nextafter(np.float32(threshold), np.float32(np.inf)))


def _compute_weighted_mean(values_and_weights: Iterable[tuple[float | None, int | None]]) -> float:
    values, weights = np.array(list(values_and_weights), np.float64).T
    return float(np.average(values, weights=weights))


def _compute_histograms(weights: Floats, cumulative_counts: Sequence[Array] | Array) -> Floats:
    """Return one histogram for each row of `weights`, from each image's counts at or above the bin edges."""
    return np.asarray(weights @ np.diff(cumulative_counts, prepend=0).astype(np.float64))


def _set_image_ranking_metrics(image: PerImagePixelMetrics, defects: DefectScores, ranking: PixelRanking) -> None:
    ranks = ranking.get_defect_ranks(defects)
    defect_fraction = image.defect_pixels / image.pixels
    image.defect_size = next(name for name, limit in _DEFECT_SIZE_LIMITS.items() if defect_fraction < limit)
    image.auroc = ranks.compute_auroc()
    image.average_precision = ranks.compute_average_precision()
    image.aupro = ranks.compute_aupro(AUPRO_FPR_LIMIT)
    image.aupro_05 = ranks.compute_aupro(STRICT_FPR_LIMIT)
