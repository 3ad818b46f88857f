"""Independent reference implementations of metrics, shared by several test files."""

from types import SimpleNamespace

import torch


def compute_anomalib_aupimo(maps, masks, fpr_bounds, threshold_count):
    from anomalib.metrics import AUPIMO

    metric = AUPIMO(num_thresholds=threshold_count, fpr_bounds=fpr_bounds, return_average=False)
    metric.update(SimpleNamespace(anomaly_map=torch.tensor(maps), gt_mask=torch.tensor(masks)))
    _, result = metric.compute()
    return result.aupimos.numpy()
