"""A category that is ready for fitting or testing: its protocol, its split, and each image's metadata."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median

from filelock import FileLock

from fairad.data.annotations.loco import find_defects_config
from fairad.data.hashed_manifest import HashedImage, HashedManifest
from fairad.data.images import compute_white_level
from fairad.data.manifest import Category, Sample
from fairad.data.region import ImageShape, Region
from fairad.data.splitters.base import Split, SplitResult
from fairad.data.splitters.multi_class import ALL_CATEGORIES, qualify_name
from fairad.detectors.preprocessing import Preprocessing
from fairad.detectors.spec import DetectorSpec
from fairad.pipeline.decoding import MAX_WHITE_LEVEL, DecodeOptions, ImageMetadata, decode_images
from fairad.pipeline.image_cache import CachedImage, ImageCache
from fairad_schemas.digests import compute_rows_digest
from fairad_schemas.mask_rules import EXCLUDED_MASK_RULES
from fairad_schemas.protocols import InspectionProtocol


@dataclass(frozen=True)
class PreparedCategory:
    manifest: HashedManifest
    image_metadata: Mapping[str, ImageMetadata]
    """By path."""
    groups: Mapping[str, str]
    """The group id of each path."""
    split_result: SplitResult
    required_checks: tuple[str, ...]
    decode_options: DecodeOptions
    is_own_data: bool = False
    """Whether the category has an MVTec AD name but not its image counts."""
    has_near_duplicate_groups: bool = False
    """Whether the audit made the groups, or repeated frames joined images that the user's groups do not."""
    pooled_categories: tuple[str, ...] = ()
    """The names of all categories that share a multi-class fit."""

    @property
    def category(self) -> Category:
        return self.manifest.category

    @property
    def protocol(self) -> InspectionProtocol:
        return self.split_result.protocol

    @property
    def split(self) -> Split:
        return self.split_result.split

    @property
    def leaks(self) -> dict[str, str]:
        return self.split_result.leaks

    @property
    def region(self) -> Region | None:
        return self.decode_options.region

    @property
    def fit_category_name(self) -> str:
        return ALL_CATEGORIES if self.pooled_categories else self.category.name

    @cached_property
    def sample_indices(self) -> dict[str, int]:
        return {sample.path: index for index, sample in enumerate(self.category.samples)}

    def get_sample(self, path: str) -> Sample:
        return self.category.samples[self.sample_indices[path]]

    def get_hashed_image(self, path: str) -> HashedImage:
        return self.manifest.images[self.sample_indices[path]]

    def get_canonical_shape(self, path: str) -> tuple[int, int]:
        metadata = self.image_metadata[path]
        return self.protocol.get_canonical_shape(metadata.height, metadata.width)

    def is_in_test_category(self, path: str) -> bool:
        """False for the other categories' normal images in a multi-class split."""
        return not self.protocol.one_model or path.startswith(qualify_name(self.category.name, ""))

    def count_groups(self, paths: Collection[str]) -> int:
        return len({self.groups[path] for path in paths})

    def build_preprocessing(self, spec: DetectorSpec) -> Preprocessing:
        preprocessing = spec.build_preprocessing(self.median_shape, self.region)
        return preprocessing.model_copy(update={"white_level": self.white_level})

    @property
    def _training_paths(self) -> list[str]:
        """Includes the spare images, so that all few-shot samples share one preprocessing."""
        return self.split.fit + self.split.spare

    @cached_property
    def white_level(self) -> int:
        """The intensity scale of all 16-bit images, which must not depend on a test image."""
        if self.decode_options.white_level:
            return self.decode_options.white_level
        max_values = [self.image_metadata[path].max_value for path in self._training_paths]
        return compute_white_level(max((value for value in max_values if value is not None), default=MAX_WHITE_LEVEL))

    @cached_property
    def median_shape(self) -> ImageShape:
        """The shape of the fit image with the median aspect ratio; of the test image for a stored model."""
        image_metadata = [self.image_metadata[path] for path in self._training_paths or self.split.test]
        shapes = [(metadata.height, metadata.width) for metadata in image_metadata]
        shapes.sort(key=lambda shape: (shape[0] / shape[1], shape))
        return shapes[len(shapes) // 2]

    @cached_property
    def median_defect_width(self) -> float | None:
        widths = [width for path in self.split.test if (width := self.image_metadata[path].mask.defect_width)]
        return median(widths) if widths else None

    @cached_property
    def pixel_exclusions(self) -> dict[str, str]:
        """The mask rule of each anomalous image that the pixel metrics exclude."""
        rules = {path: self.image_metadata[path].mask.rule for path in self.split.test}
        return {path: rule for path, rule in rules.items() if rule and rule in EXCLUDED_MASK_RULES}

    @cached_property
    def loco_config_file(self) -> Path | None:
        """Saturation areas are in pixels of the original images, so sPRO needs the native resolution."""
        if self.protocol.resolution != "native" or self.protocol.image_only or self.protocol.stress:
            return None
        return find_defects_config(self.category)

    def compute_pixels_digest(self, paths: Sequence[str]) -> str:
        return compute_rows_digest((path, self.image_metadata[path].pixel_sha256) for path in paths)

    @cached_property
    def metadata_digest(self) -> str:
        """Covers the columns of `split_manifest` that the partition digests and the dataset version do not."""
        rows = []
        for path in sorted([*self._training_paths, *self.split.validation, *self.split.test, *self.split.withheld]):
            image = self.image_metadata[path]
            rows.append((path, self.groups[path], image.pixel_sha256, image.height, image.width, image.mask.rule))
        return compute_rows_digest(rows)


@dataclass(frozen=True)
class ImageProvider:
    """Supplies a prepared category's images from the image cache, and decodes them on first use."""

    data: PreparedCategory
    scratch_directory: Path
    preprocessings: Collection[Preprocessing] = ()
    """Those of all models that will use the cache."""

    @property
    def cache(self) -> ImageCache:
        return ImageCache.from_category(self.scratch_directory, self.data.fit_category_name)

    def populate_cache(self, paths: Collection[str] | None = None) -> ImageCache:
        """Decode those of `paths` that the cache lacks. Default: all images of the category."""
        cache = self.cache
        required_paths = set(self.data.sample_indices if paths is None else paths)
        with FileLock(cache.directory.with_suffix(".lock")):
            missing_paths = required_paths.difference(cache.list_complete_paths())
            if missing_paths:
                manifest = self.data.manifest.select_samples(missing_paths)
                decode_images(manifest, self.data.decode_options, cache, self.preprocessings)
        return cache

    def get_images(self, paths: Sequence[str], preprocessing: Preprocessing) -> list[CachedImage]:
        cache = self.populate_cache()
        images = []
        for path in paths:
            metadata = self.data.image_metadata[path]
            file = cache.get_image_file(metadata.pixel_sha256, preprocessing)
            images.append(CachedImage(file, metadata.is_16_bit, (metadata.height, metadata.width)))
        return images
