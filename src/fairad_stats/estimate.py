"""A metric value with its confidence interval and bootstrap replicates."""

from dataclasses import dataclass, field
from typing import Any

from fairad_schemas.arrays import Floats


@dataclass(frozen=True)
class Estimate:
    value: float | None
    interval: tuple[float, float] | None = None
    replicates: Floats | None = field(default=None, compare=False)
    reason: str | None = None
    """Why `value` is None."""

    def to_row(self) -> dict[str, Any]:
        lower, upper = self.interval or (None, None)
        return {"value": self.value, "ci_low": lower, "ci_high": upper}
