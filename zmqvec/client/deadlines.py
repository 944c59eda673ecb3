"""The deadlines of requests. Each starts when its envs do, and costs nothing unless a request is slow."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from zmqvec.client.batches import Batch, Flight, Wait
from zmqvec.client.dispatch import Dispatcher
from zmqvec.client.env_states import EnvStates
from zmqvec.client.options import Options
from zmqvec.client.worker_info import locate
from zmqvec.errors import WorkerTimeoutError
from zmqvec.protocol.request import EnvSet, members

_LAST_CHANCE_SECONDS = 2.0  # For an overdue request, before a reset replaces its batch.
_GIVEN_UP_SECONDS = 5.0  # How long a reset or `close` waits for a rollout that its caller has given up.
_MOST_PROGRESS_SECONDS = 0.5  # Under the silence after which a connection sends its requests again.
_SLOW = ("reset", "restore", "replay", "snapshot", "load")  # They have the timeout of a reset.


class Running(NamedTuple):
    """A request that some envs of a batch are working on."""

    flight: Flight
    batch: Batch
    wait: Wait
    held_up: EnvSet  # Its envs, and those that run in the same thread.


class Deadlines:
    """Under "raise", a late request of the caller's is the caller's to deal with. Any other loses its batch.

    Attributes:
        any_overdue: The caller may have been told that some request is late.
        progress_seconds: How often a batch is asked to say that its rollout goes on.
    """

    def __init__(self, options: Options, dispatcher: Dispatcher, envs: EnvStates, shortest: float) -> None:
        self._options, self._flights, self._envs, self._shortest = options, dispatcher.flights, envs, shortest
        self._flights_of = dispatcher.flights_of
        self.any_overdue, self.progress_seconds = False, min(shortest / 8, _MOST_PROGRESS_SECONDS)

    def running(self) -> Iterator[Running]:
        behind: dict[Batch, EnvSet] = {}
        for flight in [*self._flights.values()]:
            for batch in flight.leg.rows_of:
                if own := flight.waiting & batch.envs:
                    held_up = batch.envs if flight.request.policy else self._same_threads(batch, own)
                    earlier = behind.get(batch, 0)
                    behind[batch] = earlier | held_up
                    if own & ~earlier:
                        yield Running(flight, batch, self._wait(flight, batch), held_up)

    def _same_threads(self, batch: Batch, envs: EnvSet) -> EnvSet:
        count = self._options.threads
        if count == 1 or envs == batch.envs or "run" not in batch.worker.features:
            return batch.envs
        threads = {env % count for env in members(envs)}
        return sum(1 << env for env in batch.env_ids if env % count in threads)

    def _wait(self, flight: Flight, batch: Batch) -> Wait:
        starts = [when for envs, when in (flight.starts or {}).items() if envs & batch.envs]
        since, waits = max(starts, default=flight.sent_at), flight.waits or {}
        if batch not in waits or waits[batch].since < since:
            flight.waits, waits[batch] = waits, Wait(since, since + self._timeout(flight, batch)[1])
        return waits[batch]

    def _timeout(self, flight: Flight, batch: Batch) -> tuple[str, float]:
        """Return the option that bounds a request, and its seconds."""
        timeouts, request = batch.origin.timeouts, flight.request
        if flight.pending.is_checkpoint:
            return "open_timeout", timeouts.open
        if request.policy:  # Any of its steps may be a reset, and may begin just before word is due.
            option = "reset_timeout" if timeouts.reset > timeouts.request else "timeout"
            return option, max(timeouts.request, timeouts.reset) + self.progress_seconds
        if request.op in _SLOW or (
            request.op == "step" and self._envs.will_reset(flight.waiting & batch.envs)
        ):
            return "reset_timeout", timeouts.reset + 4 * request.seconds
        return "timeout", timeouts.request

    def note_progress(self, batch: Batch, now: float) -> None:
        """Give a batch's rollout its time anew, since it has finished another step.

        If its caller has given it up and sent a reset, it has only a last chance, as after a timeout.
        """
        flights = self._flights_of(batch)
        resets = [each.sent_at for each in flights if each.pending.replaces & batch.envs == batch.envs]
        for flight in flights:
            if flight.request.policy:
                wait = self._wait(flight, batch)
                if resets and flight.pending.given_up_at < now:
                    wait.deadline = min(wait.deadline, resets[0] + _GIVEN_UP_SECONDS)
                    return
                wait.deadline, wait.excused = max(wait.deadline, now + self._timeout(flight, batch)[1]), False
                return

    def _of_caller(self, envs: EnvSet) -> list[Running]:
        if self._options.recovers:
            return []
        return [each for each in self.running() if each.held_up & envs and not each.flight.pending.own]

    def allow(self, envs: EnvSet, until: float) -> None:
        """Let what these envs wait for take that long, since the caller has named a timeout of its own."""
        if any(each.waits or until - each.sent_at > self._shortest for each in self._flights.values()):
            for _, _, wait, _ in self._of_caller(envs):
                wait.deadline = (
                    until if math.isinf(wait.deadline) and wait.overdue else max(wait.deadline, until)
                )

    def resume(self, envs: EnvSet, now: float) -> None:
        """Give overdue requests their time again, since the caller goes on waiting."""
        self.any_overdue = any(flight.waits for flight in self._flights.values())
        for flight, batch, wait, _ in self._of_caller(envs):
            if wait.overdue and math.isinf(wait.deadline):
                wait.deadline = now + self._timeout(flight, batch)[1]

    def hurry(self, envs: EnvSet, now: float) -> None:
        """Give overdue requests a last chance, before a reset replaces their batches."""
        for flight, batch, wait, _ in self._of_caller(envs):
            if wait.overdue:
                wait.deadline = now + min(self._timeout(flight, batch)[1], _LAST_CHANCE_SECONDS)

    def give_up_waiting(self, envs: EnvSet) -> None:
        """The caller's own timeout has passed, so a reset need not wait long for these envs."""
        for _, _, wait, _ in self._of_caller(envs):
            wait.overdue = self.any_overdue = True

    def busy(self, now: float) -> dict[Batch, float]:
        """Return the batches that run a request of the caller's within its time, each with its deadline."""
        found = {}
        for flight, batch, wait, _ in self.running():
            # A poll with a short timeout makes a request overdue long before the vector env's own has passed.
            deadline = wait.since + self._timeout(flight, batch)[1] if wait.overdue else wait.deadline
            deadline = min(deadline, flight.pending.given_up_at + _GIVEN_UP_SECONDS)
            if deadline > now and not flight.pending.own:
                found[batch] = deadline
        return found

    def missed(self, now: float, *, was_away: bool) -> dict[Batch, WorkerTimeoutError]:
        """Return the batches that are lost to a deadline. The caller's other late requests get a `stall`."""
        lost: dict[Batch, WorkerTimeoutError] = {}
        if not any(each.waits or now - each.sent_at > self._shortest for each in self._flights.values()):
            return lost
        for flight, batch, wait, held_up in self.running():
            if not has_passed(wait, now, was_away=was_away):
                continue
            error = no_reply(flight.request.op, now - wait.since, self._timeout(flight, batch)[0])
            stalled = [
                each.pending
                for each in self._flights.values()
                if each.waiting & held_up and batch in each.leg.rows_of
            ]
            if (
                self._options.recovers
                or flight.pending.own
                or any(each.replaces & batch.envs for each in stalled)
            ):
                lost.setdefault(batch, error)
                continue
            wait.overdue, wait.deadline, self.any_overdue = True, math.inf, True
            locate(error, batch.address, [*members(flight.waiting & batch.envs)])
            for pending in stalled:
                pending.stall = error
        return lost


def has_passed(wait: Wait, now: float, *, was_away: bool) -> bool:
    """`was_away` says that nothing has been read or resent for a while, which earns more time once."""
    if now > wait.deadline and was_away and not wait.excused:
        wait.excused, wait.deadline = True, now + min(wait.deadline - wait.since, _LAST_CHANCE_SECONDS)
    return now > wait.deadline


def no_reply(op: str, seconds: float, option: str) -> WorkerTimeoutError:
    return WorkerTimeoutError(f"no reply to `{op}` in {seconds:.3g} s; see the option {option}")
