"""Parsing of catalog dates, such as "ca. 1650" or "late 17th century", into year ranges, and their periods."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache

from fairad.studies.classification.date_grammar import YearRange, parse_date_tokens
from fairad.studies.classification.date_tokens import is_undated, tokenize_date, transliterate_date

_MAX_DATE_LENGTH = 200
_NUMERIC_YEARS_PATTERN = re.compile(r"(-?\d{1,4})(?:\.0+)?|(-\d{1,4}) ?(?:to|-|/) ?(-?\d{1,4})")
_YEAR_MONTH_PATTERN = re.compile(r"(\d{4})-(0\d|1[0-2])")


@dataclass(frozen=True)
class Period:
    """A bin of years. The fields are columns of the `periods` table."""

    position: int
    first_year: int
    last_year: int

    @property
    def name(self) -> str:
        return f"{self.first_year} to {self.last_year}"

    def has_overlap(self, year_range: YearRange) -> bool:
        return self.first_year <= year_range[1] and year_range[0] <= self.last_year

    def compute_midpoint_distance(self, year_range: YearRange) -> float:
        """Return the distance in years from the period's midpoint to `year_range`, or 0 if it is inside."""
        midpoint = (self.first_year + self.last_year + 1) / 2
        return max(year_range[0] - midpoint, midpoint - year_range[1], 0)


def find_period(year_range: YearRange | None, edges: tuple[int, ...] | None) -> Period | None:
    """Return the period that contains all of `year_range`, or None. If `edges` is None, periods are centuries."""
    if year_range is None:
        return None
    first_year, last_year = year_range
    if edges is None:
        century = first_year // 100
        period = Period(century, century * 100, century * 100 + 99)
    elif edges[0] <= first_year < edges[-1]:
        index = bisect_right(edges, first_year) - 1
        period = Period(index, edges[index], edges[index + 1] - 1)
    else:
        return None
    return period if last_year <= period.last_year else None


def parse_year_range(cells: list[str]) -> YearRange | None:
    """Parse one cell with a date, or two with the first and the last date. Return None if undated.

    Raises:
        ValueError: A date is invalid. The message is a predicate, whose subject is the table row.
    """
    ranges = [year_range for year_range in map(_parse_cell, cells) if year_range]
    if not ranges:
        return None
    first_year = ranges[0][0]
    last_year = ranges[-1][1]
    if len(ranges) == 2 and first_year > last_year:
        raise ValueError(f"has dates that run backwards, from {first_year} to {last_year}")
    return first_year, last_year


@lru_cache(maxsize=4096)  # catalogs repeat few date texts many times
def _parse_cell(cell: str) -> YearRange | None:
    if len(cell) > _MAX_DATE_LENGTH:
        raise ValueError(f"has a date of {len(cell):,} characters, which starts with '{cell[:40]}'")
    if is_undated(cell):
        return None
    text = transliterate_date(cell)
    if match := _NUMERIC_YEARS_PATTERN.fullmatch(text):
        years = [int(year) for year in match.groups() if year]
        return min(years), max(years)
    # Match `cell`, not `text`: 1890-05 is a month if it has a hyphen, and a range if it has an en dash.
    if match := _YEAR_MONTH_PATTERN.fullmatch(cell):
        year, month = map(int, match.groups())
        if month <= year % 100:
            return year, year
    try:
        return parse_date_tokens(tokenize_date(text))
    except ValueError as error:
        raise ValueError(f"has the date '{cell}', {error}") from error
