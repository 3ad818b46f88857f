"""`stress`: the corruptions, their runs, and their summary."""

import numpy as np
import pytest
from scipy import ndimage

import fairad
from fairad.data.corruptions import CORRUPTION_LEVELS, Corruption
from fairad.data.images import read_image
from fairad.validation.robustness import format_stress_results
from helpers import copy_with_hard_links, find_run_directory
from toy_detectors import MeanImage, NormalizedBrightness


@pytest.mark.parametrize("name", CORRUPTION_LEVELS)
def test_corruption_is_deterministic_keeps_dtype_and_moves_mask_with_image(name):
    mask = np.zeros((200, 240), bool)
    mask[30:60, 50:70] = True
    pixels = np.where(mask, 3000, 500).astype(np.uint16)[..., None].repeat(3, axis=2)
    corruption = Corruption(name, CORRUPTION_LEVELS[name][-1])
    corrupted = corruption.apply_to_image(pixels, 4095)
    assert corrupted.dtype == pixels.dtype
    assert corrupted.max() <= 4095
    assert (corrupted != pixels).any()
    np.testing.assert_array_equal(corrupted, corruption.apply_to_image(pixels, 4095))
    bright_pixels = corrupted[..., 0] > (float(corrupted.min()) + corrupted.max()) / 2
    expected_center = ndimage.center_of_mass(corruption.apply_to_mask(mask))
    assert ndimage.center_of_mass(bright_pixels) == pytest.approx(expected_center, abs=0.3)


def test_stress_summary_reports_contiguous_range_around_identity_level():
    def create_rows(condition, passing_levels):
        return [
            {
                "condition": condition,
                "level": level,
                "accepted": True,
                "false_alarm_rate": 0.5,
                "keeps_false_alarms": level in passing_levels,
                "keeps_recall": True,
            }
            for level in CORRUPTION_LEVELS[condition]
        ]

    rows = create_rows("brightness", (0.6, 0.9, 1.1, 1.2, 1.4)) + create_rows("shift", ())
    assert format_stress_results(rows) == [
        "No degradation was observed from 0.9 to 1.4 times the brightness; "
        "degradation was observed at 0.8 times the brightness (50% false alarms).",
        "Degradation was observed at a shift of 2 pixels (50% false alarms).",
    ]


@pytest.mark.slow
def test_stress_runs_match_predict_and_rank_robust_model_first(washer_dataset):
    models = [MeanImage(), NormalizedBrightness()]
    sensitive_run_id, robust_run_id = fairad.run(washer_dataset, models=models, image_only=True).run_ids
    result = fairad.stress(sensitive_run_id, conditions="brightness")
    assert result.ok
    assert fairad.stress(robust_run_id, conditions="brightness").ok
    rows_by_level = {row["level"]: row for row in result.details["stress_summary"].to_pylist()}
    assert list(rows_by_level) == [None, *CORRUPTION_LEVELS["brightness"]]
    assert not rows_by_level[0.6]["keeps_false_alarms"]

    path = "test/good/000.png"
    darkened = np.rint(read_image(washer_dataset / path, path) * np.float32(0.6)).astype(np.uint8)
    stored = fairad.sql(f"FROM test_scores WHERE run_id = '{rows_by_level[0.6]['run_id']}' AND path = '{path}'")
    assert stored["score"].to_pylist() == fairad.predict(sensitive_run_id, darkened)["score"].to_pylist()
    assert len(fairad.sql("FROM summary")) == len(fairad.compare().leaderboard) == 2
    assert "NormalizedBrightness is better than" in fairad.compare(study="stress").conclusions[0]
    assert "0.9 times the brightness" in fairad.report().read_text()


def test_stress_with_pixel_metrics_shifts_masks(baseline_result, tmp_path):
    warehouse = copy_with_hard_links(baseline_result.warehouse, tmp_path / "fairad-results")
    result = fairad.stress(baseline_result.run_ids[0], conditions="shift", pixel_metrics=True)
    original_mask = np.load(find_run_directory(warehouse, baseline_result.run_ids[0]) / "masks/00000.npy")
    shifted_mask = np.load(find_run_directory(warehouse, result.run_ids[0]) / "masks/00000.npy")
    assert result.outcomes[0].status == "ran"
    assert result.summary["pixel_auroc"][0].as_py() > 0.5
    # The first level shifts by 2 pixels, and the canonical mask is 4 times the size of the image.
    np.testing.assert_array_equal(np.roll(original_mask, 2 * 4, axis=1), shifted_mask)
