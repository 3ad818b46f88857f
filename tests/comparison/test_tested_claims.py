"""Each sentence and each table mark of `compare` follows from a test that is corrected for its multiplicity."""

import csv
import io
from dataclasses import fields

import numpy as np

from fairad.comparison import paper_table
from fairad.comparison.formatting import format_protocol_conclusion
from fairad.comparison.learning_curve import compute_learning_curve, describe_learning_curve
from fairad.comparison.paper_table import MetricCell, PaperTable
from fairad.comparison.ranking import compare_all_pairs
from fairad.comparison.run_records import EvaluatedRun
from fairad.comparison.run_selection import ComparableRuns
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.checks import SQL_DIRECTORY, read_views_sql

METRIC = "image_auroc"
STANDARD_ERROR = 0.01


def create_run(model, value, rng, category="part", shots=None):
    columns = dict.fromkeys((field.name for field in fields(EvaluatedRun)), 0) | {
        "run_id": "run",
        "model": model,
        "category": category,
        "shots": shots,
        "value": value,
        "ci_low": value - 2 * STANDARD_ERROR,
        "ci_high": value + 2 * STANDARD_ERROR,
        "replicates": rng.normal(value, STANDARD_ERROR, 500),
        "min_class_group_count": 200,
    }
    return EvaluatedRun(**columns)


def create_runs(values_by_category, rng):
    return {
        category: {model: [create_run(model, value, rng, category)] for model, value in values.items()}
        for category, values in values_by_category.items()
    }


def describe_comparison(values_by_category):
    runs = create_runs(values_by_category, np.random.default_rng(0))
    return format_protocol_conclusion("protocol", runs, compare_all_pairs("protocol", runs, METRIC), METRIC)


def describe_curve(value_by_shot_count, metric=METRIC):
    rng = np.random.default_rng(0)
    runs_by_protocol = {
        f"protocol+shots-{shots}": {"part": {"X": [create_run("X", value, rng, shots=shots)]}}
        for shots, value in value_by_shot_count.items()
    }
    return describe_learning_curve(compute_learning_curve(ComparableRuns(runs_by_protocol, [], [])), metric)[0]


def test_conclusion_names_category_that_contradicts_mean():
    conclusion = describe_comparison(
        {"a": {"X": 0.9, "Y": 0.6}, "b": {"X": 0.8, "Y": 0.9}, "c": {"X": 0.8, "Y": 0.83}, "d": {"X": 0.8, "Y": 0.8}}
    )
    # On c, Y leads by 2.1 standard errors, which is not significant after Holm's correction.
    assert conclusion.startswith(
        "By mean image AUROC on 4 categories (protocol), X is better than Y. On b, however, Y is better than X."
    )


def test_conclusion_names_categories_that_cancel_in_mean():
    conclusion = describe_comparison({"a": {"X": 0.9, "Y": 0.8}, "b": {"X": 0.8, "Y": 0.9}})
    assert "cannot tell X from Y. On a, however, X is better than Y. On b, however, Y is better than X." in conclusion


def test_learning_curve_claims_only_significant_gain():
    assert describe_curve({1: 0.7, 8: 0.885, 25: 0.9}) == (
        "By image AUROC on part, X reaches 0.900 [0.880, 0.920] with 25 fit images; that is better than with 1; "
        "this test set cannot tell that from its result with 8."
    )


def test_learning_curve_reports_loss_where_lower_is_better():
    assert describe_curve({1: 0.1, 25: 0.3}, "false_alarm_rate").endswith("that is worse than with 1.")


def test_paper_table_rarely_separates_equal_models():
    rng = np.random.default_rng(0)
    has_unmarked_cell = []
    for _ in range(30):
        values = {category: dict(zip("UVWXYZ", rng.normal(0.8, STANDARD_ERROR, 6), strict=True)) for category in "abcd"}
        table = PaperTable("protocol")
        paper_table._add_metric(table, METRIC, create_runs(values, rng), {"run": 0.5})
        has_unmarked_cell.append(any(not cell.is_best for (row, _, _), cell in table.metric_cells.items() if row))
    assert np.mean(has_unmarked_cell) <= 0.1


def test_csv_paper_table_writes_missing_value_without_formula_escape():
    cells = {("a", "X", METRIC): MetricCell(0.9, is_best=False), ("b", "Y", METRIC): MetricCell(0.8, is_best=False)}
    rows = list(csv.reader(io.StringIO(PaperTable("protocol", [METRIC], cells).text("csv", columns="models"))))
    assert rows[1:] == [["a", "90.0", "n/a"], ["b", "n/a", "80.0"]]


def test_inversion_warning_is_corrected_for_defect_type_count():
    tables_sql = """
        CREATE TABLE breakdown AS
        SELECT 'run' AS run_id, 'defect_type' AS facet, 'image_auroc' AS metric, name,
            value::DOUBLE AS value, ci_low::DOUBLE AS ci_low, ci_high::DOUBLE AS ci_high
        FROM (
            VALUES ('dent', 0.3, 0.16, 0.49), ('stain', 0.05, 0.01, 0.2), ('cut', 0.9, 0.8, 1), ('hole', 0.9, 0.8, 1)
        ) AS types(name, value, ci_low, ci_high);
        CREATE TABLE metrics AS FROM breakdown LIMIT 0;
    """
    with Catalog.connect() as catalog:
        catalog.query_table(read_views_sql("00_intervals.sql", ()) + tables_sql)
        findings = catalog.query_table((SQL_DIRECTORY / "checks/above_chance.sql").read_text())
    subjects = {detail.partition(":")[0] for detail in findings.column(3).to_pylist()}
    assert subjects == {"possibly inverted on dent", "inverted on stain"}
