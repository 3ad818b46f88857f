"""A worker that runs toy detectors in the test process, which saves a Python start-up for each command.

A test whose detector kills its own process, or is interrupted, needs the marker `subprocess_workers`.
"""

import os
import pickle
import threading
from contextlib import contextmanager

import pytest

import toy_detectors
from fairad.detectors import process, registry
from fairad.provenance import user_code
from fairad.runtime import progress, workers
from fairad.runtime.worker_main import to_picklable_error
from fairad.runtime.workers import Worker
from fairad_schemas.errors import RunError
from forked_worker import ForkedWorker

_IN_PROCESS_DETECTOR_NAMES = {name for name, value in vars(toy_detectors).items() if isinstance(value, type)}
_FRAMEWORK_TARGETS = {
    "patchcore": registry.PATCHCORE_CLASS_PATH,
    "fusion": registry.PATCHCORE_CLASS_PATH,
    "cae": registry.CAE_CLASS_PATH,
    "anomalib": registry.ANOMALIB_ADAPTER_CLASS_PATH,
}
_process_state_lock = threading.RLock()


class InProcessWorker:
    """Implements `Worker`'s interface. Requests, results and errors are pickled, as they are for a subprocess."""

    def __init__(self, name):
        self.name = name
        self._parent_pid = os.getpid()
        self._is_closed = False
        self._import_state = vars(user_code._ImportAuditHook())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def is_alive(self):
        return not self._is_closed and os.getpid() == self._parent_pid

    def call(self, function, /, *args, **kwargs):
        request = pickle.dumps((function, args, kwargs))
        if self._is_closed:
            raise RunError(f"The worker for {self.name} was stopped.")
        with _process_state_lock, self._use_process_state():
            try:
                function, args, kwargs = pickle.loads(request)
                return pickle.loads(pickle.dumps(function(*args, **kwargs)))
            except Exception as error:
                raise pickle.loads(pickle.dumps(to_picklable_error(error))) from None
            finally:
                progress.clear_bar()

    @contextmanager
    def _use_process_state(self):
        """Substitute this worker's values for the globals that each worker subprocess has to itself."""
        import_tracker = user_code.get_import_audit_hook()
        previous_import_state = vars(import_tracker).copy()
        vars(import_tracker).update(self._import_state)
        try:
            yield
        finally:
            vars(import_tracker).update(previous_import_state)

    def pop_peak_memory(self):
        return 0  # the pool counts this process already

    def close(self):
        self._is_closed = True


def create_worker(name, preload_modules=()):
    """Return the worker that starts fastest for the model label `name`."""
    model_name = name.partition("[")[0]
    if model_name.removeprefix(f"{toy_detectors.__name__}:") in _IN_PROCESS_DETECTOR_NAMES:
        return InProcessWorker(name)
    if target := _FRAMEWORK_TARGETS.get(model_name.partition(":")[0]):
        return ForkedWorker(name, preload_modules, framework_module=target.partition(":")[0])
    return Worker(name, preload_modules)


@contextmanager
def select_workers(*, use_fast_workers):
    with pytest.MonkeyPatch.context() as patch:
        for module in (process, registry, workers):
            patch.setattr(module, Worker.__name__, create_worker if use_fast_workers else Worker)
        yield
