"""A warehouse of imported scores, under names that need escaping in HTML, SQL, CSV and terminals."""

import csv

import numpy as np

import fairad
from helpers import copy_with_hard_links

HTML_INJECTION_NAME = "<img src=x onerror=alert(1)>'$_{"
FORMULA_INJECTION_NAME = "=1+1'; --\x1b[31m"
EFFECT_SIZE_BY_MODEL = {"strong": 6, f"weak|{HTML_INJECTION_NAME}": 0, "twin": 6}

_CATEGORIES = (FORMULA_INJECTION_NAME, "plain")


def create_imported_runs_warehouse(source_category, directory):
    """Import the scores of three models on two copies of `source_category`, and return the warehouse directory."""
    dataset = directory / "data"
    scores_file = directory / "scores.csv"
    warehouse = directory / "warehouse"
    for category in _CATEGORIES:
        category_directory = copy_with_hard_links(source_category, dataset / category)
        (category_directory / "test/dent").rename(category_directory / "test" / HTML_INJECTION_NAME)
    image_files = sorted((dataset / "plain").glob("t*/*/*.png"))  # train and test, without ground_truth
    paths = [file.relative_to(dataset / "plain").as_posix() for file in image_files]

    rng = np.random.default_rng(0)
    for model, effect_size in EFFECT_SIZE_BY_MODEL.items():
        rows = [
            (category, path, rng.normal(loc=0 if "good" in path else effect_size))
            for category in _CATEGORIES
            for path in paths
        ]
        with scores_file.open("w", newline="") as file:
            csv.writer(file).writerows([("category", "path", "score"), *rows])
        result = fairad.import_maps(dataset, name=model, scores=scores_file, image_only=True, warehouse=warehouse)
        assert result.ok
    return warehouse


def find_run_id(warehouse, model):
    """Return the id of the model's run on the category `plain`."""
    query = f"SELECT run_id FROM summary WHERE category = 'plain' AND model = '{model}'"
    return fairad.sql(query, warehouse=warehouse)["run_id"][0].as_py()
