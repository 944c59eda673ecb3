"""Which link each batch is on.

A batch is opened, kept and closed in protocol 1, over the connection to its worker. Its requests go directly
to its runner if that is on this host, or else by `run` if the worker has that, or else in protocol 1 too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from zmqvec.client.batches import Batch, Receiver
from zmqvec.client.closing import CloseTracker
from zmqvec.client.links.direct import DirectLink
from zmqvec.client.links.inline import InlineLink
from zmqvec.client.links.remote import RemoteLink
from zmqvec.client.links.v1 import V1Link
from zmqvec.client.spec import Spec
from zmqvec.errors import ProtocolError
from zmqvec.protocol.messages import Draft, is_id
from zmqvec.transport.addresses import Address
from zmqvec.transport.keys import ClientKeys
from zmqvec.transport.poller import Poller


class Links:
    """Sets each batch's `link`.

    Args:
        on_change: Called when a batch that takes requests has got another link.

    Attributes:
        polled: While one is `unchecked`, it must `drain` before a wait, as no descriptor tells of its work.
    """

    def __init__(
        self,
        spec: Spec,
        receiver: Receiver,
        on_change: Callable[[], None],
        keys: ClientKeys | None,
        *,
        inline: bool,
    ) -> None:
        self._spec, self._receiver, self._on_change, self._keys = spec, receiver, on_change, keys
        self.poller, self.close_tracker = Poller(), CloseTracker(spec.warnings, private=spec.private)
        self._inline = InlineLink(spec, receiver) if inline else None
        self._direct = DirectLink(spec, receiver, self.poller, self._on_attach, self._on_severed)
        self._workers: dict[Address, V1Link] = {}
        self._tokens: dict[Batch, bytes] = {}  # Of the batches that are attaching.
        self.polled: list[Any] = [self._inline] if self._inline else []

    def open(self, batch: Batch, draft: Draft) -> None:
        address = batch.worker.address
        if not self._inline and address not in self._workers:
            shared = self._spec, self._receiver, self.poller, self.close_tracker, self._keys
            self._workers[address] = V1Link(batch, *shared, self._direct.catch_up)
            self.polled = [link.connection for link in self._workers.values()]
        batch.link = home = self._inline or self._workers[address]
        home.open(batch, draft)

    def attach(self, batch: Batch, reply: dict[str, Any]) -> None:
        """Find the link for a batch that has opened, and tell the receiver. Raises ProtocolError."""
        if self._inline or "run" not in batch.worker.features:
            self._receiver.on_attach(batch)
            return
        if not is_id(reply.get("token")):
            raise ProtocolError("`token` must be 16 bytes of msgpack binary")
        self._tokens[batch] = reply["token"]
        if not (self._spec.options.direct and self._direct.attach(batch, reply.get("direct"))):
            self._on_attach(batch, False)

    def _on_attach(self, batch: Batch, direct: bool) -> None:
        token, home = self._tokens.pop(batch), self._workers[batch.worker.address]
        if direct:
            batch.link = self._direct
        else:
            if token not in home.runs:
                home.runs[token] = RemoteLink(self._spec, self._receiver, home.connection, token, home.path)
            batch.link = home.runs[token]
        self._receiver.on_attach(batch)

    def _on_severed(self, batch: Batch, owes: bool) -> None:
        batch.link = home = self._workers[batch.worker.address]
        self._on_change()
        home.take_severed(batch, owes=owes)

    def abandon(self, batch: Batch, *, force: bool) -> None:
        link, home, batch.link = batch.link, self._inline or self._workers[batch.worker.address], None
        self._tokens.pop(batch, None)
        self._direct.abandon(batch, force=force)
        if isinstance(link, RemoteLink):
            link.abandon(batch, force=force)
        home.abandon(batch, force=force)

    def tick(self, now: float) -> None:
        """Handle all that has arrived, without waiting, and then act on silence."""
        for link in [*self._workers.values()]:
            link.connection.drain()
        for callback in self.poller.wait(0):
            callback()
        self._direct.tick(now)
        for address, link in [*self._workers.items()]:
            if link.unused():
                self._workers.pop(address).connection.close()
                self.polled = [each.connection for each in self._workers.values()]
            else:
                link.tick(now)

    def take_finished(self) -> None:
        """Take the parts on this host that are ready, however patient their requests are."""
        self._direct.take_finished()

    def all_closed(self) -> bool:
        return all(link.all_closed() for link in self._workers.values())

    def close(self) -> None:
        self._direct.close()
        for link in self._workers.values():
            link.connection.close()
        self.poller.close()
