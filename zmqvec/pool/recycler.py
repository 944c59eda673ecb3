"""`recycle_mb`: watching the runners' memory, and replacing those that have too much."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from zmqvec.client.batches import Batch, State
from zmqvec.client.worker_info import name_envs
from zmqvec.pool.background import Background
from zmqvec.pool.moves import Mover
from zmqvec.protocol.limits import MIB
from zmqvec.transport.addresses import Address
from zmqvec.transport.exchange import Job, ask_all
from zmqvec.transport.keys import ClientKeys

_PERIOD_SECONDS, _ANSWER_SECONDS = 0.25, 2.0
_LEAST_GROWTH = 1.05  # A runner that was too large from the start gains nothing from being replaced.
_STEADY_LOOKS = 20

logger = logging.getLogger("zmqvec")


class Recycler:
    def __init__(
        self,
        limit_mb: float,
        batches: Sequence[Batch],
        mover: Mover,
        background: Background,
        keys: ClientKeys | None,
    ) -> None:
        self._limit, self._batches, self._mover, self._keys = limit_mb * MIB, batches, mover, keys
        self._background, self._next = background, 0.0
        self._asking: Future[dict[bytes, int] | None] | None = None
        # By batch id: its memory at first, and the looks since.
        self._first: dict[bytes, tuple[int, int]] = {}
        self._tried: set[bytes] = set()
        self._warned = False

    def tick(self, now: float) -> None:
        if self._asking and self._asking.done():
            memory, self._asking = self._asking.result() or {}, None
            ids = {batch.id for batch in self._batches}
            self._first = {key: each for key, each in self._first.items() if key in ids}
            self._tried &= ids
            for batch in self._batches:
                if batch.id and batch.id in memory and batch.state is State.READY:
                    self._judge(batch, batch.id, memory[batch.id])
        if now >= self._next and not self._asking:
            self._next, requests = now + _PERIOD_SECONDS, dict[Address, dict[str, Any]]()
            for batch in self._batches:
                if "handover" not in batch.worker.features:
                    self._warn(f"worker {batch.address} does not tell its runners' memory")
                elif batch.state is State.READY:
                    request = {"op": "renew", "memory": True, "batches": []}
                    requests.setdefault(batch.worker.address, request)["batches"].append(batch.id)
            self._asking = self._background.start(self._ask(requests))

    def _ask(self, requests: dict[Address, dict[str, Any]]) -> Job[dict[bytes, int]]:
        memory = {}
        answers = yield from ask_all(requests, self._keys, _ANSWER_SECONDS)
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
