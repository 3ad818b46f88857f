"""Builders of small synthetic datasets that release 0.1.0 misread. Each writes one dataset under `root`.

A normal image is a noisy gray gradient, and a defect is a bright 16×16 square, so any detector separates them.
"""

import json
from itertools import count
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image

from helpers import save_image

CASE_BUILDERS = {}


def register_case(builder):
    CASE_BUILDERS[builder.__name__.removeprefix("build_")] = builder
    return builder


def generate_mask(seed):
    mask = np.zeros((128, 128), np.uint8)
    top = 12 + seed % 7
    left = 19 + seed % 11
    mask[top : top + 16, left : left + 16] = 255
    return mask


def generate_image(seed, is_anomalous=False):
    image = 100 + np.linspace(0, 40, 128) + np.random.default_rng(seed).normal(0, 4, (128, 128))
    if is_anomalous:
        image += 70 * (generate_mask(seed) > 0)
    return image.astype(np.uint8)


def write_images(directory, image_count, first_seed, is_anomalous=False, name="{:03}.png", mask_path=None, **options):
    """`name` and `mask_path` are formatted with the index of each image. `options` are passed to Pillow."""
    for index in range(image_count):
        seed = first_seed + index
        save_image(directory / name.format(index), generate_image(seed, is_anomalous), **options)
        if mask_path:
            mask = generate_mask(seed) if is_anomalous else np.zeros((128, 128), np.uint8)
            save_image(Path(str(mask_path).format(index)), mask)


def write_mvtec_layout(root, mask_path="ground_truth/bad/{:03}_mask.png"):
    write_images(root / "train/good", 30, 0)
    write_images(root / "test/good", 6, 100)
    write_images(root / "test/bad", 6, 200, is_anomalous=True, mask_path=mask_path and root / mask_path)


def rewrite_images(root, write_image, suffix=".png"):
    """Replace each image by what `write_image(file, pixels)` writes."""
    for file in [*root.glob("train/*/*.png"), *root.glob("test/*/*.png")]:
        pixels = np.asarray(Image.open(file))
        file.unlink()
        write_image(file.with_suffix(suffix), pixels)


# Normal images and masks that can be mistaken for anomalous images.


@register_case
def build_several_normal_directories(root):
    write_images(root / "good", 44, 0)
    write_images(root / "OK_parts", 8, 100)
    write_images(root / "good_batch2", 8, 150)
    write_images(root / "NG", 6, 200, is_anomalous=True)


@register_case
def build_nested_label_directories(root):
    write_mvtec_layout(root, mask_path=None)
    write_images(root / "test/night_shift/good", 6, 300)
    write_images(root / "test/night_shift/bad", 3, 400, is_anomalous=True)


@register_case
def build_masks_in_test_directory(root):
    write_mvtec_layout(root, mask_path="test/bad/{:03}_mask.png")


@register_case
def build_mvtec_3d_layout(root):
    for name, image_count, first_seed in (("train/good", 30, 0), ("test/good", 6, 100), ("test/cut", 6, 200)):
        directory = root / name
        mask_path = directory / "gt/{:03}.png" if name.startswith("test") else None
        write_images(directory / "rgb", image_count, first_seed, is_anomalous=name == "test/cut", mask_path=mask_path)
        (directory / "xyz").mkdir()
        for index in range(image_count):
            points = np.random.default_rng(first_seed + index).random((32, 32, 3), np.float32)
            tifffile.imwrite(directory / f"xyz/{index:03}.tiff", points, photometric="rgb")


@register_case
def build_unlabeled_directory(root):
    write_images(root / "good", 45, 0)
    write_images(root / "bad", 6, 200, is_anomalous=True)
    write_images(root / "unsorted", 10, 300)


# Files that can be silently ignored.


@register_case
def build_other_image_formats(root):
    write_mvtec_layout(root)
    write_images(root / "test/good", 3, 300, name="a{}.jfif", format="JPEG")
    write_images(root / "test/good", 3, 310, name="b{}.pgm")
    write_images(root / "test/good", 3, 320, name="c{}.gif")


@register_case
def build_directory_named_valid(root):
    write_mvtec_layout(root)
    write_images(root / "valid/good", 10, 300)


@register_case
def build_second_category_with_other_layout(root):
    write_mvtec_layout(root / "washer", mask_path=None)
    write_images(root / "gear/OK_parts", 45, 300)
    write_images(root / "gear/NG", 6, 400, is_anomalous=True)


@register_case
def build_duplicate_file_stems(root):
    write_images(root / "good", 40, 0, name="{:03}.jpg")
    write_images(root / "good", 10, 100)
    write_images(root / "bad", 6, 200, is_anomalous=True)


@register_case
def build_broken_symlink(root):
    write_mvtec_layout(root)
    (root / "test/scratch").symlink_to(root / "unmounted")


@register_case
def build_second_mask(root):
    write_mvtec_layout(root)
    save_image(root / "ground_truth/bad/000_mask_2.png", generate_mask(200)[::-1, ::-1].copy())


@register_case
def build_normal_image_with_nonempty_mask(root):
    write_mvtec_layout(root)
    save_image(root / "ground_truth/good/000_mask.png", generate_mask(200))


# Pixels that can be decoded incorrectly.


@register_case
def build_low_intensity_jpeg_masks(root):
    write_mvtec_layout(root, mask_path=None)
    colors = [(255, 255, 255), (128, 0, 0), (128, 0, 0), (0, 128, 0), (38, 38, 38), (255, 0, 0)]
    for index, color in enumerate(colors):
        mask = (generate_mask(200 + index) > 0)[..., None] * np.uint8(color)
        save_image(root / f"ground_truth/bad/{index:03}_mask.jpg", mask)


@register_case
def build_palette_with_ignore_index(root):
    write_mvtec_layout(root, mask_path=None)
    for index in range(6):
        class_ids = generate_mask(200 + index) // 255
        class_ids[90:120, 90:120] = 255
        mask = Image.frombytes("P", (128, 128), class_ids.tobytes())
        mask.putpalette([0, 0, 0, 128, 0, 0] + [0] * 759 + [224, 224, 192])
        save_image(root / f"ground_truth/bad/{index:03}_mask.png", mask)


@register_case
def build_multi_page_tiffs(root):
    write_mvtec_layout(root)
    seeds = count(5000)

    def write_two_pages(file, pixels):
        tifffile.imwrite(file, np.stack([generate_image(next(seeds)), pixels]), photometric="minisblack")

    rewrite_images(root, write_two_pages, ".tif")


@register_case
def build_image_in_alpha_channel(root):
    write_mvtec_layout(root)
    rewrite_images(root, lambda file, pixels: save_image(file, np.dstack([np.zeros((128, 128, 3), np.uint8), pixels])))


@register_case
def build_mixed_bit_depths(root):
    """`parts` has 12-bit values, and `new/shifted.png` has 16-bit values."""
    write_mvtec_layout(root / "parts")
    rewrite_images(root / "parts", lambda file, pixels: save_image(file, pixels.astype(np.uint16) * 16))
    save_image(root / "new/shifted.png", generate_image(101).astype(np.uint16) * 256)


# Valid inputs that can be rejected.


@register_case
def build_anomalies_in_validation(root):
    write_mvtec_layout(root)
    write_images(root / "val/normal", 6, 300)
    write_images(root / "val/abnormal", 4, 400, is_anomalous=True)


@register_case
def build_labelme_annotations(root):
    write_images(root / "good", 45, 0)
    write_images(root / "bad", 6, 200, is_anomalous=True)
    for index in range(6):
        y, x = (int(indices.min()) for indices in generate_mask(200 + index).nonzero())
        points = [[x, y], [x + 16, y], [x + 16, y + 16], [x, y + 16]]
        shape = {"label": "spot", "shape_type": "polygon", "points": points}
        annotation = {"shapes": [shape], "imagePath": f"{index:03}.png", "imageHeight": 128, "imageWidth": 128}
        (root / f"bad/{index:03}.json").write_text(json.dumps(annotation))


@register_case
def build_one_empty_mask(root):
    write_mvtec_layout(root)
    save_image(root / "ground_truth/bad/000_mask.png", np.zeros((128, 128), np.uint8))


@register_case
def build_several_views_per_group(root):
    """MVTec AD 2's layout: 4 normal and 4 anomalous test groups, each under three lighting conditions."""
    write_images(root / "train/good", 30, 0, name="{:03}_regular.png")
    write_images(root / "validation/good", 6, 50, name="{:03}_regular.png")
    test_directory = root / "test_public"
    for view_index, lighting in enumerate(("regular", "overexposed", "shift_1")):
        stem = "{:03}_" + lighting
        mask_path = test_directory / f"ground_truth/bad/{stem}_mask.png"
        write_images(test_directory / "good", 4, 100 + 10 * view_index, name=f"{stem}.png")
        write_images(
            test_directory / "bad", 4, 200 + 10 * view_index, is_anomalous=True, name=f"{stem}.png", mask_path=mask_path
        )


# Inputs of the leakage audit.


@register_case
def build_similar_outlines(root):
    """Ellipses on black with similar outlines and independent textures."""
    y, x = np.mgrid[:128, :128]
    for name, image_count, first_seed in (("train/good", 30, 10400), ("test/good", 6, 3300), ("test/bad", 6, 3200)):
        for index in range(image_count):
            rng = np.random.default_rng(first_seed + index)
            is_inside = ((y - 64) / rng.uniform(28, 32)) ** 2 + ((x - 64) / rng.uniform(18, 21)) ** 2 < 1
            texture = 150 + cv2.GaussianBlur(rng.normal(0, 40, (128, 128)), (0, 0), 1.2)
            save_image(root / name / f"{index:03}.png", (texture * is_inside).clip(0, 255).astype(np.uint8))


@register_case
def build_overlapping_patches(root):
    """Each normal test image shares at least half of its pixels with one training image."""
    scenes = []
    for seed in range(36):
        texture = cv2.GaussianBlur(np.random.default_rng(seed).normal(0, 60, (128, 256)), (0, 0), 1.2)
        scenes.append((120 + texture).clip(0, 255).astype(np.uint8))
    for index in range(30):
        save_image(root / f"train/good/{index:03}.png", scenes[index][:, :128])
    for index, offset in enumerate((16, 16, 32, 32, 64, 64)):
        save_image(root / f"test/good/{index:03}.png", scenes[index][:, offset : offset + 128])
        save_image(root / f"test/bad/{index:03}.png", np.maximum(scenes[30 + index][:, :128], generate_mask(index)))
