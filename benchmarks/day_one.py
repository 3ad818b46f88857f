"""Benchmark `fairad fit` on a category of MVTec AD: its false positive rate, its outlier ranking and its cost.

    python benchmarks/day_one.py promise CATEGORY IMAGE_COUNT TARGET_FPR TRIALS
    python benchmarks/day_one.py fusion CATEGORY TRIALS
    python benchmarks/day_one.py suspects CATEGORY TRIALS
    python benchmarks/day_one.py cost CATEGORY MODEL

The trials call the detector, the splitter and the threshold rule directly, so that each image is embedded only once.
"""

import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np

import fairad
from fairad.data.images import read_image
from fairad.data.splitters.group_kfold import assign_group_folds
from fairad.detectors.fusion import Fusion
from fairad.detectors.patchcore import PatchCore
from fairad.detectors.preprocessing import Preprocessing
from fairad.runtime.threads import map_in_threads
from fairad_schemas.protocols import CalibrationProtocol
from fairad_stats.threshold import ThresholdRule, compute_min_calibration_size, compute_threshold
from harness import create_temporary_directory, measure_cli, open_embedding_cache, print_result, run_subcommand

_MIN_NORMAL_TEST_COUNT = 40
_ANOMALOUS_TEST_COUNT = 12
_MIN_FIT_IMAGE_COUNT = 10
_OUTLIER_COUNT = 6
_TOP_RANK_COUNT = 10


def list_image_files(category):
    """Return the normal training files and the anomalous test files."""
    anomalous_files = [file for file in sorted(Path(category).glob("test/*/*.png")) if file.parent.name != "good"]
    return sorted(Path(category).glob("train/good/*.png")), anomalous_files


def load_images(files, input_size):
    preprocess = Preprocessing(input_size=input_size)
    return np.stack(map_in_threads(lambda file: preprocess(read_image(file, file.name)).pixels, files))


def load_fusion_pool(normal_files, rng):
    return load_images(rng.permutation(normal_files)[:100].tolist(), 512)


def describe_mean_rates(rates):
    """`rates` has the false positive rate and the recall of each trial."""
    fpr, recall = np.mean(rates, axis=0)
    standard_error = np.std(rates, axis=0, ddof=1)[0] / len(rates) ** 0.5
    return f"false positive rate {fpr:.2%} ± {standard_error:.2%}, recall {recall:.2f}"


def fit_detector(detector_class, images):
    detector = detector_class()
    detector.fit(images, 42)
    return detector


def compute_out_of_fold_scores(detector_class, images):
    protocol = CalibrationProtocol()
    names = [str(index) for index in range(len(images))]
    groups = {name: name for name in names}
    scores = np.empty(len(images))
    for fold in assign_group_folds(names, groups, protocol.folds, protocol.split_seed):
        held_out_indices = np.array(fold, int)
        detector = fit_detector(detector_class, np.delete(images, held_out_indices, axis=0))
        scores[held_out_indices] = detector.score(images[held_out_indices])[0]
    return scores


def fit_calibration_methods(images, target_fpr):
    """Return a detector and its calibration scores for cross-fitting and, given enough images, for a hold-out."""
    methods = {"cross-fitted": (fit_detector(PatchCore, images), compute_out_of_fold_scores(PatchCore, images))}
    holdout_size = compute_min_calibration_size(target_fpr)
    if len(images) - holdout_size >= _MIN_FIT_IMAGE_COUNT:
        detector = fit_detector(PatchCore, images[holdout_size:])
        methods[f"a hold-out of {holdout_size}"] = (detector, detector.score(images[:holdout_size])[0])
    return methods


def benchmark_fpr_guarantee(category, image_count, target_fpr, trial_count):
    """Evaluate each trial on random samples of the remaining training images and of the anomalous images."""
    image_count = int(image_count)
    target_fpr = float(target_fpr)
    rule = ThresholdRule("conformal", target_fpr)
    rng = np.random.default_rng(0)
    normal_images, anomalous_images = (load_images(files, 256) for files in list_image_files(category))
    rates_by_method = defaultdict(list)
    with open_embedding_cache("patchcore"):
        for _ in range(int(trial_count)):
            indices = rng.permutation(len(normal_images))
            fit_images = normal_images[indices[:image_count]]
            normal_test_indices = indices[image_count:][: max(_MIN_NORMAL_TEST_COUNT, image_count)]
            test_sets = (normal_images[normal_test_indices], rng.permutation(anomalous_images)[:_ANOMALOUS_TEST_COUNT])
            for method, (detector, scores) in fit_calibration_methods(fit_images, target_fpr).items():
                threshold = compute_threshold(scores, np.arange(len(scores)), rule).value
                positive_rates = [(detector.score(images)[0] > threshold).mean() for images in test_sets]
                rates_by_method[method].append(positive_rates)
    for method, rates in rates_by_method.items():
        label = f"{Path(category).name}, {image_count} images, {target_fpr:.0%}, {method}"
        print_result(label, describe_mean_rates(rates))


def benchmark_outlier_ranking(category, trial_count):
    rng = np.random.default_rng(0)
    normal_files, anomalous_files = list_image_files(category)
    normal_images = load_fusion_pool(normal_files, rng)
    hit_counts = []
    with open_embedding_cache("fusion"):
        for _ in range(int(trial_count)):
            anomalous_images = load_images(rng.permutation(anomalous_files)[:_OUTLIER_COUNT].tolist(), 512)
            scores = compute_out_of_fold_scores(Fusion, np.concatenate([normal_images, anomalous_images]))
            top_indices = np.argsort(-scores)[:_TOP_RANK_COUNT]
            hit_counts.append(int((top_indices >= len(normal_images)).sum()))
            print_result(
                f"{Path(category).name}: anomalous images in the top {_TOP_RANK_COUNT}, of {_OUTLIER_COUNT}",
                f"{hit_counts}, mean {np.mean(hit_counts):.1f}",
            )


def benchmark_fusion_guarantee(category, trial_count):
    """Fit on 30 of 100 training images at 5%, and evaluate on the other 70 and on all anomalous test images."""
    rng = np.random.default_rng(0)
    normal_files, anomalous_files = list_image_files(category)
    normal_images = load_fusion_pool(normal_files, rng)
    anomalous_images = load_images(anomalous_files, 512)
    rates = []
    with open_embedding_cache("fusion"):
        for _ in range(int(trial_count)):
            fit_images, test_images = np.split(rng.permutation(normal_images), [30])
            scores = compute_out_of_fold_scores(Fusion, fit_images)
            threshold = compute_threshold(scores, np.arange(len(scores)), ThresholdRule("conformal", 0.05)).value
            detector = fit_detector(Fusion, fit_images)
            fpr, recall = ((detector.score(images)[0] > threshold).mean() for images in (test_images, anomalous_images))
            print_result(f"{Path(category).name}, 30 images", f"false positive rate {fpr:.1%}, recall {recall:.2f}")
            rates.append((fpr, recall))
    print_result(f"{Path(category).name}, mean of {trial_count} trials", describe_mean_rates(rates))


def benchmark_fit_cost(category, model):
    """Fit an unlabeled directory of 94 normal and 6 anomalous images. The baseline is the time without the folds."""
    rng = np.random.default_rng(1)
    normal_files, anomalous_files = list_image_files(category)
    # The prefixes are neutral so that fairad cannot infer labels from the file names.
    files_by_prefix = {
        "a": rng.permutation(normal_files)[: 100 - _OUTLIER_COUNT],
        "b": rng.permutation(anomalous_files)[:_OUTLIER_COUNT],
    }
    with create_temporary_directory() as warehouse:
        image_directory = warehouse / "photos"
        image_directory.mkdir()
        for prefix, files in files_by_prefix.items():
            for index, file in enumerate(files):
                shutil.copyfile(file, image_directory / f"{prefix}{index}.png")
        audit_measurement = measure_cli("audit", image_directory, "--good", "**", "--warehouse", warehouse, check=False)
        measurement = measure_cli("fit", image_directory, "--model", model, "--warehouse", warehouse)
        stages = fairad.sql("FROM stages", warehouse=warehouse).to_pylist()
        top_rows = fairad.sql(f"FROM suspects WHERE rank <= {_TOP_RANK_COUNT}", warehouse=warehouse).to_pylist()

    seconds_by_stage = {row["stage"]: row["seconds"] for row in stages}
    fold_seconds = sum(seconds for stage, seconds in seconds_by_stage.items() if stage.startswith("fold"))
    baseline_seconds = measurement.seconds - fold_seconds
    slowdown = measurement.seconds / baseline_seconds
    hit_count = sum(row["path"].startswith("b") for row in top_rows)
    print_result(
        f"fit of 100 images, {model}",
        f"{measurement}, against {baseline_seconds:.1f} s without the folds: {slowdown:.2f}×",
    )
    print_result("  stages only", f"{sum(seconds_by_stage.values()):.1f} s against {seconds_by_stage['fit']:.1f} s")
    print_result("  preceding near-duplicate audit", audit_measurement)
    print_result(f"  anomalous images among the top {_TOP_RANK_COUNT} suspects", hit_count)


if __name__ == "__main__":
    run_subcommand(
        {
            "promise": benchmark_fpr_guarantee,
            "fusion": benchmark_fusion_guarantee,
            "suspects": benchmark_outlier_ranking,
            "cost": benchmark_fit_cost,
        }
    )
