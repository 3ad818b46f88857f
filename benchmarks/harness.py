"""Dataset paths, measurement of processes and calls, and output formatting for the benchmarks."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

DATA_DIRECTORY = Path(os.environ.get("FAIRAD_TEST_DATA", Path(__file__).parents[2] / "shared/data")).absolute()
BOTTLE_DIRECTORY = DATA_DIRECTORY / "mvtec/bottle"
FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    peak_gigabytes: float
    """The peak resident memory of the process and its descendants combined."""
    output: str
    exit_code: int

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.peak_gigabytes:.2f} GB"


def measure_python(*arguments, check=True, directory=None, environment=None):
    """Run Python with `arguments` in a subprocess. With `check`, exit if its exit code is nonzero."""
    with tempfile.TemporaryFile("w+") as output_file:
        start_time = time.perf_counter()
        start_cpu_seconds = _get_child_cpu_seconds()
        peak_bytes = 0
        cpu_seconds_by_pid = {}
        process = psutil.Popen(
            [sys.executable, *map(str, arguments)],
            stdout=output_file,
            stderr=subprocess.STDOUT,
            cwd=directory,
            env=os.environ | (environment or {}),
        )
        while True:
            with suppress(psutil.Error):
                process_tree = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
                cpu_seconds_by_pid |= {member.pid: sum(member.cpu_times()[:2]) for member in process_tree}
            poll_interval = 0.01 if time.perf_counter() - start_time < 2 else 0.1
            with suppress(psutil.TimeoutExpired):
                exit_code = process.wait(poll_interval)
                break
        seconds = time.perf_counter() - start_time
        output_file.seek(0)
        output = output_file.read()
    if check and exit_code:
        raise SystemExit(f"{arguments} exited with code {exit_code}:\n{output}")
    # The operating system's total omits a worker that its parent did not wait for.
    cpu_seconds = max(_get_child_cpu_seconds() - start_cpu_seconds, sum(cpu_seconds_by_pid.values()))
    return Measurement(seconds, cpu_seconds, peak_bytes / 1e9, output, exit_code)


def measure_cli(*arguments, check=True):
    return measure_python("-m", "fairad_cli", *arguments, check=check)


def measure_cli_best_of_three(*arguments):
    return min((measure_cli(*arguments) for _ in range(3)), key=lambda measurement: measurement.seconds)


def time_call(function, repeat_count=1):
    """Return the minimum duration of `repeat_count` calls in seconds, and the result of the last call."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
    return min(durations), result


def print_result(label, value):
    print(f"{label:<62} {value}", flush=True)


def print_speedup(label, seconds, baseline_seconds, baseline_name):
    speedup = baseline_seconds / seconds
    print_result(label, f"{seconds:.3g} s against {baseline_seconds:.4g} s for {baseline_name}: {speedup:.1f}×")


@contextmanager
def create_temporary_directory():
    with tempfile.TemporaryDirectory(prefix="fairad-benchmark-") as directory:
        yield Path(directory)


@contextmanager
def open_embedding_cache(model_label):
    """Cache a model's patch embeddings. `$FAIRAD_BENCHMARK_CACHE` keeps them for later blocks and processes."""
    from fairad.embeddings.patch_cache import use_embedding_cache

    with create_temporary_directory() as temporary_directory:
        root = Path(os.environ.get("FAIRAD_BENCHMARK_CACHE", temporary_directory))
        with use_embedding_cache(root / model_label):
            yield


def create_parent_directory(file):
    """Create the parent directory of `file` if it is missing, and return `file`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def run_subcommand(subcommands):
    """Call the function that the first command-line argument selects, with the remaining arguments."""
    name = sys.argv[1] if len(sys.argv) > 1 else None
    if name not in subcommands:
        raise SystemExit(f"The subcommand must be one of {', '.join(subcommands)}, got {name!r}.")
    subcommands[name](*sys.argv[2:])


def _get_child_cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system
