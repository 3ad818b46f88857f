"""The conformal FPR guarantee and the SQL macro `requirements`, checked against SciPy."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

import fairad
from fairad_stats.threshold import ThresholdRule, compute_threshold
from fairad_warehouse.checks import SQL_DIRECTORY

STUB_VIEWS_SQL = """
CREATE VIEW requirement_evidence AS
    SELECT *, 'false_alarms' AS requirement, 'test' AS basis, run_id AS evidence_run, true AS is_direct
    FROM test_results;
CREATE VIEW latency_evidence AS SELECT 0.0 AS latency_ms, '' AS machine WHERE false;
CREATE VIEW requirement_subjects AS
    SELECT run_id, '' AS category, '' AS model, NULL AS rejected_run, NULL AS retirement_reason, [] AS retired_tests
    FROM test_results;
CREATE VIEW inspection_runs AS SELECT run_id, false AS unlinked FROM test_results;
CREATE TABLE uncorrected_evidence (
    evidence_run BIGINT, requirement VARCHAR, uncorrected_parts DOUBLE, uncorrected_errors DOUBLE
);
CREATE TABLE label_corrections (run_id BIGINT, to_normal INT, to_anomalous INT, omitted_errors INT, reviewer VARCHAR);
CREATE VIEW threshold_trials AS SELECT run_id, 1 AS models_tried, 1 AS thresholds_tried FROM test_results;
"""


def read_macro_sql(filename, macro_name):
    """Return a view file's SQL from the definition of `macro_name` to the end."""
    source = (SQL_DIRECTORY / "views" / filename).read_text()
    return source[source.index(f"CREATE MACRO {macro_name}") :]


def evaluate_requirements(counts, max_fpr):
    """Run the macro on one run for each (false positive count, normal group count) in `counts`."""
    rows = [
        {"run_id": index, "rate": error_count / group_count, "parts": float(group_count)}
        for index, (error_count, group_count) in enumerate(counts)
    ]
    with duckdb.connect() as connection:
        connection.register("test_results", pa.Table.from_pylist(rows))
        connection.execute(STUB_VIEWS_SQL)
        connection.execute(read_macro_sql("01_current_runs.sql", "binomial_cdf"))
        connection.execute(read_macro_sql("15_requirements.sql", "requirements"))
        return connection.sql(f"FROM requirements({max_fpr}, NULL) ORDER BY run_id").to_arrow_table().to_pylist()


def compute_expected_answer(error_count, group_count, max_fpr):
    # The ends of a two-sided 90% interval are the one-sided 95% bounds.
    lower_bound, upper_bound = stats.binomtest(error_count, group_count).proportion_ci(0.9)
    if upper_bound <= max_fpr:
        return "met"
    return "not met" if lower_bound > max_fpr else "not shown"


@pytest.mark.parametrize(("max_fpr", "group_count"), [(0.01, 299), (0.01, 1000), (0.05, 60), (0.2, 40)])
def test_requirements_match_exact_one_sided_bounds(max_fpr, group_count):
    error_counts = range(31)
    rows = evaluate_requirements([(error_count, group_count) for error_count in error_counts], max_fpr)

    for error_count, row in zip(error_counts, rows, strict=True):
        assert row["answer"] == compute_expected_answer(error_count, group_count, max_fpr)
        if row["parts_needed"]:
            required_count = group_count + row["parts_needed"]
            assert stats.binom.cdf(error_count, required_count, max_fpr) <= 0.05
            assert stats.binom.cdf(error_count, required_count - 1, max_fpr) > 0.05
    # A true rate just above the limit is reported as met with a probability of at most 5%.
    probabilities = stats.binom.pmf(error_counts, group_count, max_fpr * 1.001)
    is_met = [row["answer"] == "met" for row in rows]
    assert 0 < probabilities[is_met].sum() <= 0.05


def test_requirements_need_299_groups_for_one_percent():
    rows = evaluate_requirements([(0, 20), (0, 298), (0, 299)], max_fpr=0.01)
    assert [(row["answer"], row["parts_needed"]) for row in rows] == [
        ("not shown", 279),
        ("not shown", 1),
        ("met", None),
    ]


def test_validate_rejects_limit_that_is_not_a_rate(image_only_result):
    with pytest.raises(fairad.InputError, match="such as 1%"):
        fairad.validate(max_escapes=5, warehouse=image_only_result.warehouse)


def test_threshold_at_maximum_of_30_scores_has_closed_form_bound():
    threshold = compute_threshold(np.arange(30.0), np.arange(30), ThresholdRule("cross_fit", None))
    assert threshold.value == 29
    assert threshold.level == 0.05
    assert threshold.fpr_upper_bound == pytest.approx(1 - 0.05 ** (1 / 30))


def test_fpr_guarantee_holds_with_unequal_group_sizes():
    group_count = 25
    target_fpr = 0.1
    rng = np.random.default_rng(0)
    true_fprs = []
    upper_bounds = []
    for _ in range(1500):
        groups = np.arange(group_count).repeat(rng.geometric(0.3, group_count))
        # Standard normal scores with an intraclass correlation of 0.81.
        group_effects = 0.9 * rng.normal(size=group_count)
        scores = group_effects[groups] + 0.19**0.5 * rng.normal(size=len(groups))
        threshold = compute_threshold(scores, groups, ThresholdRule("cross_fit", target_fpr))
        true_fprs.append(stats.norm.sf(threshold.value))
        upper_bounds.append(threshold.fpr_upper_bound)
    assert 0.05 < np.mean(true_fprs) <= target_fpr
    assert np.mean(np.array(true_fprs) <= upper_bounds) >= 0.95
