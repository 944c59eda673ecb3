"""Renewing leases in the background, so that a learner may pause for as long as it likes."""

from __future__ import annotations

import logging
import time
from typing import Any

from zmqvec.pool.background import Background
from zmqvec.transport.addresses import Address
from zmqvec.transport.exchange import Job, ask_all
from zmqvec.transport.keys import ClientKeys
from zmqvec.transport.shortage import explain, own_trouble

_RENEWALS_PER_LEASE = 4
_LEAST_SECONDS, _MOST_SECONDS = 0.05, 60.0

logger = logging.getLogger("zmqvec")


class Leases:
    def __init__(self, background: Background, keys: ClientKeys | None) -> None:
        self._background, self._keys = background, keys
        self._addresses: dict[bytes, Address] = {}
        self._period, self._started = _MOST_SECONDS, False
        self._trouble: str | None = None

    def keep(self, batch: bytes, address: Address, lease: float) -> None:
        self._addresses[batch] = address
        if (period := max(lease / _RENEWALS_PER_LEASE, _LEAST_SECONDS)) < self._period:
            self._period = period
            self._background.wake()
        if not self._started:
            self._started = True
            self._background.start(self._run())
            self._report(None)

    def drop(self, batch: bytes) -> None:
        self._addresses.pop(batch, None)

    def _run(self) -> Job[None]:
        last = time.monotonic()
        while True:
            while time.monotonic() < last + self._period:
                yield [], last + self._period
            last = time.monotonic()
            try:
                self._report((yield from self._renew(self._period)))
            except Exception as error:  # The next round may do better.
                self._report(explain(error))

    def _renew(self, period: float) -> Job[str | None]:
        """Renew every lease, and return what in this process stood in the way, if anything did."""
        requests: dict[Address, dict[str, Any]] = {}
        for batch, address in self._addresses.copy().items():
            requests.setdefault(address, {"op": "renew", "batches": []})["batches"].append(batch)
        # A batch or a worker that is gone shows at its next request. A new, shorter lease cannot wait for it.
        answers = yield from ask_all(requests, self._keys, max(period, 0.2), lambda _: self._period < period)
        return None if all(isinstance(answer, dict) for answer in answers.values()) else own_trouble()

    def _report(self, trouble: str | None) -> None:
        if (trouble := self._background.trouble or trouble) and not self._trouble:
            logger.warning("for now only steps renew the leases on the workers: %s", trouble)
        self._trouble = trouble
