"""Progress bars on stderr, shown only on a terminal. A worker sends its progress to its parent instead."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

ProgressListener = Callable[[str, int, int], None]
"""Receives a task's name, its completed count and its total count."""

_BAR_FORMAT = "{desc} {percentage:3.0f}% {bar:24} {n_fmt}/{total_fmt}, {remaining} left"
_MESSAGE_TOTAL = -1
"""A total count that marks the task's name as a message."""

_bars_by_thread: dict[int, tuple[str, tqdm]] = {}
_label_prefix: ContextVar[str] = ContextVar("label_prefix", default="")


class ProgressBar(tqdm):  # type: ignore[misc]
    """Has a lock of its own, since tqdm's starts multiprocessing's resource tracker, which is a second Python."""


ProgressBar.set_lock(threading.RLock())


def _format_label(task: str) -> str:
    return "".join(filter(str.isprintable, _label_prefix.get() + task))


def _draw_bar(task: str, completed_count: int, total_count: int) -> None:
    if total_count == _MESSAGE_TOTAL:
        ProgressBar.write(_format_label(task), sys.stderr)
        return
    thread_id = threading.get_ident()
    current_task, bar = _bars_by_thread.get(thread_id, (None, None))
    if bar is None or current_task != task:
        clear_bar()
        bar = ProgressBar(
            desc=_format_label(task), total=total_count, leave=False, disable=None, bar_format=_BAR_FORMAT
        )
        _bars_by_thread[thread_id] = (task, bar)
    bar.update(completed_count - bar.n)
    if completed_count >= total_count:
        clear_bar()


_listener: ProgressListener = _draw_bar


def set_listener(listener: ProgressListener) -> None:
    global _listener
    _listener = listener


@contextmanager
def use_label_prefix(prefix: str) -> Iterator[None]:
    """Start the label of each bar in this block with `prefix`."""
    token = _label_prefix.set(f"{prefix}: ")
    try:
        yield
    finally:
        _label_prefix.reset(token)


def report_progress(task: str, completed_count: int, total_count: int) -> None:
    _listener(task, completed_count, total_count)


def print_message(text: str) -> None:
    """Print a permanent line to stderr, even if that is not a terminal."""
    _listener(text, 0, _MESSAGE_TOTAL)


def clear_bar() -> None:
    """Remove this thread's bar from the terminal."""
    _, bar = _bars_by_thread.pop(threading.get_ident(), (None, None))
    if bar is not None:
        bar.close()


def track_progress[T](items: Iterable[T], task: str, total: int) -> Iterator[T]:
    report_progress(task, 0, total)
    try:
        for completed_count, item in enumerate(items, start=1):
            yield item
            report_progress(task, completed_count, total)
    finally:
        clear_bar()
