"""Store the identical model files of several fits once, as hard links. Most of a fit is its pretrained backbone.

Each fit keeps a regular file under its own name, so loading, exporting, pruning and copying need no special case.
"""

import filecmp
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fairad_warehouse.files import flush_to_disk, list_visible_entries
from fairad_warehouse.reader import MODEL_DIRECTORY_NAME

MIN_SHARED_FILE_BYTES = 2**20
LINK_FILE_NAME = "link.tmp"


def link_duplicate_model_files(draft_directory: Path, fit_directories: Iterable[Path]) -> None:
    """Replace each large model file of an unpublished fit with a link to an identical one in `fit_directories`."""
    model_directory = draft_directory / MODEL_DIRECTORY_NAME
    files = [file for file in list_visible_entries(model_directory) if _is_shareable(file)]
    if not files:  # so `fit_directories` is not listed
        return
    for fit_directory in fit_directories:
        for file in list(files):
            candidate = fit_directory / MODEL_DIRECTORY_NAME / file.name
            # The copy stays if the file system has no hard links, or if `prune` has just deleted the candidate.
            with suppress(OSError):
                # Compare the bytes and not the recorded hashes, so that a new fit never inherits a corrupt file.
                if _is_shareable(candidate) and filecmp.cmp(file, candidate, shallow=False):
                    files.remove(file)
                    _replace_with_link(file, candidate, draft_directory.with_name(LINK_FILE_NAME))
                    flush_to_disk(model_directory)


def _is_shareable(file: Path) -> bool:
    return file.is_file(follow_symlinks=False) and file.stat().st_size >= MIN_SHARED_FILE_BYTES


def _replace_with_link(file: Path, target: Path, temporary_link: Path) -> None:
    temporary_link.unlink(missing_ok=True)
    temporary_link.hardlink_to(target)
    temporary_link.replace(file)
