"""`diff` tests two models on the images that neither has seen, and pairs their verdicts by group."""

import json
import os
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fairad
from fairad.comparison.model_diff import PairedImage, compute_rate_change
from fairad.data.synthetic import generate_synthetic_category
from fairad_cli.main import app
from helpers import copy_with_hard_links, find_run_directory
from run_editor import RunEditor
from toy_detectors import MeanImage

pytestmark = pytest.mark.filterwarnings("ignore::fairad.FairadWarning")


@pytest.fixture
def dataset(shared_cache):
    """`ring@2` is fitted on two of the test images too. The default warehouse is a copy of the models'."""

    def fit_models(directory):
        options = {"train_count": 20, "normal_test_count": 20, "count_per_defect_type": 3, "image_size": 64}
        parts = generate_synthetic_category(directory / "parts", **options)
        extended = Path(shutil.copytree(parts, directory / "extended"))
        for name in ("000", "002"):
            (extended / f"test/good/{name}.png").rename(extended / f"train/good/new{name}.png")
        options = {"name": "ring", "warehouse": directory / "warehouse"}
        fairad.fit(parts, model=MeanImage(), false_alarms=0.3, **options)
        fairad.fit(extended, model=MeanImage(blur=3), false_alarms=0.1, **options)
        return parts

    parts = shared_cache("diff", fit_models)
    copy_with_hard_links(parts.with_name("warehouse"), "fairad-results")
    return parts


def test_views_of_one_part_count_once():
    def create_views(group, count, new_flagged):
        return [PairedImage(f"{group}{index}", group, False, 0, 0, False, new_flagged) for index in range(count)]

    rate = compute_rate_change([*create_views("a", 500, False), *create_views("b", 1, False)], 0.02)
    assert (rate.answer, rate.parts, rate.parts_needed) == ("not shown", 2, 147)
    images = [*create_views("a", 30, True), *create_views("a", 10, False), *create_views("b", 1, False)]
    rate = compute_rate_change(images, 0.02)
    assert (rate.answer, rate.new_rate, rate.worse_parts) == ("not shown", 0.375, 1)


@pytest.mark.slow
def test_flipped_verdicts_match_predictions_on_images_that_neither_model_has_seen(dataset):
    output = CliRunner().invoke(app, ["diff", "ring@1", "ring@2", str(dataset), "--format", "json"])
    content = json.loads(output.stdout)
    paths = sorted({file.relative_to(dataset).as_posix() for file in dataset.glob("test/*/*")})
    paths = [path for path in paths if path not in ("test/good/000.png", "test/good/002.png")]
    old, new = (fairad.predict(name, [dataset / path for path in paths])["verdict"] for name in ("ring@1", "ring@2"))
    assert content["flipped"] == [path for index, path in enumerate(paths) if old[index] != new[index]]
    assert content["flipped"]
    assert (content["answers"]["escapes"] != "no worse", output.exit_code) == (True, 1)
    assert [rate["parts"] for rate in content["rates"].values()] == [18, 9]
    assert set(content["run_ids"]) < set(fairad.validate().runs["run_id"].to_pylist())

    RunEditor(find_run_directory("fairad-results", content["run_ids"][1])).execute_sql("UPDATE scores SET score = 0")
    with pytest.raises(fairad.RunError, match="fails the gate"):
        fairad.diff("ring@1", "ring@2", dataset)
    with pytest.raises(fairad.InputError, match="same model and threshold"):
        fairad.diff("ring", "ring@2", dataset)


@pytest.mark.slow
def test_no_worse_that_depends_on_relabeling_needs_sign_off(dataset):
    (run_id,) = fairad.test("ring@2", dataset, image_only=True).run_ids
    escapes = fairad.sql("SELECT path FROM test_scores WHERE is_anomaly AND NOT flagged")["path"].to_pylist()
    corrected = Path(shutil.copytree(dataset, "parts", ignore=shutil.ignore_patterns("ground_truth")))
    for index, path in enumerate(escapes):
        (corrected / path).rename(corrected / f"test/good/moved{index}.png")
    result = fairad.diff("ring@1", "ring@2", corrected, margin="55%")
    assert result.answers == {"false_alarms": "no worse", "escapes": "not shown"}
    assert "It holds only with these changes" in result.rates["escapes"].reason
    assert run_id in fairad.sql("SELECT run_id FROM summary")["run_id"].to_pylist()

    fairad.review(result.tests.run_ids[1], by="Kim")
    output = CliRunner().invoke(app, ["diff", "ring@1", "ring@2", "parts", "--margin", "55%"])
    assert "ring@2 is no worse than ring@1" in output.stdout
    assert output.exit_code == 0


@pytest.mark.slow
def test_unlinked_images_show_nothing(dataset):
    shutil.copytree(dataset / "test", "unsplit", copy_function=os.link)
    result = fairad.diff("ring@1", "ring@2", "unsplit", unlinked=True, margin=0.9)
    assert set(result.answers.values()) == {"not shown"}
    assert "not grouped" in result.rates["false_alarms"].reason
