"""`Predictor`: input types, defect localization and warnings."""

import csv
import warnings

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

import fairad
from fairad.data.images import read_image
from fairad.deploy.defects import Defect, find_defects
from helpers import run_cli, save_image

EXIF_ROTATE_90_CLOCKWISE = 6


@pytest.fixture(scope="module")
def predictor(image_only_result):
    with fairad.load(image_only_result.run_ids[0], warehouse=image_only_result.warehouse) as predictor:
        yield predictor


@pytest.fixture
def normal_image(washer_dataset):
    (pixels,) = read_images(washer_dataset, "test/good/000.png")
    return pixels


@pytest.fixture
def normal_batch(washer_dataset):
    """Enough normal images to fill the drift window."""
    return read_images(washer_dataset, "test/good/*") * 2


def read_images(dataset, pattern):
    return [read_image(file, file.name) for file in sorted(dataset.glob(pattern))]


def test_predict_scores_all_input_types_equally(predictor, washer_dataset):
    file = washer_dataset / "test/dent/000.png"
    pixels = read_image(file, file.name)
    rgba_pixels = np.asarray(Image.open(file).convert("RGBA"))
    rotated_image = Image.open(file).transpose(Image.Transpose.ROTATE_90)
    rotated_image.getexif()[ExifTags.Base.Orientation] = EXIF_ROTATE_90_CLOCKWISE

    predictions = predictor.predict([file, pixels, Image.open(file), rgba_pixels, rotated_image])

    (score,) = set(predictions["score"].to_pylist())
    assert predictor.predict(pixels)["score"].to_pylist() == [score]
    assert rotated_image.getexif()[ExifTags.Base.Orientation] == EXIF_ROTATE_90_CLOCKWISE
    assert predictor.predict(np.stack([pixels, pixels]))["image"].to_pylist() == ["image 0", "image 1"]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda pixels: pixels / 255, "float64 values"),
        (lambda pixels: pixels.transpose(2, 0, 1), "has the shape"),
        (lambda pixels: pixels[:0], "has the shape"),
        (lambda pixels: pixels.astype(np.uint16) * 16, "uses 12 bits"),
        (lambda pixels: 7, "expected paths"),
    ],
)
def test_predict_rejects_invalid_image(transform, message, predictor, normal_image):
    with pytest.raises(fairad.InputError, match=message):
        predictor.predict(transform(normal_image))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda pixels: pixels[:40], "is 64×40, and the model was fitted on 64×64"),
        (lambda pixels: pixels[..., 1], "is grey"),
    ],
)
def test_predict_warns_about_other_size_or_color_mode(transform, message, predictor, normal_image):
    with pytest.warns(fairad.FairadWarning, match=message):
        predictor.predict(transform(normal_image))


def test_predict_locates_defect_in_input_image_coordinates(predictor, normal_image, washer_dataset, tmp_path):
    large_image = cv2.resize(normal_image, (320, 192))
    large_image[120:150, 40:90] = (255, 0, 0)
    defect_file = tmp_path / "defects.csv"

    with pytest.warns(fairad.FairadWarning):
        (row,) = predictor.predict(large_image, defects=defect_file, maps=tmp_path / "maps").to_pylist()

    defect = row["defects"][0]
    assert [defect[key] for key in ("left", "top", "width", "height")] == pytest.approx([40, 120, 50, 30], abs=20)
    assert tifffile.imread(row["map"])[defect["peak_y"], defect["peak_x"]] == defect["peak"]
    with defect_file.open() as file:
        assert int(next(csv.DictReader(file))["area"]) == defect["area"]
    for prediction in predictor.inspect(washer_dataset / "test"):
        assert bool(prediction.defects) == prediction.is_anomalous


def test_find_defects_separates_components():
    anomaly_map = np.zeros((20, 30), np.float32)
    anomaly_map[:, ::2] = 0.1
    anomaly_map[2:5, 3:7] = 2
    anomaly_map[3, 4] = 2.5
    anomaly_map[10:12, 20:21] = 3
    assert find_defects(anomaly_map, normal_peak=1) == [
        Defect(left=20, top=10, width=1, height=2, area=2, centre_x=20, centre_y=10.5, peak_x=20, peak_y=10, peak=3),
        Defect(left=3, top=2, width=4, height=3, area=12, centre_x=4.5, centre_y=3, peak_x=4, peak_y=3, peak=2.5),
    ]


@given(st.integers(0, 99), st.sampled_from([0, 1e-6, 1, 1e6]), st.none() | st.floats(-1e7, 1e7))
def test_find_defects_always_includes_map_maximum(seed, scale, normal_peak):
    anomaly_map = (np.random.default_rng(seed).normal(size=(9, 7)) * scale).astype(np.float32)
    assert find_defects(anomaly_map, normal_peak)[0].peak == anomaly_map.max()


@pytest.mark.parametrize(
    ("transform", "description"),
    [
        (lambda pixels: pixels * 0.8, "darker"),
        (lambda pixels: pixels * 1.2, "brighter"),
        (lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 0.64), "more blurred"),
        (lambda pixels: pixels * [0.9, 1, 1.1], "bluer"),
        (lambda pixels: np.roll(pixels, 4, axis=1), "moved sideways"),
    ],
)
def test_predict_warns_about_drift_but_not_about_defects(
    transform, description, predictor, normal_batch, washer_dataset
):
    with pytest.warns(fairad.FairadWarning, match=f"Drift: .*{description}"):
        predictor.predict([transform(pixels).clip(0, 255).astype(np.uint8) for pixels in normal_batch])

    anomalous_batch = read_images(washer_dataset, "test/[ds]*/*") * 2
    with warnings.catch_warnings(action="error"):
        predictor.predict(normal_batch)
        predictor.predict(anomalous_batch)
    assert predictor.drift == []


def test_predictor_warns_once_about_drift_across_single_images(predictor, normal_batch):
    predictor.predict(normal_batch)
    with pytest.warns(fairad.FairadWarning) as caught_warnings:
        for pixels in normal_batch:
            predictor.predict((pixels * 0.6).astype(np.uint8))

    assert len(caught_warnings) == 1
    drift = predictor.drift[0]
    assert drift.observed_median / drift.reference_median == pytest.approx(0.6, abs=0.03)


@pytest.mark.slow
def test_predict_command_prints_drift_to_stderr(image_only_result, washer_dataset, tmp_path):
    for index, pixels in enumerate(read_images(washer_dataset, "test/good/*")):
        save_image(tmp_path / f"dark/{index}.png", pixels // 2)

    run_id = image_only_result.run_ids[0]
    process = run_cli("predict", run_id, "dark", "--format", "csv", "--warehouse", image_only_result.warehouse)

    assert process.stderr.startswith("Drift:")
    assert len(process.stdout.splitlines()) == 11
