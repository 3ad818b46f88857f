"""The split of `fairad update`: the original images are cross-fitted, and the added ones are only trained on."""

from dataclasses import dataclass

from fairad.data.splitters.base import Split, SplitInput, SplitResult
from fairad.data.splitters.group_kfold import assign_group_folds

ADDED_PATH_PREFIX = "(added)/"
"""Starts the path of each image that an update added. The SQL view `update_images` depends on it."""


@dataclass(frozen=True)
class UpdateSplitter:
    fold_count: int
    updated_run_id: str
    required_checks = ()

    def split(self, data: SplitInput) -> SplitResult:
        samples = data.category.samples
        anomalous_groups = {data.groups[sample.path] for sample in samples if sample.is_anomaly}
        fit_paths = [sample.path for sample in samples if data.groups[sample.path] not in anomalous_groups]
        original_paths = [path for path in fit_paths if not path.startswith(ADDED_PATH_PREFIX)]
        split = Split(
            fit=fit_paths,
            validation=[],
            test=[],
            folds=assign_group_folds(original_paths, data.groups, self.fold_count, data.protocol.split_seed),
            corrections=[path for path in fit_paths if path.startswith(ADDED_PATH_PREFIX)],
            withheld=[sample.path for sample in samples if data.groups[sample.path] in anomalous_groups],
        )
        return SplitResult(split, data.protocol, updated_run_id=self.updated_run_id)
