"""Estimate the memory of a run before it starts. If it exceeds the limit, name a setting that would fit."""

import math
from collections.abc import Sequence

from fairad.data.manifest import Category
from fairad.detectors.spec import DetectorSpec
from fairad.pipeline.prepared_category import PreparedCategory
from fairad.runtime.memory import SUGGESTED_BANK_SIZE, check_memory_limit, get_memory_limit
from fairad_schemas.protocols import InspectionProtocol

_FRAMEWORK_BYTES = 1.2e9
# A small fit also keeps its patches and their projections in memory. A large one embeds twice, and uses a file.
_IN_MEMORY_FACTOR = 3.5
_MAX_IN_MEMORY_BYTES = 2.5e9
_BYTES_PER_DEFECT_PIXEL = 64
_BYTES_PER_MAP_PIXEL = 24
_USABLE_MEMORY_FRACTION = 0.8
_RESOLUTION_STEP = 32


def check_fit_memory_before_split(
    category: Category, protocol: InspectionProtocol, specs: Sequence[DetectorSpec], parallel_job_count: int
) -> None:
    """Check from the expected number of fit images, so that a run fails before the images are decoded."""
    training_fractions = {"train": 1, None: 1 - protocol.test_fraction}
    training_count = sum(
        training_fractions.get(sample.split, 0) for sample in category.samples if not sample.is_anomaly
    )
    for spec in specs:
        _check_model_memory(
            spec, category.name, training_count * (1 - protocol.validation_fraction), parallel_job_count
        )


def check_fit_memory(data: PreparedCategory, spec: DetectorSpec, parallel_job_count: int = 1) -> None:
    tile_count = len(data.build_preprocessing(spec).get_tile_boxes(data.median_shape))
    _check_model_memory(spec, data.fit_category_name, tile_count * len(data.split.fit), parallel_job_count)


def check_evaluation_memory(data: PreparedCategory) -> None:
    """The pixel metrics hold one map at a time, and the scores of all defect pixels."""
    if data.protocol.image_only:
        return
    max_pixel_count = max(math.prod(data.get_canonical_shape(path)) for path in data.split.test)
    defect_pixel_count = sum(data.image_metadata[path].mask.defect_pixel_count for path in data.split.test)
    required_bytes = defect_pixel_count * _BYTES_PER_DEFECT_PIXEL + max_pixel_count * _BYTES_PER_MAP_PIXEL
    available_bytes = max(_USABLE_MEMORY_FRACTION * get_memory_limit() - _FRAMEWORK_BYTES, 0)
    # Memory is proportional to the square of the resolution.
    max_resolution = int(math.sqrt(max_pixel_count * available_bytes / required_bytes))
    resolution = max(max_resolution // _RESOLUTION_STEP, 1) * _RESOLUTION_STEP
    hint = f"--set protocol.resolution={resolution} would fit, and so would --image-only."
    check_memory_limit(_FRAMEWORK_BYTES + required_bytes, f"Evaluating the maps of {data.category.name}", hint)


def _check_model_memory(spec: DetectorSpec, category_name: str, input_count: float, parallel_job_count: int) -> None:
    """The images are memory-mapped, so only the model's working memory counts."""
    pixel_count = math.prod(spec.framing.fixed_shape or spec.preprocessing.input_shape)
    working_bytes = input_count * pixel_count * spec.working_bytes_per_pixel
    in_memory_bytes = min(_IN_MEMORY_FACTOR * working_bytes, _MAX_IN_MEMORY_BYTES)
    required_bytes = _FRAMEWORK_BYTES + max(working_bytes, in_memory_bytes)
    if required_bytes < get_memory_limit():
        hint = f"--jobs {int(get_memory_limit() // required_bytes)} would fit."
    else:  # only a memory bank that is a fraction of all patches grows with the image count
        hint = f"--set patchcore.bank_size={SUGGESTED_BANK_SIZE} would fit."
    task = f"Fitting {spec.name} on {category_name}"
    if parallel_job_count > 1:
        task += f", {parallel_job_count} at once,"
    check_memory_limit(parallel_job_count * required_bytes, task, hint)
