"""An export keeps its threshold, tolerates a file manager's files, and ignores no argument."""

import json
import shutil

import pytest

import fairad
from toy_detectors import Exportable

pytestmark = pytest.mark.filterwarnings("ignore::fairad.FairadWarning")


@pytest.fixture
def manual_export(shared_cache, washer_dataset, tmp_path):
    def export_run(directory):
        warehouse = directory / "warehouse"
        (run_id,) = fairad.run(washer_dataset, models=Exportable(), image_only=True, warehouse=warehouse).run_ids
        return fairad.export(run_id, out=directory / "export", threshold=0.125, warehouse=warehouse)

    return shutil.copytree(shared_cache("manual-export", export_run), tmp_path / "exported")


def edit_json(file, removed_keys=(), **values):
    content = json.loads(file.read_text()) | values
    file.write_text(json.dumps({key: value for key, value in content.items() if key not in removed_keys}))


@pytest.mark.parametrize("is_old_export", [False, True])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_load_rejects_changed_threshold_file(manual_export, is_deleted, is_old_export):
    if is_old_export:
        edit_json(manual_export / "export.json", removed_keys=["threshold_file"])
    with fairad.load(manual_export) as predictor:
        assert predictor.threshold == 0.125
    edit_json(manual_export / "threshold.json", threshold=9)
    if is_deleted:
        (manual_export / "threshold.json").unlink()
    with pytest.raises(fairad.RunError, match=r"threshold\.json was edited, added or deleted"):
        fairad.load(manual_export)


def test_load_rejects_edited_list_of_tested_images(manual_export):
    edit_json(manual_export / "threshold.json", tested_before=[])
    with pytest.raises(fairad.RunError, match=r"threshold\.json was edited"):
        fairad.load(manual_export)


def test_load_rejects_onnx_file_without_export_record(manual_export):
    (manual_export / "threshold.json").unlink()
    (manual_export / "export.json").unlink()
    with pytest.raises(fairad.RunError, match=r"export\.json is missing"):
        fairad.load(manual_export)


def test_load_ignores_files_of_file_managers(manual_export):
    (manual_export / "model/@eaDir").mkdir()
    for name in (".DS_Store", "._mean.npy", "Thumbs.db", "desktop.ini", "@eaDir/index"):
        (manual_export / "model" / name).write_bytes(b"\0")
    with fairad.load(manual_export) as predictor:
        assert predictor.threshold == 0.125


def test_submission_rejects_image_threshold(image_only_result):
    (run_id,) = image_only_result.run_ids
    with pytest.raises(fairad.InputError, match=r"--threshold=0\.5 cannot be combined with --submission"):
        fairad.export(run_id, out="out", submission="data", threshold=0.5, warehouse=image_only_result.warehouse)
