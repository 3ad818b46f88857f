"""Bursts, video frames and re-encoded copies are one group, in every command."""

import hashlib
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import fairad
from fairad.data.images import decode_image, read_image
from fairad.leakage.repeated_frames import create_thumbnail, group_repeated_frames, load_thumbnails, save_thumbnails
from fairad.validation.requirements import format_requirement_result
from helpers import get_check_ids, read_stored_rows, require_real_data, save_image
from toy_detectors import MeanImage

SIZE = 128


def generate_texture(seed, size=SIZE):
    noise = np.random.default_rng(seed).normal(0, 60, (size, size))
    return 120 + cv2.GaussianBlur(noise, (0, 0), 1.2)


def capture_frame(scene, rng, sigma=0, gain=1):
    noise = rng.normal(0, sigma, scene.shape[:2] + (1,) * (scene.ndim - 2))
    return (scene * gain + noise).round().clip(0, 255).astype(np.uint8)


def encode_thumbnail(pixels, quality=None):
    _, buffer = (
        cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality]) if quality else cv2.imencode(".png", pixels)
    )
    return create_thumbnail(decode_image(buffer.tobytes(), "image"), buffer.tobytes())


def assert_bursts_are_grouped(scenes, frame_count, sigma, quality):
    rng = np.random.default_rng(0)
    thumbnails = [
        encode_thumbnail(capture_frame(scene, rng, sigma, rng.uniform(0.97, 1.03)), quality)
        for scene in scenes
        for _ in range(frame_count)
    ]
    assert group_repeated_frames(thumbnails) == [index - index % frame_count for index in range(len(thumbnails))]


def write_textures(directory, seeds, format_name=str):
    for seed in seeds:
        pixels = generate_texture(seed).astype(np.uint8)
        if directory.name == "bad":
            pixels[20:36, 30:46] = 255
        save_image(directory / f"{format_name(seed)}.jpg", pixels, quality=90)


def format_roboflow_name(seed, copy_index=0):
    return f"{seed}_jpg.rf.{hashlib.md5(f'{seed} {copy_index}'.encode()).hexdigest()}"


def read_partitions(data, **options):
    messages = []
    table = fairad.split(data, out="lists", on_scan=messages.extend, **options)
    partitions = {file.stem: file.read_text().split() for file in Path("lists").glob("*/*.txt")}
    shutil.rmtree("lists")
    return partitions, table["protocol"][0].as_py(), " ".join(messages)


@pytest.mark.parametrize(("part_count", "frame_count"), [(1, 3), (2, 20), (12, 3)])
@pytest.mark.parametrize(("sigma", "quality"), [(1, None), (4, 70)])
def test_bursts_are_grouped_by_part(part_count, frame_count, sigma, quality):
    assert_bursts_are_grouped([generate_texture(seed) for seed in range(part_count)], frame_count, sigma, quality)


@pytest.mark.parametrize("overlay_size", [0, 16])
def test_shifted_video_frames_are_grouped(overlay_size):
    rng = np.random.default_rng(0)
    scenes = [generate_texture(seed, SIZE + 8) for seed in range(10)]
    frames = [scene[2 * shift :, shift:][:SIZE, :SIZE].copy() for scene in scenes for shift in range(3)]
    for frame in frames:
        frame[20 : 20 + overlay_size, 30 : 30 + overlay_size] = 300  # saturated, and fixed while the scene moves
    groups = group_repeated_frames([encode_thumbnail(capture_frame(frame, rng, 2), 90) for frame in frames])
    assert groups == [index - index % 3 for index in range(30)]


def test_images_without_structure_are_not_grouped():
    rng = np.random.default_rng(0)
    ramp = np.tile(np.linspace(100, 140, SIZE), (SIZE, 1))
    assert group_repeated_frames([encode_thumbnail(capture_frame(ramp, rng, 4)) for _ in range(6)]) == list(range(6))


@pytest.mark.parametrize("level", [0, 250])
def test_small_difference_on_shared_background_separates_parts(level):
    rng = np.random.default_rng(0)
    scenes = [generate_texture(0), generate_texture(0)]
    scenes[1][60:65, 60:65] = level
    assert group_repeated_frames([encode_thumbnail(capture_frame(scene, rng, 2)) for scene in scenes]) == [0, 1]


@pytest.mark.parametrize("gain", [1 / 16, 1 / 2])
def test_low_contrast_does_not_hide_difference_between_parts(gain):
    rng = np.random.default_rng(0)
    scenes = [generate_texture(0) + 0.15 * generate_texture(seed) for seed in (1, 2)]
    thumbnails = [
        encode_thumbnail(capture_frame(scenes[0], rng, 0, gain)),
        encode_thumbnail(capture_frame(scenes[1], rng)),
    ]
    assert group_repeated_frames(thumbnails) == group_repeated_frames(thumbnails[::-1]) == [0, 1]


def test_thumbnails_round_trip_with_different_shapes_and_depths():
    deep_image = (generate_texture(0, 300) * 16).astype(np.uint16)
    thumbnails = [encode_thumbnail(deep_image), encode_thumbnail(generate_texture(1)[:40].astype(np.uint8), 80)]
    save_thumbnails(Path("thumbnails.npz"), thumbnails)
    for loaded, original in zip(load_thumbnails(Path("thumbnails.npz")), thumbnails, strict=True):
        np.testing.assert_array_equal(loaded.pixels, original.pixels)
        assert (loaded.area_fraction, loaded.jpeg_variance) == (original.area_fraction, original.jpeg_variance)
    assert thumbnails[0].pixels.mean() == pytest.approx(120, abs=1)


def test_fit_rejects_guarantee_from_four_bursts():
    rng = np.random.default_rng(0)
    for index in range(24):
        save_image(Path(f"data/train/good/{index}.png"), capture_frame(generate_texture(index // 6), rng, 1))
    with pytest.raises(fairad.InputError, match=r"needs 19 .* there are 24, of only 4 separate parts.*--unlinked"):
        fairad.fit("data", model=MeanImage(), false_alarms="5%")


def test_augmented_copies_share_partition_and_unlinked_declines():
    data = Path("data")
    for seed in range(34):
        for copy_index in range(3):
            pixels = np.rot90(generate_texture(seed), copy_index).astype(np.uint8)
            save_image(data / f"train/good/{format_roboflow_name(seed, copy_index)}.jpg", pixels)
    write_textures(data / "test/good", range(100, 104), format_roboflow_name)
    write_textures(data / "test/bad", range(4), format_roboflow_name)  # the same source names, with another label

    partitions, protocol, messages = read_partitions(data)
    fit_sources, validation_sources = (
        {path.split(".rf.")[0] for path in partitions[name]} for name in ("fit", "validation")
    )
    assert (len(fit_sources), len(validation_sources), len(partitions["validation"])) == (28, 6, 18)
    assert protocol == "fair-eval-v1+grouped+image_only"
    assert "42 separate parts in the 110 images" in messages
    assert read_partitions(data, unlinked=True)[1] == "fair-eval-v1+image_only+unlinked"


def test_near_duplicates_of_test_images_are_excluded_from_training():
    data = Path("data")
    write_textures(data / "train/good", range(40), format_roboflow_name)
    write_textures(data / "test/good", range(100, 104))
    write_textures(data / "test/bad", range(200, 204))
    assert read_partitions(data, unlinked=True)[1] == "fair-eval-v1+image_only"  # there is nothing to decline

    save_image(data / f"test/good/{format_roboflow_name(0, 1)}.jpg", generate_texture(0)[:, ::-1].astype(np.uint8))
    save_image(data / "test/good/copy.png", generate_texture(1).astype(np.uint8))
    partitions, protocol, messages = read_partitions(data)
    leaked_paths = {f"train/good/{format_roboflow_name(seed)}.jpg" for seed in (0, 1)}
    assert len(partitions["fit"] + partitions["validation"]) == 38
    assert leaked_paths.isdisjoint(partitions["fit"] + partitions["validation"])
    assert len(partitions["test"]) == 10
    assert protocol == "fair-eval-v1+image_only+leaks_dropped"
    assert all(path in messages for path in leaked_paths)


@pytest.mark.slow
def test_stored_model_recognizes_reencoded_copies_after_training_images_are_deleted():
    write_textures(Path("data/train/good"), range(30))
    (run_id,) = fairad.fit("data", model=MeanImage()).run_ids
    export_directory = fairad.export(run_id, out="export", onnx=False)
    for file in Path("data/train/good").iterdir():
        save_image(Path("new/test/good", file.name), read_image(file, file.name), quality=75)
    write_textures(Path("new/test/good"), range(100, 104))
    write_textures(Path("new/test/bad"), range(200, 212))
    shutil.rmtree("data")

    for model in (run_id, export_directory):
        result = fairad.test(model, "new")
        assert result.ok
        assert sum(row["dropped"] for row in read_stored_rows(result, "dataset_images")) == 30
        assert result.summary["test_total"].to_pylist() == [16]
    assert fairad.validate(result.run_ids, max_escapes=0.99, deep=True).meets_requirements

    # An export has no thumbnails, so in another warehouse the copies cannot be recognized.
    assert not list(export_directory.rglob("thumbnails*"))
    result = fairad.test(export_directory, "new", warehouse="other")
    verdict = fairad.validate(max_escapes=0.99, warehouse="other")
    assert "audit_heeded" in get_check_ids(result.verdict, "warn")
    assert verdict.passed
    assert not verdict.meets_requirements
    (row,) = fairad.sql("FROM requirements(NULL, 0.99)", warehouse="other").to_pylist()
    assert "not shown. Near-duplicates were not grouped" in format_requirement_result(row)


@pytest.mark.slow
def test_audit_finds_parts_of_shifted_video_frames():
    rng = np.random.default_rng(0)
    for seed in range(50):
        scene = generate_texture(seed, SIZE + 8)
        for shift in range(3):
            frame = capture_frame(scene[2 * shift :, shift:][:SIZE, :SIZE], rng, 2)
            if seed >= 44:
                frame[20:36, 30:46] = 255  # fixed in the frame, while the scene moves
            save_image(Path("data", "bad" if seed >= 44 else "good", f"{seed}_{shift}.jpg"), frame, quality=90)
    assert len(set(fairad.audit("data").groups["group"].to_pylist())) == 50


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("part_count", "size", "sigma", "quality"), [(2, 900, 1, None), (4, 256, 1, 90), (50, 128, 3, 75)]
)
def test_bursts_of_real_bottles_are_grouped_by_part(part_count, size, sigma, quality):
    files = sorted(require_real_data("mvtec/bottle/train/good").iterdir())[:part_count]
    scenes = [cv2.resize(cv2.imread(file), (size, size), interpolation=cv2.INTER_AREA) for file in files]
    assert_bursts_are_grouped(scenes, 6, sigma, quality)
