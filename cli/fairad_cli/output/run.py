"""Print the results of `run`, `import`, `demo`, `test` and `stress`, and the ending of every command that runs jobs."""

import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched, groupby
from pathlib import Path
from typing import Any, NoReturn

import typer

from fairad import InputError, Outcome, RunResult
from fairad.validation.profiles import describe_augmentation
from fairad.validation.requirements import format_test_error_rates
from fairad.validation.robustness import STRESS_TOLERANCE_NOTE, format_stress_results
from fairad.validation.validation_trials import ON_VALIDATION_NOTE, describe_validation_trials
from fairad_cli.output import gate
from fairad_cli.output.rows import Row, format_short_id, select_fit_profile, select_run_rows
from fairad_cli.output.suggestions import format_retire_command
from fairad_cli.output.terminal import get_output_width, print_error, print_table, print_text
from fairad_schemas.errors import pluralize_count
from fairad_schemas.metric_names import METRIC_NAMES, SUMMARY_METRIC_NAMES
from fairad_schemas.protocols import get_evaluated_split, is_on_validation
from fairad_warehouse.tabular import format_interval

_MetricIndex = Mapping[tuple[str, str], Row]
"""Rows of the `metrics` table, by run id and metric name."""

_RUN_COLUMN_WIDTH = 24
_LABEL_COLUMN_WIDTH = 22
_CONFUSION_COUNTS = ("true_positives", "false_positives", "false_negatives", "true_negatives")
_CATEGORY_THRESHOLD_METRICS = ("f1_score", "recall", "false_alarm_rate")
_STRESS_METRICS = ("false_alarm_rate", "recall", "image_auroc", "pixel_aupimo")


def print_scan_messages(messages: list[str]) -> None:
    print_text("\n  ".join(messages) + "\n")


def print_inspection_results(result: RunResult) -> None:
    """Print a table for each category and protocol, with a column per run."""
    statuses = {outcome.run_id: outcome.status for outcome in result.outcomes}
    metrics = _index_metrics(result)
    runs_per_table = max((get_output_width() - _LABEL_COLUMN_WIDTH) // _RUN_COLUMN_WIDTH, 1)
    run_groups = groupby(result.summary.to_pylist(), lambda run: (run["category"], run["protocol"]))
    for (category, protocol), run_group in run_groups:
        runs = list(run_group)
        print_text(f"{category} · {protocol}", "bold")
        tested_runs = [run for run in runs if run["test_total"]]
        if tested_runs:
            _print_split_summary(tested_runs[0])
        for table_runs in batched(runs, runs_per_table, strict=False):
            header = ["", *(run["model"] for run in table_runs)]
            print_table(header, [*_iter_metric_rows(table_runs, metrics), *_iter_status_rows(table_runs, statuses)])
            _print_augmentations(result, table_runs)
            print_text()
        for note in _list_validation_notes(result, runs):
            print_text(f"{note}\n", "yellow")


def print_error_rates(result: RunResult) -> None:
    metrics = _index_metrics(result)
    for run in result.summary.to_pylist():
        if run["accepted"]:
            run_id = run["run_id"]
            error_rates = format_test_error_rates(metrics[run_id, "false_alarm_rate"], metrics[run_id, "recall"])
            print_text(f"{error_rates}\n", "bold")


def print_stress_results(result: RunResult) -> None:
    rows = result.details["stress_summary"].to_pylist()
    if not rows:
        return
    first_row = rows[0]
    run_id = format_short_id(first_row["stressed_run"])
    print_text(f"{first_row['category']} · {first_row['model']} · run {run_id}\n", "bold")

    metrics = [metric for metric in _STRESS_METRICS if rows[-1][metric] is not None]
    table_rows = []
    for row in rows:
        values = [format_interval(row[metric]) for metric in metrics]
        table_rows.append([row["condition"], row["level"], *values, format_short_id(row["run_id"])])
    print_table(["condition", "level", *(METRIC_NAMES[metric] for metric in metrics), "run"], table_rows)
    print_text()
    print_text("\n".join(format_stress_results(rows)), "bold")
    print_text(f"{STRESS_TOLERANCE_NOTE}\n", "dim")


def finish_command(result: RunResult, *closing_lines: str) -> NoReturn:
    """Print the warnings, the gate's verdict, the waiting and failed runs and `closing_lines`, and then exit."""
    failed_outcomes = [outcome for outcome in result.outcomes if outcome.status == "failed"]
    waiting_outcomes = [outcome for outcome in result.outcomes if outcome.status == "waiting"]
    warnings = [
        f"{outcome.model}: {outcome.detail}" for outcome in result.outcomes if outcome.published and outcome.detail
    ]
    for warning in dict.fromkeys(warnings):
        print_text(warning, "yellow")
    if result.run_ids:
        gate.print_verdict(result.verdict, unpublished_count=len(failed_outcomes))
        print_text(f"Results are in {result.warehouse}", "dim")
    if waiting_outcomes:
        waiting_runs = pluralize_count(len(waiting_outcomes), "more run")
        print_text(f"{waiting_runs} did not start: {waiting_outcomes[0].detail}.", "yellow")
    if failed_outcomes:
        _print_failures(failed_outcomes, result.warehouse)
    for line in closing_lines:
        print_text(line)
    raise typer.Exit(_get_exit_status(result))


def _index_metrics(result: RunResult) -> _MetricIndex:
    return {(row["run_id"], row["metric"]): row for row in result.metrics.to_pylist()}


def _print_split_summary(run: Row) -> None:
    summary = f"{run['test_total']} {get_evaluated_split(run['protocol'])} images"
    if run["train_normal"]:
        held_out_name = "held-out" if is_on_validation(run["protocol"]) else "validation"
        summary = f"{run['train_normal']} fit, {run['val_normal']} {held_out_name}, {summary}"
    if run["resolution"]:
        summary += f"; pixel metrics at resolution {run['resolution']}"
    print_text(f"{summary}; 95% intervals", "dim")
    if run["shots"]:
        print_text(f"The threshold used {run['val_normal']} good images beyond the shots.", "dim")
    if run["one_model"]:
        print_text(
            "One model and one threshold serve all categories; 'own threshold' is from this category's images only.",
            "dim",
        )
    print_text()


def _list_validation_notes(result: RunResult, runs: Sequence[Row]) -> list[str]:
    if is_on_validation(runs[0]["protocol"]):
        return [ON_VALIDATION_NOTE]
    trials = result.details["validation_trials"]
    return describe_validation_trials([row for run in runs for row in select_run_rows(trials, run)])


def _print_augmentations(result: RunResult, runs: Sequence[Row]) -> None:
    for run in runs:
        message = describe_augmentation(select_fit_profile(result.details, run))
        if message and run["accepted"]:
            prefix = f"{format_short_id(run['run_id'])} ({run['model']}) · " if len(runs) > 1 else ""
            print_text(f"{prefix}{message}")


def _iter_metric_rows(runs: Sequence[Row], metrics: _MetricIndex) -> Iterator[list[Any]]:
    def format_metric(metric: str) -> list[str]:
        rows = [metrics.get((run["run_id"], metric), {}) for run in runs]
        return [format_interval(row.get("value"), row.get("ci_low"), row.get("ci_high")) for row in rows]

    for metric, label in SUMMARY_METRIC_NAMES.items():
        if all(run[metric] is None for run in runs):
            continue
        yield [label, *format_metric(metric)]
        if metric == "false_alarm_rate":
            yield ["  expected", *(format_interval(run["expected_false_alarm_rate"]) for run in runs)]
            yield ["TP/FP/FN/TN", *(_format_confusion_counts(run) for run in runs)]
    if runs[0]["own_threshold"] is not None:
        for metric in _CATEGORY_THRESHOLD_METRICS:
            yield [f"{METRIC_NAMES[metric]}, own threshold", *format_metric(f"own_{metric}")]


def _format_confusion_counts(run: Row) -> str:
    if run["threshold"] is None:
        return "–"
    return "/".join(str(run[column]) for column in _CONFUSION_COUNTS)


def _iter_status_rows(runs: Sequence[Row], statuses: Mapping[str, str]) -> Iterator[list[Any]]:
    def format_run_id(run_id: str) -> str:
        short_id = format_short_id(run_id)
        return f"{short_id} (cached)" if statuses[run_id] == "cached" else short_id

    yield ["seed", *(run["seed"] for run in runs)]
    if any(run["device"] not in ("cpu", None) for run in runs):
        yield ["device", *(run["device"] for run in runs)]
    yield ["run", *(format_run_id(run["run_id"]) for run in runs)]
    yield ["gate", *(gate.format_gate_status(run["accepted"], run["fitting"] == "attested") for run in runs)]


def _print_failures(outcomes: Sequence[Outcome], warehouse: Path) -> None:
    for outcome in outcomes:
        if os.environ.get("FAIRAD_DEBUG"):
            traceback.print_exception(outcome.error)
        print_error(f"{outcome.model} on {outcome.category}, seed {outcome.seed}, failed. {outcome.detail}")
    retire_command = format_retire_command(warehouse, format_short_id(outcomes[0].run_id))
    print_text(f"A failed run fails the gate until it succeeds, or until `{retire_command}`.", "dim", to_stderr=True)


def _get_exit_status(result: RunResult) -> int:
    # Some invalid input, such as an unavailable device, is only detected in the worker.
    if any(isinstance(outcome.error, InputError) for outcome in result.outcomes):
        return InputError.exit_status
    return 0 if result.ok else 1
