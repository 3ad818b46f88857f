"""`fairad.merge`: copy the fits and runs of another warehouse."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path

from fairad.runtime.arguments import PathLike
from fairad_schemas.errors import FairadWarning, InputError, format_truncated_list
from fairad_warehouse.catalog import open_catalog
from fairad_warehouse.gate import Verdict
from fairad_warehouse.inventory import Inventory, verify_no_external_links
from fairad_warehouse.merge_conflicts import MergeConflict, find_conflicts
from fairad_warehouse.merging import MergePlan
from fairad_warehouse.reader import StoredFit, StoredRun, StoredVersion
from fairad_warehouse.snapshot import refresh_snapshot
from fairad_warehouse.store import Warehouse

__all__ = ["MergeConflict", "MergeResult", "merge"]


@dataclass(frozen=True)
class MergeResult:
    """What `merge` has copied, or the conflicts that prevented it.

    Attributes:
        conflicts: If there are any, nothing was copied.
        run_ids: The copied runs.
        fit_ids: The copied fits.
        versions: The labels of the copied model versions.
        record_count: The number of copied requests, decisions and audits.
        verdict: The gate's verdict on the merged warehouse, or None after a conflict.
    """

    conflicts: tuple[MergeConflict, ...] = ()
    run_ids: tuple[str, ...] = ()
    fit_ids: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()
    record_count: int = 0
    verdict: Verdict | None = None

    @property
    def ok(self) -> bool:
        """Whether there was no conflict, and the merged warehouse passes the gate."""
        return self.verdict is not None and self.verdict.passed


def merge(source: PathLike, *, warehouse: PathLike | None = None) -> MergeResult:
    """Copy the fits, runs and model versions of `source`, with its requests, decisions and audits.

    Args:
        source: The directory of the other warehouse. It is only read.
        warehouse: The results directory to copy to, which need not exist. Default: `$FAIRAD_WAREHOUSE`, or
            `fairad-results`.

    Returns:
        What was copied, or the conflicts. A conflict does not raise, so check `ok`.

    Raises:
        InputError: `source` is not a warehouse directory, contains `warehouse`, or has a link that leaves it.
        RunError: A file in `source` is missing or does not match its recorded hash. Nothing is copied.

    Warns:
        FairadWarning: `source` has entries that fairad does not recognize, which are not copied.
    """
    store = Warehouse(warehouse)
    source_store = _open_source(source, store)
    with store.create_lock("model_versions"):
        source_inventory = Inventory.from_warehouse(source_store)
        inventory = Inventory.from_warehouse(store)
        plan = MergePlan.from_inventories(source_inventory, inventory)
        if conflicts := find_conflicts(source_inventory, inventory):
            return MergeResult(tuple(conflicts))
        plan.execute_merge()
    if entries := source_store.list_historical_entries():
        message = f"Not copied, since fairad does not recognize them: {format_truncated_list(entries)}."
        warnings.warn(message, FairadWarning, stacklevel=2)

    def list_copied_names(artifact_class: type) -> tuple[str, ...]:
        return tuple(item.directory.name for item in plan.artifacts if isinstance(item, artifact_class))

    return MergeResult(
        run_ids=list_copied_names(StoredRun),
        fit_ids=list_copied_names(StoredFit),
        versions=list_copied_names(StoredVersion),
        record_count=len(plan.requests) + len(plan.decisions) + len(plan.audit_digests),
        verdict=_validate_merged_warehouse(store),
    )


def _open_source(source: PathLike, destination: Warehouse) -> Warehouse:
    directory = Path(source).expanduser()
    if directory.is_file():
        raise InputError(
            f"{directory} is a file, and merge needs a warehouse directory. A bundle has no weights or maps, so it "
            "cannot be merged; read it with `fairad validate`, `compare` or `sql` and --warehouse."
        )
    # `Warehouse` would take an empty string for the default.
    if not os.fspath(source) or not directory.is_dir():
        raise InputError(f"There is no directory {os.fspath(source)!r} to merge.")
    store = Warehouse(directory)
    if not store.exists():
        raise InputError(f"{store.root} is not a warehouse. Pass a results directory, such as fairad-results.")
    if destination.root.resolve().is_relative_to(store.root.resolve()):
        raise InputError(f"Cannot merge {store.root} into itself: pass a --warehouse that is outside it.")
    verify_no_external_links(store)
    return store


def _validate_merged_warehouse(warehouse: Warehouse) -> Verdict:
    refresh_snapshot(warehouse)
    with open_catalog(warehouse) as catalog:
        return Verdict.from_catalog(catalog)
