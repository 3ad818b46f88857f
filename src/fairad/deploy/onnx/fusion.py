"""Build the ONNX graph of the `fusion` detector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx
from torch import nn

from fairad.data.resize import build_resize_matrix
from fairad.deploy.onnx.builder import Value, build_detector_model
from fairad.deploy.onnx.neighbor_search import MemoryBankSearch
from fairad.deploy.onnx.torch_modules import apply_imagenet_normalization, embed_patches
from fairad.detectors.anomaly_maps import blur_maps, compute_top_k
from fairad.detectors.patch_bank import PatchBank
from fairad.neighbors.bounds import PcaProjection
from fairad_schemas.settings import FusionSettings


@dataclass(frozen=True)
class FusionBranch:
    """A backbone with the input shape that it requires, and its memory bank."""

    network: nn.Module
    input_shape: tuple[int, int]
    bank: PatchBank


def build_fusion_model(
    input_shape: tuple[int, int], branches: Sequence[FusionBranch], settings: FusionSettings
) -> onnx.ModelProto:
    """Average the distance maps of a fine and a coarse branch, and blur them. The score is a top-k mean."""
    fine_branch, coarse_branch = branches

    def build_outputs(images: Value) -> tuple[Value, Value]:
        graph = images.graph
        pixels = apply_imagenet_normalization(images)
        fine_map, grid_shape = _build_distance_map(fine_branch, pixels, input_shape)
        coarse_map, _ = _build_distance_map(coarse_branch, pixels, input_shape)
        mean_map = (fine_map + graph.resize_bilinear(coarse_map, grid_shape)) / 2.0

        top_count = compute_top_k(math.prod(grid_shape), settings.top_fraction)
        score = blur_maps(mean_map, grid_shape, settings.score_sigma).reduce_top_mean(top_count)
        return score, blur_maps(mean_map, grid_shape, settings.map_sigma)

    return build_detector_model(input_shape, build_outputs)


def _build_distance_map(
    branch: FusionBranch, pixels: Value, input_shape: tuple[int, int]
) -> tuple[Value, tuple[int, int]]:
    """Return each patch's scaled distance to the memory bank, and the shape of the patch grid."""
    if branch.input_shape != input_shape:
        row_weights = build_resize_matrix(input_shape[0], branch.input_shape[0]).toarray()
        column_weights = build_resize_matrix(input_shape[1], branch.input_shape[1]).toarray()
        pixels = row_weights @ pixels @ column_weights.T
    embeddings, grid_shape = embed_patches(branch.network, pixels, branch.input_shape)
    if branch.bank.projection:
        embeddings = _project_embeddings(embeddings, branch.bank.projection)
    search = MemoryBankSearch(pixels.graph, branch.bank.points.numpy())
    queries = search.subtract_mean(embeddings)
    nearest_rows = search.find_nearest_rows(queries, grid_shape[0] * grid_shape[1], search.compute_similarity)
    distances = search.compute_distances(queries, nearest_rows)
    return distances.reshape(*grid_shape) / branch.bank.distance_scale, grid_shape


def _project_embeddings(embeddings: Value, projection: PcaProjection) -> Value:
    basis = projection.basis.numpy()
    centered = embeddings - projection.mean.numpy()
    components = centered @ basis.T
    residual_norms = (centered - components @ basis).reduce("L2", 1)
    return embeddings.graph.Concat(components, residual_norms.reshape(-1, 1), axis=1)
