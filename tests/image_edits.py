"""Image transformations that create near-duplicates for the leakage tests and benchmarks."""

import io

from PIL import Image, ImageEnhance


def _reencode_image(image, rng):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=int(rng.integers(60, 90)))
    return Image.open(buffer)


def _resize_image(image, rng):
    scale = rng.uniform(0.45, 0.8)
    return image.resize((round(image.width * scale), round(image.height * scale)))


def _adjust_brightness(image, rng):
    return ImageEnhance.Brightness(image).enhance(rng.uniform(1.15, 1.4))


def _crop_image(image, rng):
    left, top, right, bottom = rng.uniform(0.01, 0.06, 4) * (*image.size, *image.size)
    return image.crop((left, top, image.width - right, image.height - bottom))


def _transpose_image(image, rng):
    flips = (Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM)
    return image.transpose(flips[rng.integers(2)])


def _rotate_image(image, rng):
    angle = rng.choice([90, 180, 270, 4, -11])
    return image.rotate(angle, Image.Resampling.BICUBIC, fillcolor=image.getpixel((0, 0)))


IMAGE_EDITS = {
    "reencoded": _reencode_image,
    "resized": _resize_image,
    "brightened": _adjust_brightness,
    "cropped": _crop_image,
    "flipped": _transpose_image,
    "rotated": _rotate_image,
}


def create_near_duplicates(original_files, output_directory, count, rng):
    """Save edited copies of `count` distinct images, cycling through `IMAGE_EDITS`. Return `{copy: original}`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    original_by_copy = {}
    for index, original_file in enumerate(rng.choice(original_files, count, replace=False)):
        edit_name = list(IMAGE_EDITS)[index % len(IMAGE_EDITS)]
        copy_file = output_directory / f"near_duplicate_{index}_{edit_name}.png"
        IMAGE_EDITS[edit_name](Image.open(original_file), rng).save(copy_file, compress_level=1)
        original_by_copy[copy_file] = original_file
    return original_by_copy
