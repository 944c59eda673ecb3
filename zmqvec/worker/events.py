"""What has lately happened to a worker's batches, for `status` (section 7.12)."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Kind = Literal["open", "recovery", "move", "close", "expiry", "failed_open", "env_error", "crash", "kill"]
MaySee = Callable[[bytes | None], bool]  # Tells whether a reader may see the data of the client with a key.

_KEPT = 100
# The texts of these kinds quote an env's error, which may hold its client's data. Strangers get these.
_WITHHELD = {"failed_open": "it could not be opened", "env_error": "an env raised"}


class Event(NamedTuple):
    kind: Kind
    what: str
    time: float
    owner: bytes | None  # The client's public key.
    client: str
    env: str
    slot: int | None
    num_envs: int

    def text(self, may_see: MaySee) -> str:
        if self.kind in _WITHHELD and not may_see(self.owner):
            return f"{_WITHHELD[self.kind]}; only its client and keys named with --watcher see the error"
        return self.what


class Events:
    def __init__(self) -> None:
        self._latest: deque[Event] = deque(maxlen=_KEPT)
        self._count = 0

    def add(self, event: Event) -> None:
        self._latest.append(event)
        self._count += 1

    def report(self, now: float, may_see: MaySee) -> list[dict[str, Any]]:
        return [
            {
                "number": number,
                "age_seconds": now - event.time,
                "kind": event.kind,
                "client": event.client,
                "env": event.env,
                "text": f"{_batch(event)}: {event.text(may_see)}",
            }
            for number, event in enumerate(self._latest, self._count - len(self._latest) + 1)
        ]


def _batch(event: Event) -> str:
    envs = f"{event.num_envs} env{'s' * (event.num_envs != 1)}"
    return envs if event.slot is None else f"{envs} in slot {event.slot}"
