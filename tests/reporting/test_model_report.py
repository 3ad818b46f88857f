"""`fairad report MODEL`."""

from pathlib import Path

import pytest
from bs4 import BeautifulSoup

import fairad
from helpers import run_cli
from toy_detectors import MeanImage


def read_page(report_file):
    return BeautifulSoup(report_file.read_text(), "html.parser")


def list_run_ids(page):
    return {cell.text for cell in page.select("#provenance td code")}


@pytest.mark.slow
def test_report_of_model_shows_its_fit_and_tests_alone(washer_dataset):
    run_ids = {}
    for version in (1, 2):
        fit = fairad.fit(washer_dataset / "train/good", model=MeanImage(blur=version), name="washer")
        test = fairad.test("washer", washer_dataset, image_only=True)
        run_ids[version] = {*fit.run_ids, *test.run_ids}

    assert list_run_ids(read_page(fairad.report())) == run_ids[1] | run_ids[2]
    assert list_run_ids(read_page(fairad.report(test.run_ids[0]))) == run_ids[2]
    page = read_page(fairad.report("washer"))
    assert page.h1.text == "fairad report: washer@2"
    assert list_run_ids(page) == run_ids[2]
    assert "washer@1" not in str(page)

    fairad.retire("washer@1", why="too sharp")
    run_cli("report", "washer@1", "--out", "old.html")
    page = read_page(Path("old.html"))
    assert list_run_ids(page) == run_ids[1]
    assert "This model is retired (too sharp)" in page.text
    assert "washer@2" not in page.text


def test_report_of_unknown_model_is_an_error(image_only_result):
    with pytest.raises(fairad.InputError, match="gasket"):
        fairad.report("gasket", warehouse=image_only_result.warehouse)
    assert not Path("fairad-report.html").exists()
