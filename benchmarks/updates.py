"""Benchmark `fairad update`: its false positive rate and recall on untouched parts, beside those of a plain refit.

    python benchmarks/updates.py mvtec CATEGORY DRAWS [MODEL [DEVICE [TARGET_FPR]]]
    python benchmarks/updates.py ksdd DIRECTORY DRAWS [MODEL [DEVICE [TARGET_FPR]]]

MODEL may have settings, as in `patchcore[input_size=192]`. A draw fits on one image of each of 20 parts. In each of
three rounds the current version inspects new parts, and its false positives become corrections. The plain refit has
the same images as the last version, and calibrates on all of them. The draws call the detector, the fold functions and
the threshold rule directly, so that each image is embedded only once.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fairad.data.images import read_image
from fairad.data.splitters.group_kfold import assign_group_folds, select_fold_training_paths
from fairad.detectors.scoring import score_preprocessed_images
from fairad.detectors.selection import DetectorSelection
from fairad.runtime.devices import resolve_devices
from fairad.runtime.threads import map_in_threads
from fairad_schemas.protocols import CalibrationProtocol
from fairad_stats.threshold import ThresholdRule, compute_threshold
from harness import open_embedding_cache, print_result, run_subcommand

_CALIBRATION_PART_COUNT = 20
_ROUND_COUNT = 3
_MAX_ANOMALOUS_TEST_COUNT = 20
_SCORE_BATCH_SIZE = 16


@dataclass(frozen=True)
class PartDataset:
    normal_files: list[Path]
    anomalous_files: list[Path]
    parts: dict[Path, str]
    round_part_count: int
    test_part_count: int


def list_mvtec_parts(directory):
    normal_files = sorted(directory.glob("train/good/*.png"))
    anomalous_files = [file for file in sorted(directory.glob("test/*/*.png")) if file.parent.name != "good"]
    parts = {file: str(file) for file in (*normal_files, *anomalous_files)}
    return PartDataset(normal_files, anomalous_files, parts, round_part_count=40, test_part_count=60)


def list_ksdd_parts(directory):
    parts = {file: file.parent.name for file in sorted(directory.glob("kos*/*.jpg"))}
    anomalous_files = [file for file in parts if read_image(file.with_name(f"{file.stem}_label.bmp"), file.name).any()]
    normal_files = [file for file in parts if file not in anomalous_files]
    return PartDataset(normal_files, anomalous_files, parts, round_part_count=6, test_part_count=12)


class CrossFitter:
    """Fits, calibrates and scores one model on the images of a dataset."""

    def __init__(self, dataset, model, device, target_fpr):
        self.rule = ThresholdRule("cross_fit", target_fpr)
        selection = DetectorSelection([model])
        (self.spec,) = selection.resolve_specs(defaultdict(dict), resolve_devices(device, selection.needs_tensorflow))
        self.parts = dataset.parts
        files = list(self.parts)
        self.preprocessing = self.spec.build_preprocessing(read_image(files[0], "").shape[:2], None)
        images = map_in_threads(lambda file: self.preprocessing(read_image(file, file.name)), files)
        self.images = dict(zip(files, images, strict=True))

    def fit_detector(self, files):
        detector = self.spec.factory.build_detector(self.spec.device)
        detector.fit(np.stack([self.images[file].pixels for file in sorted(files)]), 42)
        return detector

    def score_files(self, detector, files):
        scores = []
        for start in range(0, len(files), _SCORE_BATCH_SIZE):
            batch = [self.images[file] for file in files[start : start + _SCORE_BATCH_SIZE]]
            scores += score_preprocessed_images(detector, self.preprocessing, batch, with_maps=False)[0]
        return np.array(scores)

    def fit_model(self, calibration_files, correction_files=()):
        """Return a function that says which files the calibrated model flags."""
        protocol = CalibrationProtocol()
        training_files = [*calibration_files, *correction_files]
        scores = []
        groups = []
        for fold in assign_group_folds(calibration_files, self.parts, protocol.folds, protocol.split_seed):
            detector = self.fit_detector(select_fold_training_paths(training_files, fold, self.parts))
            scores += self.score_files(detector, fold).tolist()
            groups += [self.parts[file] for file in fold]
        threshold = compute_threshold(np.array(scores), np.array(groups), self.rule).value
        final_detector = self.fit_detector(training_files)
        return lambda files: self.score_files(final_detector, files) > threshold


def simulate_updates(dataset, fitter, rng):
    """Return the false positive rate and the recall of each method, and the number of corrections."""
    views = defaultdict(list)
    for file in dataset.normal_files:
        views[dataset.parts[file]].append(file)
    part_counts = [_CALIBRATION_PART_COUNT, *[dataset.round_part_count] * _ROUND_COUNT, dataset.test_part_count]
    calibration_parts, *round_parts, test_parts, _ = np.split(rng.permutation(list(views)), np.cumsum(part_counts))
    calibration_files = [rng.choice(views[part]) for part in calibration_parts]

    original = fitter.fit_model(calibration_files)
    updated = original
    corrections = []
    for parts in round_parts:
        files = [file for part in parts for file in views[part]]
        false_positives = [file for file, is_flagged in zip(files, updated(files), strict=True) if is_flagged]
        if false_positives:
            corrections += false_positives
            updated = fitter.fit_model(calibration_files, corrections)
    refitted = fitter.fit_model([*calibration_files, *corrections]) if corrections else original

    used_parts = set(np.concatenate([calibration_parts, *round_parts]))
    anomalous_files = [file for file in dataset.anomalous_files if dataset.parts[file] not in used_parts]
    anomalous_files = rng.permutation(anomalous_files)[:_MAX_ANOMALOUS_TEST_COUNT].tolist()
    normal_files = [file for part in test_parts for file in views[part]]
    weights = [1 / len(views[dataset.parts[file]]) for file in normal_files]  # the guarantee counts parts
    rates = {
        method: (np.average(flag_files(normal_files), weights=weights), flag_files(anomalous_files).mean())
        for method, flag_files in {"before": original, "update": updated, "plain refit": refitted}.items()
    }
    return rates, len(corrections)


def describe_rates(rates):
    """`rates` has a false positive rate and a recall for each draw."""
    fpr, recall = np.mean(rates, axis=0)
    fpr_error, recall_error = np.std(rates, axis=0, ddof=1) / len(rates) ** 0.5
    return f"false positive rate {fpr:.2%} ± {fpr_error:.2%}, recall {recall:.1%} ± {recall_error:.1%}"


def benchmark_updates(list_parts, directory, draw_count, model="patchcore", device="auto", target_fpr=0.05):
    dataset = list_parts(Path(directory))
    fitter = CrossFitter(dataset, model, device, float(target_fpr))
    rates_by_method = defaultdict(list)
    correction_counts = []
    with open_embedding_cache(fitter.spec.label):
        for draw in range(int(draw_count)):
            rates, correction_count = simulate_updates(dataset, fitter, np.random.default_rng(draw))
            correction_counts.append(correction_count)
            for method, method_rates in rates.items():
                rates_by_method[method].append(method_rates)
            summary = ", ".join(f"{method} {fpr:.1%} / {recall:.0%}" for method, (fpr, recall) in rates.items())
            print_result(f"draw {draw}, {correction_count} corrections", summary)
    print_result(f"{directory}, {fitter.spec.label}", f"{np.mean(correction_counts):.1f} corrections per draw")
    for method, rates in rates_by_method.items():
        print_result(f"  {method}", describe_rates(rates))
    for baseline in ("before", "plain refit"):
        differences = np.subtract(rates_by_method["update"], rates_by_method[baseline])
        print_result(f"  update minus {baseline}", describe_rates(differences))


if __name__ == "__main__":
    run_subcommand(
        {"mvtec": partial(benchmark_updates, list_mvtec_parts), "ksdd": partial(benchmark_updates, list_ksdd_parts)}
    )
