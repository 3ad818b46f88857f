"""Recompute the dataset hashes and pixel metrics for `validate --deep`. SQL compares them with the stored values."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from fairad.data.hashed_manifest import UNREADABLE_FILE_HASH, build_hashed_manifest
from fairad.metrics.canonical import resize_anomaly_map
from fairad.pipeline.dataset_origin import DatasetOrigin
from fairad.pipeline.map_reader import MapReader
from fairad.runtime import progress
from fairad_schemas.protocols import CalibrationProtocol, InspectionProtocol
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.recompute import build_evaluation_set

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class _RecomputedPixelMetrics:
    run_columns: dict[str, Any]
    """Columns of the run's row in `deep_runs`."""
    image_rows: Rows
    resample_rows: Rows


def recompute_runs(runs: Sequence[StoredRun]) -> dict[str, Rows]:
    """Return the rows of the `deep_*` tables, by table name."""
    tables: dict[str, Rows] = defaultdict(list)
    hash_dataset = cache(_hash_dataset)
    for run in progress.track_progress(runs, "Recomputing runs", len(runs)):
        run_row: dict[str, Any] = {"run_id": run.id}
        tables["deep_runs"].append(run_row)
        if run.require_metadata().identity.study not in (InspectionProtocol.study, CalibrationProtocol.study):
            continue
        image_rows = hash_dataset(DatasetOrigin.from_run(run))
        run_row["dataset_present"] = bool(image_rows)
        tables["deep_dataset_images"] += _add_run_id(image_rows, run.id)
        try:
            pixel_metrics = _recompute_pixel_metrics(run)
        except Exception as error:  # corrupt maps and tables can raise any exception
            run_row["problem"] = f"the pixel metrics cannot be recomputed: {error}"
            continue
        if pixel_metrics:
            run_row.update(pixel_metrics.run_columns)
            tables["deep_pixel_scores"] += _add_run_id(pixel_metrics.image_rows, run.id)
            tables["deep_resamples"] += _add_run_id(pixel_metrics.resample_rows, run.id)
    return tables


def _add_run_id(rows: Rows, run_id: str) -> Rows:
    return [row | {"run_id": run_id} for row in rows]


def _hash_dataset(origin: DatasetOrigin) -> Rows:
    """Return one row per readable image, or no rows if the dataset is unavailable."""
    category = origin.load_category()
    images = build_hashed_manifest(category).images if category else []
    return [vars(image) for image in images if image.content_sha256 != UNREADABLE_FILE_HASH]


def _recompute_pixel_metrics(run: StoredRun) -> _RecomputedPixelMetrics | None:
    """Return None if the run stores no maps."""
    if run.require_metadata().identity.study != InspectionProtocol.study:
        return None
    protocol = InspectionProtocol.from_parameters(run.parameters)
    if protocol.image_only:
        return None
    manifest = run.read_table("split_manifest")
    map_reader = _create_map_reader(run, manifest.to_pylist(), protocol)
    weights = build_evaluation_set(run, manifest).get_pixel_weights(protocol.resamples)
    if run.has_unbounded_sort_buffer:
        result = map_reader.compute_pixel_metrics(weights, sort_buffer_size=sys.maxsize)
    else:
        result = map_reader.compute_pixel_metrics(weights)

    run_columns = vars(result.metadata) | {
        "curve_fpr": sorted(point.fpr for point in result.pimo_curve),
        "curve_tpr": sorted(point.tpr for point in result.pimo_curve),
    }
    paths = [row["path"] for row in map_reader.evaluated_rows]
    image_rows = [
        vars(image_metrics) | {"path": path, "aupimo": aupimo}
        for path, image_metrics, aupimo in zip(paths, result.per_image, result.per_image_aupimo, strict=True)
    ]
    stored_metrics = run.read_table("metrics")["metric"].to_pylist()  # lacks the metrics added since the run
    resample_rows = [
        {"metric": metric, "replicates": estimate.replicates}
        for metric, estimate in result.metrics.items()
        if metric in stored_metrics
    ]
    return _RecomputedPixelMetrics(run_columns, image_rows, resample_rows)


def _create_map_reader(run: StoredRun, manifest_rows: Rows, protocol: InspectionProtocol) -> MapReader:
    """Before 0.3.0, runs upsampled with their machine's OpenCV. Use this machine's if it reproduces their maps."""
    if protocol.resolution == "native":
        opencv_reader = MapReader(run.directory, manifest_rows, protocol, resize_anomaly_map)
        means = {row["path"]: row["map_mean"] for row in run.read_table("pixel_scores").to_pylist()}
        if opencv_reader.has_map_means(means):
            return opencv_reader
    return MapReader(run.directory, manifest_rows, protocol)
