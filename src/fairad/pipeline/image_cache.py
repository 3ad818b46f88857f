"""A temporary cache of resized images, previews and masks, so that all models and seeds share one decoding pass."""

import hashlib
import json
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from filelock import FileLock, Timeout

from fairad.detectors.preprocessing import PreprocessedImage, Preprocessing
from fairad_schemas.arrays import Array
from fairad_schemas.digests import compute_short_digest, compute_text_digest
from fairad_warehouse.files import write_text_atomically
from fairad_warehouse.store import Warehouse


@dataclass(frozen=True)
class CachedImage:
    """An image at a model's input size. Its file name is a hash, which reveals no label to the detector."""

    file: Path
    is_16_bit: bool
    original_shape: tuple[int, int]

    def load_image(self, preprocessing: Preprocessing, digests: list[str] | None = None) -> PreprocessedImage:
        """Load the image. If `digests` is given, append the digest of the array that was read."""
        resized = np.load(self.file)
        if digests is not None:
            digests.append(_compute_array_digest(resized))
        return PreprocessedImage(preprocessing.scale_intensity(resized, self.is_16_bit), self.original_shape)


@dataclass(frozen=True)
class ImageCache:
    directory: Path

    @classmethod
    def from_category(cls, scratch_directory: Path, category_name: str) -> Self:
        return cls(scratch_directory / compute_text_digest(category_name)[:16])

    def get_image_file(self, pixel_sha256: str, preprocessing: Preprocessing) -> Path:
        resize_digest = compute_short_digest(preprocessing.model_dump(exclude={"white_level"}))
        return self.directory / f"{pixel_sha256}.{resize_digest}.npy"

    def get_preview_file(self, pixel_sha256: str) -> Path:
        return self.directory / f"{pixel_sha256}.jpg"

    def get_thumbnail_file(self, path: str) -> Path:
        return self.directory / f"thumbnail-{compute_text_digest(path)[:32]}.npz"

    def get_mask_file(self, path: str) -> Path:
        return self.directory / f"mask-{compute_text_digest(path)[:32]}.npy"

    def save_image(self, pixel_sha256: str, preprocessing: Preprocessing, resized: Array) -> None:
        np.save(self.get_image_file(pixel_sha256, preprocessing), resized)
        (self.directory / f"{_compute_array_digest(resized)}.{pixel_sha256}.origin").touch()

    def read_source_hashes(self) -> dict[str, set[str]]:
        """Map the digest of each resized array to the pixel hashes of the images that it was resized from."""
        source_hashes = defaultdict(set)
        for file in self.directory.glob("*.origin"):
            array_digest, pixel_sha256, _ = file.name.split(".")
            source_hashes[array_digest].add(pixel_sha256)
        return source_hashes

    def list_complete_paths(self) -> list[str]:
        """Return the paths of the images whose files are all cached."""
        return list(json.loads(self._index_file.read_bytes())) if self._index_file.exists() else []

    def mark_complete(self, paths: Sequence[str]) -> None:
        write_text_atomically(self._index_file, json.dumps([*self.list_complete_paths(), *paths]))

    def delete_files(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

    @property
    def _index_file(self) -> Path:
        return self.directory / "complete.json"


@contextmanager
def create_scratch_directory(warehouse: Warehouse) -> Iterator[Path]:
    """Yield a directory that is removed on exit, or by the next command if this process is killed."""
    root = warehouse.cache_directory / "scratch"
    for stale_lock_file in root.glob("*.lock"):
        with suppress(Timeout), FileLock(stale_lock_file, blocking=False):
            _remove_scratch_directory(stale_lock_file)
    lock_file = root / f"{uuid.uuid4().hex}.lock"
    with FileLock(lock_file):
        try:
            lock_file.with_suffix("").mkdir()
            yield lock_file.with_suffix("")
        finally:
            _remove_scratch_directory(lock_file)


def _remove_scratch_directory(lock_file: Path) -> None:
    shutil.rmtree(lock_file.with_suffix(""), ignore_errors=True)
    lock_file.unlink(missing_ok=True)


def _compute_array_digest(array: Array) -> str:
    return hashlib.sha256(array.data).hexdigest()
