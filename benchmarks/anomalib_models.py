"""Run every image model of the installed anomalib on a tiny synthetic dataset, and print which ones work.

    python benchmarks/anomalib_models.py [NAME]...

This is a smoke test with two training steps. It does not measure accuracy.
"""

import shutil
import sys
import time

import fairad
from fairad.data.synthetic import generate_synthetic_category
from fairad.detectors.anomalib_adapter import list_image_models
from harness import create_temporary_directory

# DFKDE's default of 16 components exceeds the 10 fit images, and EfficientAD requires a batch size of 1.
_SETTING_OVERRIDES = {"dfkde": {"n_pca_components": 4}, "efficientad": {"train_batch_size": 1}}


def run_smoke_test(model_name, dataset, warehouse, image_only=False):
    """Return "yes" or "no", with the reason. A model without anomaly maps is retried with `image_only`."""
    settings = {
        model_name: {"train_steps": 2, "train_batch_size": 2, **_SETTING_OVERRIDES.get(model_name, {})},
        "protocol": {"validation_fraction": 0.33},
    }
    try:
        result = fairad.run(
            dataset, models=f"anomalib:{model_name}", settings=settings, image_only=image_only, warehouse=warehouse
        )
    except fairad.FairadError as error:
        return f"no: {error}"
    detail = result.outcomes[0].detail
    if "--image-only" in detail:
        return f"{run_smoke_test(model_name, dataset, warehouse, image_only=True)} ({detail})"
    if not result.ok:
        failures = [f"{row['check_id']}: {row['detail']}" for row in result.verdict.with_status("fail")]
        return f"no: {detail or failures}"
    return "yes, with --image-only" if image_only else "yes"


def main(*model_names):
    with create_temporary_directory() as directory:
        warehouse = directory / "warehouse"
        dataset = generate_synthetic_category(
            directory / "synthetic", train_count=15, normal_test_count=3, count_per_defect_type=1
        )
        for model_name in model_names or [name.lower() for name in list_image_models()]:
            start_time = time.perf_counter()
            status = run_smoke_test(model_name, dataset, warehouse)
            seconds = time.perf_counter() - start_time
            print(f"{model_name} ({seconds:.0f} s): {' '.join(status.split())[:300]}", flush=True)
            shutil.rmtree(warehouse, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
