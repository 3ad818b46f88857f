"""Utilities for all torch models: device selection, input normalization and a fast linear layer."""

import torch
from torch import Tensor, nn

from fairad.runtime import progress
from fairad.runtime.device_probe import find_device_error
from fairad.runtime.tf32 import disable_tf32
from fairad_schemas.arrays import Floats
from fairad_schemas.errors import InputError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

_GPU_DEVICE_TYPES = ("cuda", "mps")


def resolve_torch_device(name: str) -> torch.device:
    """Return the device for a `--device` value, configured for deterministic float32 without TF32."""
    if name != "cpu":
        disable_tf32()  # before the probe initializes cuBLAS
    if name == "auto":
        name = _select_usable_device_type()
    elif name != "cpu" and not _is_available(name):
        raise InputError(f"--device {name}: torch finds no such device on this machine.")
    elif name != "cpu" and (error := find_device_error(name)):
        raise InputError(f"--device {name}: torch cannot compute on this device ({error}). Pass --device cpu.")
    if name == "cuda":
        torch.backends.cudnn.deterministic = True
    return torch.device(name)


def _select_usable_device_type() -> str:
    for device_type in filter(_is_available, _GPU_DEVICE_TYPES):
        error = find_device_error(device_type)
        if error is None:
            return device_type
        progress.print_message(f"--device auto skips {device_type}, on which torch cannot compute ({error}).")
    return "cpu"


def _is_available(gpu_device_type: str) -> bool:
    return torch.cuda.is_available() if gpu_device_type == "cuda" else torch.backends.mps.is_available()


def to_imagenet_tensor(images: Floats, device: torch.device) -> Tensor:
    """Convert `(N, H, W, 3)` pixels to a normalized `(N, 3, H, W)` tensor in channels-last memory format."""
    pixels = torch.tensor(images, device=device)
    # Normalize whole rows: broadcasting over a dimension of size 3 is not vectorized.
    mean = pixels.new_tensor(IMAGENET_MEAN * pixels.shape[2])
    std = pixels.new_tensor(IMAGENET_STD * pixels.shape[2])
    pixels.flatten(2).sub_(mean).div_(std)
    return pixels.permute(0, 3, 1, 2)


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias`. A CPU uses oneDNN, which is twice as fast as torch's default on AMD."""
    if inputs.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return nn.functional.linear(inputs, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return product


def prepare_for_inference(network: nn.Module, device: torch.device) -> nn.Module:
    for name, layer in list(network.named_modules()):
        if type(layer) is nn.Linear:
            network.set_submodule(name, _OneDnnLinear(layer))
    return network.requires_grad_(False).eval().to(device)


class _OneDnnLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return apply_linear(inputs, self.weight, self.bias)
