"""Model names, the registry of versions, and the gate's checks of their history."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fairad
from cell_mutations import copy_run_with_new_ids
from fairad.data.manifest import Category
from fairad.pipeline.model_naming import choose_model_names, get_default_name
from fairad.pipeline.model_resolution import resolve_model
from fairad_schemas.metadata import Decision, get_utc_now
from fairad_schemas.model_names import derive_model_name, parse_model_reference, validate_model_name
from fairad_warehouse import checks
from fairad_warehouse.files import create_file_record, read_parquet, write_parquet
from fairad_warehouse.model_registry import (
    RunAlreadyRegisteredError,
    VersionImage,
    find_version,
    list_versions,
    read_version_images,
    register_version,
)
from fairad_warehouse.store import Warehouse
from helpers import find_run_directory
from run_editor import RunEditor

IMAGE = VersionImage("a.png", "0" * 64, "a", "regression", 1.5, "images/a.png")
HISTORY_CHECK_IDS = ("version_intact", "history_complete")


@pytest.fixture(scope="module")
def history_directory(current_format_archive, tmp_path_factory):
    """A warehouse with `washer@1` and `washer@2`."""
    store = Warehouse(tmp_path_factory.mktemp("history"))
    first_run = RunEditor(current_format_archive.copy_study("calibration", store.root))
    second_run = copy_run_with_new_ids(first_run, "second")
    register_version(store, "washer", store.find_run(first_run.run_id))
    register_version(store, "washer", store.find_run(second_run.run_id), 1, [IMAGE], {IMAGE.stored_file: b"pixels"})
    return store.root


@pytest.fixture
def store(history_directory):
    return Warehouse(shutil.copytree(history_directory, "fairad-results"))


@pytest.fixture
def history_checks_only(monkeypatch):
    selected_checks = tuple(check for check in checks.load_checks() if check.check_id in HISTORY_CHECK_IDS)
    monkeypatch.setattr(checks, "load_checks", lambda: selected_checks)


def create_category(name, directory):
    return Category(name, "dataset", "folders", Path(directory))


def retire_run(store, run_id):
    store.record_decision(Decision(kind="retirement", run_id=run_id, decided_at=get_utc_now(), reason="test"))


@pytest.mark.parametrize("name", ["", "..", "a/b", "x@1", "-x", "x.", "two words", "cafe", "01", "x" * 61, "x\n"])
def test_validate_model_name_rejects_paths_ids_and_labels(name):
    with pytest.raises(fairad.InputError, match="--name"):
        validate_model_name(name)


@pytest.mark.parametrize("name", ["line-3_top.v2", "ねじ", "पेंच", "Düse", "CAFE"])
def test_validate_model_name_accepts_any_script(name):
    assert validate_model_name(name) == name


@given(st.text("af01Z -_./\\@\0\nね\N{COMBINING DIAERESIS}\N{GOTHIC LETTER AHSA}", max_size=80))
def test_derived_name_is_valid_file_name_and_round_trips(text):
    name = derive_model_name(text)
    assert validate_model_name(name) == name
    assert Path(name).name == name
    assert len(f"{name}@99999.json".encode()) <= 255
    assert parse_model_reference(f"{name}@12") == (name, 12)


@pytest.mark.parametrize(
    ("directory", "expected_name"),
    [
        ("/data/bottle/train/good", "bottle"),
        ("/data/screw/test", "screw"),
        ("/line 3/images/OK_01", "line-3"),
        ("/data/good_bottles", "good_bottles"),
        ("/btad/01", "model-01"),
        ("/data/good", "good"),
    ],
)
def test_default_name_skips_generic_directories(directory, expected_name):
    assert get_default_name(create_category(Path(directory).name, directory)) == expected_name


def test_choose_model_names_gives_each_category_a_distinct_name(store):
    categories = [create_category(name, f"/parts/{name}") for name in ("nut", "hex nut", "hex-nut")]
    assert choose_model_names(categories[:1], "line", store) == {"nut": "line"}
    assert choose_model_names(categories[:2], "line", store) == {"nut": "line-nut", "hex nut": "line-hex-nut"}
    with pytest.raises(fairad.InputError, match="would both be named hex-nut"):
        choose_model_names(categories, None, store)
    with pytest.raises(fairad.InputError, match="only in case from the model washer"):
        choose_model_names(categories[:1], "Washer", store)


def test_name_resolves_to_newest_version_that_is_not_retired(store):
    first, second = list_versions(store)
    assert resolve_model("washer", store).version == resolve_model(second.run_id[:8], store).version == second
    assert resolve_model("washer@1", store).run.id == first.run_id
    assert read_version_images(store, second) == [IMAGE]
    with pytest.raises(fairad.InputError, match="no version 3"):
        resolve_model("washer@3", store)

    retire_run(store, second.run_id)
    assert resolve_model("washer", store).version == first
    with pytest.raises(fairad.RunError, match="washer@2 was retired"):
        resolve_model("washer@2", store)
    retire_run(store, first.run_id)
    with pytest.raises(fairad.RunError, match="Every version"):
        resolve_model("washer", store)


def test_name_that_is_also_export_of_another_version_is_ambiguous(store):
    first, second = list_versions(store)
    shutil.copytree(find_run_directory(store.root, first.run_id), "washer")
    with pytest.raises(fairad.InputError, match=r"Pass \./washer"):
        resolve_model("washer", store)
    assert resolve_model("./washer", store).version == first
    retire_run(store, second.run_id)
    assert resolve_model("washer", store).is_path


def test_concurrent_registrations_get_consecutive_numbers(store):
    original = RunEditor(find_run_directory(store.root, list_versions(store)[0].run_id))
    runs = [store.find_run(copy_run_with_new_ids(original, f"copy {index}").run_id) for index in range(3)]
    with ThreadPoolExecutor(6) as pool:
        versions = list(pool.map(lambda run: register_version(store, "washer", run), runs * 2))
    assert sorted(version.version for version in versions) == [3, 3, 4, 4, 5, 5]
    with pytest.raises(RunAlreadyRegisteredError):
        register_version(store, "nut", runs[0])


def test_failed_registration_leaves_no_version(store):
    original = RunEditor(find_run_directory(store.root, list_versions(store)[0].run_id))
    run = store.find_run(copy_run_with_new_ids(original, "third").run_id)
    with pytest.raises(FileNotFoundError):
        register_version(store, "washer", run, files={"a.png": Path("missing.png")})
    assert sorted(entry.name for entry in store.versions_directory.iterdir()) == ["washer@1", "washer@2"]


def test_deleted_version_is_not_a_rollback(store):
    shutil.rmtree(store.versions_directory / "washer@2")
    with pytest.raises(fairad.RunError, match="washer@2 is corrupt"):
        resolve_model("washer", store)
    retire_run(store, store.find_run_id("washer@2"))
    assert find_version(store, "washer").label == "washer@1"


def edit_metadata(store, **fields):
    for file in (store.versions_directory / "washer@2/version.json", store.registrations_directory / "washer@2.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def edit_table(store, table_name, update_hash=True, **values):
    file = store.versions_directory / f"washer@2/{table_name}.parquet"
    table = read_parquet(file)
    write_parquet(file, pa.Table.from_pylist([row | values for row in table.to_pylist()], table.schema))
    if update_hash:
        records = json.loads(file.with_name("version.json").read_text())["files"]
        edit_metadata(store, files=records | {file.name: create_file_record(file).model_dump()})


def edit_table_and_metadata(store, **values):
    edit_table(store, "model_versions", **values)
    edit_metadata(store, **values)


def edit_registration(store):
    file = store.registrations_directory / "washer@2.json"
    file.write_text(file.read_text().replace('"predecessor": 1', '"predecessor": null'))


def delete_version_and_registration(store):
    shutil.rmtree(store.versions_directory / "washer@1")
    (store.registrations_directory / "washer@1.json").unlink()


FAULTS = {
    "version_intact": {
        "does not match its recorded hash": lambda store: edit_table(store, "version_images", False, score=0.0),
        "violates its schema": lambda store: edit_table(store, "version_images", role="training"),
        "does not match the registration": lambda store: edit_table(store, "model_versions", name="nut"),
        "has rows of washer@1": lambda store: edit_table(store, "version_images", version=1),
        "but its run has": lambda store: edit_table_and_metadata(store, fit_id="0" * 16),
        "the predecessor of version 2": lambda store: edit_table_and_metadata(store, predecessor=2),
        "registered as washer@1 and washer@2": (
            lambda store: edit_table_and_metadata(store, run_id=list_versions(store)[0].run_id)
        ),
        "differs from its registration": edit_registration,
        "images/a.png is missing": lambda store: (store.versions_directory / "washer@2/images/a.png").unlink(),
        "model_versions.parquet is missing": lambda store: shutil.rmtree(store.versions_directory),
    },
    "history_complete": {
        "washer@1 is missing": delete_version_and_registration,
        "of washer@2 is missing": lambda store: shutil.rmtree(store.find_run("washer@2").directory),
        "describes washer@7": lambda store: edit_metadata(store, version=7),
    },
}


@pytest.mark.slow
@pytest.mark.usefixtures("history_checks_only")
@pytest.mark.parametrize(("check_id", "message"), [(key, message) for key in FAULTS for message in FAULTS[key]])
def test_gate_detects_fault_in_history(check_id, message, store):
    FAULTS[check_id][message](store)
    failures = fairad.validate().with_status("fail")
    assert any(row["check_id"] == check_id and message in row["detail"] for row in failures), failures


@pytest.mark.usefixtures("history_checks_only")
def test_gate_passes_history_after_crash_before_registration(store):
    (store.registrations_directory / "washer@2.json").unlink()
    verdict = fairad.validate()
    assert (verdict.passed, verdict.historical) == (True, [])
    assert sorted(verdict.runs["model"].to_pylist()) == ["washer@1", "washer@2"]
