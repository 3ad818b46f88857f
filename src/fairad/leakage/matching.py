"""Near-duplicate search: retrieve candidate pairs, and compare their correlation with that of random pairs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy import sparse
from scipy.cluster.vq import kmeans
from threadpoolctl import threadpool_limits

from fairad.leakage.keypoints import MIRROR_PERMUTATION
from fairad.leakage.local_features import LocalFeatures, compute_aligned_correlations
from fairad.neighbors.cosine import find_cosine_neighbors
from fairad.runtime.threads import map_in_threads
from fairad_schemas.arrays import Floats
from fairad_schemas.settings import AuditSettings
from fairad_stats.rng import StableGenerator

IndexPair = tuple[int, int]

_CODEBOOK_SIZE = 128
_CODEBOOK_SAMPLE_SIZE = 30_000
_KMEANS_TOLERANCE = 1e-3
_RANDOM_PAIR_COUNT = 100
_MIN_BASELINE_SAMPLE_SIZE = 30
_BASELINE_QUANTILE = 0.8
_PREFILTER_FRACTION = 1 / 3
"""A pair is verified in full only if its approximate correlation reaches this fraction of the threshold."""


@dataclass(frozen=True)
class NearDuplicateMatches:
    pair_correlations: dict[IndexPair, float]
    """The aligned correlation of each pair of near-duplicates, by image indices."""
    baseline_correlation: float
    correlation_threshold: float


def find_near_duplicate_matches(
    features: Sequence[LocalFeatures],
    embeddings: Floats,
    settings: AuditSettings,
    frame_groups: Sequence[int] | None = None,
) -> NearDuplicateMatches:
    """Find edited copies and other views of one part. The images must not include exact duplicates.

    Pairs within one of `frame_groups` are known duplicates, so they are not part of the baseline.
    """
    if len(features) < 2:
        return NearDuplicateMatches({}, 0, settings.margin)
    random_pairs = _sample_random_pairs(len(features))
    if frame_groups:
        random_pairs = {pair for pair in random_pairs if frame_groups[pair[0]] != frame_groups[pair[1]]}
    candidate_pairs = find_embedding_candidates(embeddings, settings.candidates)
    candidate_pairs |= find_keypoint_candidates(features, settings.candidates)

    correlations = _compute_pair_correlations(features, random_pairs, prefilter_threshold=-1)
    # Few images give no reliable baseline, so the sample is padded with uncorrelated pairs.
    padding = [0.0] * (_MIN_BASELINE_SAMPLE_SIZE - len(random_pairs))
    baseline_sample = [correlations[pair] for pair in random_pairs] + padding
    baseline = max(float(np.quantile(baseline_sample, _BASELINE_QUANTILE)), 0)
    threshold = baseline + settings.margin * (1 - baseline)

    unverified_pairs = candidate_pairs - random_pairs
    correlations |= _compute_pair_correlations(features, unverified_pairs, _PREFILTER_FRACTION * threshold)
    matches = {pair: correlation for pair, correlation in sorted(correlations.items()) if correlation >= threshold}
    return NearDuplicateMatches(matches, baseline, threshold)


def find_embedding_candidates(embeddings: Floats, neighbor_count: int) -> set[IndexPair]:
    # Standardize, because parts of one design differ mainly in low-variance dimensions.
    centered = embeddings - embeddings.mean(axis=0, dtype=np.float64)
    deviations = centered.std(axis=0)
    return _find_neighbor_pairs([centered / np.where(deviations, deviations, 1)], neighbor_count)


def find_keypoint_candidates(features: Sequence[LocalFeatures], neighbor_count: int) -> set[IndexPair]:
    """Retrieve by VLAD (Jégou et al., 2010) of the SIFT descriptors, invariant to rotation and mirroring."""
    count_per_image = max(_CODEBOOK_SAMPLE_SIZE // len(features), 1)
    descriptors = np.concatenate([image.keypoints.compute_descriptors()[:count_per_image] for image in features])
    if len(descriptors) < _CODEBOOK_SIZE:
        return set()
    initial_codebook = descriptors[StableGenerator(0).permutation(len(descriptors))[:_CODEBOOK_SIZE]]
    codebook, _ = kmeans(descriptors, initial_codebook, thresh=_KMEANS_TOLERANCE)

    def encode_image(image: LocalFeatures) -> list[Floats]:
        original = image.keypoints.compute_descriptors()
        return [_compute_vlad(view, codebook) for view in (original, original.take(MIRROR_PERMUTATION, axis=1))]

    with threadpool_limits(1, "blas"):
        original_vectors, mirrored_vectors = np.stack(map_in_threads(encode_image, features), axis=1)
    mean_vector = original_vectors.mean(axis=0)
    original_vectors -= mean_vector
    mirrored_vectors -= mean_vector
    return _find_neighbor_pairs([original_vectors, mirrored_vectors], neighbor_count)


def _sample_random_pairs(image_count: int) -> set[IndexPair]:
    rng = StableGenerator(0)
    pairs = set()
    for _ in range(_RANDOM_PAIR_COUNT):
        first, second = sorted(rng.sample_distinct_pair(image_count))
        pairs.add((first, second))
    return pairs


def _compute_vlad(descriptors: Floats, codebook: Floats) -> Floats:
    assignments = (descriptors @ codebook.T - (codebook**2).sum(axis=1) / 2).argmax(axis=1)
    residuals = descriptors - codebook[assignments]
    weights = 1 / np.maximum(np.linalg.norm(residuals, axis=1), 1e-9)
    coordinates = (assignments, np.arange(len(assignments)))
    residual_sums = sparse.csr_array((weights, coordinates), (len(codebook), len(assignments))) @ residuals
    vector: Floats = (np.sign(residual_sums) * np.sqrt(np.abs(residual_sums))).ravel()
    return vector / np.float32(np.linalg.norm(vector) or 1)


def _find_neighbor_pairs(views: Sequence[Floats], neighbor_count: int) -> set[IndexPair]:
    _, neighbor_indices = find_cosine_neighbors(views, views[0], neighbor_count, exclude_self=True)
    return {
        (min(index, neighbor), max(index, neighbor))
        for index, neighbors in enumerate(neighbor_indices.tolist())
        for neighbor in neighbors
    }


def _compute_pair_correlations(
    features: Sequence[LocalFeatures], pairs: set[IndexPair], prefilter_threshold: float
) -> dict[IndexPair, float]:
    sources_by_target = defaultdict(list)
    for source, target in sorted(pairs):
        sources_by_target[target].append(source)

    def compare_with_target(target: int) -> list[tuple[IndexPair, float]]:
        sources = sources_by_target[target]
        source_features = [features[source] for source in sources]
        correlations = compute_aligned_correlations(source_features, features[target], prefilter_threshold)
        return [((source, target), correlation) for source, correlation in zip(sources, correlations, strict=True)]

    with threadpool_limits(1, "blas"):  # the thread pool already uses every core
        results = map_in_threads(compare_with_target, list(sources_by_target), "Comparing images")
        return dict(chain.from_iterable(results))
