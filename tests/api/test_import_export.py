"""Exporting a run, predicting with it, and importing external scores and maps."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fairad
from helpers import copy_with_hard_links, get_check_ids, read_stored_rows, run_cli, save_image


@pytest.fixture(scope="module")
def export_directory(shared_cache, baseline_result):
    run_id = baseline_result.run_ids[0][:6]
    return shared_cache("export", lambda out: fairad.export(run_id, out=out, warehouse=baseline_result.warehouse))


def read_test_scores(result, run_index=0):
    return {row["path"]: row for row in read_stored_rows(result, "scores", run_index) if row["partition"] == "test"}


def read_metric_values(result):
    return [(row["metric"], row["value"], row["ci_low"]) for row in read_stored_rows(result, "metrics")]


def write_test_maps(data, create_map):
    for image_file in data.glob("test/*/*.png"):
        map_file = "maps" / image_file.relative_to(data).with_suffix(".npy")
        map_file.parent.mkdir(parents=True, exist_ok=True)
        np.save(map_file, create_map())


def test_export_reproduces_run_scores_without_warehouse(baseline_result, export_directory, washer_dataset):
    process = run_cli(
        "predict", export_directory, washer_dataset / "test", "--format", "json", "--heatmaps", "heatmaps"
    )
    rows = json.loads(process.stdout)
    expected_rows = read_test_scores(baseline_result).values()
    assert process.stderr == ""
    assert [row["score"] for row in rows] == pytest.approx([row["score"] for row in expected_rows], rel=1e-5)
    assert [row["verdict"] == "anomalous" for row in rows] == [row["flagged"] for row in expected_rows]
    assert Image.open("heatmaps/stain/000.png").size == (64, 64)


def test_predictor_recovers_from_invalid_image(baseline_result, washer_dataset):
    Path("bad.png").write_text("not an image")
    with fairad.load(baseline_result.run_ids[1][:6], warehouse=baseline_result.warehouse) as predictor:
        with pytest.raises(fairad.InputError, match=r"bad\.png is not a PNG"):
            predictor.predict("bad.png")
        (row,) = predictor.predict(washer_dataset / "test/stain/001.png").to_pylist()
    assert row["score"] == read_test_scores(baseline_result, 1)["test/stain/001.png"]["score"]


def test_predict_rejects_modified_model_file(export_directory, washer_dataset, tmp_path):
    copy = copy_with_hard_links(export_directory, tmp_path / "copy")
    (copy / "model/bank.safetensors").replace(copy / "model/backbone.safetensors")
    with pytest.raises(fairad.RunError, match="not the file that the run published"):
        fairad.predict(copy, washer_dataset / "test/good")


def test_export_rejects_nonempty_output_directory(baseline_result, export_directory):
    with pytest.raises(fairad.InputError, match="not an empty directory"):
        fairad.export(baseline_result.run_ids[0], out=export_directory, warehouse=baseline_result.warehouse)


def test_reimported_maps_give_same_metrics_and_are_attested(
    baseline_result, export_directory, washer_dataset, tmp_path
):
    assert (export_directory / "maps/washer/test/dent/000.tiff").exists()
    copy_with_hard_links(baseline_result.warehouse, tmp_path / "fairad-results")
    result = fairad.import_maps(
        washer_dataset, name="copy", maps=export_directory / "maps", scores=export_directory / "scores.csv"
    )
    assert result.ok
    assert read_metric_values(result) == read_metric_values(baseline_result)
    assert get_check_ids(result.verdict, "attested") == {"fit_only", "frozen_before_test", "batch_independent"}
    assert "imported:copy (attested)" in fairad.compare().get_formatted_tables()[0]["model"].to_pylist()


def test_import_of_test_maps_at_native_resolution_has_no_threshold(washer_dataset, tmp_path):
    data = copy_with_hard_links(washer_dataset, tmp_path / "washer")
    for file in [*data.glob("test/good/*"), data / "test/dent/000.png", data / "ground_truth/dent/000_mask.png"]:
        save_image(file, Image.open(file).resize((200, 150), Image.Resampling.NEAREST))
    rng = np.random.default_rng(0)
    write_test_maps(data, lambda: rng.normal(size=(120, 100)))

    result = fairad.import_maps(data, name="noise", maps="maps", settings=["resolution=native"])
    (summary,) = result.summary.to_pylist()
    assert result.ok
    assert (summary["threshold"], summary["f1_score"], summary["resolution"]) == (None, None, "native")
    assert {row["width"] for row in read_stored_rows(result, "map_refs")} == {64, 100, 200}
    assert read_stored_rows(result, "pixel_evaluation")[0]["aupimo_engine"] == "fairad"
    assert "above_chance" in get_check_ids(result.verdict, "warn")


def test_import_reports_all_missing_and_invalid_inputs(export_directory, washer_dataset, tmp_path):
    maps = copy_with_hard_links(export_directory / "maps", tmp_path / "maps")
    (maps / "washer/test/good/002.tiff").unlink()
    (maps / "washer/test/good/003.tiff").unlink()
    np.save(maps / "washer/test/good/003.npy", np.full((8, 8), np.nan))
    with pytest.raises(fairad.InputError, match=r"(?s)no map .*002\.tiff.*003\.npy holds values that are not finite"):
        fairad.import_maps(washer_dataset, name="x", maps=maps)

    shutil.copyfile(export_directory / "scores.csv", "scores.csv")
    with Path("scores.csv").open("a") as file:
        file.write("test/good/000.png,test,1\n")
    with pytest.raises(fairad.InputError, match="a second score"):
        fairad.import_maps(washer_dataset, name="x", scores="scores.csv", image_only=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_import_rejects_maps_normalized_per_image(washer_dataset, dtype):
    rng = np.random.default_rng(0)

    def create_normalized_map():
        values = rng.random((16, 16))
        return ((values - values.min()) / (np.ptp(values) + 1e-8) * 255).astype(dtype)

    write_test_maps(washer_dataset, create_normalized_map)
    with pytest.raises(fairad.InputError, match="normalised image by image"):
        fairad.import_maps(washer_dataset, name="x", maps="maps", image_only=True)
