"""The settings of detectors, embedders and audits, and the base class that they share with protocols."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from fairad_schemas.errors import format_suggestion, raise_if_errors

_CHAINING_ROLES = (
    "author", "poet", "calligrapher", "scribe", "translator", "editor", "patron", "donor", "dedicatee", "sitter",
    "subject", "owner", "former owner", "collector", "dealer", "retailer", "publisher", "printer", "former attribution",
)  # fmt: skip


def split_on_commas(value: Any) -> Any:
    """Split a string into its non-empty items. Return any other value unchanged."""
    if not isinstance(value, str):
        return value
    return [item.strip() for item in value.split(",") if item.strip()]


class ConfigFileString(str):
    """A string from a `--config` file. If its setting is a path, it is relative to `base_directory`."""

    base_directory: Path


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse_section(cls, values: Mapping[str, Any], section: str) -> Self:
        """Validate a user's `values`. Raise an `InputError` that names each invalid key as `SECTION.KEY`."""
        try:
            return cls.model_validate({key: cls._resolve_config_path(key, value) for key, value in values.items()})
        except ValidationError as error:
            raise_if_errors("--set or --config", [cls._format_error(detail, section) for detail in error.errors()])
            raise

    @classmethod
    def _format_error(cls, detail: Mapping[str, Any], section: str) -> str:
        message = detail["msg"].removeprefix("Value error, ")
        if not detail["loc"]:  # raised by a model validator
            return f"{section}: {message}"
        key = str(detail["loc"][0])
        if detail["type"] == "extra_forbidden":
            return f"unknown key {section}.{key}. {format_suggestion(key, cls.model_fields)}"
        return f"{section}.{key} = {detail['input']!r}: {message}"

    @classmethod
    def _resolve_config_path(cls, key: str, value: Any) -> Any:
        if not isinstance(value, ConfigFileString):
            return value
        annotation = cls.model_fields[key].annotation if key in cls.model_fields else None
        union_members = get_args(annotation)
        is_path = Path in (annotation, *union_members) and str not in union_members
        return value.base_directory / value if is_path else str(value)

    def get_overrides(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults."""
        return self.model_dump(mode="json", exclude_defaults=True)


class FramingSettings(Settings):
    """How an image is resized and tiled for a detector. Every model has these settings."""

    input_shape: str = Field("square", pattern=r"^(square|auto|[1-9]\d{1,3}x[1-9]\d{1,3})$")
    tile_size: int | None = Field(None, ge=16, description="in pixels of the original image")
    tile_overlap: float = Field(0.125, ge=0, le=0.75)

    @property
    def fixed_shape(self) -> tuple[int, int] | None:
        """(height, width) if `input_shape` has the form WIDTHxHEIGHT, else None."""
        width, _, height = self.input_shape.partition("x")
        return (int(height), int(width)) if height else None


class FusionSettings(Settings):
    input_size: int = Field(512, ge=64, le=2048)
    bank_size: int = Field(8000, ge=1, description="patches kept for each of the two networks")
    view_budget: int = Field(32, ge=0, description="n fit images get at most view_budget × √n views together")
    candidates: int = Field(1024, ge=0, description="patches that one view offers to a bank; 0 is all")
    dimensions: int = Field(128, ge=0, le=384, description="of a patch after PCA; 0 is no PCA")
    dinov2_stride: int = Field(21, ge=7, le=128, description="input pixels per DINOv2 patch")
    first_block: int = Field(6, ge=1, le=12)
    last_block: int = Field(10, ge=1, le=12)
    score_sigma: float = Field(0.5, gt=0, description="the blur before the score, in cells of the map")
    map_sigma: float = Field(1.5, gt=0, description="the blur of the map that is returned")
    top_fraction: float = Field(0.001, gt=0, le=1)
    resnet_weights: Path | None = None
    dinov2_weights: Path | None = None

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        if self.first_block > self.last_block:
            raise ValueError(f"first_block={self.first_block} must not exceed last_block={self.last_block}")
        if self.dimensions == 1:
            raise ValueError("dimensions must be 0 or at least 2, got 1")
        return self


class PatchCoreSettings(Settings):
    backbone: str = "resnet18"
    weights: Path | None = None
    layers: tuple[str, ...] = Field(("layer2", "layer3"), min_length=1)
    input_size: int = Field(256, ge=32, le=2048)
    coreset_ratio: float = Field(0.1, gt=0, le=1)
    bank_size: int | None = Field(None, ge=1, description="replaces the ratio when set")
    neighbours: int = Field(9, ge=1)

    _parse_lists = field_validator("layers", mode="before")(split_on_commas)


class CaeSettings(Settings):
    input_size: int = Field(128, ge=32, le=1024, multiple_of=16)
    crop_size: int = Field(128, ge=32, multiple_of=16)
    width: int = Field(16, ge=1, description="channels of the first convolution; each later one doubles")
    latent_channels: int = Field(128, ge=1)
    steps: int = Field(2500, ge=1)
    batch_size: int = Field(8, ge=1)
    learning_rate: float = Field(3e-3, gt=0)
    blur_sigma: float = Field(4.0, gt=0)
    standardise: bool = Field(True, description="standardize each pixel's error using the fit images")

    @model_validator(mode="after")
    def _validate_crop_stride(self) -> Self:
        crop_size = min(self.crop_size, self.input_size)
        stride = crop_size // 2
        if (self.input_size - crop_size) % stride:
            raise ValueError(f"input_size={self.input_size} must be a multiple of half the crop_size={self.crop_size}")
        return self


class VaeSettings(Settings):
    latent: int = Field(32, ge=1)
    width: int = Field(512, ge=2, description="units of the first hidden layer; the second has half")
    steps: int = Field(3000, ge=1)
    batch_size: int = Field(128, ge=1)
    learning_rate: float = Field(1e-3, gt=0)


class Dinov2Settings(Settings):
    size: Literal["small", "base"] = "base"
    weights: Path | None = None


class ColumnSettings(Settings):
    """The column names of a records table. None selects the default name, if present; "" selects no column."""

    image: str = "image"
    label: str = "label"
    id: str | None = None
    narrower: str | None = None
    period: str | None = None
    collection: str | None = None
    creator: str | None = None
    role: str | None = None
    accession: str | None = None
    title: str | None = None
    source_url: str | None = None
    link: tuple[str, ...] | None = None
    chaining_roles: tuple[str, ...] = _CHAINING_ROLES
    linking_roles: tuple[str, ...] | None = Field(None, description="if given, no other role links")

    _parse_lists = field_validator("link", "chaining_roles", "linking_roles", mode="before")(split_on_commas)


class AuditSettings(Settings):
    candidates: int = Field(3, ge=1, le=100, description="candidates per image and retrieval method")
    margin: float = Field(0.5, gt=0, lt=1, description="link threshold: 0 is typical agreement, 1 is perfect")


class AnomalibSettings(Settings):
    """The settings that fairad accepts in addition to the keyword arguments of an anomalib model."""

    input_size: int | None = Field(None, ge=32, le=2048)
    train_epochs: int | None = Field(None, ge=1)
    train_steps: int | None = Field(None, ge=1, description="batches")
    train_batch_size: int | None = Field(None, ge=1)
    download: bool = Field(False, description="let the model fetch weights or data from outside the model hub")
