"""`merge` of warehouses that are assembled from a few prebuilt runs, and the commands that resolve its conflicts."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fairad
from archives import ArchivedWarehouse, ReleaseArchive
from fairad.api import decisions as decisions_api
from fairad.api import merge as merge_api
from fairad.data.synthetic import generate_synthetic_category
from fairad_cli.main import app
from fairad_schemas.audits import AuditGroup, AuditGroupMember, CategoryAudit
from fairad_schemas.metadata import Decision, get_utc_now
from fairad_schemas.tables.inspection import Pilots
from fairad_warehouse import pruning
from fairad_warehouse.audits import save_audit
from fairad_warehouse.catalog import open_catalog
from fairad_warehouse.files import create_file_record, write_parquet
from fairad_warehouse.model_registry import list_versions, register_version
from fairad_warehouse.store import Warehouse
from helpers import copy_with_hard_links, find_run_directory
from toy_detectors import MeanImage, UnseededFit

pytestmark = pytest.mark.filterwarnings("ignore::fairad.FairadWarning")

RUN_SETTINGS = {"protocol": {"resolution": 64, "resamples": 100, "aupimo_fpr_lower": 0.001, "aupimo_fpr_upper": 0.01}}
RUN_NAMES = ("first", "second", "forced")
"""`forced` is `first` again with `--force`, so they are in one series."""


@dataclass(frozen=True)
class RunPool:
    """`repeated` has `first` and `unseeded` from other executions, of which only the former has the same scores."""

    original: Path
    repeated: Path
    run_ids: dict[str, str]

    def create_warehouse(self, root, names, retired_names=(), is_repeated=False):
        pool = Warehouse(self.repeated if is_repeated else self.original)
        warehouse = Warehouse(root)
        (warehouse.staging_directory / "locks").mkdir(parents=True)
        for name in names:
            run = pool.find_run(self.run_ids[name])
            fit = pool.get_fit_for_run(run)
            for directory in (run.directory, fit.directory):
                copy_with_hard_links(directory, warehouse.root / directory.relative_to(pool.root))
            for request in pool.request_log.read_requests():
                if request.run_id == run.id:
                    warehouse.request_log.append_request(request)
            if name in retired_names:
                decided_at = run.metadata.published_at
                decision = Decision(kind="retirement", run_id=run.id, fit_id=fit.id, decided_at=decided_at, reason="x")
                warehouse.record_decision(decision)
        return warehouse.root


def create_pool(directory):
    data = generate_synthetic_category(
        directory / "washer", train_count=27, normal_test_count=2, count_per_defect_type=1, image_size=64
    )

    def run_models(warehouse_name, models, force=False):
        options = {"settings": RUN_SETTINGS, "force": force, "warehouse": directory / warehouse_name}
        return fairad.run(data, models=models, **options).run_ids

    first, second, unseeded = run_models("original", [MeanImage(), MeanImage(blur=2), UnseededFit()])
    (forced,) = run_models("original", [MeanImage()], force=True)
    assert list(run_models("repeated", [MeanImage(), UnseededFit()])) == [first, unseeded]
    run_ids = {"first": first, "second": second, "unseeded": unseeded, "forced": forced}
    return RunPool(directory / "original", directory / "repeated", run_ids)


@pytest.fixture
def pool(shared_cache):
    return shared_cache("merge", create_pool)


@pytest.fixture
def skip_gate(monkeypatch):
    """The gate and the snapshot take most of the time, and the tests without this fixture cover them."""
    monkeypatch.setattr(merge_api, "_validate_merged_warehouse", lambda warehouse: None)
    monkeypatch.setattr(decisions_api, "refresh_snapshot", lambda warehouse: None)


def read_state(root):
    """Return everything that the summary depends on. The file names of requests and decisions are random."""
    warehouse = Warehouse(root)
    directories = (*warehouse.list_run_directories(), *warehouse.list_fit_directories())
    files = (file for directory in directories for file in directory.rglob("*") if file.is_file())
    contents = {file.relative_to(warehouse.root): file.read_bytes() for file in files}
    return contents, warehouse.request_log.read_requests(), set(warehouse.read_decisions())


def read_file_statuses(root):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in (root, *root.rglob("*"))}


def query_rows(root, query):
    with open_catalog(Warehouse(root)) as catalog:
        return catalog.query_rows(query)


def apply_resolution(resolution):
    assert resolution.commands
    for command in resolution.commands:
        program, *arguments = shlex.split(command)
        if program == "fairad":
            assert not app(arguments, standalone_mode=False)
        else:
            subprocess.run(command, shell=True, check=True)


def replace_file(file, content):
    file.unlink()
    file.write_bytes(content)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_gate")
@settings(max_examples=6)
@given(
    names=st.tuples(*[st.sets(st.sampled_from(RUN_NAMES), min_size=1)] * 2),
    retired=st.tuples(st.booleans(), st.booleans()),
)
@example(names=({"first"}, {"forced"}), retired=(False, False))
@example(names=({"first"}, {"forced"}), retired=(True, False))
@example(names=({"first"}, {"first", "second"}), retired=(False, True))
def test_merge_is_idempotent_and_independent_of_order(pool, names, retired):
    directory = Path(tempfile.mkdtemp(dir="."))
    roots = [directory / "a", directory / "b"]

    def merge_into(index):
        for root, own_names, is_retired in zip(roots, names, retired, strict=True):
            shutil.rmtree(root, ignore_errors=True)
            pool.create_warehouse(root, own_names, ["first"] * is_retired)
        initial_state = read_state(roots[index])
        result = fairad.merge(roots[1 - index], warehouse=roots[index])
        state = read_state(roots[index])
        if result.conflicts:
            assert state == initial_state
            return result.conflicts, None
        assert fairad.merge(roots[1 - index], warehouse=roots[index]) == fairad.MergeResult()
        assert read_state(roots[index]) == state
        return (), state

    conflicts, state = merge_into(0)
    assert merge_into(1) == (conflicts, state)

    is_first_retired = any("first" in own and is_retired for own, is_retired in zip(names, retired, strict=True))
    live_names = [own - {"first"} if is_retired else own for own, is_retired in zip(names, retired, strict=True)]
    expected_kinds = []
    if is_first_retired and any("first" in own for own in live_names):
        expected_kinds = ["retirement"]
    elif "forced" in names[0] | names[1] and any("first" in own and "forced" not in own for own in live_names):
        expected_kinds = ["current run"]
    assert [conflict.kind for conflict in conflicts] == expected_kinds
    if state:
        assert {run.id for run in Warehouse(roots[1]).list_runs()} == {
            pool.run_ids[name] for name in names[0] | names[1]
        }


@pytest.mark.slow
def test_merged_warehouse_has_the_summary_of_one_that_ran_everything(pool, capsys):
    source = pool.create_warehouse("source", ["first", "forced", "unseeded"])
    pool.create_warehouse("fairad-results", ["second"])
    source_statuses = read_file_statuses(source)

    assert not app(["merge", "source"], standalone_mode=False)

    assert "Merged 3 runs and 3 fits" in capsys.readouterr().out
    assert read_file_statuses(source) == source_statuses
    query = "FROM summary ORDER BY run_id"
    assert fairad.sql(query).to_pylist() == query_rows(pool.original, query)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_gate")
class TestConflicts:
    def test_repeated_execution_with_the_same_results_is_no_conflict(self, pool):
        source = pool.create_warehouse("source", ["first"], is_repeated=True)
        root = pool.create_warehouse("fairad-results", ["first"])
        contents, _, _ = read_state(root)
        assert read_state(source)[0] != contents
        assert fairad.merge(source) == fairad.MergeResult(record_count=1)
        assert read_state(root)[0] == contents

    def test_same_id_with_other_scores_is_a_conflict(self, pool):
        source = pool.create_warehouse("source's", ["unseeded"], is_repeated=True)
        root = pool.create_warehouse("fairad-results", ["unseeded"])
        (conflict,) = fairad.merge(source).conflicts
        assert conflict.kind == "content"
        apply_resolution(conflict.resolutions[1])
        assert fairad.merge(source).run_ids == (pool.run_ids["unseeded"],)
        assert read_state(root)[0] == read_state(source)[0]

    @pytest.mark.parametrize("kept_name", ["first", "forced"])
    def test_either_current_run_can_be_kept(self, pool, kept_name):
        source = pool.create_warehouse("source", ["first", "forced"])
        root = pool.create_warehouse("fairad-results", ["first"])
        (conflict,) = fairad.merge(source).conflicts
        (resolution,) = (item for item in conflict.resolutions if pool.run_ids[kept_name] in item.description)
        apply_resolution(resolution)
        assert not fairad.merge(source).conflicts
        assert query_rows(root, "SELECT run_id FROM current_runs") == [{"run_id": pool.run_ids[kept_name]}]

    def test_retirement_of_a_local_run_is_listed_with_its_command(self, pool, capsys):
        source = pool.create_warehouse("source", ["first", "second"], retired_names=["first"])
        pool.create_warehouse("fairad-results", ["first"])
        assert app(["merge", "source"], standalone_mode=False) == 1
        ((resolution,),) = (conflict.resolutions for conflict in fairad.merge(source).conflicts)
        assert resolution.commands[0] in capsys.readouterr().out
        apply_resolution(resolution)
        assert fairad.merge(source).run_ids == (pool.run_ids["second"],)

    def test_earlier_execution_of_a_pilot_is_kept(self, pool):
        source = pool.create_warehouse("source", ["first", "second"])
        root = pool.create_warehouse("fairad-results", ["first"], is_repeated=True)
        pilot, run = (Warehouse(source).find_run(pool.run_ids[name]) for name in ("first", "second"))
        rows = [{"pilot_run_id": pilot.id, "began_at": pilot.metadata.published_at}]
        file = run.directory / Pilots.get_file_name()
        file.unlink()
        write_parquet(file, Pilots.build_validated_table(run.id, rows))
        metadata = run.metadata.model_copy(update={"files": run.metadata.files | {file.name: create_file_record(file)}})
        replace_file(run.directory / run.metadata_file, metadata.model_dump_json().encode())
        (conflict,) = fairad.merge(source).conflicts
        apply_resolution(*conflict.resolutions)
        assert fairad.merge(source).run_ids == (pilot.id, run.id)
        assert Warehouse(root).find_run(pilot.id).metadata == pilot.metadata

    def test_later_failure_does_not_hide_a_current_run(self, pool):
        source = Warehouse(pool.create_warehouse("source", ["second"]))
        warehouse = Warehouse(pool.create_warehouse("fairad-results", ["first"]))
        (request,) = warehouse.request_log.read_requests()
        failed_at = get_utc_now()
        source.request_log.append_request(request.model_copy(update={"status": "failed", "requested_at": failed_at}))
        assert [conflict.kind for conflict in fairad.merge(source.root).conflicts] == ["failed request"]
        cache_hit = request.model_copy(update={"status": "cached", "requested_at": failed_at + timedelta(seconds=1)})
        warehouse.request_log.append_request(cache_hit)
        assert not fairad.merge(source.root).conflicts

    @pytest.mark.parametrize(
        ("source_name", "source_run"), [("washer", "second"), ("Washer", "second"), ("ring", "first")]
    )
    def test_version_label_keeps_one_model(self, pool, source_name, source_run):
        source = Warehouse(pool.create_warehouse("source", [source_run]))
        warehouse = Warehouse(pool.create_warehouse("fairad-results", ["first"]))
        register_version(source, source_name, source.find_run(pool.run_ids[source_run]))
        register_version(warehouse, "washer", warehouse.find_run(pool.run_ids["first"]))
        (conflict,) = fairad.merge(source.root).conflicts
        assert conflict.kind == "version"
        apply_resolution(conflict.resolutions[0])
        assert fairad.merge(source.root).versions == (f"{source_name}@1",)
        assert [version.run_id for version in list_versions(warehouse)] == [pool.run_ids[source_run]]

    def test_audits_with_other_groups_conflict(self, pool):
        source = Warehouse(pool.create_warehouse("source", []))
        warehouse = Warehouse(pool.create_warehouse("fairad-results", []))
        members = [AuditGroupMember(path=path, partition="fit", is_anomaly=False) for path in "ab"]
        fields = {"category": "washer", "contents": "0" * 16, "images": 2, "usual_agreement": 0, "agreement_limit": 1}
        save_audit(source, CategoryAudit(**fields, links=[], groups=[AuditGroup(name="a", members=members)]))
        save_audit(warehouse, CategoryAudit(**fields, links=[], groups=[]))
        (conflict,) = fairad.merge(source.root).conflicts
        apply_resolution(conflict.resolutions[1])
        assert fairad.merge(source.root).record_count == 1
        assert len(query_rows(warehouse.root, "FROM audit_links")) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("skip_gate")
class TestInvalidFiles:
    def test_changed_map_stops_the_merge_until_its_run_is_retired(self, pool):
        source = pool.create_warehouse("source", ["first", "second"])
        file = find_run_directory(source, pool.run_ids["first"]) / "maps/test/00000.npy"
        replace_file(file, file.read_bytes()[:-4] + bytes(4))
        with pytest.raises(fairad.RunError, match=r"maps/test/00000\.npy is missing or does not match"):
            fairad.merge(source)
        assert read_state("fairad-results") == ({}, [], set())

        fairad.retire(pool.run_ids["first"], why="corrupt", warehouse=source)
        with pytest.warns(fairad.FairadWarning, match="is not copied"):
            assert len(fairad.merge(source).run_ids) == 2

    def test_pruned_run_is_merged_with_the_decisions_that_excuse_its_files(self, pool, monkeypatch):
        monkeypatch.setattr(pruning, "refresh_snapshot", lambda warehouse: None)
        source = pool.create_warehouse("source", ["first"], retired_names=["first"])
        assert fairad.prune(yes=True, warehouse=source).file_count
        fairad.merge(source)
        assert read_state("fairad-results") == read_state(source)

    @pytest.mark.parametrize("pattern", ["fits", "fits/*/model", "*-v1*/*/metrics.parquet", "requests/*"])
    def test_link_out_of_the_source_is_refused(self, pool, pattern):
        source = pool.create_warehouse("source", ["first"])
        (path,) = source.glob(pattern)
        path.symlink_to(path.rename(Path("outside").absolute()))
        with pytest.raises(fairad.InputError, match="follows no link out of a warehouse"):
            fairad.merge(source)
        assert not Path("fairad-results").exists()


@pytest.mark.parametrize(
    ("source", "warehouse", "message"),
    [
        ("results.zip", None, "A bundle has no weights or maps"),
        ("missing", None, "There is no directory 'missing'"),
        ("", None, "There is no directory ''"),
        ("other/staging", None, "is not a warehouse"),
        ("other", "other", "into itself"),
        ("other", "other/inner", "into itself"),
    ],
)
def test_merge_rejects_invalid_source(source, warehouse, message):
    Path("results.zip").touch()
    Path("other/staging/locks").mkdir(parents=True)
    with pytest.raises(fairad.InputError, match=message):
        fairad.merge(source, warehouse=warehouse)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_gate")
def test_merge_can_be_repeated_from_the_state_after_each_rename(pool, monkeypatch):
    """`first` is superseded and fails the gate, so it must never be current."""
    source = pool.create_warehouse("source", ["first", "forced"])
    run_directory = find_run_directory(source, pool.run_ids["first"])
    metadata = json.loads((run_directory / "metadata.json").read_text())
    del metadata["files"]["metrics.parquet"]
    replace_file(run_directory / "metadata.json", json.dumps(metadata).encode())
    root = pool.create_warehouse("fairad-results", ["second"])
    states = []

    def record_state(rename):
        def rename_and_copy(path, target):
            rename(path, target)
            if "staging" not in Path(target).relative_to(root).parts:
                states.append(shutil.copytree(root, f"state-{len(states)}", copy_function=os.link))

        return rename_and_copy

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", record_state(os.rename))
        patch.setattr(os, "replace", record_state(os.replace))
        fairad.merge(source)

    assert len(states) == 5
    assert not fairad.validate(pool.run_ids["first"]).passed
    for state in states:
        assert fairad.validate(warehouse=state).passed
        assert not fairad.merge(source, warehouse=state).conflicts
        assert read_state(state) == read_state(root)
        assert not Path(state, "staging/merge").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("archive_class", "version"), [(ArchivedWarehouse, 1), (ArchivedWarehouse, 2), (ReleaseArchive, "0.2.0")]
)
@pytest.mark.usefixtures("skip_gate")
def test_stored_archive_keeps_its_results(archive_class, version, tmp_path):
    archive = archive_class(version, tmp_path / "archive")
    fairad.merge(archive.warehouse)
    assert read_state("fairad-results") == read_state(archive.warehouse)
    assert fairad.validate().passed
