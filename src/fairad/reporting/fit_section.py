"""The report's section on cross-fitted models: held-out scores, outliers and synthetic defects."""

import pyarrow as pa

from fairad.data.previews import PREVIEWS_FILENAME, read_preview
from fairad.pipeline.outliers import get_heatmap_preview_name
from fairad.reporting.scope import ReportScope
from fairad.validation.rows import Row
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.reader import StoredRun

# Modules that import Matplotlib are imported on demand: the CLI needs only `build_synthetic_defect_table`.


def build_synthetic_defect_table(rows: list[Row]) -> pa.Table:
    """Pivot the rows of `painted_results` into one row per defect size and one column per contrast."""
    cells_by_size: dict[int, Row] = {}
    for row in sorted(rows, key=lambda row: (row["size"], row["contrast"])):
        cells = cells_by_size.setdefault(row["size"], {"painted spots found": f"{row['size']} pixels wide"})
        cells[f"{row['contrast']:.0%} contrast"] = f"{row['found']} of {row['painted']}"
    return pa.Table.from_pylist(list(cells_by_size.values()))


def build_fit_section(catalog: Catalog, stored_runs: dict[str, StoredRun], scope: ReportScope) -> list[Row]:
    """Return the rows of `calibration_runs`. Accepted fits also have `outliers`, `synthetic_defects` and `plots`."""
    from fairad.reporting.inspection_plots import plot_held_out_scores

    fits = scope.select_rows(catalog.query_rows("FROM calibration_runs ORDER BY category, model, protocol, seed"))
    for fit in fits:
        if not fit["accepted"]:
            continue
        run = stored_runs[fit["run_id"]]
        fit["outliers"] = _load_outliers(catalog, run)
        synthetic_defect_rows = catalog.select_runs("painted_results", [run.id]).to_pylist()
        fit["synthetic_defects"] = build_synthetic_defect_table(synthetic_defect_rows)
        scores = catalog.query_table("SELECT score FROM held_out_scores WHERE fit_id = $1", fit["fit_id"])["score"]
        fit["plots"] = [plot_held_out_scores(scores.to_pylist(), fit["threshold"])]
    return fits


def _load_outliers(catalog: Catalog, run: StoredRun) -> list[Row]:
    """Return the rows of `suspect_thresholds` by rank, each with its `thumbnails`."""
    from fairad.reporting.figures import Thumbnail, encode_data_url

    run.verify_files([PREVIEWS_FILENAME])
    has_heatmaps = bool(run.require_metadata().context.get("heat_scale"))
    outliers: list[Row] = catalog.select_runs("suspect_thresholds", [run.id]).sort_by("rank").to_pylist()
    for outlier in outliers:
        preview_names = {"photo": outlier["path"]}
        if has_heatmaps:
            preview_names["heatmap"] = get_heatmap_preview_name(outlier["path"])
        outlier["thumbnails"] = [
            Thumbnail(encode_data_url(read_preview(run.directory, name)), caption)
            for caption, name in preview_names.items()
        ]
    return outliers
