"""What every link does, and what it is given to do it with."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from zmqvec.client.batch_state import BatchState
from zmqvec.client.requests import Request
from zmqvec.client.spec import Spec
from zmqvec.errors import ProtocolError
from zmqvec.table.layout import Layout
from zmqvec.table.reader import Reader
from zmqvec.table.spans import BatchSet, Partition, renumbered
from zmqvec.table.steps import Steps
from zmqvec.transport.poller import Poller

# How long a `step` lets finished batches wait for the others, so that all are usually read at once.
PATIENCE_SECONDS = 0.05


class LinkContext(NamedTuple):
    """The vector env, as its links see it."""

    spec: Spec
    partition: Partition
    batches: Sequence[BatchState]
    poller: Poller
    on_steps: Callable[[Request, Steps], None]  # Takes the rows of some of a step's batches.

    def reader(self, layout: Layout) -> Reader:
        """Return a reader of a table's rows. Raises ProtocolError if they lack what this client needs."""
        if self.spec.options.replays and not layout.digests:
            raise ProtocolError("a layout lacks its `digests`")
        return Reader(layout, self.spec.observations)

    def extras(self, number: int, frames: list[Any]) -> Any:
        """Decode what a batch sent beside its rows, for `Reader.steps`. Raises ProtocolError."""
        fields = self.spec.decoder.decode(frames)
        self.spec.note_warnings(fields)
        return self.batches[number].span, fields


class Link(abc.ABC):
    """Carries the requests of some batches. Their results come only from `drain`, `tick` or the poller.

    Attributes:
        path: Its name in `stats()`.
        with_table: The batches that can take part in `start_step`.
        unchecked: `drain` must run before the next wait, since no descriptor will tell of its work.
    """

    path: str
    with_table: BatchSet = 0

    @property
    def unchecked(self) -> bool:
        return False

    @abc.abstractmethod
    def send(self, batch: BatchState, frames: list[Any], request: Request, now: float) -> None:
        """Deliver a message to one batch, whose reply goes to `batch.on_reply`."""

    def answered(self, batch: BatchState, now: float) -> None:  # noqa: B027
        """The batch has taken the reply to its message."""

    def opened(self, batch: BatchState) -> None:  # noqa: B027
        """The batch is open, and will be reached through this link."""

    def start_step(self, request: Request) -> None:
        """Step whole batches that are `with_table`. Their rows go to `LinkContext.on_steps`.

        If no table can be made just now, it has each batch send its part as a message.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def abandon(self, batch: BatchState, *, force: bool) -> None:
        """Let go of a batch, and deliver nothing more from it."""

    def renumber(self, numbers: dict[int, int]) -> None:
        """Follow a new partition, which gave the batches these numbers in place of their old ones."""
        self.with_table = renumbered(self.with_table, numbers)

    def drain(self) -> bool:
        """Handle what has come, and tell whether anything had."""
        return False

    def tick(self, now: float) -> None:  # noqa: B027
        """Act on silence."""

    def all_closed(self) -> bool:
        """Tell whether every abandoned batch is known to be closed, or out of reach."""
        return True

    def unused(self) -> bool:
        """Tell whether it has no batch left, open or closing."""
        return False

    @abc.abstractmethod
    def close(self) -> None: ...
