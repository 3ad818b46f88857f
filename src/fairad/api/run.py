"""`fairad.run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from fairad.data.dataset import DataSource
from fairad.data.region import Region
from fairad.data.splitters.holdout import HoldoutSplitter
from fairad.data.splitters.validation import ValidationSplitter
from fairad.detectors.selection import DetectorLike, DetectorSelection
from fairad.pipeline.benchmark import BenchmarkConfig, run_benchmark
from fairad.pipeline.request import DataRequest, ScanCallback
from fairad.pipeline.split_variants import validate_shot_counts
from fairad.runtime.arguments import PathLike, Rate, ensure_list, parse_optional_rate, validate_choices, validate_seeds
from fairad.runtime.config import Overrides
from fairad.runtime.results import RunResult
from fairad_warehouse.store import Warehouse


def run(
    data: PathLike,
    *,
    models: DetectorLike | Sequence[DetectorLike] = (),
    evaluate_on: Literal["test", "validation"] = "test",
    seeds: int | Sequence[int] = (),
    shots: int | Sequence[int] = (),
    one_model: bool = False,
    false_alarms: Rate | None = None,
    region: PathLike | None = None,
    require_review: bool = False,
    force: bool = False,
    device: str = "auto",
    jobs: int = 1,
    cluster: str | None = None,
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
    """Fit, calibrate and test models under one protocol, and store each run.

    Args:
        data: A dataset directory or table.
        models: `patchcore`, `cae`, `fusion`, `anomalib:NAME`, `module:Class` or `Detector` instances. Settings may
            follow a name, as in `patchcore[input_size=128]`. Default: `patchcore` and `cae`.
        evaluate_on: `validation` evaluates on the dataset's labeled validation set, for choosing settings, and does
            not open the test set.
        seeds: Seeds of the models and of the few-shot samples, never of the split. Default: 42.
        shots: Numbers of fit images, for few-shot runs. Default: all images.
        one_model: Fit one multi-class model on all categories.
        false_alarms: The target false positive rate of a conformal threshold, such as `"1%"` or `0.01`. Default: a
            quantile threshold.
        region: A mask image that is white in the region of interest.
        require_review: Run the other categories only after a `review` of the pilot category.
        force: Fit again even if the fit is stored, after a change that fairad cannot detect.
        device: `auto`, `cpu`, `cuda` or `mps`.
        jobs: The number of runs to execute in parallel.
        cluster: The address of a Dask scheduler.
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
        The outcome and metrics of each run, with the gate's verdict. A failed run does not stop the others.

    Raises:
        InputError: An argument or the dataset is invalid. Nothing has been fitted.
    """
    is_on_validation = validate_choices([str(evaluate_on)], ("test", "validation"), "--evaluate-on") == ["validation"]
    source = DataSource(data, categories, layout, good, bad, skip, skips_test_set=is_on_validation)
    request = DataRequest(source, settings, config, image_only, groups, unlinked, drop_leaks, own_data, on_scan)
    benchmark_config = BenchmarkConfig(
        warehouse=Warehouse(warehouse),
        selection=DetectorSelection(ensure_list(models)),
        seeds=validate_seeds(seeds),
        shot_counts=validate_shot_counts(shots),
        is_multi_class=one_model,
        target_fpr=parse_optional_rate(false_alarms, "--false-alarms"),
        region=Region.from_file(Path(region)) if region else None,
        requires_review=require_review,
        is_forced=force,
        device=device,
        parallel_job_count=jobs,
        cluster=cluster,
    )
    return run_benchmark(request, ValidationSplitter() if is_on_validation else HoldoutSplitter(), benchmark_config)
