"""Execute a run transactionally, log its outcome, and build the result that a command returns."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Self

import pyarrow as pa

from fairad.runtime import progress
from fairad_schemas.display import TabularResult
from fairad_schemas.errors import FairadError, pluralize_count
from fairad_schemas.identity import RunIdentity
from fairad_schemas.metadata import RequestRecord, RequestStatus, get_utc_now
from fairad_schemas.protocols import is_on_validation
from fairad_warehouse.files import translate_write_errors
from fairad_warehouse.gate import Verdict
from fairad_warehouse.snapshot import open_verified_catalog
from fairad_warehouse.staging import RunTransaction, open_run_transaction
from fairad_warehouse.store import Warehouse

_INSPECTION_DISPLAY_COLUMNS = (
    "run_id", "protocol", "category", "model", "seed", "accepted",
    "image_auroc", "recall", "false_alarm_rate", "pixel_auroc", "pixel_aupro", "pixel_aupimo",
)  # fmt: skip


@dataclass(frozen=True)
class Outcome:
    """The outcome of one requested run.

    Attributes:
        run_id: The run's id, also if it failed.
        category: The dataset category.
        model: The model's label.
        seed: The model's seed.
        status: `ran`, `cached`, `failed`, or `waiting` for the pilot category.
        detail: Why the run failed or waits, or a warning about the model.
        error: The exception of a failed run.
        identity: Everything that the id is a hash of.
        requested_at: When the run was requested, in UTC.
    """

    run_id: str
    category: str
    model: str
    seed: int
    status: RequestStatus
    detail: str
    error: Exception | None = field(repr=False, compare=False)
    identity: RunIdentity = field(repr=False, compare=False)
    requested_at: datetime = field(repr=False, compare=False)

    @classmethod
    def from_identity(
        cls,
        identity: RunIdentity,
        status: RequestStatus,
        detail: str = "",
        error: Exception | None = None,
        requested_at: datetime | None = None,
    ) -> Self:
        return cls(
            run_id=identity.id,
            category=identity.category,
            model=identity.model,
            seed=identity.seed,
            status=status,
            detail=detail,
            error=error,
            identity=identity,
            requested_at=requested_at or get_utc_now(),
        )

    @property
    def published(self) -> bool:
        """Whether the run is stored in the warehouse."""
        return self.status in ("ran", "cached")


@dataclass(frozen=True, repr=False)
class RunResult(TabularResult):
    """The result of a command that creates runs. `to_pandas()` returns `summary`.

    Attributes:
        outcomes: One per requested run.
        summary: The rows of the study's summary view for these runs.
        metrics: Their metrics, with confidence intervals.
        verdict: The gate's verdict on these runs.
        warehouse: The directory in which they are stored.
        details: Further tables and views of the study by name, restricted to these runs.
    """

    outcomes: list[Outcome]
    summary: pa.Table
    metrics: pa.Table
    verdict: Verdict
    warehouse: Path
    details: dict[str, pa.Table]

    @property
    def ok(self) -> bool:
        """Whether no run failed and the gate accepts all published runs."""
        return self.verdict.passed and all(outcome.status != "failed" for outcome in self.outcomes)

    @property
    def run_ids(self) -> list[str]:
        """The ids of the published runs, in the order of `outcomes`."""
        return [outcome.run_id for outcome in self.outcomes if outcome.published]

    def _format_headline(self) -> str:
        status_counts = Counter(outcome.status for outcome in self.outcomes)
        statuses = ", ".join(f"{count} {status}" for status, count in status_counts.items())
        split = (
            " on validation" if any(is_on_validation(outcome.identity.protocol) for outcome in self.outcomes) else ""
        )
        return f"{pluralize_count(len(self.outcomes), 'run')}{split} ({statuses}), {'ok' if self.ok else 'NOT OK'}"

    def _get_table(self) -> pa.Table:
        return self.summary

    def _get_display_table(self) -> pa.Table:
        """Only the inspection summary is too wide to show whole."""
        if "pixel_aupimo" not in self.summary.column_names:
            return self.summary
        return self.summary.select(_INSPECTION_DISPLAY_COLUMNS)

    def _list_display_notes(self) -> list[str]:
        return [
            f"{outcome.model} on {outcome.category}: {outcome.detail}" for outcome in self.outcomes if outcome.detail
        ]


def execute_run(warehouse: Warehouse, identity: RunIdentity, create_run: Callable[[RunTransaction], None]) -> Outcome:
    """Call `create_run` to write and publish the run, unless it is stored. Return a failure as an outcome."""
    identity = warehouse.resolve_retired_identity(identity)
    requested_at = get_utc_now()
    try:
        with (
            translate_write_errors(warehouse.staging_directory),
            open_run_transaction(warehouse, identity) as transaction,
        ):
            if transaction:
                with progress.use_label_prefix(f"{identity.category} · {identity.model.partition('[')[0]}"):
                    create_run(transaction)
            return Outcome.from_identity(identity, "ran" if transaction else "cached", requested_at=requested_at)
    except (FairadError, OSError) as error:
        return Outcome.from_identity(identity, "failed", str(error), error, requested_at)


def log_outcome(warehouse: Warehouse, outcome: Outcome) -> Outcome:
    """Append the outcome to the request log, which makes its run the current one of its series."""
    identity = outcome.identity
    request = RequestRecord(
        requested_at=outcome.requested_at,
        study=identity.study,
        protocol=identity.protocol,
        dataset_version=identity.dataset_version,
        category=outcome.category,
        model=outcome.model,
        seed=outcome.seed,
        series=identity.series,
        run_id=outcome.run_id,
        fit_id=identity.fit_id,
        status=outcome.status,
        detail=outcome.detail.encode(errors="backslashreplace").decode(),
    )
    warehouse.request_log.append_request(request)
    return outcome


def build_run_result(
    warehouse: Warehouse,
    outcomes: Sequence[Outcome],
    summary_view: str = "run_summaries",
    metrics_view: str = "metrics",
    detail_views: Sequence[str] = ("breakdown", "validation_trials"),
    extra_run_ids: Sequence[str] = (),
) -> RunResult:
    """Update the snapshot, which validates the published runs, and read their results.

    The `detail_views` also include the runs in `extra_run_ids`.
    """
    run_ids = [outcome.run_id for outcome in outcomes if outcome.published]
    gated_run_ids = [*extra_run_ids, *run_ids]
    with open_verified_catalog(
        warehouse, gated_run_ids, [outcomes[0].identity.study], load_comparable_only=True, update_snapshot=True
    ) as catalog:
        tables = {view: catalog.select_runs(view, run_ids) for view in (summary_view, metrics_view)}
        details = {view: catalog.select_runs(view, gated_run_ids) for view in detail_views}
        verdict = Verdict.from_catalog(catalog, run_ids)
    return RunResult(list(outcomes), tables[summary_view], tables[metrics_view], verdict, warehouse.root, details)
