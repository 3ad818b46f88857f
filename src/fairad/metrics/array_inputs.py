"""Convert the arrays, tensors and batches that `fairad.evaluate` receives to one record per image."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import zip_longest
from typing import Any

import numpy as np

from fairad.data.masks import IGNORE_INDEX, MAX_CLASS_COUNT, binarize_levels
from fairad_schemas.arrays import Array, Bools, Floats
from fairad_schemas.errors import InputError, format_suggestion

type ArrayLike = Any
"""An array, a tensor, or an iterable of items or of batches."""


@dataclass(frozen=True)
class ImageInputs:
    """One image's element of each argument, under the argument's name. It is None if the argument is absent."""

    labels: Array | None = None
    scores: Array | None = None
    maps: Array | None = None
    masks: Array | None = None
    groups: Array | None = None


_ARGUMENT_NAMES = [field.name for field in fields(ImageInputs)]


def iter_image_inputs(
    arguments: Mapping[str, ArrayLike], batches: Iterable[Mapping[str, ArrayLike]] | None
) -> Iterator[ImageInputs]:
    """Yield the images of `batches`, or else those of `arguments`."""
    if batches is None:
        return _zip_arguments(arguments)
    if names := [name for name, value in arguments.items() if value is not None]:
        raise InputError(
            f"A positional argument is an iterable of dicts, and cannot be combined with {', '.join(names)}. "
            "Pass all arrays by keyword, or all in the dicts."
        )
    return _iter_batch_inputs([batches] if isinstance(batches, Mapping) else batches)


def _zip_arguments(arguments: Mapping[str, ArrayLike]) -> Iterator[ImageInputs]:
    """Consume the arguments in lockstep, so that generators with a common source buffer at most one batch."""
    iterators = {
        name: iter_images(value, name) if name in ("maps", "masks") else iter_scalars(value, name)
        for name, value in arguments.items()
        if value is not None
    }
    for index, elements in enumerate(zip_longest(*iterators.values())):
        element_by_name = dict(zip(iterators, elements, strict=True))
        if any(element is None for element in elements):
            counts = [
                f"{index if element is None else index + 1 + sum(1 for _ in iterators[name])} in {name}"
                for name, element in element_by_name.items()
            ]
            raise InputError(
                f"The arguments must have one element per image, got {', '.join(counts)}. "
                "Arguments cannot share one generator, and a generator cannot be used twice."
            )
        yield ImageInputs(**element_by_name)


def _iter_batch_inputs(batches: Iterable[Mapping[str, ArrayLike]]) -> Iterator[ImageInputs]:
    first_names = None
    for index, batch in enumerate(batches if isinstance(batches, Iterable) else [batches]):
        if not isinstance(batch, Mapping):
            raise InputError(
                f"batches must yield dicts such as {{'maps': maps, 'masks': masks}}, got {type(batch).__name__}. "
                "Pass arrays by keyword, as in evaluate(labels=labels, scores=scores)."
            )
        for name in batch:
            if name not in _ARGUMENT_NAMES:
                raise InputError(f"Batch {index} has the key {name!r}. {format_suggestion(str(name), _ARGUMENT_NAMES)}")
        names = sorted(name for name, value in batch.items() if value is not None)
        first_names = first_names or names
        if names != first_names:
            raise InputError(f"Batch {index} has the keys {names}, but the first batch has {first_names}.")
        yield from _zip_arguments({name: _wrap_single_image(batch[name]) for name in names})


def iter_scalars(value: ArrayLike, name: str) -> Iterator[Array]:
    """Yield one 0-d array per image."""
    for batch in _iter_arrays(value, name):
        if batch.ndim and batch.size != len(batch):
            raise InputError(f"{name} must have one value per image, in the shape (N,) or (N, 1), got {batch.shape}.")
        yield from (row.reshape(()) for row in batch.reshape(-1, 1))


def iter_images(value: ArrayLike, name: str) -> Iterator[Array]:
    """Yield one 2-D array per image."""
    for batch in _iter_arrays(value, name):
        images = batch
        if batch.ndim == 4 and 1 in (batch.shape[1], batch.shape[3]):
            images = batch.squeeze(1 if batch.shape[1] == 1 else 3)
        elif not _is_array(value) and (batch.ndim == 2 or (batch.ndim == 3 and batch.shape[2] == 1)):
            images = batch.reshape(1, *batch.shape[:2])
        if images.ndim != 3 or 0 in images.shape[1:] or batch.dtype.kind not in "biuf":
            raise InputError(
                f"{name} must be numbers in the shape (N, H, W), (N, 1, H, W) or (N, H, W, 1), or an iterable of such "
                f"batches or of (H, W) images, got {batch.dtype} in the shape {batch.shape}."
            )
        yield from images


def is_in_memory(value: ArrayLike) -> bool:
    """Return whether the arrays in `value` stay valid. A generator may overwrite one buffer with each batch."""
    return _is_array(value) or isinstance(value, list | tuple)


def parse_label(label: Array, index: int) -> bool:
    if label.dtype.kind not in "biuf" or label.item() not in (0, 1):
        raise InputError(f"labels must be 0 for normal and 1 for anomalous, got {label.item()!r} at index {index}.")
    return bool(label)


def parse_score(score: Array, name: str, index: int) -> float:
    if score.dtype.kind not in "biuf" or not np.isfinite(score):
        raise InputError(f"{name} must be finite numbers, got {score.item()!r} at index {index}.")
    return float(score)


def parse_map(anomaly_map: Array, name: str, index: int) -> Floats:
    with np.errstate(over="ignore"):
        scores = anomaly_map.astype(np.float32, copy=False)
    if not np.isfinite(scores).all():
        raise InputError(f"{name} must be finite in float32, but the map at index {index} has NaN or infinite values.")
    return scores


def parse_mask(mask: Array, index: int) -> Bools:
    """Binarize by the rule for mask files, unless the background or the meaning of a value is ambiguous."""
    if mask.dtype.kind == "b":
        return mask
    min_level = mask.min()
    max_level = mask.max()
    is_filled = min_level == max_level and max_level in (1, 255)
    if not np.isfinite(max_level) or not (min_level == 0 or is_filled):
        raise InputError(
            f"masks must be 0 outside defects and positive inside, but the mask at index {index} has values from "
            f"{min_level:g} to {max_level:g}. Pass boolean masks, and check that maps and masks are not swapped."
        )
    is_defect = np.asarray(mask > 0)
    levels = mask[is_defect]
    lower_levels = levels[levels < max_level]
    if not len(lower_levels):
        return is_defect
    if max_level == IGNORE_INDEX and lower_levels.max() <= MAX_CLASS_COUNT:
        raise InputError(
            f"The mask at index {index} has both {lower_levels.max():g} and {IGNORE_INDEX}, which may be a defect or "
            "an ignore index. Pass boolean masks."
        )
    return binarize_levels(mask.astype(np.float32)).pixels


def encode_groups(groups: Iterable[Array], name: str) -> list[int]:
    """Number the groups by first occurrence, so that their names do not affect the resamples."""
    index_by_group: dict[object, int] = {}
    group_indices = []
    for index, element in enumerate(groups):
        group = element.item()
        if group is None or group != group:  # NaN
            raise InputError(f"{name} must have an id for each image, got {group!r} at index {index}.")
        group_indices.append(index_by_group.setdefault(group, len(index_by_group)))
    return group_indices


def _is_array(value: object) -> bool:
    """False also for an object array or a series that holds images of different sizes."""
    is_ragged = str(getattr(value, "dtype", "")) == "object" and getattr(value, "ndim", 0) == 1
    return hasattr(value, "__array__") and not is_ragged


def _wrap_single_image(value: ArrayLike) -> ArrayLike:
    """A batch may be one image, without a batch dimension."""
    return [value] if isinstance(value, str | int | float) or _is_array(value) else value


def _iter_arrays(value: ArrayLike, name: str) -> Iterator[Array]:
    if _is_array(value):
        yield _convert_to_numpy(value, name)
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | set):
        yield from (_convert_to_numpy(element, name) for element in value)
    else:
        raise InputError(f"{name} must be an array, a tensor or an iterable of them, got {type(value).__name__}.")


def _convert_to_numpy(value: Any, name: str) -> Array:
    torch = sys.modules.get("torch")  # a tensor can exist only if the caller has imported torch
    if torch and isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        has_numpy_dtype = not tensor.is_floating_point() or tensor.dtype == torch.float64
        return np.asarray((tensor if has_numpy_dtype else tensor.float()).numpy(force=True))
    if isinstance(value, list | tuple) and any(map(_is_array, value)):
        value = [_convert_to_numpy(element, name) for element in value]
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} has a batch of different shapes. Pass its images one by one.") from error
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
