"""Atomic directory creation and the translation of write errors."""

from pathlib import Path

import pytest

import fairad
from fairad_warehouse.files import create_directory_atomically, translate_write_errors


def test_create_directory_atomically_fills_existing_directory(tmp_path):
    """An existing directory may be a mount point, which cannot be replaced."""
    (tmp_path / "volume/lost+found").mkdir(parents=True)
    with create_directory_atomically(tmp_path / "volume") as temporary_directory:
        assert temporary_directory.parent == tmp_path / "volume"
        (temporary_directory / "result").touch()
    assert sorted(entry.name for entry in tmp_path.rglob("*")) == ["lost+found", "result", "volume"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires /dev/full")
def test_translate_write_errors_reports_full_disk(tmp_path):
    with (
        pytest.raises(fairad.RunError, match=r"Cannot write .*maps: the disk is full"),
        translate_write_errors(tmp_path / "maps"),
    ):
        Path("/dev/full").write_text("x")
