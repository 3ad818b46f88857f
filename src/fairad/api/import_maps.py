"""`fairad.import_maps`."""

from collections.abc import Sequence
from pathlib import Path

from fairad.data.dataset import DataSource
from fairad.data.splitters.holdout import HoldoutSplitter
from fairad.pipeline.data_summary import summarize_prepared_category
from fairad.pipeline.image_cache import create_scratch_directory
from fairad.pipeline.import_run import execute_import_run
from fairad.pipeline.memory_estimate import check_evaluation_memory
from fairad.pipeline.prepare import CachePrefill, DataConfig, prepare_categories
from fairad.pipeline.request import DataRequest, ScanCallback
from fairad.pipeline.split_variants import apply_split_variants, validate_shot_counts
from fairad.pipeline.submission import assign_split_variants, read_scores_table, read_submission
from fairad.runtime.arguments import DEFAULT_SEED, PathLike, to_optional_path
from fairad.runtime.config import Overrides
from fairad.runtime.results import RunResult, build_run_result
from fairad_schemas.errors import InputError
from fairad_warehouse.store import Warehouse


def import_maps(
    data: PathLike,
    *,
    name: str,
    maps: PathLike | None = None,
    scores: PathLike | None = None,
    seed: int | None = None,
    shots: int | None = None,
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
) -> RunResult:
    """Evaluate maps or scores that other code computed on the lists from `split`.

    fairad cannot verify how the model was trained, so the runs are labeled `attested`.

    Args:
        data: A dataset directory or table.
        name: The model's name. The results show it as `imported:NAME`.
        maps: A directory with one TIFF or `.npy` map per image, under the image's path. With several categories,
            each has a subdirectory. It is required for a dataset with masks, unless `image_only` is set.
        scores: A `path,score` table. Default: the maximum of each map. Without scores of the validation images,
            the run has no threshold.
        seed: The model's seed. Default: 0. With `shots` it is the seed that sampled them, by default 42.
        shots: The number of fit images, for a few-shot model.
        one_model: The outputs come from one multi-class model.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.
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
        One run per category, with the gate's verdict.

    Raises:
        InputError: An argument or the dataset is invalid, or a score or map is missing or invalid.
    """
    store = Warehouse(warehouse)
    (shot_count,) = validate_shot_counts(shots)
    if seed is None:
        seed = DEFAULT_SEED if shot_count else 0
    source = DataSource(data, categories, layout, good, bad, skip)
    request = DataRequest(source, settings, config, image_only, groups, unlinked, drop_leaks, own_data, on_scan)
    protocol, _ = request.resolve_settings()
    maps_directory = to_optional_path(maps)
    _validate_arguments(name, seed, maps_directory, has_scores=scores is not None)
    dataset = request.load_dataset()
    if maps is None and not protocol.image_only and any(category.has_masks for category in dataset.categories):
        raise InputError("The data has masks, so give --maps DIR too, or evaluate the scores alone with --image-only.")
    scores_table = None if scores is None else read_scores_table(Path(scores), dataset)

    splitter = HoldoutSplitter()
    with create_scratch_directory(store) as scratch_directory:
        data_config = DataConfig(
            request, protocol, store, prefill=None if one_model else CachePrefill(scratch_directory)
        )
        prepared_categories = prepare_categories(dataset.categories, splitter, data_config)
        for prepared in prepared_categories:
            request.report_scan(summarize_prepared_category(prepared, protocol))
            check_evaluation_memory(prepared)
        submissions = [
            read_submission(prepared, maps_directory, scores_table, is_only_category=len(prepared_categories) == 1)
            for prepared in prepared_categories
        ]
        variants = apply_split_variants(prepared_categories, splitter, shot_count, seed, one_model)
        model_name = f"imported:{name.strip()}"
        outcomes = [
            execute_import_run(store, submission, model_name, seed, scratch_directory, source.to_context())
            for submission in assign_split_variants(submissions, variants)
        ]
    return build_run_result(store, outcomes)


def _validate_arguments(name: str, seed: int, maps_directory: Path | None, has_scores: bool) -> None:
    if not name.strip():
        raise InputError("--name must not be empty.")
    if seed < 0:
        raise InputError(f"--seed must be at least 0, got {seed}.")
    if maps_directory is None and not has_scores:
        raise InputError("Give --maps DIR, or --scores FILE, or both.")
    if maps_directory is not None and not maps_directory.is_dir():
        raise InputError(f"--maps: there is no directory {maps_directory}.")
