"""Labels and masks read from LabelMe, YOLO, COCO and Pascal VOC annotations."""

import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_mask

import fairad
from fairad.data.dataset import DataSource
from fairad.data.ground_truth import read_defect_mask
from helpers import save_image

DEFECT_MASK = np.zeros((40, 60), bool)
DEFECT_MASK[5:20, 10:45] = True
VERTICES = [[10, 5], [44, 5], [44, 19], [10, 19]]
RLE_COUNTS = coco_mask.encode(np.asfortranarray(DEFECT_MASK, np.uint8))["counts"].decode()
VOC_XML = (
    "<annotation><size><width>60</width><height>40</height></size><object><name>cut</name>"
    "<bndbox><xmin>11</xmin><ymin>6</ymin><xmax>45</xmax><ymax>20</ymax></bndbox></object></annotation>"
)


def format_labelme(shape_type, points, label="cut"):
    shapes = [{"label": label, "shape_type": shape_type, "points": points}]
    return json.dumps({"shapes": shapes, "imageHeight": 40, "imageWidth": 60})


def format_coco(**annotation_fields):
    images = [{"id": image_id, "file_name": f"{image_id}.jpg", "height": 40, "width": 60} for image_id in (1, 2)]
    annotations = [{"image_id": 1, "category_id": 3, "bbox": [10, 5, 35, 15], **annotation_fields}]
    return json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 3, "name": "cut"}]})


def write_annotated_dataset(texts_by_path):
    """Write the images `1.jpg` and `2.jpg` with these annotation files, and return the dataset root."""
    root = Path("dataset")
    for image_id in (1, 2):
        pixels = np.random.default_rng(image_id).integers(0, 255, (40, 60), np.uint8)
        save_image(root / f"images/{image_id}.jpg", pixels)
    for path, text in {"data.yaml": "names: [cut, ok]", **texts_by_path}.items():
        (root / path).parent.mkdir(exist_ok=True)
        (root / path).write_text(text)
    return root


ANNOTATION_CASES = {
    "LabelMe polygon": ("images/1.json", format_labelme("polygon", VERTICES), "outline"),
    "LabelMe rectangle": ("label/1.json", format_labelme("rectangle", [[44, 19], [10, 5]]), "box"),
    "YOLO polygon": ("labels/1.txt", "0 " + " ".join(f"{x / 60} {y / 40}" for x, y in VERTICES), "outline"),
    "YOLO box": ("labels/1.txt", f"0 {27.5 / 60} {12.5 / 40} {35 / 60} {15 / 40}\r\n", "box"),
    "COCO polygon": ("annotations/all.json", format_coco(segmentation=[[10, 5, 45, 5, 45, 20, 10, 20]]), "outline"),
    "COCO RLE": (
        "images/_annotations.coco.json",
        format_coco(segmentation={"size": [40, 60], "counts": RLE_COUNTS}),
        "outline",
    ),
    "COCO box": ("instances.json", format_coco(), "box"),
    "Pascal VOC": ("Annotations/1.xml", VOC_XML, "box"),
}


@pytest.mark.parametrize("case", ANNOTATION_CASES)
def test_annotation_defines_label_and_mask(case):
    path, text, expected_rule = ANNOTATION_CASES[case]
    (category,) = DataSource(write_annotated_dataset({path: text})).load_dataset().categories
    assert category.problems == []
    assert [sample.defect_type for sample in category.samples] == ["cut", None]
    mask = read_defect_mask(category.samples[0], DEFECT_MASK.shape, orientation=1, normal_classes=())
    np.testing.assert_array_equal(mask.pixels, DEFECT_MASK)
    assert mask.decoding_rule == expected_rule


def test_scan_ignores_shapes_of_normal_classes():
    root = write_annotated_dataset(
        {"labels/1.txt": "1 0.5 0.5 0.9 0.9", "images/2.json": format_labelme("polygon", VERTICES, label="screw")}
    )
    assert fairad.scan(root).images["label"].to_pylist() == ["good", "defect"]
    assert fairad.scan(root, good="screw").images["label"].to_pylist() == ["good", "good"]


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("labels/2.json", format_labelme("polygon", VERTICES)[:-9], "cannot be read"),
        ("labels/2.txt", "0 27 12 35 15", "from 0 to 1"),
        ("labels/2.txt", "cut 10 5 45 20", "is not a LabelMe"),
        ("labels/two.json", format_labelme("polygon", VERTICES), "annotates an image that does not exist"),
    ],
)
def test_scan_rejects_unusable_annotation(path, text, message):
    root = write_annotated_dataset({"labels/1.json": format_labelme("polygon", VERTICES), path: text})
    with pytest.raises(fairad.InputError, match=message):
        fairad.scan(root)
