"""The table of labels names every file, whatever its name, and a spreadsheet evaluates none of its cells."""

import csv
import os
import shutil
from pathlib import Path

import pytest

import fairad
from fairad.data.dataset import read_dataset
from fairad.pipeline.label_table import LabelRow, build_label_rows
from fairad_warehouse.store import Warehouse
from toy_detectors import MeanImage

NAMES = ["=1+1", "a\\b", 'a,"b";', "a\n,b.png\r", "a|b", "100%20", "e\u0301 日本", os.fsdecode(b"\xff"), "<script>"]


@pytest.mark.slow
def test_rows_round_trip_any_file_name(washer_dataset):
    dataset = Path(shutil.copytree(washer_dataset, "=parts", copy_function=os.link)).absolute()
    for file, name in zip(sorted(dataset.glob("test/good/*")), NAMES, strict=False):
        file.rename(file.with_name(f"{name}.png"))
    (dataset / "test/dent").rename(dataset / "test/@a|b")
    (dataset / "ground_truth/dent").rename(dataset / "ground_truth/@a|b")
    run = Warehouse(None).find_run(fairad.run(dataset, models=MeanImage(), image_only=True).run_ids[0])
    rows = build_label_rows(run).values()
    assert not [cell for row in rows for cell in row if cell.startswith(("=", "+", "-", "@"))]
    with Path("labels.csv").open("w", encoding="utf-8-sig", newline="") as stream:
        csv.writer(stream, quoting=csv.QUOTE_ALL).writerows([LabelRow._fields, *rows])

    def describe_samples(data):
        (category,) = read_dataset(data).categories
        assert (category.name, category.problems) == ("=parts", [])
        samples = [sample for sample in category.samples if sample.split != "train"]
        return {(sample.file, sample.is_anomaly, sample.defect_type, sample.masks) for sample in samples}

    assert describe_samples(Path("labels.csv")) == describe_samples(dataset)
    (dataset / "test/good/=1+1.png").unlink()
    with pytest.raises(fairad.InputError, match=r"no longer in .*=1\+1"):
        build_label_rows(run)
