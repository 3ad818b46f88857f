"""Measure the validity rule on real datasets, without fitting a detector.

    python benchmarks/validity.py DATA...

The fit images are the normal training images or, without a predefined split, the first half of the normal images.
"""

import sys
from itertools import product

import cv2
import numpy as np

from fairad.data.dataset import DataSource
from fairad.data.image_statistics import compute_image_statistics
from fairad.data.images import read_image
from fairad.deploy.validity import FrameMeasures, ValidityLimits
from harness import print_result

_DRAW_COUNT = 200
_FRAME_LEVELS = (0, 64, 128, 192, 255)
_NOISE_SIGMAS = (0, 2, 5, 10)
_JPEG_QUALITY = 75


def measure_images(images):
    """Return one row of `FrameMeasures` for each 8-bit image."""
    statistics = [compute_image_statistics(pixels, None) for pixels in images]
    return np.array([(image.brightness / 255, image.contrast, image.sharpness) for image in statistics])


def generate_blank_frames(shape):
    rng = np.random.default_rng(0)
    for level, noise_sigma in product(_FRAME_LEVELS, _NOISE_SIGMAS):
        frame = rng.normal(level, noise_sigma, (*shape[:2], 1)).clip(0, 255).round().astype(np.uint8).repeat(3, axis=2)
        yield frame
        yield cv2.imdecode(cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1], cv2.IMREAD_COLOR)


def benchmark_category(category):
    normal_samples = [sample for sample in category.samples if not sample.is_anomaly]
    fit_samples = [sample for sample in normal_samples if sample.split == "train"]
    if len(fit_samples) in (0, len(normal_samples)):
        fit_samples = normal_samples[: len(normal_samples) // 2]
    fit_paths = {sample.path for sample in fit_samples}
    test_samples = [sample for sample in normal_samples if sample.path not in fit_paths]
    fit_rows = measure_images(read_image(sample.file, sample.path) for sample in fit_samples)
    test_rows = measure_images(read_image(sample.file, sample.path) for sample in test_samples)
    blank_rows = measure_images(generate_blank_frames(read_image(fit_samples[0].file, fit_samples[0].path).shape))

    rng = np.random.default_rng(0)
    for fit_count in (len(fit_rows), 16, 4):
        draws = (rng.choice(fit_rows, fit_count, replace=False) for _ in range(_DRAW_COUNT))
        limits_by_draw = [ValidityLimits.from_fit_measures(FrameMeasures(*rows.T)) for rows in draws]
        normal_rate, blank_rate = (
            np.mean([~limits.is_valid(FrameMeasures(*rows.T)) for limits in limits_by_draw])
            for rows in (test_rows, blank_rows)
        )
        print_result(
            f"{category.name}, {fit_count} fit images",
            f"invalid: {normal_rate:.3%} of {len(test_rows)} normal, {blank_rate:.1%} of {len(blank_rows)} blank",
        )


if __name__ == "__main__":
    for data in sys.argv[1:]:
        for category in DataSource(data).load_dataset().categories:
            benchmark_category(category)
