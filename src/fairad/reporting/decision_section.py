"""The report's first section: each model's expected error rates, and whether they meet the user's limits."""

from collections import defaultdict
from dataclasses import dataclass

from fairad.validation.model_evidence import ModelEvidence, describe_fit_error_rates, query_model_evidence
from fairad.validation.profiles import describe_augmentation, describe_latency
from fairad.validation.requirements import (
    describe_label_corrections,
    format_requirement_result,
    format_test_error_rates,
)
from fairad.validation.rows import Row
from fairad_schemas.profiles import Profile
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.gate import Verdict

_STATUS_BY_ANSWER = {"not met": "fail", "not shown": "warn", "met": "pass"}  # worst first
_GATE_FAILURE_SUMMARY = "It fails the gate, so nothing is known of it."


@dataclass(frozen=True)
class RequirementResult:
    answer: str
    message: str

    @property
    def status(self) -> str:
        return _STATUS_BY_ANSWER[self.answer]


@dataclass(frozen=True)
class ExpectedErrorRates:
    title: str
    run_id: str
    summary: str
    profile_notes: list[str]
    """The latency and the augmentation of the fit."""
    requirements: list[RequirementResult]

    @property
    def worst_status(self) -> str | None:
        statuses = {requirement.status for requirement in self.requirements}
        return next((status for status in _STATUS_BY_ANSWER.values() if status in statuses), None)


def build_decision_section(
    runs: list[Row], fits: list[Row], verdict: Verdict, catalog: Catalog
) -> list[ExpectedErrorRates]:
    """Return an entry for each run that has a threshold, and for each fit that no run has tested."""
    requirements_by_run_id = defaultdict(list)
    if verdict.requirements is not None:
        for row in verdict.requirements.to_pylist():
            requirement = RequirementResult(row["answer"], format_requirement_result(row))
            requirements_by_run_id[row["run_id"]].append(requirement)
    tested_run_ids = {run["tested_run"] for run in runs}
    summaries = [(run, _summarize_run(run)) for run in runs if run["threshold"] is not None]
    run_ids_with_tests = {row["run_id"] for row in catalog.query_rows("SELECT DISTINCT run_id FROM model_tests")}
    summaries += [
        (fit, _summarize_fit(fit, fit["run_id"] in run_ids_with_tests, catalog))
        for fit in fits
        if fit["run_id"] not in tested_run_ids
    ]
    profiles = {row["run_id"]: row["profile"] for row in catalog.query_rows("FROM fit_profiles")}
    notes_by_run_id = _collect_model_notes(catalog)
    return [
        ExpectedErrorRates(
            title=f"{run['model']} on {run['category']}",
            run_id=run["run_id"],
            summary=" ".join([summary, *notes_by_run_id[run["run_id"]]]),
            profile_notes=_describe_profile(profiles.get(run["run_id"]) if run["accepted"] else None),
            requirements=requirements_by_run_id[run["run_id"]],
        )
        for run, summary in summaries
    ]


def _collect_model_notes(catalog: Catalog) -> defaultdict[str, list[str]]:
    """Return, by run id, sentences on corrected labels, on the retirement of its model and on its retired tests."""
    notes = defaultdict(list)
    for row in catalog.query_rows("FROM label_corrections"):
        if corrections := describe_label_corrections(row):
            notes[row["run_id"]].append(corrections)
    for row in catalog.query_rows("FROM replaced_tests ORDER BY replaced_by"):
        notes[row["run_id"]].append(f"The test {row['replaced_by'][:8]} replaces this one, with corrected labels.")
    for row in catalog.query_rows("FROM model_runs WHERE model_retirement_reason IS NOT NULL"):
        notes[row["run_id"]].append(f"This model is retired ({row['model_retirement_reason']}).")
    for row in catalog.query_rows("FROM model_tests WHERE retirement_reason IS NOT NULL ORDER BY test_run"):
        notes[row["run_id"]].append(f"Its test {row['test_run'][:8]} was retired ({row['retirement_reason']}).")
    return notes


def _summarize_run(run: Row) -> str:
    if not run["accepted"]:
        return _GATE_FAILURE_SUMMARY
    summary = format_test_error_rates(run["metrics"]["false_alarm_rate"], run["metrics"]["recall"])
    if run["threshold_source"] == "by_hand":
        summary += " Its threshold was chosen by hand."
    return summary


def _summarize_fit(fit: Row, has_tests: bool, catalog: Catalog) -> str:
    if not fit["accepted"]:
        return _GATE_FAILURE_SUMMARY
    evidence = query_model_evidence(fit["run_id"], catalog) if has_tests else ModelEvidence()
    return describe_fit_error_rates(fit, evidence)


def _describe_profile(profile_json: str | None) -> list[str]:
    profile = Profile.model_validate_json(profile_json or "{}")
    return [message for message in (describe_latency(profile), describe_augmentation(profile)) if message]
