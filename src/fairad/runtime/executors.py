"""The `Executor` that runs jobs: sequentially, in parallel threads, or on a Dask cluster."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from fairad_schemas.errors import InputError

_CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def open_executor(job_count: int, cluster: str | None) -> Iterator[Executor]:
    if job_count < 1:
        raise InputError(f"--jobs must be at least 1, got {job_count}.")
    if cluster:
        if job_count > 1:
            raise InputError(f"--jobs={job_count} cannot be combined with --cluster.")
        with _create_dask_client(cluster) as client:
            yield client.get_executor(pure=False)
        return
    # Threads suffice, since each only waits for its worker processes.
    executor = ThreadPoolExecutor(job_count) if job_count > 1 else _SerialExecutor()
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)


class _SerialExecutor(Executor):
    """Executes each call when its result is requested, in the calling thread, which receives Ctrl-C."""

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return _LazyFuture(partial(fn, *args, **kwargs))


class _LazyFuture[T](Future[T]):
    def __init__(self, compute_result: Callable[[], T]) -> None:
        super().__init__()
        self._compute_result = compute_result

    def result(self, timeout: float | None = None) -> T:
        if not self.done():
            self.set_result(self._compute_result())
        return super().result(timeout)


def _create_dask_client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("--cluster needs Dask: pip install distributed") from error
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"--cluster: cannot reach a Dask scheduler at {address}: {error}") from error
