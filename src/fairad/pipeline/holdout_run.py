"""One run of `fairad run`: fit, calibrate on the validation partition, and only then open the test partition."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib import import_module

from fairad.pipeline.calibrators import HoldoutCalibrator
from fairad.pipeline.evaluate import evaluate_run
from fairad.pipeline.identity import build_fit_identity, build_run_identity
from fairad.pipeline.import_retry import execute_with_import_retry
from fairad.pipeline.jobs import Job
from fairad.pipeline.score_sources import CachedScoreSource, DetectorScoreSource, ScoreSource, find_cached_scores
from fairad.pipeline.split_tables import publish_run
from fairad.pipeline.thresholds import calibrate_fit
from fairad.pipeline.train import get_or_train_fit
from fairad.runtime.results import Outcome
from fairad_schemas import tables
from fairad_schemas.identity import FitIdentity, RunIdentity
from fairad_schemas.metadata import get_utc_now
from fairad_stats.threshold import ThresholdRule
from fairad_warehouse.staging import RunTransaction


def execute_holdout_job(job: Job) -> Outcome:
    return execute_with_import_retry(job, build_holdout_identities, _create_run)


def build_holdout_identities(job: Job) -> tuple[FitIdentity, RunIdentity]:
    warehouse = job.context.warehouse
    fit = job.context.resolve_fit_identity(build_fit_identity(job.data, job.spec, job.seed))
    return fit, warehouse.resolve_retired_identity(build_run_identity(job.data, fit, job.spec.changed_settings))


def _create_run(job: Job, fit_identity: FitIdentity, transaction: RunTransaction) -> None:
    data = job.data
    started_at = get_utc_now()
    transaction.get_peak_memory = job.context.workers.pop_peak_memory
    source: ScoreSource | None = find_cached_scores(job.context.warehouse, transaction.identity)
    if source or any(cost.stage == CachedScoreSource.split_stage_name for cost in transaction.stage_costs):
        transaction.reset_stages()  # copying is fast, so it is never resumed
    if not source:
        job.get_worker()  # imports its framework while the images are decoded
        job.image_provider.populate_cache()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(import_module, "scipy.stats")  # for the metrics, while this process waits for the worker
        fit, fit_costs = get_or_train_fit(job, fit_identity, HoldoutCalibrator())
    threshold, _ = calibrate_fit(fit, data.groups, ThresholdRule.from_protocol(data.protocol))

    with ExitStack() as stack:
        if not source:
            process = stack.enter_context(job.open_detector(fit.directory))
            source = DetectorScoreSource(process, fit, job.image_provider, job.embedding_cache_directory)
        evaluate_run(data, fit, threshold, source, transaction)
    transaction.write_table(
        tables.inspection.Pilots, [{"pilot_run_id": run_id, "began_at": started_at} for run_id in job.pilot_run_ids]
    )
    publish_run(transaction, data, threshold, job.context.dataset_context, fit_costs)
