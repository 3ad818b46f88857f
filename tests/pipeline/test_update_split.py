"""The split of an update, and the rate at which a score is flagged."""

from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fairad.data.manifest import Category, Sample
from fairad.data.splitters.base import SplitInput
from fairad.data.splitters.group_kfold import assign_group_folds, select_fold_training_paths
from fairad.data.splitters.update import UpdateSplitter
from fairad_schemas.protocols import InspectionProtocol
from fairad_stats.threshold import ThresholdRule, compute_min_flagging_fpr, compute_threshold


def test_corrections_train_every_fold_except_that_of_their_group():
    original_paths = [f"{index}.png" for index in range(7)]
    groups = {path: path for path in original_paths}
    groups |= {"(added)/new": "new", "(added)/view": "2.png", "(added)/defect": "6.png", "(added)/back": "6.png"}
    samples = [Sample(path, Path(path), is_anomaly=path == "(added)/defect") for path in groups]
    split_input = SplitInput(Category("part", "part", "folders", Path(), samples), groups, {}, InspectionProtocol())

    split = UpdateSplitter(3, "predecessor").split(split_input).split

    assert split.withheld == ["(added)/back", "(added)/defect", "6.png"]
    assert split.held_out == original_paths[:6]
    assert split.folds == assign_group_folds(original_paths[:6], groups, 3, 42)
    for fold in split.folds:
        expected_corrections = {"(added)/new"} if "2.png" in fold else {"(added)/new", "(added)/view"}
        training_paths = select_fold_training_paths(split.fit, fold, groups)
        assert set(training_paths) == set(split.held_out) - set(fold) | expected_corrections


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 5)), min_size=1, max_size=20), st.integers(0, 10))
def test_min_flagging_fpr_is_the_boundary_of_the_threshold_rule(rows, score):
    scores, groups = np.transpose(rows)
    rate = compute_min_flagging_fpr(scores, groups, score)

    def is_flagged(target_fpr):
        return score > compute_threshold(scores, groups, ThresholdRule("cross_fit", target_fpr)).value

    if rate is None:
        assert not is_flagged(0.999)
    else:
        assert is_flagged(rate)
        assert rate - 1e-6 < 1 / (len(set(groups)) + 1) or not is_flagged(rate - 1e-6)
