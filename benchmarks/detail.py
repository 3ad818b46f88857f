"""Measure accuracy and time for each detector, on small defects in large images, and with and without tiling.

python benchmarks/detail.py models DATA [MODEL...]
python benchmarks/detail.py peer DATA
python benchmarks/detail.py specks
python benchmarks/detail.py strips DATA
"""

from pathlib import Path

import cv2
import numpy as np

import fairad
from harness import (
    create_parent_directory,
    create_temporary_directory,
    measure_cli,
    print_result,
    print_speedup,
    run_subcommand,
    time_call,
)

_DEFAULT_MODELS = ("patchcore", "cae", "anomalib:anomalydino", "fusion")
_TILED_PATCHCORE = "patchcore[tile_size=256,bank_size=4000]"
_METRIC_NAMES = ("image_auroc", "pixel_aupimo", "recall", "false_alarm_rate", "latency_ms")
_SURFACE_SHAPE = (3000, 4000)
_DEFECT_SIDE_LENGTH = 6


def benchmark_run(dataset, model, warehouse):
    """Print the cost and the metrics of one run, and return its summary row."""
    measurement = measure_cli("run", dataset, "--model", model, "--warehouse", warehouse)
    query = "FROM summary JOIN current_runs USING (run_id) ORDER BY requested_at"
    summary = fairad.sql(query, warehouse=warehouse).to_pylist()[-1]
    metrics = ", ".join(f"{name} {summary[name]:.3f}" for name in _METRIC_NAMES if summary[name] is not None)
    print_result(f"{Path(dataset).name}, {model}", f"{measurement}; {metrics}")
    return summary


def benchmark_models(dataset, *models):
    with create_temporary_directory() as warehouse:
        if not (Path(dataset) / "test").is_dir():
            # Sampling a test set requires an audit. Cache it, so that it does not count toward the first model.
            measure_cli("audit", dataset, "--warehouse", warehouse, check=False)
        for model in models or _DEFAULT_MODELS:
            benchmark_run(dataset, model, warehouse)


def benchmark_fusion_latency(dataset):
    """Time one image with the model loaded. anomalib's bank is random, since only its size affects the search time."""
    import torch

    from fairad.data.images import read_image
    from fairad.detectors.fusion import Fusion
    from fairad.detectors.preprocessing import Preprocessing
    from stock_anomalib import create_model

    files = sorted(Path(dataset).glob("train/good/*"))
    images = np.stack([Preprocessing(input_size=512)(read_image(file, file.name)).pixels for file in files[:13]])
    test_batch = images[12:]
    detector = Fusion()
    baseline = create_model("wide_resnet50_2").eval()
    detector.fit(images[:12], seed=0)
    seconds, _ = time_call(lambda: detector.score(test_batch), repeat_count=3)

    fit_patch_count = int(0.85 * len(files)) * 4096
    for label, bank_size in (
        ("10% of the patches", fit_patch_count // 10),
        ("fusion's size", detector.settings.bank_size),
    ):
        baseline.memory_bank = torch.randn(bank_size, 1536)
        with torch.no_grad():
            baseline_seconds, _ = time_call(lambda: baseline(torch.tensor(test_batch).permute(0, 3, 1, 2)), 2)
        baseline_name = f"wide ResNet-50 PatchCore at 512², with a bank of {label}"
        print_speedup("fusion, one image", seconds, baseline_seconds, baseline_name)


def generate_surface_image(rng, defect_center=None):
    """Return a 4000×3000 image of low- and high-frequency noise, with an optional dark square."""
    coarse_noise = rng.normal(150, 6, (30, 40)).astype(np.float32)
    background = cv2.resize(coarse_noise, _SURFACE_SHAPE[::-1], interpolation=cv2.INTER_CUBIC)
    image = background + cv2.GaussianBlur(rng.standard_normal(_SURFACE_SHAPE, np.float32) * 12, (0, 0), 1)
    if defect_center:
        top, left = (coordinate - _DEFECT_SIDE_LENGTH // 2 for coordinate in defect_center)
        image[top : top + _DEFECT_SIDE_LENGTH, left : left + _DEFECT_SIDE_LENGTH] -= 60
    return image.clip(0, 255).astype(np.uint8)


def generate_surface_dataset(directory):
    from fairad.detectors.tiling import compute_tile_boxes

    rng = np.random.default_rng(0)
    for partition, image_count in (("train", 3), ("val", 5), ("test", 2)):
        for index in range(image_count):
            file = create_parent_directory(directory / f"{partition}/good/{index}.png")
            cv2.imwrite(file, generate_surface_image(rng))
    rows, columns = compute_tile_boxes(_SURFACE_SHAPE, (256, 256), 0.125)[100]
    defect_centers = {
        "in the middle of a tile": (rows.start + 128, columns.start + 128),
        "on a tile's edge": (rows.start + 128, columns.stop),
        "on a tile's corner": (rows.stop, columns.stop),
    }
    for name, center in defect_centers.items():
        file = create_parent_directory(directory / f"test/speck/{name}.png")
        cv2.imwrite(file, generate_surface_image(rng, center))


def benchmark_small_defects():
    with create_temporary_directory() as directory:
        dataset = directory / "sheets"
        warehouse = directory / "warehouse"
        generate_surface_dataset(dataset)
        for model in (_TILED_PATCHCORE, "patchcore"):
            summary = benchmark_run(dataset, model, warehouse)
            query = f"FROM test_scores WHERE run_id = '{summary['run_id']}' ORDER BY path"
            for row in fairad.sql(query, warehouse=warehouse).to_pylist():
                print_result(f"  {row['path']}", f"{row['score'] / summary['threshold']:.2f} times the threshold")


def benchmark_tiling(dataset):
    benchmark_models(dataset, "patchcore", _TILED_PATCHCORE)


if __name__ == "__main__":
    run_subcommand(
        {
            "models": benchmark_models,
            "peer": benchmark_fusion_latency,
            "specks": benchmark_small_defects,
            "strips": benchmark_tiling,
        }
    )
