"""Worker processes, as seen from the parent. `worker_main.py` is the other side."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, Self, cast

import psutil

from fairad.runtime import progress
from fairad.runtime.process_setup import check_platform
from fairad.runtime.worker_output import OutputForwarder
from fairad_schemas.errors import RunError

_POLL_INTERVAL_SECONDS = 0.05
_LOG_TAIL_BYTES = 2000
_LOG_TAIL_LINE_COUNT = 3

_prestarted_workers: list[Worker] = []


class Worker:
    """A new Python process that executes functions on request, and never outlives its parent.

    Args:
        name: Identifies the worker in error messages.
        preload_modules: Modules that the worker imports immediately, while the parent continues.
    """

    _output_forwarder: OutputForwarder | None = None

    def __init__(self, name: str, preload_modules: tuple[str, ...] = ()) -> None:
        check_platform()
        self.name = name
        self._peak_memory = 0
        self._lock = threading.Lock()
        self._parent_pid = os.getpid()
        self._connection, child_connection = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the worker)
        descriptor = child_connection.fileno()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "fairad.runtime.worker_main", str(descriptor), *preload_modules],
            pass_fds=[descriptor],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "2", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # only the parent receives Ctrl-C, and then kills the whole process group
        )
        child_connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_alive(self) -> bool:
        """False in a fork of the parent, which must not share the connection."""
        return os.getpid() == self._parent_pid and self._process.poll() is None

    def call[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Return `function(*args, **kwargs)`, computed in the worker. Calls from several threads are serialized."""
        request = pickle.dumps((function, args, kwargs))
        with self._lock:
            try:
                self._connection.send_bytes(request)
                message_type, payload = self._receive_response()
            except EOFError, OSError:
                raise RunError(self._describe_exit()) from None
            except BaseException:
                self.close()  # otherwise the next call would receive the response to this one
                raise
            finally:
                progress.clear_bar()
        if message_type == "raised":
            raise payload
        return cast(T, payload)

    def pop_peak_memory(self) -> int:
        """Return the peak resident memory in bytes since the previous call."""
        peak_memory = self._peak_memory
        self._peak_memory = 0
        return peak_memory

    def close(self) -> None:
        if self._log.closed or os.getpid() != self._parent_pid:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._connection.close()
        self._log.close()

    def _receive_response(self) -> tuple[str, Any]:
        while True:
            with suppress(psutil.Error):
                self._peak_memory = max(self._peak_memory, psutil.Process(self._process.pid).memory_info().rss)
            has_message = self._connection.poll(_POLL_INTERVAL_SECONDS)
            if self._output_forwarder:
                self._output_forwarder.forward_new_output()
            if has_message:
                match self._connection.recv():
                    case "progress", arguments:
                        progress.report_progress(*arguments)
                    case "forward_output", _:
                        self._output_forwarder = self._output_forwarder or OutputForwarder(self._log.fileno())
                    case message_type, payload:
                        return message_type, payload
            elif not self.is_alive:  # its child processes may still hold the connection open
                raise EOFError

    def _describe_exit(self) -> str:
        if self._log.closed:
            return f"The worker for {self.name} was stopped."
        status = self._process.wait()
        cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        if status == -signal.SIGKILL:
            cause += ", which usually means that memory ran out"
        log_size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(log_size - _LOG_TAIL_BYTES, 0))
        log_lines = self._log.read().decode(errors="replace").strip().splitlines()
        return "\n  ".join([f"The worker for {self.name} {cause}.", *log_lines[-_LOG_TAIL_LINE_COUNT:]])


def spawn_worker_early(name: str, preload_modules: tuple[str, ...]) -> None:
    """Start a worker for the next pool, so that its imports overlap with this process's."""
    _prestarted_workers.append(Worker(name, preload_modules))


class WorkerPool:
    """A command's workers by thread and name, started on first use. An unpickled pool is empty."""

    def __init__(self, is_parallel: bool = False) -> None:
        self.is_parallel = is_parallel
        self._is_closed = False
        self._workers: dict[tuple[int, str], Worker] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.is_parallel,)

    def __enter__(self) -> Self:
        while _prestarted_workers:
            worker = _prestarted_workers.pop()
            self._workers[threading.get_ident(), worker.name] = worker
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True  # another thread may be about to request a worker
        while self._workers:
            _, worker = self._workers.popitem()
            worker.close()

    def get_worker(self, name: str, preload_modules: tuple[str, ...] = ()) -> Worker:
        if self._is_closed:
            raise RunError("The command was interrupted.")
        key = (threading.get_ident(), name)
        if key not in self._workers:
            self._workers[key] = Worker(name, preload_modules)
        return self._workers[key]

    def pop_peak_memory(self) -> int:
        """Return this process's memory plus the peaks of this thread's workers since the previous call."""
        worker_memory = sum(worker.pop_peak_memory() for worker in self._list_thread_workers())
        return int(psutil.Process().memory_info().rss) + worker_memory

    def release_workers(self, keep_names: tuple[str, ...] = ()) -> None:
        """Close this thread's workers other than `keep_names`, to free their memory for the next model."""
        for worker in self._list_thread_workers():
            if worker.name not in keep_names:
                self._workers.pop((threading.get_ident(), worker.name), worker).close()

    def _list_thread_workers(self) -> list[Worker]:
        return [worker for (thread_id, _), worker in list(self._workers.items()) if thread_id == threading.get_ident()]
