"""Simulate the error rates, the interval coverage and the power of `class-split`.

    python benchmarks/class_split_claims.py [RUNS]

Scores are Gaussian, for three scorers that correlate by 0.5. The views of a group correlate by 0.7.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from class_split_simulation import Scenario, simulate_class_splits

_NOISE = (0.5,) * 10
_ONE_INVERTED = (0.3, *(0.85,) * 9)
_SCENARIOS = {
    "noise, 10 × 30": Scenario(_NOISE, (30,) * 10),
    "noise, 2 × 30": Scenario(_NOISE[:2], (30, 30), feature_count=2),
    "noise, 5 to 200": Scenario(_NOISE[:4], (5, 15, 60, 200), feature_count=64),
    "noise, 5 × 4 groups of 6": Scenario(_NOISE[:5], (4,) * 5, view_count=6),
    "noise, 3 × 10 groups of 12": Scenario(_NOISE[:3], (10,) * 3, view_count=12),
    "one inverted, 10 × 30": Scenario(_ONE_INVERTED, (30,) * 10, class_separation=2),
    "one inverted, 10 × 100": Scenario(_ONE_INVERTED, (100,) * 10, class_separation=6),
    "0.25 to 0.75, 6 × 100": Scenario((0.25, 0.35, 0.45, 0.55, 0.65, 0.75), (100,) * 6, class_separation=1),
}


def main(run_count=500):
    for seed, (name, scenario) in enumerate(_SCENARIOS.items()):
        result = simulate_class_splits(scenario, run_count, seed)
        print(f"{name}: false inversion {result.false_inversion_rate:.1%}, recall {result.inversion_recall:.1%}")
        for rates in (dict(sorted(result.coverage_by_metric.items())), result.rate_by_verdict):
            print("  " + ", ".join(f"{key} {rate:.1%}" for key, rate in rates.items()), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
