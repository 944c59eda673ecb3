"""Keeping the files that an env wrote before its process was replaced.

A constructor often opens its log for writing, as Stable-Baselines3's `Monitor` does. After a recovery or a
move that would empty the log of the whole run so far.

A log is renamed, so that the earlier process, which still writes during a move, cannot garble the new one.
Any other file stays in place, since it may be a lock, and its copy is named so that no pattern finds it.
"""

from __future__ import annotations

import contextlib
import filecmp
import itertools
import os
import re
import shutil
from pathlib import Path
from typing import Any

from zmqvec.compiled import add_audit_hook
from zmqvec.envs.revisions import file_time

_LOG = re.compile(r"(?!.*\.(lock|pid)$).*(?<![a-z])(logs?|monitor|progress)(?![a-z])", re.I)
_LISTINGS = ("os.listdir", "os.scandir")


class OldFiles:
    """From now on, a file of the earlier process is kept before it would be emptied."""

    def __init__(self) -> None:
        self._building, self._since = True, file_time()
        self._own: set[Path] = set()
        self._copies: list[tuple[Path, Path]] = []  # Each with its file, until the two have been compared.
        add_audit_hook(self._on_event, ("open", *_LISTINGS))

    def finish_building(self) -> None:
        """Take each file that is written from now on for this process's own."""
        self._building = False
        self._drop_needless_copies()

    def _on_event(self, event: str, arguments: Any) -> None:
        if event in _LISTINGS:
            self._drop_needless_copies()
        elif (
            event == "open" and arguments[2] & (os.O_TRUNC | os.O_EXCL) and not isinstance(arguments[0], int)
        ):
            with contextlib.suppress(OSError):
                self._keep(Path(os.fsdecode(arguments[0])).resolve(), emptied=bool(arguments[2] & os.O_TRUNC))

    def _keep(self, path: Path, *, emptied: bool) -> None:
        if path in self._own or path.parts[1:2] in (("proc",), ("sys",)):
            return
        if self._building:
            self._own.add(path)
        if not (emptied and path.is_file() and (self._building or path.stat().st_mtime < self._since)):
            return
        if _LOG.match(path.name) and not _is_locked(path):
            # The end of the name stays, so that a search for `*.monitor.csv` finds both.
            path.rename(_unused(path, "earlier-{number}.{name}"))
        elif (status := path.stat()).st_size:
            self._own.add(copy := _unused(path, ".{name}.earlier-{number}"))
            copy.touch(status.st_mode & 0o666 | 0o600, exist_ok=False)
            shutil.copyfile(path, copy)
            self._copies.append((copy, path))

    def _drop_needless_copies(self) -> None:
        """Remove the copy of each file that has been written again as it was, such as an unpacked level."""
        copies, self._copies = self._copies, []
        for copy, path in copies:
            with contextlib.suppress(OSError):
                if not _is_open(path) and filecmp.cmp(copy, path, shallow=False):
                    copy.unlink()


def _unused(path: Path, form: str) -> Path:
    names = (path.with_name(form.format(name=path.name, number=number)) for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def _is_open(path: Path) -> bool:
    """Tell whether this process has a file open. Reading it then would drop the process's `lockf` on it."""
    status = path.stat()
    for number in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.fstat(int(number))):
                return True
    return False


def _is_locked(path: Path) -> bool:
    import fcntl  # Windows lacks it, and must still import this module.

    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
