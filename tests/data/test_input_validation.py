"""An unusual input gives the same result as a plain one, or an error that names the file and the cause."""

import io
import shutil
import struct
import zlib

import cv2
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from scipy.ndimage import gaussian_filter
from torchvision.transforms.v2.functional import resize as torchvision_resize

import fairad
from fairad.data.images import decode_image
from fairad.data.masks import decode_mask
from fairad.data.resize import resize_image
from helpers import copy_with_hard_links, read_stored_rows, save_image
from toy_detectors import MeanImage

COLOR_IMAGE = np.random.default_rng(0).integers(0, 2, (12, 20, 3), np.uint8) * 255
GRAY_IMAGE = COLOR_IMAGE[..., :1].repeat(3, axis=2)
COLOR_IMAGE_16_BIT = COLOR_IMAGE * np.uint16(16)
DEFECT_MASK = np.zeros((40, 60), bool)
DEFECT_MASK[5:20, 10:45] = True
EXIF_ROTATE_CLOCKWISE = 6


def encode_image(image, image_format="PNG", **options):
    if not isinstance(image, Image.Image):
        image = Image.fromarray(image)
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_with_exif_rotation(pixels):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = EXIF_ROTATE_CLOCKWISE
    return encode_image(np.rot90(pixels), exif=exif)


def create_palette_mask(mask):
    image = Image.fromarray(mask.astype(np.uint8)).convert("P")
    image.putpalette([68, 1, 84, 253, 231, 36])
    return image


def get_split_error(data):
    with pytest.raises(fairad.InputError) as error:
        fairad.split(data, out="lists")
    return str(error.value)


@pytest.fixture
def data(washer_dataset, tmp_path):
    """A copy of the washer dataset. Its files are hard links, so unlink one before rewriting it."""
    return copy_with_hard_links(washer_dataset, tmp_path / "washer")


IMAGE_CASES = {
    "bmp": (encode_image(COLOR_IMAGE, "BMP"), COLOR_IMAGE),
    "webp": (encode_image(COLOR_IMAGE, "WEBP", lossless=True), COLOR_IMAGE),
    "gray": (encode_image(COLOR_IMAGE[..., 0]), GRAY_IMAGE),
    "palette": (encode_image(Image.fromarray(COLOR_IMAGE).quantize(8)), COLOR_IMAGE),
    "rgba": (encode_image(Image.fromarray(COLOR_IMAGE).convert("RGBA")), COLOR_IMAGE),
    "cmyk": (encode_image(Image.fromarray(COLOR_IMAGE).convert("CMYK"), "TIFF"), COLOR_IMAGE),
    "exif": (encode_with_exif_rotation(COLOR_IMAGE), COLOR_IMAGE),
    "16-bit gray": (encode_image(COLOR_IMAGE[..., 0] * np.uint16(16)), GRAY_IMAGE * np.uint16(16)),
    "16-bit color": (cv2.imencode(".png", COLOR_IMAGE_16_BIT[..., ::-1])[1].tobytes(), COLOR_IMAGE_16_BIT),
}
MASK_CASES = {
    "0/1": DEFECT_MASK.astype(np.uint8),
    "0/255": DEFECT_MASK * np.uint8(255),
    "1-bit": DEFECT_MASK,
    "class ids": DEFECT_MASK * (np.arange(60, dtype=np.uint8) // 10 + 1),
    "236 to 254": DEFECT_MASK * (np.arange(60, dtype=np.uint8) // 4 + 236),
    "16-bit": DEFECT_MASK * np.uint16(65535),
    "palette with colored background": create_palette_mask(DEFECT_MASK),
    "rgb (1,0,0)": DEFECT_MASK[..., None] * np.array([1, 0, 0], np.uint8),
    "alpha only": DEFECT_MASK[..., None] * np.array([0, 0, 0, 255], np.uint8),
}


@pytest.mark.parametrize("case", IMAGE_CASES)
def test_decode_image_returns_oriented_rgb(case):
    content, expected = IMAGE_CASES[case]
    np.testing.assert_array_equal(decode_image(content, "image"), expected, strict=True)


@pytest.mark.parametrize("case", MASK_CASES)
def test_decode_mask_recovers_foreground(case):
    mask = decode_mask(encode_image(MASK_CASES[case]), "mask", DEFECT_MASK.shape)
    np.testing.assert_array_equal(mask.pixels, DEFECT_MASK)
    assert mask.decoding_rule == "not_background"


def test_decode_mask_thresholds_soft_edges_at_half_scale():
    soft_mask = gaussian_filter(DEFECT_MASK * 255.0, 1.5).round().astype(np.uint8)
    mask = decode_mask(encode_image(soft_mask), "mask", DEFECT_MASK.shape)
    np.testing.assert_array_equal(mask.pixels, soft_mask > 127)
    assert mask.decoding_rule == "half_scale"


@pytest.mark.parametrize(
    "content",
    [encode_with_exif_rotation(DEFECT_MASK), encode_image(np.rot90(DEFECT_MASK)), encode_image(DEFECT_MASK)],
    ids=["rotated with exif", "rotated without exif", "not rotated"],
)
def test_decode_mask_aligns_with_rotated_image(content):
    mask = decode_mask(content, "mask", DEFECT_MASK.shape, EXIF_ROTATE_CLOCKWISE)
    np.testing.assert_array_equal(mask.pixels, DEFECT_MASK)


@pytest.mark.parametrize("shape", [(90, 70), (20, 33)])
def test_resize_image_matches_torchvision(shape):
    pixels = np.random.default_rng(0).random((*shape, 3), np.float32)
    expected = torchvision_resize(torch.tensor(pixels).permute(2, 0, 1), [32, 32], antialias=True).permute(1, 2, 0)
    np.testing.assert_allclose(resize_image(pixels, 32, 32), expected, atol=1e-5)


def test_split_reports_all_invalid_files_in_one_error(data):
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 10_001, 8, 0, 0, 0, 0)
    oversized_png = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    invalid_files = [
        ("train/good/000.png", (data / "train/good/000.png").read_bytes()[:900], "is truncated"),
        ("train/good/001.png", b"", "is empty"),
        ("train/good/002.png", b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("test/good/000.png", oversized_png, "has more than 200 megapixels"),
        ("test/good/001.png", b"<html>", "is not a PNG"),
    ]
    for path, content, _ in invalid_files:
        (data / path).unlink()
        (data / path).write_bytes(content)
    (data / "ground_truth/dent/000_mask.png").unlink()
    save_image(data / "ground_truth/dent/002_mask.png", np.ones((30, 64), np.uint8))

    message = get_split_error(data)
    for path, _, cause in invalid_files:
        assert f"{path} {cause}" in message
    assert "dent/000.png is anomalous but has no mask" in message
    assert "002_mask.png of test/dent/002.png is 64×30" in message
    assert "--image-only" in message


def test_split_without_masks_uses_image_only_protocol(data):
    shutil.rmtree(data / "ground_truth")
    assert fairad.split(data, out="lists")["protocol"][0].as_py() == "fair-eval-v1+image_only"


def test_split_reports_vanishing_defects_and_suggests_resolution(data):
    tiny_mask = np.zeros((1024, 1024), np.uint8)
    tiny_mask[5:8, 5:8] = 255

    def replace_with_tiny_defect(index):
        image_file = data / f"test/dent/{index:03}.png"
        save_image(image_file, Image.open(image_file).resize((1024, 1024)))
        save_image(data / f"ground_truth/dent/{index:03}_mask.png", tiny_mask)

    replace_with_tiny_defect(0)
    summary_lines = []
    fairad.split(data, out="one_tiny_defect", on_scan=summary_lines.extend)
    assert "test/dent/000.png (too small)" in summary_lines[-1]

    for index in (1, 2, 3):  # more than a quarter of the anomalous images
        replace_with_tiny_defect(index)
    message = get_split_error(data)
    assert "4 of the 12 anomalous images" in message
    assert "--set protocol.resolution=384" in message
    assert len(fairad.split(data, out="lists", settings=["resolution=384"])) == 3


def test_split_reports_repeated_error_once_with_count(data):
    for file in data.glob("train/good/*"):
        file.unlink()
        file.touch()
    message = get_split_error(data)
    assert message.count("is empty") == 1
    assert "(40 in all" in message


def test_split_minimum_normal_count_includes_sampled_test_images(data):
    root = data.with_name("unsplit")
    copy_with_hard_links(data / "test/stain", root / "bad")
    normal_files = sorted((data / "train/good").iterdir())[:39]
    for image_count, file in enumerate(normal_files, start=1):
        save_image(root / "good" / file.name, Image.open(file))
        if image_count in (30, 38):
            expected = f"that takes 39 normal images, since 30% of them are tested, and there are {image_count}"
            assert expected in get_split_error(root)
    assert len(fairad.split(root, out="lists", unlinked=True)) == 3


def test_split_rejects_mvtec_category_without_masks(data):
    shutil.rmtree(data / "ground_truth")
    bottle = data.rename(data.with_name("bottle"))
    assert "has masks, and there are none" in get_split_error(bottle)


@pytest.mark.parametrize(
    ("removed_pattern", "message"),
    [
        ("test/good/*", "no normal test image"),
        ("test/good/00[1-9].png", "needs 2 normal test images"),
        ("train/good/0[123]*", "needs 5 validation images and has 2; that takes 27 normal training images"),
    ],
)
def test_split_reports_required_image_count(data, removed_pattern, message):
    for file in data.glob(removed_pattern):
        file.unlink()
    assert message in get_split_error(data)


def test_split_requires_own_data_for_mvtec_name_with_other_counts(data):
    bottle = data.rename(data.with_name("bottle"))
    assert "--own-data" in get_split_error(bottle)
    assert len(fairad.split(bottle, out="lists", own_data=True)) == 3


def test_leaked_training_image_is_rejected_or_dropped(data):
    save_image(data / "train/good/copy.bmp", Image.open(data / "test/good/003.png"))
    assert "train/good/copy.bmp leaks: it has the same pixels as test/good/003.png" in get_split_error(data)
    result = fairad.run(data, models=MeanImage(), image_only=True, drop_leaks=True)
    assert result.ok
    (summary,) = result.summary.to_pylist()
    assert summary["protocol"].endswith("+leaks_dropped")
    assert (summary["train_normal"], summary["val_normal"], summary["test_total"]) == (34, 6, 22)


@pytest.mark.slow
def test_run_metrics_are_independent_of_file_formats_and_names(baseline_result, data, tmp_path):
    root = data.rename(data.with_name("l'œuvre [1] 洗"))
    formats = [(".BMP", "RGB"), (".PNG", "RGBA"), (".tif", "RGB"), (".webp", "RGB")]
    for index, file in enumerate(sorted(root.glob("t*/*/*.png"))):
        suffix, mode = formats[index % len(formats)]
        image = Image.open(file).convert(mode)
        file.unlink()
        save_image(file.with_suffix(suffix), image, lossless=True)
    for index, file in enumerate(sorted(root.glob("ground_truth/*/*.png"))):
        mask = np.asarray(Image.open(file)) > 0
        save_image(file, create_palette_mask(mask) if index % 2 else mask.astype(np.uint8))
    (root / "train/good").rename(root / "train/Good")
    (root / "train/Good/._000.png").write_text("resource fork")

    result = fairad.run(root, models="patchcore", settings=["input_size=64"], warehouse=tmp_path / "it's w[1]")
    assert result.ok
    expected = [(row["metric"], row["value"]) for row in read_stored_rows(baseline_result, "metrics")]
    assert [(row["metric"], row["value"]) for row in result.metrics.to_pylist()] == expected


def test_run_scales_12_bit_images_by_white_level_of_fit_images(image_only_result, data):
    for file in data.glob("t*/*/*.png"):
        pixels = (np.asarray(Image.open(file)) * (4095 / 255)).round().astype(np.uint16)
        if file.match("test/stain/000.png"):  # a hot pixel in a test image must not change the scale
            pixels[0, 0] = 65535
        file.unlink()
        cv2.imwrite(file, pixels[..., ::-1])
    result = fairad.run(data, models=MeanImage(), image_only=True)
    expected_threshold = image_only_result.summary["threshold"][0].as_py()
    assert result.summary["threshold"][0].as_py() == pytest.approx(expected_threshold, rel=0.01)


def test_run_samples_test_set_without_splitting_groups(data, tmp_path):
    root = tmp_path / "unsplit"
    root.mkdir()
    (data / "train/good").rename(root / "good")
    (data / "test/stain").rename(root / "bad")
    group_rows = "".join(f"good/{index:03}.png,{index // 2}\n" for index in range(40))
    (tmp_path / "groups.csv").write_text(f"path,group\n{group_rows}")

    result = fairad.run(root, models=MeanImage(), image_only=True, groups="groups.csv")
    assert result.ok
    assert result.summary["protocol"][0].as_py() == "fair-eval-v1+drawn_test+grouped+image_only"
    partitions = {row["path"]: row["partition"] for row in read_stored_rows(result, "split_manifest")}
    for index in range(0, 40, 2):
        assert partitions[f"good/{index:03}.png"] == partitions[f"good/{index + 1:03}.png"]
    assert "enough_groups" in {row["check_id"] for row in result.verdict.with_status("warn")}
