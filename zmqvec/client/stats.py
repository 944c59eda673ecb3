"""Counts and seconds, for `stats()`, for balancing the pool and for spacing checkpoints.

For each batch, a step's time is that in its own envs, plus transport, plus waiting for a slower batch:

    transport   the time from its request to the last reply to that, less the longest time in the envs among
                the request's batches. All batches on one link share a request.
    waiting     the rest, until the call's last request is answered. After `send` there is none.

A batch's figures are kept at its first env, so that a move has nothing to hand over.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from zmqvec.client.batches import Batch
from zmqvec.protocol.reply import TIMES
from zmqvec.protocol.request import Selection

MOST_RECENT = 256
_MOST_KEPT = 4096
# Env steps; seconds in the envs, from request to reply, in transport and in waiting; and four counts.
STEPS, IN_ENVS, IN_ALL, TRANSPORT, WAITING, RESTARTS, REPLAYED, TRUNCATED, MOVES = range(9)


class Timing(NamedTuple):
    """What one reply says of time."""

    env_ids: Selection
    times: bytes  # As in `Reply`.
    steps: int  # For each env: none, if it answers a reset or a load.
    flight: int
    eager: bool
    ends_call: bool
    sent_at: float  # The same for all flights of a call, unless one had to wait for its batch.
    came_at: float
    # When the caller had last left the client's loop, and when it came back. Results that lay ready meanwhile
    # were not in transport.
    left_at: float
    back_at: float


class Stats:
    """Replies are only noted as they come, and many are added up at once.

    Args:
        inline: The envs step in the caller's process, and so only while it waits for them.

    Attributes:
        recent: Timings, as plain tuples, which are quicker to make. Call `add_up` when there are MOST_RECENT.
    """

    def __init__(self, num_envs: int, *, inline: bool) -> None:
        self.recent: list[tuple[Any, ...]] = []
        self._inline, self._sums = inline, np.zeros((MOVES + 1, num_envs))
        self._slowest = np.zeros(num_envs, TIMES)
        self._first_of = np.zeros(num_envs, np.int64)  # By env, the first of its batch.
        self._parts: dict[Selection, bytes] = {}  # For each batch in it, its first env and its rows.
        self._counted = 0  # The first of `recent` are of a call that has not ended, and lack only its times.

    def place(self, batches: list[Batch]) -> None:
        self.add_up()
        firsts = np.repeat([each.env_ids.start for each in batches], [len(each.env_ids) for each in batches])
        self._first_of, self._parts, self.recent, self._counted = firsts, {}, [], 0

    def count(self, batch: Batch, figure: int, amount: int = 1) -> None:
        self._sums[figure, batch.env_ids.start] += amount

    def forget_slowest(self, batch: Batch) -> None:
        self.add_up()
        self._slowest[batch.env_ids.start] = 0

    def sums(self, batches: list[Batch]) -> np.ndarray:
        """Return a column for each of the vector's batches, with the rows that are named above."""
        self.add_up()
        return np.add.reduceat(self._sums, [batch.env_ids.start for batch in batches], axis=1)

    def seconds_in_envs(self, batch: Batch) -> float:
        self.add_up()
        return float(self._sums[IN_ENVS, batch.env_ids.start : batch.env_ids.stop].sum())

    def report(self, batches: list[Batch]) -> list[dict[str, Any]]:
        """Return what `stats()` does."""
        rows = []
        for batch, sums in zip(batches, self.sums(batches).T.tolist(), strict=True):
            _, env, share = self._slowest[batch.env_ids.start].item()
            named = env < len(batch.env_ids) and 0 < share <= 1
            rows.append(
                {
                    "worker": batch.address,
                    "env_ids": list(batch.env_ids),
                    "path": _path(batch, inline=self._inline),
                    "pid": batch.pid,
                    "restarts": int(sums[RESTARTS]),
                    "replayed": int(sums[REPLAYED]),
                    "truncated": int(sums[TRUNCATED]),
                    "moves": int(sums[MOVES]),
                    "steps": int(sums[STEPS]),
                    "env_seconds": sums[IN_ENVS],
                    "other_seconds": max(sums[IN_ALL] - sums[IN_ENVS], 0.0),
                    "waiting_seconds": sums[WAITING],
                    # A worker need not time its envs, and then transport cannot be told from them.
                    "transport_seconds": sums[TRANSPORT] if sums[IN_ENVS] or not sums[STEPS] else None,
                    "slowest_env": batch.env_ids[env] if named else None,
                    "slowest_env_share": share if named else None,
                }
            )
        return rows

    def _parts_of(self, env_ids: Selection) -> bytes:
        if len(self._parts) >= _MOST_KEPT:
            self._parts.clear()
        firsts = self._first_of[env_ids.ids]
        (starts,) = np.diff(firsts, prepend=-1).nonzero()
        self._parts[env_ids] = np.stack([firsts[starts], np.diff(starts, append=len(firsts))], 1).tobytes()
        return self._parts[env_ids]

    def add_up(self) -> None:
        recent, counted = self.recent, self._counted
        if len(recent) == counted:
            return
        selections, times, *numbers = zip(*recent, strict=True)
        all_: Any = Timing(selections, times, *np.array(numbers, float))  # type: ignore[arg-type]
        parts = [self._parts.get(each) or self._parts_of(each) for each in selections]
        # Both have 16 bytes for each batch, unless a worker's reply lacks some.
        data = [
            own if len(own) == len(each) else bytes(len(each)) for own, each in zip(times, parts, strict=True)
        ]
        timed = np.frombuffer(b"".join(data), TIMES)
        firsts, rows = np.frombuffer(b"".join(parts), np.int64).reshape(-1, 2).T
        counts = np.fromiter(map(len, parts), np.intp) // 16
        reply = np.repeat(np.arange(len(recent)), counts)  # Of each part.
        stepping, fresh = all_.steps > 0, reply >= counted
        # The replies of a call that waits for all its envs follow each other, up to the one that ends it.
        ends = (all_.ends_call > 0) & (all_.eager == 0)
        call = ends.cumsum() - ends
        unfinished = stepping & (all_.eager == 0) & (call == ends.sum())
        with np.errstate(all="ignore"):  # A worker measured the seconds in the envs.
            seconds, is_last = np.fmax(timed["seconds"], 0), ~np.isnan(timed["seconds"])
            transport, rest = self._outside_envs(all_, call, np.maximum.reduceat(seconds, _starts(reply)))
            ended = (stepping & ~unfinished)[reply] & is_last
            for figure, chosen, values in (
                (STEPS, fresh, all_.steps[reply] * rows),
                (IN_ENVS, fresh, seconds),
                (IN_ALL, fresh & is_last, (all_.came_at - all_.sent_at)[reply]),
                (TRANSPORT, ended, transport[reply]),
                (WAITING, ended, np.fmax(rest[reply] - seconds, 0)),
            ):
                self._sums[figure] += np.bincount(firsts[chosen], values[chosen], len(self._first_of))
        self._slowest[firsts[ended]] = timed[ended]
        recent[:] = [recent[at] for at in unfinished.nonzero()[0][-MOST_RECENT // 2 :]]
        self._counted = len(recent)

    def _outside_envs(self, all_: Any, call: np.ndarray, longest: np.ndarray) -> tuple[Any, Any]:
        """Return each reply's transport, and the rest of its call's time."""
        eager = all_.eager > 0
        keys = np.where(eager, -1 - np.arange(len(eager)), all_.flight)  # An eager reply stands alone.
        flight = np.unique(keys, return_inverse=True)[1]
        came, back = _most(all_.came_at, flight), _most(all_.back_at, flight)
        in_envs = np.minimum(came - all_.sent_at, _most(longest, flight))
        stepped_at = (np.maximum(all_.sent_at, back) if self._inline else all_.sent_at) + in_envs
        unwatched = np.maximum(back - np.maximum(_most(all_.left_at, flight), stepped_at), 0)
        transport = np.maximum(came - stepped_at - unwatched, 0)
        whole = _most(np.where(eager | (all_.steps == 0), 0, in_envs + transport), call)
        return transport, np.where(eager, 0, whole - transport)


def _starts(groups: np.ndarray) -> np.ndarray:
    return np.diff(groups, prepend=-1).nonzero()[0]


def _most(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return for each value the largest in its group. None is negative."""
    most = np.zeros(len(values))
    np.maximum.at(most, groups, values)
    return most[groups]


def _path(batch: Batch, *, inline: bool) -> str:
    if batch.link:
        return batch.link.path
    return "inline" if inline else "ipc" if batch.worker.address.path else "tcp"
