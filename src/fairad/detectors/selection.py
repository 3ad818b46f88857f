"""Parse the models that a command requests, and assign each settings section to its model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fairad.detectors import registry
from fairad.detectors.base import Detector
from fairad.detectors.fusion_recipes import LATENCY_LADDER
from fairad.detectors.spec import DetectorSpec
from fairad.runtime.config import get_section_keys, split_inline_settings
from fairad.runtime.devices import Devices
from fairad_schemas.errors import InputError
from fairad_schemas.settings import FramingSettings

DetectorLike = str | Detector

_LATENCY_LADDERS: dict[str, Sequence[Mapping[str, Any]]] = {"fusion": LATENCY_LADDER}


@dataclass(frozen=True)
class _DetectorRequest:
    model: DetectorLike
    inline_settings: dict[str, Any]

    @property
    def is_instance(self) -> bool:
        return not isinstance(self.model, str)

    @property
    def full_name(self) -> str:
        name = self.model if isinstance(self.model, str) else type(self.model).__name__
        return name.casefold()

    @property
    def short_name(self) -> str:
        return self.full_name.rpartition(":")[2]


class DetectorSelection:
    """The requested models; the baselines by default.

    A model's settings section is its full name, such as `anomalib:padim`, or its short name if that is unambiguous.
    """

    def __init__(self, models: Sequence[DetectorLike]) -> None:
        self._requests = [_parse_request(model) for model in models or registry.BASELINE_NAMES]

    @property
    def needs_tensorflow(self) -> bool:
        return any(request.model == "cae" for request in self._requests)

    def get_config_sections(self) -> dict[str, Collection[str]]:
        """Return, for each settings section, the keys that `--set` accepts without the section prefix."""
        sections: dict[str, Collection[str]] = {}
        for request in self._requests:
            sections[request.full_name] = ()
            sections[request.short_name] = ()
        requested_names = {request.model for request in self._requests if not request.is_instance}
        for name, settings_class in registry.BUILTIN_SETTINGS_CLASSES.items():
            if name in requested_names:
                sections[name] = settings_class.model_fields
        return sections | get_section_keys(preprocessing=FramingSettings)

    def resolve_specs(self, section_values: Mapping[str, dict[str, Any]], devices: Devices) -> list[DetectorSpec]:
        """Return one spec for each distinct model label."""
        shared_framing = section_values.get("preprocessing", {})
        specs_by_label: dict[str, DetectorSpec] = {}
        for request in self._requests:
            values = self._get_model_values(request, section_values) | request.inline_settings
            spec = registry.resolve_detector_spec(request.model, values, request.short_name, devices, shared_framing)
            first_spec = specs_by_label.setdefault(spec.label, spec)
            if first_spec.factory.class_path != spec.factory.class_path or first_spec.user_code != spec.user_code:
                raise InputError(f"models: two different detectors are both called {spec.label}; rename one class.")
        return list(specs_by_label.values())

    def resolve_ladder_specs(
        self, section_values: Mapping[str, dict[str, Any]], devices: Devices
    ) -> list[DetectorSpec]:
        """Return the recipes of the only model, the most accurate first.

        There is one if the model has no latency ladder, or if the user has set any of the ladder's settings.
        """
        (request,) = self._requests
        values = self._get_model_values(request, section_values) | request.inline_settings
        ladder = _LATENCY_LADDERS.get(request.model, ()) if isinstance(request.model, str) else ()
        if not ladder or any(key in values for recipe in ladder for key in recipe):
            return self.resolve_specs(section_values, devices)
        shared_framing = section_values.get("preprocessing", {})
        return [
            registry.resolve_detector_spec(
                request.model, {**values, **recipe}, request.short_name, devices, shared_framing
            )
            for recipe in ladder
        ]

    def _get_model_values(
        self, request: _DetectorRequest, section_values: Mapping[str, dict[str, Any]]
    ) -> dict[str, Any]:
        short_name = request.short_name
        full_name = request.full_name
        matching_full_names = {
            other.full_name for other in self._requests if other.short_name == short_name and not other.is_instance
        }
        if request.is_instance:  # a model that is requested by name takes precedence
            return {} if matching_full_names else section_values[short_name]

        # The section `patchcore` belongs to the built-in model if that is requested too, or if `anomalib:patchcore`
        # has values under its full name.
        is_builtin_section = short_name in registry.BUILTIN_SETTINGS_CLASSES and bool(section_values[full_name])
        if short_name in matching_full_names or is_builtin_section:
            return section_values[full_name]
        if len(matching_full_names) > 1 and section_values[short_name]:
            key = next(iter(section_values[short_name]))
            alternatives = " or ".join(f"{name}.{key}" for name in sorted(matching_full_names))
            raise InputError(f"--set {short_name}.{key} is ambiguous. Use {alternatives}.")
        return section_values[short_name] | section_values[full_name]


def _parse_request(model: DetectorLike) -> _DetectorRequest:
    if not isinstance(model, str):
        return _DetectorRequest(model, {})
    name, inline_settings = split_inline_settings(model)
    builtin_name = registry.BUILTIN_ALIASES.get(name.casefold(), name.casefold())
    if builtin_name in registry.BUILTIN_SETTINGS_CLASSES:
        name = builtin_name
    return _DetectorRequest(name, inline_settings)
