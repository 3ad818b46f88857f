"""Read the anomaly maps and masks in a run directory, and compute their pixel metrics."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fairad.data.annotations.loco import LOCO_ANOMALY_TYPES, LocoAnomalyType
from fairad.metrics.canonical import resize_anomaly_map_reproducibly
from fairad.metrics.map_spool import LazyArrays
from fairad.metrics.pixel import PixelMetricsResult, compute_pixel_metrics
from fairad.metrics.pixel_thresholds import PixelThresholds, compute_pixel_thresholds
from fairad.metrics.ranking import DEFAULT_SORT_BUFFER_SIZE, DefectScores
from fairad.pipeline.map_writer import get_loco_defects_name, get_map_name, get_mask_name
from fairad_schemas.arrays import Array, Bools, Floats
from fairad_schemas.mask_rules import EXCLUDED_MASK_RULES
from fairad_schemas.protocols import InspectionProtocol
from fairad_warehouse.files import compute_file_sha256

type ManifestRow = Mapping[str, Any]
type MapResizer = Callable[[Array, tuple[int, int]], Floats]

_MAX_PRELOADED_PIXEL_COUNT = 2**23
"""40 MiB of maps and masks."""


@dataclass(frozen=True)
class MapReference:
    """A row of `map_refs`."""

    partition: str
    kind: str
    path: str
    file: str
    height: int
    width: int
    dtype: str
    sha256: str


class MapReader:
    """Reads the maps and masks of the images in `manifest_rows`, which are rows of `split_manifest`."""

    def __init__(
        self,
        run_directory: Path,
        manifest_rows: Iterable[ManifestRow],
        protocol: InspectionProtocol,
        resize_map: MapResizer = resize_anomaly_map_reproducibly,
    ) -> None:
        self._resize_map = resize_map
        self._directory = run_directory
        self._protocol = protocol
        rows = sorted(manifest_rows, key=lambda row: row["position"])
        self._test_rows = [row for row in rows if row["partition"] == "test"]
        # Validation maps are optional.
        self._validation_rows = [
            row
            for row in rows
            if row["partition"] == "validation"
            and (run_directory / get_map_name("validation", row["position"])).exists()
        ]
        self.evaluated_rows = [row for row in self._test_rows if row["mask_rule"] not in EXCLUDED_MASK_RULES]

    def compute_pixel_thresholds(self) -> PixelThresholds | None:
        maps = LazyArrays(self._validation_rows, self._load_map)
        return compute_pixel_thresholds(maps, self._protocol.pixel_quantile)

    def compute_pixel_metrics(
        self, bootstrap_weights: Floats, sort_buffer_size: int = DEFAULT_SORT_BUFFER_SIZE
    ) -> PixelMetricsResult:
        maps: Sequence[Floats] = LazyArrays(self.evaluated_rows, self._load_map)
        masks: Sequence[Bools] = LazyArrays(self.evaluated_rows, self._load_mask)
        shapes = [self._protocol.get_canonical_shape(row["height"], row["width"]) for row in self.evaluated_rows]
        if sum(map(math.prod, shapes)) <= _MAX_PRELOADED_PIXEL_COUNT:  # each of four passes would read the files
            maps = list(maps)
            masks = list(masks)
        return compute_pixel_metrics(
            maps,
            masks,
            self._protocol,
            self.compute_pixel_thresholds(),
            bootstrap_weights,
            self._load_loco_defects(),
            sort_buffer_size,
        )

    def iter_maps_and_masks(self) -> Iterator[tuple[Floats, Bools]]:
        return ((self._load_map(row), self._load_mask(row)) for row in self.evaluated_rows)

    def has_map_means(self, expected_means: Mapping[str, float]) -> bool:
        """Return whether each evaluated map has exactly the mean that `expected_means` has for its path."""
        return all(
            self._load_map(row).mean(dtype=np.float64) == expected_means.get(row["path"]) for row in self.evaluated_rows
        )

    def list_references(self) -> list[MapReference]:
        maps = [
            self._create_reference(row, "map", get_map_name(row["partition"], row["position"]))
            for row in (*self._test_rows, *self._validation_rows)
        ]
        masks = [self._create_reference(row, "mask", get_mask_name(row["position"])) for row in self._test_rows]
        return maps + masks

    def _create_reference(self, row: ManifestRow, kind: str, file_name: str) -> MapReference:
        array = np.load(self._directory / file_name, mmap_mode="r")
        height, width = array.shape
        sha256 = compute_file_sha256(self._directory / file_name)
        return MapReference(row["partition"], kind, row["path"], file_name, height, width, str(array.dtype), sha256)

    def _load_map(self, row: ManifestRow) -> Floats:
        anomaly_map = np.load(self._directory / get_map_name(row["partition"], row["position"]))
        return self._resize_map(anomaly_map, self._protocol.get_canonical_shape(row["height"], row["width"]))

    def _load_mask(self, row: ManifestRow) -> Bools:
        return np.asarray(np.load(self._directory / get_mask_name(row["position"])))

    def _load_loco_defects(self) -> dict[LocoAnomalyType, dict[int, DefectScores]]:
        defects_by_type: dict[LocoAnomalyType, dict[int, DefectScores]] = {}
        for index, row in enumerate(self.evaluated_rows):
            file = self._directory / get_loco_defects_name(row["position"])
            if not file.exists():
                continue
            with np.load(file) as archive:
                masks = np.unpackbits(archive["masks"], axis=2, count=row["width"]).view(bool)
                defects = DefectScores.from_saturation_areas(self._load_map(row), list(masks), archive["areas"])
            defects_by_type.setdefault(LOCO_ANOMALY_TYPES[row["defect_type"]], {})[index] = defects
        return defects_by_type
