"""The tables of a class-split run."""

from fairad_schemas.tables import descriptions
from fairad_schemas.tables.base import (
    IntList,
    RunTable,
    make_count_field,
    make_enum_field,
    make_field,
    make_finite_field,
    make_fraction_field,
    make_sha256_field,
)
from fairad_schemas.tables.common import Metrics

BUILTIN_SCORERS = ("knn", "iforest", "lof")

_HELD_OUT = "The class that is held out of training as the anomaly."
_SAMPLE = "The sample's index in the dataset, from 0."
_SCORER = "The scorer: `knn`, `iforest`, `lof`, or a custom one."


class ClassSamples(RunTable):
    """One row per class-split run and sample of its dataset."""

    __tablename__ = "class_samples"

    sample: int = make_count_field(_SAMPLE)
    path: str = make_field("The sample's path, or its name in an array or a table.")
    label: str = make_field("The sample's class.")
    given_split: str = make_enum_field(
        ("train", "test"), "The split that the dataset assigns: `train` or `test`.", null="if it assigns none"
    )
    content_sha256: str = make_sha256_field("The SHA-256 of the sample's file or array.")
    partition: str = make_enum_field(
        ("train", "test", "unused"), "`train`, `test`, or `unused` if `protocol.subsample` omitted the sample."
    )
    group_id: str = make_field("The sample's group. Without a group from the user, it is the content hash.")


class ClassLeakage(RunTable):
    """One row per sample on which leakage is measured, and per held-out class if the representation is trained."""

    __tablename__ = "class_leakage"

    held_out: str = make_field(_HELD_OUT, null="if the representation is not trained")
    sample: int = make_count_field(_SAMPLE)
    neighbours: IntList = make_field(
        "The `sample` indices of the k nearest neighbors outside the sample's group, nearest first."
    )
    leakage: float = make_fraction_field("The fraction of those neighbors that have another label.")


class ClassFits(RunTable):
    """One row per held-out class and trained component, with the samples that it was trained on."""

    __tablename__ = "class_fits"

    held_out: str = make_field(_HELD_OUT)
    learner: str = make_field("A scorer's name, `vae`, or `representation` for a custom one.")
    samples: int = make_count_field("The number of training samples.")
    samples_digest: str = make_sha256_field("The SHA-256 of the training samples' indices, joined by commas.")


class ClassScores(RunTable):
    """One row per held-out class, scorer and test sample, with the terms from which the score is computed."""

    __tablename__ = "class_scores"

    held_out: str = make_field(_HELD_OUT)
    scorer: str = make_field(_SCORER)
    sample: int = make_count_field(_SAMPLE)
    score: float = make_finite_field(descriptions.SCORE)
    basis: float = make_finite_field(
        "For `knn`, the distance to `nearest`. For `lof`, the mean reachability distance. For `iforest`, the relative "
        "path length. For a custom scorer, its score."
    )
    density: float = make_finite_field(
        "The mean local reachability density of the sample's neighbors.", null="unless the scorer is `lof`"
    )
    nearest: int = make_count_field(
        "The `sample` index of the nearest training sample.", null="unless the scorer is `knn` or `lof`"
    )


class ClassAurocs(RunTable):
    """One row per round of a class split. A round is one held-out class with one scorer."""

    __tablename__ = "class_aurocs"

    held_out: str = make_field(_HELD_OUT)
    scorer: str = make_field(_SCORER)
    auroc: float = make_fraction_field(
        "The AUROC of the held-out class against the other test samples. It is never flipped."
    )
    ci_low: float = make_fraction_field(descriptions.CI_LOW)
    ci_high: float = make_fraction_field(descriptions.CI_HIGH)


CLASS_SPLIT_TABLES = (ClassSamples, ClassLeakage, ClassFits, ClassScores, ClassAurocs, Metrics)
