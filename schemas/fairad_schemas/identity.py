"""The identities of fits, thresholds and runs: every input that can change the result, and no time or host."""

from collections.abc import Mapping
from typing import Any, Literal, Self, TypedDict

from pydantic import BaseModel, ConfigDict, with_config

from fairad_schemas.digests import compute_short_digest, to_canonical_json
from fairad_schemas.protocols import StudyProtocol


class FrozenRecord(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


def format_model_label(name: str, overrides: Mapping[str, Any]) -> str:
    """Return the model's label in every table: `name`, followed by the settings that differ from the defaults."""
    assignments = [
        f"{key}={value if isinstance(value, str) else to_canonical_json(value)}"
        for key, value in sorted(overrides.items())
    ]
    return f"{name}[{','.join(assignments)}]" if assignments else name


class Identity(FrozenRecord):
    category: str
    model: str
    seed: int
    implementation: dict[str, str]
    """Versions of libraries, and digests of fairad's own code and of pretrained weights."""
    replaces: str | None = None
    """The id of the artifact with the same inputs that was retired, or fitted again with `--force`."""

    @property
    def id(self) -> str:
        """The id under the current schema. A stored id is verified against the stored JSON instead."""
        return compute_short_digest(self.model_dump(mode="json"))


class FitIdentity(Identity):
    """No field depends on a test image, a label, a mask or a threshold rule."""

    fitting: Literal["verified", "attested"]
    fit_images: str
    held_out_images: str
    """Like `fit_images`, a digest of paths and decoded pixels, in order."""
    detector: str | None = None
    """`module:Class`. An attested fit has none."""
    arguments: dict[str, Any] = {}
    """The constructor's keyword arguments."""
    importable: bool = True
    """Whether `detector` and `arguments` suffice to reconstruct the detector."""
    settings: dict[str, Any] = {}
    """Every setting, defaults included."""
    preprocessing: dict[str, Any] = {}
    device: str | None = None
    code: dict[str, str] = {}
    """The hashes of the user code."""
    named_files: dict[str, str] = {}
    """The hashes of the files and directories that the settings refer to."""
    opened_files: dict[str, str] = {}
    """The hashes of the other data files that the user code reads."""


class ThresholdIdentity(FrozenRecord):
    fit_id: str
    rule: Literal["quantile", "conformal", "cross_fit", "by_hand"]
    level: float
    """The quantile, or the false positive rate that the rule guarantees."""

    @property
    def id(self) -> str:
        return compute_short_digest([self.fit_id, self.rule, repr(self.level)])


@with_config(extra="allow")
class RunEvidence(TypedDict, total=False):
    """Properties of a run that are hashed into its id, so that the gate can check the tables against them."""

    split_seed: int

    # Runs of a detector
    fit_id: str
    fitting: Literal["verified", "attested"]
    fit_digest: str
    validation_digest: str
    test_digest: str
    image_facts: str
    """A digest of each image's group, pixel hash, size and mask rule."""
    train_normal: int
    val_normal: int
    test_total: int
    checks: list[str]
    """The ids of the checks that the splitter requires."""
    own_data: bool
    shrinkage: float | None
    """The factor by which the model's input is downscaled."""
    defect_width: float | None
    loco_config: str | None
    threshold_method: str
    threshold_source: str
    scoring: str
    """Equal for runs that differ only in their threshold rule."""

    # Runs of `update`
    updated_run: str

    # Runs of a stored model
    tested_run: str
    stressed_run: str
    model_sha256: str
    tested_threshold: dict[str, Any]
    expected_false_alarm_rate: float | None
    seen_images: str
    left_out: str

    # Tests whose labels or images were changed after scores were seen. The last four list paths.
    relabeled_run: str
    """The run whose scores are reused."""
    replaced_tests: list[str]
    to_normal: list[str]
    to_anomalous: list[str]
    omitted_false_positives: list[str]
    omitted_false_negatives: list[str]

    # Class-split runs
    samples: str
    space: str
    space_learns: bool
    space_settings: dict[str, Any]
    scorers: list[str]
    own_parts: dict[str, Any]

    # Classification runs
    links: str
    splits: str
    notes: str


class RunIdentity(Identity):
    study: str
    protocol: str
    parameters: dict[str, str]
    dataset_version: str
    settings: dict[str, Any]
    evidence: RunEvidence

    @classmethod
    def from_protocol(cls, protocol: StudyProtocol, **fields: Any) -> Self:
        return cls(study=protocol.study, protocol=protocol.name, parameters=protocol.to_parameters(), **fields)

    @property
    def fit_id(self) -> str | None:
        return self.evidence.get("fit_id")

    @property
    def series(self) -> str:
        """The key of the runs that supersede each other: in a series, only the last requested run is current."""
        return compute_short_digest([self.protocol, self.dataset_version, self.category, self.model, self.seed])
