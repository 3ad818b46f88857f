"""Named models through the public commands."""

import json
import shutil
from pathlib import Path

import pytest

import fairad
from archives import ReleaseArchive
from fairad.data.synthetic import generate_synthetic_category
from fairad.pipeline import model_naming
from fairad_cli.main import app
from toy_detectors import MeanImage, NanScores

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parts") / "washer"
    return generate_synthetic_category(
        directory, train_count=20, normal_test_count=6, count_per_defect_type=2, image_size=64
    )


def fit_model(data, **options):
    result = fairad.fit(data, model=MeanImage(), unlinked=True, **options)
    assert result.ok, result.outcomes
    return result.summary.to_pylist()[0]


def get_statuses():
    return {f"{row['name']}@{row['version']}": row["status"] for row in fairad.models().to_pylist()}


def test_versions_of_one_series_stay_gated_and_usable_until_retired(dataset, capsys):
    images = dataset / "train/good"
    first = fit_model(images)
    second = fit_model(images, force=True)
    assert (first["label"], second["label"], fit_model(images)["run_id"]) == ("washer@1", "washer@2", second["run_id"])
    assert fairad.validate().runs["model"].to_pylist().count("washer@1") == 1
    assert get_statuses() == {"washer@1": "previous", "washer@2": "active"}
    with pytest.raises(fairad.InputError, match="fairad test washer DATA"):
        fairad.stress("washer")

    for name in ("washer@1", "washer"):
        (summary,) = fairad.test(name, dataset, image_only=True, unlinked=True).summary.to_pylist()
    assert (summary["model"], summary["tested_run"]) == ("washer@2", second["run_id"])
    assert "washer@1 from washer@2" in " ".join(fairad.compare(["washer@1", "washer@2"]).conclusions)
    stress_rows = fairad.stress("washer", conditions="jpeg").details["stress_summary"].to_pylist()
    assert {(row["model"], row["stressed_run"]) for row in stress_rows} == {("washer@2", summary["run_id"])}

    app(["models", "--format", "json"], standalone_mode=False)
    _, row = json.loads(capsys.readouterr().out)
    files = [*Path("fairad-results").glob(f"*/{second['run_id']}/**/*"), *Path().glob(f"*/fits/{row['fit_id']}/**/*")]
    files += Path().glob("*/model_versions/washer@2/*")
    assert row["bytes"] == sum(
        file.stat().st_size
        for file in files
        if file.is_file() and file.name not in ("metadata.json", "fit.json", "version.json")
    )
    assert (row["data"], row["images"], row["threshold"]) == (str(images), 20, second["threshold"])
    assert row["false_alarm_rate"] == pytest.approx(summary["false_positives"] / 6)
    assert row["escape_rate"] == pytest.approx(summary["false_negatives"] / 6)

    app(["retire", "washer", "--why", "rollback"], standalone_mode=False)
    assert "washer now means washer@1" in capsys.readouterr().out
    assert get_statuses() == {"washer@1": "active", "washer@2": "retired"}
    assert fairad.validate("washer").runs["run_id"].to_pylist() == [first["run_id"]]
    assert len(fairad.predict("washer", images / "000.png")) == 1

    (Path("fairad-results/model_versions/washer@1") / "model_versions.parquet").unlink()
    assert get_statuses()["washer@1"] == "failed"


def test_reused_fit_gets_version_that_is_retired_on_its_own(dataset, monkeypatch):
    first = fit_model(dataset, name="Düse")
    with monkeypatch.context() as patch:  # as if both commands had started before either registered its run
        patch.setattr(model_naming, "list_reserved_run_ids", lambda *_: frozenset())
        other = fit_model(dataset, name="line")
    fit_model(dataset, name="Düse", false_alarms="20%")
    third = fit_model(dataset, name="Düse")
    assert first["fit_id"] == other["fit_id"] == third["fit_id"]
    assert not fairad.fit(dataset, name="line", model=NanScores(), unlinked=True).ok

    fairad.retire("Du\N{COMBINING DIAERESIS}se@1", why="replaced")
    assert get_statuses() == {"Düse@1": "retired", "Düse@2": "previous", "Düse@3": "active", "line@1": "active"}


def test_fit_names_each_category(dataset):
    for name in ("nut", "bolt"):
        shutil.copytree(dataset, Path("parts", name))
    result = fairad.fit("parts", name="line3", model=MeanImage(), unlinked=True)
    assert sorted(result.summary["label"].to_pylist()) == ["line3-bolt@1", "line3-nut@1"]


def test_models_lists_stored_fits_without_names(tmp_path, capsys):
    warehouse = ReleaseArchive("0.2.0", tmp_path / "release").warehouse
    expected_run_ids = {directory.name for directory in warehouse.glob("cross-fit*/*")}
    rows = fairad.models(warehouse=warehouse).to_pylist()
    assert expected_run_ids
    assert {(row["run_id"], row["name"], row["status"]) for row in rows} == {
        (run_id, None, "unnamed") for run_id in expected_run_ids
    }
    app(["models", "--warehouse", str(warehouse)], standalone_mode=False)
    assert rows[0]["fit_id"][:8] in capsys.readouterr().out
