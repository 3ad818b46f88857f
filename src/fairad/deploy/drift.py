"""Detect a distribution shift between new images and the normal images of a fit.

The measures are global, so a defect, which is local, barely changes them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fairad.data.image_statistics import ImageStatistics
from fairad.deploy.reference_statistics import ReferenceStatistics
from fairad_schemas.arrays import Floats

DRIFT_WINDOW_SIZE = 20

_MIN_SAMPLE_COUNT = 5
_MIN_Z_SCORE = 3.0
"""The significance limit of the Mann-Whitney U test, in standard errors."""
_REFERENCE_QUANTILES = (0.05, 0.95)
_POSITION_DIRECTIONS = {"lean_x": "sideways", "lean_y": "up or down"}
_MIN_POSITION_SHIFT = 0.01
_MIN_MAP_LEVEL_INCREASE = 0.25
"""As a fraction of the distance between a normal map's background level and its peak."""


@dataclass(frozen=True)
class DriftSample:
    """The statistics of one new image, with brightness as a fraction of the white level."""

    statistics: ImageStatistics
    map_level: float | None

    @classmethod
    def from_statistics(cls, statistics: ImageStatistics, white_level: int, map_level: float | None) -> DriftSample:
        return cls(replace(statistics, brightness=statistics.brightness / white_level), map_level)


@dataclass(frozen=True)
class Drift:
    """A significant shift of one measure.

    Attributes:
        measure: `brightness`, `contrast`, `sharpness`, `warmth`, `lean_x`, `lean_y` or `map_level`.
        reference_median: The median over the fit's normal images.
        observed_median: The median over the new images.
        description: The change in words, such as "darker (brightness 80% of the usual)".
    """

    measure: str
    reference_median: float
    observed_median: float
    description: str


class _Medians(NamedTuple):
    reference: float
    observed: float


@dataclass(frozen=True)
class _PhotometricMeasure:
    """A measure whose ratio of observed to reference median is tolerated between `min_ratio` and `max_ratio`."""

    name: str
    min_ratio: float
    max_ratio: float
    decrease_label: str
    increase_label: str


_PHOTOMETRIC_MEASURES = (
    _PhotometricMeasure("brightness", 0.92, 1.08, "darker", "brighter"),
    _PhotometricMeasure("contrast", 0.92, 1.08, "flatter", "harsher"),
    _PhotometricMeasure("sharpness", 0.85, 1.3, "more blurred", "sharper or noisier"),
    _PhotometricMeasure("warmth", 0.96, 1.04, "bluer", "redder"),
)


def detect_drift(reference: ReferenceStatistics, samples: Sequence[DriftSample]) -> list[Drift]:
    """Return the photometric drifts, or else the position drifts, or else the drift of the map level.

    A change of lighting also shifts the later measures, and is then the better explanation.
    """
    if not reference.image_count or len(samples) < _MIN_SAMPLE_COUNT:
        return []
    shifts = _find_significant_shifts(reference, samples)
    return _detect_photometric_drift(shifts) or _detect_position_drift(shifts) or _detect_map_drift(reference, shifts)


def format_drift_warning(drifts: Sequence[Drift], image_count: int) -> str:
    descriptions = "; ".join(drift.description for drift in drifts)
    return (
        f"Drift: the last {image_count:,} images differ from the good images that the model was fitted on. "
        f"They are {descriptions}. "
        "The threshold's promise does not hold for them: check lamp, lens and camera, or fit again."
    )


def _find_significant_shifts(reference: ReferenceStatistics, samples: Sequence[DriftSample]) -> dict[str, _Medians]:
    names = [measure.name for measure in _PHOTOMETRIC_MEASURES] + list(_POSITION_DIRECTIONS)
    observed = {name: np.array([getattr(sample.statistics, name) for sample in samples]) for name in names}
    observed["map_level"] = np.array([sample.map_level for sample in samples if sample.map_level is not None])
    return {
        name: _Medians(float(np.median(reference.columns[name])), float(np.median(values)))
        for name, values in observed.items()
        if _is_shift_significant(reference.columns[name], values)
    }


def _is_shift_significant(reference: Floats, observed: Floats) -> bool:
    """True if the observed median is outside the reference quantiles and a Mann-Whitney U test is significant."""
    if not len(reference) or not len(observed):
        return False
    low, high = np.quantile(reference, _REFERENCE_QUANTILES)
    if low <= np.median(observed) <= high:
        return False

    sorted_reference = np.sort(reference)
    smaller_counts = np.searchsorted(sorted_reference, observed, "left")
    smaller_or_equal_counts = np.searchsorted(sorted_reference, observed, "right")
    u_statistic = (smaller_counts + smaller_or_equal_counts).sum() / 2
    pair_count = len(reference) * len(observed)
    standard_error = math.sqrt(pair_count * (len(reference) + len(observed) + 1) / 12)
    return bool(abs(u_statistic - pair_count / 2) > _MIN_Z_SCORE * standard_error)


def _detect_photometric_drift(shifts: dict[str, _Medians]) -> list[Drift]:
    drifts = []
    for measure in _PHOTOMETRIC_MEASURES:
        if measure.name not in shifts:
            continue
        reference, observed = shifts[measure.name]
        if reference == 0:
            continue
        ratio = observed / reference
        if not measure.min_ratio <= ratio <= measure.max_ratio:
            label = measure.decrease_label if observed < reference else measure.increase_label
            description = f"{label} ({measure.name} {ratio:.0%} of the usual)"
            drifts.append(Drift(measure.name, reference, observed, description))
    return drifts


def _detect_position_drift(shifts: dict[str, _Medians]) -> list[Drift]:
    return [
        Drift(name, reference, observed, f"moved {_POSITION_DIRECTIONS[name]}, or lit unevenly")
        for name, (reference, observed) in shifts.items()
        if name in _POSITION_DIRECTIONS and abs(observed - reference) > _MIN_POSITION_SHIFT
    ]


def _detect_map_drift(reference: ReferenceStatistics, shifts: dict[str, _Medians]) -> list[Drift]:
    if "map_level" not in shifts:
        return []
    reference_level, observed_level = shifts["map_level"]
    reference_peak = np.median(reference.columns["map_peak"])
    if observed_level - reference_level <= _MIN_MAP_LEVEL_INCREASE * (reference_peak - reference_level):
        return []
    description = "unusual all over, as with another kind of part or background"
    return [Drift("map_level", reference_level, observed_level, description)]
