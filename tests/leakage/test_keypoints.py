"""Keypoints, and the alignment and retrieval of near-duplicates that they provide."""

import cv2
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree
from sklearn.metrics.pairwise import cosine_similarity

from fairad.leakage.local_features import (
    compute_aligned_correlations,
    estimate_affine_transform,
    extract_local_features,
)
from fairad.leakage.matching import find_keypoint_candidates
from fairad.neighbors.cosine import find_cosine_neighbors

SIZE = 384


def create_texture(seed):
    noise = np.random.default_rng(seed).normal(0, 90, (SIZE, SIZE))
    return (120 + gaussian_filter(noise, 1.3)).clip(0, 255).astype(np.uint8)


def extract_features(grayscale):
    return extract_local_features(np.dstack([grayscale] * 3))


def test_keypoints_locate_blobs_with_subpixel_accuracy():
    centers = np.array([[50.3, 70.6], [200.7, 120.2], [301.4, 333.5]])
    y, x = np.indices((SIZE, SIZE))
    blobs = sum(np.exp(-((x - center_x) ** 2 + (y - center_y) ** 2) / 4.5) for center_x, center_y in centers)

    points = extract_features((100 + 80 * blobs).round().astype(np.uint8)).keypoints.points

    distances, _ = KDTree(points).query(centers, k=2)  # one keypoint of each scale
    assert distances.max() < 0.25


@pytest.mark.parametrize(
    ("angle", "scale", "is_mirrored"), [(0, 1, True), (37, 1, False), (200, 1.2, True), (0, 1.5, False)]
)
def test_estimate_affine_transform_recovers_known_transform(angle, scale, is_mirrored):
    texture = create_texture(0)
    expected = cv2.getRotationMatrix2D((SIZE / 2, SIZE / 2), angle, scale)
    if is_mirrored:
        expected = expected @ [[-1, 0, SIZE], [0, 1, 0], [0, 0, 1]]
    source = extract_features(texture)
    target = extract_features(cv2.warpAffine(texture, expected, (SIZE, SIZE), flags=cv2.INTER_CUBIC, borderValue=120))

    transform = estimate_affine_transform(source.keypoints, target.keypoints)

    probe_points = np.array([[100, 100, 1], [280, 100, 1], [190, 280, 1]]).T
    np.testing.assert_allclose(transform @ probe_points, expected @ probe_points, atol=0.5)
    copy, unrelated = compute_aligned_correlations([source, extract_features(create_texture(1))], target)
    assert copy > 0.8
    assert unrelated < 0.1


def test_find_keypoint_candidates_retrieves_rotated_and_mirrored_copies():
    textures = [create_texture(seed) for seed in range(8)]
    images = [*textures, np.rot90(textures[2]), textures[5][::-1], np.zeros((SIZE, SIZE), np.uint8)]
    assert find_keypoint_candidates([extract_features(image) for image in images], 1) >= {(2, 8), (5, 9)}


def test_find_cosine_neighbors_matches_scikit_learn_with_zero_vector():
    vectors = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
    vectors[3] = 0
    similarities, _ = find_cosine_neighbors([vectors], vectors, 6)
    np.testing.assert_allclose(similarities, -np.sort(-cosine_similarity(vectors)), atol=1e-6)
    assert similarities.dtype == np.float32
