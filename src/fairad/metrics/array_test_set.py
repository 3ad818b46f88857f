"""Collect and cross-check the images that `fairad.evaluate` receives."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from fairad.metrics.array_inputs import ImageInputs, parse_label, parse_map, parse_mask, parse_score
from fairad.metrics.canonical import resize_anomaly_map_reproducibly, resize_defect_mask
from fairad.metrics.map_spool import LazyArrays, MapSpool
from fairad.metrics.normalization import detect_per_image_normalization
from fairad.metrics.pixel import MAX_EXCLUDED_MASK_FRACTION
from fairad_schemas.arrays import Array, Bools, Floats
from fairad_schemas.errors import InputError, format_truncated_list
from fairad_schemas.protocols import InspectionProtocol


@dataclass(frozen=True)
class PackedMask:
    """A mask at the evaluated resolution, with one bit per pixel."""

    shape: tuple[int, int]
    bits: Array | None
    """None if the mask is empty."""

    def unpack_bits(self) -> Bools:
        if self.bits is None:
            return np.zeros(self.shape, bool)
        return np.unpackbits(self.bits, axis=1, count=self.shape[1]).view(bool)


@dataclass
class ArrayTestSet:
    """The elements of each image. A list is empty if its argument is absent and follows from no other."""

    protocol: InspectionProtocol
    maps: MapSpool
    labels: list[bool] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    map_peaks: list[float] = field(default_factory=list)
    groups: list[Array] = field(default_factory=list)
    masks: list[PackedMask] = field(default_factory=list)
    mask_digests: list[bytes] = field(default_factory=list)
    """Of the masks at their original size."""
    has_derived_scores: bool = False

    def read_images(self, images: Iterable[ImageInputs]) -> None:
        for index, image in enumerate(images):
            self._add_ground_truth(image, index)
            self._add_prediction(image, index)
            if image.groups is not None:
                self.groups.append(image.groups.copy())
            if image.maps is not None and image.masks is not None:
                _validate_orientation(image.maps.shape, image.masks.shape, index)
        self._validate_classes()
        validate_raw_maps(self.maps, "maps")
        self._validate_exclusions()

    @property
    def has_pixel_inputs(self) -> bool:
        return bool(self.maps and self.masks)

    def find_pixel_exclusions(self) -> Bools:
        """Return whether each image is anomalous but has no defect pixel, so that pixel metrics omit it."""
        if not self.has_pixel_inputs:
            return np.zeros(len(self.labels), bool)
        return np.array([label and mask.bits is None for label, mask in zip(self.labels, self.masks, strict=True)])

    def get_maps_and_masks(self, indices: Sequence[int]) -> tuple[Sequence[Floats], Sequence[Bools]]:
        """Return both at the evaluated resolution."""
        return (
            LazyArrays(indices, lambda index: resize_map(self.maps[index], self.masks[index].shape)),
            LazyArrays(indices, lambda index: self.masks[index].unpack_bits()),
        )

    def _add_prediction(self, image: ImageInputs, index: int) -> None:
        if image.maps is not None:
            anomaly_map = parse_map(image.maps, "maps", index)
            self.maps.append_map(anomaly_map)
            self.map_peaks.append(float(anomaly_map.max()))
        if image.scores is not None:
            self.scores.append(parse_score(image.scores, "scores", index))
        elif image.maps is not None:
            self.scores.append(self.map_peaks[-1])
            self.has_derived_scores = True
        else:
            raise InputError("evaluate needs scores or maps, got neither.")

    def _add_ground_truth(self, image: ImageInputs, index: int) -> None:
        label = None if image.labels is None else parse_label(image.labels, index)
        if image.masks is not None:
            mask = parse_mask(image.masks, index)
            has_defect = bool(mask.any())
            if has_defect and label is False:
                raise InputError(
                    f"The image at index {index} has the label 0, which is normal, but its mask has a defect. "
                    "Check that 1 means anomalous, and that labels and masks have the same order."
                )
            label = label or has_defect
            self._add_mask(mask)
        if label is None:
            raise InputError("evaluate needs labels or masks, got neither.")
        self.labels.append(label)

    def _add_mask(self, mask: Bools) -> None:
        self.mask_digests.append(hashlib.sha256(str(mask.shape).encode() + np.packbits(mask).tobytes()).digest())
        shape = self.protocol.get_canonical_shape(*mask.shape)
        if shape != mask.shape:
            mask = resize_defect_mask(mask, shape)
        self.masks.append(PackedMask(shape, np.packbits(mask, axis=1) if mask.any() else None))

    def _validate_classes(self) -> None:
        if not self.labels:
            raise InputError(
                "evaluate got no images. Pass labels or masks, and scores or maps. A generator cannot be used twice."
            )
        if len(set(self.labels)) == 1:
            raise InputError(
                "The metrics need both normal and anomalous images, "
                f"but {sum(self.labels)} of {len(self.labels)} are anomalous. Pass the whole test set in one call."
            )

    def _validate_exclusions(self) -> None:
        indices = [str(index) for index in np.flatnonzero(self.find_pixel_exclusions())]
        if len(indices) > MAX_EXCLUDED_MASK_FRACTION * sum(self.labels):
            raise InputError(
                f"{len(indices)} of the {sum(self.labels)} anomalous images have no defect pixel at "
                f"resolution={self.protocol.resolution!r}, which is more than {MAX_EXCLUDED_MASK_FRACTION:.0%}: "
                f"indices {format_truncated_list(indices)}. Check the masks and the resolution, or omit masks."
            )


def resize_map(anomaly_map: Floats, shape: tuple[int, int]) -> Floats:
    """Skip the validation of a map that needs no resizing: `parse_map` has validated it."""
    return anomaly_map if anomaly_map.shape == shape else resize_anomaly_map_reproducibly(anomaly_map, shape)


def validate_raw_maps(maps: Sequence[Floats], name: str) -> None:
    if statistic_name := detect_per_image_normalization(maps, len(maps)):
        raise InputError(
            f"The {len(maps)} {name} share one {statistic_name}: they were normalised image by image, or clipped, "
            "and are not comparable. Pass the raw floating-point maps, before any scaling."
        )


def _validate_orientation(map_shape: tuple[int, ...], mask_shape: tuple[int, ...], index: int) -> None:
    """A square map fits any mask, since most detectors resize their input to a square."""
    if (map_shape[0] - map_shape[1]) * (mask_shape[0] - mask_shape[1]) < 0:
        raise InputError(
            f"The map at index {index} has the shape {map_shape}, and its mask {mask_shape}: one of them is "
            "transposed. Both must be (height, width)."
        )
