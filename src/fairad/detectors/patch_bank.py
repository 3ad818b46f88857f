"""A memory bank of patch embeddings, with the scale that makes its distances comparable with another bank's."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fairad.neighbors.bounds import PcaProjection, compute_principal_axes
from fairad.neighbors.search import NearestNeighborIndex
from fairad.runtime.tensors import apply_linear
from fairad_schemas.arrays import Ints

_DISTANCE_BATCH_SIZE = 1024
_MIN_RELATIVE_SCALE = 1e-3
"""Relative to the mean norm of a patch. Identical fit images would otherwise give a distance scale of 0."""


@dataclass(frozen=True)
class PatchBank:
    points: Tensor
    """The patches, after the projection if there is one."""
    projection: PcaProjection | None
    distance_scale: float

    @classmethod
    def from_patches(cls, patches: Tensor, image_indices: Ints, dimensions: int) -> Self:
        """`image_indices` is the source image of each patch. With `dimensions=0` the patches are not projected."""
        min_scale = _MIN_RELATIVE_SCALE * float(patches.norm(dim=1).mean())
        projection = None
        if dimensions:
            mean = patches.mean(dim=0)
            basis = compute_principal_axes(patches - mean)[: dimensions - 1]
            projection = PcaProjection(mean, basis.float().to(patches.device))
            patches = projection(patches)
        return cls(patches, projection, max(_compute_distance_scale(patches, image_indices), min_scale))

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], name: str, distance_scale: float) -> Self:
        has_projection = f"{name}.basis" in state
        projection = PcaProjection(state[f"{name}.mean"], state[f"{name}.basis"]) if has_projection else None
        return cls(state[name], projection, distance_scale)

    def to_state(self, name: str) -> dict[str, Tensor]:
        state = {name: self.points}
        if self.projection:
            state |= {f"{name}.mean": self.projection.mean, f"{name}.basis": self.projection.basis}
        return state

    def compute_scaled_distances(self, patches: Tensor) -> Tensor:
        distances, _ = self._index.find_nearest(self.projection(patches) if self.projection else patches)
        return distances.cpu() / self.distance_scale

    @cached_property
    def _index(self) -> NearestNeighborIndex:
        return NearestNeighborIndex(self.points)


def _compute_distance_scale(points: Tensor, image_indices: Ints) -> float:
    """Return the median leave-one-image-out maximum distance.

    The coreset contains each image's most atypical patches, so their distances to the rows of other images give the
    maximum of that image's map.
    """
    if image_indices.min() == image_indices.max():  # with a single image, leave one patch out instead
        image_indices = np.arange(len(points))
    row_images = torch.from_numpy(image_indices).to(points.device)
    centered = points - points.mean(dim=0)
    half_squared_norms = centered.square().sum(dim=1) / 2
    max_similarities = []
    batches = zip(centered.split(_DISTANCE_BATCH_SIZE), row_images.split(_DISTANCE_BATCH_SIZE), strict=True)
    for patches, patch_images in batches:
        similarities = apply_linear(patches, centered, -half_squared_norms)
        max_similarities.append(similarities.masked_fill_(patch_images[:, None] == row_images, -torch.inf).amax(dim=1))
    distances = (2 * (half_squared_norms - torch.cat(max_similarities))).clamp(min=0).sqrt().nan_to_num(posinf=0)
    max_distances = np.zeros(image_indices.max() + 1)
    np.maximum.at(max_distances, image_indices, distances.cpu().numpy())
    return float(np.median(max_distances[np.unique(image_indices)]))
