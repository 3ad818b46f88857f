"""The gate's verdict on stored runs, and its check of an ONNX export."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from fairad_schemas.display import TabularResult
from fairad_schemas.errors import RunError, format_truncated_list, pluralize_count
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.checks import SQL_DIRECTORY, read_check
from fairad_warehouse.snapshot import open_verified_catalog
from fairad_warehouse.store import Warehouse

_DETAIL_COLUMN_INDEX = 3
"""A check's query returns run id, status, path and detail, by position."""
_MAX_LISTED_FAILURES = 3


class RequirementLimits(NamedTuple):
    """The arguments of the SQL macro `requirements`. None means no limit."""

    max_fpr: float | None = None
    max_fnr: float | None = None
    max_latency_ms: float | None = None


@dataclass(frozen=True, repr=False)
class Verdict(TabularResult):
    """The result of the gate. `to_pandas()` returns `checks`.

    Attributes:
        checks: The rows of the view `acceptance`, each with the check's reason (`why`) and remedy (`fix`).
        runs: The evaluated runs, including failed requests, and whether each is `accepted`.
        historical: The entries of the warehouse directory that fairad does not load.
        requirements: The `answer` for each run and limit, or None if no limit was given.
            It does not affect `passed`.
        is_bundle: Whether the runs were read from a bundle, whose images, maps and weights are only attested.
    """

    checks: pa.Table
    runs: pa.Table
    historical: list[str]
    requirements: pa.Table | None = None
    is_bundle: bool = False

    @property
    def passed(self) -> bool:
        """Whether no check failed. Warnings do not count."""
        return "fail" not in self.checks["status"].to_pylist()

    @property
    def meets_requirements(self) -> bool:
        """Whether every run meets every limit. True if no limit was given."""
        return self.requirements is None or set(self.requirements["answer"].to_pylist()) == {"met"}

    def with_status(self, *statuses: str) -> list[dict[str, Any]]:
        """Filter `checks` by status.

        Args:
            *statuses: The statuses to keep, such as "fail" or "warn".

        Returns:
            One dictionary per matching row.
        """
        is_selected = pc.is_in(self.checks["status"], pa.array(statuses, pa.string()))
        rows: list[dict[str, Any]] = self.checks.filter(is_selected).to_pylist()
        return rows

    def _format_headline(self) -> str:
        statuses = self.checks["status"].to_pylist()
        parts = [
            "passed" if self.passed else "FAILED",
            pluralize_count(self.runs.num_rows, "run"),
            pluralize_count(statuses.count("fail"), "failure"),
            pluralize_count(statuses.count("warn"), "warning"),
        ]
        if attested_count := statuses.count("attested"):
            parts.append(f"{attested_count:,} attested")
        if self.requirements is not None:
            parts.append("requirements met" if self.meets_requirements else "requirements NOT met")
        return ", ".join(parts)

    def _get_table(self) -> pa.Table:
        return self.checks

    def _get_display_table(self) -> pa.Table:
        findings = pa.Table.from_pylist([*self.with_status("fail"), *self.with_status("warn")], self.checks.schema)
        return findings.select(["check_id", "scope", "status", "detail", "fix"])

    @classmethod
    def from_catalog(
        cls, catalog: Catalog, run_ids: Collection[str] | None = None, limits: RequirementLimits | None = None
    ) -> Self:
        """Read the verdict on `run_ids`, or on the whole warehouse if it is None."""
        run_id_filter = None if run_ids is None else list(run_ids)
        checks = catalog.query_table(
            "SELECT acceptance.*, why, fix FROM acceptance JOIN checks USING (check_id) "
            "WHERE $1::VARCHAR[] IS NULL OR list_contains($1, scope) ORDER BY scope, check_id",
            run_id_filter,
        )
        runs = catalog.query_table(
            "SELECT run_id, study, protocol, category, model, seed, accepted "
            "FROM judged JOIN verdicts USING (run_id) "
            "WHERE $1::VARCHAR[] IS NULL OR list_contains($1, run_id) ORDER BY protocol, category, model, seed, run_id",
            run_id_filter,
        )
        requirements = None
        if limits and any(limits):
            requirements = catalog.query_table(
                "FROM requirements($1, $2, max_latency := $3) WHERE $4::VARCHAR[] IS NULL OR list_contains($4, run_id)",
                *limits,
                run_id_filter,
            )
        historical_entries = catalog.query_table("FROM historical")["entry"].to_pylist()
        return cls(checks, runs, historical_entries, requirements, is_bundle=bool(catalog.query_rows("FROM bundle")))


def get_accepted_run_ids(warehouse: Warehouse, run_ids: Collection[str]) -> set[str]:
    """Return the subset of `run_ids` that passes the gate."""
    with open_verified_catalog(warehouse, run_ids, load_comparable_only=True) as catalog:
        accepted_runs = catalog.query_table("SELECT run_id FROM verdicts WHERE accepted")
    return set(accepted_runs["run_id"].to_pylist()) & set(run_ids)


def require_accepted_run(warehouse: Warehouse, run_id: str, consequence: str) -> None:
    """Raise `RunError` if the run fails the gate. `consequence` is a clause, such as "it is not stressed"."""
    if not get_accepted_run_ids(warehouse, [run_id]):
        raise RunError(f"Run {run_id} fails the gate, so {consequence}. See `fairad validate {run_id}`.")


def check_onnx_parity(parity: pa.Table) -> None:
    """Raise `RunError` if the table `parity` shows that the ONNX graph and the stored model disagree."""
    check = read_check(SQL_DIRECTORY / "exports/onnx_parity.sql")
    with Catalog.connect() as catalog:
        catalog.create_table("parity", parity)
        failures = catalog.query_table(check.query)[_DETAIL_COLUMN_INDEX].to_pylist()
    if failures:
        details = format_truncated_list(failures, _MAX_LISTED_FAILURES)
        raise RunError(f"The export fails {check.check_id}: {details}.\n{check.why} {check.fix}")
