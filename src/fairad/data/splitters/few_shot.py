"""`+shots-K`: only K of the fit images are used. The validation and test partitions do not change."""

from dataclasses import dataclass, replace

from fairad.data.splitters.base import SplitInput, SplitResult, Splitter
from fairad_schemas.digests import compute_text_digest
from fairad_schemas.errors import InputError


def sort_in_draw_order(paths: list[str], seed: int) -> list[str]:
    """Ordering by hash makes a small sample a subset of a larger one, and SQL can recompute it."""
    return sorted(paths, key=lambda path: compute_text_digest(f"{seed}:{path}"))


@dataclass(frozen=True)
class FewShotSplitter:
    base_splitter: Splitter
    shot_count: int
    seed: int

    @property
    def required_checks(self) -> tuple[str, ...]:
        return (*self.base_splitter.required_checks, "shots_drawn")

    def split(self, data: SplitInput) -> SplitResult:
        result = self.base_splitter.split(data)
        if self.shot_count > len(result.split.fit):
            raise InputError(
                f"--shots={self.shot_count} exceeds the {len(result.split.fit)} fit images of {data.category.name}."
            )
        paths = sort_in_draw_order(result.split.fit, self.seed)
        return replace(
            result,
            split=replace(result.split, fit=paths[: self.shot_count], spare=paths[self.shot_count :]),
            protocol=result.protocol.model_copy(update={"shots": self.shot_count}),
        )
