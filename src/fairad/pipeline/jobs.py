"""A job is one model and seed on one prepared category."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairad.detectors.preprocessing import Preprocessing
from fairad.detectors.process import DetectorProcess
from fairad.detectors.serialization import DetectorCheckpoint
from fairad.detectors.spec import DetectorSpec
from fairad.pipeline import worker_tasks
from fairad.pipeline.image_cache import CachedImage
from fairad.pipeline.prepared_category import ImageProvider, PreparedCategory
from fairad.runtime.workers import Worker, WorkerPool
from fairad_schemas.digests import compute_text_digest
from fairad_schemas.errors import RunError
from fairad_schemas.identity import FitIdentity
from fairad_warehouse.reader import MODEL_DIRECTORY_NAME
from fairad_warehouse.store import Warehouse


@dataclass(frozen=True)
class RunContext:
    """What all jobs of a command share."""

    warehouse: Warehouse
    scratch_directory: Path
    specs: tuple[DetectorSpec, ...]
    workers: WorkerPool
    dataset_context: dict[str, Any]
    """Stored with each run, to read the dataset again."""
    caches_embeddings: bool
    """True if several seeds or folds embed the same images."""
    stale_fit_ids: frozenset[str] = frozenset()
    """With `--force`, the fits that were stored when the command started."""
    worker_name: str | None = None
    """If set, all specs share one worker, so that it imports their framework once."""
    reserved_run_ids: frozenset[str] = frozenset()
    """The runs of other model versions. They are no cache hits for `fit`, since each version has a run of its own."""

    def resolve_fit_identity(self, identity: FitIdentity) -> FitIdentity:
        """Set `replaces` until the id is that of no retired or stale fit, and of none that `--force` has replaced."""
        excluded_ids = self.warehouse.get_retired_ids() | self.stale_fit_ids
        while True:
            successor = identity.model_copy(update={"replaces": identity.id})
            if identity.id not in excluded_ids and not self.warehouse.get_artifact_directory(successor).exists():
                return identity
            identity = successor

    def get_worker(self, spec: DetectorSpec) -> Worker:
        """Start the worker if necessary. It imports its framework in the background."""
        return self.workers.get_worker(self.worker_name or spec.label, (*spec.preload_modules, worker_tasks.__name__))


def list_stale_fit_ids(warehouse: Warehouse, is_forced: bool) -> frozenset[str]:
    return frozenset(directory.name for directory in warehouse.list_fit_directories()) if is_forced else frozenset()


@dataclass(frozen=True)
class Job:
    data: PreparedCategory
    spec: DetectorSpec
    seed: int
    context: RunContext
    pilot_run_ids: tuple[str, ...] = ()

    @property
    def preprocessing(self) -> Preprocessing:
        return self.data.build_preprocessing(self.spec)

    @property
    def image_provider(self) -> ImageProvider:
        preprocessings = {self.data.build_preprocessing(spec) for spec in self.context.specs}
        return ImageProvider(self.data, self.context.scratch_directory, preprocessings)

    @property
    def embedding_cache_directory(self) -> Path | None:
        if not self.context.caches_embeddings:
            return None
        return self.image_provider.cache.directory / compute_text_digest(self.spec.label)[:16]

    def get_worker(self) -> Worker:
        return self.context.get_worker(self.spec)

    def get_images(self, paths: list[str]) -> list[CachedImage]:
        return self.image_provider.get_images(paths, self.preprocessing)

    def create_fit_request(self, paths: list[str]) -> worker_tasks.FitRequest:
        return worker_tasks.FitRequest(
            self.spec, self.preprocessing, self.get_images(paths), self.seed, self.embedding_cache_directory
        )

    def open_detector(self, fit_directory: Path) -> DetectorProcess:
        """Return a new instance from the saved files, so that all scores come from exactly what was stored."""
        spec = self.spec
        checkpoint = DetectorCheckpoint(
            spec.factory, fit_directory / MODEL_DIRECTORY_NAME, self.preprocessing, spec.device, spec.user_code
        )
        return DetectorProcess(checkpoint, spec.label, self.get_worker())

    def resolve_pixel_hashes(self, paths: list[str], array_digests: list[str]) -> list[str]:
        """Return the pixel hash of the image behind each array that the worker really loaded for `paths`."""
        source_hashes = self.image_provider.cache.read_source_hashes()
        pixel_hashes = []
        for path, array_digest in zip(paths, array_digests, strict=True):
            candidates = source_hashes[array_digest]  # different images may resize to the same array
            if not candidates:
                raise RunError(f"The model was given pixels for {path} that come from no image of the dataset.")
            expected_hash = self.data.image_metadata[path].pixel_sha256
            pixel_hashes.append(expected_hash if expected_hash in candidates else min(candidates))
        return pixel_hashes
