"""Find the files that `prune` may delete. Nothing here writes to the warehouse."""

import os
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from fairad_schemas.digests import ID_LENGTH
from fairad_schemas.metadata import Decision, FileRecord, get_utc_now
from fairad_schemas.tables import STUDY_TABLES, get_run_and_fit_tables
from fairad_warehouse.files import create_file_record, list_visible_entries
from fairad_warehouse.locks import is_locked
from fairad_warehouse.model_registry import list_versions
from fairad_warehouse.reader import MODEL_DIRECTORY_NAME, StoredFit, StoredRun
from fairad_warehouse.staging import DRAFT_DIRECTORY_NAME, JOURNAL_FILE_NAME, read_journaled_files
from fairad_warehouse.store import Warehouse

PRUNABLE_FILE_PATTERN = re.compile(r"(model|held_out|maps|masks)/.+|classifier\.safetensors")
"""The weights and maps among the recorded files of a fit or a run. The view `pruned_files` has the same pattern."""
IN_USE_REASON = "a running command may use it"

_TABLE_NAMES = sorted({table.get_table_name() for study in STUDY_TABLES for table in get_run_and_fit_tables(study)})
_INCOMPLETE_STAGE_PATTERN = re.compile(
    rf"(held_out|maps/test|maps/validation|masks)/\d{{5,}}\.np[yz]|({'|'.join(_TABLE_NAMES)})\.parquet"
    r"|previews\.zip|thumbnails\.npz|(fit|metadata|fit_profile|run_profile)\.json"
)
"""No journal has the hashes of an interrupted stage's files, so they are recognized by name, as cache files are."""
_SCRATCH_FILE_PATTERN = re.compile(
    r"[0-9a-f]{16}(\.lock|/complete\.json|/(thumbnail|mask)-[0-9a-f]{32}\.np[yz]"
    r"|/[0-9a-f]{64}\.(jpg|[0-9a-f]+\.(npy|origin))|(/[0-9a-f]{16})?/[\w-]*[0-9a-f]{64}\.npy)"
)
_EMBEDDING_SHARD_PATTERN = re.compile(r"[^/]+/[0-9a-f]{32}\.npz")
_IMAGE_METADATA_PATTERN = re.compile(r"[0-9a-f]{32}\.json")


@dataclass(frozen=True)
class PruneTarget:
    """Files of one directory that are deleted together, or that are kept for `kept_reason`."""

    directory: Path
    description: str
    file_sizes: Mapping[Path, int]
    """In the order of deletion. The size of a file that is deleted is 0 unless it is the last hard link."""
    subdirectories: frozenset[Path] = frozenset()
    """Removed afterwards if they are empty."""
    lock_path: Path | None = None
    """Locked by any command that uses the files."""
    decisions: tuple[Decision, ...] = ()
    """Must be recorded before the first deletion, so that the gate accepts the missing files."""
    kept_reason: str | None = None


@dataclass(frozen=True)
class PrunePlanner:
    """Lists the targets of a warehouse. A repeated listing hashes only the files that have changed."""

    warehouse: Warehouse
    _file_records: dict[tuple[Path, int, int], FileRecord] = field(default_factory=dict)

    def list_targets(self) -> list[PruneTarget]:
        """Return the targets, including those without files, whose empty directories an interrupted `prune` left."""
        temporary_targets = [*self._iterate_staging_targets(), *self._iterate_scratch_targets()]
        # Every command that fits or tests holds one of these locks.
        is_busy = any(is_locked(target.lock_path) for target in temporary_targets)
        link_targets = _find_link_targets(self.warehouse.root)
        targets = []
        for target in (*self._iterate_retired_targets(), *temporary_targets, *self._iterate_cache_targets()):
            if target.kept_reason is None and (is_busy or is_locked(target.lock_path)):
                targets.append(replace(target, kept_reason=IN_USE_REASON))
            elif link_targets and any(link_targets.intersection(_resolve_path(file)) for file in target.file_sizes):
                targets.append(replace(target, kept_reason="a symbolic link in the warehouse refers to it"))
            else:
                targets.append(target)
        return self._discount_hard_links(targets)

    def _discount_hard_links(self, targets: list[PruneTarget]) -> list[PruneTarget]:
        """Count a file's size only for its last link, since deleting any other frees no space."""
        deleted_link_counts: Counter[tuple[int, int]] = Counter()

        def count_freed_bytes(file: Path) -> int:
            try:
                status = file.lstat()
            except FileNotFoundError:
                return 0
            inode = (status.st_dev, status.st_ino)
            deleted_link_counts[inode] += 1
            return status.st_size if deleted_link_counts[inode] == status.st_nlink else 0

        return [
            target
            if target.kept_reason
            else replace(target, file_sizes={file: count_freed_bytes(file) for file in target.file_sizes})
            for target in targets
        ]

    def _iterate_retired_targets(self) -> Iterator[PruneTarget]:
        warehouse = self.warehouse
        retirements = [decision for decision in warehouse.read_decisions() if decision.kind == "retirement"]
        retired_ids = warehouse.get_retired_ids()
        runs = warehouse.list_runs()
        run_ids_by_fit = _group_run_ids_by_fit(warehouse, runs)
        identities = {run.id: run.metadata.identity for run in runs if run.metadata}
        labels = {run_id: f"{identity.model} on {identity.category}" for run_id, identity in identities.items()}
        labels |= {version.run_id: version.label for version in list_versions(warehouse)}

        def describe_runs(artifact_type: str, run_ids: list[str]) -> str:
            names = sorted({labels.get(run_id, run_id[:8]) for run_id in run_ids})
            return f"retired {artifact_type} of {', '.join(names)}"

        for fit_id, retired_run_id in {decision.fit_id: decision.run_id for decision in retirements}.items():
            if fit_id and (fit := warehouse.get_fit(fit_id)).metadata:
                run_ids = sorted(run_ids_by_fit[fit_id] | {retired_run_id})
                decisions = [_create_decision(run_id, fit_id) for run_id in run_ids]
                target = self._create_artifact_target(fit, describe_runs("fit", run_ids), decisions)
                live_run_id = next((run_id for run_id in run_ids if run_id not in retired_ids), None)
                yield replace(target, kept_reason=live_run_id and f"run {live_run_id[:8]} uses it, and is not retired")
        for run in runs:
            if run.metadata and run.id in retired_ids:
                yield self._create_artifact_target(
                    run, describe_runs("run", [run.id]), [_create_decision(run.id, None)]
                )

    def _create_artifact_target(
        self, artifact: StoredFit | StoredRun, description: str, decisions: list[Decision]
    ) -> PruneTarget:
        metadata = artifact.require_metadata()
        directory = artifact.directory
        records = {name: record for name, record in metadata.files.items() if PRUNABLE_FILE_PATTERN.fullmatch(name)}
        fit_directory = directory
        if isinstance(artifact, StoredRun):
            identity = artifact.require_metadata().identity
            if identity.fit_id and not artifact.has_embedded_fit:
                fit_directory = self.warehouse.fits_directory / identity.fit_id
        return PruneTarget(
            directory,
            description,
            self._get_file_sizes(self._select_unmodified_files(directory, records)),
            frozenset(directory / parent for name in records for parent in PurePosixPath(name).parents[:-1]),
            lock_path=fit_directory / MODEL_DIRECTORY_NAME,
            decisions=tuple(decisions),
        )

    def _iterate_staging_targets(self) -> Iterator[PruneTarget]:
        for directory in _list_hex_directories(self.warehouse.staging_directory, ID_LENGTH):
            draft_directory = directory / DRAFT_DIRECTORY_NAME
            journal_file = directory / JOURNAL_FILE_NAME
            records = read_journaled_files(journal_file)
            files = self._select_unmodified_files(draft_directory, records or {})
            journaled_files = {draft_directory / name for name in records or ()}
            # Without the journal, a later `prune` would take a modified file for one of an interrupted stage.
            has_modified_file = any(map(os.path.lexists, journaled_files.difference(files)))
            files += sorted(set(_match_files(draft_directory, _INCOMPLETE_STAGE_PATTERN)) - journaled_files)
            if records is not None and not has_modified_file:
                files.append(journal_file)
            lock_path = Path(self.warehouse.create_lock(directory.name).lock_file)
            yield self._create_temporary_target(directory, "unfinished fit or run", files, lock_path)

    def _iterate_scratch_targets(self) -> Iterator[PruneTarget]:
        for directory in _list_hex_directories(self.warehouse.cache_directory / "scratch", 32):
            files = _match_files(directory, _SCRATCH_FILE_PATTERN)
            yield self._create_temporary_target(directory, "temporary images", files, directory.with_suffix(".lock"))

    def _create_temporary_target(
        self, directory: Path, description: str, files: list[Path], lock_path: Path
    ) -> PruneTarget:
        subdirectories = frozenset(subdirectory for subdirectory, _, _ in directory.walk())
        return PruneTarget(directory, description, self._get_file_sizes(files), subdirectories, lock_path)

    def _iterate_cache_targets(self) -> Iterator[PruneTarget]:
        caches: list[tuple[str, str, re.Pattern[str], Callable[[Path], bool]]] = [
            ("embeddings", "cached embeddings", _EMBEDDING_SHARD_PATTERN, _is_embedding_shard),
            ("image_metadata", "cached image metadata", _IMAGE_METADATA_PATTERN, _is_image_metadata),
        ]
        for name, description, pattern, has_expected_content in caches:
            directory = self.warehouse.cache_directory / name
            file_sizes = self._get_file_sizes(_match_files(directory, pattern))
            file_sizes = {file: size for file, size in file_sizes.items() if has_expected_content(file)}
            yield PruneTarget(directory, description, file_sizes)

    def _select_unmodified_files(self, directory: Path, records: Mapping[str, FileRecord]) -> list[Path]:
        files = []
        for name, record in records.items():
            file = directory / name
            if status := self._get_regular_file_status(file):
                key = (file, status.st_ino, status.st_ctime_ns)
                if key not in self._file_records:
                    try:
                        self._file_records[key] = create_file_record(file)
                    except FileNotFoundError:  # a running command has published or removed it
                        continue
                if self._file_records[key] == record:
                    files.append(file)
        return files

    def _get_file_sizes(self, files: Iterable[Path]) -> dict[Path, int]:
        return {file: status.st_size for file in files if (status := self._get_regular_file_status(file))}

    def _get_regular_file_status(self, file: Path) -> os.stat_result | None:
        """Return None unless `file` is a regular file that is reached from the root without a symbolic link."""
        try:
            return file.stat() if is_link_free(file, self.warehouse.root) and file.is_file() else None
        except FileNotFoundError:
            return None


def is_link_free(path: Path, root: Path) -> bool:
    """Return whether the components of `path` below `root` include no symbolic link and no `..`."""
    return path.resolve() == root.resolve() / path.relative_to(root)


def _group_run_ids_by_fit(warehouse: Warehouse, runs: list[StoredRun]) -> dict[str | None, set[str]]:
    """The request log supplies the fit of a run whose metadata cannot be read."""
    fit_ids = {request.run_id: request.fit_id for request in warehouse.request_log.read_requests()}
    run_ids_by_fit = defaultdict(set)
    for run in runs:
        run_ids_by_fit[run.metadata.identity.fit_id if run.metadata else fit_ids.get(run.id)].add(run.id)
    return run_ids_by_fit


def _create_decision(run_id: str, fit_id: str | None) -> Decision:
    return Decision(kind="pruning", run_id=run_id, fit_id=fit_id, decided_at=get_utc_now())


def _find_link_targets(root: Path) -> set[Path]:
    """A tool that deduplicates files may have replaced a live model's weights with a link to a retired model's."""
    real_root = root.resolve()
    # `walk` lists a link to a directory among the files.
    paths = (directory / name for directory, _, names in root.walk() for name in names)
    targets = {path.resolve() for path in paths if path.is_symlink()}
    return {target for target in targets if real_root in target.parents}


def _resolve_path(file: Path) -> list[Path]:
    """Return the real path of `file`, and its ancestors."""
    real_file = file.resolve()
    return [real_file, *real_file.parents]


def _list_hex_directories(parent: Path, name_length: int) -> list[Path]:
    entries = list_visible_entries(parent)
    return [entry for entry in entries if re.fullmatch(f"[0-9a-f]{{{name_length}}}", entry.name) and entry.is_dir()]


def _match_files(directory: Path, pattern: re.Pattern[str]) -> list[Path]:
    files = (parent / name for parent, _, names in directory.walk() for name in names)
    return sorted(file for file in files if pattern.fullmatch(file.relative_to(directory).as_posix()))


def _is_embedding_shard(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.namelist() == ["keys.npy", "vectors.npy"] and archive.testzip() is None
    except zipfile.BadZipFile:
        return False


def _is_image_metadata(file: Path) -> bool:
    content = file.read_bytes()
    return content.startswith(b'[{"pixel_sha256":') and content.endswith(b"}]")
