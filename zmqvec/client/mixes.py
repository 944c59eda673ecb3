"""Workers that differ in a way that no space shows: the revision of their simulator. No I/O."""

from __future__ import annotations

from typing import Any

from zmqvec.client.worker_info import WorkerInfo
from zmqvec.errors import RefusedError, printable
from zmqvec.protocol.messages import field
from zmqvec.transport.addresses import Address


class OtherRevisionError(RefusedError):
    """Under `same_revision`, a worker's simulator is not the one that the run began with."""


class Revisions:
    """The revision that the run began with, for each env name, and the workers that have another.

    Args:
        strict: The option `same_revision`. Without it, a mix adds one warning to `warnings`.
    """

    def __init__(self, warnings: set[str], *, strict: bool) -> None:
        self._warnings, self._strict = warnings, strict
        self._first: dict[str, tuple[str, Address]] = {}
        self._others: dict[tuple[Address, str], tuple[str, str]] = {}  # A `worker_id`, and what it has.
        self._warned: set[str] = set()

    def check(self, worker: WorkerInfo, env: str, reply: dict[str, Any]) -> None:
        """Take in the reply to an `open`. Raises OtherRevisionError if the batch may not be used."""
        revision = field(reply, "revision", str, None)
        if revision is not None:
            self._first.setdefault(env, (revision, worker.address))
        if (difference := self._difference(env, revision)) is None:
            return
        if self._strict:
            self._others[worker.address, env] = worker.worker_id, difference
            raise OtherRevisionError(f"same_revision=True, and this worker {difference}")
        if revision is not None and env not in self._warned:
            self._warned.add(env)
            self._warnings.add(
                f"the run mixes two versions of a simulator: worker {worker.address} {difference}. "
                "Pass same_revision=True to `connect` to use only workers with the first"
            )

    def obstacle(self, worker: WorkerInfo, env: str) -> str | None:
        """Return how a worker's revision rules it out. What an `open` showed holds until it restarts."""
        worker_id, difference = self._others.get((worker.address, env), (None, None))
        return difference if worker_id == worker.worker_id else None

    def _difference(self, env: str, revision: str | None) -> str | None:
        if revision is None:
            return f"does not tell the revision of {printable(env, 200)}"
        first, address = self._first.get(env, (revision, None))
        if revision == first:
            return None
        return (
            f"has revision {printable(revision, 200)} of {printable(env, 200)}, "
            f"but the run began with {printable(first, 200)} on {address}"
        )
