"""A container's or a batch job's limits on memory and processors, which psutil and `os` do not see."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def free_memory() -> int:
    """The host's free bytes, or what a limit leaves to this process if that is less."""
    import psutil

    free = psutil.virtual_memory().available
    limit = memory_limit()
    return free if limit is None else max(0, min(free, limit - psutil.Process().memory_info().rss))


def memory_limit() -> int | None:
    """In bytes: the tightest limit of this process's control group and those above it."""
    limits = []
    for folder in _groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # With no limit, version 2 says "max".
                limits.append(int((folder / name).read_text()))
    return min(limits, default=None)


def cpu_quota() -> int | None:
    """The processors' worth of time that this process may use, rounded up."""
    quotas = []
    for folder in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0 and period > 0:  # With no limit, version 1 says -1.
                    quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def _groups(controller: str) -> Iterator[Path]:
    """Up to the root, which inside a container is the container's own group."""
    try:
        lines = OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            root = CGROUPS / controller if controllers else CGROUPS
            own = PurePosixPath(path.lstrip("/"))
            yield from (root / group for group in (own, *own.parents))
