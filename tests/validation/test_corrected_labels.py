"""A test with corrected labels reuses the scores, replaces the earlier test, and cannot meet a limit unnoticed."""

import csv
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import fairad
from fairad.data.synthetic import generate_synthetic_category
from fairad.pipeline.label_table import LABELS, LabelRow, build_label_rows
from fairad.validation.requirements import format_requirement_result
from fairad_cli.main import app
from fairad_warehouse.store import Warehouse
from helpers import copy_with_hard_links, find_run_directory, get_check_ids, read_stored_rows
from run_editor import RunEditor
from toy_detectors import MeanImage

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::fairad.FairadWarning")]

MAX_FPR = 0.25
"""The 15 true negatives meet this limit, and with the 5 false positives they do not."""


@dataclass(frozen=True)
class FirstTest:
    dataset: Path
    run_id: str
    scores: dict[str, dict]


@pytest.fixture
def first(shared_cache):
    """The model `ring` with one test. The default warehouse is a copy of theirs."""

    def fit_and_test(directory):
        options = {"train_count": 20, "normal_test_count": 20, "count_per_defect_type": 3, "image_size": 64}
        dataset = generate_synthetic_category(directory / "parts", **options)
        warehouse = directory / "warehouse"
        fairad.fit(dataset, model=MeanImage(), name="ring", false_alarms=0.3, warehouse=warehouse)
        result = fairad.test("ring", dataset, settings={"protocol.resolution": 128}, warehouse=warehouse)
        return FirstTest(dataset, result.run_ids[0], {row["path"]: row for row in read_stored_rows(result, "scores")})

    first_test = shared_cache("corrected-labels", fit_and_test)
    copy_with_hard_links(first_test.dataset.with_name("warehouse"), "fairad-results")
    return first_test


def list_errors(first, is_anomaly):
    errors = [path for path, row in first.scores.items() if row["flagged"] == ("good" in path) == (not is_anomaly)]
    assert errors
    return errors


def write_labels(run_id, flipped_paths, omitted_paths=(), delimiter=","):
    rows = build_label_rows(Warehouse(None).find_run(run_id))
    for path in flipped_paths:
        rows[path] = rows[path]._replace(label=LABELS[rows[path].label == "good"])
    file = Path("downloads/labels.csv")
    file.parent.mkdir(exist_ok=True)
    with file.open("w", encoding="utf-8-sig", newline="") as stream:
        kept_rows = [row for path, row in rows.items() if path not in omitted_paths]
        csv.writer(stream, delimiter=delimiter).writerows([LabelRow._fields, *reversed(kept_rows)])
    return file


def run_without_detector(model, data):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delattr(MeanImage, "score")
        monkeypatch.delattr(MeanImage, "load")
        result = fairad.test(model, data)
    assert result.ok, (result.outcomes, result.verdict.with_status("fail"))
    return result


def get_requirement(model="ring"):
    (row,) = fairad.validate(model, max_false_alarms=MAX_FPR).requirements.to_pylist()
    return row


def query_column(query):
    return fairad.sql(query)[0].to_pylist()


def test_relabeled_normal_image_loses_its_mask_and_maps_are_reused(first):
    false_negatives = list_errors(first, is_anomaly=True)
    table = write_labels(first.run_id, false_negatives, delimiter=";")
    result = run_without_detector("ring", table)
    (summary,) = result.summary.to_pylist()
    assert (summary["resolution"], summary["false_negatives"]) == ("128", 0)
    assert summary["pixel_aupimo"] is not None
    labels = ["good" not in path and path not in false_negatives for path in first.scores]
    scores = [row["score"] for row in first.scores.values()]
    assert summary["image_auroc"] == pytest.approx(roc_auc_score(labels, scores))
    maps = [
        np.load(find_run_directory("fairad-results", run_id) / "maps/test/00003.npy")
        for run_id in (first.run_id, summary["run_id"])
    ]
    np.testing.assert_array_equal(*maps)
    assert fairad.validate(deep=True).passed

    assert query_column("SELECT run_id FROM summary") == result.run_ids
    assert query_column(f"SELECT count(*) FROM scores WHERE run_id = '{first.run_id}'") == [29]
    assert [outcome.status for outcome in run_without_detector("ring", table).outcomes] == ["cached"]
    fairad.retire(result.run_ids[0], why="wrong file")
    assert query_column("SELECT run_id FROM summary") == [first.run_id]


def test_relabeling_every_error_meets_limit_only_after_sign_off(first):
    result = run_without_detector("ring", write_labels(first.run_id, list_errors(first, is_anomaly=False)))
    (run_id,) = result.run_ids
    assert "labels_unchanged" in get_check_ids(result.verdict, "warn")
    row = get_requirement()
    assert (row["answer"], row["rate"], row["needs_review"], row["parts_needed"]) == ("not shown", 0, True, None)
    assert f"fairad review {run_id[:8]}" in format_requirement_result(row)
    assert get_requirement(first.run_id)["evidence_run"] == run_id

    fairad.review(run_id[:8], by="Kim")
    message = format_requirement_result(get_requirement())
    changes = "5 labels (0 to good, 5 to defective), signed off by Kim"
    assert ": met." in message
    assert changes in message
    assert changes in (fairad.export("ring", out="export", onnx=False) / "README.md").read_text()
    assert "0 from defective to good and 5 from good to defective" in fairad.report().read_text()
    assert changes in CliRunner().invoke(app, ["models"]).output


def test_omitting_errors_replaces_nothing_and_meets_no_limit(first):
    """Relabeling as normal makes the new test the larger one, which decides."""
    false_negatives = list_errors(first, is_anomaly=True)
    table = write_labels(first.run_id, false_negatives, omitted_paths=list_errors(first, is_anomaly=False))
    options = {"train_count": 1, "normal_test_count": 6, "count_per_defect_type": 1, "image_size": 64, "seed": 5}
    new_images = generate_synthetic_category(Path("new").absolute(), **options).glob("test/good/*.png")
    with table.open("a") as stream:
        stream.writelines(f"{file},good,,,,{file.name},parts\n" for file in sorted(new_images))
    result = fairad.test("ring", table)
    assert set(query_column("SELECT run_id FROM summary")) == {first.run_id, *result.run_ids}
    max_fpr = result.metrics.filter(result.metrics["metric"].to_numpy() == "false_alarm_rate")["ci_high"][0].as_py()
    (row,) = fairad.validate("ring", max_false_alarms=max_fpr).requirements.to_pylist()
    assert (row["evidence_run"], row["omitted_errors"]) == (result.run_ids[0], 5)
    assert (row["answer"], row["needs_review"]) == ("not shown", True)


def test_moving_files_corrects_labels_and_moving_back_is_recorded_too(first):
    dataset = Path(shutil.copytree(first.dataset, "parts", copy_function=os.link))
    path = list_errors(first, is_anomaly=False)[0]
    (dataset / path).rename(dataset / "test/dent/moved.png")
    (moved_id,) = run_without_detector("ring", dataset).run_ids
    (restored_id,) = run_without_detector("ring", first.dataset).run_ids
    assert query_column("SELECT run_id FROM summary") == [restored_id]
    assert set(query_column("SELECT concat_ws(' ', run_id, change, path) FROM label_changes")) == {
        f"{moved_id} to_anomalous test/dent/moved.png",
        f"{restored_id} to_normal {path}",
    }


def test_corrected_run_keeps_its_fit_gated_and_its_unlinked_protocol(washer_dataset):
    Path("parts").mkdir()
    for name, source in {"good": "train/good", "bad": "test/dent"}.items():
        shutil.copytree(washer_dataset / source, f"parts/{name}", copy_function=os.link)
    (run_id,) = fairad.run("parts", models=MeanImage(), unlinked=True).run_ids
    Path("parts/bad/000.png").rename("parts/good/moved.png")
    result = run_without_detector(run_id, "parts")
    assert "+unlinked" in result.summary["protocol"][0].as_py()
    assert set(fairad.validate().runs["run_id"].to_pylist()) == {run_id, *result.run_ids}
    row = get_requirement(run_id)
    assert (row["evidence_run"], row["to_normal"], row["unlinked"]) == (result.run_ids[0], 1, True)


def test_scores_of_rejected_test_are_not_reused(first):
    table = write_labels(first.run_id, list_errors(first, is_anomaly=True))
    with table.open("a") as stream:  # a group, so that no audit runs
        stream.write(f"{first.dataset}/train/good/000.png,good,,,,seen,parts\n")
    RunEditor(find_run_directory("fairad-results", first.run_id)).execute_sql("UPDATE scores SET score = 0")
    result = fairad.test("ring", table)
    scores = sorted(row["score"] for row in read_stored_rows(result, "scores"))
    assert scores == pytest.approx(sorted(row["score"] for row in first.scores.values()))


def test_gate_detects_faults_in_corrected_test(first):
    (run_id,) = run_without_detector("ring", write_labels(first.run_id, list_errors(first, is_anomaly=False))).run_ids
    RunEditor(find_run_directory("fairad-results", run_id)).execute_sql(
        "UPDATE scores SET score = 2 * score WHERE position = 1; UPDATE split_manifest SET is_anomaly = false; "
        "DELETE FROM split_manifest WHERE position = 0"
    )
    details = " ".join(query_column("SELECT detail FROM check_labels_unchanged WHERE status = 'fail'"))
    for message in ("does not have its score", "does not have the label", "of the replaced test"):
        assert message in details
