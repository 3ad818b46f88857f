"""The latency budget of `fit`, latency as a requirement, and what a fit's profile adds to each output.

The delays of the toy detectors are far from every limit, so no test depends on the machine's speed.
"""

from pathlib import Path

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import fairad
from evidence_datasets import generate_evidence_datasets
from fairad.data.synthetic import generate_synthetic_category
from fairad.deploy import onnx_export
from fairad.detectors import selection
from fairad.pipeline import latency_budget
from fairad.runtime.latency import describe_machine, measure_latency
from fairad.validation.requirements import format_requirement_result
from fairad_cli.main import app
from fairad_schemas.profiles import Latency, Machine
from fairad_warehouse.export_record import read_export_record
from helpers import copy_with_hard_links, get_check_ids, get_fit_directory

DELAYED = "toy_detectors:Delayed"
MACHINE = Machine(processor="Test", thread_count=1)

pytestmark = pytest.mark.filterwarnings("ignore::fairad.FairadWarning")


@pytest.fixture
def datasets(shared_cache):
    return shared_cache("evidence-data", generate_evidence_datasets)


def invoke_cli(*arguments, expected_status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result.output


def pop_fits():
    """Return the delay and the image count of each fit of `Delayed` since the previous call."""
    log_file = Path("log")
    lines = log_file.read_text().splitlines() if log_file.exists() else []
    log_file.unlink(missing_ok=True)
    return [tuple(map(int, line.split())) for line in lines]


def get_latency_requirement(name, max_latency):
    (row,) = fairad.validate(name, max_latency=max_latency).requirements.to_pylist()
    return row


@pytest.mark.parametrize(
    ("passes", "limit_ms", "expected_ms"),
    [
        ([[1, 2, 9]], None, 2000),
        ([[1, 2, 9]], 100, 2000),
        ([[1, 2, 9], [9, 1.25, 1.25]], 1500, 1250),
        ([[2]] * 5, 1500, 2000),
        ([[0.25], [0.125], [0.5]], None, 125),
    ],
    ids=["slow", "far above limit", "noise", "near miss", "quick"],
)
def test_measure_latency_repeats_only_quick_passes_and_near_misses(passes, limit_ms, expected_ms):
    remaining_passes = iter(passes)
    assert measure_latency(lambda: next(remaining_passes), MACHINE, limit_ms).milliseconds == expected_ms
    assert list(remaining_passes) == []


@pytest.mark.parametrize(
    "function", [fairad.validate, fairad.report, lambda **options: fairad.fit("photos", **options)]
)
@pytest.mark.parametrize("max_latency", [0, -1, float("nan"), "fast"])
def test_max_latency_must_be_positive(function, max_latency):
    with pytest.raises(fairad.InputError, match="--max-latency must be a positive number"):
        function(max_latency=max_latency)


@pytest.mark.slow
def test_ladder_selects_first_recipe_within_margin_and_remembers_it(datasets, monkeypatch):
    ladder = [{"delay_ms": 320}, {"delay_ms": 170}, {"delay_ms": 1}, {"delay_ms": 0}]
    monkeypatch.setitem(selection._LATENCY_LADDERS, DELAYED, ladder)
    arguments = ["fit", datasets.matching, "--model", DELAYED, "--max-latency", 200]
    output = invoke_cli(*arguments)
    assert f"selects {DELAYED}[delay_ms=1]" in output
    assert f"per image on {describe_machine('cpu')}" in output
    assert "as an ONNX file" in output
    assert [fit for fit in pop_fits() if fit[0] != 1] == [(320, 1), (170, 1)]

    Path("slow-machine").touch()
    result = fairad.fit(datasets.matching, model=DELAYED, max_latency=200)
    assert [outcome.status for outcome in result.outcomes] == ["cached"]
    assert pop_fits() == []

    # The stored fit does not hide a more accurate recipe from a larger budget.
    Path("slow-machine").unlink()
    monkeypatch.setitem(selection._LATENCY_LADDERS, DELAYED, [{"delay_ms": 2}, {"delay_ms": 1}])
    assert fairad.fit(datasets.matching, model=DELAYED, max_latency=500).outcomes[0].model.endswith("[delay_ms=2]")

    monkeypatch.setitem(selection._LATENCY_LADDERS, DELAYED, [{"delay_ms": 40}, {"delay_ms": 20}])
    with pytest.raises(fairad.InputError, match=r"fastest recipe, .*delay_ms=20\] takes at least [\d.]+ ms"):
        fairad.fit(datasets.matching, model=DELAYED, max_latency=5)
    # The user's value of a setting of the ladder disables it.
    with pytest.raises(fairad.InputError, match=r"delay_ms=30\] takes [\d.]+ ms"):
        fairad.fit(datasets.matching, model=f"{DELAYED}[delay_ms=30]", max_latency=5)
    assert len(list(Path("fairad-results").glob("fits/*"))) == 2
    assert not list(Path("fairad-results").glob("staging/*/draft"))
    assert fairad.validate(max_latency=200).meets_requirements


@pytest.mark.slow
def test_slow_onnx_graph_or_machine_misses_budget(datasets, monkeypatch):
    options = {"model": f"{DELAYED}[delay_ms=0]", "max_latency": 90}
    with monkeypatch.context() as patch:
        patch.setattr(onnx_export, "measure_onnx_latency", lambda *_: Latency(milliseconds=91, machine=MACHINE))
        with pytest.raises(fairad.InputError, match="91 ms per image on Test with 1 thread, as an ONNX file"):
            fairad.fit(datasets.matching, **options)
        assert pop_fits() == [(0, 20)]

        fairad.fit(datasets.matching, model=options["model"])
        with pytest.raises(fairad.InputError, match="as an ONNX file"):
            fairad.fit(datasets.matching, **options)

    Path("slow-machine").touch()
    with monkeypatch.context() as patch:
        patch.setattr(latency_budget, "describe_machine", lambda _: MACHINE)
        with pytest.raises(fairad.InputError, match="is not met"):
            fairad.fit(datasets.matching, **options)
    assert fairad.fit(datasets.matching, **options).ok


@pytest.mark.slow
def test_latency_requirement_uses_fit_and_tests(datasets):
    result = fairad.fit(datasets.matching, model=f"{DELAYED}[delay_ms=2]")
    (run_id,) = result.run_ids
    assert result.summary["latency_ms"][0].as_py() >= 2
    assert get_latency_requirement(run_id, 90)["answer"] == "met"
    assert "ms per image: not met" in invoke_cli("validate", "--max-latency", 1, expected_status=1)

    Path("slow-machine").touch()
    (test_id,) = fairad.test(run_id, datasets.matching, image_only=True).run_ids
    row = get_latency_requirement(run_id, 90)
    assert row["answer"] == "not met"
    assert f"{describe_machine('cpu')}, in run {test_id[:8]}" in format_requirement_result(row)
    rows = fairad.sql("FROM requirements(0.9, NULL, max_latency := 1000)").to_pylist()
    assert [(row["requirement"], row["answer"]) for row in rows] == [("false_alarms", "met"), ("latency", "met")]

    fairad.retire(test_id, why="the machine was busy")
    assert "At most 90 ms per image: met" in fairad.report(max_latency=90).read_text()

    profile_file = get_fit_directory(result) / "fit_profile.json"
    profile_file.write_text(profile_file.read_text().replace('"milliseconds": ', '"milliseconds": 1'))
    verdict = fairad.validate(run_id, max_latency=1000)
    assert "files_intact" in get_check_ids(verdict, "fail")
    assert not verdict.meets_requirements


@pytest.mark.slow
def test_stored_models_without_profile_show_no_latency(current_format_archive):
    copy_with_hard_links(current_format_archive.warehouse, "fairad-results")
    rows = fairad.validate(max_latency=1e6).requirements.to_pylist()
    assert {row["answer"] for row in rows} == {"not shown"}
    assert all("No latency" in format_requirement_result(row) for row in rows)


@pytest.mark.slow
def test_fit_outputs_state_augmentation_latency_and_contradicting_test(datasets):
    arguments = ["fit", datasets.matching, "--model", "toy_detectors:Augmenting[min_image_count=20]"]
    augmentation = (
        "Augmentation: rotations, 10 views of each image (leave-one-out distance 0.69 times that without). "
        "A turned part counts as normal. 5 of the 5 folds that set the threshold selected otherwise (none)."
    )
    output = invoke_cli(*arguments)
    assert augmentation in output
    assert "not known until it is tested" in output

    (run_id,) = fairad.validate().runs["run_id"].to_pylist()
    assert "Latency of the ONNX file: " in invoke_cli("export", run_id, "--out", "model")
    model_card = Path("model/README.md").read_text()
    assert augmentation in model_card
    assert f"ONNX Runtime: {read_export_record(Path('model')).latency}" in model_card
    assert "- In fairad: " in model_card
    assert "replayed 6 good photos" in model_card

    fairad.test("model", datasets.shifted, image_only=True)
    for output in (
        invoke_cli(*arguments),
        invoke_cli(*arguments, "--false-alarms", "20%"),
        fairad.report().read_text(),
    ):
        assert augmentation in output
        assert "A test contradicts this" in output
        assert "not known until it is tested" not in output


@pytest.mark.slow
def test_run_prints_augmentation_and_export_replays_extremes():
    options = {"train_count": 30, "normal_test_count": 24, "count_per_defect_type": 1, "image_size": 64}
    data = generate_synthetic_category(Path("washer"), **options)
    model_name = "toy_detectors:Augmenting[min_image_count=99]"
    assert "Augmentation: none" in invoke_cli("run", data, "--model", model_name, "--image-only")

    directory = fairad.export(fairad.sql("FROM summary")["run_id"][0].as_py(), out="model")
    replayed_scores = pq.read_table(directory / "parity.parquet")["score"].to_pylist()
    scores = fairad.sql("SELECT DISTINCT path, score FROM test_scores")["score"].to_pylist()
    assert len(scores) > len(replayed_scores) == 24
    assert replayed_scores[:2] == [max(scores), min(scores)]
