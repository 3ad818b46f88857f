"""Time the classification study on the paintings dataset, with a cold and a warm cache.

python benchmarks/paintings.py [WAREHOUSE]
"""

import shutil
import sys
from pathlib import Path

import fairad
from harness import DATA_DIRECTORY, create_temporary_directory, measure_cli, print_result

_STUDY_OPTIONS = ("--label", "medium", "--period", "year", "--link", "artist", "--collection", "pool")


def main(warehouse=None):
    with create_temporary_directory() as directory:
        cold_warehouse = Path(warehouse or directory / "cold")
        warm_warehouse = directory / "warm"
        arguments = ("classify", DATA_DIRECTORY / "paintings/records.csv", *_STUDY_OPTIONS, "--warehouse")
        print_result("paintings, first study", measure_cli(*arguments, cold_warehouse))
        shutil.copytree(cold_warehouse / "cache/embeddings", warm_warehouse / "cache/embeddings")
        print_result("paintings, embeddings cached", measure_cli(*arguments, warm_warehouse))
        print_result("paintings, run cached", measure_cli(*arguments, warm_warehouse))
        query = "FROM classification_summary WHERE model = 'logistic' AND metric = 'macro_f1' ORDER BY target, variant"
        for row in fairad.sql(query, warehouse=warm_warehouse).to_pylist():
            print_result(f"  macro-F1 of {row['target']}, {row['variant']}", f"{row['value']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
