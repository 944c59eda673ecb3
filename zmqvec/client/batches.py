"""Batches, which say where envs are, and requests on their way to them."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from zmqvec.client.budget import Budget
from zmqvec.client.options import Timeouts
from zmqvec.client.pending import Pending
from zmqvec.client.worker_info import Simulator, WorkerInfo
from zmqvec.protocol.messages import Draft
from zmqvec.protocol.reply import Reply
from zmqvec.protocol.request import EnvSet, Request, Selection
from zmqvec.protocol.result import Result
from zmqvec.recovery.checkpoints import Schedule

# How long finished parts of a request wait for the others, so that all are usually read at once.
PATIENCE_SECONDS = 0.05


class State(enum.Enum):
    PLACING = "looking for a worker"
    OPENING = "waiting for the reply to `open`"
    ATTACHING = "connecting to the runner, if that is on this host"
    STANDBY = "open for a move, and not yet a part of the vector"
    REBUILDING = "making its envs what they were"
    READY = "taking the caller's requests"
    BROKEN = "failed for good, or until a reset"


@dataclass(frozen=True)
class Origin:
    """What the envs that began in one batch have in common, however they are moved, split and joined.

    Attributes:
        env: Their name in a worker's catalog.
        opening: Returns the `open` for some of them, a worker and a purpose: "restart", "move" or None.
    """

    number: int
    env: str
    timeouts: Timeouts
    opening: Callable[[range, WorkerInfo, str | None], Draft]


@dataclass(slots=True)
class Wait:
    """The wait for a reply, a direct link or a worker."""

    since: float
    deadline: float
    excused: bool = False  # It got more time once, because the client had not been listening.
    overdue: bool = False  # The caller has been told that it is late.


@dataclass
class Recovery:
    """What has been learned since a batch failed, until its envs are as they were."""

    causes: list[str] = field(default_factory=list)
    told: bool = False  # The caller got one of the causes as an error.
    moved: str | None = None  # The move for which it is being rebuilt, in words.
    given_up: EnvSet = 0  # Their episodes end here, since going on crashes.
    replay_failures: int = 0
    problem: str | None = None  # Why its checkpoints were of no use.


@dataclass(eq=False)
class Batch:
    """Some neighbouring envs, which it keeps for life. Its runner, and its worker, may be replaced."""

    origin: Origin
    env_ids: range
    worker: WorkerInfo
    simulator: Simulator
    budget: Budget
    state: State = State.PLACING
    wait: Wait | None = None  # For the end of its state.
    search: Wait | None = None  # For a worker. It goes on if the one that was found is full.
    obstacle: str = "no worker answered"  # Why it is still placing.
    id: bytes | None = None  # Of the batch on its worker.
    pid: int | None = None
    link: Link | None = None
    error: Exception | None = None  # Why it is broken.
    # The caller's requests, which wait here unless it is ready and not paused.
    queue: deque[tuple[Pending, Request]] = field(default_factory=deque)
    paused: bool = False  # A move is taking over its envs, or a request could not be sent to it.
    stands_by: bool = False  # It is being made for a move.
    leaving: bool = False  # Its worker is shutting down, and waits for it to be moved.
    retires: bool = False  # Its runner must not be kept warm for another batch.
    has_served: bool = False  # It has been a part of the vector, so it can recover.
    has_past: bool = False  # A new runner's envs must be made what these were.
    last_resort: bool = False  # Its worker was chosen although it is known to have another revision.
    opened_at: float = 0.0
    models: tuple[bytes, ...] = ()  # The ids of those that its runner keeps, packed. The last was used last.
    normalisers: list[str] = field(default_factory=list)
    schedule: Schedule = field(default_factory=Schedule)
    checkpoint: Pending | None = None  # The latest that it was asked for.
    recovery: Recovery = field(default_factory=Recovery)
    strikes: int = 0  # Failures of one request that its envs may have caused.
    unproven: EnvSet = 0  # The envs of that request that have not been answered since.
    suspects: EnvSet = 0  # Envs that failed it twice, and may lose their episodes.

    def __post_init__(self) -> None:
        self.envs: EnvSet = (1 << len(self.env_ids)) - 1 << self.env_ids.start

    @property
    def address(self) -> str:
        return str(self.worker.address)

    @property
    def takes_checkpoint(self) -> bool:
        return bool(self.checkpoint and self.checkpoint.waiting)

    def reject(self, pending: Pending, request: Request, error: Exception) -> None:
        """Fail its share of a request of the caller's."""
        pending.fail(error, request.env_ids.bits)
        self.recovery.told = True


class BatchFailure(Exception):
    """The batch that this is raised for is lost. `culprits` are the envs to blame, if any are known."""

    def __init__(self, error: Exception, culprits: EnvSet = 0, code: str = "") -> None:
        self.error, self.culprits, self.code = error, culprits, code


class UnsentError(Exception):
    """A link cannot take a request, for the reason that this gives."""


@dataclass(slots=True, eq=False)
class Leg:
    """Those envs of a selection that one link reaches, with each batch's side by side."""

    link: Link | None  # None stands for the queue of its one batch.
    env_ids: Selection
    rows_of: dict[Batch, range]
    neighbours: EnvSet  # All envs of these batches.
    prepared: Any = None  # What the link has worked out of it.
    parts: dict[bytes, Selection] = field(default_factory=dict)  # By a reply's `rows`.


@dataclass(slots=True, eq=False)
class Flight:
    """The share of a request that went by one link, until each of its envs is answered or withdrawn."""

    id: int  # They rise.
    pending: Pending
    request: Request
    leg: Leg
    waiting: EnvSet
    sent_at: float
    large: tuple[int, ...] = ()  # The leaves in its block.
    starts: dict[EnvSet, float] | None = None  # When these neighbours finished an earlier request.
    waits: dict[Batch, Wait] | None = None  # Made only once it is slow.


class Link(Protocol):
    """Carries requests, and never reads their op. It calls its `Receiver` only while the client polls.

    Attributes:
        path: Its name in `stats()`.
    """

    path: str

    def send(self, flight: Flight) -> None:
        """Have each env run this after its earlier requests. Raises UnsentError if none will."""

    def abandon(self, batch: Batch, *, force: bool) -> None:
        """Let go of a batch, whose envs have been withdrawn from their flights."""


class Receiver(Protocol):
    """The client, as its links see it. An env's answers must reach it in the order of its requests."""

    def on_reply(self, flight: Flight, reply: Reply) -> None: ...

    def on_result(self, flight: Flight, result: Result) -> None: ...

    def on_open(self, batch: Batch, reply: dict[str, Any]) -> None: ...

    def on_attach(self, batch: Batch) -> None:
        """The batch has its link: the direct one, if that could be made."""

    def on_progress(self, batch: Batch) -> None:
        """The batch has finished another step of its rollout."""

    def on_lost(self, batch: Batch, error: Exception, code: str = "") -> None: ...
