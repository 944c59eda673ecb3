"""What happens to a worker's batches: its lines in the log, and its events and counts in `status` (7.12)."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from zmqvec.worker.hosted_batch import HostedBatch, Purpose
from zmqvec.worker.logs import Throttle

Kind = Literal[Purpose, "close", "expiry", "failed_open", "env_error", "crash", "kill"]
MaySee = Callable[[bytes | None], bool]  # Tells whether a reader may see the data of the client with a key.

_KEPT = 100
# The texts of these kinds quote an env's error, which may hold its client's data. Strangers get these.
_WITHHELD = {"failed_open": "it could not be opened", "env_error": "an env raised"}
_STEPPING_OPS = ("reset", "step", "step_many", "rollout")
_REFUSALS_OF_RUNNERS = ("not_allowed", "bad_snapshot")  # Those that an operator can do something about.
_LOG_LEVELS = {"failed_open": logging.WARNING, "env_error": logging.WARNING, "crash": logging.ERROR}
_PURPOSES = {"recovery": " in place of a batch that failed", "move": " for envs that are moving"}

logger = logging.getLogger("zmqvec.worker")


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


@dataclass
class Failures:
    """What has gone wrong with one env of the catalog since the worker started."""

    failed_opens: int = 0
    env_errors: int = 0  # Resets and steps in which an env raised.
    last_error: Event | None = None


class Events:
    def __init__(self, env_names: Iterable[str]) -> None:
        self.failures = {name: Failures() for name in env_names}
        self.opened = self.crashes = 0
        self._latest: deque[Event] = deque(maxlen=_KEPT)
        self._count = 0
        self._throttle = Throttle()

    def announce(self, batch: HostedBatch, kind: Kind, what: str, *, in_log: str = "") -> Event:
        """Put an event in `status`, and in the log after the words `in_log`."""
        _log(batch, _LOG_LEVELS.get(kind, logging.INFO), in_log + what)
        self._latest.append(event := _event(batch, kind, what))
        self._count += 1
        return event

    def warn(self, batch: HostedBatch, what: str) -> None:
        """Put a warning in the log alone."""
        _log(batch, logging.WARNING, what)

    def on_opened(self, batch: HostedBatch, pid: int | None) -> None:
        self.opened += 1
        took = f"{time.monotonic() - batch.opened_at:.2f} s"
        what = f"opened in {took} (pid {pid}){_PURPOSES.get(batch.purpose, '')}"
        self.announce(batch, batch.purpose, f"{what}, revision {batch.revision}")

    def on_failed_open(self, batch: HostedBatch, why: str) -> None:
        """Count it. The batch's end announces it."""
        failures = self.failures[batch.served.name]
        failures.failed_opens += 1
        failures.last_error = _event(batch, "failed_open", why)

    def on_failed_request(self, batch: HostedBatch, op: str, code: str, text: str) -> None:
        repeats = batch.client, batch.served.name, code
        if code == "env_error" and op in _STEPPING_OPS:
            failures = self.failures[batch.served.name]
            failures.env_errors += 1
            failures.last_error = _event(batch, "env_error", f"an env raised in `{op}`: {text}")
            if self._throttle.allows(repeats):
                self.announce(batch, "env_error", failures.last_error.what)
        elif code in _REFUSALS_OF_RUNNERS and self._throttle.allows(repeats):
            self.warn(batch, f"refused `{op}`: {text}")

    def on_crash(self, batch: HostedBatch, how: str) -> None:
        self.crashes += 1
        failures = self.failures[batch.served.name]
        failures.failed_opens += not batch.opened
        failures.last_error = self.announce(batch, "crash", f"its runner {how}")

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


def _event(batch: HostedBatch, kind: Kind, what: str) -> Event:
    return Event(
        kind, what, time.monotonic(), batch.owner, batch.client, batch.served.name, batch.slot, batch.size
    )


def _log(batch: HostedBatch, level: int, what: str) -> None:
    slot, env, client = batch.slot, batch.served.name, batch.client
    extra = {"slot": slot, "client": client, "env": env}
    logger.log(level, "slot %s, %d x %s for %s: %s", slot, batch.size, env, client, what, extra=extra)


def _batch(event: Event) -> str:
    envs = f"{event.num_envs} env{'s' * (event.num_envs != 1)}"
    return envs if event.slot is None else f"{envs} in slot {event.slot}"
