"""Thread pools for work that releases the GIL: reading, hashing and decoding files."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from fairad.runtime import progress
from fairad.runtime.cgroups import read_cpu_limit
from fairad_schemas.errors import InputError, raise_if_errors

_MAX_THREAD_COUNT = 16


def get_cpu_count() -> int:
    """Return the number of cores that the CPU affinity and the CPU quota allow."""
    core_count = os.process_cpu_count() or 1
    return min(core_count, read_cpu_limit() or core_count)


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T], task: str | None = None) -> list[R]:
    """Return the results in the order of `items`. With `task`, show a progress bar of that name."""
    if len(items) <= 1 and not task:
        return [function(item) for item in items]
    executor = ThreadPoolExecutor(min(get_cpu_count(), _MAX_THREAD_COUNT))
    try:
        results = executor.map(function, items)
        return list(progress.track_progress(results, task, len(items)) if task else results)
    finally:
        executor.shutdown(cancel_futures=True)


def map_collecting_errors[T, R](
    function: Callable[[T], R], items: Sequence[T], task: str | None = None
) -> tuple[list[R], list[InputError]]:
    """Like `map_in_threads`, but return each `InputError` instead of raising it, so that all can be reported."""

    def call_or_capture(item: T) -> R | InputError:
        try:
            return function(item)
        except InputError as error:
            return error

    results = map_in_threads(call_or_capture, items, task)
    errors = [result for result in results if isinstance(result, InputError)]
    return [result for result in results if not isinstance(result, InputError)], errors


def map_or_raise[T, R](function: Callable[[T], R], items: Sequence[T], task: str | None, subject: str) -> list[R]:
    """Like `map_in_threads`, but raise one `InputError` about `subject` for all items that failed."""
    results, errors = map_collecting_errors(function, items, task)
    raise_if_errors(subject, errors)
    return results
