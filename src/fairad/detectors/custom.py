"""Create the `DetectorSpec` of a custom detector, from a class path or from an instance."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle

from fairad.detectors.base import Detector
from fairad.detectors.parameters import get_serializable_defaults, to_json_values, validate_constructor_arguments
from fairad.detectors.preprocessing import MAX_INPUT_SIZE, MIN_INPUT_SIZE, Preprocessing
from fairad.detectors.spec import (
    DETECTOR_INTERFACE,
    LABEL_DIGEST_LENGTH,
    DetectorFactory,
    DetectorSpec,
    PluginInterface,
)
from fairad.provenance.fingerprint import Fingerprint, is_importable_definition
from fairad.provenance.referenced_files import hash_referenced_files
from fairad.provenance.user_code import build_user_code_manifest
from fairad_schemas.errors import InputError


def create_spec_from_class(
    name: str,
    class_path: str,
    values: dict[str, Any],
    section: str,
    device: str,
    interface: PluginInterface = DETECTOR_INTERFACE,
) -> DetectorSpec:
    """Import and instantiate the class at `class_path`. `values` are its settings from the section `section`."""
    detector_class = interface.load_class(class_path)
    arguments = validate_constructor_arguments(detector_class, values, section)
    if is_importable_definition(detector_class):
        class_path = _get_class_path(detector_class)  # the defining module, if the user named a re-export
    factory = DetectorFactory(class_path, arguments, interface=interface)
    return _create_spec(name, factory, factory.build_detector(device), device, state=None)


def create_spec_from_instance(
    detector: Detector, device: str, interface: PluginInterface = DETECTOR_INTERFACE
) -> DetectorSpec:
    """State that the constructor arguments do not reproduce adds its digest to the model's label."""
    parameter_name = f"{interface.option_name.lstrip('-')}s"
    if isinstance(detector, type):
        raise InputError(f"{parameter_name}: pass an object, {detector.__name__}(), rather than its class.")
    detector_class = type(detector)
    changed_settings = get_changed_settings(detector)
    interface.validate_class(detector_class, f"{parameter_name}: {detector_class.__name__}")

    state_digest = _compute_state_digest(detector)
    has_extra_state = state_digest != _compute_state_digest(_try_instantiate(detector_class, changed_settings))
    factory = DetectorFactory(
        _get_class_path(detector_class),
        changed_settings,
        pickled_instance=cloudpickle.dumps(detector),
        is_importable=is_importable_definition(detector_class) and not has_extra_state,
    )
    spec = _create_spec(detector_class.__name__, factory, detector, device, get_instance_state(detector))
    if has_extra_state:
        changed_settings = changed_settings | {"state": state_digest[:LABEL_DIGEST_LENGTH]}
    return replace(spec, changed_settings=changed_settings, settings=spec.settings | {"(state)": state_digest})


def get_changed_settings(detector: Detector) -> dict[str, Any]:
    """Return the non-default settings. As in scikit-learn, these are attributes named after constructor parameters."""
    parameter_names = inspect.signature(type(detector)).parameters
    defaults = get_serializable_defaults(type(detector))
    settings = to_json_values({name: getattr(detector, name) for name in parameter_names if hasattr(detector, name)})
    return {name: value for name, value in settings.items() if name not in defaults or value != defaults[name]}


def get_input_size(detector: Detector) -> int:
    input_size = getattr(detector, "input_size", Detector.input_size)
    if not isinstance(input_size, int) or not MIN_INPUT_SIZE <= input_size <= MAX_INPUT_SIZE:
        raise InputError(
            f"{type(detector).__name__}.input_size must be an integer from {MIN_INPUT_SIZE} to {MAX_INPUT_SIZE}, "
            f"got {input_size!r}."
        )
    return input_size


def get_instance_state(detector: Detector | None) -> dict[str, Any] | None:
    """Return the instance attributes in sorted order, without `device`."""
    if detector is None:
        return None
    return {key: value for key, value in sorted(getattr(detector, "__dict__", {}).items()) if key != "device"}


def _create_spec(
    name: str, factory: DetectorFactory, detector: Detector, device: str, state: dict[str, Any] | None
) -> DetectorSpec:
    user_code = build_user_code_manifest(type(detector), state)
    settings = get_serializable_defaults(type(detector)) | factory.arguments
    referenced_file_hashes = hash_referenced_files(settings)
    named_paths = frozenset(Path(name).expanduser().absolute() for name in referenced_file_hashes)
    return DetectorSpec(
        name=name,
        factory=factory,
        preprocessing=Preprocessing(input_size=get_input_size(detector)),
        device=device,
        settings=settings,
        changed_settings=factory.arguments,
        libraries=user_code.libraries,
        fairad_modules=user_code.fairad_modules,
        user_code=replace(user_code, named_paths=named_paths),
        size_multiple=getattr(detector, "size_multiple", Detector.size_multiple),
        referenced_file_hashes=referenced_file_hashes,
    )


def _get_class_path(detector_class: type) -> str:
    return f"{detector_class.__module__}:{detector_class.__qualname__}"


def _compute_state_digest(detector: Detector | None) -> str:
    return Fingerprint(get_instance_state(detector)).sha256


def _try_instantiate(detector_class: type[Detector], arguments: dict[str, Any]) -> Detector | None:
    try:
        return detector_class(**arguments)
    except Exception:  # the user's constructor may require arguments that are not JSON-serializable
        return None
