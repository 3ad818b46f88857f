"""`fairad.update`."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fairad.data.dataset import DataSource
from fairad.data.manifest import Category, summarize_category
from fairad.detectors.base import Detector
from fairad.pipeline.dataset_origin import DatasetOrigin
from fairad.pipeline.latency_budget import LatencyBudget
from fairad.pipeline.model_loading import load_stored_model
from fairad.pipeline.model_naming import get_default_name
from fairad.pipeline.model_resolution import ResolvedModel, resolve_model
from fairad.pipeline.request import DataRequest, ScanCallback
from fairad.pipeline.sample_selection import select_model_category
from fairad.pipeline.stored_model import StoredModel
from fairad.pipeline.stored_spec import rebuild_detector_spec
from fairad.pipeline.update_data import assemble_update_data
from fairad.pipeline.update_run import ModelUpdate, execute_update
from fairad.runtime.arguments import PathLike, Rate, parse_optional_rate, validate_max_latency
from fairad.runtime.config import Overrides
from fairad.runtime.results import Outcome, RunResult, build_run_result
from fairad_schemas.digests import compute_short_digest
from fairad_schemas.errors import InputError, pluralize_count
from fairad_schemas.model_names import derive_model_name
from fairad_schemas.protocols import CalibrationProtocol, InspectionProtocol
from fairad_stats.threshold import DEFAULT_TARGET_FPR, compute_min_flagging_fpr
from fairad_warehouse.gate import require_accepted_run
from fairad_warehouse.model_registry import (
    ModelVersion,
    find_version_by_run,
    list_versions,
    read_version_images,
    require_available_name,
)
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.store import Warehouse

_RATE_STEPS_PER_UNIT = 10_000


@dataclass(frozen=True)
class RegressionCase:
    """An anomalous image that stays with a model's name.

    Attributes:
        path: Its path in the tables: `(added)/`, a prefix of its pixel hash, and its path in the data that added it.
        score: The new version's score.
        caught: Whether the new version flags it.
        caught_before: Whether the old version did.
        min_false_alarms: The lowest `false_alarms` at which the new version flags it, or None if none does.
    """

    path: str
    score: float
    caught: bool
    caught_before: bool
    min_false_alarms: float | None


@dataclass(frozen=True, repr=False)
class UpdateResult(RunResult):
    """The result of `update`. It also has the attributes of `RunResult`.

    Attributes:
        version: The new version, or the old one if the data changes nothing. None if the fit failed.
        regression_cases: All regression cases of that version.
    """

    version: ModelVersion | None
    regression_cases: list[RegressionCase]

    @property
    def lost_cases(self) -> list[RegressionCase]:
        """The regression cases that the old version caught, and that now escape."""
        return [case for case in self.regression_cases if case.caught_before and not case.caught]

    @property
    def ok(self) -> bool:
        """Whether the gate accepts the version, and it has lost no regression case."""
        return super().ok and not self.lost_cases

    def _format_headline(self) -> str:
        label = self.version.label if self.version else "no version"
        case_count = pluralize_count(len(self.regression_cases), "regression case")
        return f"{label}, {len(self.lost_cases):,} of {case_count} lost, {super()._format_headline()}"


def update(
    model: PathLike,
    data: PathLike,
    *,
    false_alarms: Rate | None = None,
    name: str | None = None,
    max_latency: float | None = None,
    groups: PathLike | None = None,
    unlinked: bool = False,
    settings: Overrides = (),
    device: str = "auto",
    detector: Detector | None = None,
    warehouse: PathLike | None = None,
    on_scan: ScanCallback | None = None,
    categories: str | Sequence[str] = (),
    layout: str | None = None,
    good: str | Sequence[str] = (),
    bad: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
) -> UpdateResult:
    """Fit the next version of a model on its own images and on the normal images of `data`.

    Only the model's original images set the threshold. Anomalous images are never trained on: they stay with the name
    as regression cases.

    Args:
        model: `NAME`, `NAME@2`, or a prefix of a fit id or run id.
        data: A directory or table of labeled images.
        false_alarms: The target false positive rate. Default: the model's.
        name: The name for a model that has none, such as one from `run`. Default: that of its category.
        max_latency: The budget for one image, in milliseconds. Default: the model's, if it has one.
        groups: A `path,group` table that says which images of `data` show the same part.
        unlinked: Do not group near-duplicates.
        settings: The path of the model's custom weights, such as `{"patchcore.weights": "resnet.safetensors"}`.
        device: `auto`, `cpu`, `cuda` or `mps`.
        detector: An unfitted instance equal to the original, for a detector that cannot be rebuilt from its class.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.
        on_scan: Receives lists of messages about the data, before the fit starts.
        categories: The categories to read. Default: all.
        layout: `folders`, `table`, `visa` or `realiad`. Default: detected.
        good: Directory names, labels or glob patterns of normal images.
        bad: Directory names, labels or glob patterns of anomalous images.
        skip: Directory names, labels or glob patterns of files to ignore.

    Returns:
        The new version and its regression cases. `ok` is false if one that the old version caught now escapes.

    Raises:
        InputError: An argument or the data is invalid, or one of the model's images is missing or has changed.
        RunError: The model is retired, fails the gate, or has changed since it was fitted.
    """
    store = Warehouse(warehouse)
    target_fpr = parse_optional_rate(false_alarms, "--false-alarms")
    max_latency = validate_max_latency(max_latency)
    model_name = _choose_name(resolve_model(os.fspath(model), store), name, store)
    # Updates of one name run sequentially, and resolve it again, so that each inherits the images of the previous one.
    with store.create_lock(f"update-{compute_short_digest(model_name)}"):
        resolved = resolve_model(os.fspath(model), store)
        _require_updatable_model(resolved, store)
        run = resolved.run
        stored_model = StoredModel(resolved, store)
        old_protocol = _read_calibration_protocol(run)
        protocol = old_protocol.model_copy(
            update={
                "false_alarms": target_fpr or old_protocol.false_alarms,
                "unlinked": unlinked or old_protocol.unlinked,
            }
        )

        request = DataRequest(DataSource(data, categories, layout, good, bad, skip), groups=groups, on_scan=on_scan)
        category = select_model_category(request.load_dataset().categories, run.require_metadata().identity.category)
        _require_labels(category, data)
        update_data = assemble_update_data(run, model_name, category, store)
        request.report_scan([*summarize_category(category), *update_data.messages])
        is_unchanged = not update_data.added_paths and not update_data.relocated_paths
        if resolved.version and is_unchanged and protocol.false_alarms == old_protocol.false_alarms:
            return _build_result(
                store, replace(Outcome.from_identity(run.require_metadata().identity, "cached"), run_id=run.id)
            )

        budget = _create_budget(max_latency or stored_model.fit.read_profile().max_latency_ms)
        inputs = ModelUpdate(store, model_name, stored_model, update_data, protocol, request, budget)
        with load_stored_model(stored_model, device, detector) as process:
            outcome = execute_update(inputs, rebuild_detector_spec(stored_model, device, detector, settings), process)
        return _build_result(store, outcome)


def _create_budget(max_latency_ms: float | None) -> LatencyBudget | None:
    if max_latency_ms is None:
        return None
    from fairad.deploy.onnx_export import measure_onnx_latency

    return LatencyBudget(max_latency_ms, 0, measure_onnx_latency)


def _require_updatable_model(resolved: ResolvedModel, warehouse: Warehouse) -> None:
    run = resolved.run
    if resolved.is_path:
        reference = resolved.version.label if resolved.version else run.id[:8]
        raise InputError(f"An export has no history to update. Pass {reference}, in the warehouse that has its fit.")
    if run.parameters.get("one_model") == "true":
        raise InputError(f"Run {run.id} is one model for several categories, which `update` does not support.")
    require_accepted_run(warehouse, run.id, "its model is not updated")


def _require_labels(category: Category, data: PathLike) -> None:
    """`fit` takes unlabeled images as normal. Here they are a model's mistakes, so they may be of either kind."""
    if category.unlabeled_samples and not category.samples:
        raise InputError(
            f"The images in {data} have no labels, and a model that is trained on a defect accepts it. Name the good "
            "images or their directories with --good, and the defective ones with --bad. For all, pass '**'."
        )


def _choose_name(resolved: ResolvedModel, name: str | None, warehouse: Warehouse) -> str:
    """A model without a name starts one. It must not take over the history of another model."""
    if resolved.version:
        if name not in (None, resolved.version.name):
            raise InputError(f"--name {name}: the model is {resolved.version.label}, and an update keeps its name.")
        return resolved.version.name
    origin = DatasetOrigin.from_run(resolved.run)
    if name is None:
        category = origin.load_category()
        name = get_default_name(category) if category else derive_model_name(origin.category_name)
    name = require_available_name(warehouse, name)
    if versions := list_versions(warehouse, name):
        evidence = warehouse.find_run(versions[0].run_id).require_metadata().identity.evidence
        if evidence.get("updated_run") != resolved.run.id:
            raise InputError(f"Run {resolved.run.id} has no name, and {name} is another model. Pass a new --name.")
    return name


def _read_calibration_protocol(run: StoredRun) -> CalibrationProtocol:
    """For a model from `run`, return the protocol of `fit` with the same target rate."""
    if run.require_metadata().identity.study == CalibrationProtocol.study:
        return CalibrationProtocol.from_parameters(run.parameters)
    protocol = InspectionProtocol.from_parameters(run.parameters)
    quantile_fpr = round(1 - protocol.threshold_quantile, 9)
    return CalibrationProtocol(
        false_alarms=protocol.conformal_rate or (None if quantile_fpr in (0, DEFAULT_TARGET_FPR) else quantile_fpr),
        split_seed=protocol.split_seed,
        unlinked=protocol.unlinked,
        region=protocol.region,
    )


def _build_result(warehouse: Warehouse, outcome: Outcome) -> UpdateResult:
    result = build_run_result(warehouse, [outcome], "calibration_runs", detail_views=("fit_profiles",))
    version = find_version_by_run(warehouse, outcome.run_id) if outcome.published else None
    cases = _list_regression_cases(warehouse, version) if version else []
    return UpdateResult(**vars(result), version=version, regression_cases=cases)


def _list_regression_cases(warehouse: Warehouse, version: ModelVersion) -> list[RegressionCase]:
    images = read_version_images(warehouse, version)
    threshold = warehouse.find_run(version.run_id).read_table("thresholds")["threshold"][0].as_py()
    scores = np.array([image.score for image in images if image.role == "calibration"])
    groups = np.array([image.group_id for image in images if image.role == "calibration"])
    cases = []
    for image in images:
        if image.role == "regression" and image.score is not None:
            rate = compute_min_flagging_fpr(scores, groups, image.score)
            # Rounded up, so that the printed rate catches the image too.
            rate = rate and math.ceil(round(rate * _RATE_STEPS_PER_UNIT, 7)) / _RATE_STEPS_PER_UNIT
            is_caught = image.score > threshold
            cases.append(RegressionCase(image.path, image.score, is_caught, bool(image.caught_before), rate))
    return cases
