"""The grouping of near-duplicates before a test set is sampled."""

from collections import defaultdict

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import fairad
from fairad.data.hashed_manifest import build_hashed_manifest
from fairad.data.manifest import Category, Sample
from fairad.leakage.near_duplicate_groups import apply_near_duplicate_groups
from fairad_schemas.audits import AuditLink, CategoryAudit
from fairad_schemas.protocols import InspectionProtocol
from fairad_warehouse.audits import compute_contents_digest, save_audit
from fairad_warehouse.store import Warehouse
from helpers import get_check_ids, read_stored_rows, save_image
from toy_detectors import MeanImage

SETTINGS = {"protocol.validation_fraction": 0.3}


def create_two_view_dataset(directory):
    for part_index in range(18):
        label = "good" if part_index < 15 else "bad"
        texture = 120 + gaussian_filter(np.random.default_rng(part_index).normal(0, 60, (110, 110)), 1)
        for view_index, (offset, brightness) in enumerate([(0, 1), (10, 0.8)]):
            view = brightness * texture[offset : offset + 96, offset : offset + 96]
            save_image(directory / f"{label}/{part_index}-{view_index}.png", view.clip(0, 255).astype(np.uint8))
    return directory


def count_leaked_parts(result):
    partitions_by_part = defaultdict(set)
    for row in read_stored_rows(result, "split_manifest"):
        part_id, _, _ = row["path"].partition("-")
        partitions_by_part[part_id].add(row["partition"])
    return sum(len(partitions) > 1 for partitions in partitions_by_part.values())


def test_apply_near_duplicate_groups_uses_connected_components_of_stored_links(tmp_path):
    # The files are not valid images, so the test fails if the stored audit is not reused.
    samples = [Sample(path, tmp_path / path, is_anomaly=False) for path in "abcdef"]
    for sample in samples:
        sample.file.write_text(sample.path)
    manifest = build_hashed_manifest(Category("parts", "parts", "folders", tmp_path, samples))
    linked_pairs = [("c", "e"), ("a", "e"), ("b", "f")]
    audit = CategoryAudit(
        category="parts",
        contents=compute_contents_digest((image.path, image.content_sha256) for image in manifest.images),
        images=len(samples),
        usual_agreement=0,
        agreement_limit=0.5,
        links=[
            AuditLink(first=first, second=second, kind="same detail", agreement=1) for first, second in linked_pairs
        ],
        groups=[],
    )
    warehouse = Warehouse(tmp_path / "results")
    save_audit(warehouse, audit)

    grouped_manifest = apply_near_duplicate_groups(manifest, InspectionProtocol(), warehouse)

    expected_groups = ["a", "b", "a", None, "a", "b"]
    assert [sample.group for sample in grouped_manifest.category.samples] == expected_groups
    assert [image.given_group for image in grouped_manifest.images] == expected_groups
    assert grouped_manifest.version != manifest.version


@pytest.mark.slow
def test_run_groups_near_duplicates_and_gate_rejects_unlinked_run(tmp_path):
    data = create_two_view_dataset(tmp_path / "parts")
    messages = []

    unlinked_result = fairad.run(data, models=MeanImage(), settings=SETTINGS, unlinked=True, on_scan=messages.extend)
    assert unlinked_result.ok
    assert count_leaked_parts(unlinked_result) > 0
    assert "+unlinked" in unlinked_result.summary["protocol"][0].as_py()
    assert "views of one part may be in different partitions" in " ".join(messages)
    assert "audit_heeded" in get_check_ids(unlinked_result.verdict, "warn")

    grouped_result = fairad.run(data, models=MeanImage(), settings=SETTINGS, on_scan=messages.extend)
    assert grouped_result.ok
    assert count_leaked_parts(grouped_result) == 0
    assert "18 separate parts" in " ".join(messages)
    assert "audit_heeded" in get_check_ids(grouped_result.verdict, "pass")
    partitions = fairad.split(data, out="lists", settings=SETTINGS)
    assert partitions["digest"][2].as_py() == grouped_result.summary["test_digest"][0].as_py()

    failures = [(row["scope"], row["check_id"]) for row in fairad.validate().with_status("fail")]
    assert failures == [(unlinked_result.run_ids[0], "audit_heeded")]
    accepted_run_ids = fairad.sql("SELECT run_id FROM summary WHERE accepted")["run_id"].to_pylist()
    assert accepted_run_ids == grouped_result.run_ids
