"""Making a new batch what an old one was: from a snapshot and the log since, or from its episodes.

It decides what to send, and reads the replies. `BatchState` sends. No I/O.
"""

from __future__ import annotations

import operator
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from zmqvec.client import checkpoints
from zmqvec.client.checkpoints import Checkpoint, Checkpoints
from zmqvec.client.env_states import EnvStates
from zmqvec.client.journal import Journal, new_seed
from zmqvec.client.requests import Message, Request
from zmqvec.client.spec import Spec
from zmqvec.client.tally import IN_ENVS
from zmqvec.client.worker_info import WorkerInfo, name_envs
from zmqvec.errors import ProtocolError, printable
from zmqvec.protocol import messages
from zmqvec.protocol.limits import MIB
from zmqvec.protocol.seals import Sealed, read_sealed, write_sealed
from zmqvec.table.spans import BatchSet, EnvSet, Span, members

_WORK_SECONDS = 0.05  # On a request, before Ctrl-C and the other batches get their turn.
_MOST_CALL_NAMES = 32
_MOST_LOAD_FAILURES = 2

Fields = dict[str, Any]


@dataclass
class _Attempt:
    """What has been learned so far in one batch's recovery."""

    given_up: EnvSet = 0  # Their episodes end here, since going on crashes.
    load_failures: int = 0
    problem: str | None = None  # Why its checkpoint was of no use.
    exact: EnvSet = 0  # The envs that came out right even so, in the batch that is open now.


class Rebuilder:
    def __init__(self, spec: Spec, envs: EnvStates) -> None:
        self._spec, self._envs, self._partition = spec, envs, envs.partition
        self.checkpoints = [Checkpoints() for _ in range(envs.partition.num_batches)]
        self._attempts: dict[int, _Attempt] = {}  # By the batch's first env.
        self._sets: list[tuple[Message, EnvSet]] = []  # Each with the envs for which it is the latest.
        self._calls: dict[str, EnvSet] = {}  # The methods that were called, with their envs.
        self._normalisers: dict[int, list[str]] = {}  # By the batch's first env.
        self._warned = False

    @property
    def _journal(self) -> Journal:
        assert self._envs.journal is not None
        return self._envs.journal

    def _attempt(self, batch: int) -> _Attempt:
        return self._attempts.setdefault(self._partition.starts[batch], _Attempt())

    # What the caller does.

    def record_invoke(self, request: Request, seconds: float, *, called: bool, raised: bool) -> None:
        """Note an `invoke` that may have changed its envs."""
        if (message := request.message) is None or not (called or message.shared["kind"] == "set"):
            return
        name, envs = message.shared["name"], request.span.envs
        if called or raised:  # A `set` that raised may have changed some of its envs, and is not done again.
            key = name if name in self._calls or len(self._calls) < _MOST_CALL_NAMES else "..."
            self._calls[key] = self._calls.get(key, 0) | envs
        else:
            earlier = [
                (each, own & ~envs if each.shared["name"] == name else own) for each, own in self._sets
            ]
            self._sets = [*(each for each in earlier if each[1]), (message, envs)]
        if self._spec.options.takes_snapshots:
            if raised:
                request.message = replace(message, shared=message.shared | {"raised": True})
            self._journal.record_message(request, seconds)
        self._envs.forget(request.span)  # An episode's own log has neither.

    # Checkpoints.

    def due(self) -> BatchSet:
        """Return the batches that should take a snapshot now."""
        seconds, most = self._envs.tally.sums()[IN_ENVS], self._spec.options.max_journal_mb * MIB / 4
        return checkpoints.due(self.checkpoints, seconds, self._journal.logged, most)

    def lacks_checkpoint(self, batch: int) -> bool:
        """Tell whether a batch that has just been built should take a snapshot before anything else."""
        own = self.checkpoints[batch]
        return self._spec.options.takes_snapshots and (not own.kept or own.interrupted)

    def snapshot_request(self, batch: int, worker: WorkerInfo) -> Request | None:
        """Return the request for a batch's next checkpoint, unless it can have none."""
        if obstacle := snapshot_obstacle(worker):
            self.no_snapshot(batch, obstacle, for_good=True)
        elif self.checkpoints[batch].hopeless:
            self.no_snapshot(batch, "taking a snapshot hung or crashed its runner", for_good=True)
        else:
            request = Request("snapshot", self._partition.span(1 << batch))
            request.draft, request.read = self._spec.draft({"op": "snapshot"}), partial(self.keep, batch)
            return request
        return None

    def read_snapshots(self, reply: Fields, count: int) -> list[Sealed]:
        """Check the reply to a `snapshot`."""
        rows = [row for row in read_sealed(reply, count) if row]
        # `make_vec` would take a snapshot that has no key for one of its own.
        if len(rows) < count or not (self._spec.private or all(row.key for row in rows)):
            raise ProtocolError("each of `snapshots` must be sealed with a key")
        return rows

    def keep(self, batch: int, reply: Fields) -> None:
        """Take the reply to a `snapshot` of a whole batch as its latest checkpoint."""
        envs, own, journal = self._partition.envs_of(batch), self.checkpoints[batch], self._journal
        rows, digests = self.read_snapshots(reply, len(envs)), _digests(reply, len(envs))
        if not own.kept:
            journal.start_afresh(envs, digests)
        seconds = messages.field(reply, "seconds", float, 0.0)
        own.add(Checkpoint(journal.position, rows), seconds=seconds)
        own.taken_at, own.logged = self._envs.tally.sums()[IN_ENVS][batch], journal.logged
        journal.keep_from(batch, own.kept[0].position)

    def follow_partition(self, checkpoints: list[Checkpoints]) -> None:
        """Take the checkpoints of each batch of a new partition."""
        before, self.checkpoints = set(self.checkpoints), checkpoints
        seconds = self._envs.tally.sums()[IN_ENVS]
        for batch, own in enumerate(checkpoints):
            if own not in before:
                own.taken_at, own.logged = seconds[batch], self._journal.logged
            self._journal.keep_from(batch, own.kept[0].position if own.kept else None)

    def no_snapshot(self, batch: int, why: str, *, for_good: bool = False) -> None:
        own = self.checkpoints[batch]
        own.refuse(why, for_good=for_good)
        own.taken_at = self._envs.tally.sums()[IN_ENVS][batch]
        self._journal.keep_from(batch, None)
        if not self._warned:
            self._warned, envs = True, name_envs(self._partition.envs_of(batch))
            self._spec.warnings.add(f'on_failure="restore" acts as "restart" for {envs}: {why}')

    def drop_checkpoints(self, batch: int) -> None:
        """Note that a batch's envs are no longer what its checkpoints and the log would make them."""
        if self._spec.options.takes_snapshots:
            self.checkpoints[batch].kept, self.checkpoints[batch].interval = [], 0.0
            self._journal.keep_from(batch, None)

    def start_over(self, batch: int) -> None:
        """Note that a batch will be made anew, so that nothing from a recovery that failed applies to it."""
        self._attempts.pop(self._partition.starts[batch], None)
        self.drop_checkpoints(batch)

    # Recovery.

    def on_open(self, first_env: int, reply: Fields) -> None:
        if attempt := self._attempts.get(first_env):
            attempt.exact = 0
        names = messages.list_field(reply, "normalisers", None, [str], [])
        self._normalisers[first_env] = [printable(name, 80) for name in names[:8]]

    def attribute_requests(self, span: Span) -> list[Request]:
        """Return the requests that set attributes as they were, in a new batch of these envs."""
        requests = []
        for message, latest in self._sets:
            if envs := {*members(latest & span.envs)}:
                fields = message.fields(envs, int(span.ids[0]))
                if fields["envs"] == [*range(len(span))]:  # Not every worker takes subsets.
                    del fields["envs"]
                requests.append(request := Request("invoke", self._partition.of_envs(latest & span.envs)))
                request.draft = self._spec.draft(fields)
        return requests

    def give_up(self, batch: int, span: Span) -> None:
        """End these envs' episodes, as going on from them has failed twice."""
        self._envs.forget(span)
        if self.checkpoints[batch].kept:
            self._attempt(batch).given_up |= span.envs
            request = Request("lose", span)
            request.message = Message(
                {"op": "lose"}, span.ids.tolist(), {"seeds": [new_seed() for _ in span.ids]}
            )
            request.draft = self._spec.draft({"op": "lose"})
            self._journal.record_message(request, 0.0)

    def load_failed(self, batch: int, why: str, *, for_sure: bool) -> None:
        """Note that a batch could not be made from its checkpoint. A runner's death may be chance."""
        attempt = self._attempt(batch)
        attempt.load_failures += 1
        if for_sure or attempt.load_failures >= _MOST_LOAD_FAILURES:
            attempt.problem = why
            self.drop_checkpoints(batch)

    def requests(self, batch: int, worker: WorkerInfo) -> Iterator[list[Request] | None]:
        """Yield the requests that rebuild a batch. Long logs take a while, and until then it yields None.

        The last one's `read` returns how the batch recovered, with a line for each further note; or None if
        some envs came out wrong, and this must be asked again for the request that ends their episodes.
        """
        envs = self._partition.envs_of(batch)
        if obstacle := self.checkpoints[batch].kept and snapshot_obstacle(worker):
            self.load_failed(batch, obstacle, for_sure=True)
        if self.checkpoints[batch].kept:
            try:
                request = yield from in_turns(self.load_request(batch, envs, envs.start))
                request.read = partial(self._on_loaded, batch)
                yield [request]
                return
            except ValueError as error:
                self.load_failed(batch, str(error), for_sure=True)
        try:
            request = yield from in_turns(self._restore_request(batch))
        except ValueError:  # The episodes do not fit into one message.
            self._journal.forget(envs)
            request = yield from in_turns(self._restore_request(batch))
        yield [request]

    def load_request(
        self, batch: int, envs: range, first: int, checkpoint: int = 0
    ) -> Generator[None, None, Request]:
        """Return the `load` that makes some of a batch's envs again, in a new one that starts at `first`."""
        position, rows = self.checkpoints[batch].kept[checkpoint]
        start, new = self._partition.starts[batch], self._envs.new
        request = Request("load", self._partition.select(np.array(envs)))
        request.replays = self._journal.replay_seconds(batch)
        head = {"op": "load", "envs": [env - first for env in envs]}
        fields = yield from self._journal.log_fields(envs, first, position)
        fields["digests"] = [
            None if new >> env & 1 else own for env, own in zip(envs, fields["digests"], strict=True)
        ]
        request.draft = self._spec.draft(
            head | fields | write_sealed(rows[envs.start - start : envs.stop - start])
        )
        return request

    def _restore_request(self, batch: int) -> Generator[None, None, Request]:
        envs, exact = self._partition.envs_of(batch), self._attempt(batch).exact
        # A `restore` leaves "new" envs alone, and the exact ones have just been loaded.
        states = ["new" if exact >> env & 1 else self._envs.state_of(env) for env in envs]
        fields = yield from self._journal.restore_fields(batch, states)
        request = Request("restore", self._partition.span(1 << batch))
        given = [*map(self._envs.given_seeds.get, envs)]
        request.draft = self._spec.draft({"op": "restore", "given_seeds": given} | fields)
        request.replays, request.read = self._journal.replay_seconds(batch), partial(self._on_restored, batch)
        return request

    def _on_loaded(self, batch: int, reply: Fields) -> str | None:
        envs, attempt = self._partition.envs_of(batch), self._attempt(batch)
        same = messages.list_field(reply, "replayed", len(envs), [bool])
        if all(same):
            del self._attempts[envs.start]
            whole = [not (attempt.given_up | self._envs.new) >> env & 1 for env in envs]
            return f"recovered from a snapshot with {self._envs.record_restoration(batch, whole)}"
        attempt.exact = sum(1 << env for env, whole in zip(envs, same, strict=True) if whole)
        unlike = name_envs([env for env, whole in zip(envs, same, strict=True) if not whole])
        self.load_failed(batch, f"{unlike} came out differently; `zmqvec doctor` finds why", for_sure=True)
        return None

    def _on_restored(self, batch: int, reply: Fields) -> str:
        envs = self._partition.envs_of(batch)
        replayed = messages.list_field(reply, "replayed", len(envs), [bool], [False] * len(envs))
        attempt = self._attempts.pop(envs.start, _Attempt())
        exact = attempt.exact
        whole = [
            own or bool((exact & ~attempt.given_up & ~self._envs.new) >> env & 1)
            for env, own in zip(envs, replayed, strict=True)
        ]
        truncated = any(
            not own and not self._envs.new >> env & 1 for env, own in zip(envs, whole, strict=True)
        )
        notes = [f"recovered with {self._envs.record_restoration(batch, whole)}"]
        if problem := attempt.problem or self.checkpoints[batch].refusal:
            notes.append(f"No snapshot served: {problem}")
        notes.append(self.losses(batch, exact, between_episodes=truncated))
        return "\n".join(filter(None, notes))

    def losses(self, batch: int, exact: EnvSet = 0, *, between_episodes: bool) -> str:
        """Say what a batch lost that was built anew, apart from the `exact` envs, and flag those concerned.

        Args:
            between_episodes: No replay has shown that the envs do without their earlier episodes.
        """
        envs = self._partition.span(1 << batch).envs & ~exact
        lost = [
            f"the statistics of {name}" for name in self._normalisers.get(self._partition.starts[batch], ())
        ]
        if names := [f"`{printable(name, 80)}`" for name, own in self._calls.items() if own & envs]:
            lost.append(f"any effect of the calls to {', '.join(names)}")
        if self._envs.loaded & envs:
            lost.append("the state that `restore` or `clone` gave")
        if between_episodes:
            lost.append("any state that the envs keep between episodes")
        # A replayed episode cannot show that an earlier call or snapshot left nothing behind.
        changed = reduce(operator.or_, self._calls.values(), self._envs.loaded)
        self._envs.note_loss(envs & (changed | self._envs.new & self._envs.started))
        self._calls = {name: own & ~envs for name, own in self._calls.items() if own & ~envs}
        self._envs.note_rebuilt(envs)
        advice = "" if self._spec.options.takes_snapshots else '; on_failure="restore" keeps such state'
        return f"Lost: {'; '.join(lost)}{advice}" if lost else ""


def snapshot_obstacle(worker: WorkerInfo) -> str | None:
    if "snapshots" in worker.features:
        return None
    return (
        f"worker {worker.address} offers no snapshots. `zmqvec serve` does with --allow-snapshots; "
        "the other kinds of worker have none"
    )


def _digests(reply: Fields, count: int) -> list[int]:
    digests = messages.list_field(reply, "digests", count, [int])
    if not all(0 <= digest < 1 << 64 for digest in digests):
        raise ProtocolError("each of `digests` must have 64 bits")
    return digests


def in_turns(work: Generator[None, None, Any]) -> Generator[None, None, Any]:
    """Return the result of `work`, and pass on one of its pauses whenever it has had its turn."""
    try:
        while True:
            until = time.monotonic() + _WORK_SECONDS
            while time.monotonic() < until:
                next(work)
            yield
    except StopIteration as done:
        return done.value
