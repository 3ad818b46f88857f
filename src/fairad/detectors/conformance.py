"""`fairad.check_detector`: test a detector against the contract of the `Detector` interface."""

import copy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fairad.data.synthetic import generate_washer_image
from fairad.detectors.base import Detector
from fairad.detectors.scoring import score_and_validate
from fairad.detectors.spec import DETECTOR_INTERFACE
from fairad.metrics.canonical import resize_anomaly_map
from fairad.runtime.tf32 import disable_tf32
from fairad_schemas.arrays import Array, Floats
from fairad_schemas.errors import RunError
from fairad_stats.rng import StableGenerator

_TEST_IMAGE_COUNT = 4
_TOLERANCE = 1e-4

# In fractions of the image size. The center (row, column) is off both diagonals and both center lines, so that a
# flipped, transposed or stretched map has its peak elsewhere.
_DEFECT_CENTER = np.array([0.2, 0.64])
_DEFECT_HALF_SIZE = 0.05
_MAX_LOCALIZATION_ERROR = 0.035


@dataclass(frozen=True)
class Conformance:
    """The result of `check_detector`.

    Attributes:
        passed: The names of the checks that passed.
        skipped: The names of the checks that do not apply: "locates_defect" for a detector without maps.
    """

    passed: list[str]
    skipped: list[str]


def check_detector(detector: Detector, fit_images: int = 24) -> Conformance:
    """Fit copies of a detector on synthetic images, and check that they follow the `Detector` interface.

    The checks are "shapes", "repeatable", "batch_independent", "save_and_load", "finds_defect" and "locates_defect".

    Args:
        detector: An unfitted detector. It is not modified.
        fit_images: The number of normal images to fit on.

    Returns:
        The names of the passed and the skipped checks.

    Raises:
        InputError: The detector lacks one of the four required methods.
        RunError: One or more checks failed. The message names each.
    """
    DETECTOR_INTERFACE.validate_class(type(detector), "check_detector")
    disable_tf32()
    suite = _ConformanceSuite(detector, fit_images)
    checks = {
        "repeatable": suite.check_repeatability,
        "batch_independent": suite.check_batch_independence,
        "save_and_load": suite.check_save_and_load,
        "finds_defect": suite.check_detection,
    }
    skipped_checks = []
    if suite.maps is None:
        skipped_checks.append("locates_defect")
    else:
        checks["locates_defect"] = suite.check_localization

    failures = []
    for name, check in checks.items():
        if message := _run_check(check):
            failures.append(f"  - {name}: {message}")
    if failures:
        raise RunError("\n".join([f"{type(detector).__name__} does not conform:", *failures]))
    return Conformance(["shapes", *checks], skipped_checks)


class _ConformanceSuite:
    """Fits a reference copy of the detector. Each `check_*` method returns a failure message, or None."""

    def __init__(self, detector: Detector, fit_image_count: int) -> None:
        self._unfitted_detector = detector
        self._input_size = getattr(detector, "input_size", Detector.input_size)
        rng = StableGenerator(0)
        image_count = fit_image_count + _TEST_IMAGE_COUNT
        images = np.stack([generate_washer_image(self._input_size, rng) for _ in range(image_count)])
        self._fit_images = images[:fit_image_count]
        self._test_images = images[fit_image_count:]
        _draw_defect(self._test_images[0])

        self._reference_detector = self._fit_copy()
        try:
            self.scores, self.maps = score_and_validate(self._reference_detector, self._test_images.copy())
        except RunError as error:
            raise RunError(f"{type(detector).__name__} fails the check shapes: {error}") from error

    def check_repeatability(self) -> str | None:
        scores, maps = score_and_validate(self._fit_copy(), self._test_images.copy())
        return self._compare_outputs(scores, maps, "when it is fitted again with the same seed")

    def check_batch_independence(self) -> str | None:
        scores: list[float] = []
        maps: list[Array] = []
        for image in self._test_images:
            image_scores, image_maps = score_and_validate(self._reference_detector, image[None].copy())
            scores += image_scores
            maps += image_maps or []
        return self._compare_outputs(scores, maps, "when an image is scored alone")

    def check_save_and_load(self) -> str | None:
        loaded_detector = copy.deepcopy(self._unfitted_detector)
        with tempfile.TemporaryDirectory() as directory:
            self._reference_detector.save(Path(directory))
            loaded_detector.load(Path(directory))
        scores, maps = score_and_validate(loaded_detector, self._test_images.copy())
        return self._compare_outputs(scores, maps, "when it is saved and loaded")

    def check_detection(self) -> str | None:
        anomalous_score, *normal_scores = self.scores
        if anomalous_score > max(normal_scores):
            return None
        return "the image with a red square does not get the highest score"

    def check_localization(self) -> str | None:
        assert self.maps is not None
        anomaly_map = self.maps[0]
        resized_map = resize_anomaly_map(anomaly_map, (self._input_size, self._input_size))
        is_above_half_maximum = resized_map >= (resized_map.max() + np.median(resized_map)) / 2
        centroid = (np.argwhere(is_above_half_maximum).mean(axis=0) + 0.5) / self._input_size
        quarter_cell_size = 0.25 / min(anomaly_map.shape)
        if np.abs(centroid - _DEFECT_CENTER).max() <= _MAX_LOCALIZATION_ERROR + quarter_cell_size:
            return None
        return (
            f"a defect at row {_DEFECT_CENTER[0]:.0%}, column {_DEFECT_CENTER[1]:.0%} appears at row "
            f"{centroid[0]:.0%}, column {centroid[1]:.0%}. Is the map transposed, flipped, or computed from a crop?"
        )

    def _fit_copy(self) -> Detector:
        detector = copy.deepcopy(self._unfitted_detector)
        detector.fit(self._fit_images.copy(), 0)
        return detector

    def _compare_outputs(self, scores: list[float], maps: list[Array] | None, condition: str) -> str | None:
        maps_match = self.maps is None or (maps is not None and _is_close(self.maps, maps))
        if maps_match and _is_close(self.scores, scores):
            return None
        return f"scores or maps change {condition}"


def _draw_defect(image: Floats) -> None:
    """Draw a red square, in place."""
    top, left = np.round((_DEFECT_CENTER - _DEFECT_HALF_SIZE) * len(image)).astype(int)
    bottom, right = np.round((_DEFECT_CENTER + _DEFECT_HALF_SIZE) * len(image)).astype(int)
    image[top:bottom, left:right] = (1, 0, 0)


def _run_check(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except Exception as error:  # user code may raise anything, and the remaining checks must still run
        return f"{type(error).__name__}: {error}"


def _is_close(expected_values: object, actual_values: object) -> bool:
    expected = np.asarray(expected_values)
    actual = np.asarray(actual_values)
    if expected.shape != actual.shape:
        return False
    return bool(np.allclose(expected, actual, rtol=_TOLERANCE, atol=_TOLERANCE * np.abs(expected).max()))
