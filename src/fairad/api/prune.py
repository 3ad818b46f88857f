"""`fairad.prune`: free the space of caches, and of the weights and maps of retired models."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from fairad.data.layouts.parquet_images import get_extracted_images_directory
from fairad.runtime.arguments import PathLike
from fairad_schemas.display import TabularResult
from fairad_schemas.errors import FairadWarning, InputError, pluralize_count
from fairad_warehouse.prune_plan import PrunePlanner, PruneTarget
from fairad_warehouse.pruning import delete_targets
from fairad_warehouse.store import Warehouse

_ENTRIES_SCHEMA = pa.schema(
    {
        "directory": pa.string(),
        "description": pa.string(),
        "file_count": pa.int64(),
        "bytes": pa.int64(),
        "kept_reason": pa.string(),
    }
)


@dataclass(frozen=True, repr=False)
class PruneResult(TabularResult):
    """What `prune` has deleted, or would delete.

    Attributes:
        entries: One row per `directory`, with a `description`, and the `file_count` and `bytes` of the files that
            fairad recognizes there. A row with a `kept_reason` is not deleted.
        is_deleted: Whether the files were deleted, and not only listed.
    """

    entries: pa.Table
    is_deleted: bool

    @property
    def file_count(self) -> int:
        """The number of files that were or would be deleted."""
        return self._sum_column("file_count")

    @property
    def byte_count(self) -> int:
        """The total size of those files, except the ones that another hard link keeps on disk."""
        return self._sum_column("bytes")

    def _format_headline(self) -> str:
        action = "deleted" if self.is_deleted else "not deleted"
        return f"{pluralize_count(self.file_count, 'file')} of {self.byte_count:,} bytes, {action}"

    def _get_table(self) -> pa.Table:
        return self.entries

    def _sum_column(self, name: str) -> int:
        return sum(row[name] for row in self.entries.to_pylist() if row["kept_reason"] is None)


def prune(
    *,
    dry_run: bool = False,
    yes: bool = False,
    confirm: Callable[[PruneResult], bool] | None = None,
    warehouse: PathLike | None = None,
) -> PruneResult:
    """Delete caches, unfinished fits and runs, and the weights and maps of retired ones. All tables are kept.

    Args:
        dry_run: Only list the files. It overrides `yes` and `confirm`.
        yes: Delete without asking.
        confirm: Without `yes`, receives the list if it is not empty, and returns whether to delete.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.

    Returns:
        The files that were deleted, or that would be.

    Raises:
        InputError: `warehouse` is not a warehouse.

    Warns:
        FairadWarning: There are files to delete, and none of `dry_run`, `yes` and `confirm` is given.
    """
    store = Warehouse(warehouse)
    if not store.exists():
        raise InputError(f"{store.root} is not a warehouse. Pass the results directory as --warehouse.")
    planner = PrunePlanner(store)
    targets = planner.list_targets()
    listing = _build_result(store, targets, is_deleted=False)
    if dry_run:
        return listing
    # With an empty list, only the last steps of an interrupted `prune` remain.
    if yes or not listing.file_count or (confirm and confirm(listing)):
        return _build_result(store, delete_targets(planner, targets), is_deleted=True)
    if confirm is None:
        warnings.warn("Nothing was deleted. Pass yes=True, or dry_run=True.", FairadWarning, stacklevel=2)
    return listing


def _build_result(warehouse: Warehouse, targets: Sequence[PruneTarget], is_deleted: bool) -> PruneResult:
    rows = [
        {
            "directory": str(target.directory).removeprefix(f"{warehouse.root}/"),
            "description": target.description,
            "file_count": len(target.file_sizes),
            "bytes": sum(target.file_sizes.values()),
            "kept_reason": target.kept_reason,
        }
        for target in (*targets, _create_user_cache_target())
        if target.file_sizes
    ]
    return PruneResult(pa.Table.from_pylist(rows, _ENTRIES_SCHEMA), is_deleted)


def _create_user_cache_target() -> PruneTarget:
    """Never deleted: no lock shows whether another warehouse, or a program that reads `fairad split`, needs it."""
    directory = get_extracted_images_directory()
    return PruneTarget(
        directory,
        "images extracted from Parquet datasets",
        {file: file.lstat().st_size for file in directory.glob("??/[!.]*")},
        kept_reason="all warehouses share it; you can delete it between commands",
    )
