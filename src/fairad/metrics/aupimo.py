"""AUPIMO (Bertoldo et al., 2024): the per-image true positive rate at low false positive rates on normal images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairad.metrics.ranking import count_at_or_above
from fairad_schemas.arrays import Bools, Floats
from fairad_schemas.protocols import InspectionProtocol

_MIN_THRESHOLD_COUNT = 31
"""Within the FPR bounds."""
_BOOTSTRAP_THRESHOLD_COUNT = 1024

TIED_SCORES_REASON = (
    "the highest pixel scores of the normal images have too few distinct values. This happens when maps are clipped, "
    "saturated, or have 8 or 16 bits. Provide raw float32 maps, or increase protocol.aupimo_num_thresholds if the "
    "scores are close but distinct."
)


@dataclass(frozen=True)
class AupimoResult:
    per_image: Floats
    """NaN for images without a defect, and for all images if tied scores leave AUPIMO undefined."""
    reached_fpr_bounds: tuple[float, float]
    threshold_count: int
    bootstrap_thresholds: Floats

    @property
    def is_defined(self) -> bool:
        return not np.isnan(self.per_image).all()


@dataclass(frozen=True)
class PimoCurvePoint:
    fpr: float
    tpr: float


def select_top_scores(normal_map: Floats, protocol: InspectionProtocol) -> Floats:
    """Return just enough of the highest scores to exceed the upper FPR bound."""
    top_count = int(protocol.aupimo_fpr_upper * normal_map.size) + 1
    return np.partition(normal_map, -top_count, axis=None)[-top_count:].copy()


def compute_aupimo(
    normal_maps: Sequence[Floats],
    min_normal_score: float,
    top_scores: Floats,
    defect_scores: Sequence[Floats],
    protocol: InspectionProtocol,
) -> AupimoResult:
    """Compute the AUPIMO of each image, with anomalib's thresholds, bounds and trapezoidal integration.

    Upsampling a coarse map repeats its border cells, so the maximum normal score may be tied so often that no
    threshold reaches the lower FPR bound. The curve is constant there, and so is defined, unless a defect pixel has
    that score too.

    Args:
        normal_maps: The anomaly maps of the images without a defect.
        min_normal_score: The minimum of `normal_maps`.
        top_scores: The result of `select_top_scores` for all `normal_maps`, concatenated.
        defect_scores: The scores of each image's defect pixels, in ascending order.
        protocol: Provides the FPR bounds and the threshold count.
    """
    max_normal_score = float(top_scores.max())
    grid = _create_threshold_grid(min_normal_score, max_normal_score, protocol.aupimo_num_thresholds)
    # Up to the minimum of `top_scores` every image exceeds the upper bound, so lower thresholds add no area.
    first_index = int(np.searchsorted(grid, top_scores.min(), "right")) - 1
    for thresholds in (grid[first_index:], grid):
        fpr = _compute_mean_fpr(normal_maps, thresholds)
        # The FPR decreases with the threshold, so the upper bound has the smaller index.
        lower_index, upper_index = (int(np.abs(fpr - bound).argmin()) for bound in protocol.fpr_bounds)
        if upper_index > 0 or first_index == 0:  # otherwise a lower threshold may have the same FPR
            break

    if fpr[-1] > protocol.aupimo_fpr_lower:
        is_defined = not any((scores == max_normal_score).any() for scores in defect_scores)
        curve_thresholds = np.append(thresholds, thresholds[-1])
        curve_fpr = np.clip(np.append(fpr, 0), *protocol.fpr_bounds)
    else:
        is_defined = lower_index - upper_index + 1 >= _MIN_THRESHOLD_COUNT
        curve_thresholds = thresholds[upper_index : lower_index + 1]
        curve_fpr = fpr[upper_index : lower_index + 1]

    fpr_axis = -np.log(curve_fpr)
    areas = [
        np.trapezoid(compute_fraction_at_or_above(scores, curve_thresholds), fpr_axis)
        if is_defined and len(scores)
        else np.nan
        for scores in defect_scores
    ]
    return AupimoResult(
        per_image=np.clip(np.divide(areas, _compute_log_fpr_range(protocol)), 0, 1),
        reached_fpr_bounds=(float(fpr[lower_index]), float(fpr[upper_index])),
        threshold_count=len(grid),
        bootstrap_thresholds=_select_bootstrap_thresholds(top_scores),
    )


def compute_fraction_at_or_above(sorted_scores: Floats, thresholds: Floats) -> Floats:
    return count_at_or_above(sorted_scores, thresholds) / len(sorted_scores)


def bootstrap_aupimo(rates: Floats, has_defect: Bools, weights: Floats, protocol: InspectionProtocol) -> Floats:
    """Return the mean AUPIMO for each row of `weights`. The FPR axis is recomputed for each resample.

    `rates` has the shape `(images, thresholds)`: the TPR of an image with a defect, and the FPR of any other.
    """

    def compute_mean_rates(mask: Bools, columns: slice) -> Floats:
        return np.asarray(weights[:, mask] @ rates[mask, columns] / weights[:, mask].sum(axis=1, keepdims=True))

    fpr = compute_mean_rates(~has_defect, slice(None))
    # Thresholds at which every resample is beyond the same bound add no area.
    start = max(np.count_nonzero(fpr.min(axis=0) >= protocol.aupimo_fpr_upper) - 1, 0)
    stop = np.count_nonzero(fpr.max(axis=0) > protocol.aupimo_fpr_lower) + 1
    tpr = compute_mean_rates(has_defect, slice(start, stop))
    areas = np.trapezoid(tpr, -np.log(np.clip(fpr[:, start:stop], *protocol.fpr_bounds)))
    return np.asarray(areas / _compute_log_fpr_range(protocol))


def compute_mean_pimo_curve(rates: Floats, has_defect: Bools) -> list[PimoCurvePoint]:
    mean_fpr = rates[~has_defect].mean(axis=0).tolist()
    mean_tpr = rates[has_defect].mean(axis=0).tolist()
    return [PimoCurvePoint(fpr, tpr) for fpr, tpr in zip(mean_fpr, mean_tpr, strict=True)]


def _compute_mean_fpr(normal_maps: Sequence[Floats], thresholds: Floats) -> Floats:
    fpr = np.zeros(len(thresholds))
    for anomaly_map in normal_maps:
        scores = np.sort(anomaly_map[anomaly_map >= thresholds[0]])
        # The count is constant between scores, which are far fewer than thresholds.
        run_lengths = np.diff(np.searchsorted(thresholds, scores, "right"), prepend=0, append=len(thresholds))
        fpr += np.repeat(np.arange(len(scores), -1, -1) / anomaly_map.size, run_lengths)
    return fpr / len(normal_maps)


def _create_threshold_grid(start: float, stop: float, count: int) -> Floats:
    """Reproduce `torch.linspace` in float32, which computes each half from its nearer end."""
    step = float((np.float32(stop) - np.float32(start)) / np.float32(count - 1))
    indices = np.arange(count)
    return np.where(indices < count // 2, start + step * indices, stop - step * indices[::-1]).astype(np.float32)


def _select_bootstrap_thresholds(top_scores: Floats) -> Floats:
    """Cover the FPR bounds in every resample: at the minimum of `top_scores`, each image exceeds the upper bound."""
    descending = np.sort(top_scores)[::-1]
    log_rank_spaced = descending[np.geomspace(1, len(descending), _BOOTSTRAP_THRESHOLD_COUNT).astype(int) - 1]
    evenly_spaced = np.linspace(descending[-1], descending[0], _BOOTSTRAP_THRESHOLD_COUNT, dtype=np.float32)
    above_maximum = np.nextafter(descending[:1], np.float32(np.inf))
    return np.unique(np.concatenate([log_rank_spaced, evenly_spaced, above_maximum]))


def _compute_log_fpr_range(protocol: InspectionProtocol) -> float:
    return float(np.log(protocol.aupimo_fpr_upper / protocol.aupimo_fpr_lower))
