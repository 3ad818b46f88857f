"""The k-NN, LOF and Isolation Forest scorers. A higher score is always more anomalous."""

from functools import cached_property

import numpy as np
import torch
from sklearn.ensemble import IsolationForest

from fairad.neighbors.class_index import ClassNeighborIndex, LeaveOneClassOutNeighbors
from fairad.studies.class_split.design import exclude_class
from fairad_schemas.arrays import Array, Ints
from fairad_schemas.protocols import ClassSplitProtocol

ScoreColumns = dict[str, Array]
"""`score`, and the columns of `class_scores` from which it was computed."""

_LOF_EPSILON = 1e-10  # scikit-learn's guard against a reachability distance of zero


class BuiltinScorers:
    """Scores the test samples. All rounds share one neighbor search, from which each excludes its held-out class."""

    def __init__(
        self,
        features: Array,
        class_ids: Ints,
        train_indices: Ints,
        test_indices: Ints,
        protocol: ClassSplitProtocol,
        device: torch.device,
    ) -> None:
        self._features = features
        self._class_ids = class_ids
        self._train_indices = train_indices
        self._test_indices = test_indices
        self._protocol = protocol
        self._device = device

    def score_knn(self, held_out_class: int, seed: int) -> ScoreColumns:
        neighbors = self._test_neighbors.exclude_class(held_out_class)
        distances = neighbors.distances[:, : self._protocol.k]
        return {
            "score": distances.mean(axis=1),
            "basis": distances[:, 0],
            "nearest": self._train_indices[neighbors.indices[:, 0]],
        }

    def score_lof(self, held_out_class: int, seed: int) -> ScoreColumns:
        """Compute the local outlier factor (Breunig et al., 2000)."""
        neighbor_count = self._protocol.lof_neighbours
        train_neighbors = self._train_neighbors.exclude_class(held_out_class)
        test_neighbors = self._test_neighbors.exclude_class(held_out_class)
        k_distances = train_neighbors.distances[:, -1]

        def compute_mean_reachability(distances: Array, indices: Ints) -> Array:
            return np.asarray(np.maximum(distances, k_distances[indices]).mean(axis=1) + _LOF_EPSILON)

        neighbor_indices = test_neighbors.indices[:, :neighbor_count]
        train_densities = 1 / compute_mean_reachability(train_neighbors.distances, train_neighbors.indices)
        neighbor_density = train_densities[neighbor_indices].mean(axis=1)
        reachability = compute_mean_reachability(test_neighbors.distances[:, :neighbor_count], neighbor_indices)
        return {
            "score": reachability * neighbor_density,
            "basis": reachability,
            "density": neighbor_density,
            "nearest": self._train_indices[neighbor_indices[:, 0]],
        }

    def score_iforest(self, held_out_class: int, seed: int) -> ScoreColumns:
        normal_indices = exclude_class(self._train_indices, self._class_ids, held_out_class)
        forest = IsolationForest(random_state=seed, n_jobs=-1).fit(self._features[normal_indices])
        scores = -forest.score_samples(self._features[self._test_indices])  # scikit-learn negates the paper's score
        return {"score": scores, "basis": -np.log2(scores)}

    @cached_property
    def _index(self) -> ClassNeighborIndex:
        indices = self._train_indices
        return ClassNeighborIndex(self._features[indices], self._class_ids[indices], self._device)

    @cached_property
    def _test_neighbors(self) -> LeaveOneClassOutNeighbors:
        neighbor_count = max(self._protocol.k, self._protocol.lof_neighbours)
        return self._index.find_neighbors(self._features[self._test_indices], neighbor_count)

    @cached_property
    def _train_neighbors(self) -> LeaveOneClassOutNeighbors:
        return self._index.find_neighbors(None, self._protocol.lof_neighbours)
