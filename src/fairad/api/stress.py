"""`fairad.stress`."""

from collections.abc import Sequence
from dataclasses import replace

from fairad.data.corruptions import CORRUPTION_LEVELS, Corruption
from fairad.data.hashed_manifest import HashedManifest
from fairad.data.splitters.stress import StressSplitter
from fairad.detectors.base import Detector
from fairad.detectors.process import DetectorProcess
from fairad.pipeline.dataset_origin import DatasetOrigin
from fairad.pipeline.image_cache import create_scratch_directory
from fairad.pipeline.model_loading import load_stored_model
from fairad.pipeline.model_resolution import resolve_model, resolve_test_run
from fairad.pipeline.prepare import CachePrefill, DataConfig, prepare_category
from fairad.pipeline.prepared_category import ImageProvider
from fairad.pipeline.request import DataRequest
from fairad.pipeline.sample_selection import select_stored_test_samples
from fairad.pipeline.score_sources import DetectorScoreSource
from fairad.pipeline.stored_model import StoredModel
from fairad.pipeline.stored_model_run import execute_stored_model_run
from fairad.runtime import progress
from fairad.runtime.arguments import PathLike, ensure_list, validate_choices
from fairad.runtime.content_cache import use_content_cache
from fairad.runtime.results import Outcome, RunResult, build_run_result
from fairad_schemas.errors import InputError
from fairad_schemas.protocols import InspectionProtocol, is_on_validation
from fairad_warehouse.gate import require_accepted_run
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.store import Warehouse


def stress(
    run: str,
    *,
    conditions: str | Sequence[str] = (),
    pixel_metrics: bool = False,
    data: PathLike | None = None,
    device: str = "auto",
    detector: Detector | None = None,
    warehouse: PathLike | None = None,
) -> RunResult:
    """Evaluate a run's model and threshold on corrupted copies of its test images.

    Args:
        run: A prefix of the id of a run with a test set, or a model, which stands for its latest test.
        conditions: Any of `brightness`, `contrast`, `defocus`, `noise`, `jpeg`, `shift` and `turn`. Default: all.
        pixel_metrics: Also compute the pixel metrics.
        data: The location of the run's dataset, if it has moved.
        device: `auto`, `cpu`, `cuda` or `mps`.
        detector: An unfitted instance equal to the original, for a detector that cannot be rebuilt from its class.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.

    Returns:
        One run per corruption and level. `details["stress_summary"]` has their error rates and the original run's.

    Raises:
        InputError: An argument is invalid, or a test image has changed.
        RunError: The run fails the gate, or its model has changed.
    """
    store = Warehouse(warehouse)
    names = validate_choices(ensure_list(conditions) or list(CORRUPTION_LEVELS), list(CORRUPTION_LEVELS), "--condition")
    base_run = resolve_test_run(run, store)
    model = _find_tested_model(base_run, store)
    origin = DatasetOrigin.from_run(base_run)
    if data:
        origin = replace(origin, source=replace(origin.source, data=data))
    corruptions = [Corruption(name, level) for name in names for level in CORRUPTION_LEVELS[name]]
    with use_content_cache(store.cache_directory):
        manifest = select_stored_test_samples(base_run, origin)
        protocol = InspectionProtocol.from_parameters(base_run.parameters)
        if pixel_metrics and protocol.image_only:
            raise InputError(f"--pixel-metrics: run {base_run.id} has none.")
        protocol = protocol.model_copy(update={"image_only": not pixel_metrics})
        config = DataConfig(DataRequest(origin.source), protocol, store)
        with load_stored_model(model, device, detector, may_defer=True) as process:
            outcomes = _execute_stress_runs(base_run, model, process, manifest, config, corruptions)
    if not outcomes:
        raise InputError(f"--condition: no level of {', '.join(names)} changes these images. Choose another one.")
    return build_run_result(store, outcomes, detail_views=("stress_summary",), extra_run_ids=[base_run.id])


def _execute_stress_runs(
    base_run: StoredRun,
    model: StoredModel,
    process: DetectorProcess,
    manifest: HashedManifest,
    config: DataConfig,
    corruptions: Sequence[Corruption],
) -> list[Outcome]:
    """Return one outcome for each corruption that changes a pixel."""
    warehouse = config.warehouse
    base_images = base_run.read_table("split_manifest").to_pylist()
    base_hashes = {image["pixel_sha256"] for image in base_images}
    context = base_run.require_metadata().context
    outcomes = []
    with create_scratch_directory(warehouse) as scratch_directory:
        config = replace(
            config,
            region=model.preprocessing.region,
            prefill=CachePrefill(scratch_directory, [model.preprocessing]),
            before_decoding=lambda _: process.load(),
            white_level=model.preprocessing.white_level,
            stored_groups={image["path"]: image["group_id"] for image in base_images},
        )
        for corruption in corruptions:
            with progress.use_label_prefix(str(corruption)):
                prepared = prepare_category(
                    manifest, StressSplitter(corruption), replace(config, corruption=corruption)
                )
            image_provider = ImageProvider(prepared, scratch_directory, [model.preprocessing])
            if all(image.pixel_sha256 in base_hashes for image in prepared.image_metadata.values()):
                progress.print_message(f"Skipping {corruption}: it changes no pixel of these images.")
            else:
                source = DetectorScoreSource(process, model.fit, image_provider)
                outcomes.append(execute_stored_model_run(warehouse, model, source, context, stressed_run=base_run))
            image_provider.cache.delete_files()
    return outcomes


def _find_tested_model(run: StoredRun, warehouse: Warehouse) -> StoredModel:
    identity = run.require_metadata().identity
    evidence = identity.evidence
    if identity.study != InspectionProtocol.study:
        raise InputError(f"Run {run.id} has no test images. Test its model with `fairad test`, and stress that run.")
    if is_on_validation(identity.protocol):
        raise InputError(f"Run {run.id} is on validation. Test its model with `fairad test`, and stress that run.")
    if stressed_run_id := evidence.get("stressed_run"):
        raise InputError(f"Run {run.id} is itself a stress test of {stressed_run_id}. Name that run.")
    require_accepted_run(warehouse, run.id, "it is not stressed")
    return StoredModel(resolve_model(run.id, warehouse), warehouse)
