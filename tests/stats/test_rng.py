"""`StableGenerator` returns the values of NumPy 2.5's `Generator`, from which stored runs were drawn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairad_stats.rng import StableGenerator

requires_reference_generator = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) >= "2.6.0", reason="A later Generator may have another stream."
)

DRAWS = {
    "permutation": lambda rng, count: rng.permutation(count),
    "multinomial": lambda rng, count: rng.multinomial(count, np.full(count, 1 / count), 3),
    "uniform": lambda rng, count: rng.uniform(-1, 3, count),
    "random": lambda rng, count: rng.random((count, 3), np.float32),
    "scalar integer": lambda rng, count: rng.integers(count),
    # A quarter of the words is rejected for the first bound, and the second bound consumes none.
    "integers": lambda rng, count: rng.integers((3 * 2**30, 1, 7), size=(count % 50, 3)),
    "scalar normal": lambda rng, count: rng.normal(count, 2),
    "float64 normal": lambda rng, count: rng.standard_normal(count, np.float64),
    "float32 normal": lambda rng, count: rng.standard_normal(count, np.float32),
    "exponential": lambda rng, count: rng.standard_exponential(count),
}
ZIGGURAT_DRAWS = ("float64 normal", "float32 normal", "exponential")


def assert_draws_match(seed, draws):
    actual_rng = StableGenerator(seed)
    expected_rng = np.random.default_rng(seed)
    for name, count in [*draws, ("random", 1)]:  # the last draw compares the generators' states
        actual = np.asarray(DRAWS[name](actual_rng, count))
        expected = np.asarray(DRAWS[name](expected_rng, count))
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12, strict=True, err_msg=name)


@requires_reference_generator
@given(st.integers(0, 2**64), st.lists(st.tuples(st.sampled_from(list(DRAWS)), st.integers(1, 2000)), min_size=5))
def test_interleaved_draws_match_numpy(seed, draws):
    assert_draws_match(seed, draws)


@requires_reference_generator
@pytest.mark.parametrize("name", ZIGGURAT_DRAWS)
def test_ziggurat_matches_numpy_in_tails_and_across_batches(name):
    assert_draws_match(0, [(name, 300_000)])
    assert_draws_match(1, [(name, 1)] * 300)


@requires_reference_generator
@pytest.mark.parametrize("count", [2, 3, 40, 20_000])
def test_sampled_indices_match_numpy_choice(count):
    actual_rng = StableGenerator([42, count])
    expected_rng = np.random.default_rng([42, count])
    probabilities = np.arange(count) / np.arange(count).sum()
    for _ in range(20):
        assert actual_rng.sample_distinct_pair(count) == tuple(expected_rng.choice(count, 2, replace=False))
        assert actual_rng.sample_weighted_index(probabilities) == expected_rng.choice(count, p=probabilities)


def test_draws_match_values_recorded_from_numpy():
    """This holds in every NumPy release."""
    rng = StableGenerator(0)
    last_value_sums = [float(np.ravel(draw(rng, 20_001))[-2:].sum()) for draw in DRAWS.values()]
    expected_values = [
        16471.0,
        2.0,
        1.04825144,
        1.16727233,
        15102.0,
        6.0,
        19999.39305318,
        1.15926552,
        -0.09945929,
        2.63295393,
    ]
    assert last_value_sums == pytest.approx(expected_values, rel=1e-6)


@pytest.mark.parametrize("high", [0, 2**32 + 1])
def test_integers_rejects_unsupported_bound(high):
    with pytest.raises(ValueError, match="high must be"):
        StableGenerator(0).integers(high)
