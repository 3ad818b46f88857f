"""A fit's id changes if and only if something that can affect the fit changes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fairad
import fairad_schemas
from fairad.detectors.selection import DetectorSelection
from fairad.provenance.fingerprint import Fingerprint
from fairad.runtime.devices import Devices
from helpers import SUBPROCESS_ENVIRONMENT, read_stored_rows
from toy_detectors import Configurable, MeanImage

# A fit's identity includes the modules that its worker process imports.
pytestmark = pytest.mark.subprocess_workers

DETECTOR_TEMPLATE = """
from toy_detectors import MeanImage

class Scaled(MeanImage):
    def score(self, images):
        {import_statement}
        scores, maps = super().score(images)
        return scores * helper.FACTOR, maps
"""
HELPER_IMPORTS = {
    "local_import": ("helper.py", "import helper"),
    "extended_sys_path": ("lib/helper.py", "import sys; sys.path.append('lib'); import helper"),
    "import_module": ("helper.py", "import importlib; helper = importlib.import_module('hel' + 'per')"),
    "run_path": (
        "lib/helper.py",
        "import runpy, types; helper = types.SimpleNamespace(**runpy.run_path('lib/helper.py'))",
    ),
}
BASELINE_DIGESTS_SCRIPT = """
from fairad.detectors.selection import DetectorSelection
from fairad.runtime.devices import Devices
from fairad_schemas.digests import compute_short_digest

for spec in DetectorSelection([]).resolve_specs({"patchcore": {}, "cae": {}}, Devices("cpu", "cpu")):
    print(compute_short_digest([spec.settings, spec.get_implementation_versions()]))
"""
SCRIPT_CLASS_TEMPLATE = """
from fairad.provenance.user_code import build_user_code_manifest
from toy_detectors import MeanImage

SCALE = {scale}

class Scaled(MeanImage):
    def score(self, images):
        return SCALE * super().score(images)

print(build_user_code_manifest(Scaled).hashes)
"""


@pytest.mark.parametrize(("helper_path", "import_statement"), HELPER_IMPORTS.values(), ids=HELPER_IMPORTS)
@pytest.mark.slow
def test_editing_executed_user_code_invalidates_cache(helper_path, import_statement, washer_dataset):
    Path("lib").mkdir()
    Path("scaled.py").write_text(DETECTOR_TEMPLATE.format(import_statement=import_statement))

    def run_with_factor(factor, warehouse=None):
        Path(helper_path).write_text(f"FACTOR = {factor}\n")
        return fairad.run(washer_dataset, models="scaled:Scaled", image_only=True, warehouse=warehouse)

    original_result = run_with_factor("1")
    edited_result = run_with_factor("-1.0")
    assert edited_result.outcomes[0].status == "ran"
    assert edited_result.summary["image_auroc"][0].as_py() < 0.2
    with pytest.raises(fairad.RunError, match="has changed"):
        fairad.predict(original_result.run_ids[0], washer_dataset / "test/good")
    assert run_with_factor("-1.0", warehouse="empty").run_ids == edited_result.run_ids

    reverted_result = run_with_factor("1")
    assert reverted_result.outcomes[0].status == "cached"
    assert fairad.sql("SELECT run_id FROM summary")["run_id"].to_pylist() == original_result.run_ids
    assert fairad.validate().passed


@pytest.mark.slow
def test_referenced_directory_is_identified_by_contents(washer_dataset):
    Path("offsets/nested").mkdir(parents=True)
    results = []
    for offset in ("1", "2"):
        Path("offsets/nested/offset.txt").write_text(offset)
        results.append(fairad.run(washer_dataset, models=Configurable(shift="offsets"), image_only=True))
    original_score, edited_score = (read_stored_rows(result, "scores")[0]["score"] for result in results)
    assert edited_score == pytest.approx(original_score + 1)
    with pytest.raises(fairad.RunError, match="offsets, which a setting names, has changed"):
        fairad.predict(results[0].run_ids[0], washer_dataset / "test/good")


@pytest.mark.parametrize(
    ("path", "old_text", "new_text", "affected_models"),
    [
        ("fairad/studies/classification/classifier.py", "\ndef ", "\nimport os\ndef ", []),
        ("fairad/metrics/pixel.py", "pixel-metrics-", "other-", []),
        ("fairad_schemas/settings.py", "neighbours: int = Field(9", "neighbours: int = Field(3", ["patchcore"]),
        ("fairad/neighbors/coreset.py", "\nimport ", "\nimport os, ", ["patchcore"]),
        ("fairad/neighbors/coreset.py", "\nimport ", "\n# A comment.\nimport  ", []),
        ("fairad/data/resize.py", "+ 0.5", "+ 0.4", ["patchcore", "cae"]),
    ],
)
@pytest.mark.slow
def test_baseline_identity_depends_only_on_its_code_and_defaults(path, old_text, new_text, affected_models, tmp_path):
    for package in (fairad, fairad_schemas):
        shutil.copytree(Path(package.__file__).parent, tmp_path / package.__name__)

    def compute_digests():
        output = subprocess.check_output([sys.executable, "-c", BASELINE_DIGESTS_SCRIPT], text=True)
        return dict(zip(("patchcore", "cae"), output.split(), strict=True))

    original_digests = compute_digests()
    source = (tmp_path / path).read_text()
    assert old_text in source
    (tmp_path / path).write_text(source.replace(old_text, new_text))
    assert [name for name, digest in compute_digests().items() if digest != original_digests[name]] == affected_models


def test_script_class_is_identified_by_bytecode_and_referenced_globals():
    def compute_hashes(scale):
        command = [sys.executable, "-c", SCRIPT_CLASS_TEMPLATE.format(scale=scale)]
        return subprocess.check_output(command, env=os.environ | SUBPROCESS_ENVIRONMENT)

    hashes = compute_hashes("2")
    assert b"toy_detectors" in hashes
    assert compute_hashes("2  # a comment") == hashes
    assert compute_hashes("3") != hashes


def test_fingerprint_is_unchanged_by_reading_annotations():
    class AnnotatedClass:
        scale: float = 2.0

    original_digest = Fingerprint(AnnotatedClass).sha256
    assert AnnotatedClass.__annotations__ == {"scale": float}
    assert Fingerprint(AnnotatedClass).sha256 == original_digest


def test_fingerprint_depends_only_on_state_values():
    import torch

    def create_state(seed):
        torch.manual_seed(seed)
        return {"network": torch.nn.Linear(2, 2), "names": {"b", "a"}, "activation": lambda x: x + 1}

    digest = Fingerprint(create_state(0)).sha256
    assert Fingerprint(create_state(0)).sha256 == digest
    assert Fingerprint(create_state(1)).sha256 != digest


def test_spec_records_device_of_its_framework():
    section_values = {"patchcore": {}, "cae": {}}
    patchcore, cae = DetectorSelection([]).resolve_specs(section_values, Devices(torch="cuda", tensorflow="cpu"))
    assert (patchcore.device, cae.device) == ("cuda", "cpu")
    assert "uses the CPU" in cae.warning


def test_auto_device_shares_cache_with_resolved_device(washer_dataset):
    auto_result = fairad.run(washer_dataset, models=MeanImage(), image_only=True, device="auto")
    (device,) = auto_result.summary["device"].to_pylist()
    explicit_result = fairad.run(washer_dataset, models=MeanImage(), image_only=True, device=device)
    assert explicit_result.outcomes[0].status == "cached"
