"""The conclusions of `compare`: their scope, and the caveats that accompany them."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import fairad
from fairad.comparison.formatting import format_protocol_conclusion
from fairad.comparison.ranking import MACRO_MEAN_CATEGORY, compare_all_pairs
from fairad.comparison.run_selection import select_comparable_runs
from fairad.detectors.anomalib_budgets import compute_published_budget_fraction
from fairad_warehouse.catalog import open_catalog
from fairad_warehouse.migrations import add_implicit_settings
from fairad_warehouse.store import Warehouse
from helpers import copy_with_hard_links

CATEGORIES = ("c1", "c2", "c3")


@pytest.fixture(scope="module")
def unbalanced_warehouse(shared_cache, washer_dataset):
    """Models B and C ran on all categories, and A and a retired model only on c1. c3 has a duplicate training image."""

    def create_warehouse(directory):
        dataset = directory / "data"
        warehouse = directory / "results"
        scores_file = directory / "scores.csv"
        for number, category in enumerate(CATEGORIES, start=1):
            copy_with_hard_links(washer_dataset, dataset / category)
            (dataset / category / f"test/good/{number:03}.png").unlink()  # makes the test sets distinct
        shutil.copyfile(washer_dataset / "train/good/000.png", dataset / "c3/train/good/again.png")
        rng = np.random.default_rng(0)

        def import_scores(model, effect_size, categories):
            lines = ["category,path,score"]
            for category in categories:
                for file in sorted((dataset / category).glob("test/*/*")):
                    score = rng.normal(loc=0 if file.parent.name == "good" else effect_size)
                    lines.append(f"{category},{file.relative_to(dataset / category)},{score}")
            scores_file.write_text("\n".join(lines))
            return fairad.import_maps(
                dataset, name=model, scores=scores_file, image_only=True, categories=categories, warehouse=warehouse
            )

        retired_result = import_scores("first", 0, ["c1"])
        fairad.retire(retired_result.run_ids[0], why="low AUROC", warehouse=warehouse)
        import_scores("A", 9, ["c1"])
        import_scores("B", 1, CATEGORIES)
        import_scores("C", -2, CATEGORIES)
        return warehouse

    return shared_cache("unbalanced_warehouse", create_warehouse)


@pytest.mark.slow
def test_conclusion_covers_common_categories_and_counts_trials(unbalanced_warehouse):
    assert fairad.compare(warehouse=unbalanced_warehouse).conclusions == [
        "By mean image AUROC on c1, c2, c3 (fair-eval-v1+image_only), imported:B is better than imported:C. "
        "By image AUROC on c1 (fair-eval-v1+image_only), imported:A is better than imported:B and imported:C. "
        "The test sets have met 4 models in 4 settings and 4 runs (c1); 2 models in 2 settings and 2 runs (c2, c3), "
        "retired and replaced ones included."
    ]


@pytest.mark.slow
def test_macro_mean_includes_category_with_duplicate_training_image(unbalanced_warehouse):
    summary = fairad.sql("FROM summary WHERE category = 'c3'", warehouse=unbalanced_warehouse)
    assert "grouped" in summary["protocol"][0].as_py()

    leaderboard = fairad.compare(warehouse=unbalanced_warehouse).leaderboard.to_pylist()
    rows = [row for row in leaderboard if row["model"] == "imported:B"]
    assert [row["category"] for row in rows] == [*CATEGORIES, MACRO_MEAN_CATEGORY]
    *category_rows, macro_row = rows
    assert macro_row["mean"] == pytest.approx(np.mean([row["mean"] for row in category_rows]))


@pytest.mark.slow
def test_conclusion_reports_reduced_training_budget_of_worse_model(unbalanced_warehouse):
    with open_catalog(Warehouse(unbalanced_warehouse)) as catalog:
        selection = select_comparable_runs(catalog, "image_auroc", run_ids=(), categories=["c2"])
    ((protocol, runs),) = selection.runs_by_protocol.items()
    model = "anomalib:stfpm[train_epochs=13]"
    (worse_run,) = runs["c2"].pop("imported:C")
    runs["c2"][model] = [replace(worse_run, model=model, settings='{"train_epochs":13}')]

    pairs = compare_all_pairs(protocol, runs, "image_auroc")
    conclusion = format_protocol_conclusion(protocol, runs, pairs, "image_auroc")
    assert f"{model} is behind after only 13% of its published training." in conclusion


@pytest.mark.parametrize(
    ("model", "settings", "format_version", "expected_fraction"),
    [
        ("anomalib:stfpm", {}, 2, 1),
        ("patchcore", {}, 1, 1),
        ("anomalib:stfpm", {}, 1, pytest.approx(300 / 23 / 100)),
        ("anomalib:dinomaly[train_steps=500]", {"train_steps": 500}, 2, pytest.approx(0.1)),
    ],
)
def test_compute_published_budget_fraction(model, settings, format_version, expected_fraction):
    fit_image_count = 177
    settings = add_implicit_settings(model, settings, format_version)
    assert compute_published_budget_fraction(model, settings, fit_image_count) == expected_fraction
