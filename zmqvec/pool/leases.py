"""Renewing leases from a thread with its own sockets, so that a learner may pause for as long as it likes."""

from __future__ import annotations

import logging
import threading
import time
from typing import Any

from zmqvec.transport.addresses import Address
from zmqvec.transport.exchange import exchange
from zmqvec.transport.keys import ClientKeys
from zmqvec.transport.shortage import explain, own_trouble

_RENEWALS_PER_LEASE = 4
_LEAST_SECONDS, _MOST_SECONDS = 0.05, 60.0

logger = logging.getLogger("zmqvec")


class Leases:
    def __init__(self, keys: ClientKeys | None) -> None:
        self._keys = keys
        self._leases: dict[bytes, tuple[Address, float]] = {}
        self._period = _MOST_SECONDS
        self._changed = threading.Event()
        self._closed = False
        self._thread: threading.Thread | None = None
        self._trouble: str | None = None

    def keep(self, batch: bytes, address: Address, lease: float) -> None:
        self._leases[batch] = (address, lease)
        period = max(lease / _RENEWALS_PER_LEASE, _LEAST_SECONDS)
        if period < self._period:
            self._period = period
            self._changed.set()
        self.start()

    def start(self) -> None:
        """Start the thread if it is needed. If it cannot be started now, a later call tries again."""
        if self._leases and self._thread is None:
            thread = threading.Thread(target=self._run, name="zmqvec-leases", daemon=True)
            try:
                thread.start()
                self._thread = thread
            except RuntimeError as error:
                self._report(f"{error}; raise the limit with `ulimit -u`")

    def drop(self, batch: bytes) -> None:
        self._leases.pop(batch, None)

    def _run(self) -> None:
        last = time.monotonic()
        while not self._closed:
            if self._changed.wait(max(last + self._period - time.monotonic(), 0)):
                self._changed.clear()
                continue
            last = time.monotonic()
            try:
                self._report(self._renew())
            except Exception as error:  # The next round may do better.
                self._report(explain(error))

    def _renew(self) -> str | None:
        """Renew every lease, and return what in this process stood in the way, if anything did."""
        requests: dict[Address, dict[str, Any]] = {}
        for batch, (address, _) in self._leases.copy().items():
            requests.setdefault(address, {"op": "renew", "batches": []})["batches"].append(batch)
        # A batch or a worker that is gone shows at its next request.
        answers = exchange(requests, self._keys, max(self._period, 0.2), lambda _: self._closed)
        return None if all(isinstance(answer, dict) for answer in answers.values()) else own_trouble()

    def _report(self, trouble: str | None) -> None:
        if trouble and not self._trouble:
            logger.warning("for now only steps renew the leases on the workers: %s", trouble)
        self._trouble = trouble

    def close(self) -> None:
        self._closed = True
        self._changed.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(2)
