"""Decode each image and mask of a category once: validate it, record its metadata, and optionally cache it."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from pydantic import TypeAdapter, ValidationError

from fairad.data import images
from fairad.data.corruptions import Corruption
from fairad.data.ground_truth import read_defect_mask
from fairad.data.hashed_manifest import HashedManifest
from fairad.data.image_statistics import ImageStatistics, compute_image_statistics
from fairad.data.manifest import Sample, format_unlabeled_hint
from fairad.data.previews import PREVIEW_MAX_SIZE
from fairad.data.region import ImageShape, Region
from fairad.detectors.preprocessing import Preprocessing
from fairad.leakage.repeated_frames import Thumbnail, create_thumbnail, group_repeated_frames, save_thumbnails
from fairad.metrics.canonical import resize_defect_mask
from fairad.pipeline.image_cache import ImageCache
from fairad.pipeline.map_writer import write_mask
from fairad.provenance.source_digest import IMAGE_LIBRARIES, compute_source_digest, get_library_versions
from fairad.runtime.threads import map_collecting_errors
from fairad_schemas.arrays import Array, Bools
from fairad_schemas.digests import compute_text_digest, to_canonical_json
from fairad_schemas.errors import InvalidFileError, create_corrupt_cache_error, raise_if_errors
from fairad_schemas.mask_rules import OUTSIDE_REGION
from fairad_schemas.protocols import InspectionProtocol
from fairad_warehouse.files import translate_write_errors, write_text_atomically
from fairad_warehouse.store import Warehouse

MAX_WHITE_LEVEL = 65535
_CANDIDATE_RESOLUTIONS = (384, 512, 768, 1024, 2048, 4096)


@dataclass(frozen=True)
class DecodeOptions:
    protocol: InspectionProtocol
    region: Region | None = None
    corruption: Corruption | None = None
    """Applied to each image and its mask right after decoding."""
    white_level: int | None = None
    """A stored model's white level for 16-bit images. None derives it from the fit images."""


@dataclass(frozen=True)
class MaskMetadata:
    rule: str | None = None
    """How the mask was read, or why the pixel metrics exclude it; None for an image without a mask."""
    defect_pixel_count: int = 0
    """At the protocol's resolution."""
    defect_width: float | None = None
    """The diameter of the largest circle inside the defect, in pixels of the original image."""
    min_resolution: int | str | None = None
    """For a defect that vanishes in downsampling, the lowest resolution that preserves it."""


@dataclass(frozen=True)
class ImageMetadata:
    pixel_sha256: str
    height: int
    width: int
    max_value: int | None
    """The maximum of a uint16 image; None for uint8."""
    p90_value: int | None
    """The 90th percentile of a uint16 image; None for uint8."""
    mask: MaskMetadata
    statistics: ImageStatistics | None
    """None for an image that cannot be a fit or validation image."""
    frame_group: int = 0
    """Equal for repeated frames of one part. Set by `assign_frame_groups`."""
    repeats_reference: bool = False
    """Whether the image is a repeated frame of one that a stored model was trained on."""

    @property
    def is_16_bit(self) -> bool:
        return self.max_value is not None


_METADATA_ADAPTER = TypeAdapter(list[ImageMetadata])


def get_metadata_cache_file(
    warehouse: Warehouse, manifest: HashedManifest, options: DecodeOptions, references: Sequence[Thumbnail] | None
) -> Path:
    """Return where the result of `decode_images` is cached, so that a cached run decodes no image.

    `references` are the thumbnails that repeated frames are also searched among; None if there is no such search.
    """
    protocol = options.protocol
    reference_hashes = None
    if references is not None:
        reference_hashes = [hashlib.sha256(reference.pixels.tobytes()).hexdigest() for reference in references]
    corruption = None
    if options.corruption:  # the hashes of blurred and rotated images depend on OpenCV's code path
        code_path = [cv2.getCPUFeaturesLine(), cv2.ipp.useIPP() and cv2.ipp.getIppVersion()]
        corruption = [str(options.corruption), options.white_level, code_path]
    key = {
        "dataset_version": manifest.version,
        "normal_classes": sorted(manifest.category.normal_classes),
        "protocol": [protocol.resolution, protocol.image_only, protocol.region],
        "corruption": corruption,
        "references": reference_hashes,
        "libraries": get_library_versions(*IMAGE_LIBRARIES),
        "source": compute_source_digest(__name__),
    }
    return warehouse.cache_directory / "image_metadata" / f"{compute_text_digest(to_canonical_json(key))[:32]}.json"


def load_metadata_cache(file: Path) -> list[ImageMetadata] | None:
    try:
        return _METADATA_ADAPTER.validate_json(file.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise create_corrupt_cache_error(file) from error


def save_metadata_cache(file: Path, image_metadata: list[ImageMetadata]) -> None:
    write_text_atomically(file, _METADATA_ADAPTER.dump_json(image_metadata).decode())


def decode_images(
    manifest: HashedManifest,
    options: DecodeOptions,
    cache: ImageCache | None = None,
    preprocessings: Collection[Preprocessing] = (),
) -> list[tuple[ImageMetadata, Thumbnail]]:
    """Return the metadata and the thumbnail of each sample, or raise one `InputError` for all invalid files.

    Args:
        manifest: The images to decode.
        options: How to decode them.
        cache: Receives each image's resized arrays, thumbnail, preview and canonical mask.
        preprocessings: The preprocessings to resize for.
    """
    category = manifest.category
    if category.unlabeled_samples:  # fail before the slow decoding pass
        raise_if_errors(category.name, category.problems, format_unlabeled_hint(category))
    if cache:
        cache.directory.mkdir(parents=True, exist_ok=True)

    def decode_sample(index: int) -> tuple[ImageMetadata, Thumbnail]:
        sample = category.samples[index]
        content = images.read_bytes(sample.file, sample.path)
        if hashlib.sha256(content).hexdigest() != manifest.images[index].content_sha256:
            raise InvalidFileError(sample.path, "changed while it was being read")
        pixels = images.decode_image(content, sample.path)
        shape = (pixels.shape[0], pixels.shape[1])
        if options.corruption:
            pixels = options.corruption.apply_to_image(pixels, options.white_level or MAX_WHITE_LEVEL)
        if options.region:
            options.region.require_compatible_shape(shape, sample.path)
        mask, mask_metadata = _decode_mask(sample, content, shape, options, category.normal_classes)
        metadata = _compute_metadata(sample, pixels, mask_metadata, options.region)
        thumbnail = create_thumbnail(pixels, content)
        if cache:
            with translate_write_errors(cache.directory):
                if metadata.statistics:  # only for an image that a fit may use
                    save_thumbnails(cache.get_thumbnail_file(sample.path), [thumbnail])
                _cache_image(cache, sample, pixels, metadata.pixel_sha256, preprocessings)
                if mask is not None:
                    write_mask(cache.get_mask_file(sample.path), mask)
        return metadata, thumbnail

    results, errors = map_collecting_errors(decode_sample, range(len(category.samples)), f"Reading {category.name}")
    raise_if_errors(category.name, [*category.problems, *errors])
    if cache:
        cache.mark_complete([sample.path for sample in category.samples])
    return results


def assign_frame_groups(
    decoded_images: Sequence[tuple[ImageMetadata, Thumbnail]], references: Sequence[Thumbnail] | None
) -> list[ImageMetadata]:
    """Find repeated frames among the images and `references`. With None, each image is a group of its own."""
    if references is None:
        return [replace(metadata, frame_group=index) for index, (metadata, _) in enumerate(decoded_images)]
    thumbnails = [*references, *(thumbnail for _, thumbnail in decoded_images)]
    frame_groups = group_repeated_frames(thumbnails)[len(references) :]
    return [
        replace(metadata, frame_group=group, repeats_reference=group < len(references))
        for (metadata, _), group in zip(decoded_images, frame_groups, strict=True)
    ]


def _compute_metadata(sample: Sample, pixels: Array, mask: MaskMetadata, region: Region | None) -> ImageMetadata:
    max_value = None
    p90_value = None
    if pixels.dtype == np.uint16:
        region_pixels = region.crop_image(pixels) if region else pixels
        max_value = int(region_pixels.max())
        p90_value = images.compute_p90_value(region_pixels)
    is_test_only = sample.is_anomaly or sample.split == "test"
    return ImageMetadata(
        pixel_sha256=images.compute_pixel_sha256(pixels),
        height=pixels.shape[0],
        width=pixels.shape[1],
        max_value=max_value,
        p90_value=p90_value,
        mask=mask,
        statistics=None if is_test_only else compute_image_statistics(pixels, region),
    )


def _cache_image(
    cache: ImageCache, sample: Sample, pixels: Array, pixel_sha256: str, preprocessings: Collection[Preprocessing]
) -> None:
    for preprocessing in preprocessings:
        cache.save_image(pixel_sha256, preprocessing, preprocessing.resize_image(pixels))
    if sample.split != "train":  # only an image that may be evaluated needs a preview
        preview = images.create_preview(pixels, PREVIEW_MAX_SIZE)
        cache.get_preview_file(pixel_sha256).write_bytes(images.encode_jpeg(preview))


def _decode_mask(
    sample: Sample, content: bytes, shape: ImageShape, options: DecodeOptions, normal_classes: Collection[str]
) -> tuple[Bools | None, MaskMetadata]:
    """Return the mask at the canonical shape, or None if the protocol needs no mask for this sample."""
    if options.protocol.image_only or not sample.is_anomaly:
        return None, MaskMetadata()
    if not sample.masks:
        hint = "Add the masks, named after their images, or evaluate image scores alone with --image-only."
        raise InvalidFileError(sample.path, "is anomalous but has no mask, though other images have", hint)
    orientation = images.read_exif_orientation(content, sample.path)
    defect_mask = read_defect_mask(sample, shape, orientation, normal_classes)
    defect_pixels = defect_mask.pixels
    if options.corruption:
        defect_pixels = options.corruption.apply_to_mask(defect_pixels)
    canonical_mask = resize_defect_mask(defect_pixels, options.protocol.get_canonical_shape(*shape))
    if not defect_pixels.any():
        return canonical_mask, MaskMetadata("empty")

    defect_width = _compute_defect_width(defect_pixels)
    pixel_count = int(np.count_nonzero(canonical_mask))
    if not pixel_count:
        min_resolution = _find_min_resolution(defect_pixels, len(canonical_mask))
        return canonical_mask, MaskMetadata("vanished", 0, defect_width, min_resolution)
    is_outside_region = options.region and not (defect_pixels & options.region.get_mask(shape)).any()
    rule = OUTSIDE_REGION if is_outside_region else defect_mask.decoding_rule
    return canonical_mask, MaskMetadata(rule, pixel_count, defect_width)


def _find_min_resolution(mask: Bools, current_resolution: int) -> int | str:
    for resolution in _CANDIDATE_RESOLUTIONS:
        is_candidate = current_resolution < resolution < max(mask.shape)
        if is_candidate and resize_defect_mask(mask, (resolution, resolution)).any():
            return resolution
    return "native"


def _compute_defect_width(mask: Bools) -> float:
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    padded_crop = np.pad(mask[top : top + height, left : left + width], 1).astype(np.uint8)
    radius = float(cv2.distanceTransform(padded_crop, cv2.DIST_L2, cv2.DIST_MASK_PRECISE).max())
    return round(2 * radius - 0.5, 1)
