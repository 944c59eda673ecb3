"""What one vector env knows of the workers: where they are, how they have done, and how they differ."""

from __future__ import annotations

from zmqvec.client.spec import Spec
from zmqvec.client.worker_info import Simulator, WorkerInfo
from zmqvec.pool.discovery import Discovery
from zmqvec.pool.health import Health
from zmqvec.pool.revisions import Revisions, SnapshotKeys

FULL = "is full"


class Directory:
    def __init__(self, discovery: Discovery, spec: Spec) -> None:
        self.discovery, self.spec, self.health = discovery, spec, Health()
        self.revisions = Revisions(spec.warnings, same=spec.options.same_revision)
        self.snapshot_keys = SnapshotKeys(spec.warnings)

    def obstacle(
        self, worker: WorkerInfo, simulator: Simulator, size: int, free: tuple[int, int]
    ) -> str | None:
        """Return what keeps a worker from taking a batch of `size` envs, in words that follow its address.

        `free` is the envs and batches that it has room for. A worker that is only avoided can take a batch:
        see `Health.avoids`.
        """
        if worker.draining:
            return "is shutting down"
        if not any(entry.name == simulator.env and entry.max_batch_envs >= size for entry in worker.catalog):
            return f"does not serve {simulator.env} in batches of {size}"
        if missing := self.spec.required - worker.features:
            return f"lacks the features {', '.join(sorted(missing))}"
        if other_revision := self.revisions.obstacle(worker, simulator):
            return other_revision
        if free[0] < size or free[1] < 1:
            return FULL
        return None
