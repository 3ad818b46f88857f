"""Replace, in memory, the intervals that an earlier release stored with those of the current method."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from fairad_warehouse.reader import Tables

_TOPIC_COLUMNS_BY_TABLE = {"metrics": (), "classification_metrics": ("target", "variant", "model")}
_TOLERANCE = 1e-7
"""As in the SQL macro `is_close_absolute`."""


def upgrade_intervals(tables: Tables, recomputed_rows: Sequence[dict[str, Any]]) -> Tables:
    """Return the metric tables of one run, with the intervals of `recomputed_rows`.

    An interval is replaced only if it equals its recomputed `legacy_interval`. Any other is left for the gate to check.
    """
    recomputed_by_key = {(*row["topic"], row["metric"]): row for row in recomputed_rows if row.get("legacy_interval")}
    upgraded_tables = {}
    for name, topic_columns in _TOPIC_COLUMNS_BY_TABLE.items():
        if name not in tables or not recomputed_by_key:
            continue
        rows = tables[name].to_pylist()
        for row in rows:
            recomputed = recomputed_by_key.get(tuple(row[column] for column in (*topic_columns, "metric")))
            if recomputed and _has_interval(row, recomputed["legacy_interval"]):
                row.update(ci_low=recomputed["ci_low"], ci_high=recomputed["ci_high"])
        upgraded_tables[name] = pa.Table.from_pylist(rows, tables[name].schema)
    return upgraded_tables


def _has_interval(row: dict[str, Any], interval: tuple[float, float]) -> bool:
    limit_pairs = zip((row["ci_low"], row["ci_high"]), interval, strict=True)
    return all(stored is not None and abs(stored - expected) <= _TOLERANCE for stored, expected in limit_pairs)
