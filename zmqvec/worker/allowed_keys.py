"""Which clients' keys a worker allows, as its key folder changes or is out of reach for a while."""

from __future__ import annotations

import logging
import time

from zmqvec.transport import keys

UNREADABLE_SECONDS = 60.0  # How long a key that cannot be read still serves its running batches.
_REMOVED_SECONDS = 0.4  # A file that is being replaced can be missing for a moment.

logger = logging.getLogger("zmqvec.worker")


class AllowedKeys:
    """The client keys in a worker's key folder.

    Attributes:
        names: The name of each key that may send requests.
        in_doubt: Those of them that the latest `reload` did not find, and since when. They get no new batch.
    """

    def __init__(self, folder: keys.Folder | None) -> None:
        self.names: dict[bytes, str] = {}
        self.in_doubt: dict[bytes, float] = {}
        self._folder = folder
        self._removed: dict[bytes, float] = {}  # Since when a readable folder has lacked each.
        self._problems: list[str] = []

    def reload(self) -> None:
        if not self._folder:
            return
        now, (found, unreadable) = time.monotonic(), keys.authorized_keys(self._folder)
        missing = {key: name for key, name in self.names.items() if key not in found}
        self.in_doubt = {key: self.in_doubt.get(key, now) for key in missing}
        self._removed = {
            key: self._removed.get(key, now)
            for key, name in missing.items()
            if not (name in unreadable or keys.WHOLE_FOLDER in unreadable)
        }
        self.names = found | {
            key: name
            for key, name in missing.items()
            if now - self.in_doubt[key] < UNREADABLE_SECONDS
            and now - self._removed.get(key, now) < _REMOVED_SECONDS
        }
        problems = [*unreadable.values()]
        if not self.names:
            problems.append(f"no client is allowed: put a client's public key in {self._folder}/authorized")
        elif len(self._removed) < len(missing):
            problems.append(f"batches whose key cannot be read go on for up to {UNREADABLE_SECONDS:g} s")
        for problem in problems:
            if problem not in self._problems:
                logger.warning("%s", problem)
        self._problems = problems
