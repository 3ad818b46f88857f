"""What was measured about a fit or a run besides its scores. It is stored as JSON, and is not part of any id."""

from pydantic import Field

from fairad_schemas.augmentation import AugmentationChoice
from fairad_schemas.errors import pluralize_count
from fairad_schemas.identity import FrozenRecord


class Machine(FrozenRecord):
    processor: str
    thread_count: int
    """The number of threads that the process may use."""
    device: str = "cpu"

    def __str__(self) -> str:
        processor = self.processor if self.device == "cpu" else f"{self.device} and {self.processor}"
        return f"{processor} with {pluralize_count(self.thread_count, 'thread')}"


class Latency(FrozenRecord):
    """The time from one decoded image to its score and anomaly map, including the resize, in a batch of one."""

    milliseconds: float = Field(ge=0, allow_inf_nan=False)
    machine: Machine

    def __str__(self) -> str:
        return f"{format_milliseconds(self.milliseconds)} per image on {self.machine}"


class Profile(FrozenRecord):
    """A run's profile has only `latency`."""

    latency: Latency | None = None
    onnx_latency: Latency | None = None
    """Measured only with `max_latency_ms`."""
    max_latency_ms: float | None = None
    """The value of `--max-latency` when the fit was created."""
    augmentation: AugmentationChoice | None = None
    fold_augmentations: tuple[AugmentationChoice | None, ...] = ()


def format_milliseconds(milliseconds: float) -> str:
    return f"{milliseconds:,.0f} ms" if milliseconds >= 100 else f"{milliseconds:.3g} ms"
