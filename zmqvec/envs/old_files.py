"""Keeping the files that an env wrote before its process was replaced.

A constructor often opens its log for writing, as Stable-Baselines3's `Monitor` does. After a recovery or a
move that would empty the log of the whole run so far.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from pathlib import Path
from typing import Any

from zmqvec.compiled import add_audit_hook
from zmqvec.envs.revisions import file_time


class OldFiles:
    """From now on, a file of the earlier process is renamed to `earlier-N.NAME` before it would be emptied.

    Attributes:
        building: The envs are being built. The process that they replace may still be writing, as in a move.
    """

    def __init__(self) -> None:
        self.building, self._since = True, file_time()
        self._own: set[Path] = set()
        add_audit_hook(self._on_event, ("open",))

    def _on_event(self, event: str, arguments: Any) -> None:
        if event == "open" and arguments[2] & (os.O_TRUNC | os.O_EXCL) and not isinstance(arguments[0], int):
            with contextlib.suppress(OSError):
                self._keep(Path(os.fsdecode(arguments[0])).resolve(), emptied=bool(arguments[2] & os.O_TRUNC))

    def _keep(self, path: Path, *, emptied: bool) -> None:
        if path in self._own or path.parts[1:2] in (("proc",), ("sys",)):
            return
        if self.building:
            self._own.add(path)
        if emptied and path.is_file() and (self.building or path.stat().st_mtime < self._since):
            # The end of the name stays, so that a search for `*.monitor.csv` finds both.
            names = (path.with_name(f"earlier-{number}.{path.name}") for number in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))
