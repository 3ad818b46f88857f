"""Hash the files and directories that settings refer to, such as weights, so that their contents identify a fit."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from fairad_schemas.digests import compute_text_digest, to_canonical_json
from fairad_schemas.errors import InputError
from fairad_warehouse.files import compute_file_sha256
from fairad_warehouse.store import is_warehouse

_MAX_FILE_COUNT = 200_000
_IGNORED_DIRECTORY_NAMES = ("__pycache__", ".git", ".venv")


def hash_referenced_files(settings: Any) -> dict[str, str]:
    """Map each string in `settings` that is an existing path to its content hash. Search nested dicts and lists."""
    if isinstance(settings, dict | list):
        hashes: dict[str, str] = {}
        for value in settings.values() if isinstance(settings, dict) else settings:
            hashes |= hash_referenced_files(value)
        return hashes
    if not isinstance(settings, str) or not settings.strip("/\\"):  # a lone slash is a separator, not the root
        return {}
    path = os.path.expanduser(settings)  # noqa: PTH111 (pathlib raises for a string that is not a valid path)
    if os.path.isfile(path):  # noqa: PTH113
        return {settings: compute_file_sha256(Path(path))}
    if os.path.isdir(path):  # noqa: PTH112
        return {settings: _compute_directory_sha256(Path(path))}
    return {}


def _compute_directory_sha256(directory: Path) -> str:
    files = list(islice(_iter_files(directory), _MAX_FILE_COUNT + 1))
    if len(files) > _MAX_FILE_COUNT:
        raise InputError(
            f"A setting refers to the directory {directory}, which has more than {_MAX_FILE_COUNT:,} files to hash "
            "for the fit's id. Use a directory that contains only what the detector reads."
        )
    file_hashes = {ascii(str(file.relative_to(directory))): compute_file_sha256(file) for file in files}
    return compute_text_digest(to_canonical_json(file_hashes))


def _iter_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follow symbolic links, but skip cycles and warehouses."""
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors or is_warehouse(directory):
        return
    for entry in directory.iterdir():
        if entry.is_file():
            yield entry
        elif entry.is_dir() and entry.name not in _IGNORED_DIRECTORY_NAMES:
            yield from _iter_files(entry, (*ancestors, resolved_directory))
