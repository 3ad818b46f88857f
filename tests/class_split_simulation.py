"""Simulated class-split runs with a known truth, evaluated by the product's estimators and SQL views."""

import json
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.spatial.distance import cdist
from scipy.special import ndtri

from fairad_schemas.protocols import ClassSplitProtocol
from fairad_stats.class_split import compute_diagnostic_rates, estimate_class_auroc
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.checks import read_views_sql

_PROTOCOL = ClassSplitProtocol()
_INTRACLASS_CORRELATION = 0.7
_VIEW_FILES = ("00_intervals.sql", "*.class_split.sql")
_EVIDENCE_JSON = json.dumps({"evidence": {}})
_RUN_TABLES_SQL = """
CREATE TABLE runs AS SELECT run_id, '' AS dataset, '' AS protocol, '' AS model, 0 AS seed, '' AS dataset_version
FROM published;
CREATE TABLE gated_runs AS SELECT *, '' AS category, true AS readable, 'class_split' AS study FROM runs;
CREATE TABLE verdicts AS SELECT run_id, true AS accepted FROM runs;
"""


@dataclass(frozen=True)
class Scenario:
    """`aurocs` has the true AUROC of each class, and `group_counts` the number of its test groups."""

    aurocs: tuple[float, ...]
    group_counts: tuple[int, ...]
    view_count: int = 1
    scorer_count: int = 3
    feature_count: int = 8
    class_separation: float = 0


@dataclass(frozen=True)
class SimulationResult:
    """Fractions of the runs. `inversion_recall` is NaN if no class is inverted."""

    false_inversion_rate: float
    inversion_recall: float
    coverage_by_metric: dict[str, float]
    rate_by_verdict: dict[str, float]
    min_interval_width: float


def simulate_class_splits(scenario, run_count, seed):
    rng = np.random.default_rng(seed)
    run_ids = [str(index) for index in range(run_count)]
    runs = [_simulate_run(scenario, run_id, rng) for run_id in run_ids]
    parameters = json.dumps(_PROTOCOL.to_parameters())
    published_rows = [{"run_id": run_id, "identity": _EVIDENCE_JSON, "parameters": parameters} for run_id in run_ids]
    with Catalog.connect() as catalog:
        catalog.query_table("SET threads = 1")
        for name in runs[0]:
            catalog.create_table(name, pa.concat_tables(run[name] for run in runs))
        catalog.create_table("published", pa.Table.from_pylist(published_rows))
        catalog.query_table(_RUN_TABLES_SQL + "".join(read_views_sql(name, ["class_split"]) for name in _VIEW_FILES))
        summaries = catalog.query_rows("FROM class_split_runs")
        estimates = catalog.query_rows("FROM class_split_metrics")
        round_estimates = catalog.query_rows("FROM class_aurocs")
    return _summarize_runs(scenario, summaries, estimates, round_estimates)


def _sample_grouped_noise(groups, column_count, rng):
    group_effects = rng.normal(size=(groups[-1] + 1, column_count))[groups]
    residuals = rng.normal(size=group_effects.shape)
    return np.sqrt(_INTRACLASS_CORRELATION) * group_effects + np.sqrt(1 - _INTRACLASS_CORRELATION) * residuals


def _simulate_run(scenario, run_id, rng):
    """Return a run's tables. Its scores and its neighbors are simulated independently of each other."""
    class_count = len(scenario.aurocs)
    groups = np.arange(sum(scenario.group_counts)).repeat(scenario.view_count)
    classes = np.arange(class_count).repeat(scenario.group_counts)[groups]

    auroc_rows = []
    for held_out, true_auroc in enumerate(scenario.aurocs):
        is_held_out = classes == held_out
        noise = _sample_grouped_noise(groups, 1 + scenario.scorer_count, rng)
        for scorer in range(scenario.scorer_count):  # the scorers share half of their variance
            scores = (noise[:, -1] + noise[:, scorer]) / np.sqrt(2) + np.sqrt(2) * ndtri(true_auroc) * is_held_out
            row = estimate_class_auroc(scores, is_held_out, groups).to_row()
            auroc_rows.append({"held_out": str(held_out), "scorer": str(scorer), "auroc": row.pop("value"), **row})
    aurocs = np.reshape([row["auroc"] for row in auroc_rows], (class_count, -1)).T

    features = _sample_grouped_noise(groups, scenario.feature_count, rng)
    features[:, 0] += scenario.class_separation * classes
    distances = np.where(groups[:, None] == groups, np.inf, cdist(features, features))
    neighbors = np.argpartition(distances, _PROTOCOL.k)[:, : _PROTOCOL.k]
    leakage = (classes[neighbors] != classes[:, None]).mean(axis=1)

    values = compute_diagnostic_rates(aurocs, _PROTOCOL.epsilon) | {"leakage": leakage.mean()}
    samples = np.arange(len(groups))
    tables = {
        "class_aurocs": pa.Table.from_pylist(auroc_rows),
        "class_samples": pa.table(
            {"sample": samples, "label": classes, "group_id": groups, "partition": pa.repeat("test", len(samples))}
        ),
        "class_leakage": pa.table(
            {"held_out": pa.nulls(len(samples), pa.string()), "sample": samples, "neighbours": neighbors.tolist()}
        ),
        "metrics": pa.Table.from_pylist(
            [{"metric": name, "value": value, "ci_low": None, "ci_high": None} for name, value in values.items()]
        ),
    }
    return {name: table.add_column(0, "run_id", pa.repeat(run_id, len(table))) for name, table in tables.items()}


def _summarize_runs(scenario, summaries, estimates, round_estimates):
    true_values = compute_diagnostic_rates(np.array([scenario.aurocs]), _PROTOCOL.epsilon)
    true_values["leakage"] = np.mean([row["value"] for row in estimates if row["metric"] == "leakage"])
    is_covered = defaultdict(list)
    for row in estimates:
        # A rate without an interval counts as covered only if it is exact.
        low, high = (row["value"], row["value"]) if row["ci_low"] is None else (row["ci_low"], row["ci_high"])
        is_covered[row["metric"]].append(low - 1e-9 <= true_values[row["metric"]] <= high + 1e-9)
    for row in round_estimates:
        is_covered["auroc"].append(row["ci_low"] <= scenario.aurocs[int(row["held_out"])] <= row["ci_high"])

    inverted_classes = {str(index) for index, auroc in enumerate(scenario.aurocs) if auroc < 0.5}
    named_classes = [set(row["inverted_classes"]) for row in summaries]
    recalls = [name in named for named in named_classes for name in inverted_classes]
    verdicts = [row["verdict"] for row in summaries]
    return SimulationResult(
        false_inversion_rate=np.mean([bool(named - inverted_classes) for named in named_classes]),
        inversion_recall=np.mean(recalls or np.nan),
        coverage_by_metric={metric: np.mean(flags) for metric, flags in is_covered.items()},
        rate_by_verdict={verdict: verdicts.count(verdict) / len(verdicts) for verdict in sorted(set(verdicts))},
        min_interval_width=min(
            row["ci_high"] - row["ci_low"] for row in (*estimates, *round_estimates) if row["ci_low"] is not None
        ),
    )
