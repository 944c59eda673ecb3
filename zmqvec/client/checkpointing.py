"""Taking the snapshots of `on_failure="restore"`, as requests in order with the caller's."""

from __future__ import annotations

from typing import Any

from zmqvec.client.batches import Batch, State
from zmqvec.client.dispatch import Dispatcher
from zmqvec.client.env_states import EnvStates
from zmqvec.client.spec import Spec
from zmqvec.client.stats import IN_ENVS, Stats
from zmqvec.client.worker_info import name_envs, snapshot_obstacle
from zmqvec.errors import ProtocolError
from zmqvec.protocol.limits import MIB
from zmqvec.protocol.messages import field, list_field
from zmqvec.protocol.request import Request, Selection
from zmqvec.protocol.seals import Sealed
from zmqvec.recovery.checkpoints import due


class Checkpointer:
    def __init__(self, spec: Spec, envs: EnvStates, dispatcher: Dispatcher, stats: Stats) -> None:
        self._spec, self._envs, self._dispatcher, self._stats = spec, envs, dispatcher, stats
        self._warned = False

    def covers(self, batch: Batch) -> bool:
        """Tell whether each of a batch's envs has a checkpoint."""
        return bool(self._envs.journal and self._envs.journal.has_checkpoints(batch.env_ids))

    def take_due(self) -> None:
        if journal := self._envs.journal:
            batches, most = self._dispatcher.batches, self._spec.options.max_journal_mb * MIB / 4
            seconds = self._stats.sums(batches)[IN_ENVS].tolist()
            for at in due([batch.schedule for batch in batches], seconds, journal.logged, most):
                if batches[at].state is State.READY and not (
                    batches[at].paused or batches[at].takes_checkpoint
                ):
                    self.take(batches[at])

    def take_first(self, batch: Batch) -> None:
        """Have a batch that has just been built take a snapshot before anything else, if it needs one."""
        if self._spec.options.takes_snapshots and (batch.schedule.interrupted or not self.covers(batch)):
            self.take(batch)

    def take(self, batch: Batch) -> None:
        if obstacle := snapshot_obstacle(batch.worker):
            self.refuse(batch, obstacle, for_good=True)
        elif batch.schedule.hopeless:
            self.refuse(batch, "taking a snapshot hung or crashed its runner", for_good=True)
        else:
            env_ids = self._dispatcher.selections.of_bits(batch.envs)
            batch.checkpoint = self._dispatcher.ask(batch, Request("snapshot", env_ids))

    def keep(self, batch: Batch, env_ids: Selection, snapshots: list[Sealed], reply: dict[str, Any]) -> None:
        """Take the answer of some of a batch's envs, before any later one. Raises ProtocolError."""
        digests = list_field(reply, "digests", env_ids.count, [int])
        if not all(0 <= digest < 1 << 64 for digest in digests):
            raise ProtocolError("each of `digests` must have 64 bits")
        seconds = field(reply, "seconds", float, 0.0)
        if self._envs.journal and batch.checkpoint and not batch.checkpoint.errors:
            self._envs.journal.add_checkpoints(env_ids, snapshots, digests)
            batch.schedule.took(seconds)
            self.start_interval(batch)

    def start_interval(self, batch: Batch) -> None:
        batch.schedule.taken_at = self._stats.seconds_in_envs(batch)
        batch.schedule.logged = self._envs.journal.logged if self._envs.journal else 0.0

    def refuse(self, batch: Batch, why: str, *, for_good: bool = False) -> None:
        """Note that a snapshot could not be had. The older ones go too, and with them the log since.

        The envs may by now have state outside themselves, which playing the log would change a second time.
        """
        batch.schedule.refuse(why, for_good=for_good)
        self.start_interval(batch)
        if self._envs.journal:
            self._envs.journal.forget(batch.envs)
        if not self._warned:
            self._warned, envs = True, name_envs(batch.env_ids)
            self._spec.warnings.add(f'on_failure="restore" acts as "restart" for {envs}: {why}')

    def drop(self, batch: Batch) -> None:
        """Note that a batch's envs are no longer what their bases and the log would make them."""
        if self._envs.journal:
            self._envs.journal.forget(batch.envs)
            batch.schedule.interval = 0.0
