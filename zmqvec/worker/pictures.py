"""The request `pictures` (section 7.20): the latest that runners have sent, and asking them for new ones.

A runner has at most one order for pictures under way, so one that hangs collects no queue.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zmqvec.envs.images import shrink
from zmqvec.protocol.limits import MIB
from zmqvec.runner.supervisor import Supervisor
from zmqvec.worker.hosted_batch import HostedBatch

_MOST_PICTURES = 64
_MOST_BYTES = 4 * MIB
_ENTRY_BYTES = 2048  # Room for a picture's other fields, or for a reason.
_ORDER_SECONDS = 0.05  # The least time between two orders to a runner, however many watch.
_KEPT_SECONDS = 30.0  # After the last request for a batch's pictures.

Fields = dict[str, Any]


@dataclass
class _Watched:
    """What the worker holds of a batch that someone watches."""

    wanted_at: float = -math.inf
    ordered_at: float = -math.inf
    awaited: bool = False
    latest: dict[int, tuple[float, np.ndarray | str]] = field(default_factory=dict)  # By env, with the time.


class Pictures:
    def __init__(self, supervisor: Supervisor, max_message_bytes: int) -> None:
        self._supervisor = supervisor
        self._most_bytes = min(_MOST_BYTES, max_message_bytes)
        self._watched: dict[HostedBatch, _Watched] = {}

    def show(self, batches: Iterable[HostedBatch], count: int, size: int, now: float) -> list[Fields]:
        """Return the latest pictures of the first `count` envs of these batches, and order the next."""
        count = min(count, _MOST_PICTURES, self._most_bytes // (2 * _ENTRY_BYTES))
        each_batch = [
            zip(range(each.first_env, each.first_env + each.size), itertools.repeat(each)) for each in batches
        ]
        chosen = [*itertools.islice(heapq.merge(*each_batch, key=lambda pair: pair[0]), count)]
        size = min(size, math.isqrt((self._most_bytes // (len(chosen) or 1) - _ENTRY_BYTES) // 3))
        for batch, envs in Counter(batch for _, batch in chosen).items():
            self._order(batch, envs, size, now)
        return [self._entry(batch, index, size, now) for index, batch in chosen]

    def _order(self, batch: HostedBatch, count: int, size: int, now: float) -> None:
        watched = self._watched.setdefault(batch, _Watched())
        watched.wanted_at = now
        if batch.process and not watched.awaited and now - watched.ordered_at >= _ORDER_SECONDS:
            watched.awaited, watched.ordered_at = True, now
            self._supervisor.tell(batch.process, {"op": "pictures", "count": count, "size": size})

    def _entry(self, batch: HostedBatch, index: int, size: int, now: float) -> Fields:
        waiting = (now, "no picture has been taken yet")
        taken_at, found = self._watched[batch].latest.get(index - batch.first_env, waiting)
        entry = {"slot": batch.slot, "index": index, "env": batch.served.name, "age_seconds": now - taken_at}
        if isinstance(found, str):
            return entry | {"reason": found}
        # Another watcher may have asked for larger ones.
        return entry | {"image": found if max(found.shape[:2]) <= size else shrink(found, size)}

    def on_report(self, batch: HostedBatch, report: Fields, now: float) -> None:
        """Take a runner's `pictures`."""
        watched = self._watched[batch]
        watched.awaited = False
        for each in report["pictures"]:
            found = each.get("reason") or np.frombuffer(each["data"], np.uint8).reshape(each["shape"])
            watched.latest[each["env"]] = each["time"], found

    def forget(self, batch: HostedBatch) -> None:
        self._watched.pop(batch, None)

    def tick(self, now: float) -> None:
        for batch, watched in list(self._watched.items()):
            if not watched.awaited and now - watched.wanted_at > _KEPT_SECONDS:
                self.forget(batch)
