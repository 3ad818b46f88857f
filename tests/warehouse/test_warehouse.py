"""Ordinary use passes the gate, and the snapshot and its output files stay consistent with the Parquet files."""

import json
import shutil
import subprocess
import sys

import duckdb
import pytest
from PIL import Image
from typer.testing import CliRunner

import fairad
from fairad_cli.main import app
from fairad_warehouse.catalog import open_catalog
from fairad_warehouse.gate import Verdict
from fairad_warehouse.store import Warehouse
from helpers import copy_with_hard_links, find_run_directory, get_check_ids, merge_into_warehouse, run_cli, save_image
from run_editor import RunEditor
from toy_detectors import BatchNormalizedScores, MeanImage

INVERT_FLAGS_SQL = "UPDATE scores SET flagged = NOT flagged"


@pytest.fixture
def warehouse_directory(image_only_result, tmp_path):
    """The default warehouse of the working directory, with a copy of one run."""
    directory = copy_with_hard_links(image_only_result.warehouse, tmp_path / "fairad-results")
    (directory / "staging").mkdir()
    return directory


@pytest.fixture
def run_editor(warehouse_directory, image_only_result):
    (run_id,) = image_only_result.run_ids
    return RunEditor(find_run_directory(warehouse_directory, run_id))


def invoke_cli(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def query_accepted_flags():
    return fairad.sql("SELECT accepted FROM summary")["accepted"].to_pylist()


def get_acceptance_rows(verdict):
    return verdict.checks.drop_columns(["why", "fix"]).to_pylist()


def assert_snapshot_matches_gate():
    with open_catalog(Warehouse()) as catalog:
        expected_rows = get_acceptance_rows(Verdict.from_catalog(catalog))
    assert fairad.sql("FROM acceptance ORDER BY scope, check_id").to_pylist() == expected_rows


@pytest.mark.slow
def test_gate_passes_after_image_is_added_and_run_is_repeated(warehouse_directory, washer_dataset, tmp_path):
    dataset = copy_with_hard_links(washer_dataset, tmp_path / washer_dataset.parent.name / "washer")
    save_image(dataset / "train/good/new.png", Image.open(dataset / "train/good/000.png").rotate(90))
    assert fairad.run(dataset, models=MeanImage(blur=2), image_only=True).ok
    verdict = fairad.validate()
    assert verdict.passed
    assert "same_split" in get_check_ids(verdict, "warn")

    assert fairad.run(dataset, models=MeanImage(), image_only=True).ok
    verdict = fairad.validate(deep=True)
    assert verdict.passed
    assert "same_split" not in get_check_ids(verdict, "warn")


@pytest.mark.slow
def test_rejected_run_is_reported_until_retired_and_rerun(warehouse_directory, run_editor, washer_dataset):
    run_id = run_editor.run_id
    assert query_accepted_flags() == [True]
    run_editor.execute_sql(f"{INVERT_FLAGS_SQL} WHERE path = 'test/good/004.png'")
    assert query_accepted_flags() == [False]
    assert ",False," in (warehouse_directory / "metrics_summary.csv").read_text()
    cli_result = invoke_cli("validate")
    assert cli_result.exit_code == 1
    for expected_text in (run_id[:8], "test/good/004.png", "Why it matters", "What to do", "FAILED"):
        assert expected_text in cli_result.stdout
    with pytest.raises(fairad.RunError, match="fails the gate"):
        fairad.export(run_id, out="out")

    fairad.retire(run_id[:5], why="edited")
    rerun_result = fairad.run(washer_dataset, models=MeanImage(), image_only=True)
    assert rerun_result.outcomes[0].status == "ran"
    assert fairad.validate().passed
    assert fairad.sql("SELECT run_id FROM summary")["run_id"].to_pylist() == rerun_result.run_ids
    assert not fairad.validate(run_id).passed  # a retired run is kept, and can be validated by id


@pytest.mark.slow
def test_pilot_runs_first_and_other_categories_wait_for_review(washer_dataset, tmp_path):
    for category in ("apple", "bottle"):
        copy_with_hard_links(washer_dataset, tmp_path / "data" / category)
    options = {"image_only": True, "own_data": True}
    pilot_result = fairad.run("data", models=MeanImage(), require_review=True, **options)
    statuses = [(outcome.category, outcome.status) for outcome in pilot_result.outcomes]
    assert statuses == [("bottle", "ran"), ("apple", "waiting")]

    unreviewed_result = fairad.run("data", models=MeanImage(), **options)
    assert "pilot_reviewed" in get_check_ids(unreviewed_result.verdict, "warn")
    fairad.review(pilot_result.run_ids[0], by="A. Reviewer")
    assert "pilot_reviewed" in get_check_ids(fairad.validate(), "pass")

    rejected_result = fairad.run("data", models=BatchNormalizedScores(), **options)
    assert not rejected_result.ok
    assert "did not pass" in rejected_result.outcomes[1].detail


@pytest.mark.slow
def test_snapshot_matches_gate_after_runs_are_added_edited_and_removed(
    warehouse_directory, baseline_result, class_split_result, classification_result
):
    assert_snapshot_matches_gate()
    for result in (baseline_result, class_split_result, classification_result):
        merge_into_warehouse(result, warehouse_directory)
    assert_snapshot_matches_gate()

    first_editor = RunEditor(find_run_directory(warehouse_directory, baseline_result.run_ids[0]))
    first_editor.execute_sql("UPDATE pixel_evaluation SET metric_code = 'other'")
    shutil.rmtree(find_run_directory(warehouse_directory, class_split_result.run_ids[0]))
    assert_snapshot_matches_gate()

    second_editor = RunEditor(find_run_directory(warehouse_directory, baseline_result.run_ids[1]))
    second_editor.execute_sql("UPDATE held_out_scores SET score = 0")
    assert_snapshot_matches_gate()


def test_snapshot_written_by_run_has_same_findings_as_gate(image_only_result):
    with duckdb.connect(image_only_result.warehouse / "warehouse.duckdb", read_only=True) as database:
        snapshot_checks = database.sql("FROM acceptance WHERE scope <> 'warehouse' ORDER BY check_id").to_arrow_table()
    assert snapshot_checks.to_pylist() == get_acceptance_rows(image_only_result.verdict)


def test_unrecognized_entry_is_historical_and_kept(warehouse_directory):
    old_file = warehouse_directory / "old_results/metadata.json"
    old_file.parent.mkdir()
    old_file.write_text('{"image_auroc": 1}')
    verdict = fairad.validate()
    assert verdict.passed
    assert verdict.historical == ["old_results"]
    assert len(fairad.sql("FROM summary")) == 1
    assert old_file.exists()


def test_newer_format_version_is_rejected(run_editor):
    run_editor.update_metadata(lambda metadata: metadata.update(format_version=3))
    with pytest.raises(fairad.InputError, match="format version 3"):
        fairad.validate()
    with pytest.raises(fairad.InputError, match="format version 3"):
        fairad.sql("FROM summary")


def test_corrupt_snapshot_is_rebuilt(warehouse_directory):
    fairad.sql("FROM summary")
    (snapshot_file,) = warehouse_directory.glob("cache/catalogue/*.duckdb")
    snapshot_file.write_bytes(b"corrupt")
    assert len(fairad.sql("FROM summary")) == 1


def test_sql_is_read_only_and_reports_errors_without_traceback(warehouse_directory):
    with pytest.raises(fairad.InputError, match="read-only"):
        fairad.sql("DELETE FROM scores")
    process = run_cli("sql", "SELECT missing_column FROM summary")  # `main`, not the typer app, formats errors
    assert process.returncode == 2
    assert "missing_column" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.slow
def test_read_commands_print_json_and_import_no_framework(warehouse_directory):
    assert json.loads(invoke_cli("validate", "--json").stdout)["passed"] is True
    sql_result = invoke_cli("sql", "SELECT model, 0/0 AS x FROM summary", "--format", "json")
    assert json.loads(sql_result.stdout) == [{"model": "MeanImage", "x": "nan"}]

    script = "import fairad, sys; fairad.validate(); fairad.sql('FROM runs'); fairad.report(); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "duckdb" in modules
    assert not {"torch", "tensorflow", "keras", "anomalib"} & modules


def test_run_verdict_comes_from_parquet_not_from_snapshot(warehouse_directory, run_editor, washer_dataset):
    run_editor.execute_sql(INVERT_FLAGS_SQL)
    fairad.sql("FROM summary")
    with duckdb.connect(next(warehouse_directory.glob("cache/catalogue/*.duckdb"))) as database:
        database.execute("DELETE FROM own_findings; DELETE FROM findings")
    assert not fairad.validate().passed
    result = fairad.run(washer_dataset, models=MeanImage(), image_only=True)
    assert result.outcomes[0].status == "cached"
    assert not result.ok
