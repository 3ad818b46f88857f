"""The grammar of catalog dates: from canonical tokens to a year range. Every token must be consumed."""

import re
from dataclasses import dataclass
from itertools import pairwise

from fairad.studies.classification.date_tokens import SEPARATOR, SUBRANGES

YearRange = tuple[int, int]
"""The first and the last year, inclusive. Years BC are negative."""

CIRCA_MARGIN_YEARS = 5
OPEN_RANGE_YEARS = 20
"""The length assumed for an open range, such as "after 1650" or "before 1650"."""

_MAX_ROLLOVER_YEARS = 30
"""The maximum length of a range whose abbreviated end is in the next decade or century, such as 1898-02."""
_MAX_BACKWARD_YEARS = 100
"""How far a listed date may precede the previous one, as in "2007 (original 1993)"."""
_MAX_YEAR = 2100
_HIJRI_EPOCH_YEAR = 621.6
_HIJRI_YEAR_LENGTH = 0.9702  # in Gregorian years
_UNIT_YEARS = {"century": 100, "millennium": 1000}
_BOUND_BY_SUFFIX = {"later": "after", "after": "after", "earlier": "before", "before": "before"}

_UNSUPPORTED_FORMAT_MESSAGE = (
    "which is not in a supported format, such as 1650, ca. 1650, 1650-55, 1650s, late 17th century, 200 BC "
    "or 2024-03-01"
)
_SUBRANGE_REGEX = f"(?:{'|'.join(SUBRANGES)}) "
_SUBRANGES_REGEX = rf"{_SUBRANGE_REGEX}(?:(?:- |/ |or |and )+{_SUBRANGE_REGEX}|(?<=mid )late |(?<=early )mid )*"
_TERM_PATTERN = re.compile(
    rf"""
    (?:(?P<connector>-|/|or|and|,)[ ])?
    (?:(?P<bound>after|before)[ ])?
    (?:(?P<subranges>{_SUBRANGES_REGEX.replace(" ", "[ ]")})(?:-[ ])?)?
    (?:(?P<prefix_era>ad|ah|bc)[ ])?
    (?P<digits>\d+)(?P<suffix>th|s)?[ ]
    (?:(?P<unit>century|millennium)[ ])?
    (?:(?P<suffix_era>ad|ah|bc)[ ])?
    (?:,[ ](?P<suffix_subranges>{_SUBRANGES_REGEX.replace(" ", "[ ]")})$)?
    (?:(?:or|and|,)[ ](?P<suffix_bound>later|earlier|(?<=or[ ])(?:after|before))[ ](?=,|$))?
    """,
    re.VERBOSE,
)
"""Matches one term in a string of tokens, each followed by a space."""


@dataclass
class _DateTerm:
    """A number in a date text, with its qualifiers: a year, a decade, or an ordinal century or millennium."""

    connector: str
    """The token between this term and the previous one."""
    bound: str
    """`after` or `before` in front of the term, which also covers the terms connected to it."""
    suffix_bound: str
    """`after` or `before`, for "or later" or "or earlier"."""
    subranges: list[str]
    digits: str
    suffix: str
    """Empty for a year, `s` as in 1650s, or `th`."""
    unit: str
    era: str
    has_prefix_era: bool

    @property
    def is_connected(self) -> bool:
        """Whether this term continues the previous one as a range or an alternative."""
        return self.connector not in ("", SEPARATOR)

    @property
    def span(self) -> int:
        if self.unit:
            return _UNIT_YEARS[self.unit]
        if self.suffix == "s":
            number = int(self.digits)
            return 100 if number % 100 == 0 and number < 2000 else 10  # 1800s is a century, 2000s a decade
        return 1

    def is_valid(self) -> bool:
        """Return False for a number that may not be a date, such as 44562, 12, 1655s or a lone "3rd"."""
        if any(name.startswith("decade") for name in self.subranges) and self.span != 100:
            return False
        if self.unit or self.suffix == "th":
            return bool(self.unit) and self.suffix == "th" and len(self.digits) <= 2 and int(self.digits) > 0
        if self.suffix == "s" and not self.digits.endswith("0"):
            return False
        return (1 if self.era else 3) <= len(self.digits) <= (5 if self.era == "bc" else 4)

    def to_year_range(self) -> YearRange:
        span = self.span
        first_year = (int(self.digits) - 1) * span if self.unit else int(self.digits)
        if self.era == "bc":
            first_year = -(first_year + span) + (0 if self.unit else 1)
        elif self.era == "ah":
            first_year = round(_HIJRI_EPOCH_YEAR + _HIJRI_YEAR_LENGTH * first_year)
        if span == 1:
            return first_year, first_year
        start_fraction = min((SUBRANGES[name][0] for name in self.subranges), default=0)
        end_fraction = max((SUBRANGES[name][1] for name in self.subranges), default=1)
        return first_year + round(start_fraction * span), first_year + round(end_fraction * span) - 1


def parse_date_tokens(tokens: list[str]) -> YearRange:
    """Return the range from the earliest to the latest date in the result of `tokenize_date`.

    Raises:
        ValueError: The tokens do not follow the grammar, or a range runs backwards.
    """
    terms = _parse_terms([token for token in tokens if token != "circa"])
    _complete_terms(terms)
    if not terms or not all(term.is_valid() for term in terms):
        raise ValueError(_UNSUPPORTED_FORMAT_MESSAGE)
    terms = _drop_redundant_hijri_terms(terms)
    _validate_years(terms)
    first_year, last_year = _compute_year_range(terms)
    # A margin would extend a century beyond its period.
    margin = CIRCA_MARGIN_YEARS if "circa" in tokens and not any(term.unit for term in terms) else 0
    return first_year - margin, last_year + margin


def _parse_terms(tokens: list[str]) -> list[_DateTerm]:
    text = "".join(f"{token} " for token in tokens)
    # Remarks became separators, so "1800, reworked and exhibited 1847" has a run of them.
    text = re.sub(r"(?:and )?, (?:, |and )*", ", ", text)
    text = re.sub(r"(?:, )?(or|-|/) (?:, )?", r"\1 ", text).removeprefix(", ").removesuffix(", ")
    terms: list[_DateTerm] = []
    position = 0
    while position < len(text):
        match = _TERM_PATTERN.match(text, position)
        if not match:
            raise ValueError(_UNSUPPORTED_FORMAT_MESSAGE)
        groups = match.groupdict(default="")
        is_joined = bool(groups["connector"] or groups["bound"]) if terms else not groups["connector"]
        if not is_joined or (groups["prefix_era"] and groups["suffix_era"]):
            raise ValueError(_UNSUPPORTED_FORMAT_MESSAGE)
        subrange_tokens = (groups["subranges"] or groups["suffix_subranges"]).split()
        terms.append(
            _DateTerm(
                connector=groups["connector"],
                bound=groups["bound"],
                suffix_bound=_BOUND_BY_SUFFIX.get(groups["suffix_bound"], ""),
                subranges=[token for token in subrange_tokens if token in SUBRANGES],
                digits=groups["digits"],
                suffix=groups["suffix"],
                unit=groups["unit"],
                era=groups["prefix_era"] or groups["suffix_era"],
                has_prefix_era=bool(groups["prefix_era"]),
            )
        )
        position = match.end()
    return terms


def _complete_terms(terms: list[_DateTerm]) -> None:
    """Copy into each term the era, unit and leading digits that it shares with an adjacent one."""
    for previous_term, term in pairwise(terms):
        # "AH 1301-2" is one range, whereas "AH 1301/1883" is one year in two calendars.
        is_same_calendar = previous_term.era != "ah" or term.connector != "/" or len(term.digits) < 3
        if term.is_connected and previous_term.has_prefix_era and not term.era and is_same_calendar:
            term.era = previous_term.era
            term.has_prefix_era = True
    for term, next_term in reversed(list(pairwise(terms))):
        if next_term.is_connected and not term.era and not next_term.has_prefix_era:
            term.era = next_term.era
        is_bare_ordinal = not term.suffix and len(term.digits) <= 2 and next_term.is_connected  # "16-17th century"
        if next_term.unit and not term.unit and term.era == next_term.era and is_bare_ordinal:
            term.suffix = "th"
        if term.suffix == "th" and not term.unit:
            term.unit = next_term.unit
    for previous_term, term in pairwise(terms):
        if not term.is_connected:
            continue
        if previous_term.era == "bc" and not term.era:  # the end of "200 BC-150" may be in either era
            raise ValueError(_UNSUPPORTED_FORMAT_MESSAGE)
        if "bc" not in (term.era, previous_term.era) and "th" not in (term.suffix, previous_term.suffix):
            term.digits = _expand_abbreviated_year(term.digits, previous_term.digits)


def _expand_abbreviated_year(digits: str, previous_digits: str) -> str:
    """Return the full digits: 1655 for the end of 1650-55, and 1902 for the end of 1898-02."""
    if len(digits) >= min(len(previous_digits), 3):
        return digits
    previous_year = int(previous_digits)
    year = int(previous_digits[: -len(digits)] + digits)
    if year >= previous_year:
        return str(year)
    rollover_year = year + 10 ** len(digits)
    if rollover_year - previous_year > _MAX_ROLLOVER_YEARS:
        raise ValueError("which runs backwards")
    return str(rollover_year)


def _drop_redundant_hijri_terms(terms: list[_DateTerm]) -> list[_DateTerm]:
    """Prefer Gregorian years, since Hijri years are converted only approximately."""
    gregorian_terms = [term for term in terms if term.era != "ah"]
    if not gregorian_terms:
        return terms
    if terms[0].era == "ah":
        gregorian_terms[0].bound = gregorian_terms[0].bound or terms[0].bound
    return gregorian_terms


def _validate_years(terms: list[_DateTerm]) -> None:
    if any(term.to_year_range()[0] > _MAX_YEAR for term in terms):
        raise ValueError(f"which is after the year {_MAX_YEAR}")
    for previous_term, term in pairwise(terms):
        is_range_end = term.connector == "-" or (previous_term.bound, term.bound) == ("after", "before")
        backward_years = previous_term.to_year_range()[0] - term.to_year_range()[1]
        if backward_years > (0 if is_range_end else _MAX_BACKWARD_YEARS):
            raise ValueError("which runs backwards")


def _compute_year_range(terms: list[_DateTerm]) -> YearRange:
    """Return the range of all terms. It is open at an end only if the date at that end has a bound.

    So "after 1920" is extended, and "after 1920, before 1932" is not.
    """
    ranges = [term.to_year_range() for term in terms]
    first_year = min(year for year, _ in ranges)
    last_year = max(year for _, year in ranges)
    is_start_open = False
    is_end_open = False
    for (term_first_year, term_last_year), bounds in zip(ranges, _get_bounds_per_term(terms), strict=True):
        is_start_open |= "before" in bounds and term_first_year == first_year
        is_end_open |= "after" in bounds and term_last_year == last_year
    return first_year - OPEN_RANGE_YEARS * is_start_open, last_year + OPEN_RANGE_YEARS * is_end_open


def _get_bounds_per_term(terms: list[_DateTerm]) -> list[set[str]]:
    """Return the bounds of each term. Connected terms, as in "after 1743-49", share one set."""
    bounds_per_term: list[set[str]] = []
    for term in terms:
        is_shared = bool(bounds_per_term) and term.is_connected and not term.bound
        bounds = bounds_per_term[-1] if is_shared else set()
        bounds.update((term.bound, term.suffix_bound))
        bounds_per_term.append(bounds)
    return bounds_per_term
