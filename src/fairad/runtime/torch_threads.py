"""Run independent torch tasks in parallel threads.

For many small operations, this uses the cores better than torch's intra-op parallelism does.
"""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from itertools import chain, islice

import torch

_MAX_THREAD_COUNT = 8
"""More threads would contend for the GIL, so beyond this each thread gets several cores."""
_THREAD_NAME_PREFIX = "torch-task"


def get_parallel_task_count(device: torch.device) -> int:
    is_nested_call = threading.current_thread().name.startswith(_THREAD_NAME_PREFIX)
    if device.type != "cpu" or is_nested_call:
        return 1
    return math.gcd(torch.get_num_threads(), _MAX_THREAD_COUNT)


def map_in_torch_threads[T, R](function: Callable[[T], R], items: Iterable[T], device: torch.device) -> Iterator[R]:
    """Yield the results in order, with a bounded lookahead. A single item is processed on all cores."""
    thread_count = get_parallel_task_count(device)
    remaining_items = iter(items)
    first_items = list(islice(remaining_items, 2))
    all_items = chain(first_items, remaining_items)
    if thread_count == 1 or len(first_items) < 2:
        yield from map(function, all_items)
        return
    executor = _get_executor(thread_count, torch.get_num_threads(), os.getpid())
    context = copy_context()
    yield from executor.map(lambda item: context.copy().run(function, item), all_items, buffersize=2 * thread_count)


@cache
def _get_executor(thread_count: int, core_count: int, _process_id: int) -> ThreadPoolExecutor:
    """The process id is part of the cache key, since threads do not survive a fork."""
    executor = ThreadPoolExecutor(thread_count, _THREAD_NAME_PREFIX)
    barrier = threading.Barrier(thread_count)

    def configure_thread(_: int) -> None:
        torch.get_num_threads()  # otherwise the thread's first operation resets the count to torch's default
        torch.set_num_threads(core_count // thread_count)
        barrier.wait()

    list(executor.map(configure_thread, range(thread_count)))
    torch.set_num_threads(core_count)  # the default for other threads
    return executor
