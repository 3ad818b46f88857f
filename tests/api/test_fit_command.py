"""`fit` on normal images, `test` of the stored model, and manual thresholds."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fairad
from fairad.data.images import read_image
from fairad.data.tables import read_rows
from fairad.embeddings.patch_cache import get_cached_embeddings, use_embedding_cache
from helpers import (
    copy_with_hard_links,
    get_check_ids,
    get_fit_directory,
    read_stored_rows,
    require_real_data,
    run_cli,
    save_image,
)
from toy_detectors import BatchNormalizedScores, MeanImage, NearestNeighbor


@pytest.fixture(scope="module")
def fit_result(shared_cache, washer_dataset):
    return shared_cache("fit", lambda warehouse: fairad.fit(washer_dataset, model=MeanImage(), warehouse=warehouse))


@pytest.fixture
def fit_id(fit_result):
    """A prefix of the fit's id. The default warehouse is a copy of the fit's."""
    shutil.copytree(fit_result.warehouse, "fairad-results")
    return fit_result.summary["fit_id"][0].as_py()[:8]


def read_sorted_held_out_scores(result):
    return sorted(row["score"] for row in read_stored_rows(result, "held_out_scores"))


def get_warning_images(verdict, check_id):
    return [row["images"] for row in verdict.with_status("warn") if row["check_id"] == check_id]


def test_fit_uses_normal_training_images_and_conformal_rank(fit_result):
    (summary,) = fit_result.summary.to_pylist()
    scores = read_sorted_held_out_scores(fit_result)
    assert fit_result.ok
    assert {row["path"].split("/")[0] for row in read_stored_rows(fit_result, "fit_images")} == {"train"}
    assert (summary["photos"], summary["promised_false_alarm_rate"], summary["threshold"]) == (40, 0.05, scores[38])
    top_outlier = fit_result.details["suspect_thresholds"].sort_by("rank").to_pylist()[0]
    assert (top_outlier["score"], top_outlier["threshold_without"]) == (scores[39], scores[37])

    defect_rows = fit_result.details["painted_results"].sort_by([("size", "ascending"), ("contrast", "ascending")])
    weakest_defect, *_, strongest_defect = defect_rows.to_pylist()
    assert strongest_defect["found"] == strongest_defect["painted"] > weakest_defect["found"]
    html = fairad.report(warehouse=fit_result.warehouse).read_text()
    assert "at most about 50 are rejected" in html
    assert top_outlier["path"] in html
    assert "(synthetic)" in html


def test_new_target_fpr_reuses_fit_and_unattainable_one_is_rejected(fit_result, fit_id, washer_dataset):
    result = fairad.fit(washer_dataset, model=MeanImage(), false_alarms="10%")
    threshold = result.summary["threshold"][0].as_py()
    assert result.ok
    assert get_fit_directory(result).name == get_fit_directory(fit_result).name
    assert not read_stored_rows(result, "stages")
    assert threshold == read_sorted_held_out_scores(result)[36]
    with fairad.load(fit_id) as predictor:  # a fit id selects the fit's latest threshold
        assert predictor.threshold == threshold
    with pytest.raises(fairad.InputError, match=r"needs 99 normal images .* there are 40. These can guarantee 2.44%"):
        fairad.fit(washer_dataset, model=MeanImage(), false_alarms=0.01)


@pytest.mark.slow
def test_fit_on_unlabeled_directory_groups_copies_and_lists_outlier(washer_dataset):
    directory = Path("images")
    directory.mkdir()
    for index, file in enumerate(sorted(washer_dataset.glob("train/good/*"))[:11]):
        for suffix in "ab":
            shutil.copyfile(file, directory / f"{index}{suffix}.png")
    outlier = read_image(washer_dataset / "train/good/020.png", "").copy()
    outlier[28:36, 8:16] = (255, 0, 0)
    save_image(directory / "outlier.png", outlier)

    result = fairad.fit(directory, model=NearestNeighbor(), unlinked=True)
    assert result.ok, result.outcomes
    assert read_sorted_held_out_scores(result)[0] > 0
    assert result.summary["promised_false_alarm_rate"][0].as_py() == pytest.approx(1 / 13)
    assert fairad.sql("SELECT path FROM suspects WHERE rank = 1")["path"].to_pylist() == ["outlier.png"]
    with pytest.raises(fairad.InputError, match=r"at least 10 normal images .* there are 5"):
        fairad.fit(directory, model=NearestNeighbor(), skip=["*b.png", "[0-5]a.png", "outlier.png"], unlinked=True)
    (outcome,) = fairad.fit(directory, model=BatchNormalizedScores(), unlinked=True).outcomes
    assert outcome.status == "failed"
    assert "alone" in outcome.detail


def test_run_warns_when_one_validation_image_determines_threshold(image_only_result, washer_dataset):
    assert "threshold_outliers" in get_check_ids(image_only_result.verdict, "pass")
    path = read_stored_rows(image_only_result, "held_out_scores")[0]["path"]
    data = copy_with_hard_links(washer_dataset, Path("washer"))
    save_image(data / path, 255 - read_image(washer_dataset / path, path))
    result = fairad.run(data, models=MeanImage(), image_only=True)
    assert get_warning_images(result.verdict, "threshold_outliers") == [[path]]


@pytest.mark.slow
def test_stored_model_is_tested_on_unseen_groups_only(fit_id, washer_dataset):
    data = Path("new_data")
    shutil.copytree(washer_dataset / "test/good", data / "good")
    shutil.copytree(washer_dataset / "test/stain", data / "bad")
    shutil.copyfile(washer_dataset / "train/good/003.png", data / "good/copy.png")
    Path("groups.csv").write_text("path,group\ngood/copy.png,x\ngood/000.png,x")

    result = fairad.test(fit_id, data, groups="groups.csv")
    (summary,) = result.summary.to_pylist()
    assert result.ok
    assert get_warning_images(result.verdict, "unseen_only") == [["good/000.png", "good/copy.png"]]
    assert summary["test_total"] == 13
    assert summary["fit_id"].startswith(fit_id)
    assert summary["expected_false_alarm_rate"] == 0.05
    predictions = {
        Path(row["image"]).relative_to(data).as_posix(): row for row in fairad.predict(fit_id, data).to_pylist()
    }
    for row in read_stored_rows(result, "scores"):
        prediction = predictions[row["path"]]
        assert row["score"] == prediction["score"]
        assert row["flagged"] == (prediction["verdict"] == "anomalous")

    process = run_cli("validate", "--max-false-alarms", "1%", "--max-escapes", "0.99")
    assert process.returncode == 1
    assert "Gate passed" in process.stdout
    assert "At most 99% escapes: met." in process.stdout
    assert fairad.validate(deep=True, max_escapes=0.99).meets_requirements


def test_manual_threshold_is_recorded_and_excludes_earlier_test_images(fit_id, washer_dataset):
    assert fairad.test(fit_id, washer_dataset, image_only=True).ok
    image_file = washer_dataset / "test/good/000.png"
    (row,) = fairad.predict(fairad.export(fit_id, out="model", threshold=0), image_file).to_pylist()
    assert (row["threshold"], row["verdict"], row["threshold_source"]) == (0, "anomalous", "chosen by hand")
    assert json.loads(Path("model/threshold.json").read_text())["source"] == "chosen by hand"
    assert fairad.predict(fit_id, image_file, threshold=9)["verdict"].to_pylist() == ["normal"]
    with pytest.raises(fairad.InputError, match="Another 22 are excluded"):
        fairad.test("model", washer_dataset)


def test_embedding_cache_embeds_each_image_once_across_batches(tmp_path):
    import torch

    images = np.random.default_rng(0).random((5, 4, 4, 3), np.float32)
    embedded_images = []

    def embed_batch(batch):
        embedded_images.extend(batch)
        return torch.tensor(batch) * 2

    with use_embedding_cache(tmp_path / "embeddings"):
        for indices in ([0, 1, 2], [4, 2, 0], [3, 4]):
            embeddings = get_cached_embeddings(embed_batch, images[indices], torch.device("cpu"))
            np.testing.assert_array_equal(embeddings, images[indices] * 2)
    assert len(embedded_images) == 5


@pytest.mark.real_data
def test_reencoded_training_image_is_excluded_from_test():
    root = require_real_data("magnetic_tile")
    rows = [row for row in read_rows(root / "images.csv", []) if "exp1" in row["image"]]
    normal_files = [root / row["image"] for row in rows if row["label"] == "good"]
    anomalous_files = [root / row["image"] for row in rows if row["label"] == "defect"]
    contents = {"images": normal_files[:10], "later/good": normal_files[10:13], "later/bad": anomalous_files[:2]}
    for directory, files in contents.items():
        Path(directory).mkdir(parents=True)
        for file in files:
            shutil.copy(file, directory)
    save_image(Path("later/good/reencoded.jpg"), read_image(normal_files[4], ""), quality=85)

    (run_id,) = fairad.fit("images", model=MeanImage(), unlinked=True).run_ids
    image_rows = read_stored_rows(fairad.test(run_id, "later"), "dataset_images")
    assert [row["path"] for row in image_rows if row["dropped"]] == ["good/reencoded.jpg"]
