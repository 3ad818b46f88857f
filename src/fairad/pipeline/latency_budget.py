"""Measure the latency of a job's model, and compare it with `--max-latency`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fairad.data.images import read_image
from fairad.detectors.process import DetectorProcess
from fairad.pipeline import worker_tasks
from fairad.pipeline.image_cache import CachedImage
from fairad.pipeline.jobs import Job
from fairad.runtime.latency import describe_machine, select_latency_sample
from fairad_schemas.arrays import Array
from fairad_schemas.errors import InputError
from fairad_schemas.profiles import Latency, Profile, format_milliseconds
from fairad_warehouse.reader import StoredFit

type OnnxLatencyFunction = Callable[[DetectorProcess, list[Array], Path, float], Latency | None]
"""Receives a detector, decoded images, a scratch directory and the limit. Returns None if there is no ONNX graph."""

_PIXELS_PER_PATCH = 16 * 16
_MAX_TRIAL_IMAGE_COUNT = 16
_TRIAL_SETTINGS = {"view_budget": 0}
"""Augmentation makes a fit slower, and does not change the latency of a full bank."""


class LatencyExceededError(InputError):
    def __init__(self, label: str, measurement: str, milliseconds: float) -> None:
        super().__init__(label, measurement, milliseconds)
        self.milliseconds = milliseconds
        self._message = f"{label} takes {measurement}"

    def _format_message(self) -> str:
        return self._message


@dataclass(frozen=True)
class LatencyBudget:
    """Each `check_` method raises `LatencyExceededError` for a latency above `limit_ms`."""

    max_latency_ms: float
    margin: float
    """The fraction of `max_latency_ms` that is reserved for the variation between measurements."""
    measure_onnx_latency: OnnxLatencyFunction

    @property
    def limit_ms(self) -> float:
        return (1 - self.margin) * self.max_latency_ms

    def check_trial_fits(self, job: Job, starts_with_one_image: bool) -> None:
        """Fit on few images. A smaller bank is not slower, so a trial that misses the limit excludes the real fit."""
        arguments = job.spec.factory.arguments
        arguments = arguments | {key: value for key, value in _TRIAL_SETTINGS.items() if key in arguments}
        spec = replace(job.spec, factory=replace(job.spec.factory, arguments=arguments))
        image_counts = {_estimate_trial_image_count(job)} | ({1} if starts_with_one_image else set())
        for image_count in sorted(image_counts):
            images = [_cache_image(job, path) for path in job.data.split.fit[:image_count]]
            request = worker_tasks.FitRequest(spec, job.preprocessing, images, job.seed, None)
            latency = job.get_worker().call(worker_tasks.fit_and_measure_latency, request, self.limit_ms)
            self._check_latency(job, latency, "at least {}")

    def check_detector(self, job: Job, process: DetectorProcess, latency: Latency) -> Profile:
        """Check `latency`, which is that of `process`, and only then measure and check the ONNX graph."""
        self._check_latency(job, latency)
        onnx_latency = None
        if job.spec.device == "cpu":  # ONNX Runtime is only measured on the CPU
            paths = select_latency_sample(job.data.split.fit)
            images = [read_image(job.data.get_sample(path).file, path) for path in paths]
            onnx_latency = self.measure_onnx_latency(process, images, job.context.scratch_directory, self.limit_ms)
        self._check_onnx_latency(job, onnx_latency)
        return Profile(latency=latency, onnx_latency=onnx_latency, max_latency_ms=self.max_latency_ms)

    def check_stored_fit(self, job: Job, fit: StoredFit) -> None:
        """Use what was measured on this machine, so that the answer agrees with `validate`, and measure the rest."""
        profile = fit.read_profile()
        latency = profile.latency
        if latency and latency.machine != describe_machine(job.spec.device):
            latency = None
        if latency:
            self._check_latency(job, latency, "{}, as stored (--force fits and measures it again)")
            if profile.max_latency_ms is not None:
                self._check_onnx_latency(job, profile.onnx_latency)
                return
        fit.verify_model()
        with job.open_detector(fit.directory) as process:
            if latency is None:
                process.compute_probe_score()  # the warm-up
                images = [_cache_image(job, path) for path in select_latency_sample(job.data.split.fit)]
                latency = process.call_task(worker_tasks.measure_fit_latency, images, self.limit_ms)
            self.check_detector(job, process, latency)

    def _check_onnx_latency(self, job: Job, latency: Latency | None) -> None:
        if latency:
            self._check_latency(job, latency, "{}, as an ONNX file")

    def _check_latency(self, job: Job, latency: Latency, template: str = "{}") -> None:
        if latency.milliseconds > self.limit_ms:
            raise LatencyExceededError(job.spec.label, template.format(latency), latency.milliseconds)

    def create_error(self, category_name: str, fastest: LatencyExceededError) -> InputError:
        message = f"--max-latency={self.max_latency_ms:g} is not met on {category_name}: "
        if not self.margin:
            return InputError(f"{message}{fastest}. Use a larger budget or a faster model.")
        min_budget = format_milliseconds(math.ceil(fastest.milliseconds / (1 - self.margin)))
        return InputError(
            f"{message}the fastest recipe, {fastest}. With the margin of {self.margin:.0%}, "
            f"it needs a budget of {min_budget} or more."
        )


def measure_detector(job: Job, process: DetectorProcess, budget: LatencyBudget | None) -> Profile:
    """Return the latencies of a new fit, whose detector has been warmed up."""
    images = job.get_images(select_latency_sample(job.data.split.fit))
    latency = process.call_task(worker_tasks.measure_fit_latency, images, budget.limit_ms if budget else None)
    return budget.check_detector(job, process, latency) if budget else Profile(latency=latency)


def _estimate_trial_image_count(job: Job) -> int:
    """Return about the number of images whose patches fill the memory bank."""
    preprocessing = job.preprocessing
    pixel_count = math.prod(preprocessing.input_shape) * len(preprocessing.get_tile_boxes(job.data.median_shape))
    image_count: int = math.ceil(job.spec.settings.get("bank_size", 1) * _PIXELS_PER_PATCH / pixel_count)
    return min(image_count, _MAX_TRIAL_IMAGE_COUNT, len(job.data.split.fit))


def _cache_image(job: Job, path: str) -> CachedImage:
    """Decode one image. `Job.get_images` would decode all of them."""
    metadata = job.data.image_metadata[path]
    cache = job.image_provider.cache
    file = cache.get_image_file(metadata.pixel_sha256, job.preprocessing)
    if not file.exists():
        cache.directory.mkdir(parents=True, exist_ok=True)
        np.save(file, job.preprocessing.resize_image(read_image(job.data.get_sample(path).file, path)))
    return CachedImage(file, metadata.is_16_bit, (metadata.height, metadata.width))
