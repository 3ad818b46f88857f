"""`fairad.load` and `fairad.predict`."""

from __future__ import annotations  # so that `inspect.signature` works without the lazy import

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa

from fairad.data.filesystem import find_image_files
from fairad.deploy.inputs import ImageInputs
from fairad.deploy.predictor import Predictor
from fairad.detectors.base import Detector
from fairad.pipeline.model_resolution import resolve_model
from fairad.pipeline.stored_model import StoredModel
from fairad.runtime.arguments import PathLike
from fairad_schemas.errors import InputError
from fairad_schemas.protocols import ClassificationProtocol
from fairad_warehouse.store import Warehouse

if TYPE_CHECKING:
    from fairad.studies.classification.classifier import Classifier


def load(
    run: PathLike,
    *,
    threshold: float | None = None,
    device: str = "auto",
    detector: Detector | None = None,
    warehouse: PathLike | None = None,
) -> Predictor | Classifier:
    """Load a stored model for repeated predictions.

    Args:
        run: `NAME`, `NAME@2`, a prefix of a run id or a fit id, or a directory that `export` wrote.
        threshold: A manual threshold that replaces a detector's stored one.
        device: `auto`, `cpu`, `cuda` or `mps`.
        detector: An instance equal to the one that was fitted, if its class cannot be imported.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.

    Returns:
        A `Predictor` for a detector, or a `Classifier` for a run of `classify`. Both are context managers.

    Raises:
        InputError: The run does not exist or has no model, or `threshold` is given for a classifier.
        RunError: The model is retired, its files have changed, or it does not reproduce its probe score.
    """
    store = Warehouse(warehouse)
    resolved = resolve_model(os.fspath(run), store)
    stored_run = resolved.run
    if stored_run.require_metadata().identity.study != ClassificationProtocol.study:
        return Predictor(StoredModel(resolved, store, threshold), device, detector)

    if threshold is not None:
        raise InputError(f"--threshold={threshold} requires a detector, but run {stored_run.id} is a classifier.")
    from fairad.studies.classification.classifier import Classifier  # imports scikit-learn, which is slow

    return Classifier(stored_run, device)


def predict(
    run: PathLike,
    images: ImageInputs,
    *,
    heatmaps: PathLike | None = None,
    defects: PathLike | bool = False,
    maps: PathLike | None = None,
    threshold: float | None = None,
    device: str = "auto",
    detector: Detector | None = None,
    warehouse: PathLike | None = None,
) -> pa.Table:
    """Apply a stored detector or classifier to new images. To predict repeatedly, use `load`.

    Args:
        run: `NAME`, `NAME@2`, a prefix of a run id or a fit id, or a directory that `export` wrote.
        images: A file, a directory, an RGB array or a PIL image, or an iterable of them. A 4-D array is a batch.
        heatmaps: A new or empty directory for heatmap overlays, as PNG files.
        defects: True adds the column `defects`. A path also writes the defects to that `.csv` or `.json` file.
        maps: A new or empty directory for the raw anomaly maps, as TIFF files.
        threshold: A manual threshold that replaces a detector's stored one.
        device: `auto`, `cpu`, `cuda` or `mps`.
        detector: An instance equal to the one that was fitted, if its class cannot be imported.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.

    Returns:
        One row per image, with a detector's score and verdict, or a classifier's label.

    Raises:
        InputError: An argument is invalid, or an image is unreadable.
        RunError: The model is retired, its files have changed, or it failed to score an image.

    Warns:
        FairadWarning: Images are invalid, have drifted, or have another size, color mode or bit depth.
    """
    if _is_path_or_path_list(images):
        # Report a mistyped path before the model is loaded, which is slow.
        images = find_image_files(cast(Any, images))
    with load(run, threshold=threshold, device=device, detector=detector, warehouse=warehouse) as model:
        if isinstance(model, Predictor):
            return model.predict(images, heatmaps=heatmaps, defects=defects, maps=maps)
        if defects or maps:
            raise InputError("--defects and --maps require a detector: a classifier returns no anomaly maps.")
        return model.predict(cast(Any, images), heatmaps=heatmaps)


def _is_path_or_path_list(images: ImageInputs) -> bool:
    if isinstance(images, list):
        return all(isinstance(image, Path) for image in images)
    return isinstance(images, str | os.PathLike)
