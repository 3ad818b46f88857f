"""Nearest-neighbor search and coreset selection, compared with brute-force implementations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from fairad.neighbors import coreset, search
from fairad.neighbors.bounds import Float32LowerBound, Int8LowerBound, ProjectedLowerBound, select_lower_bound
from fairad.neighbors.class_index import ClassNeighborIndex
from fairad.neighbors.coreset import MemoryBankBuilder, select_greedy_coreset
from fairad.neighbors.search import NearestNeighborIndex


@st.composite
def generate_points(draw):
    """Integer coordinates make distances, and thus ties, exact. 40 features enable the int8 lower bound."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    point_count = draw(st.integers(1, 150))
    value_count = draw(st.sampled_from([1, 2, 200]))
    feature_count = draw(st.sampled_from([1, 3, 40]))
    points = rng.integers(value_count, size=(point_count, feature_count))
    has_duplicates = draw(st.booleans())
    if has_duplicates:
        points = points[rng.integers(point_count, size=point_count)]
    offset = draw(st.sampled_from([0, 10_000]))
    return (points + offset).astype(np.float32)


def select_brute_force_coreset(points, size, start_index):
    indices = [start_index]
    min_distances = np.full(len(points), np.inf)
    while len(indices) < size:
        squared_distances = ((points - points[indices[-1]]).astype(float) ** 2).sum(axis=1)
        min_distances = np.minimum(min_distances, squared_distances)
        min_distances[indices] = -1
        indices.append(int(min_distances.argmax()))
    return indices


@given(generate_points(), st.data())
def test_coreset_matches_brute_force(points, data):
    size = data.draw(st.integers(1, len(points)))
    start_index = data.draw(st.integers(0, len(points) - 1))
    pool_size = data.draw(st.sampled_from([1, 7, 1024]))
    indices = select_greedy_coreset(torch.tensor(points), size, start_index, pool_size=pool_size)
    assert indices.tolist() == select_brute_force_coreset(points, size, start_index)


def test_coreset_matches_brute_force_on_many_float_points():
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(4000, 6)) @ rng.normal(size=(6, 48)) + 50).astype(np.float32)
    indices = select_greedy_coreset(torch.tensor(points), 400, 3, pool_size=64)
    assert indices.tolist() == select_brute_force_coreset(points, 400, 3)


def test_coreset_rejects_nan():
    with pytest.raises(ValueError, match="NaN"):
        select_greedy_coreset(torch.tensor([[0.0], [np.nan]]), 2, 0)


@given(generate_points(), st.sampled_from([1, 50]))
def test_find_nearest_is_exact_for_near_and_distant_queries(points, max_offset):
    offsets = np.random.default_rng(0).integers(-max_offset, max_offset + 1, points.shape)
    queries = points[::-1] + offsets.astype(np.float32)
    distances, indices = NearestNeighborIndex(torch.tensor(points)).find_nearest(torch.tensor(queries))
    expected_distances = cdist(queries, points)
    np.testing.assert_allclose(distances, expected_distances.min(axis=1), rtol=1e-6)
    assert indices.tolist() == expected_distances.argmin(axis=1).tolist()


@given(generate_points(), st.integers(1, 12))
def test_find_reference_neighbors_includes_duplicates(points, neighbor_count):
    index = NearestNeighborIndex(torch.tensor(points))
    neighbors = index.find_reference_neighbors(torch.arange(len(points)), min(neighbor_count, len(points)))
    assert neighbors.tolist() == cdist(points, points).argsort(kind="stable")[:, :neighbor_count].tolist()


@given(
    seed=st.integers(0, 999),
    point_count=st.integers(2, 400),
    class_count=st.integers(2, 9),
    neighbor_count=st.integers(1, 12),
    dtype=st.sampled_from([np.uint8, np.float32]),
)
def test_exclude_class_matches_search_without_class(seed, point_count, class_count, neighbor_count, dtype):
    rng = np.random.default_rng(seed)
    classes = np.minimum(rng.geometric(0.4, point_count) - 1, class_count - 1)
    points = (rng.integers(0, 100, (point_count, 40)) + classes[:, None] * rng.integers(0, 20)).astype(dtype)
    points[-1] = points[0]
    neighbor_lists = ClassNeighborIndex(points, classes, torch.device("cpu")).find_neighbors(None, neighbor_count)
    all_distances = cdist(points, points)
    np.fill_diagonal(all_distances, np.inf)
    for held_out_class in range(class_count):
        distances = np.where(classes == held_out_class, np.inf, all_distances)
        distances = np.pad(distances, ((0, 0), (0, neighbor_count)), constant_values=np.inf)
        neighbors = neighbor_lists.exclude_class(held_out_class)
        np.testing.assert_allclose(neighbors.distances, np.sort(distances)[:, :neighbor_count], rtol=1e-9)
        is_finite = np.isfinite(neighbors.distances)
        distances_at_indices = np.take_along_axis(distances, neighbors.indices, 1)
        np.testing.assert_allclose(distances_at_indices[is_finite], neighbors.distances[is_finite], rtol=1e-9)


def test_memory_bank_is_exact_coreset_with_large_buffer_and_approximate_with_small_buffer(monkeypatch):
    points = torch.randn(3000, 6, generator=torch.Generator().manual_seed(0))

    def select_bank_indices():
        builder = MemoryBankBuilder(50, len(points), torch.eye(6), start_index=7)
        for batch in points.split(128):
            builder.add_patches(batch)
        memory_bank, indices = builder.build_memory_bank()
        assert torch.equal(memory_bank, points[indices])
        return indices

    def compute_covering_radius(indices):
        return torch.cdist(points, points[indices]).amin(dim=1).max()

    exact_indices = select_bank_indices()
    np.testing.assert_array_equal(exact_indices, select_greedy_coreset(points, 50, 7))
    monkeypatch.setattr(coreset, "_PATCH_BUFFER_SIZE", 300)
    assert compute_covering_radius(select_bank_indices()) < 1.5 * compute_covering_radius(exact_indices)


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("uses_int8", [False, True])
def test_projected_lower_bound_is_selected_and_exact_for_low_rank_points(offset, uses_int8, monkeypatch):
    monkeypatch.setattr(Int8LowerBound, "is_supported", lambda _: uses_int8)
    rng = np.random.default_rng(0)
    points = rng.normal(size=(9000, 8)) @ rng.normal(size=(8, 100)) + 0.3 * rng.normal(size=(9000, 100)) + offset
    points = points.astype(np.float32)
    distant_queries = offset + 40 * rng.normal(size=(100, 100))
    near_queries = points[:300] + 0.3 * rng.normal(size=(300, 100))
    queries = np.concatenate([points[:100], near_queries, distant_queries]).astype(np.float32)

    lower_bound, _ = select_lower_bound(torch.tensor(points))
    assert isinstance(lower_bound, ProjectedLowerBound)

    index = NearestNeighborIndex(torch.tensor(points))
    neighbors = index.find_reference_neighbors(torch.arange(20), 9)
    assert neighbors.tolist() == cdist(points[:20], points).argsort()[:, :9].tolist()
    distances, indices = index.find_nearest(torch.tensor(queries))
    expected_distances = cdist(queries, points)
    np.testing.assert_allclose(distances, expected_distances.min(axis=1), rtol=1e-5)
    assert indices.tolist() == expected_distances.argmin(axis=1).tolist()

    monkeypatch.setattr(coreset, "_CENTER_BATCH_SIZE", 16)
    coreset_indices = select_greedy_coreset(torch.tensor(points), 120, 3, pool_size=16)
    assert coreset_indices.tolist() == select_brute_force_coreset(points, 120, 3)


def test_select_lower_bound_does_not_project_isotropic_points(monkeypatch):
    monkeypatch.setenv("FAIRAD_NO_INT8", "1")
    lower_bound, _ = select_lower_bound(torch.randn(9000, 100, generator=torch.Generator().manual_seed(0)))
    assert isinstance(lower_bound, Float32LowerBound)


@given(generate_points(), st.sampled_from([Float32LowerBound, Int8LowerBound]))
def test_find_nearest_references_breaks_ties_across_batches_by_lowest_index(points, bound_class):
    """The int8 product also runs without VNNI instructions, only more slowly."""
    queries = torch.tensor(points[::-1] + np.float32(1))
    references = torch.tensor(points)
    lower_bound = bound_class(references)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(search, "_REFERENCE_BATCH_SIZE", 70)
        _, indices = search.find_nearest_references(
            lower_bound, queries, lower_bound.encode_points(queries), references, lower_bound.encode_points(references)
        )
    assert indices.tolist() == cdist(queries, references).argmin(axis=1).tolist()
