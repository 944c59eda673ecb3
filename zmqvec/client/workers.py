"""What a client asks of whatever provides its workers."""

from __future__ import annotations

from typing import Any

from zmqvec.client.batches import Batch
from zmqvec.client.worker_info import WorkerInfo
from zmqvec.transport.keys import ClientKeys


class Workers:
    """As it stands, this is the caller's own process. `zmqvec.pool` has the kind that knows real workers."""

    keys: ClientKeys | None = None
    inline = True

    def find(self, batch: Batch) -> WorkerInfo | None:
        """Return the worker for a lost batch, or None and call `Lifecycle.open` once one is found."""
        return batch.worker

    def choose(self, batch: Batch, worker: WorkerInfo) -> bool:
        """Note that a batch is about to open on a worker, and tell whether that way it escapes a bad one."""
        return False

    def check(self, batch: Batch, reply: dict[str, Any]) -> None:
        """Look at the reply to an `open`. Raises RefusedError or ProtocolError."""

    def opened(self, batch: Batch) -> None:
        """Note that a batch has opened, and must be kept until it is `dropped`."""

    def dropped(self, batch: Batch) -> None:
        """Note that a batch is about to be closed on its worker."""

    def blame(self, batch: Batch, error: Exception, code: str, worked_at: float) -> None:
        """Note a batch's failure, before its state changes. It was still sound at `worked_at`."""

    def tick(self, now: float) -> None:
        """Called often while the client polls."""

    def rebalance(self, *, force: bool) -> list[dict[str, Any]]:
        return []

    def stop_moving(self) -> None:
        """The vector env has begun to close."""

    def close(self) -> None:
        """All batches are closed."""
