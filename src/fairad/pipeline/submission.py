"""Read and validate the scores and maps that `fairad import` receives."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from fairad.data.dataset import Dataset
from fairad.data.filesystem import compute_relative_path, iter_files_recursively
from fairad.data.map_files import MAP_SUFFIXES, get_map_names, read_map, sanitize_relative_path
from fairad.data.row_matching import match_rows_to_images
from fairad.data.splitters.multi_class import qualify_name
from fairad.data.tables import parse_numeric_column, read_rows
from fairad.metrics.normalization import detect_per_image_normalization
from fairad.pipeline.prepared_category import PreparedCategory
from fairad.runtime.threads import map_collecting_errors
from fairad_schemas.digests import compute_short_digest
from fairad_schemas.errors import InputError, ValidationIssue, raise_if_errors
from fairad_warehouse.files import compute_file_sha256

_SPLIT_HINT = "`fairad split` writes the lists of images."

type ScoresByCategory = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Submission:
    """The outputs for one category, by path. They cover all test images, and all or none of the validation images."""

    data: PreparedCategory
    map_files: dict[str, Path]
    map_hashes: dict[str, str]
    scores: dict[str, float]

    def compute_digest(self, paths: list[str]) -> str:
        return compute_short_digest([[self.map_hashes.get(path), self.scores.get(path)] for path in paths])


@dataclass(frozen=True)
class _MapSummary:
    path: str
    peak: float
    sha256: str


def read_scores_table(file: Path, dataset: Dataset) -> ScoresByCategory:
    rows = read_rows(file, ("path", "score"))
    values = parse_numeric_column([row["score"] for row in rows])
    values_by_row = {row.number: value for row, value in zip(rows, values, strict=True)}
    scores: ScoresByCategory = defaultdict(dict)
    issues = []
    for category_name, matches in match_rows_to_images(rows, dataset, file, "--scores").items():
        for path, row in matches:
            score = values_by_row[row.number]
            if path in scores[category_name]:
                issues.append(ValidationIssue(path, f"has a second score in row {row.number}"))
            elif score is not None:
                scores[category_name][path] = score
            elif row["score"]:
                subject = f"the score '{row['score']}' in row {row.number}"
                hint = "Write all scores in one format, as 1.5 or as 1,5, with no thousands separator."
                issues.append(ValidationIssue(subject, "is not a finite number", hint))
    raise_if_errors(f"--scores {file}", issues)
    return scores


def read_submission(
    data: PreparedCategory, maps_directory: Path | None, scores_table: ScoresByCategory | None, is_only_category: bool
) -> Submission:
    """Collect the outputs for one category. Without `scores_table`, an image's score is the maximum of its map."""
    errors: list[ValidationIssue | InputError] = []
    map_files: dict[str, Path] = {}
    if maps_directory:
        category_directory = maps_directory / sanitize_relative_path(data.category.name)
        is_flat = is_only_category and not category_directory.is_dir()
        map_files, issues = _find_map_files(data, maps_directory if is_flat else category_directory)
        errors += issues

    def summarize_map(path: str) -> _MapSummary:
        return _MapSummary(path, float(read_map(map_files[path]).max()), compute_file_sha256(map_files[path]))

    summaries, read_errors = map_collecting_errors(summarize_map, list(map_files), "Reading maps")
    errors += read_errors
    if scores_table is None or not data.protocol.image_only:
        errors += _validate_raw_maps([map_files[summary.path] for summary in summaries], maps_directory)
    if scores_table is None:
        scores = {summary.path: summary.peak for summary in summaries}
    else:
        table_scores = scores_table[data.category.name]
        paths = (*data.split.validation, *data.split.test)
        scores = {path: table_scores[path] for path in paths if path in table_scores}
        errors += [ValidationIssue(path, "has no score", _SPLIT_HINT) for path in _find_missing_paths(data, scores)]
    raise_if_errors(f"The import for {data.category.name}", errors)
    return Submission(data, map_files, {summary.path: summary.sha256 for summary in summaries}, scores)


def assign_split_variants(submissions: list[Submission], variants: list[PreparedCategory]) -> list[Submission]:
    """Pair each submission with its category's result from `apply_split_variants`."""
    if not variants[0].pooled_categories:
        return [replace(submission, data=data) for submission, data in zip(submissions, variants, strict=True)]
    pooled = Submission(variants[0], {}, {}, {})
    for submission in submissions:
        name = submission.data.category.name
        pooled.map_files.update(_qualify_keys(name, submission.map_files))
        pooled.map_hashes.update(_qualify_keys(name, submission.map_hashes))
        pooled.scores.update(_qualify_keys(name, submission.scores))
    missing_paths = _find_missing_paths(pooled.data, pooled.scores)
    cause = "has no score, and one threshold needs them all"
    raise_if_errors("--one-model", [ValidationIssue(path, cause) for path in missing_paths])
    return [replace(pooled, data=data) for data in variants]


def _qualify_keys[T](category_name: str, values: dict[str, T]) -> dict[str, T]:
    return {qualify_name(category_name, path): value for path, value in values.items()}


def _validate_raw_maps(files: list[Path], directory: Path | None) -> list[ValidationIssue]:
    statistic_name = detect_per_image_normalization(map(read_map, files), len(files))
    if statistic_name is None:
        return []
    cause = f"share one {statistic_name}: they were normalised image by image, or clipped, and are not comparable"
    hint = "Save the raw floating-point maps, before any scaling."
    return [ValidationIssue(f"the {len(files)} maps in {directory}", cause, hint)]


def _find_map_files(data: PreparedCategory, directory: Path) -> tuple[dict[str, Path], list[ValidationIssue]]:
    files_by_name = defaultdict(list)
    if directory.is_dir():
        for file in iter_files_recursively(directory, MAP_SUFFIXES):
            files_by_name[compute_relative_path(directory, file.with_suffix(""))].append(file)
    map_names = get_map_names(data.sample_indices)
    assigned_names = set(map_names.values())
    map_files = {}
    issues = []
    for path in (*data.split.validation, *data.split.test):
        files = files_by_name.get(map_names[path])
        name_with_suffix = str(sanitize_relative_path(path))  # as in 001.png.tiff
        if not files and name_with_suffix not in assigned_names:
            files = files_by_name.get(name_with_suffix)
        if files:
            map_files[path] = files[0]
            if len(files) > 1:
                issues.append(ValidationIssue(path, "has several maps", "Keep one."))
    issues += [
        ValidationIssue(f"there is no map {directory / map_names[path]}.tiff", "or .npy", _SPLIT_HINT)
        for path in _find_missing_paths(data, map_files)
    ]
    return map_files, issues


def _find_missing_paths(data: PreparedCategory, present_paths: Collection[str]) -> list[str]:
    required_paths = list(data.split.test)
    if any(path in present_paths for path in data.split.validation):
        required_paths += data.split.validation
    return [path for path in required_paths if path not in present_paths]
