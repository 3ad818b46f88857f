"""Rebuild the `DetectorSpec` of a stored model, to fit the same detector on other images."""

from dataclasses import replace

from fairad.detectors.base import Detector
from fairad.detectors.registry import ANOMALIB_PREFIX, BUILTIN_SETTINGS_CLASSES, resolve_detector_spec
from fairad.detectors.spec import DetectorSpec
from fairad.pipeline.stored_model import StoredModel
from fairad.runtime.config import Overrides, load_settings
from fairad.runtime.devices import resolve_devices
from fairad_schemas.errors import InputError
from fairad_schemas.settings import FramingSettings


def rebuild_detector_spec(
    model: StoredModel, device: str, detector: Detector | None, settings: Overrides = ()
) -> DetectorSpec:
    """Return a spec with the label, the settings, the pretrained weights and the preprocessing of `model`.

    Args:
        model: The stored model, whose code `load_stored_model` has verified.
        device: The requested device, which may be `auto`.
        detector: An unfitted instance equal to the original, for a detector that cannot be rebuilt from its class.
        settings: The paths of custom weights files, which a fit does not store.
    """
    identity = model.identity
    name = identity.model.partition("[")[0]
    arguments = dict(identity.arguments)
    settings_class = BUILTIN_SETTINGS_CLASSES.get(name)
    weights_keys = [key for key in settings_class.model_fields if key.endswith("weights")] if settings_class else []
    overrides = load_settings({name: settings_class.model_fields if settings_class else ()}, None, settings, ())[name]
    if changed_keys := sorted(overrides.keys() - set(weights_keys)):
        raise InputError(f"--set {name}.{changed_keys[0]}: an update keeps the model's settings. Use `fairad fit`.")
    changed_settings = model.run.require_metadata().identity.settings
    custom_keys = [key for key in weights_keys if key in changed_settings]
    options = " ".join(f"--set {name}.{key}=FILE" for key in custom_keys)
    remedy = f"Pass the original file with {options}." if options else "Fit the model again with `fairad fit`."
    if not overrides.keys() >= set(custom_keys):
        raise InputError(f"{identity.model} was fitted with custom weights. {remedy}")

    devices = resolve_devices(device, with_tensorflow=name == "cae")
    if detector is not None:
        spec = resolve_detector_spec(detector, {}, name, devices, {})
    elif name.startswith(ANOMALIB_PREFIX):
        del arguments["name"]
        spec = resolve_detector_spec(name, arguments, name, devices, {})
    else:
        source = name if settings_class else str(identity.detector)
        spec = resolve_detector_spec(source, arguments | overrides, name, devices, {})

    if spec.weights_digest != identity.implementation.get("weights", spec.weights_digest):
        raise InputError(f"The pretrained weights are not those that {identity.model} was fitted with. {remedy}")
    return replace(
        spec,
        name=name,
        changed_settings=changed_settings,
        preprocessing=model.preprocessing,
        framing=FramingSettings(),  # the stored preprocessing is already framed
    )
