"""A verdict is read from the snapshot only if it equals the verdict that the Parquet files give."""

import re
import shutil

import pytest

import fairad
from archives import RUN_NAMES_BY_STUDY
from cell_mutations import copy_run_with_new_ids
from fairad_warehouse import catalog_tables, snapshot, stamps
from fairad_warehouse.catalog import open_catalog
from fairad_warehouse.checks import SQL_DIRECTORY, load_checks
from fairad_warehouse.gate import RequirementLimits, Verdict
from fairad_warehouse.snapshot import open_verified_catalog, refresh_snapshot
from fairad_warehouse.stamps import WarehouseState
from fairad_warehouse.store import Warehouse
from faults import FAULTS
from helpers import get_check_ids
from run_editor import RunEditor


@pytest.fixture
def warehouse(tmp_path):
    return Warehouse(tmp_path / "warehouse")


@pytest.fixture
def run(current_format_archive, warehouse):
    return RunEditor(current_format_archive.copy_study("inspection", warehouse.root))


def compute_verdict_from_parquet(warehouse, run_ids=(), limits=None):
    with open_catalog(warehouse, run_ids) as catalog:
        return Verdict.from_catalog(catalog, run_ids or None, limits)


def is_snapshot_used(warehouse, run_ids=()):
    with open_verified_catalog(warehouse, run_ids) as catalog:
        return catalog.query_rows("SELECT current_database() AS name") == [{"name": "warehouse"}]


def compute_fingerprints(warehouse):
    state = WarehouseState.from_warehouse(warehouse)
    return {key: (stamp, state.compute_content_digest(key)) for key, stamp in state.stamps.items()}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS.keys())
@pytest.mark.slow
def test_every_fault_invalidates_snapshot(fault, current_format_archive, warehouse):
    run = RunEditor(current_format_archive.copy_study(fault.study, warehouse.root))
    fingerprints = compute_fingerprints(warehouse)
    assert compute_fingerprints(warehouse) == fingerprints
    fault.inject_into(run)
    assert compute_fingerprints(warehouse) != fingerprints


@pytest.mark.slow
def test_updated_snapshot_detects_sql_faults_as_parquet_does(current_format_archive, warehouse, monkeypatch):
    """The snapshot is updated in several batches, and the Parquet files are loaded in one."""
    originals = {
        study: RunEditor(current_format_archive.copy_study(study, warehouse.root)) for study in RUN_NAMES_BY_STUDY
    }
    faults = {fault.check_id: fault for fault in FAULTS.values() if isinstance(fault.injection, str)}
    runs = {check_id: copy_run_with_new_ids(originals[fault.study], check_id) for check_id, fault in faults.items()}
    refresh_snapshot(warehouse)
    for check_id, run in runs.items():
        faults[check_id].inject_into(run)
    assert not is_snapshot_used(warehouse)
    with open_catalog(warehouse, [run.id for run in warehouse.list_runs()]) as catalog:
        expected_failures = catalog.query_rows(
            "SELECT DISTINCT check_id, run_id FROM own_findings WHERE status = 'fail'"
        )
    expected_verdict = compute_verdict_from_parquet(warehouse)

    monkeypatch.setattr(catalog_tables, "_BATCH_RUN_COUNT", 25)
    assert compute_verdict_from_parquet(warehouse) == expected_verdict
    with snapshot.open_snapshot(warehouse) as catalog:
        failures = catalog.query_rows("FROM own_findings WHERE status = 'fail'")
        assert catalog.query_rows("FROM edited_tables") == []
    failed_pairs = {(row["check_id"], row["run_id"]) for row in failures}
    single_run_check_ids = {check.check_id for check in load_checks() if not check.is_cross_run}
    assert {(check_id, runs[check_id].run_id) for check_id in runs.keys() & single_run_check_ids} <= failed_pairs
    assert len(failed_pairs) >= len(runs.keys() & single_run_check_ids) > 20
    assert failed_pairs <= {(row["check_id"], row["run_id"]) for row in expected_failures}
    assert is_snapshot_used(warehouse)
    assert fairad.validate(warehouse=warehouse.root) == expected_verdict


@pytest.mark.slow
def test_snapshot_is_used_only_for_current_runs_and_by_its_own_code(run, warehouse, monkeypatch):
    refresh_snapshot(warehouse)
    assert is_snapshot_used(warehouse, [run.run_id])
    expected_verdict = compute_verdict_from_parquet(warehouse, [run.run_id], RequirementLimits(max_fpr=0.5))
    assert fairad.validate(run.run_id, max_false_alarms=0.5, warehouse=warehouse.root) == expected_verdict
    fairad.retire(run.run_id, why="test", warehouse=warehouse.root)
    assert is_snapshot_used(warehouse)
    assert not is_snapshot_used(warehouse, [run.run_id])
    monkeypatch.setattr(snapshot, "compute_code_digest", lambda: "0" * 16)
    assert not is_snapshot_used(warehouse)


@pytest.mark.slow
def test_gate_detects_corruption_that_leaves_file_stats_unchanged(run, warehouse, monkeypatch):
    monkeypatch.setattr(stamps, "_collect_file_stats", lambda directory: frozenset())
    refresh_snapshot(warehouse)
    assert is_snapshot_used(warehouse)
    run.execute_sql("UPDATE stages SET seconds = seconds + 1", update_hash=False)
    assert get_check_ids(fairad.validate(warehouse=warehouse.root), "fail") == {"files_intact"}
    with open_verified_catalog(warehouse, update_snapshot=True) as catalog:
        assert get_check_ids(Verdict.from_catalog(catalog), "fail") == {"files_intact"}


def test_stamp_changes_when_directory_of_maps_is_renamed(run, warehouse):
    stamp = WarehouseState.from_warehouse(warehouse).stamps[run.run_id]
    (run.run_directory / "maps/test").rename(run.run_directory / "maps/old")
    assert WarehouseState.from_warehouse(warehouse).stamps[run.run_id] != stamp


def test_stamp_changes_when_map_behind_symlink_is_deleted(run, warehouse, tmp_path):
    maps_directory = shutil.move(run.run_directory / "maps", tmp_path / "maps")
    (run.run_directory / "maps").symlink_to(maps_directory)
    (maps_directory / "cycle").symlink_to(maps_directory)
    stamp = WarehouseState.from_warehouse(warehouse).stamps[run.run_id]
    (maps_directory / "test/00000.npy").unlink()
    assert WarehouseState.from_warehouse(warehouse).stamps[run.run_id] != stamp


def test_single_run_checks_read_no_table_that_changes_without_their_run(warehouse):
    """Their findings are reused until the run or its fit changes."""

    def find_names(sql):
        return set(re.findall(r"\w+", re.sub(r"/\*.*?\*/|--[^\n]*|'[^']*'", "", sql, flags=re.DOTALL)))

    script = "\n".join(file.read_text() for file in (SQL_DIRECTORY / "views").glob("0*.sql"))
    views = dict(re.findall(r"^CREATE VIEW (\w+) AS(.*?);$", script, re.MULTILINE | re.DOTALL))
    del views["gated_runs"]  # every run is gated while these checks run
    del views["pruned_files"]  # pruning is part of the stamp
    constant_names = {"bundle", "checks", "official_counts", "protocol_defaults"}
    mutable_names = catalog_tables.build_warehouse_tables(warehouse).keys() - constant_names
    cross_run_check_ids = set()
    for check in load_checks():
        names = find_names(check.query)
        while not (view_names := set().union(*(find_names(views[name]) for name in names & views.keys()))) <= names:
            names |= view_names
        if names & mutable_names:
            cross_run_check_ids.add(check.check_id)
    assert "audit_heeded" in cross_run_check_ids
    assert cross_run_check_ids <= {check.check_id for check in load_checks() if check.is_cross_run}
