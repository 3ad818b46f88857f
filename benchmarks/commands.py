"""Measure every command once, through the command line and through Python.

    python benchmarks/commands.py [DATASET] [--only NAME...] [--interface cli|python] [--baseline DIR] [--quick]

DATASET is one category with masks and a test set; by default, a small synthetic one. Each measurement is a new process,
and includes its workers. The steps that a selected step requires are run first, and are not printed.
"""

import argparse
import csv
import os
import sys
import tarfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

import fairad
from fairad.data.map_files import get_map_names, write_map
from fairad.data.synthetic import generate_synthetic_category
from fairad_warehouse.files import compute_file_sha256
from fairad_warehouse.store import Warehouse
from harness import create_temporary_directory, measure_python

_CHECKOUT = Path(__file__).absolute().parents[1]
_SOURCE_DIRECTORY_NAMES = ("src", "cli", "schemas", "warehouse", "stats")
"""Earlier checkouts have `stats`."""
_FUNCTION_BY_COMMAND = {"import": "import_maps", "class-split": "class_split"}
_OPTION_BY_KEYWORD = {"models": "model", "settings": "set", "categories": "category"}
_MODELS = ("patchcore", "cae", "fusion")
_QUICK_MODELS = ("patchcore[input_size=64]", "cae[input_size=64,steps=2]", "patchcore[input_size=48]")
_CORRECTION_COUNT = 2  # of each label
# A failed run or check is a result, and does not raise.
_CALL_SCRIPT = """
import sys, fairad
result = {}
sys.exit(not (getattr(result, "ok", True) and getattr(result, "passed", True)))
"""
_EVALUATE_SCRIPT = """
import numpy as np, fairad
masks = np.zeros((100, 256, 256), bool)
masks[50:, :40, :40] = True
fairad.evaluate(maps=np.random.default_rng(0).standard_normal(masks.shape, np.float32) + masks, masks=masks)
"""


@dataclass(frozen=True)
class Step:
    """One call. An argument `<NAME>` is the id of the run that the step NAME has stored."""

    name: str
    command: str
    arguments: tuple = ()
    options: dict = field(default_factory=dict)
    """The keyword arguments of the Python function."""
    requires: tuple = ()
    has_verdict: bool = False
    """Whether the exit code 1 may be an answer, and not a failure."""
    script: str | None = None
    """For a function that has no command."""

    def list_flags(self):
        return [f"--{_OPTION_BY_KEYWORD.get(keyword, keyword).replace('_', '-')}" for keyword in self.options]

    def build_python_arguments(self, interface, run_ids):
        arguments = [run_ids.get(argument, argument) for argument in self.arguments]
        if interface == "cli":
            for flag, value in zip(self.list_flags(), self.options.values(), strict=True):
                arguments += [flag] if value is True else [flag, value]
            return ["-m", "fairad_cli", self.command, *arguments]
        call = f"fairad.{_FUNCTION_BY_COMMAND.get(self.command, self.command)}(*{arguments!r}, **{self.options!r})"
        return ["-c", self.script or _CALL_SCRIPT.format(call)]


@dataclass
class Session:
    """The working directory and the warehouse of one checkout and interface."""

    checkout: Path
    interface: str
    directory: Path
    run_ids: dict = field(default_factory=dict)
    finished_names: set = field(default_factory=set)

    def run_step(self, step):
        """Return None if this checkout or interface lacks the command, or if a required step has failed."""
        if not self.finished_names.issuperset(step.requires) or not self._supports_step(step):
            return None
        warehouse = Warehouse(self.directory / "results")
        earlier_runs = set(warehouse.list_run_directories())
        self.directory.mkdir(exist_ok=True)
        measurement = measure_python(
            *step.build_python_arguments(self.interface, self.run_ids),
            check=False,
            directory=self.directory,
            environment=get_environment(self.checkout) | {"FAIRAD_WAREHOUSE": str(warehouse.root)},
        )
        if not has_failed(step, measurement):
            self.finished_names.add(step.name)
        if new_runs := set(warehouse.list_run_directories()) - earlier_runs:
            self.run_ids[f"<{step.name}>"] = min(new_runs).name
        return measurement

    def _supports_step(self, step):
        if step.script:
            return self.interface == "python" and self.checkout == _CHECKOUT
        if step.command == "--help":
            return self.interface == "cli"
        if self.checkout == _CHECKOUT:
            return True
        usage = measure_help(self.checkout, step.command)
        return not usage.exit_code and all(flag in usage.output for flag in step.list_flags())


def get_environment(checkout):
    return {"PYTHONPATH": os.pathsep.join(str(checkout / name) for name in _SOURCE_DIRECTORY_NAMES), "COLUMNS": "120"}


@cache
def measure_help(checkout, command):
    return measure_python("-m", "fairad_cli", command, "--help", check=False, environment=get_environment(checkout))


def has_failed(step, measurement):
    is_verdict = step.has_verdict and measurement.exit_code == 1 and "Traceback" not in measurement.output
    return measurement.exit_code != 0 and not is_verdict


def write_table(file, rows):
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([("image", "label"), *((row["image"], row["label"]) for row in rows)])
    return str(file)


def write_noise_maps(directory, paths):
    rng = np.random.default_rng(0)
    for name in get_map_names(paths).values():
        write_map(directory / f"{name}.tiff", rng.standard_normal((32, 32), np.float32))
    return str(directory)


def write_archive(file, directory):
    with tarfile.open(file, "w", dereference=True) as archive:
        archive.add(directory, "bottle")
    return {"archive": str(file), "sha256": compute_file_sha256(file), "categories": "bottle"}


def create_steps(dataset, input_directory, models):
    """Write the inputs that are derived from `dataset`, and return the steps in an order that satisfies them."""
    images = fairad.scan(dataset).images.to_pylist()
    maps = write_noise_maps(input_directory / "maps", [image["image"] for image in images])
    images = [image | {"image": str(dataset / image["image"])} for image in images]
    test_images = [image for image in images if image["split"] == "test"]
    corrections = [
        image
        for label in ("good", "defect")
        for image in [image for image in test_images if image["label"] == label][:_CORRECTION_COUNT]
    ]
    corrections_table = write_table(input_directory / "corrections.csv", corrections)
    classes_table = write_table(input_directory / "classes.csv", images)
    archive_options = write_archive(input_directory / "archive.tar", maps)
    image = test_images[0]["image"]
    data = str(dataset)
    patchcore, cae, fit_model = models
    two_models = ("run", "import")
    return [
        Step("help", "--help"),
        Step("scan", "scan", (data,)),
        Step("split", "split", (data,), {"out": "split"}),
        Step("audit", "audit", (data,), {"warehouse": "audit"}, has_verdict=True),
        Step("run", "run", (data,), {"models": patchcore}),
        Step("run-cached", "run", (data,), {"models": patchcore}, ("run",)),
        Step("run-cae", "run", (data,), {"models": cae}),
        Step("import", "import", (data,), {"maps": maps, "name": "noise"}),
        Step("validate", "validate", requires=two_models),
        Step("validate-deep", "validate", (), {"deep": True}, two_models),
        Step("sql", "sql", ("FROM summary",), requires=two_models),
        Step("compare", "compare", requires=two_models),
        Step("report", "report", (), {"out": "report.html"}, two_models),
        Step("report-figures", "report", (), {"figures": "figures"}, two_models),
        Step("bundle", "bundle", requires=two_models),
        Step("merge", "merge", ("results",), {"warehouse": "merged"}, two_models),
        Step("review", "review", ("<run>",), {"by": "benchmark"}, ("run",)),
        Step("predict", "predict", ("<run>", image), requires=("run",)),
        Step("export", "export", ("<run>",), {"out": "export"}, ("run",)),
        Step("predict-export", "predict", ("export", image), requires=("export",)),
        Step("stress", "stress", ("<run>",), requires=("run",)),
        Step("stress-cached", "stress", ("<run>",), requires=("stress",)),
        Step("run-threshold", "run", (data,), {"models": patchcore, "settings": "threshold_quantile=0.9"}, ("run",)),
        Step("fit", "fit", (data,), {"model": fit_model}),
        Step("test", "test", ("<fit>", data), requires=("fit",)),
        Step("update", "update", ("<fit>", corrections_table), requires=("fit",), has_verdict=True),
        Step("diff", "diff", ("<fit>", "<update>", data), requires=("update",), has_verdict=True),
        Step("models", "models", requires=("fit",)),
        Step("retire", "retire", ("<run>",), {"why": "benchmark"}, ("run",)),
        Step("prune", "prune", (), {"yes": True}, ("retire",)),
        Step("evaluate", "evaluate", script=_EVALUATE_SCRIPT),
        Step("class-split", "class-split", (classes_table,), {"warehouse": "class-split"}),
        Step("classify", "classify", (classes_table,), {"warehouse": "classify", "settings": "protocol.min_class=10"}),
        Step("download", "download", ("mvtec",), archive_options),
        Step("demo", "demo"),
    ]


def select_steps(steps, names):
    """Return the steps in `names`, and those that they require."""
    if unknown_names := set(names) - {step.name for step in steps}:
        sys.exit(f"--only: there is no step {sorted(unknown_names)}. The steps are {[step.name for step in steps]}.")
    required_names = set(names)
    for step in reversed(steps):
        if step.name in required_names:
            required_names.update(step.requires)
    return [step for step in steps if step.name in required_names]


def format_measurement(step, measurement):
    if has_failed(step, measurement):
        return f"FAILED with exit code {measurement.exit_code}: {measurement.output.strip()[-300:]}"
    text = f"{measurement.seconds:8.2f} {measurement.cpu_seconds:8.2f} {measurement.peak_gigabytes:6.2f}"
    return f"{text} (exit code 1)" if measurement.exit_code else text


def format_row(step, interface, measurement, baseline):
    row = f"{step.name:<15} {interface:<7} {format_measurement(step, measurement)}"
    if baseline is None:
        return row
    row += f" | {format_measurement(step, baseline)}"
    if not has_failed(step, measurement) and not has_failed(step, baseline):
        row += f" | {measurement.cpu_seconds / baseline.cpu_seconds:.2f}"
    return row


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", nargs="?", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the steps to measure")
    parser.add_argument("--interface", choices=("cli", "python"), help="default: both")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="another checkout, which runs each step next")
    parser.add_argument("--quick", action="store_true", help="use tiny images and models, to test this script")
    arguments = parser.parse_args()
    if arguments.baseline and not (arguments.baseline / "cli/fairad_cli").is_dir():
        parser.error(f"--baseline: {arguments.baseline} is not a checkout of fairad.")
    return arguments


def main():
    arguments = parse_arguments()
    interfaces = [arguments.interface] if arguments.interface else ["cli", "python"]
    failed_names = []
    with create_temporary_directory() as directory:
        dataset = arguments.dataset or generate_synthetic_category(
            directory / "washer", count_per_defect_type=12, image_size=64 if arguments.quick else 256
        )
        steps = create_steps(dataset.absolute(), directory, _QUICK_MODELS if arguments.quick else _MODELS)
        names = arguments.only or [step.name for step in steps]
        sessions = [Session(_CHECKOUT, interface, directory / interface) for interface in interfaces]
        baseline_sessions = {
            interface: Session(arguments.baseline.absolute(), interface, directory / f"baseline-{interface}")
            for interface in interfaces
            if arguments.baseline
        }
        columns = f"{'wall s':>8} {'CPU s':>8} {'GB':>6}"
        print(f"{'':<23} {columns}" + (f" | {columns} | CPU ratio to the baseline" if arguments.baseline else ""))
        for step in select_steps(steps, names):
            for session in sessions:
                if (measurement := session.run_step(step)) is None:
                    continue
                baseline = baseline_sessions[session.interface].run_step(step) if arguments.baseline else None
                if has_failed(step, measurement):
                    failed_names.append(step.name)
                if step.name in names or any(has_failed(step, item) for item in (measurement, baseline) if item):
                    print(format_row(step, session.interface, measurement, baseline), flush=True)
    if failed_names:
        sys.exit(f"These steps failed, and those that require them were skipped: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
