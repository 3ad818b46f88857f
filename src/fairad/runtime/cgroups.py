"""The CPU and memory limits of this process's Linux control groups, as set by Docker, Kubernetes, SLURM or systemd.

A cgroup is also bound by the limits of its ancestors. joblib and psutil do not read those of a nested cgroup.
"""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_MOUNT_DIRECTORY = Path("/sys/fs/cgroup")


def read_cpu_limit() -> int | None:
    """Return the lowest CPU quota in cores, rounded up, or None if there is no quota."""
    core_counts = []
    for directory in _iter_cgroup_directories("cpu"):
        match _read_integers(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                core_counts.append(math.ceil(quota / period))
    return min(core_counts, default=None)


def read_memory_limit() -> int | None:
    """Return the lowest memory limit in bytes, or None if there is no limit."""
    limits = []
    for directory in _iter_cgroup_directories("memory"):
        limits += _read_integers(directory, "memory.max", "memory.limit_in_bytes")
    return min(limits, default=None)


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroups and their ancestors. In a container, only the root may exist."""
    for line in _read_text(_MEMBERSHIP_FILE).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # Version 1 has a hierarchy for each controller. Version 2 has one, and lists no controllers.
        root_directory = _MOUNT_DIRECTORY / controller if controllers else _MOUNT_DIRECTORY
        cgroup = PurePosixPath(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            yield root_directory / ancestor


def _read_integers(directory: Path, *filenames: str) -> list[int]:
    """Skip `max` and `-1`, which mean that there is no limit."""
    fields = [field for filename in filenames for field in _read_text(directory / filename).split()]
    return [int(field) for field in fields if field.isdigit()]


def _read_text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:  # another cgroup version or operating system
        return ""
