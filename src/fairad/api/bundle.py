"""`fairad.bundle`: write the results to one small file that a reviewer can validate."""

import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import fairad
from fairad.runtime.arguments import PathLike
from fairad.runtime.output_files import OutputFile
from fairad_schemas.errors import FairadWarning, InputError, format_truncated_list
from fairad_warehouse.bundle import ExtractedBundle
from fairad_warehouse.bundle_privacy import find_personal_values
from fairad_warehouse.bundle_writer import write_bundle
from fairad_warehouse.catalog import open_catalog
from fairad_warehouse.files import compute_file_sha256
from fairad_warehouse.gate import Verdict
from fairad_warehouse.store import Warehouse


@dataclass(frozen=True)
class BundleResult:
    """A bundle that was written.

    Attributes:
        path: The ZIP file.
        byte_count: Its size.
        sha256: Its hash. Publish it separately, so that a reader can detect any later change.
        verdict: The result of the gate on the bundle, as its reader will see it.
    """

    path: Path
    byte_count: int
    sha256: str
    verdict: Verdict


def bundle(*, out: PathLike = "results.zip", warehouse: PathLike | None = None) -> BundleResult:
    """Write the tables of all runs and the gate's SQL to a ZIP file, without images, anomaly maps or weights.

    `validate`, `compare` and `sql` accept the file as `warehouse`. A run that fails the gate fails in the bundle too.

    Args:
        out: The file to write. An existing file is replaced only if this function wrote it.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.

    Returns:
        The file, its hash, and the result of the gate on it.

    Raises:
        InputError: If the warehouse has no runs, `out` cannot be replaced, or the bundle exceeds a size limit.

    Warns:
        FairadWarning: The results contain names or absolute paths that may identify their author.
    """
    store = Warehouse(warehouse)
    output_file = OutputFile(out, "--out", (".zip",))
    if not store.list_run_directories():
        raise InputError(f"{store.root} has no runs to bundle. Pass --warehouse, or create one with `fairad run`.")
    with tempfile.TemporaryDirectory() as directory:
        temporary_file = Path(directory, output_file.path.name)
        write_bundle(store, temporary_file, fairad.__version__)
        try:
            extracted_bundle = ExtractedBundle(temporary_file)
        except InputError as error:
            raise InputError(
                f"Cannot bundle {store.root}, since a reader would refuse it: {error.__cause__}."
            ) from error
        with open_catalog(extracted_bundle) as catalog:
            verdict = Verdict.from_catalog(catalog)
        output_file.write_bytes(temporary_file.read_bytes())
    if personal_values := find_personal_values(extracted_bundle):
        warnings.warn(
            f"{output_file.path} contains names or absolute paths that are part of the results, and may identify you: "
            f"{format_truncated_list(personal_values)}.",
            FairadWarning,
            stacklevel=2,
        )
    return BundleResult(
        output_file.path, output_file.path.stat().st_size, compute_file_sha256(output_file.path), verdict
    )
