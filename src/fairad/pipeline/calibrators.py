"""Calibrators: each scores normal images with a model that was not fitted on them, to set the threshold."""

import math
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Protocol

import numpy as np

from fairad.data.images import compute_pixel_sha256, read_image
from fairad.data.splitters.group_kfold import select_fold_training_paths
from fairad.data.synthetic import add_synthetic_defect, find_textured_location
from fairad.pipeline import worker_tasks
from fairad.pipeline.image_cache import CachedImage
from fairad.pipeline.jobs import Job
from fairad.pipeline.latency_budget import LatencyBudget, measure_detector
from fairad.pipeline.map_writer import AnomalyMapWriter, get_held_out_map_name
from fairad.runtime import progress
from fairad.runtime.threads import map_in_threads
from fairad_schemas import tables
from fairad_schemas.augmentation import AugmentationChoice
from fairad_schemas.profiles import Profile
from fairad_stats.rng import StableGenerator
from fairad_warehouse.staging import FitTransaction

_DEFECT_SIZE_FRACTIONS = (0.01, 0.03, 0.09)
"""Of the square root of the image's area."""
_DEFECT_CONTRASTS = (0.1, 0.25, 0.5)
_MAX_SYNTHETIC_DEFECT_FOLDS = 5


@dataclass(frozen=True)
class HeldOutScores:
    paths: list[str]
    scores: list[float]
    probe_score: float | None = None
    """The saved detector's score of the probe input."""
    profile: Profile = field(default_factory=Profile)
    """What was measured during the calibration."""


class Calibrator(Protocol):
    def compute_held_out_scores(self, job: Job, transaction: FitTransaction) -> HeldOutScores:
        """Also write the held-out maps. The fitted detector is already saved in `transaction`."""


class HoldoutCalibrator:
    """Scores the validation partition."""

    def compute_held_out_scores(self, job: Job, transaction: FitTransaction) -> HeldOutScores:
        return transaction.run_stage("calibrate", partial(_score_validation_images, job, transaction), HeldOutScores)


def _score_validation_images(job: Job, transaction: FitTransaction) -> HeldOutScores:
    paths = job.data.split.validation
    map_writers = [
        AnomalyMapWriter(transaction.directory / get_held_out_map_name(index)) for index in range(len(paths))
    ]
    with job.open_detector(transaction.directory) as process:
        probe_score = process.compute_probe_score()
        scores = process.call_task(
            worker_tasks.score_cached_images,
            job.get_images(paths),
            map_writers,
            "Scoring validation images",
            job.embedding_cache_directory,
        )
    return HeldOutScores(paths, scores, probe_score)


@dataclass(frozen=True)
class _FoldImageRow:
    """A row of `fold_images`."""

    fold: int
    role: str
    path: str
    pixel_sha256: str


@dataclass(frozen=True)
class _SyntheticDefectRow:
    """A row of `painted_scores`."""

    path: str
    size: int
    contrast: float
    score: float


@dataclass(frozen=True)
class _FoldRecord:
    scores: dict[str, float]
    image_rows: list[_FoldImageRow]
    synthetic_defect_rows: list[_SyntheticDefectRow]
    augmentation: AugmentationChoice | None = None


@dataclass(frozen=True)
class CrossFitCalibrator:
    """Scores each fold, with and without synthetic defects, by a model fitted on the other groups."""

    latency_budget: LatencyBudget | None = None

    def compute_held_out_scores(self, job: Job, transaction: FitTransaction) -> HeldOutScores:
        folds = job.data.split.folds
        assert folds is not None
        # Before the folds, which are wasted on a model that exceeds the budget.
        with job.open_detector(transaction.directory) as process:
            probe_score = process.compute_probe_score()
            profile = measure_detector(job, process, self.latency_budget)
        records = []
        for index, held_out_paths in enumerate(folds):
            with progress.use_label_prefix(f"{job.data.category.name} · fold {index + 1} of {len(folds)}"):
                score_fold = partial(_score_fold, job, transaction, index, held_out_paths)
                records.append(transaction.run_stage(f"fold {index}", score_fold, _FoldRecord))
        transaction.write_table(tables.fit.FoldImages, [row for record in records for row in record.image_rows])
        transaction.write_table(
            tables.fit.SyntheticDefectScores, [row for record in records for row in record.synthetic_defect_rows]
        )
        scores = {path: score for record in records for path, score in record.scores.items()}
        paths = job.data.split.held_out
        fold_augmentations = tuple(record.augmentation for record in records)
        if any(fold_augmentations):
            profile = profile.model_copy(update={"fold_augmentations": fold_augmentations})
        return HeldOutScores(paths, [scores[path] for path in paths], probe_score, profile)


def _score_fold(job: Job, transaction: FitTransaction, fold_index: int, held_out_paths: list[str]) -> _FoldRecord:
    data = job.data
    train_paths = select_fold_training_paths(data.split.fit, held_out_paths, data.groups)
    positions = {path: position for position, path in enumerate(data.split.held_out)}
    map_writers = [
        AnomalyMapWriter(transaction.directory / get_held_out_map_name(positions[path])) for path in held_out_paths
    ]
    rng = StableGenerator([job.seed, fold_index])
    defect_path = held_out_paths[int(rng.integers(len(held_out_paths)))]
    defects = _list_synthetic_defects(data.median_shape) if fold_index < _MAX_SYNTHETIC_DEFECT_FOLDS else []
    result = job.get_worker().call(
        worker_tasks.fit_and_score_fold,
        job.create_fit_request(train_paths),
        job.get_images(held_out_paths),
        map_writers,
        _create_synthetic_defect_images(job, defect_path, defects, rng),
    )

    train_hashes = job.resolve_pixel_hashes(train_paths, result.array_digests)
    image_rows = [
        _FoldImageRow(fold_index, "learnt", path, pixel_sha256)
        for path, pixel_sha256 in zip(train_paths, train_hashes, strict=True)
    ]
    image_rows += [
        _FoldImageRow(fold_index, "scored", path, data.image_metadata[path].pixel_sha256) for path in held_out_paths
    ]
    defect_rows = [
        _SyntheticDefectRow(defect_path, size, contrast, score)
        for (size, contrast), score in zip(defects, result.synthetic_defect_scores, strict=True)
    ]
    scores = dict(zip(held_out_paths, result.held_out_scores, strict=True))
    return _FoldRecord(scores, image_rows, defect_rows, result.augmentation)


def _list_synthetic_defects(image_shape: tuple[int, int]) -> list[tuple[int, float]]:
    """Return pairs of an odd diameter in pixels and a contrast."""
    side_length = math.sqrt(math.prod(image_shape))
    sizes = dict.fromkeys(2 * max(round(fraction * side_length / 2), 1) + 1 for fraction in _DEFECT_SIZE_FRACTIONS)
    return list(product(sizes, _DEFECT_CONTRASTS))


def _create_synthetic_defect_images(
    job: Job, path: str, defects: list[tuple[int, float]], rng: StableGenerator
) -> list[CachedImage]:
    """Add each defect at the original resolution, so that it is downscaled like a real one."""
    preprocessing = job.preprocessing
    cache = job.image_provider.populate_cache()
    pixels = read_image(job.data.get_sample(path).file, path)
    shape = (pixels.shape[0], pixels.shape[1])
    is_16_bit = pixels.dtype == np.uint16
    if preprocessing.region:
        region_mask = preprocessing.region.get_mask(shape)
        location = find_textured_location(pixels * region_mask[..., None], region_mask, rng)
    else:
        location = find_textured_location(pixels, None, rng)

    def save_defect_image(defect: tuple[int, float]) -> CachedImage:
        size, contrast = defect
        image = add_synthetic_defect(pixels, location, size, contrast, preprocessing.white_level if is_16_bit else 255)
        file = cache.directory / f"synthetic-{compute_pixel_sha256(image)}.npy"
        np.save(file, preprocessing.resize_image(image))
        return CachedImage(file, is_16_bit, shape)

    return map_in_threads(save_defect_image, defects)
