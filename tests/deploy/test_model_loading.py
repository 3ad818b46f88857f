"""`load` and `predict` use exactly the model that was evaluated, or raise an error."""

import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pytest

import fairad
from fairad_schemas.digests import compute_short_digest
from fairad_warehouse.files import create_file_record, read_parquet, write_parquet
from helpers import read_stored_rows, wait_until
from toy_detectors import Interruptible, MeanImage


@pytest.fixture
def export_directory(shared_cache, image_only_result, tmp_path):
    def export_run(directory):
        run_id = image_only_result.run_ids[0]
        return fairad.export(run_id, out=directory / "export", warehouse=image_only_result.warehouse)

    return shutil.copytree(shared_cache("image-only-export", export_run), tmp_path / "exported")


@contextmanager
def edit_json(file):
    content = json.loads(file.read_text())
    yield content
    file.write_text(json.dumps(content))


def rewrite_fit_identity(directory, **fields):
    """Change the fit's identity and recompute both ids, so that all hashes match, as in an untrusted export."""
    with edit_json(directory / "fit.json") as fit_metadata:
        fit_metadata["identity"].update(fields, code={})
        fit_metadata["fit_id"] = compute_short_digest(fit_metadata["identity"])
    with edit_json(directory / "metadata.json") as run_metadata:
        run_metadata["identity"]["evidence"]["fit_id"] = fit_metadata["fit_id"]
        run_metadata["run_id"] = compute_short_digest(run_metadata["identity"])


def read_scores_by_path(result):
    return {row["path"]: row["score"] for row in read_stored_rows(result, "scores")}


def predict_score(predictor, file):
    return predictor.predict(file)["score"][0].as_py()


@pytest.mark.parametrize(
    "fields",
    [
        {"detector": "toy_detectors:InvertedScores"},
        {"arguments": {"blur": 9}},
        {"preprocessing": {"input_size": 32, "white_level": 65535}},
        {"preprocessing": {"input_size": 64, "white_level": 4095}},
    ],
    ids=str,
)
def test_predict_rejects_edited_fit_identity(export_directory, washer_dataset, fields):
    with edit_json(export_directory / "fit.json") as fit_metadata:
        fit_metadata["identity"].update(fields)
    with pytest.raises(fairad.RunError, match="was edited"):
        fairad.predict(export_directory, washer_dataset / "test/good")


def test_load_rejects_added_model_file(export_directory):
    (export_directory / "model/extra.npy").touch()
    with pytest.raises(fairad.RunError, match="not the model that was frozen"):
        fairad.load(export_directory)


def test_load_rejects_edited_threshold(export_directory):
    file = export_directory / "thresholds.parquet"
    table = read_parquet(file)
    write_parquet(file, table.set_column(table.column_names.index("threshold"), "threshold", pa.array([9.0])))
    with edit_json(export_directory / "metadata.json") as run_metadata:
        run_metadata["files"][file.name] = dict(create_file_record(file))
    with pytest.raises(fairad.RunError, match="does not follow"):
        fairad.load(export_directory)


def test_load_rejects_changed_probe_score_despite_matching_hashes(export_directory):
    rewrite_fit_identity(export_directory, arguments={"blur": 4})
    with pytest.raises(fairad.RunError, match="probe score is"):
        fairad.load(export_directory)


@pytest.mark.subprocess_workers
@pytest.mark.parametrize(
    "class_path", ["exported.inside:Inside", "inside:Inside", "outside:NoDetector", "outside:absent"]
)
def test_load_runs_no_code_from_export_or_non_detector(export_directory, class_path, tmp_path, monkeypatch):
    marker_file = tmp_path / "executed"
    create_marker = f"open({str(marker_file)!r}, 'w')"
    (export_directory / "inside.py").write_text(
        f"{create_marker}\nfrom toy_detectors import MeanImage\nclass Inside(MeanImage): pass\n"
    )
    module_level_code = create_marker if class_path == "outside:absent" else ""
    (tmp_path / "outside.py").write_text(
        f"{module_level_code}\n"
        "class NoDetector(object):\n"
        "    fit = score = save = load = print\n"
        f"    def __init__(self): {create_marker}\n"
    )
    rewrite_fit_identity(export_directory, detector=class_path)
    monkeypatch.chdir(export_directory if class_path.startswith("inside") else tmp_path)

    with pytest.raises(fairad.FairadError, match=r"never supply code|not a fairad\.Detector"):
        fairad.load(export_directory)
    assert not marker_file.exists()


@pytest.mark.slow
def test_predict_requires_equal_instance_of_non_importable_detector(washer_dataset):
    def create_local_detector(score_factor, **arguments):
        class Local(MeanImage):
            def score(self, images):
                return score_factor * super().score(images)[0], None

        return Local(**arguments)

    result = fairad.run(washer_dataset, models=create_local_detector(2, blur=1), image_only=True)
    (run_id,) = result.run_ids
    image_file = washer_dataset / "test/dent/000.png"
    with pytest.raises(fairad.InputError, match="Pass an equal instance"):
        fairad.predict(run_id, image_file)

    expected_score = next(row["score"] for row in read_stored_rows(result, "scores") if row["partition"] == "test")
    predictions = fairad.predict(run_id, image_file, detector=create_local_detector(2, blur=1))
    assert predictions["score"].to_pylist() == [expected_score]

    for different_detector, message in (
        (create_local_detector(3, blur=1), "has changed"),
        (create_local_detector(2), "its blur"),
        (MeanImage(), "made with a Local"),
    ):
        with pytest.raises(fairad.FairadError, match=message):
            fairad.predict(run_id, image_file, detector=different_detector)


@pytest.mark.subprocess_workers
def test_predictor_is_thread_safe(image_only_result, export_directory, washer_dataset):
    expected_scores = read_scores_by_path(image_only_result)
    paths = list(expected_scores) * 8
    with fairad.load(export_directory) as predictor, ThreadPoolExecutor(4) as pool:
        scores = pool.map(lambda path: predict_score(predictor, washer_dataset / path), paths)
        assert list(scores) == [expected_scores[path] for path in paths]


@pytest.mark.slow
@pytest.mark.subprocess_workers
def test_predictor_returns_no_stale_score_after_keyboard_interrupt(image_only_result, washer_dataset):
    (run_id,) = fairad.run(washer_dataset, models=Interruptible(), image_only=True).run_ids
    expected_score = read_scores_by_path(image_only_result)["test/good/000.png"]

    def interrupt_main_thread():
        wait_until(Path("log").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with fairad.load(run_id) as predictor:
        Path("log").unlink()
        Path("wait-in-score").touch()
        threading.Thread(target=interrupt_main_thread).start()
        with pytest.raises(KeyboardInterrupt):
            predictor.predict(washer_dataset / "test/dent/000.png")
        signal.signal(signal.SIGUSR1, previous_handler)
        Path("wait-in-score").unlink()
        assert predict_score(predictor, washer_dataset / "test/good/000.png") == expected_score
