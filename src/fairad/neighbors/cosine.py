"""Nearest neighbors by cosine similarity, for sets that are small enough not to need torch."""

from collections.abc import Sequence

import numpy as np

from fairad_schemas.arrays import Floats, Ints

_QUERY_BATCH_SIZE = 512


def find_cosine_neighbors(
    views: Sequence[Floats], references: Floats, neighbor_count: int, exclude_self: bool = False
) -> tuple[Floats, Ints]:
    """Return the similarities and indices of each query's nearest references, in descending order of similarity.

    Each view has one row for each query. The similarity of a query is the maximum over its views.
    """
    references = _normalize_rows(references)
    available_count = len(references) - 1 if exclude_self else len(references)
    neighbor_count = min(neighbor_count, available_count)
    similarity_batches = []
    index_batches = []
    for start in range(0, len(views[0]), _QUERY_BATCH_SIZE):
        view_similarities = [_normalize_rows(view[start : start + _QUERY_BATCH_SIZE]) @ references.T for view in views]
        similarities = np.maximum.reduce(view_similarities)
        if exclude_self:
            np.fill_diagonal(similarities[:, start:], -np.inf)
        # The copy releases the full argsort result.
        indices = np.argsort(-similarities, axis=1, kind="stable")[:, :neighbor_count].copy()
        similarity_batches.append(np.take_along_axis(similarities, indices, axis=1))
        index_batches.append(indices)
    return np.concatenate(similarity_batches), np.concatenate(index_batches)


def _normalize_rows(vectors: Floats) -> Floats:
    """Like scikit-learn's `normalize`, whose import takes a second. A row of zeros stays one."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    return np.asarray(vectors / np.where(norms < 10 * np.finfo(norms.dtype).eps, 1, norms))
