"""Write a submission for the MVTec AD 2 evaluation server: an anomaly map and a mask per private test image."""

import tarfile
from pathlib import Path

import cv2
import numpy as np

from fairad.comparison.model_versions import select_runs_of_same_version
from fairad.data.filesystem import find_image_files
from fairad.data.images import read_image
from fairad.data.map_files import write_map
from fairad.detectors.base import Detector
from fairad.detectors.process import DetectorProcess
from fairad.detectors.scoring import get_image_batch_slices
from fairad.metrics.canonical import resize_anomaly_map
from fairad.metrics.pixel_thresholds import compute_pixel_thresholds
from fairad.pipeline.map_reader import MapReader
from fairad.pipeline.map_writer import get_held_out_map_name
from fairad.pipeline.model_loading import load_stored_model
from fairad.pipeline.model_resolution import resolve_model
from fairad.pipeline.stored_model import StoredModel
from fairad.runtime import progress
from fairad.runtime.threads import map_or_raise
from fairad_schemas.arrays import Array
from fairad_schemas.errors import InputError, RunError, raise_if_errors
from fairad_schemas.protocols import InspectionProtocol, get_protocol_rules
from fairad_warehouse.catalog import open_catalog
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.store import Warehouse

AD2_CATEGORIES = ("can", "fabric", "fruit_jelly", "rice", "sheet_metal", "vial", "wallplugs", "walnuts")

_PRIVATE_TEST_SETS = ("test_private", "test_private_mixed")
_SUBMISSION_NAME = "submission"


def write_submission(
    run: StoredRun, dataset_root: Path, detector: Detector | None, warehouse: Warehouse, output_directory: Path
) -> None:
    """Write the submission directory and its archive.

    The server requires all eight categories. Each is scored by its own current run with the model, seed and protocol
    of `run`.
    """
    run_ids = _find_run_ids_by_category(run, warehouse)
    _validate_submission_inputs(dataset_root, run_ids)

    submission_root = output_directory / _SUBMISSION_NAME
    for category in AD2_CATEGORIES:
        model = StoredModel(resolve_model(run_ids[category], warehouse), warehouse)
        with progress.use_label_prefix(category), load_stored_model(model, "auto", detector) as process:
            threshold = _compute_segmentation_threshold(model)
            for test_set in _PRIVATE_TEST_SETS:
                files = find_image_files(dataset_root / category / test_set)
                _write_test_set(process, files, threshold, submission_root, f"{category}/{test_set}")

    with tarfile.open(output_directory / f"{_SUBMISSION_NAME}.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(submission_root, submission_root.name)


def _find_run_ids_by_category(run: StoredRun, warehouse: Warehouse) -> dict[str, str]:
    identity = run.require_metadata().identity
    with open_catalog(warehouse) as catalog:
        rows = catalog.query_rows(
            "FROM current_runs JOIN verdicts USING (run_id) SEMI JOIN inspection_runs USING (run_id) "
            "WHERE accepted AND model = $1 AND seed = $2 ORDER BY requested_at",
            identity.model,
            identity.seed,
        )
        same_version_ids = select_runs_of_same_version(catalog, run.id, [row["run_id"] for row in rows])
    run_ids = {
        row["category"]: row["run_id"]
        for row in rows
        if row["run_id"] in same_version_ids
        and get_protocol_rules(row["protocol"]) == get_protocol_rules(identity.protocol)
    }
    run_ids[identity.category] = run.id
    return run_ids


def _validate_submission_inputs(dataset_root: Path, run_ids: dict[str, str]) -> None:
    directories = [dataset_root / category / test_set for category in AD2_CATEGORIES for test_set in _PRIVATE_TEST_SETS]
    errors = [f"there is no folder {directory}" for directory in directories if not directory.is_dir()]
    errors += [
        f"{category} has no accepted run with this model, seed and protocol, by the same version of its code"
        for category in AD2_CATEGORIES
        if category not in run_ids
    ]
    raise_if_errors("--submission", errors)


def _compute_segmentation_threshold(model: StoredModel) -> float:
    """Return the run's SegF1 threshold. Without pixel metrics, compute it from the fit's held-out maps."""
    run = model.run
    thresholds = None
    if run.require_metadata().identity.study == InspectionProtocol.study:
        protocol = InspectionProtocol.from_parameters(run.parameters)
        manifest = run.read_table("split_manifest").to_pylist()
        thresholds = MapReader(run.directory, manifest, protocol).compute_pixel_thresholds()
    if not thresholds:
        held_out_count = len(model.fit.read_table("held_out_scores"))
        files = [model.fit.directory / get_held_out_map_name(index) for index in range(held_out_count)]
        thresholds = compute_pixel_thresholds([np.load(file, mmap_mode="r") for file in files if file.exists()], 1)
    if not thresholds:
        raise InputError(
            f"--submission: run {run.id} has no maps of validation images, so no pixel threshold can be computed."
        )
    return thresholds.segmentation


def _write_test_set(
    process: DetectorProcess, files: list[Path], threshold: float, submission_root: Path, subdirectory: str
) -> None:
    map_directory = submission_root / "anomaly_images" / subdirectory
    mask_directory = submission_root / "anomaly_images_thresholded" / subdirectory
    mask_directory.mkdir(parents=True)

    batch_slices = get_image_batch_slices(len(files), process.preprocessing)
    for batch_slice in progress.track_progress(batch_slices, "Scoring private images", len(batch_slices)):
        batch_files = files[batch_slice]
        images = map_or_raise(
            lambda file: process.preprocessing(read_image(file, str(file))), batch_files, None, subdirectory
        )
        _, anomaly_maps = process.score_images(images, with_maps=True)
        for file, image, anomaly_map in zip(batch_files, images, anomaly_maps or (), strict=True):
            write_map(map_directory / f"{file.stem}.tiff", _convert_to_float16(anomaly_map))
            mask = resize_anomaly_map(anomaly_map, image.original_shape) > threshold
            _, png = cv2.imencode(".png", mask.view(np.uint8) * 255)
            (mask_directory / f"{file.stem}.png").write_bytes(png.tobytes())


def _convert_to_float16(anomaly_map: Array) -> Array:
    max_magnitude = np.abs(anomaly_map).max()
    if max_magnitude > np.finfo(np.float16).max:
        raise RunError(f"The server requires float16 maps, but a map value of magnitude {max_magnitude:g} overflows.")
    return anomaly_map.astype(np.float16)
