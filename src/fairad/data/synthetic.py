"""Generate synthetic defects, and a small synthetic dataset of washers in the MVTec AD layout."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from fairad.data.images import create_preview
from fairad_schemas.arrays import Array, Bools, Floats
from fairad_stats.rng import StableGenerator

_WASHER_DEFECT_TYPES = ("scratch", "stain", "dent")
_WASHER_INNER_RADIUS = 0.07
_WASHER_OUTER_RADIUS = 0.44
_METAL_COLOR = (1.0, 0.97, 0.88)
_BACKGROUND_COLOR = (0.08, 0.1, 0.13)
_TEXTURE_SEARCH_SIDE_LENGTH = 128


def add_random_defect(image: Floats, defect_type: str, rng: StableGenerator) -> tuple[Floats, Bools]:
    """Return a copy of a square `(H, W, 3)` image in [0, 1] with one defect near its center, and the defect mask."""
    mask = generate_defect_mask(len(image), defect_type, rng)
    opacity = 1.0
    if defect_type == "scratch":
        overlay = np.full_like(image, 0.9 if image[mask].mean() < 0.5 else 0.1)
        opacity = rng.uniform(0.3, 0.8)
    elif defect_type == "stain":
        overlay = np.full_like(image, rng.uniform(0, 1, 3))
        opacity = rng.uniform(0.15, 0.6)
    else:
        overlay = _apply_elastic_warp(image, rng)
    return blend_overlay(image, overlay, mask, opacity), mask


def generate_defect_mask(size: int, defect_type: str, rng: StableGenerator) -> Bools:
    """Return a `(size, size)` mask near the center: a stroke for a scratch, otherwise a blob."""
    angle = rng.uniform(0, 2 * np.pi)
    center = size * (0.5 + rng.uniform(0, 0.33) * np.array([np.cos(angle), np.sin(angle)]))
    generate_mask = _generate_stroke_mask if defect_type == "scratch" else _generate_blob_mask
    return generate_mask(size, center, rng)


def blend_overlay(image: Floats, overlay: Floats, mask: Bools, opacity: float) -> Floats:
    """Alpha-blend `overlay` into a copy of `image` inside `mask`, with feathered edges."""
    alpha = opacity * cv2.GaussianBlur(mask.astype(np.float32), (0, 0), len(image) / 400)[..., None]
    return image + alpha * (overlay - image)


def find_textured_location(pixels: Array, region_mask: Bools | None, rng: StableGenerator) -> tuple[int, int]:
    """Sample a row and a column weighted by local texture, which favors the object over the background."""
    preview = create_preview(pixels, _TEXTURE_SEARCH_SIDE_LENGTH)
    grayscale = cv2.cvtColor(preview, cv2.COLOR_RGB2GRAY).astype(np.float32)
    texture = np.abs(cv2.GaussianBlur(grayscale, (0, 0), 1) - cv2.GaussianBlur(grayscale, (0, 0), 3))
    weights = cv2.GaussianBlur(texture, (0, 0), 3).astype(np.float64) ** 2 + 1e-9
    height, width = grayscale.shape
    if region_mask is not None:
        coverage = cv2.resize(region_mask.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
        weights *= coverage**8 + 1e-30
    flat_index = rng.sample_weighted_index(weights.ravel() / weights.sum())
    row, column = np.unravel_index(flat_index, grayscale.shape)
    return int((row + 0.5) * pixels.shape[0] / height), int((column + 0.5) * pixels.shape[1] / width)


def add_synthetic_defect(
    pixels: Array, location: tuple[int, int], diameter: int, contrast: float, white_level: int
) -> Array:
    """Return a copy with a disk offset by `contrast * white_level`: darker on a bright area, otherwise brighter."""
    disk = cv2.circle(np.zeros(pixels.shape[:2], np.uint8), location[::-1], diameter // 2, (1,), cv2.FILLED) > 0
    sign = -1 if pixels[disk].mean() > white_level / 2 else 1
    image = pixels.copy()
    image[disk] = np.clip(pixels[disk] + contrast * white_level * sign, 0, white_level).round()
    return image


def generate_washer_image(size: int, rng: StableGenerator) -> Floats:
    """Return a machined metal washer on a dark background, with random position, lighting and noise."""
    y, x = (np.indices((size, size)) + 0.5) / size - 0.5 - rng.normal(0, 0.004, (2, 1, 1))
    radius = np.hypot(x, y)
    angle = np.arctan2(y, x)
    outer_coverage = np.clip((_WASHER_OUTER_RADIUS - radius) * size, 0, 1)
    coverage = outer_coverage * np.clip((radius - _WASHER_INNER_RADIUS) * size, 0, 1)
    highlights = 0.13 * np.cos(2 * angle + rng.normal(0.8, 0.2))
    grooves = 0.06 * np.sin(radius * 110)
    brightness = 0.55 + highlights + grooves + rng.normal(0, 0.015)
    pixels = (coverage * brightness)[..., None] * _METAL_COLOR + (1 - coverage)[..., None] * _BACKGROUND_COLOR
    noise = rng.normal(0, 0.012, (size, size, 1))
    return np.asarray(np.clip(pixels + noise, 0, 1), np.float32)


def generate_synthetic_category(
    directory: Path,
    train_count: int = 60,
    normal_test_count: int = 20,
    count_per_defect_type: int = 8,
    image_size: int = 256,
    seed: int = 0,
) -> Path:
    """Write a category of washer images and masks to `directory`, and return `directory`."""
    rng = StableGenerator(seed)
    for subdirectory, image_count in (("train/good", train_count), ("test/good", normal_test_count)):
        for index in range(image_count):
            _save_image(generate_washer_image(image_size, rng), directory / subdirectory / f"{index:03}.png")
    for defect_type in _WASHER_DEFECT_TYPES:
        for index in range(count_per_defect_type):
            image, mask = add_random_defect(generate_washer_image(image_size, rng), defect_type, rng)
            _save_image(image, directory / "test" / defect_type / f"{index:03}.png")
            _save_image(mask, directory / "ground_truth" / defect_type / f"{index:03}_mask.png")
    return directory


def _generate_stroke_mask(size: int, center: Floats, rng: StableGenerator) -> Bools:
    angles = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.3, 6).cumsum()
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    offsets = directions.cumsum(axis=0) * size * rng.uniform(0.02, 0.05)
    vertices = (center + offsets - offsets.mean(axis=0)).astype(np.int32)
    thickness = max(round(size * rng.uniform(0.008, 0.02)), 1)
    return cv2.polylines(np.zeros((size, size), np.uint8), [vertices], False, (1,), thickness) > 0


def _generate_blob_mask(size: int, center: Floats, rng: StableGenerator) -> Bools:
    angles = np.linspace(0, 2 * np.pi, 9, endpoint=False)
    radii = size * rng.uniform(0.04, 0.2) * rng.uniform(0.5, 1.2, len(angles))
    vertices = center + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return cv2.fillPoly(np.zeros((size, size), np.uint8), [vertices.astype(np.int32)], (1,)) > 0


def _apply_elastic_warp(image: Floats, rng: StableGenerator) -> Floats:
    size = len(image)
    displacements = cv2.resize(rng.normal(0, size * 0.04, (12, 12, 2)), (size, size), interpolation=cv2.INTER_CUBIC)
    grid = (np.indices((size, size))[::-1].transpose(1, 2, 0) + displacements).astype(np.float32)
    return np.asarray(cv2.remap(image, grid[..., 0], grid[..., 1], cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT))


def _save_image(pixels: Array, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((pixels * 255.0).round().astype(np.uint8)).save(file, compress_level=1)
