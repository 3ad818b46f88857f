"""A name is normal only if it means normal as a whole."""

import itertools
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import fairad
from fairad.data.dataset import DataSource
from fairad.data.directory_names import infer_label_among, parse_directory_name
from fairad.pipeline.sample_selection import label_unlabeled_as_normal
from helpers import save_image

NORMAL_NAMES = [
    *("good", "MT_Free", "no_defect", "No Defect", "ok_images", "normal 2", "train_good", "Good (1)", "ok_cam2"),
    *("crack_free", "kein_defekt", "no_defects_found", "good_v2", "OK_no_defect", "Free"),
]
ANOMALOUS_NAMES = ["nicht_ok", "n_io", "not_defect_free", "defect_no_cap", "NG_stamp_missing"]
AMBIGUOUS_NAMES = [
    *("false_ok", "ok_stamp_missing", "second_pass_scratch", "OK?", "normal_crack", "!ok", "train_ok?", "un_ok"),
    *("not_very_good", "not_a_defect", "false_reject", "2nd_pass", "wire_free", "no_defect_but_dirty", "ok_no_label"),
]


def write_images(*paths):
    for path in paths:
        save_image(Path("dataset", path), np.random.default_rng(0).integers(60, 200, (8, 8), np.uint8))


def scan_labels(data="dataset", **options):
    return {row["image"]: row["label"] for row in fairad.scan(data, **options).images.to_pylist()}


def get_scan_error(data="dataset"):
    with pytest.raises(fairad.InputError) as error:
        fairad.scan(data)
    return str(error.value)


@pytest.mark.parametrize(
    ("expected_label", "names"), [("good", NORMAL_NAMES), ("bad", ANOMALOUS_NAMES), (None, AMBIGUOUS_NAMES)]
)
def test_parse_directory_name_labels_whole_name(expected_label, names):
    assert {name: parse_directory_name(name).label for name in names} == dict.fromkeys(names, expected_label)


@pytest.mark.parametrize("name", AMBIGUOUS_NAMES)
def test_scan_names_ambiguous_directory_and_option(name):
    write_images("train/ok/1.png", f"train/{name}/2.png")
    message = get_scan_error()
    assert f"train/{name} (1 image)" in message
    (pattern,) = shlex.split(re.search(r"--bad (.*) if all are defective", message)[1])
    assert scan_labels(bad=pattern) == {"train/ok/1.png": "good", f"train/{name}/2.png": "defect"}


def test_scan_reads_negated_name_as_anomalous():
    write_images("ok/1.png", "nicht_ok/2.png", "ok_stamp_missing/3.png")
    assert "--bad ok_stamp_missing" in get_scan_error()
    assert list(scan_labels(bad="ok_stamp_missing").values()) == ["defect", "good", "defect"]


def test_scan_accepts_qualified_name_inside_or_above_normal_directory():
    write_images("normal_lighting/good/normal_exposure/1.png", "normal_lighting/scratch/2.png")
    assert list(scan_labels().values()) == ["good", "defect"]


@pytest.mark.parametrize(
    ("names", "expected_label"),
    [
        (["Good Weld", "Bad Weld"], "good"),
        (["Good Weld", "Bad Weld", "good"], None),
        (["good_weld", "bad"], None),
        (["false_ok", "false_ng"], None),
        (["normal_crack", "bad_crack"], None),
    ],
)
def test_infer_label_among_requires_anomalous_counterpart(names, expected_label):
    assert infer_label_among(names[0], names) == expected_label


def test_scan_rejects_ambiguous_table_label():
    write_images("1.png", "2.png")
    Path("dataset/images.csv").write_text("image,label\n1.png,OK\n2.png,OK?\n")
    assert "--bad 'OK?'" in get_scan_error()
    assert scan_labels(bad="OK?") == {"1.png": "good", "2.png": "defect"}


@pytest.mark.parametrize(
    ("normal_names", "anomalous_names"),
    [
        (["test-normal-1.jpg", "test-normal-20.jpg"], ["test-anomaly-1.jpg"]),
        (["ok_1.png"], ["not_ok_1.png", "nok_2.png"]),
        ([f"{word}_normal_1.png" for word in "pqrs"], [f"{word}_abnormal_1.png" for word in "pqrs"]),
    ],
)
def test_scan_suggests_patterns_for_labels_in_file_names(normal_names, anomalous_names):
    write_images(*normal_names, *anomalous_names)
    arguments = shlex.split(re.search(r"If so, pass (.*)", get_scan_error())[1])
    patterns = {"good": [], "bad": []}
    for option, pattern in itertools.batched(arguments, 2, strict=True):
        patterns[option.removeprefix("--")].append(pattern)
    assert scan_labels(**patterns) == dict.fromkeys(normal_names, "good") | dict.fromkeys(anomalous_names, "defect")


def test_fit_does_not_assume_normal_label_for_labeled_file_names():
    write_images("test-normal-1.jpg", "test-anomaly-1.jpg")
    assert not label_unlabeled_as_normal(DataSource("dataset")).good


def test_scan_reads_qualified_normal_directory_beside_its_counterpart():
    write_images("bottle_good/1.png", "bottle_bad/2.png")
    assert scan_labels() == {"bottle_good/1.png": "good", "bottle_bad/2.png": "defect"}
