import re
from itertools import chain

import pytest

from fairad.data.tables import read_rows
from fairad.studies.classification.dates import find_period, parse_year_range
from helpers import require_real_data

TEXTS_BY_YEAR_RANGE = {
    (1650, 1650): [
        "1650",
        "1650.0",
        "1650?",
        "dated 1650",
        "12 June 1650",
        "June 12, 1650",
        "1650-06-12",
        "12/06/1650",
        "6/1650",
        "Spring 1650",
        "June 28–July 3, 1650",
        "1650-06-12 10:30:00.5+05:30",
        "first published 1650",
        "1650 (dated in the second state)",
        "1650, posthumous cast",
        "n.d. [1650]",
        "©1650",
    ],
    (1645, 1655): ["ca. 1650", "c1650", "um 1650"],
    (1650, 1659): ["1650s", "1650's", "[165-]"],
    (1650, 1655): ["1650–55", "1650-1655", "1650/55", "1650 or 1655", "1650-03-01/1655-04-02", "1650–5"],
    (1600, 1699): ["17th century", "seventeenth century", "17th c.", "17. Jahrhundert", "1600s"],
    (1675, 1699): ["last quarter of the 17th century"],
    (1767, 1832): ["late 18th–early 19th century"],
    (1867, 1899): ["late 1800s"],
    (1898, 1902): ["1898–02"],
    (1898, 1898): ["1898-02"],
    (1650, 1670): ["after 1650", "not before 1650", "post-1650", "1650 or later", "no earlier than 1650"],
    (1630, 1650): ["before 1650", "not after 1650", "pre-1650", "by 1650", "1650 or before", "no later than 1650"],
    (1743, 1769): ["after 1743–49"],
    (1920, 1932): [
        "after 1920, before 1932",
        "before 1932, after 1920",
        "not before 1920, not after 1932",
        "between 1920 and 1932",
        "1920, cast before 1932",
        "1920, reworked and exhibited 1932",
        "1932 (original 1920)",
    ],
    (1926, 1939): ["1931–c.34"],
    (1600, 1609): ["first decade of the 17th century", "1st decade 17th c."],
    (1690, 1699): ["last decade of the 17th century"],
    (1600, 1649): ["first or second quarter of the 17th century", "17th century, first half"],
    (1667, 1749): ["late 17th–first half of the 18th century"],
    (1500, 1699): ["c. 16-17th century", "16th and 17th centuries"],
    (1615, 1868): ["Edo period (1615–1868)"],
    (1867, 1932): ["15th century style, made in the late 19th to early 20th century"],
    (-200, -200): ["200 BC", "200 B.C.E.", "-200", "200 v. Chr."],
    (-200, -101): ["2nd century BC", "200–101 B.C."],
    (-100, 100): ["100 BC–AD 100"],
    (1883, 1883): ["dated A.H. 1301/1883 CE", "1883 (AH 1301)"],
    None: ["", "n.d.", "undated", "Unknown", "?", "date not known", "Date: unknown", "not recorded", "no date"],
}


@pytest.mark.parametrize("year_range", TEXTS_BY_YEAR_RANGE)
def test_parse_year_range_reads_catalog_formats(year_range):
    texts = TEXTS_BY_YEAR_RANGE[year_range]
    assert {text: parse_year_range([text]) for text in texts} == dict.fromkeys(texts, year_range)


@pytest.mark.parametrize(
    "text",
    [
        *("1890-13-45", "ca. 1890-02-30", "1660-1650", "1962/04", "after 1932, before 1920", "1650, 300"),
        *("late", "Meiji 12", "44562", "4000 BP", "ca. 5000", "186?", "1655s", "3rd", "fifth quarter 17th century"),
        *("inv. 1203", "no. 1203", "1962.279", "1203a", "300 x 400", "edition 250", "acquired 1922", "not 1650"),
        *("1650 or", "1650-", "1650 1660", "1650 after", "200 BC-150", "first decade of 1650", "not dated 1650"),
    ],
)
def test_parse_year_range_rejects_invalid_dates(text):
    with pytest.raises(ValueError, match=re.escape(f"has the date '{text}', ")):
        parse_year_range([text])


@pytest.mark.parametrize("word", ["inv", "marble", "decor", "never"])
def test_parse_year_range_rejects_unknown_word_at_any_index(word):
    for text in chain.from_iterable(TEXTS_BY_YEAR_RANGE.values()):
        words = text.split()
        for index in range(len(words) + 1):
            with pytest.raises(ValueError, match="has the date"):
                parse_year_range([" ".join([*words[:index], word, *words[index:]])])


def test_parse_year_range_error_names_word_and_truncates_long_text():
    with pytest.raises(ValueError, match="'inv' is not understood"):
        parse_year_range(["inv. 1203"])
    with pytest.raises(ValueError, match=r"^has a date of 5,000 characters.{,80}$"):
        parse_year_range(["1650," * 1000])


@pytest.mark.real_data
def test_parse_year_range_overlaps_met_reference_years():
    rows = [row for row in read_rows(require_real_data("met_paintings.csv"), []) if row["date_text"]]
    overlap_count = 0
    for row in rows:
        first_year, last_year = parse_year_range([row["date_text"]])
        if first_year <= int(row["end_year"]) and int(row["begin_year"]) <= last_year:
            overlap_count += 1
    assert overlap_count >= len(rows) - 3


@pytest.mark.parametrize(
    ("cells", "edges", "expected_name"),
    [
        (["1650.0", ""], None, "1600 to 1699"),
        (["2024-03-01"], (2020, 2024, 2026), "2024 to 2025"),
        (["-30"], None, "-100 to -1"),
        (["1690", "1700"], None, None),
        (["1400"], (1500, 1600, 1700), None),
        ([""], None, None),
    ],
)
def test_find_period_requires_range_within_one_period(cells, edges, expected_name):
    period = find_period(parse_year_range(cells), edges)
    assert (period.name if period else None) == expected_name
