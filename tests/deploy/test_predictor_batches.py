"""`Predictor`: frames from an iterator, drift of a small batch, and weak defects beside strong ones."""

import numpy as np
import pytest
from PIL import Image

import fairad
from fairad.data.images import read_image
from fairad.deploy.defects import find_defects


@pytest.fixture
def predictor(image_only_result):
    with fairad.load(image_only_result.run_ids[0], warehouse=image_only_result.warehouse) as predictor:
        yield predictor


def iterate_reused_array(frames):
    buffer = np.empty_like(frames[0])
    for frame in frames:
        buffer[...] = frame
        yield buffer


def iterate_reused_pil_image(frames):
    buffer = Image.fromarray(frames[0]).copy()
    for frame in frames:
        buffer.paste(Image.fromarray(frame))
        yield buffer


@pytest.mark.parametrize("iterate_frames", [iterate_reused_array, iterate_reused_pil_image])
def test_predict_scores_each_frame_of_reused_buffer(iterate_frames, predictor, washer_dataset):
    frames = [read_image(washer_dataset / f"test/{name}/000.png", name) for name in ("dent", "good")]
    assert predictor.predict(iterate_frames(frames))["score"] == predictor.predict(frames)["score"]


def test_predict_warns_about_small_drifted_batch_after_normal_images(predictor, washer_dataset):
    normal_images = [read_image(file, file.name) for file in sorted(washer_dataset.glob("test/good/*"))]
    predictor.predict(normal_images * 2)
    with pytest.warns(fairad.FairadWarning, match="Drift: the last 6 images .*darker"):
        predictor.predict([(pixels * 0.7).astype(np.uint8) for pixels in normal_images[:6]])


@pytest.mark.parametrize("weak_column", [75, 170], ids=["within the strong defect's halo", "separate"])
def test_find_defects_reports_weak_defect_beside_strong_one(weak_column):
    rows, columns = np.indices((100, 200))
    strong_peak = 40 * np.exp(-((rows - 50) ** 2 + (columns - 40) ** 2) / 300)
    weak_peak = 6 * np.exp(-((rows - 50) ** 2 + (columns - weak_column) ** 2) / 10)

    strong_defect, weak_defect = find_defects((strong_peak + weak_peak).astype(np.float32), normal_peak=1)

    assert (weak_defect.peak_x, weak_defect.peak_y) == (weak_column, 50)
    assert [strong_defect] == find_defects(strong_peak.astype(np.float32), normal_peak=1)
