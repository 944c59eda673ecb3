"""Collecting rollouts: in pieces that fit a message, one rollout ahead, and here if a worker will not."""

from __future__ import annotations

import itertools
import logging
import operator
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import msgpack
import xxhash
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, ResetNeeded

from zmqvec.client.arguments import Arguments, EnvIds, check_memory
from zmqvec.client.fallback import roll_here
from zmqvec.client.pending import Pending, Turn
from zmqvec.client.results import ResultBuilder
from zmqvec.client.rollout import Rollout
from zmqvec.client.worker_info import name_envs
from zmqvec.errors import ZmqVecError
from zmqvec.policy.policy import Policy
from zmqvec.policy.signature import Fit
from zmqvec.protocol.request import CarriedPolicy, EnvSet, Request, members
from zmqvec.protocol.result import Result

if TYPE_CHECKING:
    from zmqvec.client.client import Client
    from zmqvec.policy.model import Model

_PIECE_ROWS = 1 << 16  # Env steps.
# At most so many pieces, and messages' worth of bytes, are under way. A worker holds four for each batch.
_PIECES_AHEAD, _MESSAGES_AHEAD = 8, 2

logger = logging.getLogger("zmqvec")


@dataclass
class _Order:
    """One rollout, from when its policy's version is fixed until all its pieces have come."""

    model: Model
    version: int
    request: Request  # For all its steps.
    unsent: int  # Steps.
    turn: Turn
    sent: deque[Pending] = field(default_factory=deque)
    pieces: list[tuple[int, list[Result]]] = field(default_factory=list)


class Caller(Protocol):
    """The vector env, as a loop over rollouts sees it."""

    def _claim(self, method: str, request: Request) -> None:
        """Raise unless the request may be sent now."""

    def _note_trouble(self, late: EnvSet, error: BaseException) -> None:
        """Note that an error has ended the wait for these envs."""


class Rollouts:
    """Collects one vector env's rollouts.

    Attributes:
        busy: The envs that are in a loop over rollouts.
    """

    def __init__(self, client: Client, arguments: Arguments, results: ResultBuilder) -> None:
        self._client, self._spec, self._arguments, self._results = client, client.spec, arguments, results
        self.busy: EnvSet = 0
        self._latest: tuple[Model, Sequence[Any], Request] | None = None  # A model, agents and their request.
        self._here: EnvSet = 0  # Their workers have declined this loop's policy, so it runs in the client.
        self._declined: EnvSet = 0  # Those of them that have had steps in the client.
        self._always_here: EnvSet = 0  # Only the client knows how far their sampling has come.
        self._measured = self._warned = False

    def check_idle(self, envs: EnvSet, method: str) -> None:
        if busy := envs & self.busy:
            raise AlreadyPendingCallError(
                f"Calling `{method}` on {name_envs([*members(busy)])} inside a loop over `rollouts`, whose "
                "next one is under way. Call it between loops, which `count` ends, or use `rollout`.",
                "rollouts",
            )

    def loop(
        self,
        caller: Caller,
        policy: Policy,
        steps: int,
        count: int | None,
        env_ids: EnvIds,
        agents: Sequence[Any] = (),
        convert: Callable[[Rollout], Rollout] = lambda rollout: rollout,
    ) -> Iterator[Rollout]:
        """Check the arguments, and return the rollouts. Nothing is sent until the first is asked for.

        Args:
            agents: Of games whose agents share the policy. The model's outputs then have a row for each.
            convert: Gets each rollout, also one that is dropped.
        """
        if not isinstance(policy, Policy):
            raise TypeError(
                f"a rollout needs a zmqvec.Policy, got a {type(policy).__name__}. Make one with "
                "Policy.from_torch(module, envs), or with Policy(path) for an ONNX file"
            )
        if (steps := operator.index(steps)) < 1 or (count is not None and operator.index(count) < 0):
            raise ValueError(f"steps must be at least 1, and count at least 0, got {steps} and {count}")
        if self._spec.mode.refuses_done:
            raise ValueError(
                "a rollout cannot go on past the end of an episode without autoreset; use 'freeze'"
            )
        selection, call = self._arguments.select(env_ids), object()

        def order(number: int) -> _Order:
            request = replace(self._request(model := policy._model, agents), env_ids=selection)
            return _Order(model, policy.version, request, steps, Turn(call, number))

        first = order(0).request
        check_memory("a rollout", steps * selection.count * self._row_bytes(first))
        orders = map(order, itertools.count() if count is None else range(count))
        return self._loop(caller, first, orders, convert)

    def _request(self, model: Model, agents: Sequence[Any]) -> Request:
        """Return a request for one step of all envs. Raises ValueError unless the model fits the spaces."""
        spec, latest = self._spec, self._latest
        if latest and latest[0] is model and latest[1] == agents:
            return latest[2]
        if latest and latest[0].signature is model.signature and latest[1] == agents and latest[2].policy:
            fit = latest[2].policy.fit
        else:
            fit = Fit(model.signature, spec.observations, spec.actions, agents)
        fields = {
            "model_id": xxhash.xxh3_64_intdigest(model.data),
            "agents": bool(agents),
            "progress": self._client.deadlines.progress_seconds,
        }
        args = {name: msgpack.packb(value) for name, value in fields.items()}
        carried = CarriedPolicy(msgpack.packb(model.data), fit)
        request = Request(
            "step", self._client.selections.everyone, args=args, policy=carried, needs="rollout"
        )
        self._latest = model, agents, request
        return request

    def _row_bytes(self, request: Request) -> int:
        """Return about how many bytes one step of one env has."""
        assert request.policy
        fit: Fit = request.policy.fit
        return (
            sum(leaf.row_bytes for leaf in fit.observations.leaves)
            + fit.record_bytes(1)
            - fit.record_bytes(0)
        )

    def _env_bytes(self, piece: Request) -> int:
        """Return about how many bytes the reply to a piece has for one env."""
        assert piece.policy
        reader = self._spec.reader
        each_step = self._row_bytes(piece) + reader.row_bytes + reader.tail_bytes
        return piece.steps * each_step + piece.policy.fit.record_bytes(0)

    def _loop(
        self, caller: Caller, first: Request, orders: Iterator[_Order], convert: Callable[[Rollout], Rollout]
    ) -> Iterator[Rollout]:
        client, envs, queue = self._client, first.env_ids.bits, deque[_Order]()
        caller._claim("rollout", first)
        self.busy, self._here = self.busy | envs, self._here & ~envs | self._always_here
        self._declined &= ~envs
        try:
            while True:
                queue += itertools.islice(orders, 2 - len(queue))
                if not queue:
                    return
                rollout = convert(self._finish(caller, queue))
                if not queue:  # Nothing is under way, and the caller need not ask for another.
                    self.busy, envs = self.busy & ~envs, 0
                yield rollout
        except GeneratorExit:
            if queue and not client.closed and os.getpid() == client.pid:
                dropped = queue[0].turn
                try:
                    convert(self._finish(caller, queue))
                    client.envs.flag_again(dropped)
                except (ZmqVecError, ResetNeeded) as error:  # `break` cannot raise.
                    logger.warning("the rollout that was dropped at the end of a loop failed: %s", error)
            raise
        finally:
            self.busy &= ~envs

    def _finish(self, caller: Caller, queue: deque[_Order]) -> Rollout:
        """Wait for the first order, and take it from the queue. The next is sent as far as there is room."""
        client, order = self._client, queue[0]
        if client.closed:
            raise ClosedEnvironmentError("Trying to operate on `ZmqVectorEnv`, after a call to `close()`.")
        try:
            with client.interrupts:
                self._send_ahead(queue)
                while order.sent:
                    client.wait(pending := order.sent[0])
                    order.pieces.append((pending.request.steps, self._completed(order.model, pending)))
                    order.sent.popleft()
                    self._measured = True
                    self._send_ahead(queue)
                request = queue.popleft().request
                assert request.policy
                return self._results.rollout(request.env_ids, order.pieces, request.policy.fit, order.version)
        except BaseException as error:
            for each in queue:
                client.envs.flag_again(each.turn)
                for pending in each.sent:
                    pending.given_up_at = time.monotonic()
            caller._note_trouble(order.request.env_ids.bits, error)
            raise

    def _send_ahead(self, queue: deque[_Order]) -> None:
        """Send the next pieces. The very first is small and goes alone, to show the size of the infos."""
        sent, limit = [each.request for order in queue for each in order.sent], self._spec.most_message_bytes
        for order in queue:
            whole, selections = order.request, self._client.selections
            while order.unsent:
                sizes = whole.env_ids.count, self._row_bytes(whole), _PIECE_ROWS
                most = self._arguments.steps_at_once(*sizes, measured=self._measured)
                sent.append(request := replace(whole, steps=min(order.unsent, most)))
                too_much = sum(map(self._env_bytes, sent)) * request.env_ids.count > _MESSAGES_AHEAD * limit
                if len(sent) > (_PIECES_AHEAD if self._measured and not too_much else 1):
                    return
                pending, envs = Pending(request, request.env_ids.bits, "rollout"), request.env_ids.bits
                pending.turn = order.turn
                largest = min(max(len(each.env_ids) for each in self._client.batches), request.env_ids.count)
                if 2 * len(order.model.data) > self._spec.most_request_bytes:
                    pending.decline(envs, "the model has over half the bytes that a message may have")
                elif largest * self._env_bytes(request) > limit - limit // 16:
                    pending.decline(
                        envs, "a step with the observations and states before it passes max_message_mb"
                    )
                pending.decline(self._here & envs, pending.why_declined)
                if pending.waiting:
                    own = request.only(selections.within(request.env_ids, pending.waiting))
                    self._client.dispatcher.send(pending, own)
                self._here |= pending.declined
                order.sent.append(pending)
                order.unsent -= request.steps

    def _completed(self, model: Model, pending: Pending) -> list[Result]:
        """Return a piece's results, with those of the envs whose workers have declined it."""
        if overtook := self._declined & pending.request.env_ids.bits & ~pending.declined:
            raise ZmqVecError(
                "a worker ran these envs' steps ahead of some that it had declined, so the rollout is lost",
                env_ids=members(overtook),
            )
        if not pending.declined:
            return pending.results
        self._here, self._declined = self._here | pending.declined, self._declined | pending.declined
        if not self._warned:
            self._warned = True
            self._spec.warnings.add(
                f"the policy runs in this process for {name_envs([*members(pending.declined)])}, with a "
                f"round trip for each step, since {pending.why_declined}"
            )
        env_ids = self._client.selections.within(pending.request.env_ids, pending.declined)
        result, untold = roll_here(self._client, model, pending.request.only(env_ids), pending.turn)
        self._always_here |= untold
        return [*pending.results, result]
