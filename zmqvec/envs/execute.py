"""What each op does to a batch. Every request comes through here, however it has travelled."""

from __future__ import annotations

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zmqvec.envs.agent_masks import agents_of
from zmqvec.envs.attributes import Access, invoke
from zmqvec.envs.autoreset import STATE_NAMES
from zmqvec.envs.batch import Batch, EnvFailures
from zmqvec.envs.output import Output
from zmqvec.envs.policies import Overseer, PolicyHost
from zmqvec.envs.progress import finite_sum
from zmqvec.envs.sealing import Saved, seal, unseal
from zmqvec.envs.single import EnvBatch
from zmqvec.envs.snapshots.state import forbid_outside
from zmqvec.errors import ProtocolError, printable
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.leaves import Column, take
from zmqvec.protocol.messages import Refusal, field, list_field
from zmqvec.protocol.request import LENGTH, Header
from zmqvec.protocol.seals import Sealed, read_sealed, write_sealed

Fields = dict[str, Any]
Envs = Sequence[int]  # Numbers in the batch.

logger = logging.getLogger("zmqvec")


class Executor:
    """Runs one client's requests on its batch. Each but `replay` is checked whole before any env changes.

    Args:
        kwargs: The arguments that the client gave each env.
        decoder: For the requests inside a `replay`.

    Attributes:
        counts: Env steps so far, the requests that they came in, and their time; the episodes that they
            ended, and the sum of those episodes' returns.
        policies: It chooses the actions of a rollout, whose steps come to `execute` as any others do.
        changed: The client has set an attribute, called a method or loaded a snapshot.
    """

    def __init__(
        self,
        batch: Batch,
        access: Access,
        kwargs: Sequence[Fields],
        decoder: Decoder,
        overseer: Overseer | None,
    ) -> None:
        self.policies = PolicyHost(batch, access, overseer)
        self.batch, self._access, self._kwargs, self._decoder = batch, access, kwargs, decoder
        self.counts, self.changed = [0.0] * 5, False
        self._ops: dict[str, Callable[[Envs, Fields, list[Column], Any], Fields]] = {
            "reset": self._reset,
            "render": self._render,
            "invoke": self._invoke,
            "snapshot": self._snapshot,
            "load": self._load,
            "restore": self._restore,
            "lose": self._lose,
            "replay": self._replay,
            "sampling": self._sampling,
        }

    def execute(
        self, op: str, envs: Envs, fields: Fields, leaves: list[Column], out: Output | None
    ) -> Fields:
        """Run one step, or any other request. Raises Refusal, ProtocolError or EnvFailures.

        Args:
            fields: By the names that protocol 1 has for them.
            leaves: The actions of a step, or the observations of a `restore`.
            out: For an op that has rows. What single envs raise in a step or a reset is there too.

        Returns:
            Whatever else the reply has.
        """
        if op != "step":
            if op not in self._ops:
                raise Refusal("unknown_op", f"a batch has no request {printable(op, 40)}")
            return self._ops[op](envs, fields, leaves, out)
        batch, counts, started = self.batch, self.counts, time.perf_counter()
        assert out is not None
        active = batch.progress.states and batch.active(envs)
        batch.step(envs, leaves, out)
        if active:
            batch.progress.forget_absent(envs, active)
        counts[0] += len(envs)
        counts[1] += 1
        counts[2] += time.perf_counter() - started
        rewards, terminations, truncations = out.outcomes
        if out.odd_rewards or rewards.ndim > 1:
            rewards = out.summed_rewards().data
        if finished := batch.progress.add_step(envs, rewards, terminations, truncations):
            counts[3] += len(finished)
            counts[4] += finite_sum(finished)
        return {}

    def _reset(self, envs: Envs, fields: Fields, _: list[Column], out: Output) -> Fields:
        batch, nothing = self.batch, [None] * len(envs)
        seeds = _seeds(fields, len(envs), [int, type(None)], nothing)
        options = list_field(fields, "options", len(envs), [dict, type(None)], nothing)
        mask = list_field(fields, "mask", len(envs), [bool], None)
        if self._access.private and any(options):
            batch.isolation.meet(options)
        if (starts := _starts(fields, len(envs), [dict], None)) and batch.rules.digests:
            seeds = self._single_envs().rewind(envs, starts)
        batch.reset(envs, seeds, options, mask, out)
        if mask is not None:
            envs, seeds = [*itertools.compress(envs, mask)], [*itertools.compress(seeds, mask)]
        batch.progress.begin(envs)
        if seeds is not nothing:
            batch.progress.seed(envs, seeds)
        return {}

    def _render(self, envs: Envs, *_: Any) -> Fields:
        if self.batch.render_mode is not None:
            return {"frames": self.batch.render(envs)}
        with contextlib.suppress(EnvFailures):  # Some envs draw without having a mode.
            return {"frames": self.batch.render(envs)}
        return {"frames": [None] * len(envs)}

    def _invoke(self, envs: Envs, fields: Fields, *_: Any) -> Fields:
        if self._access.private:
            self.batch.isolation.meet([*map(fields.get, ("values", "args", "kwargs", "each"))])
        try:
            reply = invoke(self.batch, envs, fields, self._access, self._kwargs)
        except EnvFailures:
            self.changed = True
            raise
        self.changed |= fields["kind"] == "set" or bool(reply.get("called"))
        return reply

    def _restore(self, envs: Envs, fields: Fields, obs: list[Column], _: None) -> Fields:
        batch = self.batch
        if envs != range(batch.size):
            raise ProtocolError("`restore` is for all envs of a batch")
        states = list_field(fields, "states", batch.size, [str])
        if not set(states) <= {"new", "running", "done"}:
            raise ProtocolError("each of `states` must be new, running or done")
        seeds = _seeds(fields, batch.size, [int])
        given = _seeds(fields, batch.size, [int, type(None)], [None] * batch.size, name="given_seeds")
        if len(obs) != len(batch.observations.leaves):
            raise ProtocolError("`obs` does not have the parts of its space")
        obs = batch.observations.read(batch.observations.as_field(obs), batch.size, "obs", exact=True)
        masks, shape = field(fields, "agents", dict, {}), (batch.size, len(agents_of(batch.metadata) or ()))
        if not all(
            type(each) is np.ndarray and (each.dtype, each.shape) == (bool, shape) for each in masks.values()
        ):
            raise ProtocolError(f"each of `agents` must be a bool array of shape {shape}")
        batch.restore(states, seeds, given, obs)
        batch.restore_agents(masks)
        return {}

    def _single_envs(self) -> EnvBatch:
        if not isinstance(self.batch, EnvBatch):
            raise Refusal("unsupported", "a native vector env has no snapshots; host its single envs instead")
        return self.batch

    def _with_snapshots(self) -> EnvBatch:
        if not (self._access.private or self._access.snapshot_keys):
            raise Refusal("not_allowed", "snapshots need `--allow-snapshots` on the worker")
        return self._single_envs()

    def _snapshot(self, envs: Envs, *_: Any) -> Fields:
        batch, started = self._with_snapshots(), time.perf_counter()
        fields = write_sealed([seal(saved, self._access.snapshot_keys) for saved in batch.save(envs)])
        return fields | {"digests": batch.digests(envs), "seconds": time.perf_counter() - started}

    def _load(self, envs: Envs, fields: Fields, _: list[Column], out: Output | None) -> Fields:
        """Without `out`, the snapshots are the base of a replay, and the envs' digests go on from them."""
        batch, only_check = self._with_snapshots(), field(fields, "check", bool, False)
        seeds = _seeds(fields, len(envs), [int, type(None)], [None] * len(envs))
        rows = [row for row in read_sealed(fields, len(envs)) if row]
        if len(rows) < len(envs):
            raise ProtocolError("each of `snapshots` must be a map")
        unsealed: dict[bytes, tuple[Sealed, Saved]] = {}  # Clones all have the same.
        for row in rows:
            if row.seal not in unsealed or unsealed[row.seal][0] != row:
                unsealed[row.seal] = row, unseal(row, self._access.snapshot_keys)
        saved, self.changed = [unsealed[row.seal][1] for row in rows], True
        if only_check:
            batch.prepare(envs, saved)
            return {}
        warnings = batch.load(envs, saved, out)
        batch.reseed(envs, seeds)
        batch.progress.seed(envs, seeds)
        states = [STATE_NAMES[each] for each in batch.states(envs)]
        return {"states": states, "warnings": warnings, "sampling": [*map(batch.progress.saved, envs)]}

    def _lose(self, envs: Envs, fields: Fields, *_: Any) -> Fields:
        self._single_envs().reseed(envs, _seeds(fields, len(envs), [int]), lose=True)
        return {}

    def _sampling(self, envs: Envs, fields: Fields, *_: Any) -> Fields:
        """Set what the envs' next samples depend on, or else tell a client all that it needs to sample."""
        batch, nothing = self.batch, [None] * len(envs)
        if (given := list_field(fields, "sampling", len(envs), [dict], None)) is not None:
            for env, own in zip(envs, given, strict=True):
                batch.progress.set_sampling(env, own)
            return {"results": nothing}
        obs, active = batch.latest_observations(envs, batch.blank(len(envs))), batch.active(envs) or nothing
        idle = batch.progress.before_rollout(envs).idle
        return {
            "results": [
                batch.progress.saved(env)
                | {"idle": idle[row], "obs": [each[row] for each in obs], "active": active[row]}
                for row, env in enumerate(envs)
            ]
        }

    def _replay(self, envs: Envs, fields: Fields, *_: Any) -> Fields:
        """Run requests from the client's journal, and tell for each env whether it is as it was then."""
        batch, requests = self._single_envs(), list_field(fields, "requests", None, [bytes])
        digests = list_field(fields, "digests", len(envs), [int, type(None)], [None] * len(envs))
        starts = _starts(fields, len(envs), [dict, type(None)], [None] * len(envs))
        if not batch.rules.digests:
            raise ProtocolError("`replay` needs a batch that was opened with `journal`")
        counts, astray = self.counts[:], set[int]()
        try:
            if field(fields, "from_snapshots", bool, False):
                # An env may have first acted outside itself since its snapshot, and must not do that twice.
                with forbid_outside() as was_stopped:
                    astray.update(*map(self._play, requests))
                astray.update(env for env in envs if batch.is_outside(env, was_stopped))
            else:
                astray.update(*map(self._play, requests))
        finally:
            self.counts[:] = counts  # These steps were counted the first time.
        rows = zip(envs, digests, starts, strict=True)
        return {"results": [row[0] not in astray and batch.came_out_as(*row) for row in rows]}

    def _play(self, request: bytes) -> Envs:
        """Run one request again, and return the envs that went astray in a way that no digest would show."""
        batch, size = self._single_envs(), int.from_bytes(request[: LENGTH.size], "little")
        header = Header(request[LENGTH.size :][:size], batch.rules.first_env, batch.size)
        op, envs, (leaves, fields) = header.op, header.envs, header.read(memoryview(request), self._decoder)
        if op == "step":
            self._play_steps(envs, leaves, header.steps)
        elif op == "load" and field(fields, "base", bool, False):
            self.execute(op, envs, fields, [], None)
        elif op == "invoke":
            try:
                self.execute(op, envs, fields, [], None)
            except EnvFailures as failed:
                return [] if field(fields, "raised", bool, False) else [*failed.failures]
        elif op in ("reset", "load", "lose"):
            with contextlib.suppress(EnvFailures, Refusal):  # The digests will tell if it went well at first.
                self.execute(op, envs, fields, [], out := batch.blank(len(envs)))
                self._log_failures(out)
        else:
            raise ProtocolError("a `replay` holds only step, reset, invoke, load and lose")
        return []

    def _play_steps(self, envs: Envs, leaves: list[Any], steps: int) -> None:
        batch = self._single_envs()
        if len(leaves) != len(batch.actions.leaves):
            raise ProtocolError("the actions do not have the parts of their space")
        out = batch.blank(len(envs))
        for step in range(steps):
            # An env that has gone another way may be unable to step, and must not hold up the others.
            if not (rows := batch.ready_rows(envs)):
                return
            actions, stepping = [leaf[step] for leaf in leaves], envs
            if len(rows) < len(envs):
                actions, stepping = [take(column, rows) for column in actions], [envs[row] for row in rows]
            if len(rows) != len(out.rewards):
                out = batch.blank(len(rows))
            out.clear()
            self.execute("step", stepping, {}, actions, out)
            self._log_failures(out)

    def _log_failures(self, out: Output) -> None:
        for env, error in out.failures.items():
            logger.warning(
                "env %d raised while it was replayed", self.batch.rules.first_env + env, exc_info=error
            )


def _seeds(fields: Fields, rows: int, kinds: list[type], *default: Any, name: str = "seeds") -> list[Any]:
    seeds = list_field(fields, name, rows, kinds, *default)
    if min(filter(None, seeds), default=0) < 0:
        raise ProtocolError(f"`{name}` must not be negative")
    return seeds


def _starts(fields: Fields, rows: int, kinds: list[type], default: Any) -> list[Any]:
    starts = list_field(fields, "starts", rows, kinds, default)
    for start in filter(None, starts or ()):
        for number in map(start.get, ("seed", "earlier")):
            if number is not None and (type(number) is not int or number < 0):
                raise ProtocolError("each of `starts` must be as a reply gave it")
    return starts
