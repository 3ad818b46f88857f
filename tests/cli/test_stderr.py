"""stderr has fairad's messages and the output of user code, and nothing from libraries."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import fairad
from fairad.data.synthetic import generate_synthetic_category
from helpers import run_cli

pytestmark = pytest.mark.slow

VERBOSE_DETECTOR_SOURCE = """
import warnings

from toy_detectors import MeanImage


class Verbose(MeanImage):
    def fit(self, images, seed):
        print("loss 0.5")
        warnings.warn("loss is high")
        super().fit(images, seed)
"""


def test_audit_prints_nothing_on_stderr():
    dataset = generate_synthetic_category(
        Path("washer"), train_count=10, normal_test_count=2, count_per_defect_type=1, image_size=64
    )
    process = run_cli("audit", dataset)
    assert process.returncode == 0
    assert process.stderr == ""


def test_classify_raises_no_library_warning():
    record_count = 120
    embeddings = np.random.default_rng(0).normal(50, 1, (record_count, 16)).astype(np.float32)
    np.save("embeddings.npy", embeddings)
    rows = [f"r{index},{'ab'[index % 2]},Artist {index}" for index in range(record_count)]
    Path("records.csv").write_text("\n".join(["id,label,artist", *rows]))

    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        fairad.classify("records.csv", label="label", embeddings="embeddings.npy", settings={"protocol.min_class": 15})

    assert [str(warning.message) for warning in caught_warnings if warning.category is UserWarning] == []


def test_custom_detector_output_is_shown(washer_dataset, capsys):
    Path("verbose.py").write_text(VERBOSE_DETECTOR_SOURCE)

    assert fairad.run(washer_dataset, models="verbose:Verbose", image_only=True).ok

    output = capsys.readouterr()
    assert output.err.count("loss 0.5\n") == 1
    assert "UserWarning: loss is high" in output.err
    assert output.out == ""
