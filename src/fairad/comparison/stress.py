"""Comparison of stress tests: each model's metric, averaged over the corruptions that all models were tested on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fairad.comparison.detectors import compare_detectors
from fairad.comparison.results import Comparison
from fairad.comparison.run_records import EvaluatedRun, load_evaluated_runs
from fairad_schemas.errors import pluralize_count
from fairad_warehouse.catalog import Catalog

BALANCED_ACCURACY_METRIC = "stressed_accuracy"

type _Corruption = tuple[str, float]
"""A condition and its level."""


def compare_stress_tests(
    catalog: Catalog, metric: str, run_ids: Sequence[str] = (), categories: Sequence[str] = ()
) -> Comparison:
    """Compare the models under stress. `run_ids` are the ids of the uncorrupted runs."""
    stress_tests = _load_stress_tests(catalog, run_ids)
    common_corruptions = sorted(set.intersection(*map(set, stress_tests.values()))) if stress_tests else []
    if metric == BALANCED_ACCURACY_METRIC:
        runs = _load_balanced_accuracy(catalog)
    else:
        runs = load_evaluated_runs(catalog, metric)

    averaged_runs = []
    if common_corruptions:
        for base_run_id, run_id_by_corruption in stress_tests.items():
            corrupted_runs = [runs[run_id_by_corruption[corruption]] for corruption in common_corruptions]
            averaged_runs.append(_average_estimates(runs[base_run_id], corrupted_runs))
    comparison = compare_detectors(catalog, metric, run_ids, categories, averaged_runs)
    if not comparison.conclusions:
        return comparison
    condition_count = pluralize_count(len(common_corruptions), "stressed condition")
    note = f"Each figure is the mean over {condition_count}, at the frozen threshold."
    return replace(comparison, conclusions=[*comparison.conclusions, note])


def _load_stress_tests(catalog: Catalog, run_ids: Sequence[str]) -> dict[str, dict[_Corruption, str]]:
    """Return the ids of the corrupted runs, by uncorrupted run id and corruption."""
    stress_tests: dict[str, dict[_Corruption, str]] = defaultdict(dict)
    for row in catalog.query_rows("FROM stress_summary WHERE level IS NOT NULL"):
        if not run_ids or row["stressed_run"] in run_ids:
            stress_tests[row["stressed_run"]][row["condition"], row["level"]] = row["run_id"]
    return stress_tests


def _load_balanced_accuracy(catalog: Catalog) -> dict[str, EvaluatedRun]:
    """Return the mean of recall and specificity by run id. F1 would reward a model that flags every image."""
    recall_runs = load_evaluated_runs(catalog, "recall")
    fpr_runs = load_evaluated_runs(catalog, "false_alarm_rate")
    specificity_runs = {run_id: _compute_specificity(run) for run_id, run in fpr_runs.items() if run.has_accepted_value}
    return {
        run_id: _average_estimates(run, [run, specificity_runs.get(run_id, run)]) for run_id, run in recall_runs.items()
    }


def _compute_specificity(run: EvaluatedRun) -> EvaluatedRun:
    return replace(
        run,
        value=1 - run.value,
        ci_low=1 - run.ci_high,
        ci_high=1 - run.ci_low,
        replicates=list(1 - np.array(run.replicates)),
    )


def _average_estimates(base_run: EvaluatedRun, runs: list[EvaluatedRun]) -> EvaluatedRun:
    """Return `base_run` with the mean estimate of `runs`.

    The runs share their images and resamples, so their intervals are averaged, not narrowed.
    """
    if not all(run.has_accepted_value for run in runs):
        return replace(base_run, accepted=False)
    means = {
        field_name: np.mean([getattr(run, field_name) for run in runs], axis=0).tolist()
        for field_name in ("value", "ci_low", "ci_high", "replicates")
    }
    return replace(base_run, **means)
