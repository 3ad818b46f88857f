"""The defocus corruption has its nominal width at every image size."""

import numpy as np
import pytest

import fairad
from fairad.data.corruptions import CORRUPTION_LEVELS, Corruption
from fairad.data.images import read_image
from fairad.data.synthetic import generate_synthetic_category
from toy_detectors import MeanImage


@pytest.mark.parametrize("level", CORRUPTION_LEVELS["defocus"])
@pytest.mark.parametrize("side_length", [32, 64, 128, 256])
def test_defocus_spreads_a_line_with_nominal_variance(side_length, level):
    pixels = np.zeros((side_length, side_length, 3), np.uint16)
    pixels[:, side_length // 2] = 60_000
    profile = Corruption("defocus", level).apply_to_image(pixels, 65_535)[0, :, 0]
    variance = np.average((np.arange(side_length) - side_length // 2) ** 2, weights=profile)
    assert variance == pytest.approx((level / 100 * side_length) ** 2, rel=0.02)


def test_smallest_defocus_changes_64_pixel_image(washer_dataset):
    pixels = read_image(washer_dataset / "test/good/000.png", "000.png")
    assert (Corruption("defocus", 0.25).apply_to_image(pixels, 255) != pixels).any()


@pytest.mark.slow
def test_stress_skips_defocus_level_that_changes_no_pixel(tmp_path):
    data = generate_synthetic_category(
        tmp_path / "washer", train_count=30, normal_test_count=4, count_per_defect_type=2, image_size=12
    )
    (run_id,) = fairad.run(data, models=MeanImage(), image_only=True).run_ids
    result = fairad.stress(run_id, conditions="defocus")
    assert result.ok
    assert set(result.details["stress_summary"]["level"].to_pylist()) == {None, 0.5, 1}
