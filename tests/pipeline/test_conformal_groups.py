"""`run --false-alarms` and `fit` share one conformal threshold, which counts groups."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fairad
from fairad_stats.threshold import ThresholdRule, compute_threshold
from toy_detectors import MeanImage


@given(st.lists(st.integers(0, 50), min_size=19, max_size=60), st.sampled_from([0.05, 0.1, 0.3]), st.integers(1, 4))
def test_repeated_views_give_textbook_conformal_rank_of_groups(values, target_fpr, view_count):
    scores = np.repeat(np.array(values, float), view_count)
    groups = np.repeat(np.arange(len(values)), view_count)
    rank = math.ceil(round((len(values) + 1) * (1 - target_fpr), 9))
    assert compute_threshold(scores, groups, ThresholdRule("conformal", target_fpr)).value == sorted(values)[rank - 1]


@pytest.fixture
def paired_groups_file(tmp_path):
    """Joins the 40 training images into 20 groups, of which the validation partition takes 3."""
    file = tmp_path / "groups.csv"
    file.write_text("path,group\n" + "".join(f"train/good/{index:03}.png,{index // 2}\n" for index in range(40)))
    return file


def test_run_threshold_counts_groups(washer_dataset, paired_groups_file):
    result = fairad.run(
        washer_dataset, models=MeanImage(), image_only=True, groups=paired_groups_file, false_alarms=0.3
    )
    scores = fairad.sql("SELECT score FROM scores WHERE partition = 'validation' ORDER BY score")["score"].to_pylist()
    assert result.ok
    assert "+conformal_groups" in result.summary["protocol"][0].as_py()
    # 3 groups need a weight of (3 + 1) * 0.7 = 2.8, so all 6 images. Counting images would select the 5th.
    assert result.summary["threshold"].to_pylist() == [scores[5]]
    assert scores[4] < scores[5]
    with fairad.load(result.run_ids[0]) as predictor:
        assert predictor.threshold == scores[5]


def test_run_rejects_target_fpr_that_groups_cannot_guarantee(washer_dataset, paired_groups_file):
    with pytest.raises(fairad.InputError, match="needs 4 validation images of separate parts and has 3"):
        fairad.run(washer_dataset, models=MeanImage(), image_only=True, groups=paired_groups_file, false_alarms=0.2)
