"""Unmodified anomalib PatchCore: the baseline for the main job, coreset selection and `predict`.

    python benchmarks/stock_anomalib.py SPLIT_DIRECTORY CATEGORY_DIRECTORY FIT_DIRECTORY STEPS

As a script, it runs the protocol fair-eval-v1 on the output of `fairad split`, and prints the results as JSON.
If STEPS is positive, coreset selection stops there, its remaining time is extrapolated, and the memory bank uses the
rows of the fairad fit in FIT_DIRECTORY.
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import torch
from anomalib.data.utils import read_image, read_mask
from anomalib.metrics import AUPIMO
from anomalib.models import Patchcore
from anomalib.models.components import KCenterGreedy
from anomalib.models.image.patchcore.torch_model import PatchcoreModel
from sklearn.metrics import roc_auc_score

_BATCH_SIZE = 32  # anomalib's default
_MASK_SHAPE = (256, 256)
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_TRANSFORM = Patchcore.configure_pre_processor().transform


def create_model(backbone="resnet18"):
    return PatchcoreModel(layers=["layer2", "layer3"], backbone=backbone, num_neighbors=9).to(_DEVICE)


@torch.no_grad()
def run_model(model, files):
    """Return the model's output for each batch of `files`."""
    outputs = []
    for start in range(0, len(files), _BATCH_SIZE):
        images = [_TRANSFORM(read_image(file, as_tensor=True)) for file in files[start : start + _BATCH_SIZE]]
        outputs.append(model(torch.stack(images).to(_DEVICE)))
    return outputs


def compute_embeddings(model, files):
    model.train()  # in training mode, the model returns patch embeddings
    model.feature_extractor.eval()
    return torch.cat(run_model(model, files))


def select_coreset(points, sampling_ratio, step_count, seed=42):
    """Return the rows selected in `step_count` steps (0: all), and the extrapolated seconds of the remaining steps."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    sampler = KCenterGreedy(points, sampling_ratio)
    full_size = sampler.coreset_size
    get_next_index = sampler.get_new_idx
    timestamps = []

    def record_step():
        timestamps.append(time.perf_counter())
        return get_next_index()

    sampler.coreset_size = min(step_count or full_size, full_size)
    sampler.get_new_idx = record_step
    rows = sampler.select_coreset_idxs()
    return rows, float(np.median(np.diff(timestamps))) * (full_size - len(rows))


def compute_aupimo(maps, masks):
    metric = AUPIMO(num_thresholds=50_000, fpr_bounds=(1e-5, 1e-4), return_average=True)
    metric.update(SimpleNamespace(anomaly_map=maps, gt_mask=masks))
    return float(metric.compute())


def load_masks(category_directory, files):
    masks = torch.zeros(len(files), *_MASK_SHAPE, dtype=torch.bool)
    for index, file in enumerate(files):
        if file.parent.name != "good":
            mask_file = Path(category_directory, "ground_truth", file.parent.name, f"{file.stem}_mask.png")
            mask = read_mask(mask_file, as_tensor=True)
            masks[index] = torch.nn.functional.interpolate(mask[None, None].float(), _MASK_SHAPE)[0, 0] > 0
    return masks


def main(split_directory, category_directory, fit_directory, step_count):
    def list_partition_files(partition):
        paths = Path(split_directory, f"{partition}.txt").read_text().splitlines()
        return [Path(category_directory, path) for path in paths]

    model = create_model()
    embeddings = compute_embeddings(model, list_partition_files("fit"))
    rows, remaining_seconds = select_coreset(embeddings, 0.1, int(step_count))
    fit_images = pq.read_table(Path(fit_directory, "fit_images.parquet"))
    fairad_rows = np.concatenate(fit_images["coreset_rows"].to_numpy())
    model.eval()
    model.memory_bank = embeddings[fairad_rows if remaining_seconds else rows]

    validation_outputs = run_model(model, list_partition_files("validation"))
    validation_scores = torch.cat([output.pred_score for output in validation_outputs]).cpu()
    test_files = list_partition_files("test")
    test_outputs = run_model(model, test_files)
    scores = torch.cat([output.pred_score for output in test_outputs]).cpu()
    maps = torch.cat([output.anomaly_map for output in test_outputs]).cpu()
    masks = load_masks(category_directory, test_files)
    result = {
        "remaining_seconds": remaining_seconds,
        "coreset_overlap": len(set(rows) & set(fairad_rows.tolist())) / len(rows),
        "metrics": {
            "threshold": float(np.quantile(validation_scores, 0.95)),
            "image_auroc": roc_auc_score(masks.flatten(1).any(dim=1), scores),
            "pixel_auroc": roc_auc_score(masks.flatten(), maps.flatten()),
            "pixel_aupimo": compute_aupimo(maps[:, 0], masks),
        },
    }
    print(f"\n{json.dumps(result)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
