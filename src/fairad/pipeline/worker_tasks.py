"""The functions that run in a detector's worker. None of them receives a dataset path, a label or a mask."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import numpy as np

from fairad.detectors.base import Detector, MemoryBank
from fairad.detectors.preprocessing import PreprocessedImage, Preprocessing
from fairad.detectors.scoring import compute_probe_score, get_image_batch_slices, score_preprocessed_images
from fairad.detectors.spec import DetectorSpec
from fairad.embeddings.patch_cache import use_embedding_cache
from fairad.pipeline.image_cache import CachedImage
from fairad.pipeline.map_writer import AnomalyMapWriter
from fairad.provenance.user_code import track_imports
from fairad.runtime import progress
from fairad.runtime.latency import describe_machine, measure_latency, select_latency_sample
from fairad.runtime.memory import stack_with_mmap, use_spill_directory
from fairad_schemas.arrays import Array
from fairad_schemas.augmentation import AugmentationChoice
from fairad_schemas.errors import RunError
from fairad_schemas.metadata import get_utc_now
from fairad_schemas.profiles import Latency
from fairad_warehouse.files import translate_write_errors

NO_MAPS_MESSAGE = "The detector gives no maps, so it has no pixel metrics: pass --image-only."
_LATENCY_SHIFT_PIXELS = 5
_BATCH_DEPENDENCE_TOLERANCE = 1e-4


@dataclass(frozen=True)
class FitRequest:
    spec: DetectorSpec
    preprocessing: Preprocessing
    images: Sequence[CachedImage]
    seed: int
    embedding_cache_directory: Path | None


@dataclass(frozen=True)
class FitResult:
    array_digests: list[str]
    """The digest of each array that the detector received."""
    bank_rows: list[int]
    """For each row of the memory bank: `image_index * rows_per_image + patch_index`."""
    rows_per_image: int | None
    augmentation: AugmentationChoice | None = None


@dataclass(frozen=True)
class FoldResult:
    array_digests: list[str]
    held_out_scores: list[float]
    synthetic_defect_scores: list[float]
    augmentation: AugmentationChoice | None


@dataclass(frozen=True)
class ImageScores:
    """A model's outputs for the test partition. Each list has one element per image."""

    started_at: datetime
    scores: list[float]
    unbatched_scores: list[float | None]
    """For a few images, the score in a batch of one."""
    unbatched_map_differences: list[float | None]
    latency_ms: float | None = None


def fit_and_save_detector(request: FitRequest, model_directory: Path) -> FitResult:
    with track_imports(request.spec.user_code):
        detector, bank, array_digests = _fit_detector(request)
        model_directory.mkdir()
        detector.save(model_directory)
    if bank is None:
        return FitResult(array_digests, [], None)
    # Images may differ in tile count, so each gets a row range as long as the largest image's.
    tile_counts = np.array(
        [len(request.preprocessing.get_tile_boxes(image.original_shape)) for image in request.images]
    )
    rows_per_image = int(tile_counts.max()) * bank.rows_per_image
    first_rows = (tile_counts.cumsum() - tile_counts) * bank.rows_per_image
    image_indices = np.maximum(np.searchsorted(first_rows, bank.rows, side="right") - 1, 0)
    bank_rows = bank.rows - first_rows[image_indices] + image_indices * rows_per_image
    return FitResult(array_digests, bank_rows.tolist(), rows_per_image, bank.augmentation)


def fit_and_score_fold(
    request: FitRequest,
    held_out_images: Sequence[CachedImage],
    map_writers: Sequence[AnomalyMapWriter],
    synthetic_defect_images: Sequence[CachedImage],
) -> FoldResult:
    preprocessing = request.preprocessing
    cache_directory = request.embedding_cache_directory
    with track_imports(request.spec.user_code):
        detector, bank, array_digests = _fit_detector(request)
        scores = score_cached_images(
            detector, preprocessing, held_out_images, map_writers, "Scoring the fold", cache_directory
        )
        (unbatched_score,) = score_cached_images(
            detector, preprocessing, held_out_images[:1], (), "Scoring the fold", cache_directory
        )
        if abs(unbatched_score - scores[0]) > _BATCH_DEPENDENCE_TOLERANCE * np.abs(scores).max():
            raise RunError(
                f"An image scores {scores[0]:.6g} in its batch but {unbatched_score:.6g} alone, so no threshold is "
                "valid. Make `score` treat each image independently."
            )
        synthetic_defect_scores = score_cached_images(
            detector, preprocessing, synthetic_defect_images, (), "Scoring synthetic defects", None
        )
    return FoldResult(array_digests, scores, synthetic_defect_scores, bank.augmentation if bank else None)


def fit_and_measure_latency(request: FitRequest, limit_ms: float) -> Latency:
    with track_imports(request.spec.user_code):
        detector, _, _ = _fit_detector(request)
        compute_probe_score(detector, request.preprocessing.input_shape)  # the warm-up
        return measure_fit_latency(detector, request.preprocessing, select_latency_sample(request.images), limit_ms)


def measure_fit_latency(
    detector: Detector, preprocessing: Preprocessing, images: Sequence[CachedImage], limit_ms: float | None
) -> Latency:
    """Shift the fit images first, since a search is faster for patches that are in the bank."""

    def time_shifted_image(cached_image: CachedImage) -> float:
        image = cached_image.load_image(preprocessing)
        image = replace(image, pixels=np.roll(image.pixels, _LATENCY_SHIFT_PIXELS, axis=(0, 1)))
        _, _, seconds = _score_unbatched(detector, preprocessing, image, cached_image.is_16_bit)
        return seconds

    return measure_latency(lambda: list(map(time_shifted_image, images)), describe_machine(detector.device), limit_ms)


def score_test_images(
    detector: Detector,
    preprocessing: Preprocessing,
    images: Sequence[CachedImage],
    map_writers: Sequence[AnomalyMapWriter],
    embedding_cache_directory: Path | None,
    repeats_timing: bool,
) -> tuple[ImageScores, Latency]:
    """Score all images. Score a few again in batches of one, to measure batch dependence and latency."""
    started_at = get_utc_now()
    scores = score_cached_images(
        detector, preprocessing, images, map_writers, "Scoring test images", embedding_cache_directory
    )
    unbatched_scores: list[float | None] = [None] * len(images)
    map_differences: list[float | None] = [None] * len(images)

    def compare_unbatched(index: int) -> float:
        image = images[index].load_image(preprocessing)
        score, maps, seconds = _score_unbatched(detector, preprocessing, image, images[index].is_16_bit)
        if unbatched_scores[index] is None:  # later passes only measure the time
            unbatched_scores[index] = score
            if map_writers and not map_writers[index].is_display_only:
                if maps is None:
                    raise RunError(NO_MAPS_MESSAGE)
                map_differences[index] = map_writers[index].compute_relative_difference(maps[0])
        return seconds

    indices = select_latency_sample(range(len(images)))
    machine = describe_machine(detector.device)
    latency = measure_latency(lambda: list(map(compare_unbatched, indices)), machine, is_repeated=repeats_timing)
    return ImageScores(started_at, scores, unbatched_scores, map_differences, latency.milliseconds), latency


def score_cached_images(
    detector: Detector,
    preprocessing: Preprocessing,
    images: Sequence[CachedImage],
    map_writers: Sequence[AnomalyMapWriter],
    progress_label: str,
    embedding_cache_directory: Path | None,
) -> list[float]:
    """Return the scores. `map_writers` has one element per image, or is empty to skip the maps."""
    scores: list[float] = []
    batch_slices = get_image_batch_slices(len(images), preprocessing)
    for batch_slice in progress.track_progress(batch_slices, progress_label, len(batch_slices)):
        batch = [image.load_image(preprocessing) for image in images[batch_slice]]
        with use_embedding_cache(embedding_cache_directory):
            batch_scores, maps = score_preprocessed_images(detector, preprocessing, batch, with_maps=bool(map_writers))
        scores += batch_scores
        if maps is None and any(writer.shape for writer in map_writers):
            raise RunError(NO_MAPS_MESSAGE)
        for anomaly_map, writer in zip(maps or (), map_writers[batch_slice], strict=False):
            writer.write_map(anomaly_map)
    return scores


def _score_unbatched(
    detector: Detector, preprocessing: Preprocessing, image: PreprocessedImage, is_16_bit: bool
) -> tuple[float, list[Array] | None, float]:
    """Return the score, a list of the one map, and the seconds that preprocessing and scoring take."""
    # The cache has no original images, and the time of a resize does not depend on the pixel values.
    original_pixels = np.ones((*image.original_shape, 3), np.uint16 if is_16_bit else np.uint8)
    start_time = time.perf_counter()
    preprocessing(original_pixels)
    (score,), maps = score_preprocessed_images(detector, preprocessing, [image])
    return score, maps, time.perf_counter() - start_time


def _fit_detector(request: FitRequest) -> tuple[Detector, MemoryBank | None, list[str]]:
    """Fit a new detector on all tiles of the images. Also return the digest of each array that was loaded."""
    preprocessing = request.preprocessing
    detector = request.spec.factory.build_detector(request.spec.device)
    array_digests: list[str] = []
    tile_count = sum(len(preprocessing.get_tile_boxes(image.original_shape)) for image in request.images)
    images = (image.load_image(preprocessing, array_digests) for image in request.images)
    tiles = (image.pixels[box] for image in images for box in preprocessing.get_tile_boxes(image.original_shape))
    cache_directory = request.images[0].file.parent
    with translate_write_errors(cache_directory):
        inputs = stack_with_mmap(tiles, (tile_count, *preprocessing.input_shape, 3), cache_directory)
    with use_embedding_cache(request.embedding_cache_directory), use_spill_directory(cache_directory):
        result = detector.fit(inputs, request.seed)
    return detector, result if isinstance(result, MemoryBank) else None, array_digests
