"""`+stress-CONDITION_LEVEL`: a stored model is tested again on the corrupted test images of one of its runs."""

from dataclasses import dataclass

from fairad.data.corruptions import Corruption
from fairad.data.splitters.base import Split, SplitInput, SplitResult


@dataclass(frozen=True)
class StressSplitter:
    corruption: Corruption
    required_checks = ("stress_follows",)

    def split(self, data: SplitInput) -> SplitResult:
        paths = [sample.path for sample in data.category.samples]
        protocol = data.protocol.model_copy(update={"frozen": True, "stress": str(self.corruption)})
        return SplitResult(Split(fit=[], validation=[], test=paths), protocol)
