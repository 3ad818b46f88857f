"""One run of `fairad import`: evaluate scores and maps that were computed outside fairad."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

from fairad.data.map_files import read_map
from fairad.pipeline.calibrators import HeldOutScores
from fairad.pipeline.evaluate import evaluate_run
from fairad.pipeline.identity import build_attested_fit_identity, build_run_identity
from fairad.pipeline.map_store import MapStore
from fairad.pipeline.prepared_category import ImageProvider
from fairad.pipeline.score_sources import ScoreSource
from fairad.pipeline.split_tables import publish_run
from fairad.pipeline.submission import Submission
from fairad.pipeline.thresholds import calibrate_fit
from fairad.pipeline.train import get_or_import_fit
from fairad.pipeline.worker_tasks import ImageScores
from fairad.runtime.results import Outcome, execute_run, log_outcome
from fairad.runtime.threads import map_in_threads
from fairad_schemas.metadata import get_utc_now
from fairad_stats.threshold import ThresholdRule
from fairad_warehouse.staging import RunTransaction
from fairad_warehouse.store import Warehouse


@dataclass(frozen=True)
class ImportedScoreSource(ScoreSource):
    score_stage_name = "import"
    submission: Submission
    scratch_directory: Path

    @override
    def write_ground_truth(self, map_store: MapStore) -> None:
        image_provider = ImageProvider(map_store.data, self.scratch_directory)
        map_store.write_ground_truth(image_provider.populate_cache(map_store.data.split.test))

    @override
    def score_images(self, map_store: MapStore) -> ImageScores:
        map_files = self.submission.map_files
        writers = map_store.create_writers("test") | map_store.create_writers("validation")
        paths = [path for path in writers if path in map_files]
        map_in_threads(lambda path: writers[path].write_map(read_map(map_files[path])), paths, "Resizing maps")
        scores = [self.submission.scores[path] for path in map_store.data.split.test]
        return ImageScores(get_utc_now(), scores, [None] * len(scores), [None] * len(scores))


def execute_import_run(
    warehouse: Warehouse,
    submission: Submission,
    model_name: str,
    seed: int,
    scratch_directory: Path,
    dataset_context: Mapping[str, Any],
) -> Outcome:
    """Evaluate `submission`, and log the outcome."""
    data = submission.data
    scored_paths = [path for path in data.split.validation if path in submission.scores]  # all or none
    held_out = HeldOutScores(scored_paths, [submission.scores[path] for path in scored_paths])
    fit_identity = warehouse.resolve_retired_identity(
        build_attested_fit_identity(data, model_name, seed, submission.compute_digest(data.split.validation))
    )

    def create_run(transaction: RunTransaction) -> None:
        fit = get_or_import_fit(warehouse, fit_identity, held_out)
        threshold = None
        if scored_paths:
            threshold, _ = calibrate_fit(fit, data.groups, ThresholdRule.from_protocol(data.protocol))
        evaluate_run(data, fit, threshold, ImportedScoreSource(submission, scratch_directory), transaction)
        publish_run(transaction, data, threshold, dataset_context)

    identity = build_run_identity(
        data,
        fit_identity,
        changed_settings={},
        has_threshold=bool(scored_paths),
        submission_digest=submission.compute_digest(data.split.test),
    )
    return log_outcome(warehouse, execute_run(warehouse, identity, create_run))
