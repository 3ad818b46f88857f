"""Validate and summarize the maps and masks of a test set, and count their pixels at given thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fairad.metrics import aupimo
from fairad.metrics.map_spool import LazyArrays
from fairad.metrics.ranking import (
    DefectScores,
    FalsePositiveCounts,
    PixelRanking,
    count_at_or_above,
    get_normal_pixel_scores,
    rank_defect_pixels,
)
from fairad.runtime.threads import map_in_threads
from fairad_schemas.arrays import Bools, Floats
from fairad_schemas.errors import RunError
from fairad_schemas.protocols import InspectionProtocol


@dataclass
class PerImagePixelMetrics:
    """The pixel metrics of one image. A field is None if it needs a defect or a threshold that is absent."""

    pixels: int
    defect_pixels: int
    regions: int
    map_mean: float
    map_peak: float
    defect_size: str | None = None
    auroc: float | None = None
    average_precision: float | None = None
    aupro: float | None = None
    true_positives: int | None = None
    false_positives: int | None = None
    aupro_05: float | None = None
    seg_true_positives: int | None = None
    seg_false_positives: int | None = None
    oracle_true_positives: int | None = None
    oracle_false_positives: int | None = None
    spro: float | None = None
    spro_defects: int | None = None


class PositiveCounts(NamedTuple):
    """The pixels of one image at or above a threshold."""

    true_positives: int
    false_positives: int


class _ImageSummary(NamedTuple):
    defects: DefectScores
    metrics: PerImagePixelMetrics
    min_score: float
    top_scores: Floats
    """Empty if the image has a defect."""


class PixelTestSet:
    """Validated maps and masks. Each pass reads one map at a time, so the sequences may load them from disk."""

    def __init__(
        self, maps: Sequence[Floats], masks: Sequence[Bools], protocol: InspectionProtocol, sort_buffer_size: int
    ) -> None:
        if len(maps) != len(masks):
            raise RunError(f"There are {len(maps)} maps for {len(masks)} masks.")
        self._maps = maps
        self._masks = masks
        self._sort_buffer_size = sort_buffer_size
        summaries = map_in_threads(
            lambda index: _summarize_image(index, maps[index], masks[index], protocol), range(len(maps))
        )
        self.defects = [summary.defects for summary in summaries]
        self.per_image = [summary.metrics for summary in summaries]
        self.has_defect = np.array([defects.region_count > 0 for defects in self.defects])
        if self.has_defect.all() or not self.has_defect.any():
            raise RunError(
                "Pixel metrics need images both with and without a defect; "
                f"{np.count_nonzero(self.has_defect)} of {len(masks)} masks have one."
            )
        self.normal_indices: list[int] = np.flatnonzero(~self.has_defect).tolist()
        self.defect_indices: list[int] = np.flatnonzero(self.has_defect).tolist()
        self.min_normal_score = min(summaries[index].min_score for index in self.normal_indices)
        self.top_normal_scores = np.concatenate([summary.top_scores for summary in summaries])

    def get_normal_scores(self, indices: Sequence[int]) -> Sequence[Floats]:
        """Return the scores outside the mask of each image in `indices`."""
        return LazyArrays(indices, lambda index: get_normal_pixel_scores(self._maps[index], self._masks[index]))

    def rank_defects(self, defects: Sequence[DefectScores], indices: Sequence[int]) -> PixelRanking:
        """Rank `defects` among the normal pixels of the images in `indices`."""
        pixel_count = sum(self.per_image[index].pixels for index in indices)
        return rank_defect_pixels(defects, self.get_normal_scores(indices), min(self._sort_buffer_size, pixel_count))

    def compute_pimo_rates(self, false_positives: FalsePositiveCounts, thresholds: Floats) -> Floats:
        """Return, for each image and threshold, the TPR if the image has a defect, and otherwise the FPR."""
        pixel_counts = np.array([[image.pixels] for image in self.per_image])
        rates: Floats = false_positives.get_counts(thresholds) / pixel_counts
        for index in self.defect_indices:
            rates[index] = aupimo.compute_fraction_at_or_above(self.defects[index].scores, thresholds)
        return rates

    def count_positives(self, false_positives: FalsePositiveCounts, threshold: np.float32) -> list[PositiveCounts]:
        threshold_array = np.array(threshold)
        return [
            PositiveCounts(int(count_at_or_above(defects.scores, threshold_array)), int(false_positive_count))
            for defects, false_positive_count in zip(
                self.defects, false_positives.get_counts(threshold_array), strict=True
            )
        ]

    def compute_f1(self, positive_counts: Sequence[PositiveCounts], weights: Floats) -> Floats:
        """Return the F1 score of the pooled pixels for each row of `weights`."""
        rows = [(*counts, image.defect_pixels) for counts, image in zip(positive_counts, self.per_image, strict=True)]
        true_positives, false_positives, defect_pixels = (weights @ np.array(rows, np.float64)).T
        return np.asarray(2 * true_positives / (true_positives + false_positives + defect_pixels))


def _summarize_image(index: int, anomaly_map: Floats, mask: Bools, protocol: InspectionProtocol) -> _ImageSummary:
    _validate_map(index, anomaly_map, mask, protocol)
    defects = DefectScores.from_connected_components(anomaly_map, mask)
    metrics = PerImagePixelMetrics(
        pixels=anomaly_map.size,
        defect_pixels=len(defects.scores),
        regions=defects.region_count,
        map_mean=float(anomaly_map.mean(dtype=np.float64)),
        map_peak=float(anomaly_map.max()),
    )
    top_scores = np.empty(0, np.float32) if defects.region_count else aupimo.select_top_scores(anomaly_map, protocol)
    return _ImageSummary(defects, metrics, float(anomaly_map.min()), top_scores)


def _validate_map(index: int, anomaly_map: Floats, mask: Bools, protocol: InspectionProtocol) -> None:
    if mask.ndim != 2 or not anomaly_map.shape == mask.shape == protocol.get_canonical_shape(*mask.shape):
        raise RunError(
            f"Map {index} and its mask must have the shape of protocol.resolution={protocol.resolution}, "
            f"got {anomaly_map.shape} and {mask.shape}."
        )
    if anomaly_map.dtype.name != "float32" or mask.dtype.name != "bool":
        raise RunError(f"Map {index} and its mask must be float32 and bool, got {anomaly_map.dtype} and {mask.dtype}.")
    if not np.isfinite(anomaly_map).all():
        raise RunError(f"Map {index} contains NaN or infinite values.")
