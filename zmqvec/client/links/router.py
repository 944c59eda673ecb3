"""Which link each batch is on, and waiting on all of them.

A batch is opened, kept and closed through the link to its worker. Once its runner has taken a direct
connection, its requests go by the shared link.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from zmqvec.client.batch_state import BatchState
from zmqvec.client.discovery import Discovery
from zmqvec.client.leases import Leases
from zmqvec.client.links.inline import InlineLink
from zmqvec.client.links.link import Link, LinkContext
from zmqvec.client.links.per_batch import PerBatchLink
from zmqvec.client.links.remote import RemoteLink
from zmqvec.client.links.shared import SharedLink
from zmqvec.client.requests import Request
from zmqvec.client.search import Search
from zmqvec.client.spec import Spec
from zmqvec.table.spans import BatchSet, Partition, renumbered
from zmqvec.table.steps import Steps
from zmqvec.transport.addresses import Address
from zmqvec.transport.poller import Poller


class Router:
    """It is the `Carrier` of every batch. Without `discovery`, the envs run in this process.

    Attributes:
        with_table: The batches whose link can step them in a table.
        health: Which workers to avoid.
    """

    def __init__(
        self,
        spec: Spec,
        partition: Partition,
        discovery: Discovery | None,
        batches: Sequence[BatchState],
        on_steps: Callable[[Request, Steps], None],
    ) -> None:
        self.with_table: BatchSet = 0
        self.health = spec.health
        self._poller = Poller()
        self._context = LinkContext(spec, partition, batches, self._poller, on_steps)
        self._keys = discovery.keys if discovery else None
        self._search = Search(discovery, spec, batches, self._poller) if discovery else None
        self._leases = Leases(self._keys)
        self.inline = None if discovery else InlineLink(self._context)
        self._shared: SharedLink | None = None
        self._workers: dict[Address, PerBatchLink] = {}
        self._polled: list[Link] = [self.inline] if self.inline else []  # Those that can be `unchecked`.
        self._home: dict[int, Link] = {}  # By batch, the link that opened it,
        self.link_of: dict[int, Link] = {}  # and the one that its requests take.

    def watch(self, fd: int, callback: Callable[[], None]) -> None:
        """Call back whenever `fd` can be read during a wait."""
        self._poller.add(fd, callback)

    def path(self, batch: BatchState) -> str:
        link = self.link_of.get(batch.number) or self.inline
        return link.path if link else "ipc" if batch.worker.address.path else "tcp"

    def _use(self, batch: BatchState, link: Link) -> None:
        self.link_of[batch.number], bit = link, 1 << batch.number
        self.with_table = self.with_table & ~bit | link.with_table & bit

    def send(self, batch: BatchState, frames: list[Any], request: Request, now: float) -> None:
        if request.op == "open":
            self._home[batch.number] = self.inline or self._link_to_worker(batch)
            self._use(batch, self._home[batch.number])
        self.link_of[batch.number].send(batch, frames, request, now)

    def _link_to_worker(self, batch: BatchState) -> PerBatchLink:
        if (link := self._workers.get(batch.worker.address)) is None:
            kind = RemoteLink if "step_batches" in batch.worker.features else PerBatchLink
            link = self._workers[batch.worker.address] = kind(
                self._context, batch, self._keys, self._catch_up
            )
            self._polled = [*self._workers.values()]
        return link

    def answered(self, batch: BatchState, now: float) -> None:
        self.link_of[batch.number].answered(batch, now)

    def keep_lease(self, batch: BatchState) -> None:
        if batch.id and batch.worker.lease is not None:
            self._leases.keep(batch.id, batch.worker.address, batch.worker.lease)

    def attach(self, batch: BatchState, reply: dict[str, Any]) -> bool:
        if self._context.spec.options.direct and "direct" in reply:
            self._shared = self._shared or SharedLink(self._context, self._on_attach, self._on_severed)
            if self._shared.attach(batch, reply["direct"]):
                return True
        self._stay_home(batch)
        return False

    def _stay_home(self, batch: BatchState) -> None:
        self._home[batch.number].opened(batch)
        self._use(batch, self._home[batch.number])

    def _on_attach(self, batch: BatchState, attached: bool) -> None:
        if attached and self._shared:
            self._use(batch, self._shared)
        else:
            self._stay_home(batch)
        batch.attached(time.monotonic())

    def _on_severed(self, batch: BatchState) -> None:
        """The runner is gone. Its worker will answer the request in flight with the cause, and not run it."""
        home = self._workers[batch.worker.address]
        home.take_severed(batch)
        self._use(batch, home)
        batch.resend_as_message(time.monotonic())

    def _catch_up(self, batch: BatchState) -> None:
        if self._shared:
            self._shared.catch_up(batch)

    def abandon(self, batch: BatchState, *, force: bool) -> None:
        self._leases.drop(batch.id or b"")
        self.with_table &= ~(1 << batch.number)
        del self.link_of[batch.number]
        if self._shared:
            self._shared.abandon(batch, force=force)
        self._home.pop(batch.number).abandon(batch, force=force)

    def renumber(self, numbers: dict[int, int]) -> None:
        """Give batches new numbers, by their old ones, while none of them has a request in flight."""
        self._home, self.link_of = (
            {numbers.get(old, old): link for old, link in links.items()}
            for links in (self._home, self.link_of)
        )
        self.with_table = renumbered(self.with_table, numbers)
        for link in (self._shared, *self._workers.values()):
            if link:
                link.renumber(numbers)

    def find_worker(self, batch: BatchState) -> None:
        if self.inline:
            self.inline.reopen(batch)
        elif self._search:
            self._search.search()

    def poll(self, timeout: float) -> None:
        """Handle what has arrived, waiting up to `timeout` for something."""
        for link in self._polled:
            if link.unchecked and (link.drain() or link.unchecked):
                timeout = 0  # The caller may be content now, but a busy link must not starve the others.
        for callback in self._poller.wait(timeout):
            callback()

    def tick(self, now: float) -> None:
        """Handle all that has arrived, without waiting, and then act on silence."""
        for link in self._workers.values():
            link.drain()
        self.poll(0)
        self._leases.start()
        if self._shared:
            self._shared.tick(now)
        for address, link in [*self._workers.items()]:
            if link.unused():
                self._workers.pop(address).close()
                self._polled = [*self._workers.values()]
            else:
                link.tick(now)

    def all_closed(self) -> bool:
        return all(link.all_closed() for link in self._workers.values())

    def close(self) -> None:
        for each in (self._search, self._leases, self._shared, *self._polled):
            if each:
                each.close()
        self._poller.close()
