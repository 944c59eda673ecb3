"""Renewing leases from a thread with its own sockets, so that a learner may pause for as long as it likes."""

from __future__ import annotations

import threading
import time
from typing import Any

from zmqvec.transport.addresses import Address
from zmqvec.transport.exchange import exchange
from zmqvec.transport.keys import ClientKeys

_RENEWALS_PER_LEASE = 4
_LEAST_SECONDS, _MOST_SECONDS = 0.05, 60.0


class Leases:
    def __init__(self, keys: ClientKeys | None) -> None:
        self._keys = keys
        self._leases: dict[bytes, tuple[Address, float]] = {}
        self._period = _MOST_SECONDS
        self._changed = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="zmqvec-leases", daemon=True)

    def keep(self, batch: bytes, address: Address, lease: float) -> None:
        self._leases[batch] = (address, lease)
        period = max(lease / _RENEWALS_PER_LEASE, _LEAST_SECONDS)
        if period < self._period:
            self._period = period
            self._changed.set()
        if self._thread.ident is None:
            self._thread.start()

    def drop(self, batch: bytes) -> None:
        self._leases.pop(batch, None)

    def _run(self) -> None:
        last = time.monotonic()
        while not self._closed:
            if self._changed.wait(max(last + self._period - time.monotonic(), 0)):
                self._changed.clear()
                continue
            last = time.monotonic()
            requests: dict[Address, dict[str, Any]] = {}
            for batch, (address, _) in self._leases.copy().items():
                requests.setdefault(address, {"op": "renew", "batches": []})["batches"].append(batch)
            # A batch that is gone shows at its next request, so the answers do not matter.
            exchange(requests, self._keys, max(self._period, 0.2), lambda _: self._closed)

    def close(self) -> None:
        self._closed = True
        self._changed.set()
        if self._thread.ident is not None and self._thread is not threading.current_thread():
            self._thread.join(2)
