"""No command overwrites a user's file, or leaves output that blocks its repetition."""

from pathlib import Path

import pytest

import fairad
from fairad.data.images import read_image
from helpers import save_image
from toy_detectors import MeanImage


@pytest.fixture
def predictor(image_only_result):
    with fairad.load(image_only_result.run_ids[0], warehouse=image_only_result.warehouse) as predictor:
        yield predictor


@pytest.fixture
def anomalous_file(washer_dataset, tmp_path):
    pixels = read_image(washer_dataset / "test/good/000.png", "normal").copy()
    pixels[20:30, 20:30] = (255, 0, 0)
    return save_image(tmp_path / "000.png", pixels)


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text"),
    [("d.csv", "peak\n", "peak,comment\n"), ("d.csv", "000.png", "001.png"), ("d.json", '"left"', '"ok": 1, "left"')],
)
def test_predict_overwrites_only_unmodified_defect_file(file_name, old_text, new_text, predictor, anomalous_file):
    file = Path(file_name)
    predictor.predict([anomalous_file, read_image(anomalous_file, "copy")], defects=file)
    predictor.predict(anomalous_file, defects=file)
    edited_text = file.read_text().replace(old_text, new_text)
    file.write_text(edited_text)

    with pytest.raises(fairad.InputError, match="did not write"):
        predictor.predict(anomalous_file, defects=file)
    assert file.read_text() == edited_text


@pytest.mark.slow
def test_report_does_not_overwrite_edited_report(image_only_result):
    file = fairad.report(warehouse=image_only_result.warehouse)
    file.write_text(file.read_text().replace("</body>", "<p>Approved</p></body>"))
    with pytest.raises(fairad.InputError, match="did not write"):
        fairad.report(warehouse=image_only_result.warehouse)


def test_commands_reject_suffix_of_other_format(predictor, anomalous_file, image_only_result):
    with pytest.raises(fairad.InputError, match=r"--defects must end in \.csv or \.json, got d\.xlsx"):
        predictor.predict(anomalous_file, defects="d.xlsx")
    with pytest.raises(fairad.InputError, match=r"--out must end in \.html"):
        fairad.report(out="report.pdf", warehouse=image_only_result.warehouse)
    with pytest.raises(fairad.InputError, match=r"--out must end in \.csv"):
        fairad.audit("absent", out="groups.xlsx")


@pytest.mark.parametrize("map_directory", ["maps", "out", "out/maps"])
def test_failed_predict_leaves_no_files(map_directory, predictor, washer_dataset):
    outputs = {"heatmaps": "out", "maps": map_directory, "defects": "out/defects.csv"}
    files = sorted(washer_dataset.glob("test/[dg]*/*"))
    Path("truncated.png").write_bytes(files[0].read_bytes()[:200])

    with pytest.raises(fairad.InputError, match=r"truncated\.png"):
        predictor.predict([*files, "truncated.png"], **outputs)
    assert list(Path().iterdir()) == [Path("truncated.png")]

    rows = predictor.predict(files, **outputs).to_pylist()
    assert all(Path(row["heatmap"]).is_file() and Path(row["map"]).is_file() for row in rows)
    assert Path("out/defects.csv").read_text().startswith("image,left")


@pytest.mark.parametrize("file_name", ["metrics_summary.csv", "warehouse.duckdb"])
def test_run_does_not_overwrite_file_in_directory_that_is_no_warehouse(file_name, washer_dataset):
    Path(file_name).write_text("user data")
    with pytest.raises(fairad.InputError, match=f"--warehouse: .*{file_name}"):
        fairad.run(washer_dataset, models=MeanImage(), image_only=True, warehouse=".")
    assert Path(file_name).read_text() == "user data"
