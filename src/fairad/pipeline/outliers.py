"""Previews and heatmaps of the fit images with the highest cross-fitted scores, which may be mislabeled."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fairad.data.heatmaps import compute_normal_range, overlay_heatmap
from fairad.data.images import create_preview, encode_jpeg, read_image
from fairad.data.previews import PREVIEW_MAX_SIZE, write_previews
from fairad.pipeline.map_writer import HELD_OUT_MAP_PATTERN, get_held_out_map_name
from fairad.pipeline.prepared_category import PreparedCategory
from fairad_schemas.arrays import Array
from fairad_warehouse.reader import StoredFit

OUTLIER_SHEET_FILE = "suspects.jpg"
_OUTLIER_COUNT = 10
_COLUMN_COUNT = 2
_CELL_MARGIN = 10
_CAPTION_HEIGHT = 24
_MAX_RANGE_MAP_COUNT = 50


def compute_held_out_range(fit: StoredFit) -> tuple[float, float] | None:
    """Return the color range for the fit's heatmaps, or None if the detector gives no maps."""
    files = sorted(fit.directory.glob(HELD_OUT_MAP_PATTERN))
    if not files:
        return None
    maps = (np.load(file) for file in files[:: len(files) // _MAX_RANGE_MAP_COUNT + 1])
    means, peaks = np.transpose([(anomaly_map.mean(), anomaly_map.max()) for anomaly_map in maps])
    low, high = compute_normal_range(means, peaks)
    # No defect sets the upper end, so shift the range up, or normal images would be highlighted.
    return low + (high - low) / 4, high + (high - low) / 2


def get_heatmap_preview_name(path: str) -> str:
    return f"{path}\nheatmap"


def write_outlier_images(
    run_directory: Path, data: PreparedCategory, fit: StoredFit, heatmap_range: tuple[float, float] | None
) -> None:
    """Write the previews for the report, and a contact sheet."""
    scores = fit.read_table("held_out_scores").sort_by([("score", "descending"), ("path", "ascending")])
    previews: dict[str, Array] = {}
    cells = {}
    for rank, row in enumerate(scores[:_OUTLIER_COUNT].to_pylist(), start=1):
        path = row["path"]
        preview = create_preview(read_image(data.get_sample(path).file, path), PREVIEW_MAX_SIZE)
        images = {path: preview}
        if heatmap_range:
            anomaly_map = np.load(fit.directory / get_held_out_map_name(row["position"]))
            images[get_heatmap_preview_name(path)] = overlay_heatmap(preview, anomaly_map, heatmap_range)
        previews |= images
        cells[f"{rank}. {path[-40:]}: {row['score']:.3g}"] = np.hstack(list(images.values()))
    write_previews(run_directory, ((name, encode_jpeg(image)) for name, image in previews.items()))
    _render_sheet(cells).save(run_directory / OUTLIER_SHEET_FILE, quality=85)


def _render_sheet(images_by_caption: dict[str, Array]) -> Image.Image:
    max_height, max_width = np.max([image.shape[:2] for image in images_by_caption.values()], axis=0)
    cell_width = max(int(max_width), PREVIEW_MAX_SIZE) + _CELL_MARGIN
    cell_height = int(max_height) + _CAPTION_HEIGHT + _CELL_MARGIN
    row_count = math.ceil(len(images_by_caption) / _COLUMN_COUNT)
    sheet = Image.new("RGB", (_COLUMN_COUNT * cell_width + _CELL_MARGIN, row_count * cell_height), "white")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(16)
    for index, (caption, image) in enumerate(images_by_caption.items()):
        row, column = divmod(index, _COLUMN_COUNT)
        left = _CELL_MARGIN + column * cell_width
        top = row * cell_height
        draw.text((left, top + 4), caption, "black", font)
        sheet.paste(Image.fromarray(image), (left, top + _CAPTION_HEIGHT))
    return sheet
