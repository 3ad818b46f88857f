"""Measure time and memory on ten times bottle, and on thousands of imported anomaly maps.

    python benchmarks/large_inputs.py [bottle] [bank] [audit] [maps] [categories]

The enlarged bottle consists of JPEG copies, each rotated by a different random angle.
"""

import sys

import cv2
import numpy as np

import fairad
from fairad.data.synthetic import generate_synthetic_category
from fairad.runtime.threads import map_in_threads
from harness import BOTTLE_DIRECTORY, create_parent_directory, create_temporary_directory, measure_cli, print_result

_BOTTLE_SIZE = (900, 900)
_BOTTLE_CENTER = (450, 450)
_TEST_MAP_COUNT = 4000
_TRAIN_IMAGE_COUNT = 40
_CATEGORY_COUNT = 300


def write_image(file, pixels):
    cv2.imwrite(create_parent_directory(file), pixels)


def generate_rotated_bottles(directory, copy_count):
    def write_rotated_copies(indexed_file):
        file_index, file = indexed_file
        image = cv2.imread(file)
        mask_file = BOTTLE_DIRECTORY / "ground_truth" / file.parent.name / f"{file.stem}_mask.png"
        mask = cv2.imread(mask_file, cv2.IMREAD_GRAYSCALE) if mask_file.exists() else None
        for copy_index, angle in enumerate(np.random.default_rng(file_index).uniform(0, 360, copy_count)):
            matrix = cv2.getRotationMatrix2D(_BOTTLE_CENTER, angle, 1)
            stem = f"{file.stem}-{copy_index}"
            rotated_image = cv2.warpAffine(image, matrix, _BOTTLE_SIZE, borderMode=cv2.BORDER_REPLICATE)
            write_image(directory / file.parent.relative_to(BOTTLE_DIRECTORY) / f"{stem}.jpg", rotated_image)
            if mask is not None:
                rotated_mask = cv2.warpAffine(mask, matrix, _BOTTLE_SIZE, flags=cv2.INTER_NEAREST)
                write_image(directory / "ground_truth" / file.parent.name / f"{stem}_mask.png", rotated_mask)

    map_in_threads(write_rotated_copies, list(enumerate(sorted(BOTTLE_DIRECTORY.glob("t*/*/*.png")))))
    return directory


def generate_noise_maps(directory, normal_count):
    """Write a dataset of noise images to `directory/parts`, and its anomaly maps to `directory/maps`."""
    rng = np.random.default_rng(normal_count)
    for index in range(_TEST_MAP_COUNT + _TRAIN_IMAGE_COUNT):
        pixels = rng.integers(0, 256, (32, 32), np.uint8)
        if index >= _TEST_MAP_COUNT:
            write_image(directory / f"parts/train/good/{index}.png", pixels)
            continue
        subdirectory = "test/good" if index < normal_count else "test/spot"
        write_image(directory / f"parts/{subdirectory}/{index}.png", pixels)
        mask = np.zeros((32, 32), np.uint8)
        if index >= normal_count:
            top, left, height, width = rng.integers((0, 0, 2, 2), (22, 22, 11, 11))
            mask[top : top + height, left : left + width] = 1
            write_image(directory / f"parts/ground_truth/spot/{index}_mask.png", mask)
        anomaly_map = rng.standard_normal((256, 256), np.float32) + 4 * mask.repeat(8, axis=0).repeat(8, axis=1)
        np.save(create_parent_directory(directory / f"maps/{subdirectory}/{index}.npy"), anomaly_map)


def generate_small_categories(directory, category_count):
    rng = np.random.default_rng(0)
    for index in range(category_count):
        category = generate_synthetic_category(
            directory / f"parts/part {index}",
            train_count=30,
            normal_test_count=4,
            count_per_defect_type=1,
            image_size=32,
            seed=index,
        )
        for file in category.glob("test/*/*"):
            map_file = directory / "maps" / file.relative_to(category.parent).with_suffix(".npy")
            np.save(create_parent_directory(map_file), rng.standard_normal((32, 32), np.float32))


def measure_import(directory):
    options = ("--maps", directory / "maps", "--name", "noise", "--warehouse", directory / "warehouse")
    return measure_cli("import", directory / "parts", *options)


def benchmark_run(model="patchcore"):
    for copy_count in (1, 10):
        with create_temporary_directory() as directory:
            dataset = generate_rotated_bottles(directory / "rotated", copy_count)
            warehouse = directory / "warehouse"
            measurement = measure_cli("run", dataset, "--model", model, "--warehouse", warehouse)
            print_result(f"{copy_count} × bottle, {model}", measurement)
            for row in fairad.sql("FROM stages ORDER BY position", warehouse=warehouse).to_pylist():
                print_result(f"  {row['stage']}", f"{row['seconds']:.1f} s, {row['peak_memory_bytes'] / 1e9:.2f} GB")


def benchmark_fixed_bank_size():
    benchmark_run("patchcore[bank_size=16000]")


def benchmark_audit():
    """Rotated copies are near-duplicates of each other, so the larger dataset has far more links to verify."""
    with create_temporary_directory() as directory:
        for copy_count in (1, 10):
            dataset = generate_rotated_bottles(directory / f"rotated {copy_count}", copy_count)
            warehouse = directory / f"warehouse {copy_count}"
            measurement = measure_cli("audit", dataset, "--warehouse", warehouse, check=False)
            print_result(f"audit of {copy_count} × bottle", f"{measurement}; {measurement.output.splitlines()[1]}")


def benchmark_many_maps():
    for normal_count in (300, 2000):
        with create_temporary_directory() as directory:
            generate_noise_maps(directory, normal_count)
            print_result(
                f"import of {_TEST_MAP_COUNT:,} maps, {normal_count} of them normal", measure_import(directory)
            )


def benchmark_many_categories():
    with create_temporary_directory() as directory:
        generate_small_categories(directory, _CATEGORY_COUNT)
        print_result(f"import of {_CATEGORY_COUNT} small categories", measure_import(directory))
        measurement = measure_cli("report", "--out", directory / "report.html", "--warehouse", directory / "warehouse")
        print_result("  report", measurement)


def main(*benchmark_names):
    benchmarks = {
        "bottle": benchmark_run,
        "bank": benchmark_fixed_bank_size,
        "audit": benchmark_audit,
        "maps": benchmark_many_maps,
        "categories": benchmark_many_categories,
    }
    for name in benchmark_names or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main(*sys.argv[1:])
