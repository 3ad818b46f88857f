"""The size of a bundle of 3 categories, 3 models and 3 seeds, with the image counts of an average MVTec AD category.

    PYTHONPATH=tests python benchmarks/bundle_size.py [DATASET]

Without DATASET, toy detectors run on small synthetic images. The size of a table does not depend on the resolution.
With it, PatchCore runs once per seed, and the increase from the last seed is the size of one more run.
"""

import sys
import tempfile
from pathlib import Path

import fairad
from fairad.data.synthetic import generate_synthetic_category
from toy_detectors import MeanImage

SEEDS = [1, 2, 3]
SMALL_MAP_SETTINGS = {"protocol": {"resolution": 64, "aupimo_fpr_lower": 1e-3, "aupimo_fpr_upper": 1e-2}}


def print_bundle_size(directory: Path) -> None:
    result = fairad.bundle(out=directory / "results.zip", warehouse=directory / "results")
    print(f"{len(result.verdict.runs)} runs: {result.byte_count:,} bytes, passed: {result.verdict.passed}")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        warehouse = directory / "results"
        if len(sys.argv) > 1:
            for seed in SEEDS:
                fairad.run(sys.argv[1], models="patchcore", seeds=seed, warehouse=warehouse)
                print_bundle_size(directory)
            return
        for seed, name in enumerate("abc"):
            generate_synthetic_category(directory / "data" / name, 242, 31, 28, image_size=64, seed=seed)
        models = [MeanImage(blur) for blur in (1.0, 1.5, 2.0)]
        fairad.run(
            directory / "data",
            models=models,
            seeds=SEEDS,
            unlinked=True,
            settings=SMALL_MAP_SETTINGS,
            warehouse=warehouse,
        )
        print_bundle_size(directory)


if __name__ == "__main__":
    main()
