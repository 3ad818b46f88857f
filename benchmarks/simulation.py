"""Simulate the coverage of the confidence intervals, and the type I error rate of `compare`.

    python benchmarks/simulation.py [IMAGE_TRIALS] [PIXEL_TRIALS]

Scores are Gaussian, with a correlation of 0.7 between the views of a group. Maps are 32×32, and AUPIMO's FPR bounds
are scaled up so that as many pixels lie between them as at 256×256.
"""

import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import numpy as np
from scipy import stats
from scipy.ndimage import gaussian_filter
from threadpoolctl import threadpool_limits

from fairad.metrics.pixel import compute_pixel_metrics
from fairad.metrics.pixel_thresholds import PixelThresholds
from fairad_schemas.protocols import InspectionProtocol
from fairad_stats.bootstrap import sample_group_weights
from fairad_stats.image import ScoredSamples, compute_ranking_metrics, compute_threshold_metrics
from fairad_stats.intervals import compute_binormal_average_precision
from fairad_stats.paired import SeedEstimates, compute_paired_difference

_INTRACLASS_CORRELATION = 0.7
_RESAMPLE_COUNT = 1000
_SIGNIFICANCE_LEVEL = 0.05
_TRUE_FPR = 0.05
_IMAGE_THRESHOLD = stats.norm.ppf(1 - _TRUE_FPR)
_PIXEL_THRESHOLDS = PixelThresholds(2.5, 2.5)
_POPULATION_IMAGE_COUNT = 30_000
_MAP_SHAPE = (32, 32)
_PROTOCOL = InspectionProtocol(
    resolution=_MAP_SHAPE[0], aupimo_fpr_lower=64e-5, aupimo_fpr_upper=64e-4, aupimo_num_thresholds=1000
)


def create_design(scale, view_count):
    """Return the groups, labels and normal group count of a test set of `scale` times bottle's size.

    Bottle has 20 normal and 63 anomalous test images. Both counts are rounded up to whole groups.
    """
    normal_group_count, anomalous_group_count = (-(-count * scale // view_count) for count in (20, 63))
    groups = np.arange(normal_group_count + anomalous_group_count).repeat(view_count)
    return groups, groups >= normal_group_count, normal_group_count


def sample_grouped_noise(groups, rng, shape):
    group_effects = rng.normal(size=(groups[-1] + 1, *shape))[groups]
    residuals = rng.normal(size=group_effects.shape)
    return np.sqrt(_INTRACLASS_CORRELATION) * group_effects + np.sqrt(1 - _INTRACLASS_CORRELATION) * residuals


def sample_noise_pair(groups, rng, shape=()):
    """Return two samples that share half of their variance, like the scores of two models on the same images."""
    shared_noise = sample_grouped_noise(groups, rng, shape)
    return [(shared_noise + sample_grouped_noise(groups, rng, shape)) / np.sqrt(2) for _ in range(2)]


def estimate_rates(run_trial, true_values, group_count, trial_count, compared_metrics):
    """Return the coverage of each metric in `true_values`, and the type I error rate of `compared_metrics`."""
    outcomes = defaultdict(list)
    for _ in range(trial_count):
        metrics_by_model = run_trial()
        for name, true_value in true_values.items():
            for metrics in metrics_by_model:
                lower_bound, upper_bound = metrics[name].interval
                outcomes[name].append(lower_bound <= true_value <= upper_bound)
        for name in compared_metrics:
            first, second = (
                SeedEstimates(np.array([metrics[name].value]), metrics[name].replicates[None])
                for metrics in metrics_by_model
            )
            difference = compute_paired_difference([first], [second], [group_count])
            outcomes[f"type I error of {name}"].append(difference.p_value < _SIGNIFICANCE_LEVEL)
    return {name: np.mean(indicators) for name, indicators in outcomes.items()}


def simulate_image_metrics(scale, view_count, auroc, trial_count):
    rng = np.random.default_rng([scale, view_count, int(100 * auroc)])
    groups, labels, group_count = create_design(scale, view_count)
    weights = sample_group_weights(groups.tolist(), labels.tolist(), _RESAMPLE_COUNT, 0)
    mean_shift = np.sqrt(2) * stats.norm.ppf(auroc)
    recall = stats.norm.sf(_IMAGE_THRESHOLD - mean_shift)
    prevalence = labels.mean()
    true_values = {
        "image_auroc": auroc,
        "image_average_precision": compute_binormal_average_precision(auroc, prevalence),
        "recall": recall,
        "false_alarm_rate": _TRUE_FPR,
        "f1_score": 2 * prevalence * recall / (prevalence * recall + (1 - prevalence) * _TRUE_FPR + prevalence),
    }

    def compute_metrics(noise):
        samples = ScoredSamples(noise + mean_shift * labels, labels, groups, weights)
        return compute_ranking_metrics(samples) | compute_threshold_metrics(samples, _IMAGE_THRESHOLD)

    def run_trial():
        return [compute_metrics(noise) for noise in sample_noise_pair(groups, rng)]

    rates = estimate_rates(run_trial, true_values, group_count, trial_count, ["image_auroc", "f1_score"])
    return {"size": scale, "views": view_count, "AUROC": auroc} | rates


def sample_masks_and_maps(groups, labels, rng):
    """Return masks, and the maps of two equivalent models: smooth noise, a per-image offset and random defects."""
    box_shape = (groups[-1] + 1, 2, 1, 1)
    box_origins = rng.integers(0, 22, box_shape)[groups]
    box_sizes = rng.integers(3, 11, box_shape)[groups]
    coordinates = np.indices(_MAP_SHAPE)
    is_in_range = (coordinates >= box_origins) & (coordinates < box_origins + box_sizes)
    masks = is_in_range.all(axis=1) & labels[:, None, None]

    noise_pair = sample_noise_pair(groups, rng, _MAP_SHAPE)
    offset_pair = sample_noise_pair(groups, rng, (1, 1))
    contrast_pair = sample_noise_pair(groups, rng, (1, 1))
    maps_by_model = []
    for noise, offset, contrast in zip(noise_pair, offset_pair, contrast_pair, strict=True):
        background = 2.5 * gaussian_filter(noise, (0, 0.7, 0.7), mode="wrap") + 0.2 * offset
        maps_by_model.append((background + masks * (3 + contrast)).astype(np.float32))
    return masks, maps_by_model


def estimate_population_metrics(labels, rng):
    """Approximate the true pixel metrics with a large sample of independent images."""
    population_labels = np.tile(labels, _POPULATION_IMAGE_COUNT // len(labels))
    masks, (maps, _) = sample_masks_and_maps(np.arange(len(population_labels)), population_labels, rng)
    metrics = compute_pixel_metrics(maps, masks, _PROTOCOL, _PIXEL_THRESHOLDS).metrics
    return {name: estimate.value for name, estimate in metrics.items() if not name.startswith("oracle")}


def simulate_pixel_metrics(scale, view_count, trial_count):
    rng = np.random.default_rng([scale, view_count])
    groups, labels, group_count = create_design(scale, view_count)
    weights = sample_group_weights(groups.tolist(), labels.tolist(), _RESAMPLE_COUNT, 0)
    true_values = estimate_population_metrics(labels, rng)

    def run_trial():
        masks, maps_by_model = sample_masks_and_maps(groups, labels, rng)
        return [
            compute_pixel_metrics(maps, masks, _PROTOCOL, _PIXEL_THRESHOLDS, weights).metrics for maps in maps_by_model
        ]

    rates = estimate_rates(run_trial, true_values, group_count, trial_count, ["pixel_aupimo", "pixel_auroc"])
    return {"size": scale, "views": view_count} | rates


def call_single_threaded(function, *arguments):
    with threadpool_limits(1):
        return function(*arguments)


def main(image_trial_count=1000, pixel_trial_count=400):
    designs = list(product((1, 5), (1, 6)))
    aurocs = (0.7, 0.9, 0.97, 0.99)
    argument_grids = {
        simulate_image_metrics: [(*design, auroc, int(image_trial_count)) for design in designs for auroc in aurocs],
        simulate_pixel_metrics: [(*design, int(pixel_trial_count)) for design in designs],
    }
    with ProcessPoolExecutor() as pool:
        for simulation, argument_grid in argument_grids.items():
            futures = [pool.submit(call_single_threaded, simulation, *arguments) for arguments in argument_grid]
            rows = [future.result() for future in futures]
            print("\n" + " | ".join(rows[0]))
            for row in rows:
                print(" | ".join(f"{value:.3g}" for value in row.values()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
