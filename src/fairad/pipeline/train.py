"""Fit, calibrate and store a detector. Only normal images outside the test partition are used here."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fairad.data.image_statistics import compute_map_level
from fairad.pipeline import worker_tasks
from fairad.pipeline.calibrators import Calibrator, HeldOutScores
from fairad.pipeline.jobs import Job
from fairad.pipeline.latency_budget import LatencyExceededError
from fairad.pipeline.map_writer import get_held_out_map_name
from fairad.pipeline.prepared_category import PreparedCategory
from fairad.pipeline.training_overlap import write_training_thumbnails
from fairad_schemas import tables
from fairad_schemas.errors import RunError
from fairad_schemas.identity import FitIdentity
from fairad_schemas.metadata import get_utc_now
from fairad_schemas.profiles import Profile
from fairad_warehouse.files import compute_directory_sha256
from fairad_warehouse.reader import MODEL_DIRECTORY_NAME, StoredFit
from fairad_warehouse.staging import FitTransaction, StageCost, open_fit_transaction, write_profile
from fairad_warehouse.store import Warehouse


@dataclass
class _FitImageRow:
    """A row of `fit_images`."""

    position: int
    path: str
    pixel_sha256: str
    rows_offered: int | None
    coreset_rows: list[int] = field(default_factory=list)
    coreset_ranks: list[int] = field(default_factory=list)


def get_or_train_fit(job: Job, identity: FitIdentity, calibrator: Calibrator) -> tuple[StoredFit, list[StageCost]]:
    """Return the verified fit, and the costs of its stages if it was not stored already."""
    return _get_or_create_fit(job.context.warehouse, identity, partial(_train_detector, job, calibrator))


def get_or_import_fit(warehouse: Warehouse, identity: FitIdentity, held_out: HeldOutScores) -> StoredFit:
    """Return the fit of a model that was trained elsewhere, which consists of its held-out scores."""

    def publish_scores(transaction: FitTransaction) -> None:
        _write_held_out_scores(transaction, held_out)
        transaction.publish_fit()

    fit, _ = _get_or_create_fit(warehouse, identity, publish_scores)
    return fit


def _get_or_create_fit(
    warehouse: Warehouse, identity: FitIdentity, create_fit: Callable[[FitTransaction], None]
) -> tuple[StoredFit, list[StageCost]]:
    with open_fit_transaction(warehouse, identity) as transaction:
        if transaction:
            create_fit(transaction)
    fit = warehouse.get_fit(identity.id)
    try:
        unverified_names = set(fit.require_metadata().files)
        if identity.detector:
            fit.verify_model()
            unverified_names -= set(fit.list_required_files())
        fit.verify_files(unverified_names)
    except RunError as error:
        raise RunError(
            f"{error} A detector may write only in `save`. If the directory was damaged, retire this run "
            "with `fairad retire`, then run again."
        ) from error
    return fit, transaction.stage_costs if transaction else []


def _train_detector(job: Job, calibrator: Calibrator, transaction: FitTransaction) -> None:
    model_directory = transaction.directory / MODEL_DIRECTORY_NAME
    transaction.get_peak_memory = job.context.workers.pop_peak_memory

    def fit_detector() -> Profile:
        request = job.create_fit_request(job.data.split.fit)
        result = job.get_worker().call(worker_tasks.fit_and_save_detector, request, model_directory)
        transaction.write_table(tables.fit.FitImages, _build_fit_image_rows(job, result))
        write_training_thumbnails(transaction.directory, job.image_provider)
        return Profile(augmentation=result.augmentation)

    augmentation = transaction.run_stage("fit", fit_detector, Profile).augmentation
    try:
        held_out = calibrator.compute_held_out_scores(job, transaction)
    except LatencyExceededError:
        transaction.remove_staging_directory()
        raise
    profile = held_out.profile.model_copy(update={"augmentation": augmentation})
    _write_held_out_scores(transaction, held_out)
    statistics_rows = _build_statistics_rows(job.data, held_out.paths, transaction.directory)
    transaction.write_table(tables.fit.NormalImageStatistics, statistics_rows)
    model_sha256 = transaction.run_stage("freeze", partial(compute_directory_sha256, model_directory))
    write_profile(transaction.directory / StoredFit.profile_file, profile)
    transaction.publish_fit(model_sha256=model_sha256, frozen_at=get_utc_now(), witness_score=held_out.probe_score)


def _write_held_out_scores(transaction: FitTransaction, held_out: HeldOutScores) -> None:
    rows = [
        {"position": position, "path": path, "score": score}
        for position, (path, score) in enumerate(zip(held_out.paths, held_out.scores, strict=True))
    ]
    transaction.write_table(tables.fit.HeldOutScores, rows)


def _build_fit_image_rows(job: Job, result: worker_tasks.FitResult) -> list[_FitImageRow]:
    paths = job.data.split.fit
    pixel_hashes = job.resolve_pixel_hashes(paths, result.array_digests)
    rows_per_image = result.rows_per_image
    rows = [
        _FitImageRow(position, path, pixel_sha256, rows_per_image)
        for position, (path, pixel_sha256) in enumerate(zip(paths, pixel_hashes, strict=True))
    ]
    for rank, bank_row in enumerate(result.bank_rows):
        if not rows_per_image or not 0 <= bank_row < rows_per_image * len(rows):
            raise RunError(f"Row {bank_row} of the memory bank comes from no fit image.")
        row = rows[bank_row // rows_per_image]
        row.coreset_rows.append(bank_row)
        row.coreset_ranks.append(rank)
    return rows


def _build_statistics_rows(
    data: PreparedCategory, held_out_paths: list[str], fit_directory: Path
) -> list[dict[str, Any]]:
    """Return the rows of `good_looks`, the reference for drift detection."""
    map_files = {path: fit_directory / get_held_out_map_name(index) for index, path in enumerate(held_out_paths)}
    rows = []
    for path in (*data.split.fit, *data.split.validation):
        metadata = data.image_metadata[path]
        row = {"path": path, "height": metadata.height, "width": metadata.width, "is_deep": metadata.is_16_bit}
        if path in map_files and map_files[path].exists():
            anomaly_map = np.load(map_files[path])
            row |= {"map_level": compute_map_level(anomaly_map), "map_peak": float(anomaly_map.max())}
        rows.append(row | vars(metadata.statistics))
    return rows
