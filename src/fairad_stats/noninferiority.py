"""A paired one-sided non-inferiority test of two models' error rates, over groups.

The observations are each group's change in its fraction of misclassified images, which is in [-1, 1]. Their mean is
tested with Gaffke's (2005) test for bounded variables. It generalizes the Clopper-Pearson bound, and needs no variance
estimate, so it applies to small samples and to samples without a discordant pair.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fairad_schemas.arrays import Floats

SIGNIFICANCE_LEVEL = 0.05
_MAX_CHANGE = 1.0
_CUTOFFS = 2.0 ** np.arange(3, 19)
_MIN_MODULUS = 1e-8
"""The integral ends at the first of `_CUTOFFS` at which the characteristic function is below this."""
_MAX_Z_SCORE = 30
"""The sum is log-concave, so its tail beyond this many standard deviations is below exp(1 - 30)."""

type Answer = Literal["no worse", "worse", "not shown"]


@dataclass(frozen=True)
class NonInferiorityResult:
    answer: Answer
    required_group_count: int | None
    """For `not shown`, the number of additional groups without a change that would give `no worse`."""


def run_noninferiority_test(changes: Iterable[float], margin: float) -> NonInferiorityResult:
    """Test whether the expected change is below `margin` (`no worse`), and whether it is above it (`worse`)."""
    counts = Counter(changes)
    answer = get_answer(counts, margin)
    if answer != "not shown":
        return NonInferiorityResult(answer, None)

    def is_sufficient(added_count: int) -> bool:
        return compute_p_value(counts + Counter({0.0: added_count}), margin) <= SIGNIFICANCE_LEVEL

    upper_limit = 1
    while not is_sufficient(upper_limit):
        upper_limit *= 2
    return NonInferiorityResult(answer, bisect_left(range(upper_limit), True, upper_limit // 2, key=is_sufficient))


def get_answer(counts: Mapping[float, int], margin: float) -> Answer:
    """`counts` has the number of groups with each change."""
    if compute_p_value(counts, margin) <= SIGNIFICANCE_LEVEL:
        return "no worse"
    negated_counts = {-change: count for change, count in counts.items()}
    return "worse" if compute_p_value(negated_counts, -margin) <= SIGNIFICANCE_LEVEL else "not shown"


def compute_p_value(counts: Mapping[float, int], bound: float) -> float:
    """Return the p-value of the hypothesis that the expected change is at least `bound`.

    It is the probability that a mean with uniform Dirichlet weights reaches `bound`, after one observation of the
    maximum is added. That is the probability that a weighted sum of exponential variables is positive, which Davies's
    (1973) inversion of the characteristic function gives.
    """
    weights = np.array([_MAX_CHANGE, *counts]) - bound
    multiplicities = np.array([1, *counts.values()])
    if weights.min() >= 0:
        return 1.0
    weights /= math.sqrt(multiplicities @ weights**2)
    z_score = float(multiplicities @ weights)
    if abs(z_score) > _MAX_Z_SCORE:
        return float(z_score > 0)

    def compute_moduli(frequencies: Floats) -> Floats:
        return np.asarray(np.exp(-np.log1p(np.outer(frequencies, weights) ** 2) @ multiplicities / 2))

    # The midpoint rule is exact, except for the probability that the sum is beyond ±2π / step.
    step = 2 * math.pi / (abs(z_score) + _MAX_Z_SCORE)
    cutoff = min(_CUTOFFS[compute_moduli(_CUTOFFS) < _MIN_MODULUS], default=_CUTOFFS[-1])
    frequencies = np.arange(step / 2, cutoff, step)
    phases = np.arctan(np.outer(frequencies, weights)) @ multiplicities
    integral = step * (np.sin(phases) * compute_moduli(frequencies) / frequencies).sum()
    return float(np.clip(0.5 + integral / math.pi, 0, 1))
