"""Encode the images of the review view within a size limit: originals for the first few, and previews for the rest."""

import hashlib
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path

from fairad.data import images
from fairad.data.previews import PREVIEW_MAX_SIZE
from fairad.reporting.figures import encode_data_url
from fairad.runtime.threads import map_in_threads
from fairad_schemas.errors import InvalidFileError

_ORIGINAL_MAX_SIZE = 1280
_ORIGINAL_BATCH_SIZE = 8
_MIN_ORIGINAL_FRACTION = 0.2  # of the size limit
_REDUCED_SIZES = (PREVIEW_MAX_SIZE, 320, 256, 192, 128)
_REDUCED_QUALITY = 65
_SIZE_SAMPLE_COUNT = 40
_SIZE_MARGIN = 1.05


@dataclass(frozen=True)
class ImageSource:
    content_sha256: str
    preview: bytes
    original_file: Path | None
    """None if the dataset is missing, or if the preview has the original's size."""


def encode_images(sources: list[ImageSource], max_bytes: int, max_original_count: int) -> dict[str, str]:
    """Return data URLs by content hash, which total at most `max_bytes`. Earlier `sources` have priority."""
    preview_bytes = sum(len(encode_data_url(source.preview)) for source in sources)
    original_limit = max(max_bytes - preview_bytes, _MIN_ORIGINAL_FRACTION * max_bytes)
    encoded = _encode_originals(sources[:max_original_count], original_limit)
    remaining_bytes = max_bytes - sum(map(len, encoded.values()))
    remaining_sources = [source for source in sources if source.content_sha256 not in encoded]
    size = _select_preview_size(remaining_sources, remaining_bytes)
    urls = map_in_threads(partial(_encode_preview, size=size), remaining_sources)
    for source, url in zip(remaining_sources, urls, strict=True):
        remaining_bytes -= len(url)
        if remaining_bytes < 0:
            break
        encoded[source.content_sha256] = url
    return encoded


def _encode_originals(sources: list[ImageSource], remaining_bytes: float) -> dict[str, str]:
    encoded: dict[str, str] = {}
    for batch in batched(sources, _ORIGINAL_BATCH_SIZE, strict=False):
        for source, url in zip(batch, map_in_threads(_encode_original, batch), strict=True):
            if url is None:
                continue
            remaining_bytes -= len(url)
            if remaining_bytes < 0:
                return encoded
            encoded[source.content_sha256] = url
    return encoded


def _encode_original(source: ImageSource) -> str | None:
    """Return None unless the file is still the one that was scored."""
    if source.original_file is None:
        return None
    try:
        content = images.read_bytes(source.original_file, source.original_file.name)
    except InvalidFileError:
        return None
    if hashlib.sha256(content).hexdigest() != source.content_sha256:
        return None
    pixels = images.decode_image(content, source.original_file.name)
    return encode_data_url(images.encode_jpeg(images.create_preview(pixels, _ORIGINAL_MAX_SIZE)))


def _select_preview_size(sources: list[ImageSource], max_bytes: int) -> int | None:
    """Return None if the previews fit unchanged, or else the largest size that is estimated to fit."""
    if sum(len(_encode_preview(source, None)) for source in sources) <= max(max_bytes, 0):
        return None
    sample = sources[:: len(sources) // _SIZE_SAMPLE_COUNT + 1]
    for size in _REDUCED_SIZES:
        mean_bytes = sum(len(_encode_preview(source, size)) for source in sample) / len(sample)
        if _SIZE_MARGIN * mean_bytes * len(sources) <= max_bytes:
            return size
    return _REDUCED_SIZES[-1]


def _encode_preview(source: ImageSource, size: int | None) -> str:
    if size is None:
        return encode_data_url(source.preview)
    pixels = images.create_preview(images.decode_image(source.preview, "preview"), size)
    return encode_data_url(images.encode_jpeg(pixels, _REDUCED_QUALITY))
