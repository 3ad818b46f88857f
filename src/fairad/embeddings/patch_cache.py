"""A temporary cache of a detector's patch embeddings, in one file per image, for the seeds and folds of a command."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fairad_schemas.arrays import Floats

if TYPE_CHECKING:
    import torch

_patch_cache_directory: ContextVar[Path | None] = ContextVar("patch_cache_directory", default=None)


@contextmanager
def use_embedding_cache(directory: Path | None) -> Iterator[None]:
    """Make `get_cached_embeddings` use `directory`, which must belong to a single model. None disables the cache."""
    with _patch_cache_directory.set(directory):
        yield


def get_cached_embeddings(
    embed_batch: Callable[[Floats], torch.Tensor], images: Floats, device: torch.device, network_name: str = ""
) -> torch.Tensor:
    """Return `embed_batch(images)`, using the active cache. `network_name` separates the networks of one detector."""
    import torch

    directory = _patch_cache_directory.get()
    if directory is None:
        return embed_batch(images)
    digests = (hashlib.sha256(np.ascontiguousarray(image).data).hexdigest() for image in images)
    files = [directory / f"{network_name}{digest}.npy" for digest in digests]
    missing_indices = [index for index, file in enumerate(files) if not file.exists()]
    if missing_indices:
        directory.mkdir(exist_ok=True)
        # Write atomically: another thread may read the file for a duplicate of the image.
        temporary_file = directory / f"{threading.get_ident()}.npy"
        embeddings = embed_batch(images[missing_indices]).cpu().numpy()
        for index, embedding in zip(missing_indices, embeddings, strict=True):
            np.save(temporary_file, embedding)
            temporary_file.replace(files[index])
    return torch.from_numpy(np.stack([np.load(file) for file in files])).to(device)
