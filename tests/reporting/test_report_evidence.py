"""The report's table of thresholds, its audit paragraph, and the count of synthetic defects."""

import duckdb
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fairad
from fairad.reporting.inspection_section import compute_operating_points
from fairad_schemas.audits import CategoryAudit
from fairad_warehouse.audits import save_audit
from fairad_warehouse.checks import read_views_sql
from fairad_warehouse.files import compute_file_sha256
from fairad_warehouse.store import Warehouse
from helpers import copy_with_hard_links, get_check_ids

SCORES = st.lists(st.integers(0, 30).map(lambda step: 1 + step * 1e-6), min_size=1, max_size=25).map(np.array)


@given(SCORES, SCORES, st.none() | st.floats(0.99999, 1.00004))
def test_operating_points_are_pareto_front_and_frozen_threshold(normal_scores, anomalous_scores, frozen_threshold):
    def count_errors(threshold):
        return sum(normal_scores > threshold), sum(anomalous_scores <= threshold)

    all_counts = {count_errors(threshold) for threshold in (0, *normal_scores, *anomalous_scores)}
    expected_counts = {
        counts
        for counts in all_counts
        if not any(other[0] <= counts[0] and other[1] <= counts[1] for other in all_counts - {counts})
    }
    frozen_counts = [] if frozen_threshold is None else [count_errors(frozen_threshold)]

    points = compute_operating_points(normal_scores, anomalous_scores, frozen_threshold)
    actual_counts = [(point.false_positive_count, point.false_negative_count) for point in points]
    assert sorted(actual_counts) == sorted(expected_counts.union(frozen_counts))
    assert [count_errors(point.threshold) for point in points] == actual_counts
    assert [count_errors(point.threshold) for point in points if point.is_frozen] == frozen_counts


def test_synthetic_defect_on_image_at_threshold_is_not_counted():
    with duckdb.connect() as connection:
        connection.execute(read_views_sql("01*.sql", []))
        connection.execute(read_views_sql("14*.sql", ["calibration"]))
        connection.execute("""
            CREATE TABLE inspection_runs AS SELECT 'run' AS run_id, 'fit' AS fit_id, 1.0::DOUBLE AS threshold;
            CREATE TABLE held_out_scores (fit_id TEXT, path TEXT, score DOUBLE);
            INSERT INTO held_out_scores VALUES ('fit', 'at', 1), ('fit', 'found', 0.5), ('fit', 'missed', 0.5);
            CREATE TABLE painted_scores AS
                SELECT fit_id, path, 3 AS size, 0.1 AS contrast, if(path = 'missed', 0.6, 1.000001) AS score
                FROM held_out_scores;
        """)
        assert connection.sql("SELECT painted, found FROM painted_results").fetchall() == [(2, 1)]


@pytest.mark.slow
def test_audit_of_superset_covers_run(image_only_result, washer_dataset):
    copy_with_hard_links(image_only_result.warehouse, "fairad-results")
    content_hashes = [compute_file_sha256(file) for file in washer_dataset.glob("t*/*/*.png")]
    audit = CategoryAudit(
        category="washer",
        contents="0" * 16,
        images=len(content_hashes) + 1,
        usual_agreement=0,
        agreement_limit=0.5,
        links=[],
        groups=[],
    )
    save_audit(Warehouse(), audit.model_copy(update={"image_hashes": ["0" * 64, *content_hashes[1:]]}))
    assert "audit_heeded" in get_check_ids(fairad.validate(), "n/a")
    save_audit(Warehouse(), audit.model_copy(update={"image_hashes": ["0" * 64, *content_hashes]}))
    assert "audit_heeded" in get_check_ids(fairad.validate(), "pass")
    assert "have not been audited" not in fairad.report().read_text()
