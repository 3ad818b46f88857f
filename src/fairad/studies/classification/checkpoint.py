"""The stored form of the deployed classifier: a linear head for each target, and a retrieval index.

The tensor keys are `FIELD:TARGET` for a head and `FIELD:` for the index, so the field names are stored data.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file, save_file
from sklearn.preprocessing import StandardScaler

from fairad.neighbors.cosine import find_cosine_neighbors
from fairad_schemas.arrays import Array, Floats, Ints

CLASSIFIER_FILENAME = "classifier.safetensors"

_RETRIEVAL_INDEX_NAME = ""


@dataclass(frozen=True)
class LinearHead:
    """A logistic regression, with the standardization of its input folded into the weights."""

    weights: Floats
    biases: Floats

    def compute_logits(self, embeddings: Floats) -> Floats:
        return embeddings.astype(np.float64) @ self.weights.T + self.biases


@dataclass(frozen=True)
class RetrievalIndex:
    """The embeddings of the reference records, and the training statistics that standardize them."""

    rows: Ints
    """The index of each reference among the run's records, exact duplicates excluded."""
    embeddings: Floats
    mean: Floats
    scale: Floats

    @classmethod
    def from_embeddings(
        cls, embeddings: Floats, reference_indices: Sequence[int], train_indices: Sequence[int]
    ) -> Self:
        scaler = StandardScaler().fit(embeddings[train_indices].astype(np.float64))
        return cls(np.array(reference_indices), embeddings[reference_indices], scaler.mean_, scaler.scale_)

    def find_nearest(self, queries: Floats, neighbor_count: int) -> tuple[Floats, Ints]:
        """Return the cosine similarities of each query's nearest references, and their indices into `rows`."""
        return find_cosine_neighbors(
            [self._standardize_embeddings(queries)], self._standardize_embeddings(self.embeddings), neighbor_count
        )

    def _standardize_embeddings(self, embeddings: Floats) -> Floats:
        return (embeddings - self.mean) / self.scale


@dataclass(frozen=True)
class ClassifierCheckpoint:
    heads: dict[str, LinearHead]
    """By target name."""
    retrieval_index: RetrievalIndex

    def save(self, directory: Path) -> None:
        components: dict[str, LinearHead | RetrievalIndex] = {_RETRIEVAL_INDEX_NAME: self.retrieval_index, **self.heads}
        tensors = {
            f"{field_name}:{component_name}": np.ascontiguousarray(array)
            for component_name, component in components.items()
            for field_name, array in vars(component).items()
        }
        save_file(tensors, directory / CLASSIFIER_FILENAME)

    @classmethod
    def load(cls, directory: Path) -> Self:
        fields_by_component: dict[str, dict[str, Array]] = {}
        for key, array in load_file(directory / CLASSIFIER_FILENAME).items():
            field_name, _, component_name = key.partition(":")
            fields_by_component.setdefault(component_name, {})[field_name] = array
        retrieval_index = RetrievalIndex(**fields_by_component.pop(_RETRIEVAL_INDEX_NAME))
        heads = {target: LinearHead(**fields) for target, fields in fields_by_component.items()}
        return cls(heads, retrieval_index)
