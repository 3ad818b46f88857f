"""Build the Arrow tables of a catalog from the fits, runs and records of a warehouse."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from fairad_schemas.digests import to_canonical_json
from fairad_schemas.protocols import MVTEC_IMAGE_COUNTS, PROTOCOLS
from fairad_warehouse.audits import build_audit_tables
from fairad_warehouse.bundle import ExtractedBundle
from fairad_warehouse.checks import build_checks_table
from fairad_warehouse.model_registry import open_stored_versions
from fairad_warehouse.reader import StoredRun, Tables
from fairad_warehouse.store import Warehouse

RecomputedRows = Mapping[str, list[dict[str, Any]]]
"""The rows that `validate --deep` recomputes, by table name."""

ALL_STUDIES = frozenset(protocol.study for protocol in PROTOCOLS)
PUBLISHED_CONTEXT_KEYS = ("ledger_digest", "annotation_counts")
"""The keys of a run's context that the checks read. A bundle omits the others, which have local paths."""

_BATCH_RUN_COUNT = 100
"""Checking a run takes about 3 MB, and planning the checks of a batch takes as long as checking 20 runs."""
_STRING = pa.string()
_TIMESTAMP = pa.timestamp("us")
_RUN_COLUMNS = dict.fromkeys(("study", "protocol", "dataset_version", "series", "run_id", "fit_id"), _STRING)
_PUBLISHED_SCHEMA = pa.schema(
    {
        **_RUN_COLUMNS,
        "category": _STRING,
        "model": _STRING,
        "seed": pa.int64(),
        "published_at": _TIMESTAMP,
        "format_version": pa.int64(),
        "identity": _STRING,
        "parameters": _STRING,
        "named_checks": pa.list_(_STRING),
        "loaded": pa.bool_(),
        "ledger_digest": _STRING,
        "annotation_counts": _STRING,
        "data": _STRING,
    }
)
_REQUEST_LOG_SCHEMA = pa.schema(
    {
        "requested_at": _TIMESTAMP,
        "category": _STRING,
        "model": _STRING,
        "seed": pa.int64(),
        "status": _STRING,
        "detail": _STRING,
        **_RUN_COLUMNS,
    }
)
_DECISIONS_SCHEMA = pa.schema(
    {
        "kind": _STRING,
        "run_id": _STRING,
        "decided_at": _TIMESTAMP,
        "reviewer": _STRING,
        "reason": _STRING,
        "fit_id": _STRING,
    }
)


class ArtifactBatch(NamedTuple):
    """Runs and fits that are loaded together. `fit_ids` includes the fits of `runs`."""

    runs: list[StoredRun]
    fit_ids: set[str]


def split_into_batches(runs: Sequence[StoredRun], extra_fit_ids: Collection[str]) -> list[ArtifactBatch]:
    """Return at least one batch. The runs of a fit share a batch, so that no row is loaded twice."""
    if len(runs) <= _BATCH_RUN_COUNT:
        return [ArtifactBatch(list(runs), collect_fit_ids(runs).union(extra_fit_ids))]
    runs_by_fit = defaultdict(list)
    for run in runs:
        runs_by_fit[min(collect_fit_ids([run]), default=run.id)].append(run)
    batches = [ArtifactBatch([], set(extra_fit_ids) - collect_fit_ids(runs))]
    for fit_runs in runs_by_fit.values():
        if len(batches[-1].runs) >= _BATCH_RUN_COUNT:
            batches.append(ArtifactBatch([], set()))
        batches[-1].runs.extend(fit_runs)
        batches[-1].fit_ids.update(collect_fit_ids(fit_runs))
    return batches


def collect_studies(runs: Sequence[StoredRun]) -> set[str]:
    """Return the known studies of `runs`. Always include inspection, whose summary lists the unreadable runs."""
    studies = {run.metadata.identity.study for run in runs if run.metadata}
    return (studies & ALL_STUDIES) | {"inspection"}


def collect_fit_ids(runs: Sequence[StoredRun]) -> set[str]:
    """Return the ids of the fits of `runs` that are stored in directories of their own."""
    fit_ids = (run.metadata.identity.fit_id for run in runs if run.metadata and not run.has_embedded_fit)
    return {fit_id for fit_id in fit_ids if fit_id}


def load_batch_tables(
    warehouse: Warehouse, batch: ArtifactBatch, studies: Collection[str], recomputed_rows: RecomputedRows | None = None
) -> Tables:
    """Return the tables of the fits and runs in `batch`, apart from `published`."""
    # Lazy: the loader imports Pandera, which reading a snapshot does not need.
    from fairad_warehouse.loader import load_artifact_tables

    fits = [warehouse.get_fit(fit_id) for fit_id in sorted(batch.fit_ids)]
    if not isinstance(warehouse, ExtractedBundle):
        return load_artifact_tables(batch.runs, fits, studies, recomputed_rows or {})
    # A bundle gets the checks of `--deep` that need only tables, which are those of the runs without a detector.
    deep_run_rows = [
        {"run_id": run.id}
        for run in batch.runs
        if run.metadata and run.metadata.identity.study in ("class_split", "classification")
    ]
    tables = load_artifact_tables(batch.runs, fits, studies, {"deep_runs": deep_run_rows})
    return tables | {"stored_files": warehouse.restore_omitted_sizes(tables["stored_files"])}


def build_published_table(runs: Sequence[StoredRun], loaded_runs: Sequence[StoredRun]) -> pa.Table:
    loaded_run_ids = {run.id for run in loaded_runs}
    rows = [_build_published_row(run) | {"loaded": run.id in loaded_run_ids} for run in runs]
    return pa.Table.from_pylist(rows, _PUBLISHED_SCHEMA)


def build_warehouse_tables(
    warehouse: Warehouse, extra_run_ids: Collection[str] = (), deep_run_ids: Collection[str] = ()
) -> Tables:
    """Return the tables that do not come from a fit or a run. Hash every file of the versions of `deep_run_ids`."""
    from fairad_warehouse.loader import load_history_tables

    default_rows = [
        {"study": protocol.study, "base_name": protocol.base_name, "name": name, "value": value}
        for protocol in PROTOCOLS
        for name, value in protocol().to_parameters().items()
    ]
    count_rows = [
        {"category": category, "train": train_count, "test": test_count}
        for category, (train_count, test_count) in MVTEC_IMAGE_COUNTS.items()
    ]
    decision_rows = [dict(decision) for decision in warehouse.read_decisions()]
    tables = build_audit_tables(warehouse) | load_history_tables(open_stored_versions(warehouse), deep_run_ids)
    bundle_versions = []
    if isinstance(warehouse, ExtractedBundle):
        tables["version_files"] = warehouse.restore_omitted_sizes(tables["version_files"])
        bundle_versions.append(warehouse.manifest.fairad_version)
    return tables | {
        "bundle": pa.table({"fairad_version": pa.array(bundle_versions, _STRING)}),
        "checks": build_checks_table(),
        "protocol_defaults": pa.Table.from_pylist(default_rows),
        "official_counts": pa.Table.from_pylist(count_rows),
        "decisions": pa.Table.from_pylist(decision_rows, _DECISIONS_SCHEMA),
        "historical": pa.table({"entry": pa.array(warehouse.list_historical_entries(), _STRING)}),
        "request_log": build_request_log_table(warehouse),
        "named_runs": pa.table({"run_id": pa.array(list(extra_run_ids), _STRING)}),
    }


def build_request_log_table(warehouse: Warehouse) -> pa.Table:
    rows = [dict(request) for request in warehouse.request_log.read_requests()]
    return pa.Table.from_pylist(rows, _REQUEST_LOG_SCHEMA)


def _build_published_row(run: StoredRun) -> dict[str, Any]:
    if run.metadata is None:
        return {"run_id": run.id, "protocol": run.directory.parent.name}
    identity = run.metadata.identity
    return dict(identity) | {
        "run_id": run.id,
        "fit_id": identity.fit_id,
        "series": identity.series,
        "identity": run.identity_json,
        "parameters": to_canonical_json(run.parameters),
        "named_checks": identity.evidence.get("checks", []),
        "published_at": run.metadata.published_at,
        "ledger_digest": str(run.metadata.context.get("ledger_digest")),
        "annotation_counts": to_canonical_json(run.metadata.context.get("annotation_counts")),
        "data": str(run.metadata.context.get("data", "")).encode(errors="backslashreplace").decode(),
        "format_version": run.metadata.format_version,
    }
