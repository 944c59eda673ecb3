"""A vector env that takes and returns PyTorch tensors."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from zmqvec import Policy, Rollout, Snapshot
from zmqvec.policy.signature import leaf_name
from zmqvec.protocol.leaves import FlatSpace
from zmqvec.protocol.steps import LazyList

# These carry no observation and no action, so they may go past the wrappers below this one.
_FORWARDED = frozenset(
    {"call", "call_async", "call_wait", "call_each", "get_attr", "set_attr", "render_tiled", "stats"}
)
_ARRAYS_OF_ROLLOUT = (
    "actions",
    "rewards",
    "terminations",
    "truncations",
    "outputs",
    "valid",
    "state",
    "next_state",
)


class TorchVectorEnv(VectorWrapper):
    """Wraps a vector env so that observations, rewards and flags are tensors on `device`.

    Tensors keep their dtype and, on the CPU, share memory with the arrays that `envs` returned. Parts of an
    observation that are not arrays, such as Text, stay as they are. So do infos, except for `final_obs`,
    which is converted like any observation. Actions may be on any device and may carry gradients.

    Args:
        envs: Any Gymnasium vector env. Put NumPy wrappers, such as NormalizeObservation, inside this one.
        device: Where the results go.
        scale_images: Turn each uint8 Box of two or more dimensions into float32 in [0, 1], after it has
            reached `device`. The observation spaces say so; the order of the axes does not change.
    """

    def __init__(
        self, envs: VectorEnv, device: torch.device | str = "cpu", scale_images: bool = False
    ) -> None:
        super().__init__(envs)
        self.device = torch.device(device)
        torch.empty(0, device=self.device)  # A missing device fails here, not after the envs have stepped.
        self._layout = FlatSpace(envs.single_observation_space)
        parts = [leaf.pick(envs.single_observation_space) for leaf in self._layout.leaves]
        self._scaled = [scale_images and _is_image(part) for part in parts]
        scaled = itertools.compress(self._layout.leaves, self._scaled)
        self._scaled_names = frozenset(leaf_name("obs", leaf.path) for leaf in scaled)  # For `from_torch`.
        if any(self._scaled):
            self.single_observation_space = _scaled_space(envs.single_observation_space)
            self.observation_space = batch_space(self.single_observation_space, envs.num_envs)

    def reset(self, **kwargs: Any) -> tuple[Any, Any]:
        return self._results(*self.env.reset(**_plain(kwargs)))

    def step(self, actions: Any, **kwargs: Any) -> tuple[Any, Any, Any, Any, Any]:
        return self._results(*self.env.step(_arrays(actions), **_plain(kwargs)))

    def reset_async(self, seed: Any = None, options: Any = None, **kwargs: Any) -> None:
        self._inner("reset_async")(_integers(seed), _arrays(options), **_plain(kwargs))

    def reset_wait(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return self._results(*self._inner("reset_wait")(*args, **kwargs))

    def step_async(self, actions: Any, **kwargs: Any) -> None:
        self._inner("step_async")(_arrays(actions), **_plain(kwargs))

    def step_wait(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any, Any, Any]:
        return self._results(*self._inner("step_wait")(*args, **kwargs))

    def step_many(self, actions: Any, **kwargs: Any) -> tuple[Any, Any, Any, Any, Any]:
        return self._results(*self._inner("step_many")(_arrays(actions), **_plain(kwargs)))

    def rollout(self, policy: Policy, steps: int, **kwargs: Any) -> Rollout:
        """`episodes` stays a NumPy array. A policy from `from_torch(module, self)` scales its images too."""
        return self._rollout(self._inner("rollout")(self._checked(policy), steps, **_plain(kwargs)))

    def rollouts(
        self, policy: Policy, steps: int, count: int | None = None, **kwargs: Any
    ) -> Iterator[Rollout]:
        inner = self._inner("rollouts")(self._checked(policy), steps, count, **_plain(kwargs))

        def converted() -> Iterator[Rollout]:
            with contextlib.closing(inner):
                yield from map(self._rollout, inner)

        return converted()

    def _checked(self, policy: Policy) -> Policy:
        export = getattr(policy, "_export", None)
        if export and export.scaled != self._scaled_names:
            raise ValueError(
                "this policy was made for envs that scale images otherwise than these do. Give this "
                "TorchVectorEnv to Policy.from_torch"
            )
        return policy

    def _rollout(self, rollout: Rollout) -> Rollout:
        arrays = {name: self._tensors(getattr(rollout, name)) for name in _ARRAYS_OF_ROLLOUT}
        infos = LazyList(len(rollout.infos), lambda step: self._infos(rollout.infos[step]))
        return replace(rollout, obs=self._observation(rollout.obs), infos=infos, **arrays)

    def _tensors(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._tensors(item) for key, item in value.items()}
        return tuple(map(self._tensors, value)) if isinstance(value, tuple) else self._tensor(value)

    def send(self, actions: Any, env_ids: Any = None) -> None:
        self._inner("send")(_arrays(actions), _integers(env_ids))

    def send_reset(self, env_ids: Any = None, seed: Any = None, options: Any = None) -> None:
        self._inner("send_reset")(_integers(env_ids), _integers(seed), _arrays(options))

    def recv(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any, Any, Any, Any]:
        """The env ids stay a NumPy array, which indexes tensors on any device and goes back to `send`."""
        *results, env_ids = self._inner("recv")(*args, **kwargs)
        return (*self._results(*results), env_ids)

    def snapshot(self, env_ids: Any = None) -> Snapshot:
        """Return the envs' state, which holds nothing of any vector wrapper."""
        return self.unwrapped.snapshot(_integers(env_ids))  # type: ignore[attr-defined]

    def restore(self, snapshot: Snapshot, env_ids: Any = None, **kwargs: Any) -> tuple[Any, Any]:
        return self._results(*self._inner("restore")(snapshot, _integers(env_ids), **kwargs))

    def clone(self, source: Any, env_ids: Any, seed: Any = None) -> tuple[Any, Any]:
        return self._results(*self._inner("clone")(_integers(source), _integers(env_ids), _integers(seed)))

    def render(self, **kwargs: Any) -> Any:
        return self.env.render(**_plain(kwargs))

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED:
            return getattr(self.unwrapped, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __enter__(self) -> TorchVectorEnv:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _inner(self, method: str) -> Any:
        """Return a stepping method of the env right below. Going further down would skip a wrapper's work."""
        if not hasattr(self.env, method):
            raise TypeError(
                f"{type(self.env).__name__} has no `{method}`. Use `reset` and `step`, or put TorchVectorEnv "
                "directly around the result of zmqvec.make_vec or zmqvec.connect"
            )
        return getattr(self.env, method)

    def _results(self, obs: Any, *rest: Any) -> Any:
        *columns, infos = rest
        return (self._observation(obs), *map(self._tensor, columns), self._infos(infos))

    def _observation(self, obs: Any) -> Any:
        parts = []
        for leaf, scaled in zip(self._layout.leaves, self._scaled, strict=True):
            part = leaf.pick(obs)
            if leaf.dtype is not None:
                part = self._tensor(np.asarray(part, leaf.dtype))
            parts.append(part.to(torch.float32).div_(255) if scaled else part)
        return self._layout.nest(parts)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        if not array.flags.writeable or min(array.strides, default=0) < 0:
            array = array.copy()  # PyTorch can share neither.
        return torch.from_numpy(array).to(self.device)

    def _infos(self, infos: Any) -> Any:
        if isinstance(infos, list | tuple):
            return [self._infos(info) for info in infos]
        if "final_obs" not in infos:
            return infos
        if "_final_obs" not in infos:  # One env's own dict.
            return {**infos, "final_obs": self._observation(infos["final_obs"])}
        final = infos["final_obs"].copy()
        for row in np.flatnonzero(infos["_final_obs"]):
            final[row] = self._observation(final[row])
        return {**infos, "final_obs": final}


def _is_image(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) >= 2


def _scaled_space(space: Any) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _scaled_space(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_scaled_space, space))
    if _is_image(space):
        return spaces.Box(space.low / np.float32(255), space.high / np.float32(255), dtype=np.float32)
    return space


def _arrays(value: Any) -> Any:
    """Return `value` with a NumPy array in place of each tensor, however it is nested."""
    if isinstance(value, torch.Tensor):
        # NumPy has no bfloat16, which is what a policy under autocast gives.
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, Mapping):
        return {key: _arrays(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_arrays, value))
    return value


def _integers(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor) else value


def _plain(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return keyword arguments without tensors: `seed` and `env_ids` as integers, `options` as arrays."""
    return {name: (_arrays if name == "options" else _integers)(value) for name, value in kwargs.items()}
