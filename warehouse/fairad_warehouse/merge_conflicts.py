"""Find the conflicts between two warehouses. Every rule is symmetric, so the direction of a merge does not matter."""

import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

import pyarrow as pa

from fairad_schemas.audits import CategoryAudit
from fairad_schemas.model_names import parse_model_reference
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.catalog_tables import build_published_table, build_warehouse_tables
from fairad_warehouse.files import read_parquet
from fairad_warehouse.inventory import Artifact, Inventory, get_fit_id
from fairad_warehouse.reader import StoredRun

_EXECUTION_FILE_NAMES = frozenset({"stages.parquet", "pilots.parquet"})
_EXECUTION_COLUMNS = frozenset({"frozen_at", "first_test_at", "created_at", "latency_ms"})
"""These tables and columns differ between two executions that have the same results."""
_HISTORY_TABLE_NAMES = ("request_log", "decisions", "registrations")
_DISPLACED_RUNS_QUERY = """
SELECT run.run_id, failure.run_id AS failed_run_id, min(coalesce(replaced_by, successor.run_id)) AS successor_id
FROM published AS run
LEFT JOIN replaced_tests USING (run_id)
LEFT JOIN failed_requests AS failure USING (series)
LEFT JOIN (FROM published SEMI JOIN current_runs USING (run_id)) AS successor USING (series)
WHERE list_contains($1::VARCHAR[], run.run_id)
    AND run.run_id NOT IN (SELECT run_id FROM current_runs UNION ALL FROM retired_runs)
GROUP BY ALL
"""


@dataclass(frozen=True, order=True)
class Resolution:
    """One way to resolve a conflict.

    Attributes:
        description: Its effect.
        commands: The shell commands to run before merging again. Empty if `description` says what to do.
    """

    description: str
    commands: tuple[str, ...] = ()


@dataclass(frozen=True, order=True)
class MergeConflict:
    """A disagreement between two warehouses.

    Attributes:
        kind: `content`, `current run`, `failed request`, `retirement`, `version` or `audit`.
        subject: The id, version label or audit digest that it concerns.
        description: What differs.
        resolutions: The alternatives, of which one suffices.
    """

    kind: Literal["content", "current run", "failed request", "retirement", "version", "audit"]
    subject: str
    description: str
    resolutions: tuple[Resolution, ...]


def find_conflicts(first: Inventory, second: Inventory) -> list[MergeConflict]:
    first, second = sorted((first, second), key=lambda inventory: inventory.root)
    conflicts = [
        *_find_content_conflicts(first, second),
        *_find_version_conflicts(first, second),
        *_find_audit_conflicts(first, second),
        *_find_displaced_runs(first, second),
    ]
    for inventory, other in ((first, second), (second, first)):
        conflicts += _find_retirement_conflicts(inventory, other)
        conflicts += _find_pilot_conflicts(inventory, other)
    return sorted(set(conflicts))


def list_pilots(run: StoredRun) -> list[tuple[str, datetime]]:
    """Return each pilot's run id, and when `run` began. A table that cannot be read is the gate's to report."""
    table = _read_table(run.directory / "pilots.parquet")
    return [(row["pilot_run_id"], row["began_at"]) for row in table.to_pylist()] if table else []


def _find_content_conflicts(first: Inventory, second: Inventory) -> Iterator[MergeConflict]:
    def is_conflicting(first_copy: Artifact, second_copy: Artifact) -> bool:
        is_retired = first.is_retired(first_copy) and second.is_retired(second_copy)
        return not is_retired and not _have_same_results(first_copy, second_copy)

    fit_ids = {key for key, fit in first.fits.items() if key in second.fits and is_conflicting(fit, second.fits[key])}
    # The runs of a conflicting fit are moved with it.
    run_ids = {
        key
        for key, run in first.runs.items()
        if key in second.runs and get_fit_id(run) not in fit_ids and is_conflicting(run, second.runs[key])
    }
    for artifact_id in fit_ids | run_ids:
        resolutions = tuple(
            Resolution(f"Keep the one in {kept.root}", _create_exclusion_commands(other, kept, artifact_id))
            for kept, other in ((first, second), (second, first))
        )
        subject = f"the fit {artifact_id}" if artifact_id in fit_ids else _describe_run(first.runs[artifact_id])
        yield MergeConflict("content", artifact_id, f"Both have {subject}, with different content.", resolutions)


def _find_pilot_conflicts(inventory: Inventory, other: Inventory) -> Iterator[MergeConflict]:
    """Two executions of a pilot are not interchangeable: it must precede the runs that waited for it."""
    for run_id in inventory.live_runs.keys() - other.runs.keys():
        for pilot_id, began_at in list_pilots(inventory.runs[run_id]):
            pilot = other.runs.get(pilot_id)
            if pilot and pilot.metadata and pilot.metadata.published_at > began_at and pilot_id in inventory.runs:
                description = f"Both have {_describe_run(pilot)}, but that in {other.root} is too late to be a pilot."
                commands = _create_exclusion_commands(other, inventory, pilot_id)
                resolution = Resolution(f"Keep the one in {inventory.root}", commands)
                yield MergeConflict("content", pilot_id, description, (resolution,))


def _find_retirement_conflicts(inventory: Inventory, other: Inventory) -> Iterator[MergeConflict]:
    """Find the runs of `inventory` that only `other` has retired, or whose fit it has."""
    reasons = {
        artifact_id: decision.reason
        for decision in other.decisions
        for artifact_id in (decision.run_id, decision.fit_id)
        if decision.kind == "retirement" and artifact_id and artifact_id not in inventory.retired_ids
    }
    for run_id, run in inventory.live_runs.items():
        retired_id = run_id if run_id in reasons else get_fit_id(run)
        if retired_id in reasons:
            subject = _describe_run(run) if retired_id == run_id else f"the fit of {_describe_run(run)}"
            description = f"{other.root} has retired {subject}, and {inventory.root} has not."
            command = _create_retire_command(inventory, run_id, str(reasons[retired_id]))
            yield MergeConflict("retirement", run_id, description, (Resolution("Retire it in both", (command,)),))


def _find_version_conflicts(first: Inventory, second: Inventory) -> Iterator[MergeConflict]:
    """Report the first conflicting version of each pair of names, since its resolution includes the later ones."""
    reported_names = set()
    for first_label, first_version in first.versions.items():
        for second_label, second_version in second.versions.items():
            names = (parse_model_reference(first_label)[0], parse_model_reference(second_label)[0])
            if first_label == second_label:
                if first_version.id == second_version.id and _have_same_results(first_version, second_version):
                    continue
                description = f"{first_label} is a different model in each warehouse."
            elif first_version.id == second_version.id:
                description = f"The run {first_version.id} is both {first_label} and {second_label}."
            elif first_label.casefold() == second_label.casefold():
                description = f"{first_label} and {second_label} differ only in case."
            else:
                continue
            if names not in reported_names:
                reported_names.add(names)
                resolutions = tuple(
                    Resolution(
                        f"Unregister {label} and its later versions in {inventory.root}, and retire their tests. "
                        "Their fits and runs are still merged",
                        _create_unregister_commands(inventory, label),
                    )
                    for inventory, label in ((first, first_label), (second, second_label))
                )
                yield MergeConflict("version", first_label, description, resolutions)


def _find_audit_conflicts(first: Inventory, second: Inventory) -> Iterator[MergeConflict]:
    def collect_groups(audit: CategoryAudit) -> set[frozenset[str]]:
        return {frozenset(member.path for member in group.members) for group in audit.groups}

    for digest, audit in first.audits.items():
        if digest in second.audits and collect_groups(audit) != collect_groups(second.audits[digest]):
            resolutions = tuple(
                Resolution(
                    f"Keep the one in {kept.root}",
                    _create_move_commands(other, [other.warehouse.audits_directory / digest]),
                )
                for kept, other in ((first, second), (second, first))
            )
            yield MergeConflict("audit", digest, f"The audits of {audit.category} link different images.", resolutions)


def _find_displaced_runs(first: Inventory, second: Inventory) -> Iterator[MergeConflict]:
    """Find the runs that are current in one warehouse, and would not be in their union. The SQL views decide."""
    inventories = (first, second)
    if not all(inventory.runs or inventory.requests for inventory in inventories):
        return
    runs = first.runs | second.runs
    tables = [build_warehouse_tables(inventory.warehouse) for inventory in inventories]
    with Catalog.connect() as catalog:
        catalog.disable_threads()
        catalog.load_tables({}, ())
        current_ids = []
        for inventory, own_tables in zip(inventories, tables, strict=True):
            # After an interrupted merge, the request log is complete, and some of its runs are still to be copied.
            known_ids = inventory.runs.keys() | {item.run_id for item in inventory.requests if item.status != "failed"}
            _load_history(catalog, [runs[run_id] for run_id in known_ids & runs.keys()], [own_tables])
            current_ids.append(set(catalog.query_table("SELECT run_id FROM current_runs")["run_id"].to_pylist()))
        _load_history(catalog, list(runs.values()), tables)
        rows = catalog.query_rows(_DISPLACED_RUNS_QUERY, sorted(current_ids[0] | current_ids[1]))
    for row in rows:
        run = runs[row["run_id"]]
        owner, other = inventories if run.id in current_ids[0] else inventories[::-1]
        if row["successor_id"] and not row["failed_run_id"]:
            successor = runs[row["successor_id"]]
            description = f"The run {successor.id} would replace {_describe_run(run)} in {owner.root}."
            resolutions = tuple(
                Resolution(f"Keep {kept.id}", _create_discard_commands(inventories, discarded, kept))
                for kept, discarded in ((run, successor), (successor, run))
            )
            yield MergeConflict("current run", run.id, description, resolutions)
        else:
            description = f"A later request in {other.root} failed, which would hide {_describe_run(run)}."
            resolution = Resolution(f"Repeat the run's command in {owner.root}. It is a cache hit, and a newer request")
            yield MergeConflict("failed request", run.id, description, (resolution,))


def _load_history(catalog: Catalog, runs: Sequence[StoredRun], table_sets: Sequence[dict[str, pa.Table]]) -> None:
    catalog.create_table("published", build_published_table(runs, runs))
    for name in _HISTORY_TABLE_NAMES:
        catalog.create_table(name, pa.concat_tables(tables[name] for tables in table_sets))


def _have_same_results(first: Artifact, second: Artifact) -> bool:
    """Compare the tables, which include the hashes of the model and the maps."""
    if first.metadata is None or second.metadata is None or first.identity_json != second.identity_json:
        return False
    first_records = first.metadata.files
    second_records = second.metadata.files
    for name in (first_records.keys() | second_records.keys()) - _EXECUTION_FILE_NAMES:
        if name.endswith(".parquet") and first_records.get(name) != second_records.get(name):
            tables = [_read_table(artifact.directory / name) for artifact in (first, second)]
            results = [
                table.drop_columns(_EXECUTION_COLUMNS.intersection(table.column_names))
                for table in tables
                if table is not None
            ]
            if len(results) < len(tables) or not results[0].equals(results[1]):
                return False
    return True


def _read_table(file: Path) -> pa.Table | None:
    try:
        return read_parquet(file)
    except OSError, pa.ArrowException:
        return None


def _describe_run(run: StoredRun) -> str:
    if run.metadata is None:
        return f"the run {run.id}"
    identity = run.metadata.identity
    return f"the run {run.id} ({identity.model} on {identity.category}, seed {identity.seed})"


def _create_discard_commands(inventories: Collection[Inventory], run: StoredRun, kept: StoredRun) -> tuple[str, ...]:
    """Retire `run` wherever it is. Move it instead if that would also retire a fit that the other warehouse uses."""
    commands: list[str] = []
    fit_id = get_fit_id(run)
    user_ids = {key for item in inventories for key, user in item.live_runs.items() if get_fit_id(user) == fit_id}
    for inventory in inventories:
        if run.id not in inventory.live_runs:
            continue
        if fit_id and len(user_ids) > 1 and user_ids & inventory.live_runs.keys() == {run.id}:
            commands += _create_move_commands(inventory, [inventory.runs[run.id].directory])
        else:
            commands.append(_create_retire_command(inventory, run.id, f"replaced by {kept.id}"))
    return tuple(commands)


def _create_exclusion_commands(inventory: Inventory, kept: Inventory, artifact_id: str) -> tuple[str, ...]:
    """Move a run, or a fit with its runs, out of `inventory`. A version whose run would be lost goes too."""
    runs = [run for run in inventory.runs.values() if artifact_id in (run.id, get_fit_id(run))]
    directories = [run.directory for run in runs]
    if artifact_id in inventory.fits:
        directories.append(inventory.fits[artifact_id].directory)
    lost_ids = {run.id for run in runs} - kept.runs.keys()
    labels_by_name: dict[str, str] = {}
    for label, version in inventory.versions.items():
        if version.id in lost_ids:
            labels_by_name.setdefault(parse_model_reference(label)[0], label)
    commands = [line for label in labels_by_name.values() for line in _create_unregister_commands(inventory, label)]
    return (*commands, *_create_move_commands(inventory, directories))


def _create_unregister_commands(inventory: Inventory, first_label: str) -> tuple[str, ...]:
    """A test stores its model's label, so it would be taken for a test of the model that keeps the label."""
    name, _ = parse_model_reference(first_label)
    labels = [label for label in inventory.versions if parse_model_reference(label)[0] == name]
    labels = labels[labels.index(first_label) :]
    commands = [
        _create_retire_command(inventory, run_id, f"{run.metadata.identity.model} was unregistered")
        for run_id, run in inventory.live_runs.items()
        if run.metadata and run.metadata.identity.model in labels
    ]
    paths = [inventory.versions[label].directory for label in labels]
    paths += [inventory.warehouse.registrations_directory / f"{label}.json" for label in labels]
    return (*commands, *_create_move_commands(inventory, filter(Path.exists, paths)))


def _create_retire_command(inventory: Inventory, run_id: str, reason: str) -> str:
    return shlex.join(["fairad", "retire", run_id, "--why", reason, "--warehouse", str(inventory.root)])


def _create_move_commands(inventory: Inventory, paths: Iterable[Path]) -> tuple[str, ...]:
    directory = f"{inventory.root.resolve()}-conflicts"
    return (shlex.join(["mkdir", "-p", directory]), shlex.join(["mv", *map(str, paths), directory]))
