"""`+on_validation`: the labeled validation set is evaluated, and held-out training groups set the threshold."""

from dataclasses import replace

from fairad.data.splitters.base import SplitInput, SplitResult
from fairad.data.splitters.holdout import HoldoutSplitter


class ValidationSplitter:
    """The hold-out split, with the dataset's validation images in the partition `test`, which is the evaluated one."""

    required_checks = (*HoldoutSplitter.required_checks, "test_unopened")

    def split(self, data: SplitInput) -> SplitResult:
        samples = [
            replace(sample, split="test") if sample.split == "validation" else sample
            for sample in data.category.samples
            if sample.split != "test"
        ]
        protocol = data.protocol.model_copy(update={"on_validation": True})
        return HoldoutSplitter().split(
            replace(data, category=replace(data.category, samples=samples), protocol=protocol)
        )
