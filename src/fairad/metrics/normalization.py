"""Detect anomaly maps that were normalized image by image, whose values cannot be compared across images.

Normalization fixes a statistic of every map. In raw maps, each statistic varies at least by its sampling error.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fairad_schemas.arrays import Array, Floats

_MIN_MAP_COUNT = 4
_MIN_MAP_COUNT_FOR_CENTERING = 8
_MAX_OUTLIER_FRACTION = 0.02
_PERCENTILES = (25, 50, 75, 90, 95, 98, 99, 99.5, 99.9)
_MAX_TIE_COUNT = 4
_MAX_TOLERANCE = 1e-4
"""Relative to the typical difference between the pixels of two maps."""
_SAMPLING_ERROR_FRACTION = 0.02
_MAX_CENTERED_MEAN = 0.05
"""In standard deviations of the map."""
_MAX_CENTERED_SPREAD_RATIO = 0.05


@dataclass(frozen=True)
class _Statistic:
    value: float
    """NaN if the value is no evidence of normalization."""
    tolerance: float


@dataclass(frozen=True)
class _MapSummary:
    statistics: dict[str, _Statistic]
    argmin: int
    argmax: int
    half_contrast: float
    """Half the difference between the means of the upper and lower halves. It has the mean's sampling error."""

    @property
    def mean(self) -> float:
        return self.statistics["mean"].value

    @property
    def is_centered(self) -> bool:
        return abs(self.mean) < _MAX_CENTERED_MEAN * self.statistics["standard deviation"].value


def detect_per_image_normalization(maps: Iterable[Array], map_count: int) -> str | None:
    """Return the statistic that per-image normalization has fixed, such as "maximum", or None for raw maps.

    Args:
        maps: The finite anomaly maps of different images, in any shapes. Only the first few are consumed if they are
            raw, so a generator can read them lazily.
        map_count: The number of `maps`.
    """
    if map_count < _MIN_MAP_COUNT:
        return None
    max_outlier_count = int(_MAX_OUTLIER_FRACTION * map_count)
    summaries: list[_MapSummary] = []
    fixed_names: list[str] = []
    previous_values = None
    for anomaly_map in maps:
        values = np.asarray(anomaly_map, np.float64).ravel()
        summaries.append(_summarize_map(values, previous_values))
        previous_values = values
        names = list(summaries[0].statistics) if len(summaries) == 1 else fixed_names
        fixed_names = [name for name in names if len(summaries) - len(_find_mode(summaries, name)) <= max_outlier_count]
        if not fixed_names and not all(summary.is_centered for summary in summaries):
            return None
    for name in fixed_names:
        if _has_distinct_maps(_find_mode(summaries, name), name):
            return name
    return "mean" if _is_centered_before_resampling(summaries) else None


def _summarize_map(values: Floats, previous_values: Floats | None) -> _MapSummary:
    # A pattern that all maps share does not vary, so the tolerances are relative to the differences between maps.
    if previous_values is not None and previous_values.size == values.size:
        differences = np.abs(values - previous_values)
    else:
        differences = np.abs(values - values.mean())
    relative_tolerance = min(_MAX_TOLERANCE, _SAMPLING_ERROR_FRACTION / values.size**0.5)
    is_first = previous_values is None
    moment_tolerance = 0 if is_first else relative_tolerance * _compute_rms(differences)
    percentile_tolerance = 0 if is_first else relative_tolerance * float(np.median(differences))
    moments = {
        "mean": float(values.mean()),
        "standard deviation": float(values.std()),
        "L1 norm": float(np.abs(values).mean()),
        "L2 norm": _compute_rms(values),
    }
    maximum = float(values.max())
    is_quantized = maximum >= 254 and maximum.is_integer()  # the maximum may have been rounded down by one level
    is_minimum_unique = np.count_nonzero(values == values.min()) == 1  # unlike a clipped or masked background
    statistics = {
        "maximum": _Statistic(maximum, 1 if is_quantized else 1e-6 * abs(maximum)),
        **{name: _Statistic(value, moment_tolerance) for name, value in moments.items()},
        "minimum": _Statistic(float(values.min()) if is_minimum_unique else np.nan, 0),
    }
    has_own_pixels = is_first or percentile_tolerance > 0
    for name, value in _compute_order_statistics(values).items():
        statistics[name] = _Statistic(value if has_own_pixels else np.nan, percentile_tolerance)
    half_size = values.size // 2
    half_contrast = float(values[:half_size].sum() - values[values.size - half_size :].sum()) / values.size
    return _MapSummary(statistics, int(values.argmin()), int(values.argmax()), half_contrast)


def _compute_order_statistics(values: Floats) -> dict[str, float]:
    """A percentile among tied values is NaN: quantized and sparse maps share those without any normalization."""
    sorted_values = np.sort(values)
    ranks = np.array(_PERCENTILES) / 100 * (values.size - 1)
    lower_values = sorted_values[np.floor(ranks).astype(int)]
    percentiles = lower_values + (sorted_values[np.ceil(ranks).astype(int)] - lower_values) * (ranks % 1)
    tie_counts = np.searchsorted(sorted_values, lower_values, "right") - np.searchsorted(sorted_values, lower_values)
    percentiles[tie_counts > _MAX_TIE_COUNT] = np.nan
    value_by_percentile = dict(zip(_PERCENTILES, percentiles.tolist(), strict=True))
    statistics = {f"{percentile}th percentile": value for percentile, value in value_by_percentile.items()}
    return statistics | {"interquartile range": value_by_percentile[75] - value_by_percentile[25]}


def _compute_rms(values: Floats) -> float:
    return float(np.sqrt(np.square(values).mean()))


def _find_mode(summaries: list[_MapSummary], name: str) -> list[_MapSummary]:
    """Return the maps whose statistic `name` equals its median, which is the mode if most maps share one value."""
    statistics = [summary.statistics[name] for summary in summaries]
    values = np.array([statistic.value for statistic in statistics])
    if np.isnan(values).all():
        return []
    tolerance = np.sort([statistic.tolerance for statistic in statistics])[len(statistics) // 2]
    median = np.sort(values)[np.count_nonzero(~np.isnan(values)) // 2]
    return [summary for summary, value in zip(summaries, values, strict=True) if abs(value - median) <= tolerance]


def _has_distinct_maps(summaries: list[_MapSummary], name: str) -> bool:
    """Copies of one map share every statistic, and one fixed pixel can be the minimum of all maps."""
    if name == "minimum":
        return len({summary.argmin for summary in summaries}) >= _MIN_MAP_COUNT
    return len({(summary.argmax, summary.half_contrast, summary.mean) for summary in summaries}) > 1


def _is_centered_before_resampling(summaries: list[_MapSummary]) -> bool:
    """Resizing or smoothing a z-scored map moves its mean, but by much less than the sampling error."""
    if len(summaries) < _MIN_MAP_COUNT_FOR_CENTERING or not all(summary.is_centered for summary in summaries):
        return False
    mean_spread = np.std([summary.mean for summary in summaries])
    sampling_error = np.std([summary.half_contrast for summary in summaries])
    return bool(mean_spread < _MAX_CENTERED_SPREAD_RATIO * sampling_error)
