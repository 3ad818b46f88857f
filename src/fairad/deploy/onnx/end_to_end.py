"""Build `model.onnx`: preprocessing, a detector's graph, map postprocessing and the threshold.

The input image may have any size, so each step of `Preprocessing` is reimplemented for dynamic shapes.
A portable file is the same graph for one image shape, with its shape arithmetic folded into constants.
"""

import math

import numpy as np
import onnx
from onnx import inliner, version_converter

from fairad.data.region import ImageShape
from fairad.deploy.onnx.builder import BOOL, FLOAT, OPSET_VERSION, GraphBuilder, GraphOutput
from fairad.deploy.onnx.image_statistics import build_frame_measures
from fairad.deploy.onnx.regions import build_region_crop, expand_region_map
from fairad.deploy.onnx.resizing import build_canvas, remove_padding
from fairad.deploy.onnx.tiling import apply_detector, score_tiles
from fairad.deploy.validity import ValidityLimits
from fairad.detectors.preprocessing import Preprocessing
from fairad_schemas.errors import RunError

_STANDARD_DOMAINS = frozenset({"", "ai.onnx"})


def build_end_to_end_model(
    detector_model: onnx.ModelProto,
    preprocessing: Preprocessing,
    threshold: float,
    validity_limits: ValidityLimits,
    is_16_bit: bool,
    portable_shape: ImageShape | None = None,
) -> onnx.ModelProto:
    """Return a model from a raw `image` to its `score`, `is_anomalous`, `map` (if there is one) and `is_valid`.

    With `portable_shape`, the model is portable, and takes only images of that height and width.
    """
    graph = GraphBuilder()
    detector_model, graph.opset_version = _convert_to_standard_opset(detector_model)
    image_dimensions = portable_shape or ("height", "width")
    input_dtype = onnx.TensorProto.UINT8
    if is_16_bit:  # TensorRT has no uint16
        input_dtype = FLOAT if portable_shape else onnx.TensorProto.UINT16
    image = graph.add_input("image", input_dtype, (1, *image_dimensions, 3))
    # Runtimes implement few operators for uint16, and TensorRT only `Cast` for uint8.
    batch = image.to(FLOAT) if is_16_bit or portable_shape else image
    if portable_shape:
        # OpenCV DNN ignores the declared input shape. The first reshape fails on another width, and the second on
        # another height. `Relu` changes no pixel value, and keeps OpenCV from merging the two.
        pixels = graph.Relu(batch.reshape(1, 0, portable_shape[1] * 3)).reshape(*portable_shape, 3)
    else:
        pixels = graph.Squeeze(batch, [0])
    image_shape = graph.Shape(image, start=1, end=3)

    region_crop = build_region_crop(preprocessing.region, image_shape) if preprocessing.region else None
    white_level = preprocessing.white_level if is_16_bit else 255
    if region_crop:
        pixels = region_crop.crop_to_box(pixels).to(FLOAT)
        measures = build_frame_measures(pixels, region_crop.crop_to_box(region_crop.mask), white_level, is_16_bit)
        pixels *= region_crop.build_box_mask()
    else:
        measures = build_frame_measures(pixels, None, white_level, is_16_bit)
    cropped_shape = graph.Shape(pixels, end=2)
    canvas = build_canvas(pixels, cropped_shape, preprocessing) / float(white_level)

    if preprocessing.tile:
        score, anomaly_map = score_tiles(detector_model, canvas, preprocessing, region_crop, portable_shape)
    else:
        score, anomaly_map = apply_detector(detector_model, canvas, preprocessing.input_shape)

    # A NaN score is not above the threshold, and would otherwise pass as normal.
    is_valid = validity_limits.is_valid(measures) & (graph.Abs(score) < math.inf)
    is_anomalous = graph.Not(is_valid & (score <= _round_down_to_float32(threshold)))
    outputs = {"score": GraphOutput(score, FLOAT, [1]), "is_anomalous": GraphOutput(is_anomalous, BOOL, [1])}
    if anomaly_map is not None:
        if preprocessing.pads:
            anomaly_map = remove_padding(anomaly_map, cropped_shape)
        if region_crop:
            anomaly_map = expand_region_map(anomaly_map, region_crop, image_shape)
        anomaly_map = graph.resize_bilinear(anomaly_map, image_shape)
        outputs["map"] = GraphOutput(graph.Unsqueeze(anomaly_map, [0]), FLOAT, [1, *image_dimensions])
    outputs["is_valid"] = GraphOutput(is_valid, BOOL, [1])  # last, so that the other outputs keep their indices
    model = graph.to_model_proto(outputs)
    if not portable_shape:
        return model
    from fairad.deploy.onnx.portable import convert_to_static_graph  # onnxscript is slow to import

    return convert_to_static_graph(model)


def _convert_to_standard_opset(model: onnx.ModelProto) -> tuple[onnx.ModelProto, int]:
    """Return the model without local functions, and its opset version, which is at least `OPSET_VERSION`."""
    if model.functions:
        model = inliner.inline_local_functions(model)
    custom_domains = sorted({node.domain for node in model.graph.node} - _STANDARD_DOMAINS)
    if custom_domains:
        raise RunError(f"The detector's ONNX model uses non-standard operator domains: {', '.join(custom_domains)}.")
    opset_version = next(opset.version for opset in model.opset_import if opset.domain in _STANDARD_DOMAINS)
    if opset_version < OPSET_VERSION:
        return version_converter.convert_version(model, OPSET_VERSION), OPSET_VERSION
    return model, opset_version


def _round_down_to_float32(threshold: float) -> np.float32:
    """A float32 score exceeds the result if and only if it exceeds `threshold`."""
    rounded = np.float32(threshold)
    if float(rounded) > threshold:
        rounded = np.nextafter(rounded, np.float32(-np.inf))
    return rounded
