"""Train an anomalib model as anomalib's `Engine` does, but on the fit images only."""

import math
import tempfile
import time
from datetime import timedelta
from typing import Any

import lightning
import torch
from anomalib.data import ImageBatch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from torch.utils.data import DataLoader

from fairad.detectors.anomalib_budgets import TrainingBudget
from fairad.runtime import progress
from fairad_schemas.arrays import Floats
from fairad_schemas.errors import RunError

_TIMED_BATCH_COUNT = 2
_VALIDATION_STRIDE = 10
_FIXED_TRAINER_ARGUMENTS = {
    "devices": 1,
    "deterministic": "warn",
    "limit_val_batches": 0,
    "num_sanity_val_steps": 0,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def to_nchw_tensor(images: Floats) -> torch.Tensor:
    return torch.tensor(images).permute(0, 3, 1, 2).contiguous()


def train_module(module: Any, images: Floats, budget: TrainingBudget, device: torch.device) -> None:
    arguments = dict(module.trainer_arguments)
    max_batches = None
    has_fixed_duration = "max_epochs" in arguments or "max_steps" in arguments  # such as a memory bank model
    if not has_fixed_duration:
        arguments |= _get_trainer_limits(module, budget, len(images))
        max_batches = budget.count_batches(len(images))
    arguments |= _FIXED_TRAINER_ARGUMENTS
    arguments["accelerator"] = device.type
    arguments["callbacks"] = [_ProgressCallback(max_batches)]
    # In a SLURM or MPI job, Lightning would treat the job's other tasks as ranks of this fit.
    arguments["plugins"] = [LightningEnvironment()]
    # In a SLURM job it also resumes from any `hpc_ckpt_*.ckpt` in its root directory.
    with tempfile.TemporaryDirectory() as root_directory:
        trainer = lightning.Trainer(**arguments, default_root_dir=root_directory)
        trainer.fit(module, datamodule=_FitDataModule(images, budget.batch_size))
    if hasattr(module, "map_norm_quantiles"):  # EfficientAD normalizes its two maps when validation starts
        module.to(device).eval().on_validation_start()


def _get_trainer_limits(module: Any, budget: TrainingBudget, image_count: int) -> dict[str, int]:
    if not (budget.epochs or budget.steps):
        raise RunError("This model has no published training budget. Set its train_epochs or train_steps.")
    # Learning rate schedules span `max_epochs`. With 1, SuperSimpleNet's rate would decay before the first step.
    limits = {"max_epochs": budget.epochs or max(math.ceil(budget.count_epochs(image_count)), 2)}
    if budget.steps and module.automatic_optimization:  # otherwise Lightning counts each optimizer's steps
        limits["max_steps"] = budget.steps
    return limits


class _FitDataModule(lightning.LightningDataModule):
    """Serves the fit images. A model that requests validation data gets every tenth fit image."""

    def __init__(self, images: Floats, batch_size: int) -> None:
        super().__init__()
        self._images = images
        self.train_batch_size = batch_size

    def train_dataloader(self) -> DataLoader[Any]:
        indices: Any = range(len(self._images))
        return DataLoader(indices, self.train_batch_size, shuffle=True, collate_fn=self._load_batch)

    def val_dataloader(self) -> DataLoader[Any]:
        indices: Any = range(0, len(self._images), _VALIDATION_STRIDE)
        return DataLoader(indices, self.train_batch_size, collate_fn=self._load_batch)

    def _load_batch(self, indices: list[int]) -> Any:
        images = to_nchw_tensor(self._images[indices])
        empty_masks = torch.zeros(len(indices), *images.shape[2:], dtype=torch.bool)
        return ImageBatch(image=images, gt_label=empty_masks[:, 0, 0], gt_mask=empty_masks)


class _ProgressCallback(lightning.Callback):
    """Reports progress. With `max_batches`, it also prints the estimated duration and stops the training."""

    def __init__(self, max_batches: int | None) -> None:
        self._max_batches = max_batches
        self._completed_batches = 0
        self._warmup_end_time = 0.0

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._completed_batches += 1
        total_batches = self._max_batches or trainer.estimated_stepping_batches
        if self._completed_batches == 1:
            self._warmup_end_time = time.perf_counter()
        elif self._max_batches and self._completed_batches == 1 + _TIMED_BATCH_COUNT:
            self._print_estimated_duration(total_batches)
        progress.report_progress("Training" if self._max_batches else "Fitting", self._completed_batches, total_batches)
        if self._completed_batches == self._max_batches:
            trainer.should_stop = True

    def _print_estimated_duration(self, total_batches: int) -> None:
        seconds_per_batch = (time.perf_counter() - self._warmup_end_time) / _TIMED_BATCH_COUNT
        duration = timedelta(seconds=math.ceil(seconds_per_batch * total_batches))
        progress.print_message(f"Training for {total_batches:,} batches will take about {duration} (h:mm:ss).")
