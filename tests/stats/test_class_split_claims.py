"""`class-split` tests each claim with its multiplicity, and its intervals cover the truth."""

import numpy as np
import pytest
from scipy.special import ndtri

import fairad
from class_split_simulation import Scenario, simulate_class_splits
from fairad_stats import intervals
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.checks import read_views_sql


def run_class_split(points, classes):
    np.savez("samples.npz", x=points, y=classes)
    result = fairad.class_split("samples.npz", scorers=["knn", "lof"])
    assert result.ok
    (summary,) = result.summary.to_pylist()
    return summary, {row["metric"]: row for row in result.metrics.to_pylist()}


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario((0.5,) * 6, (12,) * 6, scorer_count=2, feature_count=2),
        pytest.param(Scenario((0.5,) * 3, (8,) * 3, view_count=6), marks=pytest.mark.slow),
    ],
)
def test_simulated_noise_keeps_error_rate_and_coverage(scenario):
    result = simulate_class_splits(scenario, run_count=60, seed=0)
    assert result.false_inversion_rate <= 0.07
    assert len(result.coverage_by_metric) == 7
    assert min(result.coverage_by_metric.values()) >= 0.92
    assert result.min_interval_width > 0


def test_simulated_inversion_is_detected():
    scenario = Scenario((0.25, *(0.9,) * 5), (40,) * 6, scorer_count=1, class_separation=20)
    result = simulate_class_splits(scenario, run_count=20, seed=0)
    assert result.inversion_recall >= 0.9
    assert result.rate_by_verdict["supports in part"] >= 0.9
    assert result.min_interval_width > 0


@pytest.mark.parametrize(("auroc", "claim_count"), [(0.2, 1), (0.2, 30), (0.45, 300), (0.9, 30)])
def test_adjusted_limits_match_newcombe_interval_at_bonferroni_level(auroc, claim_count, monkeypatch):
    limits = intervals.compute_auroc_interval(auroc, 30, 270)
    monkeypatch.setattr(intervals, "_Z_CRITICAL", ndtri(1 - 0.025 / claim_count))
    expected_limits = intervals.compute_auroc_interval(auroc, 30, 270)
    with Catalog.connect() as catalog:
        catalog.query_table(read_views_sql("00_intervals.sql", ()))
        query = "SELECT adjust_auroc_limit($1, ci_limit, $3) AS adjusted FROM unnest($2::DOUBLE[]) AS t(ci_limit)"
        adjusted_limits = catalog.query_table(query, auroc, limits, claim_count)["adjusted"].to_pylist()
    assert adjusted_limits == pytest.approx(expected_limits, abs=0.005)


@pytest.mark.slow
def test_class_split_on_noise_names_no_class_and_covers_true_rates():
    summary, metrics = run_class_split(np.random.default_rng(0).normal(size=(1000, 8)), np.arange(1000) % 20)
    assert (summary["inverted_classes"], summary["verdict"]) == ([], "undecided")
    assert metrics["auroc_variance"]["ci_low"] == 0
    assert metrics["near_random_rate"]["ci_high"] == 1


@pytest.mark.slow
def test_class_split_on_separated_classes_has_no_zero_width_interval():
    classes = np.arange(180) % 3
    summary, metrics = run_class_split(
        np.random.default_rng(0).normal(size=(180, 3)) + 50 * np.eye(3)[classes], classes
    )
    assert (summary["leakage"], summary["mean_auroc"], summary["verdict"]) == (0, 1, "supports")
    widths = {name: row["ci_high"] - row["ci_low"] for name, row in metrics.items() if row["ci_low"] is not None}
    assert widths.keys() == {"leakage", "mean_auroc", "auroc_variance"}
    assert min(widths.values()) > 0
