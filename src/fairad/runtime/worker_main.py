"""The main loop of a worker process: execute the parent's requests until the parent exits."""

import gc
import importlib
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from fairad.runtime import progress, worker_output
from fairad.runtime.process_setup import configure_process
from fairad_schemas.errors import FairadError, RunError


def handle_requests(connection_descriptor: int, preload_modules: list[str]) -> None:
    configure_process()
    threading.Thread(target=_exit_with_parent, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    connection = Connection(connection_descriptor)
    progress.set_listener(lambda *arguments: connection.send(("progress", arguments)))
    worker_output.set_listener(lambda: connection.send(("forward_output", None)))
    gc.disable()  # importing a framework allocates a million objects, none of them garbage
    for module in preload_modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    sys.path.append(str(Path.cwd()))  # for a custom detector's module
    while True:
        try:
            function, args, kwargs = connection.recv()
            connection.send(("returned", function(*args, **kwargs)))
        except Exception as error:
            connection.send(("raised", to_picklable_error(error)))


def to_picklable_error(error: BaseException) -> FairadError:
    """Return an error that the parent can unpickle without importing the framework that raised it."""
    result = error if isinstance(error, FairadError) else RunError(f"{type(error).__name__}: {error}")
    result.add_note("".join(traceback.format_exception(error)))
    return result


def _exit_with_parent(stdin_descriptor: int) -> None:
    os.read(stdin_descriptor, 1)  # the parent never writes, so this returns when it exits for any reason
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    handle_requests(int(sys.argv[1]), sys.argv[2:])
