"""Picklable descriptions of a detector: how to build it, and what identifies its fits."""

import importlib
import pickle
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from importlib.metadata import entry_points
from typing import Any, Self, cast

from fairad.data.region import ImageShape, Region
from fairad.detectors.base import Detector
from fairad.detectors.preprocessing import Preprocessing
from fairad.provenance.source_digest import compute_source_digest, get_library_versions
from fairad.provenance.user_code import DiscoveredFiles, UserCodeManifest
from fairad.runtime.tf32 import disable_tf32
from fairad.runtime.worker_output import request_forwarding
from fairad_schemas.errors import InputError, format_suggestion
from fairad_schemas.identity import format_model_label
from fairad_schemas.settings import FramingSettings

LABEL_DIGEST_LENGTH = 8
"""The number of hexadecimal digits that represent weights or instance state in a model's label."""

_COMMON_FIT_MODULES = ("fairad.detectors.scoring",)


@dataclass(frozen=True)
class PluginInterface:
    """The methods that a user's class must implement, and the names that error messages use for it."""

    component_name: str
    option_name: str
    required_methods: tuple[str, ...]

    def resolve_class_path(self, name: str, builtin_names: Iterable[str], other_forms: str = "module:Class") -> str:
        """Return the `module:Class` of the entry point `name`, or `name` itself if it contains a colon."""
        plugins = {plugin.name: plugin.value for plugin in entry_points(group=f"fairad.{self.component_name}s")}
        if ":" not in name and name not in plugins:
            suggestion = format_suggestion(name, [*builtin_names, *plugins])
            raise InputError(
                f"{self.option_name}: there is no '{name}'. {suggestion} "
                f"Name any other {self.component_name} as {other_forms}."
            )
        return plugins.get(name, name)

    def load_class(self, class_path: str) -> type[Any]:
        """Import and validate the class at `module:Class`."""
        error_prefix = f"{self.option_name} {class_path}"
        module_name, _, qualified_name = class_path.partition(":")
        try:
            plugin_class = reduce(getattr, qualified_name.split("."), importlib.import_module(module_name))
        except (ImportError, AttributeError, ValueError, TypeError) as error:
            raise InputError(f"{error_prefix}: cannot import it ({error}).") from error
        if not isinstance(plugin_class, type):
            raise InputError(f"{error_prefix}: this is a {type(plugin_class).__name__}, not a class.")
        self.validate_class(plugin_class, error_prefix)
        return plugin_class

    def validate_class(self, plugin_class: type, error_prefix: str) -> None:
        abstract_methods = getattr(plugin_class, "__abstractmethods__", ())
        missing_methods = [
            name
            for name in self.required_methods
            if not callable(getattr(plugin_class, name, None)) or name in abstract_methods
        ]
        if missing_methods:
            raise InputError(
                f"{error_prefix}: a {self.component_name} needs the methods {', '.join(self.required_methods)}; "
                f"it lacks {', '.join(missing_methods)}."
            )


DETECTOR_INTERFACE = PluginInterface("detector", "--model", ("fit", "score", "save", "load"))


@dataclass(frozen=True)
class DetectorFactory:
    """Builds an unfitted detector, in any process."""

    class_path: str
    """`module:Class`."""
    arguments: dict[str, Any] = field(default_factory=dict)
    local_arguments: dict[str, Any] = field(default_factory=dict)
    """Machine-specific paths that only fitting needs. They are not stored."""
    pickled_instance: bytes | None = None
    """The user's instance. It is sent to the worker through a pipe, and never stored."""
    is_importable: bool = True
    """Whether `class_path` and `arguments` suffice to rebuild the detector."""
    interface: PluginInterface = DETECTOR_INTERFACE

    def build_detector(self, device: str) -> Detector:
        if not self.class_path.startswith("fairad."):
            request_forwarding()
        if self.pickled_instance:
            detector = pickle.loads(self.pickled_instance)
        else:
            detector_class = self.interface.load_class(self.class_path)
            detector = detector_class(**self.arguments, **self.local_arguments)
        detector.device = device
        disable_tf32()  # after the detector's module has imported its framework
        return cast(Detector, detector)


@dataclass(frozen=True)
class DetectorSpec:
    """A configured detector, with everything that it contributes to a fit's identity."""

    name: str
    factory: DetectorFactory
    preprocessing: Preprocessing
    device: str
    settings: dict[str, Any]
    changed_settings: dict[str, Any]
    """The settings that differ from the model's defaults."""
    libraries: tuple[str, ...]
    fairad_modules: tuple[str, ...]
    """The fairad modules that it uses, besides those that all detectors use."""
    weights_digest: str | None = None
    """The hash of the pretrained weights."""
    user_code: UserCodeManifest | None = None
    referenced_file_hashes: dict[str, str] = field(default_factory=dict)
    warning: str = ""
    """Shown for each run of this detector."""
    preload_modules: tuple[str, ...] = ()
    working_bytes_per_pixel: float = 0
    """The memory that fitting is known to need for each input pixel."""
    framing: FramingSettings = field(default_factory=FramingSettings)
    size_multiple: int = 16
    """With `input_shape=auto`, the height and the width are multiples of this."""

    @property
    def label(self) -> str:
        return format_model_label(self.name, self.changed_settings)

    @property
    def is_shape_data_dependent(self) -> bool:
        """Whether the preprocessing depends on the shape of the fit images."""
        return self.framing.input_shape == "auto" or bool(self.framing.tile_size)

    @property
    def location_key(self) -> list[str]:
        """Identifies the model and the location of its code, next to which it may find its data files."""
        files = self.user_code.files if self.user_code else ()
        return [self.factory.class_path, self.label, *sorted({ascii(file.parent) for file in files})]

    def extend_with_files(self, files: DiscoveredFiles) -> Self:
        return replace(self, user_code=self.user_code.extend_with_files(files)) if self.user_code else self

    def build_preprocessing(self, image_shape: ImageShape | None, region: Region | None) -> Preprocessing:
        """`image_shape` is the typical shape of a fit image. It is needed only if `is_shape_data_dependent`."""
        preprocessing = self.preprocessing.model_copy(update={"region": region})
        return preprocessing.apply_framing(self.framing, self.size_multiple, image_shape)

    def get_implementation_versions(self) -> dict[str, str]:
        """Return the library versions and the digests of the weights and the source, as installed on this machine."""
        versions = get_library_versions(*self.libraries)
        if self.weights_digest:
            versions["weights"] = self.weights_digest
        versions["fit_source"] = compute_fit_source_digest(*self.fairad_modules)
        return versions


def compute_fit_source_digest(*detector_modules: str) -> str:
    return compute_source_digest(*_COMMON_FIT_MODULES, *detector_modules)
