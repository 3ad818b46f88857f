"""`fairad.fit`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fairad.data.dataset import DataSource
from fairad.data.manifest import Category
from fairad.data.region import Region
from fairad.data.splitters.group_kfold import GroupKFoldSplitter
from fairad.detectors.registry import BUILTIN_SETTINGS_CLASSES
from fairad.detectors.selection import DetectorLike, DetectorSelection
from fairad.pipeline.cross_fit_run import build_data_protocol, execute_cross_fit_job
from fairad.pipeline.data_summary import describe_input_size, summarize_prepared_category
from fairad.pipeline.image_cache import create_scratch_directory
from fairad.pipeline.jobs import Job, RunContext, list_stale_fit_ids
from fairad.pipeline.latency_budget import LatencyBudget
from fairad.pipeline.latency_ladder import LADDER_MARGIN, execute_within_budget
from fairad.pipeline.memory_estimate import check_fit_memory
from fairad.pipeline.model_naming import choose_model_names, fit_next_version
from fairad.pipeline.prepare import CachePrefill, DataConfig, prepare_categories
from fairad.pipeline.prepared_category import PreparedCategory
from fairad.pipeline.request import DataRequest, ScanCallback
from fairad.pipeline.sample_selection import label_unlabeled_as_normal, select_training_samples
from fairad.runtime.arguments import (
    DEFAULT_SEED,
    PathLike,
    Rate,
    parse_optional_rate,
    to_optional_path,
    validate_max_latency,
    validate_seeds,
)
from fairad.runtime.config import Overrides, get_section_keys, load_settings
from fairad.runtime.content_cache import use_content_cache
from fairad.runtime.devices import resolve_devices
from fairad.runtime.results import Outcome, RunResult, build_run_result
from fairad.runtime.workers import WorkerPool
from fairad_schemas.protocols import CalibrationProtocol
from fairad_warehouse.model_registry import require_available_name
from fairad_warehouse.store import Warehouse


def fit(
    data: PathLike,
    *,
    name: str | None = None,
    model: DetectorLike = "fusion",
    false_alarms: Rate | None = None,
    max_latency: float | None = None,
    region: PathLike | None = None,
    groups: PathLike | None = None,
    unlinked: bool = False,
    seed: int = DEFAULT_SEED,
    settings: Overrides = (),
    config: PathLike | None = None,
    force: bool = False,
    device: str = "auto",
    warehouse: PathLike | None = None,
    on_scan: ScanCallback | None = None,
    categories: str | Sequence[str] = (),
    layout: str | None = None,
    good: str | Sequence[str] = (),
    bad: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
) -> RunResult:
    """Fit a model on normal images alone, with a conformal threshold from cross-fitted scores.

    Args:
        data: A directory of normal images, or a dataset whose normal training images are used.
        name: The name of which this fit becomes the next version. Default: that of the category.
            With several categories, each is named `NAME-CATEGORY`.
        model: A name that `run` accepts, or a `Detector` instance.
        false_alarms: The target false positive rate. Default: 5%, or the lowest that the image count allows.
        max_latency: The budget for one image, in milliseconds. For `fusion` it selects the most accurate recipe that
            meets it on this machine. Any other model, or a recipe from `settings`, must meet it as it is.
        region: A mask image that is white in the region of interest.
        groups: A `path,group` table that says which images show the same part.
        unlinked: Do not group near-duplicates before the folds are assigned.
        seed: The model's seed.
        settings: Setting overrides, such as `{"protocol.folds": 10}`.
        config: A TOML file of settings.
        force: Fit again even if the fit is stored, after a change that fairad cannot detect.
        device: `auto`, `cpu`, `cuda` or `mps`.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.
        on_scan: Receives a list of messages about each category, before it is used.
        categories: The categories to read. Default: all.
        layout: `folders`, `table`, `visa` or `realiad`. Default: detected.
        good: Directory names, labels or glob patterns of normal images.
        bad: Directory names, labels or glob patterns of anomalous images.
        skip: Directory names, labels or glob patterns of files to ignore.

    Returns:
        One run per category, whose `label` in `summary` is `NAME@N`. `details` has the outliers, the scores of
        synthetic defects, and in `fit_profiles` the latency and the augmentation.

    Raises:
        InputError: An argument is invalid, there are too few images for `false_alarms`, or `max_latency` is not met.
    """
    store = Warehouse(warehouse)
    name = None if name is None else require_available_name(store, name)
    (seed,) = validate_seeds(seed)
    max_latency = validate_max_latency(max_latency)
    selection = DetectorSelection([model])
    sections = get_section_keys(protocol=CalibrationProtocol) | selection.get_config_sections()
    values = load_settings(sections, to_optional_path(config), settings, BUILTIN_SETTINGS_CLASSES.keys() - sections)
    protocol = CalibrationProtocol.from_overrides(values["protocol"], unlinked=unlinked)
    region_mask = Region.from_file(Path(region)) if region else None
    protocol = protocol.model_copy(
        update={
            "region": region_mask and region_mask.mask_digest,
            "false_alarms": parse_optional_rate(false_alarms, "--false-alarms") or protocol.false_alarms,
        }
    )
    devices = resolve_devices(device, selection.needs_tensorflow)
    specs = selection.resolve_ladder_specs(values, devices) if max_latency else selection.resolve_specs(values, devices)

    outcomes = []
    with (
        use_content_cache(store.cache_directory),
        create_scratch_directory(store) as scratch_directory,
        WorkerPool() as workers,
    ):
        source = label_unlabeled_as_normal(DataSource(data, categories, layout, good, bad, skip))
        request = DataRequest(source, groups=groups, on_scan=on_scan)
        context = RunContext(
            store,
            scratch_directory,
            tuple(specs),
            workers,
            source.to_context(),
            caches_embeddings=True,
            stale_fit_ids=list_stale_fit_ids(store, force),
            worker_name=specs[0].name if len(specs) > 1 else None,
        )
        categories_to_fit = [select_training_samples(category) for category in request.load_dataset().categories]
        model_names = choose_model_names(categories_to_fit, name, store)
        for prepared in _prepare_training_data(categories_to_fit, request, protocol, region_mask, context):
            jobs = [Job(prepared, spec, seed, replace(context, specs=(spec,))) for spec in specs]
            execute_fit = partial(_execute_fit, jobs, protocol, max_latency, request)
            outcomes.append(fit_next_version(store, model_names[prepared.category.name], execute_fit))
            jobs[0].image_provider.cache.delete_files()
    detail_views = ("suspect_thresholds", "painted_results", "fit_profiles")
    return build_run_result(store, outcomes, "calibration_runs", detail_views=detail_views)


def _execute_fit(
    jobs: list[Job],
    protocol: CalibrationProtocol,
    max_latency_ms: float | None,
    request: DataRequest,
    reserved_run_ids: frozenset[str],
) -> Outcome:
    jobs = [replace(job, context=replace(job.context, reserved_run_ids=reserved_run_ids)) for job in jobs]
    if max_latency_ms:
        return _fit_within_budget(jobs, protocol, max_latency_ms, request)
    return execute_cross_fit_job(jobs[0], protocol)


def _fit_within_budget(
    jobs: list[Job], protocol: CalibrationProtocol, max_latency_ms: float, request: DataRequest
) -> Outcome:
    from fairad.deploy.onnx_export import measure_onnx_latency

    has_ladder = len(jobs) > 1
    budget = LatencyBudget(max_latency_ms, LADDER_MARGIN if has_ladder else 0, measure_onnx_latency)
    messages: list[str] = []
    outcome = execute_within_budget(jobs, protocol, budget, messages.append)
    if has_ladder and outcome.published:
        job = next(job for job in jobs if job.spec.label == outcome.model)
        heading = f"--max-latency {max_latency_ms:g} selects {outcome.model}."
        request.report_scan([heading, *messages, describe_input_size(job.data, job.spec)])
    return outcome


def _prepare_training_data(
    categories: Sequence[Category],
    request: DataRequest,
    protocol: CalibrationProtocol,
    region: Region | None,
    context: RunContext,
) -> list[PreparedCategory]:
    spec = context.specs[0]
    is_spec_known = len(context.specs) == 1
    data_protocol = build_data_protocol(protocol)
    config = DataConfig(
        request,
        data_protocol,
        context.warehouse,
        region=region,
        prefill=CachePrefill.from_specs(context.scratch_directory, context.specs, region) if is_spec_known else None,
        before_decoding=lambda _: context.get_worker(spec),
    )
    prepared_categories = prepare_categories(categories, GroupKFoldSplitter(protocol.folds), config)
    for prepared in prepared_categories:
        check_fit_memory(prepared, spec)
        request.report_scan(summarize_prepared_category(prepared, data_protocol, [spec] if is_spec_known else []))
    return prepared_categories
