"""A saved detector, loaded in a worker process."""

import threading
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Concatenate, Self

from fairad.detectors.base import Detector
from fairad.detectors.preprocessing import PreprocessedImage, Preprocessing
from fairad.detectors.scoring import compute_probe_score, score_preprocessed_images
from fairad.detectors.serialization import DetectorCheckpoint, load_detector
from fairad.provenance.user_code import UserCodeManifest, track_imports
from fairad.runtime.workers import Worker
from fairad_schemas.arrays import Array
from fairad_schemas.errors import InputError
from fairad_warehouse.locks import hold_shared_lock

_loaded_detectors: dict[str, tuple[Detector, UserCodeManifest | None]] = {}
"""In a worker: the loaded detectors by handle."""


class DetectorProcess:
    """Loads the detector on first use. Thread-safe.

    Args:
        checkpoint: The detector to load.
        name: The model's label, for error messages.
        shared_worker: A worker that outlives this object. By default a dedicated worker is started.
    """

    def __init__(self, checkpoint: DetectorCheckpoint, name: str, shared_worker: Worker | None = None) -> None:
        self.preprocessing = checkpoint.preprocessing
        self.device = checkpoint.device
        self._checkpoint = checkpoint
        self._name = name
        self._shared_worker = shared_worker
        self._worker: Worker | None = None
        self._handle = uuid.uuid4().hex
        self._lock = threading.Lock()
        self._is_closed = False
        # A worker may load the files again at any time, so `prune` must keep them until `close`.
        self._exit_stack = ExitStack()
        self._exit_stack.enter_context(hold_shared_lock(checkpoint.directory))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def load(self) -> None:
        """Load the detector now, so that a verification error is raised early."""
        with self._lock:
            self._ensure_loaded()

    def call_task[**P, T](
        self, task: Callable[Concatenate[Detector, Preprocessing, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Return `task(detector, preprocessing, *args, **kwargs)`, computed in the worker."""
        with self._lock:
            return self._ensure_loaded().call(_execute_task, self._handle, task, (self.preprocessing, *args), kwargs)

    def score_images(
        self, images: list[PreprocessedImage], with_maps: bool = False
    ) -> tuple[list[float], list[Array] | None]:
        return self.call_task(score_preprocessed_images, images, with_maps)

    def compute_probe_score(self) -> float | None:
        return self.call_task(_score_probe_input)

    def close(self) -> None:
        self._is_closed = True
        with self._exit_stack:
            self._release_worker()

    def _ensure_loaded(self) -> Worker:
        """Also reloads after Ctrl-C has terminated the worker, and in a forked process."""
        if self._is_closed:
            raise InputError("This model was closed. Load it again with fairad.load.")
        if self._worker and self._worker.is_alive:
            return self._worker
        self._release_worker()
        worker = self._shared_worker or Worker(self._name)
        self._worker = worker
        try:
            worker.call(_load_checkpoint, self._handle, self._checkpoint)
        except BaseException:
            self._release_worker()
            raise
        return worker

    def _release_worker(self) -> None:
        worker = self._worker
        self._worker = None
        if worker is None:
            return
        if worker is not self._shared_worker:
            worker.close()
        elif worker.is_alive:
            worker.call(_unload_detector, self._handle)


def _load_checkpoint(handle: str, checkpoint: DetectorCheckpoint) -> None:
    _loaded_detectors[handle] = load_detector(checkpoint)


def _unload_detector(handle: str) -> None:
    _loaded_detectors.pop(handle, None)


def _execute_task[T](handle: str, task: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    detector, user_code = _loaded_detectors[handle]
    with track_imports(user_code):
        return task(detector, *args, **kwargs)


def _score_probe_input(detector: Detector, preprocessing: Preprocessing) -> float | None:
    return compute_probe_score(detector, preprocessing.input_shape)
