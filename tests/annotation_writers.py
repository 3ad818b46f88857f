"""Write one labeled dataset in each annotation format. Every writer returns the label files that it wrote."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from helpers import save_image

IMAGE_SIZE = 16
WRITERS = {}


@dataclass
class DatasetSpec:
    root: Path
    labels: dict[str, bool] = field(default_factory=lambda: {"a0.png": False, "a1.png": True, "a2.png": False})
    """Whether each image is anomalous, by its path below `directory`."""
    directory: str = "images"
    prefix: str = ""
    convert_case: Callable[[str], str] = str
    convert_id: Callable[[int], object] = int
    encoding: str = "utf-8"

    def write_images(self):
        for seed, name in enumerate(self.labels):
            pixels = np.random.default_rng(seed).integers(60, 200, (IMAGE_SIZE, IMAGE_SIZE), np.uint8)
            save_image(self.root / self.directory / name, pixels)

    def write_text(self, path, text):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding=self.encoding)
        return file

    def get_listed_labels(self):
        return [(self.prefix + self.convert_case(name), is_anomaly) for name, is_anomaly in self.labels.items()]

    def write_sidecars(self, directory, suffix, anomalous_text, normal_text):
        """Only every second normal image gets a sidecar."""
        return [
            self.write_text(
                f"{directory}/{self.convert_case(Path(name).stem)}{suffix}",
                anomalous_text if is_anomaly else normal_text,
            )
            for index, (name, is_anomaly) in enumerate(self.labels.items())
            if is_anomaly or index % 2 == 0
        ]

    def write_csv(self, name, header, anomalous_cells, normal_cells):
        rows = [f"{path},{anomalous_cells if label else normal_cells}\n" for path, label in self.get_listed_labels()]
        return [self.write_text(f"{self.directory}/{name}", "".join([header + "\n", *rows]))]


def register_writer(writer):
    WRITERS[writer.__name__.removeprefix("write_")] = writer
    return writer


@register_writer
def write_coco(spec):
    listed_labels = list(enumerate(spec.get_listed_labels()))
    document = {
        "images": [{"id": index, "file_name": path} for index, (path, _) in listed_labels],
        "annotations": [
            {"image_id": spec.convert_id(index), "category_id": spec.convert_id(int(label)), "bbox": [2, 2, 4, 4]}
            for index, (_, label) in listed_labels
            if label or index % 2
        ],
        "categories": [{"id": 0, "name": "good"}, {"id": 1, "name": "crack"}],
    }
    return [spec.write_text("result.json", json.dumps(document, ensure_ascii=False))]


@register_writer
def write_cvat(spec):
    box = '<box label="crack" xtl="2" ytl="2" xbr="6" ybr="6"/>'
    images = "".join(f'<image name="{path}">{box * label}</image>' for path, label in spec.get_listed_labels())
    return [spec.write_text("annotations.xml", f"<annotations><version>1.1</version>{images}</annotations>")]


@register_writer
def write_roboflow_boxes(spec):
    header = "filename,width,height,class,xmin,ymin,xmax,ymax"
    return spec.write_csv("_annotations.csv", header, "16,16,crack,2,2,6,6", "16,16,good,0,0,16,16")


@register_writer
def write_roboflow_multi_label(spec):
    return spec.write_csv("_classes.csv", "filename, defect, good", " 1, 0", " 0, 1")


@register_writer
def write_metadata_csv(spec):
    return spec.write_csv("metadata.csv", "file_name,label", "defect", "good")


@register_writer
def write_metadata_json_lines(spec):
    rows = [{"file_name": path, "label": "crack" if label else "good"} for path, label in spec.get_listed_labels()]
    return [spec.write_text(f"{spec.directory}/metadata.jsonl", "".join(json.dumps(row) + "\n" for row in rows))]


@register_writer
def write_labelme(spec):
    shape = {"label": "crack", "shape_type": "rectangle", "points": [[2, 2], [5, 5]]}
    return spec.write_sidecars(spec.directory, ".json", json.dumps({"shapes": [shape]}), json.dumps({"shapes": []}))


@register_writer
def write_voc(spec):
    box = "<bndbox><xmin>3</xmin><ymin>3</ymin><xmax>6</xmax><ymax>6</ymax></bndbox>"
    text = f'<annotation xmlns="urn:voc"><object><name>crack</name>{box}</object></annotation>'
    return spec.write_sidecars("Annotations", ".xml", text, "<annotation></annotation>")


@register_writer
def write_yolo(spec):
    spec.write_text("washers.yaml", "names:\n  0: crack\n  1: good\n")
    lines = (f"{spec.convert_id(class_id)} 0.25 0.25 0.25 0.25\n" for class_id in (0, 1))
    return spec.write_sidecars("labels", ".txt", *lines)
