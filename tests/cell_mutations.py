"""Mutation testing of the gate: change one random table cell of a run, and update the file hashes to match.

Each mutation is applied to its own copy of the run, so that one validation covers many mutations.
"""

import json
import re
import shutil
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pyarrow as pa

import fairad
from fairad_schemas.digests import compute_short_digest, compute_text_digest
from fairad_schemas.identity import ThresholdIdentity
from helpers import copy_with_hard_links
from run_editor import FIT_METADATA, RUN_METADATA, RunEditor

_SHA256_HEX_LENGTH = 64
_ROW_PREVIEW_LENGTH = 160
_VALUE_PREVIEW_LENGTH = 40


def _read_uncheckable_columns():
    """Return each `table.column` that the manual lists as impossible to recompute."""
    page = (Path(__file__).parents[1] / "docs/gate.md").read_text(encoding="utf-8")
    section = page.split("### What nothing can recompute")[1].split("\n#")[0]
    return set(re.findall(r"`(\w+\.\w+)`", section))


UNCHECKABLE_COLUMNS = _read_uncheckable_columns()


@dataclass
class CellMutation:
    column: str
    row_preview: str
    new_value: object
    detected_by: str | None = None


def copy_run_with_new_ids(original, salt):
    """Copy a run and its fit under new, valid ids that are derived from `salt`."""
    run = RunEditor(copy_with_hard_links(original.run_directory, original.run_directory.with_name("copy")))
    has_fit = original.fit_directory != original.run_directory
    new_ids = {}
    evidence = {}
    if has_fit:
        run.fit_directory = copy_with_hard_links(original.fit_directory, original.fit_directory.with_name("copy"))
        fit_id = _assign_new_id(run, FIT_METADATA, "fit_id", salt, {})
        (rule,) = run.read_table("thresholds").select(["rule", "level"]).to_pylist()
        new_ids = {"fit_id": fit_id, "threshold_id": ThresholdIdentity(fit_id=fit_id, **rule).id}
        evidence = {"fit_id": fit_id}
    new_ids["run_id"] = _assign_new_id(run, RUN_METADATA, "run_id", salt, evidence)

    tables = _read_nonempty_tables(run)
    for name, table in tables.items():
        for column in new_ids.keys() & table.column_names:
            tables[name] = _replace_column(tables[name], column, pa.repeat(new_ids[column], len(table)))
    run.write_tables(tables)
    if has_fit:
        run.fit_directory.rename(run.fit_directory.with_name(new_ids["fit_id"]))
    return RunEditor(run.run_directory.rename(run.run_directory.with_name(new_ids["run_id"])))


def sample_replacement_value(value, column_values, dtype, rng):
    """Sample a plausible value other than `value`: that of another row, a nearby value, or None."""
    candidates = [None, *(column_values[index] for index in rng.integers(len(column_values), size=2))]
    if pa.types.is_list(dtype):
        elements = list(value or [None])
        index = rng.integers(len(elements))
        elements[index] = sample_replacement_value(elements[index], elements, dtype.value_type, rng)
        candidates = [elements, elements, *candidates]
    elif pa.types.is_boolean(dtype):
        candidates += [True, False]
    elif pa.types.is_integer(dtype):
        candidates += [(value or 0) + 1, (value or 0) - 1]
    elif pa.types.is_floating(dtype):
        candidates += [(value or 0.5) * 0.99, (value or 0.5) * 0.5]
    elif pa.types.is_timestamp(dtype):
        candidates.append(None if value is None else value + timedelta(hours=1))
    else:
        is_sha256 = value is not None and len(value) == _SHA256_HEX_LENGTH
        text = compute_text_digest(value) if is_sha256 else f"{value}x"
        candidates += [text, text]
    candidates = [candidate for candidate in candidates if candidate != value]
    return candidates[rng.integers(len(candidates))]


def mutate_random_cell(run, rng):
    """Change one cell of `run`. The column is sampled uniformly from all tables."""
    tables = _read_nonempty_tables(run)
    columns = [(name, column) for name, table in tables.items() for column in table.column_names]
    table_name, column = columns[rng.integers(len(columns))]
    table = tables[table_name]
    row_index = rng.integers(len(table))
    dtype = table.field(column).type
    values = table[column].to_pylist()
    values[row_index] = sample_replacement_value(values[row_index], values, dtype, rng)
    run.write_tables({table_name: _replace_column(table, column, pa.array(values, dtype))})

    (row,) = table.slice(row_index, 1).to_pylist()
    return CellMutation(
        column=f"{table_name}.{column}",
        row_preview=str(list(row.values())[1:])[:_ROW_PREVIEW_LENGTH],
        new_value=str(values[row_index])[:_VALUE_PREVIEW_LENGTH],
    )


def run_mutation_trials(archive, study, trial_count, rng, warehouse):
    """Return `trial_count` mutations of the study's run, each with the validation mode that detected it.

    The directory `warehouse` is created and removed again.
    """
    original = RunEditor(archive.copy_study(study, warehouse))
    control = copy_run_with_new_ids(original, "unchanged")
    mutations = {}
    for trial_index in range(trial_count):
        run = copy_run_with_new_ids(original, str(trial_index))
        mutations[run.run_id] = mutate_random_cell(run, rng)

    for mode, deep in (("validate", False), ("--deep", True)):
        run_ids = [run_id for run_id, mutation in mutations.items() if not mutation.detected_by]
        if deep:
            run_ids = [run_id for run_id in run_ids if mutations[run_id].column not in UNCHECKABLE_COLUMNS]
        failures = fairad.validate([control.run_id, *run_ids], deep=deep, warehouse=warehouse).with_status("fail")
        failed_run_ids = {failure["scope"] for failure in failures}
        assert control.run_id not in failed_run_ids, failures
        for run_id in failed_run_ids:
            mutations[run_id].detected_by = mode
            shutil.rmtree(original.run_directory.with_name(run_id))
    shutil.rmtree(warehouse)
    return list(mutations.values())


def _assign_new_id(run, metadata_name, id_key, salt, evidence):
    """Add `salt` and `evidence` to the identity in the file `metadata_name`, and return the resulting id."""
    identity = json.loads(run.get_file_path(metadata_name).read_text())["identity"]
    identity["replaces"] = salt
    identity.get("evidence", {}).update(evidence)
    new_id = compute_short_digest(identity)
    run.update_metadata(lambda metadata: metadata.update({"identity": identity, id_key: new_id}), metadata_name)
    return new_id


def _read_nonempty_tables(run):
    tables = {name: run.read_table(name) for name in run.list_table_names()}
    return {name: table for name, table in tables.items() if len(table)}


def _replace_column(table, column, values):
    return table.set_column(table.column_names.index(column), table.field(column), values)
