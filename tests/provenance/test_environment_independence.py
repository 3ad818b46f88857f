"""Identities under another version of Python, and with libraries from other distributions."""

import ast
import linecache
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fairad
from fairad.detectors.serialization import verify_user_code
from fairad.provenance import source_digest
from fairad.provenance.user_code import build_user_code_manifest
from fairad_schemas.errors import FairadWarning
from fairad_schemas.identity import FitIdentity

SCRIPT = """
import math

SCALE = 2

class Scaled:
    input_size: int = 32
    weights = {"b", "a"}

    @staticmethod
    def transform(value, offset=lambda: 1):
        '''A docstring.'''
        return math.sqrt(value) + offset()

    def score(self, images):
        return [SCALE * self.transform(image) for image in images if image is not None]
"""
# The other interpreter has no third-party packages, and only a tensor would need NumPy.
FINGERPRINT_FOOTER = """
import sys, types
sys.modules["numpy"] = types.ModuleType("numpy")
sys.modules["fairad"] = types.ModuleType("fairad")
sys.modules["fairad"].__path__ = [sys.argv[1]]
from fairad.provenance.fingerprint import Fingerprint, compute_source_fingerprint
print(Fingerprint(Scaled).sha256, compute_source_fingerprint(Scaled))
"""


def load_script_class(source=SCRIPT):
    Path("script.py").write_text(source)
    linecache.clearcache()
    return runpy.run_path(str(Path("script.py").absolute()), run_name="__main__")["Scaled"]


def create_identity(code):
    return FitIdentity(
        category="",
        model="",
        seed=0,
        implementation={},
        fitting="verified",
        fit_images="",
        held_out_images="",
        code=code,
    )


@pytest.mark.skipif(not shutil.which("python3.15") or sys.version_info >= (3, 15), reason="needs a second Python")
def test_source_fingerprint_is_equal_in_another_python():
    Path("script.py").write_text(SCRIPT + FINGERPRINT_FOOTER)
    (bytecode, source), (other_bytecode, other_source) = (
        subprocess.check_output([python, "-B", "script.py", *fairad.__path__], text=True).split()
        for python in (sys.executable, "python3.15")
    )
    assert bytecode != other_bytecode
    assert source == other_source != "None"


def test_script_class_from_another_python_is_verified_by_source():
    hashes = build_user_code_manifest(load_script_class()).hashes
    identity = create_identity(hashes | {"class": "other bytecode", "class python": "3.13"})
    verify_user_code(identity, load_script_class(SCRIPT.replace("images):", "images):  # a comment")))
    for old_text, new_text in (("SCALE = 2", "SCALE = 3"), ("SCALE *", "SCALE +"), ("lambda: 1", "lambda: 2")):
        with pytest.raises(fairad.RunError, match="the class Scaled has changed"):
            verify_user_code(identity, load_script_class(SCRIPT.replace(old_text, new_text)))


def test_source_that_was_edited_after_execution_is_not_used():
    script_class = load_script_class()
    Path("script.py").write_text(SCRIPT.replace("SCALE *", "SCALE +"))
    assert "class source" not in build_user_code_manifest(script_class).hashes


def test_notebook_class_has_the_source_fingerprint_of_the_script():
    expected_sha256 = build_user_code_manifest(load_script_class()).hashes["class source"]
    namespace = {"__name__": "__main__"}
    for statement in ast.parse(SCRIPT).body:  # as IPython executes a cell
        exec(compile(ast.Module([statement], []), Path("script.py").absolute(), "exec"), namespace)
    assert build_user_code_manifest(namespace["Scaled"]).hashes["class source"] == expected_sha256


def test_bytecode_without_source_is_compared_only_within_a_python_version():
    script_class = load_script_class()
    hashes = build_user_code_manifest(script_class).hashes
    del hashes["class source"]
    hashes["class"] = "other bytecode"
    with pytest.raises(fairad.RunError, match="the class Scaled has changed"):
        verify_user_code(create_identity(hashes), script_class)
    with pytest.warns(FairadWarning, match="probe score"):
        verify_user_code(create_identity(hashes | {"class python": "3.13"}), script_class)


@pytest.mark.parametrize(
    ("expected_distribution", "installed_distribution", "package"),
    [("opencv-python-headless", "opencv_python", "cv2"), ("tensorflow", "tensorflow_cpu", "tensorflow")],
)
def test_version_comes_from_any_distribution_of_the_package(
    expected_distribution, installed_distribution, package, tmp_path, monkeypatch
):
    for name, top_level in ((installed_distribution, package), ("numpy", ""), ("scipy", ""), ("scikit_learn", "")):
        metadata_directory = tmp_path / f"{name}-1.2.dist-info"
        metadata_directory.mkdir()
        (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: 1.2\n")
        (metadata_directory / "top_level.txt").write_text(top_level)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *(path for path in sys.path if "-packages" not in path)])
    for name in ("_get_installed_version", "get_package_distributions"):  # bypass the results of earlier tests
        monkeypatch.setattr(source_digest, name, getattr(source_digest, name).__wrapped__)
    assert source_digest.get_library_versions(expected_distribution)[expected_distribution] == "1.2"
