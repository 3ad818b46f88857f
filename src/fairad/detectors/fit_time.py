"""Estimate the duration of a long PatchCore fit before it starts, from a short trial on the same device."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fairad.neighbors.search import NearestNeighborIndex
from fairad.runtime.memory import SUGGESTED_BANK_SIZE
from fairad_schemas.arrays import Floats

MIN_TRIAL_PAIR_COUNT = 2 * 10**10
"""With fewer pairs of a patch and a bank row, the selection takes seconds, and no trial is made."""
_MIN_REPORTED_SECONDS = 120
_TRIAL_PATCH_COUNT = 24_000
_TRIAL_QUERY_FRACTION = 1 / 4
_CORESET_COST_FACTOR = 0.6
"""The lazy selection skips pairs, so this is its cost for a pair relative to the search's."""


@dataclass(frozen=True)
class MeasuredRates:
    seconds_per_image: float
    """For embedding one image."""
    seconds_per_pair: float
    """In a nearest-neighbor search, for each pair of a query and a reference."""


@dataclass(frozen=True)
class FitWorkload:
    image_count: int
    patches_per_image: int
    bank_size: int
    is_bank_size_fixed: bool
    embedding_pass_count: int

    @property
    def pair_count(self) -> int:
        return self.image_count * self.patches_per_image * self.bank_size

    def estimate_fit_seconds(self, rates: MeasuredRates) -> float:
        embedding_seconds = self.embedding_pass_count * self.image_count * rates.seconds_per_image
        return embedding_seconds + _CORESET_COST_FACTOR * self.pair_count * rates.seconds_per_pair

    def estimate_score_seconds(self, rates: MeasuredRates) -> float:
        """Return the time to score one image."""
        return rates.seconds_per_image + self.patches_per_image * self.bank_size * rates.seconds_per_pair


def measure_rates(embed_images: Callable[[Floats], Tensor], images: Floats, patches_per_image: int) -> MeasuredRates:
    """Embed evenly spaced images, and search the patches of some among those of the others."""
    sample = images[:: max(len(images) * patches_per_image // _TRIAL_PATCH_COUNT, 1)]
    start_time = time.perf_counter()
    patches = embed_images(sample).flatten(0, 2)
    patches[-1].cpu()  # waits for a GPU
    embedding_seconds = time.perf_counter() - start_time

    query_count = int(len(patches) * _TRIAL_QUERY_FRACTION)
    queries, references = torch.tensor_split(patches, [query_count])
    search_index = NearestNeighborIndex(references)
    search_index.find_nearest(queries)  # the warm-up
    start_time = time.perf_counter()
    distances, _ = search_index.find_nearest(queries)
    distances.cpu()
    search_seconds = time.perf_counter() - start_time
    return MeasuredRates(embedding_seconds / len(sample), search_seconds / (len(queries) * len(references)))


def format_time_estimate(workload: FitWorkload, rates: MeasuredRates) -> str | None:
    """Return the estimate and what `bank_size` would save, or None if the fit is too short for that to matter."""
    if workload.estimate_fit_seconds(rates) < _MIN_REPORTED_SECONDS:
        return None
    message = (
        f"Estimate, from a short trial on this machine: PatchCore on {workload.image_count:,} images, with a bank of "
        f"{workload.bank_size:,} patches, takes {_format_durations(workload, rates)}."
    )
    if workload.is_bank_size_fixed or workload.bank_size <= SUGGESTED_BANK_SIZE:
        return message
    smaller_workload = replace(workload, bank_size=SUGGESTED_BANK_SIZE, embedding_pass_count=1)
    return (
        f"{message} With --set patchcore.bank_size={SUGGESTED_BANK_SIZE}, which changes the scores, "
        f"it would take {_format_durations(smaller_workload, rates)}."
    )


def _format_durations(workload: FitWorkload, rates: MeasuredRates) -> str:
    fit_duration = _format_duration(workload.estimate_fit_seconds(rates))
    score_duration = _format_duration(1000 * workload.estimate_score_seconds(rates))
    return f"about {fit_duration} to fit, and {score_duration} to score 1,000 images"


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
