"""Killed processes, failed writes, and concurrent use of one warehouse."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import psutil
import pytest

import fairad
from helpers import (
    SUBPROCESS_ENVIRONMENT,
    build_cli_command,
    copy_with_hard_links,
    read_stored_rows,
    run_cli,
    wait_until,
)
from toy_detectors import Interruptible, MeanImage, PartialSave

pytestmark = pytest.mark.subprocess_workers


def read_scores(result, run_index=0):
    return [row["score"] for row in read_stored_rows(result, "scores", run_index)]


def read_call_log():
    """Return the method name and the process id of each call that `Interruptible` has logged."""
    log_file = Path("log")
    return [line.split() for line in log_file.read_text().splitlines()] if log_file.exists() else []


def count_calls(method_name):
    return sum(name == method_name for name, _ in read_call_log())


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_process(arguments, stderr=subprocess.PIPE, **options):
    return subprocess.Popen(arguments, env=os.environ | SUBPROCESS_ENVIRONMENT, stderr=stderr, text=True, **options)


@pytest.fixture
def warehouse(image_only_result, tmp_path):
    return copy_with_hard_links(image_only_result.warehouse, tmp_path / "fairad-results")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method_name", "signal_number", "extra_arguments"),
    [("fit", signal.SIGKILL, []), ("load", signal.SIGKILL, []), ("load", signal.SIGINT, ["--jobs", "2"])],
)
def test_killed_run_publishes_nothing_and_resumes(
    warehouse, image_only_result, washer_dataset, method_name, signal_number, extra_arguments
):
    Path(f"wait-in-{method_name}").touch()
    arguments = ["run", washer_dataset, "--model", "toy_detectors:Interruptible", "--image-only", *extra_arguments]
    process = start_process(
        build_cli_command(*arguments),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore SIGINT
    )
    wait_until(lambda: count_calls(method_name))
    process.send_signal(signal_number)
    _, stderr = process.communicate(timeout=60)
    assert "Traceback" not in stderr
    _, worker_pid = read_call_log()[-1]
    wait_until(lambda: has_exited(int(worker_pid)))
    assert [directory.name for directory in warehouse.glob("fair-eval*/*")] == image_only_result.run_ids

    Path(f"wait-in-{method_name}").unlink()
    resumed = fairad.run(washer_dataset, models="toy_detectors:Interruptible", image_only=True)
    assert resumed.ok
    assert read_scores(resumed) == read_scores(image_only_result)
    assert count_calls("fit") == (2 if method_name == "fit" else 1)
    assert not list(warehouse.glob("cache/scratch/*"))
    assert not list(warehouse.glob("staging/*/draft"))


def test_killed_worker_is_reported_and_other_runs_continue(warehouse, washer_dataset):
    Path("die-in-fit").touch()
    result = fairad.run(washer_dataset, models=[Interruptible(), MeanImage(blur=1)], image_only=True)
    assert [outcome.status for outcome in result.outcomes] == ["failed", "ran"]
    assert "Interruptible" in result.outcomes[0].detail
    assert "SIGKILL" in result.outcomes[0].detail
    assert not result.ok
    assert result.verdict.passed


@pytest.mark.slow
@pytest.mark.parametrize("max_file_size", [20_000, 200_000], ids=["while decoding", "while rewriting the database"])
def test_failed_write_preserves_stored_results(warehouse, washer_dataset, max_file_size):
    arguments = ("run", washer_dataset, "--model", "toy_detectors:MeanImage", "--image-only")
    database_bytes = (warehouse / "warehouse.duckdb").read_bytes()
    process = run_cli(
        *arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
    )
    assert process.returncode == 1
    assert "Error: " in process.stderr
    assert "bug" not in process.stderr
    assert (warehouse / "warehouse.duckdb").read_bytes() == database_bytes
    assert fairad.run(washer_dataset, models="toy_detectors:MeanImage", image_only=True).ok
    assert len(fairad.sql("FROM summary WHERE accepted")) == 2


@pytest.mark.slow
def test_processes_share_warehouse_while_database_is_open(image_only_result, washer_dataset, tmp_path):
    database_file = tmp_path / "fairad-results/warehouse.duckdb"
    shutil.copytree(image_only_result.warehouse, database_file.parent)
    arguments = ("run", washer_dataset, "--model", "toy_detectors:MeanImage", "--image-only", "--seed", "1", "--seed")
    with duckdb.connect(database_file) as connection:
        processes = [start_process(build_cli_command(*arguments, seed), stdout=subprocess.DEVNULL) for seed in (2, 3)]
        assert [(process.communicate()[1], process.returncode) for process in processes] == [("", 0)] * 2
        assert connection.sql("SELECT seed FROM summary").fetchall() == [(42,)]
    with duckdb.connect(database_file) as connection:
        accepted_seeds = connection.sql("SELECT seed FROM summary WHERE accepted ORDER BY seed").fetchall()
    assert accepted_seeds == [(1,), (2,), (3,), (42,)]


@pytest.mark.slow
def test_cluster_matches_local_results_and_retries_killed_worker(washer_dataset):
    options = {"models": Interruptible(), "seeds": [1, 2, 3], "image_only": True}
    scheduler_file = Path("scheduler.json")
    dask_options = ["--host", "127.0.0.1", "--scheduler-file", scheduler_file]
    dask_options += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    scheduler_command = [sys.executable, "-m", "distributed.cli.dask_scheduler", *dask_options, "--port", "0"]
    worker_command = [sys.executable, "-m", "distributed.cli.dask_worker", *dask_options, "--nthreads=1", "--no-nanny"]
    processes = [
        start_process(command, stderr=subprocess.DEVNULL)
        for command in (scheduler_command, worker_command, worker_command)
    ]
    try:
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        address = json.loads(scheduler_file.read_text())["address"]
        Path("wait-in-load").touch()
        with ThreadPoolExecutor() as executor:
            future = executor.submit(fairad.run, washer_dataset, cluster=address, warehouse="clustered", **options)
            wait_until(lambda: future.done() or count_calls("load") == 2)
            processes[1].kill()
            Path("wait-in-load").unlink()
            cluster_result = future.result(timeout=120)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert cluster_result.ok, cluster_result.outcomes
    local_result = fairad.run(washer_dataset, jobs=2, **options)
    assert local_result.run_ids == cluster_result.run_ids
    for run_index in range(3):
        assert read_scores(local_result, run_index) == read_scores(cluster_result, run_index)


@pytest.mark.slow
def test_resume_removes_partial_checkpoint(washer_dataset):
    Path("die-in-save").touch()
    assert not fairad.run(washer_dataset, models=PartialSave(), image_only=True).ok
    Path("die-in-save").unlink()
    assert fairad.run(washer_dataset, models=PartialSave(), image_only=True).ok
    assert fairad.validate().passed
