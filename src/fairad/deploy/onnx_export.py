"""Write `model.onnx`, and verify that it reproduces the scores of the evaluated model."""

from contextlib import closing
from pathlib import Path

import numpy as np

from fairad.data.region import ImageShape
from fairad.deploy.onnx.metadata import OnnxMetadata
from fairad.deploy.onnx.session import OnnxSession
from fairad.deploy.parity import format_parity_summary, replay_samples, select_parity_samples
from fairad.deploy.reference_statistics import ReferenceStatistics
from fairad.deploy.validity import ValidityLimits
from fairad.detectors.base import Detector
from fairad.detectors.preprocessing import Preprocessing
from fairad.detectors.process import DetectorProcess
from fairad.pipeline.model_loading import load_stored_model
from fairad.pipeline.stored_model import StoredModel
from fairad.runtime.latency import measure_latency, summarize_durations
from fairad_schemas.arrays import Array
from fairad_schemas.errors import InputError, RunError
from fairad_schemas.profiles import Latency
from fairad_schemas.tables.inspection import Parity
from fairad_warehouse.export_record import ONNX_FILE, ExportRecord
from fairad_warehouse.files import create_file_record, write_parquet
from fairad_warehouse.gate import check_onnx_parity

_MAX_WEIGHT_BYTES = 2**31 - 2**26
"""Protobuf's limit of 2 GiB, minus a margin for the rest of the graph."""


def export_onnx_model(
    model: StoredModel,
    metadata: OnnxMetadata,
    portable_shape: ImageShape | None,
    detector: Detector | None,
    output_directory: Path,
) -> ExportRecord:
    """Write the ONNX file and its parity table. If the detector has no graph, the record gives the reason."""
    onnx_file = output_directory / ONNX_FILE
    reference = ReferenceStatistics(model.fit.read_table("good_looks"), model.preprocessing)
    try:
        process = load_stored_model(model, "cpu", detector)
    except InputError as error:
        if detector or portable_shape:
            raise
        return create_record_without_onnx(model, f"its detector cannot be loaded here. {error}")

    with closing(process):
        has_graph = process.call_task(
            _write_onnx_file, metadata, reference.validity_limits, portable_shape, onnx_file.absolute()
        )
        if not has_graph and portable_shape:
            raise InputError("--portable requires an ONNX graph, but the detector supplies none through `to_onnx`.")
        if not has_graph:
            return create_record_without_onnx(model, "its detector supplies no graph through `to_onnx`.")
        samples = select_parity_samples(model, metadata.is_16_bit)
        session = OnnxSession(onnx_file)
        replay = replay_samples(samples, process, session, model.threshold.threshold, reference)

    parity_table = Parity.build_validated_table(model.run.id, replay.rows)
    check_onnx_parity(parity_table)
    parity_file = output_directory / Parity.get_file_name()
    write_parquet(parity_file, parity_table)
    return ExportRecord(
        run_id=model.run.id,
        onnx=create_file_record(onnx_file),
        parity=create_file_record(parity_file),
        # The first call is the warm-up.
        latency=summarize_durations(replay.durations[1:] or replay.durations, session.describe_machine()),
        summary=format_parity_summary(replay),
    )


def measure_onnx_latency(
    process: DetectorProcess, images: list[Array], scratch_directory: Path, limit_ms: float
) -> Latency | None:
    """Time the graph that an export would contain, on decoded `images`. Return None if the detector has no graph."""
    onnx_file = scratch_directory / ONNX_FILE
    dtype = images[0].dtype
    # Neither the threshold nor the limits affect the time.
    metadata = OnnxMetadata(threshold=0, bit_depth=8 * dtype.itemsize)
    if not process.call_task(_write_onnx_file, metadata, ValidityLimits(), None, onnx_file):
        return None
    session = OnnxSession(onnx_file)
    session(images[0])  # the warm-up

    def run_pass() -> list[float]:
        return [session.time_call(image)[1] for image in images if image.dtype == dtype]

    return measure_latency(run_pass, session.describe_machine(), limit_ms)


def create_record_without_onnx(model: StoredModel, reason: str) -> ExportRecord:
    return ExportRecord(run_id=model.run.id, summary=f"There is no {ONNX_FILE}, so this export needs fairad: {reason}")


def create_onnx_metadata(model: StoredModel) -> OnnxMetadata:
    """A model without a registered version, such as that of a `run`, is named after its detector and category."""
    identity = model.run.require_metadata().identity
    return OnnxMetadata(
        name=model.version.name if model.version else f"{identity.model} for {identity.category}",
        version=str(model.version.version) if model.version else "",
        fit_id=model.fit.id,
        threshold=model.threshold.threshold,
        bit_depth=16 if _is_16_bit_model(model) else 8,
    )


def _is_16_bit_model(model: StoredModel) -> bool:
    """True if most fit images were 16-bit. Without image statistics, the white level or one image decides."""
    is_16_bit_per_image = model.fit.read_table("good_looks")["is_deep"].to_pylist()
    if is_16_bit_per_image:
        return bool(np.mean(is_16_bit_per_image) > 0.5)
    if model.preprocessing.white_level < np.iinfo(np.uint16).max:
        return True
    sample = select_parity_samples(model, is_16_bit=False)[0]
    return bool(sample.load_pixels().dtype == np.uint16)


def _write_onnx_file(
    detector: Detector,
    preprocessing: Preprocessing,
    metadata: OnnxMetadata,
    validity_limits: ValidityLimits,
    portable_shape: ImageShape | None,
    file: Path,
) -> bool:
    """Run in the detector's worker process. Return False if the detector has no ONNX graph."""
    from onnx.helper import set_model_props

    from fairad.deploy.onnx.builder import IS_PORTABLE
    from fairad.deploy.onnx.end_to_end import build_end_to_end_model

    with IS_PORTABLE.set(portable_shape is not None):
        detector_model = detector.to_onnx(preprocessing.input_shape) if hasattr(detector, "to_onnx") else None
    if detector_model is None:
        return False
    weight_bytes = sum(len(tensor.raw_data) for tensor in detector_model.graph.initializer)
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise RunError(
            f"The model's weights ({weight_bytes:,} bytes) are too large for one ONNX file of 2 GB. "
            "Fit a smaller memory bank, or pass --no-onnx."
        )
    onnx_model = build_end_to_end_model(
        detector_model, preprocessing, metadata.threshold, validity_limits, metadata.is_16_bit, portable_shape
    )
    set_model_props(onnx_model, metadata.to_properties())
    file.write_bytes(onnx_model.SerializeToString())
    return True
