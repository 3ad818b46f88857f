"""An exported ONNX file reproduces the evaluated model, or the export fails."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import openvino
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import fairad
from fairad.data.region import Region
from fairad.deploy.onnx.builder import GraphBuilder
from fairad.deploy.onnx.end_to_end import build_end_to_end_model
from fairad.deploy.onnx.session import OnnxSession
from fairad.deploy.validity import ValidityLimits
from fairad.detectors.preprocessing import Preprocessing
from fairad.detectors.scoring import score_preprocessed_images
from fairad.metrics.canonical import resize_anomaly_map
from fairad_schemas.tables.inspection import Parity
from fairad_warehouse.gate import check_onnx_parity
from helpers import copy_with_hard_links, read_stored_rows
from toy_detectors import Exportable, MismatchedExport

SCORE_TOLERANCE = {"rel": 1e-4, "abs": 1e-4}


def compute_openvino_score(onnx_file, image_file):
    pixels = np.asarray(Image.open(image_file).convert("RGB"))
    model = openvino.Core().compile_model(onnx_file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return model(pixels[None])["score"][0]


@pytest.mark.slow
@pytest.mark.parametrize("run_index", [0, 1], ids=["patchcore", "cae"])
def test_baseline_export_reproduces_scores_in_both_runtimes(run_index, baseline_result, washer_dataset):
    run_id = baseline_result.run_ids[run_index]
    directory = fairad.export(run_id, out="exported", warehouse=baseline_result.warehouse)
    score_rows = read_stored_rows(baseline_result, "scores", run_index)
    expected_rows = {row["path"]: row for row in score_rows if row["partition"] == "test"}

    parity_rows = pq.read_table(directory / "parity.parquet").to_pylist()
    onnx_verdicts = {row["path"]: row["onnx_is_anomalous"] for row in parity_rows}
    assert onnx_verdicts == {path: row["flagged"] for path, row in expected_rows.items()}
    for row in parity_rows:
        assert row["onnx_score"] == pytest.approx(expected_rows[row["path"]]["score"], **SCORE_TOLERANCE)

    onnx_file = directory / "model.onnx"
    onnx.checker.check_model(onnx_file, full_check=True)
    assert os.fsencode(sys.prefix) not in onnx_file.read_bytes()

    image_file = washer_dataset / "test/dent/000.png"
    expected_row = expected_rows["test/dent/000.png"]
    assert compute_openvino_score(onnx_file, image_file) == pytest.approx(expected_row["score"], **SCORE_TOLERANCE)

    model_card = (directory / "README.md").read_text()
    example_code = re.search(r"```python\n(.*?)```", model_card, re.DOTALL)[1]
    output = subprocess.check_output([sys.executable, "-c", example_code, image_file], cwd=directory, text=True)
    assert output.split()[0] == ("anomalous" if expected_row["flagged"] else "normal")
    assert len(example_code.splitlines()) <= 10
    assert "replayed 22 test images" in model_card
    assert "Of 1,000 good parts" in model_card
    assert not list(directory.rglob("*.jpg"))


@st.composite
def generate_preprocessing_and_image(draw):
    height = draw(st.integers(20, 150))
    width = draw(st.integers(20, 150))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    rows, columns = np.indices((37, 41))
    center_distances = np.hypot(rows - rng.integers(37), columns - rng.integers(41))
    circular_region = Region.from_mask(center_distances < rng.integers(8, 30))
    tile = draw(st.none() | st.sampled_from([(16, 16), (40, 30)]))
    preprocessing = Preprocessing(
        input_size=16,
        white_level=4095,
        interpolation=draw(st.sampled_from(["bilinear", "bicubic"])),
        pads=not tile and draw(st.booleans()),
        tile=tile,
        overlap=draw(st.sampled_from([0, 0.125, 0.7])) if tile else 0,
        region=draw(st.sampled_from([None, circular_region])),
    )
    white_level, dtype = draw(st.sampled_from([(255, np.uint8), (4095, np.uint16)]))
    return preprocessing, rng.integers(white_level, size=(height, width, 3)).astype(dtype)


@pytest.mark.slow
@settings(max_examples=80)
@given(generate_preprocessing_and_image())
def test_end_to_end_model_matches_python_preprocessing(preprocessing_and_image):
    preprocessing, pixels = preprocessing_and_image
    threshold = 0.5
    detector = Exportable()
    detector.fit(np.random.default_rng(0).random((1, 16, 16, 3), np.float32), 0)
    (expected_score,), (expected_map,) = score_preprocessed_images(detector, preprocessing, [preprocessing(pixels)])

    is_16_bit = pixels.dtype == np.uint16
    model = build_end_to_end_model(detector.to_onnx((16, 16)), preprocessing, threshold, ValidityLimits(), is_16_bit)
    onnx.save(model, "model.onnx")
    output = OnnxSession(Path("model.onnx"))(pixels)

    assert output.score == pytest.approx(expected_score, abs=1e-5)
    assert output.is_anomalous == (expected_score > threshold)
    np.testing.assert_allclose(output.anomaly_map, resize_anomaly_map(expected_map, pixels.shape[:2]), atol=1e-4)


def test_graph_builder_rejects_unknown_method_name():
    with pytest.raises(AttributeError, match="add_constants"):
        GraphBuilder().add_constants([1])


def test_export_checks_parity_of_custom_graph(washer_dataset, tmp_path):
    dataset = copy_with_hard_links(washer_dataset, tmp_path / "washer")
    result = fairad.run(dataset, models=[Exportable(), MismatchedExport()], image_only=True)
    valid_run_id, mismatched_run_id = result.run_ids

    # A graph that differs from its detector can only be exported without ONNX.
    with pytest.raises(fairad.RunError, match=r"fails onnx_parity: .*in ONNX Runtime"):
        fairad.export(mismatched_run_id, out="mismatched")
    assert not Path("mismatched").exists()
    directory = fairad.export(mismatched_run_id, out="mismatched", onnx=False)
    assert "needs fairad" in (directory / "README.md").read_text()

    # Without the dataset, the check uses the stored previews.
    shutil.rmtree(dataset)
    directory = fairad.export(valid_run_id, out="valid", threshold=0.125, pictures=True)
    model_card = (directory / "README.md").read_text()
    assert "6 stored previews" in model_card
    assert "chosen by hand" in model_card
    assert len(list(directory.glob("pictures/*"))) == 8

    image_file = washer_dataset / "test/dent/000.png"
    onnx_score = fairad.predict(directory, image_file)["score"][0].as_py()
    detector_score = fairad.predict(valid_run_id, image_file)["score"][0].as_py()
    assert onnx_score == pytest.approx(detector_score)

    # A file that changed after the check is rejected.
    with (directory / "model.onnx").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(fairad.RunError, match="not the file that passed the parity check"):
        fairad.load(directory)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"onnx_score": 2.001}, "scores 2.001 in ONNX Runtime"),
        ({"onnx_is_anomalous": False}, "flips"),
        ({"map_change": 0.3}, "differs by 30%"),
        (None, "no image was replayed"),
    ],
)
def test_check_onnx_parity_reports_mismatch(overrides, message):
    valid_row = {
        "path": "a",
        "kind": "test image",
        "threshold": 1,
        "score": 2,
        "onnx_score": 2.00001,
        "onnx_is_anomalous": True,
    }
    check_onnx_parity(Parity.build_validated_table("run", [valid_row]))

    invalid_rows = [valid_row | overrides] if overrides else []
    with pytest.raises(fairad.RunError, match=message):
        check_onnx_parity(Parity.build_validated_table("run", invalid_rows))
