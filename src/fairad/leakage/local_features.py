"""Near-duplicate verification: align two images on their keypoints, then correlate their blob responses."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from fairad.data.images import convert_to_uint8
from fairad.leakage.image_filters import compute_blob_response, normalize_contrast
from fairad.leakage.keypoints import MIRROR_PERMUTATION, Keypoints, detect_keypoints
from fairad_schemas.arrays import Array, Floats

_WORKING_IMAGE_SIZE = 384
"""Images are resized to the area of a square with this side."""
_MIN_IMAGE_SIDE = 8

_MIN_INLIER_COUNT = 5
_MIN_FULL_AFFINE_INLIER_COUNT = 15
"""From this count, anisotropic scaling and shear are estimated too."""
_MAX_SCALE = 2
_MAX_APPROXIMATION_SCALE = 1.25

_MIN_OVERLAP_FRACTION = 0.35
_MIN_SURFACE_FRACTION = 0.2
_OVERLAP_EROSION_SIZE = 9
_EDGE_MEDIAN_SIZE = 11
_EDGE_THRESHOLD = 80
_LOCAL_RANGE_SIZE = 15


@dataclass(frozen=True)
class LocalFeatures:
    grayscale: Array
    keypoints: Keypoints
    quantized_blob_response: Array
    """Scaled to the range of int8."""

    @property
    def edge_mask(self) -> Array:
        return np.unpackbits(self._packed_edge_mask, axis=1, count=self.grayscale.shape[1])

    @cached_property
    def _packed_edge_mask(self) -> Array:
        """Only an image in a pair that passes the prefilter needs it."""
        return np.packbits(_compute_edge_mask(self.grayscale), axis=1)


def extract_local_features(pixels: Array) -> LocalFeatures:
    grayscale = cv2.cvtColor(np.ascontiguousarray(convert_to_uint8(pixels)), cv2.COLOR_RGB2GRAY)
    scale = _WORKING_IMAGE_SIZE / np.sqrt(grayscale.size)
    size = tuple(max(round(side * scale), _MIN_IMAGE_SIDE) for side in grayscale.shape[::-1])
    grayscale = cv2.resize(grayscale, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    normalized = normalize_contrast(grayscale)
    blob_response = compute_blob_response(normalized)
    max_response = np.abs(blob_response).max() or 1
    quantized_response = np.rint(blob_response * (127 / max_response)).astype(np.int8)
    return LocalFeatures(grayscale, detect_keypoints(grayscale, normalized, blob_response), quantized_response)


def estimate_affine_transform(source: Keypoints, target: Keypoints) -> Floats | None:
    """Return the transform from `source` to `target` with the most inliers, mirrored or not; None if too few."""
    if min(len(source.points), len(target.points)) < _MIN_INLIER_COUNT:
        return None
    source_descriptors = source.compute_descriptors()
    target_descriptors = target.compute_descriptors()
    best_transform = None
    best_inlier_count = _MIN_INLIER_COUNT - 1
    for is_mirrored in (False, True):
        descriptors = source_descriptors.take(MIRROR_PERMUTATION, axis=1) if is_mirrored else source_descriptors
        similarity = descriptors @ target_descriptors.T
        match_indices = similarity.argmax(axis=1)
        is_mutual = similarity.argmax(axis=0)[match_indices] == np.arange(len(match_indices))
        source_points = source.points[is_mutual]
        target_points = target.points[match_indices[is_mutual]]
        if len(source_points) <= best_inlier_count:
            continue

        axis_signs = (1, -1) if is_mirrored else (1, 1)
        transform, inlier_mask = cv2.estimateAffinePartial2D(
            source_points * np.array(axis_signs, np.float32), target_points, ransacReprojThreshold=4, maxIters=1000
        )
        if transform is None or inlier_mask.sum() <= best_inlier_count:
            continue
        if not 1 / _MAX_SCALE < np.hypot(*transform[0, :2]) < _MAX_SCALE:
            continue
        best_inlier_count = int(inlier_mask.sum())
        best_transform = transform * (*axis_signs, 1)
        if best_inlier_count >= _MIN_FULL_AFFINE_INLIER_COUNT:
            full_affine, _ = cv2.estimateAffine2D(source_points, target_points, ransacReprojThreshold=2, maxIters=200)
            if full_affine is not None:
                best_transform = full_affine
    return best_transform


def compute_aligned_correlations(
    sources: Sequence[LocalFeatures], target: LocalFeatures, prefilter_threshold: float = -1
) -> list[float]:
    """Return the correlation of each source's blob response with the target's, after alignment.

    It is 0 if the images cannot be aligned, or if their approximate correlation is below `prefilter_threshold`.
    """
    transforms = {}
    for index, source in enumerate(sources):
        transform = estimate_affine_transform(source.keypoints, target.keypoints)
        if transform is not None and _is_accepted_by_prefilter(source, target, transform, prefilter_threshold):
            transforms[index] = transform
    correlations = [0.0] * len(sources)
    if transforms:
        target_response = compute_blob_response(normalize_contrast(target.grayscale))
        is_textured = _compute_local_range(target.grayscale) > 0
        for index, transform in transforms.items():
            correlations[index] = _compute_overlap_correlation(
                sources[index], target, transform, target_response, is_textured
            )
    return correlations


def _compute_local_range(grayscale: Array) -> Array:
    """Return the maximum minus the minimum in the neighborhood of each pixel."""
    kernel = np.ones((_LOCAL_RANGE_SIZE, _LOCAL_RANGE_SIZE), np.uint8)
    return np.asarray(cv2.morphologyEx(grayscale, cv2.MORPH_GRADIENT, kernel))


def _compute_edge_mask(grayscale: Array) -> Array:
    """Mask the contour between part and background. Similar parts share it, including its aliasing pattern."""
    return _compute_local_range(cv2.medianBlur(grayscale, _EDGE_MEDIAN_SIZE)) > _EDGE_THRESHOLD


def _is_accepted_by_prefilter(
    source: LocalFeatures, target: LocalFeatures, transform: Floats, threshold: float
) -> bool:
    """Correlate the cached blob responses. They are valid under rotation and mirroring, but not under scaling."""
    max_scale, min_scale = np.linalg.svd(transform[:, :2], compute_uv=False)
    if max_scale > _MAX_APPROXIMATION_SCALE or min_scale < 1 / _MAX_APPROXIMATION_SCALE:
        return True
    size = target.grayscale.shape[::-1]
    source_response = cv2.warpAffine(source.quantized_blob_response.astype(np.float32), transform, size)
    overlap_mask = cv2.warpAffine(np.ones_like(source.grayscale), transform, size, flags=cv2.INTER_NEAREST)
    target_response = np.multiply(target.quantized_blob_response, overlap_mask, dtype=np.float32)
    return _compute_correlation(source_response, target_response) >= threshold


def _compute_overlap_correlation(
    source: LocalFeatures, target: LocalFeatures, transform: Floats, target_response: Floats, is_textured: Array
) -> float:
    size = target.grayscale.shape[::-1]
    # The labels are 0 outside the source image, 1 on its surface and 2 on its edges.
    labels = cv2.warpAffine(source.edge_mask + 1, transform, size, flags=cv2.INTER_NEAREST)
    overlap = cv2.erode(labels, np.ones((_OVERLAP_EROSION_SIZE, _OVERLAP_EROSION_SIZE), np.uint8)) > 0
    if overlap.mean() < _MIN_OVERLAP_FRACTION:
        return 0.0
    surface = overlap & (labels == 1) & (target.edge_mask == 0)
    # Exclude the edges only if enough texture remains: a coarse weave, or a thin part on a blank background, has none.
    if np.count_nonzero(surface & is_textured) > _MIN_SURFACE_FRACTION * np.count_nonzero(overlap & is_textured):
        overlap = surface
    warped = cv2.warpAffine(source.grayscale, transform, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    source_response = compute_blob_response(normalize_contrast(warped))
    return _compute_correlation(source_response[overlap], target_response[overlap])


def _compute_correlation(first: Array, second: Array) -> float:
    norm_product = np.linalg.norm(first) * np.linalg.norm(second)
    return float(np.vdot(first, second) / norm_product) if norm_product else 0.0
