"""A frame that shows no part is never normal, in `predict` or in `model.onnx`."""

from itertools import product

import cv2
import numpy as np
import onnxruntime
import openvino
import pytest

import fairad
from archives import ReleaseArchive
from fairad.data.images import read_image
from helpers import copy_with_hard_links, save_image
from toy_detectors import Exportable

UNREACHABLE_THRESHOLD = 1e9


def create_blank_frames(shape=(64, 64, 3)):
    """Return black, gray and white frames, with and without sensor noise."""
    rng = np.random.default_rng(0)
    return [
        rng.normal(level, noise_sigma, shape).clip(0, 255).round().astype(np.uint8)
        for level, noise_sigma in product((0, 128, 255), (0, 2, 10))
    ]


def run_onnx_model(directory, pixels):
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    return [bool(output[0]) for output in session.run(["is_anomalous", "is_valid"], {"image": pixels[None]})]


def test_predict_reports_invalid_frames_with_cause(image_only_result, washer_dataset):
    images = [washer_dataset / "test/good/000.png", *create_blank_frames()]
    options = {"threshold": UNREACHABLE_THRESHOLD, "warehouse": image_only_result.warehouse}
    with (
        fairad.load(image_only_result.run_ids[0], **options) as predictor,
        pytest.warns(fairad.FairadWarning) as caught_warnings,
    ):
        normal_row, *invalid_rows = predictor.predict(images, defects=True).to_pylist()
        (prediction,) = predictor.inspect(images[1])

    assert {row["verdict"] for row in invalid_rows} == {"invalid"}
    assert all(row["invalid_cause"] and row["defects"][0]["area"] == 64 * 64 for row in invalid_rows)
    assert (normal_row["verdict"], normal_row["invalid_cause"]) == ("normal", None)
    assert (prediction.verdict, prediction.is_valid, prediction.is_anomalous) == ("invalid", False, True)
    assert "image 1 (too dark" in str(caught_warnings[0].message)
    assert {warning.filename for warning in caught_warnings} == {__file__}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fairad.FairadWarning")
@pytest.mark.parametrize("model_name", ["patchcore", "cae", "fusion"])
def test_stored_built_in_detector_rejects_blank_frames(model_name, shared_cache, tmp_path, monkeypatch):
    release = shared_cache("release-0.2.0", lambda directory: ReleaseArchive("0.2.0", directory))
    monkeypatch.chdir(release.create_copy(tmp_path / "release").root_directory)
    normal_image = read_image(tmp_path / "release/data/washer/test/good/000.png", "normal")
    frames = create_blank_frames(normal_image.shape)
    directory = fairad.export(release.run_ids[model_name], out="new-export", threshold=UNREACHABLE_THRESHOLD)

    assert set(fairad.predict(directory, frames)["verdict"].to_pylist()) == {"invalid"}
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    outputs = [session.run(["is_anomalous", "is_valid"], {"image": pixels[None]}) for pixels in (normal_image, *frames)]
    assert np.squeeze(outputs).tolist() == [[False, True], *[[True, False]] * len(frames)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fairad.FairadWarning")
def test_16_bit_export_rejects_blank_frames_and_passes_parity_with_one_in_test_set(washer_dataset, tmp_path):
    dataset = copy_with_hard_links(washer_dataset, tmp_path / "washer")
    for file in dataset.glob("t*/*/*.png"):
        save_image(file, cv2.imread(file, cv2.IMREAD_GRAYSCALE).astype(np.uint16) * 16)
    save_image(dataset / "test/dent/000.png", create_blank_frames()[1][..., 0].astype(np.uint16) * 16)
    region_file = save_image(tmp_path / "region.png", cv2.circle(np.zeros((64, 64), np.uint8), (32, 32), 30, 255, -1))
    (run_id,) = fairad.run(dataset, models=Exportable(), image_only=True, region=region_file).run_ids

    directory = fairad.export(run_id, out="exported", threshold=UNREACHABLE_THRESHOLD)

    frames = [frame.astype(np.uint16) * 16 for frame in create_blank_frames()]
    assert set(fairad.predict(directory, frames)["verdict"].to_pylist()) == {"invalid"}
    assert "reject test/dent/000.png as invalid" in (directory / "export.json").read_text()
    assert all(run_onnx_model(directory, frame) == [True, False] for frame in frames)
    model = openvino.Core().compile_model(directory / "model.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    normal_image = read_image(dataset / "test/good/000.png", "normal")
    assert [model(pixels[None])["is_valid"][0] for pixels in (normal_image, frames[4])] == [True, False]


def test_onnx_model_does_not_pass_nan_score():
    from fairad.deploy.onnx.end_to_end import build_end_to_end_model
    from fairad.deploy.validity import ValidityLimits
    from fairad.detectors.preprocessing import Preprocessing

    detector = Exportable()
    detector.mean = np.full((8, 8, 3), np.nan, np.float32)
    model = build_end_to_end_model(detector.to_onnx((8, 8)), Preprocessing(input_size=8), 1, ValidityLimits(), False)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    score, is_anomalous = session.run(["score", "is_anomalous"], {"image": np.zeros((1, 8, 8, 3), np.uint8)})
    assert not np.isfinite(score[0])
    assert is_anomalous[0]
