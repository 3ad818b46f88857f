"""Measure how often `fairad diff` gives each answer, for models at the margin and for equally good models.

    python benchmarks/diff_test_size.py [TRIALS]

With one view per part the probabilities are exact. With several views they are simulated. The probability of
`no worse` falls as the increase grows, so its value at the margin bounds that for every model beyond the margin.
"""

import sys
from bisect import bisect_left
from collections import Counter
from functools import cache
from itertools import product

import numpy as np
from scipy import stats

from fairad_stats.noninferiority import get_answer
from harness import print_result

_GROUP_COUNTS = (5, 10, 20, 29, 50, 59, 100, 149, 200, 300, 500, 1000, 2000)
_SIMULATED_GROUP_COUNTS = (20, 60, 150, 400)
_MARGINS = (0.01, 0.02, 0.05, 0.1)
_IMPROVEMENT_RATES = (0, 0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4)
_VIEW_COUNTS = {"4 views": (4,), "1 to 8 views": tuple(range(1, 9)), "a tenth has 30 views": (1,) * 9 + (30,)}
_FLIP_FRACTIONS = (0.3, 0.7, 1)
"""The probability that each view of an affected part flips. With 1, all views flip together."""
_NEGLIGIBLE_PROBABILITY = 1e-12


@cache
def find_answer_limits(group_count: int, better_count: int, margin: float) -> tuple[int, int]:
    """Return the smallest numbers of worse groups at which the answer is not `no worse`, and at which it is `worse`."""

    def get_rank(worse_count: int) -> int:
        counts = {1.0: worse_count, -1.0: better_count, 0.0: group_count - worse_count - better_count}
        return ("no worse", "not shown", "worse").index(get_answer(counts, margin))

    worse_counts = range(group_count - better_count + 1)
    return bisect_left(worse_counts, 1, key=get_rank), bisect_left(worse_counts, 2, key=get_rank)


def compute_probabilities(group_count: int, better_rate: float, increase: float, margin: float) -> tuple[float, float]:
    """Return the exact probabilities of `no worse` and of `worse`, with one view per part."""
    probabilities = stats.binom.pmf(np.arange(group_count + 1), group_count, better_rate)
    (better_counts,) = np.nonzero(probabilities > _NEGLIGIBLE_PROBABILITY)
    limits = np.array([find_answer_limits(group_count, int(count), margin) for count in better_counts]).T
    below_limits = stats.binom.cdf(
        limits - 1, group_count - better_counts, (better_rate + increase) / (1 - better_rate)
    )
    return probabilities[better_counts] @ below_limits[0], probabilities[better_counts] @ (1 - below_limits[1])


@cache
def get_cached_answer(counts: frozenset[tuple[float, int]], margin: float) -> str:
    return get_answer(dict(counts), margin)


def simulate_probabilities(
    group_count: int, view_counts: tuple[int, ...], flip_fraction: float, better_rate: float, margin: float, trials: int
) -> tuple[float, float]:
    rng = np.random.default_rng(
        [trials, group_count, *view_counts, round(1000 * (flip_fraction + better_rate + margin))]
    )
    shape = (trials, group_count)
    sizes = rng.choice(view_counts, shape)
    rates = np.array([better_rate, better_rate + margin]) / flip_fraction
    signs = rng.choice([-1, 1, 0], shape, p=[*rates, 1 - rates.sum()])
    changes = signs * rng.binomial(sizes, flip_fraction) / sizes
    answers = Counter(get_cached_answer(frozenset(Counter(row.tolist()).items()), margin) for row in changes)
    return answers["no worse"] / trials, answers["worse"] / trials


def print_maxima(label: str, results: list[tuple[float, float]]) -> None:
    no_worse, worse = np.max(results, axis=0)
    print_result(label, f"no worse ≤ {no_worse:.2%}, worse ≤ {worse:.2%}")


def print_simulated_maxima(name: str, view_counts: tuple[int, ...], trials: int) -> None:
    """The maximum of many estimates is biased upward, so simulate the highest designs again with new draws."""
    designs = list(product(_SIMULATED_GROUP_COUNTS, [view_counts], _FLIP_FRACTIONS, (0, 0.02, 0.1), (0.02, 0.05)))
    results = [simulate_probabilities(*design, trials) for design in designs]
    print_maxima(f"{name}, {len(designs)} designs, {trials} trials", results)
    highest_designs = [designs[index] for index in np.argsort(results, axis=0)[-2:].flat]
    results = [simulate_probabilities(*design, 20 * trials) for design in highest_designs]
    print_maxima(f"{name}, the highest designs, {20 * trials} trials", results)


def main(trials: int) -> None:
    cells = product(_GROUP_COUNTS, _IMPROVEMENT_RATES, _MARGINS)
    results = [compute_probabilities(count, rate, margin, margin) for count, rate, margin in cells]
    print_maxima(f"1 view, {len(results)} designs, exact", results)
    for name, view_counts in _VIEW_COUNTS.items():
        print_simulated_maxima(name, view_counts, trials)
    for count, rate in product((150, 300, 500, 1000), (0, 0.005, 0.01, 0.025)):
        power = compute_probabilities(count, rate, 0, 0.02)[0]
        print_result(f"equal rates, {count} parts, {2 * rate:.0%} flipped", f"no worse {power:.1%}")
    for count, increase in product((20, 50, 150, 500), (0.1, 0.3)):
        power = compute_probabilities(count, 0.005, increase, 0.02)[1]
        print_result(f"an increase of {100 * increase:g} points, {count} parts", f"worse {power:.1%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
