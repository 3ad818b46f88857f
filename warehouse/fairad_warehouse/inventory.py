"""The fits, runs, versions and records of one warehouse, read once for a merge. Nothing here writes."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from fairad_schemas.audits import CategoryAudit
from fairad_schemas.errors import InputError
from fairad_schemas.metadata import Decision, RequestRecord
from fairad_warehouse.audits import list_audit_files, load_audit
from fairad_warehouse.files import list_visible_entries
from fairad_warehouse.model_registry import open_stored_versions
from fairad_warehouse.reader import StoredFit, StoredRun, StoredVersion
from fairad_warehouse.store import Warehouse

type Artifact = StoredFit | StoredRun | StoredVersion


@dataclass(frozen=True)
class Inventory:
    """Each dictionary is keyed by directory name: an id, a version's label, or an audit's digest."""

    warehouse: Warehouse
    requests: list[RequestRecord]
    decisions: list[Decision]
    retired_ids: set[str]
    versions: dict[str, StoredVersion]
    runs: dict[str, StoredRun]
    fits: dict[str, StoredFit]
    audits: dict[str, CategoryAudit]

    @classmethod
    def from_warehouse(cls, warehouse: Warehouse) -> Self:
        """Read each artifact before those that it refers to, so that a running command leaves no dangling reference."""
        audit_digests = [file.parent.name for file in list_audit_files(warehouse)]
        return cls(
            warehouse,
            warehouse.request_log.read_requests(),
            warehouse.read_decisions(),
            warehouse.get_retired_ids(),
            {version.directory.name: version for version in open_stored_versions(warehouse)},
            {run.id: run for run in warehouse.list_runs()},
            {directory.name: warehouse.get_fit(directory.name) for directory in warehouse.list_fit_directories()},
            {digest: audit for digest in audit_digests if (audit := load_audit(warehouse, digest))},
        )

    @property
    def root(self) -> Path:
        return self.warehouse.root

    @cached_property
    def live_runs(self) -> dict[str, StoredRun]:
        """The runs that are not retired."""
        return {run_id: run for run_id, run in self.runs.items() if run_id not in self.retired_ids}

    def is_retired(self, artifact: Artifact) -> bool:
        """A retired fit does not count while a run that is not retired uses it."""
        if artifact.id not in self.retired_ids:
            return False
        return not isinstance(artifact, StoredFit) or artifact.id not in map(get_fit_id, self.live_runs.values())


def get_fit_id(run: StoredRun) -> str | None:
    return run.metadata.identity.fit_id if run.metadata else None


def verify_no_external_links(warehouse: Warehouse) -> None:
    """Raise `InputError` unless everything that a merge reads is a regular file inside `warehouse`."""
    real_root = warehouse.root.resolve()
    ignored_paths = {warehouse.cache_directory, warehouse.staging_directory}
    ignored_paths.update(warehouse.root / name for name in warehouse.list_historical_entries())
    pending_paths = list_visible_entries(warehouse.root)
    while pending_paths:
        path = pending_paths.pop()
        if path in ignored_paths:
            continue
        if path.is_dir(follow_symlinks=False):
            pending_paths += path.iterdir()
        elif not path.is_file() or (path.is_symlink() and real_root not in path.resolve().parents):
            raise InputError(
                f"{path} is not a regular file or directory in {warehouse.root}, and merge follows no link out of a "
                "warehouse. Merge a copy without links, such as one from `cp -RL`."
            )
