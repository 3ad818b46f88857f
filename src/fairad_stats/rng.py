"""Random numbers that are the same in every NumPy release.

NumPy guarantees the streams of PCG64 and of `RandomState`, but not that of `Generator`. The gate replays the draws of
stored runs, which came from NumPy 2.5's `Generator`. So each method here returns those values, and must not change.
"""

import math
from collections.abc import Sequence

import numpy as np

from fairad_schemas.arrays import Array, Floats, Ints
from fairad_stats import ziggurat

type _Shape = int | tuple[int, ...]


class StableGenerator:
    """The methods of `np.random.default_rng(seed)` that fairad uses."""

    def __init__(self, seed: int | Sequence[int]) -> None:
        self._bit_generator = np.random.PCG64(seed)
        self._random_state = np.random.RandomState(self._bit_generator)
        # `RandomState` has the same algorithms for these three.
        self.permutation = self._random_state.permutation
        self.multinomial = self._random_state.multinomial
        self.uniform = self._random_state.uniform

    def random(self, size: _Shape, dtype: type[np.float32]) -> Floats:
        return ziggurat.convert_to_uniform(self._draw_uint32(size), dtype)

    def integers(self, high: int | Sequence[int], size: _Shape = ()) -> Ints:
        """Return integers in [0, `high`) by Lemire's method. `high` is broadcast to `size`."""
        bounds = np.broadcast_to(high, size)
        if ((bounds < 1) | (bounds > 2**32)).any():
            raise ValueError(f"high must be from 1 to 2**32, got {high}.")
        is_random = bounds > 1  # a single possible value consumes no word
        ranges = bounds[is_random].astype(np.uint64)
        words = self._draw_uint32(len(ranges))
        while (is_biased := (words * ranges) % 2**32 < 2**32 % ranges).any():
            words = np.append(np.delete(words, is_biased.argmax()), self._draw_uint32(1))
        values = np.zeros(size, np.int64)
        values[is_random] = (words * ranges) >> 32
        return values

    def sample_weighted_index(self, probabilities: Floats) -> int:
        """Equivalent to NumPy's `choice(len(probabilities), p=probabilities)`."""
        return int(self._random_state.choice(len(probabilities), p=probabilities))

    def sample_distinct_pair(self, count: int) -> tuple[int, int]:
        """Equivalent to NumPy's `choice(count, 2, replace=False)`: Floyd's algorithm, and a shuffle."""
        first, second, keeps_order = self.integers((count - 1, count, 2), 3).tolist()
        if second == first:
            second = count - 1
        return (first, second) if keeps_order else (second, first)

    def normal(self, mean: float, std: float, size: _Shape = ()) -> Floats:
        return mean + std * self.standard_normal(size, np.float64)

    def standard_normal(self, size: _Shape, dtype: type[np.float32 | np.float64]) -> Floats:
        return self._sample_ziggurat(ziggurat.NORMAL_FLOAT32 if dtype is np.float32 else ziggurat.NORMAL_FLOAT64, size)

    def standard_exponential(self, size: _Shape) -> Floats:
        return self._sample_ziggurat(ziggurat.EXPONENTIAL, size)

    def _sample_ziggurat(self, distribution: ziggurat.Ziggurat, size: _Shape) -> Floats:
        draw_words = self._draw_uint32 if distribution.dtype is np.float32 else self._bit_generator.random_raw
        count = size if isinstance(size, int) else math.prod(size)
        return distribution.sample_values(count, draw_words).reshape(size)

    def _draw_uint32(self, size: _Shape) -> Array:
        """Return halves of raw words. The bit generator keeps an unused half for the next call."""
        return self._random_state.randint(2**32, size=size, dtype=np.uint32)
