from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairad.data.tables import TableRow, read_rows
from fairad.leakage.groups import find_connected_components
from fairad.studies.classification.creators import resolve_creator_names
from fairad.studies.classification.grouping import limit_group_size
from fairad.studies.classification.links import find_links
from fairad_schemas.settings import ColumnSettings
from helpers import require_real_data

COLUMNS = ColumnSettings(
    creator="artist", role="role", accession="accession_number", title="title", collection="museum", link=("batch",)
)
RUBENS_CREDITS = [
    "Rubens, Peter Paul",
    "PETER  PAUL RUBENS.",
    "Peter Paul Rubens (Flemish, 1577–1640)",
    "Peter Paul Rubens, follower of",
    "Peter Paul Rubens, Flemish, 1577-1640",
    "Peter Paul Rubens, Siegen 1577–1640 Antwerp",
    "Rubens, Peter Paul, Sir, 1577-1640",
    "Sir Peter Paul Rubens",
    "Possibly by Peter Paul Rubens",
    "Anonymous follower of Peter Paul Rubens",
    "Peter Paul Rubens and Workshop",
    "Jan Brueghel and Peter Paul Rubens",
    "Snyders, Frans; Rubens, Peter Paul",
    "Frans Snyders, Peter Paul Rubens",
    "Pieter Pauwel Rubens",
    "P. P. Rubens",
    "Rubens",
    "Werkstatt Rubens",
    "Flemish Painter (possibly Peter Paul Rubens)",
    "Unknown (possibly Peter Paul Rubens)",
    "Unknown, school of Rubens",
    "Unknown Flemish, Antwerp, after Rubens",
    "Unknown artist and Rubens",
    "Unknown, Ravenna; Rubens",
    "Pieter Rubens and Son",
    "Pieter Rubens, publisher",
    "Rubens Family",
]


def has_shared_key(first_cells, second_cells, columns=COLUMNS):
    first_keys, second_keys = find_links([TableRow(2, first_cells), TableRow(3, second_cells)], columns).keys_per_row
    return bool(set(first_keys) & set(second_keys))


@pytest.mark.parametrize(
    ("first_credit", "second_credit"),
    [
        *(("Peter Paul Rubens", credit) for credit in RUBENS_CREDITS),
        ("P.S. Krøyer", "Kroyer, Peder Severin"),
        ("Albrecht Dürer", "Duerer, Albrecht"),
        ("Vincent van Gogh", "Gogh, Vincent van"),
        ("Benjamin West", "West, Benjamin"),
        ("Katsushika Hokusai", "Hokusai School"),
        ("Henri and Charles Beaubrun", "Henri Beaubrun"),
        ("Lucas Cranach the Elder", "Cranach the Younger, Lucas"),
        ("Master of 1416", "Workshop of the Master of 1416"),
        ("葛飾北斎", "葛飾北斎 (1760-1849)"),
        ("1234", "1234"),
        ("Harlow and Company", "Harlow & Co., New York"),
        ("Quimby Glass Company", "Quimby Glass Works"),
        ("Tindall & Brother", "Tindall Bros."),
        ("Oswin Pratt and Brother", "Pratt, Oswin"),
        ("West & Co.", "West and Company"),
        ("Mary Press", "Press, Mary"),
        ("Carl Rudolph Sohn", "Sohn, C. R."),
        ("Anonymous Master of Flora", "Master of Flora"),
    ],
)
def test_find_links_matches_name_variants(first_credit, second_credit):
    assert has_shared_key({"artist": first_credit}, {"artist": second_credit})


def test_resolve_creator_names_keeps_different_people_separate():
    names = ["Hand 1", "Hand 11", "Operator A", "Operator B", "Master of Flora", "Master of Delft", "Q215305", "Jan"]
    names += ["Jan Steen", "Jan Lievens", "Jan van Goyen", "Jan Both, Dutch, 1618-1652", "Nicolaes Maes, Dutch"]
    assert len(set().union(*resolve_creator_names(names).values())) == len(names)


def test_resolve_creator_names_ignores_generic_words_of_firms():
    credits = ["Harlow and Company", "Hobbs Company", "Quimby Glass Company", "Queens Glass Company"]
    credits += ["Tindall & Brother", "Oswin Pratt and Brother", "Verrill & Associates", "Lindqvist Associates"]
    credits += ["Abel Lock and Safe Company", "Ames Iron and Safe Company", "Acme Press", "Apex Press"]
    credits += ["Voigt & Sohn", "Walter und Sohn", "American Bank Note Company", "Continental Bank Note Company"]
    credits += ["John", "Gulich, John and Company", "Cage, John and Company", "John Marin", "John Butts"]
    credits += ["Dunn & Co., New York", "Dale & Co., New York", "Eck & Sons (New York)", "Erb & Sons (New York)"]
    credits += ["Smith Brothers", "Ann Smith", "Bob Smith", "Carl Smith", "Dora Smith"]
    names_by_credit = resolve_creator_names(credits)
    assert all(names_by_credit.values())
    assert max(Counter(name for names in names_by_credit.values() for name in names).values()) == 1


@pytest.mark.parametrize(
    "credit",
    [
        *("unknown Italian, Ravenna", "unknown Byzantine, Ravenna", "Artist not known, Ravenna", "Anonym, Nürnberg"),
        *("Unknown (New York)", "Unknown (Italy; Ravenna)", "Unknown, Rome or Ravenna", "Unknown Ravenna workshop"),
        *("Unknown, possibly Ravenna", "Unknown, Ravenna, after 1500", "Anonymous, London"),
    ],
)
def test_resolve_creator_names_ignores_places_after_unknown(credit):
    credits = [credit, "Marco da Ravenna", "Jack London", "New York Glass Company"]
    assert resolve_creator_names(credits)[credit] == set()


@pytest.mark.parametrize(
    "credit",
    [
        *("", "?", "Unknown artist", "Anonymous (Flemish)", "Anonyme", "Anoniem", "Unbekannt", "Unbekannter Meister"),
        *("Italian School", "École française", "Dutch, 17th century", "Italian (Sienese) Painter, about 1400", "不詳"),
    ],
)
def test_find_links_ignores_anonymous_creators(credit):
    cells = {"artist": credit, "batch": "Unknown"}
    assert not has_shared_key(cells, cells)


@pytest.mark.parametrize(
    ("role", "is_linking_role"),
    [("Maker", True), ("Artist, Painter", True), ("Poet and painter", True), ("", True)]
    + [(role, False) for role in ("Calligrapher", "patron", "Author; Poet", "Former Attribution")],
)
def test_find_links_filters_by_role_unless_column_is_explicit(role, is_linking_role):
    cells = {"artist": "Shah Tahmasp|Anonymous", "role": f"{role}|Artist"}
    assert has_shared_key(cells, cells) == is_linking_role
    notes = " ".join(find_links([TableRow(2, cells)], COLUMNS).notes)
    assert (f"{role} (1)" in notes) != is_linking_role
    explicit_columns = COLUMNS.model_copy(update={"link": ("artist",), "linking_roles": ("artist",)})
    assert has_shared_key(cells, cells, explicit_columns)


@pytest.mark.parametrize(
    ("first_number", "second_number", "cells", "is_same_lot"),
    [
        ("1962.279.14a", "1962.279.2", {}, True),
        ("1962.279.14", "1962.279.2", {"title": "The Feast, Folio 12 from a Khamsa", "artist": "Basawan"}, True),
        ("1962.279.14", "1962.279.2", {"title": "The Empress, Attended by a Page", "artist": "Basawan"}, False),
        ("1962.279a", "1962.279b", {"artist": "Basawan"}, True),
        ("1962.279a–c", "1962.279", {}, True),
        ("1962.279", "1962.27", {}, False),
        ("M.71.1.5", "M.71.1.6", {}, True),
        ("M.71.1.5", "M.71.200.3", {}, False),
    ],
)
def test_find_links_groups_by_accession_lot(first_number, second_number, cells, is_same_lot):
    first_cells = cells | {"accession_number": first_number}
    second_cells = cells | {"accession_number": second_number}
    if "artist" in cells:  # use another artist, so that only the lot can link the records
        second_cells["artist"] = "Daswanth"
    assert has_shared_key(first_cells, second_cells) == is_same_lot


def test_find_links_compares_other_columns_as_normalized_text():
    assert not has_shared_key({"batch": "1.10"}, {"batch": "1.1"})
    assert has_shared_key({"batch": "Lot A"}, {"batch": "7; lot  a"})


def test_find_links_resolves_names_in_person_columns():
    columns = COLUMNS.model_copy(update={"link": ("painter",)})
    assert has_shared_key({"painter": "Steen, Jan"}, {"painter": "Jan Steen"}, columns)


def compute_group_ids(rows):
    record_ids = [str(row.number) for row in rows]
    keys_per_row = find_links(rows, COLUMNS).keys_per_row
    links = [(record_id, key) for record_id, keys in zip(record_ids, keys_per_row, strict=True) for key in keys]
    return find_connected_components(record_ids, links)


@pytest.mark.real_data
def test_met_catalog_has_no_large_groups():
    rows = read_rows(require_real_data("met_paintings.csv"), [])
    group_ids = compute_group_ids(rows)
    assert max(Counter(group_ids).values()) < 0.02 * len(rows)
    anonymous_group_ids = {
        group_id for row, group_id in zip(rows, group_ids, strict=True) if row["artist"] == "French Painter"
    }
    assert len(anonymous_group_ids) > 8


@pytest.mark.real_data
def test_inverted_names_and_unlisted_role_keep_one_group_per_artist():
    rows = [row for row in read_rows(require_real_data("paintings/records.csv"), []) if "Unknown" not in row["artist"]]

    def invert_name_in_odd_rows(row):
        given_names, _, surname = row["artist"].rpartition(" ")
        artist = f"{surname}, {given_names}" if row.number % 2 else row["artist"]
        return TableRow(row.number, {"artist": artist, "role": "Maker"})

    group_ids = compute_group_ids([invert_name_in_odd_rows(row) for row in rows])
    artists = {row["artist"] for row in rows}
    assert len({(row["artist"], group_id) for row, group_id in zip(rows, group_ids, strict=True)}) == len(artists)
    assert len(set(group_ids)) > 0.95 * len(artists)


@given(st.dictionaries(st.text(min_size=1), st.sampled_from("abc"), min_size=1), st.integers(1, 5), st.randoms())
def test_limit_group_size_is_independent_of_row_order(group_by_id, max_size, random):
    def select_ids(record_ids):
        group_ids = [group_by_id[record_id] for record_id in record_ids]
        return {record_ids[index] for index in limit_group_size(record_ids, group_ids, max_size, seed=42)}

    selected_ids = select_ids(list(group_by_id))
    assert select_ids(random.sample(list(group_by_id), len(group_by_id))) == selected_ids
    expected_sizes = {group_id: min(size, max_size) for group_id, size in Counter(group_by_id.values()).items()}
    assert Counter(group_by_id[record_id] for record_id in selected_ids) == expected_sizes
