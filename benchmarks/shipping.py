"""Benchmark an exported model on a category of MVTec AD: parity, latency, defect boxes and drift detection.

    python benchmarks/shipping.py parity CATEGORY WAREHOUSE MODEL [region]
    python benchmarks/shipping.py peer CATEGORY WAREHOUSE
    python benchmarks/shipping.py boxes CATEGORY WAREHOUSE MODEL
    python benchmarks/shipping.py drift CATEGORY WAREHOUSE MODEL

Runs are cached in WAREHOUSE, and their exports in WAREHOUSE-exports.
"""

import warnings
from pathlib import Path

import cv2
import numpy as np
import pyarrow.parquet as pq

import fairad
from fairad.data.corruptions import Corruption
from fairad.data.images import read_image
from fairad.deploy.drift import detect_drift
from fairad.deploy.onnx.session import OnnxSession
from harness import measure_cli_best_of_three, print_result, print_speedup, run_subcommand, time_call

_OPENVINO_IMAGE_COUNT = 12
_DRIFT_BATCH_COUNT = 1000
_DRIFT_BATCH_SIZE = 20
_CORRUPTIONS = (
    Corruption("brightness", 0.8),
    Corruption("brightness", 1.2),
    Corruption("defocus", 1),
    Corruption("shift", 32),
)


def write_circular_region(file):
    rows, columns = np.indices((300, 300))
    is_inside = np.hypot(rows - 140, columns - 155) < 130
    cv2.imwrite(file, 255 * is_inside.astype(np.uint8))
    return file


def get_or_create_export(category, warehouse, model, use_region=False):
    region_file = write_circular_region(Path(warehouse).with_suffix(".png")) if use_region else None
    result = fairad.run(category, models=model, region=region_file, warehouse=warehouse)
    assert result.ok, result.outcomes
    run_id = result.run_ids[0]
    export_directory = Path(f"{warehouse}-exports", run_id)
    if not export_directory.exists():
        seconds, _ = time_call(lambda: fairad.export(run_id, out=export_directory, warehouse=warehouse))
        megabytes = (export_directory / "model.onnx").stat().st_size / 1e6
        print_result("  export, including the parity check", f"{seconds:.1f} s, {megabytes:.0f} MB")
    return export_directory


def get_image_file(category, mask_file):
    return Path(category, "test", mask_file.parent.name, mask_file.name.replace("_mask", ""))


def benchmark_parity(category, warehouse, model, use_region=False):
    import openvino

    export_directory = get_or_create_export(category, warehouse, model, use_region)
    rows = pq.read_table(export_directory / "parity.parquet").to_pylist()
    onnx_score_error = max(abs(row["onnx_score"] - row["score"]) for row in rows)
    onnx_map_error = max(row["map_change"] or 0 for row in rows)

    config = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled_model = openvino.Core().compile_model(export_directory / "model.onnx", "CPU", config)
    openvino_errors = []
    for row in rows[:_OPENVINO_IMAGE_COUNT]:
        output = compiled_model(read_image(Path(category, row["path"]), row["path"])[None])
        assert output["is_anomalous"][0] == row["onnx_is_anomalous"], f"predictions differ for {row['path']}"
        openvino_errors.append(abs(output["score"][0] - row["score"]))
    region_suffix = ", with a region" if use_region else ""
    print_result(
        f"{Path(category).name}, {model}{region_suffix}: {len(rows)} images",
        f"scores within {onnx_score_error:.1e}, maps {onnx_map_error:.1e}; OpenVINO {max(openvino_errors):.1e}",
    )


def benchmark_latency(category, warehouse):
    """Compare with anomalib's export of the same memory bank, on the same decoded images."""
    import onnxruntime
    from anomalib.models import Patchcore
    from safetensors.torch import load_file

    export_directory = get_or_create_export(category, warehouse, "patchcore")
    session = OnnxSession(export_directory / "model.onnx")
    baseline = Patchcore(backbone="resnet18", post_processor=False)
    baseline.model.memory_bank = load_file(export_directory / "model/bank.safetensors")["bank"]
    baseline_session = onnxruntime.InferenceSession(baseline.eval().to_onnx(f"{warehouse}-exports/anomalib"))

    files = sorted(Path(category).glob("test/*/*"))[::4]
    images = [read_image(file, file.name) for file in files]
    feeds = [{"input": np.ascontiguousarray(image.transpose(2, 0, 1)[None] / np.float32(255))} for image in images]
    seconds, _ = time_call(lambda: [session(image) for image in images], repeat_count=5)
    baseline_seconds, _ = time_call(lambda: [baseline_session.run(None, feed) for feed in feeds], repeat_count=5)
    label = "PatchCore in ONNX Runtime, one image"
    print_speedup(label, seconds / len(files), baseline_seconds / len(files), "anomalib's export")
    measurement = measure_cli_best_of_three("predict", export_directory, files[0])
    print_result("predict of one image from the export, whole process", measurement)


def benchmark_defect_boxes(category, warehouse, model):
    overlaps_by_image = []
    area_fractions = []
    with fairad.load(get_or_create_export(category, warehouse, model)) as predictor:
        for mask_file in sorted(Path(category).glob("ground_truth/*/*")):
            mask = cv2.imread(mask_file, cv2.IMREAD_GRAYSCALE) > 0
            (prediction,) = predictor.inspect(get_image_file(category, mask_file))
            if prediction.is_anomalous:
                boxes = prediction.defects
                overlaps = [
                    mask[box.top : box.top + box.height, box.left : box.left + box.width].any() for box in boxes
                ]
                overlaps_by_image.append(overlaps)
                area_fractions.append(sum(box.width * box.height for box in boxes) / mask.size)
    hit_count = sum(map(any, overlaps_by_image))
    mean_box_count = np.mean([len(overlaps) for overlaps in overlaps_by_image])
    print_result("true positives with a box that overlaps the mask", f"{hit_count} of {len(overlaps_by_image)}")
    print_result("  whose first box overlaps it", sum(overlaps[0] for overlaps in overlaps_by_image))
    print_result("  boxes per image, and their area fraction", f"{mean_box_count:.1f}, {np.mean(area_fractions):.1%}")


def collect_drift_samples(predictor, files, corruption):
    samples = []
    for file in files:
        pixels = read_image(file, file.name)
        predictor.predict(corruption.apply_to_image(pixels, 0) if corruption else pixels)
        samples.append(predictor._drift_window[-1])
    return samples


def benchmark_drift(category, warehouse, model):
    """Score each image once, then test batches that are resampled with replacement from the drift samples."""
    normal_files = sorted(Path(category).glob("test/good/*"))
    mask_files = sorted(Path(category).glob("ground_truth/*/*"), key=lambda file: cv2.imread(file).astype(bool).mean())
    anomalous_files = [get_image_file(category, mask_file) for mask_file in mask_files]
    median_index = len(anomalous_files) // 2
    conditions = {
        "normal": (normal_files, None),
        "smaller defects": (anomalous_files[:median_index], None),
        "larger defects": (anomalous_files[median_index:], None),
        **{str(corruption): (normal_files, corruption) for corruption in _CORRUPTIONS},
    }
    rng = np.random.default_rng(0)
    export_directory = get_or_create_export(category, warehouse, model)
    with fairad.load(export_directory) as predictor, warnings.catch_warnings(action="ignore"):
        for name, (files, corruption) in conditions.items():
            samples = collect_drift_samples(predictor, files, corruption)
            batches = (rng.choice(samples, _DRIFT_BATCH_SIZE).tolist() for _ in range(_DRIFT_BATCH_COUNT))
            drifts_by_batch = [detect_drift(predictor._reference_statistics, batch) for batch in batches]
            measures = sorted({drift.measure for drifts in drifts_by_batch for drift in drifts})
            detection_rate = np.mean([bool(drifts) for drifts in drifts_by_batch])
            print_result(f"{Path(category).name}, {name}", f"drift in {detection_rate:.1%} of batches {measures}")


if __name__ == "__main__":
    run_subcommand(
        {
            "parity": benchmark_parity,
            "peer": benchmark_latency,
            "boxes": benchmark_defect_boxes,
            "drift": benchmark_drift,
        }
    )
