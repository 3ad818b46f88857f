"""Paper tables: uncertainty, names and order, and the chance level of each metric."""

import csv
import io
from dataclasses import fields

import numpy as np
import pytest

import fairad
from fairad.comparison import paper_table
from fairad.comparison.chance import CHANCE_SQL_BY_METRIC, is_above_chance
from fairad.comparison.display_names import DisplayNames
from fairad.comparison.paper_table import MetricCell, PaperTable
from fairad.comparison.run_records import EvaluatedRun
from fairad_schemas.metric_names import METRIC_NAMES
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.checks import read_views_sql

STANDARD_ERROR = 0.01
NAMESPACES = [["a", "a[k=1]", "imported:x=y"], ["bottle"], ["oracle_f1_max"]]


def create_run(model, value, seed, rng):
    columns = dict.fromkeys((field.name for field in fields(EvaluatedRun)), 0) | {
        "run_id": model,
        "model": model,
        "seed": seed,
        "value": value,
        "ci_low": value - 1.96 * STANDARD_ERROR,
        "ci_high": value + 1.96 * STANDARD_ERROR,
        "replicates": rng.normal(value, STANDARD_ERROR, 200),
        "min_class_group_count": 200,
    }
    return EvaluatedRun(**columns)


def build_table(values_by_category, metric="image_auroc", chance_levels=None):
    """`values_by_category` has each model's value for each seed."""
    rng = np.random.default_rng(0)
    runs = {
        category: {
            model: [create_run(model, value, seed, rng) for seed, value in enumerate(seed_values)]
            for model, seed_values in values.items()
        }
        for category, values in values_by_category.items()
    }
    table = PaperTable("protocol")
    paper_table._add_metric(table, metric, runs, chance_levels or dict.fromkeys("XYZ", 0.5))
    return table


def read_csv_rows(table, **layout):
    return list(csv.reader(io.StringIO(table.text("csv", **layout))))


def get_best_models(table):
    return {model for (_, model, _), cell in table.metric_cells.items() if cell.is_best}


def test_rows_have_seed_count_and_uncertainty():
    table = build_table({"a": {"X": [0.9, 0.8]}, "b": {"X": [0.7, 0.8]}})
    assert read_csv_rows(table)[:2] == [
        ["Category", "Model", "Seeds", "image AUROC"],
        ["a", "X", "2", "85.0 [83.0, 87.0]"],
    ]
    # Both seeds have the same mean over the categories.
    assert [row[3] for row in read_csv_rows(table, uncertainty="sd")[1:]] == ["85.0 ± 7.1", "75.0 ± 7.1", "80.0 ± 0.0"]


def test_mean_has_no_standard_deviation_if_seeds_differ():
    table = build_table({"a": {"X": [0.9, 0.8]}, "b": {"X": [0.7]}})
    assert read_csv_rows(table, uncertainty="sd")[2:] == [["b", "X", "1", "70.0"], ["Mean", "X", "1", "77.5"]]


def test_best_model_at_chance_is_not_bold():
    table = build_table({"a": {"X": [0.51], "Y": [0.3]}})
    assert "textbf" not in table.text("latex")
    assert [row[3] for row in read_csv_rows(table, uncertainty="none")[1:]] == ["51.0†", "30.0†"]


def test_model_at_chance_is_not_bold_as_tie_with_best():
    assert get_best_models(build_table({"a": {"X": [0.53], "Y": [0.515]}})) == {"X"}


def test_false_positive_rate_of_model_that_flags_nothing_is_not_best():
    recall_limits = {"X": 0.0, "Y": 0.8, "Z": 0.8}
    table = build_table({"a": {"X": [0.02], "Y": [0.1], "Z": [0.3]}}, "false_alarm_rate", recall_limits)
    assert get_best_models(table) == {"Y"}


def test_every_metric_has_chance_level():
    assert set(CHANCE_SQL_BY_METRIC) == set(METRIC_NAMES)


@pytest.mark.parametrize(("value", "ci_low", "claim_count"), [(0.7, 0.55, 9), (1, 0.85, 45), (0.2, 0.1, 4)])
def test_chance_test_agrees_with_gate(value, ci_low, claim_count):
    with Catalog.connect() as catalog:
        catalog.query_table(read_views_sql("00_intervals.sql", ()))
        query = "SELECT adjust_auroc_limit($1::DOUBLE, $2::DOUBLE, $3) AS ci_low"
        limit = catalog.query_rows(query, value, ci_low, claim_count)[0]["ci_low"]
    assert is_above_chance(value, ci_low, limit - 0.001, claim_count)
    assert not is_above_chance(value, ci_low, limit + 0.001, claim_count)


def test_renames_set_names_and_order_but_keep_qualifiers():
    names = DisplayNames.parse_renames(["imported:x=y=Ours, k=2", "a[k=1]=B", "oracle_f1_max=F1"], NAMESPACES)
    cells = {("bottle", model, "oracle_f1_max"): MetricCell(0.9, is_best=False) for model in NAMESPACES[0]}
    header, *rows = read_csv_rows(PaperTable("protocol", ["oracle_f1_max"], cells, {"imported:x=y"}, names))
    assert header[3] == "F1 (oracle)"
    assert [row[1] for row in rows] == ["Ours, k=2 (attested)", "B", "a"]


@pytest.mark.parametrize(
    ("renames", "expected_message"),
    [
        ("a", "must have the form OLD=NEW"),
        ("a[k=1]", "must have the form OLD=NEW"),
        ("botle=B", "Did you mean 'bottle'"),
        ("a=", "must be printable text"),
        ({"a": 1}, "must be printable text"),
        (["a=B", "a=C"], "two new names"),
        ({"a[k=1]": "a"}, "would both be named 'a'"),
    ],
)
def test_invalid_rename_is_rejected(renames, expected_message):
    with pytest.raises(fairad.InputError, match=expected_message):
        DisplayNames.parse_renames(renames, NAMESPACES)


def test_rename_without_settings_refers_to_the_only_variant():
    namespaces = [["a[k=1]", "b[k=1]", "b[k=2]"]]
    assert DisplayNames.parse_renames("a=A", namespaces).get_name("a[k=1]") == "A"
    with pytest.raises(fairad.InputError, match="'b' has several settings"):
        DisplayNames.parse_renames("b=B", namespaces)


def test_long_latex_table_is_split_between_categories():
    cells = {(f"c{index:02}", model, "recall"): MetricCell(0.9, False) for index in range(15) for model in "XYZ"}
    floats = PaperTable("protocol", ["recall"], cells).text("latex").split(r"\begin{table*}")[1:]
    assert [text.count("90.0") for text in floats] == [30, 15]
