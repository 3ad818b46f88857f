"""Compare CAE configurations on bottle's fit partition alone.

    python benchmarks/cae_recipes.py [CONFIGURATION]...

141 images are used for training, and 36 are scored with and without synthetic defects. The published configuration
is expressed in fairad's settings, so it has a decaying learning rate and no early stopping.
"""

import sys
from functools import partial

import numpy as np
from sklearn.metrics import roc_auc_score

import fairad
from fairad.data.images import read_image
from fairad.data.resize import resize_image
from fairad.data.synthetic import add_random_defect, blend_overlay, generate_defect_mask
from fairad.detectors.cae import Cae
from fairad.metrics.canonical import resize_anomaly_map
from harness import BOTTLE_DIRECTORY, create_temporary_directory, print_result, time_call

_FIT_IMAGE_COUNT = 177
_HELD_OUT_COUNT = 36
_MASK_SHAPE = (256, 256)
_INPUT_SHAPE = (128, 128)
_CROPS_PER_IMAGE = 9
_DEFECT_TYPES = ("scratch", "stain", "chip", "dent")
_CONFIGURATIONS = {
    "default": {},
    "shorter": {"steps": 1800},
    "published, 100 epochs": {
        "crop_size": 64,
        "width": 32,
        "latent_channels": 32,
        "batch_size": 16,
        "learning_rate": 1e-3,
        "blur_sigma": 2,
        "standardise": False,
        "steps": 100 * (_FIT_IMAGE_COUNT - _HELD_OUT_COUNT) * _CROPS_PER_IMAGE // 16,
    },
}


def add_defect(image, defect_type, rng):
    """Extend `add_random_defect` with the type "chip", which pastes another area of the same image."""
    if defect_type != "chip":
        return add_random_defect(image, defect_type, rng)
    size = len(image)
    mask = generate_defect_mask(size, defect_type, rng)
    overlay = np.roll(np.rot90(image), rng.integers(size // 8, size // 4, 2), axis=(0, 1))
    return blend_overlay(image, overlay, mask, opacity=1.0), mask


def load_fit_images():
    with create_temporary_directory() as directory:
        fairad.split(BOTTLE_DIRECTORY, out=directory)
        paths = (directory / "bottle/fit.txt").read_text().splitlines()
    return [resize_image(read_image(BOTTLE_DIRECTORY / path, path), *_MASK_SHAPE) / 255 for path in paths]


def main(*configuration_names):
    images = load_fit_images()
    held_out_images = images[:_HELD_OUT_COUNT]
    rng = np.random.default_rng(0)
    test_samples = [(image, np.zeros(_MASK_SHAPE, bool)) for image in held_out_images]
    test_samples += [add_defect(image, defect_type, rng) for image in held_out_images for defect_type in _DEFECT_TYPES]
    train_images = np.stack([resize_image(image, *_INPUT_SHAPE) for image in images[_HELD_OUT_COUNT:]])
    test_images = np.stack([resize_image(image, *_INPUT_SHAPE) for image, _ in test_samples])
    masks = np.stack([mask for _, mask in test_samples])

    for name in configuration_names or _CONFIGURATIONS:
        model = Cae(**_CONFIGURATIONS[name])
        seconds, _ = time_call(partial(model.fit, train_images, 42))
        scores, maps = model.score(test_images)
        resized_maps = [resize_anomaly_map(anomaly_map, _MASK_SHAPE) for anomaly_map in maps]
        image_auroc = roc_auc_score(masks.any(axis=(1, 2)), scores)
        pixel_auroc = roc_auc_score(masks.ravel(), np.ravel(resized_maps))
        reconstruction_error = model._compute_error_maps(test_images[:_HELD_OUT_COUNT]).mean()
        print_result(
            f"CAE, {name}",
            f"{seconds:.0f} s, image AUROC {image_auroc:.3f}, pixel AUROC {pixel_auroc:.3f}, "
            f"reconstruction error {reconstruction_error:.4f}",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
