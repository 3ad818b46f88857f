"""The JSON documents of a warehouse: the metadata of fits and runs, decisions, and the request log."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import FiniteFloat, NaiveDatetime, field_validator

from fairad_schemas.identity import FitIdentity, FrozenRecord, RunIdentity

FORMAT_VERSION = 2

RequestStatus = Literal["ran", "cached", "failed", "waiting"]


def get_utc_now() -> datetime:
    """Return the UTC time as a naive datetime, the form of every stored timestamp."""
    return datetime.now(UTC).replace(tzinfo=None)


class FileRecord(FrozenRecord):
    bytes: int
    sha256: str


class ArtifactMetadata(FrozenRecord):
    format_version: int = FORMAT_VERSION
    published_at: NaiveDatetime
    files: dict[str, FileRecord]

    @field_validator("files")
    @classmethod
    def _validate_relative_paths(cls, files: dict[str, FileRecord]) -> dict[str, FileRecord]:
        for name in files:
            if name.startswith("/") or ".." in name.split("/"):
                raise ValueError(f"the path {name!r} is outside the artifact's directory")
        return files


class FitMetadata(ArtifactMetadata):
    fit_id: str
    identity: FitIdentity


class RunMetadata(ArtifactMetadata):
    run_id: str
    identity: RunIdentity
    context: dict[str, Any]
    """Information that does not affect the results and is not hashed, such as the dataset's path."""


class SeenImage(FrozenRecord):
    """An image that influenced a model or its threshold."""

    pixel_sha256: str
    given_group: str | None


class ManualThreshold(FrozenRecord):
    """A user-chosen threshold, which replaces the evaluated threshold in an export."""

    source: Literal["chosen by hand"] = "chosen by hand"
    threshold: FiniteFloat
    chosen_at: NaiveDatetime
    tested_before: list[SeenImage]
    """The test images that were scored before `chosen_at`. They are not independent evidence for this threshold."""


class Decision(FrozenRecord):
    kind: Literal["review", "retirement", "pruning"]
    run_id: str
    decided_at: NaiveDatetime
    reviewer: str | None = None
    reason: str | None = None
    fit_id: str | None = None
    """The fit that was retired, or pruned, along with the run."""


class RequestRecord(FrozenRecord):
    """One line of the request log: a requested run and its outcome."""

    requested_at: NaiveDatetime
    study: str
    protocol: str
    dataset_version: str
    category: str
    model: str
    seed: int
    series: str
    run_id: str
    fit_id: str | None
    status: RequestStatus
    detail: str
