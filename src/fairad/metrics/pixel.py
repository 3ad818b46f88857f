"""`compute_pixel_metrics`, which evaluates the anomaly maps of every model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fairad.data.annotations.loco import LocoAnomalyType
from fairad.metrics import aupimo
from fairad.metrics.aupimo import PimoCurvePoint
from fairad.metrics.map_spool import LazyArrays
from fairad.metrics.pixel_estimates import (
    MetricAccumulator,
    add_aupimo,
    add_f1_metrics,
    add_ranking_metrics,
    add_spro_metrics,
    get_next_float32,
)
from fairad.metrics.pixel_test_set import PerImagePixelMetrics, PixelTestSet
from fairad.metrics.pixel_thresholds import PixelThresholds
from fairad.metrics.ranking import (
    DEFAULT_SORT_BUFFER_SIZE,
    DefectScores,
    FalsePositiveCounts,
    sample_quantiles,
)
from fairad_schemas.arrays import Bools, Floats
from fairad_schemas.errors import RunError
from fairad_schemas.protocols import InspectionProtocol
from fairad_stats.estimate import Estimate

PIXEL_METRICS_VERSION = "pixel-metrics-1"
"""Increment this whenever a change can alter a metric value: runs of different versions are not comparable."""
MAX_EXCLUDED_MASK_FRACTION = 0.25
"""Of the anomalous images. Those without a defect pixel are excluded from the pixel metrics."""
_NO_THRESHOLD_ESTIMATE = Estimate(None, reason="there are no validation maps to take a threshold from")


@dataclass(frozen=True)
class PixelEvaluationMetadata:
    """The code version and the settings of a pixel-level evaluation."""

    metric_code: str
    aupimo_engine: str
    aupimo_fpr_lower: float
    aupimo_fpr_upper: float
    aupimo_num_thresholds: int
    reached_fpr_lower: float
    reached_fpr_upper: float
    pixel_threshold: float | None


@dataclass(frozen=True)
class PixelMetricsResult:
    metrics: dict[str, Estimate]
    per_image: list[PerImagePixelMetrics]
    per_image_aupimo: list[float | None]
    metadata: PixelEvaluationMetadata
    pimo_curve: list[PimoCurvePoint]


def compute_pixel_metrics(
    maps: Sequence[Floats],
    masks: Sequence[Bools],
    protocol: InspectionProtocol,
    thresholds: PixelThresholds | None = None,
    weights: Floats | None = None,
    loco_defects: Mapping[LocoAnomalyType, Mapping[int, DefectScores]] = {},
    sort_buffer_size: int = DEFAULT_SORT_BUFFER_SIZE,
    requires_aupimo: bool = True,
) -> PixelMetricsResult:
    """Compute all pixel-level metrics of a test set.

    Args:
        maps: The float32 anomaly map of each image, in the protocol's shape.
        masks: The boolean defect mask of each image, in the same shape.
        protocol: Provides the shape and the AUPIMO settings.
        thresholds: The thresholds of the F1 scores. If None, those have no value.
        weights: Bootstrap weights of shape `(resamples, images)`. If None, there are no intervals.
        loco_defects: The saturating defects for sPRO, by anomaly type and image index.
        sort_buffer_size: The maximum number of pixels to sort at once. It does not affect the metric values.
        requires_aupimo: Whether an undefined AUPIMO is an error. Otherwise it has a reason in place of a value.

    Raises:
        RunError: A map or mask is invalid, all or no images have a defect, or AUPIMO is undefined.
    """
    test_set = PixelTestSet(maps, masks, protocol, sort_buffer_size)
    all_indices = range(len(maps))
    defect_scores = [defects.scores for defects in test_set.defects]
    normal_maps = LazyArrays(test_set.normal_indices, maps.__getitem__)
    top_scores = test_set.top_normal_scores
    aupimo_result = aupimo.compute_aupimo(normal_maps, test_set.min_normal_score, top_scores, defect_scores, protocol)
    if requires_aupimo and not aupimo_result.is_defined:
        raise RunError(
            f"AUPIMO cannot be computed from these maps: {aupimo.TIED_SCORES_REASON} "
            "--image-only skips the pixel metrics."
        )
    defect_quantiles = sample_quantiles(np.sort(np.concatenate(defect_scores)))
    ranking = test_set.rank_defects(test_set.defects, all_indices)

    # Collect all thresholds first, so that one pass over the maps counts the false positives.
    # Descending, and dense wherever the scores of either class are dense.
    bin_edges = np.unique(np.concatenate([defect_quantiles, ranking.quantile_thresholds]))[::-1]
    curve_thresholds = np.unique(np.minimum(ranking.tail_thresholds, top_scores.max()))
    oracle_threshold = ranking.find_best_f1_threshold()
    f1_thresholds = [oracle_threshold]
    if thresholds:
        f1_thresholds += [get_next_float32(thresholds.quantile), get_next_float32(thresholds.segmentation)]
    false_positives = FalsePositiveCounts.from_normal_scores(
        test_set.get_normal_scores(all_indices),
        bin_edges,
        aupimo_result.bootstrap_thresholds,
        curve_thresholds,
        np.array(f1_thresholds),
    )

    accumulator = MetricAccumulator.from_resamples(weights, len(maps))
    add_ranking_metrics(accumulator, test_set, ranking, bin_edges, false_positives)
    if aupimo_result.is_defined:
        add_aupimo(accumulator, test_set, aupimo_result, false_positives, protocol)
    if thresholds:
        add_f1_metrics(accumulator, test_set, false_positives, thresholds)
    add_spro_metrics(accumulator, test_set, loco_defects, bin_edges, false_positives)

    oracle_counts = test_set.count_positives(false_positives, oracle_threshold)
    for image, counts in zip(test_set.per_image, oracle_counts, strict=True):
        image.oracle_true_positives, image.oracle_false_positives = counts
    metrics = dict.fromkeys(("pixel_f1", "pixel_seg_f1"), _NO_THRESHOLD_ESTIMATE)
    metrics |= accumulator.compute_estimates(test_set.has_defect)
    metrics.setdefault("pixel_aupimo", Estimate(None, reason=aupimo.TIED_SCORES_REASON))
    metrics["oracle_pixel_f1_max"] = Estimate(float(test_set.compute_f1(oracle_counts, accumulator.weights[:1])[0]))

    curve_rates = test_set.compute_pimo_rates(false_positives, curve_thresholds)
    return PixelMetricsResult(
        metrics=metrics,
        per_image=test_set.per_image,
        per_image_aupimo=[None if np.isnan(area) else float(area) for area in aupimo_result.per_image],
        metadata=_build_metadata(protocol, aupimo_result, thresholds),
        pimo_curve=aupimo.compute_mean_pimo_curve(curve_rates, test_set.has_defect),
    )


def _build_metadata(
    protocol: InspectionProtocol, aupimo_result: aupimo.AupimoResult, thresholds: PixelThresholds | None
) -> PixelEvaluationMetadata:
    reached_fpr_lower, reached_fpr_upper = aupimo_result.reached_fpr_bounds
    return PixelEvaluationMetadata(
        metric_code=PIXEL_METRICS_VERSION,
        aupimo_engine="fairad",
        aupimo_fpr_lower=protocol.aupimo_fpr_lower,
        aupimo_fpr_upper=protocol.aupimo_fpr_upper,
        aupimo_num_thresholds=aupimo_result.threshold_count,
        reached_fpr_lower=reached_fpr_lower,
        reached_fpr_upper=reached_fpr_upper,
        pixel_threshold=thresholds.quantile if thresholds else None,
    )
