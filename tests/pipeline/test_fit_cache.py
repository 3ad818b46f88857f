"""A fit is computed once, and reused for every test set and threshold."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fairad
from fairad.metrics import pixel
from fairad_warehouse.files import list_files_recursively
from helpers import copy_with_hard_links, get_check_ids, get_fit_directory, read_stored_rows, save_image
from toy_detectors import Interruptible, MeanImage


def pop_called_methods():
    """Return the names of the methods that `Interruptible` has logged since the previous call."""
    log_file = Path("log")
    names = {line.split()[0] for line in log_file.read_text().splitlines()} if log_file.exists() else set()
    log_file.unlink(missing_ok=True)
    return names


def test_fit_directory_has_no_test_data(baseline_result):
    directory = get_fit_directory(baseline_result)
    assert {name.split("/")[0] for name in list_files_recursively(directory)} == {
        "fit.json",
        "fits.parquet",
        "fit_images.parquet",
        "fold_images.parquet",
        "good_looks.parquet",
        "painted_scores.parquet",
        "held_out_scores.parquet",
        "held_out",
        "model",
        "thumbnails.npz",
    }
    assert len(list(directory.glob("held_out/*"))) == len(read_stored_rows(baseline_result, "held_out_scores")) == 6
    assert "test/" not in (directory / "fit.json").read_text()
    devices = fairad.sql("SELECT DISTINCT device FROM fits", warehouse=baseline_result.warehouse)
    assert devices["device"].to_pylist() != ["auto"]


def test_new_test_image_reuses_fit_and_new_training_image_does_not(washer_dataset, tmp_path):
    data = copy_with_hard_links(washer_dataset, tmp_path / "washer")
    first = fairad.run(data, models=Interruptible(), image_only=True)
    assert "fit" in pop_called_methods()

    save_image(data / "test/stain/new.png", Image.open(data / "test/stain/000.png").rotate(90))
    second = fairad.run(data, models=Interruptible(), image_only=True)
    assert second.ok
    assert pop_called_methods() == {"load", "score"}
    assert get_fit_directory(second) == get_fit_directory(first)
    assert second.summary["test_total"].to_pylist() == [23]

    save_image(data / "train/good/new.png", Image.open(data / "train/good/000.png").rotate(90))
    assert get_fit_directory(fairad.run(data, models=Interruptible(), image_only=True)) != get_fit_directory(first)


@pytest.mark.slow
def test_new_threshold_rule_reuses_scores_and_equals_uncached_run(washer_dataset):
    first = fairad.run(washer_dataset, models=Interruptible())
    pop_called_methods()
    second = fairad.run(washer_dataset, models=Interruptible(), settings={"conformal_rate": 0.3})
    assert second.ok
    assert pop_called_methods() == set()
    assert get_fit_directory(second) == get_fit_directory(first)
    assert second.summary["threshold"] != first.summary["threshold"]

    uncached = fairad.run(washer_dataset, models=Interruptible(), settings={"conformal_rate": 0.3}, warehouse="empty")
    assert uncached.run_ids == second.run_ids
    for table in ("scores", "metrics", "resamples", "breakdown", "pixel_scores", "map_refs", "thresholds"):
        assert read_stored_rows(second, table) == read_stored_rows(uncached, table), table
    assert fairad.validate(deep=True).passed


@pytest.mark.slow
@pytest.mark.subprocess_workers
def test_new_metrics_version_evaluates_again_without_refit(washer_dataset, tmp_path, monkeypatch):
    for name in ("a", "b"):
        copy_with_hard_links(washer_dataset, tmp_path / "data" / name)
    settings = {"resolution": 64, "aupimo_fpr_lower": 1e-3, "aupimo_fpr_upper": 1e-2}
    assert fairad.run("data", models=[Interruptible(), MeanImage()], settings=settings).ok
    pop_called_methods()

    # Workers import fairad themselves, so they get the new version from a start-up hook.
    hook_file = tmp_path / "hook/sitecustomize.py"
    hook_file.parent.mkdir()
    hook_file.write_text("from fairad.metrics import pixel\npixel.PIXEL_METRICS_VERSION = 'later'\n")
    monkeypatch.syspath_prepend(hook_file.parent)
    monkeypatch.setattr(pixel, "PIXEL_METRICS_VERSION", "later")
    result = fairad.run("data", models=Interruptible(), settings=settings)
    assert result.ok
    assert [outcome.status for outcome in result.outcomes] == ["ran", "ran"]
    assert "fit" not in pop_called_methods()
    assert result.summary["metric_code"].to_pylist() == ["later"] * 2

    verdict = fairad.validate()
    assert verdict.passed
    assert "same_metric_code" in get_check_ids(verdict, "warn")
    with pytest.raises(fairad.InputError, match="computed by different code"):
        fairad.compare(metric="pixel_auroc")


@pytest.mark.slow
def test_corrupt_fit_is_rejected_and_retire_allows_refit(image_only_result, washer_dataset, tmp_path):
    warehouse = copy_with_hard_links(image_only_result.warehouse, tmp_path / "fairad-results")
    (model_file,) = warehouse.glob("fits/*/model/mean.npy")
    zeros = np.zeros_like(np.load(model_file))
    model_file.unlink()
    np.save(model_file, zeros)
    options = {"models": MeanImage(), "image_only": True, "settings": ["resamples=200"]}
    (outcome,) = fairad.run(washer_dataset, **options).outcomes
    assert outcome.status == "failed"
    assert "fairad retire" in outcome.detail

    fairad.retire(outcome.run_id, why="damaged")
    result = fairad.run(washer_dataset, **options)
    assert result.ok
    assert read_stored_rows(result, "scores")[0]["score"] == read_stored_rows(image_only_result, "scores")[0]["score"]
