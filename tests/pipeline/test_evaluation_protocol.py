"""Each step of protocol fair-eval-v1, verified on complete runs."""

import csv
import hashlib
import json
import shutil

import duckdb
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import fairad
from fairad_schemas.protocols import InspectionProtocol
from helpers import (
    copy_with_hard_links,
    find_run_directory,
    get_check_ids,
    get_fit_directory,
    read_stored_rows,
    save_image,
)
from metric_oracles import compute_anomalib_aupimo
from toy_detectors import ClippedMaps, FitSpy, MeanImage, NanScores

PARTITION_DIGESTS = ("fit_digest", "validation_digest", "test_digest")


def read_partition(result, name, run_index=0):
    return [row["path"] for row in read_stored_rows(result, "split_manifest", run_index) if row["partition"] == name]


def load_arrays(directory):
    return np.stack([np.load(file) for file in sorted(directory.glob("*.npy"))])


def test_both_baselines_get_scikit_learn_split(baseline_result):
    train_paths = [f"train/good/{index:03}.png" for index in range(40)]
    fit_paths, validation_paths = train_test_split(train_paths, test_size=0.15, random_state=42)
    for run_index in (0, 1):
        assert read_partition(baseline_result, "fit", run_index) == fit_paths
        assert read_partition(baseline_result, "validation", run_index) == validation_paths
        assert read_partition(baseline_result, "test", run_index) == sorted(read_partition(baseline_result, "test"))
    expected_digest = hashlib.sha256("\n".join(fit_paths).encode()).hexdigest()
    assert baseline_result.summary["fit_digest"].to_pylist() == [expected_digest] * 2


def test_detector_receives_exactly_the_fit_images(washer_dataset):
    result = fairad.run(washer_dataset, models=FitSpy(), image_only=True)
    received = np.load(get_fit_directory(result) / "model/seen.npy")
    expected = [np.asarray(Image.open(washer_dataset / path)) / 255 for path in read_partition(result, "fit")]
    np.testing.assert_allclose(received, expected, atol=1e-6)


def test_memory_bank_rows_come_from_fit_images(baseline_result):
    image_rows = read_stored_rows(baseline_result, "fit_images")
    assert [row["path"] for row in image_rows] == read_partition(baseline_result, "fit")
    bank_rows = [bank_row for row in image_rows for bank_row in row["coreset_rows"]]
    patch_count = 34 * 64
    assert len(set(bank_rows)) == int(0.1 * patch_count)
    assert max(bank_rows) < patch_count


def test_threshold_is_quantile_of_validation_scores(baseline_result):
    for run_index, threshold in enumerate(baseline_result.summary["threshold"].to_pylist()):
        rows = read_stored_rows(baseline_result, "scores", run_index)
        assert threshold == np.quantile([row["score"] for row in rows if row["partition"] == "validation"], 0.95)
        assert all(row["flagged"] == (row["score"] > threshold) for row in rows if row["partition"] == "test")


@pytest.mark.parametrize("modified_partition", ["test", "validation"])
def test_threshold_depends_on_validation_scores_only(image_only_result, washer_dataset, tmp_path, modified_partition):
    data = copy_with_hard_links(washer_dataset, tmp_path / "washer")
    for path in read_partition(image_only_result, modified_partition):
        save_image(data / path, np.asarray(Image.open(data / path)) // 2 + 120)
    result = fairad.run(data, models=MeanImage(), image_only=True)
    (original,) = image_only_result.summary.to_pylist()
    (modified,) = result.summary.to_pylist()
    assert read_stored_rows(result, "scores") != read_stored_rows(image_only_result, "scores")
    assert (modified["threshold"] == original["threshold"]) == (modified_partition == "test")
    assert all(modified[name] == original[name] for name in PARTITION_DIGESTS)
    if modified_partition == "test":
        assert "threshold_holds" in get_check_ids(result.verdict, "warn")


@pytest.mark.parametrize("run_index", [0, 1])
def test_pixel_metrics_match_oracles_on_canonical_arrays(baseline_result, run_index):
    directory = find_run_directory(baseline_result.warehouse, baseline_result.run_ids[run_index])
    summary = baseline_result.summary.to_pylist()[run_index]
    maps = load_arrays(directory / "maps/test")
    masks = load_arrays(directory / "masks")
    assert maps.shape == masks.shape == (22, 256, 256)
    assert (maps.dtype, masks.dtype) == (np.float32, bool)
    assert summary["pixel_auroc"] == pytest.approx(roc_auc_score(masks.ravel(), maps.ravel()), abs=1e-12)
    expected_aupimo = np.nanmean(compute_anomalib_aupimo(maps, masks, (1e-5, 1e-4), 50_000))
    assert summary["pixel_aupimo"] == pytest.approx(expected_aupimo)
    assert (summary["aupimo_fpr_lower"], summary["aupimo_fpr_upper"]) == (1e-5, 1e-4)
    assert summary["aupimo_num_thresholds"] == 50_000


def test_failed_metric_or_score_fails_run_and_keeps_fit(washer_dataset):
    result = fairad.run(washer_dataset, models=[ClippedMaps(), NanScores()])
    clipped_outcome, nan_outcome = result.outcomes
    assert not result.ok
    assert not result.run_ids
    assert "clipped" in clipped_outcome.detail
    assert "NaN" in nan_outcome.detail
    assert (result.warehouse / "fits" / clipped_outcome.identity.fit_id / "model/mean.npy").exists()


def test_same_request_is_cache_hit_and_other_protocol_is_not(image_only_result, washer_dataset, tmp_path):
    copy_with_hard_links(image_only_result.warehouse, tmp_path / "fairad-results")
    moved_dataset = copy_with_hard_links(washer_dataset, tmp_path / "moved/washer")
    (outcome,) = fairad.run(moved_dataset, models=MeanImage(), image_only=True).outcomes
    assert (outcome.status, outcome.run_id) == ("cached", image_only_result.run_ids[0])

    result = fairad.run(washer_dataset, models=MeanImage(), image_only=True, settings={"conformal_rate": 0.3})
    (summary,) = result.summary.to_pylist()
    assert result.ok
    assert result.outcomes[0].status == "ran"
    assert summary["protocol"] == "fair-eval-v1+conformal_rate-0.3+image_only"
    assert summary["threshold"] == sorted(row["score"] for row in read_stored_rows(result, "scores")[:6])[4]
    assert summary["expected_false_alarm_rate"] == pytest.approx(2 / 7)


def test_every_parameter_changes_protocol_name():
    values = {
        "split_seed": 1,
        "resolution": "native",
        "aupimo_num_thresholds": 1000,
        "aupimo_fpr_lower": 1e-6,
        "resamples": 200,
        "conformal_rate": 0.1,
        "region": "0123abcd",
        "seen": "0123abcd",
        "stress": "shift-2",
        "shots": 4,
        "pool": "0123abcd",
        "splitter": "last_8",
    }
    for name, default in InspectionProtocol():
        protocol = InspectionProtocol(**{name: values.get(name, True if default is False else 0.5)})
        assert protocol.name.startswith(f"fair-eval-v1+{name}")
        assert InspectionProtocol.from_parameters(protocol.to_parameters()) == protocol


def test_metadata_summary_and_database_record_evidence(baseline_result):
    warehouse = baseline_result.warehouse
    run_id = baseline_result.run_ids[0]
    identity = json.loads((find_run_directory(warehouse, run_id) / "metadata.json").read_text())["identity"]
    counts = {"train_normal": 34, "val_normal": 6, "test_total": 22, "split_seed": 42}
    expected_evidence = counts | {"threshold_source": "normal_validation", "threshold_method": "quantile"}
    expected_parameters = {"resolution": "256", "validation_fraction": "0.15", "aupimo_fpr_lower": "1e-05"}
    assert identity["evidence"].items() >= expected_evidence.items()
    assert identity["parameters"].items() >= expected_parameters.items()
    assert {"metric_code", "weights", "torch", "fit_source"} <= identity["implementation"].keys()

    with (warehouse / "metrics_summary.csv").open() as file:
        row = next(row for row in csv.DictReader(file) if row["run_id"] == run_id)
    assert all(row[name] == str(identity["evidence"][name]) for name in (*counts, *PARTITION_DIGESTS))
    assert (row["protocol"], row["canonical_height"], row["accepted"]) == ("fair-eval-v1", "256", "True")

    shutil.copyfile(warehouse / "warehouse.duckdb", "copy.duckdb")
    with duckdb.connect("copy.duckdb", read_only=True) as connection:
        assert connection.sql("SELECT count(*) FROM summary WHERE accepted").fetchall() == [(2,)]
        assert connection.sql("FROM check_fit_only").fetchall() == []
