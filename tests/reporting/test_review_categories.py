"""The review view lists a dataset once, and still shows the categories that remain when another is deleted."""

import shutil

import pytest

import fairad
from fairad.data.synthetic import generate_synthetic_category
from fairad.pipeline.dataset_origin import preload_categories
from fairad.pipeline.label_table import build_label_rows
from fairad_warehouse.store import Warehouse


@pytest.mark.slow
def test_preloaded_categories_give_same_label_rows(tmp_path):
    data = tmp_path / "data"
    for seed, name in enumerate(("nut", "washer")):
        generate_synthetic_category(data / name, 30, 4, 1, image_size=32, seed=seed)
    scores = tmp_path / "scores.csv"
    files = sorted(data.glob("*/test/*/*.png"))
    scores.write_text("path,score\n" + "".join(f"{file},{index}\n" for index, file in enumerate(files)))
    assert fairad.import_maps(data, name="model", scores=scores, image_only=True, warehouse=tmp_path / "results").ok
    runs = Warehouse(tmp_path / "results").list_runs()
    expected_rows = {run.id: build_label_rows(run) for run in runs}

    categories = preload_categories(runs)
    shutil.rmtree(data / "nut")
    assert {run.id: build_label_rows(run, categories[run.id]) for run in runs} == expected_rows

    (washer_run,) = [run for run in runs if run.metadata.identity.category == "washer"]
    assert build_label_rows(washer_run, preload_categories(runs)[washer_run.id]) == expected_rows[washer_run.id]
