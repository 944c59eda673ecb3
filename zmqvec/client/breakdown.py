"""Where the time of steps goes outside the envs, for `stats()`.

For each batch, a step's time is that in its own envs, plus transport, plus waiting for a slower batch:

    transport   the time from its request to the last reply to that, less the longest time in the envs among
                the request's batches. All batches of a link's table share one request.
    waiting     the rest, until the call's last request is answered. After `send` there is none.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from zmqvec.table.spans import Span


class Timing(NamedTuple):
    """What one reply says of time."""

    span: Span  # Its envs,
    asked: Span  # and those of its request.
    turns: int  # How many steps it holds: none, if it answers a reset or a load.
    seconds: bytes  # As in Steps, for all its turns together.
    slowest: bytes  # As in Steps.
    sent_at: float
    came_at: float
    # When the caller had last left the client's loop, and when it came back. Results that lay ready meanwhile
    # were not in transport.
    away: tuple[float, float]
    call: int | None  # The number of its call, if that waits for all its batches.
    ends_call: bool


class Breakdown:
    """With `inline`, the envs step in the caller's process, and so only while it waits for them."""

    def __init__(self, *, inline: bool) -> None:
        self._inline = inline
        self._call: int | None = None  # The latest that waits for all its batches,
        self._replies: list[Timing] = []  # and its replies so far.

    def split(self, timings: Iterable[Timing]) -> Iterator[tuple[Timing, float, float]]:
        """Yield each step's reply once its call has ended, with its transport and the rest of the call."""
        for timing in timings:
            if not timing.turns:
                continue
            if timing.call is None:
                yield timing, self._pace(timing, 0.0)[1], 0.0
                continue
            if timing.call != self._call:  # The one before has ended, or failed.
                self._call, self._replies = timing.call, []
            replies = self._replies
            replies.append(timing)
            if timing.ends_call:
                paces: dict[Span, tuple[float, float]] = {}
                for each in replies:
                    paces[each.asked] = self._pace(each, paces.get(each.asked, (0.0,))[0])
                whole = max(map(sum, paces.values()))
                for each in replies:
                    transport = paces[each.asked][1]
                    yield each, transport, whole - transport

    def _pace(self, timing: Timing, earlier: float) -> tuple[float, float]:
        """Return a request's longest time in the envs, `earlier` before this reply, and its transport."""
        sent, came, (left, back) = timing.sent_at, timing.came_at, timing.away
        in_envs = min(came - sent, max(earlier, *memoryview(timing.seconds).cast("d")))
        stepped_at = (max(sent, back) if self._inline else sent) + in_envs
        return in_envs, max(0.0, came - stepped_at - max(0.0, back - max(left, stepped_at)))
