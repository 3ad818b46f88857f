"""Plots of inspection runs: score distributions, ROC, precision-recall, PIMO and learning curves."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, MultipleLocator
from matplotlib.transforms import offset_copy

from fairad.reporting.curves import Curve, compute_precision_recall_curve, compute_roc_curve, get_pimo_curve
from fairad.reporting.figures import (
    COLOR_PALETTE,
    GRAY,
    PLOT_WIDTH,
    Plot,
    create_plot,
    draw_diagonal,
    draw_threshold_line,
    get_palette_color,
    truncate_label,
)
from fairad.reporting.run_details import RunDetails
from fairad.validation.rows import Row
from fairad_stats.rng import StableGenerator

_RATE_MARGIN = 0.56  # in inches, as is the next one
_SERIES_NAME_MARGIN = 0.88
_MAX_MARKER_COUNT = 300
_MAX_JITTER = 0.25
_HISTOGRAM_BIN_COUNT = 30
_LINE_STYLES = ("-", "--", "-.", ":")  # keep overlapping curves visible
_INTERVAL_OFFSET = 3.5
_MARKERS = "os^Dv"
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")  # mathtext is disabled


def plot_score_distributions(run: RunDetails) -> Plot:
    """Draw a strip plot of the test and validation scores. A large sample is represented by its quantiles."""
    series = {
        "anomalous": (run.select_scores("test", is_anomaly=True), COLOR_PALETTE[1]),
        "normal": (run.select_scores("test", is_anomaly=False), COLOR_PALETTE[0]),
        "validation": (run.select_scores("validation", is_anomaly=False), GRAY),
    }
    threshold = run.summary["threshold"]
    rng = StableGenerator(0)
    with create_plot(f"Scores of {run.model}", "raw score", "", (PLOT_WIDTH, 2.2), _SERIES_NAME_MARGIN) as plot:
        for index, (scores, color) in enumerate(series.values()):
            if len(scores) > _MAX_MARKER_COUNT:
                x_positions = np.quantile(scores, np.linspace(0, 1, _MAX_MARKER_COUNT))
            else:
                x_positions = np.sort(scores)
            y_positions = index + rng.uniform(-_MAX_JITTER, _MAX_JITTER, len(x_positions))
            plot.axes.plot(x_positions, y_positions, "o", color=color, markersize=3.5, markeredgewidth=0, alpha=0.7)
        plot.axes.set_yticks(range(len(series)), list(series))
        if threshold is not None:
            draw_threshold_line(plot.axes, threshold)
            plot.caption += f"; the dashed threshold is {threshold:.4g}"
    return plot


def plot_held_out_scores(scores: list[float], threshold: float) -> Plot:
    caption = f"Each photo's score from the model that had not seen it; the dashed threshold is {threshold:.4g}"
    with create_plot(caption, "raw score", "photos", (PLOT_WIDTH, 2.4)) as plot:
        plot.axes.hist(scores, _HISTOGRAM_BIN_COUNT, color=COLOR_PALETTE[0])
        draw_threshold_line(plot.axes, threshold)
        plot.axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return plot


def plot_metric_curves(runs: list[RunDetails]) -> list[Plot]:
    """Plot the ROC and precision-recall curves of comparable runs, and the PIMO curves if they have pixel metrics."""
    plots = [_plot_roc_curves(runs), _plot_precision_recall_curves(runs)]
    if runs[0].summary["resolution"]:
        plots.append(_plot_pimo_curves(runs))
    return plots


def plot_learning_curves(curve: list[Row]) -> list[Plot]:
    """Return one plot per protocol and category, from the rows of `Comparison.curve`."""
    points_by_plot: dict[tuple[str, str], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for point in curve:
        points_by_plot[point["protocol"], point["category"]][point["model"]].append(point)
    return [
        _plot_learning_curve(f"{category} ({protocol}), with 95% intervals", points_by_model)
        for (protocol, category), points_by_model in points_by_plot.items()
    ]


def draw_curves(axes: Axes, curves: Mapping[int, Curve]) -> list[Line2D]:
    """The key of a curve selects its style, so that a model can have the same one in every figure."""
    return [axes.plot(curve.x, curve.y, **_get_line_style(index))[0] for index, curve in curves.items()]


def draw_aupimo_band(axes: Axes, summary: Row) -> None:
    """Shade the range of AUPIMO, on an x axis of log10 of the FPR."""
    log_fpr_bounds = np.log10([summary["aupimo_fpr_lower"], summary["aupimo_fpr_upper"]])
    axes.axvspan(*log_fpr_bounds, color=GRAY, alpha=0.2, linewidth=0)
    axes.xaxis.set_major_locator(MultipleLocator(1))
    axes.xaxis.set_major_formatter(lambda exponent, _: "10" + str(round(exponent)).translate(_SUPERSCRIPTS))


def draw_learning_curves(axes: Axes, points_by_style: Mapping[int, list[Row]]) -> list[Line2D]:
    """Draw rows of `Comparison.curve` with their intervals. The keys are as in `draw_curves`."""
    lines = []
    for position, (index, points) in enumerate(points_by_style.items()):
        image_counts, means, lower_bounds, upper_bounds = (
            [point[column] for point in points] for column in ("fit_images", "mean", "ci_low", "ci_high")
        )
        # The models are offset by a few points, so that their intervals do not hide each other.
        offset = _INTERVAL_OFFSET * (position - (len(points_by_style) - 1) / 2)
        transform = offset_copy(axes.transData, axes.get_figure(root=True), x=offset, units="points")
        style: dict[str, Any] = _get_line_style(index) | {"transform": transform}
        lines += axes.plot(image_counts, means, marker=_MARKERS[index % len(_MARKERS)], **style)
        axes.vlines(image_counts, lower_bounds, upper_bounds, color=style["color"], linewidth=0.7, transform=transform)
        axes.update_datalim(np.column_stack([2 * image_counts, lower_bounds + upper_bounds]))
    ticks = sorted({point["fit_images"] for points in points_by_style.values() for point in points})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.margins(x=0.08)
    return lines


def _get_line_style(index: int) -> dict[str, Any]:
    return {"color": get_palette_color(index), "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)]}


def _plot_roc_curves(runs: list[RunDetails]) -> Plot:
    with create_plot("ROC of the images", "false-alarm rate", "recall", left_margin=_RATE_MARGIN) as plot:
        draw_diagonal(plot.axes)
        lines = draw_curves(plot.axes, dict(enumerate(map(compute_roc_curve, runs))))
        plot.axes.legend(lines, [truncate_label(run.model) for run in runs], loc="lower right", fontsize=8)
    return plot


def _plot_precision_recall_curves(runs: list[RunDetails]) -> Plot:
    with create_plot(
        "Precision against recall, of the images", "recall", "precision", left_margin=_RATE_MARGIN
    ) as plot:
        for index, run in enumerate(runs):
            curve = compute_precision_recall_curve(run)
            plot.axes.plot(curve.x, curve.y, drawstyle="steps-pre", **_get_line_style(index))
        plot.axes.set_ylim(0, 1.04)
    return plot


def _plot_pimo_curves(runs: list[RunDetails]) -> Plot:
    summary = runs[0].summary
    caption = f"PIMO at resolution {summary['resolution']}; AUPIMO is the mean height in the band"
    x_label = "false-positive rate on normal images"
    with create_plot(caption, x_label, "share of a defect found", left_margin=_RATE_MARGIN) as plot:
        draw_curves(plot.axes, dict(enumerate(map(get_pimo_curve, runs))))
        draw_aupimo_band(plot.axes, summary)
        plot.axes.set_ylim(0, 1.04)
    return plot


def _plot_learning_curve(caption: str, points_by_model: dict[str, list[Row]]) -> Plot:
    with create_plot(caption, "fit images", "image AUROC") as plot:
        lines = draw_learning_curves(plot.axes, dict(enumerate(points_by_model.values())))
        plot.axes.legend(lines, [truncate_label(model) for model in points_by_model], loc="lower right", fontsize=8)
    return plot
