"""Protocols: immutable sets of evaluation parameters, each named after its differences from the defaults."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from fairad_schemas.errors import raise_if_errors
from fairad_schemas.settings import Settings, split_on_commas


class StudyProtocol(Settings):
    """The base class of the protocols.

    The default of a new parameter must reproduce the previous behavior, since older runs are read with that default.
    """

    study: ClassVar[str]
    base_name: ClassVar[str]
    DATA_DERIVED_PARAMETERS: ClassVar[tuple[str, ...]] = ()
    """Parameters that the dataset determines. Users cannot set them."""
    COMMAND_DERIVED_PARAMETERS: ClassVar[tuple[str, ...]] = ()
    """Parameters that the command determines. Users cannot set them, and runs that differ in one are ranked apart."""

    @classmethod
    def from_overrides(cls, values: Mapping[str, Any], **flags: bool) -> Self:
        """Build the protocol from the user's `protocol` settings. A true value in `flags` overrides them."""
        errors = [
            f"protocol.{key} follows from the data or the command, and cannot be set"
            for key in (*cls.DATA_DERIVED_PARAMETERS, *cls.COMMAND_DERIVED_PARAMETERS)
            if key in values
        ]
        raise_if_errors("--set", errors)
        enabled_flags = {name: True for name, is_enabled in flags.items() if is_enabled}
        return cls.parse_section({**values, **enabled_flags}, "protocol")

    @model_validator(mode="before")
    @classmethod
    def _parse_none_strings(cls, values: dict[str, Any]) -> dict[str, Any]:
        """TOML and a run's stored parameters can represent None only as a string."""
        return {key: None if value in ("none", "None") else value for key, value in values.items()}

    def to_parameters(self) -> dict[str, str]:
        """Return every parameter as a string, the form in which runs store them."""
        return {key: _format_parameter(value) for key, value in sorted(self.model_dump(mode="json").items())}

    @property
    def name(self) -> str:
        """The base name, followed by `+KEY` or `+KEY-VALUE` for each parameter that differs from its default."""
        defaults = type(self)().to_parameters()
        overrides = {key: value for key, value in self.to_parameters().items() if value != defaults[key]}
        suffixes = [key if value == "true" else f"{key}-{value}" for key, value in overrides.items()]
        return "+".join([self.base_name, *suffixes])

    @classmethod
    def from_parameters(cls, parameters: dict[str, str]) -> Self:
        """Invert `to_parameters`."""
        return cls.model_validate(parameters)


def _format_parameter(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value).lower()


class InspectionProtocol(StudyProtocol):
    study = "inspection"
    base_name = "fair-eval-v1"
    THRESHOLD_PARAMETERS: ClassVar[tuple[str, ...]] = ("threshold_quantile", "conformal_rate", "conformal_groups")
    DATA_DERIVED_PARAMETERS = ("grouped", "drawn_test", "supplied_validation", "leaks_dropped", "conformal_groups")
    COMMAND_DERIVED_PARAMETERS = (
        "region",
        "frozen",
        "seen",
        "stress",
        "shots",
        "one_model",
        "pool",
        "splitter",
        "on_validation",
    )

    split_seed: int = Field(42, ge=0, lt=2**32)
    validation_fraction: float = Field(0.15, gt=0, lt=1)
    test_fraction: float = Field(0.3, gt=0, lt=1, description="of the normal images, if there is no predefined split")
    threshold_quantile: float = Field(0.95, gt=0, le=1)
    conformal_rate: float | None = Field(None, gt=0, lt=1, description="replaces the quantile when set")
    image_only: bool = False
    resolution: Annotated[int, Field(ge=16, le=8192)] | Literal["native"] = 256
    pixel_quantile: float = Field(0.99, gt=0, le=1)
    aupimo_fpr_lower: float = Field(1e-5, gt=0, lt=1)
    aupimo_fpr_upper: float = Field(1e-4, gt=0, lt=1)
    aupimo_num_thresholds: int = Field(50_000, ge=100, le=1_000_000)
    resamples: int = Field(1000, ge=100, le=100_000)
    unlinked: bool = Field(False, description="split without near-duplicate grouping")

    region: str | None = Field(None, description="a prefix of the hash of the `--region` mask")
    frozen: bool = Field(False, description="a stored model and threshold are evaluated on new data")
    seen: str | None = Field(None, description="a digest of the images excluded because they influenced the model")
    stress: str | None = Field(None, description="the corruption of the test images, such as `brightness_0.8`")
    shots: int | None = Field(None, ge=1, description="the number of fit images in a few-shot run")
    one_model: bool = Field(False, description="all categories share one fit and one threshold")
    pool: str | None = Field(None, description="a digest of the names of the categories that share the fit")
    splitter: str | None = Field(None, description="the name of a splitter that replaces the hold-out split")
    on_validation: bool = Field(False, description="the labeled validation set is evaluated instead of the test set")
    conformal_groups: bool = Field(False, description="the conformal rank counts groups of several validation images")
    grouped: bool = False
    drawn_test: bool = False
    supplied_validation: bool = False
    leaks_dropped: bool = False

    @model_validator(mode="after")
    def _validate_fpr_bounds(self) -> Self:
        if self.aupimo_fpr_lower >= self.aupimo_fpr_upper:
            raise ValueError(
                f"aupimo_fpr_lower={self.aupimo_fpr_lower} must be below aupimo_fpr_upper={self.aupimo_fpr_upper}"
            )
        return self

    @property
    def fpr_bounds(self) -> tuple[float, float]:
        return self.aupimo_fpr_lower, self.aupimo_fpr_upper

    @property
    def threshold_rule(self) -> tuple[Literal["quantile", "conformal"], float]:
        return ("conformal", self.conformal_rate) if self.conformal_rate else ("quantile", self.threshold_quantile)

    def get_canonical_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the shape at which the map of an image of this size is evaluated."""
        return (height, width) if self.resolution == "native" else (self.resolution, self.resolution)


def get_protocol_rules(name: str) -> tuple[str, ...]:
    """Return the components of an inspection protocol's name, without those that a category's data determines."""
    return tuple(
        component for component in name.split("+") if component not in InspectionProtocol.DATA_DERIVED_PARAMETERS
    )


def is_on_validation(protocol_name: str) -> bool:
    """Whether the runs of this protocol evaluate the validation set, and so are not test results."""
    return "on_validation" in protocol_name.split("+")


def get_evaluated_split(protocol_name: str) -> Literal["validation", "test"]:
    return "validation" if is_on_validation(protocol_name) else "test"


class CalibrationProtocol(StudyProtocol):
    study = "calibration"
    base_name = "cross-fit-v1"
    COMMAND_DERIVED_PARAMETERS = ("region",)

    false_alarms: float | None = Field(None, gt=0, lt=1, description="default: 5%, or the lowest attainable rate")
    folds: int = Field(5, ge=2, le=100)
    split_seed: int = Field(42, ge=0, lt=2**32)
    unlinked: bool = Field(False, description="assign folds without near-duplicate grouping")

    region: str | None = None


class ClassSplitProtocol(StudyProtocol):
    study = "class_split"
    base_name = "class-split-v1"
    DATA_DERIVED_PARAMETERS = ("drawn_test", "grouped")

    k: int = Field(10, ge=1, le=200, description="neighbours for L_k and for the k-NN score")
    lof_neighbours: int = Field(20, ge=1, le=200)
    epsilon: float = Field(0.05, ge=0, lt=0.5, description="an AUROC this close to 0.5 is near-random")
    tolerance: float = Field(0.2, gt=0, lt=1, description="the maximum inversion rate and direction instability")
    split_seed: int = Field(42, ge=0, lt=2**32)
    test_fraction: float = Field(0.3, gt=0, lt=1, description="if there is no predefined test split")
    subsample: int | None = Field(None, ge=10, description="use about this many samples, drawn within each class")
    image_size: int | None = Field(None, ge=4, le=1024, description="the image side for the pixel and VAE spaces")
    resamples: int = Field(1000, ge=100, le=100_000)
    leakage_only: bool = False

    drawn_test: bool = False
    grouped: bool = False


class ClassificationProtocol(StudyProtocol):
    study = "classification"
    base_name = "classification-v1"

    duplicate_cosine: float | None = Field(0.95, gt=0, le=1)
    duplicate_detail: bool = Field(False, description="link images by the audit's method, not by cosine similarity")
    group_cap: int = Field(25, ge=1)
    split_seed: int = Field(42, ge=0, lt=2**32)
    train_folds: int = Field(14, ge=1)
    validation_folds: int = Field(3, ge=1)
    test_folds: int = Field(3, ge=1)
    min_class: int = Field(60, ge=3)
    min_narrower_class: int = Field(40, ge=3)
    collection_min_train: int = Field(30, ge=1)
    collection_min_test: int = Field(10, ge=1)
    collection_validation_fraction: float = Field(0.15, gt=0, lt=1)
    neighbours: int = Field(10, ge=1)
    target_accuracy: float = Field(0.95, gt=0, le=1, description="the validation accuracy that abstention targets")
    period_edges: tuple[int, ...] | None = Field(None, min_length=3, max_length=25, description="default: centuries")
    close_years: int = Field(50, ge=0)
    resamples: int = Field(1000, ge=100, le=100_000)
    ablations: bool = False

    _parse_lists = field_validator("period_edges", mode="before")(split_on_commas)

    @model_validator(mode="after")
    def _validate_period_edges(self) -> Self:
        if self.period_edges and list(self.period_edges) != sorted(set(self.period_edges)):
            raise ValueError(f"period_edges must be strictly increasing, got {list(self.period_edges)}")
        return self


PROTOCOLS: tuple[type[StudyProtocol], ...] = (
    InspectionProtocol,
    CalibrationProtocol,
    ClassSplitProtocol,
    ClassificationProtocol,
)

MVTEC_IMAGE_COUNTS = {
    "bottle": (209, 83),
    "cable": (224, 150),
    "capsule": (219, 132),
    "carpet": (280, 117),
    "grid": (264, 78),
    "hazelnut": (391, 110),
    "leather": (245, 124),
    "metal_nut": (220, 115),
    "pill": (267, 167),
    "screw": (320, 160),
    "tile": (230, 117),
    "toothbrush": (60, 42),
    "transistor": (213, 100),
    "wood": (247, 79),
    "zipper": (240, 151),
}
"""The numbers of training and test images in each official category of MVTec AD."""
