"""Results are averaged only if one version of a model made them."""

from pathlib import Path

import numpy as np
import pytest

import fairad
from fairad.comparison.model_versions import ModelVersion, group_runs_by_version, select_runs_of_same_version
from fairad_warehouse.catalog import open_catalog
from fairad_warehouse.store import Warehouse
from helpers import copy_with_hard_links
from toy_detectors import MeanImage as ToyMeanImage


def create_detector(noise_weight):
    """Return an instance of a new class, whose name and settings do not depend on `noise_weight`."""

    class MeanImage(ToyMeanImage):
        def score(self, images):
            scores, maps = super().score(images)
            return scores + noise_weight * images[:, 0, 0, 0], maps

    return MeanImage()


def run_version(dataset, noise_weight, **options):
    result = fairad.run(dataset, models=create_detector(noise_weight), image_only=True, **options)
    assert result.ok
    return result


def get_mean_auroc(result):
    return np.mean(result.summary["image_auroc"].to_pylist())


def read_paper_values(**options):
    (table,) = fairad.compare(show="image_auroc", **options).paper
    return {(category, model): cell.value for (category, model, _), cell in table.metric_cells.items()}


@pytest.mark.slow
def test_seeds_of_different_versions_are_ranked_separately(washer_dataset):
    original = run_version(washer_dataset, 0, seeds=[1, 2])
    edited = run_version(washer_dataset, 9, seeds=3)
    fairad.run(washer_dataset, models=ToyMeanImage(blur=2), image_only=True)
    assert get_mean_auroc(original) != get_mean_auroc(edited)

    comparison = fairad.compare(show="image_auroc")
    rows = [row for row in comparison.leaderboard.to_pylist() if "blur" not in row["model"]]
    expected_means = {2: get_mean_auroc(original), 1: get_mean_auroc(edited)}
    assert {row["seeds"]: row["mean"] for row in rows} == pytest.approx(expected_means)
    assert any(line.startswith("MeanImage has 2 versions, which differ in code") for line in comparison.conclusions)
    assert {model for _, model, _ in comparison.paper[0].metric_cells} >= {row["model"] for row in rows}


@pytest.mark.slow
def test_categories_of_different_versions_have_no_macro_mean(washer_dataset, tmp_path):
    for category in ("c1", "c2"):
        copy_with_hard_links(washer_dataset, tmp_path / "data" / category)
    (first_id,) = run_version("data", 0, categories="c1").run_ids
    (second_id,) = run_version("data", 9, categories="c2").run_ids
    assert {category for category, _ in read_paper_values()} == {"c1", "c2"}
    with open_catalog(Warehouse()) as catalog:
        assert select_runs_of_same_version(catalog, second_id, [first_id, second_id]) == [second_id]


@pytest.mark.slow
def test_replaced_run_is_no_additional_seed(washer_dataset):
    images = sorted(washer_dataset.glob("test/*/*.png"))
    run_ids = []
    for seed in (0, 1):
        scores = np.random.default_rng(seed).normal([2 * (image.parent.name != "good") for image in images])
        rows = [f"{image.relative_to(washer_dataset)},{score}" for image, score in zip(images, scores, strict=True)]
        Path("scores.csv").write_text("\n".join(["path,score", *rows]))
        result = fairad.import_maps(washer_dataset, name="x", scores="scores.csv", image_only=True)
        run_ids += result.run_ids
    assert read_paper_values(runs=run_ids) == {("washer", "imported:x"): get_mean_auroc(result)}


@pytest.mark.parametrize(
    ("changes", "expected_differences"),
    [
        ({"seed": 2, "device": "cuda", "category": "b", "fit_images": "f", "preprocessing": {"white_level": 9}}, []),
        ({"code": {"class": "other", "class python": "3.15", "class source": "s"}}, []),
        ({"code": {"class": "other", "class python": "3.14", "class source": "other"}}, ["code"]),
        ({"detector": "colleague:Mean"}, ["class"]),
        ({"named_files": {"weights": "w"}}, ["named files"]),
        ({"opened_files": {"a.pt (1)": "other"}}, ["opened files"]),
        ({"opened_files": {"b.pt (1)": "b"}}, []),
        ({"implementation": {"torch": "3"}}, ["torch"]),
    ],
)
def test_list_differences(changes, expected_differences):
    identity = {
        "detector": "__main__:Mean",
        "settings": {},
        "implementation": {"torch": "2"},
        "code": {"class": "c", "class python": "3.14", "class source": "s"},
        "opened_files": {"a.pt (1)": "a"},
    }
    changed_version = ModelVersion.from_identity(identity | changes)
    assert ModelVersion.from_identity(identity).list_differences(changed_version) == expected_differences


def test_run_without_opened_files_does_not_join_conflicting_versions():
    versions = {"a": ModelVersion({}, {}), "b": ModelVersion({}, {"w": "1"}), "c": ModelVersion({}, {"w": "2"})}
    assert [run_ids for _, run_ids in group_runs_by_version(versions, versions)] == [["a", "b"], ["c"]]
