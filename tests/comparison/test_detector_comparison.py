"""`compare` on detectors: significance, exclusions, and escaping in each output format."""

import csv
import io

import pytest
from typer.testing import CliRunner

import fairad
from adversarial_names import FORMULA_INJECTION_NAME, HTML_INJECTION_NAME, find_run_id
from fairad_cli.main import app
from helpers import copy_with_hard_links, find_run_directory, merge_into_warehouse
from run_editor import RunEditor


def invoke_compare(warehouse, output_format):
    result = CliRunner().invoke(app, ["compare", "--warehouse", str(warehouse), "--format", output_format])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_compare_distinguishes_significant_difference_from_tie(imported_runs_warehouse):
    comparison = fairad.compare(warehouse=imported_runs_warehouse)

    (conclusion,) = comparison.conclusions
    assert (
        f"imported:strong is better than imported:weak|{HTML_INJECTION_NAME}; "
        "this test set cannot tell imported:strong from imported:twin" in conclusion
    )
    leaderboard = comparison.leaderboard.to_pylist()
    assert [row["rank"] for row in leaderboard] == [1.5, 1.5, 3] * 3
    first_mean, second_mean, macro_mean = (row["mean"] for row in leaderboard if "weak" in row["model"])
    assert macro_mean == pytest.approx((first_mean + second_mean) / 2)
    pair = min(comparison.differences.to_pylist(), key=lambda row: row["p_value"])
    assert pair["p_holm"] == pytest.approx(3 * pair["p_value"])
    assert pair["difference"] == pytest.approx(1 - macro_mean)


@pytest.mark.slow
def test_compare_excludes_failing_runs_and_rejects_mixed_protocols(imported_runs_warehouse, baseline_result, tmp_path):
    warehouse = copy_with_hard_links(imported_runs_warehouse, tmp_path / "copy")
    twin_run_id = find_run_id(imported_runs_warehouse, "imported:twin")
    strong_run_id = find_run_id(imported_runs_warehouse, "imported:strong")
    RunEditor(find_run_directory(warehouse, twin_run_id)).execute_sql("UPDATE scores SET score = -score")
    expected_message = f"Left out imported:twin on plain ({twin_run_id[:8]}): it fails the gate."
    assert expected_message in fairad.compare(warehouse=warehouse).exclusion_messages

    merge_into_warehouse(baseline_result, warehouse)
    with pytest.raises(fairad.InputError, match="not comparable"):
        fairad.compare([strong_run_id, baseline_result.run_ids[0]], warehouse=warehouse)
    assert "By AUPIMO on washer" in fairad.compare(metric="pixel_aupimo", warehouse=warehouse).conclusions[0]


@pytest.mark.slow
def test_compare_escapes_names_in_every_format(imported_runs_warehouse):
    table = invoke_compare(imported_runs_warehouse, "table")
    markdown = invoke_compare(imported_runs_warehouse, "markdown")
    latex = invoke_compare(imported_runs_warehouse, "latex")
    csv_rows = csv.DictReader(io.StringIO(invoke_compare(imported_runs_warehouse, "csv")))

    assert HTML_INJECTION_NAME in table
    assert "\x1b" not in table + markdown + latex
    assert r"weak\|\<img" in markdown
    assert r"\textless{}img" in latex
    assert r"\$\_\{" in latex
    assert next(csv_rows)["category"] == f"'{FORMULA_INJECTION_NAME}"
