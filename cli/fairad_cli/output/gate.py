"""Print the gate's checks, its verdict and the results of the requirements."""

from collections import Counter, defaultdict
from itertools import groupby
from typing import Any

from rich.text import Text

from fairad import Verdict
from fairad.validation.requirements import format_requirement_result
from fairad_cli.output.rows import Row, format_short_id
from fairad_cli.output.terminal import print_table, print_text
from fairad_schemas.errors import pluralize_count
from fairad_warehouse import tabular

_STATUS_STYLES = {"fail": "bold red", "warn": "yellow", "attested": "cyan", "pass": "green", "n/a": "dim"}
_REQUIREMENT_STATUSES = {"met": "pass", "not met": "fail", "not shown": "warn"}
_SUCCESS_STYLE = "bold green"
_MAX_LISTED_RUNS = 100
_MAX_LISTED_RUNS_PER_CHECK = 10


def format_verdict_json(verdict: Verdict) -> str:
    content: dict[str, Any] = {
        "passed": verdict.passed,
        "runs": verdict.runs,
        "checks": verdict.checks,
        "historical": verdict.historical,
        "is_bundle": verdict.is_bundle,
    }
    if verdict.requirements is not None:
        content["requirements"] = verdict.requirements
    return tabular.format_json(content)


def format_gate_status(is_accepted: bool, is_attested: bool) -> Text:
    if not is_accepted:
        return Text("FAILED", _STATUS_STYLES["fail"])
    if is_attested:
        return Text("accepted (attested)", _STATUS_STYLES["attested"])
    return Text("accepted", _STATUS_STYLES["pass"])


def print_checklist(verdict: Verdict) -> None:
    if len(verdict.runs) == 0:
        return
    _print_run_table(verdict)
    print_text()
    _print_check_table(verdict)
    for entry in verdict.historical:
        print_text(f"Historical, not loaded: {entry}", "dim")
    print_text()


def print_verdict(verdict: Verdict, unpublished_count: int = 0) -> None:
    """`unpublished_count` is the number of runs that failed before they were stored, which `verdict` omits."""
    run_labels = {run["run_id"]: _format_run_label(run) for run in verdict.runs.to_pylist()}
    for status in ("warn", "fail"):
        _print_checks_with_status(verdict, status, run_labels)

    if verdict.is_bundle:
        print_text(
            "This is a bundle. Its tables were checked; its images, maps and weights are only attested.",
            _STATUS_STYLES["attested"],
        )
    run_count = len(run_labels) + unpublished_count
    accepted_count = sum(verdict.runs["accepted"].to_pylist())
    warning_count = len(verdict.with_status("warn"))
    summary = f"{accepted_count:,} of {pluralize_count(run_count, 'run')} accepted"
    if warning_count:
        summary += f", {pluralize_count(warning_count, 'warning')}"
    if verdict.passed and not unpublished_count:
        print_text(f"Gate passed: {summary}.", _SUCCESS_STYLE)
    else:
        print_text(f"Gate FAILED: {summary}.", _STATUS_STYLES["fail"])


def print_requirements(verdict: Verdict) -> None:
    if verdict.requirements is None:
        return
    print_text()
    for _, row_group in groupby(verdict.requirements.to_pylist(), lambda row: row["run_id"]):
        rows = list(row_group)
        print_text(_format_run_label(rows[0]))
        for row in rows:
            status = _REQUIREMENT_STATUSES[row["answer"]]
            print_text(f"  {format_requirement_result(row)}", _STATUS_STYLES[status])
    if len(verdict.requirements) == 0:
        print_text("There is no detector run to check against these limits.")
    if verdict.meets_requirements:
        print_text("All requirements are met.", _SUCCESS_STYLE)
    else:
        print_text("Not all requirements are met.", _STATUS_STYLES["fail"])


def _print_run_table(verdict: Verdict) -> None:
    runs = verdict.runs.to_pylist()
    if len(runs) > _MAX_LISTED_RUNS:
        print_text(f"Of the {len(runs)} runs, those that fail are listed; `fairad validate --json` lists all.", "dim")
        runs = [run for run in runs if not run["accepted"]]
    attested_run_ids = {row["scope"] for row in verdict.with_status("attested")}
    rows = []
    for run in runs:
        gate_status = format_gate_status(run["accepted"], run["run_id"] in attested_run_ids)
        rows.append([run["run_id"], run["protocol"], run["category"], run["model"], run["seed"], gate_status])
    print_table(["run", "protocol", "category", "model", "seed", "gate"], rows)


def _print_check_table(verdict: Verdict) -> None:
    counts_by_check: dict[str, Counter[str]] = defaultdict(Counter)
    for row in verdict.checks.sort_by("check_id").to_pylist():
        counts_by_check[row["check_id"]][row["status"]] += 1
    rows = [(check_id, _format_status_counts(counts)) for check_id, counts in counts_by_check.items()]
    print_table(("check", "runs"), rows)


def _format_status_counts(counts: Counter[str]) -> Text:
    labels = [Text(f"{counts[status]} {status}", style) for status, style in _STATUS_STYLES.items() if counts[status]]
    return Text(", ").join(labels)


def _print_checks_with_status(verdict: Verdict, status: str, run_labels: dict[str, str]) -> None:
    rows_by_check = defaultdict(list)
    for row in verdict.with_status(status):
        rows_by_check[row["check_id"]].append(row)
    for check_id, rows in rows_by_check.items():
        print_text(f"{status.upper()} {check_id}", _STATUS_STYLES[status])
        for row in rows[:_MAX_LISTED_RUNS_PER_CHECK]:
            print_text(f"  {run_labels.get(row['scope'], row['scope'])}: {row['detail']}")
        omitted_count = len(rows) - _MAX_LISTED_RUNS_PER_CHECK
        if omitted_count > 0:
            print_text(f"  and {pluralize_count(omitted_count, 'more run')}; `fairad validate --json` lists all")
        print_text(f"  Why it matters: {rows[0]['why']}\n  What to do: {rows[0]['fix']}\n", "dim")


def _format_run_label(run: Row) -> str:
    if not run["model"]:
        return str(run["run_id"])
    return f"{format_short_id(run['run_id'])} ({run['model']} on {run['category']})"
