"""Measure the accuracy and speed of the search for repeated frames, which precedes every split.

    python benchmarks/repeated_frames.py bursts DIRECTORY
    python benchmarks/repeated_frames.py speed DIRECTORY
    python benchmarks/repeated_frames.py count DATA...

Each PNG file below DIRECTORY, except masks, shows one part, as in a category of MVTec AD. Frames are simulated with
noise, a change of gain and JPEG compression. `count` groups the images of any datasets as they are.
"""

import itertools
from pathlib import Path

import cv2
import numpy as np

import fairad
from fairad.data.images import decode_image
from fairad.leakage.repeated_frames import create_thumbnail, group_repeated_frames, read_thumbnail
from harness import print_result, run_subcommand, time_call

_FRAME_COUNT = 6
_PART_COUNTS = (2, 4, 10, 50)
_SIZES = (128, 256, 512)
_NOISE_SIGMAS_AND_JPEG_QUALITIES = ((1, None), (1, 95), (3, 85), (5, 70))
_IMAGE_COUNTS = (200, 2_000, 20_000)


def list_images(directory):
    return sorted(file for file in Path(directory).rglob("*.png") if not file.stem.endswith("_mask"))


def read_scene(file, size):
    return cv2.resize(cv2.imread(file), (size, size), interpolation=cv2.INTER_AREA)


def simulate_frame(scene, rng, sigma, quality):
    """Return the thumbnail of one noisy frame of `scene`, encoded as JPEG if `quality` is set."""
    noise = sigma * rng.standard_normal((*scene.shape[:2], 1), np.float32)
    pixels = (scene * np.float32(rng.uniform(0.97, 1.03)) + noise).round().clip(0, 255).astype(np.uint8)
    if quality is None:
        return create_thumbnail(pixels, b"")
    content = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
    return create_thumbnail(decode_image(content, "frame"), content)


def count_errors(groups, frame_count):
    """Return the numbers of parts that are divided among groups, and of groups that join parts."""
    pairs = {(index // frame_count, group) for index, group in enumerate(groups)}
    _, groups_per_part = np.unique([part for part, _ in pairs], return_counts=True)
    _, parts_per_group = np.unique([group for _, group in pairs], return_counts=True)
    return np.array([np.count_nonzero(groups_per_part > 1), np.count_nonzero(parts_per_group > 1)])


def benchmark_bursts(directory):
    files = list_images(directory)
    rng = np.random.default_rng(0)
    for size in _SIZES:
        scenes = [read_scene(file, size) for file in files]
        for sigma, quality in _NOISE_SIGMAS_AND_JPEG_QUALITIES:
            errors = np.zeros(2, int)
            for part_count in _PART_COUNTS:
                indices = rng.choice(len(scenes), part_count, replace=False).repeat(_FRAME_COUNT)
                frames = [simulate_frame(scenes[index], rng, sigma, quality) for index in indices]
                errors += count_errors(group_repeated_frames(frames), _FRAME_COUNT)
            label = f"{size} pixels, noise {sigma}, JPEG quality {quality}"
            print_result(label, f"of {sum(_PART_COUNTS)} bursts, {errors[0]} divided and {errors[1]} joined")
            frames = [simulate_frame(scene, rng, sigma, quality) for scene in scenes]
            print_joined_files(files, frames)
    print("The original files")
    print_joined_files(files, [read_thumbnail(file, file.name) for file in files])


def count_groups(*datasets):
    for data in datasets:
        paths = fairad.scan(data).images["image"].to_pylist()
        groups = group_repeated_frames([read_thumbnail(Path(data, path), path) for path in paths])
        print_result(data, f"{len(set(groups)):,} groups in {len(groups):,} images")


def print_joined_files(files, thumbnails):
    names = [f"{file.parent.name}/{file.stem}" for file in files]
    groups = group_repeated_frames(thumbnails)
    pairs = [f"{names[group]} = {names[index]}" for index, group in enumerate(groups) if group != index]
    print_result(f"  joined among one frame of each of {len(files)} files", ", ".join(pairs) or "none")


def benchmark_speed(directory):
    files = list_images(directory)
    images = [decode_image(file.read_bytes(), file.name) for file in files[:50]]
    seconds, _ = time_call(lambda: [create_thumbnail(image, b"") for image in images], repeat_count=3)
    print_result(f"thumbnail of {images[0].shape}", f"{1000 * seconds / len(images):.2f} ms per image")

    rng = np.random.default_rng(0)
    scenes = [read_scene(file, 128) for file in files]
    for image_count, frame_count in itertools.product(_IMAGE_COUNTS, (1, 10)):
        frames = []
        for scene in itertools.islice(itertools.cycle(scenes), image_count // frame_count):
            rotation = cv2.getRotationMatrix2D((64, 64), rng.uniform(0, 360), rng.uniform(0.9, 1.1))
            part = cv2.warpAffine(scene, rotation, (128, 128), borderMode=cv2.BORDER_REFLECT)
            frames += [simulate_frame(part, rng, 1, None) for _ in range(frame_count)]
        seconds, groups = time_call(lambda frames=frames: group_repeated_frames(frames))
        label = f"{image_count:,} images, {frame_count} of each part"
        print_result(label, f"{1000 * seconds / image_count:.2f} ms per image, {len(set(groups)):,} groups")


if __name__ == "__main__":
    run_subcommand({"bursts": benchmark_bursts, "speed": benchmark_speed, "count": count_groups})
