"""The client's picture of its envs, kept up from their results, and how to give a new batch the same."""

from __future__ import annotations

import itertools
import time
from collections.abc import Generator, Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from zmqvec.client.journal import Journal
from zmqvec.client.options import Timeouts
from zmqvec.client.requests import Request
from zmqvec.client.spec import Spec
from zmqvec.envs.autoreset import FREEZE
from zmqvec.protocol.limits import MIB
from zmqvec.protocol.messages import Draft
from zmqvec.table.leaves import Column
from zmqvec.table.spans import EnvSet, Partition, Span, members
from zmqvec.table.steps import Steps

_RECENT_STEPS = 256
_WORK_SECONDS = 0.05  # On a `restore`, before Ctrl-C and the other batches get their turn.


class Tally:
    """The figures of `stats()`, for each batch. Steps are added up only now and then, which is cheaper."""

    def __init__(self, partition: Partition) -> None:
        self.restarts, self.replayed, self.truncated = np.zeros((3, partition.num_batches), np.int64)
        self._sizes = partition.sizes
        self._sums = np.zeros((3, partition.num_batches))  # Env steps, seconds in the envs, and in all.
        self._recent: list[tuple[Span, bool, bytes, float]] = []

    def add(self, steps: Steps, stepped: bool, seconds: float) -> None:
        """Count a step, or else a reset, that took `seconds` from its request to its reply."""
        self._recent.append((steps.span, stepped, steps.seconds, seconds))
        if len(self._recent) >= _RECENT_STEPS:
            self._sums, self._recent = self.sums(), []

    def sums(self) -> np.ndarray:
        """Return each batch's env steps, its seconds in the envs, and its seconds in all."""
        sums = self._sums.copy()
        for span, run in itertools.groupby(sorted(self._recent, key=lambda each: id(each[0])), itemgetter(0)):
            _, stepped, in_envs, in_all = zip(*run, strict=True)
            rows = self._sizes[span.batch_index] if span.whole else len(span)
            sums[0, span.batch_index] += sum(stepped) * rows
            with np.errstate(all="ignore"):  # A worker measured these.
                sums[1, span.batch_index] += np.frombuffer(b"".join(in_envs)).reshape(len(in_all), -1).sum(0)
            sums[2, span.batch_index] += sum(in_all)
        return sums


class EnvStates:
    """Args:
    timeouts: Those of each batch.
    """

    def __init__(self, spec: Spec, partition: Partition, timeouts: Sequence[Timeouts]) -> None:
        self.partition, self.tally = partition, Tally(partition)
        self.new: EnvSet = (1 << partition.num_envs) - 1  # They need a reset.
        self._spec, self._mode = spec, spec.mode
        self._done = np.zeros(partition.num_envs, bool)  # Kept up only where something depends on it.
        self._tracks_done = not self._mode.resets_at_once and (
            spec.options.recovers or self._mode.refuses_done or any(t.reset != t.request for t in timeouts)
        )
        self._unflagged: EnvSet = 0  # Their episodes were lost, and their next step will say so.
        self._attributes: list[list[Request]] = [[] for _ in timeouts]  # The `set`s that still matter.
        self._journal: Journal | None = None
        self._given_seeds: dict[int, int] = {}  # By env, the caller's latest.

    def start_journal(self) -> None:
        """Call this when a batch has opened. The spaces can be replaced until all have opened once."""
        spec, options = self._spec, self._spec.options
        if options.recovers and not (self._journal and self._journal.observations is spec.observations):
            cap = int(options.max_journal_mb * MIB) if options.replays else None
            self._journal = Journal(self.partition, spec.observations, spec.actions, cap)

    def unready(self, span: Span) -> list[int]:
        """Return those of these envs that need a reset before they can step."""
        envs = self.new & span.envs
        if self._mode.refuses_done:
            return sorted({*members(envs), *span.ids[self._done[span.index]].tolist()})
        return [*members(envs)] if envs else []

    def will_reset(self, span: Span) -> bool:
        """Tell whether the next step of these envs is known to reset any."""
        return self._mode.resets_next_step and bool(self._done[span.index].any())

    def record_step(self, steps: Steps, actions: list[Column], seconds: float) -> None:
        """Note a step that took `seconds` from its request to its reply. Raises ProtocolError."""
        span, journal = steps.span, self._journal
        if not self._spec.rewards_settled:
            self._spec.note_rewards(steps.rewards)
        self.tally.add(steps, True, seconds)
        if journal:
            journal.record(steps, actions, None)
            self._unflagged &= ~span.envs
        if self._tracks_done:
            ended = steps.terminations | steps.truncations
            if self._mode is FREEZE:
                if journal:
                    journal.end(span.ids[ended])
                ended |= self._done[span.index]
            self._done[span.index] = ended

    def record_reset(self, request: Request, steps: Steps, seconds: float) -> None:
        span = steps.span
        self.tally.add(steps, False, seconds)
        if self._journal:
            self._journal.record(steps, None, request.options)
            seeds = zip(
                span.ids.tolist(), request.seeds, request.mask or itertools.repeat(True), strict=False
            )
            self._given_seeds |= {env: seed for env, seed, chosen in seeds if chosen and seed is not None}
        fresh = span if request.mask is None else self.partition.select(span.ids[request.mask])
        self.new &= ~fresh.envs
        self._unflagged &= ~fresh.envs
        self._done[fresh.index] = False

    def record_failure(self, span: Span, failed: Span) -> None:
        """Note that a step or reset of `span` left the `failed` envs in need of a reset."""
        self.new |= failed.envs
        self.forget(span)

    def record_set(self, batch: int, request: Request) -> None:
        """Keep a request that set an attribute, and drop those that it overrides for all their envs."""
        kept, covered = [], request.span.envs
        for earlier in reversed(self._attributes[batch]):
            if earlier.attribute != request.attribute or earlier.span.envs & ~covered:
                kept.append(earlier)
            if earlier.attribute == request.attribute:
                covered |= earlier.span.envs
        again = Request(request.op, request.span)
        again.draft, again.attribute = request.draft, request.attribute
        self._attributes[batch] = [*reversed(kept), again]

    def forget(self, span: Span) -> None:
        """Note that these envs' current episodes can no longer be replayed."""
        if self._journal:
            self._journal.forget(span.ids.tolist())

    def start_over(self, span: Span) -> None:
        """Note that these envs are new. Only the attributes that were set are kept."""
        self.new |= span.envs
        self._unflagged &= ~span.envs
        self._done[span.index] = False
        self.forget(span)

    def attribute_requests(self, batch: int) -> list[Request]:
        """Return the requests that set a new batch's attributes as they were."""
        return self._attributes[batch]

    def restore_draft(self, batch: int) -> Iterator[tuple[Draft, float] | None]:
        """Yield the `restore` for a new batch, and how long its episodes took the first time.

        Long episodes take a while, and until they are ready this yields None now and then.
        """
        journal, envs = self._journal, self.partition.envs_of(batch)
        assert journal is not None
        states = ["new" if self.new >> env & 1 else "done" if self._done[env] else "running" for env in envs]
        head = {"op": "restore", "given_seeds": [*map(self._given_seeds.get, envs)]}
        try:
            draft = self._spec.draft(head | (yield from _in_turns(journal.restore_fields(batch, states))))
        except ValueError:  # The episodes do not fit into one message.
            journal.forget(envs)
            draft = self._spec.draft(head | (yield from _in_turns(journal.restore_fields(batch, states))))
        yield draft, journal.replay_seconds(batch)

    def record_restoration(self, batch: int, replayed: list[bool]) -> str:
        """Note which of a batch's envs were replayed, and return that in words."""
        pairs = zip(self.partition.envs_of(batch), replayed, strict=True)
        missed = [env for env, whole in pairs if not whole and not self.new >> env & 1]
        lost = sum(1 << env for env in missed if not self._done[env])
        self.forget(self.partition.select(np.array(missed, np.int64)))
        self.tally.replayed[batch] += sum(replayed)
        self.tally.truncated[batch] += (lost & ~self._unflagged).bit_count()
        self._unflagged |= lost
        finished = len(missed) - lost.bit_count()
        reseeded = f", {finished} finished ones reseeded" if finished else ""
        return f"recovered with {sum(replayed)} episodes replayed, {lost.bit_count()} truncated{reseeded}"


def _in_turns(work: Generator[None, None, Any]) -> Generator[None, None, Any]:
    """Return the result of `work`, and pass on one of its pauses whenever it has had its turn."""
    try:
        while True:
            until = time.monotonic() + _WORK_SECONDS
            while time.monotonic() < until:
                next(work)
            yield
    except StopIteration as done:
        return done.value
