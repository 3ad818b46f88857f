"""Run an exported `model.onnx` with ONNX Runtime."""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime

from fairad.runtime.latency import read_processor_name
from fairad.runtime.threads import get_cpu_count
from fairad_schemas.arrays import Array, Floats
from fairad_schemas.errors import RunError
from fairad_schemas.profiles import Machine
from fairad_warehouse.export_record import ONNX_FILE

ONNX_RUNTIME_LABEL = f"ONNX Runtime {onnxruntime.__version__}"

_LOG_SEVERITY_ERROR = 3
_INPUT_DTYPES = {"tensor(uint8)": np.uint8, "tensor(uint16)": np.uint16, "tensor(float)": np.float32}


class OnnxOutput(NamedTuple):
    score: float
    is_anomalous: bool
    anomaly_map: Floats | None
    is_valid: bool | None
    """None for a file of release 0.2.0."""


class OnnxSession:
    """A CPU inference session. Call it with one `(height, width, 3)` image that it `accepts`.

    Attributes:
        dtype: That of the images.
        image_shape: The fixed height and width of a portable file; None for any other file.
    """

    def __init__(self, file: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _LOG_SEVERITY_ERROR
        options.intra_op_num_threads = get_cpu_count()
        # Spinning threads would compete with the decoding of the next image.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise RunError(f"{ONNX_RUNTIME_LABEL} cannot load {file.name}: {error}") from error
        self._output_names = [output.name for output in self._session.get_outputs()]
        (image_input,) = self._session.get_inputs()
        self._input_dtype = _INPUT_DTYPES[image_input.type]
        self.dtype = np.dtype(np.uint8 if self._input_dtype is np.uint8 else np.uint16)
        _, height, width, _ = image_input.shape
        self.image_shape = (height, width) if isinstance(height, int) else None

    def accepts(self, pixels: Array) -> bool:
        return pixels.dtype == self.dtype and self.image_shape in (None, pixels.shape[:2])

    def time_call(self, pixels: Array) -> tuple[OnnxOutput, float]:
        """Return the output, and the duration in seconds."""
        start_time = time.perf_counter()
        output = self(pixels)
        return output, time.perf_counter() - start_time

    def describe_machine(self) -> Machine:
        return Machine(processor=read_processor_name(), thread_count=get_cpu_count())

    def __call__(self, pixels: Array) -> OnnxOutput:
        try:
            batches = self._session.run(None, {"image": np.ascontiguousarray(pixels, self._input_dtype)[None]})
        except Exception as error:
            raise RunError(f"{ONNX_RUNTIME_LABEL} cannot run {ONNX_FILE}: {error}") from error
        outputs = {name: batch[0] for name, batch in zip(self._output_names, batches, strict=True)}
        score = float(outputs["score"])
        if not np.isfinite(score):
            raise RunError(f"{ONNX_FILE} returned the non-finite score {score}.")
        is_valid = bool(outputs["is_valid"]) if "is_valid" in outputs else None
        return OnnxOutput(score, bool(outputs["is_anomalous"]), outputs.get("map"), is_valid)
