"""Public results in a notebook, and the errors for mistyped keywords."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from bs4 import BeautifulSoup

import fairad
from fairad.comparison.model_diff import RateChange
from fairad_schemas.display import TabularResult

MARKUP = "<img src=x onerror=alert(1)> & $a$"
PUBLIC_OBJECTS = {name: getattr(fairad, name) for name in fairad.__all__}
PUBLIC_FUNCTION_NAMES = [name for name, value in PUBLIC_OBJECTS.items() if inspect.isfunction(value)]


@dataclasses.dataclass(repr=False)
class ExampleResult(TabularResult):
    table: pa.Table

    def _format_headline(self):
        return MARKUP

    def _get_table(self):
        return self.table

    def _list_display_notes(self):
        return [MARKUP]


def parse_html(result):
    return BeautifulSoup(result._repr_html_(), "html.parser")


def test_html_keeps_user_text_as_text():
    page = parse_html(ExampleResult(pa.table({MARKUP: [MARKUP, None], "paths": [[MARKUP], []]})))
    assert not page.find("img")
    assert page.get_text().count(MARKUP) == 5
    assert [cell.get_text() for cell in page.select("tbody tr td:first-child")] == [MARKUP, ""]


def test_html_truncates_rows_and_to_pandas_does_not():
    result = ExampleResult(pa.table({"index": range(1200)}))
    assert len(parse_html(result).select("tbody tr")) == 50
    assert "50 of 1,200 rows" in parse_html(result).get_text()
    assert result.to_pandas()["index"].tolist() == list(range(1200))


def test_display_module_imports_no_table_library():
    script = "import sys, fairad_schemas.display; print({'pandas', 'pandera', 'pyarrow'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_every_public_record_with_table_uses_shared_display():
    records = [value for value in PUBLIC_OBJECTS.values() if dataclasses.is_dataclass(value)]
    results = [
        record
        for record in records
        if issubclass(record, TabularResult) or any("Table" in str(field.type) for field in dataclasses.fields(record))
    ]
    assert {fairad.RunResult, fairad.Verdict, fairad.Comparison, fairad.UpdateResult} <= set(results)
    assert [result for result in results if result.__repr__ is not TabularResult.__repr__] == []


def test_scan_shows_directories_and_converts_images(washer_dataset):
    scan = fairad.scan(washer_dataset)
    assert repr(scan) == "<Scan: 62 images in 74 files>"
    assert len(scan.to_pandas()) == 62
    assert "train/good" in parse_html(scan).get_text()


def test_prediction_converts_defects():
    anomaly_map = np.zeros((8, 8), np.float32)
    anomaly_map[2:4, 3:6] = 9
    prediction = fairad.Prediction("a.png", 9.0, 1.5, (8, 8), None, anomaly_map, 1.0)
    assert repr(prediction) == "<Prediction: a.png is anomalous, score 9, threshold 1.5>"
    assert prediction.to_pandas()[["left", "top", "area"]].values.tolist() == [[3, 2, 6]]
    normal_frame = dataclasses.replace(prediction, score=1.0).to_pandas()
    assert normal_frame.empty
    assert "area" in normal_frame


@pytest.mark.slow
def test_results_of_runs_have_short_repr_and_tables(image_only_result):
    result = image_only_result
    assert repr(result) == "<RunResult: 1 run (1 ran), ok>"
    assert result.to_pandas()["image_auroc"].tolist() == result.summary["image_auroc"].to_pylist()
    assert f"{result.summary['image_auroc'][0].as_py():.4g}" in parse_html(result).get_text()

    checks = result.verdict.checks.to_pylist()
    failed_checks = pa.Table.from_pylist([checks[0] | {"status": "fail", "detail": MARKUP}, *checks[1:]])
    verdict = dataclasses.replace(result.verdict, checks=failed_checks)
    assert repr(verdict).startswith("<Verdict: FAILED, 1 run, 1 failure, ")
    assert MARKUP in parse_html(verdict).select_one("tbody tr").get_text()
    assert "NOT OK" in repr(dataclasses.replace(result, verdict=verdict))

    rate = RateChange("worse", 20, 0.0, 0.5, 10, 0, None)
    other_results = [
        fairad.Demo(Path("data"), result, Path("report.html")),
        fairad.Diff(0.02, {"false_alarms": rate, "escapes": rate}, [], result),
        fairad.UpdateResult(**vars(result), version=None, regression_cases=[]),
        fairad.Audit([], pa.table({"path": ["a.png"], "group": ["a"]}), {}),
        fairad.prune(dry_run=True, warehouse=result.warehouse),
        fairad.compare(paper=True, warehouse=result.warehouse),
    ]
    for other in other_results:
        assert re.fullmatch(rf"<{type(other).__name__}: .{{1,100}}>", repr(other))
        assert len(parse_html(other).select("tbody tr")) == len(other.to_pandas())


@pytest.mark.parametrize("function_name", PUBLIC_FUNCTION_NAMES)
def test_mistyped_keyword_suggests_parameter(function_name):
    """Python makes the suggestion, unless a function takes `**kwargs`."""
    function = PUBLIC_OBJECTS[function_name]
    parameters = inspect.signature(function).parameters.values()
    names = {parameter.name for parameter in parameters if parameter.kind != parameter.POSITIONAL_ONLY}
    for name in names:
        for typo in {f"{name}s", name[:-1], re.sub("ies$", "y", name), name.replace("_", "")} - names:
            with pytest.raises(TypeError, match=f"'{typo}'. Did you mean '{name}'"):
                function(**{typo: None})
