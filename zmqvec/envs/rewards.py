"""The shape of a batch's rewards, which are numbers or arrays of one shape."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

_STEPS_THAT_KEEP_REWARDS = (gym.Wrapper.step, gym.ObservationWrapper.step, gym.ActionWrapper.step)


class RewardShape:
    """The first real reward decides, since a wrapper may turn a declared vector into a number.

    Attributes:
        shape: None until a real reward has been seen.
        space: The env's `reward_space`, if it has one.
        declared: That space's shape.
    """

    def __init__(self, env: Any) -> None:
        self.space = _declared(env)
        self.declared = None if self.space is None else tuple(self.space.shape)
        self.begin(arrays_allowed=False)

    def begin(self, *, arrays_allowed: bool) -> None:
        """Serve a client, which may be one that takes only numbers."""
        self.shape: tuple[int, ...] | None = None
        self._arrays_allowed = arrays_allowed

    @property
    def expected(self) -> tuple[int, ...]:
        if self.shape is None and self._arrays_allowed:
            return self.declared or ()
        return self.shape or ()

    def check(self, reward: Any) -> np.ndarray:
        """Return one env's reward as float64. Raises ValueError or TypeError unless it has the shape."""
        array = np.array(reward, np.float64)
        if array.size == 1 and array.shape != self.declared:
            array = array.reshape(())
        if array.shape and not self._arrays_allowed:
            raise ValueError(
                f"the rewards are arrays of shape {array.shape}, which this client cannot take. Use a newer "
                "zmqvec or the feature `vector_rewards`, or wrap the env so that its reward is one number"
            )
        if self.shape is None:
            self.shape = array.shape
        if array.shape != self.shape:
            raise ValueError(f"a reward has shape {array.shape}, but the first one had {self.shape}")
        return array


def _declared(env: Any) -> gym.spaces.Box | None:
    """Look for `reward_space`, but only through wrappers that are known to leave rewards alone."""
    while (space := getattr(env, "reward_space", None)) is None:
        cls = type(env)
        built_in = cls.__module__.startswith("gymnasium.wrappers") and "Reward" not in cls.__name__
        if not (isinstance(env, gym.Wrapper) and (built_in or cls.step in _STEPS_THAT_KEEP_REWARDS)):
            return None
        env = env.env
    return space if isinstance(space, gym.spaces.Box) else None
