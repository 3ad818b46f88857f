"""Learning curves: a model's metric value as a function of the number of fit images."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa

from fairad.comparison.formatting import format_few_shot_notes
from fairad.comparison.ranking import (
    LeaderboardRow,
    PairwiseComparison,
    aggregate_seeds,
    apply_holm_correction,
    compare_model_pair,
    get_metric_sign,
)
from fairad.comparison.run_records import EvaluatedRun, strip_shot_count
from fairad.comparison.run_selection import ComparableRuns
from fairad_schemas.errors import join_with_and, pluralize_count
from fairad_schemas.metric_names import ALL_METRIC_NAMES
from fairad_warehouse.tabular import format_interval

_CLAUSE_TEMPLATE_BY_SIGN = {
    1: "that is better than with {}",
    -1: "that is worse than with {}",
    0: "this test set cannot tell that from its result with {}",
}
_LEADERBOARD_COLUMNS = ("protocol", "category", "model", "seeds", "mean", "seed_sd", "ci_low", "ci_high")


@dataclass(frozen=True)
class LearningCurvePoint:
    """One model at one number of fit images. `runs` has one run per seed."""

    runs: list[EvaluatedRun]
    leaderboard_row: LeaderboardRow

    @property
    def fit_image_count(self) -> int:
        return self.runs[0].shots or self.runs[0].train_normal

    @property
    def series_key(self) -> tuple[str, str, str, str]:
        """The points of a series share their test set."""
        row = self.leaderboard_row
        return row.protocol, row.category, row.model, self.runs[0].dataset_version


def compute_learning_curve(selection: ComparableRuns) -> list[LearningCurvePoint]:
    """Return the points of every series that has at least two. A run on all fit images ends its series."""
    points_by_series = defaultdict(list)
    for protocol, runs_by_category in selection.runs_by_protocol.items():
        for category, runs_by_model in runs_by_category.items():
            for seed_runs in runs_by_model.values():
                point = LearningCurvePoint(seed_runs, aggregate_seeds(strip_shot_count(protocol), category, seed_runs))
                points_by_series[point.series_key].append(point)
    curve = []
    for _, points in sorted(points_by_series.items()):
        if len(points) > 1:
            curve += sorted(points, key=lambda point: point.fit_image_count)
    return curve


def build_learning_curve_table(curve: list[LearningCurvePoint]) -> pa.Table | None:
    if not curve:
        return None
    rows = []
    for point in curve:
        row = {column: getattr(point.leaderboard_row, column) for column in _LEADERBOARD_COLUMNS}
        rows.append(row | {"fit_images": point.fit_image_count})
    return pa.Table.from_pylist(rows)


def format_learning_curve_table(curve: pa.Table, metric: str) -> pa.Table:
    include_protocol = len(curve["protocol"].unique()) > 1
    formatted_rows = []
    for row in curve.to_pylist():
        cells = {"protocol": row["protocol"]} if include_protocol else {}
        cells |= {
            "category": row["category"],
            "model": row["model"],
            "fit images": row["fit_images"],
            "seeds": row["seeds"],
            ALL_METRIC_NAMES[metric]: format_interval(row["mean"], row["ci_low"], row["ci_high"]),
        }
        formatted_rows.append(cells)
    return pa.Table.from_pylist(formatted_rows)


def describe_learning_curve(curve: list[LearningCurvePoint], metric: str) -> list[str]:
    """Return one sentence per series that compares its last point with the others, and then the few-shot caveats."""
    points_by_series = defaultdict(list)
    for point in curve:
        points_by_series[point.series_key].append(point)
    all_series = points_by_series.values()
    # All tests of all series are one family.
    pairs = [_compare_points(points[-1], point) for points in all_series for point in points[:-1]]
    adjusted_pairs = iter(apply_holm_correction(pairs))
    sentences = [
        _describe_series(points, list(islice(adjusted_pairs, len(points) - 1)), metric) for points in all_series
    ]
    return sentences + format_few_shot_notes([point.runs for point in curve])


def _compare_points(first: LearningCurvePoint, second: LearningCurvePoint) -> PairwiseComparison:
    row = first.leaderboard_row
    runs = {row.category: {"first": first.runs, "second": second.runs}}
    return compare_model_pair(row.protocol, "first", "second", runs)


def _describe_series(points: list[LearningCurvePoint], pairs: list[PairwiseComparison], metric: str) -> str:
    """`pairs` has the difference of the last point from each of the others."""
    *smaller_points, last_point = points
    counts_by_sign: dict[int, list[str]] = {1: [], -1: [], 0: []}
    for point, pair in zip(smaller_points, pairs, strict=True):
        sign = int(np.sign(pair.difference)) * get_metric_sign(metric) if pair.decided else 0
        counts_by_sign[sign].append(f"{point.fit_image_count:,}")
    clauses = [
        _CLAUSE_TEMPLATE_BY_SIGN[sign].format(join_with_and(counts))
        for sign, counts in counts_by_sign.items()
        if counts
    ]
    row = last_point.leaderboard_row
    estimate = format_interval(row.mean, row.ci_low, row.ci_high)
    return (
        f"By {ALL_METRIC_NAMES[metric]} on {row.category}, {row.model} reaches {estimate} with "
        f"{pluralize_count(last_point.fit_image_count, 'fit image')}; {'; '.join(clauses)}."
    )
