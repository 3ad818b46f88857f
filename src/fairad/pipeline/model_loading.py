"""Load a stored model in a worker, for `test`, `stress`, `predict` and `export`."""

import cloudpickle
import numpy as np

from fairad.data.images import read_image
from fairad.data.manifest import Sample
from fairad.detectors.base import Detector
from fairad.detectors.custom import get_changed_settings, get_instance_state
from fairad.detectors.parameters import get_serializable_defaults
from fairad.detectors.preprocessing import Preprocessing
from fairad.detectors.process import DetectorProcess
from fairad.detectors.registry import (
    ANOMALIB_ADAPTER_CLASS_PATH,
    CAE_CLASS_PATH,
    FUSION_CLASS_PATH,
    PATCHCORE_CLASS_PATH,
)
from fairad.detectors.serialization import (
    PASS_INSTANCE_HINT,
    REFIT_HINT,
    DetectorCheckpoint,
    is_score_close,
    verify_user_code,
)
from fairad.detectors.spec import DetectorFactory, compute_fit_source_digest
from fairad.pipeline.dataset_origin import find_unchanged_samples
from fairad.pipeline.stored_model import StoredModel
from fairad.provenance.source_digest import get_library_versions
from fairad.provenance.user_code import UserCodeManifest, compute_directory_source_digest
from fairad.runtime.devices import resolve_devices
from fairad_schemas.errors import InputError, RunError
from fairad_schemas.identity import FitIdentity
from fairad_warehouse.reader import MODEL_DIRECTORY_NAME, StoredRun

_RESCORED_IMAGE_COUNT = 4
_BUILTIN_CLASS_PATHS = (PATCHCORE_CLASS_PATH, CAE_CLASS_PATH, FUSION_CLASS_PATH, ANOMALIB_ADAPTER_CLASS_PATH)
_DIGEST_KEYS = ("fit_source", "weights", "folds", "fold_source", "fold_training")
"""The entries of a fit's `implementation` that are not library versions. The saved model contains its weights."""


def load_stored_model(
    model: StoredModel, device: str, detector: Detector | None = None, may_defer: bool = False
) -> DetectorProcess:
    """Load `model` in a new worker, and verify that it still gives the scores that it gave when it was fitted.

    Args:
        model: The model to load.
        device: The requested device, which may be `auto`.
        detector: An unfitted instance equal to the original, for a detector that cannot be rebuilt from its class.
        may_defer: Leave the loading and its verification to the first use, if the code and the libraries are those
            of the fit. A cache hit then starts no worker.
    """
    identity = model.identity
    if detector is None and not identity.importable:
        raise InputError(
            f"Run {model.run.id} was made from a Python object that fairad cannot rebuild. {PASS_INSTANCE_HINT}"
        )
    uses_tensorflow = identity.detector == CAE_CLASS_PATH
    devices = resolve_devices(device, with_tensorflow=uses_tensorflow)
    checkpoint = DetectorCheckpoint(
        factory=DetectorFactory(
            class_path=str(identity.detector),
            arguments=identity.arguments,
            pickled_instance=None if detector is None else cloudpickle.dumps(detector),
        ),
        directory=model.fit.directory / MODEL_DIRECTORY_NAME,
        preprocessing=model.preprocessing,
        device=devices.tensorflow if uses_tensorflow else devices.torch,
        user_code=None if detector is None else _verify_instance(detector, identity),
        stored_identity=identity,
        probe_score=model.fit.read_table("fits")["witness_score"][0].as_py(),
        untrusted_directories=tuple(model.untrusted_directories),
    )
    process = DetectorProcess(checkpoint, identity.model)
    try:
        if may_defer and detector is None and checkpoint.probe_score is not None and _is_installed_as_fitted(identity):
            return process
        process.load()
        if checkpoint.probe_score is None:
            _verify_without_probe_score(process, model, is_rebuilt=detector is None)
    except BaseException:
        process.close()
        raise
    return process


def _is_installed_as_fitted(identity: FitIdentity) -> bool:
    """False for user code and for referenced files, which only the worker verifies."""
    module = str(identity.detector).partition(":")[0]
    if identity.detector not in _BUILTIN_CLASS_PATHS or identity.code or identity.named_files:
        return False
    if identity.implementation.get("fit_source") != compute_fit_source_digest(module):
        return False
    libraries = {name: value for name, value in identity.implementation.items() if name not in _DIGEST_KEYS}
    try:
        return get_library_versions(*libraries) == libraries
    except InputError:  # a library is no longer installed
        return False


def _verify_instance(detector: Detector, identity: FitIdentity) -> UserCodeManifest | None:
    detector_class = type(detector)
    stored_class_name = str(identity.detector).rpartition(":")[2].rpartition(".")[2]
    if detector_class.__name__ != stored_class_name:
        raise InputError(
            f"detector: the run was made with a {stored_class_name}, and this is a {detector_class.__name__}."
        )
    settings = get_serializable_defaults(detector_class) | get_changed_settings(detector)
    changed_names = [name for name, value in settings.items() if identity.settings.get(name) != value]
    if identity.code and changed_names:
        raise InputError(
            f"detector: its {', '.join(changed_names)} is not as in the run, which had {identity.arguments}."
        )
    return verify_user_code(identity, detector_class, get_instance_state(detector))


def _verify_without_probe_score(process: DetectorProcess, model: StoredModel, is_rebuilt: bool) -> None:
    """Score a few test images again. If none is available, compare the source digest, where the fit has one."""
    stored_scores = _select_scored_samples(model.run)
    for sample, stored_score in stored_scores.items():
        (score,), _ = process.score_images([model.preprocessing(read_image(sample.file, str(sample.file)))])
        if not is_score_close(score, stored_score):
            raise RunError(
                f"The model now scores {sample.file} {score:.6g}, where the run has {stored_score:.6g}. {REFIT_HINT}"
            )
    stored_digest = model.identity.implementation.get("source")
    if stored_digest and is_rebuilt and not stored_scores and process.call_task(_hash_detector_source) != stored_digest:
        raise RunError(
            "The detector's files differ from those that were fitted, and the dataset is not available to show "
            f"that its scores are the same. {REFIT_HINT}"
        )


def _hash_detector_source(detector: Detector, _: Preprocessing) -> str | None:
    return compute_directory_source_digest(type(detector))


def _select_scored_samples(run: StoredRun) -> dict[Sample, float]:
    """Return the scores of a few unchanged test images, evenly spaced from the lowest score to the highest."""
    samples = find_unchanged_samples(run, ["test"])
    if not samples:
        return {}
    scores = {row["path"]: row["score"] for row in run.read_table("scores").to_pylist()}
    samples.sort(key=lambda sample: scores[sample.path])
    indices = np.linspace(0, len(samples) - 1, _RESCORED_IMAGE_COUNT).astype(int)
    return {samples[index]: scores[samples[index].path] for index in indices}
