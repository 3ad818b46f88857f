"""The warehouse directory: its layout, the lookup of fits and runs, and the decisions recorded about them."""

import os
import re
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from pydantic import ValidationError

from fairad_schemas.digests import ID_LENGTH
from fairad_schemas.errors import InputError, RunError
from fairad_schemas.identity import FitIdentity, Identity, RunIdentity
from fairad_schemas.metadata import Decision
from fairad_schemas.protocols import PROTOCOLS
from fairad_warehouse.files import list_visible_entries, write_text_atomically
from fairad_warehouse.model_registry import find_version
from fairad_warehouse.reader import RUN_METADATA_FILE_NAME, StoredFit, StoredRun, open_fit, open_run
from fairad_warehouse.request_log import RequestLog

DATABASE_FILE_NAME = "warehouse.duckdb"
SUMMARY_FILE_NAME = "metrics_summary.csv"
VERSIONS_DIRECTORY_NAME = "model_versions"

_RESERVED_ENTRY_NAMES = {
    "requests",
    "decisions",
    "staging",
    "audits",
    "model_versions",
    "registrations",
    "cache",
    DATABASE_FILE_NAME,
    f"{DATABASE_FILE_NAME}.wal",
    SUMMARY_FILE_NAME,
}
_MARKER_PATHS = (SUMMARY_FILE_NAME, "staging/locks", "cache/scratch")
"""A directory that contains any of these is a warehouse."""
_ID_PATTERN = re.compile(f"[0-9a-f]{{{ID_LENGTH}}}")
_MAX_LISTED_MATCHES = 8


class _DirectoryListing(NamedTuple):
    artifact_directories: list[Path]
    historical_entries: list[Path]


class Warehouse:
    """A results directory: `root`, or else `$FAIRAD_WAREHOUSE`, or else `fairad-results`."""

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = resolve_warehouse_path(root)
        self.location = self.root
        """The path that the user named, for messages. The `root` of a bundle is temporary."""
        if self.root.is_file() and self.root.suffix.casefold() == ".zip":
            raise InputError(
                f"--warehouse: {self.root} is a file. A bundle is read-only and has no images, maps or weights, "
                "so only `validate`, `compare`, `sql` and `models` accept one. Pass the results directory."
            )
        if self.root.is_file():
            raise InputError(f"--warehouse: {self.root} is a file; pass the results directory.")
        self.fits_directory = self.root / "fits"
        self.staging_directory = self.root / "staging"
        self.cache_directory = self.root / "cache"
        self.audits_directory = self.root / "audits"
        self.versions_directory = self.root / VERSIONS_DIRECTORY_NAME
        self.registrations_directory = self.root / "registrations"
        self.request_log = RequestLog(self.root / "requests")
        self._verify_no_user_files()

    def exists(self) -> bool:
        """Return whether `root` is a warehouse, or a copy of the runs of one."""
        return is_warehouse(self.root) or bool(self.list_run_directories())

    def get_artifact_directory(self, identity: FitIdentity | RunIdentity) -> Path:
        if isinstance(identity, FitIdentity):
            return self.fits_directory / identity.id
        return self.root / identity.protocol / identity.id

    def create_lock(self, name: str) -> FileLock:
        """Return an inter-process lock, which the operating system releases if its holder exits."""
        return FileLock(self.staging_directory / "locks" / f"{name}.lock")

    def list_artifact_directories(self) -> list[Path]:
        """Return the directories of all fits and runs."""
        return self._scan_root().artifact_directories

    def list_run_directories(self) -> list[Path]:
        directories = self.list_artifact_directories()
        return [directory for directory in directories if directory.parent != self.fits_directory]

    def list_fit_directories(self) -> list[Path]:
        directories = self.list_artifact_directories()
        return [directory for directory in directories if directory.parent == self.fits_directory]

    def list_historical_entries(self) -> list[str]:
        """Return the relative paths of the entries that fairad does not recognize. It never loads or deletes them."""
        return [entry.relative_to(self.root).as_posix() for entry in self._scan_root().historical_entries]

    def list_runs(self) -> list[StoredRun]:
        return [open_run(directory) for directory in self.list_run_directories()]

    def get_fit(self, fit_id: str) -> StoredFit:
        if Path(fit_id).name != fit_id or fit_id == "..":
            return StoredFit(fit_id, self.fits_directory, read_error=f"the fit id {fit_id!r} is a path")
        return open_fit(self.fits_directory / fit_id, fit_id)

    def get_fit_for_run(self, run: StoredRun) -> StoredFit | None:
        """Return None if the run's study has no fits."""
        fit_id = run.require_metadata().identity.fit_id
        if fit_id is None:
            return None
        return run.get_embedded_fit() if run.has_embedded_fit else self.get_fit(fit_id)

    def contains_artifact(self, identity: FitIdentity | RunIdentity) -> bool:
        """Return whether `identity` is published. Raise `RunError` if its directory has an invalid identity."""
        directory = self.get_artifact_directory(identity)
        if not directory.exists():
            return False
        artifact = self.get_fit(identity.id) if isinstance(identity, FitIdentity) else open_run(directory)
        if not artifact.has_valid_id:
            reason = artifact.read_error or "its identity was edited"
            raise RunError(
                f"The stored {artifact.artifact_type} {identity.id} is corrupt: {reason}. "
                "Retire the run with `fairad retire`, then run again."
            )
        return True

    def find_run(self, prefix: str) -> StoredRun:
        """Return the run of the model `prefix`, or the one run whose id, or else whose fit's id, starts with it."""
        version = find_version(self, prefix)
        runs = self._find_runs_by_prefix(version.run_id if version else prefix)
        if version and not runs:
            raise RunError(
                f"The run {version.run_id} of {version.label} is missing. Restore it, or retire the version."
            )
        if not runs and (failures := self.request_log.find_failures_by_prefix(prefix)):
            last_failure = failures[-1]
            raise InputError(f"Run {last_failure.run_id} failed, so it has no result. {last_failure.detail}")
        return runs[self._require_unique_match(prefix, set(runs))]

    def find_run_or_export(self, name: str) -> StoredRun:
        """Return the run for `name`, which is the directory of an export, a model or the prefix of an id."""
        return open_run(Path(name).absolute(), is_exported=True) if is_export(name) else self.find_run(name)

    def find_run_id(self, prefix: str) -> str:
        """Like `find_run`, but return the id, and also match failed requests."""
        if version := find_version(self, prefix):
            return version.run_id
        failed_run_ids = {request.run_id for request in self.request_log.find_failures_by_prefix(prefix)}
        return self._require_unique_match(prefix, failed_run_ids | set(self._find_runs_by_prefix(prefix)))

    def read_decisions(self) -> list[Decision]:
        files = list_visible_entries(self.root / "decisions")
        return [_read_decision(file) for file in files if file.suffix == ".json"]

    def record_decision(self, decision: Decision) -> None:
        file_name = f"{decision.decided_at:%Y%m%dT%H%M%S}-{decision.kind}-{uuid.uuid4().hex[:8]}.json"
        write_text_atomically(self.root / "decisions" / file_name, decision.model_dump_json(indent=2) + "\n")

    def get_retired_ids(self) -> set[str]:
        """Return the ids of the retired runs and fits."""
        return _collect_ids(self.read_decisions(), "retirement")

    def get_pruned_ids(self) -> set[str]:
        """Return the ids of the retired runs and fits whose weights and maps `prune` has started to delete."""
        decisions = self.read_decisions()
        return _collect_ids(decisions, "retirement") & _collect_ids(decisions, "pruning")

    def resolve_retired_identity[IdentityT: Identity](
        self, identity: IdentityT, reserved_ids: Collection[str] = ()
    ) -> IdentityT:
        """Set `replaces` until the id is neither retired nor reserved, so that no such artifact is a cache hit."""
        excluded_ids = self.get_retired_ids().union(reserved_ids)
        while identity.id in excluded_ids:
            identity = identity.model_copy(update={"replaces": identity.id})
        return identity

    def _verify_no_user_files(self) -> None:
        """In a directory that fairad has not written to, a file with the name of a generated one is the user's."""
        if self.staging_directory.is_dir():
            return
        for file in (self.root / SUMMARY_FILE_NAME, self.root / DATABASE_FILE_NAME):
            if file.exists() and not self.list_artifact_directories():
                raise InputError(
                    f"--warehouse: {self.root} has no runs, and its {file.name} would be overwritten. "
                    "Name another directory, or move that file."
                )

    def _scan_root(self) -> _DirectoryListing:
        listing = _DirectoryListing([], [])
        protocol_base_names = {protocol.base_name for protocol in PROTOCOLS}
        for entry in list_visible_entries(self.root):
            base_name, _, _ = entry.name.partition("+")
            if entry.is_dir() and (entry == self.fits_directory or base_name in protocol_base_names):
                for child in list_visible_entries(entry):
                    if child.is_dir() and _ID_PATTERN.fullmatch(child.name):
                        listing.artifact_directories.append(child)
                    else:
                        listing.historical_entries.append(child)
            elif entry.name not in _RESERVED_ENTRY_NAMES:
                listing.historical_entries.append(entry)
        return listing

    def _find_runs_by_prefix(self, prefix: str) -> dict[str, StoredRun]:
        if not prefix:
            return {}
        # The id of a misfiled run is `PROTOCOL/DIRECTORY`, so its directory's name need not start with the prefix.
        candidates = (
            open_run(directory)
            for directory in self.list_run_directories()
            if directory.name.startswith(prefix) or "/" in prefix
        )
        runs = {run.id: run for run in candidates if run.id.startswith(prefix)}
        return runs or self._find_runs_by_fit_prefix(prefix)

    def _find_runs_by_fit_prefix(self, prefix: str) -> dict[str, StoredRun]:
        """Return the last requested run of each matching fit. A fit has no threshold; that run supplies it."""
        retired_ids = self.get_retired_ids()
        # A retired run comes first, so it is selected only if the fit has no other.
        requests = sorted(self.request_log.read_requests(), key=lambda request: request.run_id not in retired_ids)
        last_directory_by_fit = {
            request.fit_id: self.root / request.protocol / request.run_id
            for request in requests
            if request.fit_id and request.fit_id.startswith(prefix) and request.status in ("ran", "cached")
        }
        directories = set(last_directory_by_fit.values()).intersection(self.list_run_directories())
        return {directory.name: open_run(directory) for directory in directories}

    def _require_unique_match(self, prefix: str, matching_ids: set[str]) -> str:
        if len(matching_ids) > 1:
            listed_ids = ", ".join(sorted(matching_ids)[:_MAX_LISTED_MATCHES])
            raise InputError(f"The id prefix '{prefix}' is ambiguous: it matches {listed_ids}. Use a longer one.")
        if not matching_ids:
            raise InputError(
                f"No run or fit in {self.location} has an id that starts with '{prefix}', and no model has that name. "
                "`fairad models` lists the models, and `fairad validate` the runs."
            )
        return matching_ids.pop()


def resolve_warehouse_path(path: str | os.PathLike[str] | None) -> Path:
    return Path(path or os.environ.get("FAIRAD_WAREHOUSE") or "fairad-results").expanduser().absolute()


def is_export(name: str) -> bool:
    return (Path(name) / RUN_METADATA_FILE_NAME).is_file()


def is_warehouse(directory: Path) -> bool:
    return any((directory / marker_path).exists() for marker_path in _MARKER_PATHS)


def _collect_ids(decisions: list[Decision], kind: str) -> set[str]:
    id_pairs = [(decision.run_id, decision.fit_id) for decision in decisions if decision.kind == kind]
    return {artifact_id for id_pair in id_pairs for artifact_id in id_pair if artifact_id}


def _read_decision(file: Path) -> Decision:
    try:
        return Decision.model_validate_json(file.read_bytes())
    except ValidationError as error:
        raise RunError(f"The decision file {file} is corrupt. Restore it, or move it out of the warehouse.") from error
