"""`cross-fit-v1`: every image is a fit image, and belongs to one cross-validation fold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fairad.data.splitters.base import Split, SplitInput, SplitResult, list_group_members
from fairad_stats.rng import StableGenerator


@dataclass(frozen=True)
class GroupKFoldSplitter:
    fold_count: int
    required_checks = ()

    def split(self, data: SplitInput) -> SplitResult:
        paths = [sample.path for sample in data.category.samples]
        folds = assign_group_folds(paths, data.groups, self.fold_count, data.protocol.split_seed)
        return SplitResult(Split(fit=paths, validation=[], test=[], folds=folds), data.protocol)


def assign_group_folds(paths: Sequence[str], groups: Mapping[str, str], fold_count: int, seed: int) -> list[list[str]]:
    """Assign the groups in random order, each to the currently smallest fold. No fold is empty."""
    members = list_group_members(paths, groups)
    folds: list[list[str]] = [[] for _ in range(min(fold_count, len(members)))]
    for index in StableGenerator(seed).permutation(len(members)):
        min(folds, key=len).extend(members[index])
    return [sorted(fold) for fold in folds]


def select_fold_training_paths(
    paths: Sequence[str], held_out_paths: Sequence[str], groups: Mapping[str, str]
) -> list[str]:
    """Return the sorted paths that share no group with `held_out_paths`."""
    held_out_groups = {groups[path] for path in held_out_paths}
    return sorted(path for path in paths if groups[path] not in held_out_groups)
