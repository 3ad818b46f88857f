"""In `warehouse.duckdb`, opened with plain DuckDB, every verdict follows the rows that the file contains."""

import shutil

import duckdb
import pytest

import fairad
from archives import RUN_NAMES_BY_STUDY
from fairad_warehouse.snapshot import refresh_snapshot
from fairad_warehouse.store import Warehouse
from helpers import copy_with_hard_links, find_run_directory

NEXT_SCORE_SQL = (
    "UPDATE scores SET score = nextafter(score, 'inf'::DOUBLE) WHERE run_id = $1 AND partition = '{}' AND position = 0"
)
EDITS = {
    "threshold": ("UPDATE runs SET threshold = threshold * 2 WHERE run_id = $1", "threshold_source"),
    "test scores": ("UPDATE scores SET score = -score WHERE run_id = $1 AND partition = 'test'", "confusion_counts"),
    "last bit of a test score": (NEXT_SCORE_SQL.format("test"), "files_intact"),
    "last bit of a validation score": (NEXT_SCORE_SQL.format("validation"), "files_intact"),
}
FAILURES_QUERY = "SELECT DISTINCT run_id FROM check_files_intact WHERE status = 'fail'"


@pytest.fixture(scope="module")
def warehouse_directory(shared_cache, current_format_archive):
    def build_warehouse(directory):
        for study in RUN_NAMES_BY_STUDY:
            current_format_archive.copy_study(study, directory)
        (directory / "staging").mkdir()
        refresh_snapshot(Warehouse(directory))
        return directory

    return shared_cache("database file", build_warehouse)


@pytest.fixture
def database_file(warehouse_directory, tmp_path):
    return shutil.copy(warehouse_directory / "warehouse.duckdb", tmp_path / "copy.duckdb")


@pytest.fixture
def database(database_file):
    with duckdb.connect(database_file, config={"threads": 1}) as connection:
        yield connection


@pytest.fixture
def run_id(current_format_archive):
    return current_format_archive.run_ids["patchcore"]


def query_values(database, query, *parameters):
    return {value for (value,) in database.execute(query, parameters).fetchall()}


def test_edited_digest_rejects_only_its_run(database, run_id):
    database.execute("UPDATE runs SET test_digest = sha256('other') WHERE run_id = $1", [run_id])
    assert query_values(database, "SELECT run_id FROM summary WHERE NOT accepted") == {run_id}


def test_database_file_has_old_storage_version(database):
    query = "SELECT tags['storage_version'] FROM duckdb_databases() WHERE database_name = 'copy'"
    assert query_values(database, query) == {"v1.3.0+"}


@pytest.mark.slow
@pytest.mark.parametrize(("statement", "check_id"), EDITS.values(), ids=EDITS.keys())
def test_edit_fails_check_in_acceptance(statement, check_id, database, run_id):
    database.execute(statement, [run_id])
    assert check_id in query_values(
        database, "SELECT check_id FROM acceptance WHERE scope = $1 AND status = 'fail'", run_id
    )


@pytest.mark.slow
def test_deleted_row_of_any_table_fails_files_intact(database):
    assert query_values(database, FAILURES_QUERY) == set()
    table_names = query_values(database, "SELECT table_name FROM duckdb_tables() WHERE estimated_size > 0")
    assert {"scores", "class_scores", "predictions", "stored_files", "checks"} <= table_names
    for name in sorted(table_names - {"published"}):  # without its row there, a run is in no view
        database.execute(f"BEGIN; DELETE FROM {name} WHERE rowid = (SELECT min(rowid) FROM {name})")
        assert query_values(database, FAILURES_QUERY), name
        database.execute("ROLLBACK")


@pytest.mark.slow
def test_row_digests_follow_added_and_removed_runs(current_format_archive, warehouse_directory, run_id, tmp_path):
    directory = copy_with_hard_links(warehouse_directory, tmp_path / "warehouse")
    shutil.rmtree(find_run_directory(directory, run_id))
    added_run_directory = find_run_directory(
        current_format_archive.warehouse, current_format_archive.run_ids["imported"]
    )
    copy_with_hard_links(added_run_directory, directory / added_run_directory.parent.name / added_run_directory.name)
    refresh_snapshot(Warehouse(directory))
    with duckdb.connect(directory / "warehouse.duckdb", read_only=True) as connection:
        assert connection.execute("FROM edited_tables").fetchall() == []


@pytest.mark.slow
def test_sql_runs_checks_of_attached_file(warehouse_directory, database_file, run_id):
    with duckdb.connect(database_file) as connection:
        connection.execute(NEXT_SCORE_SQL.format("test"), [run_id])
    query = f"ATTACH '{database_file}' AS other (READ_ONLY); SELECT run_id FROM other.summary WHERE NOT accepted"
    assert fairad.sql(query, warehouse=warehouse_directory)["run_id"].to_pylist() == [run_id]


@pytest.mark.slow
def test_acceptance_detail_counts_omitted_messages(database, run_id):
    for name in ("scores", "metrics", "breakdown", "resamples", "stages"):
        database.execute(f"DELETE FROM {name} WHERE run_id = $1", [run_id])
    query = "SELECT detail FROM acceptance WHERE scope = $1 AND check_id = 'files_intact'"
    (detail,) = query_values(database, query, run_id)
    assert detail.count("was edited") == 3
    assert detail.endswith("; and 2 more")
