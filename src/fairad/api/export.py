"""`fairad.export`."""

import shutil
import warnings
from pathlib import Path

from fairad.data.map_files import export_run_maps
from fairad.deploy.ad2_submission import write_submission
from fairad.deploy.image_size import select_portable_shape
from fairad.deploy.model_card import write_model_card
from fairad.deploy.onnx_export import create_onnx_metadata, create_record_without_onnx, export_onnx_model
from fairad.detectors.base import Detector
from fairad.pipeline.manual_threshold import record_manual_threshold, write_manual_threshold
from fairad.pipeline.model_resolution import resolve_model
from fairad.pipeline.stored_model import StoredModel
from fairad.runtime.arguments import PathLike, validate_output_directory
from fairad.studies.classification.artifacts import write_classification_artifacts
from fairad.studies.classification.checkpoint import CLASSIFIER_FILENAME
from fairad.validation.model_evidence import find_related_run_ids, query_model_evidence
from fairad_schemas.errors import FairadWarning, InputError, RunError
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.export_record import ONNX_FILE, ExportRecord
from fairad_warehouse.files import create_directory_atomically
from fairad_warehouse.reader import RUN_METADATA_FILE_NAME, StoredFit, StoredRun
from fairad_warehouse.snapshot import open_verified_catalog
from fairad_warehouse.store import Warehouse

_EXPORTED_RUN_FILE_SUFFIXES = (".json", ".parquet", CLASSIFIER_FILENAME)


def export(
    run: str,
    *,
    out: PathLike,
    threshold: float | None = None,
    onnx: bool = True,
    portable: bool = False,
    image_size: str | None = None,
    pictures: bool = False,
    submission: PathLike | None = None,
    detector: Detector | None = None,
    warehouse: PathLike | None = None,
) -> Path:
    """Write a run's tables, model and model card to a self-contained directory that `predict` and `load` accept.

    Args:
        run: `NAME`, `NAME@2`, or a prefix of a run id or a fit id. A test's id exports the model and threshold
            that it tested.
        out: A new or empty directory.
        threshold: A manual threshold that replaces the calibrated one. It is recorded as chosen by hand.
        onnx: Also write a detector as `model.onnx`, and check that it reproduces the run's scores.
        portable: Write `model.onnx` for one image size and in float32 only, as OpenCV DNN and TensorRT require.
        image_size: The size of a portable file's input, as WIDTHxHEIGHT. Default: that of the fit images.
        pictures: Show a few of the run's images on the model card.
        submission: The root directory of MVTec AD 2. Write a submission for its private images instead of the model.
        detector: An instance equal to the one that was fitted, if its class cannot be imported.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.

    Returns:
        The output directory.

    Raises:
        InputError: An argument is invalid, an option is given that needs a detector and the run has none,
            or `portable` is given for a detector without a static graph.
        RunError: The run is retired or fails the gate, its files have changed, or the ONNX parity check fails.

    Warns:
        FairadWarning: The gate warns about the model or one of its tests, a test fails the gate or is retired,
            or the ONNX file exceeds the fit's `max_latency` on this machine.
    """
    if submission and threshold is not None:
        raise InputError(
            f"--threshold={threshold} cannot be combined with --submission: it is a threshold of image scores, "
            "and a submission's masks use each category's pixel threshold."
        )
    if portable and (submission or not onnx):
        option = "--submission" if submission else "--no-onnx"
        raise InputError(f"--portable cannot be combined with {option}, which writes no {ONNX_FILE}.")
    if image_size is not None and not portable:
        raise InputError(f"--image-size={image_size} requires --portable. Any other {ONNX_FILE} takes every size.")
    store = Warehouse(warehouse)
    resolved = resolve_model(run, store)
    if resolved.is_path:
        raise InputError(f"{run} is a directory. Pass the id of its run, {resolved.run.id}.")
    stored_run = resolved.run
    output_directory = validate_output_directory(out, "--out")
    related_run_ids = find_related_run_ids(stored_run, store)
    with open_verified_catalog(store, [stored_run.id, *related_run_ids], load_comparable_only=True) as catalog:
        _validate_run(stored_run, catalog)
        fit = store.get_fit_for_run(stored_run)
        has_detector = bool(fit and fit.require_metadata().identity.detector)
        if not has_detector and (submission or portable or threshold is not None):
            option = "--submission" if submission else "--portable" if portable else "--threshold"
            raise InputError(f"{option} requires a detector, but run {stored_run.id} has none.")

        evidence = query_model_evidence(stored_run.id, catalog)
        messages = evidence.warnings
        with create_directory_atomically(output_directory) as staging_directory:
            model = StoredModel(resolved, store, threshold) if has_detector and not submission else None
            portable_shape = select_portable_shape(model, image_size) if model and portable else None
            if submission:
                write_submission(stored_run, Path(submission), detector, store, staging_directory)
            else:
                _copy_stored_files(stored_run, fit, staging_directory)
                _write_study_artifacts(stored_run, catalog, staging_directory)
            if model:
                metadata = create_onnx_metadata(model)
                if onnx:
                    record = export_onnx_model(model, metadata, portable_shape, detector, staging_directory)
                else:
                    record = create_record_without_onnx(model, "none was requested.")
                _write_export_record(model, record, store, staging_directory)
                write_model_card(
                    model, metadata, portable_shape, record, evidence, catalog, staging_directory, pictures
                )
                messages += _check_onnx_latency(model, record)
    for message in messages:
        warnings.warn(message, FairadWarning, stacklevel=2)
    return output_directory


def _write_export_record(
    model: StoredModel, record: ExportRecord, warehouse: Warehouse, output_directory: Path
) -> None:
    if model.threshold.rule == "by_hand":
        manual_threshold = record_manual_threshold(warehouse, model.fit, model.threshold.threshold)
        threshold_file = write_manual_threshold(output_directory, manual_threshold)
        record = record.model_copy(update={"threshold_file": threshold_file})
    record.write_json(output_directory)


def _check_onnx_latency(model: StoredModel, record: ExportRecord) -> list[str]:
    max_latency_ms = model.fit.read_profile().max_latency_ms
    if record.latency and max_latency_ms and record.latency.milliseconds > max_latency_ms:
        return [f"{ONNX_FILE} takes {record.latency}, above the fit's --max-latency={max_latency_ms:g}."]
    return []


def _validate_run(run: StoredRun, catalog: Catalog) -> None:
    if not catalog.query_rows("FROM verdicts WHERE run_id = $1 AND accepted", run.id):
        raise RunError(f"Run {run.id} fails the gate, so it is not exported. See `fairad validate {run.id}`.")
    run.verify_files(run.require_metadata().files)


def _copy_stored_files(run: StoredRun, fit: StoredFit | None, output_directory: Path) -> None:
    run_files = (RUN_METADATA_FILE_NAME, *run.require_metadata().files)
    source_directories = {name: run.directory for name in run_files if name.endswith(_EXPORTED_RUN_FILE_SUFFIXES)}
    if fit:
        fit_files = fit.list_required_files()
        if not fit.require_metadata().identity.detector:  # `StoredModel` has verified the others
            fit.verify_files(fit_files)
        source_directories |= dict.fromkeys(fit_files, fit.directory)
        if not fit.parent_run:
            source_directories[fit.metadata_file] = fit.directory
    for name, source_directory in source_directories.items():
        destination = output_directory / name
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source_directory / name, destination)


def _write_study_artifacts(run: StoredRun, catalog: Catalog, output_directory: Path) -> None:
    study = run.require_metadata().identity.study
    if study == "inspection":
        export_run_maps(run, output_directory)
    elif study == "classification":
        write_classification_artifacts(run, catalog, output_directory)
