"""`stress` on a run of `--one-model`."""

import pytest

import fairad
from fairad.data.synthetic import generate_synthetic_category
from toy_detectors import MeanImage


@pytest.mark.slow
def test_stress_of_multi_class_run_passes_gate(tmp_path):
    for name, image_size in (("nut", 32), ("ring", 33)):
        generate_synthetic_category(
            tmp_path / "data" / name,
            train_count=30,
            normal_test_count=3,
            count_per_defect_type=1,
            image_size=image_size,
        )
    settings = {"protocol": {"resolution": 32, "aupimo_fpr_lower": 1e-3, "aupimo_fpr_upper": 1e-1, "resamples": 100}}
    run_id = fairad.run("data", models=MeanImage(), one_model=True, settings=settings).run_ids[0]

    result = fairad.stress(run_id, conditions="jpeg", pixel_metrics=True)

    assert result.ok, result.verdict.with_status("fail")
    assert result.details["stress_summary"]["accepted"].to_pylist() == [True] * 4
    assert fairad.validate(result.run_ids[:1], deep=True).passed
