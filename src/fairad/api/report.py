"""`fairad.report`: write a self-contained HTML report of the warehouse, or figures for a paper."""

import os
from pathlib import Path
from typing import overload

from fairad.comparison.display_names import Renames
from fairad.reporting.page import build_page_context, render_page
from fairad.reporting.paper_figures import PaperFigures, write_paper_figures
from fairad.reporting.scope import ReportScope, query_model_run_ids, resolve_named_run_ids
from fairad.runtime.arguments import PathLike, Rate
from fairad.runtime.output_files import OutputFile
from fairad.validation.requirements import parse_requirement_limits
from fairad_schemas.errors import InputError
from fairad_warehouse.gate import Verdict
from fairad_warehouse.snapshot import open_verified_catalog
from fairad_warehouse.store import Warehouse


@overload
def report(
    model: PathLike | None = None,
    *,
    out: PathLike | None = None,
    figures: None = None,
    rename: Renames = (),
    max_false_alarms: Rate | None = None,
    max_escapes: Rate | None = None,
    max_latency: float | None = None,
    warehouse: PathLike | None = None,
) -> Path: ...
@overload
def report(
    model: PathLike | None = None,
    *,
    out: PathLike | None = None,
    figures: PathLike,
    rename: Renames = (),
    max_false_alarms: Rate | None = None,
    max_escapes: Rate | None = None,
    max_latency: float | None = None,
    warehouse: PathLike | None = None,
) -> PaperFigures: ...
def report(
    model: PathLike | None = None,
    *,
    out: PathLike | None = None,
    figures: PathLike | None = None,
    rename: Renames = (),
    max_false_alarms: Rate | None = None,
    max_escapes: Rate | None = None,
    max_latency: float | None = None,
    warehouse: PathLike | None = None,
) -> Path | PaperFigures:
    """Write a self-contained HTML report of all current runs, or of one model; or write their figures for a paper.

    Args:
        model: A model's name, `NAME@2`, a prefix of a fit id or run id, or the path of an export. The report then
            shows only this model and its tests, even if it is retired.
        out: The HTML file, by default `fairad-report.html`. An existing file is overwritten only if fairad wrote it
            and it is unmodified, which holds for figures too.
        figures: A directory for ROC, PRO, PIMO, learning curves and heatmaps, as PDF and PNG. The HTML report is then
            written only if `out` or a limit is given.
        rename: New names of models, categories and metrics in the figures, in the desired order, as in `compare`.
        max_false_alarms: The highest acceptable false positive rate, such as `"1%"` or `0.01`.
        max_escapes: The highest acceptable false negative rate.
        max_latency: The highest acceptable latency for one image, in milliseconds.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.

    Returns:
        The path of the report; with `figures`, their files and a message for each that cannot be drawn.

    Raises:
        InputError: If a file cannot be written, an argument is invalid, or there is no run or no figure to show.
    """
    store = Warehouse(warehouse)
    if rename and figures is None:
        raise InputError("--rename applies to the figures only. Pass --figures DIR.")
    output_file = None
    if figures is None or any(value is not None for value in (out, max_false_alarms, max_escapes, max_latency)):
        output_file = OutputFile("fairad-report.html" if out is None else out, "--out", (".html", ".htm"))
    limits = parse_requirement_limits(max_false_alarms, max_escapes, max_latency)
    stored_runs = {run.id: run for run in store.list_runs()}
    named_run_ids = [] if model is None else resolve_named_run_ids(os.fspath(model), store, stored_runs)
    with open_verified_catalog(store, named_run_ids) as catalog:
        run_ids = None if model is None else query_model_run_ids(catalog, named_run_ids)
        verdict = Verdict.from_catalog(catalog, run_ids, limits)
        if len(verdict.runs) == 0:
            raise InputError(f"There are no runs in {store.root}. Pass --warehouse, or add some with `fairad run`.")
        scope = ReportScope.from_verdict(verdict, is_single_model=model is not None)
        if output_file:
            output_file.write_text(render_page(build_page_context(catalog, store, stored_runs, verdict, scope)))
        if figures is not None:
            return write_paper_figures(Path(figures), catalog, stored_runs, scope, rename)
    assert output_file is not None
    return output_file.path
