"""The memory limit, and memory-mapped arrays that keep large inputs below it."""

import math
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from fairad.runtime.cgroups import read_memory_limit
from fairad_schemas.arrays import Floats
from fairad_schemas.errors import InputError

SUGGESTED_BANK_SIZE = 16_000
"""The `patchcore.bank_size` that messages suggest for a fit that needs too much memory or time."""
_MAX_IN_MEMORY_BYTES = 256_000_000

_spill_directory: ContextVar[Path | None] = ContextVar("spill_directory", default=None)


def get_memory_limit() -> int:
    """Return the machine's memory in bytes, or the cgroup's limit if that is lower."""
    total_bytes = int(psutil.virtual_memory().total)
    return min(total_bytes, read_memory_limit() or total_bytes)


def check_memory_limit(required_bytes: float, task: str, hint: str) -> None:
    limit = get_memory_limit()
    if required_bytes > limit:
        raise InputError(
            f"{task} needs about {required_bytes / 1e9:.0f} GB of memory, "
            f"and this machine has {limit / 1e9:.0f} GB. {hint}"
        )


@contextmanager
def use_spill_directory(directory: Path) -> Iterator[None]:
    """Put a detector's large temporary files in `directory`. The system's temporary directory may be in memory."""
    with _spill_directory.set(directory):
        yield


def get_spill_directory() -> Path | None:
    return _spill_directory.get()


def stack_with_mmap(rows: Iterable[Floats], shape: tuple[int, ...], directory: Path) -> Floats:
    """Stack `rows` into a writable float32 array. A large one is backed by an unnamed file in `directory`."""
    if math.prod(shape) * np.float32().itemsize <= _MAX_IN_MEMORY_BYTES:
        array = np.empty(shape, np.float32)
        for index, row in enumerate(rows):
            array[index] = row
        return array
    with tempfile.TemporaryFile(dir=directory) as file:
        for row in rows:
            file.write(np.ascontiguousarray(row, np.float32).data)
        file.flush()
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.float32).reshape(shape)


def iter_array_batches(array: Floats, batch_size: int) -> Iterator[Floats]:
    """Yield consecutive slices. The pages of a memory-mapped array are released after each one."""
    buffer: Any = array
    while isinstance(buffer, np.ndarray | memoryview):
        buffer = buffer.base if isinstance(buffer, np.ndarray) else buffer.obj
    for start in range(0, len(array), batch_size):
        yield array[start : start + batch_size]
        if isinstance(buffer, mmap.mmap):
            buffer.madvise(mmap.MADV_DONTNEED)
