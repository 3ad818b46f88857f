"""Run anomalib's image models under the protocol: without post-processing, center crop or validation data."""

import hashlib
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import anomalib.models
import lightning
import numpy as np
import torch
from anomalib import LearningType
from anomalib.data import InferenceBatch
from anomalib.data.transforms.square_pad import SquarePad
from safetensors.torch import load_file, save_file
from torchvision.transforms import v2

from fairad.detectors.anomalib_budgets import resolve_training_budget
from fairad.detectors.anomalib_training import to_nchw_tensor, train_module
from fairad.detectors.base import Detector
from fairad.detectors.parameters import get_serializable_defaults, validate_constructor_arguments
from fairad.detectors.preprocessing import Preprocessing
from fairad.detectors.scoring import create_noise_probe
from fairad.runtime.tensors import resolve_torch_device
from fairad_schemas.arrays import Floats
from fairad_schemas.errors import FairadError, InputError, RunError, format_suggestion
from fairad_schemas.settings import AnomalibSettings

if TYPE_CHECKING:
    from onnx import ModelProto

_DISABLED_COMPONENTS = {"post_processor": False, "evaluator": False, "visualizer": False}
_UNSUPPORTED_MODEL_REASONS = {
    "VlmAd": "it sends the images to a language model server, and returns a label instead of a score",
    "CFM": "it requires a point cloud for each image",
}
_FLOAT64_MODEL_NAMES = {"cflow", "dfkde", "dfm", "mhpatchcore"}
_COMMON_STRIDE_MULTIPLE = 224  # the least common multiple of the stride 32 and the patch size 14
_MAX_SIZE_MULTIPLE = 112
_PROBE_TOLERANCE = 1e-2

_WEIGHTS_FILENAME = "model.safetensors"
_FIT_METADATA_FILENAME = "fit.safetensors"
_PROBE_SCORE_KEY = "witness"

_download_blocked_model: ContextVar[str | None] = ContextVar("download_blocked_model", default=None)
"""The name of the model that is being built or trained, unless it has `download=true`."""


class AnomalibDetector(Detector):
    """Adapts an anomalib image model to the `Detector` interface.

    Args:
        name: The model's name. Case, hyphens and underscores are ignored.
        **settings: Fields of `AnomalibSettings`, and arguments of the model's constructor.
    """

    def __init__(self, name: str, **settings: Any) -> None:
        self.name = name.lower().replace("_", "").replace("-", "")
        self._model_class = _get_model_class(self.name, name)
        self._configure_settings(settings)
        self._configure_preprocessing()

    def hash_initial_weights(self) -> str:
        """Return the SHA-256 of the untrained model's state, which includes any pretrained weights."""
        try:
            with self._apply_download_policy():
                state = self._build_module(seed=0).state_dict()
        except FairadError:
            raise
        except Exception as error:  # missing weights or packages raise a different type for each model
            message_lines = str(error).strip().splitlines()
            reason = message_lines[0] if message_lines else ""
            raise InputError(
                f"--model: anomalib:{self.name} cannot be built. {type(error).__name__}: {reason}"
            ) from error
        digest = hashlib.sha256()
        for tensor in state.values():
            digest.update(tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy())
        return digest.hexdigest()

    def select_device_type(self, device_type: str) -> str:
        """Return `cpu` for a model that needs float64 if `device_type` is `mps`, which has no float64."""
        return "cpu" if device_type == "mps" and self.name in _FLOAT64_MODEL_NAMES else device_type

    def fit(self, images: Floats, seed: int) -> None:
        self._set_input_shape(images.shape[1:3])
        with self._apply_download_policy():
            self._module = self._build_module(seed)
            if self._module.learning_type != LearningType.ZERO_SHOT:
                train_module(self._module, images, self._budget, self._resolve_device())
        self._seed = seed
        self._module.to(self._resolve_device()).eval()
        self._probe_score = self._compute_probe_score()

    @torch.no_grad()
    def score(self, images: Floats) -> tuple[Floats, Floats | None]:
        batch = self._transform(to_nchw_tensor(images).to(self._module.device))
        scores, maps = _unpack_output(self._module.model(batch))
        return scores.cpu().numpy(), None if maps is None else maps.cpu().numpy()

    def save(self, directory: Path) -> None:
        state = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in self._module.state_dict().items()}
        save_file(state, directory / _WEIGHTS_FILENAME)
        metadata = {"seed": self._seed, _PROBE_SCORE_KEY: self._probe_score, "shape": self._input_shape}
        save_file({key: torch.tensor(value) for key, value in metadata.items()}, directory / _FIT_METADATA_FILENAME)

    def load(self, directory: Path) -> None:
        metadata = load_file(directory / _FIT_METADATA_FILENAME)
        if "shape" in metadata:  # without it, the input is a square of `input_size`
            self._set_input_shape(metadata["shape"].tolist())
        with self._apply_download_policy(), _skip_pretrained_weights():
            self._module = self._build_module(int(metadata["seed"]))
        self._module.load_state_dict(load_file(directory / _WEIGHTS_FILENAME))
        self._module.to(self._resolve_device()).eval()
        self._verify_probe_score(float(metadata[_PROBE_SCORE_KEY]))

    def to_onnx(self, shape: tuple[int, int]) -> ModelProto | None:
        """Return None for a model that torch cannot trace."""
        from fairad.deploy.onnx.torch_modules import export_torch_module

        try:
            module = _ExportWrapper(self._module.model, self._normalizers)
            return export_torch_module(module, torch.zeros(1, *shape, 3))
        except torch.onnx.OnnxExporterError:
            return None

    def _resolve_device(self) -> torch.device:
        return resolve_torch_device(self.select_device_type(self.device))

    def _configure_settings(self, settings: dict[str, Any]) -> None:
        adapter_keys = AnomalibSettings.model_fields
        adapter_values = {key: settings[key] for key in adapter_keys if key in settings}
        model_values = {key: value for key, value in settings.items() if key not in adapter_keys}
        reserved_keys = sorted(model_values.keys() & {"pre_processor", *_DISABLED_COMPONENTS})
        if reserved_keys:
            raise InputError(f"--set {self.name}.{reserved_keys[0]}: the protocol fixes this argument. Remove it.")
        self._settings = AnomalibSettings.parse_section(adapter_values, self.name)
        self._arguments = validate_constructor_arguments(
            self._model_class, model_values, self.name, extra_parameter_names=adapter_keys
        )
        self._budget = resolve_training_budget(self.name, self._settings)
        self.changed_settings = self._arguments | self._settings.get_overrides()
        self.resolved_settings = (
            get_serializable_defaults(self._model_class)
            | self._arguments
            | self._settings.model_dump(mode="json")
            | {f"train_{key}": value for key, value in vars(self._budget).items()}
        )

    def _configure_preprocessing(self) -> None:
        default_pre_processor = self._model_class.configure_pre_processor()
        transforms = getattr(default_pre_processor.transform, "transforms", [default_pre_processor.transform])
        self._pre_processor_class = type(default_pre_processor)
        self._normalizers = [transform for transform in transforms if isinstance(transform, v2.Normalize)]

        # The network keeps its native input size, but receives the whole image instead of a crop.
        output_sizes = [transform.size for transform in transforms if isinstance(transform, v2.Resize | v2.CenterCrop)]
        native_size = int(output_sizes[-1][0])
        self.input_size = self._settings.input_size or native_size
        # A stride or patch size that divides the native size, such as 32 or 14, also divides this.
        self.size_multiple = min(math.gcd(native_size, _COMMON_STRIDE_MULTIPLE), _MAX_SIZE_MULTIPLE)

        is_bicubic = any("bicubic" in str(getattr(transform, "interpolation", "")).lower() for transform in transforms)
        self.preprocessing = Preprocessing(
            input_size=self.input_size,
            interpolation="bicubic" if is_bicubic else "bilinear",
            pads=any(isinstance(transform, SquarePad) for transform in transforms),
        )
        self._set_input_shape((self.input_size, self.input_size))

    def _set_input_shape(self, shape: Sequence[int]) -> None:
        self._input_shape = (shape[0], shape[1])
        self._transform = v2.Compose([v2.Resize(self._input_shape), *self._normalizers])

    def _build_module(self, seed: int) -> Any:
        lightning.seed_everything(seed, verbose=False)
        pre_processor = self._pre_processor_class(self._transform)
        module = self._model_class(pre_processor=pre_processor, **_DISABLED_COMPONENTS, **self._arguments)
        if module.learning_type == LearningType.ZERO_SHOT:  # no trainer calls `setup` for it
            module.setup("predict")
        return module

    def _compute_probe_score(self) -> float:
        """Errors propagate, so that the check cannot pass by failing both before saving and after loading."""
        scores, _ = self.score(create_noise_probe(self._input_shape))
        return float(scores[0])

    def _verify_probe_score(self, stored_score: float) -> None:
        """Raise `RunError` if the state dict lacks some of the trained state."""
        score = self._compute_probe_score()
        if not np.isclose(score, stored_score, rtol=_PROBE_TOLERANCE, equal_nan=True):
            raise RunError(
                f"anomalib:{self.name} cannot be restored from its state dict: its probe score is {score} "
                f"after loading, but was {stored_score} before saving."
            )

    @contextmanager
    def _apply_download_policy(self) -> Iterator[None]:
        token = _download_blocked_model.set(None if self._settings.download else self.name)
        try:
            yield
        finally:
            _download_blocked_model.reset(token)


def list_image_models() -> list[str]:
    names = anomalib.models.list_models(case="pascal")
    return sorted((name for name in names if ".image." in getattr(anomalib.models, name).__module__), key=str.lower)


class _ExportWrapper(torch.nn.Module):
    """Maps unnormalized NHWC images to `(scores, maps)`, or to `(scores,)` for a model without maps."""

    def __init__(self, model: torch.nn.Module, normalizers: Sequence[Any]) -> None:
        super().__init__()
        self.model = model
        self._normalizers = normalizers

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        for normalizer in self._normalizers:
            images = (images - torch.tensor(normalizer.mean)) / torch.tensor(normalizer.std)
        scores, maps = _unpack_output(self.model(images.permute(0, 3, 1, 2)))
        return (scores,) if maps is None else (scores, maps)


def _get_model_class(normalized_name: str, requested_name: str) -> Any:
    class_names = {class_name.lower(): class_name for class_name in list_image_models()}
    if normalized_name not in class_names:
        suggestion = format_suggestion(normalized_name, class_names)
        raise InputError(f"--model: anomalib has no image model '{requested_name}'. {suggestion}")
    class_name = class_names[normalized_name]
    if reason := _UNSUPPORTED_MODEL_REASONS.get(class_name):
        raise InputError(f"--model: anomalib:{normalized_name} cannot run under the protocol: {reason}.")
    return getattr(anomalib.models, class_name)


def _unpack_output(output: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the scores `(N,)` and the maps `(N, h, w)`, if any. The default score is the map's maximum."""
    if not isinstance(output, InferenceBatch):  # AnomalyVFM returns a tuple
        output = InferenceBatch(pred_score=output[0], anomaly_map=output[1])
    if output.anomaly_map is None:
        return output.pred_score.float().flatten(), None
    maps = output.anomaly_map.float().flatten(0, -3)
    if output.pred_score is None:
        return maps.amax(dim=(1, 2)), maps
    return output.pred_score.float().flatten(), maps


@contextmanager
def _skip_pretrained_weights() -> Iterator[None]:
    """Build backbones with random weights, which a stored state dict then replaces.

    Only some models have a `pre_trained` argument, and in some of those it also changes the architecture.
    """
    with (
        mock.patch("timm.models._builder.load_pretrained"),
        mock.patch("torchvision.models.WeightsEnum.verify", return_value=None),
    ):
        yield


def _reject_download(event: str, arguments: tuple[Any, ...]) -> None:
    # Several models download gigabytes from their authors' servers by default. The hub client does not use urllib.
    if event != "urllib.Request":
        return
    if model_name := _download_blocked_model.get():
        raise InputError(f"The model tried to download {arguments[0]}. Allow it with --set {model_name}.download=true.")


sys.addaudithook(_reject_download)
