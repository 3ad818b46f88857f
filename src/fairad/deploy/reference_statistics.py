"""Check a new image against the statistics of a fit's normal images: validity, size, color mode and bit depth."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from fairad.data import images
from fairad.data.heatmaps import compute_normal_range
from fairad.data.image_statistics import ImageStatistics
from fairad.deploy.image_size import describe_size_mismatch
from fairad.deploy.validity import FrameMeasures, ValidityLimits
from fairad.detectors.preprocessing import Preprocessing
from fairad_schemas.arrays import Array, Floats
from fairad_schemas.errors import InvalidFileError

_DARKNESS_FACTOR = 3
"""An image has the wrong bit depth if both its brightness and its value range are too low by this factor."""
_COLOR_MODE_LABELS = {False: "in colour", True: "grey"}
_BIT_DEPTH_LABELS = {False: "8-bit", True: "16-bit"}


class ReferenceStatistics:
    """The statistics of a fit's normal images, from its table `good_looks`, which may be empty."""

    def __init__(self, table: pa.Table, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        self.image_count = len(table)
        statistic_names = table.column_names[2:]  # after the fit id and the path
        self.columns = {name: np.array(table[name].drop_null().to_pylist()) for name in statistic_names}
        self.columns["brightness"] /= np.where(self.columns["is_deep"], preprocessing.white_level, 255)
        fit_measures = FrameMeasures(self.columns["brightness"], self.columns["contrast"], self.columns["sharpness"])
        self.validity_limits = ValidityLimits.from_fit_measures(fit_measures)

    @cached_property
    def normal_map_peak(self) -> float | None:
        """The 95th percentile of the map maxima of held-out normal images; None without maps.

        An outlier among few images raises it, so it is limited to the value at which a heatmap saturates.
        """
        peaks: Floats = self.columns["map_peak"]
        if not len(peaks):
            return None
        _, saturation_value = compute_normal_range(self.columns["map_level"], peaks)
        return min(float(np.quantile(peaks, 0.95)), saturation_value)

    def get_white_level(self, pixels: Array) -> int:
        return self._preprocessing.white_level if pixels.dtype == np.uint16 else 255

    def get_frame_measures(self, pixels: Array, statistics: ImageStatistics) -> FrameMeasures:
        brightness = statistics.brightness / self.get_white_level(pixels)
        return FrameMeasures(brightness, statistics.contrast, statistics.sharpness)

    def validate_shape(self, pixels: Array, name: str) -> None:
        if region := self._preprocessing.region:
            region.require_compatible_shape((pixels.shape[0], pixels.shape[1]), name)

    def validate_bit_depth(self, pixels: Array, statistics: ImageStatistics, name: str) -> None:
        """Reject, for example, 12-bit data in a 16-bit file, which is nearly black to an 8-bit or 16-bit model.

        A blank frame has no recognizable bit depth. It is not an error, and gets the verdict `invalid`.
        """
        if pixels.dtype != np.uint16 or self.validity_limits.is_blank(self.get_frame_measures(pixels, statistics)):
            return
        model_white_level = self.get_white_level(pixels)
        region = self._preprocessing.region
        region_pixels = region.crop_image(pixels) if region else pixels
        images.require_same_scale(images.compute_p90_value(region_pixels), model_white_level, name)
        if not self.image_count:
            return
        image_white_level = images.compute_white_level(int(pixels.max()))
        is_too_dark = _DARKNESS_FACTOR * statistics.brightness / model_white_level < self.columns["brightness"].min()
        if is_too_dark and _DARKNESS_FACTOR * image_white_level < model_white_level:
            reason = (
                f"is on another scale: it uses {image_white_level.bit_length()} bits, "
                f"but the model's white level has {model_white_level.bit_length()}"
            )
            raise InvalidFileError(name, reason, "Save it with the same bit depth as the fit images.")

    def describe_format_mismatches(self, pixels: Array, statistics: ImageStatistics) -> list[str]:
        """Return phrases that complete the sentence "The image is ..."."""
        if not self.image_count:
            return []
        mismatches = []
        shape = (pixels.shape[0], pixels.shape[1])
        if size_mismatch := describe_size_mismatch(shape, self.columns["height"], self.columns["width"]):
            mismatches.append(size_mismatch)
        for column, value, labels in (
            ("is_grey", statistics.is_grey, _COLOR_MODE_LABELS),
            ("is_deep", pixels.dtype == np.uint16, _BIT_DEPTH_LABELS),
        ):
            if value not in self.columns[column]:
                mismatches.append(f"{labels[value]}, and the fit images were {labels[not value]}")
        return mismatches
