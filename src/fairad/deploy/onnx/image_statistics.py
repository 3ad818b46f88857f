"""Compute the statistics that decide a frame's validity in ONNX, as `fairad.data.image_statistics` does."""

import numpy as np

from fairad.data.image_statistics import EPSILON_FRACTION, MASK_EROSION_SIZE, THUMBNAIL_SIDE_LENGTH
from fairad.deploy.onnx.builder import FLOAT, INT64, Value
from fairad.deploy.validity import FrameMeasures

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_16_BIT_WHITE_LEVELS = (2 ** np.arange(8, 17) - 1).astype(np.float32)


def build_frame_measures(pixels: Value, region_mask: Value | None, white_level: int, is_16_bit: bool) -> FrameMeasures:
    """Return scalar tensors. `pixels` and the 2-D `region_mask` are cropped to the region's bounding box."""
    graph = pixels.graph
    thumbnail = _downscale_image(pixels)
    grayscale = (thumbnail.reshape(-1, 3) @ _LUMA_WEIGHTS.reshape(3, 1)).reshape(-1, graph.Shape(thumbnail)[1])
    weights = None if region_mask is None else _build_statistics_mask(region_mask, graph.Shape(grayscale))

    def compute_mean(plane: Value) -> Value:
        if weights is None:
            return plane.reduce("Mean", 0, 1)
        return (plane * weights).reduce("Sum", 0, 1) / weights.reduce("Sum", 0, 1)

    image_white_level = _compute_white_level(thumbnail) if is_16_bit else graph.add_constant(255.0)
    epsilon = image_white_level * EPSILON_FRACTION
    mean = compute_mean(grayscale)
    deviations = grayscale - mean
    standard_deviation = graph.Sqrt(compute_mean(deviations * deviations))
    brightness = graph.Exp(compute_mean(graph.Log(grayscale + epsilon))) - epsilon
    return FrameMeasures(
        brightness=graph.Max(brightness, 0.0) / float(white_level),
        contrast=standard_deviation / (mean + epsilon),
        sharpness=compute_mean(graph.Abs(_compute_laplacian(grayscale))) / (standard_deviation + epsilon / 10.0),
    )


def _downscale_image(pixels: Value) -> Value:
    graph = pixels.graph
    shape = graph.Shape(pixels, end=2)
    side_length = graph.Sqrt(shape.to(FLOAT).reduce("Prod", 0))
    factor = graph.Floor(side_length / float(THUMBNAIL_SIDE_LENGTH) + 0.5).to(INT64)
    factor = graph.Min(graph.Max(factor, 1), shape.reduce("Min", 0))
    thumbnail_shape = shape / factor
    sums = graph.Slice(pixels, [0, 0], thumbnail_shape * factor, [0, 1]).to(FLOAT)
    for axis in (0, 1):
        # Each pass sums blocks of the first axis, and then swaps the first two.
        block_sums = sums.reshape(thumbnail_shape[axis], factor, -1).reduce("Sum", 1)
        sums = block_sums.reshape(0, -1, 3).transpose(1, 0, 2)
    return graph.Floor(sums / (factor * factor).to(FLOAT) + 0.5)


def _build_statistics_mask(region_mask: Value, thumbnail_shape: Value) -> Value:
    graph = region_mask.graph
    mask = graph.resize_nearest(region_mask, thumbnail_shape)
    dilated_outside = graph.MaxPool(
        graph.Unsqueeze(1.0 - mask, [0, 1]), kernel_shape=[MASK_EROSION_SIZE] * 2, pads=[MASK_EROSION_SIZE // 2] * 4
    )
    eroded_mask = 1.0 - graph.Squeeze(dilated_outside, [0, 1])
    fallback_mask = graph.Where(mask.reduce("Max", 0, 1) > 0.0, mask, 1.0)
    return graph.Where(eroded_mask.reduce("Max", 0, 1) > 0.0, eroded_mask, fallback_mask)


def _compute_white_level(thumbnail: Value) -> Value:
    graph = thumbnail.graph
    is_in_range = thumbnail.reduce("Max", 0, 1, 2) <= _16_BIT_WHITE_LEVELS
    return graph.Where(is_in_range, _16_BIT_WHITE_LEVELS, _16_BIT_WHITE_LEVELS[-1]).reduce("Min", 0)


def _compute_laplacian(plane: Value) -> Value:
    """Reflect at the border. `Pad` cannot do that on an axis of length 1."""
    graph = plane.graph
    laplacian = plane * -4.0
    for axis in (0, 1):
        last_index = graph.Shape(plane)[axis] - 1
        indices = graph.Range(0, last_index + 1, 1)
        previous_indices = graph.Min(graph.Abs(indices - 1), last_index)
        next_indices = graph.Max(last_index - graph.Abs(last_index - 1 - indices), 0)
        laplacian += graph.Gather(plane, previous_indices, axis=axis) + graph.Gather(plane, next_indices, axis=axis)
    return laplacian
