"""The exact rank of each defect pixel among all normal pixels, computed without loading all maps at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from fairad.runtime.threads import get_cpu_count, map_in_threads
from fairad_schemas.arrays import Array, Bools, Floats, Ints
from fairad_stats import curves

DEFAULT_SORT_BUFFER_SIZE = 2**27
"""In pixels: 512 MiB of float32."""
_QUANTILE_THRESHOLD_COUNT = 512
_TAIL_THRESHOLD_COUNT = 160
_MIN_PARALLEL_SORT_SIZE = 2**20
_SEARCH_BATCH_SIZE = 2**16


@dataclass(frozen=True)
class DefectScores:
    """The scores of one image's defect pixels, in ascending order, and the region of each."""

    scores: Floats
    region_indices: Ints
    region_sizes: Ints

    @classmethod
    def from_connected_components(cls, anomaly_map: Floats, mask: Bools) -> Self:
        if not mask.any():
            return cls(np.empty(0, np.float32), np.empty(0, np.uint8), np.empty(0, int))
        left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
        window = np.s_[top : top + height, left : left + width]
        _, labels = cv2.connectedComponents(mask[window].view(np.uint8), connectivity=8)
        return cls._sort_pixels(anomaly_map[window][mask[window]], np.asarray(labels, np.int32)[mask[window]] - 1)

    @classmethod
    def from_saturation_areas(cls, anomaly_map: Floats, masks: Sequence[Bools], areas: Sequence[int]) -> Self:
        """The overlap of a region saturates at `area` detected pixels, so only its top `area` scores are retained."""
        top_scores = [np.sort(anomaly_map[mask])[-area:] for mask, area in zip(masks, areas, strict=True)]
        return cls._sort_pixels(np.concatenate(top_scores), np.repeat(np.arange(len(areas)), areas))

    @classmethod
    def _sort_pixels(cls, scores: Floats, region_indices: Ints) -> Self:
        order = np.argsort(scores)
        region_sizes = np.bincount(region_indices)
        return cls(scores[order], region_indices[order].astype(np.min_scalar_type(len(region_sizes))), region_sizes)

    @property
    def region_count(self) -> int:
        return len(self.region_sizes)

    @property
    def pixel_weights(self) -> Floats:
        """The weights of each region sum to 1. They are not stored, since they are twice the size of the scores."""
        return (1 / self.region_sizes).take(self.region_indices)

    def sum_region_overlaps(self, thresholds: Floats) -> Floats:
        """Return, for each threshold, the sum over regions of the fraction of pixels at or above it."""
        cumulative_weights = np.append(0, self.pixel_weights[::-1].cumsum())
        return np.asarray(cumulative_weights[count_at_or_above(self.scores, thresholds)])


@dataclass(frozen=True)
class DefectRanks:
    """The counts of `PixelRanking` at the score of each defect pixel of one image."""

    true_positive_counts: Ints
    false_positive_counts: Ints
    strict_false_positive_counts: Ints
    normal_pixel_count: int
    pixel_weights: Floats

    def compute_auroc(self) -> float:
        # A tie counts as half a misranked pair.
        mean_misranked_count = (self.strict_false_positive_counts + self.false_positive_counts).mean() / 2
        return float(1 - mean_misranked_count / self.normal_pixel_count)

    def compute_average_precision(self) -> float:
        return float((self.true_positive_counts / (self.true_positive_counts + self.false_positive_counts)).mean())

    def compute_aupro(self, fpr_limit: float) -> float:
        """Return the mean per-region overlap, averaged over the FPR range up to `fpr_limit`."""
        fpr_before = self.strict_false_positive_counts / self.normal_pixel_count
        fpr_after = self.false_positive_counts / self.normal_pixel_count
        areas = curves.compute_partial_area(fpr_before, fpr_after, fpr_limit)
        return min(float(np.average(areas, weights=self.pixel_weights)), 1)


@dataclass(frozen=True)
class PixelRanking:
    thresholds: Floats
    """The distinct scores of the defect pixels, in ascending order."""
    true_positive_counts: Ints
    """The number of defect pixels at or above each threshold."""
    false_positive_counts: Ints
    """The number of normal pixels at or above each threshold."""
    strict_false_positive_counts: Ints
    """The number of normal pixels strictly above each threshold."""
    normal_pixel_count: int
    quantile_thresholds: Floats
    """Normal scores at evenly spaced ranks."""
    tail_thresholds: Floats
    """Normal scores at logarithmically spaced ranks from the top."""

    def get_defect_ranks(self, defects: DefectScores) -> DefectRanks:
        indices = np.searchsorted(self.thresholds, defects.scores)
        return DefectRanks(
            true_positive_counts=self.true_positive_counts[indices],
            false_positive_counts=self.false_positive_counts[indices],
            strict_false_positive_counts=self.strict_false_positive_counts[indices],
            normal_pixel_count=self.normal_pixel_count,
            pixel_weights=defects.pixel_weights,
        )

    def find_best_f1_threshold(self) -> np.float32:
        true_positives = self.true_positive_counts
        defect_pixel_count = true_positives[0]
        half_f1 = true_positives / (true_positives + self.false_positive_counts + defect_pixel_count)
        return np.float32(self.thresholds[half_f1.argmax()])


@dataclass(frozen=True)
class FalsePositiveCounts:
    """The number of normal pixels of each image at or above each of a few thousand thresholds."""

    thresholds: Floats
    counts: Ints

    @classmethod
    def from_normal_scores(cls, normal_scores: Sequence[Floats], *threshold_sets: Array) -> Self:
        thresholds = np.unique(np.concatenate([np.asarray(values, np.float32) for values in threshold_sets]))
        counts = map_in_threads(
            lambda index: count_at_or_above(np.sort(normal_scores[index]), thresholds), range(len(normal_scores))
        )
        return cls(thresholds, np.stack(counts))

    def get_counts(self, thresholds: Array) -> Ints:
        """`thresholds` must be a subset of those passed to `from_normal_scores`."""
        return self.counts[:, np.searchsorted(self.thresholds, thresholds)]


def count_at_or_above(sorted_scores: Floats, thresholds: Array) -> Ints:
    return len(sorted_scores) - np.searchsorted(sorted_scores, thresholds, "left")


def sample_quantiles(sorted_scores: Floats) -> Floats:
    indices = np.linspace(0, len(sorted_scores) - 1, _QUANTILE_THRESHOLD_COUNT).astype(int)
    return np.asarray(sorted_scores[indices])


def get_normal_pixel_scores(anomaly_map: Floats, mask: Bools) -> Floats:
    return anomaly_map[~mask] if mask.any() else anomaly_map.ravel()


def rank_defect_pixels(
    defects: Sequence[DefectScores], normal_scores: Sequence[Floats], buffer_size: int
) -> PixelRanking:
    """`normal_scores` has each image's normal pixels, which are sorted in chunks of at most `buffer_size`."""
    thresholds, tie_counts = np.unique(np.concatenate([image.scores for image in defects]), return_counts=True)
    false_positive_counts = np.zeros(len(thresholds), np.int64)
    strict_false_positive_counts = np.zeros(len(thresholds), np.int64)
    quantile_samples = []
    tail_samples = []
    normal_pixel_count = 0
    for chunk in _iter_sorted_chunks(normal_scores, buffer_size):
        _add_counts(chunk, thresholds, false_positive_counts, strict_false_positive_counts)
        quantile_samples.append(sample_quantiles(chunk))
        tail_samples.append(chunk[-np.geomspace(1, len(chunk), _TAIL_THRESHOLD_COUNT).astype(int)])
        normal_pixel_count += len(chunk)
    return PixelRanking(
        thresholds=thresholds,
        true_positive_counts=tie_counts[::-1].cumsum()[::-1],
        false_positive_counts=false_positive_counts,
        strict_false_positive_counts=strict_false_positive_counts,
        normal_pixel_count=normal_pixel_count,
        quantile_thresholds=_merge_chunk_samples(quantile_samples),
        tail_thresholds=_merge_chunk_samples(tail_samples),
    )


def _add_counts(sorted_scores: Floats, thresholds: Floats, counts: Ints, strict_counts: Ints) -> None:
    """Add the number of scores at or above each of the ascending `thresholds`, and the number strictly above."""

    def add_batch(start: int) -> None:
        batch = slice(start, start + _SEARCH_BATCH_SIZE)
        # Search only the scores within the batch's range, which causes fewer cache misses.
        first_index = np.searchsorted(sorted_scores, thresholds[batch][0], "left")
        window = sorted_scores[first_index : np.searchsorted(sorted_scores, thresholds[batch][-1], "right")]
        counts[batch] += len(sorted_scores) - first_index - np.searchsorted(window, thresholds[batch], "left")
        strict_counts[batch] += len(sorted_scores) - first_index - np.searchsorted(window, thresholds[batch], "right")

    map_in_threads(add_batch, range(0, len(thresholds), _SEARCH_BATCH_SIZE))


def _sort_in_threads(scores: Floats) -> None:
    """Sort in place: partition at the median until there is a segment for each core, and sort the segments."""
    segments = [scores]
    while len(segments) < get_cpu_count() and len(segments[0]) >= _MIN_PARALLEL_SORT_SIZE:
        map_in_threads(lambda segment: segment.partition(len(segment) // 2), segments)
        segments = [half for segment in segments for half in np.split(segment, [len(segment) // 2])]
    map_in_threads(np.ndarray.sort, segments)


def _merge_chunk_samples(samples: list[Floats]) -> Floats:
    """Pool the samples of all chunks, and subsample them to the size of one, in descending order."""
    return np.sort(np.concatenate(samples))[:: -len(samples)]


def _iter_sorted_chunks(score_arrays: Sequence[Floats], buffer_size: int) -> Iterator[Floats]:
    """Yield views of one buffer: each chunk overwrites the previous one."""
    buffer = np.empty(buffer_size, np.float32)
    buffered_count = 0
    for scores in score_arrays:
        while len(scores):
            if buffered_count == buffer_size:
                _sort_in_threads(buffer)
                yield buffer
                buffered_count = 0
            copy_count = min(len(scores), buffer_size - buffered_count)
            buffer[buffered_count : buffered_count + copy_count] = scores[:copy_count]
            buffered_count += copy_count
            scores = scores[copy_count:]
    _sort_in_threads(buffer[:buffered_count])
    yield buffer[:buffered_count]
