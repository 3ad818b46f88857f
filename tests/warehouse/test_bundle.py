"""Bundles. The oracle is the warehouse that was bundled; the archives are edited with the standard library."""

import hashlib
import io
import json
import lzma
import os
import stat
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fairad
from archives import ArchivedWarehouse
from fairad_cli.main import app
from fairad_warehouse import bundle
from fairad_warehouse.bundle import ExtractedBundle
from fairad_warehouse.bundle_privacy import find_personal_values, redact_paths
from fairad_warehouse.bundle_writer import write_bundle
from fairad_warehouse.model_registry import register_version
from fairad_warehouse.reader import open_run
from fairad_warehouse.store import Warehouse
from helpers import find_run_directory, get_check_ids
from run_editor import RunEditor

TABLES = "tables.tar.xz"
RUN_PATH = "fair-eval-v1/0123456789abcdef"


def read_entries(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def read_members(file):
    with tarfile.open(fileobj=io.BytesIO(read_entries(file)[TABLES])) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def write_zip(entries):
    with zipfile.ZipFile("edited.zip", "w") as archive:
        for name, content in entries:
            archive.writestr(name, content)
    return Path("edited.zip")


def replace_tables(file, tar_content):
    return write_zip((read_entries(file) | {TABLES: lzma.compress(tar_content, preset=0)}).items())


def build_tar_member(name, content=b"", **fields):
    member = tarfile.TarInfo(name)
    member.size = len(content)
    for field, value in fields.items():
        setattr(member, field, value)
    return member.tobuf() + content + bytes(-len(content) % tarfile.BLOCKSIZE)


def extract_tables(file, directory):
    with tarfile.open(fileobj=io.BytesIO(read_entries(file)[TABLES])) as archive:
        archive.extractall(directory, filter="data")
    return Path(directory)


def repack_tables(file, directory):
    """Pack as `tar -C directory .` does, with directory entries and the prefix `./`."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        archive.add(directory, ".")
    return replace_tables(file, content.getvalue())


def get_statuses(verdict):
    return {(row["check_id"], row["scope"]): row["status"] for row in verdict.checks.to_pylist()}


@pytest.fixture(scope="module")
def bundle_file(current_format_archive, tmp_path_factory):
    """Two inspection runs with maps."""
    directory = tmp_path_factory.mktemp("bundle")
    current_format_archive.copy_study("inspection", directory / "source")
    write_bundle(Warehouse(directory / "source"), directory / "results.zip", fairad.__version__)
    return directory / "results.zip"


@pytest.fixture
def assert_refused(tmp_path, monkeypatch):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))

    def assert_refused(file, message):
        with pytest.raises(fairad.InputError, match=f"is not a valid bundle: .*{message}"):
            fairad.validate(warehouse=file)
        assert list(temporary_directory.iterdir()) == []

    return assert_refused


def test_bundle_has_every_table_and_the_sql_and_no_array_or_local_path(bundle_file):
    source = bundle_file.with_name("source")
    members = read_members(bundle_file)
    tables = {file.relative_to(source).as_posix(): file.read_bytes() for file in source.rglob("*.parquet")}
    assert {name: content for name, content in members.items() if name.endswith(".parquet")} == tables
    assert {Path(name).suffix for name in members} == {".parquet", ".json", ".jsonl"}
    assert any(b'"/tmp/' in file.read_bytes() for file in source.rglob("metadata.json"))
    assert [name for name, content in members.items() if b"/tmp/" in content] == []
    assert b"-- holds:" in read_entries(bundle_file)["sql/checks/files_intact.sql"]


def test_extracted_directory_is_removed_with_the_bundle(bundle_file):
    extracted_bundle = ExtractedBundle(bundle_file)
    directory = extracted_bundle.root
    assert len(extracted_bundle.list_runs()) == 2
    del extracted_bundle
    assert not directory.exists()


@pytest.mark.parametrize(
    ("tar_content", "message"),
    [
        (build_tar_member("../outside.json"), "leaves the archive"),
        (build_tar_member("/decisions/a.json"), "leaves the archive"),
        (build_tar_member("audits/../a.json"), "leaves the archive"),
        (build_tar_member("decisions/..\\a.json"), "leaves the archive"),
        (build_tar_member("decisions/a.json") + build_tar_member("decisions/A.json"), "twice"),
        (build_tar_member("decisions/a.json", type=tarfile.SYMTYPE, linkname="b.json"), "link"),
        (build_tar_member("decisions/a.json", type=tarfile.LNKTYPE, linkname="b.json"), "link"),
        (build_tar_member("decisions/a.json", type=tarfile.FIFOTYPE), "special file"),
        (build_tar_member("warehouse.duckdb"), "is not a table"),
        (build_tar_member("cache/catalogue/0123456789abcdef.duckdb"), "is not a table"),
        (build_tar_member("staging/0123456789abcdef/runs.parquet"), "is not a table"),
        (build_tar_member(f"{RUN_PATH}/detector.py"), "is not a table"),
        (build_tar_member(f"{RUN_PATH}/scores.parquet", size=10**12), "limit of 100,000,000 bytes in one file"),
        (build_tar_member("header", type=tarfile.XHDTYPE, size=10**9), "limit|damaged"),
        (build_tar_member("decisions/a.json", size=5), "damaged"),
        (build_tar_member("decisions/a.json") + b"x" * 1024, "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_tar_member_is_refused(bundle_file, assert_refused, tar_content, message):
    assert_refused(replace_tables(bundle_file, tar_content), f"({message})")


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_invalid_zip_entry_is_refused(bundle_file, assert_refused):
    entries = read_entries(bundle_file)
    link = zipfile.ZipInfo("link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    for name, message in (("../a", "leaves"), ("/a", "leaves"), ("C:a", "leaves"), (TABLES, "twice"), (link, "link")):
        assert_refused(write_zip([*entries.items(), (name, b"a")]), message)
    assert_refused(write_zip([("notes.txt", b"a")]), "has no bundle.json")
    assert_refused(write_zip((entries | {"bundle.json": b'{"bundle_format": 2}'}).items()), "newer fairad")
    assert_refused(write_zip((entries | {TABLES: entries[TABLES][:-1]}).items()), "damaged")


def test_damaged_file_is_refused(bundle_file, assert_refused):
    content = bundle_file.read_bytes()
    middle = len(content) // 2
    for damaged in (b"", content[:middle], content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]):
        Path("damaged.zip").write_bytes(damaged)
        assert_refused("damaged.zip", "damaged")
    os.truncate("damaged.zip", bundle.MAX_ARCHIVE_BYTES + 1)
    assert_refused("damaged.zip", "limit of 250,000,000 bytes")


@pytest.mark.parametrize(
    ("limit", "value", "unit"),
    [
        ("MAX_EXTRACTED_BYTES", 50_000, "bytes when extracted"),
        ("MAX_FILE_COUNT", 20, "files"),
        ("MAX_VALUE_COUNT", 1000, "values in its tables"),
    ],
)
def test_total_limits_are_enforced(bundle_file, assert_refused, monkeypatch, limit, value, unit):
    monkeypatch.setattr(bundle, limit, value)
    assert_refused(bundle_file, f"limit of {value:,} {unit}")


@pytest.mark.parametrize(
    "call",
    [
        lambda file: fairad.retire("a", why="a", warehouse=file),
        lambda file: fairad.prune(yes=True, warehouse=file),
        lambda file: fairad.export("a", out="model", warehouse=file),
        lambda file: fairad.bundle(warehouse=file),
    ],
)
def test_command_that_writes_or_needs_files_refuses_bundle(bundle_file, call):
    with pytest.raises(fairad.InputError, match="A bundle is read-only"):
        call(bundle_file)


def test_bad_arguments_write_nothing(bundle_file):
    Path("mine.zip").write_bytes(b"mine")
    with pytest.raises(fairad.InputError, match="did not write"):
        fairad.bundle(out="mine.zip", warehouse=bundle_file.with_name("source"))
    with pytest.raises(fairad.InputError, match="no runs to bundle"):
        fairad.bundle()
    with pytest.raises(fairad.InputError, match="no bundle at"):
        fairad.validate(warehouse="absent.zip")
    assert {file.name: file.read_bytes() for file in Path().iterdir()} == {"mine.zip": b"mine"}


def test_fit_id_that_is_a_path_is_not_opened(bundle_file):
    fit_directory = next(bundle_file.with_name("source").glob("fits/*"))
    assert ExtractedBundle(bundle_file).get_fit(str(fit_directory)).read_error.endswith("is a path")


def test_error_message_of_failed_request_loses_its_paths(current_format_archive):
    request = Warehouse(current_format_archive.warehouse).request_log.read_requests()[0]
    warehouse = Warehouse()
    warehouse.request_log.append_request(request.model_copy(update={"detail": f"Cannot read {Path.cwd()}/a.png"}))
    write_bundle(warehouse, Path("results.zip"), fairad.__version__)
    assert json.loads(read_members("results.zip")["requests/requests.jsonl"])["detail"] == "Cannot read (path)"


def test_absolute_paths_are_redacted_or_reported(tmp_path):
    assert (
        redact_paths("Cannot read '/home/ada/x.png', 1/2 of test/good/a") == "Cannot read '(path)', 1/2 of test/good/a"
    )
    Path("fit.json").write_text(json.dumps({"model": "m[table=/home/ada/t.csv]", "detector": "a/b/c"}))
    pq.write_table(pa.table({"path": ["/users/bo/0.png", "test/good/0.png", None]}), "records.parquet")
    assert find_personal_values(Warehouse(tmp_path)) == ["/home/ada/t.csv", "/users/bo/0.png"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fairad.FairadWarning")
@pytest.mark.parametrize("version", [1, 2])
def test_stored_warehouse_gives_the_same_results_as_its_bundle(version, tmp_path):
    archive = ArchivedWarehouse(version, tmp_path)
    result = fairad.bundle()
    assert result.verdict.passed, result.verdict.with_status("fail")
    assert result.sha256 == hashlib.sha256(Path("results.zip").read_bytes()).hexdigest()
    assert set(result.verdict.runs["run_id"].to_pylist()) == set(archive.run_ids.values())
    changes = {
        (key[0], status)
        for key, status in get_statuses(result.verdict).items() - get_statuses(fairad.validate()).items()
    }
    assert changes == {(check_id, "attested") for check_id in ("files_intact", "dataset_unchanged", "maps_recomputed")}
    expected_rows = archive.expected_results["views"]["summary"]
    query = f"SELECT {', '.join(f'summary.{column}' for column in expected_rows[0])} FROM summary ORDER BY ALL"
    assert fairad.sql(query, warehouse="results.zip").to_pylist() == expected_rows


@pytest.mark.slow
def test_cli_gives_the_same_paper_table_and_runs_nothing_from_the_bundle(bundle_file, capsys):
    arguments = ["compare", "--paper", "--format", "latex", "--warehouse"]
    app([*arguments, str(bundle_file.with_name("source"))], standalone_mode=False)
    expected_table = capsys.readouterr().out
    assert "tabular" in expected_table
    entries = {
        name: b"COPY (SELECT 1) TO 'executed.csv'" if name.endswith(".sql") else content
        for name, content in read_entries(bundle_file).items()
    }
    write_zip((entries | {"warehouse.duckdb": b"not a database"}).items())
    script = f"""
import sys
from fairad_cli.main import app
app({[*arguments, "edited.zip"]}, standalone_mode=False)
assert not app(["validate", "--deep", "--warehouse", "edited.zip"], standalone_mode=False)
assert not {{"torch", "tensorflow", "fairad.detectors.patchcore", "fairad.data.dataset"}} & set(sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert output.startswith(expected_table)
    assert "only attested" in output
    assert os.listdir() == ["edited.zip"]  # noqa: PTH208


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "check_id"),
    [
        (
            lambda run: run.execute_sql(
                "UPDATE scores SET score = 1e6 WHERE partition = 'test' AND NOT flagged AND score_alone IS NULL"
            ),
            "confusion_counts",
        ),
        (
            lambda run: run.execute_sql(
                "UPDATE scores SET score = 1e6 WHERE partition = 'test' AND flagged AND score_alone IS NULL "
                "AND path IN (SELECT path FROM split_manifest WHERE NOT is_anomaly)"
            ),
            "no_fallback",
        ),
        (
            lambda run: run.execute_sql(
                "UPDATE scores SET score = score * (1 + 1e-12) WHERE partition = 'validation' AND position = 0"
            ),
            "fit_identity",
        ),
        (
            lambda run: run.execute_sql(
                "UPDATE scores SET score = score * (1 + 1e-12) WHERE partition = 'test'", update_hash=False
            ),
            "files_intact",
        ),
        (lambda run: (run.run_directory / "pimo_curve.parquet").unlink(), "files_intact"),
    ],
)
def test_edit_in_bundle_fails_the_gate(bundle_file, current_format_archive, edit, check_id):
    directory = extract_tables(bundle_file, "extracted")
    run_id = current_format_archive.run_ids["patchcore"]
    edit(RunEditor(find_run_directory(directory, run_id)))
    assert get_statuses(fairad.validate(warehouse=repack_tables(bundle_file, directory)))[check_id, run_id] == "fail"


@pytest.mark.slow
def test_bundle_checks_class_split_intervals_without_deep(current_format_archive):
    run_directory = current_format_archive.copy_study("class_split", Path("fairad-results"))
    RunEditor(run_directory).execute_sql("UPDATE metrics SET ci_high = ci_high + 1e-4 WHERE metric = 'leakage'")
    assert fairad.validate().passed
    assert get_check_ids(fairad.bundle().verdict, "fail") == {"rates_follow"}


@pytest.mark.slow
def test_extracted_bundle_is_an_ordinary_warehouse_with_missing_files(bundle_file):
    directory = extract_tables(bundle_file, "extracted.zip")
    with zipfile.ZipFile(bundle_file) as archive:
        archive.extractall(directory)
    verdict = fairad.validate(warehouse=directory)
    assert get_check_ids(verdict, "fail") == {"files_intact"}
    assert get_check_ids(verdict, "attested") == set()


@pytest.mark.slow
def test_bundling_does_not_attest_a_missing_or_modified_map(current_format_archive):
    current_format_archive.copy_study("inspection", Path("fairad-results"))
    missing_map, modified_map = Path("fairad-results").glob("*/*/maps/test/00000.npy")
    content = modified_map.read_bytes()
    missing_map.unlink()
    modified_map.unlink()  # it is a hard link into the fixture
    modified_map.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert app(["bundle"], standalone_mode=False) == 1
    failures = fairad.validate(warehouse="results.zip").with_status("fail")
    assert [row["detail"].partition(" ")[0] for row in failures] == ["maps/test/00000.npy"] * 2


@pytest.mark.slow
def test_named_version_is_bundled_without_its_images(current_format_archive):
    run_directory = current_format_archive.copy_study("calibration", Path("fairad-results"))
    register_version(Warehouse(), "part", open_run(run_directory), files={"images/a.png": b"pixels"})
    verdict = fairad.bundle().verdict
    assert verdict.passed, verdict.with_status("fail")
    assert verdict.runs["model"].to_pylist() == ["part@1"]
    assert "version_intact" in get_check_ids(verdict, "attested")
    assert b"pixels" not in read_members("results.zip").values()
    assert fairad.validate("part", warehouse="results.zip").passed
