"""An on-disk copy of the catalog, updated incrementally, so that a command need not reload every run.

A fit or a run is reloaded whenever the name, size or ctime of one of its files differs from the recorded stamp.
Before a verdict is read, the contents of all tables and JSON documents are compared with their recorded digests too.
A snapshot is discarded if other code wrote it, or if it was edited or copied since.

`warehouse.duckdb` is a copy of the snapshot without the stored findings. Its views run the checks on every query.
"""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow as pa

from fairad_schemas.errors import RunError, create_corrupt_cache_error
from fairad_warehouse.catalog import Catalog, check_batch, open_catalog
from fairad_warehouse.catalog_tables import (
    ALL_STUDIES,
    ArtifactBatch,
    build_published_table,
    build_request_log_table,
    build_warehouse_tables,
    load_batch_tables,
    split_into_batches,
)
from fairad_warehouse.database_file import get_owner_columns, write_database_file
from fairad_warehouse.files import write_file_atomically, write_text_atomically
from fairad_warehouse.reader import open_run
from fairad_warehouse.stamps import REQUESTS_KEY, WAREHOUSE_KEY, WarehouseState, compute_code_digest, compute_file_stamp
from fairad_warehouse.store import DATABASE_FILE_NAME, SUMMARY_FILE_NAME, Warehouse
from fairad_warehouse.tabular import format_csv

_OUTPUT_FILE_NAMES = (DATABASE_FILE_NAME, SUMMARY_FILE_NAME)
_MIN_ARTIFACTS_FOR_THREADS = 20


class _Changes(NamedTuple):
    """The difference between a warehouse and its snapshot, by the keys of `WarehouseState`."""

    changed_keys: set[str]
    """The keys that were added, modified or removed."""
    unchanged_digests: dict[str, str]
    """The recorded content digests of the other keys."""


@contextmanager
def open_snapshot(warehouse: Warehouse) -> Iterator[Catalog]:
    """Update `warehouse.duckdb` and `metrics_summary.csv`, and yield a read-only catalog with the same content."""
    with Catalog.connect() as catalog:
        _update_and_attach(warehouse, catalog, verify_contents=False)
        yield catalog


def open_cached_catalog(warehouse: Warehouse) -> AbstractContextManager[Catalog]:
    """Open the snapshot, or load every view into memory if the warehouse cannot be written."""
    # A bundle cannot contain a staging directory or a snapshot.
    can_write_snapshot = warehouse.staging_directory.is_dir() and os.access(warehouse.root, os.W_OK)
    return open_snapshot(warehouse) if can_write_snapshot else open_catalog(warehouse, include_all_views=True)


@contextmanager
def open_verified_catalog(
    warehouse: Warehouse,
    run_ids: Collection[str] = (),
    extra_studies: Collection[str] = (),
    load_comparable_only: bool = False,
    update_snapshot: bool = False,
) -> Iterator[Catalog]:
    """Yield the snapshot if it matches the contents of the files and `run_ids` are current, or else `open_catalog`.

    Args:
        warehouse: The warehouse to evaluate.
        run_ids: Runs to evaluate even if they are not current.
        extra_studies: Studies whose views are needed even if they have no run.
        load_comparable_only: Whether `run_ids` and the runs that a check can compare them with are sufficient.
        update_snapshot: Whether to update the snapshot and the output files first. Otherwise nothing is written.
    """
    with Catalog.connect() as catalog:
        if update_snapshot:
            _update_and_attach(warehouse, catalog, verify_contents=True)
        if (update_snapshot or _attach_if_current(warehouse, catalog)) and catalog.set_named_runs(run_ids):
            yield catalog
            return
    with open_catalog(
        warehouse, run_ids, extra_studies=extra_studies, load_comparable_only=load_comparable_only
    ) as catalog:
        yield catalog


def refresh_snapshot(warehouse: Warehouse) -> None:
    with Catalog.connect() as catalog, warehouse.create_lock("derived"):
        _update_if_stale(warehouse, catalog, verify_contents=False)


def _get_snapshot_path(warehouse: Warehouse) -> Path:
    return warehouse.cache_directory / "catalogue" / f"{compute_code_digest()}.duckdb"


def _get_stamp_path(snapshot_file: Path) -> Path:
    return snapshot_file.with_name(f"{snapshot_file.name}.stamp")


def _is_unmodified(snapshot_file: Path) -> bool:
    """Return whether `snapshot_file` is the very file that an update wrote. A copy has another inode and ctime."""
    try:
        recorded_stamp = _get_stamp_path(snapshot_file).read_bytes()
        has_pending_edits = snapshot_file.with_name(f"{snapshot_file.name}.wal").exists()
        return recorded_stamp == compute_file_stamp(snapshot_file).encode() and not has_pending_edits
    except OSError:
        return False


def _attach_and_compare(catalog: Catalog, snapshot_file: Path, state: WarehouseState) -> _Changes:
    try:
        catalog.attach_database(snapshot_file, read_only=True)
        rows = catalog.query_rows("FROM stamps")
    except duckdb.Error as error:
        raise create_corrupt_cache_error(snapshot_file) from error
    recorded_stamps = {row["directory"]: row["stamp"] for row in rows}
    changed_keys = {key for key, _ in state.stamps.items() ^ recorded_stamps.items()}
    digests = {row["directory"]: row["content_digest"] for row in rows if row["directory"] not in changed_keys}
    return _Changes(changed_keys, digests)


def _find_modified_contents(state: WarehouseState, digests: dict[str, str]) -> set[str]:
    return {key for key, digest in digests.items() if state.compute_content_digest(key) != digest}


def _attach_if_current(warehouse: Warehouse, catalog: Catalog) -> bool:
    snapshot_file = _get_snapshot_path(warehouse)
    if not _is_unmodified(snapshot_file):
        return False
    try:
        state = WarehouseState.from_warehouse(warehouse)
        changes = _attach_and_compare(catalog, snapshot_file, state)
        return not changes.changed_keys and not _find_modified_contents(state, changes.unchanged_digests)
    except OSError, RunError:  # the caller loads the files instead, which reports any error that is theirs
        return False


def _update_and_attach(warehouse: Warehouse, catalog: Catalog, verify_contents: bool) -> None:
    with warehouse.create_lock("derived"):
        if _update_if_stale(warehouse, catalog, verify_contents):
            catalog.attach_database(_get_snapshot_path(warehouse), read_only=True)


def _update_if_stale(warehouse: Warehouse, catalog: Catalog, verify_contents: bool) -> bool:
    """Return whether the snapshot was rewritten. If not, it stays attached to `catalog`, since attaching is slow."""
    snapshot_file = _get_snapshot_path(warehouse)
    state = WarehouseState.from_warehouse(warehouse)
    is_incremental = _is_unmodified(snapshot_file)
    changed_keys = set(state.stamps)
    digests: dict[str, str] = {}
    if is_incremental:
        changed_keys, digests = _attach_and_compare(catalog, snapshot_file, state)
        if verify_contents:
            changed_keys |= _find_modified_contents(state, digests)
        if not changed_keys and all((warehouse.root / name).exists() for name in _OUTPUT_FILE_NAMES):
            return False
        changed_keys |= _find_dependent_run_ids(catalog, changed_keys)
        catalog.detach_database()
    # Hash before loading: if a file changes in between, the next comparison finds it.
    digests |= {key: state.compute_content_digest(key) for key in changed_keys & state.stamps.keys()}
    stamp_rows = [
        {"directory": key, "stamp": stamp, "content_digest": digests[key]} for key, stamp in state.stamps.items()
    ]
    _remove_stale_files(warehouse, snapshot_file, keep_snapshot=is_incremental)
    _update_snapshot(warehouse, snapshot_file, pa.Table.from_pylist(stamp_rows), changed_keys)
    write_text_atomically(_get_stamp_path(snapshot_file), compute_file_stamp(snapshot_file))
    return True


def _update_snapshot(warehouse: Warehouse, snapshot_file: Path, stamps: pa.Table, changed_keys: set[str]) -> None:
    is_incremental = snapshot_file.exists()
    if is_incremental and changed_keys == {REQUESTS_KEY}:  # a cache hit; the other tables would import Pandera
        warehouse_tables = {"request_log": build_request_log_table(warehouse), "stamps": stamps}
    else:
        warehouse_tables = build_warehouse_tables(warehouse) | {"stamps": stamps}
    changed_ids = changed_keys - {REQUESTS_KEY, WAREHOUSE_KEY}
    batches = _list_changed_batches(warehouse, changed_ids) if changed_ids or not is_incremental else []
    changed_ids = changed_ids.union(*(batch.fit_ids for batch in batches))
    owner_columns: dict[str, str] = {}
    filled_owner_columns: dict[str, str] = {}

    # The snapshot is replaced last, since its stamps imply that the output files are current.
    with (
        write_file_atomically(snapshot_file) as new_snapshot_file,
        write_database_file(warehouse, snapshot_file if is_incremental else None) as (catalog, new_database_file),
    ):
        if stamps.num_rows < _MIN_ARTIFACTS_FOR_THREADS:
            catalog.disable_threads()
        with catalog.open_transaction():
            for batch in batches:
                tables = load_batch_tables(warehouse, batch, ALL_STUDIES)
                tables["published"] = build_published_table(batch.runs, batch.runs)
                tables["own_findings"] = check_batch(batch, tables | warehouse_tables)
                owner_columns = get_owner_columns(tables)
                filled_owner_columns |= {name: owner for name, owner in owner_columns.items() if tables[name].num_rows}
                if is_incremental and batch is batches[0]:
                    catalog.delete_artifacts(changed_ids, owner_columns)
                catalog.append_tables(tables)
                tables.clear()
        if is_incremental:
            catalog.replace_tables(warehouse_tables)
            catalog.run_cross_run_checks(ALL_STUDIES)
        else:
            catalog.load_tables(warehouse_tables, ALL_STUDIES)
            catalog.run_cross_run_checks(ALL_STUDIES)
            catalog.create_summary_views(ALL_STUDIES, include_check_views=True)
            catalog.prepare_for_other_programs(owner_columns, warehouse_tables)
        catalog.record_row_digests(changed_ids, filled_owner_columns, warehouse_tables)
        summary_csv = format_csv(catalog.query_table("FROM summary"))
        catalog.query_table("CHECKPOINT")
        shutil.copyfile(new_database_file, new_snapshot_file)
        catalog.replace_findings_with_view()
        catalog.query_table("CHECKPOINT")
        write_text_atomically(warehouse.root / SUMMARY_FILE_NAME, summary_csv)


def _remove_stale_files(warehouse: Warehouse, snapshot_file: Path, keep_snapshot: bool) -> None:
    """Remove the temporary files of interrupted updates, and the snapshots that cannot be updated."""
    snapshot_pattern = f"{'[0-9a-f]' * len(snapshot_file.stem)}.duckdb"
    patterns = (snapshot_pattern, f"{snapshot_pattern}.stamp", f"{snapshot_pattern}.wal", f".{snapshot_pattern}.*")
    files = {file for pattern in patterns for file in snapshot_file.parent.glob(pattern)}
    for name in _OUTPUT_FILE_NAMES:
        files.update(warehouse.root.glob(f".{name}.*"))
    if keep_snapshot:
        files -= {snapshot_file, _get_stamp_path(snapshot_file)}
    for file in files:
        file.unlink()


def _find_dependent_run_ids(catalog: Catalog, fit_ids: Collection[str]) -> set[str]:
    runs = catalog.query_table("SELECT run_id FROM published WHERE fit_id IN (SELECT unnest($1))", list(fit_ids))
    return set(runs["run_id"].to_pylist())


def _list_changed_batches(warehouse: Warehouse, changed_ids: Collection[str]) -> list[ArtifactBatch]:
    runs = [open_run(directory) for directory in warehouse.list_run_directories() if directory.name in changed_ids]
    fit_ids = [directory.name for directory in warehouse.list_fit_directories() if directory.name in changed_ids]
    return split_into_batches(runs, fit_ids)
