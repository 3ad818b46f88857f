"""Worker processes forked from a server that has imported their framework, which takes seconds in a new process.

There is one server for each framework, so torch and TensorFlow never share a process.
"""

import os
import sys
import tempfile
import threading
import traceback
from multiprocessing.connection import Client, Listener
from pathlib import Path

from fairad.runtime.worker_main import handle_requests
from fairad.runtime.workers import Worker

_servers = {}
_servers_lock = threading.Lock()


class ForkedWorker(Worker):
    """Differs from `Worker` only in how its process starts."""

    def __init__(self, name, preload_modules, framework_module):
        self.name = name
        self._peak_memory = 0
        self._lock = threading.Lock()
        self._parent_pid = os.getpid()
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (closed with the worker)
        server = _get_server(framework_module)
        with Listener(family="AF_UNIX", backlog=2) as listener:
            process_state = Path.cwd(), dict(os.environ), list(filter(None, sys.path))
            pid = server.call(_fork_worker, listener.address, self._log.name, preload_modules, *process_state)
            self._connection = listener.accept()
            self._process = _ForkedProcess(server, pid, stdin=listener.accept())


class _ForkedProcess:
    """The part of `subprocess.Popen` that `Worker` uses, for a child of `server`."""

    def __init__(self, server, pid, stdin):
        self.pid = pid
        self._server = server
        self._stdin = stdin
        self._return_code = None
        self._lock = threading.Lock()

    def poll(self):
        return self._get_return_code(os.WNOHANG)

    def wait(self):
        return self._get_return_code(0)

    def communicate(self):
        self._stdin.close()
        self.wait()

    def _get_return_code(self, wait_options):
        with self._lock:
            if self._return_code is None:
                pid, status = self._server.call(os.waitpid, self.pid, wait_options)
                if pid:
                    self._return_code = os.waitstatus_to_exitcode(status)
            return self._return_code


def _get_server(framework_module):
    with _servers_lock:
        if framework_module not in _servers or not _servers[framework_module].is_alive:
            _servers[framework_module] = Worker(f"the fork server of {framework_module}", (framework_module, __name__))
        return _servers[framework_module]


def close_servers():
    while _servers:
        _servers.popitem()[1].close()


def _fork_worker(address, log_path, preload_modules, working_directory, environment, module_paths):
    """Run in the server: start a worker that is connected to `address`, and return its process id."""
    with Client(address) as connection, Client(address) as stdin:
        if pid := os.fork():
            return pid
        try:
            os.setsid()
            log_descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND)
            os.dup2(stdin.fileno(), 0)
            os.dup2(log_descriptor, 1)
            os.dup2(log_descriptor, 2)
            os.chdir(working_directory)
            os.environ.update(environment)
            sys.path[:] = module_paths
            handle_requests(connection.fileno(), list(preload_modules))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
