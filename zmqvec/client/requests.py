"""A call of the vector env, the requests that it is split into, and the steps under way in tables."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

from zmqvec.protocol.messages import Draft
from zmqvec.protocol.seals import write_sealed
from zmqvec.protocol.leaves import Column
from zmqvec.table.spans import BatchSet, EnvSet, Span

_call_numbers = itertools.count()


class Call:
    """Collects what its requests bring, until the caller takes it.

    Attributes:
        name: The method that it came from, as in the `*_wait` that can resume it.
        op: The protocol's name for its requests.
        results: By the span of some of its envs: their Steps, a list of Steps for `step_many`, or a value
            for each env.
        errors: Each with the envs that it left without a result.
        stall: The error for a deadline that has passed, though the request may still be answered.
        first_ready: Its results are for `recv`, so that no batch waits for another.
        number: No other call has it.
    """

    def __init__(self, name: str, op: str, span: Span, *, first_ready: bool = False) -> None:
        self.name, self.op, self.span, self.first_ready = name, op, span, first_ready
        self.waiting: BatchSet = span.batches
        self.answered: EnvSet = 0
        self.results: dict[Span, Any] = {}
        self.errors: list[tuple[Exception, EnvSet]] = []
        self.stall: Exception | None = None
        self.turns = 1  # How many steps it takes.
        self.number = next(_call_numbers)

    def settled(self) -> object:
        """Tell whether there is something to return or to raise."""
        return not self.waiting or self.errors or self.stall

    def add_result(self, span: Span, result: Any) -> None:
        self.waiting &= ~span.batches
        self.answered |= span.envs
        self.results[span] = result

    def add_error(self, span: Span, error: Exception) -> None:
        self.waiting &= ~span.batches
        self.errors.append((error, span.envs & ~self.answered))


@dataclass(frozen=True, slots=True)
class Message:
    """What a request says, in a form from which any batch that has some of its envs can be sent its part."""

    shared: dict[str, Any]
    ids: list[int]
    columns: dict[str, list[Any]]  # Fields with an item for each of `ids`.

    def fields(self, envs: Container[int], first: int) -> dict[str, Any]:
        """Return the request for its envs that are among `envs`, in a batch that starts at `first`."""
        rows = [row for row, env in enumerate(self.ids) if env in envs]
        own = {name: [column[row] for row in rows] for name, column in self.columns.items()}
        sealed = write_sealed(own["snapshots"]) if "snapshots" in own else {}
        return self.shared | own | sealed | {"envs": [self.ids[row] - first for row in rows]}


class Request:
    """What is sent for some envs: a message to one batch, or a step of whole batches in a table.

    A batch's own requests, such as `open`, have no call. A request keeps its own copy of all that the journal
    needs of it.
    """

    draft: Draft  # The message.
    form: Any  # The ActionForm of the actions, for a table.
    turns: list[list[Column]]  # The columns of its actions, for each step that it takes.
    seeds: Sequence[int | None] = ()  # Of a reset, for each env.
    options: list[Any] | None = None  # Likewise.
    mask: list[bool] | None = None  # Which envs a reset is for, if not all.
    message: Message | None = None  # What it says, if a new batch may have to be told the same.
    replays = 0.0  # The seconds that the steps which it plays again took the first time.
    read: Callable[[dict[str, Any]], Any] | None = None  # Takes its reply, in place of the BatchState.
    replaces = False  # It is a reset or a load that may replace a failed batch.
    sent_at = 0.0

    def __init__(self, op: str, span: Span, call: Call | None = None) -> None:
        self.op, self.span, self.call = op, span, call
        self.waiting: BatchSet = span.batches

    @property
    def awaits(self) -> int:
        """How many batches of a step in a table must have finished before any is reported."""
        return 1 if self.call and self.call.first_ready else self.waiting.bit_count()

    def actions_for(self, span: Span) -> list[Column]:
        """Return the actions of some of the envs of a step in a table."""
        if span is self.span:
            return self.turns[0]
        rows = self.span.locate(span)
        return [column[rows] for column in self.turns[0]]


class TableSteps:
    """Which batches are in a step in a table, and which could begin one.

    Attributes:
        routine: The batches that need no attention of their own: open, reset, with no message under way or
            waiting, and with no deadline apart from their step's.
    """

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.busy: BatchSet = 0
        self.routine: BatchSet = 0

    def mark(self, batch: int, *, routine: bool) -> None:
        self.routine = self.routine | 1 << batch if routine else self.routine & ~(1 << batch)

    def start(self, request: Request, now: float) -> None:
        request.sent_at = now
        self.requests.append(request)
        self.busy |= request.waiting

    def of(self, batch: int) -> Request | None:
        """Return the step that a batch is in."""
        if self.busy >> batch & 1:
            return next(request for request in self.requests if request.waiting >> batch & 1)
        return None

    def batches_of(self, call: Call) -> BatchSet:
        """Return the batches that are stepping for a call."""
        return sum(request.waiting for request in self.requests if request.call is call)

    def end(self, request: Request, batches: BatchSet) -> None:
        """Take these batches out of a step."""
        self.busy &= ~batches
        request.waiting &= ~batches
        if not request.waiting:
            self.requests.remove(request)
