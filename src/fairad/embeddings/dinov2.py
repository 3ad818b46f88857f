"""DINOv2 image embeddings (Oquab et al., 2023): the class token, concatenated with the mean patch token."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps

from fairad.data.images import convert_to_uint8
from fairad.runtime.hub import resolve_dinov2_weights
from fairad_schemas.arrays import Array, Floats
from fairad_warehouse.files import compute_file_sha256

FramingMode = Literal["letterbox", "centre_crop", "greyscale"]

_INPUT_SIZE = 224
_CPU_BATCH_SIZE = 2
_PADDING_COLOR = (124, 116, 104)  # the ImageNet mean, which normalizes to zero
_EMBEDDING_VERSION = 1
"""Part of the cache key: increment it when a change to this module alters the embeddings."""


@dataclass(frozen=True)
class Dinov2Embedder:
    size: Literal["small", "base"]
    framing: FramingMode = "letterbox"
    weights: Path | None = None
    device: str = "cpu"

    @cached_property
    def name(self) -> str:
        """The cache key. Its last two fields are the embedding version and the digest of the weights."""
        fields = ["dinov2", self.size, self.framing]
        if self.device != "cpu":
            fields.append(self.device)
        return "-".join([*fields, str(_EMBEDDING_VERSION), self._weights_digest[:16]])

    @property
    def changed_settings(self) -> dict[str, str]:
        """The settings that identify custom weights in a model's label."""
        return {"weights": self._weights_digest[:8]} if self.weights else {}

    def is_compatible_with(self, name: str) -> bool:
        """Return whether the embedder called `name` has the same embedding version and weights, on any device."""
        return self.name.rsplit("-", 2)[1:] == name.rsplit("-", 2)[1:]

    def preprocess_image(self, pixels: Array) -> Floats:
        image = Image.fromarray(convert_to_uint8(pixels))
        output_size = (_INPUT_SIZE, _INPUT_SIZE)
        if self.framing == "greyscale":
            image = image.convert("L").convert("RGB")
        if self.framing == "centre_crop":
            image = ImageOps.fit(image, output_size)
        else:
            width, height = (max(round(length * _INPUT_SIZE / max(image.size)), 1) for length in image.size)
            image = ImageOps.pad(image.resize((width, height)), output_size, color=_PADDING_COLOR)
        return np.asarray(image, np.float32) / np.float32(255)

    def load_network(self) -> Any:
        """Return the network, and load it on the first call."""
        return self._network

    def compute_embeddings(self, batch: Floats) -> Floats:
        import torch

        from fairad.runtime.tensors import resolve_torch_device, to_imagenet_tensor
        from fairad.runtime.torch_threads import map_in_torch_threads

        network = self.load_network()
        device = resolve_torch_device(self.device)
        chunk_size = _CPU_BATCH_SIZE if device.type == "cpu" else len(batch)

        @torch.inference_mode()
        def embed_chunk(start: int) -> Floats:
            tokens = network.forward_features(to_imagenet_tensor(batch[start : start + chunk_size], device))
            class_tokens = tokens[:, 0]
            mean_patch_tokens = tokens[:, 1:].mean(dim=1)
            return np.asarray(torch.cat([class_tokens, mean_patch_tokens], dim=1).cpu())

        return np.concatenate(list(map_in_torch_threads(embed_chunk, range(0, len(batch), chunk_size), device)))

    @cached_property
    def _weights_file(self) -> Path:
        return resolve_dinov2_weights(self.size, self.weights, "--set weights")

    @cached_property
    def _weights_digest(self) -> str:
        return compute_file_sha256(self._weights_file)

    @cached_property
    def _network(self) -> Any:
        from fairad.embeddings.vision_transformer import load_dinov2_network
        from fairad.runtime.tensors import prepare_for_inference, resolve_torch_device

        network = load_dinov2_network(self.size, self._weights_file, (_INPUT_SIZE, _INPUT_SIZE))
        return prepare_for_inference(network, resolve_torch_device(self.device))
