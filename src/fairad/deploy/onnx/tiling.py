"""Apply a detector's graph to one input or to each tile, and stitch the maps, as `detectors.tiling` does."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import onnx

from fairad.data.region import ImageShape
from fairad.deploy.onnx.builder import FLOAT, Value
from fairad.deploy.onnx.regions import RegionCrop
from fairad.deploy.onnx.resizing import resize_antialiased
from fairad.detectors.preprocessing import Preprocessing
from fairad.detectors.tiling import compute_blend_weights, compute_tile_stride


def apply_detector(
    detector_model: onnx.ModelProto, pixels: Value, input_shape: tuple[int, int]
) -> tuple[Value, Value | None]:
    """Return the score of one image, with the shape `(1,)`, and its 2-D map, if the detector has one."""
    graph = pixels.graph
    scores, *map_outputs = graph.inline_model(detector_model, pixels.reshape(1, *input_shape, 3))
    score = scores.to(FLOAT).reshape(1)
    if not map_outputs:
        return score, None
    anomaly_maps = map_outputs[0]
    return score, graph.Reshape(anomaly_maps.to(FLOAT), graph.Shape(anomaly_maps, start=-2))


def score_tiles(
    detector_model: onnx.ModelProto,
    canvas: Value,
    preprocessing: Preprocessing,
    region_crop: RegionCrop | None,
    portable_shape: ImageShape | None,
) -> tuple[Value, Value | None]:
    """Apply the detector to each tile. Return the maximum score and the stitched map."""
    graph = canvas.graph
    canvas_shape = graph.Shape(canvas, end=2)
    tile_shape = preprocessing.input_shape
    tile_rows, tile_columns = _select_tiles(canvas_shape, preprocessing, region_crop)

    def get_corner(tile_index: Value) -> Value:
        body = tile_index.graph
        return body.build_vector(body.Gather(tile_rows, tile_index)[0], body.Gather(tile_columns, tile_index)[0])

    def score_tile(tile_index: Value) -> list[Value]:
        body = tile_index.graph
        corner = get_corner(tile_index)
        tile = body.Slice(canvas, corner, corner + tile_shape, [0, 1])
        tile_score, tile_map = apply_detector(detector_model, tile, tile_shape)
        if tile_map is None:
            return [tile_score]
        return [tile_score, body.resize_bilinear(tile_map, tile_shape).reshape(*tile_shape)]

    if portable_shape:
        tile_count = len(preprocessing.get_tile_boxes(portable_shape))
        tile_scores, *tile_maps = graph.unroll_loop(tile_count, score_tile)
        corners = [get_corner(graph.add_constant(index)) for index in range(tile_count)]
        sum_tiles = partial(_sum_tiles_by_padding, corners, canvas_shape)
    else:
        tile_scores, *tile_maps = graph.add_loop(graph.Shape(tile_rows)[0], score_tile, [(1,), tile_shape])
        sum_tiles = partial(_sum_tiles_by_scattering, tile_rows, tile_columns, canvas_shape)
    score = tile_scores.reduce("Max", 0)
    if not tile_maps:
        return score, None
    return score, _stitch_tile_maps(tile_maps[0], tile_shape, sum_tiles)


def _select_tiles(
    canvas_shape: Value, preprocessing: Preprocessing, region_crop: RegionCrop | None
) -> tuple[Value, Value]:
    """Return the canvas rows and the canvas columns of each tile that overlaps the region."""
    graph = canvas_shape.graph
    tile_height, tile_width = preprocessing.input_shape
    rows = _compute_tile_indices(canvas_shape[0], tile_height, preprocessing.overlap)
    columns = _compute_tile_indices(canvas_shape[1], tile_width, preprocessing.overlap)
    if region_crop:
        coverage = resize_antialiased(region_crop.build_box_mask(), canvas_shape, channel_count=1).reshape(0, 0)
    else:
        coverage = graph.Expand(1.0, canvas_shape)
    max_coverage_per_tile = graph.Gather(coverage[rows].reduce("Max", 1), columns, axis=1).reduce("Max", 2)
    grid_indices = graph.NonZero(max_coverage_per_tile > 0.0)
    return rows[grid_indices[0]], columns[grid_indices[1]]


def _compute_tile_indices(canvas_size: Value, tile_size: int, overlap: float) -> Value:
    """Return the canvas indices of each tile along one axis, as `(tile_count, tile_size)`."""
    graph = canvas_size.graph
    stride = compute_tile_stride(tile_size, overlap)
    last_start = canvas_size - tile_size
    tile_count = (last_start * stride.denominator + (stride.numerator - 1)) / stride.numerator + 1
    step_count = graph.Max(tile_count - 1, 1)
    starts = (graph.Range(0, tile_count, 1) * last_start * 2 + step_count) / (step_count * 2)
    return starts.reshape(-1, 1) + np.arange(tile_size)


def _stitch_tile_maps(tile_maps: Value, tile_shape: tuple[int, int], sum_tiles: Callable[[Value], Value]) -> Value:
    """Blend the maps by a weighted mean. Pixels that no tile covers get the minimum of the others."""
    graph = tile_maps.graph
    weights = graph.Expand(compute_blend_weights(tile_shape), graph.Shape(tile_maps))
    weight_sums = sum_tiles(weights)
    is_covered = weight_sums > 0.0
    blended = graph.Where(is_covered, sum_tiles(weights * tile_maps) / weight_sums, math.inf)
    return graph.Where(is_covered, blended, blended.reduce("Min", 0, 1))


def _sum_tiles_by_scattering(tile_rows: Value, tile_columns: Value, canvas_shape: Value, tiles: Value) -> Value:
    graph = tiles.graph
    flat_indices = (graph.Unsqueeze(tile_rows, [2]) * canvas_shape[1] + graph.Unsqueeze(tile_columns, [1])).reshape(-1)
    zeros = graph.Expand(0.0, canvas_shape).reshape(-1)
    return graph.Reshape(graph.ScatterElements(zeros, flat_indices, tiles.reshape(-1), reduction="add"), canvas_shape)


def _sum_tiles_by_padding(corners: list[Value], canvas_shape: Value, tiles: Value) -> Value:
    """For a fixed tile count. OpenCV DNN cannot scatter overlapping tiles."""
    graph = tiles.graph
    total_padding = canvas_shape - graph.Shape(tiles, start=1)
    padded_tiles = (
        graph.Pad(tiles[index], graph.Concat(corner, total_padding - corner, axis=0))
        for index, corner in enumerate(corners)
    )
    return reduce(graph.Add, padded_tiles)
