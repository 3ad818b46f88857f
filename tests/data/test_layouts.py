"""`read_dataset` converts every supported layout to the same manifest."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fairad import InputError
from fairad.data.dataset import DataSource, read_dataset
from fairad.data.filesystem import iter_files_recursively


def create_empty_files(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return root


def read_manifest(data, **options):
    """Return `(split, defect type, *mask names)` by image path."""
    (category,) = read_dataset(data, **options).categories
    assert category.problems == []
    return {
        sample.path: (sample.split, sample.defect_type, *(mask.name for mask in sample.masks))
        for sample in category.samples
    }


# Each layout has the paths that are not samples, and the expected manifest.
DIRECTORY_LAYOUTS = {
    "mvtec": (
        ["ground_truth/cut/1_mask.png", "ground_truth/cut/10_mask.png", "license.txt"],
        {"train/good/0.png": ("train", None), "test/good/0.png": ("test", None),
         "test/cut/1.png": ("test", "cut", "1_mask.png"), "test/cut/10.png": ("test", "cut", "10_mask.png")},
    ),
    "btad": (
        ["ground_truth/ko/0.png"],
        {"train/ok/0.bmp": ("train", None), "test/ok/0.bmp": ("test", None), "test/ko/0.bmp": ("test", "ko", "0.png")},
    ),
    "loco": (
        ["ground_truth/logical/000/000.png", "ground_truth/logical/000/001.png"],
        {"train/good/000.png": ("train", None), "validation/good/000.png": ("validation", None),
         "test/logical/000.png": ("test", "logical", "000.png", "001.png")},
    ),
    "mvtec2": (
        ["test_public/ground_truth/bad/0_regular_mask.png", "test_private/0.png", "test_private_mixed/0.png"],
        {"train/good/0.png": ("train", None), "validation/good/0.png": ("validation", None),
         "test_public/good/0.png": ("test", None),
         "test_public/bad/0_regular.png": ("test", "bad", "0_regular_mask.png")},
    ),
    "converted visa": (
        ["ground_truth/test/bad/0.png"],
        {"train/good/0.JPG": ("train", None), "test/bad/0.JPG": ("test", "bad", "0.png")},
    ),
    "no splits": (
        ["masks/0.png", "Scratch/1_mask.png", "Scratch/2.png"],
        {"OK/0.webp": (None, None), "Dent/0.tif": (None, "Dent", "0.png"),
         "Scratch/1.jpeg": (None, "Scratch", "1_mask.png"), "Scratch/2.jpg": (None, "Scratch", "2.png")},
    ),
}  # fmt: skip
SYSTEM_FILES = (".DS_Store", "train/good/._0.png", "train/good/Thumbs.db", "train/good/.ipynb_checkpoints/0.png")
SYSTEM_FILES_WITHOUT_SPLITS = ("OK/._0.webp", ".ipynb_checkpoints/1.png")


@pytest.mark.parametrize("layout", DIRECTORY_LAYOUTS)
def test_read_dataset_accepts_root_or_category_directory(layout, tmp_path):
    other_paths, expected = DIRECTORY_LAYOUTS[layout]
    system_files = SYSTEM_FILES_WITHOUT_SPLITS if layout == "no splits" else SYSTEM_FILES
    directory = create_empty_files(
        tmp_path / ".hidden/it's [a] naïve 数据/part", *expected, *other_paths, *system_files
    )
    assert read_manifest(directory) == expected
    assert read_manifest(directory.parent) == expected


def test_read_dataset_normalizes_unicode_and_keeps_symlink_names(tmp_path):
    create_empty_files(tmp_path / "target", "Good/cafe\u0301.png")
    (tmp_path / "part").mkdir()
    (tmp_path / "part/Train").symlink_to(tmp_path / "target")
    assert read_manifest(tmp_path / "part") == {"Train/Good/caf\u00e9.png": (None, None)}


def test_read_dataset_reads_visa(tmp_path):
    create_empty_files(tmp_path, "split_csv/1cls.csv", "candle/Data/x")
    (tmp_path / "split_csv/1cls.csv").write_bytes(
        b"object,split,label,image,mask\r\ncandle,train,normal,candle/Data/Images/Normal/0.JPG,\r\n"
        b"candle,test,anomaly,candle/Data/Images/Anomaly/0.JPG,candle/Data/Masks/Anomaly/0.png\r\n"
    )
    expected = {"Data/Images/Normal/0.JPG": ("train", None), "Data/Images/Anomaly/0.JPG": ("test", "defect", "0.png")}
    assert read_manifest(tmp_path) == expected
    assert read_manifest(tmp_path / "candle", layout="visa") == expected


def test_real_iad_groups_views_and_labels_unmasked_view_normal(tmp_path):
    def create_view(image_path, anomaly_class, mask_path=None):
        return {"category": "usb", "image_path": image_path, "anomaly_class": anomaly_class, "mask_path": mask_path}

    index = {
        "meta": {},
        "train": [create_view("OK/S1/c1.jpg", "OK")],
        "test": [create_view("NG/BX/S2/c1.jpg", "BX", "NG/BX/S2/c1.png"), create_view("NG/BX/S2/c2.jpg", "BX")],
    }
    create_empty_files(tmp_path, "realiad_256/usb/OK/S1/c1.jpg", "realiad_jsons/realiad_jsons/usb.json")
    (tmp_path / "realiad_jsons/realiad_jsons/usb.json").write_text(json.dumps(index))
    (category,) = read_dataset(tmp_path).categories
    assert [(sample.group, sample.is_anomaly, len(sample.masks)) for sample in category.samples] == [
        ("NG/BX/S2", True, 1),
        ("NG/BX/S2", False, 0),
        ("OK/S1", False, 0),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "image,label,mask,group\na/1.png,good,,1.1\na/2.png,defect,m.png,1.10\n",
        "\ufeffImage;LABEL;Mask;Group\r\na\\1.png;OK;;1.1\r\n\r\n;;;\r\na\\2.png;NG;m.png;1.10\r\n",
        'group\timage\tlabel\tmask\n1.1\t"a/1.png"\t0\t\n1.10\t./a/2.png\t1\tm.png',
    ],
)
def test_read_dataset_accepts_csv_dialects(text, tmp_path):
    table_file = tmp_path / "parts.csv"
    table_file.write_bytes(text.encode())
    assert read_manifest(table_file) == {"a/1.png": (None, None), "a/2.png": (None, "defect", "m.png")}
    assert [sample.group for sample in read_dataset(table_file).categories[0].samples] == ["1.1", "1.10"]


def test_read_dataset_reads_parquet_with_categories_and_splits(tmp_path):
    columns = {
        "image": ["1.png", "2.png", "3.png"],
        "label": [0, 1, 0],
        "split": ["train", "test", "train"],
        "category": ["a", "a", "b"],
        "defect_type": [None, "cut", None],
    }
    table_file = tmp_path / "parts.parquet"
    pq.write_table(pa.table(columns), table_file)
    assert read_manifest(table_file, category_names=["a"]) == {"1.png": ("train", None), "2.png": ("test", "cut")}


def test_read_dataset_collects_all_table_issues(tmp_path):
    table_file = tmp_path / "parts.csv"
    table_file.write_text("image,label,split\n1.png,maybe,train\n2.png,bad,later\n3.png,ok,test\n3.png,ok,test\n")
    issues = "\n".join(map(str, read_dataset(table_file).categories[0].problems))
    assert "the label 'maybe' (1 row)" in issues
    assert "row 3: the split 'later'" in issues
    assert "3.png is listed 2 times" in issues


def test_read_dataset_without_images_describes_expected_layout(tmp_path):
    with pytest.raises(InputError, match="train/good"):
        read_dataset(create_empty_files(tmp_path, "notes/1.md"))


def test_read_dataset_rejects_table_without_rows(tmp_path):
    (tmp_path / "parts.csv").write_text("image,label\n")
    with pytest.raises(InputError, match="a header but no rows"):
        read_dataset(tmp_path / "parts.csv")


def test_legacy_layout_alias_is_accepted_only_from_stored_context(tmp_path):
    directory = create_empty_files(tmp_path / "part", "good/1.png", "bad/1.png")
    with pytest.raises(InputError, match="--layout must be one of folders, table, visa, realiad, got 'mvtec'"):
        read_dataset(directory, layout="mvtec")
    source = DataSource.from_context({"data": str(directory), "layout": "mvtec"}, "part")
    assert source.load_dataset().categories[0].layout == "folders"


def test_iter_files_recursively_skips_hidden_files_and_symlink_cycles(tmp_path):
    root = create_empty_files(tmp_path / "maps", "a/1.NPY", "a/._1.npy", "a/1.txt", ".cache/2.npy", "b.npy")
    (root / "a/cycle").symlink_to(root)
    assert list(iter_files_recursively(root, [".npy"])) == [root / "a/1.NPY", root / "b.npy"]
