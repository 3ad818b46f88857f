"""Fit the next version of a model, and register it with the role of each image and the copies of the new ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fairad.data.splitters.update import UpdateSplitter
from fairad.detectors.process import DetectorProcess
from fairad.detectors.spec import DetectorSpec
from fairad.pipeline import worker_tasks
from fairad.pipeline.cross_fit_run import build_data_protocol, execute_cross_fit_job
from fairad.pipeline.dataset_origin import DatasetOrigin
from fairad.pipeline.image_cache import create_scratch_directory
from fairad.pipeline.image_copies import VERSIONS_DIRECTORY_KEY, get_copy_name
from fairad.pipeline.jobs import Job, RunContext
from fairad.pipeline.latency_budget import LatencyBudget, LatencyExceededError
from fairad.pipeline.memory_estimate import check_fit_memory
from fairad.pipeline.prepare import CachePrefill, DataConfig, prepare_categories
from fairad.pipeline.prepared_category import PreparedCategory
from fairad.pipeline.request import DataRequest
from fairad.pipeline.stored_model import StoredModel
from fairad.pipeline.thresholds import read_held_out_scores
from fairad.pipeline.update_data import UpdateData
from fairad.runtime.results import Outcome, log_outcome
from fairad.runtime.workers import WorkerPool
from fairad_schemas.errors import format_truncated_list, pluralize_count
from fairad_schemas.protocols import CalibrationProtocol
from fairad_warehouse.model_registry import VersionImage, find_version_by_run, list_reserved_run_ids, register_version
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.store import Warehouse


@dataclass(frozen=True)
class ModelUpdate:
    """The inputs of one update."""

    warehouse: Warehouse
    name: str
    model: StoredModel
    data: UpdateData
    protocol: CalibrationProtocol
    request: DataRequest
    budget: LatencyBudget | None


def execute_update(update: ModelUpdate, spec: DetectorSpec, old_process: DetectorProcess) -> Outcome:
    """Fit and register the next version. `old_process` has the old model, and is closed before the fit starts."""
    warehouse = update.warehouse
    dataset_context = DatasetOrigin.from_run(update.model.run).source.to_context()
    dataset_context[VERSIONS_DIRECTORY_KEY] = str(warehouse.versions_directory)
    with create_scratch_directory(warehouse) as scratch_directory, WorkerPool() as workers:
        context = RunContext(
            warehouse,
            scratch_directory,
            (spec,),
            workers,
            dataset_context,
            caches_embeddings=True,
            reserved_run_ids=list_reserved_run_ids(warehouse, update.name),
        )
        job = Job(_prepare_data(update, context), spec, update.model.identity.seed, context)
        old_scores = _score_regression_cases(job, old_process)
        old_process.close()

        outcome = log_outcome(warehouse, _fit_within_budget(update, job))
        if outcome.published:
            run = warehouse.find_run(outcome.run_id)
            fit = warehouse.get_fit(str(outcome.identity.fit_id))
            with job.open_detector(fit.directory) as process:
                scores = read_held_out_scores(fit) | _score_regression_cases(job, process)
            old_verdicts = {path: score > update.model.threshold.threshold for path, score in old_scores.items()}
            _register_update(update, run, job.data, _build_version_images(job.data, scores, old_verdicts))
    return outcome


def _prepare_data(update: ModelUpdate, context: RunContext) -> PreparedCategory:
    (spec,) = context.specs
    protocol = update.protocol
    config = DataConfig(
        update.request,
        build_data_protocol(protocol),
        update.warehouse,
        region=spec.preprocessing.region,
        prefill=CachePrefill(context.scratch_directory, [spec.preprocessing]),
        before_decoding=lambda _: context.get_worker(spec),
        white_level=spec.preprocessing.white_level,
        needs_audit=protocol.unlinked or update.data.needs_audit,  # an unlinked model stays marked as one
    )
    (data,) = prepare_categories([update.data.category], UpdateSplitter(protocol.folds, update.model.run.id), config)
    check_fit_memory(data, spec)
    update.request.report_scan(_describe_split(data))
    return data


def _describe_split(data: PreparedCategory) -> list[str]:
    split = data.split
    normal_paths = [path for path in split.withheld if not data.get_sample(path).is_anomaly]
    messages = [
        (
            f"The next version has {pluralize_count(len(split.held_out), 'original image')}, "
            f"{pluralize_count(len(split.corrections), 'correction')} and "
            f"{pluralize_count(len(split.withheld) - len(normal_paths), 'regression case')}."
        )
    ]
    if normal_paths:
        messages.append(f"Not trained on, since they show a defective part: {format_truncated_list(normal_paths)}.")
    return messages


def _fit_within_budget(update: ModelUpdate, job: Job) -> Outcome:
    budget = update.budget
    if budget is None:
        return execute_cross_fit_job(job, update.protocol)
    try:
        return execute_cross_fit_job(job, update.protocol, budget)
    except LatencyExceededError as error:
        raise budget.create_error(update.name, error) from error


def _score_regression_cases(job: Job, process: DetectorProcess) -> dict[str, float]:
    paths = [sample.path for sample in job.data.category.samples if sample.is_anomaly]
    if not paths:
        return {}
    images = job.get_images(paths)
    scores = process.call_task(worker_tasks.score_cached_images, images, (), "Scoring regression cases", None)
    return dict(zip(paths, scores, strict=True))


def _build_version_images(
    data: PreparedCategory, scores: Mapping[str, float], old_verdicts: Mapping[str, bool]
) -> list[VersionImage]:
    split = data.split
    corrections = set(split.corrections)
    withheld_paths = set(split.withheld)
    images = []
    for sample in data.category.samples:
        path = sample.path
        pixel_sha256 = data.image_metadata[path].pixel_sha256
        image = VersionImage(path, pixel_sha256, data.groups[path], "calibration", scores.get(path))
        if sample.is_anomaly:
            image = replace(image, role="regression", caught_before=old_verdicts[path])
        elif path in withheld_paths:
            image = replace(image, role="withheld")
        elif path in corrections:
            image = replace(image, role="correction")
        images.append(image)
    return images


def _register_update(
    update: ModelUpdate, run: StoredRun, data: PreparedCategory, images: Sequence[VersionImage]
) -> None:
    warehouse = update.warehouse
    old_run = update.model.run
    predecessor = find_version_by_run(warehouse, old_run.id)
    if predecessor is None and old_run.require_metadata().identity.study == CalibrationProtocol.study:
        predecessor = register_version(warehouse, update.name, old_run)  # fitted before models had names

    new_copies: dict[str, Path] = {}
    rows = []
    for image in images:
        file = data.get_sample(image.path).file
        stored_file = None
        if file.is_relative_to(warehouse.versions_directory):
            stored_file = f"../{file.relative_to(warehouse.versions_directory).as_posix()}"
        elif image.role != "calibration" or image.path in update.data.relocated_paths:
            stored_file = get_copy_name(data.get_hashed_image(image.path).content_sha256, file)
            new_copies[stored_file] = file
        rows.append(replace(image, stored_file=stored_file))
    register_version(warehouse, update.name, run, predecessor.version if predecessor else None, rows, new_copies)
