"""Read files that contain many labeled samples: IDX, CIFAR binary batches, `.npz` and Parquet."""

import gzip
import re
import struct
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairad.data.directory_names import SPLITS_BY_TOKEN
from fairad.data.manifest import normalize_unicode
from fairad.data.precomputed_embeddings import EMBEDDING_COLUMNS
from fairad.data.tables import normalize_column_name, resolve_table_path
from fairad_schemas.arrays import Array
from fairad_schemas.errors import InputError, raise_if_errors
from fairad_warehouse.files import is_hidden_or_system_file, read_parquet

_SPLITS_BY_TOKEN = SPLITS_BY_TOKEN | {"t10k": "test"}
_NPZ_ROLES_BY_TOKEN = {
    **dict.fromkeys(("y", "label", "labels"), "labels"),
    **dict.fromkeys(("group", "groups"), "groups"),
    **dict.fromkeys(("x", "images", "image", "data", *EMBEDDING_COLUMNS), "samples"),
}
_PARQUET_SAMPLE_COLUMNS = (*EMBEDDING_COLUMNS, "image", "img")
_IDX_UINT8_MAGIC = b"\0\0\x08"
_CIFAR_IMAGE_SHAPE = (3, 32, 32)
_CIFAR_IMAGE_BYTE_COUNT = 3 * 32 * 32
_READ_ERRORS = (OSError, ValueError, EOFError, struct.error, zlib.error, zipfile.BadZipFile, pa.ArrowException)


@dataclass(frozen=True)
class DatasetShard:
    """Samples from one file that have the same split."""

    split: str | None
    paths: Sequence[str]
    labels: Sequence[Any]
    samples: Any
    """Each is a pixel array, an embedding, an encoded image or the path of an image file."""
    has_embeddings: bool = False
    groups: Sequence[Any] | None = None


def read_shards(data: Path, label_column: str) -> list[DatasetShard]:
    """Read a shard file or a directory of them. Return an empty list if `data` has none of the formats."""
    read_parquet_shards = partial(
        _read_parquet_shards, label_column=normalize_column_name(label_column), is_single_file=data.is_file()
    )
    readers_by_pattern: dict[str, Callable[[Path], list[DatasetShard]]] = {
        r".*\.parquet": read_parquet_shards,
        r".*\.npz": _read_npz_shards,
        r".*images.idx3-ubyte(\.gz)?": _read_idx_shards,
        r"(data_batch_\d+|test_batch|train|test)\.bin": _read_cifar_shards,
    }
    if data.is_file():
        files = [data]
    else:
        files = sorted(path for path in data.iterdir() if not is_hidden_or_system_file(path.name) and path.is_file())
    for pattern, reader in readers_by_pattern.items():
        if matching_files := [file for file in files if re.fullmatch(pattern, file.name, re.IGNORECASE)]:
            return _read_files(matching_files, reader)
    return []


def _read_files(files: Sequence[Path], reader: Callable[[Path], list[DatasetShard]]) -> list[DatasetShard]:
    shards = []
    for file in files:
        try:
            shards += reader(file)
        except _READ_ERRORS as error:
            raise InputError(f"{file} cannot be read: {error}") from error
    return shards


def _infer_split(name: str) -> str | None:
    tokens = re.split(r"[^a-z0-9]+", name.casefold())
    return next((_SPLITS_BY_TOKEN[token] for token in tokens if token in _SPLITS_BY_TOKEN), None)


def _create_sample_paths(shard_name: str, sample_count: int) -> list[str]:
    return [f"{normalize_unicode(shard_name)}#{index}" for index in range(sample_count)]


def _create_array_shard(
    name: str, split: str | None, samples: Array, labels: Array, groups: Array | None = None
) -> DatasetShard:
    """Two-dimensional `samples` are embeddings, and others are images."""
    if samples.dtype.kind not in "fiu" or samples.ndim not in (2, 3, 4) or labels.size != len(samples):
        raise ValueError(f"{samples.dtype} samples of shape {samples.shape} do not fit labels of shape {labels.shape}")
    paths = _create_sample_paths(name, len(samples))
    if samples.dtype.kind == "f":
        invalid_indices = np.flatnonzero(~np.isfinite(samples).reshape(len(samples), -1).all(axis=1))
        raise_if_errors(name, [f"{paths[index]} holds NaN or infinite values" for index in invalid_indices])
    has_embeddings = samples.ndim == 2
    if not has_embeddings:
        samples = _to_uint8_images(samples)
    if groups is not None and groups.size != len(samples):
        raise ValueError(f"it has {groups.size} groups for {len(samples)} samples")
    group_names = None if groups is None else groups.ravel().tolist()
    return DatasetShard(split, paths, labels.ravel().tolist(), samples, has_embeddings, group_names)


def _to_uint8_images(images: Array) -> Array:
    """Convert a batch of images to uint8 with the shape `(N, H, W, C)`."""
    if images.ndim == 3:
        images = images[..., None]
    if images.shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    scale = 255 if images.dtype.kind == "f" and images.max() <= 1 else 1
    if images.shape[3] not in (1, 3) or images.min() < 0 or images.max() * scale > 255:
        raise ValueError("images need 1 or 3 channels and values in [0, 255] or [0, 1]; flatten other data to vectors")
    return images if images.dtype == np.uint8 else (images * scale).round().astype(np.uint8)


def _read_idx_shards(file: Path) -> list[DatasetShard]:
    if file.suffix == ".gz" and file.with_suffix("").exists():  # torchvision keeps the archive and its content
        return []
    images = _read_idx_array(file)
    labels = _read_idx_array(file.with_name(file.name.replace("images", "labels").replace("idx3", "idx1")))
    return [_create_array_shard(file.name.removesuffix(".gz"), _infer_split(file.name), images, labels)]


def _read_idx_array(file: Path) -> Array:
    content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    if len(content) < 4 or not content.startswith(_IDX_UINT8_MAGIC):
        raise ValueError(f"{file.name} is not an IDX file of unsigned bytes")
    dimension_count = content[3]
    shape = struct.unpack_from(f">{dimension_count}I", content, 4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * dimension_count).reshape(shape)


def _read_cifar_shards(file: Path) -> list[DatasetShard]:
    """CIFAR-10 has one label byte before each image. CIFAR-100 has two, of which the second is the fine label."""
    is_cifar10 = "batch" in file.name
    label_byte_count = 1 if is_cifar10 else 2
    records = np.fromfile(file, np.uint8).reshape(-1, label_byte_count + _CIFAR_IMAGE_BYTE_COUNT)
    labels = records[:, label_byte_count - 1]
    class_names_file = file.with_name("batches.meta.txt" if is_cifar10 else "fine_label_names.txt")
    if class_names_file.exists():
        class_names = class_names_file.read_text(encoding="utf-8").split()
        if labels.max(initial=0) >= len(class_names):
            raise ValueError(
                f"it has the label {labels.max()}, but {class_names_file.name} has {len(class_names)} names"
            )
        labels = np.take(class_names, labels)
    images = records[:, label_byte_count:].reshape(-1, *_CIFAR_IMAGE_SHAPE)
    return [_create_array_shard(file.name, _infer_split(file.name) or "train", images, labels)]


def _read_npz_shards(file: Path) -> list[DatasetShard]:
    arrays_by_split: dict[str | None, dict[str, Array]] = defaultdict(dict)
    with file.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
        for key in archive:
            tokens = list(set(key.casefold().split("_")) - _SPLITS_BY_TOKEN.keys())
            if len(tokens) == 1 and tokens[0] in _NPZ_ROLES_BY_TOKEN:
                arrays_by_split[_infer_split(key)][_NPZ_ROLES_BY_TOKEN[tokens[0]]] = archive[key]
        is_complete = all(arrays.keys() >= {"samples", "labels"} for arrays in arrays_by_split.values())
        if not arrays_by_split or not is_complete:
            keys = ", ".join(archive)
            raise ValueError(f"expected x and y, or x_train, y_train, x_test and y_test, but it has {keys}")
    return [
        _create_array_shard(
            name=f"{file.name}:{split}" if split else file.name,
            split=split or _infer_split(file.stem),
            samples=arrays["samples"],
            labels=arrays["labels"],
            groups=arrays.get("groups"),
        )
        for split, arrays in arrays_by_split.items()
    ]


def _read_parquet_shards(file: Path, label_column: str, is_single_file: bool) -> list[DatasetShard]:
    table = read_parquet(file)
    columns = [normalize_column_name(name) for name in table.column_names]
    table = table.rename_columns(columns)
    if label_column not in columns:
        raise ValueError(f"expected the column {label_column}, but it has {', '.join(columns)}")
    sample_column = next((name for name in _PARQUET_SAMPLE_COLUMNS if name in columns), None)
    if sample_column is None or (is_single_file and table[sample_column].type in (pa.string(), pa.large_string())):
        return []  # it contains no samples, so it is read like any other table

    split_names = table["split"].to_pylist() if "split" in columns else [file.stem] * len(table)
    splits = np.array([_infer_split(str(name)) or "" for name in split_names])
    paths = np.array(_create_sample_paths(file.name, len(table)))
    labels = np.array(table[label_column].to_pylist(), object)
    groups = np.array(table["group"].to_pylist() if "group" in columns else [None] * len(table), object)
    has_embeddings = sample_column in EMBEDDING_COLUMNS
    if has_embeddings:
        embeddings = _convert_embedding_column(table[sample_column], paths, file)
        samples = _create_array_shard(file.name, None, embeddings, labels).samples
    else:
        samples = np.empty(len(table), object)
        samples[:] = [_parse_image_cell(cell, file) for cell in table[sample_column].to_pylist()]

    shards = []
    for split in dict.fromkeys(splits.tolist()):
        is_in_split = splits == split
        shard = DatasetShard(
            split=split or None,
            paths=paths[is_in_split].tolist(),
            labels=labels[is_in_split].tolist(),
            samples=samples[is_in_split],
            has_embeddings=has_embeddings,
            groups=groups[is_in_split].tolist(),
        )
        shards.append(shard)
    return shards


def _convert_embedding_column(column: pa.ChunkedArray, paths: Array, file: Path) -> Array:
    vectors = column.combine_chunks()
    lengths = pc.list_value_length(vectors).fill_null(0).to_numpy()
    invalid_indices = np.flatnonzero((lengths != np.median(lengths)) | (lengths == 0))
    errors = [f"the embedding of {paths[index]} has {lengths[index]} values" for index in invalid_indices]
    raise_if_errors(file.name, errors)
    return np.asarray(vectors.flatten().to_numpy(zero_copy_only=False).reshape(len(column), -1))


def _parse_image_cell(cell: Any, table_file: Path) -> bytes | Path:
    """A cell is an encoded image, a path, or a Hugging Face struct with the fields `bytes` and `path`."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, str):
        return resolve_table_path(table_file, cell)
    return cell if isinstance(cell, bytes) else b""
