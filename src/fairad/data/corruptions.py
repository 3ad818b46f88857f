"""Image corruptions for `fairad stress`, which appear in a protocol name as `+stress-CONDITION_LEVEL`."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from fairad_schemas.arrays import Array, Bools
from fairad_stats.rng import StableGenerator

CORRUPTION_LEVELS: dict[str, tuple[float, ...]] = {
    "brightness": (0.6, 0.8, 0.9, 1.1, 1.2, 1.4),  # factor
    "contrast": (0.6, 0.8, 1.2, 1.4),  # factor, around the image mean
    "defocus": (0.25, 0.5, 1),  # Gaussian sigma, in percent of the image's side length
    "noise": (1, 2, 5),  # standard deviation, in percent of the white level
    "jpeg": (30, 60, 90),  # quality
    "shift": (2, 8, 32),  # pixels to the right
    "turn": (1, 3, 10),  # degrees counterclockwise
}
_MIN_SAMPLED_GAUSSIAN_SIGMA = 0.6
"""In pixels. Below this, a sampled Gaussian kernel has less than its nominal variance, and tends to the identity."""


@dataclass(frozen=True)
class Corruption:
    name: str
    level: float

    def __str__(self) -> str:
        return f"{self.name}_{self.level:g}"

    def apply_to_image(self, pixels: Array, uint16_white_level: int) -> Array:
        """Return the corrupted image with the same shape and dtype, clipped to the sensor's range."""
        matrix = self._build_affine_matrix(pixels)
        if matrix is not None:
            size = pixels.shape[1::-1]
            return cv2.warpAffine(np.ascontiguousarray(pixels), matrix, size, borderMode=cv2.BORDER_REPLICATE)
        white_level = 255 if pixels.dtype == np.uint8 else uint16_white_level
        values = _PHOTOMETRIC_CORRUPTIONS[self.name](pixels.astype(np.float32), self.level, white_level)
        np.rint(values, out=values)
        values.clip(0, max(white_level, pixels.max()), out=values)
        return np.asarray(values, pixels.dtype)

    def apply_to_mask(self, mask: Bools) -> Bools:
        matrix = self._build_affine_matrix(mask)
        if matrix is None:
            return mask
        return cv2.warpAffine(mask.astype(np.uint8), matrix, mask.shape[::-1], flags=cv2.INTER_NEAREST) > 0

    def _build_affine_matrix(self, pixels: Array) -> Array | None:
        """Return None for a photometric corruption."""
        if self.name == "shift":
            return np.array([[1, 0, self.level], [0, 1, 0]], np.float64)
        if self.name == "turn":
            center = ((pixels.shape[1] - 1) / 2, (pixels.shape[0] - 1) / 2)
            return cv2.getRotationMatrix2D(center, self.level, 1)
        return None


def _adjust_brightness(values: Array, factor: float, _white_level: int) -> Array:
    return values * factor


def _adjust_contrast(values: Array, factor: float, _white_level: int) -> Array:
    return np.asarray(values * factor + (1 - factor) * float(values.mean()))


def _apply_defocus(values: Array, sigma_percent: float, _white_level: int) -> Array:
    sigma = sigma_percent / 100 * float(np.sqrt(values[..., 0].size))
    if sigma >= _MIN_SAMPLED_GAUSSIAN_SIGMA:
        return cv2.GaussianBlur(values, (0, 0), sigma)
    variance = sigma**2
    kernel = np.array([variance / 2, 1 - variance, variance / 2])
    return cv2.sepFilter2D(values, -1, kernel, kernel)


def _add_noise(values: Array, sigma_percent: float, white_level: int) -> Array:
    """The image seeds the noise, so that every model gets the same input. A grayscale image stays grayscale."""
    rng = StableGenerator(int(values.sum(dtype=np.float64)))
    is_grayscale = (values[..., 0] == values[..., 2]).all()
    channel_count = 1 if is_grayscale else 3
    noise = rng.standard_normal((*values.shape[:2], channel_count), np.float32)
    return np.asarray(values + sigma_percent / 100 * white_level * noise)


def _compress_as_jpeg(values: Array, quality: float, white_level: int) -> Array:
    bgr = cv2.convertScaleAbs(values[..., ::-1].copy(), alpha=255 / white_level)
    _, jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, int(quality)])
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB), np.float32) * (white_level / 255)


_PHOTOMETRIC_CORRUPTIONS: dict[str, Callable[[Array, float, int], Array]] = {
    "brightness": _adjust_brightness,
    "contrast": _adjust_contrast,
    "defocus": _apply_defocus,
    "noise": _add_noise,
    "jpeg": _compress_as_jpeg,
}
