"""Edit a published run or its fit, as a bug or a person might, and update the recorded file hashes to match."""

import json
from functools import cache

import duckdb
import numpy as np
import pyarrow.parquet as pq

from fairad_warehouse.files import create_file_record

RUN_METADATA = "metadata.json"
FIT_METADATA = "fit.json"


@cache
def _get_database():
    return duckdb.connect(config={"threads": 1})


class RunEditor:
    def __init__(self, run_directory):
        self.run_directory = run_directory
        self.run_id = run_directory.name
        fit_id = json.loads((run_directory / RUN_METADATA).read_text())["identity"]["evidence"].get("fit_id")
        self.fit_directory = run_directory.parents[1] / "fits" / fit_id if fit_id else run_directory

    def get_file_path(self, name):
        run_file = self.run_directory / name
        return run_file if run_file.exists() else self.fit_directory / name

    def write_file(self, name, content, update_hash=True):
        """Replace an existing file with `content`: bytes, a NumPy array or an Arrow table."""
        file = self.get_file_path(name)
        file.unlink()  # it is a hard link into the fixture
        if isinstance(content, bytes):
            file.write_bytes(content)
        elif isinstance(content, np.ndarray):
            np.save(file, content)
        else:
            pq.write_table(content, file)
        if update_hash:
            self._update_hashes([name])

    def write_tables(self, tables, update_hash=True):
        """Replace each table by name, and rewrite each metadata file only once."""
        for name, table in tables.items():
            self.write_file(f"{name}.parquet", table, update_hash=False)
        if update_hash:
            self._update_hashes([f"{name}.parquet" for name in tables])

    def update_metadata(self, edit, name=RUN_METADATA):
        metadata = json.loads(self.get_file_path(name).read_text())
        edit(metadata)
        self.write_file(name, json.dumps(metadata).encode(), update_hash=False)

    def list_table_names(self):
        files = [*self.run_directory.glob("*.parquet"), *self.fit_directory.glob("*.parquet")]
        return sorted({file.stem for file in files})

    def read_table(self, name):
        with pq.ParquetFile(self.get_file_path(f"{name}.parquet")) as file:
            return file.read(use_threads=False)

    def compute_changed_tables(self, statements):
        """Run SQL `statements` on in-memory copies of the tables, and return those that changed, by name."""
        originals = {name: self.read_table(name) for name in self.list_table_names() if name in statements}
        with _get_database().cursor() as database:
            database.execute("BEGIN")  # rolled back when the cursor closes
            for name, table in originals.items():
                database.from_arrow(table).create(name)
            database.execute(statements)
            results = {name: database.sql(f"FROM {name}").to_arrow_table() for name in originals}
        changed_tables = {}
        for name, table in results.items():
            if table.to_pylist() != originals[name].to_pylist():
                changed_tables[name] = table if "ALTER" in statements else table.cast(originals[name].schema)
        assert changed_tables, f"the statements change no table: {statements}"
        return changed_tables

    def execute_sql(self, statements, update_hash=True):
        """Run SQL `statements` on the tables, and store those that changed."""
        self.write_tables(self.compute_changed_tables(statements), update_hash)

    def replace_array(self, name, array):
        self.write_file(name, array)
        sha256 = create_file_record(self.run_directory / name).sha256
        self.execute_sql(f"UPDATE map_refs SET sha256 = '{sha256}' WHERE file = '{name}'")

    def swap_maps(self):
        """Swap the anomaly maps of the first two test images."""
        names = ["maps/test/00000.npy", "maps/test/00001.npy"]
        maps = [np.load(self.run_directory / name) for name in names]
        for name, anomaly_map in zip(names, reversed(maps), strict=True):
            self.replace_array(name, anomaly_map)

    def _update_hashes(self, names):
        records_by_metadata_name = {}
        for name in names:
            file = self.get_file_path(name)
            metadata_name = RUN_METADATA if file == self.run_directory / name else FIT_METADATA
            records_by_metadata_name.setdefault(metadata_name, {})[name] = create_file_record(file).model_dump()
        for metadata_name, records in records_by_metadata_name.items():
            self.update_metadata(lambda metadata, records=records: metadata["files"].update(records), metadata_name)
