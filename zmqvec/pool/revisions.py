"""Workers that differ in a way that no space shows: their simulator's revision and their snapshot keys."""

from __future__ import annotations

from typing import Any

from zmqvec.client.worker_info import OtherRevisionError, Simulator, WorkerInfo
from zmqvec.errors import printable
from zmqvec.protocol.messages import field
from zmqvec.transport.addresses import Address

_MOST_KEYS = 64


class Revisions:
    """Which revision each batch should have, and which workers are known to have another.

    Args:
        same: The option `same_revision`. With True, every batch of an env name has the first one's, for good.
            With None, batches with equal arguments begin with one, and each keeps its own while it can.
    """

    def __init__(self, warnings: set[str], *, same: bool | None) -> None:
        self._warnings, self._same = warnings, same
        self._first: dict[object, tuple[str, Address]] = {}  # By `_kind`.
        self._told: dict[object, str | None] = {}  # What an `open` showed, which holds until a restart.
        self._warned: set[str] = set()

    def check(
        self, worker: WorkerInfo, simulator: Simulator, reply: dict[str, Any], *, last_resort: bool
    ) -> Simulator:
        """Take in the reply to an `open`, and return what the batch now runs. Raises OtherRevisionError.

        Args:
            last_resort: The worker was chosen although it was known to have another revision.
        """
        if self._same is False:
            return simulator
        revision = field(reply, "revision", str, None)
        self._told[worker.address, worker.worker_id, self._kind(simulator)] = revision
        if revision is not None:
            self._first.setdefault(self._kind(simulator), (revision, worker.address))
        if difference := self._difference(simulator, revision):
            if self._same:
                raise OtherRevisionError(f"same_revision=True, and this worker {difference}")
            if not last_resort:
                raise OtherRevisionError(
                    f"this worker {difference}. To allow a mix, pass same_revision=False (--no-same-revision)"
                )
            self._warn(
                simulator.env, f"worker {worker.address} {difference}, and no other could take its envs"
            )
        elif revision is not None and simulator.revision is None and not self._same:
            # With other arguments a difference may mean nothing, so it is no reason to refuse.
            first, address = self._first.setdefault(simulator.env, (revision, worker.address))
            if revision != first and address != worker.address:
                self._warn(simulator.env, f"{worker.address} and {address} may differ; see `zmqvec status`")
        return simulator._replace(revision=revision or simulator.revision)

    def differs(self, worker: WorkerInfo, simulator: Simulator) -> str | None:
        """Return how a worker is known to differ from what a batch should have, if it is."""
        if self._same is False:
            return None
        if (key := (worker.address, worker.worker_id, self._kind(simulator))) in self._told:
            return self._difference(simulator, self._told[key])
        stated = next((entry.revision for entry in worker.catalog if entry.name == simulator.env), None)
        return stated and self._difference(simulator, stated)

    def obstacle(self, worker: WorkerInfo, simulator: Simulator) -> str | None:
        """Return how a worker's revision rules it out even as a last resort."""
        return self.differs(worker, simulator) if self._same else None

    def _kind(self, simulator: Simulator) -> object:
        return simulator.env if self._same else (simulator.env, simulator.arguments)

    def _difference(self, simulator: Simulator, revision: str | None) -> str | None:
        env = printable(simulator.env, 200)
        if revision is None:
            return f"does not tell the revision of {env}" if self._same else None
        first, address = self._first.get(self._kind(simulator), (revision, None))
        if revision == (wanted := simulator.revision or first):
            return None
        whose = "the run began with {} on {}" if wanted == first else "these envs ran on {}"
        return f"has revision {printable(revision, 200)} of {env}, but " + whose.format(
            printable(wanted, 200), address
        )

    def _warn(self, env: str, what: str) -> None:
        if env not in self._warned:
            self._warned.add(env)
            self._warnings.add(
                f"the run mixes two versions of a simulator: {what}. same_revision=True forbids that, and "
                "same_revision=False allows it without this warning"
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
