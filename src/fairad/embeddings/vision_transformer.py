"""Load the DINOv2 vision transformer for a fixed input shape."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from fairad_schemas.errors import InputError

PATCH_SIZE = 14


def load_dinov2_network(size: str, weights_file: Path, input_shape: tuple[int, int]) -> Any:
    import timm
    from timm.models.vision_transformer import checkpoint_filter_fn

    architecture = f"vit_{size}_patch{PATCH_SIZE}_dinov2.lvd142m"
    network = timm.create_model(architecture, img_size=input_shape, num_classes=0, device="meta")
    try:
        network.load_state_dict(checkpoint_filter_fn(load_file(weights_file), network), assign=True)
    except (SafetensorError, RuntimeError) as error:
        raise InputError(f"{weights_file} is not a safetensors file of timm's {architecture}.") from error
    return network
