"""Exact nearest-neighbor search: prune pairs with a distance lower bound, then compute the remaining distances."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fairad.neighbors.bounds import (
    EXACT_DISTANCE_COST,
    DistanceLowerBound,
    EncodedPoints,
    Float32LowerBound,
    select_lower_bound,
)
from fairad.runtime.torch_threads import map_in_torch_threads

_WINDOW_SIZE = 64
_REFERENCE_BATCH_SIZE = 2**15
_CPU_PAIR_BATCH_SIZE = 6_000_000
"""A similarity matrix of this size fits in the CPU cache."""
_GPU_PAIR_BATCH_SIZE = 2**26
_MIN_PAIRS_PER_QUERY = 4096
"""Limits the size of a query batch when there are few references."""
_CPU_EXACT_BATCH_ELEMENT_COUNT = 2**19
_GPU_EXACT_BATCH_SIZE = 2**16


class NearestNeighborIndex:
    """An index of reference points, which it may not copy. A query's result is independent of its batch."""

    def __init__(self, points: Tensor) -> None:
        # A lower bound cannot prune duplicates, so only unique points are searched.
        self._first_occurrences, self._inverse_indices = _find_unique_rows(points)
        has_duplicates = len(self._first_occurrences) < len(points)
        self._unique_points = points[self._first_occurrences] if has_duplicates else points.contiguous()
        self._lower_bound, self._encoded_points = select_lower_bound(self._unique_points)

    def find_nearest(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Euclidean distance and the index of each query's nearest reference."""
        pair_batch_size = _CPU_PAIR_BATCH_SIZE if queries.is_cpu else _GPU_PAIR_BATCH_SIZE
        pairs_per_query = min(max(len(self._unique_points), _MIN_PAIRS_PER_QUERY), _REFERENCE_BATCH_SIZE)
        batch_size = pair_batch_size // pairs_per_query
        encoded_queries = self._lower_bound.encode_points(queries)

        def search_batch(start: int) -> tuple[Tensor, Tensor]:
            batch = slice(start, start + batch_size)
            return find_nearest_references(
                self._lower_bound, queries[batch], encoded_queries[batch], self._unique_points, self._encoded_points
            )

        batch_results = map_in_torch_threads(search_batch, range(0, len(queries), batch_size), queries.device)
        squared_distances, unique_indices = (torch.cat(tensors) for tensors in zip(*batch_results, strict=True))
        return squared_distances.sqrt_(), self._first_occurrences[unique_indices]

    def find_reference_neighbors(self, indices: Tensor, neighbor_count: int) -> Tensor:
        """Return the neighbors of the references at `indices`, nearest first, including themselves and duplicates."""
        points = self._unique_points
        unique_indices = self._inverse_indices[indices]
        queries = points[unique_indices]
        encoded_queries = self._encoded_points[unique_indices]
        similarities = self._lower_bound.compute_similarity(encoded_queries, self._encoded_points)
        approximate_neighbors = similarities.topk(min(neighbor_count, len(points))).indices
        radii = torch.linalg.vector_norm(points[approximate_neighbors] - queries[:, None], dim=2).amax(dim=1)
        min_similarities = self._lower_bound.compute_min_similarity(encoded_queries, self._encoded_points, radii)
        candidate_masks = similarities >= min_similarities[:, None]

        neighbors = []
        for query, is_candidate in zip(queries, candidate_masks, strict=True):
            (candidates,) = is_candidate[self._inverse_indices].nonzero(as_tuple=True)
            squared_distances = _compute_squared_distances(points[self._inverse_indices[candidates]], query)
            neighbors.append(candidates[squared_distances.argsort(stable=True)[:neighbor_count]])
        return torch.stack(neighbors)


def find_nearest_references(
    lower_bound: DistanceLowerBound,
    queries: Tensor,
    encoded_queries: EncodedPoints,
    references: Tensor,
    encoded_references: EncodedPoints,
    max_squared_distances: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the squared distance and the index of each query's nearest reference. Ties go to the lowest index.

    For a query with no reference within `max_squared_distances`, the result may not be the nearest reference.
    """
    search_batch = partial(_search_reference_batch, lower_bound, queries, encoded_queries)
    batch = slice(0, _REFERENCE_BATCH_SIZE)
    squared_distances, indices = search_batch(references[batch], encoded_references[batch], max_squared_distances)
    for start in range(_REFERENCE_BATCH_SIZE, len(references), _REFERENCE_BATCH_SIZE):
        batch = slice(start, start + _REFERENCE_BATCH_SIZE)
        squared_radii = _clamp_distances(squared_distances, max_squared_distances)
        batch_distances, batch_indices = search_batch(references[batch], encoded_references[batch], squared_radii)
        indices = torch.where(batch_distances < squared_distances, batch_indices + start, indices)
        squared_distances = squared_distances.minimum(batch_distances)
    return squared_distances, indices


def _search_reference_batch(
    lower_bound: DistanceLowerBound,
    queries: Tensor,
    encoded_queries: EncodedPoints,
    references: Tensor,
    encoded_references: EncodedPoints,
    max_squared_distances: Tensor | None,
) -> tuple[Tensor, Tensor]:
    similarities = lower_bound.compute_similarity(encoded_queries, encoded_references)
    # max is much faster than argmax, so windows of columns are reduced first.
    window_size = min(_WINDOW_SIZE, len(references))
    window_starts, window_maxima = _compute_window_maxima(similarities, window_size)

    # The exact distance to the most similar reference is an upper bound on the nearest distance.
    all_queries = torch.arange(len(queries), device=queries.device)
    best_window_indices = _compute_row_argmax(window_maxima)
    best_starts = window_starts[best_window_indices]
    best_windows = _gather_windows(similarities, all_queries, best_starts, window_size)
    best_offsets = _compute_row_argmax(best_windows)
    initial_indices = best_starts + best_offsets
    initial_distances = _compute_squared_distances(references.index_select(0, initial_indices), queries)

    # Find the other references that may be within that distance. The best window rarely has any, so its maximum
    # is recomputed without the initial reference.
    radii = _clamp_distances(initial_distances, max_squared_distances).sqrt()
    min_similarities = lower_bound.compute_min_similarity(encoded_queries, encoded_references, radii)[:, None]
    best_windows.scatter_(1, best_offsets[:, None], min_similarities - 1)
    window_maxima.scatter_(1, best_window_indices[:, None], best_windows.amax(dim=1, keepdim=True))
    window_queries, window_indices = _find_at_or_above(window_maxima, min_similarities)
    candidate_starts = window_starts[window_indices]
    window_rows, offsets = _find_at_or_above(
        _gather_windows(similarities, window_queries, candidate_starts, window_size), min_similarities[window_queries]
    )
    query_indices = window_queries[window_rows]
    reference_indices = candidate_starts[window_rows] + offsets

    is_bound_too_loose = len(reference_indices) * EXACT_DISTANCE_COST > similarities.numel()
    if is_bound_too_loose and not isinstance(lower_bound, Float32LowerBound):
        tighter_bound = Float32LowerBound(references)
        encoded_queries = tighter_bound.encode_points(queries)
        encoded_references = tighter_bound.encode_points(references)
        return _search_reference_batch(
            tighter_bound, queries, encoded_queries, references, encoded_references, max_squared_distances
        )

    candidate_distances = _compute_pair_distances(queries, query_indices, references, reference_indices)
    pair_distances = torch.cat([initial_distances, *candidate_distances])
    query_indices = torch.cat([all_queries, query_indices])
    reference_indices = torch.cat([initial_indices, reference_indices])
    min_distances = initial_distances.scatter_reduce(0, query_indices, pair_distances, "amin")
    # Reduce in int32, because older Apple GPUs cannot reduce int64.
    is_nearest = pair_distances == min_distances[query_indices]
    tied_indices = torch.where(is_nearest, reference_indices, len(references)).int()
    nearest_indices = initial_indices.int().scatter_reduce(0, query_indices, tied_indices, "amin", include_self=False)
    return min_distances, nearest_indices.long()


def _find_unique_rows(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of each unique row's first occurrence, and the index of every row among the unique rows."""
    index_by_bytes: dict[bytes, int] = {}
    inverse = [index_by_bytes.setdefault(point.tobytes(), len(index_by_bytes)) for point in points.cpu().numpy()]
    _, first_occurrences = np.unique(inverse, return_index=True)
    return torch.from_numpy(first_occurrences).to(points.device), torch.tensor(inverse, device=points.device)


def _clamp_distances(distances: Tensor, max_distances: Tensor | None) -> Tensor:
    return distances if max_distances is None else distances.minimum(max_distances)


def _compute_window_maxima(matrix: Tensor, window_size: int) -> tuple[Tensor, Tensor]:
    """Return the first column of each window, and its maximum in each row. The last two windows may overlap."""
    column_count = matrix.shape[1]
    windows = matrix.unfold(1, window_size, 1)
    starts = torch.arange(0, column_count, window_size, device=matrix.device).clamp_(max=column_count - window_size)
    maxima = windows[:, ::window_size].amax(dim=2)
    if column_count % window_size:
        maxima = torch.cat([maxima, windows[:, -1:].amax(dim=2)], dim=1)
    return starts, maxima


def _gather_windows(matrix: Tensor, rows: Tensor, columns: Tensor, window_size: int) -> Tensor:
    """Return `matrix[row, column : column + window_size]` for each pair, copied as contiguous blocks."""
    return matrix.view(-1).unfold(0, window_size, 1).index_select(0, rows * matrix.shape[1] + columns)


def _compute_row_argmax(matrix: Tensor) -> Tensor:
    if matrix.is_cpu:  # NumPy is several times faster than torch here
        return torch.from_numpy(matrix.numpy().argmax(axis=1))
    return matrix.argmax(dim=1)


def _find_at_or_above(matrix: Tensor, thresholds: Tensor) -> tuple[Tensor, ...]:
    """Return the row and column indices at which `matrix >= thresholds`."""
    if matrix.is_cpu:  # NumPy is several times faster than torch here
        flat_indices = np.flatnonzero(matrix.numpy() >= thresholds.numpy())
        return tuple(map(torch.from_numpy, np.divmod(flat_indices, matrix.shape[1])))
    return (matrix >= thresholds).nonzero(as_tuple=True)


def _compute_pair_distances(
    queries: Tensor, query_indices: Tensor, references: Tensor, reference_indices: Tensor
) -> list[Tensor]:
    """Return the exact squared distances of the pairs, in batches."""
    cpu_batch_size = max(_CPU_EXACT_BATCH_ELEMENT_COUNT // queries.shape[1], 1)
    batch_size = cpu_batch_size if queries.is_cpu else _GPU_EXACT_BATCH_SIZE
    batches = zip(query_indices.split(batch_size), reference_indices.split(batch_size), strict=True)
    return [
        _compute_squared_distances(references.index_select(0, reference_batch), queries.index_select(0, query_batch))
        for query_batch, reference_batch in batches
    ]


def _compute_squared_distances(points: Tensor, queries: Tensor) -> Tensor:
    """Return the row-wise squared distances. `mse_loss` subtracts and squares in one pass."""
    return functional.mse_loss(points, queries.expand_as(points), reduction="none").sum(dim=1)
