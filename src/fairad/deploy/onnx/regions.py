"""Crop an image to a region, and expand its map again, in ONNX, as `Preprocessing` does."""

from dataclasses import dataclass

import numpy as np

from fairad.data.region import Region
from fairad.deploy.onnx.builder import DOUBLE, FLOAT, INT64, Value
from fairad.detectors.preprocessing import MIN_REGION_MAP_SIZE


@dataclass(frozen=True)
class RegionCrop:
    """A region's mask at the size of the input image, and the `(row, column)` limits of its bounding box."""

    mask: Value
    starts: Value
    stops: Value

    def crop_to_box(self, tensor: Value) -> Value:
        return tensor.graph.Slice(tensor, self.starts, self.stops, [0, 1])

    def build_box_mask(self) -> Value:
        """Return the mask within the bounding box, with the shape `(height, width, 1)`."""
        return self.mask.graph.Unsqueeze(self.crop_to_box(self.mask), [2])


def build_region_crop(region: Region, image_shape: Value) -> RegionCrop:
    graph = image_shape.graph
    stored_mask = graph.add_constant(region.get_mask((region.height, region.width)))
    mask = graph.resize_nearest(stored_mask.to(FLOAT), image_shape)
    rows = graph.NonZero(mask.reduce("Max", 1)).reshape(-1)
    columns = graph.NonZero(mask.reduce("Max", 0)).reshape(-1)
    starts = graph.build_vector(rows[0], columns[0])
    stops = graph.build_vector(rows[-1] + 1, columns[-1] + 1)
    return RegionCrop(mask, starts, stops)


def expand_region_map(anomaly_map: Value, region_crop: RegionCrop, image_shape: Value) -> Value:
    """Expand the map of a region's bounding box to the whole image, with its minimum outside the region."""
    graph = anomaly_map.graph
    fill_value = anomaly_map.reduce("Min", 0, 1)
    map_scale = graph.Shape(anomaly_map).to(DOUBLE) / (region_crop.stops - region_crop.starts).to(DOUBLE)
    min_scale = graph.Div(np.float64(MIN_REGION_MAP_SIZE), image_shape.to(DOUBLE))
    scale = graph.Min(graph.Max(map_scale, min_scale), np.float64(1))

    def scale_coordinates(coordinates: Value) -> Value:
        return graph.Round(coordinates.to(DOUBLE) * scale).to(INT64)

    output_shape = graph.Max(scale_coordinates(image_shape), 1)
    starts = graph.Min(scale_coordinates(region_crop.starts), output_shape - 1)
    stops = graph.Max(scale_coordinates(region_crop.stops), starts + 1)
    box_map = graph.resize_bilinear(anomaly_map, stops - starts)
    padded_map = graph.Pad(box_map, graph.Concat(starts, output_shape - stops, axis=0), fill_value)
    return graph.Where(graph.resize_nearest(region_crop.mask, output_shape) > 0.0, padded_map, fill_value)
