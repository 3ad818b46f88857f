"""The grouped main split, the cross-collection splits, and the random split that demonstrates leakage."""

import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise, permutations

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from fairad.data.splitters.holdout import hold_out_groups
from fairad.studies.classification.grouping import GroupedRecords
from fairad.studies.classification.targets import ClassificationTarget
from fairad_schemas.errors import InputError
from fairad_schemas.protocols import ClassificationProtocol
from fairad_schemas.tables.classification import LEAKY_VARIANT, MAIN_VARIANT
from fairad_stats.rng import StableGenerator

_FOLD_SETTINGS_HINT = "--set protocol.train_folds, protocol.validation_folds and protocol.test_folds"
_MAX_LISTED_LINKS = 3


@dataclass(frozen=True)
class RecordSplit:
    name: str
    train_indices: list[int]
    validation_indices: list[int]
    test_indices: list[int]

    @property
    def indices_by_partition(self) -> dict[str, list[int]]:
        return {"train": self.train_indices, "validation": self.validation_indices, "test": self.test_indices}

    def count_labels(self, target: ClassificationTarget) -> dict[str, Counter[str | None]]:
        """Return the number of records with each label, by partition."""
        return {partition: target.count_labels(indices) for partition, indices in self.indices_by_partition.items()}

    def find_missing_classes(self, target: ClassificationTarget) -> list[str]:
        """Return the classes that are absent from at least one partition."""
        partition_counts = self.count_labels(target).values()
        return [name for name in target.classes if not all(counts[name] for counts in partition_counts)]


def validate_group_count(grouped: GroupedRecords, protocol: ClassificationProtocol) -> None:
    group_count = len(set(grouped.group_ids))
    fold_count = sum(_get_fold_counts(protocol))
    if group_count < fold_count:
        raise InputError(
            f"The records form {group_count} groups, too few for {fold_count} folds. "
            f"{_describe_largest_group(grouped)} Link by fewer columns, or use fewer folds with {_FOLD_SETTINGS_HINT}."
        )


def build_main_split(
    grouped: GroupedRecords, target: ClassificationTarget, protocol: ClassificationProtocol
) -> RecordSplit:
    """Split the modeled records by group, stratified by `target`."""
    validate_group_count(grouped, protocol)
    split = _split_by_group_folds(grouped, target, protocol)
    if missing_classes := split.find_missing_classes(target):
        class_name = missing_classes[0]
        group_ids = {grouped.group_ids[index] for index, label in target.labels_by_index.items() if label == class_name}
        raise InputError(
            f"The class '{class_name}' is in {len(group_ids)} groups, too few to cover training, validation and test. "
            f"{_describe_largest_group(grouped)} Use fewer folds with {_FOLD_SETTINGS_HINT}, "
            "or raise protocol.min_class."
        )
    return split


def build_random_split(
    grouped: GroupedRecords, target: ClassificationTarget, protocol: ClassificationProtocol
) -> RecordSplit:
    """Split the same records in the same proportions as the main split, but ignore their groups."""
    rng = StableGenerator(protocol.split_seed)
    indices = rng.permutation(grouped.modeled_indices).tolist()
    indices.sort(key=lambda index: _get_stratum(target, index))
    fold_counts = _get_fold_counts(protocol)
    partition_ids = range(len(fold_counts))
    assignments = np.resize(np.repeat(partition_ids, fold_counts), len(indices))
    partitions = [sorted(np.compress(assignments == partition_id, indices).tolist()) for partition_id in partition_ids]
    return RecordSplit(LEAKY_VARIANT, *partitions)


def build_collection_splits(
    grouped: GroupedRecords, target: ClassificationTarget, protocol: ClassificationProtocol, notes: list[str]
) -> list[RecordSplit]:
    """Return a split for each ordered pair of collections with enough records. Report the other pairs in `notes`."""
    indices_by_collection = defaultdict(list)
    for index in grouped.modeled_indices:
        indices_by_collection[grouped.records[index].collection].append(index)
    groups_by_collection = defaultdict(set)
    for row in grouped.build_record_rows():  # includes duplicates and capped records
        groups_by_collection[row["collection"]].add(row["group_id"])
    collections = sorted(name for name in indices_by_collection if name)

    def has_two_classes(collection: str, min_record_count: int) -> bool:
        counts = target.count_labels(indices_by_collection[collection])
        return sum(counts[class_name] >= min_record_count for class_name in target.classes) > 1

    splits = []
    testable_collections = [name for name in collections if has_two_classes(name, protocol.collection_min_test)]
    for train_collection, test_collection in permutations(testable_collections, 2):
        if not has_two_classes(train_collection, protocol.collection_min_train):
            continue
        train_indices, validation_indices = _split_validation(
            grouped, indices_by_collection[train_collection], protocol
        )
        test_indices = [
            index
            for index in indices_by_collection[test_collection]
            if grouped.group_ids[index] not in groups_by_collection[train_collection]
        ]
        split_name = f"collections:{train_collection} -> {test_collection}"
        split = RecordSplit(split_name, train_indices, validation_indices, test_indices)
        if len(filter_cross_collection_classes(split, target, protocol).classes) > 1:
            splits.append(split)

    pair_count = len(collections) * (len(collections) - 1)
    if len(splits) < pair_count or len(collections) == 1:
        if splits:
            summary = f"Only {len(splits)} of the {pair_count} pairs of the {len(collections)} collections are"
        else:
            summary = f"No pair of the {len(collections)} collections is"
        notes.append(
            f"{summary} evaluable: a pair needs two classes with {protocol.collection_min_train} "
            f"training and {protocol.collection_min_test} test records."
        )
    return splits


def filter_cross_collection_classes(
    split: RecordSplit, target: ClassificationTarget, protocol: ClassificationProtocol
) -> ClassificationTarget:
    """Return `target` with only the classes that have enough training and test records in `split`."""
    counts = split.count_labels(target)
    classes = [
        name
        for name in target.classes
        if counts["train"][name] >= protocol.collection_min_train
        and counts["test"][name] >= protocol.collection_min_test
    ]
    return replace(target, classes=classes)


def _get_fold_counts(protocol: ClassificationProtocol) -> tuple[int, int, int]:
    return protocol.train_folds, protocol.validation_folds, protocol.test_folds


def _get_stratum(target: ClassificationTarget, record_index: int) -> int:
    """Return the index of the record's class. Records without a class share one additional stratum."""
    label = target.labels_by_index.get(record_index)
    return target.classes.index(label) if label in target.classes else len(target.classes)


def _split_by_group_folds(
    grouped: GroupedRecords, target: ClassificationTarget, protocol: ClassificationProtocol
) -> RecordSplit:
    indices = grouped.modeled_indices
    group_ids = [grouped.group_ids[index] for index in indices]
    strata = [_get_stratum(target, index) for index in indices]
    fold_counts = _get_fold_counts(protocol)
    fold_count = sum(fold_counts)
    if max(Counter(strata).values()) < fold_count:
        raise InputError(f"No class has a record for each of {fold_count} folds. Use fewer with {_FOLD_SETTINGS_HINT}.")

    splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=protocol.split_seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # the caller checks for missing classes
        folds = [np.take(indices, fold).tolist() for _, fold in splitter.split(indices, strata, group_ids)]
    partitions = [
        sorted(index for fold in folds[start:stop] for index in fold)
        for start, stop in pairwise(np.cumsum([0, *fold_counts]))
    ]
    return RecordSplit(MAIN_VARIANT, *partitions)


def _split_validation(
    grouped: GroupedRecords, indices: list[int], protocol: ClassificationProtocol
) -> tuple[list[int], list[int]]:
    """Split `indices` by group into training and validation indices."""
    index_by_id = {grouped.records[index].record_id: index for index in indices}
    group_by_id = {record_id: grouped.group_ids[index] for record_id, index in index_by_id.items()}
    train_ids, validation_ids = hold_out_groups(
        list(index_by_id), group_by_id, protocol.collection_validation_fraction, protocol.split_seed
    )
    train_indices = sorted(index_by_id[record_id] for record_id in train_ids)
    validation_indices = sorted(index_by_id[record_id] for record_id in validation_ids)
    return train_indices, validation_indices


def _describe_largest_group(grouped: GroupedRecords) -> str:
    largest_group_id, size = Counter(grouped.group_ids).most_common(1)[0]
    member_ids = {
        record.record_id
        for record, group_id in zip(grouped.records, grouped.group_ids, strict=True)
        if group_id == largest_group_id
    }
    key_counts = Counter(key for record_id, key in grouped.links if record_id in member_ids)
    links = [
        f"{link_type} '{value}' ({count})" for (link_type, value), count in key_counts.most_common(_MAX_LISTED_LINKS)
    ]
    link_detail = f", linked by {', '.join(links)}" if links else ""
    return f"The largest group holds {size} of {len(grouped.group_ids)} records{link_detail}."
