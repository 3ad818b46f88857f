"""`fairad.scan` assigns one role to every file, or raises an error whose hint resolves the ambiguity."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fairad
from fairad.data.directory_names import parse_directory_name
from helpers import copy_with_hard_links, run_cli, save_image

RNG = np.random.default_rng(0)
SQUARE_MASK = np.pad(np.full((6, 6), 255, np.uint8), 9)
MASKS_BY_CONTENT_TYPE = {"mask": SQUARE_MASK, "empty_mask": np.zeros_like(SQUARE_MASK)}


def get_spec_path(file_spec):
    return file_spec.partition(":")[0]


def write_files(root, *file_specs):
    """A spec is a path, with the ending `:mask` or `:empty_mask` for a mask. Other images are noise."""
    for file_spec in file_specs:
        path, _, content_type = file_spec.partition(":")
        file = Path(root, path)
        if content_type:
            save_image(file, MASKS_BY_CONTENT_TYPE[content_type])
        elif file.suffix.casefold() in (".png", ".jpg", ".bmp"):
            save_image(file, RNG.integers(60, 200, SQUARE_MASK.shape, np.uint8))
        else:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("some words")
    return Path(root)


def scan_roles(root, **options):
    rows = fairad.scan(root, **options).ledger.to_pylist()
    return {row["path"]: f"mask of {row['image']}" if row["role"] == "mask" else row["role"] for row in rows}


@pytest.mark.parametrize(
    ("expected_label", "names"),
    [
        ("good", "OK_parts MT_Free no_defect NODefect_images defect-free good2 0_normal Not-Defective ok_front 良品"),
        ("bad", "not_good def_front NG nok 1_Abnormal DefectImages not_OK logical_anomalies ko"),
        (None, "scratch free_end_crack broken_or_good cookie no_cap passivation normalised tokens"),
    ],
)
def test_parse_directory_name_infers_label(expected_label, names):
    labels = {name: parse_directory_name(name).label for name in names.split()}
    assert labels == dict.fromkeys(names.split(), expected_label)


EXPECTED_ROLES = {
    "labels above splits": {"good/train/1.png": "good", "good/test/1.png": "good", "bad/test/1.png": "defective"},
    "container with anomaly token": {"defect_set/good/1.png": "good", "defect_set/cut/1.png": "defective"},
    "defect type named label": {"good/1.png": "good", "label/1.png": "defective", "cut/1.png": "defective"},
    "mask directory with arbitrary name": {
        "good/1.png": "good",
        "cut/2.png": "defective",
        "truth/cut/2.png:mask": "mask of cut/2.png",
    },
    "masks inside anomalous directory": {
        "ok/1.png": "good",
        "ng/1.png": "defective",
        "ng/masks/1.png:mask": "mask of ng/1.png",
    },
    "masks with prefix or image suffix": {
        "ok/1.jpg": "good",
        "ng/1.jpg": "defective",
        "ng/mask_1.png:mask": "mask of ng/1.jpg",
        "ng/10.jpg": "defective",
        "gt/10.jpg.png:mask": "mask of ng/10.jpg",
    },
    "labeled by masks only": {
        "images/1.jpg": "defective",
        "masks/1.png:mask": "mask of images/1.jpg",
        "images/2.jpg": "good",
        "masks/2.png:empty_mask": "mask of images/2.jpg",
        "images/3.jpg": "good",
    },
    "masks for test set only": {
        "train/1.png": "good",
        "test/1.png": "defective",
        "test_masks/1.png:mask": "mask of test/1.png",
    },
    "orphan mask": {
        "good/1.png": "good",
        "cut/1.png": "defective",
        "masks/cut/1.png:mask": "mask of cut/1.png",
        "masks/cut/2.png:mask": "set aside",
    },
    "illustrations and hidden files": {
        "logo.png": "set aside",
        "docs/rig.png": "set aside",
        "good/.thumbs/1.png": "set aside",
        "good/notes.txt": "set aside",
        "good/1.png": "good",
        "bad/1.png": "defective",
    },
}


@pytest.mark.parametrize("case", EXPECTED_ROLES)
def test_scan_assigns_expected_roles(case):
    root = write_files("dataset", *EXPECTED_ROLES[case])
    assert scan_roles(root) == {get_spec_path(file_spec): role for file_spec, role in EXPECTED_ROLES[case].items()}


# Each case is an unambiguous dataset, and one file that makes it ambiguous.
AMBIGUOUS_CASES = {
    "third name next to generic anomaly name": (["good/1.png", "NG/1.png"], "lot [7]'s/1.png"),
    "possibly normal name": (["good/1.png", "cut/1.png"], "golden/1.png"),
    "negated defect type": (["good/1.png", "crack/1.png"], "no_crack/1.png"),
    "name contradicts parent": (["good/1.png", "bad/1.png"], "bad/looks_ok/1.png"),
    "unlabeled test image": (["train/good/1.png", "test/good/1.png", "test/bad/1.png"], "test/2.png"),
    "directory outside every category": (["a/good/1.png", "a/bad/1.png", "b/ok/1.png", "b/ng/1.png"], "c/1.png"),
    "unannotated directory": (["images/1.png", "masks/1.png:mask", "images/2.png"], "later/3.png"),
    "unmatched mask candidate": (["good/1.png", "cut/1.png"], "drawn/7.png:mask"),
    "heatmaps of another program": (["good/1.png", "cut/1.png"], "heatmaps/1.png"),
}


@pytest.mark.parametrize("case", AMBIGUOUS_CASES)
def test_scan_hint_options_resolve_only_the_ambiguous_file(case):
    unambiguous_specs, ambiguous_spec = AMBIGUOUS_CASES[case]
    unambiguous_root = write_files("unambiguous", *unambiguous_specs)
    unambiguous_roles = scan_roles(unambiguous_root)
    root = write_files(copy_with_hard_links(unambiguous_root, "dataset"), ambiguous_spec)
    with pytest.raises(fairad.InputError) as error:
        fairad.scan(root)
    hint = re.search(r"Pass (.*) if all are good, (.*) if all are defective, or (.*) to exclude", str(error.value))
    for option, role in zip(hint.groups(), ("good", "defective", "set aside"), strict=True):
        flag, pattern = shlex.split(option)
        roles = scan_roles(root, **{flag.removeprefix("--"): pattern})
        assert roles == unambiguous_roles | {get_spec_path(ambiguous_spec): role}


def test_scan_labels_files_by_glob_and_rejects_unmatched_pattern():
    root = write_files("dataset", "1_pass.png", "2_scrap.png")
    assert scan_roles(root, good="*", bad="*_scrap.*") == {"1_pass.png": "good", "2_scrap.png": "defective"}
    with pytest.raises(fairad.InputError, match="--skip scrap matches no"):
        fairad.scan(root, good="*", skip="scrap")


def test_scan_ignores_mask_of_skipped_image():
    root = write_files("dataset", "good/1.png", "bad/1.png", "masks/1.png:mask", "bad/2.png", "masks/2.png:mask")
    assert scan_roles(root, skip="dataset/bad/1.png")["masks/1.png"] == "set aside"


def test_scan_rejects_unsupported_format_and_detects_image_by_signature():
    root = write_files("dataset", "good/1.png", "bad/1.png", "good/2.heic")
    with pytest.raises(fairad.InputError, match=r"2\.heic is not a PNG"):
        fairad.scan(root)
    shutil.copyfile(root / "good/1.png", root / "good/frame.0001")
    assert scan_roles(root, skip="*.heic")["good/frame.0001"] == "good"


@pytest.mark.slow
def test_scan_ignores_fairad_output_inside_dataset(baseline_result, washer_dataset, tmp_path):
    data = copy_with_hard_links(washer_dataset, tmp_path / "washer")
    original_roles = scan_roles(data)
    run_id = baseline_result.run_ids[0]
    warehouse = baseline_result.warehouse

    colliding_file = data / "test/dent/000.png.png"  # its heatmap must not overwrite that of 000.png
    shutil.copyfile(data / "test/dent/001.png", colliding_file)
    image_files = [data / "test/dent/000.png", colliding_file]
    predictions = fairad.predict(run_id, image_files, heatmaps=data / "test/drawn", warehouse=warehouse)
    assert len({Path(path).read_bytes() for path in predictions["heatmap"].to_pylist()}) == 2
    colliding_file.unlink()

    fairad.export(run_id, out=data / "test/shipped", warehouse=warehouse)
    copy_with_hard_links(warehouse, data / "fairad-results")
    assert {path: role for path, role in scan_roles(data).items() if role != "set aside"} == original_roles


def test_split_tests_training_anomalies_without_test_directory(washer_dataset, tmp_path):
    data = copy_with_hard_links(washer_dataset, tmp_path / "toothbrush")
    (data / "test/dent").rename(data / "train/dent")
    shutil.rmtree(data / "test")
    assert fairad.split(data, out="lists", unlinked=True)["images"].to_pylist() == [23, 5, 16]
    assert Path("lists/toothbrush/test.txt").read_text().count("train/dent/") == 4


def test_scan_table_gives_same_split_and_is_not_overwritten(washer_dataset):
    process = run_cli("scan", washer_dataset, "--out", "tables/washers.csv")
    assert process.returncode == 0
    assert re.search(r"test/stain +4 +defective", process.stdout)
    for data, output_directory in ((washer_dataset, "from_directories"), ("tables/washers.csv", "from_table")):
        assert fairad.split(data, out=output_directory)["protocol"][0].as_py() == "fair-eval-v1"
    for partition in ("fit", "validation", "test"):
        expected_paths = Path(f"from_directories/washer/{partition}.txt").read_text().split()
        table_paths = Path(f"from_table/washer/{partition}.txt").read_text().split()
        assert [path.partition("washer/")[2] for path in table_paths] == expected_paths

    Path("tables/washers.csv").write_text("image,label\nedited.png,good\n")
    with pytest.raises(fairad.InputError, match="your edits"):
        fairad.scan(washer_dataset, out="tables/washers.csv")


def test_scan_writes_blank_labels_for_unlabeled_directory():
    root = write_files("dataset", "good/1.png", "bad/1.png", "unsorted/1.png")
    with pytest.raises(fairad.InputError, match="1 blank label to fill in"):
        fairad.scan(root, out=root / "images.csv")
    with (root / "images.csv").open() as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["defect", "good", ""]
    with pytest.raises(fairad.InputError, match="the label is blank in 1 row"):
        fairad.scan(root)


DIRECTORY_NAMES = [
    *("train", "test", "val", "good", "OK_parts", "bad", "scratch", "masks", "ground_truth", "images", "labels"),
    *("rgb", "xyz", "unsorted", ".git", "docs", "a", "b", "é"),
]
FILE_SPECS = [
    *("1.png", "2.png", "1.jpg", "3.PNG", "1_mask.png:mask", "2_mask.png:empty_mask", "1.bmp:mask"),
    *("1.txt", "1.json", "notes.md", ".DS_Store"),
]


@settings(max_examples=250)
@given(
    st.lists(
        st.tuples(st.lists(st.sampled_from(DIRECTORY_NAMES), max_size=3), st.sampled_from(FILE_SPECS)), max_size=8
    ),
    st.booleans(),
)
@pytest.mark.slow
def test_scan_lists_each_file_once_or_raises_input_error(tmp_path_factory, files, has_labels):
    file_specs = ["/".join([*directories, file_spec]) for directories, file_spec in files]
    if has_labels:
        file_specs += ["good/9.png", "cut/9.png"]
    root = write_files(tmp_path_factory.mktemp("tree"), *file_specs)
    try:
        ledger = fairad.scan(root).ledger.to_pylist()
    except fairad.InputError:
        return
    expected_paths = sorted(file.relative_to(root).as_posix() for file in root.rglob("*") if file.is_file())
    assert [row["path"] for row in ledger] == expected_paths
    image_paths = {row["path"] for row in ledger if row["role"] in ("good", "defective")}
    assert all(row["image"] in image_paths for row in ledger if row["role"] == "mask")
    assert not any("_mask" in path for path in image_paths)
