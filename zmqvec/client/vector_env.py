"""ZmqVectorEnv: the public face of the client."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from zmqvec.client.calls import Calls, EnvIds, ResetOptions, Step
from zmqvec.client.options import Seed
from zmqvec.client.scheduler import Scheduler
from zmqvec.client.tiles import tile

_MODES = {"next_step": AutoresetMode.NEXT_STEP, "same_step": AutoresetMode.SAME_STEP}


class ZmqVectorEnv(VectorEnv):
    """Many batches of envs, on one or more workers, as one Gymnasium vector env.

    `make_vec` and `connect` build it; its constructor is private. What it returns is writable and never
    changes afterwards. Wherever `env_ids` is given, the call acts on those envs alone, and its arguments and
    results follow their order. One thread at a time may use it.
    """

    def __init__(self, scheduler: Scheduler, first_seeds: Sequence[int | None] = (), /, **_: Any) -> None:
        if not isinstance(scheduler, Scheduler):
            self.closed = True
            raise TypeError("a ZmqVectorEnv comes from zmqvec.make_vec(env_fns) or zmqvec.connect(workers)")
        self._scheduler, spec = scheduler, scheduler.spec
        self._calls = Calls(scheduler, first_seeds)
        self.num_envs = scheduler.lanes[-1].env_ids.stop
        spaces = spec.vector_spaces()
        self.single_observation_space, self.observation_space, self.single_action_space, self.action_space = (
            spaces
        )
        self.autoreset_mode = _MODES.get(spec.options.autoreset_mode, AutoresetMode.DISABLED)
        self.metadata = {**spec.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = spec.render_mode
        weakref.finalize(self, scheduler.close)

    def __enter__(self) -> ZmqVectorEnv:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reset(
        self, *, seed: Seed = None, options: ResetOptions = None, env_ids: EnvIds = None
    ) -> tuple[Any, Any]:
        """Reset the envs, and replace any batch among them that has failed.

        Args:
            seed: An integer gives env `i` of the whole vector `seed + i`. A list gives one each. A
                `numpy.random.SeedSequence` gives streams that overlap with no other run's.
            options: A dict for every env, which may hold Gymnasium's `reset_mask`; or a list, one each.
        """
        obs, *_, infos = self._calls.finish(
            "reset", None, self._calls.submit_reset, "reset", seed, options, env_ids
        )
        return obs, infos

    def reset_async(self, seed: Seed = None, options: ResetOptions = None, *, env_ids: EnvIds = None) -> None:
        with self._scheduler.interrupts:
            self._calls.pending = self._calls.submit_reset("reset_async", seed, options, env_ids)

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Any]:
        obs, *_, infos = self._calls.finish("reset", timeout)
        return obs, infos

    def step(self, actions: Any, *, env_ids: EnvIds = None) -> Step:
        """Step the envs. After WorkerTimeoutError or Ctrl-C, `step_wait` resumes this same step."""
        return self._calls.step(actions, env_ids)

    def step_async(self, actions: Any, *, env_ids: EnvIds = None) -> None:
        with self._scheduler.interrupts:
            self._calls.pending = self._calls.submit_step("step_async", actions, env_ids)

    def step_wait(self, timeout: float | None = None) -> Step:
        return self._calls.finish("step", timeout)

    def step_many(self, actions: Any, *, env_ids: EnvIds = None) -> Step:
        """Take T steps in one round trip, with actions of shape `[T, num_envs, ...]`.

        Observations, rewards and flags have a leading axis of T, and infos are a list of T.
        """
        return self._calls.finish("step", None, self._calls.submit_many, actions, env_ids)

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Start a step of these envs, whose results come from `recv`."""
        with self._scheduler.interrupts:
            self._calls.submit_step("send", actions, env_ids, for_recv=True)

    def send_reset(self, env_ids: EnvIds = None, seed: Seed = None, options: ResetOptions = None) -> None:
        """Start a reset of these envs. `recv` returns it with reward 0 and no flags."""
        with self._scheduler.interrupts:
            self._calls.submit_reset("send_reset", seed, options, env_ids, for_recv=True)

    def recv(
        self, min_envs: int = 1, timeout: float | None = None
    ) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any, np.ndarray]:
        """Return `(obs, rewards, terminations, truncations, infos, env_ids)` for the batches that are ready.

        It waits for `min_envs` envs, or all that were sent if those are fewer. At `timeout` it returns what
        is ready, perhaps nothing. If it raises for one batch, the others' results wait for the next call.
        """
        return self._calls.recv(min_envs, timeout)

    def render(self, *, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Return each env's frame."""
        return self._calls.ask("render", "render", env_ids, {})

    def render_tiled(self, *, env_ids: EnvIds = None) -> np.ndarray:
        """Return the envs' frames as one picture, in a grid that is nearly square."""
        if self.render_mode != "rgb_array":
            raise ValueError(f"a tiled picture needs render_mode='rgb_array', got {self.render_mode!r}")
        return tile(self.render(env_ids=env_ids))

    def call(self, name: str, /, *args: Any, env_ids: EnvIds = None, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each env, looking through wrappers. An attribute that is no method is returned."""
        return self._invoke("call", name, env_ids=env_ids, args=args, kwargs=kwargs)

    def call_each(self, name: str, args: Sequence[Any], *, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Call a method with each env's own item of `args`: a tuple of arguments, or a single one."""
        each = [list(own) if isinstance(own, tuple) else [own] for own in args]
        return self._calls.ask(
            "invoke", "call_each", env_ids, self._calls.invocation("call", name), {"each": each}
        )

    def call_async(self, name: str, /, *args: Any, env_ids: EnvIds = None, **kwargs: Any) -> None:
        with self._scheduler.interrupts:
            self._calls.check_free("call_async")
            shared = self._calls.invocation("call", name) | {"args": list(args), "kwargs": kwargs}
            self._calls.pending = self._calls.submit_question("invoke", "call", env_ids, shared, {})

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return self._calls.finish("call", timeout)

    def get_attr(self, name: str, *, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Return an attribute of each env. As in Gymnasium, a method is called."""
        return self.call(name, env_ids=env_ids)

    def set_attr(self, name: str, values: Any, *, env_ids: EnvIds = None) -> None:
        """Set an attribute, looking through wrappers. A list or tuple gives each env its own value."""
        count = len(self._calls.selector.select(env_ids).env_ids)
        if not isinstance(values, list | tuple):
            values = [values] * count
        elif len(values) != count:
            raise ValueError(
                "Values must be a list or tuple with length equal to the number of environments. "
                f"Got `{len(values)}` values for {count} environments."
            )
        self._invoke("set", name, env_ids=env_ids, values=values)

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """Copies of the envs' generators."""
        return self.get_attr("np_random")

    def stats(self) -> list[dict[str, Any]]:
        """Return one dict per batch; docs/api.md lists the keys."""
        return [
            {
                "worker": lane.worker,
                "env_ids": list(lane.env_ids),
                "path": self._scheduler.port.path(lane),
                "pid": lane.pid,
                "restarts": lane.tally.restarts,
                "replayed": lane.tally.replayed,
                "truncated": lane.tally.truncated,
                "steps": lane.tally.steps,
                "env_seconds": lane.tally.env_seconds,
                "other_seconds": max(lane.tally.total_seconds - lane.tally.env_seconds, 0.0),
            }
            for lane in self._scheduler.lanes
        ]

    def close_extras(self, timeout: float | None = None, terminate: bool = False, **_: Any) -> None:
        """Close the envs, or with `terminate` kill them. In a forked child this does nothing."""
        pending, self._calls.pending = self._calls.pending, None
        self._scheduler.close(timeout, terminate=terminate)
        if pending and not self._calls.interrupted and os.getpid() == self._scheduler.pid:
            message = f"Calling `close` while waiting for a pending call to `{pending.name}` to complete."
            warnings.warn(message, stacklevel=3)

    def _invoke(
        self,
        kind: str,
        name: str | None = None,
        *,
        env_ids: EnvIds = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        values: Sequence[Any] = (),
    ) -> tuple[Any, ...]:
        """The protocol's plain `invoke`, on which Gymnasium's and Stable-Baselines3's habits are built."""
        shared = self._calls.invocation(kind, name)
        if kind == "set":
            return self._calls.ask("set", "set_attr", env_ids, shared, {"values": list(values)})
        return self._calls.ask(
            "invoke", "call", env_ids, shared | {"args": list(args), "kwargs": dict(kwargs or {})}
        )
