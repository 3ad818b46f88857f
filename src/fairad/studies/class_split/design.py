"""The train/test split of a class-split study, and its validation."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from fairad.data.classification_dataset import ClassificationDataset
from fairad.leakage.groups import merge_groups
from fairad_schemas.arrays import Array, Ints
from fairad_schemas.digests import compute_rows_digest
from fairad_schemas.errors import InputError, ValidationIssue, raise_if_errors
from fairad_schemas.protocols import ClassSplitProtocol
from fairad_schemas.tables.class_split import BUILTIN_SCORERS
from fairad_stats.rng import StableGenerator

_MAX_SCORE_COUNT = 50_000_000


@dataclass(frozen=True)
class ClassSplitDesign:
    dataset: ClassificationDataset
    protocol: ClassSplitProtocol
    class_names: list[str]
    sample_indices: Ints
    """The dataset rows in use. `class_ids`, `group_ids` and the other indices refer to this subset."""
    class_ids: Ints
    group_names: list[str]
    """One for each dataset row. Identical samples are in one group, even if the user defined no groups."""
    train_indices: Ints
    test_indices: Ints

    @property
    def leakage_indices(self) -> Ints:
        """The samples on which L_k is computed: the dataset's test split if it has one, otherwise all."""
        return np.arange(len(self.sample_indices)) if self.protocol.drawn_test else self.test_indices

    @cached_property
    def group_ids(self) -> Ints:
        return np.unique(self.group_names, return_inverse=True)[1][self.sample_indices]

    @cached_property
    def dataset_version(self) -> str:
        return compute_rows_digest(zip(self.dataset.labels, self.dataset.splits, self.dataset.hashes, strict=True))

    @cached_property
    def split_digest(self) -> str:
        partitions = self.build_sample_table()["partition"].to_pylist()
        return compute_rows_digest(zip(self.dataset.paths, partitions, self.group_names, strict=True))

    def get_normal_train_indices(self, held_out_class: int) -> Ints:
        return exclude_class(self.train_indices, self.class_ids, held_out_class)

    def build_sample_table(self) -> pa.Table:
        dataset = self.dataset
        partitions = np.full(len(dataset.paths), "unused")
        partitions[self.sample_indices[self.train_indices]] = "train"
        partitions[self.sample_indices[self.test_indices]] = "test"
        return pa.table(
            {
                "sample": np.arange(len(partitions)),
                "path": dataset.paths,
                "label": dataset.labels,
                "given_split": dataset.splits,
                "content_sha256": dataset.hashes,
                "partition": partitions,
                "group_id": self.group_names,
            }
        )


def exclude_class(indices: Ints, class_ids: Ints, excluded_class: int) -> Ints:
    """Return the `indices` whose entry in `class_ids` is not `excluded_class`."""
    return np.compress(class_ids[indices] != excluded_class, indices)


def build_class_split_design(dataset: ClassificationDataset, protocol: ClassSplitProtocol) -> ClassSplitDesign:
    """Subsample the dataset if the protocol says so, and sample a test set if the dataset has none."""
    class_names, class_ids = np.unique(dataset.labels, return_inverse=True)
    if len(class_names) < 2:
        raise InputError(f"{dataset.name} has only the class '{class_names[0]}'; holding out a class needs at least 2.")
    group_names = _get_group_names(dataset)
    group_ids = np.unique(group_names, return_inverse=True)[1]
    is_test = np.array([split == "test" for split in dataset.splits])
    rng = StableGenerator(protocol.split_seed)

    sample_indices: Ints = np.arange(len(class_ids))
    if protocol.subsample and protocol.subsample < len(sample_indices):
        strata = 2 * class_ids + is_test
        sample_indices = _sample_stratified(strata, protocol.subsample / len(sample_indices), rng)
    class_ids = class_ids[sample_indices]
    group_ids = group_ids[sample_indices]
    is_test = is_test[sample_indices]

    is_test_sampled = dataset.splits[0] is None
    if is_test_sampled:  # sample whole groups, so that no test sample has a member of its group in the training set
        first_members = np.sort(np.unique(group_ids, return_index=True)[1])
        test_members = first_members[_sample_stratified(class_ids[first_members], protocol.test_fraction, rng)]
        is_test = np.isin(group_ids, group_ids[test_members])

    design = ClassSplitDesign(
        dataset=dataset,
        protocol=protocol.model_copy(update={"drawn_test": is_test_sampled, "grouped": bool(dataset.groups)}),
        class_names=class_names.tolist(),
        sample_indices=sample_indices,
        class_ids=class_ids,
        group_names=group_names,
        train_indices=np.flatnonzero(~is_test),
        test_indices=np.flatnonzero(is_test),
    )
    size_errors = [*_validate_leakage_size(design), *_validate_sweep_size(design)]
    raise_if_errors(dataset.name, [*_validate_disjoint_groups(design), *size_errors])
    return design


def _get_group_names(dataset: ClassificationDataset) -> list[str]:
    if not dataset.groups:
        return dataset.hashes
    # Members are keyed by content hash, which also merges the groups of identical samples.
    return merge_groups(dataset.hashes, [(dataset.hashes[index], name) for index, name in dataset.groups])


def _sample_stratified(strata: Array, fraction: float, rng: StableGenerator) -> Ints:
    """Return the sorted indices of a random `fraction` of each stratum, and at least one from each."""
    selected_indices = []
    for stratum in np.unique(strata):
        indices = np.flatnonzero(strata == stratum)
        sample_count = max(round(fraction * len(indices)), 1)
        selected_indices.append(rng.permutation(indices)[:sample_count])
    return np.sort(np.concatenate(selected_indices))


def _validate_disjoint_groups(design: ClassSplitDesign) -> Iterator[ValidationIssue]:
    """Report groups that are in both partitions.

    A group of identical samples is only a warning of the gate, since public benchmarks contain some.
    """
    shared_group_ids = set(design.group_ids[design.train_indices]) & set(design.group_ids[design.test_indices])
    hashes_by_group = defaultdict(set)
    for index, group_id in zip(design.sample_indices, design.group_ids, strict=True):
        if group_id in shared_group_ids:
            hashes_by_group[design.group_names[index]].add(design.dataset.hashes[index])
    hint = "Move each group to one partition, or remove the split to have one sampled by group."
    for name, hashes in sorted(hashes_by_group.items()):
        if len(hashes) > 1:
            yield ValidationIssue(f"The group '{name}'", "has both training and test samples", hint)


def _validate_leakage_size(design: ClassSplitDesign) -> Iterator[str]:
    k = design.protocol.k
    sample_count = len(design.leakage_indices)
    max_group_size = int(np.bincount(design.group_ids[design.leakage_indices]).max(initial=1))
    if sample_count - max_group_size < k:
        group_detail = f", of which one group has {max_group_size}" if max_group_size > 1 else ""
        yield f"L_{k} needs more than {sample_count} samples{group_detail}; lower k with --set protocol.k"


def _validate_sweep_size(design: ClassSplitDesign) -> Iterator[str]:
    protocol = design.protocol
    if protocol.leakage_only:
        return
    required_count = max(protocol.k, protocol.lof_neighbours) + 1
    for class_id, class_name in enumerate(design.class_names):
        if class_id not in design.class_ids[design.test_indices]:
            yield f"the class '{class_name}' has no test sample, so it has no AUROC"
        train_count = len(design.get_normal_train_indices(class_id))
        if train_count < required_count:
            yield (
                f"without '{class_name}' there are {train_count} training samples, and {required_count} are needed; "
                "lower that with --set protocol.k and protocol.lof_neighbours"
            )
    if len(design.class_names) * len(design.test_indices) * len(BUILTIN_SCORERS) > _MAX_SCORE_COUNT:
        yield f"the sweep would store over {_MAX_SCORE_COUNT:,} scores; use fewer with --set protocol.subsample=N"
