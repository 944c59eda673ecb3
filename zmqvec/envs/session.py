"""One client's use of one batch, from request to reply. Runners and `processes=0` share it."""

from __future__ import annotations

import builtins
import os
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space

from zmqvec.envs.attributes import Access, invoke
from zmqvec.envs.batch import Batch, EnvFailures, Outcome
from zmqvec.envs.building import build_batch
from zmqvec.envs.copies import own_copy
from zmqvec.envs.episodes import Episode
from zmqvec.envs.factories import Target
from zmqvec.envs.opening import Opening
from zmqvec.envs.replies import Fields, Places, Replies, as_text
from zmqvec.errors import ProtocolError, printable
from zmqvec.protocol import spaces
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.forms import RequestForm, step_entries
from zmqvec.protocol.limits import Limits
from zmqvec.protocol.messages import Refusal, envelope, field, is_id, list_field, peek
from zmqvec.table.leaves import Column
from zmqvec.table.records import OUTCOME_BYTES
from zmqvec.table.steps import Steps

FEATURES = (
    *("frames", "lz4", "records", "msgpack_numpy", "raw_actions", "big_seeds"),
    *("same_step", "disabled", "freeze", "info_steps", "subsets", "reset_mask", "step_many"),
    *("invoke", "restore", "replay", "threads", "native"),
)


class Session:
    """Request ids are the caller's business. `handle` raises nothing for bad input or a failing env.

    Args:
        recipe: Returns what to build each env from, and the operator's arguments for it. A private client
            sends its own factories instead.
        batch: A warm batch, to use instead of building one.
        in_caller: The envs live in the client's own process.
    """

    def __init__(
        self,
        limits: Limits,
        access: Access,
        recipe: Callable[[], tuple[Target, dict[str, Any]]] = lambda: ("", {}),
        *,
        native: bool = False,
        batch: Batch | None = None,
        in_caller: bool = False,
    ) -> None:
        self.batch = batch
        self.opened = False
        self.changed = False  # A client set an attribute or called a method.
        self.steps = 0  # Env steps so far, the requests that they came in, and their time.
        self.requests = 0
        self.seconds = 0.0
        self.last_failure: BaseException | None = None
        self._limits, self._access = limits, access
        self._recipe, self._native = recipe, native
        self._in_caller = in_caller
        self._decoder = Decoder(limits, numpy_maps=not access.private, pickle=access.private)
        self._replies = Replies(limits, pickle=access.private)
        self._form: RequestForm | None = None  # Of the latest step of the whole batch.
        self._ops: dict[str, Callable[[Batch, Fields, Places | None], Fields]] = {
            "step": self._step,
            "reset": self._reset,
            "step_many": self._step_many,
            "render": self._render,
            "invoke": self._invoke,
            "restore": self._restore,
        }

    def handle(self, frames: Sequence[Any], buffers: Places | None = None) -> list[Any]:
        """Run one request, and return its reply."""
        request: Fields = {}
        batch, form = self.batch, self._form
        try:
            if form and batch and len(frames) == 1 and (found := form.read(frames[0])):
                out = self._replies.in_place(buffers) or _blank(batch, batch.size, buffers)
                outcome, seconds = self._advance(batch, range(batch.size), [found[1]], out)
                if usual := self._replies.usual(form.batch, found[0], outcome, seconds, buffers):
                    return usual
                request = {"op": "step", "id": found[0], "batch": form.batch}
                reply = self._fields(batch, outcome, seconds, buffers, reset=False)
            else:
                request = self._decoder.decode(frames)
                reply = self._dispatch(request, buffers)
        except Refusal as refusal:
            reply = {"error": refusal.error}
        except ProtocolError as error:
            reply = {"error": {"code": "bad_request", "message": str(error)}}
        except EnvFailures as error:
            reply = {"error": self._describe(error.failures), **error.details}
        head = envelope(request or _readable_part(frames[0]))
        answer, sendable = self._replies.encode(head, reply)
        self.opened = self.opened and (sendable or head.get("op") != "open")
        return answer

    def _dispatch(self, request: Fields, buffers: Places | None) -> Fields:
        op = field(request, "op", str)
        if self.opened and self.batch and op in self._ops:
            return self._ops[op](self.batch, request, buffers)
        if op == "open" and not self.opened:
            return self._open(request)
        raise Refusal("unknown_op", f"the batch cannot take the request {printable(op, 40)} now")

    def go_direct(self) -> None:
        """From now on the buffers are the client's own, and nothing is worth compressing."""
        self._replies.go_direct(
            self._opening.encoder(self._limits, pickle=self._access.private, compress=False)
        )

    def _open(self, request: Fields) -> Fields:
        self._opening = opening = Opening.read(request)
        private = self._access.private
        self._replies.encoder = opening.encoder(
            self._limits, pickle=private, compress=not private, copy_frames=self._in_caller
        )
        size = len(opening.kwargs)
        if self.batch is None:
            targets, defaults = self._targets(request, size)
            kwargs = [own_copy(defaults | own) for own in opening.kwargs]
            native = opening.native or self._native
            self.batch = build_batch(targets, kwargs, threads=opening.threads, native=native)
        batch = self.batch
        batch.begin(replace(opening.rules, seed_globals=not self._in_caller))
        if opening.records:
            self._replies.use_records(batch)
        describe: Callable[[Space], Any] = (lambda space: space) if private else spaces.describe
        first = batch.observation_spaces[0]
        reply = {
            "observation_space": describe(first),
            "action_space": describe(batch.action_space),
            "metadata": {key: self._replies.sendable(value) for key, value in batch.metadata.items()},
            "render_mode": batch.render_mode,
            "pid": os.getpid(),
        }
        if any(space is not first and space != first for space in batch.observation_spaces):
            reply["observation_spaces"] = [describe(space) for space in batch.observation_spaces]
        if batch.without:
            reply["without"] = list(batch.without)
        self.opened = True
        return reply

    def _targets(self, request: Fields, size: int) -> tuple[list[Target], dict[str, Any]]:
        try:  # Either way this unpickles, which can import env code.
            if self._access.private:
                return request["load_factories"](), {}
            target, defaults = self._recipe()
        except Exception as error:
            raise EnvFailures({0: error}) from error
        return [target] * size, defaults

    def _reset(self, batch: Batch, request: Fields, buffers: Places | None) -> Fields:
        envs = _envs(batch, request)
        nothing = [None] * len(envs)
        seeds = _seeds(request, len(envs), [int, type(None)], nothing)
        options = list_field(request, "options", len(envs), [dict, type(None)], nothing)
        mask = list_field(request, "mask", len(envs), [bool], None)
        out = _blank(batch, len(envs), buffers)
        started = time.perf_counter()
        outcome = batch.reset(envs, seeds, options, mask, out)
        return self._fields(batch, outcome, time.perf_counter() - started, buffers, reset=True)

    def _step(self, batch: Batch, request: Fields, buffers: Places | None) -> Fields:
        envs = _envs(batch, request)
        actions = batch.actions.read(request.get("actions"), len(envs), "actions", exact=False)
        first, batch_id = request.get("actions"), request.get("batch")
        if type(envs) is range and batch.actions.flat and type(first) is np.ndarray and is_id(batch_id):
            entries = step_entries(first.dtype, first.shape)
            if entries and not (self._form and self._form.entries == entries):
                self._form = RequestForm(request["batch"], entries, first)
        outcome, seconds = self._advance(batch, envs, actions, _blank(batch, len(envs), buffers))
        return self._fields(batch, outcome, seconds, buffers, reset=False)

    def _advance(
        self, batch: Batch, envs: Sequence[int], actions: list[Column], out: Steps
    ) -> tuple[Outcome, float]:
        started = time.perf_counter()
        outcome = batch.step(envs, actions, out)
        seconds = time.perf_counter() - started
        self.steps += len(envs)
        self.requests += 1
        self.seconds += seconds
        return outcome, seconds

    def _fields(
        self, batch: Batch, outcome: Outcome, seconds: float, buffers: Places | None, *, reset: bool
    ) -> Fields:
        fields = self._replies.fields(batch, outcome, seconds, buffers, reset=reset)
        if outcome.failures:
            fields["error"] = self._describe(outcome.failures)
        return fields

    def _step_many(self, batch: Batch, request: Fields, _: Places | None) -> Fields:
        envs = _envs(batch, request)
        chunk = [
            batch.actions.read(each, len(envs), "actions", exact=False)
            for each in field(request, "actions", list)
        ]
        if not chunk:
            raise ProtocolError("`actions` must hold at least one step")
        if self._opening.rules.autoreset == "disabled":
            raise Refusal(
                "unsupported", "step_many needs an autoreset mode that goes on after an episode ends"
            )
        size = (
            len(chunk)
            * len(envs)
            * (OUTCOME_BYTES + sum(leaf.row_bytes for leaf in batch.observations.leaves))
        )
        if size > (limit := self._replies.encoder.limits.max_message_bytes):
            raise ProtocolError(
                f"the reply would have over {size:,} bytes, past the limit of {limit:,}; send fewer steps"
            )
        steps = []
        for actions in chunk:
            outcome, seconds = self._advance(batch, envs, actions, _blank(batch, len(envs), None))
            fields = self._fields(batch, outcome, seconds, None, reset=False)
            if "error" in fields:
                return {"error": fields["error"]}
            steps.append(fields)
        return {"steps": steps}

    def _render(self, batch: Batch, request: Fields, _: Places | None) -> Fields:
        envs = _envs(batch, request)
        return {"frames": [None] * len(envs) if batch.render_mode is None else batch.render(envs)}

    def _invoke(self, batch: Batch, request: Fields, _: Places | None) -> Fields:
        changed = self.changed
        self.changed = True  # Stays so if an env raises half way.
        try:
            reply = invoke(batch, _envs(batch, request), request, self._access)
        except (Refusal, ProtocolError):
            self.changed = changed
            raise
        self.changed = changed or request["kind"] == "set" or bool(reply.get("called"))
        return reply

    def _restore(self, batch: Batch, request: Fields, _: Places | None) -> Fields:
        states = list_field(request, "states", batch.size, [str])
        if not set(states) <= {"new", "running", "done"}:
            raise ProtocolError("each of `states` must be new, running or done")
        seeds = _seeds(request, batch.size, [int])
        obs = batch.observations.read(request.get("obs"), batch.size, "obs", exact=True)
        described = list_field(request, "episodes", batch.size, [dict, type(None)], [None] * batch.size)
        episodes = [None if fields is None else _episode(batch, fields) for fields in described]
        return {"replayed": batch.restore(states, seeds, obs, episodes)}

    def _describe(self, failures: dict[int, BaseException]) -> Fields:
        self.last_failure = error = failures[min(failures)]
        bases = [cls for cls in type(error).__mro__ if getattr(builtins, cls.__name__, None) is cls]
        fields: Fields = {
            "code": "env_error",
            "message": printable(as_text(error, str), lines=True),
            "envs": sorted(failures),
            "type": type(error).__name__,
            "traceback": printable("".join(traceback.format_exception(error)), 20000, lines=True),
            "bases": [cls.__name__ for cls in bases],
        }
        if self._access.private and self._replies.sendable(type(error)) is type(error):
            fields["class"] = type(error)
        return fields


def _readable_part(header: bytes) -> Fields:
    try:
        return peek(header)
    except ProtocolError:
        return {}


def _envs(batch: Batch, request: Fields) -> Sequence[int]:
    if request.get("envs") is None:
        return range(batch.size)
    envs = list_field(request, "envs", None, [int])
    if not envs or len(set(envs)) != len(envs) or min(envs) < 0 or max(envs) >= batch.size:
        raise ProtocolError(f"`envs` must list distinct numbers from 0 to {batch.size - 1}, and at least one")
    return envs


def _seeds(request: Fields, rows: int, kinds: list[type], *default: Any) -> list[Any]:
    seeds = list_field(request, "seeds", rows, kinds, *default)
    if any(seed is not None and seed < 0 for seed in seeds):
        raise ProtocolError("`seeds` must not be negative")
    return seeds


def _blank(batch: Batch, rows: int, buffers: Places | None) -> Steps:
    given, leaves = buffers or {}, enumerate(batch.observations.leaves)
    obs = [given[number][:rows] if number in given else leaf.empty(rows) for number, leaf in leaves]
    return Steps.blank(obs, rows)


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
