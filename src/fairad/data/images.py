"""Decode images to RGB arrays at their original bit depth, with the EXIF orientation applied."""

import hashlib
import io
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageSequence, UnidentifiedImageError

from fairad.data.tiff import TiffHeader, decode_16_bit_tiff, read_tiff_header
from fairad_schemas.arrays import Array
from fairad_schemas.errors import InvalidFileError

MAX_MEGAPIXELS = 200
MAX_PIXEL_COUNT = MAX_MEGAPIXELS * 10**6
HEATMAP_MARKER = "fairad heatmap"
"""Written to the header of each heatmap, so that it is never read as a dataset image."""

# Pillow also opens video, data files and vector graphics, some by running another program.
_EXCLUDED_FORMATS = {"BUFR", "EPS", "FLI", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_MULTI_FRAME_FORMATS = {"AVIF", "DCX", "GIF", "PNG", "TIFF", "WEBP"}
_FORMATS_BY_SUFFIX = {
    suffix: image_format
    for suffix, image_format in Image.registered_extensions().items()
    if image_format in Image.OPEN and image_format not in _EXCLUDED_FORMATS
}
_SUPPORTED_FORMATS = tuple(dict.fromkeys(["PNG", "JPEG", *_FORMATS_BY_SUFFIX.values()]))
_CAMERA_RAW_SUFFIXES = (
    ".dng", ".raw", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".orf", ".raf", ".rw2", ".rwl",
    ".pef", ".srw", ".3fr", ".iiq", ".x3f", ".erf", ".kdc", ".dcr", ".mrw",
)  # fmt: skip
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".exr", ".hdr", ".dcm", *_CAMERA_RAW_SUFFIXES)
IMAGE_SUFFIXES = frozenset({*_FORMATS_BY_SUFFIX, ".mpo", ".jif", *_UNSUPPORTED_SUFFIXES})

_PNG_JPEG_BMP_SIGNATURES = (b"\x89PNG\r\n", b"\xff\xd8\xff", b"BM")
_CONVERT_HINT = "Convert such files to PNG or remove them; in a dataset, --skip excludes them."
_REPLACE_HINT = "Replace or remove such files; in a dataset, --skip excludes them."
_CAMERA_RAW_HINT = "Convert camera raw files to TIFF or PNG; in a dataset, --skip excludes them."
_TRANSPOSES_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow rejects images with twice this pixel count from their header, and only warns for smaller ones.
Image.MAX_IMAGE_PIXELS = MAX_PIXEL_COUNT // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_bytes(file: Path, name: str) -> bytes:
    """Read `file`. Here and throughout this module, `name` identifies the image in error messages."""
    try:
        return file.read_bytes()
    except FileNotFoundError as error:
        raise InvalidFileError(name, "does not exist", _REPLACE_HINT) from error
    except OSError as error:
        raise InvalidFileError(name, f"cannot be read: {error.strerror}", _REPLACE_HINT) from error


def read_image(file: Path, name: str) -> Array:
    return decode_image(read_bytes(file, name), name)


@contextmanager
def open_image(content: bytes, name: str) -> Iterator[ImageFile.ImageFile]:
    """Open an image lazily, and translate decoding errors inside the block to `InvalidFileError`."""
    if not content:
        raise InvalidFileError(name, "is empty (0 bytes)", _REPLACE_HINT)
    if content.startswith(b"version https://git-lfs"):
        raise InvalidFileError(name, "is a Git LFS pointer, not the image", "Run `git lfs pull`.")
    try:
        with Image.open(io.BytesIO(content), formats=_SUPPORTED_FORMATS) as image:
            yield image
    except Image.DecompressionBombError as error:
        raise _create_size_error(name) from error
    except UnidentifiedImageError as error:
        raise InvalidFileError(name, "is not a PNG, JPEG, TIFF or other supported image", _CONVERT_HINT) from error
    except (OSError, SyntaxError, ValueError, EOFError, NotImplementedError, TypeError, IndexError) as error:
        raise _create_corruption_error(name, error) from error


def check_header(file: Path, name: str) -> None:
    """Raise those errors of `decode_image` that can be detected from the file's header."""
    with suppress(OSError), file.open("rb", buffering=0) as stream:
        if stream.read(8).startswith(_PNG_JPEG_BMP_SIGNATURES):
            return
    content = read_bytes(file, name)
    if not _read_16_bit_tiff_header(content, name):
        with open_image(content, name) as image:
            require_single_frame(image, name)


def decode_image(content: bytes, name: str) -> Array:
    """Return a uint8 or uint16 array with the shape `(H, W, 3)`."""
    if tiff_header := _read_16_bit_tiff_header(content, name):
        return _decode_oriented_tiff(content, tiff_header, name)
    with open_image(content, name) as image:
        require_single_frame(image, name)
        is_16_bit_color = image.mode in ("RGB", "RGBA") and any(map(_is_16_bit_tile, image.tile))
        if is_16_bit_color and image.format in ("PNG", "TIFF", "PPM"):  # Pillow would keep only the high byte
            image.load()
            flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH
            return np.asarray(cv2.imdecode(np.frombuffer(content, np.uint8), flags))
        return _to_oriented_array(image, name)


def convert_to_rgb_array(image: Array | Image.Image, name: str) -> Array:
    """Like `decode_image`, for an image in memory. An array is grayscale, RGB or RGBA, with channels last."""
    if isinstance(image, Image.Image):
        return _to_oriented_array(image, name)
    if image.dtype not in (np.uint8, np.uint16):
        hint = "Pass uint8 or uint16; for values from 0 to 1, (255 * image).round().astype('uint8')."
        raise InvalidFileError(name, f"has {image.dtype} values, whose scale is unknown", hint)
    pixels = image[..., None] if image.ndim == 2 else image
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not 0 < pixels[..., 0].size <= MAX_PIXEL_COUNT:
        hint = "Pass (height, width), or (height, width, 3) in RGB order."
        raise InvalidFileError(name, f"has the shape {image.shape}", hint)
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else _remove_alpha(pixels)


def require_single_frame(image: Image.Image, name: str) -> None:
    if image.format not in _MULTI_FRAME_FORMATS or not getattr(image, "is_animated", False):
        return
    widths = [frame.width for frame in ImageSequence.Iterator(image)]
    image.seek(0)
    _require_single_full_size_frame(widths, name)


def read_exif_orientation(content: bytes, name: str) -> int:
    if tiff_header := _read_16_bit_tiff_header(content, name):
        return _parse_orientation(tiff_header.orientation)
    with open_image(content, name) as image:
        # Pillow would decode a whole PNG to search for EXIF or XMP.
        if image.format == "PNG" and b"eXIf" not in content and b"tiff:Orientation" not in content:
            return 1
        return _get_orientation(image)


def apply_orientation(image: Image.Image, orientation: int | None = None) -> Image.Image:
    """Apply `orientation` (default: the image's own). `ImageOps.exif_transpose` fails on any mistyped EXIF tag."""
    image.load()  # loading a TIFF applies and removes its orientation
    transpose = _TRANSPOSES_BY_ORIENTATION.get(orientation or _get_orientation(image))
    return image if transpose is None else image.transpose(transpose)


def compute_pixel_sha256(pixels: Array) -> str:
    digest = hashlib.sha256(f"{pixels.shape}{pixels.dtype}".encode())
    digest.update(np.ascontiguousarray(pixels))
    return digest.hexdigest()


def compute_white_level(max_value: int) -> int:
    """Return the full-scale value of uint16 images with this maximum, such as 4095 for 12-bit data."""
    return (1 << max(max_value.bit_length(), 8)) - 1


def compute_p90_value(pixels: Array) -> int:
    """Return the 90th percentile, which is robust to specular highlights and small defects."""
    return int(np.quantile(pixels[::4, ::4], 0.9))


def require_same_scale(p90_value: int, white_level: int, name: str) -> None:
    if p90_value > 2 * white_level:  # brighter lighting may exceed the white level, but not by a whole bit
        cause = (
            f"is on another scale: its 90th percentile is {p90_value}, but the fit images have "
            f"{white_level.bit_length()} bits and the white level {white_level}"
        )
        raise InvalidFileError(name, cause, "Save it with the same bit depth as the fit images.")


def convert_to_uint8(pixels: Array) -> Array:
    """Scale a uint16 image by its own white level. For display and matching, which need no common scale."""
    if pixels.dtype == np.uint8:
        return pixels
    return cv2.convertScaleAbs(pixels, alpha=255 / compute_white_level(int(pixels.max())))


def create_preview(pixels: Array, max_side_length: int) -> Array:
    """Return a downscaled uint8 copy with the same aspect ratio."""
    scale = min(max_side_length / max(pixels.shape[:2]), 1)
    height, width = (max(round(length * scale), 1) for length in pixels.shape[:2])
    image = Image.fromarray(convert_to_uint8(pixels))
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=1))


def encode_jpeg(pixels: Array, quality: int = 80) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def _create_size_error(name: str) -> InvalidFileError:
    return InvalidFileError(name, f"has more than {MAX_MEGAPIXELS} megapixels", "Downscale or tile it.")


def _create_corruption_error(name: str, error: Exception) -> InvalidFileError:
    return InvalidFileError(name, f"is truncated or corrupt ({error})", _REPLACE_HINT)


def _require_single_full_size_frame(widths: Sequence[int], name: str) -> None:
    frame_count = sum(2 * width > widths[0] for width in widths)  # a much smaller frame is a thumbnail of the first
    if frame_count > 1:
        raise InvalidFileError(name, f"has {frame_count} pages or frames", "Save each image as a separate file.")


def _read_16_bit_tiff_header(content: bytes, name: str) -> TiffHeader | None:
    """Return None for a file that Pillow decodes. Reject camera raw files, of which it would decode the thumbnail."""
    header = read_tiff_header(content)
    has_raw_suffix = name.casefold().endswith(_CAMERA_RAW_SUFFIXES) and not content.startswith(_PNG_JPEG_BMP_SIGNATURES)
    if has_raw_suffix or (header and header.is_camera_raw):
        raise InvalidFileError(name, "is a camera raw file", _CAMERA_RAW_HINT)
    if not header or not header.is_16_bit or not header.pixel_count:
        return None
    if header.pixel_count > MAX_PIXEL_COUNT:
        raise _create_size_error(name)
    _require_single_full_size_frame(header.page_widths, name)
    return header


def _decode_oriented_tiff(content: bytes, header: TiffHeader, name: str) -> Array:
    try:
        pixels = decode_16_bit_tiff(content)
    except Exception as error:  # each codec has its own exception type
        raise _create_corruption_error(name, error) from error
    orientation = _parse_orientation(header.orientation)
    if orientation == 1:
        return pixels
    # Pillow has no 16-bit color mode.
    channels = (Image.fromarray(pixels[..., index]) for index in range(3))
    return np.dstack([np.asarray(apply_orientation(channel, orientation)) for channel in channels])


def _get_orientation(image: Image.Image) -> int:
    try:
        return _parse_orientation(image.getexif().get(ExifTags.Base.Orientation))
    except SyntaxError, ValueError, TypeError, struct.error:  # viewers also show such an image as it is stored
        return 1


def _parse_orientation(tag_value: object) -> int:
    return next((orientation for orientation in _TRANSPOSES_BY_ORIENTATION if orientation == tag_value), 1)


def _is_16_bit_tile(tile: ImageFile._Tile) -> bool:
    is_16_bit_ppm = tile.codec_name == "ppm" and isinstance(tile.args, tuple) and tile.args[-1] > 255
    return is_16_bit_ppm or ";16" in str(tile.args)


def _to_oriented_array(image: Image.Image, name: str) -> Array:
    image = apply_orientation(image)
    if image.mode not in ("F", "I") and not image.mode.startswith("I;16"):
        return _to_uint8_rgb(image)
    grayscale = np.asarray(image)
    if grayscale.dtype.kind == "f" or grayscale.min() < 0 or grayscale.max() > 65535:
        hint = "Save images with 8 or 16 bits, and exclude depth or anomaly maps with --skip."
        raise InvalidFileError(name, "has floating-point or 32-bit values, whose scale is unknown", hint)
    return np.repeat(grayscale.astype(np.uint16)[..., None], 3, axis=2)


def _to_uint8_rgb(image: Image.Image) -> Array:
    if image.mode == "RGB":
        return np.asarray(image)
    if image.mode != "P" and not image.has_transparency_data:
        return np.asarray(image.convert("RGB"))
    return _remove_alpha(np.asarray(image.convert("RGBA")))


def _remove_alpha(pixels: Array) -> Array:
    """Return the color channels, or the alpha channel as RGB if only that one varies."""
    colors = pixels[..., :3]
    alpha = pixels[..., 3:]
    has_varying_alpha = alpha.size > 0 and alpha.min() < alpha.max()
    if has_varying_alpha and (colors == colors[0, 0]).all():
        return alpha.repeat(3, axis=2)
    return colors
