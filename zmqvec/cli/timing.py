"""Measuring where the time of `zmqvec run` goes, for its last lines."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from zmqvec import ZmqVectorEnv
from zmqvec.cli.bottleneck import BatchFigures, Load, duration, find_bottleneck, last_batch
from zmqvec.protocol.limits import MIB
from zmqvec.protocol.messages import VERSION, pack
from zmqvec.protocol.records import schema_of
from zmqvec.transport import addresses
from zmqvec.transport.keys import ClientKeys
from zmqvec.transport.sockets import dealer_socket, receive_frames, send_frames

_WARM_UP_STEPS = 5  # They fill caches, and Gymnasium checks the envs in them.
_LOOK_SECONDS = 0.1
_PINGS, _PING_SECONDS = 8, 3.0
_PRIVATE = "the private worker"  # Its address is a temporary path, which means nothing to the reader.


class Timing:
    """Covers a run's steps from the end of its warm-up, or from when envs last changed their worker."""

    def __init__(self, envs: ZmqVectorEnv, steps: int) -> None:
        self._envs, self._warm_up = envs, min(_WARM_UP_STEPS, steps // 2)
        self._start(envs.stats())

    def _start(self, rows: list[dict[str, Any]]) -> None:
        self._before, self._steps, self._seconds = rows, 0, 0.0
        self._look_at = 0.0
        self._loads = np.zeros(len(Load._fields) + 1)  # Their sum, and then their number.

    def add(self, steps: int, seconds: float, carried: tuple[Any, Any, Any] | None) -> None:
        """Note steps that took so long. `carried` has a single step's actions, observations and infos."""
        self._steps, self._seconds = self._steps + steps, self._seconds + seconds
        if 0 < self._warm_up <= self._steps:
            self._warm_up = 0
            self._start(self._envs.stats())
        elif self._seconds >= self._look_at:
            self._look_at = self._seconds + _LOOK_SECONDS
            if carried:
                self._loads += (*_load(*carried), 1)
            self._current_rows()

    def _current_rows(self) -> list[dict[str, Any]]:
        rows = self._envs.stats()
        if _layout(rows) != _layout(self._before):
            self._start(rows)
        return rows

    def summary(self, keys: ClientKeys | None, *, private: bool) -> dict[str, Any]:
        """Return `by_worker` and `bottleneck`. With no step to judge by, they are empty and None.

        Rollouts get no `bottleneck`, whose rule is for a round trip in each step.
        """
        rows = self._current_rows()
        if not self._steps:
            return {"by_worker": [], "bottleneck": None}
        batches = [_figures(*pair, self._steps) for pair in zip(self._before, rows, strict=True)]
        if private:
            batches = [batch._replace(worker=_PRIVATE) for batch in batches]
        by_worker = [
            _worker_summary([batch for batch in batches if batch.worker == worker])
            for worker in dict.fromkeys(batch.worker for batch in batches)
        ]
        if not self._loads[-1]:
            return {"by_worker": by_worker, "bottleneck": None}
        last = last_batch(batches)
        round_trip = 0.0 if private or last.path == "direct" else _round_trip(last.worker, keys)
        load = Load(*(self._loads[:-1] / self._loads[-1] / self._envs.num_envs).tolist())
        limit = find_bottleneck(self._seconds / self._steps, batches, load, round_trip)
        return {"by_worker": by_worker, "bottleneck": limit._asdict()}


def _layout(rows: list[dict[str, Any]]) -> list[Any]:
    return [(row["worker"], row["env_ids"]) for row in rows]


def _figures(before: dict[str, Any], after: dict[str, Any], steps: int) -> BatchFigures:
    def mean(key: str) -> float:
        return float(after[key] - (before[key] or 0.0)) / steps

    timed = after["transport_seconds"] is not None
    return BatchFigures(
        after["worker"],
        after["path"],
        after["env_ids"],
        mean("env_seconds" if timed else "other_seconds"),
        mean("waiting_seconds"),
        mean("transport_seconds") if timed else None,
        after["slowest_env"],
        after["slowest_env_share"],
    )


def _load(actions: Any, obs: Any, infos: Any) -> Load:
    """Return what a step of all envs carried."""
    info_bytes, values = _weigh(infos := _without_masks(infos))
    in_columns = schema_of(infos) is not None  # A record takes such infos with no work for each value.
    return Load(_weigh((actions, obs))[0], info_bytes, 0 if in_columns else values)


def _weigh(value: Any) -> tuple[int, int]:
    """Return about how many bytes a batched value holds, and how many Python objects the envs gave for it."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.nbytes, len(value) if value.ndim else 1
    if isinstance(value, np.ndarray):
        value = [each for each in value.flat if each is not None]  # None stands for an env without that key.
    if isinstance(value, dict):
        value = [*_without_masks(value).values()]
    if isinstance(value, list | tuple):
        parts = [*map(_weigh, value)]
        return sum(size for size, _ in parts), sum(count for _, count in parts)
    return len(value) if isinstance(value, str | bytes) else 8, 1


def _without_masks(infos: dict[Any, Any]) -> dict[Any, Any]:
    """Leave out Gymnasium's masks, such as `_lives` beside `lives`, which the client makes itself."""
    masks = {f"_{key}" for key in infos}
    return {key: value for key, value in infos.items() if key not in masks}


def _round_trip(worker: str, keys: ClientKeys | None) -> float:
    """Return the seconds of the quickest of a few `hello`s on one connection, or 0 if none is answered."""
    deadline, times = time.perf_counter() + _PING_SECONDS, list[float]()
    (address,) = addresses.parse_list([worker])
    with contextlib.closing(dealer_socket(address, keys, 16 * MIB)) as socket:
        socket.connect(str(address))
        while len(times) < _PINGS and (sent := time.perf_counter()) < deadline:
            send_frames(socket, pack({"v": VERSION, "op": "hello", "id": 0}))
            if not socket.poll(int((deadline - sent) * 1000)):
                break
            times.append(time.perf_counter() - sent)
            receive_frames(socket, 1)
    return min(times, default=0.0)


def _worker_summary(batches: Sequence[BatchFigures]) -> dict[str, Any]:
    """Return the means over a worker's batches, for one step."""
    transports = [batch.transport for batch in batches if batch.transport is not None]
    slowest = max(batches, key=lambda batch: batch.in_envs * (batch.slowest_env_share or 0))
    return {
        "worker": batches[0].worker,
        "num_envs": sum(len(batch.env_ids) for batch in batches),
        "env_seconds": statistics.fmean(batch.in_envs for batch in batches),
        "waiting_seconds": statistics.fmean(batch.waiting for batch in batches),
        "transport_seconds": statistics.fmean(transports) if transports else None,
        "slowest_env": slowest.slowest_env,
    }


def worker_lines(workers: list[dict[str, Any]]) -> Iterator[str]:
    """Yield a table with a line for each of `by_worker`."""
    table = [("", "envs", "in envs", "waiting", "transport", "slowest env")]
    for each in workers:
        seconds = (each[f"{part}_seconds"] for part in ("env", "waiting", "transport"))
        in_envs, waiting, transport = ("?" if part is None else duration(part) for part in seconds)
        slowest = "?" if each["slowest_env"] is None else str(each["slowest_env"])
        table.append((each["worker"], f"{each['num_envs']:,}", in_envs, waiting, transport, slowest))
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    for name, *cells in table:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])
