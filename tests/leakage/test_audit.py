"""`fairad.audit`: duplicate detection, and the protection of its output file."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image

import fairad
from helpers import require_real_data, run_cli, save_image
from image_edits import IMAGE_EDITS, create_near_duplicates


@pytest.mark.real_data
def test_audit_finds_every_duplicate_type_among_similar_images(tmp_path):
    root = tmp_path / "parts"
    (root / "train/good").mkdir(parents=True)
    bottle_files = sorted(require_real_data("mvtec/bottle/train/good").iterdir())[:18]
    originals = [shutil.copyfile(file, root / "train/good" / file.name) for file in bottle_files]
    rng = np.random.default_rng(0)
    original_by_copy = create_near_duplicates(originals[2:], root / "test/good", len(IMAGE_EDITS), rng)
    byte_copy = shutil.copyfile(originals[0], root / "test/good/bytes.png")
    pixel_copy = save_image(root / "test/crack/pixels.bmp", Image.open(originals[1]))
    original_by_copy |= {byte_copy: originals[0], pixel_copy: originals[1]}

    audit = fairad.audit(root, out="groups.csv")

    (category,) = audit.categories
    expected_groups = {frozenset(str(file.relative_to(root)) for file in pair) for pair in original_by_copy.items()}
    actual_groups = {frozenset(member.path for member in group.members) for group in category.conflicting_groups}
    assert actual_groups == expected_groups
    assert {link.kind for link in category.links} == {"same bytes", "same pixels", "same detail"}
    assert sum(group.has_conflicting_labels for group in category.groups) == 1
    assert not audit.clean
    assert Image.open(audit.contact_sheets["parts"]).height > 1000
    with pytest.raises(fairad.InputError, match="is in one group with test/good/near_duplicate"):
        fairad.split(root, out="lists", groups="groups.csv", image_only=True)

    # A second audit overwrites its own output.
    process = run_cli("audit", root, "--out", "groups.csv")
    assert process.returncode == 1
    assert "Groups that span partitions: 8. Groups with two labels: 1." in process.stdout


@pytest.mark.real_data
def test_audit_links_views_of_one_part_and_merges_dataset_groups(tmp_path):
    with require_real_data("magnetic_tile/images.csv").open() as file:
        rows = list(csv.DictReader(file))
    tiles = sorted({row["group"] for row in rows})[::4]
    tile_by_path = {
        f"tiles/{row['image']}": row["group"]
        for row in rows
        if row["group"] in tiles and row["image"].split("/")[1] < "exp4"
    }
    (tmp_path / "tiles").symlink_to(require_real_data("magnetic_tile"))
    lot_tiles = set(tiles[:2])
    # The table assigns only one view of each of these tiles to the lot.
    lot_paths = {next(path for path in tile_by_path if tile_by_path[path] == tile) for tile in lot_tiles}
    lines = [f"{path},good,{'lot 7' if path in lot_paths else ''}\n" for path in tile_by_path]
    (tmp_path / "tiles.csv").write_text("image,label,group\n" + "".join(lines))

    audit = fairad.audit("tiles.csv")

    (category,) = audit.categories
    assert all(tile_by_path[link.first] == tile_by_path[link.second] for link in category.links)
    assert len(category.linked_images) >= 0.85 * len(tile_by_path)
    assert {tile_by_path[row["path"]] for row in audit.groups.to_pylist() if row["group"] == "lot 7"} == lot_tiles


def test_audit_does_not_link_blank_or_tiny_images(tmp_path):
    for index, shape in enumerate([(1, 1), (300, 2), (64, 64)]):
        save_image(tmp_path / f"flat/good/{index}.png", np.full(shape, 40 * index, np.uint8))
    audit = fairad.audit("flat")
    assert audit.clean
    assert audit.categories[0].links == []
    assert len(audit.categories[0].image_hashes) == 3


@pytest.mark.parametrize(
    "content", ["image,label\n", "path,group\ntrain/good/000.png,lot 7\n"], ids=["other_table", "manual_groups"]
)
def test_audit_rejects_output_file_with_user_content(washer_dataset, tmp_path, content):
    (tmp_path / "table.csv").write_text(content)
    with pytest.raises(fairad.InputError, match="did not write"):
        fairad.audit(washer_dataset, out="table.csv")
