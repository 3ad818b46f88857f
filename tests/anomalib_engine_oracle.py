"""Compare a short training through fairad's adapter with the same training through anomalib's `Engine`.

Importing this module imports anomalib, which is slow: tests import it inside the test function.
"""

from contextlib import contextmanager
from dataclasses import dataclass

import anomalib.models
import lightning
import numpy as np
import torch
from anomalib.callbacks import ModelCheckpoint
from anomalib.data import Folder
from anomalib.engine import Engine
from PIL import Image
from torchvision.transforms import v2

from fairad.data.images import read_image
from fairad.detectors.anomalib_adapter import AnomalibDetector, list_image_models

_MAX_PIXEL_DIFFERENCE = 1e-3


@dataclass
class TrainingStep:
    images: torch.Tensor
    learning_rates: list[float]


def generate_noise_images(directory, count=4, width=420):
    normal_directory = directory / "good"
    normal_directory.mkdir(parents=True)
    images = np.random.default_rng(0).integers(0, 256, (count, 300, width, 3), np.uint8)
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(normal_directory / f"{index}.png")
    return sorted(normal_directory.iterdir())


@contextmanager
def record_training_steps(model_class):
    """Yield a list that receives a `TrainingStep` for each call of `model_class.training_step`."""
    steps = []
    original_training_step = model_class.training_step

    def record_step(self, batch, *args, **kwargs):
        learning_rates = [group["lr"] for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        steps.append(TrainingStep(batch.image.detach().clone(), learning_rates))
        return original_training_step(self, batch, *args, **kwargs)

    record_step.__wrapped__ = original_training_step  # Lightning inspects the signature
    model_class.training_step = record_step
    try:
        yield steps
    finally:
        model_class.training_step = original_training_step


def build_uncropped_preprocessor(model_class, input_size):
    default_pre_processor = model_class.configure_pre_processor()
    transforms = []
    for transform in getattr(default_pre_processor.transform, "transforms", [default_pre_processor.transform]):
        if isinstance(transform, v2.Resize):
            output_size = (input_size, input_size)
            transforms.append(v2.Resize(output_size, transform.interpolation, antialias=transform.antialias))
        elif not isinstance(transform, v2.CenterCrop):
            transforms.append(transform)
    return type(default_pre_processor)(v2.Compose(transforms))


def find_training_differences(name, image_files, directory, epochs=2, input_size=None, **arguments):
    """Return a message for each difference in batch shapes, learning rates or input pixels."""
    class_name = next(class_name for class_name in list_image_models() if class_name.lower() == name)
    model_class = getattr(anomalib.models, class_name)
    batch_size = 1 if name == "efficientad" else 2
    detector = AnomalibDetector(
        name, train_epochs=epochs, train_batch_size=batch_size, input_size=input_size, **arguments
    )
    images = np.stack([detector.preprocessing(read_image(file, file.name)).pixels for file in image_files])
    with record_training_steps(model_class) as actual_steps:
        detector.fit(images, 0)

    lightning.seed_everything(0, verbose=False)
    model = model_class(pre_processor=build_uncropped_preprocessor(model_class, detector.input_size), **arguments)
    expected_steps = _train_with_engine(model, directory, epochs, batch_size)
    return _compare_steps(actual_steps, expected_steps)


def _train_with_engine(model, directory, epochs, batch_size):
    datamodule = Folder(
        "images",
        "good",
        root=directory,
        train_batch_size=batch_size,
        num_workers=0,
        test_split_mode="none",
        val_split_mode="none",
    )
    engine = Engine(
        max_epochs=epochs,
        limit_val_batches=0,
        default_root_dir=directory / "results",
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
        callbacks=[ModelCheckpoint(save_top_k=0)],
    )
    with record_training_steps(type(model)) as steps:
        engine.fit(model, datamodule=datamodule)
    return steps


def _compare_steps(actual_steps, expected_steps):
    actual_shapes = [tuple(step.images.shape) for step in actual_steps]
    expected_shapes = [tuple(step.images.shape) for step in expected_steps]
    if not actual_steps or actual_shapes != expected_shapes:
        return [f"batch shapes are {actual_shapes}, expected {expected_shapes}"]

    differences = []
    actual_rates = [step.learning_rates for step in actual_steps]
    expected_rates = [step.learning_rates for step in expected_steps]
    if actual_rates != expected_rates:
        differences.append(f"learning rates are {actual_rates}, expected {expected_rates}")
    step_pairs = zip(actual_steps, expected_steps, strict=True)
    max_difference = max((actual.images - expected.images).abs().max() for actual, expected in step_pairs)
    if max_difference > _MAX_PIXEL_DIFFERENCE:
        differences.append(f"images differ by {max_difference:.2g}")
    return differences
