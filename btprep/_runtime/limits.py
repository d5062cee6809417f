"""The cores and the memory that this process can really use: the machine's, or less in a container."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# The files of cgroups v2 and v1: the limit, the usage, and the key for cache that can be dropped.
_MEMORY = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_CPU = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")  # each tuple's files hold a quota and its period
_UNLIMITED = OSError, ValueError, LookupError  # the file is absent, or says "max"


def visible_cores() -> int:
    """Count the cores that this process may run on, from which TensorFlow takes its number of threads."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1


def usable_cores() -> int:
    """Count the visible cores that a container's CPU quota can keep busy."""
    cores = visible_cores()
    for group in _groups("cpu"):
        for names in _CPU:
            with suppress(*_UNLIMITED):
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def free_memory() -> int:
    """Return the bytes that can be allocated before the machine, or the container, runs out."""
    free = psutil.virtual_memory().available
    for group in _groups("memory"):
        for limit, used, cache in _MEMORY:
            with suppress(*_UNLIMITED):
                room = int((group / limit).read_text()) - int((group / used).read_text())
                figures = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                free = min(free, max(room + int(figures.get(cache, 0)), 0))
    return free


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, any of which may set a limit."""
    with suppress(OSError, ValueError):
        for line in MEMBERSHIPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(name.lstrip("/"))
                yield from (GROUPS / controllers / each for each in (own, *own.parents))
