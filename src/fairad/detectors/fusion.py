"""The `fusion` detector: nearest-neighbor patch distances in two pretrained networks, averaged into one map.

ResNet-18 detects fine defects, and DINOv2 detects semantic anomalies. No weights are trained.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from fairad.detectors.anomaly_maps import blur_maps, compute_top_k
from fairad.detectors.augmentation import Transform, View, list_views, select_augmentation
from fairad.detectors.backbones import ConvolutionalBackbone, TransformerBackbone
from fairad.detectors.base import Detector, MemoryBank
from fairad.detectors.fusion_recipes import RELEASE_0_2_RECIPE
from fairad.detectors.patch_bank import PatchBank
from fairad.embeddings.patch_cache import get_cached_embeddings
from fairad.embeddings.vision_transformer import PATCH_SIZE
from fairad.neighbors.coreset import MemoryBankBuilder, select_greedy_coreset
from fairad.runtime import progress
from fairad.runtime.hub import resolve_fusion_weights
from fairad.runtime.tensors import apply_linear, resolve_torch_device
from fairad.runtime.torch_threads import map_in_torch_threads
from fairad_schemas.arrays import Floats
from fairad_schemas.augmentation import AugmentationChoice
from fairad_schemas.settings import FusionSettings

if TYPE_CHECKING:
    from onnx import ModelProto

BACKBONE_NAMES = ("resnet", "dinov2")

_BANKS_FILENAME = "banks.safetensors"
_CORESET_DIMENSIONS = 64
_MIN_CANDIDATES_PER_BANK_ROW = 2
_TRIAL_GRID_SIZE = 12
_TRIAL_BLOCKS = range(2, 6)
"""Early blocks are cheap, and more sensitive to orientation than late ones."""


class Fusion(Detector):
    """Keeps one memory bank for each backbone. The settings are those of `FusionSettings`."""

    def __init__(self, **settings: Any) -> None:
        self.settings = FusionSettings.parse_section(settings, "fusion")
        self.input_size = self.settings.input_size

    def fit(self, images: Floats, seed: int) -> MemoryBank:
        self._input_shape = (images.shape[1], images.shape[2])
        resnet_weights, dinov2_weights = resolve_fusion_weights(self.settings)
        self._load_backbones(resnet_weights, dinov2_weights)
        augmentation = self._select_augmentation(images, dinov2_weights)
        views = list_views(augmentation, len(images))
        builders, candidate_counts = self._collect_candidates(images, views, seed)

        # In the returned row numbers, each view's ResNet candidates precede its DINOv2 candidates.
        self._banks: list[PatchBank] = []
        rows_per_view = sum(candidate_counts)
        rows_per_image = rows_per_view * math.ceil(augmentation.view_count)
        first_rows = np.array(
            [view.image_index * rows_per_image + view.transform_index * rows_per_view for view in views]
        )
        offsets = (0, candidate_counts[0])
        rows = []
        for builder, offset, candidate_count in zip(builders, offsets, candidate_counts, strict=True):
            patches, selected_indices = builder.build_memory_bank()
            view_indices, candidate_indices = np.divmod(selected_indices, candidate_count)
            bank_rows = first_rows[view_indices] + offset + candidate_indices
            self._banks.append(PatchBank.from_patches(patches, bank_rows // rows_per_image, self.settings.dimensions))
            rows.append(bank_rows)
        return MemoryBank(np.concatenate(rows), rows_per_image, augmentation)

    def score(self, images: Floats) -> tuple[Floats, Floats]:
        maps = np.stack(list(map_in_torch_threads(self._compute_distance_map, images[:, None], self._device)))
        _, height, width = maps.shape
        values = blur_maps(maps, (height, width), self.settings.score_sigma).reshape(len(maps), -1)
        top_values = np.sort(values)[:, -compute_top_k(height * width, self.settings.top_fraction) :]
        return top_values.mean(axis=1), blur_maps(maps, (height, width), self.settings.map_sigma)

    def save(self, directory: Path) -> None:
        state = {
            "scales": torch.tensor([bank.distance_scale for bank in self._banks], dtype=torch.float64),
            "shape": torch.tensor(self._input_shape),
            "follows_settings": torch.tensor(True),
        }
        for name, backbone, bank in zip(BACKBONE_NAMES, self._backbones, self._banks, strict=True):
            save_file(backbone.weights, directory / f"{name}.safetensors")
            state |= bank.to_state(name)
        save_file(state, directory / _BANKS_FILENAME)

    def load(self, directory: Path) -> None:
        state = load_file(directory / _BANKS_FILENAME)
        if "follows_settings" not in state:  # 0.2.0 did not store its recipe
            self.settings = self.settings.model_copy(update=RELEASE_0_2_RECIPE)
        height, width = state.pop("shape").tolist()
        self._input_shape = (height, width)
        self._load_backbones(*(directory / f"{name}.safetensors" for name in BACKBONE_NAMES))
        scales = state.pop("scales").tolist()
        state = {key: tensor.to(self._device) for key, tensor in state.items()}
        self._banks = [PatchBank.from_state(state, *fields) for fields in zip(BACKBONE_NAMES, scales, strict=True)]

    def to_onnx(self, shape: tuple[int, int]) -> ModelProto:
        from fairad.deploy.onnx.fusion import FusionBranch, build_fusion_model

        resnet_bank, dinov2_bank = self._banks
        branches = [
            FusionBranch(self._resnet.network, shape, resnet_bank),
            FusionBranch(self._dinov2.build_unoptimized_network(), self._dinov2.input_shape, dinov2_bank),
        ]
        return build_fusion_model(shape, branches, self.settings)

    @property
    def _backbones(self) -> tuple[ConvolutionalBackbone | TransformerBackbone, ...]:
        """In the order of `BACKBONE_NAMES`."""
        return self._resnet, self._dinov2

    def _load_backbones(self, resnet_weights: Path, dinov2_weights: Path) -> None:
        settings = self.settings
        self._device = resolve_torch_device(self.device)
        self._resnet = ConvolutionalBackbone("resnet18", ("layer2", "layer3"), resnet_weights, self._device)
        blocks = range(settings.first_block - 1, settings.last_block)
        self._dinov2 = TransformerBackbone(
            dinov2_weights, self._input_shape, settings.dinov2_stride, blocks, self._device
        )

    def _select_augmentation(self, images: Floats, dinov2_weights: Path) -> AugmentationChoice:
        stride = max(math.sqrt(math.prod(self._input_shape)) / _TRIAL_GRID_SIZE, PATCH_SIZE)
        backbone = TransformerBackbone(dinov2_weights, self._input_shape, stride, _TRIAL_BLOCKS, self._device)
        return select_augmentation(images, self.settings.view_budget, backbone.embed_patches, self._device)

    def _collect_candidates(
        self, images: Floats, views: Sequence[View], seed: int
    ) -> tuple[list[MemoryBankBuilder], list[int]]:
        """Return, for each backbone, a builder that has received all candidates, and their count for one view."""
        view_count = len(views)
        max_count = self.settings.candidates
        if view_count * max_count < _MIN_CANDIDATES_PER_BANK_ROW * self.settings.bank_size:
            max_count = 0
        generator = torch.Generator().manual_seed(seed)
        builders: list[MemoryBankBuilder] = []
        results = map_in_torch_threads(partial(self._get_candidates, images, max_count), views, self._device)
        for backbone_patches in progress.track_progress(results, "Embedding fit images", view_count):
            if not builders:
                builders = [self._create_bank_builder(patches, view_count, generator) for patches in backbone_patches]
            for builder, patches in zip(builders, backbone_patches, strict=True):
                builder.add_patches(patches)
        return builders, [len(patches) for patches in backbone_patches]

    def _get_candidates(self, images: Floats, max_count: int, view: View) -> list[Tensor]:
        """Return each backbone's greedy coreset of one view, or all its patches if `max_count` is 0."""
        image = images[[view.image_index]]  # a copy, as in the cache, since other strides change the rounding
        transform = view.transform

        @cache
        def embed_view() -> list[Tensor]:
            if transform == Transform():  # the whole grid is cached too, for the fold that scores this image
                return self._embed_image(image)
            transformed_image = transform.apply_to_image(image[0])[None]
            return [backbone.embed_patches(transformed_image) for backbone in self._backbones]

        def select_candidates(backbone_index: int, _: Floats) -> Tensor:
            patches = embed_view()[backbone_index].flatten(0, 2)
            if 0 < max_count < len(patches):
                projection = _draw_projection(patches, torch.Generator().manual_seed(0))
                patches = patches[select_greedy_coreset(apply_linear(patches, projection), max_count, 0)]
            return patches[None]

        return [
            get_cached_embeddings(
                partial(select_candidates, index), image, self._device, f"{name}{max_count}{transform}"
            )[0]
            for index, name in enumerate(BACKBONE_NAMES)
        ]

    def _embed_image(self, image: Floats) -> list[Tensor]:
        """Return each backbone's patch grid `(1, h, w, D)` for a batch of one image."""
        return [
            get_cached_embeddings(backbone.embed_patches, image, self._device, name)
            for name, backbone in zip(BACKBONE_NAMES, self._backbones, strict=True)
        ]

    def _create_bank_builder(self, patches: Tensor, view_count: int, generator: torch.Generator) -> MemoryBankBuilder:
        patch_count = len(patches) * view_count
        projection = _draw_projection(patches, generator)
        start_row = int(torch.randint(patch_count, (1,), generator=generator))
        return MemoryBankBuilder(self.settings.bank_size, patch_count, projection, start_row)

    def _compute_distance_map(self, image: Floats) -> Floats:
        resnet_map, dinov2_map = (
            bank.compute_scaled_distances(grid.flatten(0, 2)).view(1, *grid.shape[:3])
            for bank, grid in zip(self._banks, self._embed_image(image), strict=True)
        )
        dinov2_map = functional.interpolate(dinov2_map, resnet_map.shape[2:], mode="bilinear")
        return np.asarray((resnet_map + dinov2_map)[0, 0].numpy() / 2)


def _draw_projection(patches: Tensor, generator: torch.Generator) -> Tensor:
    """Return random orthonormal rows, in whose span a coreset of such patches is selected."""
    gaussian_matrix = torch.randn(patches.shape[1], _CORESET_DIMENSIONS, generator=generator)
    orthonormal_basis: Tensor = torch.linalg.qr(gaussian_matrix).Q
    return orthonormal_basis.T.to(patches.device)
