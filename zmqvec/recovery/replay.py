"""The journal's one player: the requests that bring new envs from their bases to where the old ones are."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import msgpack
import numpy as np

from zmqvec.protocol.limits import MIB, too_large
from zmqvec.protocol.reply import TIMES
from zmqvec.protocol.request import EnvSet, Request, Selection, Selections
from zmqvec.recovery.journal import NEVER, Entry, Journal

_NIL, _TRUE = msgpack.packb(None), msgpack.packb(True)
# Of one piece of work, between two pauses. Its steps are joined into as few requests as they can be.
_MOST_ENTRIES, _MOST_STEPS, _MOST_BYTES = 2048, 1 << 16, 4 * MIB


class Replay:
    """A copy of the journal for some envs, so their old batch may go on stepping while this is sent.

    Args:
        envs: They are all in one batch. Those without a base are left out.
        unready: The envs that need a reset, which no digest vouches for.
        newest: Start from the latest checkpoints, and not from those before.
        pack: Encodes each of some values.

    Attributes:
        env_ids: The envs that it plays.
    """

    def __init__(
        self,
        journal: Journal,
        selections: Selections,
        envs: range,
        unready: EnvSet,
        pack: Callable[[list[Any]], list[bytes]],
        *,
        newest: bool = False,
    ) -> None:
        journal.trim()
        self._selections, self._pack, self._episodes = selections, pack, journal.episodes
        self.env_ids = selections.of([env for env in envs if journal.since[env] != NEVER])
        ids, self._since = self.env_ids.ids.tolist(), journal.since.copy()
        starts, digests = [journal.starts[env] for env in ids], journal.digests[ids].tolist()
        self._checks = {
            "digests": [None if unready >> env & 1 else own for env, own in zip(ids, digests, strict=True)]
        }
        if journal.episodes:
            options = [journal.options[env] or _NIL for env in ids]
            self._base = Request("reset", self.env_ids, columns={"starts": pack(starts), "options": options})
        else:
            kept = [journal.checkpoints[env][-1 if newest else 0] for env in ids]
            self._since[ids], self._checks["starts"] = [each.position for each in kept], starts
            snapshots = [each.snapshot for each in kept]
            self._base = Request("load", self.env_ids, args={"base": _TRUE}, snapshots=snapshots)
        first, bits = self._since[ids].min(initial=NEVER), self.env_ids.bits
        self._entries = [
            entry
            for entry in journal.log
            if entry.answered.bits & bits and entry.position + entry.request.steps > first
        ]

    def requests(self, limit: int) -> Iterator[Request | None]:
        """Yield `replay` requests, and None for a pause. Raises LimitError if one cannot be under `limit`.

        An env has come out right if the answer to each says so.
        """
        inner, seconds = [self._base.encode()], 0.0
        for entries in self._pieces(min(limit // 4, _MOST_BYTES)):
            yield None
            more = [request.encode() for request in self._played(entries)]
            if len(inner) > _MOST_ENTRIES or sum(map(len, inner + more)) > min(limit // 2, _MOST_BYTES):
                yield self._bundle(inner, seconds, {}, limit)
                inner, seconds = [], 0.0
            inner, seconds = inner + more, seconds + _seconds(entries)
        yield self._bundle(inner, seconds, self._checks, limit)

    def _bundle(self, inner: list[bytes], seconds: float, checks: dict[str, Any], limit: int) -> Request:
        args = {"requests": msgpack.packb(inner), "from_snapshots": msgpack.packb(not self._episodes)}
        columns = {name: self._pack(values) for name, values in checks.items()}
        request = Request("replay", self.env_ids, columns=columns, args=args, seconds=seconds)
        if request.size() > limit:
            raise too_large(request.size(), limit)
        return request

    def _pieces(self, most_bytes: int) -> Iterator[list[Entry]]:
        piece, steps, size = list[Entry](), 0, 0
        for entry in self._entries:
            own = entry.size + 64 + 8 * self.env_ids.count  # It may become a request, with a header.
            steps, size = steps + entry.request.steps, size + own
            if piece and (len(piece) >= _MOST_ENTRIES or steps > _MOST_STEPS or size > most_bytes):
                yield piece
                piece, steps, size = [], entry.request.steps, own
            piece.append(entry)
        if piece:
            yield piece

    def _played(self, entries: list[Entry]) -> Iterator[Request]:
        """Yield these entries' requests, each for those of our envs whose base lies before it."""
        for _, alike in itertools.groupby(entries, _kind):
            run = [*alike]
            request, own = Request.joined([entry.request for entry in run]), self._own(run[0].answered)
            positions = [
                at for entry in run for at in range(entry.position, entry.position + entry.request.steps)
            ]
            joins_at = np.searchsorted(positions, self._since[own.ids])
            for first, stop in itertools.pairwise(sorted({*joins_at.tolist(), request.steps})):
                yield request.steps_between(first, stop).only(self._selections.of(own.ids[joins_at <= first]))

    def _own(self, answered: Selection) -> Selection:
        return self._selections.within(answered, self.env_ids.bits)


def _kind(entry: Entry) -> object:
    """Return what is equal for entries that can be played as one."""
    request = entry.request
    return (request.env_ids, entry.answered, request.forms()) if request.op == "step" else entry.position


def _seconds(entries: list[Entry]) -> float:
    """Return how long these took in their slowest batch. Workers measured that, and may be wrong."""
    slowest = (max(np.frombuffer(entry.times, TIMES)["seconds"].tolist(), default=0.0) for entry in entries)
    return sum(seconds for seconds in slowest if 0 < seconds < 1e6)
