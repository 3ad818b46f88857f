"""Cgroup limits, unusable GPUs, TF32 and Windows."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import fairad
from fairad.detectors.spec import DetectorFactory
from fairad.runtime import cgroups
from fairad.runtime.memory import get_memory_limit
from fairad.runtime.process_setup import configure_process
from fairad.runtime.tensors import resolve_torch_device
from fairad.runtime.threads import get_cpu_count
from toy_detectors import MeanImage

CGROUP_LAYOUTS = {
    "nested version 2": {
        "membership": "0::/slurm/job/step",
        "slurm/job/cpu.max": "250000 100000",
        "slurm/job/memory.max": "1000",
        "slurm/job/step/cpu.max": "max 100000",
        "slurm/job/step/memory.max": "max",
        "slurm/other-job/memory.max": "10",
    },
    "nested version 1": {
        "membership": "4:memory:/job/step\n3:cpu,cpuacct:/job\n1:name=systemd:/\n0::/",
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
        "cpu/job/cpu.cfs_quota_us": "300000",
        "cpu/job/cpu.cfs_period_us": "100000",
        "memory/job/memory.limit_in_bytes": "2000",
        "memory/job/step/memory.limit_in_bytes": "1000",
    },
    "container that mounts only its own cgroup": {
        "membership": "0::/docker/1a2b",
        "cpu.max": "300000 100000",
        "memory.max": "1000",
    },
}


@pytest.fixture
def create_cgroups(tmp_path, monkeypatch):
    """Return a function that writes cgroup files for a host with 64 cores."""
    monkeypatch.setattr(cgroups, "_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "_MOUNT_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)

    def write_files(contents_by_path):
        for path, content in contents_by_path.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize("layout", CGROUP_LAYOUTS)
def test_limits_follow_cgroups(layout, create_cgroups):
    create_cgroups(CGROUP_LAYOUTS[layout])
    assert get_cpu_count() == 3
    assert get_memory_limit() == 1000


@pytest.mark.usefixtures("create_cgroups")
def test_limits_without_cgroups_are_those_of_host():
    assert get_cpu_count() == 64
    assert get_memory_limit() == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_cpu_quota_sets_default_thread_counts(create_cgroups, monkeypatch):
    create_cgroups(CGROUP_LAYOUTS["nested version 2"])
    monkeypatch.setattr(os, "environ", {"TF_NUM_INTRAOP_THREADS": "7"})
    configure_process()
    assert os.environ["OMP_NUM_THREADS"] == "3"
    assert os.environ["TF_NUM_INTRAOP_THREADS"] == "7"


@pytest.mark.skipif(torch.cuda.is_available() or torch.backends.mps.is_available(), reason="requires no GPU")
def test_listed_gpu_that_cannot_compute_is_not_used(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert resolve_torch_device("auto").type == "cpu"
    assert "--device auto skips cuda" in capsys.readouterr().err
    with pytest.raises(fairad.InputError, match="--device cuda: torch cannot compute"):
        resolve_torch_device("cuda")


@pytest.mark.parametrize(
    "use_detector",
    [
        lambda: DetectorFactory("toy_detectors:MeanImage").build_detector("cuda"),
        lambda: fairad.check_detector(MeanImage()),
    ],
    ids=["build_detector", "check_detector"],
)
def test_tf32_is_disabled_for_custom_detector(use_detector, monkeypatch):
    tensorflow_settings = []
    # TensorFlow must not share a process with torch.
    experimental = SimpleNamespace(enable_tensor_float_32_execution=tensorflow_settings.append)
    monkeypatch.setitem(sys.modules, "tensorflow", SimpleNamespace(config=SimpleNamespace(experimental=experimental)))
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.matmul.allow_tf32 = True
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")

    use_detector()

    assert not torch.backends.cudnn.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32
    assert tensorflow_settings == [False]
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"


def test_help_on_windows_prints_message():
    script = "import sys; from fairad_cli.main import main; import fairad_cli.output.terminal; "
    script += "sys.platform = 'win32'; main()"
    process = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True)
    assert process.returncode == 2
    assert process.stderr.startswith("Error: fairad does not run on Windows")
