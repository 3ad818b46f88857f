"""Kill PatchCore runs at random times, and check that no data is lost and that each run resumes to the same results.

    python benchmarks/kills.py [KILLS]

Imports dominate a small run, so each trial waits for a random stage, from decoding to updating the database, and then
for a random delay. Every fifth trial kills the worker instead of the main process.
"""

import json
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import fairad
from fairad.data.synthetic import generate_synthetic_category
from fairad_warehouse.files import compute_directory_sha256, list_files_recursively, read_parquet
from harness import create_temporary_directory, measure_cli, print_result

_FIT_STAGE_COUNT = 3
_PUBLISHED_STAGE_COUNT = 7  # the six journaled stages, and publication
_WORKER_EXIT_TIMEOUT_SECONDS = 10
_PROTOCOL_DIRECTORY = "fair-eval-v1"
_RESULT_TABLES = ("scores", "metrics", "thresholds", "map_refs", "pixel_scores", "resamples")


@dataclass(frozen=True)
class Scenario:
    dataset: Path
    initial_warehouse: Path
    """Each trial starts from a copy of this warehouse, which contains only `existing_run_id`."""
    existing_run_id: str
    reference_warehouse: Path
    """Contains the uninterrupted run `run_id`."""
    run_id: str
    fit_id: str


def create_scenario(directory):
    dataset = generate_synthetic_category(
        directory / "washer", train_count=40, normal_test_count=10, count_per_defect_type=4, image_size=128
    )
    initial_warehouse = directory / "initial"
    reference_warehouse = directory / "reference"
    run_patchcore = partial(fairad.run, dataset, models="patchcore", settings=["input_size=128"])
    (existing_run_id,) = run_patchcore(seeds=1, warehouse=initial_warehouse).run_ids
    (summary,) = run_patchcore(warehouse=reference_warehouse).summary.to_pylist()
    return Scenario(
        dataset, initial_warehouse, existing_run_id, reference_warehouse, summary["run_id"], summary["fit_id"]
    )


def count_completed_stages(scenario, warehouse):
    if (warehouse / _PROTOCOL_DIRECTORY / scenario.run_id).exists():
        return _PUBLISHED_STAGE_COUNT
    if (warehouse / "fits" / scenario.fit_id).exists():
        fit_stage_count = _FIT_STAGE_COUNT
    else:
        fit_stage_count = count_journal_entries(warehouse, scenario.fit_id)
    return fit_stage_count + count_journal_entries(warehouse, scenario.run_id)


def count_journal_entries(warehouse, artifact_id):
    try:
        return len(json.loads((warehouse / "staging" / artifact_id / "journal.json").read_text()))
    except FileNotFoundError:
        return 0


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_random_stage(process, count_stages, rng):
    target_stage = rng.integers(_PUBLISHED_STAGE_COUNT + 1)
    while count_stages() < target_stage:
        assert process.poll() is None or count_stages() >= target_stage, f"the run exited before stage {target_stage}"
        time.sleep(0.002)
    if target_stage:
        time.sleep(rng.uniform(0, 0.05) * rng.choice([1, 1, 6]))
    else:
        time.sleep(rng.uniform(0, 2))


def wait_for_exit(workers):
    deadline = time.monotonic() + _WORKER_EXIT_TIMEOUT_SECONDS
    while any(map(is_running, workers)):
        assert time.monotonic() < deadline, f"a worker is still running after {_WORKER_EXIT_TIMEOUT_SECONDS} s"
        time.sleep(0.01)


def assert_matches_reference(scenario, warehouse):
    actual_directory = warehouse / _PROTOCOL_DIRECTORY / scenario.run_id
    expected_directory = scenario.reference_warehouse / _PROTOCOL_DIRECTORY / scenario.run_id
    assert list_files_recursively(actual_directory) == list_files_recursively(expected_directory)
    for table_name in _RESULT_TABLES:
        filename = f"{table_name}.parquet"
        assert read_parquet(actual_directory / filename) == read_parquet(expected_directory / filename), filename
    existing_run_path = Path(_PROTOCOL_DIRECTORY, scenario.existing_run_id)
    expected_sha256 = compute_directory_sha256(scenario.initial_warehouse / existing_run_path)
    assert compute_directory_sha256(warehouse / existing_run_path) == expected_sha256


def run_trial(scenario, trial_index):
    """Kill and resume one run, and return the number of stages that it had completed when it was killed."""
    warehouse = scenario.initial_warehouse.with_name(f"trial {trial_index}")
    shutil.copytree(scenario.initial_warehouse, warehouse)
    arguments = ["run", scenario.dataset, "--model", "patchcore", "--set", "input_size=128", "--warehouse", warehouse]
    process = psutil.Popen(
        [sys.executable, "-m", "fairad_cli", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    count_stages = partial(count_completed_stages, scenario, warehouse)
    wait_for_random_stage(process, count_stages, np.random.default_rng(trial_index))
    workers = process.children(recursive=True)
    target_process = workers[0] if trial_index % 5 == 4 and workers else process
    target_process.kill()
    process.wait()
    completed_stage_count = count_stages()
    wait_for_exit(workers)

    assert fairad.validate(warehouse=warehouse).passed
    measure_cli(*arguments)
    assert_matches_reference(scenario, warehouse)
    shutil.rmtree(warehouse)
    return completed_stage_count


def main(kill_count=50):
    with create_temporary_directory() as directory, ThreadPoolExecutor(2) as pool:
        scenario = create_scenario(directory)
        histogram = Counter(pool.map(partial(run_trial, scenario), range(int(kill_count))))
    print_result("killed runs that resumed to identical results", f"{histogram.total()} of {kill_count}")
    print_result(f"  by completed stages ({_PUBLISHED_STAGE_COUNT}: published)", dict(sorted(histogram.items())))


if __name__ == "__main__":
    main(*sys.argv[1:])
