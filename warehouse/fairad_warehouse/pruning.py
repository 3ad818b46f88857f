"""Delete the files of a prune plan, in an order that keeps the warehouse valid after every step."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fairad_warehouse.files import flush_to_disk
from fairad_warehouse.locks import try_exclusive_lock
from fairad_warehouse.prune_plan import IN_USE_REASON, PrunePlanner, PruneTarget, is_link_free
from fairad_warehouse.snapshot import refresh_snapshot
from fairad_warehouse.store import Warehouse


def delete_targets(planner: PrunePlanner, approved_targets: Sequence[PruneTarget]) -> list[PruneTarget]:
    """Delete the approved files that are still prunable, and return the targets as they were handled."""
    warehouse = planner.warehouse
    approved_files = {file for target in approved_targets if not target.kept_reason for file in target.file_sizes}
    targets = []
    # The lock of the snapshot, whose update fails if a file disappears while it lists them.
    with warehouse.create_lock("derived"):
        # The warehouse may have changed while the user was reading the list.
        for target in planner.list_targets():
            if target.kept_reason:
                targets.append(target)
                continue
            file_sizes = {file: size for file, size in target.file_sizes.items() if file in approved_files}
            with try_exclusive_lock(target.lock_path) as is_acquired:
                approved_target = replace(target, file_sizes=file_sizes)
                if is_acquired:
                    _delete_target(warehouse, approved_target)
                targets.append(approved_target if is_acquired else replace(target, kept_reason=IN_USE_REASON))
    refresh_snapshot(warehouse)
    return targets


def _delete_target(warehouse: Warehouse, target: PruneTarget) -> None:
    if target.file_sizes and target.decisions:
        pruned_ids = warehouse.get_pruned_ids()
        for decision in target.decisions:
            if not pruned_ids.issuperset(filter(None, (decision.run_id, decision.fit_id))):
                warehouse.record_decision(decision)
        # After a power failure, no deletion may be on disk without its record.
        flush_to_disk(warehouse.root / "decisions")
    for file in target.file_sizes:
        file.unlink(missing_ok=True)
    for directory in sorted(target.subdirectories, reverse=True):
        if is_link_free(directory, warehouse.root):
            with suppress(OSError):  # it is not empty, or is already removed
                directory.rmdir()
