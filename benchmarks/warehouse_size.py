"""The disk usage of a warehouse of 180 small images, 3 models and 3 seeds, by kind of file.

python benchmarks/warehouse_size.py [WAREHOUSE]

The backbones, the autoencoder and the stored maps have their default sizes. Inputs, banks and training are reduced.
"""

import re
import sys
from collections import Counter
from pathlib import Path

import fairad
from fairad.data.synthetic import generate_synthetic_category
from harness import create_temporary_directory, print_result

SETTINGS = {
    "patchcore.input_size": 64,
    "fusion": {"input_size": 64, "bank_size": 300, "view_budget": 0},
    "cae": {"input_size": 32, "steps": 5},
}
PATTERNS_BY_KIND = {
    "pretrained backbones": r"model/(backbone|resnet|dinov2)\.safetensors",
    "memory banks and autoencoders": r"model/",
    "maps of runs": r"maps/",
    "held-out maps of fits": r"held_out/",
    "masks": r"masks/",
    "thumbnails and previews": r"thumbnails\.npz|previews\.zip",
    "DuckDB files": r"\.duckdb",
    "tables, metadata and other files": "",
}
BLOCK_BYTES = 512


def create_warehouse(directory):
    data = generate_synthetic_category(
        directory / "washer", train_count=140, normal_test_count=16, count_per_defect_type=8, image_size=64
    )
    models = ["fusion", "patchcore", "cae"]
    result = fairad.run(data, models=models, seeds=[1, 2, 3], settings=SETTINGS, warehouse=directory / "results")
    if not result.ok:
        raise SystemExit(f"A run failed: {result.outcomes}")
    return result.warehouse


def print_disk_usage(warehouse):
    copied_bytes = Counter()
    linked_bytes = Counter()
    seen_inodes = set()
    for file in filter(Path.is_file, warehouse.rglob("*")):
        name = file.relative_to(warehouse).as_posix()
        kind = next(kind for kind, pattern in PATTERNS_BY_KIND.items() if re.search(pattern, name))
        status = file.stat()
        for key in (kind, "total"):
            copied_bytes[key] += status.st_blocks * BLOCK_BYTES
            linked_bytes[key] += 0 if status.st_ino in seen_inodes else status.st_blocks * BLOCK_BYTES
        seen_inodes.add(status.st_ino)
    for kind in (*PATTERNS_BY_KIND, "total"):
        print_result(kind, f"{copied_bytes[kind] / 1e6:6.1f} MB as copies, {linked_bytes[kind] / 1e6:6.1f} MB on disk")


if __name__ == "__main__":
    with create_temporary_directory() as temporary_directory:
        print_disk_usage(Path(sys.argv[1]) if sys.argv[1:] else create_warehouse(temporary_directory))
