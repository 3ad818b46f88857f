"""Measure image AUROC from few images, and plot it against latency for the ladder of `fusion` and its peers.

    python benchmarks/few_images.py shots DATA COUNT...
    python benchmarks/few_images.py ladder PLOT.png DATA...

The detectors are called directly, on the draws of `run --shots`. Set `FAIRAD_BENCHMARK_CACHE` to an empty directory, so
that each image is embedded only once.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.metrics import roc_auc_score

import fairad
from fairad.data.images import read_image
from fairad.data.splitters.few_shot import sort_in_draw_order
from fairad.detectors.fusion_recipes import LATENCY_LADDER
from fairad.detectors.registry import resolve_detector_spec
from fairad.detectors.scoring import score_preprocessed_images
from fairad.runtime.devices import resolve_devices
from fairad.runtime.threads import map_in_threads
from harness import create_temporary_directory, open_embedding_cache, print_result, run_subcommand, time_call

_SEEDS = range(42, 47)
_LADDER_SHOT_COUNT = 16
_MAX_LADDER_TEST_COUNT = 80
_PEERS = ("patchcore", "anomalib:padim", "anomalib:anomalydino")


@dataclass(frozen=True)
class Dataset:
    root: Path
    fit_paths: list[str]
    test_paths: list[str]
    labels: list[bool]


@dataclass(frozen=True)
class Result:
    auroc: float
    latency_ms: float
    augmentations: tuple[str, ...]


def load_dataset(data, max_test_count=math.inf):
    with create_temporary_directory() as directory:
        fairad.split(data, out=directory / "split", image_only=True)
        fit_paths, test_paths = (
            next(directory.rglob(f"{name}.txt")).read_text().splitlines() for name in ("fit", "test")
        )
    is_anomalous = {row["image"]: row["label"] != "good" for row in fairad.scan(data).images.to_pylist()}
    test_paths = test_paths[:: max(math.ceil(len(test_paths) / max_test_count), 1)]
    return Dataset(Path(data), fit_paths, test_paths, [is_anomalous[path] for path in test_paths])


def evaluate_draw(model, settings, dataset, shot_count, seed):
    spec = resolve_detector_spec(model, dict(settings), model, resolve_devices("cpu", False), {})
    fit_paths = sort_in_draw_order(dataset.fit_paths, seed)[:shot_count]
    first_image = read_image(dataset.root / fit_paths[0], fit_paths[0])
    preprocessing = spec.build_preprocessing(first_image.shape[:2], None)

    def load_images(paths):
        return map_in_threads(lambda path: preprocessing(read_image(dataset.root / path, path)), paths)

    detector = spec.factory.build_detector("cpu")
    with open_embedding_cache(spec.label):
        bank = detector.fit(np.stack([image.pixels for image in load_images(fit_paths)]), seed)
        scores, _ = score_preprocessed_images(detector, preprocessing, load_images(dataset.test_paths), with_maps=False)
    seconds, _ = time_call(lambda: score_preprocessed_images(detector, preprocessing, [preprocessing(first_image)]), 3)
    augmentations = bank.augmentation.selected if bank and bank.augmentation else ()
    return Result(roc_auc_score(dataset.labels, scores), 1000 * seconds, augmentations)


def benchmark_shots(data, *shot_counts):
    dataset = load_dataset(data)
    for shot_count in map(int, shot_counts):
        aurocs = []
        for seed in _SEEDS:
            result = evaluate_draw("fusion", {}, dataset, shot_count, seed)
            aurocs.append(result.auroc)
            print_result(f"{dataset.root.name}, {shot_count} images, seed {seed}", result)
        print_result(f"{dataset.root.name}, {shot_count} images, mean image AUROC", f"{np.mean(aurocs):.3f}")


def benchmark_ladder(plot_file, *data):
    datasets = [load_dataset(root, _MAX_LADDER_TEST_COUNT) for root in data]
    models = {f"fusion, recipe {index}": ("fusion", settings) for index, settings in enumerate(LATENCY_LADDER, 1)}
    models |= {model: (model, {}) for model in _PEERS}
    points = {}
    for label, (model, settings) in reversed(models.items()):
        results = [evaluate_draw(model, settings, dataset, _LADDER_SHOT_COUNT, _SEEDS[0]) for dataset in datasets]
        latency_ms = np.median([result.latency_ms for result in results])
        mean_auroc = np.mean([result.auroc for result in results])
        points[label] = (latency_ms, mean_auroc)
        aurocs = ", ".join(f"{result.auroc:.3f} {'+'.join(result.augmentations)}".strip() for result in results)
        print_result(label, f"{latency_ms:.0f} ms, mean {mean_auroc:.3f} of {aurocs}")
    plot_accuracy_against_latency(points, plot_file)


def plot_accuracy_against_latency(points, plot_file):
    figure, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    ladder_points = [point for label, point in points.items() if label not in _PEERS]
    axes.plot(*np.transpose(ladder_points), "o-", label="fusion, recipes 1 to 5")
    axes.plot(*np.transpose([points[label] for label in _PEERS]), "s", color="0.4", label="peers")
    for label, point in points.items():
        text = label.removeprefix("fusion, recipe ")
        offset = (0, -14) if label in _PEERS else (0, 7)
        axes.annotate(text, point, xytext=offset, textcoords="offset points", ha="center", fontsize=9)
    axes.set(xscale="log", xlabel="Latency (ms)", ylabel=f"Mean image AUROC from {_LADDER_SHOT_COUNT} images")
    axes.set_xticks([50, 100, 200, 500], ["50", "100", "200", "500"])
    axes.tick_params(which="minor", labelbottom=False)
    axes.margins(0.12)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(plot_file, dpi=110)


if __name__ == "__main__":
    run_subcommand({"shots": benchmark_shots, "ladder": benchmark_ladder})
