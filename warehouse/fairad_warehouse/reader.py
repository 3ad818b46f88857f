"""The only reader of stored fits and runs. It migrates older formats in memory, and never rewrites a file.

Other modules do not test the format version: they ask `StoredRun` for a named capability.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa
from pydantic import ValidationError

from fairad_schemas.digests import ID_LENGTH, compute_text_digest, to_canonical_json
from fairad_schemas.errors import InputError, RunError
from fairad_schemas.metadata import FORMAT_VERSION, FitMetadata, RunMetadata
from fairad_schemas.model_names import VersionMetadata, format_version_label
from fairad_schemas.profiles import Profile
from fairad_schemas.protocols import PROTOCOLS
from fairad_warehouse import migrations
from fairad_warehouse.files import (
    combine_file_hashes,
    create_file_record,
    is_hidden_or_system_file,
    list_files_recursively,
    read_parquet,
)

RUN_METADATA_FILE_NAME = "metadata.json"
FIT_METADATA_FILE_NAME = "fit.json"
MODEL_DIRECTORY_NAME = "model"

Tables = dict[str, pa.Table]


@dataclass(frozen=True)
class StoredArtifact[MetadataT: (FitMetadata, RunMetadata, VersionMetadata)]:
    """The directory of a fit, run or version. If `metadata` is None, `read_error` says why, and the gate fails."""

    artifact_type: ClassVar[str]
    metadata_file: ClassVar[str]
    profile_file: ClassVar[str]
    """The names differ, since an export has a fit and a run in one directory."""

    id: str
    directory: Path
    metadata: MetadataT | None = None
    identity_json: str | None = None
    """The identity as stored, before any migration. The id is its hash."""
    read_error: str | None = None
    is_misfiled: bool = False
    """Whether the directory's name disagrees with the id in its metadata."""

    def require_metadata(self) -> MetadataT:
        if self.metadata is None:
            raise RunError(f"The {self.artifact_type} {self.id} cannot be read: {self.read_error}")
        return self.metadata

    @property
    def has_valid_id(self) -> bool:
        return self.identity_json is not None and compute_text_digest(self.identity_json)[:ID_LENGTH] == self.id

    def verify_files(self, names: Iterable[str]) -> None:
        """Raise `RunError` if the identity, or one of the files in `names`, has changed since publication."""
        file_records = self.require_metadata().files
        if not self.has_valid_id:
            raise RunError(
                f"The identity of the {self.artifact_type} in {self.directory} was edited: "
                f"its hash no longer matches the id {self.id}."
            )
        for name in names:
            file = self.directory / name
            if not file.is_file() or create_file_record(file) != file_records.get(name):
                raise RunError(f"{file} is missing, or is not the file that the run published.")

    def is_intact(self) -> bool:
        try:
            self.verify_files(self.require_metadata().files)
        except RunError:
            return False
        return True

    def read_profile(self) -> Profile:
        """Return an empty profile if none was stored."""
        if self.profile_file not in self.require_metadata().files:
            return Profile()
        self.verify_files([self.profile_file])
        return Profile.model_validate_json((self.directory / self.profile_file).read_bytes())

    def _read_stored_table(self, name: str) -> pa.Table:
        return read_parquet(self.directory / f"{name}.parquet")


@dataclass(frozen=True)
class StoredFit(StoredArtifact[FitMetadata]):
    artifact_type = "fit"
    metadata_file = FIT_METADATA_FILE_NAME
    profile_file = "fit_profile.json"

    parent_run: StoredRun | None = None
    """The run that contains this fit, if the fit has no directory of its own."""

    def read_table(self, name: str) -> pa.Table:
        return self.parent_run.read_table(name) if self.parent_run else self._read_stored_table(name)

    def verify_model(self) -> None:
        """Raise `RunError` unless the model directory contains exactly the files that were frozen."""
        self.verify_files(self.list_required_files())
        file_records = self.require_metadata().files
        model_directory = self.directory / MODEL_DIRECTORY_NAME
        hashes = {}
        for name in list_files_recursively(model_directory):
            record = file_records.get(f"{MODEL_DIRECTORY_NAME}/{name}")
            # File managers add files such as `.DS_Store` to every directory that they show.
            if record or not any(map(is_hidden_or_system_file, name.split("/"))):
                hashes[name] = record.sha256 if record else ""
        if self.read_table("fits")["model_sha256"].to_pylist() != [combine_file_hashes(hashes)]:
            raise RunError(f"{model_directory} is not the model that was frozen.")

    def list_required_files(self) -> list[str]:
        """Return the files that an export or a prediction needs: the model, the tables and the profile."""
        files = self.require_metadata().files
        suffixes = (".parquet", self.profile_file)
        return [name for name in files if name.startswith(f"{MODEL_DIRECTORY_NAME}/") or name.endswith(suffixes)]


@dataclass(frozen=True)
class StoredRun(StoredArtifact[RunMetadata]):
    artifact_type = "run"
    metadata_file = RUN_METADATA_FILE_NAME
    profile_file = "run_profile.json"

    @property
    def _is_format_1(self) -> bool:
        return self.metadata is not None and self.metadata.format_version == 1

    @property
    def has_embedded_fit(self) -> bool:
        """Whether the run's fit, if it has one, is stored in the run's directory. See `get_embedded_fit`."""
        return self._is_format_1

    @property
    def has_reproducible_scores(self) -> bool:
        """Whether the current code reproduces the stored scores. The code of format 1 rounded differently."""
        return not self._is_format_1

    @property
    def has_oracle_metrics(self) -> bool:
        """Whether the run stores the metrics whose threshold is chosen on the test partition."""
        return not self._is_format_1

    @property
    def has_percentile_intervals(self) -> bool:
        """Whether the pixel and classification metrics have plain percentile bootstrap intervals.

        Otherwise they have small-sample intervals and Bayesian bootstrap intervals, respectively.
        """
        return self._is_format_1

    @property
    def has_unbounded_sort_buffer(self) -> bool:
        """Whether the pixel metrics sorted all pixels at once, which determines the levels of their resamples."""
        return self._is_format_1

    @property
    def parameters(self) -> dict[str, str]:
        """The protocol's parameters. One that was added after the run was stored has its default value."""
        identity = self.require_metadata().identity
        for protocol_class in PROTOCOLS:
            if protocol_class.study == identity.study:
                return protocol_class().to_parameters() | identity.parameters
        return dict(identity.parameters)

    def get_embedded_fit(self) -> StoredFit:
        fit_metadata = migrations.derive_fit_metadata(self.require_metadata())
        return StoredFit(self.id, self.directory, fit_metadata, self.identity_json, parent_run=self)

    def get_stored_schemas(self) -> dict[str, pa.Schema]:
        """Return the schema of each Parquet file that this run must have, by table name."""
        study = self.require_metadata().identity.study
        return _get_format_1_schemas(study) if self._is_format_1 else _get_current_schemas(study, include_fit=False)

    def migrate_tables(self, stored_tables: Tables) -> Tables:
        """Convert the complete set of stored tables to the current format."""
        metadata = self.require_metadata()
        tables = stored_tables
        if self._is_format_1:
            current_schemas = _get_current_schemas(metadata.identity.study, include_fit=True)
            tables = migrations.migrate_format_1_tables(stored_tables, metadata, current_schemas)
        added_parameters = sorted(self.parameters.items() - metadata.identity.parameters.items())
        if not added_parameters:
            return tables
        rows = [{"run_id": self.id, "name": name, "value": value} for name, value in added_parameters]
        added_rows = pa.Table.from_pylist(rows, tables["parameters"].schema)
        return tables | {"parameters": pa.concat_tables([tables["parameters"], added_rows])}

    def drop_outdated_tables(self, stored_tables: Tables) -> Tables:
        """Drop the tables whose schema has changed since. For an incomplete set, which cannot be migrated."""
        outdated_names = migrations.FORMAT_1_ALTERED_TABLES if self._is_format_1 else ()
        return {name: table for name, table in stored_tables.items() if name not in outdated_names}

    def read_table(self, name: str) -> pa.Table:
        """Return the table `name` in the current format."""
        if self._is_format_1 or name == "parameters":
            return self._migrated_tables[name]
        return self._read_stored_table(name)

    @cached_property
    def _migrated_tables(self) -> Tables:
        return self.migrate_tables({name: self._read_stored_table(name) for name in self.get_stored_schemas()})


@dataclass(frozen=True)
class StoredVersion(StoredArtifact[VersionMetadata]):
    """A model version. Its `id` is that of its run, or its label if neither copy of its metadata is readable."""

    artifact_type = "model version"
    metadata_file = "version.json"

    @property
    def has_valid_id(self) -> bool:
        return self.read_error is None


def open_version(directory: Path, registration_file: Path) -> StoredVersion:
    """Read both copies of a version's metadata. With one readable copy, the version can still be listed and retired."""
    copies = []
    read_error = None
    for file in (registration_file, directory / StoredVersion.metadata_file):
        # A crash can leave a complete directory without its registration.
        if file == registration_file and not file.exists():
            continue
        description = f"{file.parent.name}/{file.name}"
        try:
            metadata = VersionMetadata.model_validate(_read_metadata_json(file))
        except (OSError, ValueError) as error:
            read_error = _format_read_error(description, error)
            continue
        if (label := format_version_label(metadata.name, metadata.version)) == directory.name:
            copies.append(metadata)
        else:
            read_error = f"{description} describes {label}"
    if not copies:
        return StoredVersion(directory.name, directory, read_error=read_error)
    if copies[0] != copies[-1]:
        read_error = f"{directory.name}/{StoredVersion.metadata_file} differs from its registration"
    return StoredVersion(copies[0].run_id, directory, copies[0], read_error=read_error)


def open_run(directory: Path, is_exported: bool = False) -> StoredRun:
    """Read a run's metadata. `directory` must end in `PROTOCOL/RUN_ID`, unless `is_exported`."""
    try:
        document = _read_metadata_json(directory / RUN_METADATA_FILE_NAME)
        metadata = RunMetadata.model_validate(document)
        if metadata.format_version == 1:
            metadata = migrations.migrate_run_metadata(metadata)
    except (OSError, ValueError) as error:
        return StoredRun(directory.name, directory, read_error=_format_read_error(RUN_METADATA_FILE_NAME, error))
    actual_path = f"{directory.parent.name}/{directory.name}"
    expected_path = f"{metadata.identity.protocol}/{metadata.run_id}"
    if actual_path != expected_path and not is_exported:
        # Use the path as the id, so that a misfiled copy cannot be mistaken for the original.
        read_error = f"the directory {actual_path} contains the run {expected_path}"
        return StoredRun(actual_path, directory, read_error=read_error, is_misfiled=True)
    return StoredRun(metadata.run_id, directory, metadata, to_canonical_json(document["identity"]))


def open_fit(directory: Path, fit_id: str) -> StoredFit:
    """Read the metadata of the fit `fit_id` from `directory`."""
    try:
        document = _read_metadata_json(directory / FIT_METADATA_FILE_NAME)
        metadata = FitMetadata.model_validate(document)
    except (OSError, ValueError) as error:
        read_error = _format_read_error(f"{FIT_METADATA_FILE_NAME} of the fit {fit_id}", error)
        return StoredFit(fit_id, directory, read_error=read_error)
    if metadata.fit_id != fit_id:
        read_error = f"the directory of the fit {fit_id} contains the fit {metadata.fit_id}"
        return StoredFit(fit_id, directory, read_error=read_error, is_misfiled=True)
    return StoredFit(fit_id, directory, metadata, to_canonical_json(document["identity"]))


@cache
def _get_current_schemas(study: str, include_fit: bool) -> dict[str, pa.Schema]:
    # Lazy: the tables import Pandera, which `fairad sql` does not need.
    from fairad_schemas.tables import STUDY_TABLES, get_run_and_fit_tables

    models = get_run_and_fit_tables(study) if include_fit else STUDY_TABLES[study]
    return {model.get_table_name(): model.get_arrow_schema() for model in models}


@cache
def _get_format_1_schemas(study: str) -> dict[str, pa.Schema]:
    return migrations.get_format_1_schemas(_get_current_schemas(study, include_fit=True))


def _read_metadata_json(file: Path) -> Any:
    """Parse `file`. Raise `InputError` if its format is newer than this release supports."""
    document = json.loads(file.read_bytes())
    version = document.get("format_version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{file.parent} has format version {version}, and this fairad reads up to {FORMAT_VERSION}. Upgrade fairad."
        )
    return document


def _format_read_error(file_description: str, error: Exception) -> str:
    if isinstance(error, ValidationError):
        return f"{file_description} has missing or invalid fields ({error.title})"
    return f"{file_description} is missing or corrupt ({type(error).__name__})"
