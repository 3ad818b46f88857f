"""Comparison of anomaly detectors: leaderboard, paired differences and learning curves."""

from collections.abc import Sequence

import pyarrow as pa

from fairad.comparison.formatting import (
    format_failed_runs,
    format_model_name,
    format_protocol_conclusion,
    format_validation_notes,
)
from fairad.comparison.learning_curve import build_learning_curve_table, compute_learning_curve, describe_learning_curve
from fairad.comparison.ranking import LeaderboardRow, PairwiseComparison, build_leaderboard, compare_all_pairs
from fairad.comparison.results import Comparison
from fairad.comparison.run_records import EvaluatedRun, load_evaluated_runs
from fairad.comparison.run_selection import select_comparable_runs
from fairad_schemas.metric_names import ALL_METRIC_NAMES
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.tabular import format_interval


def compare_detectors(
    catalog: Catalog,
    metric: str,
    run_ids: Sequence[str] = (),
    categories: Sequence[str] = (),
    candidate_runs: Sequence[EvaluatedRun] | None = None,
) -> Comparison:
    """Compare the detectors within each protocol. `candidate_runs` defaults to the stored runs."""
    if candidate_runs is None:
        candidate_runs = list(load_evaluated_runs(catalog, metric).values())
    selection = select_comparable_runs(catalog, metric, run_ids, categories, candidate_runs)
    curve_selection = select_comparable_runs(catalog, metric, run_ids, categories, candidate_runs, min_model_count=1)
    curve = compute_learning_curve(curve_selection)

    leaderboard = []
    pairs = []
    conclusions = []
    for protocol, runs in selection.runs_by_protocol.items():
        protocol_pairs = compare_all_pairs(protocol, runs, metric)
        leaderboard += build_leaderboard(protocol, runs, metric)
        pairs += protocol_pairs
        conclusion = format_protocol_conclusion(protocol, runs, protocol_pairs, metric)
        conclusions.append(" ".join([*format_validation_notes(protocol, runs), conclusion]))
    conclusions += dict.fromkeys([*selection.version_notes, *(curve_selection.version_notes if curve else ())])
    if selection.failures:
        conclusions.append(format_failed_runs(selection.failures))
    conclusions += describe_learning_curve(curve, metric)

    # A run on a learning curve is part of the result, even if no other model is ranked against it.
    curve_run_ids = {run.run_id for point in curve for run in point.runs}
    exclusions = [exclusion for exclusion in selection.exclusions if exclusion.run.run_id not in curve_run_ids]
    has_multiple_protocols = len(selection.runs_by_protocol) > 1
    return Comparison(
        metric=metric,
        leaderboard=pa.Table.from_pylist([vars(row) for row in leaderboard]),
        differences=pa.Table.from_pylist([vars(pair) for pair in pairs]),
        exclusion_messages=[str(exclusion) for exclusion in exclusions],
        conclusions=conclusions,
        formatted_tables=(
            _format_leaderboard(leaderboard, metric, include_protocol=has_multiple_protocols),
            _format_differences(pairs, include_protocol=has_multiple_protocols),
        ),
        curve=build_learning_curve_table(curve),
    )


def _format_leaderboard(leaderboard: list[LeaderboardRow], metric: str, include_protocol: bool) -> pa.Table:
    formatted_rows = []
    for row in leaderboard:
        cells = {"protocol": row.protocol} if include_protocol else {}
        cells |= {
            "category": row.category,
            "model": format_model_name(row.model, is_attested=row.fitting == "attested"),
            ALL_METRIC_NAMES[metric]: format_interval(row.mean, row.ci_low, row.ci_high),
            "seeds": str(row.seeds) if row.seed_sd is None else f"{row.seeds} (sd {row.seed_sd:.3f})",
            "rank": f"{row.rank:.3g}",
            "resolution": row.resolution or "image only",
        }
        formatted_rows.append(cells)
    return pa.Table.from_pylist(formatted_rows)


def _format_differences(pairs: list[PairwiseComparison], include_protocol: bool) -> pa.Table:
    include_category_count = len({pair.categories for pair in pairs}) > 1
    formatted_rows = []
    for pair in pairs:
        cells = {"protocol": pair.protocol} if include_protocol else {}
        cells |= {"ahead": pair.ahead, "behind": pair.behind}
        if include_category_count:
            cells["categories"] = str(pair.categories)
        formatted_rows.append(cells | pair.format_columns())
    return pa.Table.from_pylist(formatted_rows)
