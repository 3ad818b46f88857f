"""Write `release-VERSION.tar.xz`: a model of every detector type, its exports, and the results that they gave.

    PYTHONPATH=RELEASE_PACKAGES python tests/stored/write_release.py WASHER_DIRECTORY OUTPUT_FILE

WASHER_DIRECTORY is `data/washer` of `format-2.tar.xz`. The script uses only the public API, so it runs against any
release. A released archive is never regenerated: `release-0.2.0.tar.xz` was written by commit 790b501.
All weights are random. The other studies, including the deployed classifier, are in `format-2.tar.xz`.
"""

import importlib.util
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

import fairad

PROTOCOL = {"resolution": 64, "aupimo_fpr_lower": 1e-3, "aupimo_fpr_upper": 1e-2, "resamples": 200}
MODEL_SETTINGS = {
    "patchcore": {
        "backbone": "test_resnet",
        "weights": "test_resnet.safetensors",
        "layers": "layer2",
        "input_size": 64,
        "bank_size": 100,
    },
    "cae": {"input_size": 32, "steps": 60, "width": 2, "latent_channels": 4, "blur_sigma": 1},
    "fusion": {
        "input_size": 64,
        "bank_size": 40,
        "resnet_weights": "resnet18.safetensors",
        "dinov2_weights": "dinov2.safetensors",
    },
    "padim": {"backbone": "test_resnet", "layers": ["layer2"], "pre_trained": False, "n_features": 6, "input_size": 64},
    "median": {"power": 2},
}
MODULE_DETECTOR_SOURCE = """import numpy as np

import fairad


class Median(fairad.Detector):
    input_size = 32

    def __init__(self, power: float = 1):
        self.power = power

    def fit(self, images, seed):
        self.median = np.median(images, axis=0)

    def score(self, images):
        maps = np.abs(images - self.median).mean(axis=3) ** self.power
        return maps.max(axis=(1, 2)), maps

    def save(self, directory):
        np.save(directory / "median.npy", self.median)

    def load(self, directory):
        self.median = np.load(directory / "median.npy")
"""
# The class refers to each fairad class that a detector has a use for, so that its fingerprint covers their modules.
SCRIPT_DETECTOR_SOURCE = """import numpy as np

import fairad
from fairad import FairadError, FairadWarning, InputError, MemoryBank, RunError


class Mean(fairad.Detector):
    input_size = 32
    fairad_classes = (FairadError, FairadWarning, InputError, MemoryBank, RunError)

    def fit(self, images, seed):
        if len(images) == 0:
            raise fairad.InputError("images is empty.")
        self.mean = images.mean(axis=0)

    def score(self, images):
        maps = np.abs(images - self.mean).mean(axis=3)
        return maps.max(axis=(1, 2)), maps

    def save(self, directory):
        np.save(directory / "mean.npy", self.mean)

    def load(self, directory):
        self.mean = np.load(directory / "mean.npy")
"""
VIEWS = ("summary", "fit_summary")
PREDICTION_IMAGES = "data/washer/test/stain"
EXPORTED_MODELS = ("patchcore", "cae", "padim", "fit", "module", "script")
ARCHIVE_MEMBERS = ("data", "exports", "fairad-results", "figures.json", "module_detector.py", "script_detector.py")
WEIGHT_PERIOD = 1009
LARGE_FILE_BYTES = 1_000_000


def write_periodic_weights(architecture, output_file):
    """Write random weights that repeat every WEIGHT_PERIOD values: fusion's 100 MB then compress to a few kB."""
    weights = timm.create_model(architecture).state_dict()
    period = torch.randn(WEIGHT_PERIOD)
    for name, tensor in weights.items():
        if tensor.ndim > 1:
            values = period.repeat(tensor.numel() // WEIGHT_PERIOD + 1)[: tensor.numel()]
            weights[name] = values.view_as(tensor) * 0.02
    save_file(weights, output_file)


def create_script_detector():
    namespace = {"__name__": "__main__"}
    exec(SCRIPT_DETECTOR_SOURCE, namespace)
    return namespace["Mean"]()


def write_inputs(washer_directory):
    shutil.copytree(washer_directory, "data/washer")
    shutil.copytree("data/washer/test", "data/later")
    shutil.copy("data/washer/train/good/000.png", "data/later/good/seen.png")
    Path("module_detector.py").write_text(MODULE_DETECTOR_SOURCE)
    Path("script_detector.py").write_text(SCRIPT_DETECTOR_SOURCE)
    torch.manual_seed(0)
    write_periodic_weights("test_resnet", "test_resnet.safetensors")
    write_periodic_weights("resnet18", "resnet18.safetensors")
    write_periodic_weights("vit_small_patch14_dinov2", "dinov2.safetensors")


def create_runs():
    """Fill the warehouse, and return the run ids by name."""
    models = {
        "padim": "anomalib:padim",
        "fusion": "fusion",
        "patchcore": "patchcore",
        "cae": "cae",
        "module": "module_detector:Median",
        "script": create_script_detector(),
    }
    result = fairad.run("data/washer", models=list(models.values()), settings={"protocol": PROTOCOL} | MODEL_SETTINGS)
    assert result.ok, result.outcomes
    run_ids = dict(zip(models, result.run_ids, strict=True))
    fairad.audit("data/washer")
    fit_result = fairad.fit("data/washer", model="patchcore", settings={"patchcore": MODEL_SETTINGS["patchcore"]})
    (run_ids["fit"],) = fit_result.run_ids
    (run_ids["test"],) = fairad.test(run_ids["fit"], "data/later").run_ids
    return run_ids


def export_and_predict(run_ids):
    """Write the exports, and return the predictions of each stored model and of each export."""
    predictions = {}
    export_predictions = {}
    for name in ("fusion", *EXPORTED_MODELS):
        detector = create_script_detector() if name == "script" else None
        predictions[name] = fairad.predict(run_ids[name], PREDICTION_IMAGES, detector=detector).to_pylist()
        if name in EXPORTED_MODELS:
            export_directory = fairad.export(run_ids[name], out=f"exports/{name}", detector=detector)
            export_table = fairad.predict(export_directory, PREDICTION_IMAGES, detector=detector)
            export_predictions[name] = export_table.to_pylist()
    return {"predictions": predictions, "export_predictions": export_predictions}


def write_archive(output_file):
    """Add fusion's large weights last, so that xz still finds the duplicates among the other files."""
    paths = [path for member in ARCHIVE_MEMBERS for path in (Path(member), *sorted(Path(member).rglob("*")))]
    with tarfile.open(output_file, "w:xz", preset=8) as archive:
        for path in sorted(paths, key=lambda path: path.stat().st_size > LARGE_FILE_BYTES):
            archive.add(path, recursive=False)


def write_release(washer_directory, output_file):
    print(f"Writing {output_file} with {fairad.__file__}")
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        write_inputs(washer_directory)
        run_ids = create_runs()
        expected_results = export_and_predict(run_ids) | {
            "run_ids": run_ids,
            "bytecode_version": importlib.util.MAGIC_NUMBER.hex(),
            "views": {view: fairad.sql(f"FROM {view} ORDER BY ALL").to_pylist() for view in VIEWS},
            "differences": fairad.compare(metric="pixel_auroc").differences.to_pylist(),
        }
        assert fairad.validate(deep=True).passed
        Path("figures.json").write_text(json.dumps(expected_results, indent=1))
        for derived_directory in ("cache", "staging"):
            shutil.rmtree(Path("fairad-results", derived_directory))
        Path("fairad-results/warehouse.duckdb").unlink()
        write_archive(output_file)


if __name__ == "__main__":
    write_release(*(Path(argument).absolute() for argument in sys.argv[1:]))
