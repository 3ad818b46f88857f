"""Describe the latency and the augmentation of a fit, for the terminal, the report and the model card."""

from fairad_schemas.augmentation import AugmentationChoice
from fairad_schemas.profiles import Profile, format_milliseconds


def describe_latency(profile: Profile) -> str | None:
    if profile.latency is None:
        return None
    message = f"Latency: {profile.latency}"
    if profile.onnx_latency:
        message += f"; {format_milliseconds(profile.onnx_latency.milliseconds)} as an ONNX file"
    return f"{message}."


def describe_augmentation(profile: Profile) -> str | None:
    """Return None for a detector that selects no augmentation."""
    choice = profile.augmentation
    if choice is None:
        return None
    message = f"Augmentation: {_format_selected_names(choice)}"
    if not choice.distance_ratios:
        message += ", and none was tried"
    if choice.selected:
        message += f", {choice.view_count:.2g} views of each image"
        ratios = [f"{choice.distance_ratios[name]:.2f}" for name in choice.selected if name in choice.distance_ratios]
        if ratios:
            message += f" (leave-one-out distance {' and '.join(ratios)} times that without)"
    sentences = [f"{message}."]
    if "rotations" in choice.selected:
        sentences.append("A turned part counts as normal.")
    fold_names = [_format_selected_names(fold_choice) for fold_choice in profile.fold_augmentations]
    other_names = [names for names in fold_names if names != _format_selected_names(choice)]
    if other_names:
        sentences.append(
            f"{len(other_names)} of the {len(fold_names)} folds that set the threshold selected otherwise "
            f"({'; '.join(dict.fromkeys(other_names))})."
        )
    return " ".join(sentences)


def _format_selected_names(choice: AugmentationChoice | None) -> str:
    return " and ".join(choice.selected) if choice and choice.selected else "none"
