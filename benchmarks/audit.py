"""Measure the accuracy and speed of near-duplicate detection in `fairad audit`.

    python benchmarks/audit.py [SEED]

The datasets are magnetic tiles without their group column, bottle, and bottle with 30 near-duplicates of training
images added to its test set.
"""

import csv
import os
import shutil
import sys
from pathlib import Path

import numpy as np

import fairad
from harness import BOTTLE_DIRECTORY, DATA_DIRECTORY, create_temporary_directory, measure_cli, print_result

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from image_edits import create_near_duplicates

_NEAR_DUPLICATE_COUNT = 30


def benchmark_magnetic_tiles(directory):
    with (DATA_DIRECTORY / "magnetic_tile/images.csv").open() as file:
        rows = list(csv.DictReader(file))
    (directory / "tiles").symlink_to(DATA_DIRECTORY / "magnetic_tile")
    manifest_file = directory / "ungrouped.csv"
    manifest_file.write_text("image,label\n" + "".join(f"tiles/{row['image']},{row['label']}\n" for row in rows))
    group_by_path = {f"tiles/{row['image']}": row["group"] for row in rows}

    (audit,) = fairad.audit(manifest_file, warehouse=directory / "warehouse").categories
    correct_links = [link for link in audit.links if group_by_path[link.first] == group_by_path[link.second]]
    linked_paths = {path for link in correct_links for path in (link.first, link.second)}
    print_result("images linked to another view of their tile", f"{len(linked_paths)} of {len(rows)}")
    print_result("detected groups, true groups", f"{len(audit.groups)}, {len(set(group_by_path.values()))}")
    print_result("correct links", f"{len(correct_links)} of {len(audit.links)}")


def benchmark_bottle(directory, seed):
    warehouse = directory / "warehouse"
    measurement = measure_cli("audit", BOTTLE_DIRECTORY, "--warehouse", warehouse, check=False)
    print_result("audit of bottle, cold cache", measurement)

    dataset = directory / "bottle"
    shutil.copytree(BOTTLE_DIRECTORY, dataset, copy_function=os.symlink)
    (dataset / "test/good").chmod(0o755)
    train_files = sorted(dataset.glob("train/good/*"))
    rng = np.random.default_rng(seed)
    near_duplicates = create_near_duplicates(train_files, dataset / "test/good", _NEAR_DUPLICATE_COUNT, rng)
    expected_pairs = {frozenset(str(file.relative_to(dataset)) for file in pair) for pair in near_duplicates.items()}

    (audit,) = fairad.audit(dataset, warehouse=warehouse).categories
    detected_pairs = {frozenset((link.first, link.second)) for link in audit.links}
    unexpected_paths = sorted(audit.linked_images - set().union(*expected_pairs))
    distinct_count = audit.images - 2 * len(expected_pairs)
    print_result("near-duplicates detected", f"{len(detected_pairs & expected_pairs)} of {len(expected_pairs)}")
    print_result("other images linked", f"{len(unexpected_paths)} of {distinct_count} {unexpected_paths}")


def main(seed=2027):
    with create_temporary_directory() as directory:
        benchmark_magnetic_tiles(directory)
        benchmark_bottle(directory, int(seed))


if __name__ == "__main__":
    main(*sys.argv[1:])
