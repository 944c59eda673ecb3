"""Where the time of steps goes outside the envs, and which env of each batch is slowest, for `stats()`.

For each batch, a step's time is that in its own envs, plus transport, plus waiting for a slower batch:

    transport   the time from its request to the last reply to that, less the longest time in the envs among
                the request's batches. All batches of a link's table share one request.
    waiting     the rest, until the call's last request is answered. After `send` there is none.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from zmqvec.client.requests import Request
from zmqvec.table.spans import Partition, Span
from zmqvec.table.steps import SLOWEST

_RECENT_REPLIES = 256


class Breakdown:
    """Replies are added up only now and then, which is cheaper.

    Args:
        inline: The envs step in the caller's process, and so only while it waits for them.

    Attributes:
        away: When the caller last left the client's loop, and when it came back. Results that lay ready
            meanwhile were not in transport.
    """

    def __init__(self, partition: Partition, *, inline: bool) -> None:
        self.away, self._inline = (0.0, 0.0), inline
        self._sums = np.zeros((2, partition.num_batches))
        self._slowest: np.ndarray = np.zeros(partition.num_batches, SLOWEST)
        # Each is a reply's span, `seconds` and `slowest`; its transport; and its envs' time with waiting.
        self._recent: list[tuple[Span, bytes, bytes, float, float]] = []

    def add(self, request: Request, span: Span, seconds: bytes, slowest: bytes, now: float) -> None:
        """Note a reply to a step, before its call has taken it. `seconds` and `slowest` are as in Steps."""
        call, sent, (left, back) = request.call, request.sent_at, self.away
        assert call is not None
        earlier = 0.0 if call.first_ready else call.paces.get(request.span, (0.0,))[0]
        in_envs = min(now - sent, max(earlier, *memoryview(seconds).cast("d")))
        stepped_at = (max(sent, back) if self._inline else sent) + in_envs
        transport = max(0.0, now - stepped_at - max(0.0, back - max(left, stepped_at)))
        if call.first_ready:
            self._recent.append((span, seconds, slowest, transport, 0.0))
        else:
            call.paces[request.span] = in_envs, transport
            call.replies.append((request.span, span, seconds, slowest))
            if call.waiting == span.batches:
                whole = max(map(sum, call.paces.values()))
                for asked, span, seconds, slowest in call.replies:
                    transport = call.paces[asked][1]
                    self._recent.append((span, seconds, slowest, transport, whole - transport))
        if len(self._recent) >= _RECENT_REPLIES:
            self._add_up()

    def figures(self) -> list[tuple[float, float, tuple[int, float]]]:
        """Return each batch's transport, its waiting, and its latest `slowest`, as its worker gave that."""
        self._add_up()
        transport, waiting = self._sums.tolist()
        return [*zip(transport, waiting, self._slowest.tolist(), strict=True)]

    def hand_down(self, heirs: list[int], num_batches: int) -> None:
        """Give each batch's seconds to one of a new partition, so that their sums never fall."""
        self._add_up()
        sums, self._sums = self._sums, np.zeros((2, num_batches))
        np.add.at(self._sums.T, heirs, sums.T)
        self._slowest = np.zeros(num_batches, SLOWEST)

    def _add_up(self) -> None:
        by_span = defaultdict(list)
        for position, reply in enumerate(self._recent):
            by_span[reply[0]].append(position)
        for span, positions in sorted(by_span.items(), key=lambda each: each[1][-1]):  # The latest last.
            _, seconds, slowest, transport, paced = zip(
                *map(self._recent.__getitem__, positions), strict=True
            )
            in_envs = np.fmax(np.frombuffer(b"".join(seconds)), 0).reshape(len(positions), -1)  # Or NaN.
            self._sums[0, span.batch_index] += sum(transport)
            self._sums[1, span.batch_index] += np.fmax(np.array(paced)[:, None] - in_envs, 0).sum(0)
            self._slowest[span.batch_index] = np.frombuffer(slowest[-1] or bytes(SLOWEST.itemsize), SLOWEST)
        self._recent = []
