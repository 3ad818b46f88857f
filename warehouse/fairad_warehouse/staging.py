"""Staging transactions for fits and runs: completed stages survive a crash, and one rename publishes the result."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from fairad_schemas import tables
from fairad_schemas.digests import to_canonical_json
from fairad_schemas.identity import FitIdentity, FrozenRecord, RunIdentity
from fairad_schemas.metadata import ArtifactMetadata, FileRecord, FitMetadata, RunMetadata, get_utc_now
from fairad_schemas.profiles import Profile
from fairad_warehouse.deduplication import link_duplicate_model_files
from fairad_warehouse.files import (
    create_file_record,
    flush_to_disk,
    list_files_recursively,
    write_parquet,
    write_text_atomically,
)
from fairad_warehouse.reader import FIT_METADATA_FILE_NAME, RUN_METADATA_FILE_NAME
from fairad_warehouse.store import Warehouse

DRAFT_DIRECTORY_NAME = "draft"
JOURNAL_FILE_NAME = "journal.json"


class StageCost(FrozenRecord):
    stage: str
    started_at: datetime
    seconds: float
    peak_memory_bytes: int


class _CompletedStage(FrozenRecord):
    """An entry of the journal."""

    cost: StageCost
    files: dict[str, FileRecord]
    result: Any


_JOURNAL_ADAPTER = TypeAdapter(list[_CompletedStage])


class StagingTransaction:
    """Builds a fit or a run in the staging directory, resuming from the journal of an earlier attempt."""

    def __init__(self, warehouse: Warehouse, identity: FitIdentity | RunIdentity) -> None:
        self.id = identity.id
        self.directory = warehouse.staging_directory / self.id / DRAFT_DIRECTORY_NAME
        self.get_peak_memory: Callable[[], int] = _get_resident_memory
        self._destination = warehouse.get_artifact_directory(identity)
        self._journal_file = self.directory.with_name(JOURNAL_FILE_NAME)
        self._completed_stages = self._load_intact_stages()
        self.directory.mkdir(parents=True, exist_ok=True)
        self._remove_untracked_entries(self.directory)

    @property
    def files(self) -> dict[str, FileRecord]:
        """The files of the completed stages, by relative path."""
        return {name: record for stage in self._completed_stages for name, record in stage.files.items()}

    @property
    def stage_costs(self) -> list[StageCost]:
        return [stage.cost for stage in self._completed_stages]

    def run_stage[T](self, name: str, action: Callable[[], T], result_type: type[T] | None = None) -> T:
        """Return the result of `action`, from the journal if an earlier attempt completed the stage `name`.

        The result must be an instance of `result_type`, or plain JSON data if that is None.
        """
        result_adapter: TypeAdapter[T] = TypeAdapter(result_type or Any)
        for stage in self._completed_stages:
            if stage.cost.stage == name:
                return result_adapter.validate_python(stage.result)
        started_at = get_utc_now()
        start_time = time.perf_counter()
        result = action()
        seconds = time.perf_counter() - start_time
        cost = StageCost(stage=name, started_at=started_at, seconds=seconds, peak_memory_bytes=self.get_peak_memory())
        serialized_result = result_adapter.dump_python(result, mode="json")
        new_files = self._record_new_files()
        self._completed_stages.append(_CompletedStage(cost=cost, files=new_files, result=serialized_result))
        write_text_atomically(self._journal_file, _JOURNAL_ADAPTER.dump_json(self._completed_stages).decode())
        return result

    def write_table(self, table: type[tables.base.Table], rows: tables.base.Rows | pa.Table) -> None:
        write_parquet(self.directory / table.get_file_name(), table.build_validated_table(self.id, rows))

    def reset_stages(self) -> None:
        """Discard all completed stages and their files."""
        self._journal_file.unlink(missing_ok=True)
        self._completed_stages = []
        self._remove_untracked_entries(self.directory)

    def remove_staging_directory(self) -> None:
        shutil.rmtree(self.directory.parent)

    def _load_intact_stages(self) -> list[_CompletedStage]:
        """Return the journal up to the first stage that has a missing or modified file."""
        stages = _read_journal(self._journal_file) or []
        for index, stage in enumerate(stages):
            for name, record in stage.files.items():
                file = self.directory / name
                if not file.is_file() or create_file_record(file) != record:
                    return stages[:index]
        return stages

    def _remove_untracked_entries(self, directory: Path) -> None:
        """Remove the files and symlinks that belong to no completed stage, and then the empty directories."""
        tracked_files = self.files
        for entry in directory.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                self._remove_untracked_entries(entry)
                if not any(entry.iterdir()):
                    entry.rmdir()
            elif entry.relative_to(self.directory).as_posix() not in tracked_files:
                entry.unlink()

    def _record_new_files(self) -> dict[str, FileRecord]:
        """Flush and hash the files that belong to no completed stage."""
        names = sorted(set(list_files_recursively(self.directory)) - set(self.files))
        for name in names:
            flush_to_disk(self.directory / name)
        return {name: create_file_record(self.directory / name) for name in names}

    def _finalize_files(self, required_tables: Sequence[type[tables.base.Table]]) -> dict[str, FileRecord]:
        """Write each missing table as an empty one, and return the records of all files."""
        for table in required_tables:
            if not (self.directory / table.get_file_name()).exists():
                self.write_table(table, [])
        file_records = self.files | self._record_new_files()
        return dict(sorted(file_records.items()))

    def _publish_directory(self, metadata_file_name: str, metadata: ArtifactMetadata) -> None:
        write_text_atomically(self.directory / metadata_file_name, metadata.model_dump_json(indent=1) + "\n")
        self._destination.parent.mkdir(exist_ok=True)
        self.directory.rename(self._destination)
        flush_to_disk(self._destination.parent)
        self.remove_staging_directory()


class FitTransaction(StagingTransaction):
    def __init__(self, warehouse: Warehouse, identity: FitIdentity) -> None:
        super().__init__(warehouse, identity)
        self.identity = identity

    def publish_fit(self, **fit_columns: Any) -> None:
        """Publish the fit. `fit_columns` are the columns of `fits` that its identity does not have."""
        identity_columns = self.identity.model_dump(include=set(tables.fit.Fits.get_arrow_schema().names))
        self.write_table(tables.fit.Fits, [identity_columns | fit_columns])
        files = self._finalize_files(tables.fit.FIT_TABLES)
        link_duplicate_model_files(self.directory, self._destination.parent.glob("[!.]*"))
        metadata = FitMetadata(fit_id=self.id, published_at=get_utc_now(), identity=self.identity, files=files)
        self._publish_directory(FIT_METADATA_FILE_NAME, metadata)


class RunTransaction(StagingTransaction):
    def __init__(self, warehouse: Warehouse, identity: RunIdentity) -> None:
        super().__init__(warehouse, identity)
        self.identity = identity

    def publish_run(
        self, dataset: str, context: dict[str, Any], fit_costs: Sequence[StageCost] = (), **run_columns: Any
    ) -> None:
        """Publish the run. `run_columns` are the columns of `runs` that neither its identity nor its evidence has."""
        identity = self.identity
        column_names = tables.common.Runs.get_arrow_schema().names
        identity_fields = identity.evidence | dict(identity)
        run_row = {name: value for name, value in identity_fields.items() if name in column_names}
        run_row |= {"dataset": dataset, "settings": to_canonical_json(identity.settings)}
        self.write_table(tables.common.Runs, [run_row | run_columns])
        self.write_table(
            tables.common.Parameters, [{"name": name, "value": value} for name, value in identity.parameters.items()]
        )
        costs = sorted([*fit_costs, *self.stage_costs], key=lambda cost: cost.started_at)
        self.write_table(tables.common.Stages, [{"position": index, **dict(cost)} for index, cost in enumerate(costs)])
        files = self._finalize_files(tables.STUDY_TABLES[identity.study])
        metadata = RunMetadata(
            run_id=self.id, published_at=get_utc_now(), identity=identity, context=context, files=files
        )
        self._publish_directory(RUN_METADATA_FILE_NAME, metadata)


@contextmanager
def open_fit_transaction(warehouse: Warehouse, identity: FitIdentity) -> Iterator[FitTransaction | None]:
    """Lock the fit's id and yield its transaction, or None if the fit is already published."""
    with warehouse.create_lock(identity.id):
        yield None if warehouse.contains_artifact(identity) else FitTransaction(warehouse, identity)


@contextmanager
def open_run_transaction(warehouse: Warehouse, identity: RunIdentity) -> Iterator[RunTransaction | None]:
    """Lock the run's id and yield its transaction, or None if the run is already published."""
    with warehouse.create_lock(identity.id):
        yield None if warehouse.contains_artifact(identity) else RunTransaction(warehouse, identity)


def write_profile(file: Path, profile: Profile) -> None:
    """Write nothing for an empty profile."""
    if profile != Profile():
        write_text_atomically(file, profile.model_dump_json(indent=1) + "\n")


def read_journaled_files(journal_file: Path) -> dict[str, FileRecord] | None:
    """Return the files of all completed stages, or None if `journal_file` is missing or is not a journal."""
    stages = _read_journal(journal_file)
    return None if stages is None else {name: record for stage in stages for name, record in stage.files.items()}


def _read_journal(journal_file: Path) -> list[_CompletedStage] | None:
    try:
        return _JOURNAL_ADAPTER.validate_json(journal_file.read_bytes())
    except FileNotFoundError, ValidationError:
        return None


def _get_resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)
