"""Evaluate a fit and a threshold on a test partition, for `run`, `test`, `stress` and `import`."""

from dataclasses import dataclass
from datetime import datetime
from functools import partial

import numpy as np

from fairad.metrics.pixel import PixelMetricsResult
from fairad.pipeline.map_store import MapStore
from fairad.pipeline.prepared_category import PreparedCategory
from fairad.pipeline.score_sources import ScoreSource
from fairad.pipeline.split_tables import write_split_tables
from fairad.pipeline.thresholds import Threshold, read_held_out_scores
from fairad.pipeline.worker_tasks import ImageScores
from fairad_schemas import tables
from fairad_stats.estimate import Estimate
from fairad_stats.image import ScoredSamples
from fairad_stats.inspection import (
    EvaluationSet,
    compute_category_threshold_metrics,
    compute_facet_metrics,
    compute_image_metrics,
)
from fairad_warehouse.files import compute_directory_sha256
from fairad_warehouse.reader import MODEL_DIRECTORY_NAME, StoredFit
from fairad_warehouse.staging import RunTransaction


@dataclass(frozen=True)
class _ScoreRow:
    """A row of `scores`."""

    partition: str
    position: int
    path: str
    score: float
    score_alone: float | None = None
    flagged: bool | None = None
    aupimo: float | None = None
    map_change_alone: float | None = None


@dataclass(frozen=True)
class _FreezeRow:
    """The row of `freezes`, which shows that the model did not change once the test images were opened."""

    threshold: float
    model_sha256: str
    frozen_at: datetime
    first_test_at: datetime
    model_sha256_after: str
    latency_ms: float | None


def evaluate_run(
    data: PreparedCategory,
    fit: StoredFit,
    threshold: Threshold | None,
    source: ScoreSource,
    transaction: RunTransaction,
) -> None:
    """Score the test partition and write all result tables. Stages that finished before a crash are skipped.

    Args:
        data: The split to evaluate on.
        fit: The fit that `threshold` was calibrated on.
        threshold: None only for imported scores without validation scores.
        source: Supplies the test scores and maps.
        transaction: Receives the files. The caller publishes it.
    """
    map_store = MapStore(transaction.directory, data)
    threshold_value = threshold.threshold if threshold else None

    def record_split() -> None:
        write_split_tables(transaction, data, threshold)
        source.write_ground_truth(map_store)

    def record_results() -> None:
        test_set = _build_evaluation_set(data)
        pixel_result = None
        if not data.protocol.image_only:
            pixel_result = source.compute_pixel_metrics(map_store, test_set.get_pixel_weights(data.protocol.resamples))
            _write_pixel_tables(transaction, map_store, pixel_result)
        # A stored model's validation images are not part of the data that it is tested on.
        validation_scores = read_held_out_scores(fit) if data.split.validation else {}
        test_samples = test_set.to_scored_samples(test_scores.scores, data.protocol.resamples)
        metrics = _compute_image_metrics(data, test_samples, validation_scores, threshold_value)
        _write_metrics(transaction, metrics | (pixel_result.metrics if pixel_result else {}))
        _write_image_tables(
            transaction, data, test_samples, test_scores, validation_scores, threshold_value, pixel_result
        )

    transaction.run_stage(source.split_stage_name, record_split)
    test_scores = transaction.run_stage(source.score_stage_name, partial(source.score_images, map_store), ImageScores)
    transaction.run_stage("evaluate", record_results)
    if threshold and fit.require_metadata().identity.detector:
        _write_freeze_row(transaction, fit, threshold, test_scores)


def _build_evaluation_set(data: PreparedCategory) -> EvaluationSet:
    paths = data.split.test
    return EvaluationSet(
        groups=tuple(data.groups[path] for path in paths),
        is_anomaly=tuple(data.get_sample(path).is_anomaly for path in paths),
        is_pixel_excluded=tuple(path in data.pixel_exclusions for path in paths),
        test_digest=data.split.digests["test_digest"],
        dataset_version=data.manifest.version,
    )


def _list_pixel_evaluated_paths(data: PreparedCategory) -> list[str]:
    return [path for path in data.split.test if path not in data.pixel_exclusions]


def _compute_image_metrics(
    data: PreparedCategory, test_samples: ScoredSamples, validation_scores: dict[str, float], threshold: float | None
) -> dict[str, Estimate]:
    scores = np.array(list(validation_scores.values()))
    groups = np.array([data.groups[path] for path in validation_scores])
    metrics = compute_image_metrics(test_samples, threshold, (scores, groups), data.protocol)
    if data.protocol.one_model and len(scores):
        is_selected = [data.is_in_test_category(path) for path in validation_scores]
        category_validation = (scores[is_selected], groups[is_selected])
        metrics |= compute_category_threshold_metrics(test_samples, category_validation, data.protocol)
    return metrics


def _write_pixel_tables(transaction: RunTransaction, map_store: MapStore, result: PixelMetricsResult) -> None:
    paths = _list_pixel_evaluated_paths(map_store.data)
    rows = [vars(metrics) | {"path": path} for path, metrics in zip(paths, result.per_image, strict=True)]
    transaction.write_table(tables.inspection.MapRefs, map_store.create_reader().list_references())
    transaction.write_table(tables.inspection.PixelScores, rows)
    transaction.write_table(tables.inspection.PixelEvaluation, [result.metadata])
    transaction.write_table(tables.inspection.PimoCurve, result.pimo_curve)


def _write_metrics(transaction: RunTransaction, metrics: dict[str, Estimate]) -> None:
    metric_rows = [
        {"metric": name, "reason": estimate.reason, **estimate.to_row()} for name, estimate in metrics.items()
    ]
    resample_rows = [
        {"metric": name, "replicates": np.clip(estimate.replicates, 0, 1)}
        for name, estimate in metrics.items()
        if estimate.replicates is not None
    ]
    transaction.write_table(tables.common.Metrics, metric_rows)
    transaction.write_table(tables.inspection.Resamples, resample_rows)


def _write_image_tables(
    transaction: RunTransaction,
    data: PreparedCategory,
    test_samples: ScoredSamples,
    test_scores: ImageScores,
    validation_scores: dict[str, float],
    threshold: float | None,
    pixel_result: PixelMetricsResult | None,
) -> None:
    """Write `scores` and `breakdown`."""
    paths = data.split.test
    aupimo_by_path = {}
    facets = {"defect_type": [data.get_sample(path).defect_type for path in paths]}
    if pixel_result:
        evaluated_paths = _list_pixel_evaluated_paths(data)
        aupimo_by_path = dict(zip(evaluated_paths, pixel_result.per_image_aupimo, strict=True))
        defect_sizes = {
            path: metrics.defect_size for path, metrics in zip(evaluated_paths, pixel_result.per_image, strict=True)
        }
        facets["defect_size"] = [defect_sizes.get(path) for path in paths]

    rows = [
        _ScoreRow("validation", position, path, score)
        for position, (path, score) in enumerate(validation_scores.items())
    ]
    rows += [
        _ScoreRow(
            partition="test",
            position=position,
            path=path,
            score=score,
            score_alone=test_scores.unbatched_scores[position],
            flagged=None if threshold is None else score > threshold,
            aupimo=aupimo_by_path.get(path),
            map_change_alone=test_scores.unbatched_map_differences[position],
        )
        for position, (path, score) in enumerate(zip(paths, test_scores.scores, strict=True))
    ]
    transaction.write_table(tables.inspection.Scores, rows)
    facet_results = compute_facet_metrics(test_samples, facets, threshold, [aupimo_by_path.get(path) for path in paths])
    transaction.write_table(tables.inspection.Breakdown, [result.to_row() for result in facet_results])


def _write_freeze_row(transaction: RunTransaction, fit: StoredFit, threshold: Threshold, scores: ImageScores) -> None:
    (fit_row,) = fit.read_table("fits").to_pylist()
    row = _FreezeRow(
        threshold=threshold.threshold,
        model_sha256=fit_row["model_sha256"],
        frozen_at=fit_row["frozen_at"],
        first_test_at=scores.started_at,
        model_sha256_after=compute_directory_sha256(fit.directory / MODEL_DIRECTORY_NAME),
        latency_ms=scores.latency_ms,
    )
    transaction.write_table(tables.inspection.Freezes, [row])
