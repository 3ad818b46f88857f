"""Execute the category × model × seed matrix of `fairad run`. The other categories wait for the pilot category."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from itertools import chain

from fairad.data.hashed_manifest import HashedManifest
from fairad.data.region import Region
from fairad.data.splitters.base import Splitter
from fairad.detectors.registry import BUILTIN_SETTINGS_CLASSES
from fairad.detectors.selection import DetectorSelection
from fairad.pipeline.data_summary import summarize_prepared_category
from fairad.pipeline.holdout_run import build_holdout_identities, execute_holdout_job
from fairad.pipeline.identity import get_evaluation_versions
from fairad.pipeline.image_cache import create_scratch_directory
from fairad.pipeline.jobs import Job, RunContext, list_stale_fit_ids
from fairad.pipeline.memory_estimate import check_evaluation_memory, check_fit_memory, check_fit_memory_before_split
from fairad.pipeline.prepare import CachePrefill, DataConfig, prepare_categories
from fairad.pipeline.request import DataRequest
from fairad.pipeline.split_variants import apply_split_variants
from fairad.provenance.source_digest import check_versions_match
from fairad.runtime.arguments import DEFAULT_SEED
from fairad.runtime.content_cache import use_content_cache
from fairad.runtime.devices import resolve_devices
from fairad.runtime.executors import open_executor
from fairad.runtime.results import Outcome, RunResult, build_run_result, log_outcome
from fairad.runtime.workers import WorkerPool
from fairad_schemas.errors import RunError
from fairad_schemas.protocols import InspectionProtocol
from fairad_warehouse.catalog import open_catalog
from fairad_warehouse.gate import Verdict, get_accepted_run_ids
from fairad_warehouse.store import Warehouse


@dataclass(frozen=True)
class BenchmarkConfig:
    """The validated arguments of `fairad.run`, other than those about the data."""

    warehouse: Warehouse
    selection: DetectorSelection
    seeds: Sequence[int] = (DEFAULT_SEED,)
    shot_counts: Sequence[int | None] = (None,)
    is_multi_class: bool = False
    target_fpr: float | None = None
    region: Region | None = None
    requires_review: bool = False
    is_forced: bool = False
    device: str = "auto"
    parallel_job_count: int = 1
    cluster: str | None = None

    @property
    def is_parallel(self) -> bool:
        return self.parallel_job_count > 1 or bool(self.cluster)


def run_benchmark(request: DataRequest, splitter: Splitter, config: BenchmarkConfig) -> RunResult:
    """Fit and evaluate every selected model on every category, as split by `splitter`."""
    selection = config.selection
    sections = selection.get_config_sections()
    protocol, settings = request.resolve_settings(sections, BUILTIN_SETTINGS_CLASSES.keys() - sections)
    protocol = protocol.model_copy(
        update={
            "region": config.region and config.region.mask_digest,
            "conformal_rate": config.target_fpr or protocol.conformal_rate,
        }
    )
    with (
        use_content_cache(config.warehouse.cache_directory),
        open_executor(config.parallel_job_count, config.cluster) as executor,
    ):
        devices = executor.submit(resolve_devices, config.device, selection.needs_tensorflow).result()
        specs = selection.resolve_specs(settings, devices)
        with create_scratch_directory(config.warehouse) as scratch_directory, WorkerPool(config.is_parallel) as workers:
            context = RunContext(
                warehouse=config.warehouse,
                scratch_directory=scratch_directory,
                specs=tuple(specs),
                workers=workers,
                dataset_context=request.source.to_context(),
                caches_embeddings=len(config.seeds) * len(config.shot_counts) > 1 and not config.is_parallel,
                stale_fit_ids=list_stale_fit_ids(config.warehouse, config.is_forced),
            )
            pilot_jobs, *other_jobs = _create_jobs(request, splitter, protocol, config, context)
            outcomes = _execute_pilot_first(pilot_jobs, list(chain(*other_jobs)), executor, config)
    return build_run_result(config.warehouse, outcomes, detail_views=("breakdown", "fit_profiles", "validation_trials"))


def _create_jobs(
    request: DataRequest, splitter: Splitter, protocol: InspectionProtocol, config: BenchmarkConfig, context: RunContext
) -> list[list[Job]]:
    """Return the jobs of each category, the pilot first."""

    def prepare_first_model(manifest: HashedManifest) -> None:
        if not config.cluster and not config.shot_counts[0]:
            check_fit_memory_before_split(manifest.category, protocol, context.specs, config.parallel_job_count)
        if not config.is_parallel:
            context.get_worker(context.specs[0])

    prefill = CachePrefill.from_specs(context.scratch_directory, context.specs, config.region)
    data_config = DataConfig(
        request,
        protocol,
        config.warehouse,
        region=config.region,
        prefill=None if config.is_multi_class else prefill,
        before_decoding=prepare_first_model,
    )
    categories = prepare_categories(request.load_dataset().categories, splitter, data_config)
    for data in categories:
        request.report_scan(summarize_prepared_category(data, protocol, context.specs))
    variants = [
        (seed, apply_split_variants(categories, splitter, shot_count, seed, config.is_multi_class))
        for shot_count in config.shot_counts
        for seed in config.seeds
    ]
    jobs = [
        [Job(variant[index], spec, seed, context) for spec in context.specs for seed, variant in variants]
        for index in range(len(categories))
    ]
    if not config.cluster:
        for job in chain(*jobs):
            _check_job_memory(job, config.parallel_job_count)
    return jobs


def _check_job_memory(job: Job, parallel_job_count: int) -> None:
    fit_identity, run_identity = build_holdout_identities(job)
    if not job.context.warehouse.get_artifact_directory(fit_identity).exists():
        check_fit_memory(job.data, job.spec, parallel_job_count)
    if not job.context.warehouse.get_artifact_directory(run_identity).exists():
        check_evaluation_memory(job.data)


def _execute_pilot_first(
    pilot_jobs: list[Job], other_jobs: list[Job], executor: Executor, config: BenchmarkConfig
) -> list[Outcome]:
    outcomes = _execute_jobs(pilot_jobs, executor, next_job=next(iter(other_jobs), None))
    if not other_jobs:
        return outcomes
    if reason := _find_pilot_blocker(outcomes, config):
        return outcomes + [
            log_outcome(config.warehouse, Outcome.from_identity(build_holdout_identities(job)[1], "waiting", reason))
            for job in other_jobs
        ]
    pilot_run_ids = tuple(outcome.run_id for outcome in outcomes)
    return outcomes + _execute_jobs([replace(job, pilot_run_ids=pilot_run_ids) for job in other_jobs], executor)


def _execute_jobs(jobs: list[Job], executor: Executor, next_job: Job | None = None) -> list[Outcome]:
    """Delete each image cache after the last job that uses it. `next_job` is the one that may follow `jobs`."""
    futures = [executor.submit(_execute_job, job, _get_job_versions(job)) for job in jobs]
    outcomes = []
    for job, future, following_job in zip(jobs, futures, [*jobs[1:], next_job], strict=True):
        try:
            outcome = future.result()
        except Exception as error:  # a cluster raises its own errors, as when a job has lost too many workers
            _, identity = build_holdout_identities(job)
            outcome = Outcome.from_identity(identity, "failed", str(error) or type(error).__name__, error)
        outcomes.append(log_outcome(job.context.warehouse, outcome))
        if not following_job or following_job.data.fit_category_name != job.data.fit_category_name:
            job.image_provider.cache.delete_files()
    return outcomes


def _get_job_versions(job: Job) -> dict[str, str]:
    return get_evaluation_versions() | job.spec.get_implementation_versions()


def _execute_job(job: Job, expected_versions: dict[str, str]) -> Outcome:
    """This may run on another machine of a cluster."""
    context = job.context
    if not context.scratch_directory.is_dir():
        raise RunError(f"A worker cannot see {context.warehouse.root}: the warehouse must be on a shared file system.")
    check_versions_match(expected_versions, _get_job_versions(job))
    context.workers.release_workers(keep_names=(job.spec.label,))
    try:
        return execute_holdout_job(job)
    finally:
        if context.workers.is_parallel:
            context.workers.release_workers()


def _find_pilot_blocker(pilot_outcomes: list[Outcome], config: BenchmarkConfig) -> str | None:
    """Return why the other categories must wait, or None."""
    category = pilot_outcomes[0].category
    run_ids = [outcome.run_id for outcome in pilot_outcomes]
    is_published = all(outcome.published for outcome in pilot_outcomes)
    if not is_published or not _is_pilot_accepted(run_ids, config):
        return f"the pilot, {category}, did not pass"
    if config.requires_review and not any(
        decision.kind == "review" and decision.run_id in run_ids for decision in config.warehouse.read_decisions()
    ):
        return f"the pilot, {category}, awaits `fairad review {run_ids[0]} --by NAME`; then run this command again"
    return None


def _is_pilot_accepted(run_ids: list[str], config: BenchmarkConfig) -> bool:
    if get_accepted_run_ids(config.warehouse, run_ids) == set(run_ids):
        return True
    if not config.is_multi_class:
        return False
    # After a refit, `one_model` fails until the waiting categories have been tested with the new fit too.
    with open_catalog(config.warehouse, run_ids, load_comparable_only=True) as catalog:
        failures = Verdict.from_catalog(catalog, run_ids).with_status("fail")
    return {failure["check_id"] for failure in failures} == {"one_model"}
