"""`recycle_mb`: watching the runners' memory, and replacing those that have too much."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from zmqvec.client.batches import Batch, State
from zmqvec.client.worker_info import name_envs
from zmqvec.pool.errand import Errand
from zmqvec.pool.moves import Mover
from zmqvec.protocol.limits import MIB
from zmqvec.transport.addresses import Address
from zmqvec.transport.exchange import exchange
from zmqvec.transport.keys import ClientKeys

_PERIOD_SECONDS, _ANSWER_SECONDS = 0.25, 2.0
_LEAST_GROWTH = 1.05  # A runner that was too large from the start gains nothing from being replaced.
_STEADY_LOOKS = 20

logger = logging.getLogger("zmqvec")


class Recycler:
    def __init__(self, limit_mb: float, batches: Sequence[Batch], mover: Mover, keys: ClientKeys | None):
        self._limit, self._batches, self._mover, self._keys = limit_mb * MIB, batches, mover, keys
        self._errand = Errand[dict[bytes, int]]("zmqvec-memory")
        self._next = 0.0
        # By batch id: its memory at first, and the looks since.
        self._first: dict[bytes, tuple[int, int]] = {}
        self._tried: set[bytes] = set()
        self._warned = False

    def tick(self, now: float) -> None:
        if memory := self._errand.take():
            ids = {batch.id for batch in self._batches}
            self._first = {key: each for key, each in self._first.items() if key in ids}
            self._tried &= ids
            for batch in self._batches:
                if batch.id and batch.id in memory and batch.state is State.READY:
                    self._judge(batch, batch.id, memory[batch.id])
        if now >= self._next and not self._errand.busy:
            self._next, requests = now + _PERIOD_SECONDS, dict[Address, dict[str, Any]]()
            for batch in self._batches:
                if "handover" not in batch.worker.features:
                    self._warn(f"worker {batch.address} does not tell its runners' memory")
                elif batch.state is State.READY:
                    request = {"op": "renew", "memory": True, "batches": []}
                    requests.setdefault(batch.worker.address, request)["batches"].append(batch.id)
            self._errand.start(lambda: self._ask(requests))

    def _ask(self, requests: dict[Address, dict[str, Any]]) -> dict[bytes, int]:
        memory = {}
        answers = exchange(requests, self._keys, _ANSWER_SECONDS, lambda _: self._errand.cancelled.is_set())
        for address, answer in answers.items():
            if isinstance(answer, dict) and type(sizes := answer.get("memory")) is list:
                pairs = zip(requests[address]["batches"], sizes, strict=False)
                memory.update({key: size for key, size in pairs if type(size) is int})
        return memory

    def _judge(self, batch: Batch, key: bytes, size: int) -> None:
        first, looks = self._first.get(key, (size, 0))
        self._first[key] = first, looks + 1
        if size <= self._limit:
            return
        reason = f"the last had {size / MIB:.0f} MiB, over recycle_mb={self._limit / MIB:g}"
        if first > self._limit and size < first * _LEAST_GROWTH:
            if looks >= _STEADY_LOOKS:
                self._warn(f"a new runner of {name_envs(batch.env_ids)} has {first / MIB:.0f} MiB already")
        elif batch.takes_checkpoint or any(batch in each.old for each in self._mover.transfers):
            return
        elif why := self._mover.why_inexact(batch):
            self._warn(f"{name_envs(batch.env_ids)} would not be the same in a new runner: {why}")
        elif key in self._tried:
            self._mover.recycle_in_place(batch, f"its runner is replaced, as {reason}")
        else:
            self._tried.add(key)
            self._mover.begin([batch], [(batch.env_ids, batch.worker)], reason, exact=True, recycles=True)

    def _warn(self, why: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("recycle_mb=%g cannot be kept: %s", self._limit / MIB, why)

    def close(self) -> None:
        self._errand.close()
