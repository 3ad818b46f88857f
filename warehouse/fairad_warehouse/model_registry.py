"""Named models. Each version is an immutable directory, `model_versions/NAME@N`, that refers to a run of its own.

A copy of its metadata is kept in `registrations`. Otherwise deleting the newest version would be a silent rollback.
The history is loaded as a whole, so a check that reads it needs the header `reads: other runs`.
"""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from fairad_schemas.errors import InputError, RunError
from fairad_schemas.metadata import get_utc_now
from fairad_schemas.model_names import (
    VersionMetadata,
    format_version_label,
    parse_model_reference,
    validate_model_name,
)
from fairad_warehouse.files import (
    create_directory_atomically,
    create_file_record,
    flush_to_disk,
    list_files_recursively,
    list_visible_entries,
    parse_parquet,
    write_parquet,
    write_text_atomically,
)
from fairad_warehouse.reader import StoredRun, StoredVersion, open_version

if TYPE_CHECKING:
    from fairad_warehouse.store import Warehouse


class RunAlreadyRegisteredError(RunError):
    """The run belongs to another version."""


@dataclass(frozen=True)
class VersionImage:
    """A row of `version_images`."""

    path: str
    pixel_sha256: str
    group_id: str
    role: Literal["calibration", "correction", "regression", "withheld"]
    score: float | None = None
    stored_file: str | None = None
    caught_before: bool | None = None


@dataclass(frozen=True)
class ModelVersion:
    """One version of a named model.

    Attributes:
        name: The model's name.
        version: Its number, from 1.
        run_id: The run that holds its threshold.
        fit_id: Its fit.
        created_at: When it was registered, in UTC.
        predecessor: The version that it updates, or None if it was fitted from scratch.
        directory: The directory of its tables and files.
    """

    name: str
    version: int
    run_id: str
    fit_id: str
    created_at: datetime
    predecessor: int | None
    directory: Path

    @property
    def label(self) -> str:
        """`NAME@N`."""
        return format_version_label(self.name, self.version)

    def is_retired(self, retired_ids: set[str]) -> bool:
        return not retired_ids.isdisjoint((self.run_id, self.fit_id))


def open_stored_versions(warehouse: Warehouse, name: str | None = None) -> list[StoredVersion]:
    """Return the versions of `name`, or of all names, in order. Include those that are missing or corrupt."""
    labels = {entry.name for entry in list_visible_entries(warehouse.versions_directory)}
    labels |= {file.stem for file in list_visible_entries(warehouse.registrations_directory)}
    keys = sorted({(key, number) for key, number in map(parse_model_reference, labels) if number})
    return [_open_version(warehouse, format_version_label(*key)) for key in keys if name in (None, key[0])]


def list_versions(warehouse: Warehouse, name: str | None = None) -> list[ModelVersion]:
    """Return the versions of `name`, or of all names, ordered by name and number. Include retired ones."""
    return [_build_version(stored) for stored in open_stored_versions(warehouse, name) if stored.metadata]


def find_version(warehouse: Warehouse, reference: str) -> ModelVersion | None:
    """Resolve `NAME@N`, or `NAME` to its newest version that is not retired. Return None if no model has that name."""
    name, number = parse_model_reference(reference)
    stored_versions = open_stored_versions(warehouse, name)
    if not stored_versions:
        return None
    if number:
        labels = [stored.directory.name for stored in stored_versions]
        if (label := format_version_label(name, number)) not in labels:
            raise InputError(f"The model {name} has no version {number}. Its newest is {labels[-1]}.")
        return _build_version(stored_versions[labels.index(label)])
    retired_ids = warehouse.get_retired_ids()
    for version in map(_build_version, reversed(stored_versions)):
        if not version.is_retired(retired_ids):
            return version
    raise RunError(f"Every version of the model {name} is retired. Create the next with `fairad fit --name {name}`.")


def find_version_by_run(warehouse: Warehouse, run_id: str) -> ModelVersion | None:
    return next((version for version in list_versions(warehouse) if version.run_id == run_id), None)


def list_usable_versions(warehouse: Warehouse, name: str) -> list[ModelVersion]:
    """Return the versions of `name` that are not retired. The last is the active one."""
    retired_ids = warehouse.get_retired_ids()
    return [version for version in list_versions(warehouse, name) if not version.is_retired(retired_ids)]


def list_reserved_run_ids(warehouse: Warehouse, name: str) -> frozenset[str]:
    """Return the runs of all versions but the active one of `name`, so that repeating its fit adds no version."""
    active_versions = list_usable_versions(warehouse, name)[-1:]
    return frozenset(version.run_id for version in list_versions(warehouse) if version not in active_versions)


def verify_version(warehouse: Warehouse, version: ModelVersion) -> StoredVersion:
    """Raise `RunError` if the metadata or the tables of `version` have changed since it was registered."""
    stored = _open_version(warehouse, version.label)
    if stored.read_error:
        raise RunError(f"{version.label} is corrupt: {stored.read_error}. Restore {version.directory}, or retire it.")
    stored.verify_files(name for name in stored.require_metadata().files if name.endswith(".parquet"))
    return stored


def read_version_images(warehouse: Warehouse, version: ModelVersion) -> list[VersionImage]:
    """Return the rows of `version_images`, after verifying their hash. A version from `fit` has none."""
    verify_version(warehouse, version)
    table = parse_parquet((version.directory / "version_images.parquet").read_bytes())
    return [VersionImage(**row) for row in table.drop_columns(["run_id", "name", "version"]).to_pylist()]


def require_available_name(warehouse: Warehouse, name: str) -> str:
    """Return the validated `name`. Reject one that a case-insensitive file system would confuse with another."""
    name = validate_model_name(name)
    for version in list_versions(warehouse):
        if version.name != name and version.name.casefold() == name.casefold():
            raise InputError(
                f"The name {name} differs only in case from the model {version.name}. "
                f"Pass --name {version.name}, or another name."
            )
    return name


def register_version(
    warehouse: Warehouse,
    name: str,
    run: StoredRun,
    predecessor: int | None = None,
    images: Sequence[VersionImage] = (),
    files: Mapping[str, Path | bytes] | None = None,
) -> ModelVersion:
    """Publish `run` as the next version of `name`, atomically.

    Args:
        warehouse: The warehouse that contains `run`.
        name: The model's name.
        run: A run with a fit and a threshold. `RunContext.reserved_run_ids` creates one that has no version yet.
        predecessor: The version that `run` updates.
        images: The rows of `version_images`.
        files: The source or the content of further files, by their path in the version's directory.

    Returns:
        The new version, or the existing one if `run` is registered with this name and predecessor.

    Raises:
        RunAlreadyRegisteredError: If `run` belongs to another version.
    """
    fit_id = run.require_metadata().identity.fit_id
    if fit_id is None:
        raise InputError(f"Run {run.id} has no fit, so it cannot be a version of {name}.")
    with warehouse.create_lock("model_versions"):
        name = require_available_name(warehouse, name)
        if existing := find_version_by_run(warehouse, run.id):
            if (existing.name, existing.predecessor) != (name, predecessor):
                raise RunAlreadyRegisteredError(f"Run {run.id} is {existing.label} already. Run the command again.")
            return existing
        numbers = (parse_model_reference(stored.directory.name)[1] for stored in open_stored_versions(warehouse, name))
        number = max(filter(None, numbers), default=0) + 1
        directory = warehouse.versions_directory / format_version_label(name, number)
        version = ModelVersion(name, number, run.id, fit_id, get_utc_now(), predecessor, directory)
        with create_directory_atomically(directory) as staging_directory:
            metadata_json = _write_version(staging_directory, version, images, files or {})
        write_text_atomically(_get_registration_path(warehouse, version.label), metadata_json)
    return version


def _write_version(
    directory: Path, version: ModelVersion, images: Sequence[VersionImage], files: Mapping[str, Path | bytes]
) -> str:
    """Write the tables, files and metadata of `version` to `directory`, and return the metadata as JSON."""
    # Lazy: the tables import Pandera, which resolving a name does not need.
    from fairad_schemas.tables.history import ModelVersions, VersionImages

    key = {"name": version.name, "version": version.version}
    fields = key | {"fit_id": version.fit_id, "predecessor": version.predecessor}
    rows_by_model = {
        ModelVersions: [fields | {"created_at": version.created_at}],
        VersionImages: [key | vars(image) for image in images],
    }
    for model, rows in rows_by_model.items():
        write_parquet(directory / model.get_file_name(), model.build_validated_table(version.run_id, rows))
    for file_name, source in files.items():
        file = directory / file_name
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, bytes):
            file.write_bytes(source)
        else:
            shutil.copyfile(source, file)
    records = {name: create_file_record(directory / name) for name in list_files_recursively(directory)}
    metadata = VersionMetadata.model_validate(
        fields | {"run_id": version.run_id, "published_at": version.created_at, "files": records}
    )
    metadata_json = metadata.model_dump_json(indent=1) + "\n"
    (directory / StoredVersion.metadata_file).write_text(metadata_json, encoding="utf-8")
    for file_name in (*records, StoredVersion.metadata_file):
        flush_to_disk(directory / file_name)
    return metadata_json


def _get_registration_path(warehouse: Warehouse, label: str) -> Path:
    return warehouse.registrations_directory / f"{label}.json"


def _open_version(warehouse: Warehouse, label: str) -> StoredVersion:
    return open_version(warehouse.versions_directory / label, _get_registration_path(warehouse, label))


def _build_version(stored: StoredVersion) -> ModelVersion:
    metadata = stored.require_metadata()
    return ModelVersion(
        metadata.name,
        metadata.version,
        metadata.run_id,
        metadata.fit_id,
        metadata.published_at,
        metadata.predecessor,
        stored.directory,
    )
