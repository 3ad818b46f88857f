"""A grid of heatmaps for a paper: a row per test image, and a column per model."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest

import numpy as np
from matplotlib.figure import Figure

from fairad.data.heatmaps import overlay_heatmap
from fairad.data.images import decode_image
from fairad.data.previews import PREVIEWS_FILENAME, read_available_previews
from fairad.reporting.paper_style import COLUMN_WIDTH, PAGE_WIDTH, wrap_label
from fairad.reporting.review_overlays import OverlayRenderer
from fairad.reporting.run_details import RunDetails
from fairad.validation.rows import Row
from fairad_schemas.arrays import Array
from fairad_schemas.errors import RunError

_MAX_ANOMALOUS_IMAGE_COUNT = 3
_MAX_SINGLE_COLUMN_CELL_COUNT = 4
_MAX_CELL_HEIGHT = 1.2  # in inches, as are the next three
_ROW_LABEL_WIDTH = 0.28
_LINE_HEIGHT = 0.11
_CHARACTER_WIDTH = 0.056
_FONT_SIZE = 6.5
_MIN_FONT_SCALE = 0.8
_OUTLINE_COLOR = "#56b4e9"


def draw_heatmap_grid(runs: Sequence[RunDetails], model_names: Sequence[str]) -> Figure:
    """Draw the input with its mask's outline, and each run's map. Raise `RunError` if a file is absent or edited."""
    rows = select_example_images(list(runs[0].test_scores.values()))
    images = _load_previews(runs[0], rows)
    for run in runs:
        _verify_arrays(run)
    renderers = [OverlayRenderer(run.stored_run.directory, list(run.test_scores.values())) for run in runs]
    columns = [images]
    for run, renderer in zip(runs, renderers, strict=True):
        run_rows = [run.test_scores[row["path"]] for row in rows]
        maps = [anomaly_map for row in run_rows if (anomaly_map := renderer.load_map(row)) is not None]
        if len(maps) < len(rows):
            raise RunError(f"run {run.stored_run.id[:8]} has no maps of these test images.")
        columns.append([overlay_heatmap(*pair, renderer.heatmap_range) for pair in zip(images, maps, strict=True)])

    width = COLUMN_WIDTH if len(columns) <= _MAX_SINGLE_COLUMN_CELL_COUNT else PAGE_WIDTH
    cell_width = (width - _ROW_LABEL_WIDTH) / len(columns)
    types = [(row["defect_type"] or "anomalous").replace("_", " ") if row["is_anomaly"] else "normal" for row in rows]
    heights = [min(cell_width * image.shape[0] / image.shape[1], _MAX_CELL_HEIGHT) for image in images]
    titles, title_size = _fit_labels(["Input", *model_names], cell_width)
    labels, label_size = _fit_labels(types, min(heights))
    label_width = _LINE_HEIGHT * max(label.count("\n") + 1.5 for label in labels)
    height = sum(heights) + _LINE_HEIGHT * max(title.count("\n") + 1.5 for title in titles)
    figure = Figure((width, height))
    layout = {"left": max(label_width, _ROW_LABEL_WIDTH) / width, "right": 1, "bottom": 0, "top": sum(heights) / height}
    grid = figure.subplots(
        len(rows),
        len(columns),
        squeeze=False,
        height_ratios=heights,
        gridspec_kw=layout | {"wspace": 0.03, "hspace": 0.03},
    )
    for (row_index, column_index), axes in np.ndenumerate(grid):
        axes.imshow(columns[column_index][row_index], extent=(0, 1, 1, 0))
        axes.set(xticks=[], yticks=[], frame_on=False, aspect=np.divide(*images[row_index].shape[:2]))
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title, fontsize=title_size, pad=3)
    for axes, row, label in zip(grid[:, 0], rows, labels, strict=True):
        axes.set_ylabel(label, fontsize=label_size, labelpad=2)
        mask = renderers[0].load_mask(row)
        if mask is not None and mask.any():
            axes.contour(mask, [0.5], colors=_OUTLINE_COLOR, linewidths=0.6, extent=(0, 1, 0, 1), origin="lower")
            axes.set_ylim(1, 0)
    return figure


def select_example_images(rows: Sequence[Row]) -> list[Row]:
    """Return the first images of the defect types in turn, and the first normal image. No score affects the choice."""
    sorted_rows = sorted(rows, key=lambda row: row["path"])
    rows_by_type = defaultdict(list)
    for row in sorted_rows:
        if row["is_anomaly"]:
            rows_by_type[row["defect_type"]].append(row)
    anomalous_rows = [row for row in chain.from_iterable(zip_longest(*rows_by_type.values())) if row]
    return [*anomalous_rows[:_MAX_ANOMALOUS_IMAGE_COUNT], next(row for row in sorted_rows if not row["is_anomaly"])]


def _fit_labels(labels: list[str], inches: float) -> tuple[list[str], float]:
    """Return the wrapped labels and their font size, which is reduced before a word is broken."""
    line_length = inches / _CHARACTER_WIDTH
    max_word_length = max(len(word) for label in labels for word in label.split(" "))
    scale = float(np.clip(line_length / max_word_length, _MIN_FONT_SCALE, 1))
    return [wrap_label(label, max(round(line_length / scale), 1)) for label in labels], scale * _FONT_SIZE


def _load_previews(run: RunDetails, rows: list[Row]) -> list[Array]:
    run.stored_run.verify_files([PREVIEWS_FILENAME])
    previews = read_available_previews(run.stored_run.directory, [row["path"] for row in rows])
    if len(previews) < len(rows):
        raise RunError(f"run {run.stored_run.id[:8]} has no previews of these test images.")
    return [decode_image(previews[row["path"]], row["path"]) for row in rows]


def _verify_arrays(run: RunDetails) -> None:
    """The color range depends on maps beyond those shown, so all are verified."""
    names = run.stored_run.require_metadata().files
    run.stored_run.verify_files(name for name in names if name.startswith(("maps/test", "masks/")))
