"""Workers that differ in a way that no space shows: their simulator's revision and their snapshot keys."""

from __future__ import annotations

from typing import Any

from zmqvec.client.worker_info import WorkerInfo
from zmqvec.errors import RefusedError, printable
from zmqvec.protocol.messages import field
from zmqvec.transport.addresses import Address

_MOST_KEYS = 64


class DiffersError(RefusedError):
    """A batch is not like the first that opened. Which of the two is the odd one, the error cannot say."""


class OtherRevisionError(DiffersError):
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
        stated = next((entry.revision for entry in worker.catalog if entry.name == env), None)
        if self._strict and stated is not None:
            return self._difference(env, stated)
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


class SnapshotKeys:
    """The keys that workers seal snapshots with. It adds one warning if a worker cannot read another's."""

    def __init__(self, warnings: set[str]) -> None:
        self._warnings, self._warned = warnings, False
        self._seen: dict[tuple[str, ...], Address] = {}  # One worker with each list of keys.
        self._in_use: set[str] = set()

    def see(self, worker: WorkerInfo) -> None:
        """Take note of a worker of the pool, whether or not it has any of our envs."""
        keys = worker.snapshot_keys
        if self._warned or not keys or keys in self._seen or len(self._seen) >= _MOST_KEYS:
            return
        self._seen[keys] = worker.address
        for other in self._seen:
            for sealer, reader in ((other, keys), (keys, other)):
                if sealer[0] not in reader and not self._warned:
                    self._warned = True
                    self._warnings.add(
                        f"the workers have different snapshot keys: {self._seen[reader]} cannot read what "
                        f"{self._seen[sealer]} seals with the key {sealer[0]}, so those snapshots cannot be "
                        "restored there. Start all workers with the same --snapshot-key or --keys"
                    )

    def use(self, worker: WorkerInfo) -> None:
        """Take note of a worker that has opened a batch, and so may seal its snapshots."""
        self.see(worker)
        if len(self._in_use) < _MOST_KEYS:
            self._in_use.update(worker.snapshot_keys[:1])

    def unreadable(self, worker: WorkerInfo) -> int:
        """Return how many of the keys in use a worker lacks, and more than all if it has no snapshots."""
        if "snapshots" not in worker.features:
            return _MOST_KEYS + 1
        return len(self._in_use.difference(worker.snapshot_keys))


def reads_snapshots_of(reader: WorkerInfo, sealer: WorkerInfo) -> bool:
    """Tell whether envs that go from `sealer` to `reader` keep their snapshots, or have none to lose."""
    if "snapshots" not in sealer.features:
        return True
    return "snapshots" in reader.features and set(sealer.snapshot_keys[:1]) <= set(reader.snapshot_keys)
