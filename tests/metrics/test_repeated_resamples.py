"""A resample's pixel metrics do not depend on the other resamples, although repeats are evaluated once."""

import numpy as np

from fairad.metrics.pixel import compute_pixel_metrics
from fairad.metrics.pixel_thresholds import PixelThresholds
from fairad_schemas.protocols import InspectionProtocol


def test_replicates_keep_order_of_repeated_resamples():
    masks = np.zeros((4, 64, 64), bool)
    masks[2, :8, :8] = masks[3, :20, :20] = True
    maps = np.random.default_rng(0).standard_normal(masks.shape, np.float32) + masks
    protocol = InspectionProtocol(resolution=64, aupimo_fpr_lower=1e-2, aupimo_fpr_upper=1e-1)
    weights = np.array([[2, 0, 0, 2], [1, 1, 1, 1], [0, 2, 2, 0], [2, 0, 0, 2], [1, 1, 2, 0], [0, 2, 2, 0]], float)

    def compute_replicates(rows):
        metrics = compute_pixel_metrics(maps, masks, protocol, PixelThresholds(1, 2), rows).metrics
        return np.array([estimate.replicates for estimate in metrics.values() if estimate.replicates is not None]).T

    replicates = compute_replicates(weights)
    assert len(np.unique(replicates, axis=0)) == 4
    np.testing.assert_allclose(replicates, [compute_replicates(row[None])[0] for row in weights], atol=1e-12)
