"""What the worker keeps for one batch, and the rule of request ids (sections 4.2 and 7.2). No I/O."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zmqvec.protocol.messages import Refusal
from zmqvec.runner.supervisor import Process
from zmqvec.table.buffers import SlotPool
from zmqvec.transport.sockets import ZERO_COPY_BYTES
from zmqvec.worker.capacity import Claim
from zmqvec.worker.listener import Route
from zmqvec.worker.settings import Served

_MAX_UNSENT = 4


@dataclass(eq=False)
class HostedBatch:
    id: bytes
    owner: bytes | None  # The client's public key.
    client: str
    served: Served
    size: int
    route: Route
    request: dict[str, Any]  # The envelope of the latest request.
    opening: list[Any]  # The frames of `open`, until a runner has them.
    signature: object  # Equal for batches that could use the same warm envs; None if none could.
    notify: bool
    wants_direct: bool
    opened_at: float
    renewed_at: float
    busy: bool = True
    reply: list[Any] | None = None
    process: Process | None = None
    opened: bool = False
    leaves: dict[int, int] = field(default_factory=dict)
    pool: SlotPool | None = None
    token: bytes | None = None
    direct: bool = False
    ending: dict[str, Any] | None = None  # The error for later requests, from when its end is decided.
    closer: tuple[Route, dict[str, Any]] | None = None  # The `close` to answer when it has ended.
    _unsent: list[tuple[Route, weakref.ref]] = field(default_factory=list)

    @property
    def claim(self) -> Claim:
        return Claim(self.client, self.size)

    def repeats(self, request: dict[str, Any]) -> bool:
        """Tell a repeat of the latest request from the next one. Raises Refusal if it is neither."""
        latest = self.request["id"]
        if request["id"] == latest:
            return True
        if request["id"] != latest + 1 or request["op"] == "open":
            raise Refusal("bad_id", f"the batch is open and expects id {latest + 1}, got {request['id']}")
        if self.busy:
            raise Refusal("busy", f"request {latest} is still running; a batch takes one at a time")
        return False

    def outgoing(self) -> list[Any] | None:
        """Return the stored reply to send, or None if this connection left several large ones unread."""
        frames = self.reply
        if frames is None or max(map(len, frames)) < ZERO_COPY_BYTES:
            return frames
        self._unsent = unsent = [each for each in self._unsent[-4 * _MAX_UNSENT :] if each[1]() is not None]
        if len(unsent) >= _MAX_UNSENT and sum(route == self.route for route, _ in unsent) >= _MAX_UNSENT:
            return None
        # ZeroMQ holds on to a large frame until it has left, so a new view of it lives exactly that long.
        largest = (sizes := [*map(len, frames)]).index(max(sizes))
        view = np.frombuffer(frames[largest], np.uint8)
        self._unsent.append((self.route, weakref.ref(view)))
        return [*frames[:largest], view, *frames[largest + 1 :]]
