"""Comparison of class-split benchmarks, by dataset, representation and scorer."""

from collections.abc import Sequence

import pyarrow as pa

from fairad.comparison.results import Comparison
from fairad.comparison.run_selection import select_study_runs
from fairad.validation.rows import Row
from fairad_schemas.metric_names import CLASS_SPLIT_METRIC_NAMES, format_class_split_verdict
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.tabular import format_interval

# The representation is the model label without its `scorers` setting. $1 is the list of run ids.
_LEADERBOARD_QUERY = r"""
SELECT run_id, protocol, dataset,
    regexp_replace(regexp_replace(model, ',?scorers=.*\]$', ']'), '\[\]$', '') AS representation,
    seed, scorer, leakage, chance_leakage, rates.* EXCLUDE (run_id, scorer), verdict
FROM class_split_runs LEFT JOIN rates_by_scorer AS rates USING (run_id)
WHERE run_id IN (SELECT unnest($1::VARCHAR[]))
ORDER BY dataset, representation, protocol, seed, run_id, scorer
"""


def compare_class_splits(
    catalog: Catalog, metric: str, run_ids: Sequence[str] = (), categories: Sequence[str] = ()
) -> Comparison:
    """List the class-split results. There are no paired differences."""
    accepted_run_ids, exclusion_messages = select_study_runs(catalog, "class_split", run_ids, categories)
    leaderboard = catalog.query_table(_LEADERBOARD_QUERY, accepted_run_ids)
    rows = leaderboard.to_pylist()
    ordered_run_ids = list(dict.fromkeys(row["run_id"] for row in rows))
    runs = catalog.select_runs("class_split_runs", ordered_run_ids).to_pylist()
    return Comparison(
        metric=metric,
        leaderboard=leaderboard,
        differences=pa.table({}),
        exclusion_messages=exclusion_messages,
        conclusions=[_format_run_conclusion(run) for run in runs],
        formatted_tables=(_format_leaderboard(rows), pa.table({})),
    )


def _format_run_conclusion(run: Row) -> str:
    verdict = format_class_split_verdict(run) or "only leakage was measured."
    return f"{run['dataset']} in {run['model']} space: {verdict}"


def _format_leaderboard(rows: list[Row]) -> pa.Table:
    # The protocol and the seed are shown only if they vary within a dataset.
    dataset_count = len({row["dataset"] for row in rows})
    varying_columns = [
        column
        for column in ("protocol", "seed")
        if len({(row["dataset"], row[column]) for row in rows}) > dataset_count
    ]
    metric_names = {"leakage": "leakage"} | CLASS_SPLIT_METRIC_NAMES
    formatted_rows = []
    for row in rows:
        cells = {column: row[column] for column in ("dataset", *varying_columns, "representation", "scorer")}
        cells |= {name: format_interval(row[metric]) for metric, name in metric_names.items()}
        cells["clearly inverted"] = ", ".join(row["inverted_classes"] or ())
        formatted_rows.append(cells)
    return pa.Table.from_pylist(formatted_rows)
