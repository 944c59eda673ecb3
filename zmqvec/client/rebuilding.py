"""Making a new batch's envs what the old ones were, as far as that is possible, and saying what was lost."""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import reduce

import msgpack

from zmqvec.client.batches import Batch, BatchFailure
from zmqvec.client.dispatch import Dispatcher
from zmqvec.client.env_states import EnvStates
from zmqvec.client.pending import Pending
from zmqvec.client.spec import Spec
from zmqvec.client.stats import REPLAYED, TRUNCATED, Stats
from zmqvec.client.tasks import Task
from zmqvec.client.worker_info import first_line, name_envs, snapshot_obstacle
from zmqvec.errors import EnvError, ProtocolError, printable
from zmqvec.protocol.limits import LimitError
from zmqvec.protocol.request import EnvSet, Request, members
from zmqvec.protocol.result import Result
from zmqvec.recovery.journal import Journal, new_seed
from zmqvec.recovery.replay import Replay

_MOST_CALL_NAMES = 32


class ReplayError(Exception):
    """A batch could not play the journal, and its envs may be half loaded."""


class Rebuilder:
    """Its tasks raise BatchFailure. They are cancelled if their batch is lost meanwhile."""

    def __init__(self, spec: Spec, envs: EnvStates, dispatcher: Dispatcher, stats: Stats) -> None:
        self._spec, self._envs, self._dispatcher, self._stats = spec, envs, dispatcher, stats
        self._selections = dispatcher.selections
        self._sets: list[tuple[str, Request, EnvSet]] = []  # Each with the envs for which it is the latest.
        self._calls: dict[str, EnvSet] = {}  # The methods that were called, with their envs.

    @property
    def _journal(self) -> Journal:
        assert self._envs.journal is not None
        return self._envs.journal

    def record_invoke(self, request: Request, result: Result, *, raised: bool) -> None:
        """Note an `invoke` that may have changed its envs."""
        kind, name = self._spec.unpack([request.args["kind"], request.args["name"]])
        called, envs = result.fields.get("called") is True, result.env_ids.bits
        if not (kind == "set" or (kind == "call" and called)):
            return
        if called or raised:  # A `set` that raised may have changed some of its envs, and is not done again.
            key = name if name in self._calls or len(self._calls) < _MOST_CALL_NAMES else "..."
            self._calls[key] = self._calls.get(key, 0) | envs
        else:
            earlier = [(each, sent, own & ~envs if each == name else own) for each, sent, own in self._sets]
            self._sets = [*(each for each in earlier if each[2]), (name, request, envs)]
        if self._spec.options.takes_snapshots:
            args = request.args | {"raised": msgpack.packb(raised)}
            self._journal.add(replace(request, args=args), result.env_ids, result.times)
        self._envs.forget_episodes(envs)  # An episode's own log has neither.

    def give_up(self, batch: Batch, envs: EnvSet) -> None:
        """End these envs' episodes, as going on from them has failed twice."""
        self._envs.forget_episodes(envs)
        if self._journal.has_checkpoints(batch.env_ids):
            batch.recovery.given_up |= envs
            env_ids = self._selections.of_bits(envs)
            seeds = self._spec.pack([new_seed() for _ in range(env_ids.count)])
            self._journal.add(Request("lose", env_ids, columns={"seeds": seeds}), env_ids)

    def _ask(self, batch: Batch, request: Request) -> Task[Pending]:
        pending = self._dispatcher.ask(batch, request)
        while pending.waiting:
            yield None
        return pending

    def set_attributes(self, batch: Batch) -> Task[None]:
        """Give the envs of a new batch the values that the caller has set."""
        for _, request, latest in self._sets:
            if latest & batch.envs:
                own = request.only(self._selections.of_bits(latest & batch.envs))
                for error, envs in (yield from self._ask(batch, own)).errors:
                    # A new env may refuse an attribute that its snapshot will bring.
                    journal, raised = self._envs.journal, isinstance(error, EnvError)
                    if not (raised and journal and journal.has_checkpoints(batch.env_ids)):
                        raise BatchFailure(error, envs * raised)

    def set_sampling(self, batch: Batch) -> Task[None]:
        """Have a rebuilt batch's rollouts go on as the old one's would. The log has only their actions."""
        if self._spec.options.replays:
            request = self._envs.sampling_request(self._selections.of_bits(batch.envs))
            for error, _ in (yield from self._ask(batch, request)).errors:
                raise BatchFailure(error)

    def replay(self, batch: Batch, *, newest: bool = False) -> Task[EnvSet]:
        """Play the journal in a batch, and return the envs that came out right.

        Raises ReplayError, or LimitError if the journal does not fit into messages.
        """
        spec, new = self._spec, self._envs.new
        replay = Replay(self._journal, self._selections, batch.env_ids, new, spec.pack, newest=newest)
        exact = replay.env_ids.bits
        for request in replay.requests(spec.most_request_bytes) if exact else ():
            if request is None:
                yield True
                continue
            pending = yield from self._ask(batch, request)
            if pending.errors:
                raise ReplayError(first_line(pending.errors[0][0]))
            for result in pending.results:
                for env, same in zip(result.env_ids.ids.tolist(), result.values, strict=True):
                    exact &= ~((same is not True) << env)
        return exact

    def rebuild(self, batch: Batch) -> Task[str]:
        """Return how the batch recovered, with a line for each further note. Raises ReplayError."""
        journal, recovery, exact = self._journal, batch.recovery, 0
        from_snapshots = journal.has_checkpoints(batch.env_ids)
        if obstacle := from_snapshots and snapshot_obstacle(batch.worker):
            recovery.problem = obstacle
        elif from_snapshots or journal.episodes:
            try:
                exact = yield from self.replay(batch)
            except LimitError as too_large:
                recovery.problem = str(too_large)
            else:
                if from_snapshots and exact == batch.envs:
                    return f"recovered from a snapshot with {self._count(batch, exact)}"
                if from_snapshots:
                    unlike = name_envs([*members(batch.envs & ~exact)])
                    recovery.problem = f"{unlike} came out differently; `zmqvec doctor` finds why"
        journal.forget(batch.envs & ~exact if journal.episodes else batch.envs)
        if missed := batch.envs & ~exact & ~self._envs.new:
            for error, envs in (yield from self._ask(batch, self._restore_request(batch, exact))).errors:
                raise BatchFailure(error, envs * isinstance(error, EnvError))
        notes = [f"recovered with {self._count(batch, exact)}"]
        if self._spec.options.takes_snapshots and (problem := recovery.problem or batch.schedule.refusal):
            notes.append(f"No snapshot served: {problem}")
        truncated = bool(missed or recovery.given_up)
        notes.append(self.losses(batch, exact * from_snapshots, between_episodes=truncated))
        return "\n".join(filter(None, notes))

    def _restore_request(self, batch: Batch, exact: EnvSet) -> Request:
        """Return the request that ends the episodes of all but the `exact` envs."""
        spec, envs, journal = self._spec, batch.env_ids, self._journal
        values: dict[str, list[object]] = {
            # A `restore` leaves "new" envs alone.
            "states": ["new" if exact >> env & 1 else self._envs.state_of(env) for env in envs],
            "seeds": [new_seed() for _ in envs],
            "given_seeds": [*map(self._envs.given_seeds.get, envs)],
        }
        agents = {name: mask[envs.start : envs.stop] for name, mask in journal.agents.items()}
        try:
            leaves = [*map(spec.pack_column, journal.last_observations(envs))]
        except (TypeError, ValueError) as error:
            raise BatchFailure(
                ProtocolError(f"the last observations cannot be sent back: {error}")
            ) from error
        columns = {name: spec.pack(column) for name, column in values.items()}
        args = {"agents": spec.pack([agents])[0]} if agents else {}
        return Request("restore", self._selections.of_bits(batch.envs), leaves, columns=columns, args=args)

    def _count(self, batch: Batch, exact: EnvSet) -> str:
        """Note which of a batch's envs have their episodes back, and return that in words."""
        started = batch.envs & ~self._envs.new
        whole = exact & started & ~batch.recovery.given_up
        lost, newly_lost = self._envs.record_losses(started & ~whole)
        self._stats.count(batch, REPLAYED, whole.bit_count())
        self._stats.count(batch, TRUNCATED, newly_lost)
        finished = (started & ~whole & ~lost).bit_count()
        reseeded = f", {finished} finished ones reseeded" if finished else ""
        return f"{whole.bit_count()} episodes replayed, {lost.bit_count()} truncated{reseeded}"

    def losses(self, batch: Batch, exact: EnvSet = 0, *, between_episodes: bool) -> str:
        """Say what a batch lost that was built anew, apart from the `exact` envs, and flag those concerned.

        Args:
            between_episodes: No replay has shown that the envs do without their earlier episodes.
        """
        states, envs = self._envs, batch.envs & ~exact
        lost = [f"the statistics of {name}" for name in batch.normalisers]
        if names := [f"`{printable(name, 80)}`" for name, own in self._calls.items() if own & envs]:
            lost.append(f"any effect of the calls to {', '.join(names)}")
        if states.loaded & envs:
            lost.append("the state that `restore` or `clone` gave")
        if between_episodes:
            lost.append("any state that the envs keep between episodes")
        # A replayed episode cannot show that an earlier call or snapshot left nothing behind.
        changed = reduce(operator.or_, self._calls.values(), states.loaded)
        states.unflagged |= envs & (changed | states.new & states.started)
        states.loaded &= ~envs
        self._calls = {name: own & ~envs for name, own in self._calls.items() if own & ~envs}
        advice = "" if self._spec.options.takes_snapshots else '; on_failure="restore" keeps such state'
        return f"Lost: {'; '.join(lost)}{advice}" if lost else ""
