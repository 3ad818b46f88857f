"""Each fault, injected into a small stored run, fails the check that is meant to detect it."""

import json
import shutil

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import fairad
from archives import RUN_NAMES_BY_STUDY
from cell_mutations import UNCHECKABLE_COLUMNS, copy_run_with_new_ids, run_mutation_trials
from fairad.data.images import compute_pixel_sha256, read_image
from fairad.pipeline.image_cache import ImageCache
from fairad_warehouse import checks
from fairad_warehouse.checks import SQL_DIRECTORY, load_checks, read_check
from fairad_warehouse.snapshot import refresh_snapshot
from fairad_warehouse.store import Warehouse
from faults import FAULTS, make_audit_group_fault
from helpers import copy_with_hard_links, find_run_directory, get_check_ids
from run_editor import RunEditor
from toy_detectors import BatchNormalizedMaps, BatchNormalizedScores, InvertedScores, MeanImage

CHECKS_TESTED_ELSEWHERE = {"labels_unchanged", "has_runs", "maps_recomputed", "dataset_unchanged", "request_succeeded"}
CHECKS_TESTED_ELSEWHERE |= {"history_complete", "version_intact", "update_follows", "history_unseen", "test_unopened"}
LOAD_ERROR_CHECKS = {"files_intact", "no_historical_results"}
"""These report errors from reading the files, so their faults must be on disk."""
SQL_FAULTS = {name: fault for name, fault in FAULTS.items() if isinstance(fault.injection, str)}
IN_MEMORY_FAULTS = {name: fault for name, fault in SQL_FAULTS.items() if fault.check_id not in LOAD_ERROR_CHECKS}
ON_DISK_FAULTS = {name: fault for name, fault in FAULTS.items() if name not in IN_MEMORY_FAULTS}
EXTREME_VALUES = {
    pa.int32(): [0, -1, 2**31 - 1, -(2**31)],
    pa.int64(): [0, 1, -1, 2**63 - 1, -(2**63)],
    pa.float64(): [0, -1, 1e308, -1e308, 1e-308, np.inf, np.nan],
}


@pytest.fixture
def warehouse(tmp_path):
    return tmp_path / "copy"


@pytest.fixture
def copy_study(current_format_archive, warehouse):
    """Copy a study's stored runs into `warehouse`, and return an editor for the first."""
    return lambda study: RunEditor(current_format_archive.copy_study(study, warehouse))


@pytest.fixture(scope="module")
def stored_runs(current_format_archive):
    """The first stored run of each study. Other tests share its files, so they must not be written."""
    return {
        study: RunEditor(find_run_directory(current_format_archive.warehouse, current_format_archive.run_ids[names[0]]))
        for study, names in RUN_NAMES_BY_STUDY.items()
    }


@pytest.fixture(scope="module")
def snapshot_connection(shared_cache, current_format_archive, tmp_path_factory):
    """A writable copy of the DuckDB snapshot of all studies, which has each check as the view `check_ID`."""

    def build_snapshot(directory):
        for study in RUN_NAMES_BY_STUDY:
            current_format_archive.copy_study(study, directory)
        refresh_snapshot(Warehouse(directory))
        return next(directory.glob("cache/catalogue/*.duckdb"))

    snapshot_file = shutil.copy(shared_cache("fault snapshot", build_snapshot), tmp_path_factory.mktemp("snapshot"))
    with duckdb.connect(snapshot_file, config={"threads": 1}) as connection:
        connection.execute("CREATE TABLE baseline AS FROM acceptance")
        yield connection


@pytest.fixture
def database(snapshot_connection):
    snapshot_connection.execute("BEGIN")
    yield snapshot_connection
    snapshot_connection.execute("ROLLBACK")


def execute_in_memory(database, run, statements):
    """Apply SQL `statements` to the rows of `run` and its fit in `database`."""
    for name, table in run.compute_changed_tables(statements).items():
        owner_column = table.column_names[0]
        database.execute(f"DELETE FROM {name} WHERE {owner_column} IN ($1, $2)", [run.run_id, run.fit_directory.name])
        database.from_arrow(table).insert_into(name)


def query_failures(database, check_id, run):
    query = f"SELECT detail FROM check_{check_id} WHERE run_id = $1 AND status = 'fail'"
    return [detail for (detail,) in database.execute(query, [run.run_id]).fetchall()]


def select_checks(monkeypatch, *check_ids):
    """Restrict the gate to `check_ids`, and to `has_runs`, since it needs one check that reads across runs."""
    selected_checks = tuple(check for check in load_checks() if check.check_id in {*check_ids, "has_runs"})
    monkeypatch.setattr(checks, load_checks.__name__, lambda: selected_checks)


def assert_fault_detected(fault, failed_check_ids):
    assert fault.check_id in failed_check_ids, fault
    assert fault.check_id == "files_intact" or "files_intact" not in failed_check_ids, fault


@pytest.mark.parametrize("study", RUN_NAMES_BY_STUDY)
def test_gate_passes_without_fault(study, copy_study, warehouse):
    copy_study(study)
    assert fairad.validate(warehouse=warehouse).passed


@pytest.mark.parametrize("fault", IN_MEMORY_FAULTS.values(), ids=IN_MEMORY_FAULTS.keys())
def test_check_detects_fault_in_memory(fault, database, stored_runs):
    run = stored_runs[fault.study]
    query = "SELECT status FROM baseline WHERE check_id = $1 AND scope = $2"
    # A check that does not apply to the run has no row.
    ((baseline_status,),) = database.execute(query, [fault.check_id, run.run_id]).fetchall()
    assert baseline_status != "fail"
    execute_in_memory(database, run, fault.injection)
    assert query_failures(database, fault.check_id, run)


@pytest.mark.parametrize("fault", ON_DISK_FAULTS.values(), ids=ON_DISK_FAULTS.keys())
def test_check_detects_fault_on_disk(fault, copy_study, warehouse, monkeypatch):
    fault.inject_into(copy_study(fault.study))
    select_checks(monkeypatch, fault.check_id, "files_intact")
    verdict = fairad.validate(warehouse=warehouse)
    assert not verdict.passed
    assert False in verdict.runs["accepted"].to_pylist()
    assert_fault_detected(fault, get_check_ids(verdict, "fail"))


@pytest.mark.slow
@pytest.mark.parametrize("study", RUN_NAMES_BY_STUDY)
def test_gate_detects_sql_faults_end_to_end(study, copy_study, warehouse):
    """Each fault is injected into its own copy of the run, so that one validation covers all."""
    original = copy_study(study)
    control = copy_run_with_new_ids(original, "no fault")
    faults_by_run_id = {}
    for name, fault in SQL_FAULTS.items():
        if fault.study == study:
            run = copy_run_with_new_ids(original, name)
            fault.inject_into(run)
            faults_by_run_id[run.run_id] = fault
    failures = fairad.validate([control.run_id, *faults_by_run_id], warehouse=warehouse).with_status("fail")
    assert control.run_id not in {failure["scope"] for failure in failures}
    for run_id, fault in faults_by_run_id.items():
        assert_fault_detected(fault, {failure["check_id"] for failure in failures if failure["scope"] == run_id})


def test_every_failable_check_has_fault():
    failable_check_ids = {check.check_id for check in load_checks() if not check.holds.startswith("Advice only")}
    assert failable_check_ids == {fault.check_id for fault in FAULTS.values()} | CHECKS_TESTED_ELSEWHERE


def test_only_format_capabilities_reads_format_version():
    names = [file.name for file in SQL_DIRECTORY.rglob("*.sql") if "format_version" in file.read_text(encoding="utf-8")]
    assert names == ["00_format_capabilities.sql"]


@pytest.mark.parametrize(
    ("conformal_groups", "views_per_group", "rank", "expected_error"),
    [
        # At a rate of 0.3, 6 images need the weight 7 * 0.7 = 4.9, so rank 5. 3 pairs need 4 * 0.7 = 2.8, so rank 6.
        pytest.param("true", 2, 6, None, id="group rank"),
        pytest.param("true", 2, 5, "but the validation scores give", id="image rank under conformal_groups"),
        pytest.param("false", 2, 5, "6 validation images form only 3 groups", id="conformal_groups disabled"),
        pytest.param("false", 1, 5, None, id="single-image groups"),
        pytest.param(None, 2, 5, None, id="run that predates conformal_groups"),
    ],
)
def test_threshold_source_requires_group_rank(
    conformal_groups, views_per_group, rank, expected_error, database, stored_runs
):
    run = stored_runs["inspection"]
    threshold = f"(SELECT list(score ORDER BY score)[{rank}] FROM scores WHERE partition = 'validation')"
    execute_in_memory(
        database,
        run,
        f"""
        UPDATE split_manifest SET group_id = 'group ' || position // {views_per_group} WHERE partition = 'validation';
        UPDATE runs SET threshold = {threshold};
        UPDATE thresholds SET threshold = {threshold}, rule = 'conformal', level = 0.3,
            threshold_id = left(sha256(to_json([fit_id, 'conformal', '0.3'])::VARCHAR), 16)
        """,
    )
    # The table has the default of a parameter that the identity lacks.
    for name, value in {"conformal_rate": "0.3", "conformal_groups": conformal_groups or "false"}.items():
        database.execute("UPDATE parameters SET value = $1 WHERE name = $2 AND run_id = $3", [value, name, run.run_id])
    # A null in a merge patch removes the key.
    patch = json.dumps({"parameters": {"conformal_rate": "0.3", "conformal_groups": conformal_groups}})
    database.execute(
        "UPDATE published SET identity = json_merge_patch(identity, $1) WHERE run_id = $2", [patch, run.run_id]
    )

    failures = query_failures(database, "threshold_source", run)
    if expected_error is None:
        assert failures == []
    else:
        (failure,) = failures
        assert expected_error in failure


@pytest.mark.parametrize(
    "header_line", ["-- study: inspecton", "-- studdy: inspection", "--study: inspection", "-- study:"]
)
def test_read_check_rejects_mistyped_header(header_line, tmp_path):
    text = (SQL_DIRECTORY / "checks/fit_only.sql").read_text()
    (tmp_path / "fit_only.sql").write_text(text.replace("-- study: inspection", header_line))
    with pytest.raises(fairad.RunError, match=r"header of the check .*fit_only"):
        read_check(tmp_path / "fit_only.sql")


def test_gate_fails_empty_warehouse(tmp_path):
    assert get_check_ids(fairad.validate(warehouse=tmp_path), "fail") == {"has_runs"}


def test_only_deep_validation_detects_swapped_maps(copy_study, warehouse):
    run = copy_study("inspection")
    run.swap_maps()
    assert fairad.validate(warehouse=warehouse).passed
    (failure,) = fairad.validate(deep=True, warehouse=warehouse).with_status("fail")
    assert (failure["check_id"], failure["scope"]) == ("maps_recomputed", run.run_id)
    assert failure["images"] == ["test/dent/000.png", "test/dent/001.png"]


def test_deep_validation_detects_changed_dataset(current_format_archive, warehouse, tmp_path):
    archive = current_format_archive
    dataset = copy_with_hard_links(archive.root_directory / "data/washer", tmp_path / "washer")
    # The imported run has no maps to recompute, which makes `deep` fast.
    source_directory = find_run_directory(archive.warehouse, archive.run_ids["imported"])
    run = RunEditor(copy_with_hard_links(source_directory, warehouse / source_directory.relative_to(archive.warehouse)))
    copy_with_hard_links(RunEditor(source_directory).fit_directory, run.fit_directory)
    run.update_metadata(lambda metadata: metadata["context"].update(data=str(dataset)))
    assert "dataset_unchanged" in get_check_ids(fairad.validate(deep=True, warehouse=warehouse), "pass")
    (dataset / "test/good/001.png").replace(dataset / "test/good/000.png")
    assert get_check_ids(fairad.validate(deep=True, warehouse=warehouse), "fail") == {"dataset_unchanged"}


def test_gate_fails_batch_normalized_scores_and_warns_of_inverted_scores(washer_dataset):
    result = fairad.run(washer_dataset, models=[BatchNormalizedScores(), InvertedScores()], image_only=True)
    normalized_run_id, inverted_run_id = result.run_ids
    failures = [(row["scope"], row["check_id"]) for row in result.verdict.with_status("fail")]
    assert failures == [(normalized_run_id, "batch_independent")]
    assert result.summary["image_auroc"][1].as_py() < 0.2  # inverted scores are reported, not negated
    warnings = {(row["scope"], row["check_id"]): row["detail"] for row in result.verdict.with_status("warn")}
    assert "inverted overall" in warnings[inverted_run_id, "above_chance"]


@pytest.mark.slow
def test_gate_fails_batch_normalized_maps(washer_dataset):
    result = fairad.run(washer_dataset, models=BatchNormalizedMaps())
    (failure,) = result.verdict.with_status("fail")
    assert failure["check_id"] == "batch_independent"
    assert "the map of test/" in failure["detail"]


def test_fit_only_detects_test_image_cached_as_fit_image(washer_dataset, monkeypatch):
    fit_path = "train/good/001.png"
    test_path = "test/good/000.png"
    fit_image = read_image(washer_dataset / fit_path, fit_path)
    test_image = read_image(washer_dataset / test_path, test_path)
    save_image = ImageCache.save_image

    def save_wrong_image(cache, key, preprocessing, resized_image):
        save_image(cache, key, preprocessing, resized_image)
        if key == compute_pixel_sha256(fit_image):
            np.save(cache.get_image_file(key, preprocessing), preprocessing.resize_image(test_image))

    monkeypatch.setattr(ImageCache, "save_image", save_wrong_image)
    (failure,) = fairad.run(washer_dataset, models=MeanImage(), image_only=True).verdict.with_status("fail")
    assert (failure["check_id"], failure["images"]) == ("fit_only", [fit_path])


@pytest.mark.parametrize("partitions", [("fit", "validation"), ("test", "test")])
def test_audit_heeded_only_warns_of_link_that_does_not_leak_into_test(partitions, copy_study, warehouse):
    run = copy_study("inspection")
    paths = {(row["partition"], row["position"]): row["path"] for row in run.read_table("split_manifest").to_pylist()}
    make_audit_group_fault(paths[partitions[0], 0], paths[partitions[1], 1])(run)
    verdict = fairad.validate(warehouse=warehouse)
    assert verdict.passed
    assert "audit_heeded" in get_check_ids(verdict, "warn")


@pytest.mark.slow
def test_deep_validation_detects_narrowed_class_split_interval(copy_study, warehouse):
    copy_study("class_split").execute_sql("UPDATE class_aurocs SET ci_low = auroc")
    assert get_check_ids(fairad.validate(deep=True, warehouse=warehouse), "fail") == {"rates_follow"}


@pytest.mark.slow
@pytest.mark.parametrize("study", RUN_NAMES_BY_STUDY)
def test_gate_detects_cell_mutations_with_updated_hashes(study, current_format_archive, warehouse):
    mutations = run_mutation_trials(current_format_archive, study, 25, np.random.default_rng(1), warehouse)
    undetected = [mutation for mutation in mutations if not mutation.detected_by]
    assert [mutation for mutation in undetected if mutation.column not in UNCHECKABLE_COLUMNS] == []


def inject_extreme_values(value, dtype, rng, probability=0.3):
    if pa.types.is_list(dtype) and value is not None:
        return [inject_extreme_values(element, dtype.value_type, rng) for element in value]
    if dtype in EXTREME_VALUES and rng.random() < probability:
        return rng.choice(EXTREME_VALUES[dtype]).item()
    return value


@pytest.mark.slow
@pytest.mark.parametrize("study", RUN_NAMES_BY_STUDY)
def test_gate_fails_extreme_values_without_raising(study, copy_study, warehouse):
    run = copy_study(study)
    rng = np.random.default_rng(0)
    tables = {name: run.read_table(name) for name in run.list_table_names()}
    for _ in range(3):
        for name, table in tables.items():
            columns = [
                [inject_extreme_values(value, column.type, rng) for value in column.to_pylist()] for column in table
            ]
            run.write_tables({name: pa.table(columns, table.schema)})
        assert not fairad.validate(warehouse=warehouse).passed
        assert fairad.report(warehouse=warehouse).exists()
