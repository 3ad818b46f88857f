"""Resolve a model's name or instance to its `DetectorSpec`, without fitting it."""

import inspect
from dataclasses import replace
from typing import Any

from fairad.detectors.base import Detector
from fairad.detectors.custom import create_spec_from_class, create_spec_from_instance
from fairad.detectors.preprocessing import Preprocessing
from fairad.detectors.spec import DETECTOR_INTERFACE, LABEL_DIGEST_LENGTH, DetectorFactory, DetectorSpec
from fairad.provenance.referenced_files import hash_referenced_files
from fairad.runtime.devices import Devices
from fairad.runtime.hub import resolve_backbone_weights, resolve_fusion_weights
from fairad.runtime.workers import Worker
from fairad_schemas.digests import compute_text_digest
from fairad_schemas.errors import InputError
from fairad_schemas.settings import CaeSettings, FramingSettings, FusionSettings, PatchCoreSettings, Settings
from fairad_warehouse.files import compute_file_sha256

BUILTIN_SETTINGS_CLASSES: dict[str, type[Settings]] = {
    "patchcore": PatchCoreSettings,
    "cae": CaeSettings,
    "fusion": FusionSettings,
}
BUILTIN_ALIASES = {"keras": "cae"}
BASELINE_NAMES = ("patchcore", "cae")
ANOMALIB_PREFIX = "anomalib:"

PATCHCORE_CLASS_PATH = "fairad.detectors.patchcore:PatchCore"
CAE_CLASS_PATH = "fairad.detectors.cae:Cae"
FUSION_CLASS_PATH = "fairad.detectors.fusion:Fusion"
ANOMALIB_ADAPTER_CLASS_PATH = "fairad.detectors.anomalib_adapter:AnomalibDetector"

_RESNET_STRIDES = {"act1": 2, "layer1": 4, "layer2": 8, "layer3": 16, "layer4": 32}
_DEFAULT_STRIDE = 8
_BYTES_PER_PATCH = 1000  # its principal components, twice while they are encoded, plus the coreset's amortized size


def resolve_detector_spec(
    model: str | Detector, values: dict[str, Any], section: str, devices: Devices, shared_framing: dict[str, Any]
) -> DetectorSpec:
    """Return the spec of a model.

    Args:
        model: A built-in name, an entry point's name, `anomalib:NAME`, `module:Class`, or an instance.
        values: The model's settings, including any `FramingSettings`.
        section: The model's prefix in `--set`, for error messages.
        devices: The device of each framework.
        shared_framing: The `FramingSettings` that apply to all models, unless `values` overrides them.
    """
    framing_values = {key: value for key, value in values.items() if key in FramingSettings.model_fields}
    model_values = {key: value for key, value in values.items() if key not in framing_values}
    spec = _create_spec(model, model_values, framing_values, section, devices)

    default_framing = spec.framing.model_dump()
    model_framing = {key: value for key, value in framing_values.items() if key not in spec.settings}
    framing = FramingSettings.parse_section(default_framing | shared_framing | model_framing, section)
    changed_framing = {key: value for key, value in framing.model_dump().items() if value != default_framing[key]}
    return replace(spec, framing=framing, changed_settings=spec.changed_settings | changed_framing)


def _create_spec(
    model: str | Detector, values: dict[str, Any], framing_values: dict[str, Any], section: str, devices: Devices
) -> DetectorSpec:
    if not isinstance(model, str):
        if values:
            raise InputError(
                f"--set cannot change {', '.join(sorted(values))} of a {type(model).__name__} instance. "
                "Pass the settings to its constructor."
            )
        return create_spec_from_instance(model, devices.torch)
    match model:
        case "patchcore":
            return _create_patchcore_spec(values, devices)
        case "cae":
            return _create_cae_spec(values, devices)
        case "fusion":
            return _create_fusion_spec(values, devices)

    builtin_names = [*BUILTIN_SETTINGS_CLASSES, *BUILTIN_ALIASES]
    class_path = DETECTOR_INTERFACE.resolve_class_path(model, builtin_names, "anomalib:NAME or module:Class")
    # The spec of any other model depends on its code, so a worker imports and instantiates it once.
    with Worker(model) as worker:
        if model.startswith(ANOMALIB_PREFIX):
            return worker.call(_create_anomalib_spec, model.removeprefix(ANOMALIB_PREFIX), values, devices.torch)
        return worker.call(_create_custom_spec, model, class_path, values, framing_values, section, devices.torch)


def _create_custom_spec(
    name: str, class_path: str, values: dict[str, Any], framing_values: dict[str, Any], section: str, device: str
) -> DetectorSpec:
    """A constructor parameter takes precedence over a framing setting of the same name."""
    parameters = inspect.signature(DETECTOR_INTERFACE.load_class(class_path)).parameters
    arguments = values | {key: value for key, value in framing_values.items() if key in parameters}
    return create_spec_from_class(name, class_path, arguments, section, device)


def _create_patchcore_spec(values: dict[str, Any], devices: Devices) -> DetectorSpec:
    settings = PatchCoreSettings.parse_section(values, "patchcore")
    weights_digest = compute_file_sha256(resolve_backbone_weights(settings.backbone, settings.weights))
    resolved_settings = settings.model_dump(mode="json", exclude={"weights"})
    changed_settings = settings.get_overrides()
    weights_file = None
    if settings.weights:
        weights_file = settings.weights.absolute()
        changed_settings["weights"] = weights_digest[:LABEL_DIGEST_LENGTH]
    module_name = _get_module_name(PATCHCORE_CLASS_PATH)
    return DetectorSpec(
        name="patchcore",
        factory=DetectorFactory(PATCHCORE_CLASS_PATH, resolved_settings, {"weights": weights_file}),
        preprocessing=Preprocessing(input_size=settings.input_size),
        device=devices.torch,
        settings=resolved_settings,
        changed_settings=changed_settings,
        libraries=("timm", "torch"),
        fairad_modules=(module_name,),
        weights_digest=weights_digest,
        preload_modules=(module_name,),
        working_bytes_per_pixel=_estimate_patchcore_bytes_per_pixel(settings),
    )


def _estimate_patchcore_bytes_per_pixel(settings: PatchCoreSettings) -> float:
    if settings.bank_size:  # the memory use does not grow with the number of images
        return 0
    return _BYTES_PER_PATCH / _RESNET_STRIDES.get(settings.layers[0], _DEFAULT_STRIDE) ** 2


def _create_fusion_spec(values: dict[str, Any], devices: Devices) -> DetectorSpec:
    settings = FusionSettings.parse_section(values, "fusion")
    weights_files = dict(zip(("resnet_weights", "dinov2_weights"), resolve_fusion_weights(settings), strict=True))
    weights_digests = {key: compute_file_sha256(file) for key, file in weights_files.items()}
    local_arguments = {key: file.absolute() for key, file in weights_files.items() if getattr(settings, key)}
    resolved_settings = settings.model_dump(mode="json", exclude=set(weights_files))
    changed_settings = settings.get_overrides()
    for key in changed_settings.keys() & weights_digests.keys():
        changed_settings[key] = weights_digests[key][:LABEL_DIGEST_LENGTH]
    module_name = _get_module_name(FUSION_CLASS_PATH)
    return DetectorSpec(
        name="fusion",
        factory=DetectorFactory(FUSION_CLASS_PATH, resolved_settings, local_arguments),
        preprocessing=Preprocessing(input_size=settings.input_size),
        device=devices.torch,
        settings=resolved_settings,
        changed_settings=changed_settings,
        libraries=("timm", "torch"),
        fairad_modules=(module_name,),
        weights_digest=compute_text_digest("".join(weights_digests.values())),
        preload_modules=(module_name, "timm"),
        framing=FramingSettings(input_shape="auto"),
    )


def _create_cae_spec(values: dict[str, Any], devices: Devices) -> DetectorSpec:
    settings = CaeSettings.parse_section(values, "cae")
    resolved_settings = settings.model_dump(mode="json")
    warning = ""
    if devices.tensorflow != devices.torch:
        warning = f"It uses the CPU, since the installed TensorFlow cannot use {devices.torch}."
    module_name = _get_module_name(CAE_CLASS_PATH)
    return DetectorSpec(
        name="cae",
        factory=DetectorFactory(CAE_CLASS_PATH, resolved_settings),
        preprocessing=Preprocessing(input_size=settings.input_size),
        device=devices.tensorflow,
        settings=resolved_settings,
        changed_settings=settings.get_overrides(),
        libraries=("keras", "tensorflow"),
        fairad_modules=(module_name,),
        warning=warning,
        preload_modules=(module_name,),
    )


def _create_anomalib_spec(name: str, values: dict[str, Any], device: str) -> DetectorSpec:
    from fairad.detectors.anomalib_adapter import AnomalibDetector

    adapter = AnomalibDetector(name, **values)
    model_device = adapter.select_device_type(device)
    warning = "" if model_device == device else f"It uses the CPU, since it needs float64, which {device} lacks."
    module_name = _get_module_name(ANOMALIB_ADAPTER_CLASS_PATH)
    return DetectorSpec(
        name=ANOMALIB_PREFIX + adapter.name,
        factory=DetectorFactory(ANOMALIB_ADAPTER_CLASS_PATH, {"name": adapter.name, **adapter.changed_settings}),
        preprocessing=adapter.preprocessing,
        device=model_device,
        settings=adapter.resolved_settings,
        changed_settings=adapter.changed_settings,
        libraries=("anomalib", "lightning", "timm", "torch"),
        fairad_modules=(module_name,),
        weights_digest=adapter.hash_initial_weights(),
        referenced_file_hashes=hash_referenced_files(adapter.changed_settings),
        warning=warning,
        preload_modules=(module_name,),
        size_multiple=adapter.size_multiple,
    )


def _get_module_name(class_path: str) -> str:
    return class_path.partition(":")[0]
