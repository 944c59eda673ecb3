"""Sending each env's share of a request to wherever that env is, and keeping track of what is in flight."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from zmqvec.client.batches import Batch, Flight, Leg, State, UnsentError
from zmqvec.client.pending import Pending
from zmqvec.client.worker_info import policy_obstacle
from zmqvec.errors import ProtocolError
from zmqvec.protocol.request import KEPT_MODELS, EnvSet, Request, Selection, Selections

_MOST_KEPT = 1024


class Dispatcher:
    """How a selection divides among the links is worked out once, so a request costs nothing for each batch.

    Attributes:
        batches: Those of the vector, in the order of their envs.
        flights: By id, and so in the order in which they were sent.
        unsent: The flights that their link could not take, each with the cause. They must be failed.
    """

    def __init__(self, selections: Selections, most_bytes: int) -> None:
        self.selections, self._most_bytes = selections, most_bytes
        self.batches: list[Batch] = []
        self.flights: dict[int, Flight] = {}
        self.unsent: list[tuple[Flight, UnsentError]] = []
        self._batch_of = np.zeros(0, np.intp)  # By env, its batch's place in `batches`.
        self._legs: dict[Selection, list[Leg]] = {}
        self._last_id = 0

    def place(self, batches: Sequence[Batch]) -> None:
        """Divide the envs among these batches."""
        self.batches[:] = sorted(batches, key=lambda batch: batch.env_ids.start)
        self._batch_of = np.repeat(np.arange(len(batches)), [len(each.env_ids) for each in self.batches])
        self.reroute()

    def reroute(self) -> None:
        """Call this when a batch's link has changed, or whether it takes requests."""
        self._legs.clear()

    def batch_of(self, env: int) -> Batch:
        batch: Batch = self.batches[self._batch_of[env]]
        return batch

    def shares(self, env_ids: Selection) -> Iterator[tuple[Batch, np.ndarray]]:
        """Yield each batch that has any of these envs, with those in their order."""
        places = self._batch_of[env_ids.ids]
        order = places.argsort(kind="stable")
        ids, counts, first = env_ids.ids[order], np.bincount(places).tolist(), 0
        for batch, count in zip(self.batches, counts, strict=False):
            if count:
                yield batch, ids[first : (first := first + count)]

    def send(self, pending: Pending, request: Request, legs: Sequence[Leg] = ()) -> None:
        """Send a request, or queue it for the batches that cannot take it yet. Broken ones fail it."""
        if request.needs and (lacking := self._decline_lacking(pending, request)):
            if lacking == request.env_ids.bits:
                return
            request = request.only(self.selections.within(request.env_ids, ~lacking))
        if not legs:
            if request.snapshots or request.size() > self._most_bytes // 2:
                legs = self._plan(request.env_ids, apart=True)
            elif (legs := self._legs.get(request.env_ids, ())) == ():
                if len(self._legs) >= _MOST_KEPT:
                    self._legs.clear()
                legs = self._legs[request.env_ids] = self._plan(request.env_ids, apart=False)
        now = time.monotonic()
        for leg in legs:
            env_ids = leg.env_ids
            own = request if env_ids is request.env_ids else request.only(env_ids)
            if leg.link is None:
                (batch,) = leg.rows_of
                if batch.error:
                    batch.reject(pending, own, batch.error)
                else:
                    batch.queue.append((pending, own))
                continue
            if own.policy:
                own = _with_model_if_needed(own, own.policy.model, leg)
            self._last_id = flight_id = self._last_id + 1
            self.flights[flight_id] = flight = Flight(flight_id, pending, own, leg, env_ids.bits, now)
            try:
                leg.link.send(flight)
            except UnsentError as error:
                self.unsent.append((flight, error))
                for batch in leg.rows_of:  # No later request may run in its place.
                    batch.paused = True
                self.reroute()

    def _decline_lacking(self, pending: Pending, request: Request) -> EnvSet:
        """Return the request's envs whose workers lack the feature that it needs."""
        lacking = 0
        for batch in self.batches:
            if (
                request.needs not in batch.worker.features
                and _takes(batch)
                and (own := batch.envs & request.env_ids.bits)
            ):
                pending.decline(own, policy_obstacle(batch.worker))
                lacking |= own
        return lacking

    def _plan(self, env_ids: Selection, *, apart: bool) -> list[Leg]:
        """With `apart`, each batch gets a leg, and so a message, of its own."""
        groups: dict[object, list[tuple[Batch, np.ndarray]]] = {}
        for batch, ids in self.shares(env_ids):
            groups.setdefault(batch.link if _takes(batch) and not apart else batch, []).append((batch, ids))
        legs = []
        for group in groups.values():
            rows_of, row, neighbours = {}, 0, 0
            for batch, ids in group:
                rows_of[batch], neighbours = range(row, row := row + len(ids)), neighbours | batch.envs
            own = self.selections.of(np.concatenate([ids for _, ids in group]))
            legs.append(Leg(batch.link if _takes(batch) else None, own, rows_of, neighbours))
        return legs

    def ask(self, batch: Batch, request: Request) -> Pending:
        """Send a request of the client's own, which bypasses the batch's queue."""
        env_ids = request.env_ids
        pending = Pending(request, env_ids.bits, own=True)
        self.send(pending, request, [Leg(batch.link, env_ids, {batch: range(env_ids.count)}, batch.envs)])
        return pending

    def release(self, batch: Batch) -> None:
        """Send what is in a batch's queue to wherever its envs are now."""
        self.reroute()
        queued = [*batch.queue]
        batch.queue.clear()
        for pending, request in queued:
            if pending.given_up_at == math.inf:
                self.send(pending, request)

    def flights_of(self, batch: Batch) -> list[Flight]:
        return [
            each for each in self.flights.values() if each.waiting & batch.envs and batch in each.leg.rows_of
        ]

    def withdraw(self, batch: Batch, error: Exception) -> None:
        """Take a batch out of all flights. The caller's requests return to its queue; ours get `error`."""
        for flight in reversed(self.flights_of(batch)):
            own = flight.waiting & batch.envs
            flight.waiting ^= own
            if not flight.waiting:
                del self.flights[flight.id]
            if flight.pending.own:
                flight.pending.fail(error, own)
            else:
                request = flight.request.only(self.selections.within(flight.leg.env_ids, own))
                batch.queue.appendleft((flight.pending, request))

    def note_start(self, after: Flight, envs: EnvSet, now: float) -> None:
        """Note that envs have finished a flight, so that those which waited behind it start only now."""
        for flight in reversed(self.flights.values()):
            if flight.id <= after.id:
                break
            if flight.leg.neighbours & envs:
                flight.starts = (flight.starts or {}) | {envs: now}

    def envs_at(self, leg: Leg, rows: bytes) -> Selection:
        """Return the envs that a reply's `rows` names. Raises ProtocolError."""
        if (found := leg.parts.get(rows)) is None:
            try:
                found = self.selections.of(leg.env_ids.ids.take(np.frombuffer(rows, np.uint32)))
            except (IndexError, ValueError) as error:
                raise ProtocolError("a reply's `rows` must be distinct rows of its request") from error
            if not found.count:
                raise ProtocolError("a reply's `rows` must not be empty")
            if len(leg.parts) < _MOST_KEPT // 16:
                leg.parts[rows] = found
        return found


def _with_model_if_needed(request: Request, model: bytes, leg: Leg) -> Request:
    """Return a rollout's request with its model if any of these batches lacks that, and otherwise without."""
    args, model_id = (
        {name: value for name, value in request.args.items() if name != "model"},
        request.args["model_id"],
    )
    for batch in leg.rows_of:
        if model_id not in batch.models:
            args["model"] = model
        batch.models = (*filter(model_id.__ne__, batch.models), model_id)[-KEPT_MODELS:]
    return replace(request, args=args)


def _takes(batch: Batch) -> bool:
    return batch.state is State.READY and not batch.paused
