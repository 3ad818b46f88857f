"""Time greedy coreset selection, including the random projection, against anomalib's on the same points and seed.

    python benchmarks/coreset.py

anomalib's time is extrapolated from its first 100 steps, in which fairad must select the same rows.
"""

import numpy as np
import torch

import stock_anomalib
from fairad.detectors.patchcore import create_sparse_projection
from fairad.neighbors.coreset import select_greedy_coreset
from harness import BOTTLE_DIRECTORY, DATA_DIRECTORY, print_speedup, time_call

_BASELINE_STEP_COUNT = 100
_BOTTLE_FIT_IMAGE_COUNT = 177


def benchmark_coreset(label, points, sampling_ratio):
    baseline_seconds, (expected_rows, remaining_seconds) = time_call(
        lambda: stock_anomalib.select_coreset(points, sampling_ratio, _BASELINE_STEP_COUNT)
    )

    def select_coreset():
        generator = torch.Generator().manual_seed(42)
        projection = create_sparse_projection(*points.shape, generator, np.random.RandomState(42))
        return select_greedy_coreset(points @ projection.T, int(len(points) * sampling_ratio), expected_rows[0])

    seconds, rows = time_call(select_coreset)
    match_count = len(set(rows[:_BASELINE_STEP_COUNT].tolist()) & set(expected_rows))
    assert match_count >= _BASELINE_STEP_COUNT - 1, f"only {match_count} of {_BASELINE_STEP_COUNT} coreset rows match"
    print_speedup(f"coreset, {label}", seconds, baseline_seconds + remaining_seconds, "anomalib")


def embed_images(files, backbone="resnet18"):
    return stock_anomalib.compute_embeddings(stock_anomalib.create_model(backbone), files)


def main():
    bottle_files = sorted(BOTTLE_DIRECTORY.glob("train/good/*"))[:_BOTTLE_FIT_IMAGE_COUNT]
    tile_files = sorted(DATA_DIRECTORY.glob("magnetic_tile/free/*.jpg"))
    bottle_embeddings = embed_images(bottle_files)
    benchmark_coreset("bottle", bottle_embeddings, 0.1)
    benchmark_coreset("bottle at a ratio of 0.01", bottle_embeddings, 0.01)
    benchmark_coreset(f"{len(tile_files)} magnetic tiles", embed_images(tile_files), 0.1)
    benchmark_coreset("bottle with wide_resnet50_2", embed_images(bottle_files, "wide_resnet50_2"), 0.1)
    random_points = torch.randn(100_000, 384, generator=torch.Generator().manual_seed(0))
    benchmark_coreset("100,000 random points", random_points, 0.1)


if __name__ == "__main__":
    main()
