"""Detect changes to the inputs of the gate: the files of a warehouse, and the code that evaluates them."""

import hashlib
import os
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Self

import fairad_schemas
import fairad_stats
from fairad_schemas.digests import compute_short_digest, compute_text_digest
from fairad_warehouse.audits import list_audit_files
from fairad_warehouse.files import compute_file_sha256, list_visible_entries
from fairad_warehouse.reader import MODEL_DIRECTORY_NAME
from fairad_warehouse.store import Warehouse

WAREHOUSE_KEY = ""
"""The key of the inputs that belong to no fit or run: audits, decisions, versions and historical entries."""
REQUESTS_KEY = "requests"
"""The key of the request log, which is all that a cache hit changes."""

_LIBRARY_NAMES = ("duckdb", "numpy", "pandera", "pyarrow", "pydantic", "scipy")
_PARSED_SUFFIXES = (".parquet", ".json", ".jsonl")
"""Without `--deep`, the gate reads only the sizes of other files."""


@dataclass(frozen=True)
class WarehouseState:
    """The files of a warehouse. Each mapping is keyed by the id of a fit or a run, or by one of the keys above.

    Attributes:
        stamps: A digest of the inode, size and ctime of every file.
        directories: The directories whose tables and JSON documents the gate parses.
    """

    stamps: dict[str, str]
    directories: dict[str, list[Path]]

    @classmethod
    def from_warehouse(cls, warehouse: Warehouse) -> Self:
        stamps: dict[str, str] = defaultdict(str)
        directories = defaultdict(list)
        for directory in warehouse.list_artifact_directories():
            stamps[directory.name] += f"{directory.parent.name}{hash(_collect_file_stats(str(directory)))}"
            directories[directory.name].append(directory)
        # The findings of a run depend on whether it and its fit are pruned.
        for artifact_id in warehouse.get_pruned_ids() & stamps.keys():
            stamps[artifact_id] += "pruned"

        request_files = warehouse.request_log.list_files()
        directories[REQUESTS_KEY] = sorted({file.parent for file in request_files})
        stamps[REQUESTS_KEY] = compute_short_digest([ascii(compute_file_stamp(file)) for file in request_files])

        record_files = list_audit_files(warehouse)
        record_directories = {file.parent for file in record_files} | {warehouse.registrations_directory}
        directories[WAREHOUSE_KEY] = [*sorted(record_directories), *list_visible_entries(warehouse.versions_directory)]
        stamps[WAREHOUSE_KEY] = _compute_warehouse_stamp(warehouse, record_files)
        return cls(dict(stamps), dict(directories))

    def compute_content_digest(self, key: str) -> str:
        """Hash the names and the contents of the files of `key` that the gate parses."""
        digest = hashlib.sha256()
        for directory in filter(Path.is_dir, self.directories[key]):
            for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
                if entry.name.endswith(_PARSED_SUFFIXES) and entry.is_file():
                    content = _read_file(entry.path)
                    digest.update(f"{entry.name!a} {len(content)}\n".encode())
                    digest.update(content)
        return digest.hexdigest()


@cache
def compute_code_digest() -> str:
    """Hash the source files, since the version number does not change between releases, and the library versions."""
    packages = [Path(file).parent for file in (__file__, fairad_schemas.__file__, fairad_stats.__file__)]
    files = [file for package in packages for pattern in ("*.py", "*.sql") for file in sorted(package.rglob(pattern))]
    file_hashes = [(file.name, compute_file_sha256(file)) for file in files]
    return compute_short_digest([sys.version, *map(metadata.version, _LIBRARY_NAMES), *file_hashes])


def compute_file_stamp(file: Path) -> str:
    """Return a value that changes when `file` is written, replaced or copied."""
    stat = file.stat()
    return f"{file.parent.name}/{file.name} {stat.st_ino} {stat.st_size} {stat.st_ctime_ns}"


def _compute_warehouse_stamp(warehouse: Warehouse, record_files: Iterable[Path]) -> str:
    history_directories = filter(Path.is_dir, (warehouse.versions_directory, warehouse.registrations_directory))
    inputs = [
        warehouse.read_decisions(),
        warehouse.list_historical_entries(),
        [compute_file_stamp(file) for file in record_files],
        [hash(_collect_file_stats(str(directory))) for directory in history_directories],
    ]
    return compute_text_digest(repr(inputs))


def _read_file(path: str) -> bytes:
    """Return no bytes for a file that cannot be read. The gate reports it."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (pathlib is slow for thousands of tables)
            return file.readall()
    except OSError:
        return b""


def _collect_file_stats(directory: str, ancestors: tuple[tuple[int, int], ...] = ()) -> frozenset[object]:
    """Return the name, inode, size and ctime of each file below `directory`. Follow links, as the gate does.

    A name enters as its checksum, since only the `hash` of numbers is the same in every process.
    """
    # A new hard link to shared weights updates their ctime, and the snapshot reads only their names and sizes.
    is_model_directory = directory.endswith(f"/{MODEL_DIRECTORY_NAME}")
    file_stats: list[object] = []
    descriptor = os.open(directory, os.O_RDONLY)  # avoids resolving the full path for each map
    try:
        directory_stat = os.fstat(descriptor)
        inode = (directory_stat.st_dev, directory_stat.st_ino)
        if inode in ancestors:  # a cycle of links
            return frozenset([inode])
        for entry in os.scandir(descriptor):
            name_checksum = zlib.crc32(entry.name.encode(errors="surrogateescape"))
            if entry.is_dir():
                file_stats.append(
                    (name_checksum, _collect_file_stats(f"{directory}/{entry.name}", (*ancestors, inode)))
                )
            else:
                stat = entry.stat(follow_symlinks=entry.is_file())
                ctime = 0 if is_model_directory else stat.st_ctime_ns
                file_stats.append((name_checksum, stat.st_ino, stat.st_size, ctime))
    finally:
        os.close(descriptor)
    return frozenset(file_stats)
