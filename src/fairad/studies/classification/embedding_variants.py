"""The embeddings on which classifiers are fitted: DINOv2 and its ablations, or precomputed embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from sklearn.preprocessing import StandardScaler

from fairad.data.images import compute_pixel_sha256
from fairad.data.manifest import normalize_unicode
from fairad.embeddings.cache import Embedder, embed_images
from fairad.embeddings.color_texture import ColorTextureEmbedder
from fairad.embeddings.dinov2 import Dinov2Embedder
from fairad.studies.classification.records import ClassificationRecord
from fairad_schemas.arrays import Floats
from fairad_schemas.errors import InputError
from fairad_schemas.identity import format_model_label
from fairad_schemas.protocols import ClassificationProtocol
from fairad_schemas.tables.classification import MAIN_VARIANT
from fairad_warehouse.store import Warehouse

PRECOMPUTED_MODEL_NAME = "embedding"


@dataclass(frozen=True)
class EmbeddingVariants:
    records: Sequence[ClassificationRecord]
    reference_embedder: Dinov2Embedder
    embeddings_file: Path | None
    protocol: ClassificationProtocol
    warehouse: Warehouse

    def __post_init__(self) -> None:
        if self.protocol.ablations and self._is_precomputed:
            raise InputError("--ablations varies DINOv2, so it cannot be combined with precomputed embeddings.")

    @property
    def model_name(self) -> str:
        if self._is_precomputed:
            settings = {"file": normalize_unicode(self.embeddings_file.stem)} if self.embeddings_file else {}
            return format_model_label(PRECOMPUTED_MODEL_NAME, settings)
        return format_model_label(f"dinov2-{self.reference_embedder.size}", self.reference_embedder.changed_settings)

    def get_near_duplicate_embeddings(self) -> Floats:
        """Return DINOv2 embeddings if there are images, so that groups do not depend on the embedding under test."""
        if not self._is_precomputed:
            return self._main_embeddings
        is_search_enabled = self.protocol.duplicate_cosine or self.protocol.duplicate_detail
        if self.records[0].image_file and is_search_enabled:
            return self._embed_records(self.reference_embedder)
        return np.asarray(StandardScaler().fit_transform(self._main_embeddings))

    def get_variant_fingerprints(self) -> dict[str, str]:
        """Return, for each variant, a string that changes whenever its embeddings may change."""
        if self._is_precomputed:
            fingerprints = {MAIN_VARIANT: compute_pixel_sha256(self._main_embeddings)}
        else:
            fingerprints = {MAIN_VARIANT: self.reference_embedder.name}
        return fingerprints | {variant: embedder.name for variant, embedder in self._ablation_embedders.items()}

    def compute_variant_embeddings(self) -> dict[str, Floats]:
        embeddings = {MAIN_VARIANT: self._main_embeddings}
        for variant, embedder in self._ablation_embedders.items():
            embeddings[variant] = self._embed_records(embedder)
        return embeddings

    @property
    def _is_precomputed(self) -> bool:
        return self.records[0].embedding is not None

    @cached_property
    def _main_embeddings(self) -> Floats:
        if self._is_precomputed:
            return np.array([record.embedding for record in self.records])
        return self._embed_records(self.reference_embedder)

    @cached_property
    def _ablation_embedders(self) -> dict[str, Embedder]:
        if not self.protocol.ablations:
            return {}
        reference = self.reference_embedder
        other_size_embedder = Dinov2Embedder("small" if reference.size == "base" else "base", device=reference.device)
        return {
            "ablation:centre_crop": replace(reference, framing="centre_crop"),
            "ablation:greyscale": replace(reference, framing="greyscale"),
            f"ablation:dinov2_{other_size_embedder.size}": other_size_embedder,
            "ablation:colour_and_texture": ColorTextureEmbedder(),
        }

    def _embed_records(self, embedder: Embedder) -> Floats:
        hashes = [record.content_sha256 for record in self.records]
        return embed_images(embedder, self.warehouse, hashes, lambda index: self.records[index].read_image())
