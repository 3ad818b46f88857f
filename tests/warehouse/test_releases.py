"""The warehouse and the exports that release 0.2.0 wrote still load, and give the results that it gave."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import fairad
from archives import ReleaseArchive, assert_rows_match, assert_warehouse_results_match
from fairad.studies.classification.checkpoint import CLASSIFIER_FILENAME, ClassifierCheckpoint
from helpers import find_run_directory

PREDICTION_IMAGES = "data/washer/test/stain"
FRAMEWORK_MODELS = ("patchcore", "cae", "padim", "fit")
NUMPY_MODELS = ("module", "script")
EXPORTED_MODELS = [*(pytest.param(name, marks=pytest.mark.slow) for name in FRAMEWORK_MODELS), *NUMPY_MODELS]


@pytest.fixture(scope="session")
def extracted_release(shared_cache):
    return shared_cache("release-0.2.0", lambda directory: ReleaseArchive("0.2.0", directory))


@pytest.fixture
def release(extracted_release, tmp_path, monkeypatch):
    """A copy of the release's archive, which is the working directory."""
    release_copy = extracted_release.create_copy(tmp_path / "release")
    monkeypatch.chdir(release_copy.root_directory)
    return release_copy


def create_detector_argument(release, model_name, source_replacement=("", "")):
    """Return `detector=` for a model: None, except for the class that was defined in a script."""
    if model_name != "script":
        return None
    if importlib.util.MAGIC_NUMBER.hex() != release.expected_results["bytecode_version"]:
        pytest.skip("A script class is identified by its bytecode, which this version of Python has changed.")
    namespace = {"__name__": "__main__"}
    exec(Path("script_detector.py").read_text().replace(*source_replacement), namespace)
    return namespace["Mean"]()


@pytest.mark.slow
def test_warehouse_validates_compares_and_reports(release):
    assert_warehouse_results_match(release)
    assert set(fairad.sql("FROM audits")["category"].to_pylist()) == {"washer", "later"}
    assert f"Gate passed: {len(release.run_ids)} of" in fairad.report().read_text()


@pytest.mark.parametrize("model_name", [*EXPORTED_MODELS, pytest.param("fusion", marks=pytest.mark.slow)])
def test_stored_model_predicts_unchanged_scores(release, model_name):
    detector = create_detector_argument(release, model_name)
    predictions = fairad.predict(release.run_ids[model_name], PREDICTION_IMAGES, detector=detector)
    assert_rows_match(predictions, release.expected_results["predictions"][model_name])


@pytest.mark.parametrize("model_name", [*FRAMEWORK_MODELS, *NUMPY_MODELS])
def test_stored_export_predicts_unchanged_scores(release, model_name):
    """The exports of FRAMEWORK_MODELS run in ONNX Runtime, which loads quickly."""
    detector = create_detector_argument(release, model_name)
    predictions = fairad.predict(f"exports/{model_name}", PREDICTION_IMAGES, detector=detector, warehouse="empty")
    assert_rows_match(predictions, release.expected_results["export_predictions"][model_name])


@pytest.mark.parametrize("model_name", EXPORTED_MODELS)
def test_new_export_of_stored_model_predicts_unchanged_scores(release, model_name):
    detector = create_detector_argument(release, model_name)
    export_directory = fairad.export(release.run_ids[model_name], out="new-export", detector=detector)
    assert (export_directory / "model.onnx").exists() == (model_name in FRAMEWORK_MODELS)
    predictions = fairad.predict(export_directory, PREDICTION_IMAGES, detector=detector)
    assert_rows_match(predictions, release.expected_results["export_predictions"][model_name])


def test_edited_script_class_is_rejected(release):
    detector = create_detector_argument(release, "script", source_replacement=("maps.max", "maps.min"))
    with pytest.raises(fairad.RunError, match="the class Mean has changed"):
        fairad.predict(release.run_ids["script"], PREDICTION_IMAGES, detector=detector)


@pytest.mark.slow
def test_stored_models_accept_new_test_and_stress_runs(release):
    result = fairad.test(release.run_ids["fit"], "data/later")
    assert result.ok
    summary_rows = release.expected_results["views"]["summary"]
    (expected_row,) = (row for row in summary_rows if row["run_id"] == release.run_ids["test"])
    assert_rows_match(result.summary, [{column: expected_row[column] for column in ("threshold", "image_auroc")}])
    assert fairad.stress(release.run_ids["module"], conditions="shift", data="data/washer").ok


def test_stored_classifier_keeps_its_safetensors_keys(current_format_archive, tmp_path):
    """The keys are the names of dataclass fields."""
    run_id = current_format_archive.run_ids["classification"]
    run_directory = find_run_directory(current_format_archive.warehouse, run_id)
    ClassifierCheckpoint.load(run_directory).save(tmp_path)
    np.testing.assert_equal(load_file(tmp_path / CLASSIFIER_FILENAME), load_file(run_directory / CLASSIFIER_FILENAME))
