"""Time `scan` on 20,000 images in the most expensive dataset layouts.

python benchmarks/scan.py
"""

import io
import json
from functools import partial

import numpy as np
from PIL import Image

import fairad
from harness import (
    create_parent_directory,
    create_temporary_directory,
    measure_cli_best_of_three,
    print_result,
    time_call,
)


def encode_png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


_IMAGE_COUNT = 20_000
_IMAGE = encode_png(np.random.default_rng(0).integers(0, 255, (256, 256), np.uint8))
_EMPTY_MASK = encode_png(np.zeros((256, 256), np.uint8))
_DEFECT_MASK = encode_png(np.pad(np.full((16, 16), 255, np.uint8), 120))
_LABELME_ANNOTATION = json.dumps({"shapes": [{"label": "cut", "points": [[1, 1], [9, 1], [9, 9]]}]}).encode()


def build_mvtec_files(index):
    if index % 4:
        return {f"train/good/{index}.png": _IMAGE}
    if index % 8:
        return {f"test/cut/{index}.png": _IMAGE, f"ground_truth/cut/{index}_mask.png": _DEFECT_MASK}
    return {f"test/good/{index}.png": _IMAGE}


def build_mask_labeled_files(index):
    stem = f"item{index // 8}/{index % 8}"
    return {f"{stem}.png": _IMAGE, f"{stem}_label.png": _EMPTY_MASK if index % 8 else _DEFECT_MASK}


def build_labelme_files(index):
    files = {f"data/{index}.png": _IMAGE}
    if index % 3 == 0:
        files[f"label/{index}.json"] = _LABELME_ANNOTATION
    return files


def main():
    layouts = {
        "the MVTec layout": build_mvtec_files,
        "2,500 directories, labeled by masks": build_mask_labeled_files,
        "the LabelMe layout": build_labelme_files,
    }
    for layout_name, build_files in layouts.items():
        with create_temporary_directory() as directory:
            for index in range(_IMAGE_COUNT):
                for path, content in build_files(index).items():
                    create_parent_directory(directory / path).write_bytes(content)
            measurement = measure_cli_best_of_three("scan", directory)
            print_result(f"scan of {_IMAGE_COUNT:,} images in {layout_name}", measurement)
            seconds, result = time_call(partial(fairad.scan, directory))
            assert len(result.images) == _IMAGE_COUNT
            print_result("  from Python", f"{seconds:.2f} s")


if __name__ == "__main__":
    main()
