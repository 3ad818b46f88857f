"""The files that user code reads are part of its identity, and `force` covers what cannot be detected."""

import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fairad
from helpers import copy_with_hard_links, read_stored_rows
from toy_detectors import MeanImage as ToyMeanImage

pytestmark = pytest.mark.slow


class MeanImage(ToyMeanImage):
    """Adds an offset, which `fit` reads, to each score. Its name selects the in-process worker."""

    def __init__(self, source: str = "numpy"):
        super().__init__()
        self.source = source

    def fit(self, images, seed):
        super().fit(images, seed)
        with Path("fits.log").open("a") as log:
            log.write("fit\n")
        match self.source:
            case "numpy":
                self.offset = np.load("offset.npy")
            case "safetensors":
                self.offset = load_file("offset.safetensors")["offset"]
            case "seed":
                self.offset = np.load(f"offset{seed}.npy")
            case "environment":
                self.offset = np.array(float(os.environ["DETECTOR_OFFSET"]))

    def score(self, images):
        scores, maps = super().score(images)
        gain = float(Path("gain.txt").read_text()) if Path("gain.txt").exists() else 1
        return gain * scores + self.offset, maps

    def save(self, directory):
        super().save(directory)
        np.save(directory / "offset.npy", self.offset + 100)  # the name of a file that `fit` reads

    def load(self, directory):
        super().load(directory)
        self.offset = np.load(directory / "offset.npy") - 100


def write_offset(offset):
    np.save("offset.npy", np.float64(offset))
    save_file({"offset": np.array([offset], np.float64)}, "offset.safetensors")


def run_detector(dataset, source="numpy", **options):
    result = fairad.run(dataset, models=MeanImage(source), image_only=True, **options)
    assert result.ok, result.outcomes
    return result


def read_first_score(result):
    return read_stored_rows(result, "scores")[0]["score"]


def count_fits():
    return len(Path("fits.log").read_text().splitlines())


@pytest.mark.parametrize("source", ["numpy", "safetensors"])
def test_retrained_checkpoint_is_no_cache_hit(washer_dataset, source):
    write_offset(1)
    original = run_detector(washer_dataset, source)
    fit_count = count_fits()
    write_offset(2)
    retrained = run_detector(washer_dataset, source)
    assert read_first_score(retrained) == pytest.approx(read_first_score(original) + 1)
    assert count_fits() == fit_count + 1

    write_offset(1)
    reverted = run_detector(washer_dataset, source)
    assert (reverted.outcomes[0].status, reverted.run_ids) == ("cached", original.run_ids)


def test_stored_model_verifies_only_files_that_it_reads(washer_dataset):
    write_offset(1)
    Path("gain.txt").write_text("1")
    (run_id,) = run_detector(washer_dataset).run_ids
    image = washer_dataset / "test/good/000.png"
    write_offset(2)
    assert len(fairad.predict(run_id, image, detector=MeanImage())) == 1
    Path("gain.txt").write_text("1.00001")  # within the tolerance of the probe score
    with pytest.raises(fairad.RunError, match=r"changed since its fit began: .*gain\.txt"):
        fairad.predict(run_id, image, detector=MeanImage())


def test_seeds_with_their_own_checkpoints_are_cached_and_pooled(washer_dataset):
    for seed in (1, 2):
        np.save(f"offset{seed}.npy", np.float64(seed))
    run_detector(washer_dataset, "seed", seeds=[1, 2])
    assert {outcome.status for outcome in run_detector(washer_dataset, "seed", seeds=[1, 2]).outcomes} == {"cached"}
    (table,) = fairad.compare(show="image_auroc").paper
    assert len(table.metric_cells) == 1


def test_class_split_scorer_with_changed_file_is_no_cache_hit(blob_dataset):
    class SignedScorer:
        def fit(self, features, seed):
            self.center = features.mean(axis=0)

        def score(self, features):
            return np.load("offset.npy") * np.linalg.norm(features - self.center, axis=1)

    for sign in (1, -1):
        write_offset(sign)
        result = fairad.class_split(blob_dataset, scorers=SignedScorer())
        assert result.outcomes[0].status == "ran", result.outcomes


def test_force_fits_one_model_again_and_later_commands_use_it(washer_dataset, tmp_path, monkeypatch):
    for category in ("c1", "c2"):
        copy_with_hard_links(washer_dataset, tmp_path / "data" / category)
    monkeypatch.setenv("DETECTOR_OFFSET", "1")
    original = run_detector("data", "environment", one_model=True)
    monkeypatch.setenv("DETECTOR_OFFSET", "2")
    forced = run_detector("data", "environment", one_model=True, force=True)
    assert count_fits() == 2
    assert set(forced.run_ids).isdisjoint(original.run_ids)
    thresholds = [result.summary["threshold"][0].as_py() for result in (original, forced)]
    assert thresholds[1] == pytest.approx(thresholds[0] + 1)
    assert run_detector("data", "environment", one_model=True).run_ids == forced.run_ids


def test_fit_with_force_fits_again(washer_dataset):
    options = {"model": ToyMeanImage(), "settings": {"protocol.folds": 2}, "unlinked": True}
    fairad.fit(washer_dataset, **options)
    forced = fairad.fit(washer_dataset, **options, force=True)
    assert (forced.ok, forced.outcomes[0].status) == (True, "ran")
