"""One call of the vector env, and its share for each batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from zmqvec.protocol.messages import Draft
from zmqvec.table.buffers import Slot
from zmqvec.table.records import Rows

if TYPE_CHECKING:
    from zmqvec.client.batch_state import BatchState
    from zmqvec.client.inbox import Inbox


class Part(NamedTuple):
    """The envs of a call that lie in one batch."""

    lane: BatchState
    rows: list[int] | None  # Their numbers in the batch; None for all, in order.
    env_ids: Sequence[int]
    where: Sequence[int]  # Their positions in the call's arguments and results.
    pick: Any  # The same, as a slice where possible.


class Call:
    """Counts its requests down, and collects what goes wrong."""

    turns: int | None = None  # The number of steps, in a `step_many`.
    stall: Exception | None = None  # A deadline has passed, but the request may still be answered.
    results: Any = None  # Of a step that `Express` finished, but Ctrl-C kept from the caller.
    pending = 0

    def __init__(self, name: str, in_order: bool = True, inbox: Inbox | None = None) -> None:
        self.name, self.in_order = name, in_order
        self.inbox = inbox  # If its results are for `recv`.
        self.requests: list[Request] = []
        self.errors: list[Exception] = []


class Request:
    """A lane's own requests, such as `open`, have no call."""

    slot: Slot | None = None
    rows_in_slot: Rows | None = None
    direct = False  # It was sent over a direct link, so its runner can write to the slot.
    done = False
    result: Any = None  # Steps; a list of them for `step_many`; else a value per row.
    error: Exception | None = None
    masked = False  # A reset with a mask.
    replaces = False  # A reset that may replace a failed batch.
    optional = False  # `recv` offers its result, but another call may pass over it.
    dropped: frozenset[int] = frozenset()  # Env ids whose results no one is to get.

    def __init__(self, op: str, draft: Draft, timeout: float, part: Part, call: Call | None = None) -> None:
        self.op, self.draft, self.timeout, self.part, self.call = op, draft, timeout, part, call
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
