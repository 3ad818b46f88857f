"""Reading tables in the formats that spreadsheets export, and matching their rows to images."""

from pathlib import Path, PureWindowsPath

import numpy as np
import openpyxl
import pytest

import fairad
from fairad.data.tables import parse_numeric_column, read_rows
from helpers import read_stored_rows, run_cli, save_image

PLAIN_CSV = "image,label,group\ncafé/1.png,OK,1.10\ncafé/2.png,NG,7\n"
EXPECTED_ROWS = [
    {"image": "café/1.png", "label": "OK", "group": "1.10"},
    {"image": "café/2.png", "label": "NG", "group": "7"},
]
CSV_VARIANTS = {
    "Windows-1252": PLAIN_CSV.replace(",", ";").encode("cp1252"),
    "UTF-16": PLAIN_CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "sep line": ("sep=;\n" + PLAIN_CSV.replace(",", ";")).encode("utf-8-sig"),
    "title": ("Line 3, March\n\n" + PLAIN_CSV).encode(),
    "padded title": ("Line 3;;\n;;\n" + PLAIN_CSV.replace(",", ";")).encode(),
    "no-break spaces": PLAIN_CSV.replace(",", "\xa0, ").encode(),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_read_rows_accepts_csv_variant(variant):
    file = Path("table.csv")
    file.write_bytes(CSV_VARIANTS[variant])
    assert [row.cells for row in read_rows(file, ["image", "label"])] == EXPECTED_ROWS


@pytest.mark.filterwarnings("ignore::fairad.FairadWarning")
def test_read_rows_selects_sheet_by_columns_and_expands_merged_cells():
    file = Path("table.xlsx")
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    for row in (["Line 3"], [], ["Image", "Label", "Group"], ["café/1.png", "OK", "1.10"], ["café/2.png", "NG", 7]):
        sheet.append(row)
    workbook.save(file)
    rows = read_rows(file, ["image", "label"])
    assert [row.cells for row in rows] == EXPECTED_ROWS
    assert rows[0].number == 4

    sheet.merge_cells("C4:C5")
    workbook.save(file)
    assert [row["group"] for row in read_rows(file, ["image"])] == ["1.10", "1.10"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("photo,grade\n1.png,A\n", "no column image, label.* photo, grade"), ("image,label\n1.png,0,5\n", "more cells")],
)
def test_read_rows_rejects_malformed_table(text, message):
    Path("table.csv").write_text(text)
    with pytest.raises(fairad.InputError, match=message):
        read_rows(Path("table.csv"), ["image", "label"])


@pytest.mark.parametrize("name", ["table.xlsx", "table.parquet"])
def test_read_rows_rejects_corrupt_file(name):
    Path(name).write_text(PLAIN_CSV)
    with pytest.raises(fairad.InputError, match="cannot be read as a table"):
        read_rows(Path(name), ["image"])


def test_parse_numeric_column_accepts_only_unambiguous_decimal_commas():
    assert parse_numeric_column(["0,5", "12", "1,25E-03", "x"]) == [0.5, 12, 0.00125, None]
    assert parse_numeric_column(["1,234", "987"]) == [None, 987]
    assert parse_numeric_column(["1,5", "2.5"]) == [None, 2.5]


def test_scan_requires_overrides_for_unknown_labels_and_reports_mapping():
    for index in range(3):
        save_image(Path(f"images/{index}.png"), np.zeros((4, 4), np.uint8))
    Path("table.csv").write_text(f"image,label\nimages/0.png,A\n{Path('images/1.png').absolute()},C\n")
    with pytest.raises(fairad.InputError, match=r"'A' \(1 row\), 'C' \(1 row\).*--good A"):
        fairad.scan("table.csv")
    result = fairad.scan("table.csv", good="A", bad="C")
    assert result.ledger["role"].to_pylist() == ["good", "defective", "set aside"]
    assert "In table.csv, 'A' meant good." in result.summary


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,group,category\ntrain/good/000.png,1,Washer\n", "unknown category 'Washer'. Did you mean 'washer'"),
        ("path,group\ngood/000.png,1\n", r"row 2 \(good/000.png\) matches no image"),
        ("path,group\n", "gives no group"),
        ("path,group\ntrain/good/000.png,\n", "gives no group"),
    ],
)
def test_split_rejects_groups_table_without_effect(washer_dataset, text, message):
    Path("groups.csv").write_text(text)
    with pytest.raises(fairad.InputError, match=message):
        fairad.split(washer_dataset, out="lists", groups="groups.csv")


def test_import_maps_accepts_absolute_paths_and_decimal_commas(image_only_result, washer_dataset):
    rows = read_stored_rows(image_only_result, "scores")
    paths = [washer_dataset / rows[0]["path"], *(PureWindowsPath("D:/parts", row["path"]) for row in rows[1:])]
    lines = [f"{path};{str(row['score']).replace('.', ',')}" for path, row in zip(paths, rows, strict=True)]
    Path("scores.csv").write_text("\n".join(["path;score", *lines]), encoding="utf-16")
    result = fairad.import_maps(washer_dataset, name="external", scores="scores.csv", image_only=True)
    assert [row["score"] for row in read_stored_rows(result, "scores")] == [row["score"] for row in rows]


def write_workbook(second_sheet_rows):
    workbook = openpyxl.Workbook()
    for row in (["image", "label"], ["1.png", "OK"]):
        workbook.active.append(row)
    second_sheet = workbook.create_sheet("Night")
    for row in second_sheet_rows:
        second_sheet.append(row)
    workbook.save("table.xlsx")
    return Path("table.xlsx")


@pytest.mark.parametrize(
    "rows", [[["File", "Label"], ["2", "NG"]], [["2.png", "NG"]], [["photo", "grade"], ["2.JPG", "NG"]]]
)
def test_read_rows_rejects_rows_in_second_sheet(rows):
    with pytest.raises(fairad.InputError, match=r"table\.xlsx has rows in the sheets 'Sheet' and 'Night'"):
        read_rows(write_workbook(rows), ["image", "label"])


def test_read_rows_warns_about_unrelated_sheet():
    with pytest.warns(fairad.FairadWarning, match="the sheet 'Night' is ignored"):
        assert len(read_rows(write_workbook([["Checked again"], ["1.png"]]), ["image", "label"])) == 1


@pytest.mark.slow
def test_cli_prints_warning_without_source_location():
    save_image(Path("1.png"), np.full((8, 8), 100, np.uint8))
    result = run_cli("scan", write_workbook([["Checked again"], ["1.png"]]))
    assert result.stderr.splitlines()[0].endswith("the sheet 'Night' is ignored.")
    assert "FairadWarning" not in result.stderr


@pytest.mark.parametrize(
    "remaining_rows",
    ["3.png,NG,\n", '3.png,NG,"deep"\n', '3.png,NG,"\n4.png,NG,\n', "3.png,NG,\n" * 20_000],
    ids=["end of file", "quoted cell", "second stray quote", "field size limit"],
)
def test_read_rows_rejects_unclosed_quote(remaining_rows):
    Path("table.csv").write_text(f'image,label,note\n1.png,OK,\n2.png,OK,"dusty\n{remaining_rows}')
    with pytest.raises(fairad.InputError, match=r"table\.csv: line 3 has an unclosed quote"):
        read_rows(Path("table.csv"), ["image", "label"])


def test_read_rows_accepts_multiline_cell_and_inner_quotes():
    Path("table.csv").write_text('note;image\n"two;\nlines";1.png\n5" pipe;2.png\n"A" side;3.png\n')
    assert [row["note"] for row in read_rows(Path("table.csv"), ["image"])] == ["two;\nlines", '5" pipe', "A side"]
