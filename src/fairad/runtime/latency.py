"""The procedure of every latency measurement, and the description of the machine that it ran on."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from statistics import median

from fairad.runtime.threads import get_cpu_count
from fairad_schemas.profiles import Latency, Machine

_SAMPLE_SIZE = 4
_MAX_PASS_COUNT = 5
_MIN_TOTAL_SECONDS = 0.4
_MAX_NOISE_FACTOR = 3
"""A latency above this multiple of the limit is not attributed to other processes."""


def select_latency_sample[T](items: Sequence[T]) -> list[T]:
    """Return a few evenly spaced items, including the first and the last."""
    indices = {step * (len(items) - 1) // (_SAMPLE_SIZE - 1) for step in range(_SAMPLE_SIZE)}
    return [items[index] for index in sorted(indices)]


def measure_latency(
    run_pass: Callable[[], list[float]], machine: Machine, limit_ms: float | None = None, is_repeated: bool = True
) -> Latency:
    """Return the median over the images of each image's fastest pass, since other processes can only add time.

    Args:
        run_pass: Scores each image of a sample alone, with a model that is warmed up. Returns the durations in seconds.
        machine: Where `run_pass` runs.
        limit_ms: A result slightly above this is measured again, however long a pass takes.
        is_repeated: Whether there may be more than one pass.
    """
    passes = []
    while True:
        passes.append(run_pass())
        latency = summarize_durations([min(durations) for durations in zip(*passes, strict=True)], machine)
        is_quick = sum(map(sum, passes)) < _MIN_TOTAL_SECONDS
        is_near_miss = limit_ms is not None and limit_ms < latency.milliseconds < _MAX_NOISE_FACTOR * limit_ms
        if not is_repeated or len(passes) == _MAX_PASS_COUNT or not (is_quick or is_near_miss):
            return latency


def summarize_durations(seconds_per_image: Sequence[float], machine: Machine) -> Latency:
    return Latency(milliseconds=1000 * median(seconds_per_image), machine=machine)


def describe_machine(device: str) -> Machine:
    """Return the machine as a detector's worker sees it."""
    thread_count = get_cpu_count()
    requested_count = os.environ.get("OMP_NUM_THREADS", "")
    if requested_count.isdecimal() and int(requested_count):
        thread_count = min(thread_count, int(requested_count))
    return Machine(processor=read_processor_name(), thread_count=thread_count, device=device)


@cache
def read_processor_name() -> str:
    name = ""
    cpuinfo_file = Path("/proc/cpuinfo")
    if cpuinfo_file.exists():
        match = re.search(r"^model name\s*:(.*)", cpuinfo_file.read_text(errors="replace"), re.MULTILINE)
        name = match[1] if match else ""
    elif sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        name = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return " ".join(name.split()) or platform.machine()
