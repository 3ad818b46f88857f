"""Python names that stored data contains. Changing an expected value here breaks users' warehouses and exports."""

import ast
import importlib.util
from pathlib import Path

import pytest

import fairad
from fairad.detectors import registry
from fairad_schemas.tables import STUDY_TABLES
from fairad_schemas.tables.common import Runs
from fairad_schemas.tables.fit import FIT_TABLES
from fairad_schemas.tables.inspection import Parity

TABLE_NAMES = [
    "breakdown", "class_aurocs", "class_fits", "class_leakage", "class_samples", "class_scores",
    "classification_metrics", "classifiers", "dataset_images", "fit_images", "fits", "fold_images", "freezes",
    "good_looks", "held_out_scores", "ledger", "map_refs", "metrics", "notes", "painted_scores", "parameters", "parity",
    "periods", "pilots", "pimo_curve", "pixel_evaluation", "pixel_scores", "predictions", "record_links",
    "record_splits", "records", "resamples", "retrievals", "runs", "scores", "seen_images", "split_manifest", "stages",
    "thresholds", "tuning",
]  # fmt: skip


@pytest.mark.parametrize(
    ("class_path", "stored_class_path"),
    [
        (registry.PATCHCORE_CLASS_PATH, "fairad.detectors.patchcore:PatchCore"),
        (registry.CAE_CLASS_PATH, "fairad.detectors.cae:Cae"),
        (registry.FUSION_CLASS_PATH, "fairad.detectors.fusion:Fusion"),
        (registry.ANOMALIB_ADAPTER_CLASS_PATH, "fairad.detectors.anomalib_adapter:AnomalibDetector"),
    ],
)
def test_built_in_detector_is_defined_at_its_stored_class_path(class_path, stored_class_path):
    """The loader requires the `class` statement in that file, so a re-export is not enough."""
    assert class_path == stored_class_path
    module, class_name = stored_class_path.split(":")
    tree = ast.parse(Path(importlib.util.find_spec(module).origin).read_bytes())
    assert class_name in [node.name for node in tree.body if isinstance(node, ast.ClassDef)]


@pytest.mark.parametrize(
    ("class_name", "module"),
    [
        ("Detector", "fairad.detectors.base"),
        ("MemoryBank", "fairad.detectors.base"),
        ("FairadError", "fairad_schemas.errors"),
        ("FairadWarning", "fairad_schemas.errors"),
        ("InputError", "fairad_schemas.errors"),
        ("RunError", "fairad_schemas.errors"),
    ],
)
def test_class_in_script_fingerprints_keeps_its_module(class_name, module):
    """A script class's fingerprint includes the module and name of its bases and of the globals that it reads."""
    public_class = getattr(fairad, class_name)
    assert (public_class.__module__, public_class.__qualname__) == (module, class_name)


def test_tables_keep_their_names():
    tables = {Parity, *FIT_TABLES}.union(*STUDY_TABLES.values())
    assert sorted(table.get_table_name() for table in tables) == TABLE_NAMES


def test_table_name_is_independent_of_class_name():
    class RenamedTable(Runs):
        pass

    assert RenamedTable.get_file_name() == "runs.parquet"
