"""Tables that runs of every study have."""

from fairad_schemas.tables import descriptions
from fairad_schemas.tables.base import (
    RunTable,
    Timestamp,
    make_count_field,
    make_enum_field,
    make_field,
    make_finite_field,
    make_sha256_field,
)


class Runs(RunTable):
    """One row per stored run, including retired and replaced runs: its protocol, dataset and model."""

    __tablename__ = "runs"

    study: str = make_field(
        "The kind of run: `inspection` (it has a test set), `calibration` (from `fit` or `update`), `class_split` or "
        "`classification`."
    )
    protocol: str = make_field(
        "The protocol's name, with a suffix for each changed parameter, such as `fair-eval-v1+resolution-512`."
    )
    dataset: str = make_field("The dataset's name.")
    dataset_version: str = make_field(
        "A digest of the category's samples and labels. Only runs with equal versions are compared."
    )
    category: str = make_field(
        "The category. In a class split it is the dataset's name, and in a classification the label column's name."
    )
    model: str = make_field(descriptions.MODEL)
    settings: str = make_field(
        "The model's changed settings, as a JSON object. In a classification it has the column settings."
    )
    seed: int = make_count_field(descriptions.SEED)
    split_seed: int = make_count_field("The seed of the split.", null="if the run records none")
    fit_digest: str = make_sha256_field(
        "The SHA-256 of the fit partition's paths, joined by newlines.", null="in a class split or a classification"
    )
    validation_digest: str = make_sha256_field(
        "The SHA-256 of the validation partition's paths, joined by newlines.",
        null="in a class split or a classification",
    )
    test_digest: str = make_sha256_field(
        "The SHA-256 of the test partition's paths, joined by newlines.", null="in a class split or a classification"
    )
    threshold: float = make_finite_field(
        descriptions.THRESHOLD, null="in a class split, a classification, or an import without validation scores"
    )
    threshold_source: str = make_field(
        "What set the threshold: `normal_validation`, `cross_fit`, `by_hand`, or `none` if there is no threshold.",
        null="in a class split or a classification",
    )
    fitting: str = make_enum_field(
        ("verified", "attested"),
        "`verified` if fairad trained the model, `attested` if its scores were imported.",
        null="in a class split or a classification",
    )
    own_data: bool = make_field(
        "Whether the category has an MVTec AD name but other image counts.", null="in a class split or a classification"
    )
    fit_id: str = make_field(
        descriptions.FIT_ID, null="in a run of `test` or `stress`, a class split or a classification"
    )


class Parameters(RunTable):
    """One row per run and protocol parameter."""

    __tablename__ = "parameters"

    name: str = make_field("The parameter's name, such as `resolution`.")
    value: str = make_field("The parameter's value, as text.")


class Stages(RunTable):
    """One row per run and stage, with its time and memory. A fit's stages belong to the run that created the fit."""

    __tablename__ = "stages"

    stage: str = make_field("The stage's name, such as `fit`, `calibrate`, `score` or `evaluate`.")
    position: int = make_count_field("The stage's index in order of start time, from 0.")
    started_at: Timestamp = make_field("When the stage started, in UTC.")
    seconds: float = make_finite_field("The stage's wall-clock duration, in seconds.")
    peak_memory_bytes: int = make_count_field(
        "Resident memory in bytes: that of the main process at the stage's end, plus the peak of the detector's "
        "workers."
    )


class Metrics(RunTable):
    """One row per run and metric. The intervals of a class split are in `class_split_metrics`."""

    __tablename__ = "metrics"

    metric: str = make_field(
        "The metric's name. Most are described as columns of `summary`, `fit_summary` or `class_split_summary`."
    )
    value: float = make_finite_field(descriptions.VALUE, null="if it is undefined")
    ci_low: float = make_finite_field(
        descriptions.CI_LOW, null="if the metric has no interval, as a count or an oracle metric does not"
    )
    ci_high: float = make_finite_field(descriptions.CI_HIGH, null="if `ci_low` is")
    reason: str = make_field(descriptions.UNDEFINED_REASON, null="if it has a value")


COMMON_TABLES = (Runs, Parameters, Stages)
