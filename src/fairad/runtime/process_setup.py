"""Precision, threading and allocator settings for the processes that fairad controls: the CLI and the workers."""

import ctypes
import os
import sys
from pathlib import Path

from fairad.runtime.cgroups import read_cpu_limit
from fairad.runtime.tf32 import disable_tf32
from fairad_schemas.errors import InputError

_AMD_DRIVER_FILE = Path("/dev/kfd")

# torch, OpenBLAS and Arrow read the first; TensorFlow, OpenCV and joblib the others.
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "OPENCV_FOR_THREADS_NUM", "LOKY_MAX_CPU_COUNT")

# Parameters of glibc's mallopt
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


def check_platform() -> None:
    """Workers need POSIX process groups and inherited file descriptors."""
    if sys.platform == "win32":
        raise InputError("fairad does not run on Windows itself. Install it in WSL: https://aka.ms/wsl")


def has_gpu_driver() -> bool:
    """A fast check, so that a cache hit on a machine without a GPU does not import torch."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return sys.platform == "darwin" or _AMD_DRIVER_FILE.exists()
    return True


def configure_process() -> None:
    """Call this before NumPy or a framework is imported."""
    disable_tf32()
    # These libraries start a thread for each core of the host, and a CPU quota then throttles all of them.
    if (cpu_limit := read_cpu_limit()) and cpu_limit < (os.process_cpu_count() or 1):
        for variable in _THREAD_COUNT_VARIABLES:
            os.environ.setdefault(variable, str(cpu_limit))
    # A busy-waiting thread takes the core from the thread that it waits for.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # OpenCV's warnings bypass Python, and even report the user's own OPENCV_IPP=disabled.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "ERROR")
    # torch then requests huge pages, as NumPy does, and a large tensor causes far fewer page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # By default glibc unmaps each large array when it is freed, so the next one faults its pages in again.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**28)
        mallopt(_M_TOP_PAD, 2**26)
