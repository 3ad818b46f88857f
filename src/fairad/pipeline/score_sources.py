"""Score sources: each supplies the test scores and anomaly maps of a run."""

import shutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, override

import numpy as np
import pyarrow.compute as pc

from fairad.detectors.process import DetectorProcess
from fairad.metrics.aupimo import PimoCurvePoint
from fairad.metrics.pixel import PixelEvaluationMetadata, PixelMetricsResult
from fairad.metrics.pixel_test_set import PerImagePixelMetrics
from fairad.pipeline.earlier_tests import EarlierTest
from fairad.pipeline.map_store import MapStore
from fairad.pipeline.map_writer import get_held_out_map_name, get_map_name
from fairad.pipeline.prepared_category import ImageProvider
from fairad.pipeline.worker_tasks import NO_MAPS_MESSAGE, ImageScores, score_test_images
from fairad.runtime.latency import select_latency_sample
from fairad_schemas.arrays import Floats
from fairad_schemas.errors import RunError
from fairad_schemas.identity import RunIdentity
from fairad_schemas.profiles import Profile
from fairad_stats.estimate import Estimate
from fairad_warehouse.reader import StoredFit, StoredRun, open_run
from fairad_warehouse.staging import write_profile
from fairad_warehouse.store import Warehouse


class ScoreSource(ABC):
    split_stage_name: ClassVar[str] = "split"
    score_stage_name: ClassVar[str] = "score"

    @abstractmethod
    def write_ground_truth(self, map_store: MapStore) -> None:
        """Write the masks and previews of the test images."""

    @abstractmethod
    def score_images(self, map_store: MapStore) -> ImageScores:
        """Return the test scores, and write the validation and test maps."""

    def compute_pixel_metrics(self, map_store: MapStore, bootstrap_weights: Floats) -> PixelMetricsResult:
        return map_store.create_reader().compute_pixel_metrics(bootstrap_weights)


@dataclass(frozen=True)
class DetectorScoreSource(ScoreSource):
    """Scores the test images with a detector."""

    process: DetectorProcess
    fit: StoredFit
    image_provider: ImageProvider
    embedding_cache_directory: Path | None = None

    @property
    def device(self) -> str:
        return self.process.device

    @override
    def write_ground_truth(self, map_store: MapStore) -> None:
        map_store.write_ground_truth(self.image_provider.populate_cache())

    @override
    def score_images(self, map_store: MapStore) -> ImageScores:
        split = map_store.data.split
        validation_writers = map_store.create_writers("validation")
        for position, path in enumerate(split.validation):
            if path in validation_writers:
                held_out_file = self.fit.directory / get_held_out_map_name(position)
                if not held_out_file.exists():
                    raise RunError(NO_MAPS_MESSAGE)
                validation_writers[path].write_map(np.load(held_out_file))
        scores, latency = self.process.call_task(
            score_test_images,
            self.image_provider.get_images(split.test, self.process.preprocessing),
            list(map_store.create_writers("test").values()),
            self.embedding_cache_directory,
            repeats_timing=not map_store.data.protocol.stress,
        )
        write_profile(map_store.run_directory / StoredRun.profile_file, Profile(latency=latency))
        return scores


@dataclass(frozen=True)
class CachedScoreSource(ScoreSource):
    """Copies the scores, maps and pixel metrics of a stored run that differs only in its threshold rule."""

    split_stage_name = "lists"
    score_stage_name = "copy scores"
    run: StoredRun

    @override
    def write_ground_truth(self, map_store: MapStore) -> None:
        """`score_images` copies it together with the maps."""

    @override
    def score_images(self, map_store: MapStore) -> ImageScores:
        for name in self.run.require_metadata().files:
            if not name.endswith(".parquet"):
                destination = map_store.run_directory / name
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.run.directory / name, destination)
        scores = self._read_test_scores()
        (freeze,) = self.run.read_table("freezes").to_pylist()
        return ImageScores(
            started_at=freeze["first_test_at"],
            scores=scores["score"],
            unbatched_scores=scores["score_alone"],
            unbatched_map_differences=scores["map_change_alone"],
            latency_ms=freeze["latency_ms"],
        )

    @override
    def compute_pixel_metrics(self, map_store: MapStore, bootstrap_weights: Floats) -> PixelMetricsResult:
        run = self.run
        replicates = {row["metric"]: np.array(row["replicates"]) for row in run.read_table("resamples").to_pylist()}
        metrics = {
            row["metric"]: Estimate(row["value"], (row["ci_low"], row["ci_high"]), replicates.get(row["metric"]))
            for row in run.read_table("metrics").to_pylist()
            if "pixel_" in row["metric"]
        }
        pixel_scores = run.read_table("pixel_scores")
        (metadata,) = run.read_table("pixel_evaluation").drop_columns("run_id").to_pylist()
        scores = self._read_test_scores()
        aupimo_by_path = dict(zip(scores["path"], scores["aupimo"], strict=True))
        return PixelMetricsResult(
            metrics=metrics,
            per_image=[
                PerImagePixelMetrics(**row) for row in pixel_scores.drop_columns(["run_id", "path"]).to_pylist()
            ],
            per_image_aupimo=[aupimo_by_path[path] for path in pixel_scores["path"].to_pylist()],
            metadata=PixelEvaluationMetadata(**metadata),
            pimo_curve=[PimoCurvePoint(row["fpr"], row["tpr"]) for row in run.read_table("pimo_curve").to_pylist()],
        )

    def _read_test_scores(self) -> dict[str, list[Any]]:
        return dict(self.run.read_table("scores").filter(pc.field("partition") == "test").to_pydict())


@dataclass(frozen=True)
class RelabeledScoreSource(ScoreSource):
    """Copies the scores and maps of an earlier test of the same fit, whose images had other labels."""

    score_stage_name = "copy scores"
    run: StoredRun
    score_rows: list[dict[str, Any]]
    """The row of the earlier `scores` for each test image."""
    image_provider: ImageProvider
    device: str

    @classmethod
    def from_test(cls, test: EarlierTest, fit: StoredFit, image_provider: ImageProvider) -> Self | None:
        """Return None if `test` lacks a score, a map or a batch independence measurement that the new run needs."""
        protocol = image_provider.data.protocol
        images = test.match_images(image_provider.data)
        has_maps = protocol.image_only or protocol.resolution == test.protocol.resolution
        if images is None or not has_maps or not test.run.has_reproducible_scores:
            return None
        rows = [test.scores[image["path"]] for image in images]
        if sum(row["score_alone"] is not None for row in rows) != len(select_latency_sample(rows)):
            return None
        test_device = test.run.require_metadata().identity.implementation.get("device")
        return cls(test.run, rows, image_provider, test_device or str(fit.require_metadata().identity.device))

    @override
    def write_ground_truth(self, map_store: MapStore) -> None:
        map_store.write_ground_truth(self.image_provider.populate_cache())

    @override
    def score_images(self, map_store: MapStore) -> ImageScores:
        rows = self.score_rows
        is_image_only = map_store.data.protocol.image_only
        for writer, row in zip(map_store.create_writers("test").values(), rows, strict=True):
            map_file = self.run.directory / get_map_name("test", row["position"])
            if not is_image_only or map_file.exists():
                writer.write_map(np.load(map_file))
        write_profile(map_store.run_directory / StoredRun.profile_file, self.run.read_profile())
        (freeze,) = self.run.read_table("freezes").to_pylist()
        return ImageScores(
            started_at=freeze["first_test_at"],
            scores=[row["score"] for row in rows],
            unbatched_scores=[row["score_alone"] for row in rows],
            unbatched_map_differences=[None if is_image_only else row["map_change_alone"] for row in rows],
            latency_ms=freeze["latency_ms"],
        )


def find_cached_scores(warehouse: Warehouse, identity: RunIdentity) -> CachedScoreSource | None:
    """Return the stored run with the same scoring digest as `identity`, or None. Skip retired and corrupt runs."""
    # A run that replaces a retired one must compute its own scores.
    if identity.replaces or not (warehouse.fits_directory / str(identity.fit_id)).exists():
        return None
    retired_ids = warehouse.get_retired_ids()
    for directory in warehouse.list_run_directories():
        if directory.parent.name == identity.protocol or directory.name in retired_ids:
            continue
        run = open_run(directory)
        scoring_digest = run.metadata.identity.evidence.get("scoring") if run.metadata else None
        if scoring_digest == identity.evidence["scoring"] and run.is_intact():
            return CachedScoreSource(run)
    return None
