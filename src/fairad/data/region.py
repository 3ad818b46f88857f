"""The region of interest: a mask of the pixels that are scored in every image."""

import base64
import zlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from fairad.data.images import read_image
from fairad_schemas.arrays import Array, Bools
from fairad_schemas.digests import compute_short_digest
from fairad_schemas.errors import InputError, InvalidFileError
from fairad_schemas.identity import FrozenRecord

ImageShape = tuple[int, int]
CropSlices = tuple[slice, slice]

_MAX_ASPECT_RATIO_ERROR = 0.02
_MAX_MIDTONE_FRACTION = 0.1
_REGION_HINT = "Draw the region white on black, with the same aspect ratio as the images."


class Region(FrozenRecord):
    """The mask is stored inline, so that a fit does not depend on the mask file."""

    height: int
    width: int
    packed: str
    """The mask's bits, compressed with zlib and encoded as Base64."""

    @classmethod
    def from_file(cls, file: Path) -> Self:
        levels = read_image(file, f"--region: {file}").max(axis=2)
        max_level = float(levels.max())
        if not max_level:
            raise InputError(f"--region: {file} is all black. {_REGION_HINT}")
        midtone_fraction = ((levels > 0.2 * max_level) & (levels < 0.8 * max_level)).mean()
        if midtone_fraction > _MAX_MIDTONE_FRACTION:
            raise InputError(
                f"--region: {file} is no mask: {midtone_fraction:.0%} of its pixels are midtones. {_REGION_HINT}"
            )
        return cls.from_mask(levels > max_level / 2)

    @classmethod
    def from_mask(cls, mask: Bools) -> Self:
        packed = base64.b64encode(zlib.compress(np.packbits(mask).tobytes())).decode()
        return cls(height=mask.shape[0], width=mask.shape[1], packed=packed)

    @property
    def mask_digest(self) -> str:
        """A digest of the uncompressed mask, which is independent of the zlib version."""
        return compute_short_digest([self.height, self.width, _decompress_bits(self).hex()])[:8]

    def require_compatible_shape(self, shape: ImageShape, name: str) -> None:
        aspect_ratio_error = abs(shape[0] * self.width / (shape[1] * self.height) - 1)
        if aspect_ratio_error > _MAX_ASPECT_RATIO_ERROR or not self.get_mask(shape).any():
            cause = f"is {shape[1]}×{shape[0]}, which the region of {self.width}×{self.height} does not fit"
            raise InvalidFileError(name, cause, _REGION_HINT)

    def get_mask(self, shape: ImageShape) -> Bools:
        """Return the mask resized to `shape`."""
        return _compute_resized_mask(self, shape)

    def get_crop_slices(self, shape: ImageShape) -> CropSlices:
        """Return the region's bounding box in an image of `shape`."""
        return _compute_crop_slices(self, shape)

    def crop_image(self, pixels: Array) -> Array:
        """Crop to the bounding box, and set the pixels outside the region to zero."""
        shape = (pixels.shape[0], pixels.shape[1])
        slices = self.get_crop_slices(shape)
        return np.asarray(pixels[slices] * self.get_mask(shape)[slices][..., None])


def resize_mask_nearest(mask: Bools, shape: Sequence[int]) -> Bools:
    """Sample at pixel centers with integer arithmetic, so that an exported ONNX graph gives the same result."""
    row_indices, column_indices = (
        (2 * np.arange(output_size) + 1) * input_size // (2 * output_size)
        for input_size, output_size in zip(mask.shape, shape, strict=True)
    )
    return np.asarray(mask[row_indices].take(column_indices, axis=1))


def _decompress_bits(region: Region) -> bytes:
    return zlib.decompress(base64.b64decode(region.packed))


@lru_cache(maxsize=8)
def _compute_resized_mask(region: Region, shape: ImageShape) -> Bools:
    bits = np.frombuffer(_decompress_bits(region), np.uint8)
    mask = np.unpackbits(bits, count=region.height * region.width).reshape(region.height, region.width)
    return resize_mask_nearest(mask.view(bool), shape)


@lru_cache(maxsize=1024)
def _compute_crop_slices(region: Region, shape: ImageShape) -> CropSlices:
    left, top, width, height = cv2.boundingRect(region.get_mask(shape).view(np.uint8))
    return slice(top, top + height), slice(left, left + width)
