"""File names and writers for the anomaly maps and masks in a fit or run directory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fairad.data.display_maps import downscale_display_map
from fairad.metrics.canonical import resize_anomaly_map
from fairad_schemas.arrays import Array, Bools

HELD_OUT_MAP_PATTERN = "held_out/*.npy"


@dataclass(frozen=True)
class AnomalyMapWriter:
    """Writes one image's anomaly map."""

    file: Path
    shape: tuple[int, int] | None = None
    """The canonical shape. With None the map is optional, and keeps the detector's shape."""
    upsamples: bool = True
    """If False, a map smaller than `shape` is stored at its own size and upsampled when it is read."""
    is_display_only: bool = False
    """If True, the map is downscaled for the report, and no metric or check reads it."""

    def write_map(self, anomaly_map: Array) -> None:
        if self.is_display_only:
            anomaly_map = downscale_display_map(anomaly_map)
        shape = anomaly_map.shape
        if self.shape and (self.upsamples or anomaly_map.size > math.prod(self.shape)):
            shape = self.shape
        self.file.parent.mkdir(parents=True, exist_ok=True)
        np.save(self.file, resize_anomaly_map(anomaly_map, shape))

    def compute_relative_difference(self, anomaly_map: Array) -> float:
        """Return the maximum difference from the written map, relative to the maximum magnitude of both."""
        written_map = np.load(self.file).astype(np.float64)
        resized_map = resize_anomaly_map(anomaly_map, written_map.shape)
        max_magnitude = np.abs([resized_map, written_map]).max()
        return float(np.abs(resized_map - written_map).max() / (max_magnitude or 1))


def get_held_out_map_name(position: int) -> str:
    """Return a path relative to a fit directory. The other names are relative to a run directory."""
    return HELD_OUT_MAP_PATTERN.replace("*", f"{position:05}")


def get_map_name(partition: str, position: int) -> str:
    return f"maps/{partition}/{position:05}.npy"


def get_mask_name(position: int) -> str:
    return f"masks/{position:05}.npy"


def get_loco_defects_name(position: int) -> str:
    return f"masks/{position:05}.npz"


def write_mask(file: Path, mask: Bools) -> None:
    """Write a sparse `.npy` file, in which trailing empty rows use no disk space."""
    defect_rows = np.flatnonzero(mask.any(axis=1))
    row_count = defect_rows[-1] + 1 if len(defect_rows) else 0
    with file.open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, np.lib.format.header_data_from_array_1_0(mask))
        file_size = stream.tell() + mask.size
        stream.write(mask[:row_count].tobytes())
        stream.truncate(file_size)


def write_loco_defects(file: Path, defects: Sequence[tuple[Bools, int]]) -> None:
    masks, saturation_areas = zip(*defects, strict=True)
    np.savez_compressed(file, masks=np.packbits(masks, axis=2), areas=saturation_areas)
