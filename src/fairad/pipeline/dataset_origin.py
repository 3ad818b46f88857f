"""Read the dataset of a stored run again, in its current state."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from fairad.data.dataset import DataSource
from fairad.data.manifest import Category, Sample
from fairad.data.splitters.multi_class import pool_categories
from fairad.pipeline.image_copies import find_image_copies
from fairad.runtime.threads import map_in_threads
from fairad_schemas.digests import to_canonical_json
from fairad_schemas.errors import InputError
from fairad_warehouse.files import compute_file_sha256
from fairad_warehouse.reader import StoredRun


@dataclass(frozen=True)
class DatasetOrigin:
    source: DataSource
    category_name: str
    pooled_categories: tuple[str, ...]
    """The names of all categories that share a multi-class fit."""
    copies: tuple[Sample, ...] = ()
    """The images of an updated model that the warehouse has a copy of."""

    @classmethod
    def from_run(cls, run: StoredRun) -> Self:
        metadata = run.require_metadata()
        name = metadata.identity.category
        source = DataSource.from_context(metadata.context, name)
        return cls(source, name, tuple(metadata.context.get("pooled", ())), find_image_copies(run))

    @property
    def category_names(self) -> tuple[str, ...]:
        return self.pooled_categories or (self.category_name,)

    def load_category(self, preloaded: Mapping[str, Category] = {}) -> Category | None:
        """Return None if the dataset is no longer readable. `preloaded` is from `preload_categories`."""
        if all(name in preloaded for name in self.category_names):
            categories = [preloaded[name] for name in self.category_names]
        elif not (categories := _read_categories(self.source, self.category_names)):
            return None
        category = pool_categories(categories, self.category_name) if self.pooled_categories else categories[0]
        samples_by_path = {sample.path: sample for sample in (*category.samples, *self.copies)}
        return replace(category, samples=list(samples_by_path.values()))


def preload_categories(runs: Sequence[StoredRun]) -> dict[str, dict[str, Category]]:
    """Return, by run id, the categories of its dataset that any of `runs` uses. Each dataset is listed only once."""
    origins_by_source: dict[str, dict[str, DatasetOrigin]] = defaultdict(dict)
    for run in runs:
        origin = DatasetOrigin.from_run(run)
        origins_by_source[to_canonical_json(origin.source.to_context())][run.id] = origin
    categories_by_run_id: dict[str, dict[str, Category]] = {}
    for origins in origins_by_source.values():
        names = [name for origin in origins.values() for name in origin.category_names]
        categories = _read_categories(next(iter(origins.values())).source, names)
        categories_by_run_id |= {run_id: {item.name: item for item in categories} for run_id in origins}
    return categories_by_run_id


def _read_categories(source: DataSource, names: Sequence[str]) -> list[Category]:
    """Return no category if any of them cannot be read."""
    try:
        return replace(source, categories=names).load_dataset().categories
    except InputError, OSError:
        return []


def read_content_hashes(run: StoredRun, partitions: Collection[str]) -> dict[str, str]:
    """Return the file hash that `run` recorded for each path in these partitions."""
    rows = run.read_table("split_manifest").to_pylist()
    return {row["path"]: row["content_sha256"] for row in rows if row["partition"] in partitions}


def find_unchanged_samples(run: StoredRun, partitions: Collection[str]) -> list[Sample]:
    """Return the samples in these partitions of `run` whose files still have the recorded path and content."""
    stored_hashes = read_content_hashes(run, partitions)
    if not stored_hashes:
        return []
    origin = DatasetOrigin.from_run(run)
    category = origin.load_category()
    samples = [sample for sample in (category.samples if category else origin.copies) if sample.path in stored_hashes]
    try:
        hashes = map_in_threads(lambda sample: compute_file_sha256(sample.file), samples)
    except OSError:
        return []
    return [sample for sample, sha256 in zip(samples, hashes, strict=True) if sha256 == stored_hashes[sample.path]]
