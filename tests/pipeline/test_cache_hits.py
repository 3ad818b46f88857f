"""A cache hit starts no worker and decodes no image, and still detects every change."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fairad
from fairad.data.masks import classify_image_file
from fairad.detectors.process import DetectorProcess
from fairad.pipeline import model_loading
from fairad.pipeline.model_resolution import resolve_model
from fairad.pipeline.stored_model import StoredModel
from fairad.provenance import source_digest
from fairad.runtime import content_cache
from fairad_warehouse.store import Warehouse
from helpers import SMALL_BASELINE_SETTINGS, copy_with_hard_links

GUARDED_CLI = """
import sys

from fairad.data import images
from fairad.runtime import workers
from fairad_cli.main import main


def reject_call(*args, **kwargs):
    raise SystemExit("A cache hit started a worker or decoded an image.")


workers.Worker.__init__ = reject_call
images.decode_image.__code__ = reject_call.__code__  # other modules have already imported the function
try:
    main()
finally:
    frameworks = {"torch", "tensorflow", "keras", "timm", "anomalib", "sklearn", "pandera"} & sys.modules.keys()
    assert not frameworks, frameworks
"""


def run_python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)


@pytest.fixture
def warehouse(baseline_result, tmp_path):
    return Warehouse(copy_with_hard_links(baseline_result.warehouse, tmp_path / "fairad-results"))


@pytest.fixture
def empty_content_cache(monkeypatch):
    """Return a function that discards the results in memory, as the start of a new process does."""
    monkeypatch.setattr(content_cache, "_results", {})
    return content_cache._results.clear


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "stress", "test", "fit"])
def test_cache_hit_starts_no_worker_and_decodes_no_image(command, warehouse, baseline_result, washer_dataset):
    run_id = baseline_result.run_ids[0]
    patchcore_settings = {"patchcore.input_size": SMALL_BASELINE_SETTINGS["patchcore.input_size"]}
    patchcore_option = f"--set=patchcore.input_size={patchcore_settings['patchcore.input_size']}"
    cae_options = [f"--set=cae.{key}={value}" for key, value in SMALL_BASELINE_SETTINGS["cae"].items()]
    arguments = {
        "run": [washer_dataset, patchcore_option, *cae_options],
        "stress": [run_id, "--condition=shift"],
        "test": [run_id, washer_dataset, "--image-only"],
        "fit": [washer_dataset, "--model=patchcore", patchcore_option],
    }[command]
    if command == "run":
        fairad.run(washer_dataset, settings=SMALL_BASELINE_SETTINGS, device="cpu")
    elif command == "stress":
        fairad.stress(run_id, conditions="shift", device="cpu")
    elif command == "test":
        fairad.test(run_id, washer_dataset, image_only=True, device="cpu")
    else:
        fairad.fit(washer_dataset, model="patchcore", settings=patchcore_settings, device="cpu")
    earlier_count = len(warehouse.request_log.read_requests())

    result = run_python("-c", GUARDED_CLI, command, *arguments, "--device=cpu")

    assert result.returncode == 0, result.stderr
    assert {request.status for request in warehouse.request_log.read_requests()[earlier_count:]} == {"cached"}


@pytest.mark.slow
def test_pipeline_imports_no_table_models():
    modules = "fairad.api.run, fairad.api.stress, fairad.api.test, fairad.api.fit, fairad_cli.output.run"
    result = run_python("-c", f"import sys, {modules}; print({{'pandera', 'scipy.stats'}} & sys.modules.keys())")
    assert result.stdout == "set()\n", result.stderr


@pytest.mark.parametrize("change", [None, "library", "missing library", "source"])
def test_loading_is_deferred_only_with_code_and_libraries_of_fit(change, warehouse, baseline_result, monkeypatch):
    model = StoredModel(resolve_model(baseline_result.run_ids[0], warehouse), warehouse)
    get_version = source_digest._get_installed_version
    if change == "library":
        monkeypatch.setattr(
            source_digest, "_get_installed_version", lambda name: "99" if name == "torch" else get_version(name)
        )
    elif change == "missing library":
        model.identity.implementation["uninstalled_library"] = "1"
    elif change == "source":
        monkeypatch.setattr(model_loading, "compute_fit_source_digest", lambda _: "edited")
    loaded_processes = []
    monkeypatch.setattr(DetectorProcess, "load", lambda process: loaded_processes.append(process))

    with model_loading.load_stored_model(model, "cpu", may_defer=True) as process:
        assert loaded_processes == ([process] if change else [])


@pytest.mark.slow
def test_stress_verifies_deferred_model_before_new_run(warehouse, baseline_result, monkeypatch):
    """With cached image metadata, nothing else loads the model before the run's transaction."""
    run_id = baseline_result.run_ids[0]
    stress_run_id = fairad.stress(run_id, conditions="shift").run_ids[0]
    fairad.retire(stress_run_id, why="repeat it")
    requests = warehouse.request_log.read_requests()

    def raise_probe_error(_):
        raise fairad.RunError("The probe score differs.")

    monkeypatch.setattr(DetectorProcess, "load", raise_probe_error)
    with pytest.raises(fairad.RunError, match="probe score"):
        fairad.stress(run_id, conditions="shift")
    assert warehouse.request_log.read_requests() == requests


def test_content_cache_reuses_result_only_for_same_content_and_code(empty_content_cache, monkeypatch):
    def get_result(content, computed_result):
        empty_content_cache()
        with content_cache.use_content_cache(Path("cache")):
            return content_cache.get_or_compute("test", content, lambda: computed_result)

    assert get_result(b"a", "first") == "first"
    assert get_result(b"a", "second") == "first"
    assert get_result(b"b", "third") == "third"
    monkeypatch.setattr(content_cache, "_compute_code_digest", lambda: "edited")
    assert get_result(b"a", "fourth") == "fourth"


def test_corrupt_content_cache_is_reported():
    Path("contents.json").write_text("{")
    with pytest.raises(fairad.RunError, match=r"contents\.json is corrupt"), content_cache.use_content_cache(Path()):
        pass


def test_scan_notices_replaced_image_with_same_name(washer_dataset):
    file = Path(shutil.copy(next(washer_dataset.glob("train/good/*.png")), "image.png"))
    assert classify_image_file(file) == "natural"
    shutil.copy(next(washer_dataset.glob("ground_truth/*/*.png")), file)
    assert classify_image_file(file) == "mask"
