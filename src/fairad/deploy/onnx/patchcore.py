"""Build the ONNX graph of PatchCore.

Except in a portable file, the map may come from an 8-bit search. Every patch that could determine the image score
gets an exact search.
"""

from collections.abc import Callable

import onnx
from torch import nn

from fairad.deploy.onnx.builder import IS_PORTABLE, Value, build_detector_model
from fairad.deploy.onnx.neighbor_search import MemoryBankSearch
from fairad.deploy.onnx.torch_modules import apply_imagenet_normalization, embed_patches
from fairad_schemas.arrays import Floats

_EXTRA_CANDIDATE_COUNT = 16
"""Extra neighbors to rank by exact distance, because the similarities have rounding errors."""


def build_patchcore_model(
    input_shape: tuple[int, int],
    network: nn.Module,
    memory_bank: Floats,
    neighbor_count: int,
    build_upsampling_matrix: Callable[[int, int], Floats],
) -> onnx.ModelProto:
    """`build_upsampling_matrix(grid_size, image_size)` upsamples and blurs the distance map along one axis."""

    def build_outputs(images: Value) -> tuple[Value, Value]:
        graph = images.graph
        search = MemoryBankSearch(graph, memory_bank)
        embeddings, (row_count, column_count) = embed_patches(
            network, apply_imagenet_normalization(images), input_shape
        )
        patches = search.subtract_mean(embeddings)
        nearest_rows, distances = _search_patches(search, patches, row_count * column_count)
        farthest = graph.ArgMax(distances)
        weight = _compute_reweighting_factor(
            search, patches[farthest], nearest_rows[farthest], min(neighbor_count, search.row_count)
        )
        score = distances[farthest] * weight

        row_weights = build_upsampling_matrix(row_count, input_shape[0])
        column_weights = build_upsampling_matrix(column_count, input_shape[1])
        return score, row_weights @ distances.reshape(row_count, column_count) @ column_weights.T

    return build_detector_model(input_shape, build_outputs)


def _search_patches(search: MemoryBankSearch, patches: Value, patch_count: int) -> tuple[Value, Value]:
    """Return each patch's nearest row and its distance. Both are exact for the patch with the largest distance."""
    if IS_PORTABLE.get() or not search.supports_quantization():
        nearest_rows = search.find_nearest_rows(patches, patch_count, search.compute_similarity)
        return nearest_rows, search.compute_distances(patches, nearest_rows)
    graph = patches.graph
    approximate_rows = search.find_nearest_rows(patches, patch_count, search.compute_quantized_similarity)
    upper_bounds = search.compute_distances(patches, approximate_rows)
    candidate_indices = _select_score_candidates(search, patches, upper_bounds)
    exact_rows, exact_distances = _search_exactly(search, patches[candidate_indices])
    return (
        graph.ScatterElements(approximate_rows, candidate_indices, exact_rows),
        graph.ScatterElements(upper_bounds, candidate_indices, exact_distances),
    )


def _select_score_candidates(search: MemoryBankSearch, patches: Value, upper_bounds: Value) -> Value:
    """Return the indices of the patches whose bound reaches the exact distance of the patch with the largest bound."""
    graph = patches.graph
    top_index = graph.ArgMax(upper_bounds)
    _, top_distance = _search_exactly(search, patches[top_index])
    cutoff = graph.Min(top_distance, upper_bounds[top_index])
    return graph.NonZero(upper_bounds >= cutoff).reshape(-1)


def _search_exactly(search: MemoryBankSearch, queries: Value) -> tuple[Value, Value]:
    """Return each query's nearest row and its distance, without quantization."""
    nearest_rows = search.compute_argmax(search.compute_similarity(queries))
    return nearest_rows, search.compute_distances(queries, nearest_rows)


def _compute_reweighting_factor(
    search: MemoryBankSearch, patch: Value, nearest_row: Value, neighbor_count: int
) -> Value | float:
    """Return PatchCore's score weight, from the patch's distances to the neighbors of its nearest row."""
    if neighbor_count == 1:
        return 1.0
    graph = patch.graph
    nearest_point = search.centered_points[nearest_row]
    candidate_count = min(neighbor_count + _EXTRA_CANDIDATE_COUNT, search.row_count)
    similarities = search.compute_similarity(nearest_point).reshape(-1)
    _, candidate_rows = graph.add_node("TopK", similarities, [candidate_count], output_count=2)
    candidate_distances = search.compute_distances(nearest_point, candidate_rows)
    _, neighbor_indices = graph.add_node("TopK", candidate_distances, [neighbor_count], largest=0, output_count=2)
    patch_distances = search.compute_distances(patch, candidate_rows[neighbor_indices])
    return 1.0 - graph.Softmax(patch_distances, axis=0)[0]
