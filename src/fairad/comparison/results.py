"""The result of `fairad.compare`, for any study."""

from dataclasses import dataclass, field

import pyarrow as pa

from fairad.comparison.paper_table import PaperTable
from fairad_schemas.display import TabularResult
from fairad_schemas.errors import pluralize_count


@dataclass(frozen=True, repr=False)
class Comparison(TabularResult):
    """The result of `fairad.compare`. `to_pandas()` returns `leaderboard`.

    Attributes:
        metric: The metric that the models are ranked by.
        leaderboard: Each model's metric value and 95% interval. For class splits, one row per dataset,
            representation and scorer.
        differences: One row per pair of models: the paired difference, its interval, and its p-value before and
            after Holm's correction.
        exclusion_messages: The runs that were not compared, each with the reason.
        conclusions: The results as sentences.
        formatted_tables: `leaderboard` and `differences` for display.
        curve: Each model's metric value by the number of fit images, or None if no runs differ in that number.
        paper: One table per protocol, if `paper` or `show` was passed.
    """

    metric: str
    leaderboard: pa.Table
    differences: pa.Table
    exclusion_messages: list[str]
    conclusions: list[str]
    formatted_tables: tuple[pa.Table, pa.Table] = field(repr=False)
    curve: pa.Table | None = None
    paper: list[PaperTable] = field(default_factory=list)

    def get_formatted_tables(self) -> tuple[pa.Table, pa.Table]:
        """Return `leaderboard` and `differences` for display: rounded, with each interval next to its value."""
        return self.formatted_tables

    def _format_headline(self) -> str:
        counts = [pluralize_count(self.leaderboard.num_rows, "row"), pluralize_count(self.differences.num_rows, "pair")]
        if self.exclusion_messages:
            counts.append(pluralize_count(len(self.exclusion_messages), "exclusion"))
        return f"{self.metric}, {', '.join(counts)}"

    def _get_table(self) -> pa.Table:
        return self.leaderboard

    def _get_display_table(self) -> pa.Table:
        return self.formatted_tables[0]

    def _list_display_notes(self) -> list[str]:
        return [*self.conclusions, *self.exclusion_messages]
