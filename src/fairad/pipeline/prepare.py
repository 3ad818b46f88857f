"""Decode, group, split and validate a category. Every command does this before it fits or scores anything."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from fairad.data.corruptions import Corruption
from fairad.data.hashed_manifest import HashedManifest, build_hashed_manifest
from fairad.data.manifest import Category, Sample
from fairad.data.mvtec import has_official_counts, is_official_category
from fairad.data.region import Region
from fairad.data.splitters.base import SplitInput, SplitResult, Splitter
from fairad.detectors.preprocessing import Preprocessing
from fairad.detectors.spec import DetectorSpec
from fairad.leakage.groups import group_by_pixel_hash, group_by_repeated_frames, needs_near_duplicate_grouping
from fairad.leakage.repeated_frames import Thumbnail
from fairad.pipeline import split_validation
from fairad.pipeline.decoding import (
    DecodeOptions,
    ImageMetadata,
    assign_frame_groups,
    decode_images,
    get_metadata_cache_file,
    load_metadata_cache,
    save_metadata_cache,
)
from fairad.pipeline.image_cache import ImageCache
from fairad.pipeline.prepared_category import PreparedCategory
from fairad.pipeline.request import DataRequest
from fairad.pipeline.training_overlap import group_near_duplicates
from fairad_schemas.errors import InputError, ValidationIssue, raise_if_errors
from fairad_schemas.metadata import SeenImage
from fairad_schemas.protocols import InspectionProtocol
from fairad_warehouse.store import Warehouse

_PILOT_CATEGORY = "bottle"


@dataclass(frozen=True)
class CachePrefill:
    """Fills the image cache while the metadata is computed, which saves a second decoding pass."""

    scratch_directory: Path
    preprocessings: Collection[Preprocessing] = ()

    @classmethod
    def from_specs(cls, scratch_directory: Path, specs: Collection[DetectorSpec], region: Region | None) -> Self | None:
        """Return None if an input shape depends on the fit images, which are unknown before the split."""
        if any(spec.is_shape_data_dependent for spec in specs):
            return None
        return cls(scratch_directory, {spec.build_preprocessing(None, region) for spec in specs})


@dataclass(frozen=True)
class DataConfig:
    request: DataRequest
    protocol: InspectionProtocol
    warehouse: Warehouse
    region: Region | None = None
    prefill: CachePrefill | None = None
    caches_metadata: bool = True
    before_decoding: Callable[[HashedManifest], object] | None = None
    """Called unless the metadata is cached."""
    white_level: int | None = None
    """That of a stored model."""
    reference_thumbnails: Sequence[Thumbnail] | None = ()
    """Those of a stored model's images. None means that they are unavailable, which makes the protocol `unlinked`."""
    corruption: Corruption | None = None
    stored_groups: Mapping[str, str] | None = None
    """The group id of each path in an earlier run. If given, the images are not grouped again."""
    find_reference_images: Callable[[], Mapping[Sample, str]] = dict
    """Returns a stored model's images and their pixel hashes, to include in the near-duplicate audit."""
    needs_audit: bool | None = None
    """Whether the audit groups near-duplicates. By default it does if the data has neither groups nor a split."""


def prepare_categories(
    categories: Sequence[Category], splitter: Splitter, config: DataConfig
) -> list[PreparedCategory]:
    """Prepare each category, the pilot first. Raise one `InputError` for the errors of all categories."""
    prepared_categories = []
    errors = []
    for category in sorted(categories, key=lambda category: category.name != _PILOT_CATEGORY):
        try:
            prepared_categories.append(prepare_category(build_hashed_manifest(category), splitter, config))
        except InputError as error:
            errors.append(str(error))
        config = replace(config, prefill=None)  # bounds the disk usage to one category
    if errors:
        raise InputError("\n".join(errors))
    return prepared_categories


def prepare_category(manifest: HashedManifest, splitter: Splitter, config: DataConfig) -> PreparedCategory:
    """Decode, group and split the images of one category.

    A group joins the user's groups, exact duplicates and repeated frames. If the data has neither groups nor a
    predefined split, it also joins the audit's near-duplicates. An `unlinked` protocol joins only the first two.

    Raises:
        InputError: A file is invalid, or the split cannot be evaluated.
    """
    category = manifest.category
    protocol = config.protocol
    if not category.has_masks:
        protocol = protocol.model_copy(update={"image_only": True})
    options = DecodeOptions(protocol, config.region, config.corruption, config.white_level)
    is_benchmark = "partition_counts" in splitter.required_checks  # the check that compares with MVTec AD's counts
    is_official = is_benchmark and is_official_category(category) and not config.request.own_data
    searches_frames = config.stored_groups is None and not is_official
    references = (config.reference_thumbnails or []) if searches_frames else None
    image_metadata = _get_image_metadata(manifest, options, references, config)
    decoded = _DecodedCategory(manifest, image_metadata, options, splitter)
    if config.stored_groups is not None:  # the earlier run was validated, and a corruption may leave the valid range
        return decoded.split_groups(config.stored_groups, protocol)

    data, errors = _group_and_split(decoded, config)
    errors += split_validation.validate_split(data)
    if is_benchmark:
        data = replace(data, is_own_data=not has_official_counts(category))
        if not config.request.own_data:
            errors += split_validation.validate_mvtec_category(category, needs_masks=not config.protocol.image_only)
    raise_if_errors(category.name, errors)
    return data


def apply_splitter(splitter: Splitter, data: SplitInput) -> SplitResult:
    """Split, and record in the protocol whether a conformal threshold counts groups rather than images."""
    result = splitter.split(data)
    validation_paths = result.split.validation
    if result.protocol.conformal_rate and len({data.groups[path] for path in validation_paths}) < len(validation_paths):
        return replace(result, protocol=result.protocol.model_copy(update={"conformal_groups": True}))
    return result


@dataclass(frozen=True)
class _DecodedCategory:
    manifest: HashedManifest
    image_metadata: Mapping[str, ImageMetadata]
    options: DecodeOptions
    splitter: Splitter

    def group_images(self, joins_frames: bool) -> dict[str, str]:
        samples = self.manifest.category.samples
        images = [self.image_metadata[sample.path] for sample in samples]
        pixel_hashes = [image.pixel_sha256 for image in images]
        if joins_frames:
            return group_by_repeated_frames(samples, pixel_hashes, [image.frame_group for image in images])
        return group_by_pixel_hash(samples, pixel_hashes)

    def split_groups(
        self, groups: Mapping[str, str], protocol: InspectionProtocol, reference_images: Iterable[SeenImage] = ()
    ) -> PreparedCategory:
        pixel_hashes = {path: metadata.pixel_sha256 for path, metadata in self.image_metadata.items()}
        split_input = SplitInput(self.manifest.category, groups, pixel_hashes, protocol, frozenset(reference_images))
        result = apply_splitter(self.splitter, split_input)
        checks = self.splitter.required_checks
        return PreparedCategory(self.manifest, self.image_metadata, groups, result, checks, self.options)


def _group_and_split(
    decoded: _DecodedCategory, config: DataConfig
) -> tuple[PreparedCategory, list[str | ValidationIssue]]:
    """Return the split of the final groups, and the leaks across a predefined split that are errors."""
    exact_groups = decoded.group_images(joins_frames=False)
    frame_groups = decoded.group_images(joins_frames=True)
    has_repeated_frames = frame_groups != exact_groups
    # A repeated frame of a stored model's image is recorded as seen itself, so the gate can verify its exclusion.
    reference_images = [
        SeenImage(pixel_sha256=metadata.pixel_sha256, given_group=None)
        for metadata in decoded.image_metadata.values()
        if metadata.repeats_reference
    ]
    needs_audit = config.needs_audit
    if needs_audit is None:
        needs_audit = needs_near_duplicate_grouping(decoded.manifest.category.samples) and not config.request.groups
    is_declined = config.protocol.unlinked and (needs_audit or has_repeated_frames or bool(reference_images))
    is_unlinked = is_declined or config.reference_thumbnails is None
    protocol = decoded.options.protocol.model_copy(update={"unlinked": is_unlinked})

    data = decoded.split_groups(exact_groups, protocol)
    errors: list[str | ValidationIssue] = []
    # Only a certain leak is an error. The training side of a near-duplicate is excluded, and reported.
    if data.protocol.leaks_dropped and not config.request.drop_leaks:
        errors += split_validation.describe_leaks(data)
    if is_declined:
        return data, errors
    if has_repeated_frames or reference_images:
        data = decoded.split_groups(frame_groups, protocol, reference_images)
    # Validate before the audit: its groups cannot fix these errors, and it is slow.
    if not needs_audit or split_validation.validate_split(data):
        return replace(data, has_near_duplicate_groups=has_repeated_frames), errors

    frame_group_by_path = {path: metadata.frame_group for path, metadata in decoded.image_metadata.items()}
    manifest, audit_reference_images = group_near_duplicates(
        decoded.manifest,
        config.find_reference_images(),
        protocol,
        config.warehouse,
        None if config.reference_thumbnails else frame_group_by_path,
    )
    decoded = replace(decoded, manifest=manifest)
    groups = decoded.group_images(joins_frames=True)
    data = decoded.split_groups(groups, protocol, [*reference_images, *audit_reference_images])
    return replace(data, has_near_duplicate_groups=True), errors


def _get_image_metadata(
    manifest: HashedManifest, options: DecodeOptions, references: Sequence[Thumbnail] | None, config: DataConfig
) -> dict[str, ImageMetadata]:
    category = manifest.category
    cache_file = None
    if config.caches_metadata:
        cache_file = get_metadata_cache_file(config.warehouse, manifest, options, references)
    image_metadata = load_metadata_cache(cache_file) if cache_file and not category.problems else None
    if image_metadata is None:
        if config.before_decoding:
            config.before_decoding(manifest)
        if config.prefill:
            image_cache = ImageCache.from_category(config.prefill.scratch_directory, category.name)
            decoded_images = decode_images(manifest, options, image_cache, config.prefill.preprocessings)
        else:
            decoded_images = decode_images(manifest, options)
        image_metadata = assign_frame_groups(decoded_images, references)
        if cache_file:
            save_metadata_cache(cache_file, image_metadata)
    return {sample.path: metadata for sample, metadata in zip(category.samples, image_metadata, strict=True)}
