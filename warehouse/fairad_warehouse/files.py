"""File hashing, Parquet I/O, and atomic writes, after which a crash leaves either the old or the new content."""

import errno
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from fairad_schemas.digests import compute_text_digest
from fairad_schemas.errors import InputError, RunError
from fairad_schemas.metadata import FileRecord

_MIN_FREE_BYTES = 2**16
"""With less free space, any failed write is attributed to a full disk."""
_MAX_ROWS_WITHOUT_DICTIONARY = 10_000
"""Most tables are small, and for those dictionary encoding and zstd only double the read time."""
_SYSTEM_FILE_NAMES = frozenset({"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"})


class _WriteError(RunError):
    """A write error whose message already names the path."""


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def create_file_record(path: Path) -> FileRecord:
    return FileRecord(bytes=path.stat().st_size, sha256=compute_file_sha256(path))


def compute_directory_sha256(directory: Path) -> str:
    hashes = {name: compute_file_sha256(directory / name) for name in list_files_recursively(directory)}
    return combine_file_hashes(hashes)


def combine_file_hashes(hashes: Mapping[str, str]) -> str:
    """Return a digest of file names and hashes. SQL recomputes it from the recorded hashes."""
    return compute_text_digest("\n".join(f"{name}:{sha256}" for name, sha256 in sorted(hashes.items())))


def is_hidden_or_system_file(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _SYSTEM_FILE_NAMES


def list_visible_entries(directory: Path) -> list[Path]:
    if not directory.is_dir():
        return []
    return sorted(entry for entry in directory.iterdir() if not is_hidden_or_system_file(entry.name))


def list_files_recursively(directory: Path) -> list[str]:
    """Return sorted POSIX paths, relative to `directory`."""
    depth = len(directory.parts)  # `relative_to` is slow
    return sorted("/".join(path.parts[depth:]) for path in directory.rglob("*") if path.is_file())


def parse_parquet(content: bytes) -> pa.Table:
    """Parse Parquet from bytes. Given a path, readers would interpret globs, URLs and partition keys in it."""
    return pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)


def read_parquet(path: Path) -> pa.Table:
    return parse_parquet(path.read_bytes())


def write_parquet(path: Path, table: pa.Table) -> None:
    with path.open("wb") as file:
        pq.write_table(table, file, use_dictionary=len(table) > _MAX_ROWS_WITHOUT_DICTIONARY)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Turn a failed write into a `RunError` that names `path`. Libraries omit the path, and raise various types."""
    try:
        yield
    except InputError, _WriteError:
        raise
    except Exception as error:
        if _is_disk_full(path, error):
            raise _WriteError(
                f"Cannot write {path}: the disk is full. Free some space, and run the same command again."
            ) from error
        if isinstance(error, OSError) and error.filename is None:
            raise _WriteError(f"Cannot write {path}: {error.strerror or error}.") from error
        raise


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with translate_write_errors(path):
            yield temporary_path
            flush_to_disk(temporary_path)
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text_atomically(path: Path, text: str) -> None:
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory that becomes `directory` (empty or absent) only if the block succeeds."""
    directory = directory.resolve()
    # An existing directory may be a mount point or a working directory, so it is filled rather than replaced.
    is_existing = directory.exists()
    parent_directory = directory if is_existing else directory.parent
    temporary_directory = parent_directory / f".fairad-{uuid.uuid4().hex}.tmp"
    try:
        with translate_write_errors(directory):
            temporary_directory.mkdir(parents=True)
            yield temporary_directory
            if is_existing:
                for entry in temporary_directory.iterdir():
                    entry.rename(directory / entry.name)
            else:
                temporary_directory.rename(directory)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _is_disk_full(path: Path, error: Exception) -> bool:
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return True
    nearest_directory = next(candidate for candidate in (path, *path.absolute().parents) if candidate.is_dir())
    return shutil.disk_usage(nearest_directory).free < _MIN_FREE_BYTES
