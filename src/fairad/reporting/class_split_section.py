"""The report's section on class-split studies."""

import numpy as np

from fairad.reporting.figures import (
    GRAY,
    PLOT_WIDTH,
    SQUARE_FIGURE_SIZE,
    Plot,
    create_plot,
    get_palette_color,
    plot_matrix,
    truncate_label,
)
from fairad.reporting.scope import ReportScope
from fairad.validation.rows import Row
from fairad_schemas.metric_names import format_class_split_verdict
from fairad_warehouse.catalog import Catalog

_CHANCE_AUROC = 0.5
_SCORER_OFFSET = 0.22  # as a fraction of the distance between two classes


def build_class_split_section(catalog: Catalog, scope: ReportScope) -> list[Row]:
    """Return the rows of `class_split_runs`, each with its `metrics`, `conclusion` and `plots`."""
    runs = scope.select_rows(catalog.query_rows("FROM class_split_runs ORDER BY dataset, protocol, model, seed"))
    run_ids = [run["run_id"] for run in runs]
    metrics = catalog.group_rows_by_run("class_split_metrics", run_ids)
    aurocs = catalog.group_rows_by_run("class_auroc_bounds", run_ids)
    leakages = catalog.group_rows_by_run("leakage_by_class", run_ids)
    matrices = catalog.group_rows_by_run("leakage_matrix", run_ids)
    for run_id, run in zip(run_ids, runs, strict=True):
        run["metrics"] = {row["metric"]: row for row in metrics[run_id]}
        run["conclusion"] = format_class_split_verdict(run)
        run["plots"] = _create_plots(aurocs[run_id], leakages[run_id], matrices[run_id]) if run["accepted"] else []
    return runs


def _create_plots(auroc_rows: list[Row], leakage_rows: list[Row], matrix_rows: list[Row]) -> list[Plot]:
    leakage_by_class = {row["label"]: row["leakage"] for row in leakage_rows}
    class_indices = {name: index for index, name in enumerate(sorted(leakage_by_class))}
    matrix_plot = _plot_leakage_matrix(matrix_rows, class_indices)
    if not auroc_rows:
        return [matrix_plot]
    scorers = sorted({row["scorer"] for row in auroc_rows})
    rows_by_scorer = {scorer: [row for row in auroc_rows if row["scorer"] == scorer] for scorer in scorers}
    return [
        _plot_class_aurocs(rows_by_scorer, class_indices),
        matrix_plot,
        _plot_auroc_against_leakage(rows_by_scorer, leakage_by_class),
    ]


def _plot_leakage_matrix(rows: list[Row], class_indices: dict[str, int]) -> Plot:
    fractions = np.zeros((len(class_indices), len(class_indices)))
    for row in rows:
        fractions[class_indices[row["label"]], class_indices[row["neighbour_label"]]] = row["share"]
    caption = "Leakage: where each class's neighbours belong, in percent"
    return plot_matrix(caption, fractions, list(class_indices), "neighbour", "sample")


def _plot_class_aurocs(rows_by_scorer: dict[str, list[Row]], class_indices: dict[str, int]) -> Plot:
    class_count = len(class_indices)
    caption = "AUROC with each class held out, and simultaneous 95% intervals; the line is chance"
    with create_plot(caption, "AUROC", figure_size=(PLOT_WIDTH, max(4.2, 0.2 * class_count))) as plot:
        for index, (scorer, rows) in enumerate(rows_by_scorer.items()):
            color = get_palette_color(index)
            offset = _SCORER_OFFSET * (index - (len(rows_by_scorer) - 1) / 2)
            y_positions = [class_indices[row["held_out"]] + offset for row in rows]
            lower_limits = [row["simultaneous_low"] for row in rows]
            upper_limits = [row["simultaneous_high"] for row in rows]
            plot.axes.hlines(y_positions, lower_limits, upper_limits, color)
            plot.axes.plot([row["auroc"] for row in rows], y_positions, "o", color=color, markersize=4, label=scorer)
        plot.axes.axvline(_CHANCE_AUROC, color=GRAY)
        plot.axes.set(xlim=(0, 1), ylim=(class_count - 0.5, -0.5))
        plot.axes.set_yticks(range(class_count), map(truncate_label, class_indices))
        plot.axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
    return plot


def _plot_auroc_against_leakage(rows_by_scorer: dict[str, list[Row]], leakage_by_class: dict[str, float]) -> Plot:
    with create_plot("A class's leakage against its AUROC", "leakage", "AUROC", SQUARE_FIGURE_SIZE) as plot:
        for index, rows in enumerate(rows_by_scorer.values()):
            leakages = [leakage_by_class[row["held_out"]] for row in rows]
            plot.axes.plot(leakages, [row["auroc"] for row in rows], "o", color=get_palette_color(index))
        plot.axes.axhline(_CHANCE_AUROC, color=GRAY)
        plot.axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return plot
