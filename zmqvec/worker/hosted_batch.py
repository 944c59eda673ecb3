"""What the worker keeps for one batch, and the rule of request ids (sections 4.2 and 7.2). No I/O."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from zmqvec.protocol.messages import Refusal
from zmqvec.runner.supervisor import Process
from zmqvec.transport.sockets import ZERO_COPY_BYTES
from zmqvec.worker.capacity import Claim
from zmqvec.worker.listener import Route, Unsent
from zmqvec.worker.settings import Served

Purpose = Literal["open", "recovery", "move"]


@dataclass(slots=True)
class Contact:
    """Where and when a client was last heard from. The batches of a group share one."""

    route: Route
    time: float


@dataclass(eq=False)
class HostedBatch:
    id: bytes
    owner: bytes | None  # The client's public key.
    client: str
    label: str  # What the client calls itself. Unlike `client`, it tells apart programs that share a key.
    served: Served
    size: int
    first_env: int  # The client's number for its first env.
    purpose: Purpose  # The event that its opening is.
    route: Route  # Of the latest request.
    request: dict[str, Any]  # The envelope of the latest request.
    opening: list[Any]  # The frames of `open`, until a runner has answered them.
    signature: object  # Equal for batches that could use the same warm envs; None if none could.
    notify: bool
    handover: bool  # At a shutdown, its client wants time to move its envs away.
    wants_direct: bool
    opened_at: float
    contact: Contact
    group: bytes | None  # These two are from `open`, for `run`.
    max_message_bytes: int
    busy: bool = True
    reply: list[Any] | None = None
    process: Process | None = None
    opened: bool = False
    revision: str | None = None  # As its runner reported it.
    token: bytes | None = None
    direct: bool = False
    steps_seen: float = 0.0  # Of those that its runner has counted.
    ending: dict[str, Any] | None = None  # The error for later requests, from when its end is decided.
    refusal: dict[str, Any] | None = None  # Why it takes no more `run`, though it is not ending.
    closer: tuple[Route, dict[str, Any]] | None = None  # The `close` to answer when it has ended.
    progress: bool = False  # Its closer wants to hear which envs are still open.
    closed: set[int] = field(default_factory=set)  # The envs whose `close` has returned.
    grace: float | None = None  # For each env's `close`, in place of the worker's.
    unsent: Unsent = field(default_factory=Unsent)

    @property
    def claim(self) -> Claim:
        return Claim(self.client, self.size, since=self.contact.time)

    @property
    def slot(self) -> int | None:
        return self.process.slot if self.process else None

    @property
    def unclosed(self) -> list[int]:
        return [env for env in range(self.size) if env not in self.closed] if self.opened else []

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

    def retire(self) -> None:
        """Keep only what an ended batch needs. A small last reply stays, for a client that lost it."""
        small = self.reply and len(self.reply) == 1 and len(self.reply[0]) <= ZERO_COPY_BYTES // 4
        if self.busy or self.closer or not small:
            self.reply = None
        self.process = self.signature = None
        self.busy, self.opening = False, []

    def share(self, contact: Contact) -> None:
        """From now on, word from the client about any batch that has this contact counts for this one too."""
        contact.route, contact.time, self.contact = self.contact.route, self.contact.time, contact
