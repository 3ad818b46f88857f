"""The report's ROC and precision-recall curves equal scikit-learn's."""

import numpy as np
import pytest
from sklearn.metrics import precision_recall_curve, roc_curve

from fairad.reporting.curves import compute_precision_recall_curve, compute_roc_curve
from fairad.reporting.run_details import RunDetails


@pytest.mark.parametrize("decimals", [0, 1, 8], ids=["many ties", "few ties", "no ties"])
def test_image_curves_equal_scikit_learn(decimals):
    labels = np.arange(60) % 3 == 0
    scores = (np.random.default_rng(0).standard_normal(60) + labels).round(decimals)
    rows = [
        {"partition": "test", "is_anomaly": label, "score": score} for label, score in zip(labels, scores, strict=True)
    ]
    rows.append({"partition": "validation", "is_anomaly": False, "score": 9.0})
    run = RunDetails(None, {}, rows, [], [])

    roc = compute_roc_curve(run)
    np.testing.assert_allclose([roc.x, roc.y], roc_curve(labels, scores, drop_intermediate=False)[:2])
    curve = compute_precision_recall_curve(run)
    np.testing.assert_allclose([curve.y[::-1], curve.x[::-1]], precision_recall_curve(labels, scores)[:2])
