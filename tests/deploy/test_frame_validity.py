"""The validity rule, in NumPy and in ONNX."""

from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairad.data.image_statistics import compute_image_statistics
from fairad.data.images import read_image
from fairad.data.region import Region
from fairad.deploy.onnx.builder import FLOAT, GraphBuilder, GraphOutput
from fairad.deploy.onnx.image_statistics import build_frame_measures
from fairad.deploy.validity import FrameMeasures, ValidityLimits
from helpers import require_real_data


def measure_frame(pixels, region=None, white_level=255):
    statistics = compute_image_statistics(pixels, region)
    return FrameMeasures(statistics.brightness / white_level, statistics.contrast, statistics.sharpness)


def fit_limits(images):
    return ValidityLimits.from_fit_measures(FrameMeasures(*np.array([measure_frame(image) for image in images]).T))


def create_frame(level, noise_sigma, seed=0):
    noise = np.random.default_rng(seed).normal(0, noise_sigma, (64, 64, 1))
    return (level + noise).clip(0, 255).round().astype(np.uint8).repeat(3, axis=2)


def create_part_image(background=60, foreground=180, seed=0):
    return create_frame(cv2.circle(np.full((64, 64, 1), float(background)), (32, 32), 20, foreground, -1), 2, seed)


@pytest.mark.parametrize(
    ("fit_levels", "level", "noise_sigma", "cause"),
    [
        ((60, 180), 0, 0, "too dark"),
        ((60, 180), 128, 2, "blank"),
        ((60, 180), 255, 0, "blank"),
        ((60, 180), 128, 40, "only noise"),
        ((10, 60), 255, 0, "too bright"),
        ((0, 30), 0, 3, "only noise"),
    ],
)
def test_describe_violation_names_cause(fit_levels, level, noise_sigma, cause):
    limits = fit_limits([create_part_image(*fit_levels, seed) for seed in range(4)])
    assert limits.describe_violation(measure_frame(create_frame(level, noise_sigma))).startswith(cause)
    assert limits.describe_violation(measure_frame(create_part_image(*fit_levels, seed=9))) is None


@pytest.mark.parametrize("image_count", [3, 20])
def test_black_fit_image_does_not_remove_limits(image_count):
    black_frame = create_frame(0, 0)
    limits = fit_limits([black_frame, *(create_part_image(seed=seed) for seed in range(image_count - 1))])
    assert not limits.is_valid(measure_frame(black_frame))


@pytest.mark.parametrize(("level", "noise_sigma"), [(0, 0), (128, 0), (128, 2), (128, 30)])
def test_featureless_product_is_valid_for_its_own_model(level, noise_sigma):
    limits = fit_limits([create_frame(level, noise_sigma, seed) for seed in range(4)])
    assert all(limits.is_valid(measure_frame(create_frame(level, noise_sigma, seed))) for seed in range(4, 24))


@settings(max_examples=25)
@given(
    st.sampled_from([(1, 1), (1, 40), (33, 64), (385, 401), (641, 700)]),
    st.sampled_from([(np.uint8, 255, 255), (np.uint16, 4095, 4095), (np.uint16, 4095, 300)]),
    st.sampled_from([None, 2, 15]),
)
def test_onnx_measures_match_opencv(shape, value_range, region_radius):
    dtype, white_level, max_value = value_range
    rng = np.random.default_rng(0)
    smooth_image = cv2.resize(rng.random((5, 5, 3)), shape[::-1])
    pixels = (max_value * (0.9 * smooth_image + 0.1 * rng.random((*shape, 3)))).astype(dtype)
    graph = GraphBuilder()
    region = None
    region_mask = None
    crop = np.s_[:, :]
    if region_radius:
        region = Region.from_mask(np.hypot(*(np.indices((41, 41)) - 20)) < region_radius)
        crop = region.get_crop_slices(shape)
        region_mask = graph.add_constant(region.get_mask(shape)[crop].astype(np.float32))
    image = graph.add_input("image", FLOAT, ("height", "width", 3))
    measures = build_frame_measures(image, region_mask, white_level, dtype == np.uint16)
    model = graph.to_model_proto({name: GraphOutput(value, FLOAT, ()) for name, value in measures._asdict().items()})
    onnx.save(model, Path("model.onnx"))

    outputs = onnxruntime.InferenceSession("model.onnx").run(None, {"image": pixels[crop].astype(np.float32)})

    np.testing.assert_allclose(outputs, measure_frame(pixels, region, white_level), rtol=1e-3, atol=1e-5)


@pytest.mark.real_data
def test_normal_bottles_are_valid_for_four_fit_images():
    directory = require_real_data("mvtec/bottle")
    limits = fit_limits([read_image(file, file.name) for file in sorted(directory.glob("train/good/*"))[:4]])
    assert all(limits.is_valid(measure_frame(read_image(file, file.name))) for file in directory.glob("test/good/*"))
