"""Run both baselines on bottle, then time the pixel metrics and the predictions against other libraries.

    python benchmarks/on_bottle.py [WAREHOUSE]

If WAREHOUSE already contains the two runs, the autoencoder is not retrained.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pyaupro import PerRegionOverlap, auc_compute
from safetensors.torch import load_file
from sklearn.metrics import average_precision_score, roc_auc_score

import fairad
import stock_anomalib
from fairad.metrics.pixel import compute_pixel_metrics
from fairad.metrics.pixel_thresholds import PixelThresholds
from fairad_schemas.protocols import InspectionProtocol
from fairad_stats.bootstrap import sample_group_weights
from harness import (
    BOTTLE_DIRECTORY,
    create_temporary_directory,
    measure_cli,
    print_result,
    print_speedup,
    time_call,
)


def load_arrays(directory):
    return np.stack([np.load(file) for file in sorted(directory.glob("*"))])


def compute_reference_aupro(maps, masks):
    curve = PerRegionOverlap(thresholds=None)
    curve.update(torch.tensor(maps), torch.tensor(masks).int())
    return float(auc_compute(*curve.compute(), limit=0.3))


def benchmark_pixel_metrics(run_directory):
    maps = load_arrays(run_directory / "maps/test")
    masks = load_arrays(run_directory / "masks")
    reference_functions = {
        "pixel_auroc": lambda: roc_auc_score(masks.ravel(), maps.ravel()),
        "pixel_aupimo": lambda: stock_anomalib.compute_aupimo(torch.tensor(maps), torch.tensor(masks)),
        "pixel_average_precision": lambda: average_precision_score(masks.ravel(), maps.ravel()),
        "pixel_aupro": lambda: compute_reference_aupro(maps, masks),
    }
    reference_results = {name: time_call(function, repeat_count=2) for name, function in reference_functions.items()}
    compute_metrics = partial(compute_pixel_metrics, maps, masks, InspectionProtocol())
    seconds, result = time_call(compute_metrics, repeat_count=2)
    baseline_seconds = 0
    for name, (reference_seconds, expected_value) in reference_results.items():
        value = result.metrics[name].value
        assert abs(value - expected_value) < 1e-4, f"{name} is {value}, expected {expected_value}"
        baseline_seconds += reference_seconds
    print_speedup("all pixel metrics", seconds, baseline_seconds, "sklearn, anomalib and pyaupro")

    weights = sample_group_weights(range(len(maps)), masks.any(axis=(1, 2)).tolist(), 1000, 0)
    seconds, _ = time_call(lambda: compute_metrics(PixelThresholds(3, 3), weights), repeat_count=2)
    print_result("  with confidence intervals and pixel F1", f"{seconds:.2f} s")


def benchmark_prediction(run_id, fit_id, warehouse):
    test_files = sorted(BOTTLE_DIRECTORY.glob("test/*/*"))
    baseline = stock_anomalib.create_model().eval()
    baseline.memory_bank = load_file(warehouse / "fits" / fit_id / "model/bank.safetensors")["bank"]
    cases = (("one image", test_files[40:41], 9), (f"{len(test_files)} images", test_files, 2))
    with fairad.load(run_id, warehouse=warehouse) as predictor:
        for label, files, repeat_count in cases:
            seconds, predictions = time_call(partial(predictor.predict, files), repeat_count)
            baseline_seconds, outputs = time_call(partial(stock_anomalib.run_model, baseline, files), repeat_count)
            expected_scores = torch.cat([output.pred_score for output in outputs])
            np.testing.assert_allclose(predictions["score"], expected_scores, rtol=1e-3)
            print_speedup(f"predict, {label}, model loaded", seconds, baseline_seconds, "anomalib")


def main(warehouse=None):
    with create_temporary_directory() as directory:
        warehouse = Path(warehouse or directory / "warehouse")
        print_result("CAE on bottle", measure_cli("run", BOTTLE_DIRECTORY, "--model", "cae", "--warehouse", warehouse))
        patchcore_row, cae_row = fairad.run(BOTTLE_DIRECTORY, warehouse=warehouse).summary.to_pylist()
        print_result("  image and pixel AUROC", f"{cae_row['image_auroc']:.3f}, {cae_row['pixel_auroc']:.3f}")
        benchmark_pixel_metrics(warehouse / "fair-eval-v1" / patchcore_row["run_id"])
        benchmark_prediction(patchcore_row["run_id"], patchcore_row["fit_id"], warehouse)


if __name__ == "__main__":
    main(*sys.argv[1:])
