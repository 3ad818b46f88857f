"""`fairad.class_split`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fairad.data.classification_dataset import ClassificationDataset, ClassificationSource, read_classification_dataset
from fairad.data.images import compute_pixel_sha256
from fairad.embeddings.dinov2 import Dinov2Embedder
from fairad.provenance.discovered_files import execute_with_discovered_files
from fairad.provenance.source_digest import IMAGE_LIBRARIES, compute_source_digest, get_library_versions
from fairad.provenance.user_code import DiscoveredFiles
from fairad.runtime.arguments import DEFAULT_SEED, PathLike, ensure_list, to_optional_path, validate_seeds
from fairad.runtime.config import Overrides, get_section_keys, load_settings
from fairad.runtime.devices import resolve_devices
from fairad.runtime.results import Outcome, RunResult, build_run_result, execute_run, log_outcome
from fairad.studies.class_split.design import ClassSplitDesign, build_class_split_design
from fairad.studies.class_split.feature_spaces import BUILTIN_SPACES, FeatureSpace, SampleReader
from fairad.studies.class_split.user_components import (
    REPRESENTATION_INTERFACE,
    SCORER_INTERFACE,
    ScorersByName,
    get_settings_sections,
    resolve_user_components,
)
from fairad_schemas.arrays import Array
from fairad_schemas.errors import InputError
from fairad_schemas.identity import RunIdentity, format_model_label
from fairad_schemas.protocols import ClassSplitProtocol
from fairad_schemas.settings import Dinov2Settings, VaeSettings
from fairad_schemas.tables.class_split import BUILTIN_SCORERS
from fairad_stats.estimate import Estimate
from fairad_warehouse.staging import RunTransaction
from fairad_warehouse.store import Warehouse

LeakageCallback = Callable[[str, Estimate, float], None]
"""Receives the name of a feature space, its L_k and the chance level of L_k."""

_DETAIL_VIEWS = ("leakage_by_class", "leakage_matrix", "class_aurocs", "class_sizes", "rates_by_scorer")


def class_split(
    data: PathLike,
    *,
    spaces: Any = (),
    scorers: Any = (),
    label: str = "label",
    embeddings: PathLike | None = None,
    groups: PathLike | None = None,
    skip: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    leakage_only: bool = False,
    seed: int = DEFAULT_SEED,
    settings: Overrides = (),
    config: PathLike | None = None,
    device: str = "auto",
    warehouse: PathLike | None = None,
    on_scan: Callable[[list[str]], None] = lambda _: None,
    on_leakage: LeakageCallback = lambda *_: None,
) -> RunResult:
    """Measure class leakage (L_k), then evaluate scorers with each class held out as the anomaly.

    Args:
        data: A directory with one subdirectory per class, a table, IDX files, CIFAR batches, `.npz` or Parquet.
        spaces: Feature spaces, with one run for each: `pixel`, `vae`, `dinov2`, `embedding`, `module:Class` or an
            instance. Default: `embedding` if the data has embeddings, otherwise `pixel`.
        scorers: `knn`, `iforest`, `lof`, `module:Class` or instances. Default: the three built-in scorers.
        label: The table column that contains the classes.
        embeddings: An `.npy` file of precomputed embeddings, with one row for each table row.
        groups: A `path,group` table that says which samples show the same part.
        skip: Directory names, labels or glob patterns to ignore.
        keep: Directories to accept as classes although their name or size is unusual.
        leakage_only: Stop after L_k, and train nothing.
        seed: The seed of the Isolation Forest, the VAE and custom components, never of the split.
        settings: Setting overrides, such as `{"protocol.k": 5}`.
        config: A TOML file of settings.
        device: `auto`, `cpu`, `cuda` or `mps`.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.
        on_scan: Receives a list of messages about the dataset, before it is used.
        on_leakage: Receives the name of each space, its L_k and the chance level, before its sweep starts.

    Returns:
        The outcome and metrics of each run, with the gate's verdict. A failed run does not stop the others.

    Raises:
        InputError: An argument or the dataset is invalid.
    """
    store = Warehouse(warehouse)
    (seed,) = validate_seeds(seed)
    device = resolve_devices(device).torch
    space_requests = ensure_list(spaces)
    scorer_requests = ensure_list(scorers) or list(BUILTIN_SCORERS)

    sections = get_settings_sections(space_requests, BUILTIN_SPACES)
    sections |= get_settings_sections(scorer_requests, BUILTIN_SCORERS)
    sections |= get_section_keys(protocol=ClassSplitProtocol, vae=VaeSettings, dinov2=Dinov2Settings)
    overrides = load_settings(sections, to_optional_path(config), settings)
    protocol = ClassSplitProtocol.from_overrides(overrides["protocol"], leakage_only=leakage_only)
    vae_settings = VaeSettings.parse_section(overrides["vae"], "vae")
    dinov2_settings = Dinov2Settings.parse_section(overrides["dinov2"], "dinov2")

    scorers_by_name = {} if protocol.leakage_only else _resolve_scorers(scorer_requests, overrides, device)
    source = ClassificationSource.from_options(data, skip, keep, embeddings)
    embedder = Dinov2Embedder(dinov2_settings.size, weights=dinov2_settings.weights, device=device)
    pixel_space = FeatureSpace("pixel", embedder, vae_settings, source.embeddings_file)
    feature_spaces = _resolve_spaces(space_requests, pixel_space, overrides, device)
    for space in feature_spaces:
        if protocol.leakage_only and space.is_trainable:
            raise InputError(f"--leakage-only trains nothing, so it cannot be combined with --space {space.name}.")

    dataset = read_classification_dataset(source, label)
    if groups:
        dataset = dataset.merge_groups_from_file(Path(groups))
    on_scan(dataset.format_summary())
    if not feature_spaces:
        feature_spaces = [pixel_space if dataset.embeddings is None else replace(pixel_space, name="embedding")]
    _validate_space_inputs(feature_spaces, dataset)

    # Read the samples of all spaces first, so that an input error is raised before any run is stored.
    reader = SampleReader(build_class_split_design(dataset, protocol), store)
    space_inputs = [reader.read_samples(space) for space in feature_spaces]

    def run_space(space: FeatureSpace, design: ClassSplitDesign, samples: Array, files: DiscoveredFiles) -> Outcome:
        space = replace(space, user_component=space.user_component and space.user_component.extend_with_files(files))
        run_scorers = {name: scorer and scorer.extend_with_files(files) for name, scorer in scorers_by_name.items()}

        def run_sweep(transaction: RunTransaction) -> None:
            from fairad.studies.class_split.sweep import ClassSplitSweep  # a cache hit does not need its torch

            with closing(ClassSplitSweep(transaction, design, space, samples, device)) as sweep:
                sweep.run(run_scorers, partial(on_leakage, space.name))

        return execute_run(store, _build_run_identity(design, space, run_scorers, seed, device), run_sweep)

    outcomes = []
    for space, (design, samples) in zip(feature_spaces, space_inputs, strict=True):
        components = filter(None, (space.user_component, *scorers_by_name.values()))
        model_key = [component.spec.location_key for component in components]
        base_id = _build_run_identity(design, space, scorers_by_name, seed, device).id
        outcome = execute_with_discovered_files(store, model_key, base_id, partial(run_space, space, design, samples))
        outcomes.append(log_outcome(store, outcome))
    return build_run_result(store, outcomes, "class_split_runs", "class_split_metrics", detail_views=_DETAIL_VIEWS)


def _resolve_scorers(requests: Sequence[Any], overrides: Mapping[str, dict[str, Any]], device: str) -> ScorersByName:
    builtin_scorers: ScorersByName = {name: None for name in BUILTIN_SCORERS if name in requests}
    return builtin_scorers | resolve_user_components(requests, BUILTIN_SCORERS, SCORER_INTERFACE, overrides, device)


def _resolve_spaces(
    requests: Sequence[Any], template: FeatureSpace, overrides: Mapping[str, dict[str, Any]], device: str
) -> list[FeatureSpace]:
    components = resolve_user_components(requests, BUILTIN_SPACES, REPRESENTATION_INTERFACE, overrides, device)
    builtin_spaces = [replace(template, name=name) for name in BUILTIN_SPACES if name in requests]
    user_spaces = [replace(template, name=name, user_component=component) for name, component in components.items()]
    return builtin_spaces + user_spaces


def _validate_space_inputs(spaces: list[FeatureSpace], dataset: ClassificationDataset) -> None:
    for space in spaces:
        if space.name == "embedding" and dataset.embeddings is None:
            raise InputError(
                f"--space embedding: {dataset.name} holds images, not embeddings. Add them with --embeddings."
            )
        if space.name != "embedding" and not space.user_component and not dataset.images:
            raise InputError(f"--space {space.name}: {dataset.name} holds embeddings, not images.")


def _build_run_identity(
    design: ClassSplitDesign, space: FeatureSpace, scorers: ScorersByName, seed: int, device: str
) -> RunIdentity:
    dataset = design.dataset
    changed_settings = dict(space.non_default_settings)
    if scorers and tuple(scorers) != BUILTIN_SCORERS:
        changed_settings["scorers"] = "+".join(scorers)

    implementation = get_library_versions("fairad", "torch", *IMAGE_LIBRARIES)
    implementation = implementation | {"run_source": compute_source_digest(__name__)}
    if space.name == "dinov2":
        implementation["weights"] = space.dinov2.name
    if dataset.embeddings is not None and (space.name == "embedding" or not dataset.images):
        implementation["embeddings"] = compute_pixel_sha256(dataset.embeddings)
    implementation["device"] = device

    components = scorers | {space.name: space.user_component}
    return RunIdentity.from_protocol(
        design.protocol,
        dataset_version=design.dataset_version,
        category=dataset.name,
        model=format_model_label(space.name, changed_settings),
        settings=changed_settings,
        seed=seed,
        evidence={
            "split_seed": design.protocol.split_seed,
            "samples": design.split_digest,
            "space": space.name,
            "space_learns": space.is_trainable,
            "scorers": list(scorers),
            "space_settings": space.vae_settings.model_dump() if space.name == "vae" else {},
            "own_parts": {name: component.get_evidence() for name, component in components.items() if component},
        },
        implementation=implementation,
    )
