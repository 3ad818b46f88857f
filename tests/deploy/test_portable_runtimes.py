"""A portable file reproduces its model in three runtimes, and has only operators that TensorRT supports."""

import tomllib
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import openvino
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import fairad
from archives import ReleaseArchive
from deploy.test_onnx_export import generate_preprocessing_and_image
from fairad.data.images import read_image
from fairad.data.synthetic import generate_synthetic_category
from fairad.deploy.onnx.end_to_end import build_end_to_end_model
from fairad.deploy.validity import ValidityLimits
from fairad.detectors.preprocessing import Preprocessing
from fairad.detectors.scoring import score_preprocessed_images
from fairad.metrics.canonical import resize_anomaly_map
from helpers import save_image
from toy_detectors import Exportable

pytestmark = pytest.mark.filterwarnings("ignore::fairad.FairadWarning")

TENSORRT = tomllib.loads(Path(__file__).with_name("tensorrt_operators.toml").read_text())
TENSORRT_DTYPES = {name: group["dtypes"] for group in TENSORRT["supported"] for name in group["operators"].split()}
OUTPUT_NAMES = ["score", "is_anomalous", "map", "is_valid"]
SMALL_SETTINGS = {
    "patchcore": {"input_size": 64, "bank_size": 100},
    "cae": {"input_size": 64, "crop_size": 32, "steps": 4, "width": 4, "blur_sigma": 1},
    "fusion": {"input_size": 64, "bank_size": 100, "view_budget": 0, "first_block": 1, "last_block": 2},
}


def find_tensorrt_violations(model):
    """Check each node's operator, its data type, and the restrictions that the table lists for it."""
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    tensor_types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    dtypes = {name: tensor_type.elem_type for name, tensor_type in tensor_types.items()}
    dtypes |= {name: tensor.data_type for name, tensor in constants.items()}
    violations = set()
    for node in graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        data_name = node.input[1 if node.op_type == "Where" else 0]
        dtype = onnx.TensorProto.DataType.Name(dtypes[data_name])
        if dtype not in TENSORRT_DTYPES.get(node.op_type, ()):
            violations.add(f"{node.op_type} of {dtype}")
        if not all(axis.dim_value for name in node.output for axis in tensor_types[name].shape.dim):
            violations.add(f"{node.op_type} has a dynamic shape")
        if not meets_tensorrt_restrictions(node, attributes, constants):
            violations.add(f"{node.op_type} violates a restriction")
        if dtype == "UINT8" and data_name != "image":
            violations.add(f"{node.op_type} of an inner UINT8 tensor")
    assert TENSORRT["opsets"]["min"] <= model.opset_import[0].version <= TENSORRT["opsets"]["max"]
    return violations


def meets_tensorrt_restrictions(node, attributes, constants):
    if node.op_type.startswith("Reduce") or node.op_type in ("Squeeze", "Unsqueeze"):
        return set(node.input[1:]) <= constants.keys()
    if node.op_type == "TopK":
        top_count = numpy_helper.to_array(constants[node.input[1]]).item()
        return attributes.get("sorted", 1) == 1 and top_count <= TENSORRT["max_top_k"]
    if node.op_type == "Resize":
        return attributes.get("mode", b"nearest") in (b"nearest", b"linear") and not attributes.get("antialias")
    if node.op_type in ("AveragePool", "MaxPool", "LayerNormalization"):
        return len(node.output) == 1 and set(attributes.get("dilations", ())) <= {1}
    return node.op_type not in ("If", "Loop", "Scan")  # their bodies are not checked


def load_in_each_runtime(file):
    """Return, by runtime, a function from a batch of one image to the outputs in the order of `OUTPUT_NAMES`."""
    session = onnxruntime.InferenceSession(file)
    compiled_model = openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    network = cv2.dnn.readNetFromONNX(str(file), cv2.dnn.ENGINE_OPENCV)

    def run_opencv(batch):
        network.setInput(batch)
        return network.forward(OUTPUT_NAMES)

    return {
        "ONNX Runtime": lambda batch: session.run(OUTPUT_NAMES, {"image": batch}),
        "OpenVINO": lambda batch: list(map(compiled_model(batch).__getitem__, OUTPUT_NAMES)),
        "OpenCV DNN": run_opencv,
    }


def assert_portable_export_matches_detector(run_id, dataset):
    directory = fairad.export(run_id, out="portable", portable=True)
    model = onnx.load(directory / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert find_tensorrt_violations(model) == set()

    paths = pq.read_table(directory / "parity.parquet")["path"].to_pylist()[:5]
    images = [read_image(dataset / path, path) for path in paths]
    images.append(np.zeros_like(images[0]))
    with fairad.load(run_id) as predictor:  # the detector, not the file
        predictions = predictor.inspect(images)
    assert predictions[-1].verdict == "invalid"

    for runtime, run_model in load_in_each_runtime(directory / "model.onnx").items():
        for pixels, expected in zip(images, predictions, strict=True):
            score, is_anomalous, anomaly_map, is_valid = (output[0] for output in run_model(pixels[None]))
            assert (is_anomalous, is_valid) == (expected.is_anomalous, expected.is_valid), runtime
            if expected.is_valid:
                assert score == pytest.approx(expected.score, rel=1e-4, abs=1e-4), runtime
                assert np.abs(anomaly_map - expected.map).max() <= 1e-3 * np.abs(expected.map).max(), runtime


@pytest.mark.slow
@pytest.mark.parametrize("model_name", SMALL_SETTINGS)
def test_portable_export_of_stored_model(model_name, shared_cache, tmp_path, monkeypatch):
    release = shared_cache("release-0.2.0", lambda directory: ReleaseArchive("0.2.0", directory))
    monkeypatch.chdir(release.create_copy(tmp_path / "release").root_directory)
    assert_portable_export_matches_detector(release.run_ids[model_name], Path("data/washer"))


@pytest.mark.slow
@pytest.mark.parametrize("model_name", SMALL_SETTINGS)
def test_portable_export_with_tiles_and_region(model_name, tmp_path):
    dataset = generate_synthetic_category(
        tmp_path / "washer", train_count=28, normal_test_count=2, count_per_defect_type=1, image_size=64
    )
    region = cv2.ellipse(np.zeros((64, 64), np.uint8), (33, 30), (29, 25), 0, 0, 360, 255, -1)
    (run_id,) = fairad.run(
        dataset,
        models=model_name,
        settings={model_name: SMALL_SETTINGS[model_name] | {"tile_size": 40}},
        region=save_image(tmp_path / "region.png", region),
        image_only=True,
    ).run_ids
    assert_portable_export_matches_detector(run_id, dataset)


@pytest.mark.slow
@settings(max_examples=15)
@given(generate_preprocessing_and_image())
def test_portable_graph_matches_python_preprocessing(preprocessing_and_image):
    preprocessing, pixels = preprocessing_and_image
    image_shape = pixels.shape[:2]
    is_16_bit = pixels.dtype == np.uint16
    preprocessing = preprocessing.model_copy(update={"overlap": min(preprocessing.overlap, 0.125)})  # fewer tiles
    detector = Exportable()
    detector.fit(np.random.default_rng(0).random((1, 16, 16, 3), np.float32), 0)
    (expected_score,), (expected_map,) = score_preprocessed_images(detector, preprocessing, [preprocessing(pixels)])

    detector_model = detector.to_onnx((16, 16))
    model = build_end_to_end_model(detector_model, preprocessing, 0.5, ValidityLimits(), is_16_bit, image_shape)

    assert find_tensorrt_violations(model) == set()
    onnx.save(model, "model.onnx")
    for runtime, run_model in load_in_each_runtime("model.onnx").items():
        score, is_anomalous, anomaly_map, _ = run_model(pixels[None].astype(np.float32 if is_16_bit else np.uint8))
        assert score[0] == pytest.approx(expected_score, abs=1e-5), runtime
        assert is_anomalous[0] == (expected_score > 0.5), runtime
        assert np.abs(anomaly_map[0] - resize_anomaly_map(expected_map, image_shape)).max() < 1e-4, runtime


def test_every_runtime_rejects_other_image_size():
    detector = Exportable()
    detector.mean = np.zeros((8, 8, 3), np.float32)
    preprocessing = Preprocessing(input_size=8)
    model = build_end_to_end_model(detector.to_onnx((8, 8)), preprocessing, 1, ValidityLimits(), False, (20, 30))
    onnx.save(model, "model.onnx")
    for run_model in load_in_each_runtime("model.onnx").values():
        assert run_model(np.zeros((1, 20, 30, 3), np.uint8))[0] == 0
        for shape in ((30, 20), (21, 30), (20, 31), (19, 30)):
            with pytest.raises((InvalidArgument, RuntimeError, cv2.error)):
                run_model(np.zeros((1, *shape, 3), np.uint8))


def test_tensorrt_check_rejects_default_graph():
    detector = Exportable()
    detector.mean = np.zeros((8, 8, 3), np.float32)
    preprocessing = Preprocessing(input_size=8, tile=(16, 16))
    model = build_end_to_end_model(detector.to_onnx((8, 8)), preprocessing, 1, ValidityLimits(), False)
    assert find_tensorrt_violations(model) >= {
        "Squeeze of UINT8",
        "Div of DOUBLE",
        "NonZero has a dynamic shape",
        "Loop violates a restriction",
    }
