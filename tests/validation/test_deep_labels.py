"""`validate --deep` compares the recorded labels with those that the dataset has now."""

import pytest

import fairad
from helpers import get_check_ids
from toy_detectors import MeanImage


@pytest.mark.slow
def test_deep_validation_warns_of_label_edited_in_table(washer_dataset, tmp_path):
    files = sorted([*washer_dataset.glob("train/*/*.png"), *washer_dataset.glob("test/*/*.png")])
    labels = {file: "good" if file.parent.name == "good" else "defect" for file in files}
    table_file = tmp_path / "labels.csv"

    def write_table():
        lines = [f"{file},{label},{file.parent.parent.name}\n" for file, label in labels.items()]
        table_file.write_text("image,label,split\n" + "".join(lines))

    write_table()
    assert fairad.run(table_file, models=MeanImage(), image_only=True).ok
    assert "dataset_unchanged" in get_check_ids(fairad.validate(deep=True), "pass")

    labels[washer_dataset / "test/good/000.png"] = "defect"
    write_table()
    verdict = fairad.validate(deep=True)
    assert verdict.passed
    (warning,) = (row for row in verdict.with_status("warn") if row["check_id"] == "dataset_unchanged")
    (path,) = warning["images"]
    assert path.endswith("test/good/000.png")
    assert warning["detail"] == f"{path} is now labeled anomalous"
