"""Checks of a prepared category that run before any model is fitted. Each error names the cause and a remedy."""

import itertools
import math
from collections.abc import Collection

from fairad.data.images import require_same_scale
from fairad.data.manifest import Category
from fairad.data.mvtec import count_train_and_test_images, has_mvtec_name_and_layout, has_official_counts
from fairad.metrics.pixel import MAX_EXCLUDED_MASK_FRACTION
from fairad.pipeline.prepared_category import PreparedCategory
from fairad_schemas.errors import InvalidFileError, ValidationIssue, format_truncated_list, pluralize_count
from fairad_schemas.protocols import MVTEC_IMAGE_COUNTS, InspectionProtocol, get_evaluated_split
from fairad_stats.threshold import MIN_VALIDATION_IMAGE_COUNT, compute_min_calibration_size, compute_min_target_fpr

_MIN_CROSS_FIT_IMAGE_COUNT = 10
_NEAR_DUPLICATES_HINT = (
    "Near-duplicates count as one part, and `fairad audit` shows them. If they are different parts, "
    "disable the grouping with --unlinked."
)
_OWN_DATA_HINT = "or pass --own-data if this dataset is your own."


def validate_split(data: PreparedCategory) -> list[str | ValidationIssue]:
    """Return the reasons why the split cannot be fitted, calibrated or evaluated."""
    if data.split.folds is not None:
        size_errors = _validate_cross_fit_size(data)
    elif data.protocol.frozen:
        size_errors = _validate_test_size(data)
    else:
        size_errors = _validate_training_size(data) + _validate_test_size(data)
    hints = []
    if data.protocol.frozen and data.leaks:
        hints.append(f"Another {len(data.leaks):,} are excluded, since the model has seen them or their parts.")
    if data.split.corrections or data.split.withheld:
        hints.append("An update counts only the model's original images, without those of defective parts.")
    if data.has_near_duplicate_groups:
        hints.append(_NEAR_DUPLICATES_HINT)
    return [*(" ".join([error, *hints]) for error in size_errors), *_validate_masks(data), *_validate_scales(data)]


def validate_mvtec_category(category: Category, needs_masks: bool) -> list[ValidationIssue]:
    """Return how a category with the name and layout of an MVTec AD category differs from the official one."""
    if not has_mvtec_name_and_layout(category):
        return []
    subject = f"MVTec AD's {category.name}"
    issues = []
    if needs_masks and not category.has_masks:
        hint = f"Restore its ground_truth directory, pass --image-only, {_OWN_DATA_HINT}"
        issues.append(ValidationIssue(subject, "has masks, and there are none here", hint))
    if not has_official_counts(category):
        expected_train_count, expected_test_count = MVTEC_IMAGE_COUNTS[category.name]
        train_count, test_count = count_train_and_test_images(category)
        cause = (
            f"has {expected_train_count} training and {expected_test_count} test images, "
            f"and there are {train_count} and {test_count}"
        )
        issues.append(ValidationIssue(subject, cause, f"Restore the missing files, {_OWN_DATA_HINT}"))
    return issues


def describe_leaks(data: PreparedCategory) -> list[ValidationIssue]:
    hint = "--drop-leaks excludes the images on the training side, under another protocol name."
    issues = []
    for path, other_path in data.leaks.items():
        is_copy = data.image_metadata[path].pixel_sha256 == data.image_metadata[other_path].pixel_sha256
        relation = "has the same pixels as" if is_copy else "is in one group with"
        issues.append(ValidationIssue(f"{path} leaks: it {relation} {other_path},", "across the given split", hint))
    return issues


def _format_image_count(data: PreparedCategory, paths: Collection[str]) -> str:
    group_count = data.count_groups(paths)
    if group_count < len(paths):
        return f"{len(paths)}, of only {pluralize_count(group_count, 'separate part')}"
    return str(len(paths))


def _validate_cross_fit_size(data: PreparedCategory) -> list[str]:
    paths = data.split.held_out
    group_count = data.count_groups(paths)
    image_count = _format_image_count(data, paths)
    if len(paths) < _MIN_CROSS_FIT_IMAGE_COUNT or group_count < 2:
        return [
            f"a fit needs at least {_MIN_CROSS_FIT_IMAGE_COUNT} normal images of several parts, "
            f"and there are {image_count}."
        ]
    target_fpr = data.protocol.conformal_rate
    if target_fpr and group_count < (required_count := compute_min_calibration_size(target_fpr)):
        return [
            f"--false-alarms={100 * target_fpr:g}% needs {required_count:,} normal images of separate parts, and "
            f"there are {image_count}. These can guarantee {100 * compute_min_target_fpr(group_count):.3g}%."
        ]
    return []


def _validate_training_size(data: PreparedCategory) -> list[str]:
    protocol = data.protocol
    split = data.split
    normal_paths = [sample.path for sample in data.category.samples if not sample.is_anomaly]
    if not normal_paths:
        return ["there is no normal image. If some are normal, name their directories or labels with --good."]
    if protocol.conformal_rate:
        required_count = compute_min_calibration_size(protocol.conformal_rate)
        actual_count = data.count_groups(split.validation)
    else:
        required_count = MIN_VALIDATION_IMAGE_COUNT
        actual_count = len(split.validation)
    if actual_count >= required_count:
        if split.fit:
            return []
        part_count = pluralize_count(data.count_groups(normal_paths), "separate part")
        return [f"no image is left to fit on, since the normal images show only {part_count}. Add other parts."]

    unit = "validation images of separate parts" if protocol.conformal_groups else "validation images"
    if protocol.on_validation:
        unit = unit.replace("validation", "held-out")
    error = f"the threshold needs {required_count} {unit} and has {actual_count}"
    if protocol.supplied_validation:
        return [f"{error}. Add some, or exclude the validation directory with --skip to hold out training images."]
    if protocol.drawn_test:
        description = f"normal images, since {protocol.test_fraction:.0%} of them are tested"
        available_paths = normal_paths
    else:
        description = "normal training images"
        available_paths = [*split.fit, *split.validation]
    return [
        f"{error}; that takes {_compute_min_group_count(protocol, required_count)} {description}, "
        f"and there are {_format_image_count(data, available_paths)}."
    ]


def _compute_min_group_count(protocol: InspectionProtocol, validation_count: int) -> int:
    """Return the number of normal groups from which the hold-out split takes `validation_count`."""
    test_fraction = protocol.test_fraction if protocol.drawn_test else 0
    return next(
        count
        for count in itertools.count(validation_count)
        if math.ceil(protocol.validation_fraction * (count - math.ceil(test_fraction * count))) >= validation_count
    )


def _validate_test_size(data: PreparedCategory) -> list[str]:
    protocol = data.protocol
    test_paths = data.split.test
    normal_paths = [path for path in test_paths if not data.get_sample(path).is_anomaly]
    if len(normal_paths) == len(test_paths):
        return [
            f"there is no anomalous test image among the {pluralize_count(len(data.manifest.images), 'image')}; "
            "add at least 1, or name the anomalous ones with --bad."
        ]
    if not normal_paths:
        if not data.split.fit and not protocol.frozen:  # `_validate_training_size` reports the cause
            return []
        return [
            f"there is no normal test image among the {len(test_paths)}; "
            "add at least 2, and better 20, or name the normal ones with --good."
        ]
    pixel_count = sum(math.prod(data.get_canonical_shape(path)) for path in normal_paths)
    if protocol.image_only or pixel_count * protocol.aupimo_fpr_lower >= 1:
        return []
    required_count = math.ceil(len(normal_paths) / pixel_count / protocol.aupimo_fpr_lower)
    requirement = f"{required_count} normal {get_evaluated_split(protocol.name)} images"
    if protocol.drawn_test:
        requirement += f" (so {math.floor((required_count - 1) / protocol.test_fraction) + 1} normal images in all)"
    return [
        f"AUPIMO's lower bound of {protocol.aupimo_fpr_lower:g} needs {requirement} at this resolution, "
        f"and there are {len(normal_paths)}; add some, or pass --image-only."
    ]


def _validate_masks(data: PreparedCategory) -> list[str]:
    exclusions = data.pixel_exclusions
    anomalous_count = sum(data.get_sample(path).is_anomaly for path in data.split.test)
    if len(exclusions) <= MAX_EXCLUDED_MASK_FRACTION * anomalous_count:
        return []
    empty_paths = [path for path, rule in exclusions.items() if rule == "empty"]
    vanished_paths = [path for path, rule in exclusions.items() if rule != "empty"]
    sentences = [
        f"{len(exclusions)} of the {anomalous_count} anomalous images have no defect pixel, "
        f"which is more than {MAX_EXCLUDED_MASK_FRACTION:.0%}."
    ]
    if empty_paths:
        sentences.append(
            f"The mask is empty for {format_truncated_list(empty_paths)}: "
            "annotate the defects, or name normal images with --good."
        )
    if vanished_paths:
        resolutions = [data.image_metadata[path].mask.min_resolution for path in vanished_paths]
        resolution = "native" if "native" in resolutions else max(size for size in resolutions if isinstance(size, int))
        sentences.append(
            f"The defect vanishes at {data.protocol.resolution}×{data.protocol.resolution} for "
            f"{format_truncated_list(vanished_paths)}; --set protocol.resolution={resolution} preserves it."
        )
    sentences.append("--image-only needs no masks.")
    return [" ".join(sentences)]


def _validate_scales(data: PreparedCategory) -> list[ValidationIssue]:
    issues = []
    for path in (*data.split.validation, *data.split.test, *data.split.corrections, *data.split.withheld):
        try:
            require_same_scale(data.image_metadata[path].p90_value or 0, data.white_level, path)
        except InvalidFileError as error:
            issues.append(error.issue)
    return issues
