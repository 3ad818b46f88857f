"""Convert a decoded image to detector inputs, and the detector's maps back to one map of the image.

A `Preprocessing` is stored with its fit, and applied wherever that model scores images.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, Self

import numpy as np
from pydantic import Field

from fairad.data.region import CropSlices, ImageShape, Region, resize_mask_nearest
from fairad.data.resize import resize_image
from fairad.detectors.tiling import compute_tile_boxes, stitch_tile_maps
from fairad.metrics.canonical import resize_anomaly_map
from fairad_schemas.arrays import Array, Floats
from fairad_schemas.identity import FrozenRecord
from fairad_schemas.settings import FramingSettings

MIN_INPUT_SIZE = 8
MAX_INPUT_SIZE = 4096
MIN_REGION_MAP_SIZE = 256
"""With a region, a coarser map is upsampled to this side length, so that it can follow the region's boundary."""


@dataclass(frozen=True)
class PreprocessedImage:
    """An image that is cropped to the region, resized, and scaled to [0, 1]."""

    pixels: Floats
    original_shape: ImageShape
    """The shape before cropping and resizing."""


class Preprocessing(FrozenRecord):
    input_size: int = Field(ge=MIN_INPUT_SIZE, le=MAX_INPUT_SIZE)
    white_level: int = Field(default=65535, ge=255, le=65535)
    """The value that is scaled to 1 in 16-bit images, derived from the fit images."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    pads: bool = False
    """Whether an image is made square by edge padding instead of stretching."""
    shape: ImageShape | None = None
    """The detector's input shape; None for a square of `input_size`."""
    tile: ImageShape | None = None
    """The shape of a tile, in pixels of the original image; None without tiling."""
    overlap: float = 0
    """The minimum overlap of adjacent tiles, as a fraction of the side length."""
    region: Region | None = None

    @property
    def input_shape(self) -> ImageShape:
        return self.shape or (self.input_size, self.input_size)

    def __call__(self, pixels: Array) -> PreprocessedImage:
        scaled_pixels = self.scale_intensity(self.resize_image(pixels), pixels.dtype == np.uint16)
        return PreprocessedImage(scaled_pixels, (pixels.shape[0], pixels.shape[1]))

    def apply_framing(self, framing: FramingSettings, size_multiple: int, image_shape: ImageShape | None) -> Self:
        """Return a copy with the input shape and the tiling that `framing` gives for images of `image_shape`.

        The default framing changes nothing, so it preserves the shape and the tiling of a stored model.
        """
        if framing == FramingSettings():
            return self
        cropped_shape = self._get_cropped_shape(image_shape) if image_shape else self.input_shape
        tile_shape = None
        overlap: float = 0
        if framing.tile_size:
            tile_shape = (min(framing.tile_size, cropped_shape[0]), min(framing.tile_size, cropped_shape[1]))
            overlap = framing.tile_overlap

        input_shape = framing.fixed_shape
        if framing.input_shape == "auto":
            height, width = tile_shape or cropped_shape
            # A tile that is clipped to the image keeps the scale of a full tile.
            scale = self.input_size / (framing.tile_size or math.sqrt(height * width))
            input_height = max(round(height * scale / size_multiple), 2) * size_multiple
            input_width = max(round(width * scale / size_multiple), 2) * size_multiple
            input_shape = (input_height, input_width)

        is_padded = self.pads and input_shape is None and tile_shape is None
        return self.model_copy(update={"shape": input_shape, "tile": tile_shape, "overlap": overlap, "pads": is_padded})

    def resize_image(self, pixels: Array) -> Array:
        """Crop, pad and resize. This slow step needs no white level. An image that needs no resize keeps its dtype."""
        resized_shape = self.get_resized_shape((pixels.shape[0], pixels.shape[1]))
        if self.region:
            pixels = self.region.crop_image(pixels)
        if self.pads:
            pixels = np.pad(pixels, [*_compute_square_padding(pixels.shape[:2]), (0, 0)], mode="edge")
        if pixels.shape[:2] == resized_shape:
            return np.ascontiguousarray(pixels)
        return resize_image(pixels, *resized_shape, self.interpolation == "bicubic")

    def scale_intensity(self, pixels: Array, is_16_bit: bool) -> Floats:
        return np.asarray(np.divide(pixels, self.white_level if is_16_bit else 255, dtype=np.float32))

    def get_resized_shape(self, image_shape: ImageShape) -> ImageShape:
        """Return the shape after `resize_image`: that of one input, or with tiling that of all tiles together."""
        if not self.tile:
            return self.input_shape
        axes = zip(self._get_cropped_shape(image_shape), self.tile, self.input_shape, strict=True)
        height, width = (
            max(round(length * input_length / tile_length), input_length) for length, tile_length, input_length in axes
        )
        return height, width

    def compute_downscale_factor(self, image_shape: ImageShape) -> float:
        """Return the ratio of the original length to the resized length, for the axis where it is largest."""
        axes = zip(self._get_cropped_shape(image_shape), self.get_resized_shape(image_shape), strict=True)
        return max(length / resized_length for length, resized_length in axes)

    def get_tile_boxes(self, image_shape: ImageShape) -> list[CropSlices]:
        """Return the detector's inputs as boxes in the resized image: all of it, or each tile within the region."""
        return _compute_input_boxes(self, image_shape)

    def assemble_anomaly_map(self, maps: Sequence[Array], image_shape: ImageShape) -> Array:
        """Combine the maps of an image's inputs into one map that covers the whole image."""
        if self.tile:
            boxes = self.get_tile_boxes(image_shape)
            anomaly_map: Array = stitch_tile_maps(maps, boxes, self.get_resized_shape(image_shape), self.input_shape)
        elif self.pads:
            anomaly_map = _remove_padding(maps[0], self._get_cropped_shape(image_shape))
        else:
            anomaly_map = maps[0]
        if self.region:
            return _expand_region_map(anomaly_map, self.region, image_shape)
        return anomaly_map

    def _get_cropped_shape(self, image_shape: ImageShape) -> ImageShape:
        if not self.region:
            return image_shape
        rows, columns = self.region.get_crop_slices(image_shape)
        return rows.stop - rows.start, columns.stop - columns.start


@lru_cache(maxsize=64)
def _compute_input_boxes(preprocessing: Preprocessing, image_shape: ImageShape) -> list[CropSlices]:
    resized_shape = preprocessing.get_resized_shape(image_shape)
    boxes = compute_tile_boxes(resized_shape, preprocessing.input_shape, preprocessing.overlap)
    region = preprocessing.region
    if not region or len(boxes) == 1:
        return boxes
    cropped_mask = region.get_mask(image_shape)[region.get_crop_slices(image_shape)]
    region_coverage = resize_image(cropped_mask[..., None], *resized_shape)
    return [box for box in boxes if region_coverage[box].any()]


def _compute_square_padding(shape: Sequence[int]) -> list[tuple[int, int]]:
    """Return the padding before and after each axis that centers an image in a square."""
    total_paddings = (max(shape) - length for length in shape)
    return [(total // 2, total - total // 2) for total in total_paddings]


def _remove_padding(anomaly_map: Array, image_shape: ImageShape) -> Array:
    padded_length = max(image_shape)
    slices = []
    axes = zip(_compute_square_padding(image_shape), image_shape, anomaly_map.shape, strict=True)
    for (leading_padding, _), length, map_length in axes:
        start = round(leading_padding * map_length / padded_length)
        stop = round((leading_padding + length) * map_length / padded_length)
        slices.append(slice(start, max(stop, start + 1)))
    return anomaly_map[tuple(slices)]


def _expand_region_map(anomaly_map: Array, region: Region, image_shape: ImageShape) -> Floats:
    """Insert the map of the region's bounding box into a map of the whole image, at about the same resolution.

    Pixels outside the region get the map's minimum, so that nothing is detected there.
    """
    output_shape = []
    output_slices = []
    axes = zip(image_shape, region.get_crop_slices(image_shape), anomaly_map.shape, strict=True)
    for length, crop_slice, map_length in axes:
        map_scale = map_length / (crop_slice.stop - crop_slice.start)
        scale = min(max(map_scale, MIN_REGION_MAP_SIZE / length), 1)
        output_length = max(round(length * scale), 1)
        start = min(round(crop_slice.start * scale), output_length - 1)
        stop = max(round(crop_slice.stop * scale), start + 1)
        output_shape.append(output_length)
        output_slices.append(slice(start, stop))
    box = tuple(output_slices)
    min_value = anomaly_map.min()
    output_map = np.full(output_shape, min_value, np.float32)
    output_map[box] = resize_anomaly_map(anomaly_map, output_map[box].shape)
    output_map[~resize_mask_nearest(region.get_mask(image_shape), output_shape)] = min_value
    return output_map
