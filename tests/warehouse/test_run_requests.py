"""The last requested run of a series is the current one, and a failed request stays visible."""

import csv
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fairad
from fairad_cli.main import app
from helpers import get_check_ids
from toy_detectors import MeanImage, NanScores, SeedDependentFailure


def import_scores(dataset, anomaly_offset):
    """Import scores of 0, 1 or 2, plus `anomaly_offset` for the anomalous images."""
    with Path("scores.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("path", "score"))
        for index, image_file in enumerate(sorted(dataset.glob("t*/*/*.png"))):
            path = image_file.relative_to(dataset).as_posix()
            offset = 0 if "good" in path else anomaly_offset
            writer.writerow((path, index % 3 + offset))
    return fairad.import_maps(dataset, name="m", scores="scores.csv", image_only=True)


@pytest.mark.slow
def test_repeated_request_makes_earlier_run_current(washer_dataset):
    first_result = import_scores(washer_dataset, anomaly_offset=9)
    second_result = import_scores(washer_dataset, anomaly_offset=0)
    repeated_result = import_scores(washer_dataset, anomaly_offset=9)
    assert repeated_result.run_ids == first_result.run_ids != second_result.run_ids
    summary = fairad.sql("SELECT run_id, image_auroc FROM summary")
    assert summary.to_pylist() == [{"run_id": first_result.run_ids[0], "image_auroc": 1}]
    assert fairad.validate().runs["run_id"].to_pylist() == first_result.run_ids
    assert fairad.sql("FROM requests ORDER BY requested_at")["status"].to_pylist() == ["ran", "ran", "cached"]

    log_file = min(Path("fairad-results/requests").iterdir())
    log_file.write_bytes(log_file.read_bytes() + b'{"requested_at": "a line truncated by a crash')
    assert fairad.validate().passed


@pytest.mark.slow
def test_failed_seeds_are_reported_and_exclude_model_from_ranking(washer_dataset):
    options = {
        "models": [SeedDependentFailure(), MeanImage(), MeanImage(blur=3)],
        "seeds": [1, 2, 3],
        "image_only": True,
    }
    result = fairad.run(washer_dataset, **options)
    assert [outcome.status for outcome in result.outcomes[:3]] == ["failed", "failed", "ran"]

    error_message = "the matrix of seed 2 is singular"
    cli_result = CliRunner().invoke(app, ["validate"], catch_exceptions=False)
    assert cli_result.exit_code == 1
    assert error_message in cli_result.stdout
    assert "7 of 9 runs accepted" in cli_result.stdout
    comparison = fairad.compare()
    assert set(comparison.leaderboard["model"].to_pylist()) == {"MeanImage", "MeanImage[blur=3]"}
    assert error_message in "".join(comparison.exclusion_messages)
    assert "SeedDependentFailure on washer failed" in comparison.conclusions[-1]
    assert error_message in fairad.report().read_text()
    assert "request_succeeded" in get_check_ids(fairad.validate(result.run_ids[0]), "warn")
    with pytest.raises(fairad.InputError, match=error_message):
        fairad.export(result.outcomes[1].run_id, out="out")

    Path("mended").touch()  # makes SeedDependentFailure succeed
    assert fairad.run(washer_dataset, **options).ok
    assert fairad.validate().passed
    assert fairad.compare().leaderboard["seeds"].to_pylist() == [3, 3, 3]


def test_retire_clears_failed_request(washer_dataset):
    result = fairad.run(washer_dataset, models=[NanScores(), MeanImage()], image_only=True)
    failed_run_id = result.outcomes[0].run_id
    assert get_check_ids(fairad.validate(), "fail") == {"request_succeeded"}
    assert "NanScores on washer failed" in fairad.compare().conclusions[0]
    fairad.retire(failed_run_id[:6], why="it cannot work")
    assert fairad.validate().passed
    assert not fairad.validate(failed_run_id).passed
