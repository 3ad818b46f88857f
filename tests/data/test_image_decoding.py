"""16-bit TIFF variants, camera raw files and invalid EXIF tags."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

import fairad
from fairad.data.images import check_header, decode_image, read_exif_orientation

COLOR_PIXELS = np.random.default_rng(0).integers(0, 65536, (12, 20, 3), np.uint16)
GRAY_PIXELS = COLOR_PIXELS[..., :1].repeat(3, axis=2)
DNG_VERSION_TAG = (50706, "B", 4, (1, 4, 0, 0), True)
TIFF_CASES = {
    "interleaved": (COLOR_PIXELS, {"photometric": "rgb"}, COLOR_PIXELS),
    "planar": (np.moveaxis(COLOR_PIXELS, 2, 0), {"photometric": "rgb", "planarconfig": "separate"}, COLOR_PIXELS),
    "alpha": (np.dstack([COLOR_PIXELS, GRAY_PIXELS[..., 0]]), {"photometric": "rgb"}, COLOR_PIXELS),
    "MinIsBlack": (GRAY_PIXELS[..., 0], {"photometric": "minisblack"}, GRAY_PIXELS),
    "MinIsWhite": (65535 - GRAY_PIXELS[..., 0], {"photometric": "miniswhite"}, GRAY_PIXELS),
}


def encode_tiff(pixels, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, pixels, **options)
    return buffer.getvalue()


def encode_jpeg_with_tags(*tags):
    """Each tag is `(id, type, count, four value bytes)`."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)
    buffer = io.BytesIO()
    Image.fromarray((COLOR_PIXELS >> 8).astype(np.uint8)).save(buffer, "JPEG", exif=exif)
    return buffer.getvalue()


@pytest.mark.parametrize("encoding", [{}, {"compression": "zstd"}, {"compression": "lzw", "byteorder": ">"}])
@pytest.mark.parametrize("case", TIFF_CASES)
def test_decode_image_reads_16_bit_tiff(case, encoding):
    pixels, options, expected = TIFF_CASES[case]
    content = encode_tiff(pixels, **options, **encoding)
    Path("1.tif").write_bytes(content)
    check_header(Path("1.tif"), "1.tif")
    np.testing.assert_array_equal(decode_image(content, "1.tif"), expected, strict=True)
    with pytest.raises(fairad.InputError, match=r"1\.tif is truncated"):
        decode_image(content[:-40], "1.tif")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_image_orients_16_bit_tiff_like_pillow(orientation):
    image = Image.fromarray(GRAY_PIXELS[..., 0])
    image.getexif()[ExifTags.Base.Orientation] = orientation
    content = encode_tiff(COLOR_PIXELS, extratags=[(ExifTags.Base.Orientation, "H", 1, orientation, True)])
    np.testing.assert_array_equal(decode_image(content, "1.tif")[..., 0], ImageOps.exif_transpose(image))
    assert read_exif_orientation(content, "1.tif") == orientation


def test_decode_image_rejects_multi_page_16_bit_tiff():
    with pytest.raises(fairad.InputError, match="has 2 pages"):
        decode_image(encode_tiff(np.stack([COLOR_PIXELS] * 2)), "1.tif")


@pytest.mark.parametrize(
    ("name", "tags"), [("1.dng", [DNG_VERSION_TAG]), ("1.tif", [DNG_VERSION_TAG]), ("1.NEF", []), ("1.raf", [])]
)
def test_camera_raw_file_is_rejected_despite_readable_thumbnail(name, tags):
    content = encode_tiff(COLOR_PIXELS.astype(np.uint8), extratags=tags)
    Path("dataset/good").mkdir(parents=True)
    Path("dataset/good", name).write_bytes(content)
    with pytest.raises(fairad.InputError, match=f"good/{name} is a camera raw file.*--skip"):
        fairad.scan("dataset")
    with pytest.raises(fairad.InputError, match="is a camera raw file"):
        decode_image(content, name)


@pytest.mark.parametrize("tag_id", [ExifTags.Base.XResolution, ExifTags.Base.ResolutionUnit, ExifTags.Base.GPSInfo])
def test_decode_image_applies_orientation_despite_mistyped_exif_tag(tag_id):
    content = encode_jpeg_with_tags((ExifTags.Base.Orientation, 3, 1, b"\6"), (tag_id, 2, 4, b"abc"))
    expected = np.rot90(decode_image(encode_jpeg_with_tags(), "1.jpg"), -1)
    np.testing.assert_array_equal(decode_image(content, "1.jpg"), expected)


def test_mistyped_orientation_is_ignored():
    content = encode_jpeg_with_tags((ExifTags.Base.Orientation, 2, 4, b"top"))
    assert read_exif_orientation(content, "1.jpg") == 1
    assert decode_image(content, "1.jpg").shape == COLOR_PIXELS.shape
