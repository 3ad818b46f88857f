"""The result of a detector for one image."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Literal

import pyarrow as pa

from fairad.deploy.defects import Defect, find_defects
from fairad.metrics.canonical import resize_anomaly_map
from fairad_schemas.arrays import Array, Floats
from fairad_schemas.display import TabularResult


@dataclass(frozen=True, repr=False)
class Prediction(TabularResult):
    """The score, anomaly map and defects of one image, as `Predictor.inspect` returns them.

    `to_pandas()` returns `defects`.

    Attributes:
        image: The file's path, or `image N` for the in-memory image at index N.
        score: The anomaly score. Higher is more anomalous.
        threshold: The score above which an image is anomalous.
        shape: The height and width of the image after EXIF rotation.
        invalid_cause: Why the image cannot be inspected, such as "too dark: ..."; None for a valid image.
    """

    image: str
    score: float
    threshold: float
    shape: tuple[int, int]
    invalid_cause: str | None
    _map: Array | None = field(repr=False, compare=False)
    _normal_peak: float | None = field(repr=False)

    @property
    def is_valid(self) -> bool:
        """False for a frame far outside the fit images' statistics, such as a black one. Its score has no meaning."""
        return self.invalid_cause is None

    @property
    def is_anomalous(self) -> bool:
        """True if the score is above the threshold, or the image is invalid."""
        return self.score > self.threshold or not self.is_valid

    @property
    def verdict(self) -> Literal["normal", "anomalous", "invalid"]:
        """The value of the column `verdict` of `Predictor.predict`."""
        if not self.is_valid:
            return "invalid"
        return "anomalous" if self.is_anomalous else "normal"

    @cached_property
    def map(self) -> Floats | None:
        """The raw anomaly map at the size of the image, or None if the detector returns no maps."""
        return None if self._map is None else resize_anomaly_map(self._map, self.shape)

    @cached_property
    def defects(self) -> list[Defect]:
        """The defects by descending peak: at least one for an anomalous image, and none for a normal image.

        If the image is invalid or the detector returns no maps, the only defect is the whole image.
        """
        if not self.is_anomalous:
            return []
        if not self.is_valid or self.map is None:
            return [self._create_whole_image_defect()]
        return find_defects(self.map, self._normal_peak)

    def _format_headline(self) -> str:
        cause = f" ({self.invalid_cause})" if self.invalid_cause else ""
        return f"{self.image} is {self.verdict}{cause}, score {self.score:.4g}, threshold {self.threshold:.4g}"

    def _get_table(self) -> pa.Table:
        return pa.table(
            {column.name: [getattr(defect, column.name) for defect in self.defects] for column in fields(Defect)}
        )

    def _create_whole_image_defect(self) -> Defect:
        height, width = self.shape
        return Defect(
            left=0,
            top=0,
            width=width,
            height=height,
            area=width * height,
            centre_x=(width - 1) / 2,
            centre_y=(height - 1) / 2,
            peak_x=width // 2,
            peak_y=height // 2,
            peak=self.score,
        )
