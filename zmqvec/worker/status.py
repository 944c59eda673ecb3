"""The worker's account of itself, for `zmqvec status` and the metrics. It holds no batch id, token or key."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from zmqvec.envs import loop
from zmqvec.protocol.seals import fingerprint
from zmqvec.runner.counters import Counts
from zmqvec.runner.processes import resident_bytes
from zmqvec.worker.batches import Batches
from zmqvec.worker.events import MaySee
from zmqvec.worker.hosted_batch import HostedBatch
from zmqvec.worker.settings import Settings

_WINDOW = 5  # Samples, a second apart, over which speeds are taken.


class Status:
    def __init__(self, settings: Settings, batches: Batches, identity: dict[str, Any]) -> None:
        self._settings, self._batches, self._identity = settings, batches, identity
        self._started = time.monotonic()
        self._samples: deque[tuple[float, dict[bytes, Counts]]] = deque([(self._started, {})], _WINDOW)

    def tick(self, now: float) -> None:
        if now - self._samples[-1][0] >= 1:
            batches = self._batches
            self._samples.append((now, {each.id: batches.counts(each) for each in batches.live.values()}))

    def busy_cores(self, batches: Iterable[HostedBatch], now: float) -> float:
        """Return the seconds that these batches have lately spent in their envs, for each second."""
        then, sample = self._samples[0]
        seconds = sum(
            self._batches.counts(each).seconds - sample.get(each.id, Counts()).seconds for each in batches
        )
        return max(seconds, 0.0) / max(now - then, 1.0)

    def report(self, may_see: MaySee) -> dict[str, Any]:
        now, batches = time.monotonic(), self._batches
        rows = [self._batch(batch, now) for batch in batches.live.values()]
        totals = dict(batches.past)
        for batch in batches.live.values():
            totals[batch.served.name] = totals[batch.served.name].plus(batches.counts(batch))
        pids = [os.getpid(), *(process.pid for process in batches.supervisor.processes.values())]
        return {
            **self._identity,
            "loop": loop.KIND,
            "uptime_seconds": now - self._started,
            "draining": batches.draining,
            "num_envs": sum(row["num_envs"] for row in rows),
            "max_envs": self._settings.max_envs,
            "runners": len(batches.supervisor.processes),
            "warm_runners": len(batches.warm),
            "max_runners": self._settings.max_runners,
            "clients": sorted({row["client"] for row in rows}),
            "waiting": [
                {
                    "client": claim.client,
                    "num_envs": claim.envs,
                    "runners": claim.batches,
                    "age_seconds": now - claim.since,
                }
                for claim in batches.capacity.waiting(now)
            ],
            "snapshot_keys": [fingerprint(key) for key in batches.snapshot_keys],
            "steps_per_second": sum(row["steps_per_second"] for row in rows),
            "episodes": sum(int(total.episodes) for total in totals.values()),
            "return_sum": sum(total.returns for total in totals.values()),
            "memory_bytes": sum(resident_bytes(pid) or 0 for pid in pids),
            "batches_opened": batches.events.opened,
            "failed_opens": sum(each.failed_opens for each in batches.events.failures.values()),
            "env_errors": sum(each.env_errors for each in batches.events.failures.values()),
            "restarts": batches.restarts,
            "runner_crashes": batches.events.crashes,
            "runner_kills": batches.kills,
            "envs": [self._env(name, total, may_see) for name, total in totals.items()],
            "batches": rows,
            "events": batches.events.report(now, may_see),
        }

    def _env(self, name: str, total: Counts, may_see: MaySee) -> dict[str, Any]:
        failures = self._batches.events.failures[name]
        return {
            "name": name,
            "steps": int(total.steps),
            "batch_steps": int(total.requests),
            "env_seconds": total.seconds,
            "episodes": int(total.episodes),
            "return_sum": total.returns,
            "failed_opens": failures.failed_opens,
            "env_errors": failures.env_errors,
            "last_error": failures.last_error and failures.last_error.text(may_see),
        }

    def _batch(self, batch: HostedBatch, now: float) -> dict[str, Any]:
        then, sample = self._samples[0]
        counts, before = self._batches.counts(batch), sample.get(batch.id, Counts())
        requests = counts.requests - before.requests
        pid = batch.process.pid if batch.process else None
        busy_since = (
            0.0 if batch.slot is None else self._batches.supervisor.counters.busy_since(batch.slot)[0]
        )
        state = "expired" if self._batches.expired(batch, now) else "open" if batch.opened else "opening"
        return {
            "slot": batch.slot,
            "pid": pid,
            "client": batch.client,
            "env": batch.served.name,
            "revision": batch.revision,
            "num_envs": batch.size,
            "path": "direct" if batch.direct else "zmq",
            "state": "closing" if batch.ending else state,
            "age_seconds": now - batch.opened_at,
            "steps": int(counts.steps),
            "steps_per_second": (counts.steps - before.steps) / max(now - max(then, batch.opened_at), 1e-3),
            "step_seconds": (counts.seconds - before.seconds) / requests if requests else None,
            "busy_seconds": max(now - busy_since, 0.0) if busy_since else 0.0,
            "episodes": int(counts.episodes),
            "return_sum": counts.returns,
            "memory_bytes": resident_bytes(pid),
        }
