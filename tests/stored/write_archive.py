"""Write `format-N.tar.xz`: a small warehouse of the installed fairad, and the results that it gave.

    PYTHONPATH=tests python tests/stored/write_archive.py WASHER_DIRECTORY OUTPUT_FILE

WASHER_DIRECTORY is a dataset like that of the `washer_dataset` fixture. The archive of a released format is never
regenerated. PatchCore has a tiny backbone with random weights, so that no third-party weights are stored.
"""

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
from fairad.data.synthetic import generate_synthetic_category
from synthetic_datasets import (
    CLASSIFICATION_OPTIONS,
    SMALL_VAE_SETTINGS,
    generate_blob_dataset,
    generate_catalog_dataset,
)

PROTOCOL = {"resolution": 64, "aupimo_fpr_lower": 1e-3, "aupimo_fpr_upper": 1e-2, "resamples": 200}
SETTINGS = {
    "protocol": PROTOCOL,
    "patchcore": {"backbone": "test_resnet", "weights": "random.safetensors", "layers": "layer2", "input_size": 64},
    "cae": {"input_size": 32, "steps": 60, "width": 2, "latent_channels": 4, "blur_sigma": 1},
}
DETECTOR_SOURCE = """import numpy as np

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
VIEWS = ("summary", "fit_summary", "class_split_summary", "classification_summary")
PREDICTION_IMAGES = "data/washer/test/stain"
CUSTOM_MODEL = "stored_detector:Median"
ARCHIVE_MEMBERS = ("data", "export", "fairad-results", "figures.json", "stored_detector.py")


def create_baseline_runs():
    """Run three detectors, export one, import its scores, and record decisions and an audit. Return the run ids."""
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), "random.safetensors")
    Path("stored_detector.py").write_text(DETECTOR_SOURCE)
    result = fairad.run(
        "data/washer", models=["patchcore", "cae", CUSTOM_MODEL], settings=SETTINGS | {"median.power": 2}
    )
    assert result.ok, result.outcomes
    run_ids = dict(zip(("patchcore", "cae", "own"), result.run_ids, strict=True))

    fairad.export(run_ids["patchcore"], out="export")
    import_options = {"scores": "export/scores.csv", "image_only": True}
    (retired_run_id,) = fairad.import_maps("data/washer", name="retired", **import_options).run_ids
    (run_ids["imported"],) = fairad.import_maps("data/washer", name="kept", **import_options).run_ids
    fairad.retire(retired_run_id, why="a trial")
    fairad.review(run_ids["patchcore"], by="line 3")
    fairad.audit("data/washer")
    return run_ids


def create_protocol_variant_runs(custom_run_id):
    """Run the custom detector under the cross-fit, frozen, few-shot, stress and multi-class protocols."""
    run_ids = {}
    (run_ids["fit"],) = fairad.fit("data/washer", model=CUSTOM_MODEL).run_ids
    shutil.copytree("data/washer/test", "data/later")
    shutil.copy("data/washer/train/good/000.png", "data/later/good/seen.png")
    (run_ids["test"],) = fairad.test(run_ids["fit"], "data/later").run_ids

    run_options = {"models": CUSTOM_MODEL, "image_only": True, "settings": {"protocol.resamples": 200}}
    (run_ids["shots"],) = fairad.run("data/washer", shots=4, **run_options).run_ids
    stress_result = fairad.stress(custom_run_id, conditions="shift")
    run_ids.update(zip(("shifted", "shifted more", "shifted most"), stress_result.run_ids, strict=True))
    for category, image_size in (("nut", 32), ("ring", 40)):
        generate_synthetic_category(
            Path("data/parts", category),
            train_count=34,
            normal_test_count=4,
            count_per_defect_type=2,
            image_size=image_size,
        )
    run_ids["nut"], run_ids["ring"] = fairad.run("data/parts", one_model=True, **run_options).run_ids
    return run_ids


def create_study_runs():
    """Run the class-split and classification studies."""
    run_ids = {}
    blob_dataset = generate_blob_dataset(Path("blobs.npz"))
    class_split_result = fairad.class_split(blob_dataset, spaces=["pixel", "vae"], settings=SMALL_VAE_SETTINGS)
    run_ids["pixel"], run_ids["vae"] = class_split_result.run_ids
    catalog_file = generate_catalog_dataset(Path("catalogue"))
    (run_ids["classification"],) = fairad.classify(catalog_file, **CLASSIFICATION_OPTIONS).run_ids
    return run_ids


def collect_expected_results(run_ids):
    return {
        "run_ids": run_ids,
        "views": {view: fairad.sql(f"FROM {view} ORDER BY ALL").to_pylist() for view in VIEWS},
        "differences": fairad.compare(metric="pixel_auroc").differences.to_pylist(),
        "predictions": {
            name: fairad.predict(run_ids[name], PREDICTION_IMAGES).to_pylist() for name in ("patchcore", "cae", "own")
        },
    }


def write_archive(washer_directory, output_file):
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        shutil.copytree(washer_directory, "data/washer")
        run_ids = create_baseline_runs()
        run_ids |= create_protocol_variant_runs(run_ids["own"])
        run_ids |= create_study_runs()
        assert fairad.validate(deep=True).passed
        Path("figures.json").write_text(json.dumps(collect_expected_results(run_ids), indent=1))
        for derived_directory in ("cache", "staging"):
            shutil.rmtree(Path("fairad-results", derived_directory))
        Path("fairad-results/warehouse.duckdb").unlink()
        with tarfile.open(output_file, "w:xz") as archive:
            for member in ARCHIVE_MEMBERS:
                archive.add(member)


if __name__ == "__main__":
    write_archive(*(Path(argument).absolute() for argument in sys.argv[1:]))
