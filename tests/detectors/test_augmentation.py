import cv2
import numpy as np
import pytest
import torch

from fairad.detectors.augmentation import (
    Transform,
    compute_max_view_count,
    list_transforms,
    list_views,
    select_augmentation,
)
from fairad.detectors.fusion import Fusion
from fairad.detectors.patch_bank import PatchBank
from fairad.embeddings.patch_cache import use_embedding_cache
from fairad_schemas.augmentation import AugmentationChoice

SIZE = 128


def generate_key_image(degrees, seed):
    """Return a striped shaft with a ring at one end, rotated by `degrees` and with sensor noise."""
    image = np.full((SIZE, SIZE), 0.8, np.float32)
    cv2.rectangle(image, (40, 56), (112, 72), 0.3, -1)
    cv2.circle(image, (30, 64), 14, 0.1, 6)
    for column in range(56, 108, 10):
        cv2.line(image, (column, 52), (column + 4, 76), 0.6, 2)
    matrix = cv2.getRotationMatrix2D((63.5, 63.5), degrees, 1)
    image = cv2.warpAffine(image, matrix, (SIZE, SIZE), borderMode=cv2.BORDER_REPLICATE)
    image += np.random.default_rng(seed).normal(0, 0.01, image.shape)
    return image.clip(0, 1)[..., None].repeat(3, axis=2)


def generate_key_images(angles, first_seed=0):
    return np.stack([generate_key_image(degrees, seed) for seed, degrees in enumerate(angles, first_seed)])


@pytest.mark.parametrize(
    ("transform", "expected_transform"),
    [
        (Transform(degrees=90), np.rot90),
        (Transform(x_scale=-1), np.fliplr),
        (Transform(y_scale=-1), np.flipud),
        (Transform(degrees=90, x_scale=-1), lambda image: np.rot90(np.fliplr(image))),
        (Transform(shift_fraction=0.25), lambda image: np.pad(image, [(2, 0), (2, 0), (0, 0)], "edge")[:8, :8]),
    ],
)
def test_transform_matches_numpy(transform, expected_transform):
    image = np.random.default_rng(0).random((8, 8, 3), np.float32)
    np.testing.assert_allclose(transform.apply_to_image(image), expected_transform(image), atol=1e-5)


def test_list_transforms_spreads_every_prefix_and_combines_augmentations():
    assert list_transforms([], 16) == [Transform()]
    assert [transform.degrees for transform in list_transforms(["rotations"], 5)] == [0, 180, 90, 270, 45]
    assert list_transforms(["horizontal flips", "vertical flips"], 16) == [
        Transform(x_scale=x_scale, y_scale=y_scale) for y_scale in (1, -1) for x_scale in (1, -1)
    ]


def test_fewer_images_never_get_more_views():
    """Otherwise a fold's model would be better than the final one, and its threshold too low."""
    total_counts = []
    for image_count in range(2, 256):
        view_count = compute_max_view_count(image_count, 32)
        choice = AugmentationChoice(distance_ratios={}, selected=("rotations",), view_count=view_count)
        views = list_views(choice, image_count)
        assert sum(view.transform == Transform() for view in views) == image_count
        total_counts.append(len(views))
    assert total_counts == sorted(total_counts)
    assert [total_counts[image_count - 2] for image_count in (4, 16, 30, 100)] == [64, 128, 175, 256]


def test_select_augmentation_adds_a_batch_only_while_the_ratio_is_near_the_limit():
    def run_trial(ratios_by_batch):
        image_ratios = iter(np.repeat(ratios_by_batch, 8))
        axes = iter(torch.eye(32))

        def embed_patches(views):
            """Images are orthogonal, and the 12 rotated views are nearer to every other image by the given ratio."""
            axis = next(axes)
            similarity = 1 - next(image_ratios) ** 2
            embeddings = axis.repeat(len(views), 1)
            embeddings[1:13] = float(similarity)
            return embeddings[:, None, None]

        images = np.random.default_rng(0).random((8 * len(ratios_by_batch), 4, 4, 3), np.float32)
        return select_augmentation(images, 32, embed_patches, torch.device("cpu"))

    assert run_trial([0.86, 0.72, 0.2]).distance_ratios["rotations"] == pytest.approx(0.79, abs=0.001)
    assert run_trial([0.86, 0.72]).selected == ("rotations",)
    assert run_trial([0.95, 0.2]).selected == ()


@pytest.mark.parametrize("dimensions", [0, 9])
def test_patch_bank_scales_distances_by_leave_one_image_out_maximum(dimensions):
    """The patches lie in 8 of 32 dimensions, so the projection loses nothing."""
    rng = np.random.default_rng(0)
    points = rng.normal(size=(70, 8)) @ rng.normal(size=(8, 32))
    distances = np.linalg.norm(points[:, None] - points[:60], axis=2)
    image_indices = np.arange(60) % 3
    maxima = [distances[:60][image_indices == index][:, image_indices != index].min(axis=1).max() for index in range(3)]
    patches = torch.tensor(points, dtype=torch.float32)
    bank = PatchBank.from_patches(patches[:60], image_indices, dimensions)
    expected_distances = distances[60:].min(axis=1) / np.median(maxima)
    np.testing.assert_allclose(bank.compute_scaled_distances(patches[60:]), expected_distances, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("fit_angles", [(-2, 0, 1, 3), (0, 1, 180, 181)], ids=["aligned", "two orientations"])
def test_fusion_rejects_rotated_part_if_fit_images_are_aligned(fit_angles):
    detector = Fusion(input_size=SIZE)
    assert detector.fit(generate_key_images(fit_angles), 0).augmentation.selected == ()
    (aligned_score, rotated_score), _ = detector.score(generate_key_images([0.5, 90], first_seed=10))
    assert rotated_score > 2 * aligned_score


@pytest.mark.slow
def test_fusion_selects_rotations_for_parts_at_any_angle(tmp_path):
    fit_images = generate_key_images([3, 70, 160, 295])
    test_images = generate_key_images([30, 115, 235], first_seed=10)
    settings = {"input_size": SIZE, "bank_size": 1500, "candidates": 128}
    detector = Fusion(**settings)
    bank = detector.fit(fit_images, 0)
    assert bank.augmentation.selected == ("rotations",)
    assert bank.augmentation.view_count == 16
    assert set(bank.rows // bank.rows_per_image) == {0, 1, 2, 3}
    scores, _ = detector.score(test_images)

    # A fold that finds its candidates in the cache gives the same model.
    with use_embedding_cache(tmp_path):
        Fusion(**settings).fit(fit_images[:3], 0)
        cached_detector = Fusion(**settings)
        np.testing.assert_array_equal(cached_detector.fit(fit_images, 0).rows, bank.rows)
        np.testing.assert_allclose(cached_detector.score(test_images)[0], scores, rtol=1e-5)
