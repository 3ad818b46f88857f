"""Overlay anomaly maps on images."""

from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from fairad.data.images import HEATMAP_MARKER
from fairad_schemas.arrays import Array
from fairad_warehouse.files import translate_write_errors

_COLORMAP_START = 140
_COLORMAP_SPAN = 105
_MAX_OPACITY = 0.8


def compute_heatmap_range(pixel_scores: pa.Table) -> tuple[float, float] | None:
    """Return one color range for all maps of a run: the normal range, extended to the median anomalous peak."""
    if not len(pixel_scores):
        return None
    means = pixel_scores["map_mean"].to_numpy()
    peaks = pixel_scores["map_peak"].to_numpy()
    is_normal = pixel_scores["defect_pixels"].to_numpy() == 0
    low, high = compute_normal_range(means[is_normal], peaks[is_normal])
    return low, max(float(np.median(peaks[~is_normal])), high)


def compute_normal_range(means: Array, peaks: Array) -> tuple[float, float]:
    """Return a color range centered on the median peak of normal maps. It starts halfway to their median mean."""
    median_peak = float(np.median(peaks))
    low = (float(np.median(means)) + median_peak) / 2
    return low, 2 * median_peak - low


def colorize_heatmap(anomaly_map: Array, value_range: tuple[float, float] | None) -> tuple[Array, Array]:
    """Return each pixel's RGB color, and its opacity from 0 to 1. `value_range` defaults to that of the map."""
    low, high = value_range or (float(anomaly_map.min()), float(anomaly_map.max()))
    intensity = np.clip((anomaly_map - low) / (high - low or 1), 0, 1)
    color_indices = (_COLORMAP_START + _COLORMAP_SPAN * intensity).astype(np.uint8)
    colors = cv2.applyColorMap(color_indices, cv2.COLORMAP_INFERNO)[..., ::-1]
    return colors, _MAX_OPACITY * np.sqrt(np.minimum(2 * intensity, 1))[..., None]


def overlay_heatmap(image: Array, anomaly_map: Array, value_range: tuple[float, float] | None) -> Array:
    """Blend the map over the grayscale image."""
    colors, opacity = colorize_heatmap(cv2.resize(anomaly_map.astype(np.float32), image.shape[1::-1]), value_range)
    grayscale = cv2.cvtColor(np.ascontiguousarray(image), cv2.COLOR_RGB2GRAY)[..., None]
    return np.asarray(grayscale * (1 - opacity) + colors * opacity, np.uint8)


def save_heatmap(file: Path, image: Array) -> None:
    metadata = PngInfo()
    metadata.add_text("Software", HEATMAP_MARKER)
    with translate_write_errors(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file, compress_level=1, pnginfo=metadata)
