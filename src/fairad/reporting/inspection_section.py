"""The report's section on inspection runs: one block for each set of comparable runs."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from fairad.comparison.detectors import compare_detectors
from fairad.comparison.run_records import ComparisonKey
from fairad.leakage.contact_sheet import crop_contact_sheet
from fairad.reporting.figures import Plot, encode_data_url
from fairad.reporting.inspection_plots import plot_learning_curves, plot_metric_curves, plot_score_distributions
from fairad.reporting.operating_points import OperatingPoint, compute_operating_points
from fairad.reporting.run_details import RunDetails, load_run_details
from fairad.reporting.scope import ReportScope
from fairad.validation.rows import Row
from fairad.validation.validation_trials import ON_VALIDATION_NOTE, describe_validation_trials
from fairad_schemas.audits import CategoryAudit
from fairad_schemas.metric_names import SUMMARY_METRIC_NAMES
from fairad_schemas.protocols import InspectionProtocol, is_on_validation
from fairad_stats.threshold import compute_min_calibration_size
from fairad_warehouse.audits import find_covering_audit, get_contact_sheet_path
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.store import Warehouse

_MAX_CONTACT_SHEET_GROUP_COUNT = 8
_MAX_PLOTTED_BLOCK_COUNT = 30
_CALIBRATION_SIZE_FPRS = (0.05, 0.01, 0.001)

_RUNS_QUERY = """
FROM run_summaries LEFT JOIN validation_trials USING (run_id)
WHERE dataset_version IS NOT NULL AND stress IS NULL
ORDER BY protocol, category, model, seed
"""
_IMAGE_HASHES_QUERY = "(SELECT run_id, path, content_sha256 FROM dataset_images)"

_THRESHOLD_METRICS = ("f1_score", "recall", "false_alarm_rate")
_PRIMARY_METRICS = (
    "image_auroc", "image_average_precision", *_THRESHOLD_METRICS,
    "pixel_auroc", "pixel_average_precision", "pixel_aupro", "pixel_aupimo", "pixel_f1",
)  # fmt: skip
_METRICS_IN_BOTH_TABLES = ("f1_score", "pixel_f1")
_METRIC_NAMES = SUMMARY_METRIC_NAMES | {
    f"own_{metric}": f"{SUMMARY_METRIC_NAMES[metric]}, own threshold" for metric in _THRESHOLD_METRICS
}

type _BreakdownTable = dict[tuple[str, str, int], dict[tuple[str, str], Row]]
"""Rows of `breakdown` by facet, name and image count, and then by model and metric."""


@dataclass(frozen=True)
class OperatingPointTable:
    model: str
    normal_count: int
    anomalous_count: int
    points: list[OperatingPoint]


@dataclass
class BlockDetails:
    """The results that a block shows for only the first accepted seed of each model."""

    runs: list[RunDetails]
    operating_point_tables: list[OperatingPointTable]
    breakdown: _BreakdownTable
    audit: CategoryAudit | None
    contact_sheet_url: str | None
    score_plots: list[Plot] = field(default_factory=list)
    curve_plots: list[Plot] = field(default_factory=list)


@dataclass(frozen=True)
class InspectionBlock:
    """The rows of `summary` that share a `ComparisonKey`. `details` is None if no run is accepted."""

    runs: list[Row]
    primary_metric_names: dict[str, str]
    secondary_metric_names: dict[str, str]
    details: BlockDetails | None
    is_on_validation: bool
    validation_notes: list[str]


@dataclass(frozen=True)
class Overview:
    """Leaderboard rows by protocol and category, and then by model."""

    models: list[str]
    rows: dict[tuple[str, str], dict[str, Row]]


@dataclass(frozen=True)
class MethodsParagraph:
    protocol_name: str
    protocol: InspectionProtocol
    categories: list[str]
    models: list[str]
    attested_models: list[str]
    seeds: list[int]
    validation_notes: list[str]
    fairad_versions: list[str]
    """The versions that made the runs, which may be older than the one that writes the report."""


@dataclass(frozen=True)
class InspectionSection:
    runs: list[Row]
    blocks: list[InspectionBlock]
    max_plotted_block_count: int
    min_calibration_size_by_fpr: dict[float, int]
    methods: list[MethodsParagraph]
    conclusions: list[str] = field(default_factory=list)
    differences: list[Row] = field(default_factory=list)
    learning_curve_plots: list[Plot] = field(default_factory=list)
    overview: Overview | None = None


def build_inspection_section(
    catalog: Catalog, warehouse: Warehouse, stored_runs: dict[str, StoredRun], scope: ReportScope
) -> InspectionSection | None:
    """Return None if there is no readable inspection run."""
    runs = scope.select_rows(catalog.query_rows(_RUNS_QUERY))
    if not runs:
        return None
    metrics = catalog.group_rows_by_run("metrics", [run["run_id"] for run in runs])
    runs_by_key = defaultdict(list)
    for run in runs:
        run["metrics"] = {row["metric"]: row for row in metrics[run["run_id"]]}
        runs_by_key[ComparisonKey.from_row(run)].append(run)
    details_by_key = _load_block_details(catalog, warehouse, runs, stored_runs)
    blocks = [_build_block(block_runs, details_by_key.get(key)) for key, block_runs in runs_by_key.items()]
    _add_plots([block.details for block in blocks if block.details])

    section = InspectionSection(
        runs=runs,
        blocks=blocks,
        max_plotted_block_count=_MAX_PLOTTED_BLOCK_COUNT,
        min_calibration_size_by_fpr={fpr: compute_min_calibration_size(fpr) for fpr in _CALIBRATION_SIZE_FPRS},
        methods=_build_methods_paragraphs([run for run in runs if run["accepted"]], stored_runs),
    )
    return section if scope.is_single_model else _add_comparison(section, catalog)


def _add_comparison(section: InspectionSection, catalog: Catalog) -> InspectionSection:
    comparison = compare_detectors(catalog, "image_auroc")
    _, formatted_differences = comparison.get_formatted_tables()
    return replace(
        section,
        conclusions=comparison.conclusions,
        differences=formatted_differences.to_pylist(),
        learning_curve_plots=plot_learning_curves(comparison.curve.to_pylist()) if comparison.curve else [],
        overview=_build_overview(comparison.leaderboard.to_pylist()),
    )


def _build_overview(leaderboard: list[Row]) -> Overview | None:
    """Return None unless the leaderboard covers several categories or protocols."""
    rows: dict[tuple[str, str], dict[str, Row]] = defaultdict(dict)
    for row in leaderboard:
        rows[row["protocol"], row["category"]][row["model"]] = row
    models = list(dict.fromkeys(row["model"] for row in leaderboard))
    return Overview(models, rows) if len(rows) > 1 else None


def _build_block(runs: list[Row], details: BlockDetails | None) -> InspectionBlock:
    metric_names = {
        metric: name for metric, name in _METRIC_NAMES.items() if any(run[metric] is not None for run in runs)
    }
    primary_metric_names = {metric: name for metric, name in metric_names.items() if metric in _PRIMARY_METRICS}
    secondary_metric_names = {
        metric: name
        for metric, name in metric_names.items()
        if metric not in _PRIMARY_METRICS or metric in _METRICS_IN_BOTH_TABLES
    }
    is_validation_block = is_on_validation(runs[0]["protocol"])
    notes = [ON_VALIDATION_NOTE] if is_validation_block else describe_validation_trials(runs)
    return InspectionBlock(runs, primary_metric_names, secondary_metric_names, details, is_validation_block, notes)


def _load_block_details(
    catalog: Catalog, warehouse: Warehouse, runs: list[Row], stored_runs: dict[str, StoredRun]
) -> dict[ComparisonKey, BlockDetails]:
    """Query all blocks at once, since each query scans the rows of every run."""
    first_runs: dict[tuple[ComparisonKey, str], Row] = {}
    for run in runs:
        if run["accepted"]:
            first_runs.setdefault((ComparisonKey.from_row(run), run["model"]), run)
    runs_by_key = defaultdict(list)
    for details in load_run_details(catalog, [first_runs[key] for key in sorted(first_runs)], stored_runs):
        runs_by_key[ComparisonKey.from_row(details.summary)].append(details)
    images = catalog.group_rows_by_run(_IMAGE_HASHES_QUERY, [first.stored_run.id for first, *_ in runs_by_key.values()])
    return {
        key: _build_block_details(warehouse, block_runs, images[block_runs[0].stored_run.id])
        for key, block_runs in runs_by_key.items()
    }


def _build_block_details(warehouse: Warehouse, runs: list[RunDetails], dataset_images: list[Row]) -> BlockDetails:
    breakdown: _BreakdownTable = defaultdict(dict)
    for run in runs:
        for row in run.breakdown:
            breakdown[row["facet"], row["name"], row["images"]][run.model, row["metric"]] = row

    audit = find_covering_audit(warehouse, {image["path"]: image["content_sha256"] for image in dataset_images})
    contact_sheet_url = None
    if audit and (contact_sheet_path := get_contact_sheet_path(warehouse, audit.contents)).exists():
        contact_sheet_url = encode_data_url(crop_contact_sheet(contact_sheet_path, _MAX_CONTACT_SHEET_GROUP_COUNT))
    return BlockDetails(
        runs=runs,
        operating_point_tables=[_build_operating_point_table(run) for run in runs],
        breakdown=breakdown,
        audit=audit,
        contact_sheet_url=contact_sheet_url,
    )


def _build_operating_point_table(run: RunDetails) -> OperatingPointTable:
    normal_scores = run.select_scores("test", is_anomaly=False)
    anomalous_scores = run.select_scores("test", is_anomaly=True)
    points = compute_operating_points(normal_scores, anomalous_scores, run.summary["threshold"])
    return OperatingPointTable(run.model, len(normal_scores), len(anomalous_scores), points)


def _add_plots(blocks: list[BlockDetails]) -> None:
    """Add plots to only the blocks with the lowest image AUROC, since plotting dominates the report's run time."""
    blocks = sorted(blocks, key=lambda block: min(run.summary["image_auroc"] for run in block.runs))
    for block in blocks[:_MAX_PLOTTED_BLOCK_COUNT]:
        block.score_plots = [plot_score_distributions(run) for run in block.runs]
        block.curve_plots = plot_metric_curves(block.runs)


def _get_fairad_version(run: StoredRun) -> str:
    return run.require_metadata().identity.implementation["fairad"]


def _build_methods_paragraphs(runs: list[Row], stored_runs: dict[str, StoredRun]) -> list[MethodsParagraph]:
    runs_by_protocol = defaultdict(list)
    for run in runs:
        runs_by_protocol[run["protocol"]].append(run)
    return [
        MethodsParagraph(
            protocol_name=protocol_name,
            protocol=InspectionProtocol.from_parameters(stored_runs[protocol_runs[0]["run_id"]].parameters),
            categories=sorted({run["category"] for run in protocol_runs}),
            models=sorted({run["model"] for run in protocol_runs}),
            attested_models=sorted({run["model"] for run in protocol_runs if run["fitting"] == "attested"}),
            seeds=sorted({run["seed"] for run in protocol_runs}),
            validation_notes=describe_validation_trials(protocol_runs),
            fairad_versions=sorted({_get_fairad_version(stored_runs[run["run_id"]]) for run in protocol_runs}),
        )
        for protocol_name, protocol_runs in runs_by_protocol.items()
        if not is_on_validation(protocol_name)
    ]
