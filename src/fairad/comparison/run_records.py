"""The stored and the failed inspection runs, as the records that a comparison reads."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self

from fairad.validation.rows import Row
from fairad_warehouse.catalog import Catalog

# The columns are the fields of `EvaluatedRun`. $1 is the metric.
_EVALUATED_RUNS_QUERY = """
SELECT run_id, run.protocol, run.category, run.model, run.seed, dataset, requested.dataset_version, accepted, fitting,
    resolution, requested_at, value, ci_low, ci_high, replicates, min_class_group_count,
    models_tried, settings_tried, runs_tried, validation_settings_tried, validation_runs_tried,
    settings, train_normal, val_normal, format_version, shots, stress,
    run_id IN (SELECT run_id FROM dataset_images WHERE mask_sha256 IS NOT NULL) AS has_masks,
    metric_code <> arg_max(metric_code, requested_at)
        OVER (PARTITION BY run.protocol, run.category, run.dataset_version, accepted) AS has_older_metric_code
FROM run_summaries AS run
JOIN requested_runs AS requested USING (run_id)
LEFT JOIN (SELECT run_id, settings FROM runs) USING (run_id)
LEFT JOIN test_set_trials USING (run_id)
LEFT JOIN validation_trials USING (run_id)
LEFT JOIN (FROM metrics WHERE metric = $1) USING (run_id)
LEFT JOIN (FROM resamples WHERE metric = $1) USING (run_id)
LEFT JOIN (
    SELECT run_id, least(
        count(DISTINCT group_id) FILTER (is_anomaly), count(DISTINCT group_id) FILTER (NOT is_anomaly)
    ) AS min_class_group_count
    FROM split_manifest WHERE partition = 'test' GROUP BY run_id
) USING (run_id)
ORDER BY run.protocol, run.category, run.model, run.seed
"""
# The columns are the fields of `FailedRun`.
_FAILED_RUNS_QUERY = """
SELECT run_id, protocol, dataset_version, category, model, seed, detail, superseded
FROM failed_requests WHERE study = 'inspection' ORDER BY protocol, category, model, seed
"""


class ComparisonKey(NamedTuple):
    """Two runs are directly comparable if their keys are equal."""

    protocol: str
    category: str
    dataset_version: str

    @classmethod
    def from_row(cls, row: Row) -> Self:
        return cls(row["protocol"], row["category"], row["dataset_version"])


@dataclass(frozen=True)
class RunRecord:
    """One model and seed on one category."""

    run_id: str
    protocol: str
    dataset_version: str
    category: str
    model: str
    seed: int

    @property
    def comparison_key(self) -> ComparisonKey:
        return ComparisonKey.from_row(vars(self))

    @property
    def seed_group_key(self) -> tuple[ComparisonKey, str]:
        """The key shared by the runs that differ from this one only in their seed."""
        return self.comparison_key, self.model

    def __str__(self) -> str:
        return f"{self.model} on {self.category} ({self.run_id[:8]})" if self.model else f"run {self.run_id}"


@dataclass(frozen=True)
class FailedRun(RunRecord):
    detail: str
    superseded: bool


@dataclass(frozen=True)
class EvaluatedRun(RunRecord):
    """A stored run with its estimate of one metric: `value`, its interval, and its bootstrap `replicates`."""

    dataset: str
    accepted: bool
    fitting: str
    resolution: str | None
    requested_at: datetime
    value: float
    ci_low: float
    ci_high: float
    replicates: list[float]
    min_class_group_count: int
    has_older_metric_code: bool | None
    models_tried: int
    settings_tried: int
    runs_tried: int
    settings: str
    train_normal: int
    val_normal: int
    shots: int | None
    stress: str | None
    format_version: int
    has_masks: bool
    validation_settings_tried: int | None = None
    validation_runs_tried: int | None = None

    @property
    def has_accepted_value(self) -> bool:
        return self.accepted and self.value is not None


type RunsByModel = dict[str, list[EvaluatedRun]]
"""Each model's runs, one per seed."""
type RunsByCategory = dict[str, RunsByModel]


def load_evaluated_runs(catalog: Catalog, metric: str) -> dict[str, EvaluatedRun]:
    """Return the inspection runs by run id."""
    return {row["run_id"]: EvaluatedRun(**row) for row in catalog.query_rows(_EVALUATED_RUNS_QUERY, metric)}


def load_failed_runs(catalog: Catalog) -> list[FailedRun]:
    return [FailedRun(**row) for row in catalog.query_rows(_FAILED_RUNS_QUERY)]


def strip_shot_count(protocol: str) -> str:
    """Return the protocol name shared by a learning curve's runs, which are never ranked against each other."""
    return re.sub(r"\+shots-\d+", "", protocol)
