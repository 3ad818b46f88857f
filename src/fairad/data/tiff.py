"""Decode 16-bit TIFF files with tifffile. Pillow and OpenCV misread planar, ZSTD and MinIsWhite ones."""

import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags
from tifffile import PHOTOMETRIC, TiffFile, TiffPage

from fairad_schemas.arrays import Array

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SUPPORTED_CHANNEL_LAYOUTS = {
    (PHOTOMETRIC.MINISBLACK, 1),
    (PHOTOMETRIC.MINISWHITE, 1),
    (PHOTOMETRIC.RGB, 3),
    (PHOTOMETRIC.RGB, 4),
}

# Without a handler, tifffile prints a line to stderr for each nonstandard tag of each file.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class TiffHeader:
    is_camera_raw: bool
    is_16_bit: bool
    """The first page is grayscale or RGB with unsigned 16-bit values, as `decode_16_bit_tiff` requires."""
    pixel_count: int
    page_widths: Sequence[int]
    orientation: object


def read_tiff_header(content: bytes) -> TiffHeader | None:
    """Return None for another format or a corrupt header."""
    if not content.startswith(_SIGNATURES):
        return None
    try:
        with TiffFile(io.BytesIO(content)) as tiff:
            page = tiff.pages.first
            return TiffHeader(
                is_camera_raw=page.is_dng or page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW),
                is_16_bit=_is_supported_16_bit_page(page),
                pixel_count=int(page.imagewidth * page.imagelength),
                page_widths=[int(other_page.aspage().imagewidth) for other_page in tiff.pages],
                orientation=page.tags.valueof(ExifTags.Base.Orientation),
            )
    except Exception:  # tifffile raises many types for corrupt tags; Pillow then reads or rejects the file
        return None


def decode_16_bit_tiff(content: bytes) -> Array:
    """Return the first page as uint16 with the shape `(H, W, 3)`, without its orientation applied."""
    with TiffFile(io.BytesIO(content)) as tiff:
        page = tiff.pages.first
        segment_ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        if page.compression != 1 and max(segment_ends) > len(content):  # some codecs pad a partial segment
            raise ValueError("the file ends inside its pixel data")
        pixels = page.asarray(squeeze=False, maxworkers=1)
        # tifffile also reports MinIsWhite if the tag is missing.
        is_inverted = page.tags.valueof(ExifTags.Base.PhotometricInterpretation) == PHOTOMETRIC.MINISWHITE
    plane_count, _, height, width, interleaved_count = pixels.shape
    pixels = np.moveaxis(pixels, 0, -1).reshape(height, width, plane_count * interleaved_count)
    if is_inverted:
        pixels = ~pixels
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else np.ascontiguousarray(pixels[..., :3])


def _is_supported_16_bit_page(page: TiffPage) -> bool:
    has_supported_channels = (page.photometric, page.samplesperpixel) in _SUPPORTED_CHANNEL_LAYOUTS
    return has_supported_channels and page.bitspersample == 16 and page.dtype == np.uint16 and page.imagedepth == 1
