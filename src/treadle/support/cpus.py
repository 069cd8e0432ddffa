"""How many CPUs this process may use."""

import os
from collections.abc import Iterator
from pathlib import Path

from treadle.support.platform import allowed_cores

MAX_THREADS = 1024
_ROOT = Path("/")


def _quota_files() -> Iterator[list[Path]]:
    """Where the quota and period of this process's control group may be, and those of each group above it."""
    try:
        lines = os.fsdecode((_ROOT / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        lines = []
    groups: dict[str, str] = {}
    for line in lines:
        _, controllers, path = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), path)
    # Version 2 names no controller. A container may see its own group as the root, so the root is always tried.
    for controller, names in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        own = Path(groups.get(controller, "").lstrip("/"))
        for group in (own, *own.parents):
            yield [_ROOT / "sys/fs/cgroup" / controller / group / name for name in names]


def usable_cpus() -> int:
    """The CPUs of this process's affinity, capped by the tightest quota of its control groups."""
    count = len(allowed_cores())
    for files in _quota_files():
        try:
            quota, period = map(int, b" ".join(file.read_bytes() for file in files).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            count = min(count, max(1, quota // period))
    return min(count, MAX_THREADS)
