"""A new protocol is one `Splitter`. This file defines one, and changes nothing else."""

from dataclasses import dataclass

import fairad
from fairad.data.dataset import DataSource
from fairad.data.splitters.base import Split, SplitResult
from fairad.detectors.selection import DetectorSelection
from fairad.pipeline.benchmark import BenchmarkConfig, run_benchmark
from fairad.pipeline.request import DataRequest
from fairad_warehouse.store import Warehouse
from helpers import get_check_ids
from toy_detectors import MeanImage


@dataclass(frozen=True)
class ChronologicalSplitter:
    """Calibrates on the last training images, in path order."""

    validation_count: int
    required_checks = ()

    def split(self, data):
        train_paths = [sample.path for sample in data.category.samples if sample.split == "train"]
        test_paths = [sample.path for sample in data.category.samples if sample.split == "test"]
        split = Split(train_paths[: -self.validation_count], train_paths[-self.validation_count :], test_paths)
        return SplitResult(split, data.protocol.model_copy(update={"splitter": f"last_{self.validation_count}"}))


def run_splitter(dataset, splitter, groups=None):
    config = BenchmarkConfig(Warehouse(), DetectorSelection([MeanImage()]))
    return run_benchmark(DataRequest(DataSource(dataset), groups=groups), splitter, config)


def test_new_splitter_runs_under_its_own_protocol_name_and_passes_gate(washer_dataset):
    result = run_splitter(washer_dataset, ChronologicalSplitter(validation_count=8))
    assert result.ok
    assert result.summary["protocol"].to_pylist() == ["fair-eval-v1+splitter-last_8"]
    validation_paths = fairad.sql("SELECT path FROM split_manifest WHERE partition = 'validation' ORDER BY position")
    assert validation_paths["path"].to_pylist() == [f"train/good/{index:03}.png" for index in range(32, 40)]
    assert fairad.validate(deep=True).passed


def test_gate_rejects_new_splitter_that_divides_group(washer_dataset, tmp_path):
    groups_file = tmp_path / "groups.csv"
    groups_file.write_text("path,group\ntrain/good/031.png,part\ntrain/good/032.png,part\n")
    result = run_splitter(washer_dataset, ChronologicalSplitter(validation_count=8), groups_file)
    assert not result.ok
    assert "no_shared_content" in get_check_ids(result.verdict, "fail")
