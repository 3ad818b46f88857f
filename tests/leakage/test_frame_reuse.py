"""An audit inside a command reuses that command's search for repeated frames."""

import numpy as np
from scipy.ndimage import gaussian_filter

import fairad
from fairad.data.dataset import read_dataset
from fairad.data.hashed_manifest import build_hashed_manifest
from fairad.leakage.near_duplicate_groups import apply_near_duplicate_groups
from fairad_schemas.protocols import InspectionProtocol
from fairad_warehouse.audits import load_audit
from fairad_warehouse.store import Warehouse
from helpers import save_image


def create_dataset(directory):
    """Write 12 normal and 2 anomalous parts. Each normal part with an even index has two frames."""
    rng = np.random.default_rng(0)
    for part_index in range(14):
        label = "good" if part_index < 12 else "bad"
        texture = 120 + gaussian_filter(rng.normal(0, 200, (128, 128)), 3)
        for frame_index in range(2 if label == "good" and part_index % 2 == 0 else 1):
            frame = texture + rng.normal(0, 6, texture.shape)
            save_image(directory / f"{label}/{part_index}-{frame_index}.png", frame.clip(0, 255).astype(np.uint8))
    return directory


def test_audit_links_the_given_frame_groups_without_searching_again(tmp_path):
    for index in range(3):  # the search for repeated frames never joins blank images
        save_image(tmp_path / f"parts/good/{index}.png", np.full((64, 64), 60 + index, np.uint8))
    manifest = build_hashed_manifest(read_dataset(tmp_path / "parts").categories[0])
    frame_groups = {"good/0.png": 0, "good/1.png": 1, "good/2.png": 0}

    grouped = apply_near_duplicate_groups(manifest, InspectionProtocol(), Warehouse(tmp_path / "results"), frame_groups)

    assert [image.given_group for image in grouped.images] == ["good/0.png", None, "good/0.png"]


def test_audit_inside_split_equals_standalone_audit(tmp_path):
    data = create_dataset(tmp_path / "parts")
    settings = {"protocol.validation_fraction": 0.3}
    (expected,) = fairad.audit(data, warehouse=tmp_path / "standalone", settings=settings).categories

    fairad.split(data, out=tmp_path / "lists", warehouse=tmp_path / "inside", settings=settings)

    assert [link.kind for link in expected.links] == ["same frame"] * 6
    assert load_audit(Warehouse(tmp_path / "inside"), expected.contents) == expected
