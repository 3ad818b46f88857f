"""Pad and resize an image of any size in ONNX, as `Preprocessing` does."""

from fairad.data.resize import BICUBIC_COEFFICIENTS
from fairad.deploy.onnx.builder import DOUBLE, FLOAT, INT64, Value
from fairad.detectors.preprocessing import Preprocessing


def build_canvas(pixels: Value, cropped_shape: Value, preprocessing: Preprocessing) -> Value:
    """Pad and resize the image to the detector's input shape or, with tiling, to the canvas that is cut into tiles."""
    graph = pixels.graph
    canvas_shape = graph.add_constant(preprocessing.input_shape)
    if preprocessing.pads:
        total_padding = cropped_shape.reduce("Max", 0) - cropped_shape
        leading_padding = total_padding / 2
        padding = graph.Concat(leading_padding, [0], total_padding - leading_padding, [0], axis=0)
        pixels = graph.Pad(pixels.to(FLOAT), padding, mode="edge")
    if preprocessing.tile:
        canvas_shape = graph.Max(_divide_and_round(cropped_shape * canvas_shape, preprocessing.tile), canvas_shape)
    is_bicubic = preprocessing.interpolation == "bicubic"
    return resize_antialiased(pixels, canvas_shape, channel_count=3, is_bicubic=is_bicubic)


def remove_padding(anomaly_map: Value, cropped_shape: Value) -> Value:
    """Crop the map of an image that was padded to a square."""
    graph = anomaly_map.graph
    square_size = cropped_shape.reduce("Max", 0)
    map_shape = graph.Shape(anomaly_map)
    leading_padding = (square_size - cropped_shape) / 2
    starts = _divide_and_round(leading_padding * map_shape, square_size)
    stops = _divide_and_round((leading_padding + cropped_shape) * map_shape, square_size)
    return graph.Slice(anomaly_map, starts, graph.Max(stops, starts + 1), [0, 1])


def resize_antialiased(pixels: Value, output_shape: Value, channel_count: int, is_bicubic: bool = False) -> Value:
    """Resize as `fairad.data.resize` does, with explicit weights: runtimes disagree on an antialiased `Resize`."""
    graph = pixels.graph
    input_shape = graph.Shape(pixels)
    for axis in (0, 1):
        source_indices, weights = _compute_filter_taps(input_shape[axis], output_shape[axis], is_bicubic)
        source_rows = pixels.reshape(0, -1)[source_indices].to(FLOAT)
        resized_rows = graph.Unsqueeze(weights, [1]) @ source_rows
        # Each pass resizes the first axis, and then swaps the first two.
        pixels = resized_rows.reshape(0, -1, channel_count).transpose(1, 0, 2)
    return pixels


def _compute_filter_taps(input_size: Value, output_size: Value, is_bicubic: bool) -> tuple[Value, Value]:
    """Return each output pixel's source indices and their weights.

    Positions are in units of `1 / (2 * output_size)` input pixels, which makes them exact integers.
    """
    graph = input_size.graph
    max_size = graph.Max(input_size, output_size)
    radius = max_size * (4 if is_bicubic else 2)
    centers = (graph.Range(0, output_size, 1).reshape(-1, 1) * 2 + 1) * input_size
    tap_count = graph.Min((radius + output_size - 1) / output_size, input_size)
    first_indices = graph.Max(centers - radius + output_size, 0) / (output_size * 2)
    first_indices = graph.Min(first_indices, input_size - tap_count)
    source_indices = first_indices + graph.Range(0, tap_count, 1)

    source_centers = (source_indices * 2 + 1) * output_size
    distances = graph.Abs(source_centers - centers).to(FLOAT) / (max_size * 2).to(FLOAT)
    weights = _evaluate_bicubic_kernel(distances) if is_bicubic else graph.Relu(1.0 - distances)
    return source_indices, weights / graph.ReduceSum(weights, [1])


def _evaluate_bicubic_kernel(distances: Value) -> Value:
    graph = distances.graph
    inner_weights, outer_weights = (
        ((distances * cubic + quadratic) * distances + linear) * distances + constant
        for cubic, quadratic, linear, constant in BICUBIC_COEFFICIENTS
    )
    return graph.Where(distances >= 2.0, 0.0, graph.Where(distances >= 1.0, outer_weights, inner_weights))


def _divide_and_round(numerator: Value, denominator: object) -> Value:
    """Compute `round(numerator / denominator)` as Python does."""
    graph = numerator.graph
    return graph.Round(numerator.to(DOUBLE) / graph.Cast(denominator, to=DOUBLE)).to(INT64)
