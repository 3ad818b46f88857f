"""`import` refuses maps that were normalized image by image, and accepts raw ones."""

from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage, special, stats

import fairad
from fairad.metrics.normalization import detect_per_image_normalization

SIZE = 48
NORMALIZERS = {
    "min_max": lambda values: (values - values.min()) / np.ptp(values),
    "min_max_with_epsilon": lambda values: (values - values.min()) / (np.ptp(values) + 1e-3),
    "min_max_uint8": lambda values: ((values - values.min()) / (np.ptp(values) + 1e-8) * 255).astype(np.uint8),
    "max": lambda values: values / values.max(),
    "z_score": lambda values: stats.zscore(values, axis=None),
    "z_score_with_epsilon": lambda values: (values - values.mean()) / (values.std() + 1e-3),
    "z_score_float16": lambda values: stats.zscore(values, axis=None).astype(np.float16),
    "z_score_rescaled": lambda values: 100 + 10 * stats.zscore(values, axis=None),
    "z_score_resized": lambda values: ndimage.zoom(
        stats.zscore(values, axis=None), 2, order=1, grid_mode=True, mode="nearest"
    ),
    "z_score_smoothed": lambda values: ndimage.gaussian_filter(stats.zscore(values, axis=None), 1, mode="nearest"),
    "robust_z_score": lambda values: (values - np.median(values)) / stats.median_abs_deviation(values, axis=None),
    "standard_deviation": lambda values: values / values.std(),
    "median": lambda values: values / np.median(values),
    "percentile": lambda values: values / np.percentile(values, 99),
    "sum": lambda values: values / values.sum(),
    "l2_norm": lambda values: values / np.linalg.norm(values),
    "softmax": special.softmax,
    "rank": lambda values: stats.rankdata(values).reshape(values.shape),
}
BACKGROUND = np.random.default_rng(1).random((SIZE, SIZE))
RAW_MAP_BUILDERS = {
    "distance": lambda noise, defect: smooth_map(noise) + defect,
    "large_offset": lambda noise, defect: 1000 + smooth_map(noise) + defect,
    "tiny_values": lambda noise, defect: 1e-9 * (smooth_map(noise) + defect),
    "standard_normal": lambda noise, defect: noise + defect,
    "uniform": lambda noise, defect: special.ndtr(noise) + defect,
    "squared_error": lambda noise, defect: np.square(noise + defect),
    "rectified": lambda noise, defect: np.maximum(noise + defect - 1, 0),
    "uint8": lambda noise, defect: (20 * (smooth_map(noise) + defect)).astype(np.uint8),
    "globally_clipped": lambda noise, defect: np.minimum(smooth_map(noise) + defect, 1.5),
    "masked_border": lambda noise, defect: np.pad(smooth_map(noise) + defect, 20),
    "one_zero_pixel": lambda noise, defect: np.append(0, smooth_map(noise) + defect),
    "binary_mask": lambda _, defect: defect > 0,
    "fixed_background": lambda _, defect: BACKGROUND + defect,
    "fixed_background_with_noise": lambda noise, defect: BACKGROUND + 1e-3 * noise + defect,
    "identical": lambda *_: BACKGROUND,
    "all_zero": lambda noise, _: 0 * noise,
}


def smooth_map(noise):
    return ndimage.gaussian_filter(np.abs(noise), 2)


def create_maps(build_map, map_count, seed):
    """Every second map has a defect."""
    rng = np.random.default_rng(seed)
    maps = []
    for index in range(map_count):
        defect = np.zeros((SIZE, SIZE))
        top, left = rng.integers(SIZE - 4, size=2)
        defect[top : top + 4, left : left + 4] = index % 2 * rng.uniform(1, 3)
        maps.append(build_map(rng.normal(size=(SIZE, SIZE)), defect).astype(np.float32))
    return maps


@pytest.mark.parametrize("name", NORMALIZERS)
def test_detect_per_image_normalization_finds_normalized_maps(name):
    maps = [NORMALIZERS[name](values) for values in create_maps(RAW_MAP_BUILDERS["distance"], 12, seed=0)]
    assert detect_per_image_normalization(maps, len(maps))


@pytest.mark.parametrize("name", RAW_MAP_BUILDERS)
def test_detect_per_image_normalization_accepts_raw_maps(name):
    for map_count in (4, 8, 20):
        maps = create_maps(RAW_MAP_BUILDERS[name], map_count, seed=map_count)
        assert detect_per_image_normalization(maps, map_count) is None


def test_detect_per_image_normalization_consumes_few_raw_maps():
    maps = iter(create_maps(RAW_MAP_BUILDERS["distance"], 20, seed=0))
    assert detect_per_image_normalization(maps, 20) is None
    assert len(list(maps)) >= 17


def test_import_rejects_z_scored_maps(washer_dataset):
    images = sorted(washer_dataset.glob("test/*/*.png"))
    for image, values in zip(images, create_maps(RAW_MAP_BUILDERS["distance"], len(images), seed=0), strict=True):
        file = Path("maps", image.relative_to(washer_dataset)).with_suffix(".npy")
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, stats.zscore(values, axis=None))
    with pytest.raises(fairad.InputError, match="normalised image by image"):
        fairad.import_maps(washer_dataset, name="x", maps="maps", image_only=True)
