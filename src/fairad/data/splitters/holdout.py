"""`fair-eval-v1`: a seeded hold-out of the normal training groups, with a predefined or sampled test set."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from fairad.data.manifest import Sample
from fairad.data.splitters.base import Split, SplitInput, SplitResult, list_group_members
from fairad_schemas.protocols import InspectionProtocol

_SPLIT_ORDER = {"train": 0, "validation": 1, "test": 2}


class HoldoutSplitter:
    required_checks = ("partition_counts",)

    def split(self, data: SplitInput) -> SplitResult:
        leaks = _find_leaks(data.category.samples, data.groups)
        samples = [sample for sample in data.category.samples if sample.path not in leaks]
        predefined_splits = {sample.split for sample in samples}
        has_validation = "validation" in predefined_splits
        group_sizes = Counter(data.groups[sample.path] for sample in samples if sample.split in (None, "train"))
        protocol = data.protocol.model_copy(
            update={
                "drawn_test": predefined_splits == {None},
                "supplied_validation": has_validation,
                "grouped": not has_validation and any(size > 1 for size in group_sizes.values()),
                "leaks_dropped": bool(leaks),
            }
        )
        return SplitResult(_assign_partitions(samples, data.groups, protocol), protocol, leaks)


def hold_out_groups(
    paths: Sequence[str], groups: Mapping[str, str], fraction: float, seed: int
) -> tuple[list[str], list[str]]:
    """Return the remaining and the held-out paths, holding out `fraction` of the groups.

    With one image per group, this equals scikit-learn's `train_test_split`.
    """
    members = list_group_members(paths, groups)
    if fraction * len(members) > len(members) - 1:
        return [], sorted(paths)
    held_out_count = math.ceil(fraction * len(members))
    shuffled = [members[index] for index in np.random.RandomState(seed).permutation(len(members))]
    return list(chain.from_iterable(shuffled[held_out_count:])), list(chain.from_iterable(shuffled[:held_out_count]))


def _assign_partitions(samples: Sequence[Sample], groups: Mapping[str, str], protocol: InspectionProtocol) -> Split:
    def list_paths(predefined_split: str) -> list[str]:
        return sorted(sample.path for sample in samples if sample.split == predefined_split)

    if protocol.drawn_test:
        anomalous_groups = {groups[sample.path] for sample in samples if sample.is_anomaly}
        normal_paths = [sample.path for sample in samples if groups[sample.path] not in anomalous_groups]
        train_paths, _ = hold_out_groups(normal_paths, groups, protocol.test_fraction, protocol.split_seed)
        test_paths = sorted({sample.path for sample in samples} - set(train_paths))
    else:
        train_paths = list_paths("train")
        test_paths = list_paths("test")
    if protocol.supplied_validation:
        return Split(train_paths, list_paths("validation"), test_paths)
    fit_paths, validation_paths = hold_out_groups(
        train_paths, groups, protocol.validation_fraction, protocol.split_seed
    )
    return Split(fit_paths, validation_paths, test_paths)


def _find_leaks(samples: Sequence[Sample], groups: Mapping[str, str]) -> dict[str, str]:
    """Map each image whose group also occurs in a later predefined split to a member of the group in that split."""
    split_ranks = {sample.path: _SPLIT_ORDER[sample.split] for sample in samples if sample.split}
    last_members = {groups[path]: path for path in sorted(split_ranks, key=lambda path: (split_ranks[path], path))}
    leaks = {}
    for path, rank in split_ranks.items():
        last_member = last_members[groups[path]]
        if rank < split_ranks[last_member]:
            leaks[path] = last_member
    return leaks
