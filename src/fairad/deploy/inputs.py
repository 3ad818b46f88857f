"""Resolve the `images` argument of `predict`: files, directories, arrays and PIL images."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fairad.data.filesystem import find_image_files
from fairad.data.images import convert_to_rgb_array, read_image
from fairad.data.manifest import normalize_unicode
from fairad.data.map_files import get_map_names
from fairad.runtime.arguments import PathLike
from fairad_schemas.arrays import Array
from fairad_schemas.errors import InputError

ImageInputs = PathLike | Array | Image.Image | Iterable[PathLike | Array | Image.Image]


@dataclass(frozen=True)
class InputImage:
    name: str
    source: Path | Array | Image.Image

    def load_pixels(self) -> Array:
        if isinstance(self.source, Path):
            return read_image(self.source, self.name)
        return convert_to_rgb_array(self.source, self.name)


def resolve_input_images(images: ImageInputs) -> list[InputImage]:
    """Expand directories and drop repeated files. An in-memory image is named by its index, as in `image 0`."""
    images_by_key: dict[str | int, InputImage] = {}
    for index, item in enumerate(_list_input_items(images)):
        if isinstance(item, str | os.PathLike):
            for file in find_image_files(item):
                images_by_key[str(file)] = InputImage(normalize_unicode(str(file)), file)
        elif isinstance(item, Image.Image):
            images_by_key[index] = InputImage(f"image {index}", item)
        elif hasattr(item, "__array__"):
            images_by_key[index] = InputImage(f"image {index}", np.asarray(item))
        else:
            raise InputError(f"images: expected paths, arrays or PIL images, got {type(item).__name__}.")
    return list(images_by_key.values())


def build_output_names(images: Sequence[InputImage]) -> list[str]:
    """Return the name of each image's output files, without a suffix: its path below the files' common directory."""
    directories = [image.source.absolute().parent for image in images if isinstance(image.source, Path)]
    common_directory = os.path.commonpath(directories or [Path("/")])
    paths = []
    for image in images:
        if isinstance(image.source, Path):
            paths.append(image.source.absolute().relative_to(common_directory).as_posix())
        else:
            paths.append(image.name)
    names_by_path = get_map_names(paths)
    return [names_by_path[path] for path in paths]


def _list_input_items(images: Any) -> list[Any]:
    """A 2-D or 3-D array is a single image, and a 4-D array is a batch."""
    is_single_item = (
        isinstance(images, str | os.PathLike | Image.Image)
        or not isinstance(images, Iterable)
        or getattr(images, "ndim", None) in (2, 3)
    )
    if is_single_item:
        return [images]
    if isinstance(images, list | tuple | np.ndarray):
        return list(images)
    return [_copy_in_memory_image(item, index) for index, item in enumerate(images)]


def _copy_in_memory_image(item: Any, index: int) -> Any:
    """An iterator, such as a camera's or `ImageSequence.Iterator`, may reuse one buffer for all frames."""
    if isinstance(item, Image.Image):
        return convert_to_rgb_array(item, f"image {index}").copy()  # `Image.copy` can drop the EXIF orientation
    return np.asarray(item).copy() if hasattr(item, "__array__") else item
