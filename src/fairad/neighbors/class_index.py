"""Leave-one-class-out nearest neighbors for all classes, from a single pass over the distances.

Among the 2k nearest neighbors of a point, only the majority class can have more than k. Two lists therefore suffice
for every held-out class: the 2k nearest of all classes, and the k nearest outside the majority class.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fairad.neighbors.bounds import Int8LowerBound
from fairad.runtime import progress
from fairad_schemas.arrays import Array, Floats, Ints

_PAIR_BATCH_SIZE = 2**22
_MIN_QUERY_BATCH_SIZE = 128
_NORM_BATCH_SIZE = 4096
_MAX_BLOCK_SIZE = 64
_MAX_INT8_FEATURE_COUNT = 2**14  # with more features, the sums could overflow int32
_INT32_INFINITY = 2**30
_RELATIVE_ZERO_TOLERANCE = 1e-13


@dataclass(frozen=True)
class Neighbors:
    """Arrays of shape `(queries, k)`, nearest first. With too few references, the last distances are infinite."""

    distances: Floats
    indices: Ints


@dataclass(frozen=True)
class LeaveOneClassOutNeighbors:
    all_neighbors: Neighbors
    majority_classes: Ints
    non_majority_neighbors: Neighbors
    reference_classes: Ints

    def exclude_class(self, held_out_class: int, queries: Ints | slice = slice(None)) -> Neighbors:
        """Return the k nearest neighbors of `queries` outside `held_out_class`."""
        non_majority = self.non_majority_neighbors
        neighbor_count = non_majority.indices.shape[1]
        indices = self.all_neighbors.indices[queries]
        is_majority = (self.majority_classes[queries] == held_out_class)[:, None]
        is_held_out = self.reference_classes[indices] == held_out_class
        distances = np.where(is_held_out, np.inf, self.all_neighbors.distances[queries])
        columns = np.argsort(np.isinf(distances), axis=1, kind="stable")[:, :neighbor_count]
        return Neighbors(
            np.where(is_majority, non_majority.distances[queries], np.take_along_axis(distances, columns, 1)),
            np.where(is_majority, non_majority.indices[queries], np.take_along_axis(indices, columns, 1)),
        )


class ClassNeighborIndex:
    """Stores the references in blocks of columns of one class each, so that a block can be pruned by its minimum.

    Squared distances between uint8 points are exact integers. All others are computed in float64.
    """

    def __init__(self, points: Array, classes: Ints, device: torch.device) -> None:
        self._points = points
        self._classes = classes
        self._device = torch.device("cpu") if device.type == "mps" else device  # MPS has no float64
        self._uses_int8 = (
            points.dtype == np.uint8
            and points.shape[1] <= _MAX_INT8_FEATURE_COUNT
            and Int8LowerBound.is_supported(torch.empty(0, points.shape[1], device=self._device))
        )
        self._mean = 0 if self._uses_int8 else points.mean(axis=0, dtype=np.float64)
        self._infinity = _INT32_INFINITY if self._uses_int8 else math.inf
        # A power of 2 that grows with the square root of the point count.
        self._block_size = int(np.clip(2 ** round(math.log2(len(points) / 50) / 2), 1, _MAX_BLOCK_SIZE))

        # Each class is padded to whole blocks, with the row index -1.
        class_rows = [np.flatnonzero(classes == label) for label in np.unique(classes)]
        row_by_column = np.concatenate(
            [np.pad(rows, (0, -len(rows) % self._block_size), constant_values=-1) for rows in class_rows]
        )
        block_classes = classes[row_by_column[:: self._block_size]]
        self._row_by_column = self._to_tensor(row_by_column)
        self._column_by_row = self._to_tensor(np.argsort(row_by_column)[-len(points) :])
        self._class_by_column = self._to_tensor(block_classes.repeat(self._block_size))

        self._codes = self._encode_points(points[row_by_column])
        code_batches = self._codes.split(_NORM_BATCH_SIZE)
        self._squared_norms = torch.cat([self._compute_squared_norms(batch) for batch in code_batches])
        is_padding = self._row_by_column < 0
        self._squared_norms[is_padding] = self._infinity
        self._codes[is_padding] = 0

    def find_neighbors(
        self, queries: Array | None, neighbor_count: int, groups: Ints | None = None
    ) -> LeaveOneClassOutNeighbors:
        """If `queries` is None, query the references, and exclude each one's own row and group from its neighbors."""
        points = self._points if queries is None else queries
        membership = _build_membership_matrix(np.arange(len(points)) if groups is None else groups)
        batch_size = max(_PAIR_BATCH_SIZE // len(self._codes), _MIN_QUERY_BATCH_SIZE)
        starts = range(0, len(points), batch_size)
        batch_results = []
        for start in progress.track_progress(starts, "Finding neighbors", len(starts)):
            batch = slice(start, start + batch_size)
            codes = self._encode_points(points[batch])
            partial_distances = self._compute_partial_distances(codes)
            if queries is None:
                query_indices, member_rows = map(self._to_tensor, _find_same_group_pairs(membership, batch))
                partial_distances[query_indices, self._column_by_row[member_rows]] = self._infinity
            query_squared_norms = self._compute_squared_norms(codes)[:, None]
            batch_results.append(self._select_neighbor_lists(partial_distances, query_squared_norms, neighbor_count))

        distances, indices, non_majority_distances, non_majority_indices, majority_classes = (
            torch.cat(tensors).cpu().numpy() for tensors in zip(*batch_results, strict=True)
        )
        return LeaveOneClassOutNeighbors(
            all_neighbors=Neighbors(distances, indices),
            majority_classes=majority_classes,
            non_majority_neighbors=Neighbors(non_majority_distances, non_majority_indices),
            reference_classes=self._classes,
        )

    def _to_tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _encode_points(self, points: Array) -> Tensor:
        # Flipping the top bit of a uint8 and viewing it as int8 subtracts 128.
        codes = (points ^ 128).view(np.int8) if self._uses_int8 else points - self._mean
        return self._to_tensor(np.ascontiguousarray(codes))

    def _compute_squared_norms(self, codes: Tensor) -> Tensor:
        widened = codes.int() if self._uses_int8 else codes
        return widened.square().sum(dim=1, dtype=widened.dtype)

    def _compute_partial_distances(self, query_codes: Tensor) -> Tensor:
        """Return |r|² − 2q·r for every pair: the squared distance minus the squared norm of the query."""
        if self._uses_int8:
            products = torch._int_mm(query_codes, self._codes.T)
            return torch.add(self._squared_norms, products, alpha=-2, out=products)
        return torch.addmm(self._squared_norms, query_codes, self._codes.T, alpha=-2)

    def _select_neighbor_lists(
        self, partial_distances: Tensor, query_squared_norms: Tensor, neighbor_count: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Return distances and rows of the 2k nearest and of the k nearest non-majority, and the majority class."""
        blocks = partial_distances.view(len(partial_distances), -1, self._block_size)
        block_minima = blocks.amin(dim=2)
        distances, columns = self._select_nearest(blocks, block_minima, query_squared_norms, 2 * neighbor_count)
        majority_classes = self._class_by_column[columns].mode(dim=1).values
        is_majority_block = self._class_by_column[:: self._block_size] == majority_classes[:, None]
        block_minima.masked_fill_(is_majority_block, self._infinity)
        non_majority_distances, non_majority_columns = self._select_nearest(
            blocks, block_minima, query_squared_norms, neighbor_count
        )
        rows = self._row_by_column[columns]
        non_majority_rows = self._row_by_column[non_majority_columns]
        return distances, rows, non_majority_distances, non_majority_rows, majority_classes

    def _select_nearest(
        self, blocks: Tensor, block_minima: Tensor, query_squared_norms: Tensor, neighbor_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return the distances and columns of the nearest references, from the blocks with the lowest minima."""
        block_size = self._block_size
        block_count = min(neighbor_count, block_minima.shape[1])
        lower_bounds, block_indices = block_minima.topk(block_count, largest=False, sorted=False)
        query_indices = torch.arange(len(blocks), device=self._device)[:, None]
        # Clamping excludes the columns of a block whose minimum was set to infinity.
        candidates = blocks[query_indices, block_indices].clamp_(min=lower_bounds[..., None]).flatten(1)
        padding_size = max(neighbor_count - candidates.shape[1], 0)
        candidates = torch.nn.functional.pad(candidates, (0, padding_size), value=self._infinity)
        partial_distances, positions = candidates.topk(neighbor_count, largest=False)
        positions.clamp_(max=block_count * block_size - 1)
        columns = block_indices.gather(1, positions // block_size) * block_size + positions % block_size

        squared_distances = partial_distances.double() + query_squared_norms
        squared_distances.masked_fill_(partial_distances >= self._infinity, math.inf)
        # The distance to a duplicate is 0, not a rounding error.
        squared_distances.masked_fill_(squared_distances < _RELATIVE_ZERO_TOLERANCE * query_squared_norms, 0)
        return squared_distances.sqrt_(), columns


def _build_membership_matrix(groups: Ints) -> sparse.csr_array:
    """Return the one-hot matrix of shape `(points, groups)`."""
    return sparse.csr_array((np.ones(len(groups)), (np.arange(len(groups)), groups)))


def _find_same_group_pairs(membership: sparse.csr_array, batch: slice) -> list[Ints]:
    """Return the index in `batch` and the reference row of every pair within one group."""
    return [indices.astype(np.int64) for indices in (membership[batch] @ membership.T).nonzero()]
