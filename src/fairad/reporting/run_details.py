"""The per-image rows of inspection runs, from which the report builds its plots and tables."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fairad.validation.rows import Row
from fairad_schemas.arrays import Floats
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.reader import StoredRun

LABELED_SCORES_QUERY = "(FROM scores JOIN split_manifest USING (run_id, partition, position, path) ORDER BY path)"


@dataclass(frozen=True)
class RunDetails:
    """An accepted run: its files, its row of `summary`, and its rows of the views that the other fields name."""

    stored_run: StoredRun
    summary: Row
    scores: list[Row]
    pimo_curve: list[Row]
    breakdown: list[Row]

    @property
    def model(self) -> str:
        return str(self.summary["model"])

    @cached_property
    def test_scores(self) -> dict[str, Row]:
        """The rows of `scores` in the test partition, by image path."""
        return {row["path"]: row for row in self.scores if row["partition"] == "test"}

    def select_scores(self, partition: str, is_anomaly: bool) -> Floats:
        return np.array(
            [row["score"] for row in self.scores if row["partition"] == partition and row["is_anomaly"] == is_anomaly]
        )


def load_run_details(catalog: Catalog, summaries: list[Row], stored_runs: dict[str, StoredRun]) -> list[RunDetails]:
    run_ids = [summary["run_id"] for summary in summaries]
    scores = catalog.group_rows_by_run(LABELED_SCORES_QUERY, run_ids)
    pimo_curves = catalog.group_rows_by_run("pimo_curve", run_ids)
    breakdowns = catalog.group_rows_by_run("breakdown", run_ids)
    return [
        RunDetails(
            stored_run=stored_runs[run_id],
            summary=summary,
            scores=scores[run_id],
            pimo_curve=pimo_curves[run_id],
            breakdown=breakdowns[run_id],
        )
        for run_id, summary in zip(run_ids, summaries, strict=True)
    ]
