"""`validate`, `export` and `predict` use every test and retirement of a model, by whichever id it is named."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fairad
from evidence_datasets import MAX_FPR, generate_evidence_datasets
from fairad.validation.requirements import format_requirement_result
from fairad_cli.main import app
from helpers import copy_with_hard_links, find_run_directory
from run_editor import RunEditor
from toy_detectors import MeanImage

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::fairad.FairadWarning")]


@dataclass(frozen=True)
class RefutedModel:
    warehouse: Path
    fit_id: str
    run_id: str
    matching_test_id: str
    refuting_test_id: str


@pytest.fixture
def datasets(shared_cache):
    return shared_cache("evidence-data", generate_evidence_datasets)


@pytest.fixture
def model(shared_cache, datasets):
    """A fit with a good and a bad test. The default warehouse is a copy of theirs."""

    def fit_and_test(warehouse):
        result = fairad.fit(datasets.matching, model=MeanImage(), false_alarms=0.1, warehouse=warehouse)
        (run_id,) = result.run_ids
        test_ids = [
            fairad.test(run_id, data, image_only=True, warehouse=warehouse).run_ids[0]
            for data in (datasets.matching, datasets.shifted)
        ]
        return RefutedModel(warehouse, result.summary["fit_id"][0].as_py(), run_id, *test_ids)

    refuted_model = shared_cache("refuted-model", fit_and_test)
    copy_with_hard_links(refuted_model.warehouse, "fairad-results")
    return refuted_model


def get_requirement(name):
    (row,) = fairad.validate(name, max_false_alarms=MAX_FPR).requirements.to_pylist()
    return row


def test_refuting_test_decides_under_every_id_and_lower_threshold(model, datasets):
    for name in (model.fit_id, model.matching_test_id):
        row = get_requirement(name)
        assert (row["answer"], row["rate"]) == ("not met", 1)
    assert f"in run {model.refuting_test_id[:8]}" in format_requirement_result(row)
    assert get_requirement(fairad.export(model.run_id, out="export"))["answer"] == "not met"
    with pytest.raises(fairad.InputError, match="no test of the model and threshold"):
        get_requirement(fairad.export(model.run_id, out="manual", threshold=0.5))

    fairad.fit(datasets.matching, model=MeanImage(), false_alarms=0.2)
    assert get_requirement(model.fit_id)["answer"] == "not met"


def test_met_shows_trials_and_retired_tests(model, datasets):
    fairad.retire(model.refuting_test_id, why="the lamp failed")
    fairad.fit(datasets.matching, model=MeanImage(), false_alarms=0.2)
    fairad.test(model.fit_id, datasets.matching, image_only=True)
    message = format_requirement_result(get_requirement(model.run_id))
    assert ": met." in message
    assert "1 model, 2 thresholds" in message
    assert "the lamp failed" in message


def test_rejected_test_blocks_met_and_is_reported_by_export(model):
    editor = RunEditor(find_run_directory("fairad-results", model.refuting_test_id))
    editor.execute_sql("UPDATE scores SET score = 0")
    assert get_requirement(model.matching_test_id)["answer"] == "not shown"
    with pytest.warns(fairad.FairadWarning, match=f"test {model.refuting_test_id[:8]} on shifted fails the gate"):
        fairad.export(model.run_id, out="export")


def test_export_prints_warnings_of_tests(model):
    result = CliRunner().invoke(app, ["export", model.fit_id, "--out", "export"])
    assert result.exit_code == 0
    assert "100% false alarms seen, 10.0% expected" in result.stderr
    assert "A test below contradicts this" in Path("export/README.md").read_text()


def test_card_and_report_show_retired_tests_with_reasons(model):
    fairad.retire(model.matching_test_id, why="wrong labels")
    fairad.retire(model.refuting_test_id, why="the *lamp* failed")
    card = (fairad.export(model.fit_id, out="export") / "README.md").read_text()
    assert "has not been tested" not in card
    assert "wrong labels" in card
    assert r"the \*lamp\* failed). It had 100% false alarms" in card
    assert "was retired (wrong labels)" in fairad.report().read_text()


def test_export_of_test_run_predicts_with_tested_threshold(model, datasets):
    image_file = datasets.matching / "test/good/000.png"
    predictions = fairad.predict(fairad.export(model.matching_test_id, out="export"), image_file)
    assert predictions == fairad.predict(model.run_id, image_file)


def test_retired_model_is_refused_with_reason_under_every_id(model, datasets):
    directory = fairad.export(model.run_id, out="export")
    fairad.retire(model.run_id, why="wrong camera")
    for name in (model.run_id, model.fit_id, model.matching_test_id, str(directory)):
        with pytest.raises(fairad.RunError, match=r"retired .*wrong camera"):
            fairad.predict(name, datasets.matching / "test/good/000.png")
        with pytest.raises(fairad.RunError, match=r"retired .*wrong camera"):
            fairad.export(name, out="refused")

    # An equal refit has a new id, and keeps the evidence against it.
    (summary,) = fairad.fit(datasets.matching, model=MeanImage(), false_alarms=0.1).summary.to_pylist()
    assert summary["fit_id"] != model.fit_id
    assert get_requirement(summary["fit_id"])["answer"] == "not met"
