"""Benchmark the class-split study on Fashion-MNIST and CIFAR-10.

    python benchmarks/class_splits.py [sweep] [pixel] [vae]

`sweep` times k-NN and LOF over all held-out classes against a scikit-learn loop, which must give the same AUROCs.
`pixel` and `vae` run the whole study in that feature space.
"""

import sys

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors

import fairad
from fairad.data.classification_dataset import read_classification_dataset
from fairad.studies.class_split.scorers import BuiltinScorers
from fairad_schemas.protocols import ClassSplitProtocol
from harness import (
    DATA_DIRECTORY,
    FASHION_MNIST_DIRECTORY,
    create_temporary_directory,
    measure_cli,
    print_result,
    print_speedup,
    time_call,
)

_CIFAR_FILE = DATA_DIRECTORY / "cifar10_test.parquet"
_METRIC_NAMES = ("leakage", "inversion_rate", "near_random_rate", "auroc_variance", "direction_instability")


def compute_fairad_aurocs(pixels, class_ids, train_indices, test_indices):
    scorers = BuiltinScorers(pixels, class_ids, train_indices, test_indices, ClassSplitProtocol(), torch.device("cpu"))
    return [
        roc_auc_score(class_ids[test_indices] == held_out_class, scorer(held_out_class, 0)["score"])
        for held_out_class in np.unique(class_ids)
        for scorer in (scorers.score_knn, scorers.score_lof)
    ]


def compute_sklearn_aurocs(pixels, class_ids, train_indices, test_indices):
    features = pixels.astype(np.float32)
    aurocs = []
    for held_out_class in np.unique(class_ids):
        train_features = features[train_indices[class_ids[train_indices] != held_out_class]]
        distances, _ = NearestNeighbors(n_neighbors=10).fit(train_features).kneighbors(features[test_indices])
        lof_scores = -LocalOutlierFactor(20, novelty=True).fit(train_features).score_samples(features[test_indices])
        is_anomaly = class_ids[test_indices] == held_out_class
        aurocs += [roc_auc_score(is_anomaly, scores) for scores in (distances.mean(axis=1), lof_scores)]
    return aurocs


def benchmark_sweep(source):
    dataset = read_classification_dataset(source)
    rows = [row for row, split in enumerate(dataset.splits) if split != "train"]
    pixels = np.stack([dataset.read_pixels(row).ravel() for row in rows])
    _, class_ids = np.unique([dataset.labels[row] for row in rows], return_inverse=True)
    split = train_test_split(np.arange(len(rows)), test_size=0.3, stratify=class_ids, random_state=0)

    seconds, aurocs = time_call(lambda: compute_fairad_aurocs(pixels, class_ids, *split), repeat_count=2)
    baseline_seconds, expected_aurocs = time_call(lambda: compute_sklearn_aurocs(pixels, class_ids, *split))
    np.testing.assert_allclose(aurocs, expected_aurocs, atol=1e-4)
    print_speedup(f"k-NN and LOF sweep, {dataset.name}", seconds, baseline_seconds, "scikit-learn")


def benchmark_study(source, space):
    with create_temporary_directory() as warehouse:
        measurement = measure_cli("class-split", source, "--space", space, "--warehouse", warehouse)
        (summary,) = fairad.sql("FROM class_split_summary", warehouse=warehouse).to_pylist()
    print_result(f"class-split, {summary['dataset']}, {space}", measurement)
    print_result("  " + ", ".join(f"{name} {summary[name]:.4f}" for name in _METRIC_NAMES), summary["verdict"])


def main(*benchmark_names):
    for name in benchmark_names or ("sweep", "pixel", "vae"):
        for source in (FASHION_MNIST_DIRECTORY, _CIFAR_FILE):
            if name == "sweep":
                benchmark_sweep(source)
            else:
                benchmark_study(source, space=name)


if __name__ == "__main__":
    main(*sys.argv[1:])
