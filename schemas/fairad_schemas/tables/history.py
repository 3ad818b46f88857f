"""The tables of a model version."""

from fairad_schemas.tables import descriptions
from fairad_schemas.tables.base import (
    RunTable,
    Timestamp,
    make_enum_field,
    make_field,
    make_finite_field,
    make_sha256_field,
)

_NAME = "The model's name."
_VERSION = "The version's number under that name, from 1."


class ModelVersions(RunTable):
    """One row per model version. Each version has a run of its own."""

    __tablename__ = "model_versions"

    name: str = make_field(_NAME)
    version: int = make_field(_VERSION, ge=1)
    fit_id: str = make_field(descriptions.FIT_ID)
    created_at: Timestamp = make_field("When the version was registered, in UTC.")
    predecessor: int = make_field(
        "The version that `update` started from.", null="if it started from none, as for a version from `fit`", ge=1
    )


class VersionImages(RunTable):
    """One row per image of a version that `update` created."""

    __tablename__ = "version_images"

    name: str = make_field(_NAME)
    version: int = make_field(_VERSION, ge=1)
    path: str = make_field("The image's path in the run. It starts with `(added)/` if an update added the image.")
    pixel_sha256: str = make_sha256_field(descriptions.PIXEL_SHA256)
    group_id: str = make_field(descriptions.GROUP_ID)
    role: str = make_enum_field(
        ("calibration", "correction", "regression", "withheld"),
        "`calibration`: an original image, which trains and sets the threshold. `correction`: an added normal image, "
        "which only trains. `regression`: an anomalous image. `withheld`: a normal image in the group of one, which "
        "is not used.",
    )
    score: float = make_finite_field(
        "The new version's anomaly score, which is cross-fitted for a calibration image.",
        null="for the roles `correction` and `withheld`",
    )
    stored_file: str = make_field(
        "The path of the image's copy, relative to the version's directory.",
        null="if it is read from the original dataset",
    )
    caught_before: bool = make_field(
        "Whether the previous version flagged the image.", null="unless the role is `regression`"
    )


HISTORY_TABLES = (ModelVersions, VersionImages)
