"""How many cores this process may really use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path


def count_cores(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Return the smaller of the CPU affinity and the CPU quota, rounded up."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([affinity, *map(math.ceil, _quotas(cgroups, membership))]))


def _quotas(cgroups: Path, membership: Path) -> Iterator[float]:
    # A quota can sit on any ancestor, and a container sees its own group as the root.
    groups = {Path(line.rpartition(":")[2].lstrip("/")) for line in _read(membership).splitlines()}
    for group in {Path(), *groups, *(parent for own in groups for parent in own.parents)}:
        old = cgroups / "cpu" / group
        for text in (
            _read(cgroups / group / "cpu.max"),
            f"{_read(old / 'cpu.cfs_quota_us')} {_read(old / 'cpu.cfs_period_us')}",
        ):
            numbers = text.split()
            if len(numbers) == 2 and all(number.isdigit() for number in numbers):
                yield int(numbers[0]) / int(numbers[1])


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
