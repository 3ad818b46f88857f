"""Time PatchCore on a category of MVTec AD, from process start to published run, against stock anomalib.

    python benchmarks/main_job.py [CATEGORY] [STEPS] [VARIANT...]

anomalib's coreset time is extrapolated from STEPS steps (default 300); 0 runs all steps. The variants are `python`,
`seeds`, `busy` (with two competing processes) and `float` (with int8 disabled); the default is all of them.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import fairad
from fairad.runtime.hub import resolve_backbone_weights
from harness import (
    BOTTLE_DIRECTORY,
    create_temporary_directory,
    measure_cli,
    measure_python,
    print_result,
    print_speedup,
)

_PYTHON_API_SCRIPT = "import sys, fairad; assert fairad.run(sys.argv[1], models='patchcore', warehouse=sys.argv[2]).ok"


def measure_run(category, warehouse, *options):
    return measure_cli("run", category, "--model", "patchcore", "--warehouse", warehouse, *options)


def measure_run_under_load(category, warehouse):
    busy_processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        return measure_run(category, warehouse)
    finally:
        for process in busy_processes:
            process.kill()
            process.wait()


def benchmark_anomalib(category, split_directory, warehouse, step_count):
    """Return anomalib's duration in seconds, and print its metrics next to those of the run in `warehouse`."""
    fairad.split(category, out=split_directory)
    (fit_directory,) = warehouse.glob("fits/*")
    (fit_list_file,) = split_directory.glob("*/fit.txt")
    script = Path(__file__).with_name("stock_anomalib.py")
    measurement = measure_python(script, fit_list_file.parent, category, fit_directory, step_count)
    result = json.loads(next(line for line in measurement.output.splitlines() if line.startswith("{")))
    print_result("  anomalib's memory", f"{measurement.peak_gigabytes:.2f} GB")
    print_result("  anomalib's coreset rows that fairad also selects", f"{result['coreset_overlap']:.1%}")
    (summary,) = fairad.sql("FROM summary", warehouse=warehouse).to_pylist()
    for name, value in result["metrics"].items():
        print_result(f"  {name}", f"{summary[name]:.5f} against {value:.5f}")
    return measurement.seconds + result["remaining_seconds"]


def main(category=BOTTLE_DIRECTORY, step_count=300, *variants):
    variants = variants or ("python", "seeds", "busy", "float")
    resolve_backbone_weights("resnet18", None)  # keeps a download out of the timings
    with create_temporary_directory() as directory:
        warehouses = [directory / f"trial {index}" for index in range(3)]
        measurements = [measure_run(category, warehouse) for warehouse in warehouses]
        median = sorted(measurements, key=lambda measurement: measurement.seconds)[1]
        print_result(f"PatchCore on {Path(category).name}, CLI (median of 3)", median)
        stages = fairad.sql("FROM stages ORDER BY position", warehouse=warehouses[0]).to_pylist()
        print_result("  stages", ", ".join(f"{row['stage']} {row['seconds']:.1f} s" for row in stages))

        baseline_seconds = benchmark_anomalib(category, directory / "splits", warehouses[0], step_count)
        baseline_name = "stock anomalib"
        if int(step_count):
            baseline_name += f" (coreset extrapolated from {step_count} steps)"
        print_speedup("main job", median.seconds, baseline_seconds, baseline_name)

        if "python" in variants:
            print_result("Python API", measure_python("-c", _PYTHON_API_SCRIPT, category, directory / "python"))
        if "seeds" in variants:
            seed_options = [argument for seed in range(5) for argument in ("--seed", seed)]
            measurement = measure_run(category, directory / "seeds", *seed_options)
            print_result("five seeds", f"{measurement}: {measurement.seconds / median.seconds:.2f} times one seed")
        if "busy" in variants:
            measurement = measure_run_under_load(category, directory / "busy")
            cpu_ratio = measurement.cpu_seconds / median.cpu_seconds
            print_result(
                "with two competing processes",
                f"{measurement}: {cpu_ratio:.2f} times the CPU time without them, {median.cpu_seconds:.1f} s",
            )
        if "float" in variants:
            with patch.dict(os.environ, FAIRAD_NO_INT8="1"):
                measurement = measure_run(category, directory / "float")
            print_speedup("without int8", measurement.seconds, baseline_seconds, baseline_name)


if __name__ == "__main__":
    main(*sys.argv[1:])
