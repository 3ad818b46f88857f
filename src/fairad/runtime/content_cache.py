"""Small results that depend only on a file's content, cached by its hash so that a repeated command skips the work."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fairad_schemas.digests import compute_short_digest
from fairad_schemas.errors import create_corrupt_cache_error
from fairad_warehouse.files import write_text_atomically

_FILE_NAME = "contents.json"

_results: dict[str, str] = {}


class _CacheFile(BaseModel):
    code_digest: str
    results: dict[str, str]


def get_or_compute(namespace: str, content: bytes, compute_result: Callable[[], str]) -> str:
    """Return `compute_result()`, or its earlier result. An exception is not cached.

    Args:
        namespace: Identifies the computation, and each of its inputs other than `content` and fairad's code.
        content: The bytes that the result is computed from.
        compute_result: Computes the result.
    """
    key = f"{namespace} {hashlib.sha256(content).hexdigest()}"
    if key not in _results:
        _results[key] = compute_result()
    return _results[key]


@contextmanager
def use_content_cache(cache_directory: Path) -> Iterator[None]:
    """Load the results that the same code stored in `cache_directory`, and store new ones if the block succeeds."""
    file = cache_directory / _FILE_NAME
    stored_results = _read_results(file)
    _results.update(stored_results)
    yield
    results = _results.copy()
    if results != stored_results:
        write_text_atomically(file, _CacheFile(code_digest=_compute_code_digest(), results=results).model_dump_json())


def _read_results(file: Path) -> dict[str, str]:
    code_digest = _compute_code_digest()
    try:
        stored = _CacheFile.model_validate_json(file.read_bytes())
    except FileNotFoundError:
        return {}
    except ValidationError as error:
        raise create_corrupt_cache_error(file) from error
    return stored.results if stored.code_digest == code_digest else {}


@cache
def _compute_code_digest() -> str:
    """Hash the raw source files, since their syntax digests are among the cached results."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return compute_short_digest([sys.version, *(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)])
