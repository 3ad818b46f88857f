"""A float32 matrix in a temporary file, for rows that would otherwise dominate the memory of a process."""

import os
import tempfile
import threading
import weakref
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from fairad.runtime.memory import get_spill_directory
from fairad_warehouse.files import translate_write_errors

_MAX_IN_MEMORY_BYTES = 1_000_000_000

type RowMatrix = Tensor | RowFile


class RowFile:
    """Supports the part of a tensor's interface that reads and writes whole rows. A read returns a copy.

    The file is not memory-mapped: a page fault maps up to 2 MB, so a few thousand random rows make all of it resident.
    """

    device = torch.device("cpu")

    def __init__(self, row_count: int, column_count: int) -> None:
        self.shape = (row_count, column_count)
        self._row_bytes = column_count * torch.float32.itemsize
        self._directory = get_spill_directory() or Path(tempfile.gettempdir())
        self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self.shape[0]

    def __setitem__(self, rows: slice, values: Tensor) -> None:
        with self._lock, translate_write_errors(self._directory):
            self._file.seek(rows.start * self._row_bytes)
            self._file.write(values.contiguous().numpy().data)
            self._file.flush()

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        indices = range(len(self))[rows] if isinstance(rows, slice) else rows.tolist()
        read_row = partial(os.pread, self._file.fileno(), self._row_bytes)
        content = bytearray()
        # Threads that all release the GIL for each row would spend their time on handing it over.
        with self._lock:
            for index in indices:
                content += read_row(index * self._row_bytes)
        return torch.frombuffer(content, dtype=torch.float32).view(len(indices), self.shape[1])


def allocate_rows(row_count: int, column_count: int, device: torch.device) -> RowMatrix:
    """Return an uninitialized float32 matrix, which is in a file if it is large and `device` is the CPU."""
    if device.type == "cpu" and row_count * column_count * torch.float32.itemsize > _MAX_IN_MEMORY_BYTES:
        return RowFile(row_count, column_count)
    return torch.empty(row_count, column_count, device=device)


def gather_rows(matrix: RowMatrix, indices: Tensor) -> Tensor:
    # index_select copies whole rows, whereas advanced indexing copies byte by byte.
    return matrix.index_select(0, indices) if isinstance(matrix, Tensor) else matrix[indices]
