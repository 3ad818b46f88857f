"""Assembly of the report's sections, and rendering of the page."""

import base64
import hashlib
from collections import defaultdict
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import jinja2

from fairad.comparison.class_split import compare_class_splits
from fairad.comparison.classifiers import compare_classifiers
from fairad.reporting.class_split_section import build_class_split_section
from fairad.reporting.classification_section import build_classification_section
from fairad.reporting.decision_section import build_decision_section
from fairad.reporting.fit_section import build_fit_section
from fairad.reporting.inspection_section import build_inspection_section
from fairad.reporting.review_section import build_review_section
from fairad.reporting.scope import ReportScope
from fairad.reporting.stress_section import build_stress_section
from fairad.validation.rows import Row
from fairad_schemas.metadata import get_utc_now
from fairad_schemas.metric_names import CLASS_SPLIT_METRIC_NAMES
from fairad_schemas.protocols import is_on_validation
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.gate import Verdict
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.store import Warehouse
from fairad_warehouse.tabular import format_interval, format_limits

_STATUSES_BY_SEVERITY = ("fail", "warn", "attested", "pass", "n/a")


def build_page_context(
    catalog: Catalog, warehouse: Warehouse, stored_runs: dict[str, StoredRun], verdict: Verdict, scope: ReportScope
) -> dict[str, Any]:
    """Return the variables of `page.html`. A study's views exist only if it has a readable run."""
    metadata_by_run_id = {run_id: run.metadata for run_id, run in stored_runs.items()}
    runs = {
        run["run_id"]: run | {"metadata": metadata_by_run_id.get(run["run_id"])} for run in verdict.runs.to_pylist()
    }
    studies = {run["study"] for run in runs.values() if run["metadata"]}
    has_class_splits = "class_split" in studies
    has_classifications = "classification" in studies
    compared_studies = set() if scope.is_single_model else studies
    inspection = build_inspection_section(catalog, warehouse, stored_runs, scope)
    test_runs = [run for run in inspection.runs if not is_on_validation(run["protocol"])] if inspection else []
    fits = build_fit_section(catalog, stored_runs, scope) if "calibration" in studies else []
    return {
        "model_names": sorted({run["model"] for run in runs.values() if run["model"] and scope.is_single_model}),
        "expected_error_rates": build_decision_section(test_runs, fits, verdict, catalog),
        "has_limits": verdict.requirements is not None,
        "is_gate_passed": verdict.passed,
        "runs": runs,
        "checks": _build_checklist(verdict, catalog.query_rows("FROM checks")),
        "historical_runs": verdict.historical,
        "review": build_review_section(catalog, test_runs, stored_runs, scope.is_single_model),
        "fits": fits,
        "inspection": inspection,
        "stress": build_stress_section(catalog, scope),
        "class_splits": build_class_split_section(catalog, scope) if has_class_splits else [],
        "class_split_comparison": (
            compare_class_splits(catalog, "mean_auroc") if "class_split" in compared_studies else None
        ),
        "classifier_comparison": (
            compare_classifiers(catalog, "macro_f1") if "classification" in compared_studies else None
        ),
        "classifications": build_classification_section(catalog, stored_runs, scope) if has_classifications else [],
    }


def create_template_environment() -> jinja2.Environment:
    """Return an environment that escapes HTML, and raises on an undefined variable or attribute."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fairad.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "format_interval": format_interval,
        "format_limits": format_limits,
        "class_split_metric_names": CLASS_SPLIT_METRIC_NAMES,
    }
    return environment


def render_page(context: dict[str, Any]) -> str:
    template = create_template_environment().get_template("page.html")
    script = files("fairad.reporting").joinpath("static/review.js").read_text(encoding="utf-8")
    body = template.render(
        context,
        version=version("fairad"),
        created_at=get_utc_now(),
        review_script=script,
        # The content security policy allows this script, and no other.
        review_script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return f"<!doctype html>\n{body}\n"


def _build_checklist(verdict: Verdict, checks: list[Row]) -> list[Row]:
    """Return the checks that ran, each with its worst status: failed ones first, inapplicable ones last."""
    results_by_check_id = defaultdict(list)
    for result in verdict.checks.to_pylist():
        results_by_check_id[result["check_id"]].append(result)
    checklist = []
    for check in checks:
        results = results_by_check_id.get(check["check_id"])
        if not results:
            continue
        statuses = {result["status"] for result in results}
        worst_status = next(status for status in _STATUSES_BY_SEVERITY if status in statuses)
        findings = [result for result in results if result["status"] == worst_status]
        checklist.append(check | {"status": worst_status, "findings": findings})
    return sorted(checklist, key=lambda check: (check["status"] != "fail", check["status"] == "n/a"))
