"""Build a feature extractor from any timm model, and load its weights."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import timm
import torch
from timm.layers import Format
from torch import Tensor, nn
from torch.nn import functional

from fairad.embeddings import resnet
from fairad.runtime.tensors import IMAGENET_MEAN, IMAGENET_STD
from fairad_schemas.errors import InputError, format_suggestion

_STAGE_NAMES = resnet.LAYER_NAMES[1:]
_FIRST_STAGE_STRIDE = 4


class _NetworkInput(NamedTuple):
    """The input that a network requires. The fields are stored with its weights."""

    input_shape: Tensor
    input_mean: Tensor
    input_std: Tensor


class TimmFeatureExtractor(nn.Module):
    """Maps ImageNet-normalized pixels to one `(N, C, h, w)` feature map for each layer, in network order.

    Args:
        name: The timm model, with or without the tag of its weights.
        layers: Names of timm's feature layers, or of a ResNet's stages.
        state: The pretrained weights if there is an `image_shape`, and otherwise the `weights` of an earlier instance.
        image_shape: The height and the width of the images.
    """

    def __init__(
        self, name: str, layers: Sequence[str], state: dict[str, Tensor], image_shape: Sequence[int] | None
    ) -> None:
        super().__init__()
        template = _create_template(name)
        feature_infos = template.feature_info.info
        indices = sorted({_get_layer_index(name, layer, feature_infos) for layer in layers})
        self._input: _NetworkInput | None = None
        if image_shape:
            stride = feature_infos[indices[-1]]["reduction"]
            self._input = _get_required_input(template.pretrained_cfg, image_shape, stride)
        elif state.keys() >= set(_NetworkInput._fields):  # a fit without these has no input conversion
            self._input = _NetworkInput(*(state[key] for key in _NetworkInput._fields))

        arguments: dict[str, Any] = {"features_only": True, "out_indices": indices}
        self._input_shape = self._input.input_shape.tolist() if self._input else None
        if self._input_shape and template.pretrained_cfg.get("fixed_input_size"):
            arguments["img_size"] = tuple(self._input_shape)
        if image_shape:
            self.network = _create_pretrained_network(name, arguments, state)
        else:
            self.network = timm.create_model(name, **arguments)
            self.network.load_state_dict({key: state[key] for key in self._get_network_state()}, strict=False)

        imagenet_mean = torch.tensor(IMAGENET_MEAN)
        imagenet_std = torch.tensor(IMAGENET_STD)
        mean = self._input.input_mean if self._input else imagenet_mean
        std = self._input.input_std if self._input else imagenet_std
        self.scale = nn.Buffer((imagenet_std / std).view(3, 1, 1))
        self.offset = nn.Buffer(((imagenet_mean - mean) / std).view(3, 1, 1))
        # A copy, because safetensors rejects tensors that share memory.
        self.weights = {key: tensor.contiguous().clone() for key, tensor in self._get_network_state().items()}
        self.weights |= self._input._asdict() if self._input else {}

    def forward(self, pixels: Tensor) -> list[Tensor]:
        if self._input_shape and list(pixels.shape[2:]) != self._input_shape:
            pixels = functional.interpolate(pixels, self._input_shape, mode="bilinear")
        feature_maps = self.network(pixels * self.scale + self.offset)
        if getattr(self.network, "output_fmt", None) == Format.NHWC:
            return [features.permute(0, 3, 1, 2) for features in feature_maps]
        return list(feature_maps)

    def _get_network_state(self) -> dict[str, Tensor]:
        return {key: tensor for key, tensor in self.network.state_dict().items() if "num_batches" not in key}


def _create_template(name: str) -> Any:
    """Return the feature extractor without weights."""
    if not timm.is_model(name):
        raise InputError(f"patchcore.backbone: timm has no '{name}'. {format_suggestion(name, timm.list_models())}")
    try:
        return timm.create_model(name, features_only=True, device="meta")
    except (RuntimeError, AssertionError, AttributeError) as error:  # an unknown tag, or no feature maps
        raise InputError(f"patchcore.backbone: timm cannot extract feature maps from '{name}' ({error}).") from error


def _get_layer_index(name: str, layer: str, feature_infos: Sequence[dict[str, Any]]) -> int:
    """The name of a ResNet's stage selects the corresponding layer, so the default layers suit every backbone."""
    layer_names = [info["module"] for info in feature_infos]
    if layer in layer_names:
        return layer_names.index(layer)
    if layer in _STAGE_NAMES:
        stage_index = _STAGE_NAMES.index(layer)
        strides = [info["reduction"] for info in feature_infos]
        if len(set(strides)) == 1:  # a plain transformer: each quarter of its blocks is a stage
            return math.ceil(len(strides) * (stage_index + 1) / len(_STAGE_NAMES)) - 1
        stage_stride = _FIRST_STAGE_STRIDE << stage_index
        if indices := [index for index, stride in enumerate(strides) if stride == stage_stride]:
            return indices[-1]
    raise InputError(f"patchcore.layers: {name} has no '{layer}'. Its layers are {', '.join(layer_names)}.")


def _get_required_input(pretrained_config: dict[str, Any], image_shape: Sequence[int], stride: int) -> _NetworkInput:
    # A network without padding would ignore the pixels beyond the last multiple of its stride.
    input_shape = [math.ceil(length / stride) * stride for length in image_shape]
    return _NetworkInput(
        input_shape=torch.tensor(input_shape),
        input_mean=torch.tensor(pretrained_config.get("mean", IMAGENET_MEAN), dtype=torch.float32),
        input_std=torch.tensor(pretrained_config.get("std", IMAGENET_STD), dtype=torch.float32),
    )


def _create_pretrained_network(name: str, arguments: dict[str, Any], state: dict[str, Tensor]) -> nn.Module:
    """Let timm rename the keys and resample the position embeddings. Raise `KeyError` if `state` lacks a tensor."""

    def add_load_hook(parent: nn.Module, *_: object) -> None:
        parent.register_load_state_dict_pre_hook(_fill_missing_tensors)

    # timm loads a feature extractor with strict=False, which would silently keep random values.
    with nn.modules.module.register_module_module_registration_hook(add_load_hook):
        try:
            network: nn.Module = timm.create_model(
                name, pretrained=True, pretrained_cfg_overlay={"state_dict": dict(state)}, **arguments
            )
        except RuntimeError as error:
            if "img_size" not in arguments:
                raise
            raise InputError(
                f"timm cannot load the weights into {name} for inputs of shape {arguments['img_size']}. "
                f"Check the weights, or set patchcore.input_size to the size at which they were trained. {error}"
            ) from error
    for key, tensor in network.state_dict().items():
        if tensor.isnan().any():
            raise KeyError(key)
    return network


def _fill_missing_tensors(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for key, tensor in module.state_dict(prefix=prefix).items():
        if key not in state and tensor.is_floating_point():
            tensor.fill_(math.nan)
