"""Keypoints at the peaks of the blob response, with SIFT descriptors.

SIFT's own detector upsamples the image and searches every scale, which takes five times as long. The images here have
one working size, so two scales suffice.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from fairad.leakage.image_filters import BLOB_SIGMA, blur_image, compute_blob_response, normalize_contrast
from fairad_schemas.arrays import Array, Floats

_FINE_KEYPOINT_COUNT = 200
_COARSE_KEYPOINT_COUNT = 100
_COARSE_SCALE = 1.5
_MIN_RESPONSE = 0.05
_BORDER_WIDTH = 3
_ORIENTATION_SIGMA = 2
_DESCRIPTOR_SIGMA = 1.1
_DESCRIPTOR_SIZE = 128
# A mirrored patch has the same SIFT histograms, with rows and gradient orientations reversed.
MIRROR_PERMUTATION = np.arange(_DESCRIPTOR_SIZE).reshape(4, 4, 8)[::-1][:, :, -np.arange(8)].ravel()


@dataclass(frozen=True)
class Keypoints:
    points: Floats
    """The x and y of each keypoint."""
    histograms: Array
    """The uint8 SIFT descriptor of each keypoint."""

    def compute_descriptors(self) -> Floats:
        """Return RootSIFT descriptors (Arandjelović and Zisserman, 2012). Caching them would take 4× the memory."""
        counts = self.histograms.astype(np.float32)
        return np.asarray(np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)))


def detect_keypoints(grayscale: Array, normalized: Floats, blob_response: Floats) -> Keypoints:
    """Return the keypoints of both scales. `normalized` and `blob_response` are those of `grayscale`."""
    fine = _detect_at_one_scale(normalized, blob_response, _FINE_KEYPOINT_COUNT)
    factor = 1 / _COARSE_SCALE
    downscaled = normalize_contrast(cv2.resize(grayscale, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA))
    coarse = _detect_at_one_scale(downscaled, compute_blob_response(downscaled), _COARSE_KEYPOINT_COUNT)
    coarse_points = (coarse.points + 0.5) * _COARSE_SCALE - 0.5
    return Keypoints(np.concatenate([fine.points, coarse_points]), np.concatenate([fine.histograms, coarse.histograms]))


def _detect_at_one_scale(normalized: Floats, blob_response: Floats, max_count: int) -> Keypoints:
    points = _find_peaks(np.abs(blob_response), max_count)
    if not len(points):
        return Keypoints(points, np.empty((0, _DESCRIPTOR_SIZE), np.uint8))
    angles = _compute_orientations(normalized, points)
    keypoints = [
        cv2.KeyPoint(x, y, 2 * BLOB_SIGMA, angle)
        for (x, y), angle in zip(points.tolist(), angles.tolist(), strict=True)
    ]
    image = np.clip(128 + 50 * normalized, 0, 255).astype(np.uint8)
    _, histograms = cv2.SIFT.create(sigma=_DESCRIPTOR_SIGMA).compute(image, keypoints)
    return Keypoints(points, histograms.astype(np.uint8))


def _find_peaks(response: Floats, max_count: int) -> Floats:
    """Return the subpixel x and y of the highest local maxima."""
    interior = np.s_[_BORDER_WIDTH:-_BORDER_WIDTH, _BORDER_WIDTH:-_BORDER_WIDTH]
    is_peak = np.zeros(response.shape, bool)
    is_peak[interior] = ((response == cv2.dilate(response, np.ones((3, 3)))) & (response > _MIN_RESPONSE))[interior]
    indices = np.flatnonzero(is_peak)
    indices = indices[np.argsort(-response.ravel()[indices], kind="stable")[:max_count]]
    y, x = np.divmod(indices, response.shape[1])

    def compute_offsets(before: Floats, after: Floats) -> Floats:
        """Return the vertex of the parabola through each peak and its two neighbors."""
        return np.asarray((after - before) / (2 * (2 * response[y, x] - before - after) + 1e-9))

    x_offsets = compute_offsets(response[y, x - 1], response[y, x + 1])
    y_offsets = compute_offsets(response[y - 1, x], response[y + 1, x])
    return np.column_stack([x + x_offsets, y + y_offsets]).astype(np.float32)


def _compute_orientations(normalized: Floats, points: Floats) -> Floats:
    """Return the direction of the smoothed gradient at each point, in degrees."""
    smoothed = blur_image(normalized, _ORIENTATION_SIGMA)
    offsets = np.array([[[1, 0]], [[-1, 0]], [[0, 1]], [[0, -1]]], np.float32)
    x, y = np.moveaxis(points + offsets, 2, 0)
    right, left, below, above = cv2.remap(smoothed, x, y, cv2.INTER_LINEAR)
    return np.asarray(np.degrees(np.arctan2(below - above, right - left)) % 360)
