"""PatchCore (Roth et al., 2022). It reproduces anomalib's results with a faster coreset selection and search."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from fairad.detectors import fit_time
from fairad.detectors.anomaly_maps import build_blur_matrix
from fairad.detectors.backbones import ConvolutionalBackbone
from fairad.detectors.base import Detector, MemoryBank
from fairad.embeddings.patch_cache import get_cached_embeddings, use_embedding_cache
from fairad.neighbors.coreset import MemoryBankBuilder, select_greedy_coreset
from fairad.neighbors.search import NearestNeighborIndex
from fairad.runtime import progress
from fairad.runtime.hub import resolve_backbone_weights
from fairad.runtime.memory import iter_array_batches
from fairad.runtime.row_file import RowMatrix, allocate_rows
from fairad.runtime.tensors import apply_linear, resolve_torch_device
from fairad.runtime.torch_threads import map_in_torch_threads
from fairad_schemas.arrays import Floats, Ints
from fairad_schemas.errors import InputError
from fairad_schemas.settings import PatchCoreSettings

if TYPE_CHECKING:
    from onnx import ModelProto

_BATCH_SIZE = 2
_MAX_RETAINED_PATCH_BYTES = 1_500_000_000
_BLUR_SIGMA = 4
_PROJECTION_EPSILON = 0.9  # the distortion in the Johnson-Lindenstrauss bound

_BACKBONE_FILENAME = "backbone.safetensors"
_BANK_FILENAME = "bank.safetensors"


class _PatchBatch(NamedTuple):
    start_row: int
    """The index of the first patch among the patches of all fit images."""
    patches: Tensor


class PatchCore(Detector):
    """Scores an image by its patches' distances to a coreset. The settings are those of `PatchCoreSettings`."""

    def __init__(self, **settings: Any) -> None:
        self.settings = PatchCoreSettings.parse_section(settings, "patchcore")
        self.input_size = self.settings.input_size

    def fit(self, images: Floats, seed: int) -> MemoryBank:
        self._load_backbone(resolve_backbone_weights(self.settings.backbone, self.settings.weights), images.shape[1:3])
        patches_per_image, feature_count = self._backbone.embed_patches(images[:1]).flatten(0, 2).shape
        patch_count = patches_per_image * len(images)
        bank_size = self.settings.bank_size or int(patch_count * self.settings.coreset_ratio)
        if bank_size < 1:
            raise InputError(
                f"patchcore.coreset_ratio={self.settings.coreset_ratio} selects none of the {patch_count} patches. "
                "Increase it."
            )
        is_size_fixed = bool(self.settings.bank_size)
        pass_count = 1 if is_size_fixed or _can_retain_patches(patch_count, feature_count) else 2
        self._print_time_estimate(
            images, fit_time.FitWorkload(len(images), patches_per_image, bank_size, is_size_fixed, pass_count)
        )
        generator = torch.Generator().manual_seed(seed)
        projection = create_sparse_projection(patch_count, feature_count, generator, np.random.RandomState(seed))
        projection = projection.to(self._device)
        start_row = int(torch.randint(patch_count, (1,), generator=generator))
        if is_size_fixed:
            builder = MemoryBankBuilder(bank_size, patch_count, projection, start_row)
            for batch in self._iter_patch_batches(images):
                builder.add_patches(batch.patches)
            self._bank, rows = builder.build_memory_bank()
        else:
            self._bank, rows = self._select_exact_coreset(images, patch_count, bank_size, projection, start_row)
        self._search_index: NearestNeighborIndex | None = None
        return MemoryBank(rows, patches_per_image)

    def score(self, images: Floats) -> tuple[Floats, Floats]:
        grids = self._embed_images(images)
        if self._search_index is None:
            self._search_index = NearestNeighborIndex(self._bank)
        image_count, grid_height, grid_width, _ = grids.shape
        distances, nearest_rows = self._search_index.find_nearest(grids.flatten(0, 2))
        distances = distances.view(image_count, -1)
        nearest_rows = nearest_rows.view(image_count, -1)

        peak_indices = (torch.arange(image_count, device=grids.device), distances.argmax(dim=1))
        peak_patches = grids.flatten(1, 2)[peak_indices]
        weights = self._compute_reweighting_factors(self._search_index, peak_patches, nearest_rows[peak_indices])
        scores = distances[peak_indices] * weights

        distance_grids = distances.view(image_count, grid_height, grid_width).cpu()
        row_matrix = torch.from_numpy(_build_upsampling_matrix(grid_height, images.shape[1]))
        column_matrix = torch.from_numpy(_build_upsampling_matrix(grid_width, images.shape[2]))
        maps = row_matrix @ distance_grids @ column_matrix.T
        return scores.cpu().numpy(), maps.numpy()

    def save(self, directory: Path) -> None:
        save_file(self._backbone.weights, directory / _BACKBONE_FILENAME)
        save_file({"bank": self._bank.cpu()}, directory / _BANK_FILENAME)

    def load(self, directory: Path) -> None:
        self._load_backbone(directory / _BACKBONE_FILENAME)
        self._bank = load_file(directory / _BANK_FILENAME)["bank"].to(self._device)
        self._search_index = NearestNeighborIndex(self._bank)

    def to_onnx(self, shape: tuple[int, int]) -> ModelProto:
        from fairad.deploy.onnx.patchcore import build_patchcore_model

        return build_patchcore_model(
            shape, self._backbone.network, self._bank.numpy(), self.settings.neighbours, _build_upsampling_matrix
        )

    def _load_backbone(self, weights_file: Path, image_shape: tuple[int, ...] | None = None) -> None:
        self._device = resolve_torch_device(self.device)
        self._backbone = ConvolutionalBackbone(
            self.settings.backbone, self.settings.layers, weights_file, self._device, image_shape
        )

    def _print_time_estimate(self, images: Floats, workload: fit_time.FitWorkload) -> None:
        if workload.pair_count < fit_time.MIN_TRIAL_PAIR_COUNT:
            return
        with use_embedding_cache(None):
            rates = fit_time.measure_rates(self._embed_images, images, workload.patches_per_image)
        if message := fit_time.format_time_estimate(workload, rates):
            progress.print_message(message)

    def _embed_images(self, images: Floats) -> Tensor:
        return torch.cat(list(self._iter_patch_grids(images)))

    def _iter_patch_grids(self, images: Floats) -> Iterator[Tensor]:
        embed_batch = partial(get_cached_embeddings, self._backbone.embed_patches, device=self._device)
        return map_in_torch_threads(embed_batch, iter_array_batches(images, _BATCH_SIZE), self._device)

    def _iter_patch_batches(self, images: Floats) -> Iterator[_PatchBatch]:
        batch_starts = range(0, len(images), _BATCH_SIZE)
        batches = progress.track_progress(self._iter_patch_grids(images), "Embedding fit images", len(batch_starts))
        for image_index, grids in zip(batch_starts, batches, strict=True):
            patches_per_image = grids.shape[1] * grids.shape[2]
            yield _PatchBatch(image_index * patches_per_image, grids.flatten(0, 2))

    def _select_exact_coreset(
        self, images: Floats, patch_count: int, bank_size: int, projection: Tensor, start_row: int
    ) -> tuple[Tensor, Ints]:
        """Run the greedy selection over all patches, and return the selected patches and their row indices."""
        feature_count = projection.shape[1]
        # The selection needs only the projections. Patches that exceed the memory limit are embedded a second time.
        retained_batches = None
        if _can_retain_patches(patch_count, feature_count):
            retained_batches = list(self._iter_patch_batches(images))

        def get_batches() -> Iterable[_PatchBatch]:
            return retained_batches or self._iter_patch_batches(images)

        def report_progress(selected_count: int) -> None:
            progress.report_progress("Selecting the coreset", selected_count, bank_size)

        projected_patches = self._project_patches(get_batches(), patch_count, projection)
        rows = select_greedy_coreset(projected_patches, bank_size, start_row, report_progress)
        del projected_patches  # free it before the bank is allocated

        bank = projection.new_empty(bank_size, feature_count)
        selected_rows = torch.from_numpy(rows).to(self._device)
        for batch in get_batches():
            is_in_batch = (batch.start_row <= selected_rows) & (selected_rows < batch.start_row + len(batch.patches))
            bank[is_in_batch] = batch.patches[selected_rows[is_in_batch] - batch.start_row]
        return bank, rows

    def _project_patches(self, batches: Iterable[_PatchBatch], patch_count: int, projection: Tensor) -> RowMatrix:
        projected_patches = allocate_rows(patch_count, len(projection), self._device)

        def project_batch(batch: _PatchBatch) -> None:
            stop_row = batch.start_row + len(batch.patches)
            projected_patches[batch.start_row : stop_row] = apply_linear(batch.patches, projection)

        list(map_in_torch_threads(project_batch, batches, self._device))
        return projected_patches

    def _compute_reweighting_factors(
        self, search_index: NearestNeighborIndex, patches: Tensor, nearest_rows: Tensor
    ) -> Tensor:
        """Return the paper's score weights: 1 minus the softmax of the nearest row's distance among its neighbors'."""
        neighbor_count = min(self.settings.neighbours, len(self._bank))
        if neighbor_count == 1:
            return patches.new_ones(len(patches))
        neighbors = self._bank[search_index.find_reference_neighbors(nearest_rows, neighbor_count)]
        distances: Tensor = torch.linalg.vector_norm(neighbors - patches[:, None], dim=2)
        return 1 - distances.softmax(dim=1)[:, 0]


def create_sparse_projection(
    point_count: int, feature_count: int, generator: torch.Generator, random_state: np.random.RandomState
) -> Tensor:
    """Draw a very sparse random projection (Li et al., 2006), in the order that reproduces anomalib's coreset."""
    epsilon = _PROJECTION_EPSILON
    component_count = max(int(4 * math.log(point_count) / (epsilon**2 / 2 - epsilon**3 / 3)), 1)
    density = 1 / math.sqrt(feature_count)
    projection = torch.zeros(component_count, feature_count)
    for row in projection:
        trial_count = torch.tensor(float(feature_count))
        nonzero_count = int(torch.binomial(trial_count, torch.tensor(density), generator=generator))
        columns = torch.from_numpy(_sample_columns(feature_count, nonzero_count, random_state))
        sign_bits = torch.binomial(torch.ones(nonzero_count), torch.full((nonzero_count,), 0.5), generator=generator)
        row[columns] = sign_bits * 2 - 1
    return projection * (math.sqrt(1 / density) / math.sqrt(component_count))


def _can_retain_patches(patch_count: int, feature_count: int) -> bool:
    return patch_count * feature_count * torch.float32.itemsize <= _MAX_RETAINED_PATCH_BYTES


def _sample_columns(column_count: int, sample_size: int, random_state: np.random.RandomState) -> Ints:
    # In this range scikit-learn uses a permutation too, and importing it takes a second.
    if 0.01 < sample_size / column_count < 0.99:
        return random_state.permutation(column_count)[:sample_size]
    from sklearn.utils.random import sample_without_replacement

    return np.asarray(sample_without_replacement(column_count, sample_size, random_state=random_state))


def _build_upsampling_matrix(grid_size: int, image_size: int) -> Floats:
    """Return the matrix for nearest-neighbor upsampling and a Gaussian blur along one axis."""
    return build_blur_matrix(grid_size, _BLUR_SIGMA, upsampled_size=image_size)
