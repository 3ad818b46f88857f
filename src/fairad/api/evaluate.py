"""`fairad.evaluate`: the metrics of `run`, from arrays in memory."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal, SupportsFloat

import numpy as np
from pydantic import ValidationError

from fairad.metrics import array_inputs
from fairad.metrics.array_inputs import ArrayLike
from fairad.metrics.array_test_set import ArrayTestSet, resize_map, validate_raw_maps
from fairad.metrics.evaluation import Evaluation
from fairad.metrics.map_spool import LazyArrays, MapSpool
from fairad.metrics.pixel import PixelMetricsResult, compute_pixel_metrics
from fairad.metrics.pixel_thresholds import PixelThresholds, compute_pixel_thresholds
from fairad.runtime.arguments import Rate, parse_optional_rate, validate_choices
from fairad.runtime.config import Overrides, get_section_keys, load_settings
from fairad_schemas.arrays import Floats, Ints
from fairad_schemas.errors import FairadWarning, InputError, format_truncated_list
from fairad_schemas.metric_names import ALL_METRIC_NAMES
from fairad_schemas.protocols import InspectionProtocol
from fairad_stats.estimate import Estimate
from fairad_stats.inspection import EvaluationSet, compute_image_metrics
from fairad_stats.threshold import (
    MIN_VALIDATION_IMAGE_COUNT,
    ThresholdRule,
    compute_min_calibration_size,
    compute_threshold,
)

_SETTING_NAMES = (
    "threshold_quantile",
    "pixel_quantile",
    "aupimo_fpr_lower",
    "aupimo_fpr_upper",
    "aupimo_num_thresholds",
    "resamples",
)
_PIXEL_METRIC_NAMES = [name for name in ALL_METRIC_NAMES if "pixel" in name and "spro" not in name]
_RESAMPLING_DIGEST = "0"
"""Replaces the digests of a dataset, which seed the bootstrap. A constant gives all results the same resamples."""


@dataclass(frozen=True)
class _ValidationScores:
    scores: Floats
    groups: Ints


def evaluate(
    batches: Iterable[Mapping[str, ArrayLike]] | None = None,
    /,
    *,
    labels: ArrayLike | None = None,
    scores: ArrayLike | None = None,
    maps: ArrayLike | None = None,
    masks: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    validation_scores: ArrayLike | None = None,
    validation_maps: ArrayLike | None = None,
    validation_groups: ArrayLike | None = None,
    false_alarms: Rate | None = None,
    threshold: SupportsFloat | None = None,
    resolution: int | Literal["native"] = "native",
    settings: Overrides = (),
) -> Evaluation:
    """Compute the image and pixel metrics of one test set, with 95% intervals.

    Each array argument may be a NumPy array, a tensor on any device, or an iterable of items or of batches, which is
    read once.

    Args:
        batches: Dicts with the keys `labels`, `scores`, `maps`, `masks` and `groups`, in place of those arguments.
        labels: 0 for a normal image and 1 for an anomalous one. Default: whether its mask has a defect.
        scores: One number per image, higher if more anomalous. Default: the maximum of its map.
        maps: Raw anomaly maps, as `(N, H, W)` or `(N, 1, H, W)`. Each is resized to the size of its mask.
        masks: Defect masks, which are 0 outside defects, and all 0 for a normal image.
        groups: An id per image. Images that show the same part share one, and are resampled together.
        validation_scores: Scores of normal images outside the training and test sets. They set the threshold.
        validation_maps: Maps of such images. They set the thresholds of the pixel F1 scores.
        validation_groups: An id per validation score.
        false_alarms: The target false positive rate of a conformal threshold. Default: a quantile threshold.
        threshold: A threshold that was chosen without the test set, in place of `validation_scores`.
        resolution: The side at which pixel metrics are computed. Default: each mask's size. `run` uses 256.
        settings: Overrides of the protocol's metric settings, such as `{"resamples": 200}`.

    Returns:
        The metrics, under their names in the tables `summary` and `metrics`.

    Raises:
        InputError: An argument is invalid, only one class is present, or the maps were normalized image by image.

    Warns:
        FairadWarning: An anomalous image has no defect pixel, or tied scores leave `pixel_aupimo` undefined.

    Example:
        >>> fairad.evaluate(labels=[0, 0, 1, 1], scores=[0.1, 0.4, 0.35, 0.8])["image_auroc"]
        0.75
    """
    protocol = _build_protocol(settings, resolution, false_alarms)
    arguments = {"labels": labels, "scores": scores, "maps": maps, "masks": masks, "groups": groups}
    images = array_inputs.iter_image_inputs(arguments, batches)
    threshold_value = _parse_threshold(threshold, validation_scores, false_alarms)
    with ExitStack() as exit_stack:
        validation_spool = _read_validation_maps(validation_maps, exit_stack)
        data = ArrayTestSet(protocol, MapSpool(exit_stack, array_inputs.is_in_memory(maps)))
        data.read_images(images)
        validation_peaks = np.array([anomaly_map.max() for anomaly_map in validation_spool], np.float64)
        _validate_held_out(validation_peaks, data.map_peaks, "validation_maps")
        if validation_scores is None and threshold is None and data.has_derived_scores and validation_spool:
            validation_scores = validation_peaks
        validation = _read_validation_scores(validation_scores, validation_groups, data)
        if len(validation.scores):
            rule = ThresholdRule.from_protocol(protocol)
            threshold_value = compute_threshold(validation.scores, validation.groups, rule).value

        test_set = _build_evaluation_set(data)
        samples = test_set.to_scored_samples(data.scores, protocol.resamples)
        metrics = compute_image_metrics(samples, threshold_value, (validation.scores, validation.groups), protocol)
        missing_estimate = Estimate(None, reason="pixel metrics need both maps and masks")
        result = Evaluation(
            metrics=metrics | dict.fromkeys(_PIXEL_METRIC_NAMES, missing_estimate),
            threshold=threshold_value,
            resolution=None,
            per_image_aupimo=None,
            protocol=protocol,
            test_set=test_set,
            mask_digests=tuple(data.mask_digests),
        )
        return _add_pixel_metrics(result, data, validation_spool) if data.has_pixel_inputs else result


def _build_protocol(settings: Overrides, resolution: int | str, false_alarms: Rate | None) -> InspectionProtocol:
    values: dict[str, Any] = load_settings(get_section_keys(protocol=InspectionProtocol), None, settings)["protocol"]
    if "resolution" in values:
        raise InputError(f"Pass resolution={values['resolution']!r} as an argument, not in settings.")
    validate_choices(list(values), _SETTING_NAMES, "settings")
    try:
        InspectionProtocol.model_validate({"resolution": resolution})
    except ValidationError:
        raise InputError(f"resolution must be 'native' or one side from 16 to 8192, got {resolution!r}.") from None
    values |= {"resolution": resolution, "conformal_rate": parse_optional_rate(false_alarms, "false_alarms")}
    # Without validation_groups each score is a group, so counting groups is always right.
    return InspectionProtocol.parse_section(values | {"conformal_groups": True}, "protocol")


def _parse_threshold(
    threshold: SupportsFloat | None, validation_scores: ArrayLike | None, false_alarms: Rate | None
) -> float | None:
    if threshold is None:
        return None
    if validation_scores is not None or false_alarms is not None:
        raise InputError(f"threshold={threshold} cannot be combined with validation_scores or false_alarms.")
    values = list(array_inputs.iter_scalars([threshold], "threshold"))
    if len(values) != 1:
        raise InputError(f"threshold must be one number, got {len(values)} values.")
    return array_inputs.parse_score(values[0], "threshold", 0)


def _read_validation_maps(maps: ArrayLike | None, exit_stack: ExitStack) -> MapSpool:
    spool = MapSpool(exit_stack, array_inputs.is_in_memory(maps))
    if maps is None:
        return spool
    for index, anomaly_map in enumerate(array_inputs.iter_images(maps, "validation_maps")):
        spool.append_map(array_inputs.parse_map(anomaly_map, "validation_maps", index))
    if not spool:
        raise InputError("validation_maps is empty. A generator cannot be used twice.")
    validate_raw_maps(spool, "validation_maps")
    return spool


def _read_validation_scores(
    scores: ArrayLike | None, groups: ArrayLike | None, data: ArrayTestSet
) -> _ValidationScores:
    target_fpr = data.protocol.conformal_rate
    if scores is None:
        if groups is not None or target_fpr:
            raise InputError("false_alarms and validation_groups need validation_scores.")
        return _ValidationScores(np.empty(0), np.empty(0, int))

    elements = enumerate(array_inputs.iter_scalars(scores, "validation_scores"))
    values = np.array([array_inputs.parse_score(score, "validation_scores", index) for index, score in elements])
    group_indices = list(range(len(values)))
    if groups is not None:
        group_elements = array_inputs.iter_scalars(groups, "validation_groups")
        group_indices = array_inputs.encode_groups(group_elements, "validation_groups")
    if len(group_indices) != len(values):
        raise InputError(f"There are {len(group_indices)} validation_groups for {len(values)} validation_scores.")
    required_count = compute_min_calibration_size(target_fpr) if target_fpr else MIN_VALIDATION_IMAGE_COUNT
    actual_count = len(set(group_indices)) if target_fpr else len(values)
    if actual_count < required_count:
        subject = f"false_alarms={target_fpr:g}" if target_fpr else "A threshold"
        raise InputError(f"{subject} needs {required_count} validation_scores of separate parts, got {actual_count}.")
    _validate_held_out(values, data.scores, "validation_scores")
    return _ValidationScores(values, np.array(group_indices))


def _validate_held_out(values: Floats, test_values: Sequence[float], name: str) -> None:
    """Rounded values coincide by chance, so only values of full precision are evidence of a copy."""
    with np.errstate(over="ignore"):
        is_rounded = (values == values.astype(np.float16)) | (values == values.round(3))
    if len(set(values[~is_rounded])) > 1 and np.isin(values, test_values).all():
        raise InputError(
            f"All {name} also occur in the test set, so the threshold would be tuned on the test set. "
            "Pass those of normal images that are in neither the training set nor the test set."
        )


def _build_evaluation_set(data: ArrayTestSet) -> EvaluationSet:
    group_indices = array_inputs.encode_groups(data.groups, "groups") or range(len(data.labels))
    return EvaluationSet(
        groups=tuple(map(str, group_indices)),
        is_anomaly=tuple(data.labels),
        is_pixel_excluded=tuple(data.find_pixel_exclusions().tolist()),
        test_digest=_RESAMPLING_DIGEST,
        dataset_version=_RESAMPLING_DIGEST,
    )


def _add_pixel_metrics(result: Evaluation, data: ArrayTestSet, validation_maps: MapSpool) -> Evaluation:
    is_excluded = data.find_pixel_exclusions()
    indices = np.flatnonzero(~is_excluded).tolist()
    shapes = {mask.shape for mask in data.masks}
    pixel_result = compute_pixel_metrics(
        *data.get_maps_and_masks(indices),
        data.protocol,
        _compute_pixel_thresholds(validation_maps, shapes, data.protocol),
        result.test_set.get_pixel_weights(data.protocol.resamples),
        requires_aupimo=False,
    )
    _warn_of_omissions(np.flatnonzero(is_excluded), pixel_result)
    per_image_aupimo = np.full(len(is_excluded), np.nan)
    per_image_aupimo[indices] = np.array(pixel_result.per_image_aupimo, float)
    return replace(
        result,
        metrics=result.metrics | pixel_result.metrics,
        resolution="{}×{}".format(*shapes.pop()) if len(shapes) == 1 else "native sizes",
        per_image_aupimo=None if np.isnan(per_image_aupimo).all() else per_image_aupimo,
    )


def _compute_pixel_thresholds(
    maps: MapSpool, mask_shapes: set[tuple[int, int]], protocol: InspectionProtocol
) -> PixelThresholds | None:
    """A validation map has no mask, so it is resized only if all masks have one shape."""
    if len(mask_shapes) > 1:
        return compute_pixel_thresholds(maps, protocol.pixel_quantile)
    (shape,) = mask_shapes
    return compute_pixel_thresholds(LazyArrays(maps, lambda item: resize_map(item, shape)), protocol.pixel_quantile)


def _warn_of_omissions(excluded_indices: Ints, pixel_result: PixelMetricsResult) -> None:
    messages = []
    if len(excluded_indices):
        messages.append(
            "The pixel metrics omit the anomalous images without a defect pixel: "
            f"indices {format_truncated_list([str(index) for index in excluded_indices])}."
        )
    if reason := pixel_result.metrics["pixel_aupimo"].reason:
        messages.append(f"pixel_aupimo has no value: {reason}")
    for message in messages:
        warnings.warn(message, FairadWarning, stacklevel=4)
