"""The runs that a report shows, and the names of their models."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from fairad.pipeline.model_resolution import resolve_run_ids
from fairad.validation.rows import Row
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.gate import Verdict
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.store import Warehouse

# A test counts for every fit with the same `model_key`, as in `model_tests`.
_MODEL_RUNS_QUERY = """
SELECT DISTINCT other.run_id
FROM model_runs AS named
JOIN model_runs AS other ON other.fit_id = named.fit_id OR (other.model_key = named.model_key AND other.is_test)
WHERE list_contains($1::VARCHAR[], named.run_id)
"""


@dataclass(frozen=True)
class ReportScope:
    model_by_run_id: dict[str, str]
    """The shown runs, each with the verdict's name for its model, which is `NAME@N` for a named model."""
    is_single_model: bool

    @classmethod
    def from_verdict(cls, verdict: Verdict, is_single_model: bool) -> Self:
        return cls({run["run_id"]: run["model"] for run in verdict.runs.to_pylist()}, is_single_model)

    def select_rows(self, rows: Iterable[Row]) -> list[Row]:
        models = self.model_by_run_id
        return [row | {"model": models[row["run_id"]]} for row in rows if row["run_id"] in models]


def resolve_named_run_ids(name: str, warehouse: Warehouse, stored_runs: dict[str, StoredRun]) -> list[str]:
    """Return the runs that `name` refers to, and the runs whose models they test. They need not be current."""
    run_ids = resolve_run_ids(name, warehouse)
    tested_run_ids = [_get_tested_run_id(stored_runs[run_id]) for run_id in run_ids if run_id in stored_runs]
    return run_ids + [run_id for run_id in tested_run_ids if run_id in stored_runs]


def query_model_run_ids(catalog: Catalog, named_run_ids: list[str]) -> set[str]:
    """Return `named_run_ids`, and the other runs and tests of their models."""
    return {*named_run_ids, *catalog.query_table(_MODEL_RUNS_QUERY, named_run_ids)["run_id"].to_pylist()}


def _get_tested_run_id(run: StoredRun) -> str | None:
    return run.metadata.identity.evidence.get("tested_run") if run.metadata else None
