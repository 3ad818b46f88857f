"""Copy what one warehouse lacks from another: verify it all in `staging`, then publish it by renames.

The order of publication keeps the warehouse valid after every step, so an interrupted merge can simply be repeated.
"""

import re
import shutil
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self

from fairad_schemas.digests import ID_LENGTH
from fairad_schemas.errors import FairadWarning, RunError
from fairad_schemas.metadata import Decision, FileRecord, RequestRecord
from fairad_warehouse.audits import get_contact_sheet_path, list_audit_files
from fairad_warehouse.deduplication import link_duplicate_model_files
from fairad_warehouse.files import (
    create_file_record,
    flush_to_disk,
    list_visible_entries,
    translate_write_errors,
    write_file_atomically,
    write_text_atomically,
)
from fairad_warehouse.inventory import Artifact, Inventory
from fairad_warehouse.merge_conflicts import list_pilots
from fairad_warehouse.reader import StoredFit, StoredRun, StoredVersion

_STAGING_DIRECTORY_NAME = "merge"
_QUOTED_ID_PATTERN = re.compile(f'"([0-9a-f]{{{ID_LENGTH}}})"')


@dataclass(frozen=True)
class MergePlan:
    """What `source` has and `destination` lacks."""

    source: Inventory
    destination: Inventory
    artifacts: list[Artifact]
    """In the order of publication."""
    audit_digests: list[str]
    decisions: list[Decision]
    requests: list[RequestRecord]

    @classmethod
    def from_inventories(cls, source: Inventory, destination: Inventory) -> Self:
        known_requests = set(destination.requests)
        known_decisions = set(destination.decisions)
        fits = [fit for fit_id, fit in source.fits.items() if fit_id not in destination.fits]
        artifacts = [*fits, *_sort_new_runs_and_versions(source, destination)]
        return cls(
            source,
            destination,
            [artifact for artifact in artifacts if _require_usable_metadata(source, artifact)],
            sorted(source.audits.keys() - destination.audits.keys()),
            [decision for decision in source.decisions if decision not in known_decisions],
            [request for request in source.requests if request not in known_requests],
        )

    def execute_merge(self) -> None:
        """The caller holds the destination's lock `model_versions`, which also excludes a second merge."""
        shutil.rmtree(self._staging_directory, ignore_errors=True)
        try:
            with translate_write_errors(self.destination.root):
                for artifact in self.artifacts:
                    self._stage_artifact(artifact)
                self._publish_records()
                for artifact in self.artifacts:
                    self._publish_artifact(artifact)
                self._publish_registrations()
        finally:
            shutil.rmtree(self._staging_directory, ignore_errors=True)

    @property
    def _staging_directory(self) -> Path:
        return self.destination.warehouse.staging_directory / _STAGING_DIRECTORY_NAME

    def _get_relative_path(self, artifact: Artifact) -> Path:
        return artifact.directory.relative_to(self.source.root)

    def _stage_artifact(self, artifact: Artifact) -> None:
        """Copy the recorded files. Those of a retired artifact may be pruned or corrupt, and then stay missing."""
        directory = self._staging_directory / self._get_relative_path(artifact)
        directory.mkdir(parents=True)
        metadata = artifact.require_metadata()
        for name, record in metadata.files.items():
            file = artifact.directory / name
            if not _copy_verified_file(file, directory / name, record):
                if not self.source.is_retired(artifact):
                    raise _create_corruption_error(artifact, f"{name} is missing or does not match its recorded hash")
                if file.exists():
                    warnings.warn(f"{file} is retired and corrupt, and is not copied.", FairadWarning, stacklevel=2)
        if isinstance(artifact, StoredVersion):  # only its registration may be readable
            write_text_atomically(directory / artifact.metadata_file, metadata.model_dump_json(indent=1) + "\n")
        else:
            _copy_file_atomically(artifact.directory / artifact.metadata_file, directory / artifact.metadata_file)
        if isinstance(artifact, StoredFit):
            staged_fits = [entry for entry in list_visible_entries(directory.parent) if entry != directory]
            link_duplicate_model_files(directory, [*self.destination.warehouse.list_fit_directories(), *staged_fits])

    def _publish_records(self) -> None:
        """These precede the runs, so that none is current while it is retired or superseded."""
        warehouse = self.destination.warehouse
        for audit_file in list_audit_files(self.source.warehouse):
            digest = audit_file.parent.name
            if digest in self.audit_digests:
                for file in filter(Path.exists, (get_contact_sheet_path(self.source.warehouse, digest), audit_file)):
                    _copy_file_atomically(file, warehouse.audits_directory / digest / file.name)
        for decision in self.decisions:
            warehouse.record_decision(decision)
        if self.requests:
            warehouse.request_log.import_requests(self.requests)

    def _publish_artifact(self, artifact: Artifact) -> None:
        relative_path = self._get_relative_path(artifact)
        directory = self.destination.root / relative_path
        directory.parent.mkdir(exist_ok=True)
        with self.destination.warehouse.create_lock(directory.name):
            if directory.exists():
                raise RunError(f"Another command has just written {directory}. Run the merge again.")
            (self._staging_directory / relative_path).rename(directory)
        flush_to_disk(directory.parent)

    def _publish_registrations(self) -> None:
        """Include the versions that an interrupted merge has left without one."""
        warehouse = self.destination.warehouse
        for label in self.source.versions:
            metadata_file = warehouse.versions_directory / label / StoredVersion.metadata_file
            registration_file = warehouse.registrations_directory / f"{label}.json"
            if metadata_file.exists() and not registration_file.exists():
                _copy_file_atomically(metadata_file, registration_file)


def _sort_new_runs_and_versions(source: Inventory, destination: Inventory) -> list[Artifact]:
    """Sort the last requested run first, so that none is current before its successor. Dependencies precede it."""
    request_times = {item.run_id: item.requested_at for item in source.requests if item.status in ("ran", "cached")}
    pending_runs = {run_id: run for run_id, run in source.runs.items() if run_id not in destination.runs}
    pending_versions = {label: item for label, item in source.versions.items() if label not in destination.versions}

    def get_request_time(run: StoredRun) -> datetime:
        return request_times.get(run.id) or (run.metadata.published_at if run.metadata else datetime.min)

    def visit_run(run_id: str) -> Iterator[Artifact]:
        if run := pending_runs.pop(run_id, None):
            referenced_ids = _QUOTED_ID_PATTERN.findall(run.identity_json or "")
            for referenced_id in (*referenced_ids, *(pilot_id for pilot_id, _ in list_pilots(run))):
                if not (run.metadata and referenced_id == run.metadata.identity.replaces):
                    yield from visit_run(referenced_id)
            yield run

    runs = sorted(pending_runs.values(), key=get_request_time, reverse=True)
    return [*(item for run in runs for item in visit_run(run.id)), *pending_versions.values()]


def _require_usable_metadata(source: Inventory, artifact: Artifact) -> bool:
    """Return False for a retired artifact whose metadata is corrupt, and raise `RunError` for any other."""
    if artifact.has_valid_id:
        return True
    if not source.is_retired(artifact):
        raise _create_corruption_error(artifact, artifact.read_error or "its identity was edited")
    if isinstance(artifact, StoredVersion) and artifact.metadata:  # omitting it would leave a gap in the numbers
        return True
    warnings.warn(f"{artifact.directory} is retired and corrupt, and is not copied.", FairadWarning, stacklevel=2)
    return False


def _copy_verified_file(source_file: Path, file: Path, record: FileRecord) -> bool:
    """Return whether `source_file` exists and matches `record`. The copy is hashed, so a bad transfer fails too."""
    if not source_file.is_file():
        return False
    file.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source_file, file)
    if create_file_record(file) != record:
        file.unlink()
        return False
    flush_to_disk(file)
    return True


def _copy_file_atomically(source_file: Path, file: Path) -> None:
    with write_file_atomically(file) as temporary_file:
        shutil.copyfile(source_file, temporary_file)


def _create_corruption_error(artifact: Artifact, cause: str) -> RunError:
    return RunError(
        f"Nothing was merged. The {artifact.artifact_type} in {artifact.directory} is corrupt: {cause}. "
        f"Restore it from a backup, run `fairad retire {artifact.id}` in that warehouse, or move the directory out."
    )
