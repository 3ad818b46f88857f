"""The report's section on classification studies."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from fairad.data.previews import PREVIEWS_FILENAME, read_preview
from fairad.reporting.figures import (
    SQUARE_FIGURE_SIZE,
    Plot,
    Thumbnail,
    create_plot,
    draw_diagonal,
    draw_threshold_line,
    encode_data_url,
    get_palette_color,
    plot_matrix,
)
from fairad.reporting.scope import ReportScope
from fairad.studies.classification import calibration
from fairad.studies.classification.artifacts import LIMITATIONS, build_classification_leaderboard
from fairad.studies.classification.misclassifications import find_confident_misclassifications
from fairad.validation.rows import Row
from fairad_schemas.arrays import Array, Floats
from fairad_schemas.tables.classification import MAIN_VARIANT
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.reader import StoredRun

_MAX_MISCLASSIFICATION_COUNT = 6
_METRIC_COLUMN_BY_MODEL = {"logistic": "actual", "retrieval": "actual", "random_ranking": "chance"}


@dataclass(frozen=True)
class TargetBlock:
    """The results for one target. `secondary_metrics` maps a metric to its `actual` row and any `chance` row."""

    name: str
    leaderboard: list[Row]
    class_results: list[Row]
    secondary_metrics: dict[str, dict[str, Row]]
    unsupported_predictions: list[Row]
    plots: list[Plot]
    misclassifications: list[Row]


def build_classification_section(catalog: Catalog, stored_runs: dict[str, StoredRun], scope: ReportScope) -> list[Row]:
    """Return the rows of `classification_runs`. Accepted runs also have `targets`, `largest_groups` and `notes`."""
    runs = scope.select_rows(catalog.query_rows("FROM classification_runs ORDER BY dataset, label, published_at"))
    for run in runs:
        if run["accepted"]:
            stored_run = stored_runs[run["run_id"]]
            run["targets"] = _build_target_blocks(catalog, stored_run)
            largest_groups = _select_rows(catalog, stored_run, "largest_groups")
            run["largest_groups"] = sorted(largest_groups, key=lambda row: row["rank"])
            notes = [row["note"] for row in _select_rows(catalog, stored_run, "notes")]
            run["notes"] = [*notes, *LIMITATIONS]
    return runs


def _select_rows(catalog: Catalog, run: StoredRun, view: str, **column_values: str) -> list[Row]:
    return _filter_rows(catalog.select_runs(view, [run.id]).to_pylist(), **column_values)


def _filter_rows(rows: list[Row], **column_values: str) -> list[Row]:
    return [row for row in rows if all(row[column] == value for column, value in column_values.items())]


def _build_target_blocks(catalog: Catalog, run: StoredRun) -> list[TargetBlock]:
    run.verify_files([PREVIEWS_FILENAME])
    records = {row["record_id"]: row for row in _select_rows(catalog, run, "records")}
    predictions = _select_rows(
        catalog, run, "deployed_predictions", variant=MAIN_VARIANT, partition="test", standing="supported"
    )
    misclassifications = find_confident_misclassifications(predictions, _select_rows(catalog, run, "retrievals"))
    metrics = catalog.select_runs("classification_metrics", [run.id])
    leaderboard = [
        row
        for row in build_classification_leaderboard(metrics).to_pylist()
        if row["variant"] == MAIN_VARIANT or row["model"] == "logistic"
    ]
    metric_rows = _filter_rows(metrics.to_pylist(), variant=MAIN_VARIANT)
    class_results = _select_rows(catalog, run, "class_results", variant=MAIN_VARIANT, model="logistic")
    unsupported_predictions = _select_rows(catalog, run, "unsupported_predictions", variant=MAIN_VARIANT)
    return [
        TargetBlock(
            name=target,
            leaderboard=_filter_rows(leaderboard, target=target),
            class_results=sorted(_filter_rows(class_results, target=target), key=lambda row: row["class"]),
            secondary_metrics=_group_secondary_metrics(_filter_rows(metric_rows, target=target)),
            unsupported_predictions=_filter_rows(unsupported_predictions, target=target),
            plots=_create_plots(_filter_rows(predictions, target=target)),
            misclassifications=[
                row | {"thumbnails": _create_thumbnails(run, records, row)}
                for row in _filter_rows(misclassifications, target=target)[:_MAX_MISCLASSIFICATION_COUNT]
            ],
        )
        for target in dict.fromkeys(row["target"] for row in leaderboard)
    ]


def _group_secondary_metrics(metric_rows: list[Row]) -> dict[str, dict[str, Row]]:
    """Group the metrics that have no interval: those of calibration, abstention and retrieval."""
    rows_by_metric: dict[str, dict[str, Row]] = defaultdict(dict)
    for row in metric_rows:
        if row["ci_low"] is None and row["model"] in _METRIC_COLUMN_BY_MODEL:
            rows_by_metric[row["metric"]][_METRIC_COLUMN_BY_MODEL[row["model"]]] = row
    return rows_by_metric


def _create_thumbnails(run: StoredRun, records: dict[str, Row], misclassification: Row) -> list[Thumbnail]:
    """Return the misclassified record, followed by its nearest training records."""
    label_column = misclassification["target"].partition(":")[0]
    thumbnails = []
    for index, record_id in enumerate([misclassification["record_id"], *misclassification["nearest"]]):
        record = records[record_id]
        url = encode_data_url(read_preview(run.directory, record_id)) if record["image"] else ""
        caption = f"{record_id}: {record[label_column] or 'blank'}"
        thumbnails.append(Thumbnail(url, caption, is_misclassified=index == 0))
    return thumbnails


def _create_plots(predictions: list[Row]) -> list[Plot]:
    classes = predictions[0]["classes"]
    temperature = predictions[0]["temperature"]
    true_indices = np.array([classes.index(row["truth"]) for row in predictions])
    predicted_indices = np.array([classes.index(row["predicted"]) for row in predictions])
    is_correct = true_indices == predicted_indices
    logits = np.array([row["logits"] for row in predictions])
    raw_confidences = calibration.compute_probabilities(logits, 1).max(axis=1)
    calibrated_confidences = calibration.compute_probabilities(logits, temperature).max(axis=1)
    return [
        _plot_confusion_matrix(true_indices, predicted_indices, classes),
        _plot_reliability(raw_confidences, calibrated_confidences, is_correct, temperature),
        _plot_risk_coverage(calibrated_confidences, is_correct, predictions[0]["abstention_threshold"]),
    ]


def _plot_confusion_matrix(true_indices: Array, predicted_indices: Array, classes: list[str]) -> Plot:
    counts = np.zeros((len(classes), len(classes)))
    np.add.at(counts, (true_indices, predicted_indices), 1)
    fractions = counts / counts.sum(axis=1, keepdims=True)
    return plot_matrix("Confusion, in percent of each documented class", fractions, classes, "predicted", "documented")


def _plot_reliability(
    raw_confidences: Floats, calibrated_confidences: Floats, is_correct: Array, temperature: float
) -> Plot:
    caption = (
        f"Reliability, before and after scaling by a temperature of {temperature:.2f}; larger dots hold more records"
    )
    series = [
        ("before", raw_confidences, get_palette_color(1)),
        ("after", calibrated_confidences, get_palette_color(0)),
    ]
    with create_plot(caption, "confidence", "accuracy", SQUARE_FIGURE_SIZE) as plot:
        draw_diagonal(plot.axes)
        for label, confidences, color in series:
            bin_confidences, bin_accuracies, bin_sizes = calibration.compute_reliability_curve(confidences, is_correct)
            marker_sizes = 8 + 300 * bin_sizes / len(is_correct)
            plot.axes.plot(bin_confidences, bin_accuracies, color=color, linewidth=1, label=label)
            plot.axes.scatter(bin_confidences, bin_accuracies, marker_sizes, color=color)
        plot.axes.legend(loc="upper left")
    return plot


def _plot_risk_coverage(confidences: Floats, is_correct: Array, abstention_threshold: float | None) -> Plot:
    _, coverage, accuracy = calibration.compute_risk_coverage_curve(confidences, is_correct)
    with create_plot(
        "Risk against coverage", "share of records answered", "error among them", SQUARE_FIGURE_SIZE
    ) as plot:
        plot.axes.plot(coverage, 1 - accuracy, color=get_palette_color(0))
        if abstention_threshold is not None:
            draw_threshold_line(plot.axes, float((confidences >= abstention_threshold).mean()))
            plot.caption += "; the dashed line is the abstention threshold from validation"
    return plot
