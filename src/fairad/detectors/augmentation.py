"""Select geometric augmentations from the normal images alone.

An augmentation is selected if it brings each image much nearer to the other images. That happens only if the parts
already vary in that way. For aligned parts it does not, so a rotated part remains an anomaly.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice, product

import cv2
import numpy as np
import torch
from torch import Tensor

from fairad.detectors.anomaly_maps import compute_top_k
from fairad.embeddings.patch_cache import get_cached_embeddings
from fairad.runtime import progress
from fairad.runtime.tensors import apply_linear
from fairad.runtime.torch_threads import map_in_torch_threads
from fairad_schemas.arrays import Floats
from fairad_schemas.augmentation import AugmentationChoice

_TRIAL_BATCH_SIZE = 8
_MAX_TRIAL_IMAGE_COUNT = 32
_MAX_DISTANCE_RATIO = 0.85
_MIN_RATIO_MARGIN = 0.04
"""About the standard deviation of one batch's ratio, for parts at random angles."""
_TOP_PATCH_FRACTION = 0.15
_MAX_VIEWS_PER_IMAGE = 16
_MAX_TOTAL_VIEW_COUNT = 256


@dataclass(frozen=True)
class Transform:
    """Flips, then a rotation about the center, then a diagonal shift. The default changes nothing."""

    degrees: float = 0
    x_scale: float = 1
    y_scale: float = 1
    shift_fraction: float = 0

    def apply_to_image(self, image: Floats) -> Floats:
        """Transform an image `(height, width, 3)`. Replicating the border adds no mirrored copy of the part."""
        if self == Transform():
            return image
        size = np.array(image.shape[1::-1])
        center = (size - 1) / 2
        linear_part = cv2.getRotationMatrix2D((0, 0), self.degrees, 1)[:, :2] * [self.x_scale, self.y_scale]
        translation = center - linear_part @ center + self.shift_fraction * size
        matrix = np.column_stack([linear_part, translation])
        warped = cv2.warpAffine(image, matrix, size.tolist(), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
        return np.asarray(warped.clip(0, 1), np.float32)


@dataclass(frozen=True)
class View:
    image_index: int
    transform_index: int
    transform: Transform


@dataclass(frozen=True)
class _Augmentation:
    field: str
    """The field of `Transform` that it sets."""
    values: tuple[float, ...]
    """The first is the identity."""
    trial_values: tuple[float, ...]


# In bit-reversed order, so that every prefix is spread over the circle, and folds share their views.
_ANGLES = tuple(22.5 * int(f"{index:04b}"[::-1], 2) for index in range(16))
_AUGMENTATIONS = {
    # Parts that arrive in two or four fixed orientations must not select every angle, so no trial angle is a right one.
    "rotations": _Augmentation("degrees", _ANGLES, tuple(angle for angle in _ANGLES if angle % 90)),
    "horizontal flips": _Augmentation("x_scale", (1, -1), (-1,)),
    "vertical flips": _Augmentation("y_scale", (1, -1), (-1,)),
    "shifts": _Augmentation("shift_fraction", (0, 0.04, -0.04), (0.04, -0.04)),
}
_TRIAL_VIEWS = (
    (None, Transform()),
    *(
        (name, Transform(**{augmentation.field: value}))
        for name, augmentation in _AUGMENTATIONS.items()
        for value in augmentation.trial_values
    ),
)
"""Each transform of the trial, with the name of its augmentation."""


def select_augmentation(
    images: Floats, view_budget: int, embed_patches: Callable[[Floats], Tensor], device: torch.device
) -> AugmentationChoice:
    """Try each augmentation in addition to those that are already selected.

    Args:
        images: The fit images.
        view_budget: n images get at most `view_budget * √n` views together, since more images need fewer each.
        embed_patches: Returns L2-normalized patch embeddings `(N, h, w, D)` of a batch.
        device: The device of the embeddings.
    """
    max_view_count = compute_max_view_count(len(images), view_budget)
    if max_view_count <= 1:
        return AugmentationChoice(distance_ratios={})
    # Ordering by hash drops duplicates, and gives the folds mostly the same images, whose embeddings are cached.
    index_by_digest = {hashlib.sha256(image.tobytes()).digest(): index for index, image in enumerate(images)}
    trial_indices = [index_by_digest[digest] for digest in sorted(index_by_digest)[:_MAX_TRIAL_IMAGE_COUNT]]
    if len(trial_indices) < 2:
        return AugmentationChoice(distance_ratios={})

    # A fold that decides otherwise than the final model spoils the threshold, so a narrow result takes another batch.
    batch_size = min(_TRIAL_BATCH_SIZE, len(trial_indices))
    batch_distances = []
    for end in range(batch_size, len(trial_indices) + 1, batch_size):
        batch = images[trial_indices[end - batch_size : end]]
        batch_distances.append(_compute_leave_one_out_distances(batch, embed_patches, device))
        choice = _select_from_distances(torch.cat(batch_distances), max_view_count)
        if all(abs(ratio - _MAX_DISTANCE_RATIO) >= _MIN_RATIO_MARGIN for ratio in choice.distance_ratios.values()):
            break
    return choice


def _select_from_distances(distances: Tensor, max_view_count: float) -> AugmentationChoice:
    selected: list[str] = []
    distance_ratios = {}
    for name in _AUGMENTATIONS:
        baseline_distance = _pool_distances(distances, selected)
        distance_ratios[name] = _pool_distances(distances, [*selected, name]) / baseline_distance
        if distance_ratios[name] < _MAX_DISTANCE_RATIO:
            selected.append(name)
    view_count = min(len(list_transforms(selected, _MAX_VIEWS_PER_IMAGE)), max_view_count)
    return AugmentationChoice(distance_ratios=distance_ratios, selected=tuple(selected), view_count=view_count)


def compute_max_view_count(image_count: int, view_budget: int) -> float:
    """Return the mean number of views of an image.

    It is not rounded, so the total never decreases with `image_count`. A fold with more views than the final model
    would give lower scores, and thus a threshold that breaks the conformal guarantee.
    """
    return min(view_budget * math.sqrt(image_count), _MAX_TOTAL_VIEW_COUNT) / image_count


def list_views(choice: AugmentationChoice, image_count: int) -> list[View]:
    """Return the views by image. With a fractional `view_count`, the first images have one more."""
    transforms = list_transforms(choice.selected, math.ceil(choice.view_count))
    return [
        View(image_index, transform_index, transform)
        for image_index in range(image_count)
        for transform_index, transform in enumerate(transforms)
        if transform_index * image_count + image_index < round(choice.view_count * image_count)
    ]


def list_transforms(augmentation_names: Sequence[str], max_count: int) -> list[Transform]:
    """Return combinations of the augmentations, from the identity on. The first augmentation varies fastest."""
    augmentations = [_AUGMENTATIONS[name] for name in reversed(augmentation_names)]
    fields = [augmentation.field for augmentation in augmentations]
    combinations = product(*(augmentation.values for augmentation in augmentations))
    return [Transform(**dict(zip(fields, values, strict=True))) for values in islice(combinations, max_count)]


def _compute_leave_one_out_distances(
    images: Floats, embed_patches: Callable[[Floats], Tensor], device: torch.device
) -> Tensor:
    """Return `(image, patch, view)`: each patch's distance to the nearest patch in that view of another image."""

    def embed_views(batch: Floats) -> Tensor:
        views = np.stack([transform.apply_to_image(batch[0]) for _, transform in _TRIAL_VIEWS])
        return embed_patches(views).flatten(1, 2)[None]

    def get_view_embeddings(batch: Floats) -> Tensor:
        return get_cached_embeddings(embed_views, batch, device, "trial")

    results = map_in_torch_threads(get_view_embeddings, images[:, None], device)
    embeddings = torch.cat(list(progress.track_progress(results, "Trying augmentations", len(images))))
    image_count, view_count, patch_count, _ = embeddings.shape
    max_similarities = []
    for index in range(image_count):
        similarities = apply_linear(embeddings[index, 0], embeddings.flatten(0, 2))
        similarities = similarities.view(patch_count, image_count, view_count, patch_count).amax(dim=3)
        similarities[:, index] = -1
        max_similarities.append(similarities.amax(dim=1))
    # The floor keeps rounding errors from deciding between almost identical images.
    return (2 - 2 * torch.stack(max_similarities)).clamp(min=1e-4).sqrt()


def _pool_distances(distances: Tensor, augmentation_names: Sequence[str]) -> float:
    """Return the mean distance of each image's farthest patches, given the views of these augmentations."""
    view_indices = [index for index, (name, _) in enumerate(_TRIAL_VIEWS) if name in (None, *augmentation_names)]
    patch_distances = distances[:, :, view_indices].amin(dim=2)
    return float(patch_distances.topk(compute_top_k(distances.shape[1], _TOP_PATCH_FRACTION)).values.mean())
