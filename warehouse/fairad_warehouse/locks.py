"""Advisory locks on existing files and directories, by which `prune` detects what a running command uses."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def hold_shared_lock(directory: Path) -> Iterator[None]:
    """Mark `directory` as in use. Do nothing if it is missing, which its reader reports, or cannot be locked."""
    descriptor = None
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    try:
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


@contextmanager
def try_exclusive_lock(path: Path | None) -> Iterator[bool]:
    """Yield whether `path` was locked without waiting. A `FileLock` conflicts too. A missing path has no holder."""
    try:
        # NFS locks a file exclusively only if it is open for writing.
        descriptor = None if path is None else os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    except FileNotFoundError:
        descriptor = None
    if descriptor is None:
        yield True
        return
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        is_acquired = False
    else:
        is_acquired = True
    try:
        yield is_acquired
    finally:
        os.close(descriptor)


def is_locked(path: Path | None) -> bool:
    with try_exclusive_lock(path) as is_acquired:
        return not is_acquired
