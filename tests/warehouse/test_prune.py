"""`prune` against a hand-written list of what may disappear, and the gate after each of its file operations."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

import fairad
from archives import ArchivedWarehouse, ReleaseArchive
from fairad.data.synthetic import generate_synthetic_category
from fairad.embeddings.cache import _save_shard
from fairad_cli.main import app
from fairad_schemas.metadata import Decision, get_utc_now
from fairad_warehouse import pruning
from fairad_warehouse.staging import open_run_transaction
from fairad_warehouse.store import Warehouse
from helpers import SUBPROCESS_ENVIRONMENT, build_cli_command, find_run_directory, get_check_ids, save_image
from toy_detectors import MeanImage

pytestmark = pytest.mark.filterwarnings("ignore::fairad.FairadWarning")

ROOT = Path("fairad-results")
RUN_SETTINGS = {"protocol": {"resolution": 64, "resamples": 100, "aupimo_fpr_lower": 0.001, "aupimo_fpr_upper": 0.01}}
KILLED_PRUNE_SCRIPT = """
import os, signal, sys
import fairad

remaining_count = int(sys.argv[1])

def kill_before_operation(event, arguments):
    global remaining_count
    if event in ("os.remove", "os.rmdir", "os.rename"):
        remaining_count -= 1
        if remaining_count < 0:
            os.kill(os.getpid(), signal.SIGKILL)

prune = fairad.prune
sys.addaudithook(kill_before_operation)
prune(yes=True)
"""


@dataclass(frozen=True)
class Scenario:
    """A warehouse with a live run, a retired run, an unfinished run and caches."""

    source_directory: Path
    image_file: Path
    live_run_id: str
    live_fit_id: str
    retired_run_id: str
    retired_fit_id: str
    staging_id: str

    @property
    def retired_run_directory(self):
        return find_run_directory(ROOT, self.retired_run_id)

    @property
    def retired_fit_directory(self):
        return ROOT / "fits" / self.retired_fit_id

    @property
    def staging_directory(self):
        return ROOT / "staging" / self.staging_id

    def list_prunable_files(self):
        directories = [
            *(self.retired_fit_directory / name for name in ("model", "held_out")),
            *(self.retired_run_directory / name for name in ("maps", "masks")),
            self.staging_directory,
            ROOT / "cache/embeddings",
            ROOT / "cache/image_metadata",
        ]
        return {file for directory in directories for file in directory.rglob("*") if file.is_file()}


def create_scenario(directory):
    data = generate_synthetic_category(
        directory / "washer", train_count=27, normal_test_count=2, count_per_defect_type=1, image_size=64
    )
    warehouse = Warehouse(directory / ROOT)
    models = [MeanImage(), MeanImage(blur=2)]
    result = fairad.run(data, models=models, settings=RUN_SETTINGS, warehouse=warehouse.root)
    assert result.ok
    live, retired = (outcome.identity for outcome in result.outcomes)
    warehouse.record_decision(
        Decision(kind="retirement", run_id=retired.id, fit_id=retired.fit_id, decided_at=get_utc_now(), reason="old")
    )
    unfinished = live.model_copy(update={"seed": 7})
    with open_run_transaction(warehouse, unfinished) as transaction:
        transaction.run_stage("first", lambda: (transaction.directory / "state.bin").write_bytes(b"complete"))
        (transaction.directory / "maps/test").mkdir(parents=True)
        np.save(transaction.directory / "maps/test/00000.npy", np.zeros(4))
    _save_shard(warehouse.cache_directory / "embeddings/toy", {"key": np.zeros(3)})
    image_file = next(data.glob("test/good/*"))
    return Scenario(warehouse.root, image_file, live.id, live.fit_id, retired.id, retired.fit_id, unfinished.id)


@pytest.fixture
def scenario(shared_cache, monkeypatch, tmp_path):
    scenario = shared_cache("prune", create_scenario)
    shutil.copytree(scenario.source_directory, ROOT)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    return scenario


@pytest.fixture
def skip_snapshot(monkeypatch):
    """Rewriting the database takes most of a prune's time, and the slow tests cover it."""
    monkeypatch.setattr(pruning, "refresh_snapshot", lambda warehouse: None)


def read_stored_files(root=ROOT):
    """Return the content of every file, apart from locks, decisions and the files derived from the tables."""
    derived_names = {"locks", "decisions", "catalogue", "warehouse.duckdb", "metrics_summary.csv"}
    files = (file for file in root.rglob("*") if file.is_file() and derived_names.isdisjoint(file.parts))
    return {file: file.read_bytes() for file in files if file.suffix != ".tmp"}


def get_finding(verdict, check_id, run_id):
    (row,) = (row for row in verdict.checks.to_pylist() if (row["check_id"], row["scope"]) == (check_id, run_id))
    return row["status"], row["detail"]


def get_kept_reasons(result):
    return {row["directory"]: row["kept_reason"] for row in result.entries.to_pylist() if row["kept_reason"]}


def remove_decisions(kind):
    for file in ROOT.glob(f"decisions/*-{kind}-*"):
        file.unlink()


@pytest.mark.usefixtures("skip_snapshot")
class TestSelection:
    def test_prune_deletes_exactly_the_listed_files(self, scenario):
        contents = read_stored_files()
        expected_files = scenario.list_prunable_files()
        listing = fairad.prune(dry_run=True, yes=True)
        assert read_stored_files() == contents
        assert listing.byte_count == sum(len(contents[file]) for file in expected_files)
        assert len(listing.entries) == 5

        result = fairad.prune(yes=True)
        assert (result.entries, result.is_deleted, listing.is_deleted) == (listing.entries, True, False)
        assert read_stored_files() == {file: contents[file] for file in contents.keys() - expected_files}
        assert not scenario.staging_directory.exists()
        assert not (scenario.retired_run_directory / "maps").exists()
        assert fairad.prune(yes=True).file_count == 0

    def test_prune_without_approval_deletes_nothing(self, scenario, capsys):
        contents = read_stored_files()
        with pytest.warns(fairad.FairadWarning, match="yes=True"):
            assert not fairad.prune().is_deleted
        assert not fairad.prune(confirm=lambda listing: False).is_deleted
        with pytest.raises(fairad.InputError, match="--yes"):
            app(["prune"], standalone_mode=False)
        assert f"fits/{scenario.retired_fit_id}" in capsys.readouterr().out
        assert read_stored_files() == contents
        assert not list(ROOT.glob("decisions/*pruning*"))

    def test_prune_keeps_foreign_and_edited_files(self, scenario):
        prunable_files = scenario.list_prunable_files()
        kept_files = {file.with_name("notes.npy") for file in prunable_files}
        kept_files |= {
            scenario.retired_run_directory / "maps/test/00099.npy",
            ROOT / f"cache/image_metadata/{'a' * 32}.json",
            ROOT / f"cache/embeddings/toy/{'a' * 32}.npz",
            scenario.staging_directory / "draft/state.bin",
        }
        for file in kept_files:
            file.write_text("user data")
        with zipfile.ZipFile(ROOT / f"cache/embeddings/toy/{'a' * 32}.npz", "w") as archive:
            archive.writestr("mine.npy", "user data")
        edited_file = scenario.retired_fit_directory / "model/mean.npy"
        edited_file.write_bytes(edited_file.read_bytes()[::-1])
        fairad.prune(yes=True)
        fairad.prune(yes=True)
        assert scenario.list_prunable_files() == {*kept_files, edited_file, scenario.staging_directory / "journal.json"}

    @pytest.mark.parametrize("name", ["model/mean.npy", "model", "."])
    def test_prune_does_not_follow_symlinks(self, scenario, tmp_path, name):
        link = scenario.retired_fit_directory / name
        link.symlink_to(link.rename(tmp_path / "elsewhere"))
        fairad.prune(yes=True)
        assert link.is_symlink()
        assert (scenario.retired_fit_directory / "model/mean.npy").is_file()
        assert not (scenario.retired_run_directory / "maps").exists()

    def test_prune_keeps_weights_that_a_live_model_links_to(self, scenario):
        link = ROOT / "fits" / scenario.live_fit_id / "model/mean.npy"
        link.unlink()
        link.symlink_to(f"../../{scenario.retired_fit_id}/model/mean.npy")
        assert list(get_kept_reasons(fairad.prune(yes=True))) == [f"fits/{scenario.retired_fit_id}"]
        assert link.is_file()

    @pytest.mark.parametrize("is_readable", [True, False])
    def test_prune_keeps_retired_fit_of_live_run(self, scenario, is_readable):
        decision = Warehouse().read_decisions()[0]
        Warehouse().record_decision(decision.model_copy(update={"fit_id": scenario.live_fit_id}))
        if not is_readable:
            (find_run_directory(ROOT, scenario.live_run_id) / "metadata.json").unlink()
        reasons = get_kept_reasons(fairad.prune(yes=True))
        assert scenario.live_run_id[:8] in reasons[f"fits/{scenario.live_fit_id}"]
        assert Warehouse().get_fit(scenario.live_fit_id).is_intact()

    @pytest.mark.parametrize("is_staging_lock", [True, False])
    def test_prune_keeps_everything_while_a_command_runs(self, scenario, is_staging_lock):
        scratch_file = ROOT / "cache/scratch" / ("a" * 32) / ("b" * 16) / f"{'c' * 64}.jpg"
        scratch_file.parent.mkdir(parents=True)
        scratch_file.write_text("preview")
        contents = read_stored_files()
        scratch_lock = FileLock(scratch_file.parents[1].with_suffix(".lock"))
        with Warehouse().create_lock(scenario.staging_id) if is_staging_lock else scratch_lock:
            assert fairad.prune(yes=True).file_count == 0
        assert contents.items() <= read_stored_files().items()
        fairad.prune(yes=True)
        assert not scratch_file.parents[1].exists()

    def test_prune_keeps_retired_model_until_it_is_closed(self, scenario):
        (ROOT / "decisions").rename("decisions")
        with fairad.load(scenario.retired_run_id):
            Path("decisions").rename(ROOT / "decisions")
            assert len(get_kept_reasons(fairad.prune(yes=True))) == 2
            assert Warehouse().get_fit(scenario.retired_fit_id).is_intact()
        fairad.prune(yes=True)
        assert not scenario.list_prunable_files()

    def test_prune_rechecks_files_after_confirmation(self, scenario):
        edited_file = scenario.retired_fit_directory / "model/mean.npy"

        def change_warehouse(listing):
            edited_file.write_text("user data")
            Warehouse().record_decision(
                Decision(kind="retirement", run_id=scenario.live_run_id, decided_at=get_utc_now(), reason="unlisted")
            )
            return True

        fairad.prune(confirm=change_warehouse)
        assert scenario.list_prunable_files() == {edited_file}
        assert Warehouse().find_run(scenario.live_run_id).is_intact()

    def test_prune_lists_user_cache_and_keeps_it(self, scenario, tmp_path):
        image_file = tmp_path / "user-cache/fairad/embedded_images/ab" / ("ab" * 32)
        image_file.parent.mkdir(parents=True)
        image_file.write_text("image")
        assert list(get_kept_reasons(fairad.prune(yes=True))) == [str(image_file.parents[1])]
        assert image_file.exists()

    def test_prune_rejects_directory_that_is_no_warehouse(self):
        with pytest.raises(fairad.InputError, match="is not a warehouse"):
            fairad.prune(yes=True)
        assert not ROOT.exists()

    def test_pruning_record_excuses_no_table_and_no_live_run(self, scenario):
        fairad.prune(yes=True)
        (scenario.retired_run_directory / "previews.zip").unlink()
        (ROOT / "fits" / scenario.live_fit_id / "model/mean.npy").unlink()
        retirement = {"kind": "retirement", "run_id": scenario.retired_run_id}
        for fields in ({"kind": "pruning", "run_id": scenario.live_run_id}, retirement):
            Warehouse().record_decision(Decision(**fields, fit_id=scenario.live_fit_id, decided_at=get_utc_now()))
        verdict = fairad.validate([scenario.live_run_id, scenario.retired_run_id])
        assert get_finding(verdict, "files_intact", scenario.live_run_id) == ("fail", "model/mean.npy is missing")
        assert get_finding(verdict, "files_intact", scenario.retired_run_id) == ("fail", "previews.zip is missing")


@pytest.mark.slow
def test_commands_report_pruned_run(scenario):
    user_file = ROOT / "cache/catalogue/notes.txt"
    user_file.write_text("user data")
    fairad.prune(yes=True)
    assert user_file.exists()
    verdict = fairad.validate(scenario.retired_run_id, deep=True)
    assert verdict.passed, verdict.with_status("fail")
    status, detail = get_finding(verdict, "files_intact", scenario.retired_run_id)
    assert (status, "fairad prune" in detail) == ("warn", True)
    assert get_finding(verdict, "maps_recomputed", scenario.retired_run_id) == ("n/a", "the maps were pruned")
    assert get_finding(fairad.validate(deep=True), "maps_recomputed", scenario.live_run_id) == ("pass", "")
    assert fairad.report().exists()
    with pytest.raises(fairad.RunError, match="retired"):
        fairad.load(scenario.retired_run_id)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["retirement", "pruning"])
def test_missing_files_fail_without_either_decision(scenario, kind):
    query = (
        f"SELECT DISTINCT status FROM findings WHERE check_id = 'files_intact' AND run_id = '{scenario.retired_run_id}'"
    )
    fairad.prune(yes=True)
    assert fairad.sql(query)["status"].to_pylist() == ["warn"]
    remove_decisions(kind)
    assert fairad.sql(query)["status"].to_pylist() == ["fail"]
    assert "files_intact" in get_check_ids(fairad.validate(scenario.retired_run_id), "fail")


def write_noise_images(directory, seeds, level=100):
    for seed in seeds:
        pixels = np.random.default_rng(seed).integers(level - 20, level + 20, (64, 64, 3), np.uint8)
        save_image(Path(directory, f"{seed}.png"), pixels)


@pytest.mark.slow
def test_live_version_is_tested_and_updated_after_its_predecessor_is_pruned():
    for index, directory in enumerate(("first", "second", "third", "unseen")):
        write_noise_images(f"{directory}/good", range(100 * index, 100 * index + (4 if index % 3 else 20)))
    write_noise_images("second/bad", [1000], level=220)
    write_noise_images("unseen/bad", [1001, 1002], level=220)
    assert fairad.fit("first", name="part", model=MeanImage(), unlinked=True).ok
    assert fairad.update("part", "second", unlinked=True).ok
    shutil.rmtree("second")
    fairad.retire("part@1", why="replaced")
    descriptions = fairad.prune(yes=True).entries["description"].to_pylist()
    assert "retired fit of part@1" in descriptions

    assert fairad.test("part", "unseen", unlinked=True).ok
    assert fairad.update("part", "third", unlinked=True).ok
    assert fairad.models().select(["status", "pruned"]).to_pydict() == {
        "status": ["retired", "previous", "active"],
        "pruned": [True, False, False],
    }
    assert fairad.validate(deep=True).passed


@contextmanager
def copy_warehouse_before_each_operation(destination):
    """Yield a list that receives the state of the warehouse before each deletion and rename."""
    states = []

    def wrap_operation(operation):
        def copy_and_execute(*arguments):
            states.append(Path(shutil.copytree(ROOT, destination / str(len(states)), copy_function=os.link)))
            return operation(*arguments)

        return copy_and_execute

    with pytest.MonkeyPatch.context() as patch:
        for name in ("unlink", "rmdir", "replace"):
            patch.setattr(os, name, wrap_operation(getattr(os, name)))
        yield states


def list_entries(root):
    """Return the relative paths of the files and directories that `prune` may affect."""
    paths = (path.relative_to(root) for path in root.rglob("*"))
    return {path for path in paths if {"decisions", "locks"}.isdisjoint(path.parts)}


def assert_warehouse_usable(scenario, root, expected_scores, deep=True):
    verdict = fairad.validate([scenario.live_run_id, scenario.retired_run_id], deep=deep, warehouse=root)
    assert verdict.passed, (root, verdict.with_status("fail"))
    assert fairad.predict(scenario.live_run_id, scenario.image_file, warehouse=root)["score"] == expected_scores


@pytest.mark.slow
@pytest.mark.usefixtures("skip_snapshot")
def test_every_prefix_of_file_operations_is_valid_and_resumable(scenario, tmp_path):
    expected_scores = fairad.predict(scenario.live_run_id, scenario.image_file)["score"]
    with copy_warehouse_before_each_operation(tmp_path / "states") as states:
        result = fairad.prune(yes=True)
    assert len(states) > result.file_count > 10
    for index, root in enumerate((*states, ROOT)):
        assert_warehouse_usable(scenario, root, expected_scores, deep=index % 8 == 0)  # `deep` doubles the time
        fairad.prune(yes=True, warehouse=root)
        assert list_entries(root) == list_entries(ROOT)


@pytest.mark.slow
def test_prune_resumes_after_sigkill(scenario):
    expected_scores = fairad.predict(scenario.live_run_id, scenario.image_file)["score"]
    file_count = len(scenario.list_prunable_files())
    command = [sys.executable, "-c", KILLED_PRUNE_SCRIPT, str(file_count // 2)]
    assert subprocess.run(command, env=os.environ | SUBPROCESS_ENVIRONMENT).returncode == -signal.SIGKILL
    assert 0 < len(scenario.list_prunable_files()) < file_count
    assert_warehouse_usable(scenario, ROOT, expected_scores)
    fairad.prune(yes=True)
    assert not scenario.list_prunable_files()
    assert_warehouse_usable(scenario, ROOT, expected_scores)


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "is_deleted"), [("", False), ("y", True)])
def test_cli_asks_on_terminal(scenario, answer, is_deleted):
    controller, terminal = pty.openpty()
    with os.fdopen(controller, "wb", buffering=0) as keyboard, os.fdopen(terminal) as stdin:
        keyboard.write(f"{answer}\n".encode())
        process = subprocess.run(build_cli_command("prune"), stdin=stdin, capture_output=True, text=True, check=True)
    assert "cannot be undone" in process.stderr
    assert ("Deleted" in process.stdout, not scenario.list_prunable_files()) == (is_deleted, is_deleted)


@pytest.mark.slow
@pytest.mark.parametrize(("archive_class", "version"), [(ArchivedWarehouse, 1), (ReleaseArchive, "0.2.0")])
def test_prune_accepts_stored_warehouse(archive_class, version, tmp_path):
    run_ids = list(archive_class(version, tmp_path).run_ids.values())
    for file in ROOT.glob("*-v1*/*/metadata.json"):
        metadata = json.loads(file.read_text())
        fit_id = metadata["identity"]["evidence"].get("fit_id")
        Warehouse().record_decision(
            Decision(kind="retirement", run_id=metadata["run_id"], fit_id=fit_id, decided_at=get_utc_now())
        )
    assert fairad.prune(yes=True).file_count
    assert [file for pattern in ("[0-9]*.npy", "*.safetensors", "*.keras") for file in ROOT.rglob(pattern)] == []
    verdict = fairad.validate(run_ids, deep=True)
    assert verdict.passed, verdict.with_status("fail")
