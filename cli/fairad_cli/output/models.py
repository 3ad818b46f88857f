"""Print the list of models, and the effect of a retirement on a name."""

import os

import pyarrow as pa
from rich.filesize import decimal

from fairad.validation.requirements import describe_label_corrections, format_percentage
from fairad_cli.output.rows import Row, format_short_id
from fairad_cli.output.terminal import print_table, print_text
from fairad_schemas.model_names import format_version_label
from fairad_schemas.profiles import format_milliseconds
from fairad_warehouse.model_registry import find_version_by_run, list_usable_versions
from fairad_warehouse.store import Warehouse

_HEADER = (
    "model",
    "status",
    "false alarms",
    "escapes",
    "threshold",
    "latency",
    "size",
    "fit",
    "detector",
    "date",
    "data",
)
_MISSING = "–"


def print_models(models: pa.Table) -> None:
    if not len(models):
        print_text("There is no model from `fairad fit`. `fairad validate` lists the runs of other commands.")
        return
    rows = models.to_pylist()
    print_table(_HEADER, map(_format_model_row, rows))
    for row in rows:
        if corrections := describe_label_corrections(row):
            print_text(f"{_format_model_row(row)[0]}, test {format_short_id(row['test_run'])}. {corrections}", "yellow")
    if any(row["status"] == "failed" for row in rows):
        print_text("`fairad validate` says why a model fails the gate.", "dim")


def describe_retirement(run_id: str, warehouse: Warehouse) -> str:
    version = find_version_by_run(warehouse, run_id)
    if version is None:
        return f"Run {run_id} is retired. Its files are kept until `fairad prune`."
    usable_versions = list_usable_versions(warehouse, version.name)
    state = f"means {usable_versions[-1].label}" if usable_versions else "has no usable version"
    return f"{version.label} is retired. Its files are kept until `fairad prune`. {version.name} now {state}."


def _format_model_row(row: Row) -> list[str | None]:
    rates = (row["false_alarm_rate"], row["escape_rate"])
    return [
        format_version_label(row["name"], row["version"]) if row["name"] else format_short_id(row["run_id"]),
        f"{row['status']}, pruned" if row["pruned"] else row["status"],
        *(_MISSING if rate is None else format_percentage(rate) for rate in rates),
        _MISSING if row["threshold"] is None else f"{row['threshold']:.4g}",
        _MISSING if row["latency_ms"] is None else format_milliseconds(row["latency_ms"]),
        decimal(row["bytes"]),
        format_short_id(row["fit_id"]),
        row["detector"],
        f"{row['created_at']:%Y-%m-%d}",
        _shorten_path(row["data"]) if row["data"] else _MISSING,
    ]


def _shorten_path(path: str) -> str:
    return min(path, os.path.relpath(path), key=len)
