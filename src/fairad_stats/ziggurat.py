"""The ziggurat method (Marsaglia and Tsang, 2000), which consumes random words exactly as NumPy 2.5 does."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fairad_schemas.arrays import Array

_LAYER_COUNT = 256
_BATCH_SIZE = 2**16  # the temporary arrays fit in the CPU cache


class _Layers(NamedTuple):
    """Indexed by layer. For a normal distribution, the ninth bit of the index is the sign."""

    scales: Array
    limits: Array
    """A mantissa below this is accepted without evaluating the density."""
    densities: Array


@dataclass(frozen=True)
class Ziggurat:
    """A standard normal or exponential distribution, and the bit fields of the word that one attempt consumes."""

    is_normal: bool
    dtype: type[np.floating]
    layer_shift: int
    mantissa_shift: int
    mantissa_bits: int

    def sample_values(self, count: int, draw_words: Callable[[int], Array]) -> Array:
        """Return `count` values. `draw_words(n)` returns n unsigned integers that are as wide as `dtype`."""
        values = np.empty(count, self.dtype)
        offset = 0
        while offset < count:
            # No more attempts than missing values, so that no word is drawn and left unused.
            batch = self._sample_batch(min(count - offset, _BATCH_SIZE), draw_words)
            values[offset : offset + len(batch)] = batch
            offset += len(batch)
        return values

    def _sample_batch(self, word_count: int, draw_words: Callable[[int], Array]) -> Array:
        """Return the accepted values of the attempts that start in the next `word_count` words."""
        words = draw_words(word_count)
        scales, limits, densities = self._layers
        layers = ((words >> self.layer_shift) & (len(scales) - 1)).astype(np.intp)
        mantissas = ((words >> self.mantissa_shift) & (2**self.mantissa_bits - 1)).view(limits.dtype)
        values = mantissas.astype(self.dtype) * scales[layers]
        is_accepted = mantissas < limits[layers]

        def get_uniforms(indices: Array) -> Array:
            nonlocal words
            if (missing_count := indices.max(initial=0) + 1 - len(words)) > 0:
                words = np.append(words, draw_words(missing_count))
            return convert_to_uniform(words[indices], self.dtype)

        # The other 1 or 2% of the attempts also consume the following words, which then start no attempt.
        wedge_indices = []
        next_index = 0
        slow_indices = np.flatnonzero(~is_accepted)
        for index, layer in zip(slow_indices.tolist(), (layers[slow_indices] % _LAYER_COUNT).tolist(), strict=True):
            if index < next_index:
                continue
            if layer:
                wedge_indices.append(index)
                next_index = index + 2
            else:
                values[index], next_index = self._sample_tail(mantissas[index], index + 1, get_uniforms)
                is_accepted[index] = True
                is_accepted[index + 1 : next_index] = False

        wedges = np.array(wedge_indices, np.intp)
        wedge_layers = layers[wedges] % _LAYER_COUNT
        bottoms = densities[wedge_layers]
        heights = (densities[wedge_layers - 1] - bottoms) * get_uniforms(wedges + 1) + bottoms
        is_accepted[wedges] = heights < self._compute_density(values[wedges].astype(np.float64))
        is_accepted[wedges[wedges < word_count - 1] + 1] = False
        return np.asarray(values[is_accepted])

    def _sample_tail(self, mantissa: int, index: int, get_uniforms: Callable[[Array], Array]) -> tuple[float, int]:
        """Return a value beyond the widest layer from the words at `index`, and the index of the next unused word."""
        if not self.is_normal:
            return self._tail_start - math.log1p(-get_uniforms(np.array([index]))[0]), index + 1
        while True:
            first, second = -np.log1p(-get_uniforms(np.array([index, index + 1])))
            index += 2
            excess = first * (1 / self._tail_start)
            if 2 * second > excess * excess:
                return float(self._tail_start + excess) * (-1 if mantissa >> 8 & 1 else 1), index

    @property
    def _tail_start(self) -> float:
        return 3.6541528853610088 if self.is_normal else 7.69711747013105

    def _compute_density(self, values: Array | float) -> Array:
        return np.asarray(np.exp(-0.5 * values * values if self.is_normal else -values))

    @cached_property
    def _layers(self) -> _Layers:
        """All layers have equal areas. Layer 0 includes the tail, and the others widen from 1 to 255."""
        tail_start = self._tail_start
        base_density = float(self._compute_density(tail_start))
        tail_area = math.sqrt(math.pi / 2) * math.erfc(tail_start / math.sqrt(2)) if self.is_normal else base_density
        area = tail_start * base_density + tail_area
        edges = np.zeros(_LAYER_COUNT)
        edges[-1] = tail_start
        for layer in range(_LAYER_COUNT - 1, 1, -1):
            exponent = -math.log(area / edges[layer] + self._compute_density(edges[layer]))
            edges[layer - 1] = math.sqrt(2 * exponent) if self.is_normal else exponent

        widths = np.array([area / base_density, *edges[1:]])
        scales = (widths / 2**self.mantissa_bits).astype(self.dtype)
        limits = np.rint(np.roll(edges, 1) / widths * 2**self.mantissa_bits).astype(f"i{scales.itemsize}")
        densities = self._compute_density(edges).astype(self.dtype)
        if self.is_normal:
            return _Layers(np.concatenate([scales, -scales]), np.tile(limits, 2), densities)
        return _Layers(scales, limits, densities)


def convert_to_uniform(words: Array, dtype: type[np.floating]) -> Array:
    """Return values in [0, 1) from the most significant bits of `words`."""
    bit_count = np.finfo(dtype).nmant + 1
    return np.asarray((words >> (8 * words.itemsize - bit_count)).astype(dtype) * 2.0**-bit_count)


EXPONENTIAL = Ziggurat(is_normal=False, dtype=np.float64, layer_shift=3, mantissa_shift=11, mantissa_bits=53)
NORMAL_FLOAT64 = Ziggurat(is_normal=True, dtype=np.float64, layer_shift=0, mantissa_shift=9, mantissa_bits=52)
NORMAL_FLOAT32 = Ziggurat(is_normal=True, dtype=np.float32, layer_shift=0, mantissa_shift=9, mantissa_bits=23)
