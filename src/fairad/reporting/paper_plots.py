"""The plots for a paper, each with its caption."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fairad.comparison.display_names import DisplayNames
from fairad.comparison.formatting import describe_seeds
from fairad.comparison.learning_curve import LearningCurvePoint
from fairad.comparison.run_records import EvaluatedRun
from fairad.comparison.run_selection import ComparableRuns
from fairad.reporting.curves import Curve, average_curves, compute_pro_curve, compute_roc_curve, get_pimo_curve
from fairad.reporting.figures import draw_diagonal
from fairad.reporting.heatmap_grid import draw_heatmap_grid
from fairad.reporting.inspection_plots import draw_aupimo_band, draw_curves, draw_learning_curves
from fairad.reporting.paper_style import add_legend, create_column_axes
from fairad.reporting.run_details import RunDetails, load_run_details
from fairad_schemas.metric_names import AUPRO_FPR_LIMIT
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.reader import StoredRun

_RATE_LIMITS = (-0.02, 1.02)  # a curve along the edge keeps its full width


@dataclass(frozen=True)
class CaptionedFigure:
    figure: Figure
    caption: str


class PaperPlotter:
    """Draws comparable runs. A model has the same name, order and style in every figure."""

    def __init__(
        self,
        catalog: Catalog,
        stored_runs: dict[str, StoredRun],
        names: DisplayNames,
        selection: ComparableRuns,
    ) -> None:
        self.names = names
        self._catalog = catalog
        self._stored_runs = stored_runs
        self._summaries = {row["run_id"]: row for row in catalog.query_rows("FROM run_summaries")}
        self._models = names.sort_names(
            model for runs in selection.runs_by_protocol.values() for models in runs.values() for model in models
        )

    def draw_roc(self, runs: Sequence[EvaluatedRun]) -> CaptionedFigure:
        figure, axes = create_column_axes("False positive rate", "True positive rate")
        draw_diagonal(axes)
        note = self._draw_mean_curves(figure, axes, runs, "image_auroc", compute_roc_curve)
        axes.set_xlim(_RATE_LIMITS)
        return CaptionedFigure(figure, f"ROC curves of the test images. {note} The gray line is chance.")

    def draw_pro(self, runs: Sequence[EvaluatedRun]) -> CaptionedFigure:
        figure, axes = create_column_axes("Pixel false positive rate", "Per-region overlap")
        draw_diagonal(axes)
        note = self._draw_mean_curves(figure, axes, runs, "pixel_aupro", compute_pro_curve)
        axes.set_xlim(_RATE_LIMITS[0] * AUPRO_FPR_LIMIT, AUPRO_FPR_LIMIT)
        return CaptionedFigure(figure, f"PRO curves up to the limit of AUPRO. {note} The gray line is chance.")

    def draw_pimo(self, runs: Sequence[EvaluatedRun]) -> CaptionedFigure:
        figure, axes = create_column_axes("Pixel false positive rate on normal images", "Mean per-image overlap")
        note = self._draw_mean_curves(figure, axes, runs, "pixel_aupimo", get_pimo_curve)
        summary = self._summaries[runs[0].run_id]
        draw_aupimo_band(axes, summary)
        axes.set_xlim(np.log10(summary["aupimo_fpr_lower"]), 0)
        return CaptionedFigure(figure, f"PIMO curves; AUPIMO is the mean height in the gray band. {note}")

    def draw_heatmaps(self, runs: Sequence[EvaluatedRun]) -> CaptionedFigure:
        first_runs = [min(seed_runs, key=lambda run: run.seed) for seed_runs in self._group_by_model(runs).values()]
        figure = draw_heatmap_grid(self._load_details(first_runs), [self._get_label(run) for run in first_runs])
        caption = (
            "anomaly maps of each model's lowest seed, on one color scale per model. The images are the first of "
            "their types by file name, and the blue outline is the ground truth, if there is one."
        )
        return CaptionedFigure(figure, caption)

    def draw_learning_curve(self, points: Sequence[LearningCurvePoint]) -> CaptionedFigure:
        metric_name = self.names.get_metric_name("image_auroc")
        figure, axes = create_column_axes("Training images", metric_name[0].upper() + metric_name[1:])
        rows_by_model = defaultdict(list)
        for point in points:
            rows_by_model[point.runs[0].model].append(
                vars(point.leaderboard_row) | {"fit_images": point.fit_image_count}
            )
        first_runs = [runs[0] for runs in self._group_by_model([point.runs[0] for point in points]).values()]
        lines = draw_learning_curves(
            axes, {self._models.index(run.model): rows_by_model[run.model] for run in first_runs}
        )
        add_legend(figure, lines, [self._get_label(run) for run in first_runs])
        seeds = describe_seeds([len(point.runs) for point in points])
        return CaptionedFigure(figure, f"{metric_name} by the number of training images: {seeds}, with 95% intervals.")

    def _draw_mean_curves(
        self,
        figure: Figure,
        axes: Axes,
        runs: Sequence[EvaluatedRun],
        metric: str,
        compute_curve: Callable[[RunDetails], Curve],
    ) -> str:
        """Draw each model's mean curve and the legend, and return the caption's sentence on them."""
        curves = {}
        labels = []
        runs_by_model = self._group_by_model(runs)
        for model, seed_runs in runs_by_model.items():
            details = self._load_details(seed_runs)
            curves[self._models.index(model)] = average_curves([compute_curve(run) for run in details])
            mean = np.mean([run.summary[metric] for run in details])
            labels.append(f"{self._get_label(seed_runs[0])}: {100 * mean:.1f}")
        add_legend(figure, draw_curves(axes, curves), labels)
        axes.set_ylim(_RATE_LIMITS)
        seeds = describe_seeds([len(seed_runs) for seed_runs in runs_by_model.values()])
        return f"The legend gives {self.names.get_metric_name(metric)} in percent ({seeds})."

    def _group_by_model(self, runs: Sequence[EvaluatedRun]) -> dict[str, list[EvaluatedRun]]:
        models = self.names.sort_names(run.model for run in runs)
        return {model: [run for run in runs if run.model == model] for model in models}

    def _get_label(self, run: EvaluatedRun) -> str:
        return self.names.get_model_name(run.model, is_attested=run.fitting == "attested")

    def _load_details(self, runs: Sequence[EvaluatedRun]) -> list[RunDetails]:
        return load_run_details(self._catalog, [self._summaries[run.run_id] for run in runs], self._stored_runs)
