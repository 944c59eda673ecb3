"""The loop over a batch's envs, in Python. `_compiled_loop.c` is its twin, and must do exactly the same.

The loop stores only values that need no conversion and no judgement. It hands everything else to `hooks` at
once, before the next env steps, since envs may share a buffer or a dict.

The compiled loop leaves its unusual cases to this module, and looks up by name what it needs for them:
`PLAIN_TYPES`, `REWARD_TYPES`, `store_info`, `store_value`, `unpack_job`, `unpack_reset` and `unpack_step`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from numpy import float64, ndarray  # Quicker to reach than through `np`.

from zmqvec.envs.autoreset import DONE, RUNNING
from zmqvec.envs.copies import PLAIN_TYPES
from zmqvec.envs.places import Place, Places

_FLOAT64 = np.dtype(float64)
_PYTHON_NUMBERS = {bool: np.dtype(bool), int: np.dtype(np.int64), float: _FLOAT64}
REWARD_TYPES = frozenset({float, int, float64, np.float32, np.int64, np.int32})


class Hooks(Protocol):
    """What the loop leaves to its caller. `row` is a place in the results, and `env` an env's number."""

    def step_idle(self, row: int, env: int) -> None: ...

    def write_obs(self, row: int, obs: Any) -> None: ...

    def write_reward(self, row: int, reward: Any) -> None: ...

    def write_info(self, row: int, info: Any) -> None: ...

    def end_episode(self, row: int, env: int, terminated: Any, truncated: Any, info: Any) -> None: ...

    def fail(self, env: int, error: Exception) -> None: ...


def step_envs(
    envs: list[Any],
    idle: list[int],
    last_obs: list[Any],
    places: Places,
    hooks: Hooks,
    jobs: Iterable[tuple[int, int, Any]],
) -> None:
    """Step the env of each job: a row, an env's number and its action.

    Args:
        idle: Each env's state. `hooks` must answer for one that is not RUNNING, unless the loop resets it.
        last_obs: Gets each env's observation as the env returned it.
    """
    obs_places, rewards, schemas, _, _, flags = places
    for row, env, action in jobs:
        try:
            if idle[env]:
                if flags is None or idle[env] != DONE:
                    hooks.step_idle(row, env)
                    continue
                obs, info = envs[env].reset(seed=None, options=None)
                last_obs[env], idle[env] = obs, RUNNING
                if not store_obs(obs_places, row, obs):
                    hooks.write_obs(row, obs)
                if schemas is not None and info and not store_info(places, row, info):
                    hooks.write_info(row, info)
                continue
            obs, reward, terminated, truncated, info = envs[env].step(action)
            last_obs[env] = obs
            if not store_obs(obs_places, row, obs):
                hooks.write_obs(row, obs)
            if rewards and type(reward) in REWARD_TYPES:
                rewards.column[row] = reward
            else:
                hooks.write_reward(row, reward)
            try:
                ended = bool(terminated or truncated)
            except Exception:  # Such as an array of several, which the hook names in its error.
                ended = True
            if ended and flags is not None and type(terminated) is bool and type(truncated) is bool:
                flags[0][row], flags[1][row], idle[env], ended = terminated, truncated, DONE, False
            if ended:
                hooks.end_episode(row, env, terminated, truncated, info)
            elif schemas is not None and info and not store_info(places, row, info):
                hooks.write_info(row, info)
        except Exception as error:
            hooks.fail(env, error)


def store_obs(places: tuple[Place, ...], row: int, obs: Any) -> bool:
    """Store an observation if each leaf has just its column's dtype and shape, and tell whether it did."""
    for place in places:
        value = obs
        for key in place.key:
            value = value[key]
        if type(value) is ndarray and value.dtype is place.dtype and value.shape == place.shape:
            place.column[row] = value  # The usual case, without the cost of a call.
        elif not store_value(place, row, value):
            return False
    return True


def store_info(places: Places, row: int, info: Any) -> bool:
    """Store an info if a schema has its keys, in order, and its values' types, or else if it is plain.

    Tell whether it did.
    """
    if type(info) is not dict or places.schemas is None:
        return False
    number = 0  # Counting by hand is quicker than `enumerate` and `zip`, and this runs for each env.
    for schema in places.schemas:
        number += 1
        if len(schema) != len(info):
            continue
        entry = 0
        for key, value in info.items():
            place, kind = schema[entry], type(value)
            entry += 1  # noqa: SIM113
            if kind is not place.kind or key != place.key:
                break
            if (kind is float or kind is float64) and place.dtype is _FLOAT64 and not place.shape:
                place.column[row] = value
            elif not store_value(place, row, value):
                break
        else:
            places.schema_numbers[row] = number
            return True
    if is_plain := PLAIN_TYPES.issuperset(map(type, info.values())):
        places.odd_infos[row] = info.copy()
    return is_plain


def store_value(place: Place, row: int, value: Any) -> bool:
    """Store a value if it has just the dtype and shape of a row, and tell whether it did."""
    kind, dtype = type(value), place.dtype
    if dtype is None:
        if kind is not str:
            return False
    elif kind is ndarray:
        if value.dtype != dtype or value.shape != place.shape:
            return False
    elif place.shape or not (
        kind is dtype.type or (kind in _PYTHON_NUMBERS and _PYTHON_NUMBERS[kind] == dtype)
    ):
        return False
    try:
        place.column[row] = value
    except OverflowError:  # A Python integer of over 64 bits.
        return False
    return True


def add_rewards(
    returns: list[float], envs: Iterable[int], rewards: Any, terminations: Any, truncations: Any
) -> dict[int, float]:
    """Add each row's reward to its env's return. Give back those of the envs with a flag, and make them 0."""
    ended = {}
    rows = zip(envs, rewards.tolist(), terminations.tolist(), truncations.tolist(), strict=True)
    for env, reward, terminated, truncated in rows:
        returns[env] += reward
        if terminated or truncated:
            ended[env], returns[env] = returns[env], 0.0
    return ended


def unpack_job(job: Any) -> tuple[Any, Any, Any]:
    """Return a job as a tuple, or raise what `step_envs` would, in this version of Python's words."""
    row, env, action = job
    return row, env, action


def unpack_reset(reset: Any) -> tuple[Any, Any]:
    """Return what an env's `reset` gave as a tuple, or raise what `step_envs` would."""
    obs, info = reset
    return obs, info


def unpack_step(step: Any) -> tuple[Any, Any, Any, Any, Any]:
    """Return what an env's `step` gave as a tuple, or raise what `step_envs` would."""
    obs, reward, terminated, truncated, info = step
    return obs, reward, terminated, truncated, info
