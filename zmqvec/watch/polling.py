"""Keeping a Pool up to date: looking its names up again, and asking each worker for its status."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

from zmqvec.pool.lookups import Lookups
from zmqvec.transport.addresses import Address, resolve
from zmqvec.transport.keys import ClientKeys
from zmqvec.transport.survey import ask_status, unresolved
from zmqvec.watch.pool import Pool
from zmqvec.watch.reports import Report, read_report
from zmqvec.watch.rounds import Rounds

TIMEOUT_SECONDS = 3.0
_LOOKUP_SECONDS = 3.0


class Poller:
    """No method waits for a worker or a name server."""

    def __init__(self, pool: Pool, named: list[Address], keys: ClientKeys | None) -> None:
        self._pool, self._named, self._keys = pool, named, keys
        self._lookups: Lookups[list[Address]] = Lookups()
        self._rounds: Rounds[tuple[Report, float]] = Rounds()

    def ask(self, now: float) -> None:
        """Start to ask every worker that is not being asked already."""
        found: dict[Address, str] = {}
        errors: dict[Address, Exception] = {}
        for name in self._named:
            if not name.is_name:
                found[name] = ""
                continue
            lookup = self._lookups.get(name, partial(resolve, name), now - _LOOKUP_SECONDS)
            found |= dict.fromkeys(lookup.value, name.host) if lookup.value else {name: ""}
            if lookup.error and not lookup.value:
                errors[name] = lookup.error
        self._pool.expect(found, now)
        for name, error in errors.items():
            self._pool.hear(name, read_report(unresolved(name, error)), now)
        self._rounds.start([address for address in self._pool.workers if not address.is_name], self._round)

    def _round(self, workers: list[Address], heard: Callable[[Address, tuple[Report, float]], None]) -> None:
        ask_status(
            workers,
            self._keys,
            TIMEOUT_SECONDS,
            lambda address, row: heard(address, (read_report(row), time.monotonic())),
        )

    def collect(self) -> None:
        """Give the pool the reports that have come."""
        for address, (report, heard_at) in self._rounds.answers():
            self._pool.hear(address, report, heard_at)
