"""Hugging Face's Parquet files, with embedded images and class indices."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import fairad
from fairad.data.dataset import read_dataset
from toy_detectors import MeanImage


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def embed_pixels(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return {"bytes": buffer.getvalue(), "path": "../same.png"}


def embed_image(seed):
    return embed_pixels(np.random.default_rng(seed).integers(60, 200, (32, 32), np.uint8))


def write_parquet(path, labels, class_names=None, first_seed=0, **columns):
    images = [embed_image(first_seed + index) for index in range(len(labels))]
    table = pa.table({"image": images, "label": labels} | columns)
    if class_names:
        features = {"image": {"_type": "Image"}, "label": {"names": class_names, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
    return Path(path)


def scan_roles(data, **options):
    return {row["path"]: row["role"] for row in fairad.scan(data, **options).ledger.to_pylist()}


@pytest.mark.parametrize(
    ("class_names", "expected_roles"), [(None, ["good", "defective"]), (["defect", "good"], ["defective", "good"])]
)
def test_scan_labels_embedded_images_by_class_name(class_names, expected_roles):
    file = write_parquet("dataset/train.parquet", [0, 1], class_names)
    expected = dict(zip(["train.parquet#0", "train.parquet#1"], expected_roles, strict=True))
    assert scan_roles(file) == {"train.parquet": "annotation"} | expected
    assert list(file.parent.iterdir()) == [file]


def test_class_names_apply_to_table_of_image_paths():
    file = write_parquet("parts.parquet", [0, 1], ["defect", "good"], image=["1.png", "2.png"])
    assert [sample.is_anomaly for sample in read_dataset(file).categories[0].samples] == [True, False]


def test_scan_requires_option_for_unknown_class_name():
    file = write_parquet("train.parquet", [0, 1], ["crack", "good"])
    with pytest.raises(fairad.InputError, match="--bad crack"):
        fairad.scan(file)
    assert scan_roles(file, bad="crack")["train.parquet#0"] == "defective"


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0, -1], "the label is blank in 1 row"), ([[0], [1]], "its column label has the unsupported type list")],
)
def test_scan_rejects_unusable_label(labels, message):
    with pytest.raises(fairad.InputError, match=message):
        fairad.scan(write_parquet("train.parquet", labels, ["good", "bad"]))


def test_read_dataset_combines_shards_with_splits_and_masks():
    mask = embed_pixels(np.pad(np.full((8, 8), 255, np.uint8), 12))
    write_parquet("parts/data/train-00000-of-00001.parquet", [0], ["good", "bad"])
    write_parquet("parts/data/test-00000-of-00001.parquet", [0, 1], ["bad", "good"], 1, mask=[mask, None])
    (category,) = read_dataset(Path("parts")).categories
    assert (category.name, category.problems) == ("parts", [])
    summaries = [(sample.split, sample.is_anomaly, len(sample.masks)) for sample in category.samples]
    assert summaries == [("test", True, 1), ("test", False, 0), ("train", False, 0)]
    assert category.samples[0].masks[0].read_bytes() == mask["bytes"]
    assert all(entry.path.startswith("data/") for entry in category.build_ledger())


def test_read_dataset_restores_altered_cache_file():
    file = write_parquet("train.parquet", [0])
    (sample,) = read_dataset(file).categories[0].samples
    sample.file.write_bytes(b"altered")
    read_dataset(file)
    assert sample.file.read_bytes() == embed_image(0)["bytes"]


def test_scan_reports_unwritable_cache(cache_directory):
    cache_directory.touch()
    with pytest.raises(fairad.InputError, match=r"embedded images of .*train\.parquet.*XDG_CACHE_HOME"):
        fairad.scan(write_parquet("train.parquet", [0]))


@pytest.mark.slow
def test_run_fit_test_and_deep_validation_read_embedded_images(cache_directory):
    training_file = write_parquet("parts/train.parquet", [1] * 40, ["bad", "good"])
    test_file = write_parquet("parts/test.parquet", [0] * 6 + [1] * 6, ["bad", "good"], first_seed=100)
    result = fairad.run("parts", models=MeanImage())
    assert result.ok
    assert result.summary["test_total"].to_pylist() == [12]
    fit_result = fairad.fit(training_file, model=MeanImage(), unlinked=True)
    assert fairad.test(fit_result.run_ids[0], test_file).ok
    shutil.rmtree(cache_directory)
    assert fairad.validate(deep=True).passed
    assert cache_directory.exists()
