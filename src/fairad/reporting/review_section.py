"""The data of the report's review view, which `static/review.js` displays."""

import json
from dataclasses import asdict, dataclass, field
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from fairad.data.manifest import Category
from fairad.data.previews import PREVIEW_MAX_SIZE, PREVIEWS_FILENAME, read_available_previews
from fairad.pipeline.dataset_origin import preload_categories
from fairad.pipeline.label_table import LABELS, LabelRow, build_label_rows
from fairad.reporting.operating_points import list_distinct_thresholds
from fairad.reporting.review_images import ImageSource, encode_images
from fairad.reporting.review_overlays import Overlay, OverlayRenderer
from fairad.reporting.run_details import LABELED_SCORES_QUERY
from fairad.runtime.threads import map_in_threads
from fairad.validation.rows import Row
from fairad_schemas.errors import InputError, RunError
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.reader import StoredRun

_MAX_BYTES = 24_000_000
_MAX_RUN_COUNT = 12
_MAX_IMAGE_COUNT = 3000
"""In all runs together. Only the first run may exceed it, and its further images have only a score."""
_MAX_ORIGINAL_COUNT = 24
_MAX_SINGLE_MODEL_ORIGINAL_COUNT = 400

_MISSING_DATASET_NOTE = "To download labels and to see the originals, restore the dataset and write the report again."
_NO_MAPS_NOTE = (
    "This run has no anomaly maps, so there are no heatmaps. Its detector gives none, they were pruned, "
    "or it is an image-only run of fairad 0.3.0 or earlier: run it again to store them."
)


@dataclass
class ReviewImage:
    path: str
    content_sha256: str
    score: float
    is_anomaly: bool
    defect_type: str | None
    width: int
    height: int
    cells: LabelRow | None
    """The row of the label table, or None if the dataset is missing."""
    overlay: Overlay = field(default_factory=Overlay)


@dataclass
class ReviewRun:
    run_id: str
    title: str
    thresholds: list[float]
    """The positions of the slider."""
    frozen_index: int | None
    """The index in `thresholds` of the model's own, if it has one."""
    images: list[ReviewImage]
    notes: list[str]


@dataclass(frozen=True)
class ReviewSection:
    data: dict[str, Any]
    """The JSON document of `review.js`."""
    omitted_run_count: int


@dataclass(frozen=True)
class _Candidate:
    """An image whose pixels and overlay may be embedded. A lower `priority` is first."""

    priority: tuple[bool, int]
    source: ImageSource


@dataclass(frozen=True)
class _LabelTable:
    rows: dict[str, LabelRow]
    notes: list[str]


def build_review_section(
    catalog: Catalog, summaries: list[Row], stored_runs: dict[str, StoredRun], is_single_model: bool
) -> ReviewSection | None:
    """Return None if no row of `summaries` is accepted."""
    accepted = [summary for summary in summaries if summary["accepted"]]
    if not accepted:
        return None
    selected = _select_newest_runs(accepted, stored_runs)
    scores = catalog.group_rows_by_run(LABELED_SCORES_QUERY, [summary["run_id"] for summary in selected])
    runs = []
    candidates = []
    categories = preload_categories([stored_runs[summary["run_id"]] for summary in selected])
    for summary in selected:
        rows = [row for row in scores[summary["run_id"]] if row["partition"] == "test"]
        stored_run = stored_runs[summary["run_id"]]
        label_table = _read_label_table(stored_run, categories[stored_run.id])
        run, run_candidates = _build_run(summary, stored_run, rows, label_table)
        runs.append(run)
        candidates += run_candidates

    data = {"labels": LABELS, "columns": LabelRow._fields, "runs": [asdict(run) for run in runs]}
    # Runs on the same test set share their images.
    sources: dict[str, ImageSource] = {}
    for candidate in sorted(candidates, key=attrgetter("priority")):
        sources.setdefault(candidate.source.content_sha256, candidate.source)
    original_count = _MAX_SINGLE_MODEL_ORIGINAL_COUNT if is_single_model else _MAX_ORIGINAL_COUNT
    image_urls = encode_images(list(sources.values()), _MAX_BYTES - len(json.dumps(data)), original_count)
    return ReviewSection(data | {"image_urls": image_urls}, len(accepted) - len(selected))


def _select_newest_runs(summaries: list[Row], stored_runs: dict[str, StoredRun]) -> list[Row]:
    newest_first = sorted(
        summaries, key=lambda summary: stored_runs[summary["run_id"]].require_metadata().published_at, reverse=True
    )[:_MAX_RUN_COUNT]
    image_counts = np.cumsum([summary["test_total"] for summary in newest_first])
    return newest_first[: max(int(np.sum(image_counts <= _MAX_IMAGE_COUNT)), 1)]


def _read_label_table(run: StoredRun, preloaded: dict[str, Category]) -> _LabelTable:
    try:
        return _LabelTable(build_label_rows(run, preloaded), notes=[])
    except InputError as error:
        return _LabelTable({}, notes=[f"{_MISSING_DATASET_NOTE} {error}"])


def _build_run(
    summary: Row, stored_run: StoredRun, rows: list[Row], label_table: _LabelTable
) -> tuple[ReviewRun, list[_Candidate]]:
    notes = list(label_table.notes)
    rows = sorted(rows, key=itemgetter("position"))
    images = {row["path"]: _create_image(row, label_table.rows.get(row["path"])) for row in rows}

    priorities = _compute_priorities(rows, summary["threshold"])
    shown_rows = sorted(rows, key=lambda row: priorities[row["path"]])[:_MAX_IMAGE_COUNT]
    overlays = map_in_threads(OverlayRenderer(stored_run.directory, rows).render_overlay, shown_rows)
    for row, overlay in zip(shown_rows, overlays, strict=True):
        images[row["path"]].overlay = overlay
    if not any(overlay.heatmap_url for overlay in overlays):
        notes.append(_NO_MAPS_NOTE)
    try:
        sources = _read_image_sources(stored_run, [images[row["path"]] for row in shown_rows])
    except RunError as error:
        sources = {}
        notes.append(f"The images cannot be shown: {error}")

    thresholds, frozen_index = list_distinct_thresholds(np.array([row["score"] for row in rows]), summary["threshold"])
    title = f"{summary['model']} on {summary['category']}"
    run = ReviewRun(stored_run.id, title, thresholds, frozen_index, list(images.values()), notes)
    return run, [_Candidate(priorities[path], source) for path, source in sources.items()]


def _create_image(row: Row, cells: LabelRow | None) -> ReviewImage:
    columns = ("path", "content_sha256", "score", "is_anomaly", "defect_type", "width", "height")
    return ReviewImage(**{column: row[column] for column in columns}, cells=cells)


def _compute_priorities(rows: list[Row], threshold: float | None) -> dict[str, tuple[bool, int]]:
    """Order the misclassified images first, and then by distance from `threshold`, or else from the median score."""
    center = float(np.median([row["score"] for row in rows])) if threshold is None else threshold
    nearest_first = sorted(rows, key=lambda row: abs(row["score"] - center))
    return {row["path"]: ((row["score"] > center) == row["is_anomaly"], rank) for rank, row in enumerate(nearest_first)}


def _read_image_sources(run: StoredRun, images: list[ReviewImage]) -> dict[str, ImageSource]:
    run.verify_files([PREVIEWS_FILENAME])
    previews = read_available_previews(run.directory, [image.path for image in images])
    return {
        image.path: ImageSource(image.content_sha256, previews[image.path], _get_original_file(image))
        for image in images
        if image.path in previews
    }


def _get_original_file(image: ReviewImage) -> Path | None:
    if image.cells is None or max(image.height, image.width) <= PREVIEW_MAX_SIZE:
        return None
    return Path.from_uri(image.cells.image) if image.cells.image.startswith("file:") else Path(image.cells.image)
