"""Read and write anomaly maps in MVTec's submission layout: one file per image, at the image's relative path."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import numpy as np
import tifffile

from fairad.data.images import MAX_MEGAPIXELS, MAX_PIXEL_COUNT
from fairad_schemas.arrays import Array
from fairad_schemas.errors import InvalidFileError
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.tabular import format_csv

MAP_SUFFIXES = (".tiff", ".tif", ".npy")


def sanitize_relative_path(path: str) -> PurePosixPath:
    """Replace `..` and a leading `/`, so that `path` cannot escape the directory that it is joined to."""
    return PurePosixPath(*("__" if name in ("..", "/") else name for name in PurePosixPath(path).parts))


def get_map_names(paths: Iterable[str]) -> dict[str, str]:
    """Return each image's map path without the map suffix. The image suffix is kept only to avoid a collision."""
    full_names = {path: str(sanitize_relative_path(path)) for path in paths}
    stems = {path: str(PurePosixPath(name).with_suffix("")) for path, name in full_names.items()}
    name_counts = Counter(name.casefold() for name in (*stems.values(), *full_names.values()))
    return {path: stem if name_counts[stem.casefold()] == 1 else full_names[path] for path, stem in stems.items()}


def read_map(file: Path) -> Array:
    try:
        if file.suffix.casefold() == ".npy":
            values = np.load(file, mmap_mode="r", allow_pickle=False)
            _validate_map_shape(file, values.shape)
        else:
            with tifffile.TiffFile(file) as tiff:
                _validate_map_shape(file, tiff.series[0].shape)
                values = tiff.asarray()
    except (OSError, ValueError, EOFError, IndexError) as error:
        raise InvalidFileError(str(file), f"cannot be read ({error})") from error
    if values.dtype.kind not in "fiu" or not np.isfinite(values).all():
        raise InvalidFileError(str(file), "holds values that are not finite numbers")
    return np.asarray(values if values.ndim == 2 else values.squeeze())


def write_map(file: Path, anomaly_map: Array) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(file, anomaly_map)


def export_run_maps(run: StoredRun, output_directory: Path) -> None:
    """Write the run's maps and scores in the format that `fairad import` reads."""
    map_names = get_map_names(run.read_table("dataset_images")["path"].to_pylist())
    map_directory = output_directory / "maps"
    if run.parameters["one_model"] != "true":  # the paths of a multi-class run already start with their category
        map_directory /= sanitize_relative_path(run.require_metadata().identity.category)
    for reference in run.read_table("map_refs").to_pylist():
        if reference["kind"] == "map":
            anomaly_map = np.load(run.directory / reference["file"])
            write_map(map_directory / f"{map_names[reference['path']]}.tiff", anomaly_map)
    scores = run.read_table("scores").select(["path", "partition", "score"])
    (output_directory / "scores.csv").write_text(format_csv(scores), encoding="utf-8")


def _validate_map_shape(file: Path, shape: tuple[int, ...]) -> None:
    if len(shape) != 2 and sum(length > 1 for length in shape) != 2:
        raise InvalidFileError(str(file), f"has the shape {shape}, but a map must be two-dimensional")
    if not 0 < np.prod(shape) <= MAX_PIXEL_COUNT:
        cause = f"has the shape {shape}, but a map must have from 1 pixel to {MAX_MEGAPIXELS} megapixels"
        raise InvalidFileError(str(file), cause)
