"""`compare` rejects the arguments that do not apply to results of `evaluate`."""

import pytest

import fairad


def test_compare_rejects_rename_of_evaluations():
    result = fairad.evaluate(labels=[0, 0, 1, 1], scores=[0.1, 0.4, 0.35, 0.8])
    with pytest.raises(fairad.InputError, match="by metric only"):
        fairad.compare({"a": result, "b": result}, rename={"a": "ours"})
