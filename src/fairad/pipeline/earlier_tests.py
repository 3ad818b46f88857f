"""Compare a new test with the earlier tests in a warehouse: which labels have changed, and which tests it replaces."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fairad.data.hashed_manifest import HashedManifest
from fairad.leakage.groups import merge_groups
from fairad.pipeline.prepared_category import PreparedCategory
from fairad.pipeline.stored_model import StoredModel
from fairad_schemas.errors import RunError, pluralize_count
from fairad_schemas.identity import RunEvidence
from fairad_schemas.protocols import InspectionProtocol, is_on_validation
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.store import Warehouse

_REQUIRED_FILES = ("dataset_images.parquet", "split_manifest.parquet", "scores.parquet", "thresholds.parquet")

type _Row = dict[str, Any]
type _LabeledImages = Counter[tuple[str, bool]]
"""The number of images with each hash and label."""


@dataclass(frozen=True)
class EarlierTest:
    """A run of `test` or `run`."""

    run: StoredRun

    @cached_property
    def images(self) -> list[_Row]:
        """The test rows of `split_manifest`, in order."""
        return [row for row in self.run.read_table("split_manifest").to_pylist() if row["partition"] == "test"]

    @cached_property
    def scores(self) -> dict[str, _Row]:
        return {row["path"]: row for row in self.run.read_table("scores").to_pylist() if row["partition"] == "test"}

    @cached_property
    def excluded_hashes(self) -> set[str]:
        """The file hashes of the images that the model had seen, or whose groups it had seen."""
        rows = self.run.read_table("split_manifest").to_pylist()
        trained_hashes = {row["content_sha256"] for row in rows if row["partition"] in ("fit", "validation")}
        dataset_rows = self.run.read_table("dataset_images").to_pylist()
        return trained_hashes | {row["content_sha256"] for row in dataset_rows if row["dropped"]}

    @property
    def protocol(self) -> InspectionProtocol:
        return InspectionProtocol.from_parameters(self.run.parameters)

    def count_labeled_images(self, hash_column: str) -> _LabeledImages:
        return Counter((image[hash_column], image["is_anomaly"]) for image in self.images)

    def is_relabeled_by(self, manifest: HashedManifest) -> bool:
        """Whether `manifest` has only images of this test, and at least one of them with another label."""
        labeled_images = self.count_labeled_images("content_sha256")
        tested_hashes = {content_sha256 for content_sha256, _ in labeled_images}
        images = [image for image in manifest.images if image.content_sha256 not in self.excluded_hashes]
        return all(image.content_sha256 in tested_hashes for image in images) and any(
            (image.content_sha256, image.is_anomaly) not in labeled_images for image in images
        )

    def get_groups(self, manifest: HashedManifest) -> dict[str, str]:
        """Return this test's groups by the paths of `manifest`, whose own groups can join them but not split them."""
        stored_groups = {image["content_sha256"]: image["group_id"] for image in self.images}
        paths = [image.path for image in manifest.images]
        user_groups = [(image.path, image.given_group) for image in manifest.images]
        relation = [(image.path, stored_groups.get(image.content_sha256)) for image in manifest.images]
        return dict(zip(paths, merge_groups(paths, user_groups, relation), strict=True))

    def match_images(self, data: PreparedCategory) -> list[_Row] | None:
        """Return a distinct row of `images` for each test image of `data`, by pixel hash; None if one is missing."""
        images_by_hash = defaultdict(list)
        for image in reversed(self.images):
            images_by_hash[image["pixel_sha256"]].append(image)
        try:
            return [images_by_hash[data.image_metadata[path].pixel_sha256].pop() for path in data.split.test]
        except IndexError:
            return None


class EarlierTests:
    """The tests in a warehouse that are not retired, oldest first. Damaged tests are omitted: they fail the gate."""

    def __init__(self, warehouse: Warehouse, model: StoredModel) -> None:
        self._threshold = model.threshold.threshold
        self.model_tests: list[EarlierTest] = []
        """The tests of the model's fit, at any threshold."""
        self._contradicted_labels: set[tuple[str, bool]] = set()
        """Each file hash or pixel hash with a label, if a test of any model has that image with the other label."""
        test_sets = set()
        for run in _list_test_runs(warehouse):
            identity = run.require_metadata().identity
            evidence = identity.evidence
            is_same_fit = model.fit.id in (identity.fit_id, evidence.get("tested_threshold", {}).get("fit_id"))
            test_set = (identity.dataset_version, evidence.get("test_digest"))
            if test_set in test_sets and not is_same_fit:
                continue
            with suppress(RunError):
                run.verify_files(name for name in _REQUIRED_FILES if name in run.require_metadata().files)
                test = EarlierTest(run)
                test_sets.add(test_set)
                labels = test.count_labeled_images("content_sha256") | test.count_labeled_images("pixel_sha256")
                self._contradicted_labels |= {(sha256, not is_anomaly) for sha256, is_anomaly in labels} - labels.keys()
                if is_same_fit:
                    self.model_tests.append(test)

    def list_relabeled_paths(self, manifest: HashedManifest) -> list[str]:
        images = manifest.images
        return [image.path for image in images if (image.content_sha256, image.is_anomaly) in self._contradicted_labels]

    def build_evidence(self, data: PreparedCategory, may_replace: bool) -> RunEvidence:
        """Return what the identity of a test on `data` records about the earlier tests; nothing if they agree."""
        labeled_images: _LabeledImages = Counter()
        changed_paths: dict[bool, list[str]] = {False: [], True: []}
        for path in data.split.test:
            pixel_sha256 = data.image_metadata[path].pixel_sha256
            is_anomaly = data.get_sample(path).is_anomaly
            labeled_images[pixel_sha256, is_anomaly] += 1
            if (pixel_sha256, is_anomaly) in self._contradicted_labels:
                changed_paths[is_anomaly].append(path)
        omitted_errors = self._find_omitted_errors(data, labeled_images)
        replaceable_tests = self.model_tests if may_replace else []
        evidence: RunEvidence = {
            "replaced_tests": [test.run.id for test in replaceable_tests if self._is_replaced(test, labeled_images)],
            "to_normal": changed_paths[False],
            "to_anomalous": changed_paths[True],
            "omitted_false_positives": [image["path"] for image in omitted_errors if not image["is_anomaly"]],
            "omitted_false_negatives": [image["path"] for image in omitted_errors if image["is_anomaly"]],
        }
        return evidence if any(evidence.values()) else {}

    def _is_replaced(self, test: EarlierTest, labeled_images: _LabeledImages) -> bool:
        """A test that omits an image of `test` does not replace it, or omitting errors would remove them."""
        earlier_images = test.count_labeled_images("pixel_sha256")
        hashes = {pixel_sha256 for pixel_sha256, _ in labeled_images}
        return (
            test.run.read_table("thresholds")["threshold"].to_pylist() == [self._threshold]
            and all(pixel_sha256 in hashes for pixel_sha256, _ in earlier_images)
            and any(image not in labeled_images for image in earlier_images)
        )

    def _find_omitted_errors(self, data: PreparedCategory, labeled_images: _LabeledImages) -> list[_Row]:
        """Return the images that the model misclassifies in an overlapping test, and that `data` does not have."""
        hashes = {metadata.pixel_sha256 for metadata in data.image_metadata.values()}
        tested_hashes = {pixel_sha256 for pixel_sha256, _ in labeled_images}
        errors: dict[str, _Row] = {}
        for test in self.model_tests:
            if test.count_labeled_images("pixel_sha256") == labeled_images:
                break  # this is a repetition, and the later tests did not influence its images
            if any(image["pixel_sha256"] in tested_hashes for image in test.images):
                for image in test.images:
                    is_flagged = test.scores[image["path"]]["score"] > self._threshold
                    if is_flagged != image["is_anomaly"] and image["pixel_sha256"] not in hashes:
                        errors.setdefault(image["pixel_sha256"], image)
        return list(errors.values())


def describe_label_changes(evidence: RunEvidence) -> list[str]:
    messages = []
    if source_id := evidence.get("relabeled_run"):
        messages.append(f"Only labels differ from run {source_id[:8]}, so its scores and groups are reused.")
    if replaced_ids := evidence.get("replaced_tests"):
        short_ids = ", ".join(run_id[:8] for run_id in replaced_ids)
        messages.append(f"This test replaces {pluralize_count(len(replaced_ids), 'earlier test')}: {short_ids}.")
    elif source_id:
        messages.append("That run still counts, since it has other images too, or another threshold.")
    return messages


def _list_test_runs(warehouse: Warehouse) -> Iterator[StoredRun]:
    retired_ids = warehouse.get_retired_ids()
    runs = [run for run in warehouse.list_runs() if run.metadata and run.id not in retired_ids]
    for run in sorted(runs, key=lambda run: run.require_metadata().published_at):
        identity = run.require_metadata().identity
        is_test = "stressed_run" not in identity.evidence and not is_on_validation(identity.protocol)
        if identity.study == InspectionProtocol.study and is_test:
            yield run
