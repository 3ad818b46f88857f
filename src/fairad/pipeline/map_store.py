"""The anomaly maps, masks and previews in the directory of a run that is being evaluated."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fairad.data.annotations.loco import LOCO_ANOMALY_TYPES, read_loco_defects, read_saturation_configs
from fairad.data.previews import write_previews
from fairad.pipeline.image_cache import ImageCache
from fairad.pipeline.map_reader import MapReader
from fairad.pipeline.map_writer import (
    AnomalyMapWriter,
    get_loco_defects_name,
    get_map_name,
    get_mask_name,
    write_loco_defects,
    write_mask,
)
from fairad.pipeline.prepared_category import PreparedCategory
from fairad.pipeline.split_tables import build_split_manifest
from fairad.runtime.threads import map_in_threads


@dataclass(frozen=True)
class MapStore:
    run_directory: Path
    data: PreparedCategory

    def create_writers(self, partition: str) -> dict[str, AnomalyMapWriter]:
        """Return a writer for each path whose map the run stores, in partition order."""
        protocol = self.data.protocol
        if protocol.image_only:
            paths = self.data.split.test if partition == "test" and not protocol.stress else ()
            return {
                path: AnomalyMapWriter(self.run_directory / get_map_name(partition, position), is_display_only=True)
                for position, path in enumerate(paths)
            }
        return {
            path: AnomalyMapWriter(
                self.run_directory / get_map_name(partition, position),
                self.data.get_canonical_shape(path),
                upsamples=protocol.resolution != "native",
            )
            for position, path in enumerate(self.data.split.partitions[partition])
            if self.data.is_in_test_category(path)
        }

    def create_reader(self) -> MapReader:
        return MapReader(self.run_directory, map(vars, build_split_manifest(self.data)), self.data.protocol)

    def write_ground_truth(self, cache: ImageCache) -> None:
        """Write the canonical mask and a preview of each test image, so that a report needs no dataset."""
        data = self.data
        preview_files = {
            path: cache.get_preview_file(data.image_metadata[path].pixel_sha256) for path in data.split.test
        }
        write_previews(self.run_directory, ((path, file.read_bytes()) for path, file in preview_files.items()))
        if data.protocol.image_only:
            return
        (self.run_directory / "masks").mkdir(exist_ok=True)
        saturation_configs = read_saturation_configs(data.loco_config_file) if data.loco_config_file else None

        def write_image_masks(position: int) -> None:
            path = data.split.test[position]
            if data.image_metadata[path].mask.rule:
                mask = np.load(cache.get_mask_file(path))
            else:
                mask = np.zeros(data.get_canonical_shape(path), bool)
            write_mask(self.run_directory / get_mask_name(position), mask)
            sample = data.get_sample(path)
            if saturation_configs and sample.defect_type in LOCO_ANOMALY_TYPES and mask.any():
                defects = read_loco_defects(sample, saturation_configs)
                write_loco_defects(self.run_directory / get_loco_defects_name(position), defects)

        map_in_threads(write_image_masks, range(len(data.split.test)))
