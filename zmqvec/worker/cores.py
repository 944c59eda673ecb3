"""How many cores this process may really use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def count_cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """Return the smaller of the CPU affinity and the CPU quota, rounded up."""
    return max(1, min([_affinity(), *map(math.ceil, _quotas(cgroups, membership))]))


def count_spinners(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """Return how many runners may spin at once.

    A spinning runner gives up its core to real work, but not its share of a quota, and a group that has spent
    its quota is stopped whole. So one core's worth is left to the worker and the client.
    """
    affinity = _affinity()
    spare = [max(0, int(quota) - 1) for quota in _quotas(cgroups, membership) if quota < affinity]
    return min([affinity, *spare])


def _affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
