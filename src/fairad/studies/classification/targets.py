"""The prediction targets: the label, the period, and the narrower label within each class."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fairad.studies.classification.grouping import GroupedRecords
from fairad.studies.classification.records import ClassificationRecord
from fairad_schemas.errors import InputError
from fairad_schemas.protocols import ClassificationProtocol

_MAX_LISTED_LABELS = 4


@dataclass(frozen=True)
class ClassificationTarget:
    name: str
    labels_by_index: Mapping[int, str | None]
    """For each modeled record to which the target applies. None means a year range that is not within one period."""
    classes: list[str]
    """The labels that have enough records to be predicted."""

    def count_labels(self, record_indices: Iterable[int]) -> Counter[str | None]:
        return Counter(self.labels_by_index.get(index) for index in record_indices)


def build_targets(
    grouped: GroupedRecords, protocol: ClassificationProtocol, notes: list[str]
) -> list[ClassificationTarget]:
    """Return the targets with at least two classes, `label` first. Report what is excluded in `notes`."""
    records = {index: grouped.records[index] for index in grouped.modeled_indices}
    label_target = _create_label_target(records, protocol)
    if blank_count := len(records) - len(label_target.labels_by_index):
        notes.append(f"{blank_count} modelled records have a blank label, and are left out of that target.")
    targets = [label_target]

    def add_target(name: str, labels_by_index: Mapping[int, str | None], min_size_setting: str) -> None:
        if not labels_by_index:
            return
        target = _create_target(name, labels_by_index, getattr(protocol, min_size_setting))
        if len(target.classes) > 1:
            targets.append(target)
        else:
            notes.append(f"{name} is not evaluable: fewer than two of its labels reach protocol.{min_size_setting}.")

    periods = {index: record.period_name for index, record in records.items() if record.year_range}
    if 0 < len(periods) < len(records):
        notes.append(f"{len(records) - len(periods)} modelled records have no date, and are left out of the period.")
    add_target("period", periods, "min_class")
    for class_name in label_target.classes:
        narrower_labels = {
            index: record.narrower
            for index, record in records.items()
            if record.narrower and record.label == class_name
        }
        add_target(f"narrower:{class_name}", narrower_labels, "min_narrower_class")
    return targets


def _create_label_target(
    records: dict[int, ClassificationRecord], protocol: ClassificationProtocol
) -> ClassificationTarget:
    labels = {index: record.label for index, record in records.items() if record.label}
    target = _create_target("label", labels, protocol.min_class)
    if len(target.classes) < 2:
        label_counts = Counter(labels.values()).most_common(_MAX_LISTED_LABELS)
        summary = ", ".join(f"{label} {count}" for label, count in label_counts) or "all are blank"
        raise InputError(
            f"Fewer than two labels have {protocol.min_class} records in the modelling subset ({summary}). "
            "Lower that with --set protocol.min_class=N."
        )
    return target


def _create_target(name: str, labels_by_index: Mapping[int, str | None], min_class_size: int) -> ClassificationTarget:
    label_counts = Counter(labels_by_index.values())
    classes = sorted(label for label, count in label_counts.items() if label and count >= min_class_size)
    return ClassificationTarget(name, labels_by_index, classes)
