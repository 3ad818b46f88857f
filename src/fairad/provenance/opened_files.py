"""Record the data files, such as checkpoints, that a process reads."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from importlib.machinery import all_suffixes
from pathlib import Path
from types import FrameType

from fairad_warehouse.files import compute_file_sha256
from fairad_warehouse.store import is_warehouse

_MODEL_SUFFIXES = (
    ".safetensors", ".onnx", ".ort", ".pt", ".pth", ".ckpt", ".bin", ".h5", ".hdf5", ".keras", ".tflite",
    ".npy", ".npz", ".pkl", ".joblib",
)  # fmt: skip
_NATIVE_SUFFIXES = (*_MODEL_SUFFIXES, ".parquet", ".xml", ".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
"""Formats that compiled libraries may read without Python's `open`."""
_SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib/", "/usr/share/zoneinfo/", "/usr/share/fonts/")
_LIBRARY_STATE_DIRECTORIES = (".cache", ".config", ".keras", ".triton", "__pycache__", "torchinductor_")
"""Prefixes of directory names. Only the model files in these affect results."""
_WAREHOUSE_DIRECTORY_NAMES = ("cache", "fits", "staging")


def hash_opened_files(files: Collection[Path]) -> dict[str, str]:
    """Return the hashes by `NAME (INDEX)`. The index replaces the directory, which is machine-specific."""
    name_counts: Counter[str] = Counter()
    hashes = {}
    for file in sorted(filter(Path.is_file, files)):
        name_counts[file.name] += 1
        hashes[f"{file.name} ({name_counts[file.name]})"] = compute_file_sha256(file)
    return hashes


def select_hashes_by_name(hashes: dict[str, str], name: str) -> set[str]:
    """Return the values that `hash_opened_files` gave for the files called `name`."""
    return {sha256 for key, sha256 in hashes.items() if key.rpartition(" ")[0] == name}


@dataclass
class FileReadRecorder:
    """Collects paths from interpreter events. `collect_input_hashes` does the file I/O later, outside the hooks."""

    is_library_path: Callable[[str], bool]
    is_active: bool = False
    _pending_files: set[Path] = field(default_factory=set)
    _written_files: set[Path] = field(default_factory=set)
    _hashes: dict[Path, str] = field(default_factory=dict)
    _file_states: dict[Path, tuple[int, int]] = field(default_factory=dict)

    def record_open(self, path: object, flags: int) -> None:
        """Handle the audit event `open`."""
        if not self.is_active or not isinstance(path, str | bytes | os.PathLike):
            return
        file = Path(os.fsdecode(path)).absolute()
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL | os.O_APPEND):
            self._written_files.add(file)
        elif not file.name.endswith(tuple(all_suffixes())) and not self._is_importing_library():
            self._pending_files.add(file)

    def record_argument(self, argument: str) -> None:
        """Handle the first argument of a call in user code, as in `safetensors.torch.load_file(path)`."""
        if self.is_active and argument.endswith(_NATIVE_SUFFIXES):
            self._pending_files.add(Path(argument).absolute())

    def collect_input_hashes(self, is_ignored: Callable[[Path], bool]) -> dict[Path, str]:
        """Return the hash of each input file as it was when this process last read it."""
        while self._pending_files:
            file = self._pending_files.pop()
            if file in self._written_files or not self._is_data_file(file) or is_ignored(file):
                continue
            status = file.stat()
            state = (status.st_size, status.st_ctime_ns)
            if self._file_states.get(file) != state:
                self._file_states[file] = state
                self._hashes[file] = compute_file_sha256(file)
        return {file: sha256 for file, sha256 in self._hashes.items() if file not in self._written_files}

    def _is_data_file(self, file: Path) -> bool:
        if str(file).startswith(_SYSTEM_DIRECTORIES) or self.is_library_path(str(file)):
            return False
        for directory in file.parents:
            if directory.name in _WAREHOUSE_DIRECTORY_NAMES and is_warehouse(directory.parent):
                return False
            if directory.name.startswith(_LIBRARY_STATE_DIRECTORIES) and not file.name.endswith(_MODEL_SUFFIXES):
                return False
        return os.path.isfile(file)  # noqa: PTH113 (pathlib raises for an overlong name)

    def _is_importing_library(self) -> bool:
        """Return whether the caller is an import with no user code inside it, which reads only its configuration."""
        frame: FrameType | None = sys._getframe()
        while frame:
            filename = frame.f_code.co_filename
            if filename.startswith("<frozen importlib"):
                return True
            if not self.is_library_path(filename):
                return False
            frame = frame.f_back
        return False
