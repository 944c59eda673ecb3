"""One call of the vector env, and its share for each batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from zmqvec.transport.memory import Slot
from zmqvec.wire.messages import Draft

if TYPE_CHECKING:
    from zmqvec.client.inbox import Inbox
    from zmqvec.client.lane import Lane

_NONE: frozenset[int] = frozenset()


class Part(NamedTuple):
    """The envs of a call that lie in one batch."""

    lane: Lane
    rows: list[int] | None  # Their numbers in the batch; None for all, in order.
    env_ids: Sequence[int]
    where: Sequence[int]  # Their positions in the call's arguments and results.
    pick: Any  # The same, as a slice where possible.


class Call:
    """Counts its requests down, and collects what goes wrong."""

    __slots__ = ("errors", "in_order", "inbox", "name", "pending", "requests", "stall", "turns")

    def __init__(
        self, name: str, in_order: bool = True, inbox: Inbox | None = None, turns: int | None = None
    ) -> None:
        self.name, self.in_order = name, in_order
        self.inbox = inbox  # If its results are for `recv`.
        self.requests: list[Request] = []
        self.pending = 0
        self.turns = turns  # The number of steps, in a `step_many`.
        self.errors: list[Exception] = []
        self.stall: Exception | None = None  # A deadline has passed, but the request may still be answered.


class Request:
    """A lane's own requests, such as `open`, have no call."""

    __slots__ = (
        *("call", "done", "draft", "dropped", "error", "masked", "op", "optional", "part"),
        *("replaces", "result", "slot", "timeout", "turns", "views"),
    )

    def __init__(
        self,
        op: str,
        draft: Draft,
        timeout: float,
        part: Part,
        call: Call | None = None,
        slot: Slot | None = None,
    ) -> None:
        self.op, self.draft, self.timeout, self.part, self.call, self.slot = (
            op,
            draft,
            timeout,
            part,
            call,
            slot,
        )
        self.views: dict[int, Any] | None = None  # Its rows of the slot, by the number of their leaf.
        self.done = False
        self.result: Any = None  # Steps; a list of them for `step_many`; else a value per row.
        self.error: Exception | None = None
        self.turns = 1  # The number of steps in a `step_many`.
        self.masked = False  # A reset with a mask.
        self.replaces = False  # A reset that may replace a failed batch.
        self.optional = False  # `recv` offers its result, but another call may pass over it.
        self.dropped = _NONE  # Env ids whose results no one is to get.
        if call:
            call.requests.append(self)
            call.pending += 1

    def finish(self, error: Exception | None = None) -> None:
        self.done, self.error = True, error
        if call := self.call:
            call.pending -= 1
            if error:
                call.errors.append(error)
            if call.inbox:
                call.inbox.ready.append(self)
