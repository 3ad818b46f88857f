"""Pretrained weights: a local file, the Hugging Face cache, or a download."""

import logging
from pathlib import Path

from fairad_schemas.errors import InputError
from fairad_schemas.settings import FusionSettings

_WEIGHTS_FILE = "model.safetensors"
# A copy of timm's default tags, so that a cache hit does not import timm.
_DEFAULT_TAGS = {"resnet18": "a1_in1k", "resnet50": "a1_in1k", "wide_resnet50_2": "racm_in1k"}


def resolve_pretrained_weights(repository: str, local_file: Path | None, setting: str) -> Path:
    """Return the safetensors file of a model. `setting` is the option that sets `local_file`, for error messages."""
    if local_file is not None:
        if not local_file.is_file():
            raise InputError(f"{setting}: there is no file {local_file}.")
        return local_file
    import huggingface_hub

    cached_file = huggingface_hub.try_to_load_from_cache(repository, _WEIGHTS_FILE)
    if isinstance(cached_file, str):
        return Path(cached_file)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, _WEIGHTS_FILE))
    except Exception as error:  # the client raises hub, HTTP and operating system errors
        raise InputError(
            f"Cannot get the weights of {repository} ({type(error).__name__}). Check the name and the "
            f"connection, or fetch its {_WEIGHTS_FILE} from huggingface.co and pass {setting}=FILE."
        ) from error


def resolve_backbone_weights(backbone: str, local_file: Path | None) -> Path:
    if backbone in _DEFAULT_TAGS:
        backbone = f"{backbone}.{_DEFAULT_TAGS[backbone]}"
    elif "." not in backbone and local_file is None:
        raise InputError(
            f"patchcore.backbone: '{backbone}' is not one of {', '.join(_DEFAULT_TAGS)}. "
            "Name any other timm model with its weights' tag, as in resnet34.a1_in1k."
        )
    return resolve_pretrained_weights(f"timm/{backbone}", local_file, "--set patchcore.weights")


def resolve_dinov2_weights(size: str, local_file: Path | None, setting: str) -> Path:
    return resolve_pretrained_weights(f"timm/vit_{size}_patch14_dinov2.lvd142m", local_file, setting)


def resolve_fusion_weights(settings: FusionSettings) -> tuple[Path, Path]:
    """Return the weight files of ResNet-18 and DINOv2-S."""
    resnet = resolve_pretrained_weights(
        f"timm/resnet18.{_DEFAULT_TAGS['resnet18']}", settings.resnet_weights, "--set fusion.resnet_weights"
    )
    return resnet, resolve_dinov2_weights("small", settings.dinov2_weights, "--set fusion.dinov2_weights")
