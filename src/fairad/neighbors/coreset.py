"""Greedy k-center coreset selection with lazy distance updates.

The distance from a point to its nearest center can only decrease, so a stale distance is an upper bound. Each round
updates the highest bounds, and then runs the greedy selection within that pool for as long as its farthest point
exceeds every bound outside the pool.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fairad.neighbors.bounds import select_lower_bound
from fairad.neighbors.search import find_nearest_references
from fairad.runtime.row_file import RowMatrix, gather_rows
from fairad.runtime.tensors import apply_linear
from fairad.runtime.torch_threads import get_parallel_task_count, map_in_torch_threads
from fairad_schemas.arrays import Floats, Ints

_MIN_POOL_SIZE = 512
_POINT_BATCH_SIZE = 2048
_CENTER_BATCH_SIZE = 2048
_FILE_BATCH_FACTOR = 4
"""A point in a file is slow to read, so it is compared with this many times as many centers at once."""
_SCAN_BATCH_SIZE = 2**14
_PATCH_BUFFER_SIZE = 200_000
_SELECTED_SENTINEL = -1.0
"""Replaces the upper bound of a selected point, so that it is not selected again."""

_Priority = tuple[float, int]
"""`(squared distance, −index)`: a farther point has the higher priority, and a lower index breaks ties."""


def select_greedy_coreset(
    points: RowMatrix,
    size: int,
    start_index: int,
    on_progress: Callable[[int], None] | None = None,
    pool_size: int | None = None,
) -> Ints:
    """Return `size` distinct indices: `start_index`, then repeatedly the point farthest from all selected points.

    Ties go to the lowest index.
    """
    if not 1 <= size <= len(points):
        raise ValueError(f"size must be between 1 and the point count {len(points)}, got {size}.")
    batches = (points[start : start + _SCAN_BATCH_SIZE] for start in range(0, len(points), _SCAN_BATCH_SIZE))
    if not all(torch.isfinite(extreme) for batch in batches for extreme in batch.aminmax()):
        raise ValueError("points contains NaN or infinite values.")
    # A round costs O(pool_size²) plus a pass over all bounds, so the pool grows with the root of the point count.
    pool_size = pool_size or max(3 * math.isqrt(len(points)), _MIN_POOL_SIZE)
    selector = _LazyGreedySelector(points, size)
    selector.add_centers([start_index])
    while selector.center_count < size:
        pool, max_outside_priority = selector.build_pool(pool_size)
        selector.add_centers(selector.select_from_pool(pool, max_outside_priority))
        if on_progress:
            on_progress(selector.center_count)
    return selector.center_indices


class MemoryBankBuilder:
    """Buffers patches, and reduces the buffer, including the current bank, to its greedy coreset when it is full.

    If all patches fit in the buffer, the result is the exact greedy coreset.
    """

    def __init__(self, size: int, patch_count: int, projection: Tensor, start_index: int) -> None:
        """Distances are computed after `projection`, of shape `(dimensions, features)`."""
        self._bank_size = min(size, patch_count)
        self._projection = projection
        self._start_index = start_index
        self._capacity = min(patch_count, size + max(_PATCH_BUFFER_SIZE, 4 * size))
        self._patches = projection.new_empty(self._capacity, projection.shape[1])
        self._patch_indices = np.empty(self._capacity, np.int64)
        self._buffered_count = 0
        self._added_count = 0

    def add_patches(self, patches: Tensor) -> None:
        while len(patches):
            if self._buffered_count == self._capacity:
                self._reduce_buffer()
            copy_count = min(len(patches), self._capacity - self._buffered_count)
            destination = slice(self._buffered_count, self._buffered_count + copy_count)
            self._patches[destination] = patches[:copy_count]
            self._patch_indices[destination] = range(self._added_count, self._added_count + copy_count)
            self._buffered_count += copy_count
            self._added_count += copy_count
            patches = patches[copy_count:]

    def build_memory_bank(self) -> tuple[Tensor, Ints]:
        """Return the bank, and the index of each of its patches among all added patches."""
        self._reduce_buffer()
        return self._patches[: self._bank_size].clone(), self._patch_indices[: self._bank_size].copy()

    def _reduce_buffer(self) -> None:
        selected_indices = select_greedy_coreset(
            apply_linear(self._patches[: self._buffered_count], self._projection),
            self._bank_size,
            self._start_index % self._buffered_count,
        )
        self._patches[: self._bank_size] = self._patches[torch.from_numpy(selected_indices).to(self._patches.device)]
        self._patch_indices[: self._bank_size] = self._patch_indices[selected_indices]
        self._buffered_count = self._bank_size


class _LazyGreedySelector:
    def __init__(self, points: RowMatrix, size: int) -> None:
        self.center_indices = np.empty(size, np.int64)
        self.center_count = 0
        self._points = points
        self._batch_factor = 1 if isinstance(points, Tensor) else _FILE_BATCH_FACTOR
        self._lower_bound, self._encoded_points = select_lower_bound(points)
        self._centers = points[:1].new_empty(size, points.shape[1])
        self._encoded_centers = self._encoded_points[torch.arange(size, device=points.device)]
        # For each point: the squared distance to the nearest of the centers that it was compared with, and their count.
        self._upper_bounds = np.full(len(points), np.inf, np.float32)
        self._compared_counts = np.zeros(len(points), np.int64)

    def add_centers(self, indices: list[int]) -> None:
        destination = slice(self.center_count, self.center_count + len(indices))
        index_tensor = torch.tensor(indices, device=self._points.device)
        self.center_indices[destination] = indices
        self._centers[destination] = gather_rows(self._points, index_tensor)
        self._encoded_centers[destination] = self._encoded_points[index_tensor]
        self._upper_bounds[indices] = _SELECTED_SENTINEL
        self.center_count = destination.stop

    def build_pool(self, pool_size: int) -> tuple[Ints, _Priority]:
        """Return the indices with the highest exact distances, and the highest priority among the other points."""
        bounds = self._upper_bounds
        batch_size = 2 * pool_size
        while True:
            # A bound of 0 cannot decrease, so it is never stale.
            is_stale = (self._compared_counts < self.center_count) & (bounds > 0)
            exact_bounds = bounds[~is_stale & (bounds >= 0)]
            cutoff = np.partition(exact_bounds, -pool_size)[-pool_size] if len(exact_bounds) >= pool_size else 0
            stale_indices = np.flatnonzero(is_stale & (bounds >= cutoff))
            if not len(stale_indices):
                break
            if len(stale_indices) > batch_size:
                stale_indices = stale_indices[np.argpartition(bounds[stale_indices], -batch_size)[-batch_size:]]
            self._update_bounds(stale_indices)
            batch_size *= 2

        candidates = np.flatnonzero(bounds >= cutoff)
        pool = np.sort(candidates[np.argsort(-bounds[candidates], kind="stable")[:pool_size]])
        outside_bounds = bounds.copy()
        outside_bounds[pool] = _SELECTED_SENTINEL
        farthest_index = int(outside_bounds.argmax())
        return pool, (float(outside_bounds[farthest_index]), -farthest_index)

    def select_from_pool(self, pool: Ints, max_outside_priority: _Priority) -> list[int]:
        """Select greedily from `pool` until a point outside it could be the farthest."""
        squared_distances = _compute_pairwise_squared_distances(self._points[torch.from_numpy(pool)])
        bounds = self._upper_bounds[pool]
        indices = pool.tolist()
        selected_indices: list[int] = []
        remaining_count = len(self.center_indices) - self.center_count
        for _ in range(min(len(pool), remaining_count)):
            farthest = int(bounds.argmax())
            if (float(bounds[farthest]), -indices[farthest]) < max_outside_priority:
                break
            selected_indices.append(indices[farthest])
            np.minimum(bounds, squared_distances[farthest], out=bounds)
            bounds[farthest] = _SELECTED_SENTINEL
        return selected_indices

    def _update_bounds(self, indices: Ints) -> None:
        indices = indices[np.argsort(self._compared_counts[indices], kind="stable")]
        device = self._points.device
        thread_count = get_parallel_task_count(device)
        batches_per_thread = math.ceil(len(indices) * self._batch_factor / (thread_count * _POINT_BATCH_SIZE))
        batch_count = min(thread_count * batches_per_thread, len(indices))
        list(map_in_torch_threads(self._update_batch, np.array_split(indices, batch_count), device))

    def _update_batch(self, indices: Ints) -> None:
        # Compare with one batch of new centers only: it often lowers a bound enough to make the others unnecessary.
        min_compared_count, max_compared_count = self._compared_counts[indices[[0, -1]]].tolist()
        stop_index = min(max_compared_count + _CENTER_BATCH_SIZE * self._batch_factor, self.center_count)
        new_centers = slice(min_compared_count, stop_index)
        index_tensor = torch.from_numpy(indices).to(self._points.device)
        bounds = torch.from_numpy(self._upper_bounds[indices]).to(self._points.device)
        squared_distances, _ = find_nearest_references(
            self._lower_bound,
            queries=gather_rows(self._points, index_tensor),
            encoded_queries=self._encoded_points[index_tensor],
            references=self._centers[new_centers],
            encoded_references=self._encoded_centers[new_centers],
            max_squared_distances=bounds,
        )
        self._upper_bounds[indices] = torch.minimum(squared_distances, bounds).cpu().numpy()
        self._compared_counts[indices] = new_centers.stop


def _compute_pairwise_squared_distances(points: Tensor) -> Floats:
    """Return a float32 matrix. `points` may be overwritten."""
    # In float64, the cancellation error of the Gram matrix is far below the rounding error of float32.
    points = points.cpu().double()
    points -= points[0].clone()
    centered = points.numpy()
    gram_matrix = torch.from_numpy(centered @ centered.T)  # NumPy computes only half of a symmetric product
    squared_norms = gram_matrix.diagonal().clone()
    return gram_matrix.mul_(-2).add_(squared_norms).add_(squared_norms[:, None]).clamp_(min=0).float().numpy()
