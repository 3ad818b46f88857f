"""The options of a portable export, its use in fairad, and the metadata of every ONNX file."""

import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import parser
from PIL import Image

import fairad
from fairad.deploy.onnx.end_to_end import build_end_to_end_model
from fairad.deploy.validity import ValidityLimits
from fairad.detectors.preprocessing import Preprocessing
from helpers import copy_with_hard_links, save_image
from toy_detectors import Exportable, MismatchedExport

pytestmark = pytest.mark.filterwarnings("ignore::fairad.FairadWarning")


@pytest.fixture(scope="session")
def named_result(shared_cache, washer_dataset):
    options = {"name": "washer", "model": Exportable(), "unlinked": True}
    return shared_cache(
        "exportable-washer", lambda warehouse: fairad.fit(washer_dataset / "train/good", **options, warehouse=warehouse)
    )


@pytest.fixture
def named_warehouse(named_result, tmp_path):
    return copy_with_hard_links(named_result.warehouse, tmp_path / "fairad-results")


def read_metadata(directory):
    return onnxruntime.InferenceSession(directory / "model.onnx").get_modelmeta().custom_metadata_map


def test_metadata_has_name_and_exact_threshold(named_warehouse):
    threshold = 0.1 + 0.2  # needs 17 digits, and is no float32
    directory = fairad.export("washer", out="export", threshold=threshold, portable=True)

    assert read_metadata(directory) == {
        "name": "washer",
        "version": "1",
        "fit_id": next((named_warehouse / "fits").iterdir()).name,
        "threshold": "0.30000000000000004",
        "channel_order": "RGB",
        "bit_depth": "8",
    }
    assert json.loads((directory / "threshold.json").read_text())["threshold"] == threshold
    assert (directory / "README.md").read_text().startswith("# washer@1\n")

    model = onnx.load(directory / "model.onnx")
    onnx.helper.set_model_props(model, read_metadata(directory) | {"threshold": "0.4"})
    onnx.save(model, directory / "model.onnx")
    with pytest.raises(fairad.RunError, match="not the file that passed the parity check"):
        fairad.load(directory)


@pytest.mark.slow
def test_graph_applies_threshold_of_metadata(named_warehouse, washer_dataset):
    batch = np.asarray(Image.open(washer_dataset / "test/dent/000.png").convert("RGB"))[None]

    def run_export(threshold):
        directory = fairad.export("washer", out=f"export-{threshold}", threshold=threshold, portable=True)
        session = onnxruntime.InferenceSession(directory / "model.onnx")
        score, is_anomalous = (output.item() for output in session.run(["score", "is_anomalous"], {"image": batch}))
        assert is_anomalous == (score > float(read_metadata(directory)["threshold"]))
        return score, is_anomalous

    score, _ = run_export(None)
    assert run_export(score) == (score, False)
    assert run_export(math.nextafter(score, 0)) == (score, True)


@pytest.mark.slow
def test_portable_export_predicts_and_tests_as_its_model(named_warehouse, washer_dataset):
    directory = fairad.export("washer", out="export", portable=True)
    pixels = np.asarray(Image.open(washer_dataset / "test/dent/000.png").convert("RGB"))
    # The file takes only the first two images.
    for image in (pixels, pixels[..., 0], pixels[:, :60], pixels.astype(np.uint16) * 257):
        (actual,) = fairad.predict(directory, image).to_pylist()
        (expected,) = fairad.predict("washer", image).to_pylist()
        assert actual == expected | {"score": pytest.approx(expected["score"], abs=1e-6)}

    result = fairad.test(directory, washer_dataset, warehouse="other-warehouse")
    assert result.ok
    assert result.summary["image_auroc"] == fairad.test("washer", washer_dataset).summary["image_auroc"]


@pytest.mark.slow
def test_mixed_sizes_require_image_size(washer_dataset, tmp_path):
    dataset = copy_with_hard_links(washer_dataset, tmp_path / "washer")
    for file in sorted(dataset.glob("train/good/*.png"))[:5]:
        save_image(file, Image.open(file).resize((80, 64)))
    (run_id,) = fairad.run(dataset, models=Exportable(), image_only=True).run_ids

    with pytest.raises(fairad.InputError, match=r"2 sizes: 64x64.* 80x64.*--image-size"):
        fairad.export(run_id, out="export", portable=True)
    directory = fairad.export(run_id, out="export", portable=True, image_size="80x64")

    model_card = (directory / "README.md").read_text()
    assert "uint8 `(1, 64, 80, 3)`" in model_card
    assert "22 of them had to be resized" in model_card
    assert onnxruntime.InferenceSession(directory / "model.onnx").get_inputs()[0].shape == [1, 64, 80, 3]
    assert (read_metadata(directory)["name"], read_metadata(directory)["version"]) == ("Exportable for washer", "")


@pytest.mark.slow
def test_model_card_example_runs_on_16_bit_portable_export(washer_dataset, tmp_path):
    directory = shutil.copytree(washer_dataset / "train/good", tmp_path / "washer")
    for file in directory.iterdir():
        save_image(file, cv2.imread(file, cv2.IMREAD_GRAYSCALE).astype(np.uint16) * 16)
    fairad.fit(directory, model=Exportable(), name="line", unlinked=True)
    model_card = (fairad.export("line", out="export", portable=True) / "README.md").read_text()

    code = re.search(r"```python\n(.*?)```", model_card, re.DOTALL)[1]
    black_file = save_image(tmp_path / "black.png", np.zeros((64, 64), np.uint16))
    for file, expected in ((directory / "000.png", "normal"), (black_file, "invalid")):
        assert subprocess.check_output([sys.executable, "-c", code, file], cwd="export", text=True).startswith(expected)


@pytest.mark.slow
def test_portable_export_checks_parity(washer_dataset):
    (run_id,) = fairad.run(washer_dataset, models=MismatchedExport(), image_only=True).run_ids
    for image_size in (None, "66x64"):
        with pytest.raises(fairad.RunError, match="fails onnx_parity"):
            fairad.export(run_id, out="export", portable=True, image_size=image_size)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"onnx": False}, "cannot be combined with --no-onnx"),
        ({"submission": "data"}, "cannot be combined with --submission"),
        ({"portable": False, "image_size": "64x64"}, "requires --portable"),
        ({"image_size": "64"}, "must be WIDTHxHEIGHT"),
        ({"image_size": "640x64"}, "is 640×64, and the model was fitted on 64×64"),
        ({}, "the detector supplies none"),
    ],
)
def test_portable_export_rejects_invalid_request(options, message, image_only_result):
    (run_id,) = image_only_result.run_ids
    with pytest.raises(fairad.InputError, match=message):
        fairad.export(run_id, out="export", warehouse=image_only_result.warehouse, **{"portable": True} | options)
    assert not Path("export").exists()


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("indices = NonZero(images) values = Cast<to = 1>(indices)", "NonZero has a dynamic shape"),
        ("doubles = Cast<to = 11>(images) roots = Sqrt(doubles) values = Cast<to = 1>(roots)", "uses DOUBLE"),
    ],
)
def test_portable_graph_rejects_unsupported_detector(nodes, message):
    detector_model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 18]>
        detector (float[1, 8, 8, 3] images) => (float scores) {{ {nodes} scores = ReduceMax<keepdims = 0>(values) }}""")
    with pytest.raises(fairad.InputError, match=message):
        build_end_to_end_model(detector_model, Preprocessing(input_size=8), 1, ValidityLimits(), False, (8, 8))
