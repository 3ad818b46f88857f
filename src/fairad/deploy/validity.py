"""The rule for the verdict `invalid`: a frame far outside the fit images' statistics does not show a part.

A detector may give such a frame any score. `predict` and `model.onnx` both apply the rule that is defined here.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from fairad.data.image_statistics import EPSILON_FRACTION

_TOLERANCE_FACTOR = 4
"""How far each limit lies beyond the most extreme fit image."""
_WHITE_NOISE_SHARPNESS = math.sqrt(40 / math.pi)
"""The mean absolute Laplacian of Gaussian white noise of unit variance."""
_NOISE_FRACTION_MARGIN = 0.1
"""Removes the limit on structure if the fit images resemble noise, where that measure is unstable."""
_MAX_OUTLIER_FRACTION = 0.02


class FrameMeasures(NamedTuple):
    """Fields of `ImageStatistics`, with brightness as a fraction of the white level.

    Each is a float, an array with one element per image, or a symbolic ONNX tensor.
    """

    brightness: Any
    contrast: Any
    sharpness: Any

    @property
    def structure(self) -> Any:
        """The contrast in excess of that of the white noise which has the frame's Laplacian."""
        return self.contrast * (1.0 - self.sharpness / _WHITE_NOISE_SHARPNESS)


@dataclass(frozen=True)
class ValidityLimits:
    """The defaults accept every frame, for a fit that has no image statistics."""

    min_brightness: float = -math.inf
    max_brightness: float = math.inf
    min_contrast: float = -math.inf
    min_structure: float = -math.inf

    @classmethod
    def from_fit_measures(cls, measures: FrameMeasures) -> Self:
        """Ignore a few fit images that the others show to be invalid, since one black frame would remove the limits."""
        image_count = len(measures.brightness)
        if not image_count:
            return cls()
        outlier_count = min(1 + int(_MAX_OUTLIER_FRACTION * image_count), (image_count - 1) // 2)
        is_inlier = cls._from_range(measures, outlier_count).is_valid(measures)
        if is_inlier.any():
            measures = FrameMeasures(*(values[is_inlier] for values in measures))
        return cls._from_range(measures, 0)

    @classmethod
    def _from_range(cls, measures: FrameMeasures, trim_count: int) -> Self:
        """Derive each limit from the range of its measure, without the `trim_count` most extreme values."""
        brightness = np.sort(measures.brightness) + EPSILON_FRACTION
        contrast = np.sort(measures.contrast)
        structure = np.sort(measures.structure - _NOISE_FRACTION_MARGIN * measures.contrast)
        min_structure = float(structure[trim_count]) / _TOLERANCE_FACTOR
        return cls(
            min_brightness=float(brightness[trim_count]) / _TOLERANCE_FACTOR - EPSILON_FRACTION,
            max_brightness=float(brightness[-1 - trim_count]) * _TOLERANCE_FACTOR - EPSILON_FRACTION,
            min_contrast=float(contrast[trim_count]) / _TOLERANCE_FACTOR,
            min_structure=min_structure if min_structure > 0 else -math.inf,
        )

    def is_valid(self, measures: FrameMeasures) -> Any:
        is_exposed = (measures.brightness >= self.min_brightness) & (measures.brightness <= self.max_brightness)
        return is_exposed & self._has_content(measures)

    def is_blank(self, measures: FrameMeasures) -> bool:
        """True for an invalid frame that is uniform or mostly noise, as opposed to a wrongly scaled image of a part."""
        is_mostly_noise = _TOLERANCE_FACTOR * measures.structure < measures.contrast
        return not self.is_valid(measures) and (is_mostly_noise or not self._has_content(measures))

    def _has_content(self, measures: FrameMeasures) -> Any:
        return (measures.contrast >= self.min_contrast) & (measures.structure >= self.min_structure)

    def describe_violation(self, measures: FrameMeasures) -> str | None:
        """Return why a frame is invalid, or None if it is valid."""
        if self.is_valid(measures):
            return None
        if measures.brightness < self.min_brightness:
            return f"too dark: brightness {measures.brightness:.1%} of white, minimum {self.min_brightness:.1%}"
        if measures.brightness > self.max_brightness:
            return f"too bright: brightness {measures.brightness:.1%} of white, maximum {self.max_brightness:.1%}"
        if measures.contrast < self.min_contrast:
            return f"blank: contrast {measures.contrast:.3f}, minimum {self.min_contrast:.3f}"
        return f"only noise: contrast above the noise {measures.structure:.3f}, minimum {self.min_structure:.3f}"
