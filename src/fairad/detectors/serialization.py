"""Load a saved detector, and verify that it is the one that was fitted.

A stored fit names a class but contains no code. The installed code is compared with the recorded hashes before use.
"""

import ast
import math
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fairad.detectors.base import Detector
from fairad.detectors.custom import get_input_size
from fairad.detectors.preprocessing import Preprocessing
from fairad.detectors.scoring import compute_probe_score
from fairad.detectors.spec import DETECTOR_INTERFACE, DetectorFactory
from fairad.provenance.referenced_files import hash_referenced_files
from fairad.provenance.source_digest import find_module_file
from fairad.provenance.user_code import (
    BYTECODE_KEY,
    PYTHON_VERSION_KEY,
    SOURCE_KEY,
    UserCodeManifest,
    build_user_code_manifest,
    register_untrusted_directories,
    track_imports,
)
from fairad_schemas.errors import FairadWarning, InputError, RunError
from fairad_schemas.identity import FitIdentity

REFIT_HINT = "The stored threshold is valid only for the fitted model: revert the change, or fit again."
PASS_INSTANCE_HINT = "Pass an equal instance: fairad.predict(run, images, detector=...)."

_DEFAULT_PYTHON_VERSION = "3.14"
"""The version of the fits that do not record one."""


@dataclass(frozen=True)
class DetectorCheckpoint:
    """What a worker needs to load a saved detector."""

    factory: DetectorFactory
    directory: Path
    preprocessing: Preprocessing
    device: str
    user_code: UserCodeManifest | None
    """The user code that the detector may execute. Without a pickled instance, `stored_identity` overrides it."""
    stored_identity: FitIdentity | None = None
    """The identity to verify against; None if the fit's id was just computed from the installed code."""
    probe_score: float | None = None
    """The score that the loaded detector must reproduce on the probe input."""
    untrusted_directories: tuple[Path, ...] = ()
    """Directories from which no code may be imported."""


def load_detector(checkpoint: DetectorCheckpoint) -> tuple[Detector, UserCodeManifest | None]:
    """Load a new detector instance. Call this in a worker, since it imports the detector's framework.

    Returns:
        The detector and the user code that it may execute.
    """
    user_code = checkpoint.user_code
    identity = checkpoint.stored_identity
    if identity:
        register_untrusted_directories(checkpoint.untrusted_directories)
        if not checkpoint.factory.pickled_instance:
            user_code = verify_user_code(identity, _import_stored_class(checkpoint.factory.class_path))
        _verify_referenced_files(identity)
    with track_imports(user_code):
        detector = checkpoint.factory.build_detector(checkpoint.device)
        if identity:
            _verify_input_size(detector, checkpoint.preprocessing)
        detector.load(checkpoint.directory)
        if checkpoint.probe_score is not None:
            _verify_probe_score(detector, checkpoint.preprocessing, checkpoint.probe_score)
    return detector, user_code


def is_score_close(score: float | None, stored_score: float) -> bool:
    """Compare with a tolerance, since another processor or device may change the last digits."""
    return score is not None and math.isclose(score, stored_score, rel_tol=1e-3, abs_tol=1e-9)


def verify_user_code(identity: FitIdentity, detector_class: type, state: Any = None) -> UserCodeManifest | None:
    """Raise `RunError` if the user code differs from the fit's. The probe score covers fairad's own code."""
    stored_hashes = identity.code
    if not stored_hashes:
        return None
    user_code = build_user_code_manifest(detector_class, state)
    changed_names = []
    for name, sha256 in user_code.hashes.items():
        accepted_hashes = [stored_hashes[name]] if name in stored_hashes else stored_hashes.values()
        if name == BYTECODE_KEY:
            if _has_script_class_changed(stored_hashes, user_code.hashes):
                changed_names.append(f"the class {detector_class.__name__}")
        elif name not in (SOURCE_KEY, PYTHON_VERSION_KEY) and sha256 not in accepted_hashes:
            changed_names.append(name)
    if changed_names:
        raise RunError(f"The code of {', '.join(changed_names)} has changed since the model was fitted. {REFIT_HINT}")
    return replace(user_code, hashes=stored_hashes, opened_file_hashes=identity.opened_files, is_stored=True)


def _has_script_class_changed(stored_hashes: dict[str, str], hashes: dict[str, str]) -> bool:
    if BYTECODE_KEY not in stored_hashes:
        return True
    if hashes[BYTECODE_KEY] == stored_hashes[BYTECODE_KEY]:
        return False
    if SOURCE_KEY in stored_hashes and SOURCE_KEY in hashes:
        return hashes[SOURCE_KEY] != stored_hashes[SOURCE_KEY]
    stored_version = stored_hashes.get(PYTHON_VERSION_KEY, _DEFAULT_PYTHON_VERSION)
    if stored_version == hashes[PYTHON_VERSION_KEY]:
        return True
    warnings.warn(
        f"The detector's class was identified by its bytecode in Python {stored_version}, which Python "
        f"{hashes[PYTHON_VERSION_KEY]} cannot reproduce. Only its settings and its probe score are verified.",
        FairadWarning,
        stacklevel=2,
    )
    return False


def _verify_referenced_files(identity: FitIdentity) -> None:
    """A missing file passes: either only fitting needs it, or loading fails."""
    for name, sha256 in hash_referenced_files(list(identity.named_files)).items():
        if sha256 != identity.named_files[name]:
            raise RunError(f"{name}, which a setting names, has changed since the model was fitted. {REFIT_HINT}")


def _verify_input_size(detector: Detector, preprocessing: Preprocessing) -> None:
    input_size = get_input_size(detector)
    if input_size != preprocessing.input_size:
        raise RunError(
            f"The detector has input_size={input_size}, but the fit records {preprocessing.input_size}. {REFIT_HINT}"
        )


def _verify_probe_score(detector: Detector, preprocessing: Preprocessing, stored_score: float) -> None:
    score = compute_probe_score(detector, preprocessing.input_shape)
    if not is_score_close(score, stored_score):
        raise RunError(
            f"The model's probe score is {score}, but was {stored_score} when it was fitted: "
            f"its code, its settings or a library has changed. {REFIT_HINT}"
        )


def _import_stored_class(class_path: str) -> type[Detector]:
    """Importing executes a module, so its source must first show a definition of the class."""
    module_name, _, qualified_name = class_path.partition(":")
    file = find_module_file(module_name)
    if file is None:
        raise InputError(f"The model's class is {class_path}, but there is no module {module_name} to import it from.")
    class_name = qualified_name.rpartition(".")[2]
    nodes = ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else ()
    if any(isinstance(node, ast.ClassDef) and node.name == class_name and node.bases for node in nodes):
        detector_class = DETECTOR_INTERFACE.load_class(class_path)
        if issubclass(detector_class, Detector):
            return detector_class
    raise InputError(
        f"The stored model names {class_path}, which is not a fairad.Detector defined in that module. "
        f"{PASS_INSTANCE_HINT}"
    )
