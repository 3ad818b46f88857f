"""Read class-labeled images or embeddings from a table, from shards or from class directories, for both studies."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from fairad.data import images
from fairad.data.directory_names import parse_directory_name
from fairad.data.filesystem import require_existing_path, to_absolute_path
from fairad.data.label_overrides import LabelOverrides
from fairad.data.layouts.class_directories import read_class_directories
from fairad.data.layouts.dataset_shards import DatasetShard, read_shards
from fairad.data.manifest import normalize_unicode
from fairad.data.precomputed_embeddings import read_npy_embeddings, read_precomputed_embeddings
from fairad.data.tables import (
    GENERIC_TABLE_STEMS,
    TableRow,
    find_table_file,
    format_cell,
    format_column_names,
    infer_dataset_name,
    normalize_column_name,
    normalize_table_path,
    read_rows,
    resolve_table_path,
)
from fairad.data.text_normalization import (
    compute_canonical_spellings,
    format_spelling_notes,
    is_placeholder,
    normalize_text,
)
from fairad.runtime.arguments import PathLike, ensure_list, to_optional_path
from fairad.runtime.threads import map_or_raise
from fairad_schemas.arrays import Array, Floats
from fairad_schemas.errors import InputError, ValidationIssue, format_truncated_list, pluralize_count, raise_if_errors

_MAX_LISTED_CLASS_COUNT = 30


@dataclass(frozen=True)
class ClassificationTable:
    name: str
    rows: list[TableRow]
    image_files: list[Path | None]
    """One per row; None where the image cell is blank."""
    embeddings: Floats | None
    notes: list[str]


@dataclass(frozen=True)
class ClassificationSource:
    data: Path
    label_overrides: LabelOverrides
    kept_classes: Collection[str]
    embeddings_file: Path | None

    @classmethod
    def from_options(
        cls,
        data: PathLike,
        skip: str | Sequence[str] = (),
        keep: str | Sequence[str] = (),
        embeddings: PathLike | None = None,
    ) -> Self:
        path = to_absolute_path(Path(data))
        return cls(
            data=path,
            label_overrides=LabelOverrides(path, skip=ensure_list(skip)),
            kept_classes=[normalize_unicode(name) for name in ensure_list(keep)],
            embeddings_file=to_optional_path(embeddings),
        )

    @property
    def table_file(self) -> Path | None:
        return self.data if self.data.is_file() else find_table_file(self.data, GENERIC_TABLE_STEMS)

    def read_table(
        self, image_column: str, label_column: str, required_columns: Iterable[str] = ()
    ) -> ClassificationTable:
        """Read the table. Class directories are read as a table with the columns `image`, `label` and `split`."""
        require_existing_path(self.data)
        if self.table_file:
            return self._read_table_file(self.table_file, image_column, label_column, required_columns)
        columns = {normalize_column_name(name) for name in (image_column, label_column, *required_columns)}
        if missing_columns := columns - {"image", "label"}:
            raise InputError(f"{self.data} has no table, and so no column {', '.join(sorted(missing_columns))}.")
        if self.embeddings_file:
            raise InputError(f"--embeddings requires a table that defines the row order, and {self.data} has none.")
        labeled_images, notes = read_class_directories(self.data, self.label_overrides, self.kept_classes)
        rows = [
            TableRow(row_number, {"image": image.path, "label": image.label, "split": image.split or ""})
            for row_number, image in enumerate(labeled_images, start=1)
        ]
        name = normalize_unicode(self.data.resolve().name)
        return ClassificationTable(name, rows, [image.file for image in labeled_images], None, notes)

    def should_skip(self, label: str, path: str) -> bool:
        # Both are evaluated, so that each matching pattern is recorded as used.
        label_override = self.label_overrides.match_path((label,))
        path_override = self.label_overrides.match_path_or_ancestor(tuple(path.split("/")))
        return "skip" in (label_override, path_override)

    def _read_table_file(
        self, file: Path, image_column: str, label_column: str, required_columns: Iterable[str]
    ) -> ClassificationTable:
        image_key = normalize_column_name(image_column)
        rows = read_rows(file, [label_column, *required_columns], optional_columns=[image_key])
        if not rows:
            raise InputError(f"{file} has no records.")
        embeddings = read_precomputed_embeddings(rows, file, self.embeddings_file)
        if embeddings is None and image_key not in rows[0].cells:
            raise InputError(
                f"{file} has no column {image_column} or embedding. It has: {format_column_names(rows[0].cells)}"
            )
        kept_indices = [
            index
            for index, row in enumerate(rows)
            if not self.should_skip(row[label_column], normalize_table_path(row[image_column]))
        ]
        kept_rows = _select_items(rows, kept_indices)
        image_cells = [row[image_column] for row in kept_rows]
        return ClassificationTable(
            name=infer_dataset_name(file),
            rows=kept_rows,
            image_files=[resolve_table_path(file, cell) if cell else None for cell in image_cells],
            embeddings=None if embeddings is None else embeddings[kept_indices],
            notes=_format_skip_notes(len(rows) - len(kept_rows), "row"),
        )


@dataclass(frozen=True)
class ClassificationDataset:
    name: str
    paths: list[str]
    labels: list[str]
    splits: list[str | None]
    """`train` or `test` for each sample; all None unless the data has both."""
    groups: list[tuple[int, str]]
    """The sample index and group name of each user-defined group membership."""
    hashes: list[str]
    images: list[Array | bytes | Path] | None
    embeddings: Floats | None
    notes: list[str]

    def read_pixels(self, row: int) -> Array:
        """Return the sample's image with the shape `(H, W, channels)`."""
        assert self.images
        image = self.images[row]
        if isinstance(image, Path):
            return images.read_image(image, self.paths[row])
        if isinstance(image, bytes):
            return images.decode_image(image, self.paths[row])
        return image

    def format_summary(self) -> list[str]:
        class_sizes = [f"{label} {size:,}" for label, size in sorted(Counter(self.labels).items())]
        lines = [
            f"{self.name}: {pluralize_count(len(self.paths), 'sample')}.",
            f"Classes: {format_truncated_list(class_sizes, _MAX_LISTED_CLASS_COUNT)}.",
        ]
        if group_names := {name for _, name in self.groups}:
            lines.append(f"{len(self.groups):,} of them are in {pluralize_count(len(group_names), 'named group')}.")
        return lines + self.notes

    def merge_groups_from_file(self, file: Path) -> Self:
        """Return a copy with the groups of a `path,group` table added."""
        sample_indices = {path: index for index, path in enumerate(self.paths)}
        rows = read_rows(file, ("path", "group"))
        hint = f"Write paths like {self.paths[0]}."
        issues = [
            ValidationIssue(f"row {row.number} ({row['path']})", "matches no sample", hint)
            for row in rows
            if normalize_table_path(row["path"]) not in sample_indices
        ]
        raise_if_errors(f"--groups {file}", issues)
        groups = _normalize_groups((sample_indices[normalize_table_path(row["path"])], row["group"]) for row in rows)
        if not groups:
            raise InputError(f"--groups: {file} gives no group to any sample.")
        return replace(self, groups=self.groups + groups)


@dataclass(frozen=True)
class _ShardedDataset:
    name: str
    shards: list[DatasetShard]
    embeddings: Floats | None
    """Precomputed embeddings of all samples, in shard order."""
    notes: list[str]


def read_classification_dataset(source: ClassificationSource, label: str = "label") -> ClassificationDataset:
    """Read all samples that `--skip` does not exclude. `label` is the name of the label column."""
    dataset = _read_shard_files(source, label) or _read_table_as_shards(source, label)
    shards = dataset.shards
    _validate_shards(shards, source.data)

    all_paths = [path for shard in shards for path in shard.paths]
    all_labels = [_format_label(value) for shard in shards for value in shard.labels]
    kept_indices = [
        index
        for index, (text, path) in enumerate(zip(all_labels, all_paths, strict=True))
        if not source.should_skip(text, path)
    ]
    source.label_overrides.require_all_patterns_matched(source.data)
    if not kept_indices:
        raise InputError(f"--skip excludes every sample of {source.data}.")

    paths = _select_items(all_paths, kept_indices)
    labels = _select_items(all_labels, kept_indices)
    samples = _select_items([sample for shard in shards for sample in shard.samples], kept_indices)
    splits = _select_items([shard.split for shard in shards for _ in shard.paths], kept_indices)
    all_groups = [group for shard in shards for group in shard.groups or [None] * len(shard.paths)]
    groups = _select_items(all_groups, kept_indices)
    issues = [ValidationIssue(path, "has no label") for path, text in zip(paths, labels, strict=True) if not text]
    raise_if_errors(str(source.data), issues)

    has_embeddings = shards[0].has_embeddings
    if has_embeddings and len({sample.shape for sample in samples}) > 1:
        raise InputError(f"The embeddings of {dataset.name} differ in length from one file to another.")
    embeddings = None
    if dataset.embeddings is not None:
        embeddings = dataset.embeddings[kept_indices]
    elif has_embeddings:
        embeddings = np.stack(samples)

    spellings = compute_canonical_spellings(labels)
    skip_notes = _format_skip_notes(len(all_paths) - len(paths), "sample")
    return ClassificationDataset(
        name=dataset.name,
        paths=paths,
        labels=[spellings[text] for text in labels],
        splits=_to_train_test_splits(splits, source.data),
        groups=_normalize_groups(enumerate(map(_format_label, groups))),
        hashes=_compute_sample_hashes(samples, paths, source.data),
        images=None if has_embeddings else samples,
        embeddings=embeddings,
        notes=[*dataset.notes, *skip_notes, *format_spelling_notes(spellings)],
    )


def _read_shard_files(source: ClassificationSource, label_column: str) -> _ShardedDataset | None:
    data = source.data
    shards = read_shards(source.table_file or data, label_column) if data.exists() else []
    if not shards:
        return None
    embeddings = None
    if source.embeddings_file:
        if len(shards) > 1:
            raise InputError(f"--embeddings requires a single sample order, but {data} has {len(shards)} shards.")
        embeddings = read_npy_embeddings(source.embeddings_file, len(shards[0].paths))
    name = normalize_unicode(data.stem if data.is_file() else data.resolve().name)
    return _ShardedDataset(name, shards, embeddings, [])


def _read_table_as_shards(source: ClassificationSource, label_column: str) -> _ShardedDataset:
    """Create one shard per row, since each row has its own split."""
    table = source.read_table("image", label_column)
    has_images = table.embeddings is None or any(table.image_files)
    shards = []
    issues = []
    for index, (row, file) in enumerate(zip(table.rows, table.image_files, strict=True)):
        row_name = f"row {row.number}"
        split = parse_directory_name(row["split"]).split
        if row["split"] and not split:
            issues.append(ValidationIssue(row_name, f"has the split '{row['split']}', not train, validation or test"))
        if has_images and not file:
            issues.append(ValidationIssue(row_name, "has a blank image cell"))
        sample = file if has_images or table.embeddings is None else table.embeddings[index]
        path = normalize_table_path(row["image"]) if file else (row["id"] or row_name)
        shards.append(DatasetShard(split, [path], [row[label_column]], [sample], not has_images, [row["group"]]))
    raise_if_errors(str(source.data), issues)
    return _ShardedDataset(table.name, shards, table.embeddings, table.notes)


def _validate_shards(shards: list[DatasetShard], data: Path) -> None:
    if not any(shard.paths for shard in shards):
        raise InputError(
            f"{data} contains no labeled samples. Expected a directory per class, a table, IDX files, CIFAR's binary "
            "batches, an .npz file, or Parquet with the columns label and image or embedding."
        )
    if len({shard.has_embeddings for shard in shards}) > 1:
        raise InputError(f"{data} contains both images and embeddings. Pass one of its files.")


def _select_items[T](items: Sequence[T], indices: Iterable[int]) -> list[T]:
    return [items[index] for index in indices]


def _format_skip_notes(skipped_count: int, noun: str) -> list[str]:
    return [f"Set aside {pluralize_count(skipped_count, noun)} (--skip)."] if skipped_count else []


def _normalize_groups(memberships: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
    return [(index, normalize_text(name)) for index, name in memberships if not is_placeholder(name)]


def _format_label(value: Any) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else format_cell(value)
    return normalize_unicode(text)


def _compute_sample_hashes(samples: list[Any], paths: list[str], data: Path) -> list[str]:
    def hash_sample(index: int) -> str:
        sample = samples[index]
        if isinstance(sample, np.ndarray):
            return images.compute_pixel_sha256(sample)
        content = images.read_bytes(sample, paths[index]) if isinstance(sample, Path) else sample
        return hashlib.sha256(content).hexdigest()

    indices = range(len(samples))
    if isinstance(samples[0], Path):
        return map_or_raise(hash_sample, indices, "Hashing", str(data))
    return [hash_sample(index) for index in indices]


def _to_train_test_splits(splits: list[str | None], data: Path) -> list[str | None]:
    """Assign validation samples to `train` if there is a test split, and otherwise to `test`."""
    distinct_splits = set(splits)
    if None in distinct_splits and len(distinct_splits) > 1:
        raise InputError(f"{data} defines a split for some samples and none for others.")
    if len(distinct_splits) < 2:
        return [None] * len(splits)
    test_split = "test" if "test" in distinct_splits else "validation"
    return ["test" if split == test_split else "train" for split in splits]
