"""Time reading a warehouse of 1,000 runs, and publishing one more run to it.

    python benchmarks/many_runs.py [RUNS]

The runs are copies of one PatchCore run on bottle, with different categories, model names and seeds.
"""

import os
import shutil
import sys

import pyarrow as pa

import fairad
from fairad.data.synthetic import generate_synthetic_category
from fairad_schemas.identity import ThresholdIdentity
from fairad_warehouse.files import create_file_record, write_parquet
from fairad_warehouse.store import Warehouse
from harness import BOTTLE_DIRECTORY, create_temporary_directory, measure_cli, measure_cli_best_of_three, print_result

_CATEGORY_COUNT = 15
_MODEL_COUNT = 5


def copy_artifact(artifact, identity, warehouse, column_values, **metadata_fields):
    """Copy a stored fit or run under a new identity. Files other than tables and metadata are hard-linked."""
    metadata = artifact.require_metadata()
    directory = warehouse.get_artifact_directory(identity)
    table_filenames = [filename for filename in metadata.files if filename.endswith(".parquet")]
    rewritten_filenames = [artifact.metadata_file, *table_filenames]
    shutil.copytree(artifact.directory, directory, copy_function=os.link, ignore=lambda *_: rewritten_filenames)
    for filename in table_filenames:
        table = artifact.read_table(filename.removesuffix(".parquet"))
        for column in column_values.keys() & set(table.column_names):
            values = pa.repeat(column_values[column], len(table))
            table = table.set_column(table.column_names.index(column), column, values)
        write_parquet(directory / filename, table)
    files = metadata.files | {filename: create_file_record(directory / filename) for filename in table_filenames}
    new_metadata = metadata.model_copy(update={"identity": identity, "files": files, **metadata_fields})
    (directory / artifact.metadata_file).write_text(new_metadata.model_dump_json())


def publish_copies(source_warehouse, run_id, target_warehouse, copy_count):
    run = source_warehouse.find_run(run_id)
    fit = source_warehouse.get_fit_for_run(run)
    (threshold,) = run.read_table("thresholds").to_pylist()
    for index in range(copy_count):
        labels = {
            "category": f"part {index % _CATEGORY_COUNT}",
            "model": f"model {index // _CATEGORY_COUNT % _MODEL_COUNT}",
            "seed": index // (_CATEGORY_COUNT * _MODEL_COUNT),
        }
        fit_identity = fit.metadata.identity.model_copy(update=labels)
        evidence = run.metadata.identity.evidence | {"fit_id": fit_identity.id}
        run_identity = run.metadata.identity.model_copy(update=labels | {"evidence": evidence})
        threshold_id = ThresholdIdentity(fit_id=fit_identity.id, rule=threshold["rule"], level=threshold["level"]).id
        column_values = labels | {"fit_id": fit_identity.id, "run_id": run_identity.id, "threshold_id": threshold_id}
        copy_artifact(fit, fit_identity, target_warehouse, column_values, fit_id=fit_identity.id)
        copy_artifact(run, run_identity, target_warehouse, column_values, run_id=run_identity.id)
    target_warehouse.staging_directory.mkdir(exist_ok=True)


def benchmark_queries(warehouse, label):
    print_result(
        f"{label}: first sql, which builds the database", measure_cli("sql", "FROM summary", "--warehouse", warehouse)
    )
    query = "SELECT model, avg(pixel_aupimo) FROM summary GROUP BY ALL"
    print_result(f"{label}: sql", measure_cli_best_of_three("sql", query, "--warehouse", warehouse))
    measurements = [measure_cli("validate", "--warehouse", warehouse) for _ in range(3)]
    print_result(f"{label}: validate, three times", "; ".join(map(str, measurements)))


def main(run_count=1000):
    label = f"{run_count} runs"
    with create_temporary_directory() as directory:
        small_warehouse = Warehouse(directory / "small")
        large_warehouse = Warehouse(directory / "large")
        (run_id,) = fairad.run(BOTTLE_DIRECTORY, models="patchcore", warehouse=small_warehouse.root).run_ids
        publish_copies(small_warehouse, run_id, large_warehouse, int(run_count))
        benchmark_queries(large_warehouse.root, label)

        dataset = generate_synthetic_category(
            directory / "washer", train_count=40, normal_test_count=10, count_per_defect_type=4, image_size=64
        )
        arguments = ("run", dataset, "--model", "patchcore", "--set", "input_size=64", "--warehouse")
        baseline_seconds = measure_cli(*arguments, small_warehouse.root).seconds
        seconds = measure_cli(*arguments, large_warehouse.root).seconds
        print_result(f"{label}: overhead of one more run", f"{seconds - baseline_seconds:.2f} s")

        report_warehouse = Warehouse(directory / "matrix")
        report_file = directory / "report.html"
        publish_copies(small_warehouse, run_id, report_warehouse, _CATEGORY_COUNT * _MODEL_COUNT)
        measurement = measure_cli("report", "--out", report_file, "--warehouse", report_warehouse.root)
        print_result(
            f"report of {_CATEGORY_COUNT} categories × {_MODEL_COUNT} models",
            f"{measurement}, {report_file.stat().st_size / 1e6:.1f} MB",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
