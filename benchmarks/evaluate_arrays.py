"""Measure `fairad.evaluate`: its speed against other libraries, its memory from batches, and its first call.

    pip install --no-deps --target PEERS adeval
    python benchmarks/evaluate_arrays.py all PEERS

The other subcommands run one part. `speed` needs about 16 GB of memory for anomalib's AUPIMO of 2,000 maps, and
`memory` needs 8 GB in the temporary directory.
"""

import logging
import resource
import sys
import time
from dataclasses import dataclass
from itertools import combinations
from types import SimpleNamespace

import cv2
import numpy as np

import fairad
from harness import measure_python, print_result, run_subcommand

METRICS = ("pixel_auroc", "pixel_average_precision", "pixel_aupro", "pixel_aupimo")
BATCH_SIZE = 10
TRIAL_MAP_COUNT = 20
FIRST_CALL = """
import fairad, numpy as np, sys
masks = np.zeros((20, 64, 64), bool)
masks[10:, 20:30, 20:30] = True
print(fairad.evaluate(maps=np.random.default_rng(0).normal(5, 1, masks.shape) + masks, masks=masks))
assert not {"torch", "tensorflow", "pandera", "duckdb"} & set(sys.modules)
"""


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float
    values: dict[str, float]

    def __str__(self):
        values = " ".join(f"{value:.5f}" for value in self.values.values())
        return f"{self.seconds:.3f} s, {self.cpu_seconds:.3f} s of processor time: {values}"


def generate_batches(map_count, side, map_side=None):
    """Yield smooth maps. Every second one has one to three round defects, which cover 3% of it on average."""
    rng = np.random.default_rng(0)
    for _ in range(map_count // BATCH_SIZE):
        masks = np.zeros((BATCH_SIZE, side, side), np.uint8)
        for mask in masks[1::2]:
            for _ in range(rng.integers(1, 4)):
                cv2.circle(mask, rng.integers(0, side, 2).tolist(), int(side * rng.uniform(0.02, 0.12)), 1, -1)
        cells = rng.standard_normal((BATCH_SIZE, 64, 64), np.float32) + 5
        cells += 2.5 * masks[:, :: side // 64, :: side // 64]
        maps = [cv2.resize(image, (map_side or side,) * 2, interpolation=cv2.INTER_CUBIC) for image in cells]
        yield {"maps": np.stack(maps), "masks": masks}


def compute_with_fairad(maps, masks):
    result = fairad.evaluate(maps=maps, masks=masks)
    return {name: result[name] for name in METRICS}


def compute_with_adeval(maps, masks):
    import adeval

    np.trapz = np.trapezoid  # ADEval 1.1 uses a name that NumPy has removed
    return dict(zip(METRICS[:3], adeval.auroc_aupr_aupro(maps, masks), strict=True))


def compute_with_sklearn(maps, masks):
    from sklearn.metrics import average_precision_score, roc_auc_score

    labels = masks.ravel()
    return {METRICS[0]: roc_auc_score(labels, maps.ravel()), METRICS[1]: average_precision_score(labels, maps.ravel())}


def compute_with_torchmetrics(maps, masks, thresholds=None):
    import torch
    from torchmetrics.functional.classification import binary_auroc, binary_average_precision

    arguments = (torch.from_numpy(maps / maps.max()), torch.from_numpy(masks))
    return {
        METRICS[0]: float(binary_auroc(*arguments, thresholds=thresholds, validate_args=False)),
        METRICS[1]: float(binary_average_precision(*arguments, thresholds=thresholds, validate_args=False)),
    }


def compute_with_pyaupro(maps, masks):
    import torch
    from pyaupro import PerRegionOverlap, auc_compute

    metric = PerRegionOverlap(thresholds=None)
    metric.update(torch.from_numpy(maps), torch.from_numpy(masks).int())
    return {"pixel_aupro": float(auc_compute(*metric.compute(), limit=0.3, reorder=True))}


def compute_with_anomalib(maps, masks, name):
    import torch
    from anomalib.metrics import AUPIMO, AUPRO

    batch = SimpleNamespace(anomaly_map=torch.from_numpy(maps), gt_mask=torch.from_numpy(masks))
    # fairad's threshold count. anomalib's default of 300,000 is slower.
    metric = AUPRO(fields=list(vars(batch))) if name == "pixel_aupro" else AUPIMO(num_thresholds=50_000)
    metric.update(batch)
    return {name: float(metric.compute())}


PEERS = {
    "ADEval (1,000 bins)": compute_with_adeval,
    "scikit-learn": compute_with_sklearn,
    "torchmetrics": compute_with_torchmetrics,
    "torchmetrics (100 bins)": lambda maps, masks: compute_with_torchmetrics(maps, masks, 100),
    "pyaupro": compute_with_pyaupro,
    "anomalib AUPRO": lambda maps, masks: compute_with_anomalib(maps, masks, "pixel_aupro"),
    "anomalib AUPIMO": lambda maps, masks: compute_with_anomalib(maps, masks, "pixel_aupimo"),
}


def time_metrics(function, arrays, repeat_count):
    timings = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        values = function(*arrays)
        timings.append(Timing(time.perf_counter() - start_time, time.process_time() - start_cpu_time, values))
    return min(timings, key=lambda timing: timing.seconds)


def find_fastest_mix(timings):
    """Return the names of the peers that together give all `METRICS` in the least time."""
    mixes = [
        mix
        for count in range(1, len(METRICS) + 1)
        for mix in combinations(timings, count)
        if {metric for name in mix for metric in timings[name].values} == set(METRICS)
    ]
    return min(mixes, key=lambda mix: sum(timings[name].seconds for name in mix))


def create_arrays(map_count):
    batches = list(generate_batches(map_count, 256))
    return [np.concatenate([batch[name] for batch in batches]) for name in ("maps", "masks")]


def measure_speed(peers_directory, *map_counts):
    """Time every peer on a few maps, and then the fastest mix and fairad on each of `map_counts`."""
    sys.path.append(peers_directory)
    logging.disable(logging.WARNING)
    arrays = create_arrays(TRIAL_MAP_COUNT)
    trials = {name: time_metrics(function, arrays, 2) for name, function in PEERS.items()}
    for name, timing in trials.items():
        print_result(f"{TRIAL_MAP_COUNT} maps of 256², {name}", timing)
    for map_count in map(int, map_counts or (100, 2000)):
        arrays = create_arrays(map_count)
        repeat_count = 3 if map_count <= 100 else 1
        timing = time_metrics(compute_with_fairad, arrays, repeat_count)
        peer_timings = {name: time_metrics(PEERS[name], arrays, repeat_count) for name in find_fastest_mix(trials)}
        for name, peer_timing in {"fairad, with intervals": timing, **peer_timings}.items():
            print_result(f"{map_count} maps of 256², {name}", peer_timing)
        speedup = sum(peer.seconds for peer in peer_timings.values()) / timing.seconds
        cpu_speedup = sum(peer.cpu_seconds for peer in peer_timings.values()) / timing.cpu_seconds
        print_result(f"{map_count} maps, speedup (target: 5×)", f"{speedup:.1f}×, {cpu_speedup:.1f}× by processor time")


def measure_memory(map_count=2000, map_side=1024):
    """Run in a process of its own, since the peak is that of the process."""
    result = fairad.evaluate(generate_batches(int(map_count), 1024, int(map_side)))
    usage = resource.getrusage(resource.RUSAGE_SELF)
    print_result(
        f"{map_count} maps of {map_side}² from batches (target: 3 GB)",
        f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB, {usage.ru_utime + usage.ru_stime:.0f} s of processor time: {result}",
    )


def measure_first_call():
    measurement = min((measure_python("-c", FIRST_CALL) for _ in range(3)), key=lambda result: result.seconds)
    print_result(
        "import fairad and a first call (target: 1.5 s)",
        f"{measurement.seconds:.2f} s, {measurement.cpu_seconds:.2f} s of processor time",
    )


def measure_all(peers_directory):
    measure_first_call()
    print(measure_python(__file__, "memory").output, end="", flush=True)
    measure_speed(peers_directory)


if __name__ == "__main__":
    run_subcommand(
        {"all": measure_all, "speed": measure_speed, "memory": measure_memory, "first-call": measure_first_call}
    )
