"""Pretrained networks that map images to grids of patch embeddings, of shape `(N, h, w, D)`."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from fairad.embeddings import resnet
from fairad.embeddings.vision_transformer import PATCH_SIZE, load_dinov2_network
from fairad.embeddings.winograd import convert_to_winograd
from fairad.runtime.tensors import prepare_for_inference, to_imagenet_tensor
from fairad_schemas.arrays import Floats
from fairad_schemas.errors import InputError, format_suggestion


class ConvolutionalBackbone:
    """A ResNet or a timm model, with PatchCore's definition of a patch embedding.

    With `image_shape`, `weights_file` has the pretrained weights. Without it, the file has the saved `weights`.
    """

    def __init__(
        self,
        name: str,
        layers: tuple[str, ...],
        weights_file: Path,
        device: torch.device,
        image_shape: Sequence[int] | None = None,
    ) -> None:
        try:
            network, self.weights = _load_network(name, layers, load_file(weights_file), image_shape)
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise InputError(f"{weights_file} is not a safetensors file of {name}'s weights ({error}).") from error
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.num_batches_tracked = None
        layer_container = getattr(network, "network", network)
        is_resnet = isinstance(getattr(layer_container, "layer1", None), nn.Sequential)
        if is_resnet:
            _fold_batch_norms(network.eval())
        network = network.eval().to(device, torch.float32).to(memory_format=torch.channels_last)
        self.network = _FeatureConcatenator(network)
        # With AVX-512, the direct convolution is twice as fast.
        uses_winograd = is_resnet and device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"
        self._inference_network = convert_to_winograd(self.network) if uses_winograd else self.network
        self._device = device

    @torch.inference_mode()
    def embed_patches(self, images: Floats) -> Tensor:
        grids: Tensor = self._inference_network(to_imagenet_tensor(images, self._device))
        return grids


class TransformerBackbone:
    """DINOv2-S, with its input resized so that there is one patch per `stride` pixels of `image_shape`.

    `blocks` are the zero-based indices of the blocks that are averaged. Later blocks are not computed.
    """

    def __init__(
        self, weights_file: Path, image_shape: tuple[int, int], stride: float, blocks: range, device: torch.device
    ) -> None:
        height, width = (max(round(length / stride), 1) * PATCH_SIZE for length in image_shape)
        self.input_shape = (height, width)
        self._blocks = blocks
        self._weights_file = weights_file
        self._device = device
        network = self.build_unoptimized_network()
        self.weights = {key: tensor.contiguous() for key, tensor in network.transformer.state_dict().items()}
        self._network = prepare_for_inference(network, device)

    def build_unoptimized_network(self) -> _TokenAverager:
        return _TokenAverager(load_dinov2_network("small", self._weights_file, self.input_shape), self._blocks)

    @torch.inference_mode()
    def embed_patches(self, images: Floats) -> Tensor:
        pixels = to_imagenet_tensor(images, self._device)
        pixels = functional.interpolate(pixels, self.input_shape, mode="bilinear", antialias=True)
        grids: Tensor = self._network(pixels)
        return grids


class _FeatureConcatenator(nn.Module):
    """Average-pools each feature map 3×3, resizes it to the first one's grid, and concatenates the channels."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, pixels: Tensor) -> Tensor:
        first_map, *deeper_maps = (functional.avg_pool2d(features, 3, 1, 1) for features in self.layers(pixels))
        grid_shape = first_map.shape[-2:]
        resized_maps = [functional.interpolate(features, grid_shape, mode="bilinear") for features in deeper_maps]
        return torch.cat([features.permute(0, 2, 3, 1) for features in (first_map, *resized_maps)], dim=3)


class _TokenAverager(nn.Module):
    """Averages each patch's L2-normalized tokens over `blocks`, and L2-normalizes the result."""

    def __init__(self, transformer: Any, blocks: range) -> None:
        super().__init__()
        self.transformer: Any = transformer
        self._blocks = list(blocks)

    def forward(self, pixels: Tensor) -> Tensor:
        block_outputs = self.transformer.forward_intermediates(
            pixels, indices=self._blocks, norm=True, stop_early=True, output_fmt="NLC", intermediates_only=True
        )
        token_sums = torch.stack([functional.normalize(tokens, dim=2) for tokens in block_outputs]).sum(dim=0)
        image_count, _, height, width = pixels.shape
        return functional.normalize(token_sums, dim=2).view(image_count, height // PATCH_SIZE, width // PATCH_SIZE, -1)


def _load_network(
    name: str, layers: tuple[str, ...], state: dict[str, Tensor], image_shape: Sequence[int] | None
) -> tuple[nn.Module, dict[str, Tensor]]:
    """Return the feature extractor, and the tensors that restore it."""
    if config := resnet.RESNET_CONFIGS.get(name):
        network = resnet.ResNet(config, _get_layer_indices(name, layers, resnet.LAYER_NAMES))
        weights = {key: state[key] for key in network.state_dict() if "num_batches" not in key}
        network.load_state_dict(weights, strict=False, assign=True)
        return network, weights
    from fairad.embeddings.timm_features import TimmFeatureExtractor

    extractor = TimmFeatureExtractor(name, layers, state, image_shape)
    return extractor, extractor.weights


def _get_layer_indices(name: str, layers: tuple[str, ...], available_layers: Sequence[str]) -> list[int]:
    for layer in layers:
        if layer not in available_layers:
            raise InputError(f"patchcore.layers: {name} has no '{layer}'. {format_suggestion(layer, available_layers)}")
    return [available_layers.index(layer) for layer in layers]


def _fold_batch_norms(network: nn.Module) -> None:
    """Valid for a ResNet, where a batch norm that is registered after a convolution applies only to its output."""
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
