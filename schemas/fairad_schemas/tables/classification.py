"""The tables of a classification run."""

from fairad_schemas.tables import descriptions
from fairad_schemas.tables.base import (
    FloatList,
    RunTable,
    StringList,
    make_count_field,
    make_enum_field,
    make_field,
    make_finite_field,
    make_fraction_field,
    make_sha256_field,
)

CLASSIFIER_NAMES = ("majority", "logistic", "svm", "vote", "ensemble")
MAIN_VARIANT = "main"
LEAKY_VARIANT = "random_split:leaky"

_CLASSIFIER = "The classifier: `majority`, `logistic` (the deployed one), `svm`, `vote` or `ensemble`."
_PREDICTED = "The predicted class."
_RECORD_ID = "The record's id: the value of its id column, or else its image's path."
_SPLIT = "The split: `main`, which ablations use too, `collections:A -> B` or `random_split:leaky`."
_TARGET = "What is predicted: `label`, `period`, or `narrower:PARENT` for the finer label within a class."
_VARIANT = (
    "`main`, `ablation:NAME` for another embedding, or another split: `collections:A -> B` or `random_split:leaky`."
)


class Records(RunTable):
    """One row per classification run and record of its dataset."""

    __tablename__ = "records"

    record_id: str = make_field(_RECORD_ID)
    image: str = make_field("The path of the record's image. Empty if the record has only an embedding.")
    content_sha256: str = make_sha256_field("The SHA-256 of the image file, or of the embedding if there is no image.")
    label: str = make_field("The record's label.", null="if it is blank")
    narrower: str = make_field("The finer label within `label`.", null="if there is none")
    collection: str = make_field("The collection that the record is from.", null="if it is unknown")
    first_year: int = make_field(
        "The earliest year of the record's date. A year BC is negative.", null="if it is undated"
    )
    last_year: int = make_field("The latest year of the record's date.", null="if it is undated")
    period: str = make_field(
        "The period that contains all of those years.", null="if there is none, or the record is undated"
    )
    group_id: str = make_field(
        "The id of the record's group, which has all records that are linked to it, directly or transitively."
    )
    status: str = make_enum_field(
        ("modelled", "capped", "duplicate"),
        "`modelled`; `capped` if it exceeds `protocol.group_cap`, and serves only retrieval; or `duplicate` if it is "
        "excluded as an exact copy.",
    )


class RecordLinks(RunTable):
    """One row per record and key that it shares with another record. A shared key puts both in one group."""

    __tablename__ = "record_links"

    record_id: str = make_field(_RECORD_ID)
    kind: str = make_field("The type of the link, such as `creator`.")
    key: str = make_field("The normalized value that the records share.")


class RecordSplits(RunTable):
    """One row per split and record in it."""

    __tablename__ = "record_splits"

    split: str = make_field(_SPLIT)
    record_id: str = make_field(_RECORD_ID)
    partition: str = make_enum_field(("train", "validation", "test"), "`train`, `validation` or `test`.")


class Periods(RunTable):
    """One row per period that contains a record. Periods are centuries, unless `protocol.period_edges` is set."""

    __tablename__ = "periods"

    period: str = make_field("The period's name, such as `1600 to 1699`.")
    position: int = make_field("The period's index in time, such as 16 for that century. Adjacent periods differ by 1.")
    first_year: int = make_field("The period's first year.")
    last_year: int = make_field("The period's last year, inclusive.")


class Classifiers(RunTable):
    """One row per trained classifier, with the hyperparameters that the validation partition selected."""

    __tablename__ = "classifiers"

    target: str = make_field(_TARGET)
    variant: str = make_field(_VARIANT)
    model: str = make_enum_field(CLASSIFIER_NAMES, _CLASSIFIER)
    split: str = make_field(_SPLIT)
    classes: StringList = make_field("The classes that the classifier predicts, in the order of its logits.")
    train_digest: str = make_sha256_field("The SHA-256 of the training records' ids, joined by newlines.")
    c: float = make_finite_field(
        "The inverse regularization strength C with the best validation macro-F1.",
        null="unless the model is `logistic` or `svm`",
    )
    temperature: float = make_finite_field(
        "The divisor of the logits that minimizes the validation log loss.", null="unless the model is `logistic`"
    )
    abstention_threshold: float = make_fraction_field(
        "The lowest confidence at which the validation accuracy reaches `protocol.target_accuracy`. The model "
        "abstains below it.",
        null="unless the model is `logistic`, and if it always abstains",
    )


class Tuning(RunTable):
    """One row per classifier, candidate value of C, and validation record."""

    __tablename__ = "tuning"

    target: str = make_field(_TARGET)
    variant: str = make_field(_VARIANT)
    model: str = make_enum_field(CLASSIFIER_NAMES, _CLASSIFIER)
    c: float = make_finite_field("The candidate inverse regularization strength C.")
    record_id: str = make_field(_RECORD_ID)
    predicted: str = make_field(_PREDICTED)


class Predictions(RunTable):
    """One row per classifier and validation or test record."""

    __tablename__ = "predictions"

    target: str = make_field(_TARGET)
    variant: str = make_field(_VARIANT)
    model: str = make_enum_field(CLASSIFIER_NAMES, _CLASSIFIER)
    partition: str = make_enum_field(("validation", "test"), "`validation` or `test`.")
    record_id: str = make_field(_RECORD_ID)
    standing: str = make_enum_field(
        ("supported", "unsupported", "spanning"),
        "`supported` if the true label is one of the classifier's classes, `spanning` if the record's years are not "
        "within one period, and otherwise `unsupported`.",
    )
    truth: str = make_field("The true label.", null="for a `spanning` record")
    predicted: str = make_field(_PREDICTED)
    confidence: float = make_fraction_field(
        "The predicted class's calibrated probability, its fraction of the vote, or the mean of both for `ensemble`.",
        null="for `majority` and `svm`",
    )
    logits: FloatList = make_field(
        "The logits before temperature scaling, in the order of `classifiers.classes`.",
        null="unless the model is `logistic`",
    )


class Retrievals(RunTable):
    """One row per test record of the main split and each of its ten nearest records in the training groups."""

    __tablename__ = "retrievals"

    record_id: str = make_field("The id of the test record.")
    rank: int = make_count_field("The neighbor's rank, from 1 for the nearest.")
    reference_id: str = make_field("The id of the neighbor.")
    similarity: float = make_finite_field("The cosine similarity of the two embeddings, from −1 to 1.")


class ClassificationMetrics(RunTable):
    """One row per target, variant, model and metric, measured on the test records."""

    __tablename__ = "classification_metrics"

    target: str = make_field(_TARGET)
    variant: str = make_field(_VARIANT)
    model: str = make_field("A classifier's name, or `retrieval` and its baseline `random_ranking`.")
    metric: str = make_field("The metric's name, such as `macro_f1`, `coverage` or `precision@5`.")
    value: float = make_finite_field(descriptions.VALUE, null="if it is undefined")
    ci_low: float = make_finite_field(
        descriptions.CI_LOW, null="except for `macro_f1`, `balanced_accuracy` and `accuracy`"
    )
    ci_high: float = make_finite_field(descriptions.CI_HIGH, null="if `ci_low` is")
    reason: str = make_field(descriptions.UNDEFINED_REASON, null="if it has a value")


class Notes(RunTable):
    """One row per message of a classification run."""

    __tablename__ = "notes"

    note: str = make_field("What was excluded or could not be evaluated, as a sentence.")


CLASSIFICATION_TABLES = (
    Records,
    RecordLinks,
    RecordSplits,
    Periods,
    Classifiers,
    Tuning,
    Predictions,
    Retrievals,
    ClassificationMetrics,
    Notes,
)
