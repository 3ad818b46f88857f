"""The ROC, precision-recall, PRO and PIMO curves of a run, whose areas are its metric values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairad.metrics.ranking import DefectScores, count_at_or_above, get_normal_pixel_scores
from fairad.pipeline.map_reader import MapReader
from fairad.reporting.run_details import RunDetails
from fairad_schemas.arrays import Floats, Ints
from fairad_schemas.errors import RunError
from fairad_schemas.metric_names import AUPRO_FPR_LIMIT
from fairad_schemas.protocols import InspectionProtocol

_PRO_THRESHOLD_COUNT = 500
_MAX_PRO_AREA_ERROR = 1 / _PRO_THRESHOLD_COUNT
_LIMIT_OFFSET = 1e-12


@dataclass(frozen=True)
class Curve:
    """`x` is non-decreasing. The curve is constant outside its range."""

    x: Floats
    y: Floats

    def resample(self, x: Floats) -> Curve:
        """Return the left and the right limit at each `x`, which preserves vertical steps."""
        limit_positions = np.add.outer(x, [-_LIMIT_OFFSET, _LIMIT_OFFSET]).ravel()
        return Curve(np.repeat(x, 2), np.interp(limit_positions, self.x, self.y))

    def compute_mean_height(self, lower: float, upper: float) -> float:
        curve = self.resample(np.unique(np.clip([lower, *self.x, upper], lower, upper)))
        return float(np.trapezoid(curve.y, curve.x) / (upper - lower))


def average_curves(curves: Sequence[Curve]) -> Curve:
    """Average vertically, so that the area is the mean of the areas."""
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    return Curve(np.repeat(x, 2), np.mean([curve.resample(x).y for curve in curves], axis=0))


def compute_roc_curve(run: RunDetails) -> Curve:
    true_positives, false_positives = _count_positives(run)
    return Curve(np.append(0, false_positives / false_positives[-1]), np.append(0, true_positives / true_positives[-1]))


def compute_precision_recall_curve(run: RunDetails) -> Curve:
    """Each precision holds from the previous recall to its own, so these points are drawn as steps."""
    true_positives, false_positives = _count_positives(run)
    precisions = true_positives / (true_positives + false_positives)
    return Curve(np.append(0, true_positives / true_positives[-1]), np.append(1, precisions))


def get_pimo_curve(run: RunDetails) -> Curve:
    """Return the stored mean PIMO curve over log10 of the FPR, extended to the lower bound as AUPIMO extends it."""
    fpr, tpr = np.array(sorted((row["fpr"], row["tpr"]) for row in run.pimo_curve if row["fpr"] > 0)).T
    return Curve(np.log10([min(fpr[0], run.summary["aupimo_fpr_lower"]), *fpr]), np.append(tpr[0], tpr))


def compute_pro_curve(run: RunDetails) -> Curve:
    """Compute the per-region overlap from the stored maps, which are read one at a time.

    Raises:
        RunError: The maps are absent, or the area is not the stored AUPRO.
    """
    stored_run = run.stored_run
    manifest_rows = stored_run.read_table("split_manifest").to_pylist()
    reader = MapReader(stored_run.directory, manifest_rows, InspectionProtocol.from_parameters(stored_run.parameters))
    try:
        defects = [DefectScores.from_connected_components(*arrays) for arrays in reader.iter_maps_and_masks()]
        thresholds = _select_pro_thresholds(defects)
        false_positives = sum(
            count_at_or_above(np.sort(get_normal_pixel_scores(*arrays)), thresholds)
            for arrays in reader.iter_maps_and_masks()
        )
    except (OSError, EOFError, ValueError) as error:
        raise RunError(f"the maps of run {stored_run.id[:8]} are missing or unreadable.") from error
    overlaps = np.sum([image.sum_region_overlaps(thresholds) for image in defects], axis=0)
    curve = Curve(np.divide(false_positives, np.max(false_positives)), overlaps / overlaps[-1])
    area = curve.compute_mean_height(0, AUPRO_FPR_LIMIT)
    if not abs(area - run.summary["pixel_aupro"]) <= _MAX_PRO_AREA_ERROR:
        raise RunError(
            f"the maps of run {stored_run.id[:8]} give an AUPRO of {area:.3f}, but {run.summary['pixel_aupro']:.3f} "
            "is stored. Run `fairad validate --deep`."
        )
    return curve


def _count_positives(run: RunDetails) -> tuple[Ints, Ints]:
    """Return the anomalous and the normal test images at or above each distinct score, in descending order."""
    anomalous_scores, normal_scores = (np.sort(run.select_scores("test", label)) for label in (True, False))
    thresholds = np.union1d(anomalous_scores, normal_scores)[::-1]
    return count_at_or_above(anomalous_scores, thresholds), count_at_or_above(normal_scores, thresholds)


def _select_pro_thresholds(defects: list[DefectScores]) -> Floats:
    """Return descending thresholds at equal steps of the overlap, each on both sides of its ties."""
    scores = np.concatenate([image.scores for image in defects])
    weights = np.concatenate([image.pixel_weights for image in defects])
    levels = np.linspace(0, 1, _PRO_THRESHOLD_COUNT + 1)
    quantiles = np.quantile(scores, levels, weights=weights, method="inverted_cdf").astype(np.float32)
    limits = np.array([-np.inf, np.inf], np.float32)
    return np.unique(np.concatenate([limits, quantiles, np.nextafter(quantiles, limits[1])]))[::-1]
