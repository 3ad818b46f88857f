"""Pixel metrics, compared with scikit-learn, anomalib, pyaupro and their definitions."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve, roc_auc_score

from fairad import RunError
from fairad.metrics.canonical import resize_anomaly_map, resize_defect_mask
from fairad.metrics.pixel import compute_pixel_metrics
from fairad.metrics.pixel_thresholds import PixelThresholds, compute_pixel_thresholds
from fairad.metrics.ranking import DefectScores
from fairad_schemas.protocols import InspectionProtocol
from fairad_stats.bootstrap import sample_group_weights
from metric_oracles import compute_anomalib_aupimo

PROTOCOL = InspectionProtocol(resolution=48, aupimo_fpr_lower=2e-3, aupimo_fpr_upper=5e-2, aupimo_num_thresholds=3000)
THRESHOLDS = PixelThresholds(quantile=0.5, segmentation=0.75)
SEEDS = st.integers(0, 10_000)
QUANTIZATION_LEVELS = st.sampled_from([None, 64])


def create_maps_and_masks(seed, quantization_levels=None):
    """Return five normal images, then five with one or two rectangular defects. Quantization creates tied scores."""
    rng = np.random.default_rng(seed)
    masks = np.zeros((10, 48, 48), bool)
    for index in (*range(5, 10), 8, 9):
        top, left, height, width = rng.integers((0, 0, 1, 1), (40, 40, 9, 9))
        masks[index, top : top + height, left : left + width] = True
    maps = gaussian_filter(rng.normal(size=masks.shape) + masks * rng.uniform(0, 2), (0, 0.7, 0.7))
    if quantization_levels:
        maps = np.round(maps * quantization_levels) / quantization_levels
    return maps.astype(np.float32), masks


def compute_metric_values(maps, masks, **options):
    metrics = compute_pixel_metrics(maps, masks, PROTOCOL, **options).metrics
    return {name: estimate.value for name, estimate in metrics.items()}


def compute_per_image_aupimo(maps, masks):
    return np.array(compute_pixel_metrics(maps, masks, PROTOCOL).per_image_aupimo, float)


def compute_reference_aupro(maps, masks, fpr_limit=0.3):
    from pyaupro import PerRegionOverlap

    metric = PerRegionOverlap(thresholds=None)
    metric.update(torch.tensor(maps), torch.tensor(masks).int())
    fpr, overlap = metric.compute()
    return np.interp(np.linspace(0, fpr_limit, 300_001), fpr.numpy(), overlap.numpy()).mean()


@settings(max_examples=20)
@given(SEEDS, QUANTIZATION_LEVELS)
def test_pixel_metrics_match_sklearn_and_anomalib(seed, quantization_levels):
    maps, masks = create_maps_and_masks(seed, quantization_levels)
    metrics = compute_metric_values(maps, masks, thresholds=THRESHOLDS)
    labels = masks.ravel()
    scores = maps.ravel().astype(np.float64)  # scikit-learn accumulates counts in the dtype of the scores
    assert metrics["pixel_auroc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)
    assert metrics["pixel_average_precision"] == pytest.approx(average_precision_score(labels, scores), abs=1e-12)
    assert metrics["pixel_f1"] == pytest.approx(f1_score(labels, scores > 0.5))
    assert metrics["pixel_seg_f1"] == pytest.approx(f1_score(labels, scores > 0.75))
    precision, recall, _ = precision_recall_curve(labels, scores)
    assert metrics["oracle_pixel_f1_max"] == pytest.approx(max(2 * precision * recall / (precision + recall + 1e-300)))
    expected_aupimo = compute_anomalib_aupimo(maps, masks, PROTOCOL.fpr_bounds, 3000)
    assert metrics["pixel_aupimo"] == pytest.approx(np.nanmean(expected_aupimo))


def test_aupro_matches_pyaupro():
    maps, masks = create_maps_and_masks(1)
    metrics = compute_metric_values(maps, masks)
    assert metrics["pixel_aupro"] == pytest.approx(compute_reference_aupro(maps, masks), abs=1e-5)
    assert metrics["pixel_aupro_05"] == pytest.approx(compute_reference_aupro(maps, masks, 0.05), abs=1e-5)


def test_spro_matches_definition():
    maps, masks = create_maps_and_masks(2)
    indices_by_type = {"logical": (5, 6, 8), "structural": (7, 9)}
    region_masks = {index: [masks[index]] for index in range(5, 10)}
    region_masks[8].append(masks[8] & (np.arange(48) % 2 == 0))  # overlaps the first region
    areas = {index: [max(mask.sum() // 3, 1) for mask in region_masks[index]] for index in region_masks}
    loco_defects = {
        anomaly_type: {
            index: DefectScores.from_saturation_areas(maps[index], region_masks[index], areas[index])
            for index in indices
        }
        for anomaly_type, indices in indices_by_type.items()
    }

    metrics = compute_metric_values(maps, masks, loco_defects=loco_defects)

    for anomaly_type, indices in indices_by_type.items():
        evaluated_indices = [*range(5), *indices]
        normal_scores = np.sort(maps[evaluated_indices][~masks[evaluated_indices]])[::-1]
        thresholds = normal_scores[: round(0.05 * len(normal_scores))]
        overlaps = [
            [min((maps[index][mask] > threshold).sum() / area, 1) for threshold in thresholds]
            for index in indices
            for mask, area in zip(region_masks[index], areas[index], strict=True)
        ]
        assert metrics[f"pixel_spro_{anomaly_type}"] == pytest.approx(np.mean(overlaps), abs=1e-3)
    expected_mean = (metrics["pixel_spro_logical"] + metrics["pixel_spro_structural"]) / 2
    assert metrics["pixel_spro"] == pytest.approx(expected_mean)


@given(SEEDS, QUANTIZATION_LEVELS, st.integers(500, 20_000))
def test_pixel_metrics_are_independent_of_sort_buffer_size(seed, quantization_levels, buffer_size):
    maps, masks = create_maps_and_masks(seed, quantization_levels)
    assert compute_metric_values(maps, masks, sort_buffer_size=buffer_size) == compute_metric_values(maps, masks)


@given(SEEDS, st.sampled_from([0.01, 0.5, 0.99, 1]))
def test_pixel_thresholds_match_numpy(seed, quantile):
    maps, _ = create_maps_and_masks(seed, quantization_levels=16)
    thresholds = compute_pixel_thresholds(maps, quantile)
    assert thresholds.quantile == np.quantile(maps, quantile, method="higher")
    assert thresholds.segmentation == pytest.approx(maps.mean() + 3 * maps.std(), rel=1e-5)


def test_aupro_with_ties_is_mean_of_worst_and_best_tie_breaking():
    maps, masks = create_maps_and_masks(1, quantization_levels=64)
    worst_aupro = compute_reference_aupro(maps - 0.001 * masks, masks)
    best_aupro = compute_reference_aupro(maps + 0.001 * masks, masks)
    expected = pytest.approx((worst_aupro + best_aupro) / 2, abs=(best_aupro - worst_aupro) / 20)
    assert compute_metric_values(maps, masks)["pixel_aupro"] == expected


@settings(max_examples=10)
@given(SEEDS)
def test_pixel_metrics_are_invariant_to_image_order_and_monotonic_transforms(seed):
    maps, masks = create_maps_and_masks(seed, quantization_levels=1024)
    expected = compute_metric_values(maps, masks)
    order = np.random.default_rng(seed).permutation(len(maps))
    assert compute_metric_values(maps[order], masks[order]) == pytest.approx(expected)
    assert compute_metric_values(4 * maps + 8, masks) == pytest.approx(expected, abs=1e-3)
    transformed_metrics = compute_metric_values(np.exp(maps), masks)
    for name in ("pixel_auroc", "pixel_average_precision", "pixel_aupro"):
        assert transformed_metrics[name] == pytest.approx(expected[name])


@settings(max_examples=15)
@given(SEEDS, QUANTIZATION_LEVELS)
def test_per_image_aupimo_matches_anomalib(seed, quantization_levels):
    maps, masks = create_maps_and_masks(seed, quantization_levels)
    actual = compute_per_image_aupimo(maps, masks)
    np.testing.assert_allclose(actual, compute_anomalib_aupimo(maps, masks, PROTOCOL.fpr_bounds, 3000), atol=1e-9)


@pytest.mark.parametrize("tied_row_count", [1, 20])
def test_aupimo_with_tied_maximum_matches_anomalib_without_ties(tied_row_count):
    maps, masks = create_maps_and_masks(5)
    max_score = maps[:5].max() + 0.01
    maps[0, :tied_row_count] = max_score
    maps[masks] += 0.7
    maps[masks & (maps > max_score)] += 0.02  # above the range that is used to break the tie
    actual = compute_per_image_aupimo(maps, masks)
    maps[0, :tied_row_count] = max_score + np.linspace(0, 0.01, 48 * tied_row_count).reshape(-1, 48)
    assert 0.1 < np.nanmean(actual) < 0.9
    np.testing.assert_allclose(actual, compute_anomalib_aupimo(maps, masks, PROTOCOL.fpr_bounds, 300_000), atol=0.02)


def test_replicates_match_metrics_of_resampled_images():
    maps, masks = create_maps_and_masks(3)
    weights = sample_group_weights(range(10), masks.any(axis=(1, 2)), 4, seed=0)
    estimates = compute_pixel_metrics(maps, masks, PROTOCOL, THRESHOLDS, weights).metrics
    for index, repeat_counts in enumerate(weights.astype(int)):
        resampled_maps = maps.repeat(repeat_counts, axis=0)
        resampled_masks = masks.repeat(repeat_counts, axis=0)
        expected = compute_metric_values(resampled_maps, resampled_masks, thresholds=THRESHOLDS)
        del expected["oracle_pixel_f1_max"]
        assert {name: estimates[name].replicates[index] for name in expected} == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (lambda maps, masks: (np.where(masks, np.float32("nan"), maps), masks), "NaN"),
        (lambda maps, masks: (maps[:9], masks), "9 maps for 10 masks"),
        (lambda maps, masks: (maps[:, :40], masks), "shape"),
        (lambda maps, masks: (maps[5:], masks[5:]), "with and without"),
        (lambda maps, masks: (np.minimum(maps, 0), masks), "clipped"),
    ],
)
def test_pixel_metrics_reject_invalid_input(corrupt_input, message):
    maps, masks = corrupt_input(*create_maps_and_masks(0))
    with pytest.raises(RunError, match=message):
        compute_metric_values(maps, masks)


@pytest.mark.parametrize("shape", [(32, 32), (900, 700), (256, 256)])
def test_resizing_matches_torch_interpolate(shape):
    batch = torch.rand(1, 1, *shape, generator=torch.Generator().manual_seed(0))
    bilinear = torch.nn.functional.interpolate(batch, (256, 256), mode="bilinear")[0, 0]
    nearest = torch.nn.functional.interpolate(batch, (256, 256), mode="nearest")[0, 0]
    scores = batch[0, 0].numpy()
    np.testing.assert_allclose(resize_anomaly_map(scores, (256, 256)), bilinear, atol=1e-4)
    np.testing.assert_array_equal(resize_defect_mask(scores > 0.5, (256, 256)), nearest > 0.5)
