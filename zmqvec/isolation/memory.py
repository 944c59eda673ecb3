"""How much memory is left for copies and for processes."""

from __future__ import annotations

import contextlib
import re
import sys
from pathlib import Path


def available_bytes() -> int:
    """Return what the machine and this container have free, or a huge number where that cannot be told."""
    free = [_kilobytes("/proc/meminfo", "MemAvailable") or sys.maxsize]
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit.
            free.append(int(Path("/sys/fs/cgroup", limit).read_text()))
    return min(free)


def room_for_processes() -> int:
    """Return how many processes like this one fit in memory, this one included."""
    own = _kilobytes("/proc/self/smaps_rollup", "Private_Dirty") or 1
    return min(available_bytes() // own + 1, 1 << 30)


def _kilobytes(file: str, name: str) -> int | None:
    try:
        found = re.search(rf"^{name}:\s*(\d+) kB", Path(file).read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) << 10 if found else None
