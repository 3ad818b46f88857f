"""Handcrafted color and texture features: the baseline that needs no pretrained network."""

import cv2
import numpy as np
from scipy import stats

from fairad.data.images import create_preview
from fairad_schemas.arrays import Array, Floats

_MAX_IMAGE_SIZE = 224
_HSV_BIN_COUNTS = (12, 4, 4)
_ORIENTATION_BIN_COUNT = 12
_BLUR_SIGMAS = (0.5, 1.5, 4)


class ColorTextureEmbedder:
    """Concatenates an HSV histogram, gradient orientation histograms at three scales, and channel moments."""

    name = "colour-and-texture-1"

    def preprocess_image(self, pixels: Array) -> Floats:
        rgb = np.ascontiguousarray(create_preview(pixels, _MAX_IMAGE_SIZE))
        hsv = cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV_FULL)
        gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).astype(np.float32)
        color_counts = cv2.calcHist([hsv], [0, 1, 2], None, _HSV_BIN_COUNTS, [0, 256] * 3).ravel()
        color_features = np.sqrt(color_counts / gray.size)
        texture_features = [
            _compute_orientation_histogram(cv2.GaussianBlur(gray, (0, 0), sigma)) for sigma in _BLUR_SIGMAS
        ]
        channels = np.dstack([rgb, hsv[..., 1:]]).reshape(-1, 5) / 255  # R, G, B, saturation and value
        moments = [channels.mean(axis=0), channels.std(axis=0), np.cbrt(stats.moment(channels, 3))]
        return np.concatenate([color_features, *texture_features, *moments], dtype=np.float32)

    def compute_embeddings(self, batch: Floats) -> Floats:
        return batch


def _compute_orientation_histogram(gray: Array) -> Floats:
    magnitudes, angles = cv2.cartToPolar(cv2.Sobel(gray, cv2.CV_32F, 1, 0), cv2.Sobel(gray, cv2.CV_32F, 0, 1))
    histogram, _ = np.histogram(angles % np.pi, _ORIENTATION_BIN_COUNT, (0, np.pi), weights=magnitudes)
    return np.asarray(np.sqrt(histogram / gray.size))
