"""Winograd's F(4×4, 3×3) convolution (Lavin and Gray, 2016), in float32. It needs a quarter of the multiplications.

oneDNN has only the direct algorithm, which already runs at the peak of an AVX2 processor.
"""

import copy
import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_OUTPUT_TILE_SIZE = 4
_INPUT_TILE_SIZE = 6
_INTERPOLATION_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])
"""These have a lower rounding error than the usual 0, ±1 and ±2. The sixth point is infinity."""

# Below these limits, the transforms cost as much as they save.
_MIN_CHANNEL_COUNT = 64
_MIN_TILES_PER_IMAGE = 16


class WinogradConv2d(nn.Module):
    """Computes a 3×3 convolution that has a bias, a stride of 1 and a padding of 1. The output is channels-last."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self._conv = conv
        output_transform = _build_evaluation_matrix(_OUTPUT_TILE_SIZE).T
        self._output_transform = torch.kron(output_transform.contiguous(), output_transform.contiguous()).float()
        self._input_transform = _build_interpolation_matrix().float()

    def forward(self, inputs: Tensor) -> Tensor:
        image_count, channel_count, height, width = inputs.shape
        row_count = math.ceil(height / _OUTPUT_TILE_SIZE)
        column_count = math.ceil(width / _OUTPUT_TILE_SIZE)
        if row_count * column_count < _MIN_TILES_PER_IMAGE:
            outputs: Tensor = self._conv(inputs)
            return outputs

        padding = (0, 0, 1, 1 + -width % _OUTPUT_TILE_SIZE, 1, 1 + -height % _OUTPUT_TILE_SIZE)
        tiles = functional.pad(inputs.permute(0, 2, 3, 1), padding)
        for dimension in (1, 2):
            tiles = tiles.unfold(dimension, _INPUT_TILE_SIZE, _OUTPUT_TILE_SIZE)
        # With the position in a tile outermost, each transform is a matrix product over all tiles and channels.
        tiles = self._input_transform @ tiles.permute(4, 5, 0, 1, 2, 3).reshape(_INPUT_TILE_SIZE, -1)
        tiles = self._input_transform @ tiles.view(_INPUT_TILE_SIZE, _INPUT_TILE_SIZE, -1)
        products = tiles.view(_INPUT_TILE_SIZE**2, -1, channel_count) @ self._transformed_weight
        tiles = self._output_transform @ products.flatten(1)
        tiles = tiles.view(_OUTPUT_TILE_SIZE, _OUTPUT_TILE_SIZE, image_count, row_count, column_count, -1)
        tiles = tiles.permute(2, 3, 0, 4, 1, 5)

        assert self._conv.bias is not None
        outputs = torch.add(tiles, self._conv.bias, out=tiles.new_empty(tiles.shape))
        return outputs.flatten(3, 4).flatten(1, 2)[:, :height, :width].permute(0, 3, 1, 2)

    @cached_property
    def _transformed_weight(self) -> Tensor:
        """Of shape `(36, input channels, output channels)`."""
        # Scaling here leaves the two transforms of the data with coefficients that are exact in float32.
        scales = (_build_interpolation_matrix() * _build_evaluation_matrix(_INPUT_TILE_SIZE)).sum(dim=1, keepdim=True)
        transform = _build_evaluation_matrix(3) / scales
        weight = self._conv.weight.permute(2, 3, 1, 0).double()
        return (torch.kron(transform, transform) @ weight.reshape(9, -1)).float().view(-1, *weight.shape[2:])


def convert_to_winograd(network: nn.Module) -> nn.Module:
    """Return a copy for inference on a CPU, with `WinogradConv2d` in place of each convolution that it can compute."""
    converted = copy.deepcopy(network).requires_grad_(False)
    for name, layer in list(converted.named_modules()):
        if type(layer) is nn.Conv2d and _is_supported(layer):
            converted.set_submodule(name, WinogradConv2d(layer))
    return converted


def _is_supported(conv: nn.Conv2d) -> bool:
    has_unit_geometry = conv.stride == conv.padding == conv.dilation == (1, 1) and conv.padding_mode == "zeros"
    is_dense = conv.groups == 1 and conv.in_channels >= _MIN_CHANNEL_COUNT
    return conv.kernel_size == (3, 3) and has_unit_geometry and is_dense and conv.bias is not None


def _build_evaluation_matrix(coefficient_count: int) -> Tensor:
    """Return the matrix that evaluates a polynomial at the six points."""
    finite_rows = np.vander(_INTERPOLATION_POINTS, coefficient_count, increasing=True)
    return torch.from_numpy(np.vstack([finite_rows, np.eye(coefficient_count)[-1]]))


def _build_interpolation_matrix() -> Tensor:
    """Return, for each of the six points, the monic polynomial whose roots are the other finite points."""
    matrix = np.zeros((_INPUT_TILE_SIZE, _INPUT_TILE_SIZE))
    for index, row in enumerate(matrix):
        coefficients = np.poly([point for other, point in enumerate(_INTERPOLATION_POINTS) if other != index])
        row[: len(coefficients)] = coefficients[::-1]
    return torch.from_numpy(matrix)
