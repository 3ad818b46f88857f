"""The pipeline of `fairad test` and `fairad diff`: test stored models on the groups that none of them has seen."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache

from fairad.data.hashed_manifest import HashedManifest, build_hashed_manifest
from fairad.data.manifest import Sample
from fairad.data.splitters.unseen import UnseenSplitter
from fairad.detectors.base import Detector
from fairad.detectors.process import DetectorProcess
from fairad.leakage.repeated_frames import Thumbnail
from fairad.pipeline.data_summary import summarize_prepared_category
from fairad.pipeline.earlier_tests import EarlierTest, EarlierTests, describe_label_changes
from fairad.pipeline.image_cache import create_scratch_directory
from fairad.pipeline.manual_threshold import read_manual_threshold, record_manual_threshold
from fairad.pipeline.memory_estimate import check_evaluation_memory
from fairad.pipeline.model_loading import load_stored_model
from fairad.pipeline.model_resolution import resolve_model
from fairad.pipeline.prepare import CachePrefill, DataConfig, prepare_category
from fairad.pipeline.prepared_category import ImageProvider, PreparedCategory
from fairad.pipeline.request import DataRequest
from fairad.pipeline.sample_selection import select_test_samples
from fairad.pipeline.score_sources import DetectorScoreSource, RelabeledScoreSource
from fairad.pipeline.split_validation import validate_split
from fairad.pipeline.stored_model import StoredModel
from fairad.pipeline.stored_model_run import execute_stored_model_run
from fairad.pipeline.training_overlap import (
    TRAINING_PARTITIONS,
    find_training_images,
    load_training_thumbnails,
    read_seen_images,
)
from fairad.runtime.results import Outcome
from fairad_schemas.errors import InputError, format_truncated_list, raise_if_errors
from fairad_schemas.metadata import SeenImage
from fairad_schemas.protocols import InspectionProtocol, is_on_validation
from fairad_warehouse.gate import get_accepted_run_ids, require_accepted_run
from fairad_warehouse.store import Warehouse

_MISSING_TRAINING_IMAGES_WARNING = (
    "Neither the model's training images nor their thumbnails are available, so only exact copies are recognised, "
    "and this test shows no requirement as met. Test in the warehouse that has the fit."
)
_INHERITED_PARAMETERS = {
    "resolution",
    "pixel_quantile",
    "aupimo_fpr_lower",
    "aupimo_fpr_upper",
    "aupimo_num_thresholds",
    "resamples",
}
"""A test with corrected labels takes these from the earlier test, unless the user sets them."""


@dataclass(frozen=True)
class _ExcludedImages:
    """What identifies the images that any of the tested models has seen."""

    seen_images: frozenset[SeenImage]
    thumbnails: list[Thumbnail] | None
    """None if those of one model are unavailable."""


class ModelTester:
    """Tests each of the models in `names` on the same images of `request`."""

    def __init__(self, names: Sequence[str], request: DataRequest, warehouse: Warehouse, device: str) -> None:
        self._request = request
        self._warehouse = warehouse
        self._device = device
        self._protocol, values = request.resolve_settings()
        self._user_parameters = set(values["protocol"])
        for parameter in InspectionProtocol.THRESHOLD_PARAMETERS:
            if parameter in self._user_parameters:
                raise InputError(f"--set protocol.{parameter}: the threshold is frozen with the model.")
        self.models = [_open_accepted_model(name, warehouse) for name in names]
        fit_category_name = self.models[0].run.require_metadata().identity.category
        category = select_test_samples(request.load_dataset().categories, fit_category_name)
        self._manifest = build_hashed_manifest(category)
        self._excluded = _collect_excluded_images(self.models, warehouse)

    def run_test(self, model: StoredModel, detector: Detector | None = None, reports_scan: bool = True) -> Outcome:
        """Test one of `models`. If only labels differ from an earlier test, reuse its scores and load no detector."""
        earlier_tests = EarlierTests(self._warehouse, model)
        source_test = self._find_relabeled_test(earlier_tests)
        unmasked_paths = _list_unmasked_paths(self._manifest, earlier_tests) if not self._protocol.image_only else []
        protocol = self._build_protocol(model, source_test, has_unmasked_images=bool(unmasked_paths))
        with ExitStack() as stack:

            @cache
            def get_process() -> DetectorProcess:
                return stack.enter_context(load_stored_model(model, self._device, detector, may_defer=True))

            if source_test is None:
                get_process()  # reports an invalid device or detector before the data is prepared
            scratch_directory = stack.enter_context(create_scratch_directory(self._warehouse))
            config = DataConfig(
                self._request,
                protocol,
                self._warehouse,
                region=model.preprocessing.region,
                prefill=CachePrefill(scratch_directory, [model.preprocessing]),
                before_decoding=None if source_test else lambda _: get_process().load(),
                white_level=model.preprocessing.white_level,
                reference_thumbnails=self._excluded.thumbnails,
                find_reference_images=self._find_reference_images,
            )
            data = self._prepare_data(config, source_test)
            check_evaluation_memory(data)
            image_provider = ImageProvider(data, scratch_directory, [model.preprocessing])
            evidence = earlier_tests.build_evidence(data, may_replace=len(self.models) == 1)
            source: RelabeledScoreSource | DetectorScoreSource | None = None
            if source_test and (source := RelabeledScoreSource.from_test(source_test, model.fit, image_provider)):
                evidence["relabeled_run"] = source_test.run.id
            if reports_scan:
                messages = summarize_prepared_category(data, protocol) + describe_label_changes(evidence)
                if unmasked_paths:
                    messages.append(
                        "There are no pixel metrics, since these images are now anomalous and have no mask: "
                        f"{format_truncated_list(unmasked_paths)}."
                    )
                if self._excluded.thumbnails is None and data.protocol.unlinked:
                    messages.append(_MISSING_TRAINING_IMAGES_WARNING)
                self._request.report_scan(messages)
            source = source or DetectorScoreSource(get_process(), model.fit, image_provider)
            context = self._request.source.to_context()
            return execute_stored_model_run(self._warehouse, model, source, context, evidence)

    def _find_relabeled_test(self, earlier_tests: EarlierTests) -> EarlierTest | None:
        # The groups of an earlier test were not searched for near-duplicates of another model's images.
        if len(self.models) > 1:
            return None
        candidates = [test for test in earlier_tests.model_tests if test.is_relabeled_by(self._manifest)]
        for test in sorted(candidates, key=lambda test: (test.protocol.unlinked, test.protocol.image_only)):
            if test.run.is_intact() and get_accepted_run_ids(self._warehouse, [test.run.id]):
                return test
        return None

    def _build_protocol(
        self, model: StoredModel, source_test: EarlierTest | None, has_unmasked_images: bool
    ) -> InspectionProtocol:
        region = model.preprocessing.region
        image_only = self._protocol.image_only or has_unmasked_images
        parameters = {"region": region and region.mask_digest, "image_only": image_only}
        if source_test:
            source = source_test.protocol
            parameters |= source.model_dump(include=_INHERITED_PARAMETERS - self._user_parameters)
            parameters |= {"image_only": image_only or source.image_only, "unlinked": source.unlinked}
        return self._protocol.model_copy(update=parameters)

    def _prepare_data(self, config: DataConfig, source_test: EarlierTest | None) -> PreparedCategory:
        manifest = self._manifest
        seen_images = self._excluded.seen_images
        if source_test is None:
            return prepare_category(manifest, UnseenSplitter(seen_images), config)
        excluded_hashes = source_test.excluded_hashes
        excluded_paths = frozenset(image.path for image in manifest.images if image.content_sha256 in excluded_hashes)
        config = replace(config, stored_groups=source_test.get_groups(manifest))
        data = prepare_category(manifest, UnseenSplitter(seen_images, excluded_paths), config)
        raise_if_errors(data.category.name, validate_split(data))
        return data

    def _find_reference_images(self) -> Mapping[Sample, str]:
        samples_by_hash = {
            pixel_sha256: replace(sample, path=f"{sample.path}#{index}" if index else sample.path)
            for index, model in reversed(list(enumerate(self.models)))
            for sample, pixel_sha256 in find_training_images(model.run).items()
        }
        return {sample: pixel_sha256 for pixel_sha256, sample in samples_by_hash.items()}


def _open_accepted_model(name: str, warehouse: Warehouse) -> StoredModel:
    resolved = resolve_model(name, warehouse)
    run_id = resolved.run.id
    if not resolved.is_path:
        require_accepted_run(warehouse, run_id, "its model is not tested")
    return StoredModel(resolved, warehouse)


def _collect_excluded_images(models: Sequence[StoredModel], warehouse: Warehouse) -> _ExcludedImages:
    seen_images: set[SeenImage] = set()
    thumbnails: list[Thumbnail] | None = []
    for model in models:
        seen_images |= read_seen_images(model.run, TRAINING_PARTITIONS)
        if is_on_validation(model.run.require_metadata().identity.protocol):  # these images selected its settings
            seen_images |= read_seen_images(model.run, ["test"])
        if model.threshold.rule == "by_hand":
            record = read_manual_threshold(model.run.directory)
            record = record or record_manual_threshold(warehouse, model.fit, model.threshold.threshold)
            seen_images.update(record.tested_before)
        model_thumbnails = load_training_thumbnails(model.run, model.fit, warehouse)
        thumbnails = None if thumbnails is None or model_thumbnails is None else [*thumbnails, *model_thumbnails]
    return _ExcludedImages(frozenset(seen_images), thumbnails)


def _list_unmasked_paths(manifest: HashedManifest, earlier_tests: EarlierTests) -> list[str]:
    """Return the images that were relabeled as anomalous and have no mask, if other images have one."""
    category = manifest.category
    relabeled_paths = set(earlier_tests.list_relabeled_paths(manifest)) if category.has_masks else set()
    samples = [sample for sample in category.samples if sample.path in relabeled_paths]
    return [sample.path for sample in samples if sample.is_anomaly and not sample.masks]
