"""Write a bundle. Tables are copied byte for byte, and the records that no hash covers lose their local paths."""

import io
import json
import tarfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fairad_warehouse.audits import list_audit_files
from fairad_warehouse.bundle import MANIFEST_FILE_NAME, TABLES_FILE_NAME, BundleManifest, is_table_file
from fairad_warehouse.bundle_privacy import redact_paths
from fairad_warehouse.catalog_tables import PUBLISHED_CONTEXT_KEYS
from fairad_warehouse.checks import SQL_DIRECTORY
from fairad_warehouse.files import create_file_record, list_files_recursively, list_visible_entries
from fairad_warehouse.model_registry import open_stored_versions
from fairad_warehouse.reader import StoredFit, StoredRun, StoredVersion
from fairad_warehouse.store import Warehouse

type _Artifact = StoredRun | StoredFit | StoredVersion

_README = """\
# A fairad bundle

    fairad validate --warehouse THIS_FILE.zip
    fairad compare --paper --warehouse THIS_FILE.zip
    fairad sql "FROM summary" --warehouse THIS_FILE.zip

`tables.tar.xz` has the Parquet tables and the metadata of every run and fit, and no image, anomaly map or weight.
`sql` has the gate's checks and views, for reading. fairad runs its own copies, never these.
"""


def write_bundle(warehouse: Warehouse, file: Path, fairad_version: str) -> None:
    """Write all runs of `warehouse` to `file`, including the retired ones. Equal warehouses give equal bytes."""
    request_log = _serialize_requests(warehouse)  # first, since a request is logged after its run is published
    artifacts = _list_artifacts(warehouse)
    tables = io.BytesIO()
    with tarfile.open(fileobj=tables, mode="w:xz") as tar_archive:
        for name, content in _iterate_members(warehouse, artifacts, request_log):
            member = tarfile.TarInfo(name)  # no owner and no time
            member.size = len(content)
            tar_archive.addfile(member, io.BytesIO(content))
    damaged_files = sorted((artifact.id, name) for artifact in artifacts for name in _find_damaged_files(artifact))
    manifest = BundleManifest(fairad_version=fairad_version, damaged_files=damaged_files)
    entries = {
        "README.md": _README.encode(),
        MANIFEST_FILE_NAME: manifest.model_dump_json(indent=1).encode(),
        TABLES_FILE_NAME: tables.getvalue(),
    }
    entries |= {f"sql/{name}": (SQL_DIRECTORY / name).read_bytes() for name in list_files_recursively(SQL_DIRECTORY)}
    with zipfile.ZipFile(file, "w") as zip_archive:
        for name, content in entries.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            zip_archive.writestr(entry, content, zipfile.ZIP_DEFLATED)


def _list_artifacts(warehouse: Warehouse) -> list[_Artifact]:
    """Keep those of one category adjacent, so that the rows that they share are within the compression window."""
    runs = warehouse.list_runs()
    fits = [warehouse.get_fit(directory.name) for directory in warehouse.list_fit_directories()]
    artifacts: list[StoredRun | StoredFit] = [*runs, *fits]
    artifacts.sort(key=lambda artifact: artifact.metadata.identity.category if artifact.metadata else "")
    return [*artifacts, *open_stored_versions(warehouse)]


def _iterate_members(
    warehouse: Warehouse, artifacts: Sequence[_Artifact], request_log: bytes
) -> Iterator[tuple[str, bytes]]:
    """Yield the path in the warehouse and the content of each bundled file."""
    for artifact in artifacts:
        directory = artifact.directory.relative_to(warehouse.root).as_posix()
        yield f"{directory}/{artifact.metadata_file}", _read_metadata_without_paths(artifact)
        for name in artifact.metadata.files if artifact.metadata else ():
            if is_table_file(name) and (artifact.directory / name).is_file():
                yield f"{directory}/{name}", (artifact.directory / name).read_bytes()
    decisions_and_registrations = [
        *list_visible_entries(warehouse.root / "decisions"),
        *list_visible_entries(warehouse.registrations_directory),
    ]
    for file in (*decisions_and_registrations, *list_audit_files(warehouse)):
        if file.suffix == ".json":
            yield file.relative_to(warehouse.root).as_posix(), file.read_bytes()
    yield "requests/requests.jsonl", request_log


def _read_metadata_without_paths(artifact: _Artifact) -> bytes:
    """Return no content for unreadable metadata, which fails the gate in the bundle as it does in the warehouse."""
    file = artifact.directory / artifact.metadata_file
    if artifact.metadata is None or not file.is_file():
        return b""
    if not isinstance(artifact, StoredRun):
        return file.read_bytes()
    document = json.loads(file.read_bytes())
    document["context"] = {key: value for key, value in document["context"].items() if key in PUBLISHED_CONTEXT_KEYS}
    return json.dumps(document, indent=1).encode()


def _serialize_requests(warehouse: Warehouse) -> bytes:
    requests = warehouse.request_log.read_requests()
    redacted_requests = (request.model_copy(update={"detail": redact_paths(request.detail)}) for request in requests)
    return "".join(f"{request.model_dump_json()}\n" for request in redacted_requests).encode()


def _find_damaged_files(artifact: _Artifact) -> Iterator[str]:
    """Hash the omitted files, since otherwise bundling would turn a missing or modified one into an attested one."""
    for name, record in artifact.metadata.files.items() if artifact.metadata else ():
        file = artifact.directory / name
        if not is_table_file(name) and not (file.is_file() and create_file_record(file) == record):
            yield name
