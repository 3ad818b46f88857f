"""Resolve `--device` to the devices that will be used, without importing a framework into this process."""

from dataclasses import dataclass

from fairad.runtime.arguments import validate_choices
from fairad.runtime.process_setup import has_gpu_driver
from fairad.runtime.workers import Worker

_DEVICE_NAMES = ("auto", "cpu", "cuda", "mps")


@dataclass(frozen=True)
class Devices:
    torch: str
    tensorflow: str
    """`cpu` if TensorFlow cannot use torch's device, as when only torch's CUDA libraries are installed."""


def validate_device(device: str) -> str:
    return validate_choices(device, _DEVICE_NAMES, "--device")[0]


def resolve_devices(device: str, with_tensorflow: bool = False) -> Devices:
    """Raise `InputError` if an explicitly requested device is unavailable."""
    if validate_device(device) == "cpu" or (device == "auto" and not has_gpu_driver()):
        return Devices("cpu", "cpu")
    with Worker("torch") as worker:
        torch_device = worker.call(_get_torch_device_type, device)
    if torch_device == "cpu" or not with_tensorflow:
        return Devices(torch_device, "cpu")
    with Worker("TensorFlow") as worker:
        return Devices(torch_device, torch_device if worker.call(_has_tensorflow_gpu) else "cpu")


def _get_torch_device_type(device: str) -> str:
    from fairad.runtime.tensors import resolve_torch_device

    return resolve_torch_device(device).type


def _has_tensorflow_gpu() -> bool:
    import tensorflow

    return bool(tensorflow.config.list_physical_devices("GPU"))
