"""Utilities that several test files share."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

TEST_DATA_DIRECTORY = Path(os.environ.get("FAIRAD_TEST_DATA", Path(__file__).parents[2] / "shared/data")).absolute()
SUBPROCESS_ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
}
SMALL_BASELINE_SETTINGS = {
    "patchcore.input_size": 64,
    "cae": {"input_size": 32, "steps": 60, "width": 8, "blur_sigma": 1},
}


def require_real_data(name):
    if not (TEST_DATA_DIRECTORY / name).exists():
        pytest.skip(f"{name} is not under FAIRAD_TEST_DATA ({TEST_DATA_DIRECTORY})")
    return TEST_DATA_DIRECTORY / name


def build_cli_command(*arguments):
    return [sys.executable, "-m", "fairad_cli", *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(
        build_cli_command(*arguments),
        capture_output=True,
        text=True,
        env=os.environ | SUBPROCESS_ENVIRONMENT,
        **options,
    )


def copy_with_hard_links(directory, destination):
    """Copy a directory cheaply. Its files are shared with the original: replace them, never write into them."""
    return Path(
        shutil.copytree(
            directory, destination, copy_function=os.link, ignore=shutil.ignore_patterns("staging", "cache")
        )
    )


def save_image(file, pixels, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(np.asarray(pixels))
    image.save(file, **options)
    return file


def find_run_directory(warehouse, run_id):
    (directory,) = Path(warehouse).glob(f"*-v1*/{run_id}")
    return directory


def get_fit_directory(result, run_index=0):
    return result.warehouse / "fits" / result.summary["fit_id"][run_index].as_py()


def read_stored_rows(result, table, run_index=0):
    """Return the rows of a table of the run, or else of its fit."""
    file = find_run_directory(result.warehouse, result.run_ids[run_index]) / f"{table}.parquet"
    return pq.read_table(file if file.exists() else get_fit_directory(result, run_index) / file.name).to_pylist()


def merge_into_warehouse(result, warehouse):
    """Add a result's fits and runs to another warehouse."""
    for directory in (*result.warehouse.glob("*-v1*/*"), *result.warehouse.glob("fits/*")):
        copy_with_hard_links(directory, warehouse / directory.relative_to(result.warehouse))


def get_check_ids(verdict, status):
    return {row["check_id"] for row in verdict.with_status(status)}


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
