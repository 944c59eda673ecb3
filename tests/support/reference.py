"""Gymnasium's SyncVectorEnv as the reference, and a comparison that lets nothing pass."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.support import envs as own

MODES = {mode.name.lower(): mode for mode in AutoresetMode}
CLIFF_WALKING = "CliffWalking-v1" if "CliffWalking-v1" in gym.registry else "CliffWalking-v0"


def sync(name, count=5, env_kwargs=None, **options):
    """Return the SyncVectorEnv of an env in tests/support/envs.py, or of a Gymnasium id."""
    make = getattr(own, name, None) or partial(gym.make, name)
    each = env_kwargs if isinstance(env_kwargs, list) else [env_kwargs or {}] * count
    return SyncVectorEnv([partial(make, **kwargs) for kwargs in each], **options)


def assert_same(got, expected, where="value"):
    """Types, dtypes, shapes and bits must all agree."""
    assert type(got) is type(expected), f"{where}: got {got!r}, expected {expected!r}"
    if isinstance(expected, dict):
        assert got.keys() == expected.keys(), where
        for key in expected:
            assert_same(got[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), where
        for index, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(expected, np.ndarray | np.generic | float):
        got, expected = np.asarray(got), np.asarray(expected)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), where
        if expected.dtype == object:
            assert_same(list(got.flat), list(expected.flat), where)
        elif got.tobytes() != expected.tobytes():
            raise AssertionError(f"{where}: got {got!r}, expected {expected!r}")
    else:
        assert got == expected, where


def assert_same_rollout(envs, reference, steps, seed=7, custom_space=False):
    """Step both with the same random actions, and return how many episodes ended."""
    for name in ("single_observation_space", "observation_space", "single_action_space", "action_space"):
        if not (custom_space and "observation" in name):  # A worker can only name such a space.
            assert getattr(envs, name) == getattr(reference, name), name
    assert envs.metadata == reference.metadata
    reference.action_space.seed(seed)
    assert_same(envs.reset(seed=seed), reference.reset(seed=seed), "reset")
    episodes = 0
    for step in range(steps):
        actions = reference.action_space.sample()
        expected = reference.step(copy.deepcopy(actions))
        assert_same(envs.step(actions), expected, f"step {step}")
        done = expected[2] | expected[3]
        episodes += done.sum()
        if done.any() and reference.metadata["autoreset_mode"] == AutoresetMode.DISABLED:
            got = envs.reset(options={"reset_mask": done})
            assert_same(got, reference.reset(options={"reset_mask": done}), f"reset after step {step}")
    return episodes
