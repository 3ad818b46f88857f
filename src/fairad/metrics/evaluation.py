"""The result of `fairad.evaluate`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fairad_schemas.arrays import Floats
from fairad_schemas.display import TabularResult
from fairad_schemas.errors import InputError, format_suggestion
from fairad_schemas.protocols import InspectionProtocol
from fairad_stats.estimate import Estimate
from fairad_stats.inspection import EvaluationSet

if TYPE_CHECKING:
    import pyarrow as pa

_HEADLINE_METRICS = ("image_auroc", "pixel_auroc", "pixel_aupro")


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation(TabularResult):
    """The result of `fairad.evaluate`. `result["image_auroc"]` is a metric's value, and `to_pandas()` lists all.

    Attributes:
        metrics: By name, each metric's `value` and 95% `interval`, or the `reason` why it has no value.
        threshold: The score above which an image is flagged, or None.
        resolution: The size at which the pixel metrics were computed, such as `256×256`, or None without them.
        per_image_aupimo: Each image's AUPIMO, which is NaN for an image without a defect, or None without AUPIMO.
        protocol: The settings of the evaluation.
        test_set: The labels and groups, which `compare` requires to be equal.
        mask_digests: A digest of each mask, for the same purpose.
    """

    metrics: dict[str, Estimate]
    threshold: float | None
    resolution: str | None
    per_image_aupimo: Floats | None
    protocol: InspectionProtocol
    test_set: EvaluationSet
    mask_digests: tuple[bytes, ...]

    def __getitem__(self, metric: str) -> float:
        """Return the value of `metric`. Raise `InputError` with the reason if it has none."""
        if metric not in self.metrics:
            raise InputError(f"There is no metric {metric!r}. {format_suggestion(str(metric), self.metrics)}")
        estimate = self.metrics[metric]
        if estimate.value is None:
            raise InputError(f"{metric} has no value: {estimate.reason}")
        return estimate.value

    def __contains__(self, metric: str) -> bool:
        return metric in self.to_dict()

    def to_dict(self) -> dict[str, float]:
        """Return the value of each metric that has one, for example for an experiment tracker."""
        return {name: estimate.value for name, estimate in self.metrics.items() if estimate.value is not None}

    def _format_headline(self) -> str:
        size = f" at {self.resolution}" if self.resolution else ""
        values = [f"{name} {self[name]:.3f}" for name in _HEADLINE_METRICS if name in self]
        return ", ".join([f"{len(self.test_set.is_anomaly):,} images{size}", *values])

    def _get_table(self) -> pa.Table:
        import pyarrow as pa  # `evaluate` does not need it

        return pa.Table.from_pylist([{"metric": name, **self.metrics[name].to_row()} for name in self.to_dict()])
