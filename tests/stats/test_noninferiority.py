"""The paired test of `diff`, against closed forms, Monte Carlo weights and exact enumeration."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

from fairad_stats.noninferiority import compute_p_value, get_answer, run_noninferiority_test


@pytest.mark.parametrize("group_count", [1, 2, 10, 149, 100_000])
@pytest.mark.parametrize("bound", [0.0001, 0.02, 0.5])
def test_p_value_of_binary_changes_is_binomial_tail(group_count, bound):
    for count in {0, 1, int(bound * group_count), group_count // 2, group_count}:
        p_value = compute_p_value({1.0: count, -1.0: group_count - count}, 2 * bound - 1)
        assert p_value == pytest.approx(stats.binom.cdf(count, group_count, bound), abs=1e-7)


def test_p_value_of_fractional_changes_matches_dirichlet_weights():
    changes = [0, 0, 0, 0, 0.25, -0.5, 1 / 3, -1, 0.1]
    means = np.random.default_rng(0).dirichlet(np.ones(10), 200_000) @ [*changes, 1]
    for bound in (-0.2, 0.02, 0.1, 0.3):
        assert compute_p_value(Counter(changes), bound) == pytest.approx(np.mean(means >= bound), abs=0.004)


@pytest.mark.parametrize(("group_count", "margin"), [(8, 0.3), (30, 0.1), (40, 0.02)])
def test_exact_error_probabilities_at_margin_are_at_most_5_percent(group_count, margin):
    outcomes = [
        (worse, better, group_count - worse - better)
        for worse in range(group_count + 1)
        for better in range(group_count + 1 - worse)
    ]
    answers = np.array([get_answer(dict(zip((1, -1, 0), counts, strict=True)), margin) for counts in outcomes])
    assert set(answers) == {"no worse", "worse", "not shown"}
    for better_rate in (0, 0.003, 0.01, 0.03, 0.1, 0.2, 0.34):
        rates = [better_rate + margin, better_rate, 1 - 2 * better_rate - margin]
        probabilities = stats.multinomial.pmf(outcomes, group_count, rates)
        assert probabilities[answers == "no worse"].sum() <= 0.05
        assert probabilities[answers == "worse"].sum() <= 0.05


def test_simulated_groups_of_unequal_size_at_margin_are_rarely_no_worse():
    rng = np.random.default_rng(0)
    shape = (600, 80)
    sizes = rng.integers(1, 9, shape)
    signs = rng.choice([1, -1, 0], shape, p=[0.07 / 0.7, 0.02 / 0.7, 1 - 0.09 / 0.7])
    changes = signs * rng.binomial(sizes, 0.7) / sizes
    assert np.mean([get_answer(Counter(row), 0.05) == "no worse" for row in changes]) <= 0.05
    assert np.mean([get_answer(Counter(row), 0.2) == "no worse" for row in changes]) > 0.9


@pytest.mark.parametrize(("margin", "required_count"), [(0.01, 299), (0.02, 149), (0.05, 59), (1e-5, 299_572)])
def test_agreeing_models_need_as_many_groups_as_binomial_bound(margin, required_count):
    assert (1 - margin) ** required_count <= 0.05 < (1 - margin) ** (required_count - 1)
    assert 10 + run_noninferiority_test([0.0] * 10, margin).required_group_count == required_count


@pytest.mark.parametrize("changes", [[0], [1], [1, 1, -1, 0], [0.5, -0.25, 1, *[0] * 30], [-1, -1, -1]])
def test_required_group_count_is_minimal_and_sufficient(changes):
    count = run_noninferiority_test(changes, 0.02).required_group_count
    assert run_noninferiority_test([*changes, *[0] * count], 0.02).answer == "no worse"
    assert run_noninferiority_test([*changes, *[0] * (count - 1)], 0.02).required_group_count == 1


def test_clear_changes_are_decided():
    assert run_noninferiority_test([1] * 8 + [0] * 12, 0.02).answer == "worse"
    assert run_noninferiority_test([-1] * 8 + [0] * 12, 0.02).answer == "no worse"
