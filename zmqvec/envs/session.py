"""One client's use of one batch, from its `open` on. Runners and `processes=0` share it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gymnasium import Space

from zmqvec.envs import v1
from zmqvec.envs.attributes import Access
from zmqvec.envs.batch import Batch, EnvFailures
from zmqvec.envs.building import build_batch
from zmqvec.envs.execute import Executor
from zmqvec.envs.factories import Target
from zmqvec.envs.old_files import OldFiles
from zmqvec.envs.opening import Opening
from zmqvec.envs.parts import PartMaker
from zmqvec.envs.policies import Overseer
from zmqvec.envs.replies import Fields, Replies
from zmqvec.envs.revisions import Revision
from zmqvec.envs.single import EnvBatch
from zmqvec.errors import ProtocolError, printable
from zmqvec.isolation.generators import SeedsGiven
from zmqvec.isolation.isolated import Isolated
from zmqvec.isolation.sharing import Doubt, Recipe, Sharing
from zmqvec.isolation.threaded import Threaded
from zmqvec.protocol import spaces
from zmqvec.protocol.compression import Compressor
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.limits import Limits
from zmqvec.protocol.messages import BATCH_OPS, Refusal, envelope, field, peek


class Session:
    """Request ids are the caller's business. `handle` raises nothing for bad input or a failing env.

    Args:
        recipe: Returns what to build each env from, and the operator's arguments for it. A private client
            sends its own factories instead.
        native, share: The operator's settings of those names.
        batch: A warm batch, to use instead of building one.
        in_caller: The envs live in the client's own process.
        revision: That of the envs' code, for the reply to `open`.
        on_error: Gets the `op` and the `error` of each request that fails.

    Attributes:
        executor, parts: They are there once it has `opened`.
    """

    executor: Executor
    parts: PartMaker

    def __init__(
        self,
        limits: Limits,
        access: Access,
        recipe: Callable[[], tuple[Target, dict[str, Any]]] = lambda: ("", {}),
        *,
        native: bool = False,
        share: bool = False,
        batch: Batch | None = None,
        in_caller: bool = False,
        revision: Revision | None = None,
        on_error: Callable[[str, Fields], None] = lambda op, error: None,
        overseer: Overseer | None = None,
    ) -> None:
        self.batch = batch
        self.opened = False
        self.alone: Fields | None = None  # Why its one env could not have shared the process, if so.
        self._limits, self._access, self._overseer = limits, access, overseer
        self._recipe, self._native, self._share = recipe, native, share or in_caller
        self._seeds_given = SeedsGiven()
        if not (batch or in_caller):
            self._seeds_given.start_env()  # Now, since reading the first request may import env code.
        self._in_caller, self._revision, self._on_error = in_caller, revision, on_error
        self._decoder = Decoder(limits, numpy_maps=not access.private, pickle=access.private)
        self.replies = Replies(limits, pickle=access.private, redact=access.redact, in_caller=in_caller)

    def handle(self, frames: Sequence[Any]) -> list[Any]:
        """Run one request of protocol 1, and return its reply."""
        request: dict[str, Any] = {}
        rows = 0
        try:
            op = field(request := self._decoder.decode(frames), "op", str)
            if self.opened and op in BATCH_OPS:
                reply, rows = self._v1.answer(op, request)
            elif op == "open" and not self.opened:
                reply = self._open(request)
            else:
                raise Refusal("unknown_op", f"the batch cannot take the request {printable(op, 40)} now")
        except (Refusal, ProtocolError, EnvFailures) as error:
            reply = self.replies.error(error)
        head = envelope(request or _readable_part(frames[0]))
        if "error" in reply:
            self._on_error(head.get("op", ""), reply["error"])
        answer, sendable = self.replies.encode(head, reply, rows)
        self.opened = self.opened and (sendable or head.get("op") != "open")
        return answer

    def go_direct(self) -> None:
        """From now on the client is on this host, where nothing is worth compressing."""
        self.replies.use(self._opening.encoder(self._limits, pickle=self._access.private, compress=False))
        self.parts.compressor = None

    def _open(self, request: Fields) -> Fields:
        self._opening = opening = Opening.read(request)
        private = self._access.private
        self.replies.use(
            opening.encoder(self._limits, pickle=private, compress=not private, copy_frames=self._in_caller)
        )
        if self.batch is None:
            self.batch = self._build(request, opening)
        batch = self.batch
        batch.begin(replace(opening.rules, seed_globals=not self._in_caller, pickles=private))
        batch.rewards.begin(arrays_allowed=opening.vector_rewards)
        describe: Callable[[Space], Any] = (lambda space: space) if private else spaces.describe
        first, metadata = batch.observation_spaces[0], self._access.shown_metadata(batch.metadata)
        reply = {
            "observation_space": describe(first),
            "action_space": describe(batch.action_space),
            "metadata": {key: self.replies.sendable(value) for key, value in metadata.items()},
            "render_mode": batch.render_mode,
            "pid": os.getpid(),
        }
        if any(space is not first and space != first for space in batch.observation_spaces):
            reply["observation_spaces"] = [describe(space) for space in batch.observation_spaces]
        if batch.rewards.expected:
            reply["reward_shape"] = list(batch.rewards.expected)
            reply["reward_space"] = describe(batch.rewards.space)  # type: ignore[arg-type]
        if not opening.rules.first_env:
            with contextlib.suppress(Exception):  # An env need not have a spec that makes sense.
                spec = self._access.shown_spec(batch.spec(), opening.kwargs[0])
                reply["spec"] = self.replies.sendable(self.replies.described(spec))
        if self._revision:
            reply["revision"] = self._revision.text
        if normalisers := batch.normalisers():
            reply["normalisers"] = normalisers
        if not batch.seeds_each:
            reply["seeds_each"] = False
        if batch.without:
            reply["without"] = list(batch.without)
        self.executor = Executor(batch, self._access, opening.kwargs, self._decoder, self._overseer)
        self._v1 = v1.V1Answerer(self.executor, self.replies)
        self.parts = PartMaker(self.executor, self._decoder, self.replies, self._on_error)
        if opening.compression and not private:
            self.parts.compressor = Compressor(opening.compression)
        self.opened = True
        return reply

    def _build(self, request: Fields, opening: Opening) -> Batch:
        old_files = OldFiles() if opening.replaces and not self._in_caller else None
        targets, defaults = self._targets(request, len(opening.kwargs))
        distinct = {id(own): defaults | own for own in opening.kwargs}
        arguments = [distinct[id(own)] for own in opening.kwargs]

        def isolate(recipes: Sequence[Recipe]) -> Sharing:
            if self._share or opening.share:
                return Sharing(recipes, in_caller=self._in_caller)
            caller = (
                request["callers_values"]() if self._access.private and "callers_values" in request else None
            )
            if opening.threads > 1 and len(recipes) > 1:
                return Threaded(recipes, caller)
            self._seeds_given.keep({"numpy", "random"})
            return Isolated(recipes, caller, self._seeds_given)

        native, first_env = opening.native or self._native, opening.rules.first_env
        try:
            batch = build_batch(
                targets, arguments, isolate, threads=opening.threads, native=native, first_env=first_env
            )
        except Doubt as doubt:
            raise Refusal("unsupported", str(doubt), alone=doubt.report()) from doubt
        batch.isolation.finish_building()
        batch.arguments = arguments
        if isinstance(batch, EnvBatch) and (alone := batch.isolation.alone):
            self.alone = alone.report()
        if self._revision:
            self._revision.learn(targets[0])
        if old_files:
            old_files.finish_building()
        return batch

    def _targets(self, request: Fields, size: int) -> tuple[list[Target], dict[str, Any]]:
        try:  # Either way this unpickles, which can import env code.
            if self._access.private:
                return request["load_factories"](), {}
            target, defaults = self._recipe()
        except Exception as error:
            raise EnvFailures({0: error}) from error
        return [target] * size, defaults


def _readable_part(header: bytes) -> Fields:
    try:
        return peek(header)
    except ProtocolError:
        return {}
