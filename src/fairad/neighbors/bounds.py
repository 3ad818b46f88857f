"""Fast approximations of all pairwise distances, each with a proven error bound.

A lower bound never determines a result. It only prunes the pairs that cannot be nearest, so that the search
computes few exact distances.
"""

import math
import os
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional

from fairad.runtime.row_file import RowMatrix
from fairad.runtime.tensors import apply_linear
from fairad.runtime.torch_threads import map_in_torch_threads

EXACT_DISTANCE_COST = 50
"""One exact distance costs about as much as this many pairs in a float32 matrix product."""

_FLOAT32_EPSILON = 2.0**-23
_ROW_BATCH_SIZE = 2048
_HALF_WITH_MARGIN = 0.5001
"""Halves a squared distance, with a margin for its rounding error."""

_INT8_MAX = 127
_MIN_INT8_FEATURE_COUNT = 32
_INT8_CANDIDATE_COST_FACTOR = 12
"""An int8 product is 4 times as fast as float32, and its rounding admits about 3 times as many candidates."""

_TRIAL_SAMPLE_SIZE = 4096
_TRIAL_QUERY_STRIDE = 32
_PROJECTION_WIDTHS = (32, 48, 64, 96, 128, 192, 256)
_MAX_RELATIVE_PROJECTION_COST = 0.8


@dataclass(frozen=True)
class EncodedPoints:
    """Points in the representation of one `DistanceLowerBound`."""

    codes: Tensor
    half_squared_norms: Tensor
    rounding_errors: Tensor
    projection_errors: Tensor
    """Bounds the displacement of each point by rounding before it was encoded, as in a projection."""

    def __getitem__(self, rows: Tensor | slice) -> Self:
        tensors = vars(self).values()
        if isinstance(rows, slice):
            return type(self)(*(tensor[rows] for tensor in tensors))
        # index_select copies whole rows, whereas advanced indexing copies byte by byte.
        return type(self)(*(tensor.index_select(0, rows) for tensor in tensors))

    def __setitem__(self, rows: slice, points: Self) -> None:
        for destination, source in zip(vars(self).values(), vars(points).values(), strict=True):
            destination[rows] = source


class DistanceLowerBound(Protocol):
    def encode_points(self, points: Tensor) -> EncodedPoints: ...

    def compute_similarity(self, queries: EncodedPoints, references: EncodedPoints) -> Tensor:
        """Return q·r − |r|²/2 for every pair. It is larger for nearer references."""

    def compute_min_similarity(self, queries: EncodedPoints, references: EncodedPoints, distances: Tensor) -> Tensor:
        """Return, for each query, a lower bound on the similarity of every reference within its distance."""


class Float32LowerBound:
    """A float32 matrix product of centered points. Rounding is its only error."""

    def __init__(self, points: Tensor) -> None:
        self._mean = points.mean(dim=0)

    def encode_points(self, points: Tensor) -> EncodedPoints:
        codes = points.new_empty(len(points), points.shape[1] + 1)
        centered = torch.sub(points, self._mean, out=codes[:, :-1])
        squared_norms = torch.linalg.vector_norm(centered, dim=1).square_()
        codes[:, -1] = squared_norms / 2  # the product subtracts this column, which saves a pass over the matrix
        rounding_errors = squared_norms * 2 * (codes.shape[1] + 8) * _FLOAT32_EPSILON
        return EncodedPoints(codes, squared_norms / 2, rounding_errors, torch.zeros_like(squared_norms))

    def compute_similarity(self, queries: EncodedPoints, references: EncodedPoints) -> Tensor:
        return apply_linear(functional.pad(queries.codes[:, :-1], (0, 1), value=-1), references.codes)

    def compute_min_similarity(self, queries: EncodedPoints, references: EncodedPoints, distances: Tensor) -> Tensor:
        min_similarity = queries.half_squared_norms - queries.rounding_errors - references.rounding_errors.max()
        return min_similarity.addcmul_(distances, distances, value=-_HALF_WITH_MARGIN)


class Int8LowerBound:
    """An int8 matrix product, which is several times faster on CPUs with VNNI instructions.

    Quantization moves each point by a known distance. By the triangle inequality, the distance between two points
    changes by at most the sum of their displacements.
    """

    def __init__(self, points: Tensor) -> None:
        self._mean = points.mean(dim=0)
        max_deviation = torch.maximum(points.amax(dim=0) - self._mean, self._mean - points.amin(dim=0)).max()
        self._quantization_step = float(max_deviation) / _INT8_MAX or 1.0

    @staticmethod
    def is_supported(points: RowMatrix) -> bool:
        is_enabled = torch.cpu._is_vnni_supported() and not os.environ.get("FAIRAD_NO_INT8")
        return points.device.type == "cpu" and points.shape[1] >= _MIN_INT8_FEATURE_COUNT and is_enabled

    def encode_points(self, points: Tensor) -> EncodedPoints:
        codes = torch.empty_like(points, dtype=torch.int8)
        half_squared_norms = points.new_empty(len(points), dtype=torch.int32)
        rounding_errors = points.new_empty(len(points))

        def encode_batch(start: int) -> None:
            rows = slice(start, start + _ROW_BATCH_SIZE)
            scaled = (points[rows] - self._mean).div_(self._quantization_step)
            rounded = scaled.round().clamp_(-_INT8_MAX, _INT8_MAX)
            codes[rows] = rounded
            rounding_errors[rows] = torch.linalg.vector_norm(scaled.sub_(rounded), dim=1)
            half_squared_norms[rows] = rounded.square_().sum(dim=1) / 2

        list(map_in_torch_threads(encode_batch, range(0, len(points), _ROW_BATCH_SIZE), points.device))
        return EncodedPoints(codes, half_squared_norms, rounding_errors, torch.zeros_like(rounding_errors))

    def compute_similarity(self, queries: EncodedPoints, references: EncodedPoints) -> Tensor:
        return torch._int_mm(queries.codes, references.codes.T).sub_(references.half_squared_norms)

    def compute_min_similarity(self, queries: EncodedPoints, references: EncodedPoints, distances: Tensor) -> Tensor:
        radii = queries.rounding_errors + references.rounding_errors.max()
        radii.add_(distances, alpha=1 / self._quantization_step)
        # The two margins cover float32 rounding in this bound and the truncation of odd halved norms.
        min_similarity = (queries.half_squared_norms * (1 - 1e-6)).sub_(4)
        min_similarity.addcmul_(radii, radii, value=-_HALF_WITH_MARGIN)
        return min_similarity.clamp_(min=-(2.0**30)).to(torch.int32)


class PcaProjection:
    """Maps a point to its leading principal components and the norm of the residual.

    The map never increases a distance, and the patches of one category lie near a low-dimensional subspace.
    """

    def __init__(self, mean: Tensor, basis: Tensor) -> None:
        """`basis` has orthonormal rows."""
        self.mean = mean
        self.basis = basis.contiguous()
        self._transposed_basis = basis.T.contiguous()
        component_count, feature_count = basis.shape
        # Relative to the norm of a point.
        self.relative_rounding_error = (2 * math.sqrt(component_count) + 2) * feature_count * _FLOAT32_EPSILON

    def __call__(self, points: RowMatrix) -> Tensor:
        projected = self.mean.new_empty(len(points), len(self.basis) + 1)

        def project_rows(start: int) -> None:
            rows = slice(start, start + _ROW_BATCH_SIZE)
            projected[rows] = self._project_batch(points[rows])

        list(map_in_torch_threads(project_rows, range(0, len(points), _ROW_BATCH_SIZE), points.device))
        return projected

    def _project_batch(self, points: Tensor) -> Tensor:
        centered = points - self.mean
        components = apply_linear(centered, self.basis)
        residuals = centered.sub_(apply_linear(components, self._transposed_basis))
        return torch.cat([components, torch.linalg.vector_norm(residuals, dim=1, keepdim=True)], dim=1)


class ProjectedLowerBound:
    """Applies another lower bound to projected points."""

    def __init__(self, projection: PcaProjection, inner_bound: DistanceLowerBound) -> None:
        self._projection = projection
        self._inner_bound = inner_bound

    def encode_points(self, points: Tensor) -> EncodedPoints:
        return self.encode_projected(self._projection(points))

    def encode_projected(self, projected: Tensor) -> EncodedPoints:
        projection_errors = self._projection.relative_rounding_error * torch.linalg.vector_norm(projected, dim=1)
        return replace(self._inner_bound.encode_points(projected), projection_errors=projection_errors)

    def compute_similarity(self, queries: EncodedPoints, references: EncodedPoints) -> Tensor:
        return self._inner_bound.compute_similarity(queries, references)

    def compute_min_similarity(self, queries: EncodedPoints, references: EncodedPoints, distances: Tensor) -> Tensor:
        # The norm of a reference, and thus its error, is bounded by the norm of the query plus their distance.
        radii = torch.add(2 * queries.projection_errors, distances, alpha=1 + self._projection.relative_rounding_error)
        return self._inner_bound.compute_min_similarity(queries, references, radii)


def compute_principal_axes(centered_points: Tensor) -> Tensor:
    """Return the axes as rows, by decreasing variance. They are float64 on the CPU, since MPS has no float64."""
    transposed = centered_points.T.contiguous()
    eigenvectors: Tensor = torch.linalg.eigh(apply_linear(transposed, transposed).cpu().double()).eigenvectors
    return eigenvectors.flip(1).T


def select_lower_bound(points: RowMatrix) -> tuple[DistanceLowerBound, EncodedPoints]:
    """Return the lower bound with the lowest estimated search cost, and `points` encoded by it."""
    uses_int8 = Int8LowerBound.is_supported(points)
    bound_class = Int8LowerBound if uses_int8 else Float32LowerBound
    if points.device.type == "cpu" and len(points) >= 2 * _TRIAL_SAMPLE_SIZE:
        sample = points[:: len(points) // _TRIAL_SAMPLE_SIZE]
        projection = _select_projection(sample, _INT8_CANDIDATE_COST_FACTOR if uses_int8 else 1)
        if projection is not None:
            projected = projection(points)
            projected_bound = ProjectedLowerBound(projection, bound_class(projected))
            return projected_bound, projected_bound.encode_projected(projected)
    loaded_points = points[:]
    lower_bound = bound_class(loaded_points)
    return lower_bound, lower_bound.encode_points(loaded_points)


def _select_projection(sample: Tensor, candidate_cost_factor: float) -> PcaProjection | None:
    """Return the projection with the lowest cost in a trial search of `sample`, or None if none lowers the cost."""
    mean = sample.mean(dim=0)
    feature_count = sample.shape[1]
    centered = sample - mean
    principal_axes = compute_principal_axes(centered)
    components = apply_linear(centered, principal_axes.float())
    is_query = torch.arange(len(sample)) % _TRIAL_QUERY_STRIDE == 0
    nearest_distances = torch.cdist(components[is_query], components[~is_query]).amin(dim=1, keepdim=True)

    component_count = 0
    min_cost = _MAX_RELATIVE_PROJECTION_COST * feature_count
    for width in _PROJECTION_WIDTHS:
        if width >= min_cost:
            break
        residual_norms = torch.linalg.vector_norm(components[:, width - 1 :], dim=1, keepdim=True)
        projected = torch.cat([components[:, : width - 1], residual_norms], dim=1)
        is_candidate = torch.cdist(projected[is_query], projected[~is_query]) < nearest_distances
        candidate_fraction = (int(is_candidate.count_nonzero()) - len(is_candidate)) / is_candidate.numel()
        cost = width + candidate_fraction * EXACT_DISTANCE_COST * candidate_cost_factor * feature_count
        if cost < min_cost:
            component_count = width - 1
            min_cost = cost
    if not component_count:
        return None

    # A random rotation equalizes the ranges of the components, which reduces the int8 quantization error.
    gaussian_matrix = torch.randn(component_count, component_count, generator=torch.Generator().manual_seed(0))
    rotation = torch.linalg.qr(gaussian_matrix.double()).Q
    return PcaProjection(mean, (rotation @ principal_axes[:component_count]).float())
