"""Few-shot and multi-class runs, the formats of public benchmarks, and paper tables."""

import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import fairad
from fairad.data.synthetic import generate_synthetic_category
from fairad.deploy.ad2_submission import AD2_CATEGORIES
from helpers import (
    copy_with_hard_links,
    find_run_directory,
    get_check_ids,
    get_fit_directory,
    read_stored_rows,
    save_image,
)
from toy_detectors import FitSpy, MeanImage, NearestNeighbor

SMALL_PROTOCOL = {"resolution": 32, "aupimo_fpr_lower": 1e-3, "aupimo_fpr_upper": 1e-1, "resamples": 100}


def generate_small_category(directory, image_size):
    return generate_synthetic_category(
        directory, train_count=34, normal_test_count=4, count_per_defect_type=2, image_size=image_size
    )


def load_fit_images(result, run_index=0):
    """Return the images that `FitSpy` was fitted on."""
    return np.load(get_fit_directory(result, run_index) / "model/seen.npy")


def test_few_shot_run_fits_on_requested_image_count(washer_dataset):
    result = fairad.run(washer_dataset, models=FitSpy(), shots=2, image_only=True)
    assert result.ok
    assert len(load_fit_images(result)) == 2


def test_multi_class_run_shares_fit_and_threshold_between_categories(tmp_path):
    generate_small_category(tmp_path / "data/nut", image_size=32)
    generate_small_category(tmp_path / "data/ring", image_size=33)
    result = fairad.run(tmp_path / "data", models=MeanImage(), one_model=True, image_only=True)
    assert result.ok
    first_row, second_row = result.summary.select(["fit_id", "threshold"]).to_pylist()
    assert first_row == second_row


@pytest.mark.slow
def test_few_shot_runs_are_nested_form_learning_curve_and_can_be_imported(washer_dataset):
    result = fairad.run(washer_dataset, models=FitSpy(), shots=[8, 1], seeds=[1, 2], image_only=True)
    assert result.ok
    assert result.summary["shots"].to_pylist() == [1, 1, 8, 8]
    fit_images = [load_fit_images(result, run_index) for run_index in range(4)]
    assert list(map(len, fit_images)) == [1, 1, 8, 8]
    assert (fit_images[0] == fit_images[2][:1]).all()
    assert (fit_images[0] != fit_images[1]).any()

    one_shot_point, _ = fairad.compare().curve.to_pylist()
    one_shot_rows = [row for row in result.metrics.to_pylist() if row["metric"] == "image_auroc"][:2]
    assert one_shot_point["mean"] == pytest.approx(np.mean([row["value"] for row in one_shot_rows]))
    assert one_shot_point["ci_low"] < np.mean([row["ci_low"] for row in one_shot_rows])
    assert "How many good photos" in fairad.report().read_text()

    fairad.split(washer_dataset, out="lists", shots=8, seed=2)
    expected_paths = [row["path"] for row in read_stored_rows(result, "fit_images", 3)]
    assert Path("lists/washer/fit.txt").read_text().split() == expected_paths
    fairad.export(result.run_ids[3], out="export")
    assert fairad.import_maps(
        washer_dataset, name="external", scores="export/scores.csv", shots=8, seed=2, image_only=True
    ).ok
    assert len(fairad.compare().differences) == 1
    with pytest.raises(fairad.InputError, match="--shots=35 exceeds the 34 fit images"):
        fairad.run(washer_dataset, models=FitSpy(), shots=35, image_only=True)


@pytest.fixture(scope="module")
def ad2_result(shared_cache):
    """The runs of one multi-class model on a synthetic dataset in the layout of MVTec AD 2."""

    def create_runs(directory):
        for index, name in enumerate(AD2_CATEGORIES):
            category = generate_small_category(directory / "data" / name, image_size=32 + index)
            for test_set, suffix in (("test_private", "regular"), ("test_private_mixed", "mixed")):
                save_image(category / test_set / f"000_{suffix}.png", Image.open(category / "test/dent/000.png"))
        return fairad.run(
            directory / "data",
            models=MeanImage(),
            one_model=True,
            settings={"protocol": SMALL_PROTOCOL},
            warehouse=directory / "results",
        )

    return shared_cache("ad2", create_runs)


@pytest.mark.slow
def test_multi_class_run_reports_shared_and_per_category_thresholds(ad2_result):
    summary_rows = ad2_result.summary.to_pylist()
    assert ad2_result.ok
    assert len({(row["fit_id"], row["threshold"]) for row in summary_rows}) == 1
    scores = {row["path"]: row["score"] for row in read_stored_rows(ad2_result, "held_out_scores")}
    assert summary_rows[0]["threshold"] == pytest.approx(np.quantile(list(scores.values()), 0.95))
    for row in summary_rows:
        category_scores = [score for path, score in scores.items() if path.startswith(f"{row['category']}/")]
        assert row["own_threshold"] == pytest.approx(np.quantile(category_scores, 0.95))
    verdict = fairad.validate(ad2_result.run_ids[:1], deep=True, warehouse=ad2_result.warehouse)
    assert {"dataset_unchanged", "maps_recomputed", "one_model"} <= get_check_ids(verdict, "pass")


@pytest.mark.slow
def test_imported_multi_class_runs_give_paper_table(ad2_result):
    data = ad2_result.warehouse.with_name("data")
    options = {"one_model": True, "image_only": True, "categories": ["can", "fruit_jelly"]}
    fairad.split(data, out="lists", **options)
    paths = Path("lists/validation.txt").read_text().split()
    paths += [path for file in Path("lists").glob("*/test.txt") for path in file.read_text().split()]
    rng = np.random.default_rng(0)
    for model_name, anomaly_score in (("right_1%", 1), ("also right", 2), ("wrong", -1)):
        lines = ["category,path,score"]
        for path in paths:
            category, relative_path = path.split("/", 1)
            score = 0 if "/good/" in path else anomaly_score
            lines.append(f"{category},{relative_path},{score + 0.01 * rng.random()}")
        Path("scores.csv").write_text("\n".join(lines))
        assert fairad.import_maps(data, name=model_name, scores="scores.csv", **options).ok
    (table,) = fairad.compare(show=["image_auroc", "oracle_f1_max"]).paper
    mean_row = table.text("markdown", uncertainty="none", columns="models").splitlines()[4]
    assert mean_row == "| Mean | **100.0** / 100.0 | **100.0** / 100.0 | 0.0† / 75.0 |"
    with pytest.raises(fairad.InputError, match="decides nothing"):
        fairad.compare(metric="oracle_f1_max")

    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("paper.tex").write_text(preamble + table.text("latex") + r"\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, stdin=subprocess.DEVNULL)


@pytest.mark.slow
def test_ad2_submission_has_map_and_mask_for_every_private_image(ad2_result):
    warehouse = ad2_result.warehouse
    data = warehouse.with_name("data")
    directory = fairad.export(ad2_result.run_ids[0], out="out", submission=data, warehouse=warehouse)
    with tarfile.open(directory / "submission.tar.gz") as archive:
        assert sum(member.isfile() for member in archive) == 8 * 2 * 2
    anomaly_map = tifffile.imread(directory / "submission/anomaly_images/can/test_private/000_regular.tiff")
    mask_file = directory / "submission/anomaly_images_thresholded/can/test_private_mixed/000_mixed.png"
    mask = np.asarray(Image.open(mask_file))
    assert anomaly_map.dtype == np.float16
    assert anomaly_map.ndim == 2
    assert set(np.unique(mask)) <= {0, 255}
    pixel_row = read_stored_rows(ad2_result, "pixel_scores")[0]  # the same image in the public test set
    assert np.count_nonzero(mask) == pixel_row["seg_true_positives"] + pixel_row["seg_false_positives"]
    with pytest.raises(fairad.InputError, match="there is no folder"):
        fairad.export(ad2_result.run_ids[0], out="none", submission=data / "can", warehouse=warehouse)
    with pytest.raises(fairad.InputError, match="made with a MeanImage, and this is a FitSpy"):
        fairad.export(ad2_result.run_ids[0], out="none", submission=data, detector=FitSpy(), warehouse=warehouse)


@pytest.mark.slow
def test_loco_spro_uses_native_resolution_and_stores_small_maps(washer_dataset, tmp_path):
    data = copy_with_hard_links(washer_dataset, tmp_path / "loco")
    anomaly_types = (("dent", "logical_anomalies", 255), ("stain", "structural_anomalies", 254))
    for defect_type, anomaly_type, pixel_value in anomaly_types:
        (data / "test" / defect_type).rename(data / "test" / anomaly_type)
        for file in (washer_dataset / "ground_truth" / defect_type).iterdir():
            mask = (np.asarray(Image.open(file)) > 0).astype(np.uint8) * pixel_value
            save_image(data / "ground_truth" / anomaly_type / file.name[:3] / "000.png", mask)
    for directory in ("test/scratch", "ground_truth/scratch", "ground_truth/dent", "ground_truth/stain"):
        shutil.rmtree(data / directory)
    defects_config = [
        {"pixel_value": 255, "saturation_threshold": 1, "relative_saturation": False},
        {"pixel_value": 254, "saturation_threshold": 1.0, "relative_saturation": True},
    ]
    (data / "defects_config.json").write_text(json.dumps(defects_config))

    result = fairad.run(
        data, models=NearestNeighbor(), settings={"protocol": SMALL_PROTOCOL | {"resolution": "native"}}
    )
    assert result.ok
    assert fairad.validate(deep=True).passed
    assert np.load(find_run_directory(result.warehouse, result.run_ids[0]) / "maps/test/00000.npy").shape == (32, 32)
    logical_rows = [row for row in read_stored_rows(result, "pixel_scores") if "logical" in row["path"]]
    assert all(row["spro"] > row["aupro_05"] for row in logical_rows)  # they saturate at one pixel
    assert result.summary["pixel_spro"][0].as_py() > result.summary["pixel_aupro_05"][0].as_py()
