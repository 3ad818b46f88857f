"""The stages of protocol classification-v1: build the targets and splits, then fit and evaluate the classifiers."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from fairad.data import images
from fairad.data.previews import PREVIEW_MAX_SIZE, write_previews
from fairad.runtime.threads import map_in_threads
from fairad.studies.classification import partitions
from fairad.studies.classification.checkpoint import ClassifierCheckpoint
from fairad.studies.classification.deployed_model import DEPLOYED_MODEL_NAME
from fairad.studies.classification.grouping import GroupedRecords
from fairad.studies.classification.misclassifications import find_confident_misclassifications
from fairad.studies.classification.partitions import RecordSplit
from fairad.studies.classification.retrieval import build_retrieval_index, evaluate_retrieval
from fairad.studies.classification.targets import ClassificationTarget, build_targets
from fairad.studies.classification.trial import ClassificationTrial, ResultRow, TrialSpec
from fairad_schemas.arrays import Floats
from fairad_schemas.protocols import ClassificationProtocol
from fairad_schemas.tables import classification as tables
from fairad_schemas.tables.classification import CLASSIFIER_NAMES, LEAKY_VARIANT, MAIN_VARIANT
from fairad_warehouse.staging import RunTransaction

_MIN_TEST_GROUP_COUNT = 10
_CROSS_COLLECTION_MODEL_NAMES = tuple(name for name in CLASSIFIER_NAMES if name != "svm")


@dataclass(frozen=True)
class ClassificationDesign:
    grouped_records: GroupedRecords
    protocol: ClassificationProtocol
    targets: list[ClassificationTarget]
    main_split: RecordSplit
    other_splits: list[RecordSplit]
    notes: list[str]

    def build_link_rows(self) -> list[dict[str, str]]:
        return [
            {"record_id": record_id, "kind": link_type, "key": value}
            for record_id, (link_type, value) in self.grouped_records.links
        ]

    def build_split_rows(self) -> list[dict[str, str]]:
        rows = [
            {"split": split.name, "record_id": self.grouped_records.records[index].record_id, "partition": partition}
            for split in (self.main_split, *self.other_splits)
            for partition, indices in split.indices_by_partition.items()
            for index in indices
        ]
        return sorted(rows, key=lambda row: (row["split"], row["record_id"]))


def build_classification_design(
    grouped: GroupedRecords, protocol: ClassificationProtocol, input_notes: list[str]
) -> ClassificationDesign:
    notes = list(input_notes)
    if grouped.duplicates:
        notes.append(f"{len(grouped.duplicates)} exact duplicates were removed.")
    label_target, *secondary_targets = build_targets(grouped, protocol, notes)
    main_split = partitions.build_main_split(grouped, label_target, protocol)
    test_group_ids = {
        grouped.group_ids[index]
        for index in main_split.test_indices
        if label_target.labels_by_index.get(index) in label_target.classes
    }
    if len(test_group_ids) < _MIN_TEST_GROUP_COUNT:
        notes.append(f"Only {len(test_group_ids)} groups are tested on the label, so its figures say little.")

    targets = [label_target]
    for target in secondary_targets:
        missing_classes = main_split.find_missing_classes(target)
        notes += [
            f"In {target.name}, '{name}' has too few groups to reach every partition, so it is unsupported; "
            "fewer protocol.train_folds would help."
            for name in missing_classes
        ]
        supported_classes = [name for name in target.classes if name not in missing_classes]
        if len(supported_classes) > 1:
            targets.append(replace(target, classes=supported_classes))

    other_splits = partitions.build_collection_splits(grouped, label_target, protocol, notes)
    other_splits.append(partitions.build_random_split(grouped, label_target, protocol))
    return ClassificationDesign(grouped, protocol, targets, main_split, other_splits, notes)


def write_design_tables(transaction: RunTransaction, design: ClassificationDesign) -> None:
    grouped = design.grouped_records
    periods = sorted({record.period for record in grouped.records if record.period}, key=lambda period: period.position)
    transaction.write_table(tables.Records, grouped.build_record_rows())
    transaction.write_table(tables.RecordLinks, design.build_link_rows())
    transaction.write_table(tables.Periods, [{"period": period.name, **asdict(period)} for period in periods])
    transaction.write_table(tables.RecordSplits, design.build_split_rows())


def evaluate_classifiers(
    transaction: RunTransaction, design: ClassificationDesign, embeddings_by_variant: dict[str, Floats]
) -> None:
    """Run all trials and the retrieval, and write their tables, the checkpoint and the previews."""
    grouped = design.grouped_records
    main_embeddings = embeddings_by_variant[MAIN_VARIANT]
    notes = list(design.notes)
    specs = list(_iter_trial_specs(design, list(embeddings_by_variant), notes))

    def run_trial(spec: TrialSpec) -> ClassificationTrial:
        embeddings = embeddings_by_variant.get(spec.variant, main_embeddings)
        return ClassificationTrial(spec, grouped, embeddings, design.protocol)

    # The matrices are too small to benefit from BLAS threads, so parallelize over trials instead.
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # scikit-learn suspects a regression target
        trials = map_in_threads(run_trial, specs, "Fitting classifiers")

    retrieval_index = build_retrieval_index(grouped, design.main_split, main_embeddings)
    heads = {target: head for trial in trials for target, head in trial.get_checkpoint_heads().items()}
    ClassifierCheckpoint(heads, retrieval_index).save(transaction.directory)

    retrieval_rows, retrieval_metric_rows = evaluate_retrieval(
        grouped, design.main_split, retrieval_index, main_embeddings, design.protocol
    )
    prediction_rows = [row for trial in trials for row in trial.iter_prediction_rows()]
    trial_metric_rows = [row for trial in trials for row in trial.iter_metric_rows()]
    transaction.write_table(tables.Classifiers, [row for trial in trials for row in trial.iter_classifier_rows()])
    transaction.write_table(tables.Tuning, [row for trial in trials for row in trial.iter_tuning_rows()])
    transaction.write_table(tables.Predictions, prediction_rows)
    transaction.write_table(tables.Retrievals, retrieval_rows)
    transaction.write_table(tables.ClassificationMetrics, trial_metric_rows + retrieval_metric_rows)
    transaction.write_table(tables.Notes, [{"note": note} for note in notes])
    misclassifications = find_confident_misclassifications(prediction_rows, retrieval_rows)
    _write_misclassification_previews(transaction.directory, grouped, misclassifications)


def _iter_trial_specs(design: ClassificationDesign, variants: Sequence[str], notes: list[str]) -> Iterator[TrialSpec]:
    """Yield the trials of each target, and report in `notes` the splits on which it cannot be evaluated."""
    for target in design.targets:
        for variant in variants:
            yield TrialSpec(target, design.main_split, variant, CLASSIFIER_NAMES)
        for split in design.other_splits:
            if spec := _create_secondary_trial_spec(target, split, design.protocol):
                yield spec
            else:
                notes.append(
                    f"{target.name} is not evaluable under {split.name}: its classes have too few records there."
                )


def _create_secondary_trial_spec(
    target: ClassificationTarget, split: RecordSplit, protocol: ClassificationProtocol
) -> TrialSpec | None:
    """Return the trial on the random split or a cross-collection split, or None if it has too few records."""
    if split.name == LEAKY_VARIANT:
        if split.find_missing_classes(target):
            return None
        return TrialSpec(target, split, split.name, (DEPLOYED_MODEL_NAME,))
    target = partitions.filter_cross_collection_classes(split, target, protocol)
    validation_counts = target.count_labels(split.validation_indices)
    if len(target.classes) < 2 or not any(validation_counts[name] for name in target.classes):
        return None
    return TrialSpec(target, split, split.name, _CROSS_COLLECTION_MODEL_NAMES)


def _write_misclassification_previews(
    directory: Path, grouped: GroupedRecords, misclassifications: list[ResultRow]
) -> None:
    record_ids = {record_id for row in misclassifications for record_id in (row["record_id"], *row["nearest"])}
    previews = (
        (record.record_id, images.encode_jpeg(images.create_preview(record.read_image(), PREVIEW_MAX_SIZE)))
        for record in grouped.records
        if record.record_id in record_ids and record.image_file
    )
    write_previews(directory, previews)
