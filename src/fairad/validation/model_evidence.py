"""Collect what a warehouse knows about a model, for `fit`, the report, the model card and the warnings of `export`."""

from dataclasses import dataclass, field

from fairad.validation.requirements import (
    describe_label_corrections,
    format_fpr_guarantee,
    format_percentage,
    format_test_error_rates,
)
from fairad.validation.rows import Row
from fairad_schemas.protocols import is_on_validation
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.files import combine_file_hashes
from fairad_warehouse.reader import MODEL_DIRECTORY_NAME, StoredRun, open_run
from fairad_warehouse.snapshot import open_verified_catalog
from fairad_warehouse.store import Warehouse

_TESTS_QUERY = """
SELECT run_summaries.*, retirement_reason
FROM run_summaries
LEFT JOIN (SELECT test_run AS run_id, retirement_reason FROM model_tests WHERE run_id = $1) AS tests USING (run_id)
WHERE tests.run_id IS NOT NULL OR (run_id = $1 AND run_id NOT IN (SELECT run_id FROM replaced_tests))
ORDER BY tested_run NULLS FIRST, run_id
"""


@dataclass(frozen=True)
class ModelTest:
    category: str
    dataset_version: str
    image_count: int
    threshold: float
    error_rates: str
    image_auroc: float
    fpr_lower_bound: float


@dataclass(frozen=True)
class ModelEvidence:
    tests: list[ModelTest] = field(default_factory=list)
    """The accepted tests that are not retired, at any threshold."""
    exclusions: list[str] = field(default_factory=list)
    """A message for each test that is retired or fails the gate, and for a run on validation."""
    gate_warnings: list[str] = field(default_factory=list)
    """About the run and its tests."""

    @property
    def warnings(self) -> list[str]:
        return [*self.gate_warnings, *self.exclusions]

    def contradicts_fpr(self, threshold: float, expected_fpr: float | None) -> bool:
        """Whether a test's whole interval is above `expected_fpr`. A lower threshold has no fewer false positives."""
        if expected_fpr is None:
            return False
        return any(test.threshold >= threshold and test.fpr_lower_bound > expected_fpr for test in self.tests)


def describe_fit_error_rates(fit: Row, evidence: ModelEvidence) -> str:
    """Describe the guarantee in a row of `fit_summary`, and what the tests of its model have shown."""
    sentences = [format_fpr_guarantee(fit)]
    if evidence.contradicts_fpr(fit["threshold"], fit["promised_false_alarm_rate"]):
        sentences.append("A test contradicts this: it had more false alarms.")
    for test in evidence.tests:
        note = "" if test.threshold == fit["threshold"] else f", with another threshold ({test.threshold:.4g})"
        sentences.append(f"On {test.image_count:,} test images of {test.category}{note}: {test.error_rates}")
    if evidence.exclusions and not evidence.tests:
        sentences.append("It has no test that counts, so how many defective ones escape is not known.")
    elif not evidence.tests:
        sentences.append("How many defective ones escape is not known until it is tested on some.")
    return " ".join(sentences)


def load_fit_evidence(run_id: str, warehouse: Warehouse) -> ModelEvidence:
    """Return the evidence on a run of `fit`. Without a test it is empty, and no catalog is opened."""
    related_run_ids = find_related_run_ids(warehouse.find_run(run_id), warehouse)
    directories = [directory for directory in warehouse.list_run_directories() if directory.name in related_run_ids]
    runs = map(open_run, directories)
    if all(run.metadata and run.metadata.identity.study == "calibration" for run in runs):
        return ModelEvidence()
    with open_verified_catalog(warehouse, [run_id, *related_run_ids], load_comparable_only=True) as catalog:
        return query_model_evidence(run_id, catalog)


def find_related_run_ids(run: StoredRun, warehouse: Warehouse) -> list[str]:
    """Return the runs that a catalog must load for `model_tests` to be complete: those with the same model files."""
    fit = warehouse.get_fit_for_run(run)
    if fit is None or fit.metadata is None:
        return []
    prefix = f"{MODEL_DIRECTORY_NAME}/"
    files = fit.metadata.files
    model_sha256 = combine_file_hashes(
        {name.removeprefix(prefix): record.sha256 for name, record in files.items() if name.startswith(prefix)}
    )
    run_ids = []
    for candidate in warehouse.list_runs():
        evidence = candidate.metadata.identity.evidence if candidate.metadata else {}
        if evidence.get("fit_id") == fit.id:
            run_ids.append(candidate.id)
        elif evidence.get("model_sha256") == model_sha256 and "stressed_run" not in evidence:
            run_ids += [candidate.id, evidence["tested_run"]]
    return run_ids


def query_model_evidence(run_id: str, catalog: Catalog) -> ModelEvidence:
    tests = []
    exclusions = []
    warnings = [f"The gate warns, in {finding}." for finding in _query_findings(run_id, "warn", catalog)]
    for summary in catalog.query_rows(_TESTS_QUERY, run_id):
        test_name = f"test {summary['run_id'][:8]} on {summary['category']}"
        if is_on_validation(summary["protocol"]):
            exclusions.append(f"Run {summary['run_id'][:8]} was evaluated on the validation set, which is not a test.")
        elif summary["retirement_reason"]:
            result = _describe_retired_result(summary)
            exclusions.append(f"The {test_name} was retired ({summary['retirement_reason']}).{result}")
        elif not summary["accepted"]:
            findings = _query_findings(summary["run_id"], "fail", catalog)
            exclusions += [f"The {test_name} fails the gate, in {finding}." for finding in findings]
        elif summary["threshold"] is not None:
            tests.append(_build_model_test(summary, catalog))
            if summary["run_id"] != run_id:
                findings = _query_findings(summary["run_id"], "warn", catalog)
                warnings += [f"The gate warns about the {test_name}, in {finding}." for finding in findings]
    return ModelEvidence(tests, exclusions, warnings)


def _query_findings(run_id: str, status: str, catalog: Catalog) -> list[str]:
    rows = catalog.query_rows("FROM acceptance WHERE scope = $1 AND status = $2 ORDER BY check_id", run_id, status)
    return [f"{row['check_id']}: {row['detail']}" for row in rows]


def _describe_retired_result(summary: Row) -> str:
    if not summary["accepted"] or summary["threshold"] is None:
        return ""
    fpr = format_percentage(summary["false_alarm_rate"])
    fnr = format_percentage(1 - summary["recall"])
    return f" It had {fpr} false alarms and {fnr} escapes."


def _build_model_test(summary: Row, catalog: Catalog) -> ModelTest:
    metrics = {row["metric"]: row for row in catalog.query_rows("FROM metrics WHERE run_id = $1", summary["run_id"])}
    corrections = catalog.query_rows("FROM label_corrections WHERE run_id = $1", summary["run_id"])
    error_rates = format_test_error_rates(metrics["false_alarm_rate"], metrics["recall"])
    return ModelTest(
        category=summary["category"],
        dataset_version=summary["dataset_version"],
        image_count=summary["test_total"],
        threshold=summary["threshold"],
        error_rates=" ".join([error_rates, *map(describe_label_corrections, corrections)]).strip(),
        image_auroc=summary["image_auroc"],
        fpr_lower_bound=metrics["false_alarm_rate"]["ci_low"],
    )
