"""The datasets of `dataset_cases.py`, each with its expected result."""

from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import fairad
from dataset_cases import CASE_BUILDERS
from fairad.data.dataset import read_dataset
from fairad.data.ground_truth import read_defect_mask
from helpers import find_run_directory, get_check_ids, read_stored_rows
from toy_detectors import MeanImage

EXPECTED_ROLE_COUNTS = {
    "several_normal_directories": {"good": 60, "defective": 6},
    "nested_label_directories": {"good": 42, "defective": 9},
    "masks_in_test_directory": {"good": 36, "defective": 6, "mask": 6},
    "mvtec_3d_layout": {"good": 36, "defective": 6, "mask": 12, "set aside": 42},
    "other_image_formats": {"good": 45, "defective": 6, "mask": 6},
    "second_category_with_other_layout": {"good": 81, "defective": 12},
    "duplicate_file_stems": {"good": 50, "defective": 6},
    "image_in_alpha_channel": {"good": 36, "defective": 6, "mask": 6},
    "anomalies_in_validation": {"good": 42, "defective": 6, "mask": 6, "set aside": 4},
    "labelme_annotations": {"good": 45, "defective": 6, "annotation": 6},
}
EXPECTED_ERRORS = {
    "unlabeled_directory": "--good unsorted .* --bad unsorted .* --skip unsorted",
    "broken_symlink": "test/scratch is a link",
    "normal_image_with_nonempty_mask": "test/good/000.png is labeled good, but its mask marks a defect",
    "multi_page_tiffs": "has 2 pages",
}


def build_case(name):
    root = Path(name).absolute()
    CASE_BUILDERS[name](root)
    return root


def read_defect_masks(root):
    (category,) = read_dataset(root).categories
    return [read_defect_mask(sample, (128, 128), 1, ()).pixels for sample in category.samples if sample.is_anomaly]


@pytest.mark.parametrize("case", EXPECTED_ROLE_COUNTS)
def test_scan_assigns_roles_and_split_uses_all_images(case):
    root = build_case(case)
    expected_counts = EXPECTED_ROLE_COUNTS[case]
    assert Counter(fairad.scan(root).ledger["role"].to_pylist()) == expected_counts
    partitions = fairad.split(root, out="lists", image_only=case == "duplicate_file_stems", unlinked=True)
    assert sum(partitions["images"].to_pylist()) == expected_counts["good"] + expected_counts["defective"]
    expected_category_count = 2 if case == "second_category_with_other_layout" else 1
    assert len(set(partitions["category"].to_pylist())) == expected_category_count


@pytest.mark.parametrize("case", EXPECTED_ERRORS)
def test_scan_and_split_reject_ambiguous_dataset(case):
    root = build_case(case)
    with pytest.raises(fairad.InputError, match=EXPECTED_ERRORS[case]):
        fairad.scan(root)
    with pytest.raises(fairad.InputError, match=EXPECTED_ERRORS[case]):
        fairad.split(root, out="lists", image_only=True)


def test_split_uses_directory_named_valid_for_validation():
    partitions = fairad.split(build_case("directory_named_valid"), out="lists")
    assert partitions["images"].to_pylist() == [30, 10, 12]
    assert "supplied_validation" in partitions["protocol"][0].as_py()


def test_read_defect_mask_merges_several_masks():
    assert [int(mask.sum()) for mask in read_defect_masks(build_case("second_mask"))] == [512] + [256] * 5


@pytest.mark.parametrize(
    ("case", "expected_area"),
    [("low_intensity_jpeg_masks", 16 * 16), ("palette_with_ignore_index", 16 * 16), ("labelme_annotations", 17 * 17)],
)
def test_read_defect_mask_recovers_single_square(case, expected_area):
    for mask in read_defect_masks(build_case(case)):
        component_count, _ = cv2.connectedComponents(mask.astype(np.uint8))
        assert component_count == 2  # the background and the square
        assert mask.sum() == pytest.approx(expected_area, abs=4)


def test_predict_rejects_16_bit_image_for_12_bit_model():
    root = build_case("mixed_bit_depths")
    (run_id,) = fairad.run(root / "parts", models=MeanImage(), image_only=True).run_ids
    with pytest.raises(fairad.InputError, match=r"shifted\.png is on another scale.* 12 bits"):
        fairad.predict(run_id, root / "new")


@pytest.mark.slow
def test_run_reports_empty_mask_and_excludes_it_from_pixel_metrics():
    root = build_case("one_empty_mask")
    result = fairad.run(root, models=MeanImage())
    assert result.ok
    (warning,) = [row for row in result.verdict.with_status("warn") if row["check_id"] == "masks_survive"]
    assert warning["images"] == ["test/bad/000.png"]
    (summary,) = result.summary.to_pylist()
    assert summary["true_positives"] + summary["false_negatives"] == 6

    run_directory = find_run_directory(result.warehouse, result.run_ids[0])
    # The first file belongs to the image with the empty mask.
    maps = [np.load(file) for file in sorted(run_directory.glob("maps/test/*"))[1:]]
    masks = [np.load(file) for file in sorted(run_directory.glob("masks/*"))[1:]]
    assert summary["pixel_auroc"] == pytest.approx(roc_auc_score(np.ravel(masks), np.ravel(maps)))
    assert fairad.run(root, models=MeanImage(), settings=["threshold_quantile=0.9"]).ok
    assert get_check_ids(fairad.validate(deep=True), "fail") == set()


def test_run_groups_views_with_different_lighting():
    # The anomalous images are one scene, slightly shifted. `unlinked` leaves only the groups of the file names.
    result = fairad.run(build_case("several_views_per_group"), models=MeanImage(), image_only=True, unlinked=True)
    test_groups = {
        (row["is_anomaly"], row["group_id"])
        for row in read_stored_rows(result, "split_manifest")
        if row["partition"] == "test"
    }
    assert Counter(is_anomaly for is_anomaly, _ in test_groups) == {False: 4, True: 4}


@pytest.mark.slow
def test_audit_does_not_link_similar_outlines():
    assert fairad.audit(build_case("similar_outlines")).categories[0].links == []


def test_audit_links_overlapping_patches():
    (category_audit,) = fairad.audit(build_case("overlapping_patches")).categories
    groups = sorted(sorted(member.path for member in group.members) for group in category_audit.conflicting_groups)
    assert groups == [[f"test/good/{index:03}.png", f"train/good/{index:03}.png"] for index in range(6)]
