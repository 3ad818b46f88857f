"""Show what user code prints in a worker. The output of any other worker is shown only if it crashes."""

import codecs
import os
import sys
from collections.abc import Callable

from fairad.runtime.progress import ProgressBar

_READ_SIZE = 2**16

_listener: Callable[[], None] | None = None


def set_listener(listener: Callable[[], None]) -> None:
    global _listener
    _listener = listener


def request_forwarding() -> None:
    """In a worker, make the parent show all of this worker's output. In any other process, do nothing."""
    if _listener:
        _listener()


class OutputForwarder:
    """Copies a worker's log file to stderr, so that stdout contains only the command's result."""

    def __init__(self, log_descriptor: int) -> None:
        self._log_descriptor = log_descriptor
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def forward_new_output(self) -> None:
        while content := os.pread(self._log_descriptor, _READ_SIZE, self._offset):
            self._offset += len(content)
            ProgressBar.write(self._decoder.decode(content), sys.stderr, end="")
