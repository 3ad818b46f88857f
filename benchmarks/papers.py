"""Benchmark few-shot runs and native resolution, and check results against MVTec's code and published values.

python benchmarks/papers.py shots
python benchmarks/papers.py native
python benchmarks/papers.py spro JUICE_BOTTLE MVTEC_LOCO_EVALUATION
python benchmarks/papers.py submission MVTEC_AD2_UTILITIES
python benchmarks/papers.py published CATEGORY MODEL...
"""

import json
import runpy
import shutil
from pathlib import Path

import cv2
import numpy as np
import tifffile

import fairad
from fairad.data.synthetic import generate_synthetic_category
from fairad.deploy.ad2_submission import AD2_CATEGORIES
from harness import (
    BOTTLE_DIRECTORY,
    create_parent_directory,
    create_temporary_directory,
    measure_cli,
    measure_python,
    print_result,
    print_speedup,
    run_subcommand,
)

_SPRO_COLUMNS = {
    "logical_anomalies": "pixel_spro_logical",
    "structural_anomalies": "pixel_spro_structural",
    "mean": "pixel_spro",
}


def create_symlink(file, target):
    create_parent_directory(file).symlink_to(target.absolute())


def generate_smooth_noise(rng, shape):
    return cv2.GaussianBlur(rng.standard_normal(shape, np.float32), (0, 0), 2) * 7


def measure_native_import(dataset, maps_directory, warehouse):
    options = ("--name", "noise", "--set", "resolution=native", "--warehouse", warehouse)
    return measure_cli("import", dataset, "--maps", maps_directory, *options)


def benchmark_few_shot():
    arguments = ("run", BOTTLE_DIRECTORY, "--model", "patchcore")
    options = [argument for index in range(5) for argument in ("--shots", 2**index, "--seed", index)]
    with create_temporary_directory() as directory:
        warehouse = directory / "few-shot"
        baseline = measure_cli(*arguments, "--warehouse", directory / "baseline")
        measurement = measure_cli(*arguments, *options, "--warehouse", warehouse)
        slowdown = measurement.seconds / baseline.seconds
        print_result("five values of K with five seeds", f"{measurement}: {slowdown:.1f} times one run of {baseline}")
        print(measure_cli("compare", "--warehouse", warehouse).output)


def generate_high_resolution_dataset(dataset, maps_directory):
    """Write 300 test images of 2448×2048 with maps of 256×256. In 200 of them, a defect covers 1% of the area."""
    rng = np.random.default_rng(0)
    for subdirectory, image_count in (("train/good", 40), ("test/good", 100), ("test/bad", 200)):
        for index in range(image_count):
            mask = np.zeros((2048, 2448), np.uint8)
            anomaly_map = generate_smooth_noise(rng, (256, 256))
            if subdirectory == "test/bad":
                cv2.circle(mask, rng.integers(200, 1800, 2).tolist(), 126, 255, cv2.FILLED)
                anomaly_map += cv2.resize(mask, (256, 256), interpolation=cv2.INTER_AREA) / np.float32(100)
                cv2.imwrite(create_parent_directory(dataset / f"ground_truth/bad/{index}_mask.png"), mask)
            image = cv2.resize(rng.integers(255, size=(8, 8), dtype=np.uint8), mask.shape[::-1])
            cv2.imwrite(create_parent_directory(dataset / subdirectory / f"{index}.jpg"), image)
            cv2.imwrite(create_parent_directory(maps_directory / subdirectory / f"{index}.tiff"), anomaly_map)


def benchmark_native_resolution():
    with create_temporary_directory() as directory:
        dataset = directory / "data"
        maps_directory = directory / "maps"
        warehouse = directory / "warehouse"
        generate_high_resolution_dataset(dataset, maps_directory)
        print_result("import of 300 maps at 2448×2048", measure_native_import(dataset, maps_directory, warehouse))
        stored_bytes = sum(file.stat().st_size for file in warehouse.glob("*/*/maps/*/*"))
        print_result("  size of the stored maps", f"{stored_bytes / 1e6:.0f} MB")


def create_loco_subset(source_directory, dataset):
    """Link a subset of juice_bottle into `dataset`, and return the mask file, or None, of each test image.

    The source has only logical anomalies, with one mask each, so every third one is relabeled as structural.
    """
    create_symlink(dataset / "defects_config.json", source_directory / "defects_config.json")
    normal_files = sorted(source_directory.glob("train/good/*"))
    mask_files = {}
    for file in normal_files[:15]:
        create_symlink(dataset / "test/good" / file.name, file)
        mask_files[f"good/{file.stem}"] = None
    for file in normal_files[15:55]:
        create_symlink(dataset / "train/good" / file.name, file)
    for index, file in enumerate(sorted(source_directory.glob("test/logical_anomalies/*"))[::5]):
        anomaly_type = "logical_anomalies" if index % 3 else "structural_anomalies"
        name = f"{anomaly_type}/{file.stem}"
        mask_files[name] = source_directory / "ground_truth/logical_anomalies" / file.name
        create_symlink(dataset / f"test/{name}.png", file)
        create_symlink(dataset / "ground_truth" / name / "000.png", mask_files[name])
    return mask_files


def benchmark_spro(juice_bottle_directory, evaluation_code_directory):
    """Compare sPRO with MVTec's evaluation code, on real masks and synthetic maps."""
    rng = np.random.default_rng(0)
    with create_temporary_directory() as directory:
        dataset = directory / "loco/juice_bottle"
        maps_directory = directory / "maps"
        warehouse = directory / "warehouse"
        mask_files = create_loco_subset(Path(juice_bottle_directory), dataset)
        for name, mask_file in mask_files.items():
            anomaly_map = cv2.resize(generate_smooth_noise(rng, (200, 100)), (800, 1600))
            if mask_file is not None:
                anomaly_map += np.float32(rng.uniform(0, 2)) * (cv2.imread(mask_file, cv2.IMREAD_GRAYSCALE) > 0)
            tifffile.imwrite(create_parent_directory(maps_directory / f"juice_bottle/test/{name}.tiff"), anomaly_map)

        measurement = measure_native_import(dataset, maps_directory, warehouse)
        baseline = measure_python(
            Path(evaluation_code_directory, "evaluate_experiment.py"),
            "--object_name", "juice_bottle",
            "--dataset_base_dir", dataset.parent,
            "--anomaly_maps_dir", maps_directory,
            "--output_dir", directory,
            "--niceness", 0,
        )  # fmt: skip
        label = f"sPRO of {len(mask_files)} images, whole process"
        print_speedup(label, measurement.seconds, baseline.seconds, "MVTec's code")
        expected_areas = json.loads((directory / "metrics.json").read_text())["localization"]["auc_spro"]
        (summary,) = fairad.sql("FROM summary", warehouse=warehouse).to_pylist()
        for key, column in _SPRO_COLUMNS.items():
            print_result(f"  {key}", f"{summary[column]:.5f} against {expected_areas[key]['0.05']:.5f}")


def generate_ad2_dataset(dataset, private_image_counts):
    for category_index, name in enumerate(AD2_CATEGORIES):
        category = generate_synthetic_category(
            dataset / name, train_count=34, normal_test_count=4, count_per_defect_type=1, image_size=48 + category_index
        )
        for partition, suffix in (("test_private", "regular"), ("test_private_mixed", "mixed")):
            for index in range(private_image_counts[name]):
                create_symlink(category / partition / f"{index:03}_{suffix}.png", category / "test/dent/000.png")


def benchmark_submission(utilities_directory):
    """Export an MVTec AD 2 submission, and validate it with MVTec's checker."""
    image_counts = runpy.run_path(Path(utilities_directory, "utils.py"))["OBJECT_FILE_COUNTER"]
    with create_temporary_directory() as directory:
        dataset = directory / "ad2"
        warehouse = directory / "warehouse"
        generate_ad2_dataset(dataset, image_counts)
        result = fairad.run(
            dataset, models="patchcore[input_size=64]", one_model=True, image_only=True, warehouse=warehouse
        )
        options = ("--submission", dataset, "--out", directory / "out", "--warehouse", warehouse)
        measurement = measure_cli("export", result.run_ids[0], *options)
        print_result(f"submission of {2 * sum(image_counts.values()):,} images", measurement)
        shutil.unpack_archive(directory / "out/submission.tar.gz", directory / "unpacked", filter="data")
        checker_script = (
            f"import sys; sys.path.append({utilities_directory!r}); "
            "from check_and_prepare_data_for_upload import *; check_submission(sys.argv[1])"
        )
        print(measure_python("-c", checker_script, directory / "unpacked/submission").output)


def benchmark_published_aurocs(category, *models):
    with create_temporary_directory() as warehouse:
        for model in models:
            result = fairad.run(category, models=model, warehouse=warehouse)
            estimates = (
                f"{row['metric']} {row['value']:.3f} [{row['ci_low']:.3f}, {row['ci_high']:.3f}]"
                for row in result.metrics.to_pylist()
                if row["metric"] in ("image_auroc", "pixel_auroc")
            )
            print_result(f"{Path(category).name}, {model}", ", ".join(estimates) if result.ok else result.outcomes)


if __name__ == "__main__":
    run_subcommand(
        {
            "shots": benchmark_few_shot,
            "native": benchmark_native_resolution,
            "spro": benchmark_spro,
            "submission": benchmark_submission,
            "published": benchmark_published_aurocs,
        }
    )
