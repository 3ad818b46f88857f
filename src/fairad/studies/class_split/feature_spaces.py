"""The feature spaces in which neighbors are searched and scorers are fitted."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fairad.data.images import convert_to_uint8
from fairad.data.manifest import normalize_unicode
from fairad.data.resize import resize_image
from fairad.embeddings.cache import embed_images
from fairad.embeddings.dinov2 import Dinov2Embedder
from fairad.runtime.memory import check_memory_limit
from fairad.runtime.threads import map_or_raise
from fairad.studies.class_split.design import ClassSplitDesign
from fairad.studies.class_split.user_components import UserComponent
from fairad_schemas.arrays import Array
from fairad_schemas.errors import InputError
from fairad_schemas.settings import VaeSettings
from fairad_warehouse.store import Warehouse

BUILTIN_SPACES = ("pixel", "vae", "dinov2", "embedding")

_DEFAULT_IMAGE_SIZE = 64
_MAX_NATIVE_PIXEL_COUNT = 96 * 96
_BYTES_PER_VALUE = 16  # the samples, plus one round's copies for the neighbor search and the Isolation Forest


@dataclass(frozen=True)
class FeatureSpace:
    name: str
    dinov2: Dinov2Embedder
    vae_settings: VaeSettings
    embeddings_file: Path | None = None
    user_component: UserComponent | None = None

    @property
    def is_trainable(self) -> bool:
        """Whether the space is retrained on the normal training samples of each round."""
        return self.user_component.is_trainable if self.user_component else self.name == "vae"

    @property
    def non_default_settings(self) -> dict[str, Any]:
        if self.name == "dinov2":
            return {"size": self.dinov2.size} | self.dinov2.changed_settings
        if self.name == "embedding" and self.embeddings_file:
            return {"file": normalize_unicode(self.embeddings_file.stem)}
        return self.vae_settings.get_overrides() if self.name == "vae" else {}


class SampleReader:
    """Reads the samples of a design. Spaces with the same image size share one pixel array."""

    def __init__(self, design: ClassSplitDesign, warehouse: Warehouse) -> None:
        self._design = design
        self._warehouse = warehouse
        self._pixel_cache: dict[int | None, tuple[ClassSplitDesign, Array]] = {}

    def read_samples(self, space: FeatureSpace) -> tuple[ClassSplitDesign, Array]:
        """Return the design that applies to `space`, and its features or, for a VAE or custom space, its inputs."""
        design = self._design
        dataset = design.dataset
        if space.name == "dinov2":
            return design, self._embed_samples(space.dinov2)
        if dataset.embeddings is not None and (space.name == "embedding" or not dataset.images):
            return design, dataset.embeddings[design.sample_indices]

        input_size = space.user_component.input_size if space.user_component else None
        if input_size not in self._pixel_cache:
            self._pixel_cache[input_size] = _read_pixels(design, input_size or design.protocol.image_size)
        pixel_design, pixels = self._pixel_cache[input_size]
        if not space.user_component:
            return pixel_design, pixels.reshape(len(pixels), -1)
        # The `input_size` of a custom representation is one of its settings, so it does not change the protocol.
        return (design if input_size else pixel_design), pixels

    def _embed_samples(self, embedder: Dinov2Embedder) -> Array:
        dataset = self._design.dataset
        sample_indices = self._design.sample_indices.tolist()

        def read_rgb_pixels(index: int) -> Array:
            pixels = dataset.read_pixels(sample_indices[index])
            return pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)

        hashes = [dataset.hashes[index] for index in sample_indices]
        return embed_images(embedder, self._warehouse, hashes, read_rgb_pixels)


def _read_pixels(design: ClassSplitDesign, image_size: int | None) -> tuple[ClassSplitDesign, Array]:
    """Return the design and its uint8 pixels.

    If `image_size` is None and the images are large or differ in size, they are resized to `_DEFAULT_IMAGE_SIZE`,
    which the protocol of the returned design records.
    """
    dataset = design.dataset
    sample_indices = design.sample_indices.tolist()
    first_shape = dataset.read_pixels(sample_indices[0]).shape
    height, width, channel_count = first_shape
    if image_size is None and height * width > _MAX_NATIVE_PIXEL_COUNT:
        return _read_pixels_at_default_size(design)

    pixel_count = image_size * image_size if image_size else height * width
    byte_count = len(sample_indices) * pixel_count * channel_count * _BYTES_PER_VALUE
    hint = "Lower --set protocol.image_size, or use fewer samples with --set protocol.subsample=N."
    check_memory_limit(byte_count, f"{dataset.name} in pixel space", hint)

    def read_sample(index: int) -> Array | None:
        pixels = convert_to_uint8(dataset.read_pixels(index))
        if image_size:
            return resize_image(pixels, image_size, image_size).round().astype(np.uint8)
        return pixels if pixels.shape == first_shape else None

    if dataset.images and isinstance(dataset.images[0], np.ndarray):  # already decoded, so threads would not help
        images = [read_sample(index) for index in sample_indices]
    else:
        images = map_or_raise(read_sample, sample_indices, "Reading images", dataset.name)
    same_size_images = [image for image in images if image is not None]
    if len(same_size_images) < len(images):
        return _read_pixels_at_default_size(design)
    if len({image.shape for image in same_size_images}) > 1:
        raise InputError(f"{dataset.name} contains both grayscale and color arrays; convert them to one format.")
    return design, np.stack(same_size_images)


def _read_pixels_at_default_size(design: ClassSplitDesign) -> tuple[ClassSplitDesign, Array]:
    protocol = design.protocol.model_copy(update={"image_size": _DEFAULT_IMAGE_SIZE})
    return _read_pixels(replace(design, protocol=protocol), _DEFAULT_IMAGE_SIZE)
