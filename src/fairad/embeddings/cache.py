"""Embed images in batches, and cache the embeddings in the warehouse, in shards that several processes can share."""

import uuid
import zipfile
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Protocol

import numpy as np

from fairad.runtime import progress
from fairad.runtime.threads import map_in_threads, map_or_raise
from fairad_schemas.arrays import Array, Floats
from fairad_schemas.errors import create_corrupt_cache_error
from fairad_warehouse.files import write_file_atomically
from fairad_warehouse.store import Warehouse

_BATCH_SIZE = 32
_SHARD_SIZE = 256


class Embedder(Protocol):
    @property
    def name(self) -> str:
        """The cache key. It must identify everything that affects the embeddings."""

    def preprocess_image(self, pixels: Array) -> Floats:
        """Prepare one image. This is called from several threads."""

    def compute_embeddings(self, batch: Floats) -> Floats: ...


def embed_images(
    embedder: Embedder, warehouse: Warehouse, keys: Sequence[str], read_image: Callable[[int], Array]
) -> Floats:
    """Return one embedding per key, and compute only those that are not in the warehouse's cache.

    Args:
        embedder: Computes the missing embeddings.
        warehouse: Contains the cache.
        keys: The content hash of each image.
        read_image: Decodes the image at an index of `keys`.
    """
    directory = warehouse.cache_directory / "embeddings" / embedder.name
    embeddings = _load_shards(directory, set(keys))
    missing_indices = list({key: index for index, key in enumerate(keys) if key not in embeddings}.values())
    # Decoding is much cheaper than embedding, so report unreadable files first.
    map_or_raise(lambda index: read_image(index).shape, missing_indices, "Checking images", "The data")

    task_name = f"Embedding ({embedder.name.rpartition('-')[0]})"
    unsaved_embeddings: dict[str, Floats] = {}
    for indices, batch_embeddings in _iter_embedding_batches(embedder, missing_indices, read_image, task_name):
        for index, embedding in zip(indices, batch_embeddings, strict=True):
            unsaved_embeddings[keys[index]] = embedding
        is_last_batch = indices[-1] == missing_indices[-1]
        if len(unsaved_embeddings) >= _SHARD_SIZE or is_last_batch:
            _save_shard(directory, unsaved_embeddings)
            embeddings |= unsaved_embeddings
            unsaved_embeddings = {}
    return np.stack([embeddings[key] for key in keys])


def embed_images_uncached(embedder: Embedder, image_count: int, read_image: Callable[[int], Array]) -> Floats:
    batches = _iter_embedding_batches(embedder, range(image_count), read_image, "Embedding")
    return np.concatenate([embeddings for _, embeddings in batches])


def _iter_embedding_batches(
    embedder: Embedder, indices: Sequence[int], read_image: Callable[[int], Array], task_name: str
) -> Iterator[tuple[Sequence[int], Floats]]:
    """Yield each batch's indices and embeddings, and report progress."""
    index_batches = list(batched(indices, _BATCH_SIZE, strict=False))
    for batch_indices in progress.track_progress(index_batches, task_name, len(index_batches)):
        images = map_in_threads(lambda index: embedder.preprocess_image(read_image(index)), batch_indices)
        yield batch_indices, embedder.compute_embeddings(np.stack(images))


def _save_shard(directory: Path, embeddings: dict[str, Floats]) -> None:
    shard_file = directory / f"{uuid.uuid4().hex}.npz"
    with write_file_atomically(shard_file) as temporary_file, temporary_file.open("wb") as stream:
        np.savez(stream, keys=list(embeddings), vectors=list(embeddings.values()))


def _load_shards(directory: Path, requested_keys: set[str]) -> dict[str, Floats]:
    """Return the contents of each shard that has one of `requested_keys`."""
    embeddings: dict[str, Floats] = {}
    for shard_file in sorted(directory.glob("*.npz")):
        try:
            with shard_file.open("rb") as stream, np.load(stream) as shard:
                shard_keys = shard["keys"].tolist()
                if requested_keys.intersection(shard_keys):
                    embeddings.update(zip(shard_keys, shard["vectors"], strict=True))
        except FileNotFoundError:  # `prune` has deleted it since the listing
            continue
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise create_corrupt_cache_error(shard_file) from error
    return embeddings
