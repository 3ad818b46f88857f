"""An image is normal only on evidence: every label file gives the true labels, or an error that names it."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fairad
from annotation_writers import IMAGE_SIZE, WRITERS, DatasetSpec
from fairad.data.dataset import DataSource
from fairad.data.ground_truth import read_defect_mask
from fairad.data.manifest import AnnotationCounts
from helpers import save_image

PATH_PREFIXES = ["", "./", "images/", "/data/upload/7/", "..\\..\\server\\media\\", "C:\\Users\\zoé\\", "s3://bucket/"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]
CVAT_TEMPLATE = '<annotations><image name="a1.png" width="16" height="16">{}</image></annotations>'


def create_dataset(format_name=None, root="dataset", **fields):
    spec = DatasetSpec(Path(root).absolute(), **fields)
    spec.write_images()
    if format_name:
        WRITERS[format_name](spec)
    return spec


def scan_labels(spec, **options):
    rows = fairad.scan(spec.root, **options).images.to_pylist()
    return {row["image"].removeprefix(f"{spec.directory}/"): row["label"] == "defect" for row in rows}


def read_first_mask(data, **options):
    (category,) = DataSource(data, **options).load_dataset().categories
    assert category.problems == []
    sample = next(sample for sample in category.samples if sample.is_anomaly)
    return read_defect_mask(sample, (IMAGE_SIZE, IMAGE_SIZE), 1, category.normal_classes)


def edit_coco(spec, edit):
    document = json.loads((spec.root / "result.json").read_text())
    edit(document)
    spec.write_text("result.json", json.dumps(document))


@pytest.mark.parametrize("example_count", [40, pytest.param(500, marks=pytest.mark.slow)])
def test_scan_returns_true_labels_or_input_error(example_count):
    outcomes = []

    @settings(max_examples=example_count, derandomize=True)
    @given(
        format_name=st.sampled_from(list(WRITERS)),
        labels=st.lists(st.booleans(), max_size=3),
        stem=st.sampled_from(["a", "Part é ", "00", "x_jpg.rf."]),
        directory=st.sampled_from(["images", "train"]),
        prefix=st.sampled_from(PATH_PREFIXES),
        convert_case=st.sampled_from([str, str.upper, str.lower]),
        convert_id=st.sampled_from([int, str, float]),
        encoding=st.sampled_from(ENCODINGS),
        remaining_fraction=st.sampled_from([1] * 15 + [0, 0.2, 0.5, 0.8, 0.97]),
    )
    def check_dataset(format_name, labels, stem, remaining_fraction, **fields):
        labels_by_name = {f"{stem}{index}.png": label for index, label in enumerate([False, *labels, True])}
        with tempfile.TemporaryDirectory() as root:
            spec = create_dataset(root=root, labels=labels_by_name, **fields)
            file = WRITERS[format_name](spec)[-1]
            content = file.read_bytes()
            # An empty YOLO file is valid, and means that the image is normal.
            is_damaged = remaining_fraction < 1 and (format_name, remaining_fraction) != ("yolo", 0)
            if is_damaged:
                file.write_bytes(content[: int(len(content) * remaining_fraction)])
            try:
                actual_labels = scan_labels(spec)
            except fairad.InputError as error:
                assert is_damaged, error
                assert file.name in str(error)
                outcomes.append(False)
            else:
                assert actual_labels == labels_by_name
                outcomes.append(True)

    check_dataset()
    assert np.mean(outcomes) > 0.5


@pytest.mark.parametrize("format_name", WRITERS)
@pytest.mark.parametrize(("encoding", "convert_id"), [("utf-8", str), ("utf-16", float)])
def test_scan_reads_format_with_server_prefix_and_other_case(format_name, encoding, convert_id):
    fields = {"prefix": "..\\server\\7\\", "convert_case": str.upper, "convert_id": convert_id, "encoding": encoding}
    spec = create_dataset(format_name, **fields)
    assert scan_labels(spec) == spec.labels


@pytest.mark.parametrize("format_name", ["coco", "cvat", "roboflow_boxes"])
def test_directory_and_table_give_same_box(format_name):
    spec = create_dataset(format_name, prefix="/upload/", convert_case=str.upper)
    fairad.scan(spec.root, out="table.csv")
    for data in (spec.root, "table.csv"):
        np.testing.assert_array_equal(read_first_mask(data).pixels, np.pad(np.ones((4, 4), bool), (2, 10)))


@pytest.mark.parametrize("format_name", ["roboflow_multi_label", "metadata_csv"])
def test_label_table_applies_to_its_own_split_and_is_no_mask(format_name):
    create_dataset(format_name, directory="train")
    spec = create_dataset(format_name, directory="valid", labels={"a0.png": True, "a1.png": False})
    (category,) = DataSource(spec.root).load_dataset().categories
    assert [sample.path for sample in category.samples if sample.is_anomaly] == ["train/a1.png", "valid/a0.png"]
    assert not category.has_masks


def test_scan_reads_cvat_subsets_above_the_category():
    spec = create_dataset(labels={"Train/1.png": False, "Validation/1.png": True})
    box = '<box label="cut" xtl="1" ytl="1" xbr="5" ybr="5"/>'
    images = f'<image name="1.png" subset="Train"/><image name="1.png" subset="Validation">{box}</image>'
    spec.write_text("annotations.xml", f"<annotations>{images}</annotations>")
    assert scan_labels(spec) == spec.labels


def test_scan_applies_one_file_to_several_categories():
    labels = {"bolt/train/1.png": False, "bolt/test/1.png": True, "nut/train/1.png": False, "nut/test/1.png": False}
    spec = create_dataset("coco", labels=labels, prefix="/upload/")
    assert scan_labels(spec) == labels


def test_scan_merges_image_listed_twice_and_counts_annotations():
    spec = create_dataset("coco", labels={"a0.png": False, "a1.png": True, "a2.png": True})
    edit_coco(spec, lambda document: document["images"].append({"id": 9, "file_name": "a1.png"}))
    assert scan_labels(spec) == spec.labels
    (category,) = DataSource(spec.root, skip="a2.png").load_dataset().categories
    assert category.annotation_counts == AnnotationCounts(read=2, matched=1, excluded=1)


def test_scan_rejects_unlisted_image_unless_good_names_the_file():
    spec = create_dataset("coco", directory="train")
    edit_coco(spec, lambda document: document["images"].pop())
    with pytest.raises(fairad.InputError, match=r"result.json does not list 1 image: train/a2.png.*--good result.json"):
        scan_labels(spec)
    assert scan_labels(spec, good="result.json") == spec.labels


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda document: document["annotations"][0].update(image_id=7), "image_id 7, which is not in"),
        (lambda document: document["images"][0].update(id=1), "two images have the id 1"),
        (lambda document: document["images"][1].update(file_name="b.png"), "b.png in result.json annotates an image"),
        (lambda document: document["images"][2].update(file_name="x/a1.png"), "does not list"),
    ],
)
def test_scan_rejects_unmatched_coco_annotation(edit, message):
    spec = create_dataset("coco")
    edit_coco(spec, edit)
    with pytest.raises(fairad.InputError, match=message):
        scan_labels(spec)


def test_scan_rejects_name_that_matches_two_images():
    spec = create_dataset("coco", directory="left")
    create_dataset(directory="right")
    with pytest.raises(fairad.InputError, match=r"a0.png in result.json, which could belong to left/a0.png, right/"):
        scan_labels(spec)


def test_coco_uses_rotated_box_for_empty_segmentation():
    spec = create_dataset("coco")
    fields = {"segmentation": [[]], "bbox": [2, 6, 12, 4], "attributes": {"rotation": 90}}
    edit_coco(spec, lambda document: document["annotations"][0].update(fields))
    mask = read_first_mask(spec.root)
    np.testing.assert_array_equal(mask.pixels, np.pad(np.ones((12, 4), bool), ((2, 2), (6, 6))))
    assert mask.decoding_rule == "box"


@pytest.mark.parametrize(
    ("element", "inside", "outside"),
    [
        ('<box label="cut" xtl="1" ytl="7" xbr="15" ybr="9" rotation="45"/>', (11, 11), (4, 11)),
        ('<ellipse label="cut" cx="8" cy="8" rx="6" ry="2" rotation="90"/>', (13, 8), (8, 13)),
        ('<polygon label="cut" points="0,0;9,0;0,9"/>', (2, 2), (8, 8)),
        ('<mask label="cut" left="4" top="2" width="3" height="2" rle="1, 3, 2"/>', (3, 4), (2, 4)),
    ],
)
def test_cvat_shape_is_rasterized(element, inside, outside):
    spec = create_dataset(labels={"a1.png": True})
    spec.write_text("annotations.xml", CVAT_TEMPLATE.format(element))
    pixels = read_first_mask(spec.root).pixels
    assert pixels[inside]
    assert not pixels[outside]


def test_labelme_background_shape_is_a_hole():
    spec = create_dataset()
    shapes = [
        {"label": "cut", "shape_type": "rectangle", "points": [[2, 2], [11, 11]]},
        {"label": "_background_", "shape_type": "rectangle", "points": [[4, 4], [7, 7]]},
    ]
    spec.write_text("images/a1.json", json.dumps({"shapes": shapes}))
    assert read_first_mask(spec.root).pixels.sum() == 10 * 10 - 4 * 4


def test_labelme_flag_is_a_defect_beside_a_normal_flag_and_otherwise_ambiguous():
    spec = create_dataset()
    spec.write_text("images/a1.json", json.dumps({"shapes": [], "flags": {"crack": True, "ok": False}}))
    with pytest.raises(fairad.InputError, match=r"'crack' in a1.json .* --bad crack"):
        scan_labels(spec)
    assert scan_labels(spec, bad="crack") == spec.labels
    spec.write_text("images/a0.json", json.dumps({"shapes": [], "flags": {"crack": False, "ok": True}}))
    assert scan_labels(spec) == spec.labels


def test_scan_rejects_numeric_labels_unless_options_name_them():
    spec = create_dataset(directory="train")
    spec.write_csv("metadata.csv", "file_name,label", "0", "1")
    with pytest.raises(fairad.InputError, match=r"'0', '1' in train/metadata.csv"):
        scan_labels(spec)
    assert scan_labels(spec, good="1", bad="0") == spec.labels


def test_scan_rejects_table_that_contradicts_directory():
    spec = create_dataset("metadata_csv", directory="good")
    with pytest.raises(fairad.InputError, match=r"good/a1.png has another label in good/metadata.csv"):
        scan_labels(spec)


@pytest.mark.parametrize("name", ["normal_crack", "broken_or_good"])
def test_scan_rejects_partly_normal_class(name):
    spec = create_dataset("coco", labels={"a0.png": False, "a1.png": True})
    edit_coco(spec, lambda document: document["categories"][1].update(name=name))
    with pytest.raises(fairad.InputError, match=f"--bad {name}"):
        scan_labels(spec)
    assert scan_labels(spec, bad=name) == spec.labels


@pytest.mark.parametrize(("class_name", "options"), [("No Defect", {}), ("weld seam", {"good": "weld seam"})])
def test_class_table_excludes_normal_class_from_masks(class_name, options):
    spec = create_dataset(directory="train")
    spec.write_text("train/_classes.csv", f"Pixel Value, Class\n0, background\n1, crack\n2, {class_name}\n")
    for name, is_anomaly in spec.labels.items():
        class_ids = np.full((IMAGE_SIZE, IMAGE_SIZE), 2, np.uint8)
        class_ids[2:6, 2:6] = is_anomaly
        save_image(spec.root / "train" / name.replace(".", "_mask."), class_ids)
    assert scan_labels(spec, **options) == spec.labels
    assert read_first_mask(spec.root, **options).pixels.sum() == 4 * 4


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("train/a1.txt", "0 0.5 0.5"),
        ("train/a1.txt", "0 0.5 0.5 0.1 0.1\n0 0.5"),
        ("train/a1.json", ""),
        ("train/a1.json", '{"version": "5.0", "fla'),
        ("train/a1.xml", ""),
        ("train/a1.yaml", "defect: true"),
        ("train/_annotations.coco.json", ""),
        ("train/_annotations.csv", "filename,class,xmin,ymin,xmax,ymax\na"),
        ("defects.txt", "a1.png"),
        ("train.txt", "train/a0.png 0\ntrain/a1.png 1\n"),
        ("grades.csv", "id,grade\na0,0\na1,3\na2,0\n"),
        ("export.json", '[{"data": {"image": "/upload/A1.png"}, "choice": "crack"}]'),
        ("export.jsonl", '{"source-ref": "s3://bucket/a1.png", "class": 1}'),
    ],
)
def test_scan_rejects_unread_label_file(path, text):
    spec = create_dataset(directory="train")
    spec.write_text(path, text)
    with pytest.raises(fairad.InputError, match=path):
        scan_labels(spec)
    assert not any(scan_labels(spec, skip=path).values())


def test_scan_rejects_parquet_file_that_names_images():
    spec = create_dataset(directory="train")
    pq.write_table(pa.table({"file": list(spec.labels)}), spec.root / "grades.parquet")
    with pytest.raises(fairad.InputError, match=r"grades.parquet may hold labels"):
        scan_labels(spec)


def test_scan_ignores_split_lists_and_indexes_of_read_files():
    spec = create_dataset("labelme", labels={"a0.png": True, "a1.png": False})
    spec.write_text("train.txt", "images/a0.png\nimages/a1.png\n")
    spec.write_text("index.json", json.dumps({"a0.png": "a0.json", "a1.png": None}))
    assert scan_labels(spec) == spec.labels


def test_scan_rejects_yaml_with_nested_aliases():
    spec = create_dataset("yolo")
    levels = [f"l{level + 1}: &l{level + 1} [{', '.join([f'*l{level}'] * 9)}]" for level in range(12)]
    spec.write_text("data.yaml", "\n".join(["l0: &l0 [x]", *levels, "names: *l12"]))
    with pytest.raises(fairad.InputError, match=r"data.yaml is not a valid list of class names"):
        scan_labels(spec)


def test_scan_ignores_renamed_copy_of_image_and_mask():
    spec = create_dataset(labels={"a1.png": True})
    save_image(spec.root / "images/a1_GT.png", np.pad(np.full((4, 4), 255, np.uint8), 6))
    for file in list(spec.root.glob("images/*")):
        shutil.copyfile(file, file.with_stem(f"{file.stem} (copy)"))
    assert scan_labels(spec) == spec.labels
