"""Retain a stream of anomaly maps for the several passes that exact pixel metrics need."""

import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np

from fairad_schemas.arrays import Array, Floats
from fairad_schemas.errors import RunError

MAX_MEMORY_BYTES = 2**29


class LazyArrays(Sequence[Array]):
    """A sequence that calls `load_array` with an element of `keys` on each access."""

    def __init__[K](self, keys: Sequence[K], load_array: Callable[[K], Array]) -> None:
        self._keys: Sequence[Any] = keys
        self._load_array: Callable[[Any], Array] = load_array

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: Any) -> Any:
        return self._load_array(self._keys[index])


class _FileEntry(NamedTuple):
    offset: int
    shape: tuple[int, ...]


class MapSpool(Sequence[Floats]):
    """Float32 maps: the first `MAX_MEMORY_BYTES` in memory, and the others in an anonymous temporary file.

    Args:
        exit_stack: Closes the file, which deletes it.
        keeps_references: Whether the caller retains the maps unchanged, so that they need no copy.
    """

    def __init__(self, exit_stack: ExitStack, keeps_references: bool) -> None:
        self._exit_stack = exit_stack
        self._keeps_references = keeps_references
        self._entries: list[Floats | _FileEntry] = []
        self._byte_count = 0
        self._file_lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        entry = self._entries[index]
        if not isinstance(entry, _FileEntry):
            return entry
        anomaly_map = np.empty(entry.shape, np.float32)
        with self._file_lock:
            self._file.seek(entry.offset)
            self._file.readinto(anomaly_map.data)  # type: ignore[attr-defined]
        return anomaly_map

    def append_map(self, anomaly_map: Floats) -> None:
        self._byte_count += anomaly_map.nbytes
        if self._keeps_references:
            self._entries.append(anomaly_map)
        elif self._byte_count <= MAX_MEMORY_BYTES:
            self._entries.append(anomaly_map.copy())
        else:
            self._entries.append(self._write_map(anomaly_map))

    @cached_property
    def _file(self) -> IO[bytes]:
        return self._exit_stack.enter_context(tempfile.TemporaryFile(prefix="fairad-maps-"))

    def _write_map(self, anomaly_map: Floats) -> _FileEntry:
        try:
            offset = self._file.seek(0, 2)
            self._file.write(np.ascontiguousarray(anomaly_map).data)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"Cannot write map {len(self)} to a temporary file in {tempfile.gettempdir()}: {error}. "
                "Set TMPDIR to a directory with 4 free bytes per pixel."
            ) from error
        return _FileEntry(offset, anomaly_map.shape)
