"""Read MVTec LOCO's ground truth: each mask file is one defect, whose pixel value selects its saturation threshold."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from fairad.data.images import read_bytes, read_image
from fairad.data.manifest import Category, Sample
from fairad.data.masks import format_mask_name
from fairad_schemas.arrays import Bools
from fairad_schemas.errors import InvalidFileError

LocoAnomalyType = Literal["logical", "structural"]

LOCO_ANOMALY_TYPES: dict[str | None, LocoAnomalyType] = {
    "logical_anomalies": "logical",
    "structural_anomalies": "structural",
}
_CONFIG_FILENAME = "defects_config.json"


class SaturationConfig(BaseModel):
    pixel_value: int
    saturation_threshold: float = Field(gt=0)
    relative_saturation: bool

    def compute_saturation_area(self, mask: Bools) -> int:
        """Return the overlap, in pixels, at which the defect counts as fully detected."""
        defect_area = np.count_nonzero(mask)
        scale = defect_area if self.relative_saturation else 1
        return int(np.clip(self.saturation_threshold * scale, 1, defect_area))


class LocoDefect(NamedTuple):
    mask: Bools
    saturation_area: int


def find_defects_config(category: Category) -> Path | None:
    """Return the `defects_config.json` in the category's ledger, or None."""
    for entry in category.other_files:
        if entry.path.rpartition("/")[2] == _CONFIG_FILENAME:
            return category.directory / entry.path
    return None


def read_saturation_configs(file: Path) -> dict[int, SaturationConfig]:
    """Return the entries of `defects_config.json` by pixel value."""
    try:
        configs = TypeAdapter(list[SaturationConfig]).validate_json(read_bytes(file, _CONFIG_FILENAME))
    except ValidationError as error:
        cause = "is not a valid MVTec LOCO defect list"
        raise InvalidFileError(_CONFIG_FILENAME, cause, "Restore or remove it.") from error
    return {config.pixel_value: config for config in configs}


def read_loco_defects(sample: Sample, saturation_configs: dict[int, SaturationConfig]) -> list[LocoDefect]:
    defects = []
    for file in sample.masks:
        name = format_mask_name(file, sample.path)
        levels = read_image(file, name)[..., 0]
        pixel_value = int(levels.max())
        if not pixel_value:
            continue
        mask = levels > 0
        if pixel_value not in saturation_configs or (levels[mask] != pixel_value).any():
            cause = f"is not drawn in one of the values of {_CONFIG_FILENAME}"
            raise InvalidFileError(name, cause, "Restore the original LOCO masks.")
        defects.append(LocoDefect(mask, saturation_configs[pixel_value].compute_saturation_area(mask)))
    return defects
