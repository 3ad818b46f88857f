"""One run of `fairad fit`: fit on all images, and calibrate a conformal threshold on cross-fitted scores."""

from functools import partial

from fairad.pipeline.calibrators import CrossFitCalibrator
from fairad.pipeline.identity import build_calibration_identity, build_fit_identity
from fairad.pipeline.import_retry import execute_with_import_retry
from fairad.pipeline.jobs import Job
from fairad.pipeline.latency_budget import LatencyBudget, LatencyExceededError
from fairad.pipeline.outliers import compute_held_out_range, write_outlier_images
from fairad.pipeline.split_tables import publish_run, write_split_tables
from fairad.pipeline.thresholds import calibrate_fit
from fairad.pipeline.train import get_or_train_fit
from fairad.runtime.results import Outcome
from fairad_schemas import tables
from fairad_schemas.identity import FitIdentity, RunIdentity
from fairad_schemas.protocols import CalibrationProtocol, InspectionProtocol
from fairad_stats.threshold import ThresholdRule
from fairad_warehouse.staging import RunTransaction


def build_data_protocol(protocol: CalibrationProtocol) -> InspectionProtocol:
    """Return the protocol with which `prepare_category` decodes, groups and validates the images of a fit."""
    return InspectionProtocol(
        image_only=True,
        region=protocol.region,
        split_seed=protocol.split_seed,
        unlinked=protocol.unlinked,
        conformal_rate=protocol.false_alarms,
    )


def execute_cross_fit_job(job: Job, protocol: CalibrationProtocol, budget: LatencyBudget | None = None) -> Outcome:
    """Raise `LatencyExceededError` if the model exceeds `budget`. Return any other failure as an outcome."""
    protocol = protocol.model_copy(update={"unlinked": job.data.protocol.unlinked})
    outcome = execute_with_import_retry(
        job,
        partial(_build_identities, protocol),
        partial(_create_run, protocol, budget),
        budget.check_stored_fit if budget else None,
    )
    if isinstance(outcome.error, LatencyExceededError):
        raise outcome.error
    return outcome


def resolve_cross_fit_identity(job: Job) -> FitIdentity:
    return job.context.resolve_fit_identity(build_fit_identity(job.data, job.spec, job.seed))


def _build_identities(protocol: CalibrationProtocol, job: Job) -> tuple[FitIdentity, RunIdentity]:
    warehouse = job.context.warehouse
    fit = resolve_cross_fit_identity(job)
    run = build_calibration_identity(job.data, fit, job.spec.changed_settings, protocol)
    return fit, warehouse.resolve_retired_identity(run, job.context.reserved_run_ids)


def _create_run(
    protocol: CalibrationProtocol,
    budget: LatencyBudget | None,
    job: Job,
    fit_identity: FitIdentity,
    transaction: RunTransaction,
) -> None:
    data = job.data
    if not job.context.warehouse.contains_artifact(fit_identity):
        job.get_worker()  # imports its framework while the images are decoded
    try:
        fit, fit_costs = get_or_train_fit(job, fit_identity, CrossFitCalibrator(budget))
    except LatencyExceededError:
        transaction.remove_staging_directory()
        raise
    threshold, guarantee = calibrate_fit(fit, data.groups, ThresholdRule.from_protocol(protocol))
    write_split_tables(transaction, data, threshold)
    metric_rows = [
        {"metric": "promised_false_alarm_rate", "value": guarantee.level},
        {"metric": "false_alarm_upper_bound", "value": guarantee.fpr_upper_bound},
    ]
    transaction.write_table(tables.common.Metrics, metric_rows)
    heatmap_range = compute_held_out_range(fit)
    write_outlier_images(transaction.directory, data, fit, heatmap_range)
    publish_run(transaction, data, threshold, job.context.dataset_context | {"heat_scale": heatmap_range}, fit_costs)
