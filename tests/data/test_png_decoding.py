"""The orientation of PNG files, and the resize of grayscale images."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from fairad.data.images import decode_image, read_exif_orientation
from fairad.data.resize import resize_image

PIXELS = np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8)
SCANLINES = b"".join(b"\0" + row.tobytes() for row in PIXELS)
COMPRESSED = zlib.compress(SCANLINES)


def build_chunk(chunk_type, data):
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


def build_png(leading=b"", trailing=b""):
    header = build_chunk(b"IHDR", struct.pack(">IIBBBBB", 14, 9, 8, 2, 0, 0, 0))
    pixel_data = build_chunk(b"IDAT", COMPRESSED[:50]) + build_chunk(b"IDAT", COMPRESSED[50:])
    return b"\x89PNG\r\n\x1a\n" + header + leading + pixel_data + trailing + build_chunk(b"IEND", b"")


def build_orientation_chunks():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    xmp = b"XML:com.adobe.xmp\0\0\0\0\0" + b'<a tiff:Orientation="6"/>'
    return [build_chunk(b"eXIf", exif.tobytes()[6:]), build_chunk(b"iTXt", xmp)]


@pytest.mark.parametrize("position", ["leading", "trailing"])
@pytest.mark.parametrize("chunk", build_orientation_chunks(), ids=["exif", "xmp"])
def test_orientation_is_applied_and_reported_from_any_chunk(position, chunk):
    content = build_png(**{position: chunk})
    np.testing.assert_array_equal(decode_image(content, "a.png"), np.rot90(PIXELS, -1))
    assert read_exif_orientation(content, "a.png") == 6


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("has_color_pixel", [False, True])
def test_resize_of_a_grayscale_image_equals_that_of_each_channel(dtype, has_color_pixel):
    pixels = PIXELS[..., :1].repeat(3, axis=2).astype(dtype)
    pixels[0, 0, 2] += has_color_pixel
    expected = np.dstack([resize_image(pixels[..., [index]], 5, 6) for index in range(3)])
    np.testing.assert_array_equal(resize_image(pixels[:, :], 5, 6), expected, strict=True)
