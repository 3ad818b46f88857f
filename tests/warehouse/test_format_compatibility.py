"""A warehouse of any format version loads completely, and gives the results that its release gave."""

import json
import sys
from pathlib import Path

import pytest
from pydantic import create_model

import fairad
from archives import ArchivedWarehouse, assert_rows_match, assert_warehouse_results_match
from fairad_schemas import protocols
from fairad_schemas.metadata import FORMAT_VERSION
from fairad_warehouse.files import compute_directory_sha256
from helpers import find_run_directory, get_check_ids
from run_editor import RunEditor
from toy_detectors import MeanImage

PREDICTION_IMAGES = "data/washer/test/stain"
ARCHIVED_PROTOCOL = {"resolution": 64, "aupimo_fpr_lower": 1e-3, "aupimo_fpr_upper": 1e-2, "resamples": 200}

only_format_1 = pytest.mark.parametrize("extracted_archive", [1], ids=["format 1"], indirect=True)


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="format {}".format)
def extracted_archive(request, shared_cache):
    version = request.param
    if version == FORMAT_VERSION:
        return request.getfixturevalue("current_format_archive")
    return shared_cache(f"format-{version}", lambda directory: ArchivedWarehouse(version, directory))


@pytest.fixture
def archive(extracted_archive, tmp_path, monkeypatch):
    """A copy of the archive, which is the working directory."""
    archive_copy = extracted_archive.create_copy(tmp_path / "archive")
    monkeypatch.chdir(archive_copy.root_directory)
    return archive_copy


def create_run_editor(archive, run_name):
    return RunEditor(find_run_directory(archive.warehouse, archive.run_ids[run_name]))


def assert_predictions_match(model, archive, run_name):
    assert_rows_match(fairad.predict(model, PREDICTION_IMAGES), archive.expected_results["predictions"][run_name])


@pytest.mark.slow
def test_archived_warehouse_gives_unchanged_results_and_accepts_new_runs(archive):
    run_hashes = {directory: compute_directory_sha256(directory) for directory in archive.warehouse.glob("*-v1*/*")}
    assert_warehouse_results_match(archive)
    report_html = fairad.report().read_text()
    assert f"Gate passed: {len(archive.run_ids)} of" in report_html
    assert "images are linked to another" in report_html
    joined_table = fairad.sql("FROM summary JOIN fits USING (fit_id) JOIN requests USING (run_id)")
    assert len(joined_table) == len(archive.expected_results["views"]["summary"])
    assert fairad.sql(f"FROM fit_evidence WHERE run_id = '{archive.run_ids['patchcore']}'").num_rows == 34

    assert fairad.run("data/washer", models=MeanImage(), settings=ARCHIVED_PROTOCOL).ok
    assert fairad.validate().passed
    assert len(fairad.compare(metric="pixel_auroc").leaderboard) == 4
    assert {directory: compute_directory_sha256(directory) for directory in run_hashes} == run_hashes


@pytest.mark.slow
def test_archived_models_and_export_predict_unchanged_scores(archive):
    for run_name in ("cae", "own"):
        assert_predictions_match(archive.run_ids[run_name], archive, run_name)
    assert_predictions_match("export", archive, "patchcore")
    fairad.export(archive.run_ids["own"], out="new-export")
    assert_predictions_match("new-export", archive, "own")


@pytest.mark.parametrize("is_dataset_available", [True, False])
def test_predict_rejects_edited_custom_detector(archive, is_dataset_available):
    if is_dataset_available:
        data_directory = str(archive.root_directory / "data")
        editor = create_run_editor(archive, "own")
        editor.update_metadata(lambda metadata: metadata["context"].update(data=data_directory))
    source_file = Path("stored_detector.py")
    edited_source = source_file.read_text().replace("** self.power", "** self.power / 2")
    source_file.unlink()  # it is a hard link into the shared archive
    source_file.write_text(edited_source)
    with pytest.raises(fairad.RunError, match="revert the change"):
        fairad.predict(archive.run_ids["own"], PREDICTION_IMAGES)


@only_format_1
def test_format_1_context_cannot_change_scores(archive):
    editor = create_run_editor(archive, "own")

    def update_detector_context(**values):
        editor.update_metadata(lambda metadata: metadata["context"]["detector"].update(values))

    update_detector_context(target="os:system", arguments={"power": 1})
    assert_predictions_match(editor.run_id, archive, "own")
    update_detector_context(input_size=64)
    with pytest.raises(fairad.RunError, match="has input_size=32"):
        fairad.predict(editor.run_id, PREDICTION_IMAGES)


@only_format_1
def test_gate_detects_faults_in_format_1(archive):
    create_run_editor(archive, "patchcore").execute_sql("DELETE FROM fit_evidence WHERE position > 30")
    (find_run_directory(archive.warehouse, archive.run_ids["cae"]) / "scores.parquet").unlink()
    assert get_check_ids(fairad.validate(), "fail") >= {"fit_only", "files_intact"}


@pytest.mark.slow
def test_new_protocol_parameter_keeps_stored_runs_accepted(archive, monkeypatch):
    extended_protocols = tuple(
        create_model(protocol_class.__name__, __base__=protocol_class, margin=(float, 0.5))
        for protocol_class in protocols.PROTOCOLS
    )
    for name, module in list(sys.modules.items()):
        if name.startswith("fairad_") and hasattr(module, "PROTOCOLS"):
            monkeypatch.setattr(module, "PROTOCOLS", extended_protocols)
    verdict = fairad.validate()
    assert verdict.passed
    assert len(verdict.runs) == len(archive.run_ids)
    assert fairad.sql("SELECT DISTINCT value FROM parameters WHERE name = 'margin'").to_pylist() == [{"value": "0.5"}]


def test_run_id_is_verified_against_stored_identity_json(current_format_archive, tmp_path):
    """The pydantic model would restore the removed key from its default, and so hide the edit."""
    run_directory = current_format_archive.copy_study("class_split", tmp_path / "copy")
    RunEditor(run_directory).update_metadata(lambda metadata: metadata["identity"].pop("replaces"))
    assert json.loads((run_directory / "metadata.json").read_text())["run_id"] == run_directory.name
    assert get_check_ids(fairad.validate(warehouse=tmp_path / "copy"), "fail") == {"run_identity"}
