"""From a registered id or a factory to one vector env of a batch's size."""

from __future__ import annotations

import inspect
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from zmqvec.envs.factories import Target, latest_id, takes
from zmqvec.protocol.messages import Refusal


def is_vector_env(env: Any) -> bool:
    return isinstance(env, gym.vector.VectorEnv)


def new_seed() -> int:
    """Return a random seed that still fits an int32 with an env's number added."""
    return secrets.randbits(30)


class VectorFactory:
    """Builds a batch's vector env from a resolved target, as often as asked."""

    def __init__(self, target: Target, kwargs: dict[str, Any], size: int) -> None:
        self.size = size
        self.kwargs = dict(kwargs)
        if self.kwargs.get("render_mode") is None:
            self.kwargs.pop("render_mode", None)
        if isinstance(target, str):
            self._signed = _entry_point(target)
            self._make = partial(gym.make_vec, target, vectorization_mode="vector_entry_point")
        else:
            self._signed, self._make = target, partial(target)
        self.wants_seed = not isinstance(target, str) and takes(target, "seed")
        # The user's own `seed` argument, which is the same for every batch.
        self.fixed_seed = ((target.keywords if isinstance(target, partial) else {}) | self.kwargs).get("seed")

    def accepts(self, argument: str) -> bool:
        """Tell whether the factory has that parameter, or `**kwargs`."""
        try:
            parameters = inspect.signature(self._signed).parameters
        except (TypeError, ValueError):
            return False
        return argument in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def build(self, **extra: Any) -> Any:
        """Call the factory. Its result is for `check` to judge."""
        for name in ("render_mode", "max_episode_steps"):
            if name in self.kwargs and not self.accepts(name):
                maker = getattr(self._signed, "__name__", "the factory")
                raise Refusal(
                    "unsupported", f"a native batch needs {maker} to take `{name}`, and it does not"
                )
        given: dict[str, Any] = {"num_envs": self.size} if self.accepts("num_envs") else {}
        if self.wants_seed and self.fixed_seed is None:
            given["seed"] = new_seed()  # With its default, all batches would play the same episodes.
        return self._make(**(given | self.kwargs | extra))

    def check(self, env: Any) -> Any:
        """Return `env` if it is a vector env of the right size; close it and refuse if not."""
        if not is_vector_env(env):
            problem = (
                f"the factory returned a {type(env).__name__}, but `native` needs a "
                "gymnasium.vector.VectorEnv; leave out `native` (`--native`), or change the factory"
            )
        elif env.num_envs != self.size:
            problem = (
                f"the factory returned a vector env of {env.num_envs} envs for a batch of {self.size}. "
                "Give it a `num_envs` parameter and pass that on, or choose `num_envs` and `processes` to fit"
            )
        else:
            return env
        if callable(close := getattr(env, "close", None)):
            close()
        raise Refusal("unsupported", problem)


def _entry_point(env_id: str) -> Callable[..., Any]:
    env_id = latest_id(env_id)
    entry = gym.spec(env_id).vector_entry_point
    if entry is None:
        raise Refusal("unsupported", f"{env_id} has no vector entry point; leave out `native` (`--native`)")
    return load_env_creator(entry) if isinstance(entry, str) else entry
