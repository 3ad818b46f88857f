"""Nearest-neighbor search in a memory bank, as ONNX nodes.

A matrix product selects the nearest row, and the distance to that row is then computed directly.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from fairad.deploy.onnx.builder import FLOAT, GraphBuilder, Value
from fairad_schemas.arrays import Array, Floats

_ARGMAX_GROUP_SIZE = 64
_MAX_PAIRS_PER_BLOCK = 2**22
_MIN_QUERIES_PER_BLOCK = 256
_PADDING_BIAS = -1e30  # so that a padding row is never the nearest

_QUANTIZATION_TEST_ROW_COUNT = 256
_MAX_QUANTIZATION_ERROR = 0.05  # as a fraction of the median nearest-neighbor distance
_MAX_QUANTIZED_VALUE = 63  # larger values overflow on processors without int8 instructions
_MIN_QUANTIZATION_RANGE = 1e-20


class MemoryBankSearch:
    """Adds a memory bank to `graph`. All queries must be centered with `subtract_mean` first."""

    def __init__(self, graph: GraphBuilder, memory_bank: Floats) -> None:
        self._graph = graph
        self.row_count = len(memory_bank)
        self._mean = memory_bank.mean(axis=0)
        padding = np.zeros((-self.row_count % _ARGMAX_GROUP_SIZE, memory_bank.shape[1]), np.float32)
        self._centered_array = np.vstack([memory_bank - self._mean, padding])
        self.centered_points = graph.add_constant(self._centered_array)
        self._biases = graph.add_constant(self._compute_biases(self._centered_array))

    def subtract_mean(self, embeddings: Value) -> Value:
        return self._graph.Sub(embeddings, self._mean)

    def compute_similarity(self, queries: Value) -> Value:
        """Return q·r − |r|²/2 for every query q and row r. The nearest row has the largest value."""
        return self._graph.Gemm(queries, self.centered_points, self._biases, transB=1)

    def compute_quantized_similarity(self, queries: Value) -> Value:
        """Approximate `compute_similarity` in 8 bits, with the node pattern that runtimes fuse into one kernel."""
        quantized_rows, row_scales, biases = self._quantized_constants
        quantized_queries, query_scale, zero_point = self._graph.add_node(
            "DynamicQuantizeLinear", queries, output_count=3
        )
        products = self._graph.MatMulInteger(quantized_queries, quantized_rows, zero_point)
        return products.to(FLOAT) * (query_scale * row_scales) + biases

    def supports_quantization(self) -> bool:
        """True if an 8-bit search finds almost equally near neighbors for a sample of the bank's own rows.

        It does not in a tight cluster, where the rounding error exceeds the distances.
        """
        points = self._centered_array[: self.row_count]
        query_rows = np.unique(np.linspace(0, self.row_count - 1, _QUANTIZATION_TEST_ROW_COUNT).astype(int))

        def compute_neighbor_distances(queries: Floats, candidates: Floats) -> Any:
            similarities = queries @ candidates.T + self._compute_biases(candidates)
            similarities[np.arange(len(query_rows)), query_rows] = -np.inf  # exclude the query's own row
            return np.linalg.norm(points[similarities.argmax(axis=1)] - points[query_rows], axis=1)

        query_scale = max(float(np.ptp(points)), _MIN_QUANTIZATION_RANGE) / 255
        rounded_queries = np.rint(points[query_rows] / query_scale) * query_scale
        quantized_rows, row_scales = _quantize_rows(points)
        exact_distances = compute_neighbor_distances(points[query_rows], points)
        approximate_distances = compute_neighbor_distances(rounded_queries, quantized_rows * row_scales[:, None])
        max_error = (approximate_distances - exact_distances).max()
        return bool(max_error < _MAX_QUANTIZATION_ERROR * np.median(exact_distances))

    def find_nearest_rows(
        self, queries: Value, query_count: int, compute_similarity: Callable[[Value], Value]
    ) -> Value:
        """Return each query's nearest row. Queries are processed in blocks that fit the CPU cache."""
        block_size = max(_MAX_PAIRS_PER_BLOCK // self.row_count, _MIN_QUERIES_PER_BLOCK)
        nearest_rows = []
        for start in range(0, query_count, block_size):
            block = self._graph.Slice(queries, [start], [start + block_size], [0])
            nearest_rows.append(self.compute_argmax(compute_similarity(block)))
        return self._graph.Concat(*nearest_rows, axis=0)

    def compute_argmax(self, similarities: Value) -> Value:
        """Find the best group of rows first, then the best row in it: `ReduceMax` is far faster than `ArgMax`."""
        graph = self._graph
        grouped = similarities.reshape(0, -1, _ARGMAX_GROUP_SIZE)
        group_index = graph.ArgMax(grouped.reduce("Max", 2), axis=1)
        index_in_group = graph.ArgMax(graph.GatherND(grouped, group_index, batch_dims=1), axis=1)
        return (group_index * _ARGMAX_GROUP_SIZE + index_in_group).reshape(-1)

    def compute_distances(self, queries: Value, rows: Value) -> Value:
        """Return the Euclidean distance from each query to the bank row with the corresponding index in `rows`."""
        return (self.centered_points[rows] - queries).reduce("L2", 1)

    def _compute_biases(self, points: Floats) -> Floats:
        """Return the term −|r|²/2 of each row."""
        biases: Floats = (np.square(points, dtype=np.float64).sum(axis=1) / -2).astype(np.float32)
        biases[self.row_count :] = _PADDING_BIAS
        return biases

    @cached_property
    def _quantized_constants(self) -> tuple[Value, Value, Value]:
        quantized_rows, row_scales = _quantize_rows(self._centered_array)
        biases = self._compute_biases(quantized_rows * row_scales[:, None])
        graph = self._graph
        return graph.add_constant(quantized_rows.T), graph.add_constant(row_scales), graph.add_constant(biases)


def _quantize_rows(points: Floats) -> tuple[Array, Floats]:
    """Return symmetrically quantized int8 rows, and the scale of each row."""
    scales = np.maximum(np.abs(points).max(axis=1), np.float32(_MIN_QUANTIZATION_RANGE)) / _MAX_QUANTIZED_VALUE
    return np.rint(points / scales[:, None]).astype(np.int8), scales
