"""Mutate random cells of stored runs, update the file hashes, and count the mutations that the gate detects.

    python benchmarks/changed_cells.py [MUTATIONS] [SEED]

The exit code is 1 if a mutation outside `UNCHECKABLE_COLUMNS` is not detected.
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np

from fairad_schemas.metadata import FORMAT_VERSION
from harness import create_temporary_directory, print_result

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from archives import RUN_NAMES_BY_STUDY, ArchivedWarehouse
from cell_mutations import UNCHECKABLE_COLUMNS, run_mutation_trials

_MUTATION_BATCH_SIZE = 100


def count_by_column(mutations):
    return dict(Counter(mutation.column for mutation in mutations))


def main(mutation_count=2000, seed=0):
    rng = np.random.default_rng(int(seed))
    # Inspection is listed twice because it has as many columns as the other two studies combined.
    studies = [*RUN_NAMES_BY_STUDY, "inspection"]
    mutations = []
    with create_temporary_directory() as directory:
        archive = ArchivedWarehouse(FORMAT_VERSION, directory)
        for batch_index in range(int(mutation_count) // _MUTATION_BATCH_SIZE):
            study = studies[batch_index % len(studies)]
            warehouse = directory / f"batch{batch_index}"
            mutations += run_mutation_trials(archive, study, _MUTATION_BATCH_SIZE, rng, warehouse)

    deep_detections = [mutation for mutation in mutations if mutation.detected_by == "--deep"]
    misses = [mutation for mutation in mutations if not mutation.detected_by]
    expected_misses = [mutation for mutation in misses if mutation.column in UNCHECKABLE_COLUMNS]
    unexpected_misses = [mutation for mutation in misses if mutation.column not in UNCHECKABLE_COLUMNS]
    print_result("detected by", dict(Counter(mutation.detected_by or "nothing" for mutation in mutations)))
    print_result("detected only by --deep", count_by_column(deep_detections))
    print_result("undetected, in uncheckable columns", count_by_column(expected_misses))
    print_result("undetected, in other columns", len(unexpected_misses))
    print(*sorted(map(str, unexpected_misses)), sep="\n")
    return 1 if unexpected_misses else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
