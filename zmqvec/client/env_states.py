"""The client's picture of its envs, kept up from their results."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from zmqvec.client.journal import Journal
from zmqvec.client.options import Timeouts
from zmqvec.client.requests import Request
from zmqvec.client.spec import Spec
from zmqvec.client.tally import Tally
from zmqvec.envs.autoreset import FREEZE
from zmqvec.protocol.limits import MIB
from zmqvec.protocol.infos import parts_to_list, to_columns
from zmqvec.protocol.leaves import Column
from zmqvec.table.spans import EnvSet, Partition, Span, members
from zmqvec.table.steps import Steps


class EnvStates:
    """Which envs need a reset, have ended or were lost, with the journal and the figures of `stats()`.

    Args:
        timeouts: Those of each batch.
    """

    def __init__(self, spec: Spec, partition: Partition, timeouts: Sequence[Timeouts]) -> None:
        self.partition, self.tally = partition, Tally(partition, inline=spec.options.processes == 0)
        self.new: EnvSet = (1 << partition.num_envs) - 1  # They need a reset.
        self._spec, self._mode = spec, spec.mode
        self._done = np.zeros(partition.num_envs, bool)  # Kept up only where something depends on it.
        self._tracks_done = not self._mode.resets_at_once and (
            spec.options.recovers or self._mode.refuses_done or any(t.reset != t.request for t in timeouts)
        )
        self._unflagged: EnvSet = 0  # They lost something, and their next result will say so.
        self.unseen: EnvSet = 0  # A result says so, but the caller has not had it, and may yet drop it.
        self.started: EnvSet = 0  # They have ever been reset or loaded, and so have something to lose.
        self.loaded: EnvSet = 0  # They have had a snapshot's state since they were built.
        self.journal: Journal | None = None
        self.given_seeds: dict[int, int] = {}  # By env, the caller's latest.

    def start_journal(self) -> None:
        """Call this when a batch has opened. The spaces can be replaced until all have opened once."""
        spec, options = self._spec, self._spec.options
        if self.journal:
            self.journal.use_spaces(spec.observations, spec.actions)
        elif options.recovers:
            cap = int(options.max_journal_mb * MIB) if options.replays else None
            described = spec.observations, spec.actions, cap, spec.first_metadata
            self.journal = Journal(self.partition, *described, episodes=options.on_failure == "replay")

    def unready(self, span: Span) -> list[int]:
        """Return those of these envs that need a reset before they can step."""
        envs = self.new & span.envs
        if self._mode.refuses_done:
            return sorted({*members(envs), *span.ids[self._done[span.index]].tolist()})
        return [*members(envs)] if envs else []

    def will_reset(self, span: Span) -> bool:
        """Tell whether the next step of these envs is known to reset any."""
        return self._mode.resets_next_step and bool(self._done[span.index].any())

    def record_step(self, steps: Steps, actions: list[Column], turn: int = 0) -> None:
        """Note a step, which is number `turn` of its request. Raises ProtocolError."""
        span, journal = steps.span, self.journal
        if not self._spec.rewards_settled:
            self._spec.note_rewards(steps.rewards)
        if journal:
            journal.record(steps, actions, None)
        if (self._unflagged or self.unseen) and not turn:
            self._flag(steps, span.envs)
        if self._tracks_done:
            ended = steps.terminations | steps.truncations
            if self._mode is FREEZE:
                if journal:
                    journal.end(span.ids[ended])
                ended |= self._done[span.index]
            self._done[span.index] = ended

    def record_reset(self, request: Request, steps: Steps) -> None:
        span = steps.span
        if self.journal:
            self.journal.record(steps, None, request.options)
            self.journal.record_message(request, np.frombuffer(steps.seconds)[0])
            seeds = zip(
                span.ids.tolist(), request.seeds, request.mask or itertools.repeat(True), strict=False
            )
            self.given_seeds |= {env: seed for env, seed, chosen in seeds if chosen and seed is not None}
        fresh = span if request.mask is None else self.partition.select(span.ids[request.mask])
        self.new &= ~fresh.envs
        self.started |= fresh.envs
        self._done[fresh.index] = False
        self._flag(steps, fresh.envs)

    def note_loss(self, envs: EnvSet) -> None:
        """Have these envs' next results flagged, since they are not all that they were before a failure."""
        self._unflagged |= envs

    def forget_loss(self, envs: EnvSet) -> None:
        self._unflagged &= ~envs
        self.unseen &= ~envs

    def _flag(self, steps: Steps, envs: EnvSet) -> None:
        """Put `worker_failure` into the infos of those of `envs` that lost something.

        A worker flags only the step that ends a lost episode. All other losses are known to the client alone.
        """
        if lost := (self._unflagged | self.unseen) & envs:
            infos = parts_to_list(steps.infos, len(steps.span))
            ids = enumerate(steps.span.ids.tolist())
            if rows := [row for row, env in ids if lost >> env & 1 and "worker_failure" not in infos[row]]:
                steps.infos = [*steps.infos, (to_columns([{"worker_failure": True}] * len(rows)), rows)]
            self._unflagged &= ~lost
            self.unseen |= lost

    def record_load(self, request: Request, steps: Steps, states: list[str]) -> None:
        """Note that envs were given snapshots, which left them in these states."""
        span = steps.span
        if self.journal:
            self.journal.record(steps, None, None)
            self.journal.record_message(request, np.frombuffer(steps.seconds)[0])
            self.journal.start_afresh(span.ids.tolist(), [0] * len(span))
        self.start_over(span)
        self.loaded |= span.envs
        self.started |= span.envs
        self.forget_loss(span.envs)  # They are all that the snapshots held.
        for env, state in zip(span.ids.tolist(), states, strict=True):
            self.new &= ~((state != "new") << env)
            self._unflagged |= (state == "lost") << env
            self._done[env] = state == "done"

    def record_failure(self, span: Span, failed: Span) -> None:
        """Note that a step or reset of `span` left the `failed` envs in need of a reset."""
        self.new |= failed.envs
        self.forget(span)

    def forget(self, span: Span) -> None:
        """Note that these envs' current episodes can no longer be replayed."""
        if self.journal:
            self.journal.forget(span.ids.tolist())

    def start_over(self, span: Span) -> None:
        """Note that these envs are new. Only the attributes that were set are kept."""
        self.new |= span.envs
        self._done[span.index] = False
        self.forget(span)

    def divide(self, sizes: list[int]) -> None:
        """Divide the envs into other batches."""
        assert self.journal is not None
        self.journal.copy_spares()
        heirs = np.repeat(np.arange(len(sizes)), sizes)[self.partition.starts[:-1]]
        self.tally.hand_down(heirs.tolist(), sizes)
        self.partition.divide(sizes)
        self.journal.follow_partition()

    def note_rebuilt(self, envs: EnvSet) -> None:
        self.loaded &= ~envs

    def state_of(self, env: int) -> str:
        """Return an env's state, as `restore` names it."""
        return "new" if self.new >> env & 1 else "done" if self._done[env] else "running"

    def record_restoration(self, batch: int, replayed: list[bool]) -> str:
        """Note which of a batch's envs were replayed, and return that in words."""
        pairs = zip(self.partition.envs_of(batch), replayed, strict=True)
        missed = [env for env, whole in pairs if not whole and not self.new >> env & 1]
        lost = sum(1 << env for env in missed if not self._done[env])
        self.forget(self.partition.select(np.array(missed, np.int64)))
        self.tally.replayed[batch] += sum(replayed)
        self.tally.truncated[batch] += (lost & ~self._unflagged).bit_count()
        self._unflagged |= sum(1 << env for env in missed)
        finished = len(missed) - lost.bit_count()
        reseeded = f", {finished} finished ones reseeded" if finished else ""
        return f"{sum(replayed)} episodes replayed, {lost.bit_count()} truncated{reseeded}"
