"""`fairad.review` and `fairad.retire`: record a person's decision about a run."""

from fairad.runtime.arguments import PathLike
from fairad_schemas.errors import InputError
from fairad_schemas.metadata import Decision, get_utc_now
from fairad_warehouse.gate import require_accepted_run
from fairad_warehouse.model_registry import find_version
from fairad_warehouse.snapshot import open_verified_catalog, refresh_snapshot
from fairad_warehouse.store import Warehouse


def review(run: str, *, by: str, warehouse: PathLike | None = None) -> Decision:
    """Record that a person has reviewed and approved a pilot run, or the corrected labels of a test.

    Args:
        run: `NAME`, `NAME@2`, or a unique prefix of a run id or a fit id.
        by: The reviewer's name.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.

    Returns:
        The stored decision.

    Raises:
        InputError: If `run` does not match exactly one run, or `by` is blank.
        RunError: If the run fails the gate.
    """
    store = Warehouse(warehouse)
    run_id = store.find_run(run).id
    reviewer = by.strip()
    if not reviewer:
        raise InputError(f"--by needs the reviewer's name, got {by!r}.")
    require_accepted_run(store, run_id, "it cannot be signed off")
    decision = Decision(kind="review", run_id=run_id, decided_at=get_utc_now(), reviewer=reviewer)
    _save_decision(store, decision)
    return decision


def retire(run: str, *, why: str, warehouse: PathLike | None = None) -> Decision:
    """Exclude a run, or a failed request, from the summaries and the gate. Nothing is deleted.

    A retired model no longer predicts or exports. The run's fit is retired too, unless it is intact and has the
    threshold of another accepted run.

    Args:
        run: `NAME@2`, or `NAME` for its active version, which rolls the name back. Or a unique prefix of a run id,
            or of a fit id, which retires the fit with all of its thresholds.
        why: The reason, which is stored with the decision.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.

    Returns:
        The stored decision.

    Raises:
        InputError: If `run` does not match exactly one run or request, or `why` is blank.
    """
    store = Warehouse(warehouse)
    reason = why.strip()
    if not reason:
        raise InputError(f"--why needs a reason, got {why!r}.")
    run_id = store.find_run_id(run)
    is_fit_id = not run_id.startswith(run) and find_version(store, run) is None
    if is_fit_id:
        requests = store.request_log.read_requests()
        fit_id = store.find_run(run_id).require_metadata().identity.fit_id
        other_run_ids = {request.run_id for request in requests if request.fit_id == fit_id} - {run_id}
    else:
        fit_id = _find_fit_to_retire(store, run_id)
        other_run_ids = set()
    decision = Decision(kind="retirement", run_id=run_id, decided_at=get_utc_now(), reason=reason, fit_id=fit_id)
    for other_run_id in sorted(other_run_ids - store.get_retired_ids()):
        store.record_decision(decision.model_copy(update={"run_id": other_run_id}))
    _save_decision(store, decision)
    return decision


def _find_fit_to_retire(warehouse: Warehouse, run_id: str) -> str | None:
    """Return the id of the run's fit, which may be the cause of the fault, or None if it has none or must be kept."""
    with open_verified_catalog(warehouse) as catalog:
        requests = catalog.query_rows("SELECT fit_id FROM requests WHERE run_id = $1 AND fit_id <> run_id", run_id)
        if not requests:
            return None
        fit_id: str = requests[0]["fit_id"]
        other_runs = catalog.query_rows(
            "FROM published JOIN verdicts USING (run_id) WHERE accepted AND fit_id = $1 AND run_id <> $2",
            fit_id,
            run_id,
        )
    if other_runs and warehouse.get_fit(fit_id).is_intact():
        return None
    return fit_id


def _save_decision(warehouse: Warehouse, decision: Decision) -> None:
    warehouse.record_decision(decision)
    refresh_snapshot(warehouse)
