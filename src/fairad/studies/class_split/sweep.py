"""The stages of protocol class-split-v1 in one feature space. A round is the evaluation of one held-out class."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from fairad.neighbors.class_index import ClassNeighborIndex
from fairad.runtime import progress
from fairad.runtime.tensors import resolve_torch_device
from fairad.runtime.workers import Worker
from fairad.studies.class_split.design import ClassSplitDesign
from fairad.studies.class_split.feature_spaces import FeatureSpace
from fairad.studies.class_split.scorers import BuiltinScorers, ScoreColumns
from fairad.studies.class_split.user_components import (
    ScorersByName,
    UserComponent,
    run_user_representation,
    run_user_scorer,
)
from fairad.studies.class_split.vae import compute_latent_means
from fairad_schemas.arrays import Array, Floats, Ints
from fairad_schemas.digests import compute_text_digest
from fairad_schemas.tables import class_split as tables
from fairad_schemas.tables.common import Metrics
from fairad_stats import class_split as diagnostics
from fairad_stats.estimate import Estimate
from fairad_warehouse.staging import RunTransaction

_Row = dict[str, Any]


def compute_neighborhood_leakage(
    features: Array, class_ids: Ints, group_ids: Ints, k: int, device: torch.device
) -> tuple[Floats, Ints]:
    """Return each sample's leakage, and the indices of its `k` nearest neighbors outside its group.

    The leakage of a sample is the fraction of those neighbors that have another class.
    """
    # For a count of n, `all_neighbors` has 2n columns.
    neighbors = ClassNeighborIndex(features, class_ids, device).find_neighbors(None, (k + 1) // 2, group_ids)
    neighbor_indices = neighbors.all_neighbors.indices[:, :k]
    return (class_ids[neighbor_indices] != class_ids[:, None]).mean(axis=1), neighbor_indices


class ClassSplitSweep:
    def __init__(
        self, transaction: RunTransaction, design: ClassSplitDesign, space: FeatureSpace, samples: Array, device: str
    ) -> None:
        self._transaction = transaction
        self._design = design
        self._space = space
        self._samples = samples
        self._device = resolve_torch_device(device)
        self._seed = transaction.identity.seed

    def run(self, scorers: ScorersByName, on_leakage: Callable[[Estimate, float], None]) -> None:
        """Execute all stages and publish the run."""
        design = self._design
        transaction = self._transaction
        transaction.run_stage(
            "split", lambda: transaction.write_table(tables.ClassSamples, design.build_sample_table())
        )

        space_fit_rows = []
        if self._space.is_trainable:
            for class_id in range(len(design.class_names)):
                stage_name = f"{self._space_learner_name} {class_id}"
                space_fit_rows.append(transaction.run_stage(stage_name, partial(self._train_space, class_id)))

        leakage_row, chance_row = transaction.run_stage("leakage", self._measure_leakage)
        on_leakage(Estimate(leakage_row["value"]), chance_row["value"])

        metric_rows = [leakage_row, chance_row]
        if not design.protocol.leakage_only:
            metric_rows += transaction.run_stage("sweep", lambda: self._evaluate_rounds(scorers, space_fit_rows))
        transaction.write_table(Metrics, metric_rows)
        transaction.publish_run(design.dataset.name, {}, split_seed=design.protocol.split_seed)

    def close(self) -> None:
        if "_worker" in vars(self):  # do not start a worker only to close it
            self._worker.close()

    @cached_property
    def _worker(self) -> Worker:
        return Worker("your scorer or representation")

    @property
    def _space_learner_name(self) -> str:
        return "representation" if self._space.user_component else "vae"

    @cached_property
    def _fixed_features(self) -> Array:
        """The features of a space that is not trainable."""
        component = self._space.user_component
        if component is None:
            return self._samples
        return self._worker.call(run_user_representation, component.spec, self._samples, None, self._seed)

    def _get_latents_file(self, held_out_class: int) -> Path:
        return self._transaction.directory / f"latents-{held_out_class}.npy"

    def _load_round_features(self, held_out_class: int) -> Array:
        if not self._space.is_trainable:
            return self._fixed_features
        return np.asarray(np.load(self._get_latents_file(held_out_class)))

    def _train_space(self, held_out_class: int) -> _Row:
        """Train the space for one round, save the features of all samples, and return the `class_fits` row."""
        train_indices = self._design.get_normal_train_indices(held_out_class)
        samples = self._samples
        if component := self._space.user_component:
            latents = self._worker.call(run_user_representation, component.spec, samples, train_indices, self._seed)
        else:
            latents = compute_latent_means(samples, train_indices, self._space.vae_settings, self._seed, self._device)
        np.save(self._get_latents_file(held_out_class), latents)
        return self._build_fit_row(held_out_class, self._space_learner_name)

    def _measure_leakage(self) -> list[_Row]:
        """Write `class_leakage`, and return the metric rows of L_k and of its chance level."""
        design = self._design
        indices = design.leakage_indices
        round_names = design.class_names if self._space.is_trainable else [None]
        round_tables = [
            self._build_leakage_table(self._load_round_features(class_id), class_name)
            for class_id, class_name in enumerate(round_names)
        ]
        self._transaction.write_table(tables.ClassLeakage, pa.concat_tables(round_tables))
        sample_leakage = np.mean([table["leakage"].to_numpy() for table in round_tables], axis=0)
        return [
            {"metric": "leakage", "value": float(sample_leakage.mean())},
            {"metric": "chance_leakage", "value": diagnostics.compute_chance_leakage(design.class_ids[indices])},
        ]

    def _build_leakage_table(self, features: Array, held_out_name: str | None) -> pa.Table:
        design = self._design
        indices = design.leakage_indices
        k = design.protocol.k
        leakage, neighbor_indices = compute_neighborhood_leakage(
            features[indices], design.class_ids[indices], design.group_ids[indices], k, self._device
        )
        sample_indices = design.sample_indices[indices]
        return pa.table(
            {
                "held_out": pa.repeat(pa.scalar(held_out_name, pa.string()), len(indices)),
                "sample": sample_indices,
                "neighbours": pa.FixedSizeListArray.from_arrays(sample_indices[neighbor_indices].ravel(), k),
                "leakage": leakage,
            }
        )

    def _evaluate_rounds(self, scorers: ScorersByName, space_fit_rows: list[_Row]) -> list[_Row]:
        """Write the fits, scores and AUROCs of all rounds, and return the metric rows of the diagnostic rates."""
        design = self._design
        fit_rows = list(space_fit_rows)
        score_tables = []
        auroc_rows = []
        class_names = progress.track_progress(design.class_names, "Holding each class out", len(design.class_names))
        for class_id, class_name in enumerate(class_names):
            if self._space.is_trainable or class_id == 0:  # otherwise the features, and so the neighbors, are unchanged
                features = self._load_round_features(class_id)
                builtin_scorers = self._create_builtin_scorers(features, class_id)
            for scorer_name, component in scorers.items():
                if component:
                    columns = self._run_user_scorer(component, features, class_id)
                else:
                    columns = getattr(builtin_scorers, f"score_{scorer_name}")(class_id, self._seed)
                auroc = self._estimate_auroc(columns["score"], class_id)
                auroc_rows.append(_build_auroc_row(class_name, scorer_name, auroc))
                fit_rows.append(self._build_fit_row(class_id, scorer_name))
                score_tables.append(self._build_score_table(class_name, scorer_name, columns))

        self._transaction.write_table(tables.ClassFits, fit_rows)
        self._transaction.write_table(tables.ClassScores, pa.concat_tables(score_tables))
        self._transaction.write_table(tables.ClassAurocs, auroc_rows)
        aurocs = np.reshape([row["auroc"] for row in auroc_rows], (len(design.class_names), len(scorers))).T
        rates = diagnostics.compute_diagnostic_rates(aurocs, design.protocol.epsilon)
        return [{"metric": name, "value": float(rate)} for name, rate in rates.items()]

    def _create_builtin_scorers(self, features: Array, held_out_class: int) -> BuiltinScorers:
        design = self._design
        if self._space.is_trainable:  # these features serve one round, so the held-out class need not be searched
            train_indices = design.get_normal_train_indices(held_out_class)
        else:
            train_indices = design.train_indices
        return BuiltinScorers(
            features, design.class_ids, train_indices, design.test_indices, design.protocol, self._device
        )

    def _run_user_scorer(self, component: UserComponent, features: Array, held_out_class: int) -> ScoreColumns:
        train_features = features[self._design.get_normal_train_indices(held_out_class)]
        test_features = features[self._design.test_indices]
        scores = self._worker.call(run_user_scorer, component.spec, train_features, test_features, self._seed)
        return {"score": scores, "basis": scores}

    def _estimate_auroc(self, scores: Floats, held_out_class: int) -> Estimate:
        design = self._design
        is_anomaly = design.class_ids[design.test_indices] == held_out_class
        return diagnostics.estimate_class_auroc(scores, is_anomaly, design.group_ids[design.test_indices])

    def _build_fit_row(self, held_out_class: int, learner_name: str) -> _Row:
        design = self._design
        sample_indices = design.sample_indices[design.get_normal_train_indices(held_out_class)].tolist()
        return {
            "held_out": design.class_names[held_out_class],
            "learner": learner_name,
            "samples": len(sample_indices),
            "samples_digest": compute_text_digest(",".join(map(str, sample_indices))),
        }

    def _build_score_table(self, held_out_name: str, scorer_name: str, columns: ScoreColumns) -> pa.Table:
        sample_indices = self._design.sample_indices
        row_count = len(self._design.test_indices)
        nearest = sample_indices[columns["nearest"]] if "nearest" in columns else pa.nulls(row_count, pa.int64())
        return pa.table(
            {
                "held_out": pa.repeat(held_out_name, row_count),
                "scorer": pa.repeat(scorer_name, row_count),
                "sample": sample_indices[self._design.test_indices],
                "score": columns["score"],
                "basis": columns["basis"],
                "density": columns.get("density", pa.nulls(row_count, pa.float64())),
                "nearest": nearest,
            }
        )


def _build_auroc_row(held_out_name: str, scorer_name: str, auroc: Estimate) -> _Row:
    low, high = auroc.interval or (None, None)
    return {"held_out": held_out_name, "scorer": scorer_name, "auroc": auroc.value, "ci_low": low, "ci_high": high}
