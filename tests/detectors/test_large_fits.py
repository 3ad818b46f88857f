"""What PatchCore does for a large dataset: it keeps its patches in a file, and estimates its duration."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fairad.detectors import fit_time, patchcore
from fairad.neighbors import coreset
from fairad.runtime import progress, row_file
from fairad.runtime.memory import use_spill_directory

RATES = fit_time.MeasuredRates(seconds_per_image=0.03, seconds_per_pair=1e-9)
WORKLOAD = fit_time.FitWorkload(2000, 1000, 200_000, is_bank_size_fixed=False, embedding_pass_count=2)


def write_row_file(points):
    matrix = row_file.RowFile(*points.shape)
    matrix[100 : len(points)] = points[100:]
    matrix[0:100] = points[:100]
    return matrix


def test_row_file_reads_as_a_tensor_does():
    points = torch.arange(900.0).view(3, 300).T
    matrix = write_row_file(points)
    for rows in (slice(None), slice(290, 400), slice(None, None, 7), torch.tensor([299, 0, 5, 5])):
        assert torch.equal(matrix[rows], points[rows])


def test_row_file_is_created_in_the_spill_directory(tmp_path):
    with use_spill_directory(tmp_path / "absent"), pytest.raises(FileNotFoundError, match="absent"):
        row_file.RowFile(1, 1)


@pytest.mark.parametrize("point_count", [500, 9000], ids=["unprojected", "projected"])
def test_coreset_of_a_row_file_equals_that_of_a_tensor(point_count, monkeypatch):
    monkeypatch.setattr(coreset, "_CENTER_BATCH_SIZE", 8)
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(point_count, 8, generator=generator) @ torch.randn(8, 100, generator=generator)
    expected = coreset.select_greedy_coreset(points, 100, 3, pool_size=16)
    np.testing.assert_array_equal(coreset.select_greedy_coreset(write_row_file(points), 100, 3, pool_size=16), expected)


def test_coreset_rejects_nan_in_a_later_batch(monkeypatch):
    monkeypatch.setattr(coreset, "_SCAN_BATCH_SIZE", 64)
    points = torch.zeros(200, 2)
    points[-1] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        coreset.select_greedy_coreset(write_row_file(points), 2, 0)


def test_estimate_names_both_durations_and_the_saving():
    # Fit: 2 × 2,000 × 0.03 + 0.6 × 400 = 360 s, or 60 + 0.6 × 32 = 79 s. Score: 30 + 200 s, or 30 + 16 s.
    assert fit_time.format_time_estimate(WORKLOAD, RATES) == (
        "Estimate, from a short trial on this machine: PatchCore on 2,000 images, with a bank of 200,000 patches, "
        "takes about 6 min to fit, and 4 min to score 1,000 images. With --set patchcore.bank_size=16000, which "
        "changes the scores, it would take about 79 s to fit, and 46 s to score 1,000 images."
    )


def test_estimate_is_omitted_for_a_short_fit_and_suggests_no_bank_size_that_is_set():
    assert fit_time.format_time_estimate(replace(WORKLOAD, image_count=500), RATES) is None
    assert "bank_size" not in fit_time.format_time_estimate(replace(WORKLOAD, is_bank_size_fixed=True), RATES)


def test_large_fit_prints_an_estimate_first_and_selects_the_same_bank(monkeypatch):
    images = np.random.default_rng(0).random((6, 32, 32, 3), np.float32)
    events = []
    monkeypatch.setattr(progress, "_listener", lambda task, *_: events.append(task))
    expected_rows = patchcore.PatchCore(input_size=32).fit(images, 0).rows
    assert not any(event.startswith("Estimate") for event in events)

    events.clear()
    monkeypatch.setattr(fit_time, "MIN_TRIAL_PAIR_COUNT", 0)
    monkeypatch.setattr(fit_time, "_MIN_REPORTED_SECONDS", 0)
    monkeypatch.setattr(row_file, "_MAX_IN_MEMORY_BYTES", 0)
    np.testing.assert_array_equal(patchcore.PatchCore(input_size=32).fit(images, 0).rows, expected_rows)
    assert events[0].startswith("Estimate")
