"""Repeat a run whose user code executed or read files that static analysis missed.

The worker detects such files, and the run is repeated with their hashes in its identity. The cache of their paths
saves later commands the first attempt.
"""

import shutil
from collections.abc import Callable
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fairad.provenance.user_code import DiscoveredFiles, UnhashedFilesError
from fairad.runtime.results import Outcome
from fairad_schemas.digests import compute_short_digest
from fairad_schemas.errors import create_corrupt_cache_error
from fairad_warehouse.files import write_text_atomically
from fairad_warehouse.store import Warehouse

_MAX_ATTEMPTS = 5
_FILES_ADAPTER = TypeAdapter(DiscoveredFiles)


def execute_with_discovered_files(
    warehouse: Warehouse, model_key: object, fit_key: object, attempt_run: Callable[[DiscoveredFiles], Outcome]
) -> Outcome:
    """Call `attempt_run` until its identity covers all the files that it uses.

    Args:
        warehouse: Contains the cache.
        model_key: Identifies the model and the location of its code. Its files are the first guess for a new fit.
        fit_key: Identifies the fit apart from these files. It keeps its own list, so that it stays a cache hit when
            another seed reads more files.
        attempt_run: Executes the run with the given files in its identity.
    """
    model_cache_file = _get_cache_file(warehouse, model_key)
    fit_cache_file = _get_cache_file(warehouse, [model_key, fit_key])
    files = _read_cache(fit_cache_file if fit_cache_file.exists() else model_cache_file)
    for _ in range(_MAX_ATTEMPTS):
        outcome = attempt_run(files)
        if not isinstance(outcome.error, UnhashedFilesError):
            break
        files = files.merge(outcome.error.files)
        _write_cache(model_cache_file, _read_cache(model_cache_file).merge(files))
        for artifact_id in filter(None, (outcome.identity.fit_id, outcome.run_id)):
            with warehouse.create_lock(artifact_id):
                shutil.rmtree(warehouse.staging_directory / artifact_id, ignore_errors=True)
    if outcome.published and (files.code or files.data):
        _write_cache(fit_cache_file, files)
    return outcome


def _get_cache_file(warehouse: Warehouse, key: object) -> Path:
    """A relative path denotes another file in each working directory."""
    return warehouse.cache_directory / "imports" / f"{compute_short_digest([key, ascii(Path.cwd())])}.json"


def _read_cache(cache_file: Path) -> DiscoveredFiles:
    try:
        return _FILES_ADAPTER.validate_json(cache_file.read_bytes()) if cache_file.exists() else DiscoveredFiles()
    except ValidationError as error:
        raise create_corrupt_cache_error(cache_file) from error


def _write_cache(cache_file: Path, files: DiscoveredFiles) -> None:
    write_text_atomically(cache_file, _FILES_ADAPTER.dump_json(files).decode())
