"""Call a detector's `score` on images or on a probe input, and validate its output."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from fairad.data.region import ImageShape
from fairad.detectors.base import Detector
from fairad.detectors.preprocessing import PreprocessedImage, Preprocessing
from fairad_schemas.arrays import Array, Floats
from fairad_schemas.errors import RunError
from fairad_stats.rng import StableGenerator

_BATCH_SIZE = 8


def get_image_batch_slices(image_count: int, preprocessing: Preprocessing) -> list[slice]:
    """With tiling, each batch is one image, since its tiles already fill several calls of `score`."""
    return _get_batch_slices(image_count, 1 if preprocessing.tile else _BATCH_SIZE)


def score_and_validate(detector: Detector, images: Floats) -> tuple[list[float], list[Array] | None]:
    """Return the detector's scores and maps. Raise `RunError` for a wrong shape or a non-finite value."""
    output = detector.score(images)
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise RunError("score() must return a pair (scores, maps), with None for maps if it does not localize.")
    scores, maps = output
    return _validate_scores(scores, len(images)), _validate_maps(maps, len(images))


def score_preprocessed_images(
    detector: Detector, preprocessing: Preprocessing, images: Sequence[PreprocessedImage], with_maps: bool = True
) -> tuple[list[float], list[Array] | None]:
    """Return each image's score, which is the maximum over its tiles, and its map, which covers the whole image."""
    image_boxes = [preprocessing.get_tile_boxes(image.original_shape) for image in images]
    tiles = [image.pixels[box] for image, boxes in zip(images, image_boxes, strict=True) for box in boxes]
    tile_scores: list[float] = []
    tile_maps: list[Array] = []
    for batch_slice in _get_batch_slices(len(tiles), _BATCH_SIZE):
        batch_scores, batch_maps = score_and_validate(detector, np.stack(tiles[batch_slice]))
        tile_scores += batch_scores
        if with_maps and batch_maps:
            tile_maps += batch_maps

    tile_offsets = accumulate(map(len, image_boxes), initial=0)
    image_slices = [slice(start, stop) for start, stop in pairwise(tile_offsets)]
    scores = [max(tile_scores[image_slice]) for image_slice in image_slices]
    if not tile_maps:
        return scores, None
    maps = [
        preprocessing.assemble_anomaly_map(tile_maps[image_slice], image.original_shape)
        for image_slice, image in zip(image_slices, images, strict=True)
    ]
    return scores, maps


# Stored fits are verified against their scores on these two inputs, so neither may change.
def create_pattern_probe(shape: ImageShape) -> Floats:
    """Return a batch of one image whose values are a multiplicative hash of their index."""
    indices = np.arange(shape[0] * shape[1] * 3, dtype=np.uint64)
    values = indices**2 * 2654435761 % 251 / 250
    return values.astype(np.float32).reshape(1, *shape, 3)


def create_noise_probe(shape: ImageShape) -> Floats:
    """Return a batch of one image of seeded uniform noise."""
    return StableGenerator(0).random((1, *shape, 3), np.float32)


def compute_probe_score(detector: Detector, shape: ImageShape) -> float | None:
    """Return the score of a fixed input, which a loaded model must reproduce; None if the detector rejects it."""
    probe = create_pattern_probe(shape)
    try:
        scores, _ = score_and_validate(detector, probe)
    except Exception:  # a detector may fail on an input that is so far out of distribution
        return None
    return scores[0]


def _get_batch_slices(item_count: int, batch_size: int) -> list[slice]:
    return [slice(start, start + batch_size) for start in range(0, item_count, batch_size)]


def _validate_scores(raw_scores: Any, image_count: int) -> list[float]:
    scores = _to_array(raw_scores)
    if scores.shape != (image_count,):
        raise RunError(f"score() returned scores of shape {scores.shape} for {image_count} images.")
    if not np.isfinite(scores).all():
        raise RunError("score() returned NaN or infinite scores.")
    score_list: list[float] = scores.astype(np.float64).tolist()
    return score_list


def _validate_maps(raw_maps: Any, image_count: int) -> list[Array] | None:
    if raw_maps is None:
        return None
    maps = [_to_array(anomaly_map) for anomaly_map in raw_maps]
    if len(maps) != image_count or any(anomaly_map.ndim != 2 for anomaly_map in maps):
        shape = (len(maps), *maps[0].shape) if maps else (0,)
        raise RunError(f"score() returned maps of shape {shape}; expected ({image_count}, height, width).")
    if not all(np.isfinite(anomaly_map).all() for anomaly_map in maps):
        raise RunError("score() returned maps with NaN or infinite values.")
    return maps


def _to_array(values: Any) -> Array:
    if hasattr(values, "detach"):  # a torch tensor
        values = values.detach().cpu()
    return np.asarray(values)
