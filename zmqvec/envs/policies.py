"""Hosting a client's policy beside its envs: the operator's leave and limits, and the latest models."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from zmqvec.envs.agent_masks import agents_of
from zmqvec.envs.attributes import Access
from zmqvec.envs.batch import Batch, EnvFailures
from zmqvec.envs.output import Output
from zmqvec.errors import ProtocolError
from zmqvec.policy.actor import Actor, PolicyError
from zmqvec.policy.signature import Fit
from zmqvec.protocol.leaves import Column
from zmqvec.protocol.limits import MIB, too_large
from zmqvec.protocol.messages import Refusal, field
from zmqvec.protocol.request import KEPT_MODELS

if TYPE_CHECKING:
    from zmqvec.policy.loaded import Loaded

_LEAST_PROGRESS_SECONDS = 0.01
_NO_MEMORY = ("bad_alloc", "Available memory of", "Failed to allocate")  # In onnxruntime's messages.


class Overseer(NamedTuple):
    """How a runner's worker follows a rollout.

    Attributes:
        in_policy: One cell, with the `time.monotonic()` at which the policy began its work, or else 0.
        on_progress: Tells the client that a step has ended, so that its timeout starts again.
    """

    in_policy: Any
    on_progress: Callable[[], None]


class Rolled(NamedTuple):
    fit: Fit
    records: np.ndarray  # One for each env, as `Fit.record` has it.
    first_obs: list[Column]


class _Ready(NamedTuple):
    """A model that is loaded for some envs."""

    envs: list[int]
    agents: Sequence[Any]
    model: Loaded
    fit: Fit
    actor: Actor
    first: Output  # For the observations before a rollout.


class PolicyHost:
    """Runs one client's rollouts on its batch."""

    def __init__(self, batch: Batch, access: Access, overseer: Overseer | None) -> None:
        self._batch, self._access, self._limits = batch, access, access.policy_limits
        self._overseer = overseer or Overseer([0.0], lambda: None)
        self._models: dict[int | None, bytes] = {}  # By id, in the order of use.
        self._ready: list[_Ready] = []  # The last was used last.

    def roll(
        self,
        envs: Sequence[int],
        fields: dict[str, Any],
        steps: int,
        room: int,
        step: Callable[[int, list[Column]], Output],
    ) -> Rolled:
        """Take steps with the policy's actions. Only after EnvFailures have any been taken.

        Args:
            room: The bytes that the reply has left for the result.
            step: Runs the step with this number and these actions.
        """
        batch, (in_policy, on_progress) = self._batch, self._overseer
        data = self._take_model(fields)
        agents = agents_of(batch.metadata) if field(fields, "agents", bool, False) else ()
        if agents is None:
            raise ProtocolError("`agents` is only for games")
        interval = max(_LEAST_PROGRESS_SECONDS, field(fields, "progress", float, float("inf")))
        report_at = time.monotonic() + interval

        def timed_step(number: int, actions: list[Column]) -> Any:
            nonlocal report_at
            in_policy[0] = 0.0
            out = step(number, actions)
            if out.failures:
                raise EnvFailures(out.failures)
            in_policy[0] = now = time.monotonic()
            if now >= report_at:
                report_at = now + interval
                on_progress()
            return out.obs, out.terminations, out.truncations, batch.active(envs) if agents else None, None

        try:
            *_, fit, actor, first = self._find(data, [*envs], agents)
            if (size := len(envs) * fit.record_bytes(steps)) > room:
                raise ProtocolError(
                    f"the reply would not fit, so ask for fewer steps: {too_large(size, room)}"
                )
            in_policy[0] = 0.0
            first_obs, active = batch.latest_observations(envs, first), batch.active(envs) if agents else None
            in_policy[0] = time.monotonic()
            records = actor.run(batch.progress.before_rollout(envs), first_obs, active, steps, timed_step)
        except PolicyError as error:
            error.args = (self._with_limit(str(error)),)
            raise EnvFailures({envs[at]: error for at in error.positions}) from None
        finally:
            in_policy[0] = 0.0
        batch.progress.after_rollout(envs, records)
        return Rolled(fit, records, first_obs)

    def _take_model(self, fields: dict[str, Any]) -> bytes:
        """Return a request's model, and keep it as the one that was used last."""
        if not (self._access.private or self._limits):
            raise Refusal("not_allowed", "rollouts need `--allow-policies` on the worker")
        model_id = field(fields, "model_id", int, None)
        data = field(fields, "model", bytes, self._models.get(model_id))
        if data is None:
            raise ProtocolError("the batch does not have this model, so the request needs `model`")
        others = [each for each in self._models.items() if each[0] != model_id]
        self._models = dict([*others, (model_id, data)][-KEPT_MODELS:])
        if self._limits and len(data) > self._limits.model_bytes:
            raise Refusal(
                "not_allowed",
                f"the model has {len(data) / MIB:.3g} MiB, and the worker's `--max-policy-mb` is "
                f"{self._limits.model_bytes / MIB:.3g}",
            )
        return data

    def _find(self, data: bytes, envs: list[int], agents: Sequence[Any]) -> _Ready:
        for at, each in enumerate(self._ready):
            if each.envs == envs and each.agents == agents and each.model.become(data):
                self._ready.append(self._ready.pop(at))
                break
        else:
            del self._ready[: 1 - KEPT_MODELS]
            self._ready.append(self._load(data, envs, agents))
        return self._ready[-1]

    def _load(self, data: bytes, envs: list[int], agents: Sequence[Any]) -> _Ready:
        try:
            from zmqvec.policy import checker, loaded, model, runtime
        except ImportError as error:
            raise Refusal("unsupported", f"the worker lacks the extra `policy`: {error}") from error
        batch, mode, limits = self._batch, self._batch.rules.autoreset, self._limits
        self._overseer.in_policy[0], first = time.monotonic(), batch.blank(len(envs))
        most_bytes = limits.memory_bytes if limits else math.inf
        try:
            if limits:
                runtime.cap_memory(limits.memory_bytes)
            with _memory_limit(limits and limits.memory_bytes):
                own = loaded.Loaded(model.Model.read(data, trusted=not limits), data)
                fit = Fit(own.signature, batch.observations, batch.actions, agents)
                env_ids = [batch.rules.first_env + env for env in envs]
                actor = Actor(own, fit, env_ids, mode.resets_at_once, mode.freezes, most_bytes)
                return _Ready(envs, agents, own, fit, actor, first)
        except MemoryError:
            raise Refusal("not_allowed", self._with_limit("Failed to allocate the model")) from None
        except checker.ForbiddenModelError as error:
            raise Refusal("not_allowed", str(error)) from None
        except runtime.RuntimeFailure as error:
            message = self._with_limit(str(error))
            raise Refusal("unsupported" if message == str(error) else "not_allowed", message) from None
        except ValueError as error:
            raise ProtocolError(str(error)) from None

    def _with_limit(self, message: str) -> str:
        if self._limits and any(sign in message for sign in _NO_MEMORY):
            most = self._limits.memory_bytes / MIB
            return f"the model needs more than the worker's `--max-policy-memory-mb` of {most:g}"
        return message


@contextlib.contextmanager
def _memory_limit(most_bytes: int | None) -> Iterator[None]:
    """Let the process grow by only so much meanwhile. Other systems than Linux do not enforce this limit."""
    if not most_bytes or sys.platform != "linux":
        yield
        return
    import resource

    used = int(Path("/proc/self/statm").read_bytes().split()[5]) * resource.getpagesize()
    before = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = used + most_bytes
    resource.setrlimit(
        resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard)
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
