"""Train each anomalib model briefly through fairad and through anomalib's `Engine`, and compare the two.

    python benchmarks/anomalib_training.py [NAME]...

The preprocessed images and the learning rates of every optimizer are compared batch by batch. The protocol forbids
center crops, so the crop is removed from the preprocessing of the engine's model.
"""

import logging
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from anomalib_engine_oracle import find_training_differences, generate_noise_images
from fairad.detectors.anomalib_budgets import PUBLISHED_BUDGETS
from harness import create_temporary_directory

# These models take many minutes at their default input sizes.
_REDUCED_INPUT_SIZES = {"generalad": 112, "grdnet": 128, "inpformer": 112}


def compare_training(model_name, directory):
    # anomalib's data module stretches an image before L2BT can pad it, so only square images can match.
    image_files = generate_noise_images(directory, width=300 if model_name == "l2bt" else 420)
    input_size = _REDUCED_INPUT_SIZES.get(model_name)
    try:
        differences = find_training_differences(model_name, image_files, directory, input_size=input_size)
    except Exception as error:  # unavailable models raise many different exception types
        return f"not run: {type(error).__name__}: {' '.join(str(error).split())[:120]}"
    return "; ".join(differences) or "identical"


def main(*model_names):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with create_temporary_directory() as directory:
        for model_name in model_names or [*PUBLISHED_BUDGETS, "anomalydino", "dfm", "padim", "patchcore"]:
            print(f"{model_name}: {compare_training(model_name, directory / model_name)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
