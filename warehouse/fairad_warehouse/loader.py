"""Load the Parquet files of fits and runs into Arrow tables. Load errors become rows, which SQL checks evaluate."""

import hashlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from fairad_schemas.profiles import Profile
from fairad_schemas.tables import STUDY_TABLES, get_run_and_fit_tables
from fairad_schemas.tables.base import Table
from fairad_schemas.tables.fit import FIT_TABLES
from fairad_schemas.tables.history import HISTORY_TABLES
from fairad_schemas.tables.inspection import PixelScores, Resamples
from fairad_warehouse.files import compute_file_sha256, parse_parquet
from fairad_warehouse.interval_upgrade import upgrade_intervals
from fairad_warehouse.reader import StoredFit, StoredRun, StoredVersion, Tables
from fairad_warehouse.recompute import recompute_statistics

LoadErrorType = Literal["unreadable", "foreign", "schema"]

_STRING = pa.string()
_INT = pa.int64()
_FLOAT = pa.float64()
_STORED_FILES_SCHEMA = pa.schema(
    {
        "owner_id": _STRING,
        "file": _STRING,
        "bytes": _INT,
        "sha256": _STRING,
        "found_bytes": _INT,
        "found_sha256": _STRING,
    }
)
_STORED_PROBLEMS_SCHEMA = pa.schema(dict.fromkeys(("owner_id", "file", "kind", "problem"), _STRING))
_FIT_IDENTITIES_SCHEMA = pa.schema(dict.fromkeys(("fit_id", "identity"), _STRING))
_PROFILES_SCHEMA = pa.schema(dict.fromkeys(("owner_id", "profile"), _STRING))
_RECOMPUTED_SCHEMA = pa.schema(
    {
        "run_id": _STRING,
        "topic": pa.list_(_STRING),
        "metric": _STRING,
        "replicates": pa.list_(_FLOAT),
        "problem": _STRING,
        "value": _FLOAT,
        "ci_low": _FLOAT,
        "ci_high": _FLOAT,
    }
)
_DEEP_SCHEMAS = {
    "deep_runs": pa.schema(
        {
            "run_id": _STRING,
            "problem": _STRING,
            "dataset_present": pa.bool_(),
            "aupimo_engine": _STRING,
            "pixel_threshold": _FLOAT,
            "reached_fpr_lower": _FLOAT,
            "reached_fpr_upper": _FLOAT,
            "curve_fpr": pa.list_(_FLOAT),
            "curve_tpr": pa.list_(_FLOAT),
        }
    ),
    "deep_resamples": Resamples.get_arrow_schema(),
    "deep_pixel_scores": PixelScores.get_arrow_schema().append(pa.field("aupimo", _FLOAT)),
    "deep_dataset_images": pa.schema(
        dict.fromkeys(("run_id", "path", "content_sha256", "mask_sha256"), _STRING) | {"is_anomaly": pa.bool_()}
    ),
}
"""The tables that `validate --deep` recomputes from the maps and the dataset. They are otherwise empty."""


class _LoadError(NamedTuple):
    """A row of `stored_problems`."""

    owner_id: str
    file: str
    error_type: LoadErrorType
    message: str


@dataclass
class _LoadedArtifact:
    """The tables, file hashes and load errors of one fit, run or model version."""

    artifact: StoredFit | StoredRun | StoredVersion
    tables: Tables = field(default_factory=dict)
    file_hashes: dict[str, str] = field(default_factory=dict)
    errors: list[_LoadError] = field(default_factory=list)
    profile_json: str | None = None

    def add_error(self, file_name: str, error_type: LoadErrorType, message: str) -> None:
        self.errors.append(_LoadError(self.artifact.id, file_name, error_type, message))


def load_artifact_tables(
    runs: Sequence[StoredRun],
    fits: Sequence[StoredFit],
    studies: Collection[str],
    recomputed_rows: Mapping[str, list[dict[str, Any]]],
) -> Tables:
    """Concatenate each table of `studies` over `runs` and `fits`, and add the tables that describe their files."""
    run_ids = {run.id for run in runs}
    deep_run_ids = {row["run_id"] for row in recomputed_rows.get("deep_runs", [])}
    deep_fit_ids = {run.metadata.identity.fit_id for run in runs if run.metadata and run.id in deep_run_ids}
    deep_ids = deep_run_ids | deep_fit_ids
    # Sequentially: with so many small files, threads would only contend for the GIL.
    loaded_artifacts = [*map(_load_artifact, runs), *map(_load_artifact, fits)]
    file_rows = [
        row
        for loaded in loaded_artifacts
        for row in _iterate_file_rows(loaded, hash_all_files=loaded.artifact.id in deep_ids)
    ]
    statistic_rows = _recompute_all_statistics(loaded_artifacts, deep_run_ids)

    models = dict.fromkeys(model for study in sorted(studies) for model in get_run_and_fit_tables(study))
    tables = {model.get_table_name(): _concatenate_and_validate(model, loaded_artifacts) for model in models}
    for name, schema in _DEEP_SCHEMAS.items():
        deep_rows = [row for row in recomputed_rows.get(name, []) if row["run_id"] in run_ids]
        tables[name] = pa.Table.from_pylist(deep_rows, schema)
    errors = [error for loaded in loaded_artifacts for error in loaded.errors]
    profile_rows = [(loaded.artifact.id, loaded.profile_json) for loaded in loaded_artifacts if loaded.profile_json]
    return tables | {
        "recomputed": pa.Table.from_pylist(statistic_rows, _RECOMPUTED_SCHEMA),
        "fit_identities": _build_table([(fit.id, fit.identity_json) for fit in fits], _FIT_IDENTITIES_SCHEMA),
        "stored_profiles": _build_table(profile_rows, _PROFILES_SCHEMA),
        "stored_files": _build_table(file_rows, _STORED_FILES_SCHEMA),
        "stored_problems": _build_table(errors, _STORED_PROBLEMS_SCHEMA),
    }


def load_history_tables(versions: Sequence[StoredVersion], deep_run_ids: Collection[str]) -> Tables:
    """Concatenate the tables of `versions`, and add those that describe their metadata and their files."""
    loaded_versions = [_load_version(version) for version in versions]
    tables = {model.get_table_name(): _concatenate_and_validate(model, loaded_versions) for model in HISTORY_TABLES}
    registration_rows = [
        dict(version.metadata) | {"created_at": version.metadata.published_at}
        for version in versions
        if version.metadata
    ]
    file_rows = [
        row
        for loaded in loaded_versions
        for row in _iterate_file_rows(loaded, hash_all_files=loaded.artifact.id in deep_run_ids)
    ]
    errors = [error for loaded in loaded_versions for error in loaded.errors]
    return tables | {
        "registrations": pa.Table.from_pylist(registration_rows, tables["model_versions"].schema),
        "version_files": _build_table(file_rows, _STORED_FILES_SCHEMA),
        "version_problems": _build_table(errors, _STORED_PROBLEMS_SCHEMA),
    }


def _load_version(version: StoredVersion) -> _LoadedArtifact:
    loaded = _LoadedArtifact(version)
    if version.read_error:
        loaded.add_error(version.metadata_file, "unreadable", version.read_error)
    if version.metadata:
        for model in HISTORY_TABLES:
            _load_table(loaded, model.get_table_name(), model.get_arrow_schema())
    return loaded


def _load_artifact(artifact: StoredFit | StoredRun) -> _LoadedArtifact:
    loaded = _LoadedArtifact(artifact)
    if artifact.metadata is None:
        error_type: LoadErrorType = "foreign" if artifact.is_misfiled else "unreadable"
        loaded.add_error(artifact.metadata_file, error_type, str(artifact.read_error))
    elif isinstance(artifact, StoredFit):
        for model in FIT_TABLES:
            _load_table(loaded, model.get_table_name(), model.get_arrow_schema())
    elif artifact.metadata.identity.study not in STUDY_TABLES:
        message = f"the run has the unknown study {artifact.metadata.identity.study!r}"
        loaded.add_error(artifact.metadata_file, "foreign", message)
    else:
        for name, schema in artifact.get_stored_schemas().items():
            _load_table(loaded, name, schema)
        if loaded.errors:
            loaded.tables = artifact.drop_outdated_tables(loaded.tables)
        else:
            loaded.tables = artifact.migrate_tables(loaded.tables)
    if artifact.metadata and artifact.profile_file in artifact.metadata.files:
        _load_profile(loaded)
    return loaded


def _load_profile(loaded: _LoadedArtifact) -> None:
    file_name = loaded.artifact.profile_file
    try:
        content = (loaded.artifact.directory / file_name).read_bytes()
        loaded.file_hashes[file_name] = hashlib.sha256(content).hexdigest()
        loaded.profile_json = Profile.model_validate_json(content).model_dump_json()
    except OSError, ValueError:
        loaded.add_error(file_name, "schema", f"{file_name} is missing or corrupt")


def _load_table(loaded: _LoadedArtifact, name: str, expected_schema: pa.Schema) -> None:
    """Add either the table `name` or a load error to `loaded`."""
    artifact = loaded.artifact
    file_name = f"{name}.parquet"
    try:
        content = (artifact.directory / file_name).read_bytes()
        loaded.file_hashes[file_name] = hashlib.sha256(content).hexdigest()
        table = parse_parquet(content)
        table.validate(full=True)
    except FileNotFoundError:
        loaded.add_error(file_name, "unreadable", f"{file_name} is missing")
        return
    except OSError, ValueError, pa.ArrowException:
        loaded.add_error(file_name, "unreadable", f"{file_name} is not readable Parquet")
        return

    if not table.schema.equals(expected_schema):
        columns = ", ".join(_list_mismatched_columns(table.schema, expected_schema))
        message = f"{file_name} has extra, missing, moved or retyped columns: {columns}"
        loaded.add_error(file_name, "unreadable", message)
    elif file_name not in artifact.require_metadata().files:
        loaded.add_error(file_name, "unreadable", f"{file_name} has no recorded hash")
    elif foreign_ids := set(table[0].unique().to_pylist()) - {artifact.id}:
        message = f"{file_name} contains rows of {artifact.artifact_type} {foreign_ids.pop()}"
        loaded.add_error(file_name, "foreign", message)
    else:
        loaded.tables[name] = table


def _list_mismatched_columns(actual_schema: pa.Schema, expected_schema: pa.Schema) -> list[str]:
    actual_types = {column.name: column.type for column in actual_schema}
    expected_types = {column.name: column.type for column in expected_schema}
    return sorted(name for name in actual_types | expected_types if actual_types.get(name) != expected_types.get(name))


def _iterate_file_rows(loaded: _LoadedArtifact, hash_all_files: bool) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of `stored_files`: the recorded and the actual size and hash of each file."""
    artifact = loaded.artifact
    if artifact.metadata is None:
        return
    directory = str(artifact.directory)
    for name, record in artifact.metadata.files.items():
        try:
            actual_size = os.stat(f"{directory}/{name}").st_size  # noqa: PTH116 (pathlib is slow for thousands of maps)
            actual_hash = loaded.file_hashes.get(name)
            if actual_hash is None and hash_all_files:
                actual_hash = compute_file_sha256(artifact.directory / name)
        except OSError, ValueError:
            actual_size = None
            actual_hash = None
        yield artifact.id, name, record.bytes, record.sha256, actual_size, actual_hash


def _recompute_all_statistics(
    loaded_artifacts: Sequence[_LoadedArtifact], deep_run_ids: Collection[str]
) -> list[dict[str, Any]]:
    """Return the rows of `recomputed`, and upgrade the legacy intervals in the tables of `loaded_artifacts`."""
    runs_and_tables = [
        (loaded.artifact, loaded.tables)
        for loaded in loaded_artifacts
        if isinstance(loaded.artifact, StoredRun) and not loaded.errors
    ]
    # Runs on the same dataset share their resamples, so keep them adjacent.
    runs_and_tables.sort(key=lambda pair: pair[0].require_metadata().identity.dataset_version)
    rows = []
    for run, tables in runs_and_tables:
        # The resamples of a class split take seconds, so only `--deep` recomputes them.
        if run.require_metadata().identity.study != "class_split" or run.id in deep_run_ids:
            run_rows = recompute_statistics(run, tables)
            tables.update(upgrade_intervals(tables, run_rows))
            rows += run_rows
    return rows


def _concatenate_and_validate(model: type[Table], loaded_artifacts: Sequence[_LoadedArtifact]) -> pa.Table:
    """Move the table of `model` out of each artifact into one table. Add an error where it violates the schema."""
    name = model.get_table_name()
    owners = [loaded for loaded in loaded_artifacts if name in loaded.tables]
    if not owners:
        return model.get_arrow_schema().empty_table()
    tables = [owner.tables.pop(name) for owner in owners]
    chunked_table = pa.concat_tables(tables)
    # Small chunks are slow to scan, but the chunks of a list column are large enough already, and slow to copy.
    columns = [column if pa.types.is_list(column.type) else column.combine_chunks() for column in chunked_table]
    combined_table = pa.table(columns, schema=chunked_table.schema)
    # Pandera's cost is per call, so validate individual artifacts only to locate an error.
    if len(combined_table) and model.get_schema_error(combined_table):
        file_name = model.get_file_name()
        for owner, table in zip(owners, tables, strict=True):
            if schema_error := model.get_schema_error(table):
                owner.add_error(file_name, "schema", f"{file_name} violates its schema: {schema_error}")
    return combined_table


def _build_table(rows: Sequence[tuple[Any, ...]], schema: pa.Schema) -> pa.Table:
    if not rows:
        return schema.empty_table()
    return pa.table([list(column) for column in zip(*rows, strict=True)], schema=schema)
