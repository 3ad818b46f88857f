"""`run --evaluate-on validation` leaves the test set unopened, and its runs never count as tests."""

import csv
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import fairad
from fairad.data.dataset import DataSource
from fairad.data.layouts import parquet_images
from fairad.data.manifest import TEST_SET_REASON
from fairad.data.synthetic import generate_synthetic_category
from fairad.validation.validation_trials import ON_VALIDATION_NOTE
from fairad_cli.output.run import print_inspection_results
from helpers import copy_with_hard_links, find_run_directory, get_check_ids, read_stored_rows
from run_editor import RunEditor
from toy_detectors import MeanImage

TRIALS_SENTENCE = "Tried on validation before the test: 2 settings in 2 runs."
_recordings: list[set[Path]] = []


def _record_open_event(event, arguments):
    if _recordings and event == "open" and isinstance(arguments[0], str | os.PathLike):
        _recordings[-1].add(Path(arguments[0]))


sys.addaudithook(_record_open_event)


@contextmanager
def record_opened_files():
    _recordings.append(set())
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def list_test_files(dataset):
    masks = dataset.glob("ground_truth/*/*.png")
    return {*dataset.glob("test/*/*.png"), *masks}


def create_dataset(directory):
    """The validation images have the same file names as the test images."""
    sizes = {"normal_test_count": 6, "count_per_defect_type": 2, "image_size": 64}
    dataset = generate_synthetic_category(directory / "washer", train_count=40, **sizes)
    other = generate_synthetic_category(directory / "other", train_count=0, seed=1, **sizes)
    (other / "test").rename(dataset / "val")
    (other / "ground_truth").rename(dataset / "ground_truth" / "val")
    return dataset


@pytest.fixture(scope="module")
def dataset(shared_cache):
    return shared_cache("validation_data", create_dataset)


@pytest.fixture(scope="module")
def validation_result(shared_cache, dataset):
    def run_two_settings(warehouse):
        models = [MeanImage(), MeanImage(blur=3)]
        with record_opened_files() as opened_files:
            return fairad.run(dataset, models=models, evaluate_on="validation", warehouse=warehouse), opened_files

    return shared_cache("on_validation", run_two_settings)


@pytest.fixture
def result(validation_result):
    """The result, with a copy of its warehouse as the default one."""
    result, _ = validation_result
    shutil.copytree(result.warehouse, "fairad-results")
    return result


def write_table(dataset, layout):
    rows = []
    for file in sorted(dataset.glob("[tv]*/*/*.png")):
        split, label, _ = file.relative_to(dataset).parts
        mask = dataset / "ground_truth" / ("val" if split == "val" else "") / label / f"{file.stem}_mask.png"
        is_normal = label == "good"
        rows.append({"image": file, "label": "good" if is_normal else "bad", "split": split})
        rows[-1]["mask"] = None if is_normal else mask
    if layout == "embedded":
        records = [row | {key: row[key] and row[key].read_bytes() for key in ("image", "mask")} for row in rows]
        pq.write_table(pa.Table.from_pylist(records), "images.parquet")
        return Path("images.parquet")
    with Path("images.csv").open("w") as stream:
        writer = csv.DictWriter(stream, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return Path("images.csv")


@pytest.mark.parametrize("layout", ["directories", "table"])
def test_layout_opens_no_test_file(dataset, layout):
    data = write_table(dataset, layout) if layout == "table" else dataset

    def load_category(skips_test_set):
        with record_opened_files() as opened_files:
            (category,) = DataSource(data, skips_test_set=skips_test_set).load_dataset().categories
        return category, {Path(os.path.normpath(file)) for file in opened_files} & list_test_files(dataset)

    category, opened_test_files = load_category(skips_test_set=True)
    assert not opened_test_files
    assert not category.problems
    assert sum(entry.reason == TEST_SET_REASON for entry in category.other_files) == len(list_test_files(dataset))
    validation_samples = [sample for sample in category.samples if sample.split == "validation"]
    assert {sample.file.resolve() for sample in validation_samples} == set(dataset.glob("val/*/*.png"))
    assert all("val" in sample.masks[0].parts for sample in validation_samples if sample.is_anomaly)
    if layout == "directories":
        assert load_category(skips_test_set=False)[1] == list_test_files(dataset)


def test_embedded_test_images_are_not_extracted(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_images, "get_extracted_images_directory", lambda: tmp_path / "extracted")
    DataSource(write_table(dataset, "embedded"), skips_test_set=True).load_dataset()
    extracted_contents = {file.read_bytes() for file in (tmp_path / "extracted").rglob("*") if file.is_file()}
    assert extracted_contents == {file.read_bytes() for file in set(dataset.rglob("*.png")) - list_test_files(dataset)}


@pytest.mark.parametrize(
    ("removed_directories", "message"),
    [
        (["val", "ground_truth"], "needs normal and anomalous validation images, and has 0 and 0"),
        (["val/good"], "needs normal and anomalous validation images, and has 0 and 6"),
        (["test", "ground_truth"], "has no test set"),
    ],
)
def test_missing_split_raises_error_with_remedy(dataset, removed_directories, message):
    data = copy_with_hard_links(dataset, "washer")
    for name in removed_directories:
        shutil.rmtree(data / name)
    with pytest.raises(fairad.InputError, match=message) as error:
        DataSource(data, skips_test_set=True).load_dataset()
    assert "val/good" in str(error.value)


def test_unknown_split_name_is_rejected(dataset):
    with pytest.raises(fairad.InputError, match="Did you mean 'validation'"):
        fairad.run(dataset, evaluate_on="validaton")


@pytest.mark.slow
def test_run_evaluates_validation_images_and_opens_no_test_file(dataset, validation_result, capsys):
    result, opened_files = validation_result
    assert result.ok, result.verdict.with_status("fail")
    assert opened_files >= set(dataset.glob("val/*/*.png"))
    assert not opened_files & list_test_files(dataset)
    assert set(result.summary["protocol"].to_pylist()) == {"fair-eval-v1+on_validation"}
    directories = {(row["partition"], row["path"].split("/")[0]) for row in read_stored_rows(result, "split_manifest")}
    assert directories == {("fit", "train"), ("validation", "train"), ("test", "val")}
    rows = [row for row in read_stored_rows(result, "scores") if row["partition"] == "test"]
    expected_auroc = roc_auc_score(["/good/" not in row["path"] for row in rows], [row["score"] for row in rows])
    assert result.summary["image_auroc"][0].as_py() == pytest.approx(expected_auroc)
    print_inspection_results(result)
    assert ON_VALIDATION_NOTE in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_corrupt_test_files_change_no_run(dataset, result):
    data = copy_with_hard_links(dataset, "washer")
    for file in list_test_files(data):
        file.unlink()
        file.write_bytes(b"corrupt")
    shutil.rmtree("fairad-results/cache", ignore_errors=True)
    assert fairad.run(data, models=MeanImage(), evaluate_on="validation").run_ids[0] in result.run_ids
    with record_opened_files() as opened_files:
        verdict = fairad.validate(deep=True, max_escapes="99%")
    assert verdict.passed
    assert opened_files >= set(dataset.glob("val/*/*.png"))
    assert not opened_files & list_test_files(dataset)
    assert not verdict.meets_requirements


@pytest.mark.slow
def test_validation_runs_are_not_tests_and_later_test_counts_them(dataset, result, capsys):
    data = copy_with_hard_links(dataset, "washer")
    shutil.copy(data / "val/dent/000.png", data / "test/dent/copy.png")
    shutil.copy(data / "ground_truth/val/dent/000_mask.png", data / "ground_truth/dent/copy_mask.png")
    test_result = fairad.run(data, models=MeanImage())
    print_inspection_results(test_result)
    assert TRIALS_SENTENCE in " ".join(capsys.readouterr().out.split())

    def query_run_ids(view):
        return set(fairad.sql(f"SELECT run_id FROM {view}")["run_id"].to_pylist())

    assert query_run_ids("summary") == query_run_ids("requirements(0.99, 0.99)") == set(test_result.run_ids)
    assert query_run_ids("validation_trials WHERE validation_settings_tried = 2") == set(test_result.run_ids)
    assert query_run_ids("validation_summary") == set(result.run_ids)
    verdict = fairad.validate(result.run_ids[0], max_false_alarms="99%")
    assert verdict.requirements["answer"].to_pylist() == ["not shown"]
    assert "test_unopened" not in get_check_ids(result.verdict, "warn")
    warned_images = {row["check_id"]: row["images"] for row in verdict.with_status("warn")}
    assert warned_images["test_unopened"] == ["val/dent/000.png"]

    comparison = fairad.compare(paper=True)
    assert set(comparison.leaderboard["protocol"].to_pylist()) == {"fair-eval-v1+on_validation"}
    assert comparison.conclusions[0].startswith(ON_VALIDATION_NOTE)
    assert "test set" not in comparison.conclusions[0]
    validation_table, test_table = sorted(comparison.paper, key=lambda table: table.protocol)
    assert TRIALS_SENTENCE in test_table.text("latex")
    assert ON_VALIDATION_NOTE in validation_table.text("latex")
    assert "validation" in validation_table.text("csv")
    page = fairad.report(out="report.html").read_text()
    assert page.count(TRIALS_SENTENCE) == 2  # with the results, and in the methods
    assert ON_VALIDATION_NOTE in page


@pytest.mark.slow
def test_stored_model_is_not_tested_on_its_validation_images(dataset, result):
    with pytest.raises(fairad.InputError, match="is on validation"):
        fairad.stress(result.run_ids[0])
    with pytest.warns(fairad.FairadWarning) as warnings:
        card = (fairad.export(result.run_ids[0], out="export", onnx=False) / "README.md").read_text()
    assert any("validation set, which is not a test" in str(warning.message) for warning in warnings)
    assert "no test that counts" in card
    assert "test images of" not in card

    shutil.copytree(dataset / "test", "mixed")
    shutil.copy(dataset / "val/good/000.png", "mixed/good/selected.png")
    test_result = fairad.test(result.run_ids[0], "mixed", unlinked=True)
    assert [row["path"] for row in read_stored_rows(test_result, "dataset_images") if row["dropped"]] == [
        "good/selected.png"
    ]
    assert test_result.details["validation_trials"]["validation_settings_tried"].to_pylist() == [2]


@pytest.mark.slow
def test_gate_detects_opened_test_set(result):
    faults = {
        "was opened": "UPDATE dataset_images SET given_split = 'test' WHERE path = 'val/good/000.png'; "
        "UPDATE scores SET path = 'test/good/000.png' WHERE path = 'val/good/001.png'",
        "lists no test set": f"DELETE FROM ledger WHERE reason = '{TEST_SET_REASON}'",
    }
    for run_id, statements in zip(result.run_ids, faults.values(), strict=True):
        RunEditor(find_run_directory("fairad-results", run_id)).execute_sql(statements)
    verdict = fairad.validate()
    failures = {row["scope"]: row for row in verdict.with_status("fail") if row["check_id"] == "test_unopened"}
    for run_id, message in zip(result.run_ids, faults, strict=True):
        assert message in failures[run_id]["detail"]
    assert failures[result.run_ids[0]]["images"] == ["test/good/000.png", "val/good/000.png"]
