"""Figures for a paper, of the runs that `compare --paper` tabulates: one directory for each protocol."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path

from fairad.comparison.display_names import DisplayNames, Renames
from fairad.comparison.learning_curve import LearningCurvePoint, compute_learning_curve
from fairad.comparison.run_records import load_evaluated_runs
from fairad.comparison.run_selection import ComparableRuns, select_comparable_runs
from fairad.reporting.paper_plots import CaptionedFigure, PaperPlotter
from fairad.reporting.paper_style import COLUMN_WIDTH, FILE_FORMATS, encode_figure, use_paper_style
from fairad.reporting.scope import ReportScope
from fairad.runtime import progress
from fairad.runtime.output_files import OutputFile, list_output_files
from fairad_schemas.digests import compute_text_digest
from fairad_schemas.errors import InputError, RunError
from fairad_schemas.protocols import is_on_validation
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.tabular import escape_latex, format_cell

_METRIC_BY_KIND = {"roc": "image_auroc", "pro": "pixel_aupro", "pimo": "pixel_aupimo", "heatmaps": "image_auroc"}
_LATEX_FILENAME = "figures.tex"
_MAX_FILENAME_LENGTH = 100
_MAX_PENDING_FLOAT_COUNT = 32  # LaTeX fails beyond 52


@dataclass(frozen=True)
class PaperFigures:
    """The result of `fairad.report(figures=...)`.

    Attributes:
        files: A PDF and a PNG of each figure, and `figures.tex`, which includes them with their captions.
        messages: Each figure that was not drawn and each run that was left out, with the reason.
    """

    files: list[Path]
    messages: list[str]


@dataclass(frozen=True)
class _FigureJob:
    protocol: str
    category: str
    kind: str
    draw_figure: Callable[[], CaptionedFigure]


def write_paper_figures(
    directory: Path, catalog: Catalog, stored_runs: dict[str, StoredRun], scope: ReportScope, renames: Renames
) -> PaperFigures:
    """Draw every figure that the runs in `scope` allow. No file is written unless all of them can be."""
    if any(path.exists() and not path.is_dir() for path in (directory, *directory.parents)):
        raise InputError(f"--figures must name a directory, but {directory} is a file or is below one.")
    selections = {metric: _select_runs(catalog, metric, scope) for metric in dict.fromkeys(_METRIC_BY_KIND.values())}
    image_selection = selections["image_auroc"]
    names = DisplayNames.from_renames(renames, catalog, selections.values())
    plotter = PaperPlotter(catalog, stored_runs, names, image_selection)
    messages = [*map(str, image_selection.exclusions), *image_selection.version_notes]
    if any(is_on_validation(row["protocol"] or "") for row in catalog.query_rows("SELECT protocol FROM judged")):
        messages.append("Runs on validation have no figures, since these would pass for test results.")
    jobs = [
        *_list_protocol_jobs(plotter, selections, messages),
        *_list_learning_jobs(plotter, image_selection, messages),
    ]

    contents: dict[Path, bytes] = {}
    latex_figures = []
    categories = {job.category for job in jobs}
    for job in progress.track_progress(jobs, "Drawing figures", len(jobs)):
        stem = f"{_format_filename(job.protocol)}/{job.kind}-{_format_filename(job.category, categories)}"
        try:
            with use_paper_style():
                drawing = job.draw_figure()
                encoded = encode_figure(drawing.figure)
        except RunError as error:
            messages.append(f"No {job.kind} figure for {job.category} ({job.protocol}): {error}")
            continue
        contents |= {directory / f"{stem}.{file_format}": encoded[file_format] for file_format in FILE_FORMATS}
        caption = f"{names.get_name(job.category)}: {drawing.caption} The protocol is {job.protocol}."
        latex_figures.append(_format_latex_figure(stem, drawing.figure.get_figwidth(), caption))
    messages = list(dict.fromkeys(messages))
    if not contents:
        raise InputError("\n".join(["--figures: no accepted test of a detector has a figure to draw.", *messages]))
    latex_batches = map("\n".join, batched(latex_figures, _MAX_PENDING_FLOAT_COUNT, strict=False))
    contents[directory / _LATEX_FILENAME] = "\n\\clearpage\n\n".join(latex_batches).encode()

    output_files = [OutputFile(path, "--figures", (path.suffix,)) for path in contents]
    for output_file in output_files:
        output_file.write_bytes(contents[output_file.path])
    messages += [
        f"{file} is from an earlier call, and was not drawn again: it may show outdated results."
        for subdirectory in sorted(directory.glob("*/"))
        for file in list_output_files(subdirectory)
        if file.suffix == ".pdf" and file not in contents
    ]
    return PaperFigures(list(contents), messages)


def _select_runs(catalog: Catalog, metric: str, scope: ReportScope) -> ComparableRuns:
    runs = [run for run in load_evaluated_runs(catalog, metric).values() if run.run_id in scope.model_by_run_id]
    runs = [run for run in runs if not is_on_validation(run.protocol)]  # a figure alone would pass for a test result
    return select_comparable_runs(catalog, metric, (), (), runs, min_model_count=1)


def _list_protocol_jobs(
    plotter: PaperPlotter, selections: dict[str, ComparableRuns], messages: list[str]
) -> Iterator[_FigureJob]:
    """Append to `messages` why a figure has no runs, or lacks some."""
    draw_methods = {
        "roc": plotter.draw_roc,
        "pro": plotter.draw_pro,
        "pimo": plotter.draw_pimo,
        "heatmaps": plotter.draw_heatmaps,
    }
    for protocol, runs_by_category in selections["image_auroc"].runs_by_protocol.items():
        for category in plotter.names.sort_names(runs_by_category):
            all_runs = [run for seed_runs in runs_by_category[category].values() for run in seed_runs]
            run_ids = {run.run_id for run in all_runs}
            for kind, metric in _METRIC_BY_KIND.items():
                # Excluding runs can change a protocol's label, so the runs are matched by id.
                exclusions = [item for item in selections[metric].exclusions if item.run.run_id in run_ids]
                excluded_ids = {item.run.run_id for item in exclusions}
                runs = [run for run in all_runs if run.run_id not in excluded_ids]
                if runs:
                    messages += map(str, exclusions)
                    yield _FigureJob(protocol, category, kind, partial(draw_methods[kind], runs))
                else:
                    reason = f"{exclusions[0].run} is left out, since {exclusions[0].reason}"
                    messages.append(f"No {kind} figure for {category} ({protocol}): {reason}")


def _list_learning_jobs(plotter: PaperPlotter, selection: ComparableRuns, messages: list[str]) -> Iterator[_FigureJob]:
    points_by_plot: dict[tuple[str, str], list[LearningCurvePoint]] = defaultdict(list)
    for point in compute_learning_curve(selection):
        points_by_plot[point.leaderboard_row.protocol, point.leaderboard_row.category].append(point)
    for (protocol, category), points in points_by_plot.items():
        if len({point.runs[0].dataset_version for point in points}) > 1:
            messages.append(f"No learning figure for {category} ({protocol}): its dataset has several versions.")
        else:
            yield _FigureJob(protocol, category, "learning", partial(plotter.draw_learning_curve, points))
    categories = {category for runs in selection.runs_by_protocol.values() for category in runs}
    for category in sorted(categories - {category for _, category in points_by_plot}):
        messages.append(f"No learning figure for {category}: it needs runs of one model with several --shots.")


def _format_filename(name: str, other_names: Collection[str] = ()) -> str:
    """Return a name that is safe in a path and in LaTeX, and unique even where case is ignored."""
    safe_name = re.sub(r"[^A-Za-z0-9_+.-]+|^\.|\.$", "_", name)[:_MAX_FILENAME_LENGTH]
    has_collision = sum(other_name.casefold() == name.casefold() for other_name in other_names) > 1
    return name if safe_name == name and not has_collision else f"{safe_name}-{compute_text_digest(name)[:8]}"


def _format_latex_figure(stem: str, inches: float, caption: str) -> str:
    environment = "figure" if inches <= COLUMN_WIDTH else "figure*"
    width = rf"\ifdim\linewidth<{inches:g}in\linewidth\else{inches:g}in\fi"  # never enlarged
    lines = [
        rf"\begin{{{environment}}}",
        r"\centering",
        rf"\includegraphics[width={width}]{{{stem}.pdf}}",
        rf"\caption{{{escape_latex(format_cell(caption))}}}",
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"
