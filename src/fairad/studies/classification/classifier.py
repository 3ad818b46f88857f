"""Prediction on new images or embeddings with the deployed model of a classification run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from fairad.data.filesystem import find_image_files
from fairad.data.images import read_image
from fairad.data.manifest import normalize_unicode
from fairad.data.precomputed_embeddings import read_npy_embeddings, read_precomputed_embeddings
from fairad.data.tables import TABLE_SUFFIXES, read_rows
from fairad.embeddings.cache import embed_images_uncached
from fairad.embeddings.dinov2 import Dinov2Embedder
from fairad.runtime.arguments import PathLike, to_optional_path
from fairad.runtime.devices import resolve_devices
from fairad.runtime.threads import map_or_raise
from fairad.studies.classification.calibration import compute_probabilities
from fairad.studies.classification.checkpoint import CLASSIFIER_FILENAME, ClassifierCheckpoint
from fairad.studies.classification.deployed_model import NEAREST_RECORD_COUNT, is_deployed_model
from fairad.studies.classification.embedding_variants import PRECOMPUTED_MODEL_NAME
from fairad_schemas.arrays import Array, Floats
from fairad_schemas.errors import InputError, RunError
from fairad_schemas.tables.classification import MAIN_VARIANT
from fairad_warehouse.reader import StoredRun

_ClassifierInput = PathLike | Sequence[PathLike] | Floats


@dataclass(frozen=True)
class _Prediction:
    label: str | None = None
    confidence: float | None = None
    abstains: bool | None = None


class _NamedEmbeddings(NamedTuple):
    names: list[str]
    embeddings: Floats


class Classifier:
    """The deployed classifier of a run, as `fairad.load` returns it. Like `Predictor`, it is a context manager.

    Args:
        run: A classification run.
        device: `auto`, `cpu`, `cuda` or `mps`.

    Raises:
        InputError: The run has no stored classifier.
        RunError: A file of the run has changed, or DINOv2 differs from the one used in training.
    """

    def __init__(self, run: StoredRun, device: str) -> None:
        metadata = run.require_metadata()
        if CLASSIFIER_FILENAME not in metadata.files:
            raise InputError(
                f"Run {run.id} has no {CLASSIFIER_FILENAME}, since an older version of fairad created it. "
                "Run `fairad classify` again."
            )
        run.verify_files(name for name in metadata.files if name.endswith((".parquet", CLASSIFIER_FILENAME)))
        self._checkpoint = ClassifierCheckpoint.load(run.directory)
        classifier_rows = run.read_table("classifiers").to_pylist()
        self._parameters_by_target = {row["target"]: row for row in classifier_rows if is_deployed_model(row)}
        record_ids = [row["record_id"] for row in run.read_table("records").to_pylist() if row["status"] != "duplicate"]
        self._reference_ids = [record_ids[index] for index in self._checkpoint.retrieval_index.rows]
        self._embedder = _create_embedder(run, device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Do nothing: unlike a `Predictor`, a classifier has no resources to release."""

    def predict(self, images: PathLike | Sequence[PathLike] | Floats, *, heatmaps: PathLike | None = None) -> pa.Table:
        """Predict every target of the run.

        Args:
            images: Image files or directories. If the run used precomputed embeddings: an array, an `.npy` file or a
                table of embeddings.
            heatmaps: Must be None. It exists for compatibility with `Predictor.predict`.

        Returns:
            One row for each input: the class, confidence and abstention of each target, and the ids of the nearest
            training records.

        Raises:
            InputError: An input is unreadable or of the wrong type or shape, or `heatmaps` is set.
        """
        if heatmaps is not None:
            raise InputError("--heatmaps: a classifier produces no anomaly maps; remove the option.")
        if self._embedder:
            names, embeddings = _embed_image_files(images, self._embedder)
        else:
            names, embeddings = _read_embeddings(images, dimension=len(self._checkpoint.retrieval_index.mean))

        columns: dict[str, Any] = {"image": names}
        for target, predictions in self._predict_targets(embeddings).items():
            prefix = "" if target == "label" else f"{target}_"
            columns[target] = pa.array([prediction.label for prediction in predictions], pa.string())
            confidences = [prediction.confidence for prediction in predictions]
            columns[f"{prefix}confidence"] = pa.array(confidences, pa.float64())
            columns[f"{prefix}abstains"] = pa.array([prediction.abstains for prediction in predictions], pa.bool_())
        _, neighbor_indices = self._checkpoint.retrieval_index.find_nearest(embeddings, NEAREST_RECORD_COUNT)
        columns["nearest"] = ["|".join(self._reference_ids[index] for index in row) for row in neighbor_indices]
        return pa.table(columns)

    def _predict_targets(self, embeddings: Floats) -> dict[str, list[_Prediction]]:
        """Return the predictions by output column. `narrower` uses the head of each input's predicted label."""
        by_head = {target: self._apply_head(target, embeddings) for target in self._checkpoint.heads}
        by_column: dict[str, list[_Prediction]] = {
            target: by_head[target] for target in ("label", "period") if target in by_head
        }
        if any(target.startswith("narrower:") for target in by_head):
            by_column["narrower"] = []
            for index, label_prediction in enumerate(by_head["label"]):
                narrower_predictions = by_head.get(f"narrower:{label_prediction.label}")
                by_column["narrower"].append(narrower_predictions[index] if narrower_predictions else _Prediction())
        return by_column

    def _apply_head(self, target: str, embeddings: Floats) -> list[_Prediction]:
        parameters = self._parameters_by_target[target]
        logits = self._checkpoint.heads[target].compute_logits(embeddings)
        threshold = parameters["abstention_threshold"] or np.inf  # without a threshold, always abstain
        return [
            _Prediction(parameters["classes"][row.argmax()], float(row.max()), bool(row.max() < threshold))
            for row in compute_probabilities(logits, parameters["temperature"])
        ]


def _create_embedder(run: StoredRun, device: str) -> Dinov2Embedder | None:
    """Return the embedder with which `run` was trained, or None if it used precomputed embeddings."""
    metadata = run.require_metadata()
    if metadata.identity.model.startswith(PRECOMPUTED_MODEL_NAME):
        return None
    size: Any = metadata.identity.model.partition("[")[0].removeprefix("dinov2-")
    weights_file = to_optional_path(metadata.context.get("weights"))
    embedder = Dinov2Embedder(size, weights=weights_file, device=resolve_devices(device).torch)
    if not embedder.is_compatible_with(metadata.identity.implementation[MAIN_VARIANT]):
        raise RunError(
            f"The DINOv2 weights or preprocessing differ from those that run {run.id} was trained with. "
            "Run `fairad classify` again."
        )
    return embedder


def _embed_image_files(images: _ClassifierInput, embedder: Dinov2Embedder) -> _NamedEmbeddings:
    if isinstance(images, np.ndarray):
        raise InputError("images must be file paths, not an array: this classifier was trained on images.")
    files = find_image_files(images)

    def read_pixels(index: int) -> Array:
        return read_image(files[index], str(files[index]))

    # Report unreadable files before embedding, which is slow.
    map_or_raise(lambda index: read_pixels(index).shape, range(len(files)), "Checking images", "The input")
    embeddings = embed_images_uncached(embedder, len(files), read_pixels)
    return _NamedEmbeddings([normalize_unicode(str(file)) for file in files], embeddings)


def _read_embeddings(source: _ClassifierInput, dimension: int) -> _NamedEmbeddings:
    if isinstance(source, np.ndarray):
        batches = [_NamedEmbeddings([f"#{index}" for index in range(len(source))], source)]
    else:
        batches = [_read_embeddings_file(file) for file in find_image_files(source)]
    for _, embeddings in batches:
        if embeddings.shape[1:] != (dimension,) or not len(embeddings) or not np.isfinite(embeddings).all():
            raise InputError(
                f"This classifier takes rows of {dimension} finite numbers, got an array of shape {embeddings.shape}."
            )
    names = [name for batch in batches for name in batch.names]
    return _NamedEmbeddings(names, np.concatenate([batch.embeddings for batch in batches]))


def _read_embeddings_file(file: Path) -> _NamedEmbeddings:
    file_name = normalize_unicode(str(file))
    suffix = file.suffix.casefold()
    if suffix == ".npy":
        array = read_npy_embeddings(file)
        return _NamedEmbeddings([f"{file_name}#{index}" for index in range(len(array))], array)
    rows = read_rows(file, ()) if suffix in TABLE_SUFFIXES else []
    embeddings = read_precomputed_embeddings(rows, file, None) if rows else None
    if embeddings is None:
        raise InputError(
            f"{file} contains no embeddings. This classifier was trained on precomputed embeddings, "
            "so pass an .npy file or a table of them."
        )
    names = [row["id"] or row["image"] or f"{file_name}, row {row.number}" for row in rows]
    return _NamedEmbeddings(names, embeddings)
