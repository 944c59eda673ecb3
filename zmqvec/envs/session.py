"""One client's use of one batch, from request to reply. Runners and `processes=0` share it."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space

from zmqvec.envs.attributes import Access, invoke
from zmqvec.envs.batch import Batch, EnvFailures
from zmqvec.envs.building import build_batch
from zmqvec.envs.copies import own_copy
from zmqvec.envs.episodes import Episode
from zmqvec.envs.factories import Target
from zmqvec.envs.fields import read_envs, read_masks, read_reset, read_seeds
from zmqvec.envs.loading import Loader
from zmqvec.envs.old_files import OldFiles
from zmqvec.envs.opening import Opening
from zmqvec.envs.replies import Fields, Replies, extra_fields, result_fields
from zmqvec.envs.results import Results
from zmqvec.envs.returns import finite_sum
from zmqvec.envs.revisions import Revision
from zmqvec.envs.rows import BatchRows
from zmqvec.envs.single import EnvBatch
from zmqvec.errors import ProtocolError, printable
from zmqvec.isolation.generators import SeedsGiven
from zmqvec.isolation.isolated import Isolated
from zmqvec.isolation.sharing import Doubt, Recipe, Sharing
from zmqvec.isolation.threaded import Threaded
from zmqvec.protocol import spaces
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.limits import Limits
from zmqvec.protocol.messages import Refusal, envelope, field, list_field, peek
from zmqvec.table.leaves import Column
from zmqvec.table.table import DONE, DONE_WITH_EXTRAS, IDLE

_OUTCOME_BYTES = 10  # A reward and two flags.

Placed = dict[int, np.ndarray]  # Columns in the client's memory to write observations into, by leaf number.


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
    """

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
    ) -> None:
        self.batch = batch
        self.opened = False
        self.changed = False  # A client set an attribute or called a method.
        self.steps = 0  # Env steps so far, the requests that they came in, and their time.
        self.requests = 0
        self.seconds = 0.0
        self.episodes = 0  # Those that these steps ended, and the sum of their returns.
        self.returns = 0.0
        self.last_failure: BaseException | None = None
        self.alone: Fields | None = None  # Why its one env could not have shared the process, if so.
        self._limits, self._access = limits, access
        self._recipe, self._native, self._share = recipe, native, share or in_caller
        self._seeds_given = SeedsGiven()
        if not (batch or in_caller):
            self._seeds_given.start_env()  # Now, since reading the first request may import env code.
        self._in_caller, self._revision, self._on_error = in_caller, revision, on_error
        self._decoder = Decoder(limits, numpy_maps=not access.private, pickle=access.private)
        self._replies = Replies(limits, pickle=access.private, redact=access.redact)
        self._rows = 0  # Of the latest reset or step.
        self._ops: dict[str, Callable[[Batch, Fields, Placed], Fields]] = {
            "step": self._step,
            "reset": self._reset,
            "step_many": self._step_many,
            "render": self._render,
            "invoke": self._invoke,
            "restore": self._restore,
            "snapshot": lambda batch, request, _: self._loader(batch).snapshot(request),
            "load": self._load,
        }

    def handle(self, frames: Sequence[Any], placed: Placed | None = None) -> list[Any]:
        """Run one request that came as a message, and return its reply."""
        request: Fields = {}
        try:
            request = self._decoder.decode(frames)
            reply = self._dispatch(request, placed or {})
        except (Refusal, ProtocolError, EnvFailures) as error:
            reply = self._error_reply(error)
        head = envelope(request or _readable_part(frames[0]))
        if "error" in reply:
            self._on_error(head.get("op", ""), reply["error"])
        answer, sendable = self._replies.encode(head, reply, self._rows)
        self.opened = self.opened and (sendable or head.get("op") != "open")
        return answer

    def step_rows(self, rows: BatchRows) -> tuple[int, list[Any] | None, Fields | None]:
        """Run the step that the table orders.

        Returns:
            The batch's new status; with the status IDLE, a whole reply in place of its rows; and a wish
            for more columns.
        """
        batch, (_, form, buffer, spare, _) = self.batch, rows.order
        assert batch is not None
        try:
            out = rows.results(buffer)
            out.clear()
            seconds = self._advance(batch, rows.envs, rows.actions(form), out)
            if not out.failures:
                if not (extras := extra_fields(batch, out, rows.tabled)):
                    if rows.finish(out, spare, seconds):
                        return DONE, None, None
                else:
                    frames, sendable = self._replies.encode({}, extras, batch.size)
                    if sendable and rows.finish(out, spare, seconds, frames):
                        return DONE_WITH_EXTRAS, None, rows.wish(out)
            reply = self._fields(batch, out, seconds, {}, reset=False)
        except (Refusal, ProtocolError, EnvFailures) as error:
            reply = self._error_reply(error)
        if "error" in reply:
            self._on_error("step", reply["error"])
        return IDLE, self._replies.encode({"op": "step_batches"}, reply, batch.size)[0], None

    def _error_reply(self, error: Refusal | ProtocolError | EnvFailures) -> Fields:
        if isinstance(error, EnvFailures):
            return {"error": self._env_error(error.failures), **error.details}
        if isinstance(error, Refusal):
            return {"error": error.error}
        return {"error": {"code": "bad_request", "message": str(error)}}

    def _dispatch(self, request: Fields, placed: Placed) -> Fields:
        op = field(request, "op", str)
        if self.opened and self.batch and op in self._ops:
            return self._ops[op](self.batch, request, placed)
        if op == "open" and not self.opened:
            return self._open(request)
        raise Refusal("unknown_op", f"the batch cannot take the request {printable(op, 40)} now")

    def go_direct(self) -> None:
        """From now on the client is on this host, where nothing is worth compressing."""
        self._replies.encoder = self.opening.encoder(
            self._limits, pickle=self._access.private, compress=False
        )

    def _open(self, request: Fields) -> Fields:
        self.opening = opening = Opening.read(request)
        private = self._access.private
        self._replies.encoder = opening.encoder(
            self._limits, pickle=private, compress=not private, copy_frames=self._in_caller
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
            "metadata": {key: self._replies.sendable(value) for key, value in metadata.items()},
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
                reply["spec"] = self._replies.sendable(self._replies.described(spec))
        if self._revision:
            reply["revision"] = self._revision.text
        if normalisers := batch.normalisers():
            reply["normalisers"] = normalisers
        if not batch.seeds_each:
            reply["seeds_each"] = False
        if batch.without:
            reply["without"] = list(batch.without)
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

    def _reset(self, batch: Batch, request: Fields, placed: Placed) -> Fields:
        envs, seeds, options, mask = read_reset(batch, request)
        if self._access.private and any(options):
            batch.isolation.meet(options)
        out = batch.blank(len(envs), placed)
        started = time.perf_counter()
        batch.reset(envs, seeds, options, mask, out)
        seconds = time.perf_counter() - started
        batch.returns.begin(envs if mask is None else [*itertools.compress(envs, mask)])
        return self._fields(batch, out, seconds, placed, reset=True)

    def _step(self, batch: Batch, request: Fields, placed: Placed) -> Fields:
        envs = read_envs(batch, request)
        actions = batch.actions.read(request.get("actions"), len(envs), "actions", exact=False)
        out = batch.blank(len(envs), placed)
        return self._fields(batch, out, self._advance(batch, envs, actions, out), placed, reset=False)

    def _advance(self, batch: Batch, envs: Sequence[int], actions: list[Column], out: Results) -> float:
        """Step the envs, and return the seconds that this took."""
        started = time.perf_counter()
        batch.step(envs, actions, out)
        seconds = time.perf_counter() - started
        self.steps += len(envs)
        self.requests += 1
        self.seconds += seconds
        if finished := batch.returns.add_step(envs, out):
            self.episodes += len(finished)
            self.returns += finite_sum(finished)
        return seconds

    def _fields(self, batch: Batch, out: Results, seconds: float, placed: Placed, *, reset: bool) -> Fields:
        fields, self._rows = result_fields(batch, out, seconds, placed, reset=reset), len(out.rewards)
        if out.failures:
            fields["error"] = self._env_error(out.failures)
        return fields

    def _step_many(self, batch: Batch, request: Fields, _: Placed) -> Fields:
        envs = read_envs(batch, request)
        chunk = [
            batch.actions.read(each, len(envs), "actions", exact=False)
            for each in field(request, "actions", list)
        ]
        if not chunk:
            raise ProtocolError("`actions` must hold at least one step")
        if batch.rules.autoreset.refuses_done:
            raise Refusal(
                "unsupported", "step_many needs an autoreset mode that goes on after an episode ends"
            )
        size = (
            len(chunk)
            * len(envs)
            * (_OUTCOME_BYTES + sum(leaf.row_bytes for leaf in batch.observations.leaves))
        )
        if size > (limit := self._replies.encoder.limits.max_message_bytes):
            raise ProtocolError(
                f"the reply would have over {size:,} bytes, past the limit of {limit:,}; send fewer steps"
            )
        steps = []
        for actions in chunk:
            out = batch.blank(len(envs))
            seconds = self._advance(batch, envs, actions, out)
            out.odd_columns = own_copy(out.odd_columns)  # A native env's next step may write into them.
            fields = self._fields(batch, out, seconds, {}, reset=False)
            if "error" in fields:
                return {"error": fields["error"]}
            steps.append(fields)
        return {"steps": steps}

    def _render(self, batch: Batch, request: Fields, _: Placed) -> Fields:
        envs = read_envs(batch, request)
        if batch.render_mode is not None:
            return {"frames": batch.render(envs)}
        with contextlib.suppress(EnvFailures):  # Some envs draw without having a mode.
            return {"frames": batch.render(envs)}
        return {"frames": [None] * len(envs)}

    def _invoke(self, batch: Batch, request: Fields, _: Placed) -> Fields:
        if self._access.private:
            batch.isolation.meet([request.get(name) for name in ("values", "args", "kwargs", "each")])
        changed = self.changed
        self.changed = True  # Stays so if an env raises half way.
        try:
            reply = invoke(batch, read_envs(batch, request), request, self._access, self.opening.kwargs)
        except (Refusal, ProtocolError):
            self.changed = changed
            raise
        self.changed = changed or request["kind"] == "set" or bool(reply.get("called"))
        return reply

    def _restore(self, batch: Batch, request: Fields, _: Placed) -> Fields:
        states = list_field(request, "states", batch.size, [str])
        if not set(states) <= {"new", "running", "done"}:
            raise ProtocolError("each of `states` must be new, running or done")
        seeds = read_seeds(request, batch.size, [int])
        given = read_seeds(request, batch.size, [int, type(None)], [None] * batch.size, name="given_seeds")
        obs = batch.observations.read(request.get("obs"), batch.size, "obs", exact=True)
        described = list_field(request, "episodes", batch.size, [dict, type(None)], [None] * batch.size)
        episodes = [None if fields is None else _episode(batch, fields) for fields in described]
        masks = read_masks(batch, request)
        replayed = batch.restore(states, seeds, given, obs, episodes)
        batch.restore_agents(masks)
        return {"replayed": replayed}

    def _loader(self, batch: Batch) -> Loader:
        return Loader(batch, self._access, lambda request: self._dispatch(request, {}))

    def _load(self, batch: Batch, request: Fields, _: Placed) -> Fields:
        loader = self._loader(batch)
        self.changed = True  # A snapshot may hold attributes that were set.
        return loader.load(request)

    def _env_error(self, failures: dict[int, BaseException]) -> Fields:
        self.last_failure = failures[min(failures)]
        error = self._replies.env_error(failures)
        if error["type"] == "BdbQuit" and not self._in_caller:
            error["message"] = "a debugger has no terminal here. Use make_vec(..., processes=0) to reach one"
        return error


def _readable_part(header: bytes) -> Fields:
    try:
        return peek(header)
    except ProtocolError:
        return {}


def _episode(batch: Batch, fields: Fields) -> Episode:
    chunks = [
        batch.actions.read(chunk, None, "actions", exact=False) for chunk in field(fields, "actions", list)
    ]
    return Episode(
        start=fields.get("start"),
        options=field(fields, "options", dict, None),
        digest=field(fields, "digest", int),
        actions=[(columns, len(columns[0])) for columns in chunks if columns],
    )
