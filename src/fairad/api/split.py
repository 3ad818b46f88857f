"""`fairad.split`."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import pyarrow as pa

from fairad.data.dataset import DataSource
from fairad.data.map_files import sanitize_relative_path
from fairad.data.splitters.holdout import HoldoutSplitter
from fairad.pipeline.data_summary import summarize_prepared_category
from fairad.pipeline.prepare import DataConfig, prepare_categories
from fairad.pipeline.prepared_category import PreparedCategory
from fairad.pipeline.request import DataRequest, ScanCallback
from fairad.pipeline.split_variants import apply_split_variants, validate_shot_counts
from fairad.runtime.arguments import DEFAULT_SEED, PathLike, validate_output_directory, validate_seeds
from fairad.runtime.config import Overrides
from fairad_warehouse.files import create_directory_atomically
from fairad_warehouse.store import Warehouse


@dataclass(frozen=True)
class _PartitionRow:
    category: str
    protocol: str
    partition: str
    images: int
    digest: str


def split(
    data: PathLike,
    *,
    out: PathLike,
    shots: int | None = None,
    seed: int = DEFAULT_SEED,
    one_model: bool = False,
    warehouse: PathLike | None = None,
    categories: str | Sequence[str] = (),
    layout: str | None = None,
    good: str | Sequence[str] = (),
    bad: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    settings: Overrides = (),
    config: PathLike | None = None,
    image_only: bool = False,
    groups: PathLike | None = None,
    unlinked: bool = False,
    drop_leaks: bool = False,
    own_data: bool = False,
    on_scan: ScanCallback | None = None,
) -> pa.Table:
    """Write the protocol's partitions as `<category>/fit.txt`, `validation.txt` and `test.txt`, for other code.

    Args:
        data: A dataset directory or table.
        out: The output directory, which must be empty or absent.
        shots: The number of fit images, for a few-shot split.
        seed: The seed that samples the shots.
        one_model: Write one `fit.txt` and one `validation.txt` for all categories, directly in `out`.
        warehouse: Stores the near-duplicate audit, if one is needed. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.
        categories: The categories to read. Default: all.
        layout: `folders`, `table`, `visa` or `realiad`. Default: detected.
        good: Directory names, labels or glob patterns of normal images.
        bad: Directory names, labels or glob patterns of anomalous images.
        skip: Directory names, labels or glob patterns of files to ignore.
        settings: Setting overrides, such as `{"protocol.split_seed": 1}`.
        config: A TOML file of settings.
        image_only: Evaluate image scores only, without masks.
        groups: A `path,group` table that says which images show the same part.
        unlinked: Do not group near-duplicates before the split.
        drop_leaks: Exclude training images whose group occurs in the test set, instead of raising an error.
        own_data: Accept a category with an MVTec AD name but other image counts.
        on_scan: Receives a list of messages about each category, before it is used.

    Returns:
        One row per `category` and `partition`, with its `protocol`, its number of `images` and its `digest`.

    Raises:
        InputError: An argument or the dataset is invalid, or `out` is not empty.
    """
    output_directory = validate_output_directory(out, "--out")
    (shot_count,) = validate_shot_counts(shots)
    (seed,) = validate_seeds(seed)
    source = DataSource(data, categories, layout, good, bad, skip)
    request = DataRequest(source, settings, config, image_only, groups, unlinked, drop_leaks, own_data, on_scan)
    dataset = request.load_dataset()
    protocol, _ = request.resolve_settings()
    splitter = HoldoutSplitter()
    data_config = DataConfig(request, protocol, Warehouse(warehouse), caches_metadata=False)
    prepared_categories = prepare_categories(dataset.categories, splitter, data_config)
    for prepared in prepared_categories:
        request.report_scan(summarize_prepared_category(prepared, protocol))
    rows = []
    with create_directory_atomically(output_directory) as directory:
        for prepared in apply_split_variants(prepared_categories, splitter, shot_count, seed, one_model):
            rows += _write_partitions(prepared, directory)
    return pa.Table.from_pylist([asdict(row) for row in rows])


def _write_partitions(data: PreparedCategory, output_directory: Path) -> list[_PartitionRow]:
    category_directory = output_directory / sanitize_relative_path(data.category.name)
    category_directory.mkdir(parents=True)
    digests = data.split.digests
    rows = []
    for partition, paths in data.split.partitions.items():
        is_shared = data.protocol.one_model and partition != "test"
        file = (output_directory if is_shared else category_directory) / f"{partition}.txt"
        file.write_text("".join(f"{path}\n" for path in paths), encoding="utf-8")
        digest = digests[f"{partition}_digest"]
        rows.append(_PartitionRow(data.category.name, data.protocol.name, partition, len(paths), digest))
    description = {
        "category": data.category.name,
        "protocol": data.protocol.name,
        "dataset_version": data.manifest.version,
        **digests,
    }
    (category_directory / "split.json").write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
    return rows
