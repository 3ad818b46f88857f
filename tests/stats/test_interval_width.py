"""No printed interval has zero width, for new runs or for stored ones."""

import re

import numpy as np
import pytest

import fairad
from archives import ArchivedWarehouse
from fairad.metrics.pixel import compute_pixel_metrics
from fairad_schemas.protocols import InspectionProtocol
from fairad_stats.bootstrap import sample_group_weights
from fairad_warehouse.tabular import format_interval


def test_aupimo_of_zero_has_exact_upper_limit():
    """Four normal images outscore every defect, so only the few resamples without any of them have AUPIMO above 0."""
    has_defect = np.arange(30) >= 15
    masks = np.zeros((30, 32, 32), bool)
    masks[has_defect, :4, :4] = True
    maps = np.random.default_rng(0).random(masks.shape, np.float32) + 2 * masks.astype(np.float32)
    maps[:4, :16] += 5
    protocol = InspectionProtocol(
        resolution=32, aupimo_fpr_lower=1e-3, aupimo_fpr_upper=1e-2, aupimo_num_thresholds=5000
    )
    weights = sample_group_weights(range(30), has_defect.tolist(), 1000, 0)
    aupimo = compute_pixel_metrics(maps, masks, protocol, weights=weights).metrics["pixel_aupimo"]
    assert aupimo.value == 0
    assert aupimo.interval == pytest.approx((0, 1 - 0.025 ** (1 / 15)))


@pytest.mark.parametrize(
    ("estimate", "expected_text"),
    [
        ((0.9999, 0.9997, 0.99995), "1.000 [0.999, 1.000]"),
        ((0.0001, 0, 0.0004), "0.000 [0.000, 0.001]"),
        ((0.25, 0.25, 0.25), "0.250"),
        ((0.25, 0.1234, 0.5674), "0.250 [0.123, 0.567]"),
    ],
)
def test_format_interval_never_prints_equal_limits(estimate, expected_text):
    assert format_interval(*estimate) == expected_text


@pytest.mark.slow
@pytest.mark.parametrize("format_version", [1, 2])
def test_stored_runs_validate_and_print_current_intervals(format_version, tmp_path):
    warehouse = ArchivedWarehouse(format_version, tmp_path).warehouse
    # The review view's data has coordinates in brackets, which are not printed.
    page = re.sub(r"(?s)<script.*?</script>", "", fairad.report(warehouse=warehouse).read_text())
    assert "Gate passed" in page
    page = re.sub(r'<script id="review-data".*?</script>', "", page, flags=re.DOTALL)  # it has coordinate pairs
    limits = re.findall(r"<small>([\d.]+)–([\d.]+)</small>", page) + re.findall(r"\[([\d.]+), ([\d.]+)\]", page)
    assert limits
    assert [low for low, high in limits if low == high] == []
    assert set(re.findall(r"with fairad (\S+) under", page)) == {"0.1.0"}
    assert "except in runs" not in page

    query = """
        FROM metrics WHERE run_id IN (SELECT run_id FROM run_summaries)
        UNION ALL BY NAME FROM class_split_metrics
        UNION ALL BY NAME FROM classification_metrics WHERE model <> 'majority'
    """
    rows = fairad.sql(query, warehouse=warehouse).to_pylist()
    assert [row for row in rows if row["ci_low"] is not None and row["ci_low"] >= row["ci_high"]] == []
