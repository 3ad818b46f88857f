"""Score new images with a stored model, through its ONNX file if it has one, and monitor them for drift."""

import os
import threading
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Self

import pyarrow as pa

from fairad.data.image_statistics import ImageStatistics, compute_image_statistics, compute_map_level
from fairad.deploy.drift import DRIFT_WINDOW_SIZE, Drift, DriftSample, detect_drift, format_drift_warning
from fairad.deploy.inputs import ImageInputs, InputImage, resolve_input_images
from fairad.deploy.prediction import Prediction
from fairad.deploy.prediction_writer import PredictionWriter
from fairad.deploy.reference_statistics import ReferenceStatistics
from fairad.detectors.base import Detector
from fairad.detectors.scoring import get_image_batch_slices
from fairad.pipeline.stored_model import StoredModel
from fairad.runtime import progress
from fairad.runtime.arguments import PathLike
from fairad.runtime.devices import validate_device
from fairad.runtime.threads import map_collecting_errors, map_in_threads
from fairad_schemas.arrays import Array
from fairad_schemas.errors import FairadWarning, InputError, format_truncated_list, raise_if_errors
from fairad_warehouse.export_record import get_verified_onnx_file

if TYPE_CHECKING:
    from fairad.detectors.process import DetectorProcess

_MAX_NAMES_PER_WARNING = 3
_PACKAGE_PREFIXES = (f"{Path(__file__).parents[1]}{os.sep}",)
"""A warning is attributed to the first caller outside fairad."""


@dataclass(frozen=True)
class _DecodedImage:
    name: str
    pixels: Array
    statistics: ImageStatistics
    invalid_cause: str | None


class Predictor:
    """A loaded detector with its threshold, as `fairad.load` returns it.

    It is thread-safe. Call `close()` to release it, or use it in a `with` block.

    Attributes:
        threshold: The score above which an image is anomalous.
        drift: How the last batch, or else the last 20 images, differ from the fit's normal images.
    """

    def __init__(self, model: StoredModel, device: str, detector: Detector | None) -> None:
        self._model = model
        self._backend = _InferenceBackend(model, device, detector)
        self.close = weakref.finalize(self, self._backend.close)
        self.threshold = model.threshold.threshold
        self.drift: list[Drift] = []
        self._reference_statistics = ReferenceStatistics(model.fit.read_table("good_looks"), model.preprocessing)
        self._drift_window: deque[DriftSample] = deque(maxlen=DRIFT_WINDOW_SIZE)
        self._drift_lock = threading.Lock()

    def __repr__(self) -> str:
        model = self._model
        label = model.version.label if model.version else model.identity.model
        return f"<Predictor: {label}, run {model.run.id[:8]}, threshold {self.threshold:.4g}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def predict(
        self,
        images: ImageInputs,
        *,
        heatmaps: PathLike | None = None,
        defects: PathLike | bool = False,
        maps: PathLike | None = None,
    ) -> pa.Table:
        """Score images, and return the results as a table.

        Args:
            images: A file, a directory, an RGB array or a PIL image, or an iterable of them. A 4-D array is a batch.
            heatmaps: A new or empty directory for heatmap overlays, as PNG files.
            defects: True adds the column `defects`. A path also writes the defects to that `.csv` or `.json` file.
            maps: A new or empty directory for the raw anomaly maps, as TIFF files. Adds the column `map`.

        Returns:
            One row per image, with `image`, `score`, `threshold`, `verdict`, `heatmap`, `threshold_source` and
            `invalid_cause`. The verdict is `normal`, `anomalous` or `invalid`.

        Raises:
            InputError: An image is unreadable, an output path is invalid, or the predictor is closed.
            RunError: The model failed to score an image.

        Warns:
            FairadWarning: Images are invalid, have drifted, or have another size, color mode or bit depth.
        """
        input_images = resolve_input_images(images)
        writer = PredictionWriter(self._model, input_images, heatmaps, defects, maps)
        return writer.write_predictions(self._iter_predictions(input_images))

    def inspect(self, images: ImageInputs) -> list[Prediction]:
        """Score images, and return the results as objects. It warns as `predict` does.

        Args:
            images: A file, a directory, an RGB array or a PIL image, or an iterable of them. A 4-D array is a batch.

        Returns:
            One `Prediction` per image, with its `defects` and its raw `map`.

        Raises:
            InputError: An image is unreadable, or the predictor is closed.
            RunError: The model failed to score an image.
        """
        return [prediction for prediction, _ in self._iter_predictions(resolve_input_images(images))]

    def _iter_predictions(self, images: Sequence[InputImage]) -> Iterator[tuple[Prediction, Array]]:
        """Yield each prediction with the image's pixels.

        After an unreadable image, the remaining images are only decoded, so that one error lists all such images.
        """
        reference = self._reference_statistics
        errors: list[InputError] = []
        names_by_mismatch: dict[str, list[str]] = defaultdict(list)
        drift_samples = []
        invalid_frames = []
        batch_slices = get_image_batch_slices(len(images), self._model.preprocessing)
        for batch_slice in progress.track_progress(batch_slices, "Predicting", len(batch_slices)):
            batch, batch_errors = map_collecting_errors(self._decode_image, images[batch_slice])
            errors += batch_errors
            if errors:
                continue
            outputs = self._backend.score_images([image.pixels for image in batch])
            for image, (score, anomaly_map) in zip(batch, outputs, strict=True):
                if image.invalid_cause:
                    invalid_frames.append(f"{image.name} ({image.invalid_cause})")
                else:
                    drift_samples.append(self._create_drift_sample(image, anomaly_map))
                    for mismatch in reference.describe_format_mismatches(image.pixels, image.statistics):
                        names_by_mismatch[mismatch].append(image.name)
                prediction = Prediction(
                    image=image.name,
                    score=score,
                    threshold=self.threshold,
                    shape=(image.pixels.shape[0], image.pixels.shape[1]),
                    invalid_cause=image.invalid_cause,
                    _map=anomaly_map,
                    _normal_peak=reference.normal_map_peak,
                )
                yield prediction, image.pixels
        raise_if_errors("The input", errors)
        _warn_about_invalid_frames(invalid_frames)
        _warn_about_format_mismatches(names_by_mismatch)
        self._update_drift(drift_samples)

    def _decode_image(self, image: InputImage) -> _DecodedImage:
        pixels = image.load_pixels()
        reference = self._reference_statistics
        reference.validate_shape(pixels, image.name)
        statistics = compute_image_statistics(pixels, self._model.preprocessing.region)
        reference.validate_bit_depth(pixels, statistics, image.name)
        invalid_cause = reference.validity_limits.describe_violation(reference.get_frame_measures(pixels, statistics))
        return _DecodedImage(image.name, pixels, statistics, invalid_cause)

    def _create_drift_sample(self, image: _DecodedImage, anomaly_map: Array | None) -> DriftSample:
        white_level = self._reference_statistics.get_white_level(image.pixels)
        map_level = None if anomaly_map is None else compute_map_level(anomaly_map)
        return DriftSample.from_statistics(image.statistics, white_level, map_level)

    def _update_drift(self, batch: list[DriftSample]) -> None:
        """Set `self.drift`. Warn for each batch that has drifted, and when a measure starts to drift in the window."""
        with self._drift_lock:
            self._drift_window += batch
            previous_measures = {drift.measure for drift in self.drift}
            # The batch is tested alone first, since earlier images would hide its drift.
            batch_drift = detect_drift(self._reference_statistics, batch)
            self.drift = batch_drift or detect_drift(self._reference_statistics, list(self._drift_window))
            has_new_measure = any(drift.measure not in previous_measures for drift in self.drift)
            if self.drift and (batch_drift or has_new_measure or len(batch) >= DRIFT_WINDOW_SIZE):
                message = format_drift_warning(self.drift, len(batch if batch_drift else self._drift_window))
                warnings.warn(message, FairadWarning, skip_file_prefixes=_PACKAGE_PREFIXES)


class _InferenceBackend:
    """Scores with the export's ONNX file where possible, and otherwise with the detector in a worker process."""

    def __init__(self, model: StoredModel, device: str, detector: Detector | None) -> None:
        self._model = model
        self._device = device
        self._detector = detector
        self._lock = threading.Lock()
        self._is_closed = False
        self._process: DetectorProcess | None = None
        self._session = None

        onnx_file = get_verified_onnx_file(model.run.directory, model.run.id)
        if onnx_file and detector is None and validate_device(device) in ("auto", "cpu"):
            from fairad.deploy.onnx.session import OnnxSession

            self._session = OnnxSession(onnx_file)
        else:
            self._get_or_start_process()

    def score_images(self, images: Sequence[Array]) -> list[tuple[float, Array | None]]:
        """Return each image's score and its map. A map covers the whole image, at any resolution."""
        if self._is_closed:
            raise InputError("This model was closed. Load it again with fairad.load.")
        if self._session and all(map(self._session.accepts, images)):
            return [(output.score, output.anomaly_map) for output in map(self._session, images)]
        process = self._get_or_start_process()
        scores, anomaly_maps = process.score_images(map_in_threads(self._model.preprocessing, images), with_maps=True)
        return list(zip_longest(scores, anomaly_maps or ()))

    def close(self) -> None:
        self._is_closed = True
        self._session = None
        if self._process:
            self._process.close()

    def _get_or_start_process(self) -> DetectorProcess:
        from fairad.pipeline.model_loading import load_stored_model

        with self._lock:
            if self._process is None:
                self._process = load_stored_model(self._model, self._device, self._detector)
            return self._process


def _warn_about_invalid_frames(descriptions: list[str]) -> None:
    if descriptions:
        message = (
            f"Invalid, and not inspected: {format_truncated_list(descriptions, _MAX_NAMES_PER_WARNING)}. "
            "Check lamp, lens and camera."
        )
        warnings.warn(message, FairadWarning, skip_file_prefixes=_PACKAGE_PREFIXES)


def _warn_about_format_mismatches(names_by_mismatch: dict[str, list[str]]) -> None:
    for mismatch, names in names_by_mismatch.items():
        subject = format_truncated_list(names, _MAX_NAMES_PER_WARNING)
        verb = "is" if len(names) == 1 else "are"
        message = f"{subject} {verb} {mismatch}. The threshold's promise does not cover that."
        warnings.warn(message, FairadWarning, skip_file_prefixes=_PACKAGE_PREFIXES)
