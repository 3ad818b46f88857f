"""`fairad.test`."""

import os
from collections.abc import Sequence

from fairad.data.dataset import DataSource
from fairad.detectors.base import Detector
from fairad.pipeline.model_testing import ModelTester
from fairad.pipeline.request import DataRequest, ScanCallback
from fairad.runtime.arguments import PathLike
from fairad.runtime.config import Overrides
from fairad.runtime.content_cache import use_content_cache
from fairad.runtime.results import RunResult, build_run_result
from fairad_warehouse.store import Warehouse


def test(
    model: PathLike,
    data: PathLike,
    *,
    image_only: bool = False,
    groups: PathLike | None = None,
    unlinked: bool = False,
    settings: Overrides = (),
    config: PathLike | None = None,
    device: str = "auto",
    detector: Detector | None = None,
    warehouse: PathLike | None = None,
    on_scan: ScanCallback | None = None,
    categories: str | Sequence[str] = (),
    layout: str | None = None,
    good: str | Sequence[str] = (),
    bad: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
) -> RunResult:
    """Evaluate a stored model and threshold on labeled data, excluding the parts that the model has seen.

    If only labels differ from an earlier test of the model, the new test reuses its scores and replaces it.

    Args:
        model: A model's name, a prefix of a fit id or run id, or the path of an export.
        data: A dataset directory or table. Of a predefined split, only the test images are used.
        image_only: Evaluate image scores only, without masks.
        groups: A `path,group` table that says which images show the same part.
        unlinked: Do not search for near-duplicates of the model's training images.
        settings: Protocol overrides, such as `{"protocol.resolution": 512}`.
        config: A TOML file of settings.
        device: `auto`, `cpu`, `cuda` or `mps`.
        detector: An unfitted instance equal to the original, for a detector that cannot be rebuilt from its class.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.
        on_scan: Receives a list of messages about the data, before it is scored.
        categories: The categories to read. Default: all.
        layout: `folders`, `table`, `visa` or `realiad`. Default: detected.
        good: Directory names, labels or glob patterns of normal images.
        bad: Directory names, labels or glob patterns of anomalous images.
        skip: Directory names, labels or glob patterns of files to ignore.

    Returns:
        The run's outcome and metrics, with the gate's verdict.

    Raises:
        InputError: An argument or the dataset is invalid.
        RunError: The model is retired, fails the gate, or has changed since it was fitted.
    """
    store = Warehouse(warehouse)
    source = DataSource(data, categories, layout, good, bad, skip)
    request = DataRequest(source, settings, config, image_only, groups, unlinked, on_scan=on_scan)
    with use_content_cache(store.cache_directory):
        tester = ModelTester([os.fspath(model)], request, store, device)
        outcome = tester.run_test(tester.models[0], detector)
    return build_run_result(store, [outcome])
