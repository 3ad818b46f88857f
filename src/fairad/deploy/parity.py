"""Compare the outputs of an ONNX file with those of the original detector, on the run's own images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import cv2
import numpy as np

from fairad.data import images
from fairad.data.image_statistics import compute_image_statistics
from fairad.data.previews import PREVIEWS_FILENAME, read_available_previews
from fairad.deploy.onnx.session import ONNX_RUNTIME_LABEL, OnnxSession
from fairad.deploy.reference_statistics import ReferenceStatistics
from fairad.detectors.process import DetectorProcess
from fairad.metrics.canonical import resize_anomaly_map
from fairad.pipeline.dataset_origin import find_unchanged_samples
from fairad.pipeline.stored_model import StoredModel
from fairad.runtime import progress
from fairad_schemas.arrays import Array
from fairad_schemas.errors import RunError, format_truncated_list, pluralize_count

ParitySampleKind = Literal["test image", "good photo", "stored preview"]

_MAX_ROW_COUNTS: dict[ParitySampleKind, int] = {"test image": 24, "good photo": 6, "stored preview": 6}
_COMPARED_MAP_COUNT = 2


@dataclass(frozen=True)
class ParitySample:
    path: str
    kind: ParitySampleKind
    load_pixels: Callable[[], Array]
    stored_score: float | None = None
    """None if the detector must score the image again."""


@dataclass(frozen=True)
class ParityRow:
    """A row of the `parity` table."""

    path: str
    kind: ParitySampleKind
    threshold: float
    score: float
    onnx_score: float
    onnx_is_anomalous: bool
    map_change: float | None


@dataclass(frozen=True)
class ParityResult:
    rows: list[ParityRow]
    """Those of the valid images."""
    invalid_paths: list[str]
    """The verdict on these images ignores the score."""
    durations: list[float]
    """The seconds of each call of the ONNX file."""
    resized_count: int
    """The rows whose image was resized to the shape of a portable file, for both the file and the detector."""


def select_parity_samples(model: StoredModel, is_16_bit: bool) -> list[ParitySample]:
    """Return the candidates in replay order: test images, or else fit images, or without the dataset previews."""
    return _select_test_images(model) or _select_fit_images(model) or _select_previews(model, is_16_bit)


def replay_samples(
    samples: list[ParitySample],
    process: DetectorProcess,
    session: OnnxSession,
    threshold: float,
    reference: ReferenceStatistics,
) -> ParityResult:
    """Replay the first samples, until enough valid images are compared."""
    rows: list[ParityRow] = []
    invalid_paths = []
    durations = []
    resized_count = 0
    max_row_count = min(_MAX_ROW_COUNTS[samples[0].kind], len(samples)) if samples else 0
    for sample in progress.track_progress(samples, "Replaying through ONNX Runtime", max_row_count):
        if len(rows) == max_row_count:
            break
        pixels = sample.load_pixels()
        if pixels.dtype != session.dtype:
            continue
        score = sample.stored_score
        is_resized = not session.accepts(pixels)
        if is_resized and session.image_shape:
            pixels = cv2.resize(pixels, session.image_shape[::-1])
            score = None
        onnx_output, seconds = session.time_call(pixels)
        durations.append(seconds)
        measures = reference.get_frame_measures(pixels, compute_image_statistics(pixels, process.preprocessing.region))
        is_valid = reference.validity_limits.is_valid(measures)
        if onnx_output.is_valid != is_valid:
            raise RunError(
                f"{sample.path} has is_valid={onnx_output.is_valid} in ONNX Runtime, and {is_valid} in fairad. "
                "Pass --no-onnx to export without the file."
            )
        if not is_valid:
            invalid_paths.append(sample.path)
            continue
        resized_count += is_resized
        map_change = None
        if score is None or len(rows) < _COMPARED_MAP_COUNT:
            (recomputed_score,), anomaly_maps = process.score_images([process.preprocessing(pixels)], with_maps=True)
            if score is None:
                score = recomputed_score
            if anomaly_maps and onnx_output.anomaly_map is not None:
                map_change = _compute_relative_map_error(anomaly_maps[0], onnx_output.anomaly_map)
        rows.append(
            ParityRow(
                path=sample.path,
                kind=sample.kind,
                threshold=threshold,
                score=score,
                onnx_score=onnx_output.score,
                onnx_is_anomalous=onnx_output.is_anomalous,
                map_change=map_change,
            )
        )
    return ParityResult(rows, invalid_paths, durations, resized_count)


def format_parity_summary(result: ParityResult) -> str:
    rows = result.rows
    sample_kind = rows[0].kind
    max_difference = max(abs(row.onnx_score - row.score) for row in rows)
    summary = (
        f"{ONNX_RUNTIME_LABEL} replayed {pluralize_count(len(rows), sample_kind)}: every verdict is the same, "
        f"and no score differs by more than {max_difference:.1e}."
    )
    if result.resized_count:
        summary += f" For this check, {result.resized_count} of them had to be resized to the file's input size."
    if result.invalid_paths:
        summary += f" Both also reject {format_truncated_list(result.invalid_paths)} as invalid, whatever the score."
    if sample_kind == "stored preview":
        summary += " The dataset is no longer at its recorded path, so the run's previews were used instead."
    return summary


def _select_test_images(model: StoredModel) -> list[ParitySample]:
    """Start with the highest and the lowest score, then those near the threshold, where an error flips the verdict."""
    run = model.run
    samples = find_unchanged_samples(run, ["test"])
    if not samples:
        return []
    scores = {row["path"]: row["score"] for row in run.read_table("scores").to_pylist()}
    samples = sorted(samples, key=lambda sample: abs(scores[sample.path] - model.threshold.threshold))
    extremes = [select(samples, key=lambda sample: scores[sample.path]) for select in (max, min)]
    return [
        ParitySample(
            path=sample.path,
            kind="test image",
            load_pixels=partial(images.read_image, sample.file, sample.path),
            stored_score=scores[sample.path] if run.has_reproducible_scores else None,
        )
        for sample in dict.fromkeys([*extremes, *samples])
    ]


def _select_fit_images(model: StoredModel) -> list[ParitySample]:
    return [
        ParitySample(sample.path, "good photo", partial(images.read_image, sample.file, sample.path))
        for sample in find_unchanged_samples(model.run, ["fit"])
    ]


def _select_previews(model: StoredModel, is_16_bit: bool) -> list[ParitySample]:
    def decode_at_original_size(jpeg: bytes, row: dict[str, Any]) -> Array:
        pixels = cv2.resize(images.decode_image(jpeg, row["path"]), (row["width"], row["height"]))
        if is_16_bit:
            return (pixels * (model.preprocessing.white_level / 255)).astype(np.uint16)
        return pixels

    run = model.run
    run.verify_files([PREVIEWS_FILENAME])
    rows_by_path = {row["path"]: row for row in run.read_table("split_manifest").to_pylist()}
    return [
        ParitySample(path, "stored preview", partial(decode_at_original_size, jpeg, rows_by_path[path]))
        for path, jpeg in read_available_previews(run.directory, rows_by_path).items()
    ]


def _compute_relative_map_error(detector_map: Array, onnx_map: Array) -> float:
    """Return the largest pixel difference, as a fraction of the largest magnitude in `detector_map`."""
    expected_map = resize_anomaly_map(detector_map, onnx_map.shape)
    max_magnitude = np.abs(expected_map).max() or 1
    return float(np.abs(onnx_map - expected_map).max() / max_magnitude)
