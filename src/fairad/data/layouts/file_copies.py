"""Find accidental copies of files in a directory tree, which would otherwise be read as unlabeled images."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from fairad.data.filesystem import FileEntry
from fairad_warehouse.files import compute_file_sha256

_COPY_SUFFIX_PATTERN = re.compile(r"( \(copy( \d+)?\)| - copy( \(\d+\))?| copy( \d+)?)$", re.IGNORECASE)


def find_renamed_copies(
    files: Sequence[FileEntry], get_label: Callable[[FileEntry], str | None]
) -> dict[FileEntry, FileEntry]:
    """Map a file manager's copies, such as `1 (copy).png`, among unlabeled images and masks to their originals."""
    copies = [file for file in files if _COPY_SUFFIX_PATTERN.search(file.stem) and not get_label(file)]
    files_by_path = {file.path_components: file for file in files} if copies else {}
    originals = {}
    for file in copies:
        original = files_by_path.get((*file.directories, _COPY_SUFFIX_PATTERN.sub("", file.stem) + file.suffix))
        # All or none, so that an edited copy does not lose its mask.
        if original is None or _compute_content_key(original) != _compute_content_key(file):
            return {}
        originals[file] = original
    return originals


def find_nested_copies(
    images: Sequence[FileEntry], get_split: Callable[[FileEntry], str | None]
) -> dict[FileEntry, FileEntry]:
    """Map each image to one with the same name and bytes in a shallower directory that is in no split."""
    depth_counts = Counter(len(image.directories) for image in images)
    if len(depth_counts) < 2:
        return {}
    modal_depth = depth_counts.most_common(1)[0][0]
    nested_names = {image.name for image in images if len(image.directories) > modal_depth}
    candidates = [image for image in images if image.name in nested_names and len(image.directories) >= modal_depth]
    first_images: dict[tuple[str, str], FileEntry] = {}
    originals = {}
    for image in sorted(candidates, key=lambda image: len(image.directories)):
        original = first_images.setdefault((image.name, _compute_content_key(image)), image)
        if len(original.directories) < len(image.directories) and not get_split(original):
            originals[image] = original
    return originals


def _compute_content_key(file: FileEntry) -> str:
    """Return the file's SHA-256, or a unique key if it is unreadable."""
    try:
        return compute_file_sha256(Path(file.filesystem_path))
    except OSError:
        return file.filesystem_path
