"""The report's section on stress tests: one block per category, with one plot per corruption."""

from collections import defaultdict
from dataclasses import dataclass

from fairad.comparison.stress import BALANCED_ACCURACY_METRIC, compare_stress_tests
from fairad.reporting.figures import PLOT_WIDTH, Plot, create_plot, get_palette_color, truncate_label
from fairad.reporting.scope import ReportScope
from fairad.validation.robustness import CORRUPTION_SCALES, STRESS_TOLERANCE_NOTE, format_stress_results
from fairad.validation.rows import Row
from fairad_warehouse.catalog import Catalog

_UNCORRUPTED_CONDITION = "as given"


@dataclass(frozen=True)
class StressBlock:
    category: str
    summaries_by_model: dict[str, list[str]]
    plots: list[Plot]


@dataclass(frozen=True)
class StressSection:
    blocks: list[StressBlock]
    conclusions: list[str]
    tolerance_note: str = STRESS_TOLERANCE_NOTE


def build_stress_section(catalog: Catalog, scope: ReportScope) -> StressSection | None:
    """Return None if there is no accepted stress test."""
    rows_by_category: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    rows = catalog.query_rows("FROM stress_summary WHERE accepted")
    # A stressed run need not be current, so it is selected through its stress tests.
    stressed_run_ids = {row["stressed_run"] for row in rows if row["run_id"] in scope.model_by_run_id}
    for row in rows:
        if row["stressed_run"] not in stressed_run_ids:
            continue
        model_label = f"{row['model']} ({row['stressed_run'][:8]})"
        rows_by_category[row["category"]][model_label].append(row)
    if not rows_by_category:
        return None
    blocks = [_build_block(category, rows_by_model) for category, rows_by_model in rows_by_category.items()]
    conclusions = [] if scope.is_single_model else compare_stress_tests(catalog, BALANCED_ACCURACY_METRIC).conclusions
    return StressSection(blocks, conclusions)


def _build_block(category: str, rows_by_model: dict[str, list[Row]]) -> StressBlock:
    summaries_by_model = {model: format_stress_results(rows) for model, rows in rows_by_model.items()}
    tested_conditions = {row["condition"] for rows in rows_by_model.values() for row in rows}
    conditions = [condition for condition in CORRUPTION_SCALES if condition in tested_conditions]
    plots = [
        _plot_corruption(condition, rows_by_model, include_legend=index == 0)
        for index, condition in enumerate(conditions)
    ]
    return StressBlock(category, summaries_by_model, plots)


def _plot_corruption(condition: str, rows_by_model: dict[str, list[Row]], include_legend: bool) -> Plot:
    scale = CORRUPTION_SCALES[condition]
    title = "JPEG" if condition == "jpeg" else condition.capitalize()
    caption = f"{title}: false alarms (solid) and recall (dashed)"
    with create_plot(caption, scale.axis_label, "share", (PLOT_WIDTH, 2.8)) as plot:
        lines = []
        for index, rows in enumerate(rows_by_model.values()):
            points = sorted(
                (row["level"] or scale.identity_level, row["false_alarm_rate"], row["recall"])
                for row in rows
                if row["condition"] in (condition, _UNCORRUPTED_CONDITION)
            )
            levels, fprs, recalls = zip(*points, strict=True)
            lines += plot.axes.plot(levels, fprs, "o-", color=get_palette_color(index), markersize=3.5)
            plot.axes.plot(levels, recalls, "--", color=get_palette_color(index), linewidth=1.2)
        plot.axes.set_ylim(-0.04, 1.04)
        if include_legend:
            plot.axes.legend(lines, [truncate_label(rows[0]["model"]) for rows in rows_by_model.values()], fontsize=8)
    return plot
