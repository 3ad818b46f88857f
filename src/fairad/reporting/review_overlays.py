"""The layers that the review view draws over an image: the heatmap, and the outline of the mask."""

import io
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
from PIL import Image

from fairad.data.display_maps import downscale_display_map
from fairad.data.heatmaps import colorize_heatmap, compute_heatmap_range
from fairad.pipeline.map_writer import get_map_name, get_mask_name
from fairad.reporting.figures import encode_data_url
from fairad.validation.rows import Row
from fairad_schemas.arrays import Array

_MAX_RANGE_MAP_COUNT = 40  # for each label
_MAX_CONTOUR_COUNT = 50
_CONTOUR_TOLERANCE = 0.001  # as a fraction of the mask's longer side


@dataclass(frozen=True)
class Overlay:
    """Coordinates are fractions of the image's width and height."""

    heatmap_url: str | None = None
    peak: tuple[float, float] = (0.5, 0.5)
    outline: str = ""
    """An SVG path."""


class OverlayRenderer:
    """Renders the overlays of one run, on one color scale. `rows` are its test images, with position and label."""

    def __init__(self, run_directory: Path, rows: list[Row]) -> None:
        self._directory = run_directory
        self.heatmap_range = self._compute_heatmap_range(rows)

    def render_overlay(self, row: Row) -> Overlay:
        mask = self.load_mask(row)
        outline = "" if mask is None else _trace_outline(mask)
        anomaly_map = self.load_map(row)
        if anomaly_map is None:
            return Overlay(outline=outline)
        colors, opacity = colorize_heatmap(anomaly_map, self.heatmap_range)
        buffer = io.BytesIO()
        pixels = np.dstack([colors, (255 * opacity).astype(np.uint8)])
        Image.fromarray(pixels).save(buffer, "WEBP", quality=60, alpha_quality=50, method=1)
        peak_index = np.unravel_index(anomaly_map.argmax(), anomaly_map.shape)
        y, x = ((np.array(peak_index) + 0.5) / anomaly_map.shape).round(3).tolist()
        return Overlay(encode_data_url(buffer.getvalue(), "webp"), (x, y), outline)

    def _compute_heatmap_range(self, rows: list[Row]) -> tuple[float, float] | None:
        """Sample the maps, since an image-only run has no `pixel_scores`."""
        statistics = []
        for is_anomaly in (False, True):
            label_rows = [row for row in rows if row["is_anomaly"] == is_anomaly]
            maps = map(self.load_map, label_rows[:: len(label_rows) // _MAX_RANGE_MAP_COUNT + 1])
            statistics += [
                {"map_mean": float(values.mean()), "map_peak": float(values.max()), "defect_pixels": int(is_anomaly)}
                for values in maps
                if values is not None
            ]
        return compute_heatmap_range(pa.Table.from_pylist(statistics))

    def load_map(self, row: Row) -> Array | None:
        anomaly_map = self._load_array(get_map_name("test", row["position"]))
        return None if anomaly_map is None else downscale_display_map(anomaly_map)

    def load_mask(self, row: Row) -> Array | None:
        return self._load_array(get_mask_name(row["position"])) if row["is_anomaly"] else None

    def _load_array(self, name: str) -> Array | None:
        try:
            return np.asarray(np.load(self._directory / name))
        except FileNotFoundError:
            return None


def _trace_outline(mask: Array) -> str:
    # The dilation keeps the line off the defect, and gives a defect of one pixel an area.
    dilated_mask = cv2.dilate(mask.astype(np.uint8), np.ones((3, 3), np.uint8))
    contours, _ = cv2.findContours(dilated_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    polygons = []
    for contour in sorted(contours, key=cv2.contourArea, reverse=True)[:_MAX_CONTOUR_COUNT]:
        points = cv2.approxPolyDP(contour, _CONTOUR_TOLERANCE * max(mask.shape), closed=True)[:, 0]
        polygons.append("M" + " ".join(f"{x:.4f},{y:.4f}" for x, y in (points + 0.5) / mask.shape[::-1]) + "Z")
    return "".join(polygons)
