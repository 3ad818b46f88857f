"""Custom scorers and representations. Like custom detectors, they have a `DetectorSpec` and run in a worker."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fairad.detectors.custom import create_spec_from_class, create_spec_from_instance
from fairad.detectors.spec import DetectorSpec, PluginInterface
from fairad.provenance.user_code import DiscoveredFiles, track_imports
from fairad.runtime.config import split_inline_settings
from fairad.runtime.workers import Worker
from fairad_schemas.arrays import Array, Floats, Ints
from fairad_schemas.errors import InputError, RunError

SCORER_INTERFACE = PluginInterface("scorer", "--scorer", ("fit", "score"))
REPRESENTATION_INTERFACE = PluginInterface("representation", "--space", ("transform",))

_TRANSFORM_BATCH_SIZE = 256


@dataclass(frozen=True)
class UserComponent:
    spec: DetectorSpec
    is_trainable: bool
    input_size: int | None

    @classmethod
    def from_instance(cls, spec: DetectorSpec, instance: object) -> Self:
        is_trainable = callable(getattr(instance, "fit", None))
        return cls(spec, is_trainable, getattr(instance, "input_size", None))

    def extend_with_files(self, files: DiscoveredFiles) -> Self:
        return replace(self, spec=self.spec.extend_with_files(files))

    def get_evidence(self) -> dict[str, Any]:
        """Return everything that determines the component's outputs, for the run identity."""
        spec = self.spec
        return {
            "class": spec.factory.class_path,
            "settings": spec.settings,
            "code": spec.user_code.hashes if spec.user_code else {},
            "named_files": spec.referenced_file_hashes,
            "opened_files": spec.user_code.opened_file_hashes if spec.user_code else {},
            **spec.get_implementation_versions(),
        }


ScorersByName = dict[str, UserComponent | None]
"""The value is None for a built-in scorer."""


def get_settings_sections(requests: Sequence[Any], builtin_names: Collection[str]) -> dict[str, Collection[str]]:
    """Return the `--set` sections of the custom components that are requested by name."""
    return {
        _get_section_name(request): ()
        for request in requests
        if isinstance(request, str) and request not in builtin_names
    }


def resolve_user_components(
    requests: Sequence[Any],
    builtin_names: Collection[str],
    interface: PluginInterface,
    overrides: Mapping[str, dict[str, Any]],
    device: str,
) -> dict[str, UserComponent]:
    """Resolve the `requests` that are not built in, and return them by the label under which they are stored."""
    components: dict[str, UserComponent] = {}
    for request in requests:
        if not isinstance(request, str):
            component = UserComponent.from_instance(create_spec_from_instance(request, device, interface), request)
        elif request in builtin_names:
            continue
        else:
            name, inline_settings = split_inline_settings(request)
            class_path = interface.resolve_class_path(name, builtin_names)
            settings = overrides[_get_section_name(request)] | inline_settings
            with Worker(name) as worker:
                component = worker.call(_create_component, name, class_path, settings, device, interface)
        label = component.spec.label
        first_component = components.setdefault(label, component)
        if label in builtin_names or first_component.get_evidence() != component.get_evidence():
            raise InputError(f"{interface.option_name}: two different classes are both called {label}; rename one.")
    return components


def run_user_scorer(spec: DetectorSpec, train_features: Array, test_features: Array, seed: int) -> Floats:
    """Fit a new instance of the scorer, so that rounds share no state, and return its test scores."""
    with track_imports(spec.user_code):
        scorer: Any = spec.factory.build_detector(spec.device)
        scorer.fit(_scale_pixels(train_features), seed)
        output = scorer.score(_scale_pixels(test_features))
        scores = _validate_output(output, len(test_features), ndim=1, method_name=f"{spec.label}.score()")
        return scores.astype(np.float64)


def run_user_representation(spec: DetectorSpec, samples: Array, train_indices: Ints | None, seed: int) -> Floats:
    """Transform all `samples` with a new instance, which is fitted first unless `train_indices` is None."""
    with track_imports(spec.user_code):
        representation: Any = spec.factory.build_detector(spec.device)
        if train_indices is not None:
            representation.fit(_scale_pixels(samples[train_indices]), seed)
        features = []
        for start in range(0, len(samples), _TRANSFORM_BATCH_SIZE):
            batch = samples[start : start + _TRANSFORM_BATCH_SIZE]
            output = representation.transform(_scale_pixels(batch))
            features.append(_validate_output(output, len(batch), ndim=2, method_name=f"{spec.label}.transform()"))
        return np.concatenate(features)


def _get_section_name(request: str) -> str:
    name, _ = split_inline_settings(request)
    return name.rpartition(":")[2].casefold()


def _create_component(
    name: str, class_path: str, settings: dict[str, Any], device: str, interface: PluginInterface
) -> UserComponent:
    spec = create_spec_from_class(name, class_path, settings, _get_section_name(name), device, interface)
    return UserComponent.from_instance(spec, spec.factory.build_detector(device))


def _scale_pixels(samples: Array) -> Floats:
    """Scale uint8 pixels to [0, 1], and return other arrays unchanged."""
    return samples / np.float32(255) if samples.dtype == np.uint8 else samples


def _validate_output(output: Any, sample_count: int, ndim: int, method_name: str) -> Floats:
    """Convert an array-like or tensor to floats, and check its shape and values."""
    values = np.asarray(output.detach().cpu() if hasattr(output, "detach") else output)
    if values.dtype.kind not in "fiu" or values.ndim != ndim or len(values) != sample_count or not values.size:
        expected = "one number" if ndim == 1 else "a row of numbers"
        raise RunError(
            f"{method_name} returned {values.dtype} of shape {values.shape}; "
            f"expected {expected} for each of {sample_count} samples."
        )
    if not np.isfinite(values).all():
        raise RunError(f"{method_name} returned NaN or infinite values.")
    return values.astype(np.result_type(values.dtype, np.float32))
