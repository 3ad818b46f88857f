"""Resolve any name of a model: `NAME`, `NAME@2`, a fit id, a run id, a test's id, or the directory of an export."""

from dataclasses import dataclass

from fairad.pipeline.manual_threshold import read_manual_threshold
from fairad_schemas.errors import InputError, RunError
from fairad_schemas.protocols import CalibrationProtocol
from fairad_warehouse.model_registry import ModelVersion, find_version, find_version_by_run, verify_version
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.store import Warehouse, is_export


@dataclass(frozen=True)
class ResolvedModel:
    run: StoredRun
    """The run that fitted and calibrated the model. It is never a run of `test` or `stress`."""
    manual_threshold: float | None
    """Replaces the threshold of `run`."""
    is_path: bool
    """Whether `run` was opened from a directory that the user named."""
    version: ModelVersion | None
    """The version that the warehouse has registered for `run`."""


def resolve_model(name: str, warehouse: Warehouse) -> ResolvedModel:
    """Return the model that `name` refers to. Raise `RunError` if `warehouse` records that it is retired."""
    run = _find_run_or_export(name, warehouse)
    _require_not_retired(run, warehouse)
    manual_threshold = _get_manual_threshold(run)
    tested_run_id = run.require_metadata().identity.evidence.get("tested_run")
    if tested_run_id is None:
        return ResolvedModel(run, manual_threshold, is_export(name), _find_verified_version(run, warehouse))
    try:
        tested_run = warehouse.find_run(tested_run_id)
    except InputError as error:
        raise InputError(
            f"Run {run.id} is a test of the model {tested_run_id}, which is not in {warehouse.root}. "
            "Name the directory of its export."
        ) from error
    _require_not_retired(tested_run, warehouse)
    return ResolvedModel(tested_run, manual_threshold, False, _find_verified_version(tested_run, warehouse))


def resolve_run_ids(name: str, warehouse: Warehouse) -> list[str]:
    """Return the stored runs that `name` refers to, retired or not. An export refers to its run, or else its tests."""
    if not is_export(name):
        # `find_run` reports a version whose run is missing, on which no check would run.
        return [warehouse.find_run(name).id if find_version(warehouse, name) else warehouse.find_run_id(name)]
    exported_run = _find_run_or_export(name, warehouse)
    manual_threshold = _get_manual_threshold(exported_run)
    runs = [run for run in warehouse.list_runs() if run.metadata]
    if manual_threshold is None and any(run.id == exported_run.id for run in runs):
        return [exported_run.id]
    retired_ids = warehouse.get_retired_ids()
    test_run_ids = []
    for run in runs:
        evidence = run.require_metadata().identity.evidence
        is_test = evidence.get("tested_run") == exported_run.id and "stressed_run" not in evidence
        if is_test and run.id not in retired_ids and _get_manual_threshold(run) == manual_threshold:
            test_run_ids.append(run.id)
    if not test_run_ids:
        raise InputError(f"{warehouse.root} has no test of the model and threshold in {name}. Run `fairad test`.")
    return test_run_ids


def resolve_test_run(name: str, warehouse: Warehouse) -> StoredRun:
    """Return the run that `name` refers to. A model from `fit` has no test set, so return its latest test instead."""
    run = warehouse.find_run(name)
    if run.metadata is None or run.metadata.identity.study != CalibrationProtocol.study:
        return run
    from fairad_warehouse.snapshot import open_cached_catalog  # lazy: `predict` does not need DuckDB

    with open_cached_catalog(warehouse) as catalog:
        tests = catalog.query_rows("SELECT test_run FROM latest_tests WHERE run_id = $1", run.id)
    if not tests:
        raise InputError(f"The model {name} has no test images. Test it first, with `fairad test {name} DATA`.")
    return warehouse.find_run(tests[0]["test_run"])


def _find_run_or_export(name: str, warehouse: Warehouse) -> StoredRun:
    """Raise `InputError` if `name` is both a model and the directory of another model's export."""
    run = warehouse.find_run_or_export(name)
    if is_export(name) and (version := find_version(warehouse, name)) and version.run_id != run.id:
        raise InputError(
            f"'{name}' is both the model {version.label} and the export of another model. "
            f"Pass ./{name} for the export, or {version.run_id[:8]} for {version.label}."
        )
    return run


def _find_verified_version(run: StoredRun, warehouse: Warehouse) -> ModelVersion | None:
    if version := find_version_by_run(warehouse, run.id):
        verify_version(warehouse, version)
    return version


def _get_manual_threshold(run: StoredRun) -> float | None:
    evidence = run.require_metadata().identity.evidence
    if evidence.get("threshold_source") == "by_hand":
        return float(evidence["tested_threshold"]["threshold"])
    record = read_manual_threshold(run.directory)
    return record.threshold if record else None


def _require_not_retired(run: StoredRun, warehouse: Warehouse) -> None:
    fit_id = run.require_metadata().identity.fit_id
    for decision in warehouse.read_decisions():
        if decision.kind == "retirement" and (decision.run_id == run.id or (fit_id and decision.fit_id == fit_id)):
            subject = f"Run {run.id}" if decision.run_id == run.id else f"The fit {fit_id} of run {run.id}"
            if version := find_version_by_run(warehouse, run.id):
                subject = version.label
            raise RunError(f"{subject} was retired on {decision.decided_at:%Y-%m-%d}: {decision.reason}")
