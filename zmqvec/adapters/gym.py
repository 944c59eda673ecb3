"""Envs with the old Gym API, as Gymnasium envs. The `gym` package is never imported."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from zmqvec.envs.factories import takes
from zmqvec.envs.games import is_pettingzoo
from zmqvec.envs.snapshots.seeding import seed_generators
from zmqvec.envs.writer import one_flag

_TRUNCATED = "TimeLimit.truncated"
_SEED_LIMIT = 1 << 32  # Of `numpy.random.RandomState`, which old envs use.


def from_gym(
    env: Any, observation_space: Any = None, action_space: Any = None, *, render_mode: str | None = None
) -> gymnasium.Env:
    """Return a Gymnasium env for one whose `reset()` gives an observation and whose `step` gives four values.

    Args:
        env: Needs `reset` and `step`. Its `seed`, `render` and `close` are used if it has them, and its other
            public attributes can be read, set and called through the result.
        observation_space: Of Gymnasium or of old Gym. By default the env's own.
        action_space: Likewise.
        render_mode: What `render(mode)` is given. By default "rgb_array", if the env can render that.
    """
    if not all(callable(getattr(env, name, None)) for name in ("reset", "step")) or isinstance(env, type):
        raise TypeError(f"from_gym needs an env, an object with `reset` and `step`; got {env!r}")
    if is_pettingzoo(env):
        raise TypeError(f"{env} is a PettingZoo env; use zmqvec.from_pettingzoo in place of from_gym")
    return _OldGymEnv(
        env,
        _space_of(env, "observation_space", observation_space),
        _space_of(env, "action_space", action_space),
        render_mode,
    )


class _OldGymEnv(gymnasium.Env):
    _snapshot_alias = "zmqvec:from_gym"  # Saved snapshots hold this, and the names of the attributes.

    def __init__(
        self, env: Any, observation_space: spaces.Space, action_space: spaces.Space, render_mode: str | None
    ) -> None:
        self.gym_env = env
        self.observation_space, self.action_space = observation_space, action_space
        self.metadata = _metadata(env)
        modes = self.metadata["render_modes"]
        if render_mode is not None and render_mode not in modes:
            raise ValueError(f"the env cannot render {render_mode!r}; its modes are {modes}")
        default = getattr(env, "render_mode", None) or ("rgb_array" if "rgb_array" in modes else None)
        self.render_mode = render_mode or default

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        env = self.gym_env
        arguments = dict(options or {})
        if options and takes(env.reset, "options"):
            arguments = {"options": options}
        if seed is not None:
            if seed >= _SEED_LIMIT:
                seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
            if self._takes_no_seed():
                seed_generators(env, seed)
            elif not _has_own_seed_method(env):
                arguments["seed"] = seed
            if callable(getattr(env, "seed", None)):
                env.seed(seed)
        return env.reset(**arguments), {}

    def _takes_no_seed(self) -> bool:
        """Tell whether the env's generators must be seeded for it. A batch then seeds those in variables."""
        return not (_has_own_seed_method(self.gym_env) or takes(self.gym_env.reset, "seed"))

    def step(self, action: Any) -> tuple[Any, Any, Any, bool, dict]:
        result = self.gym_env.step(action)
        if len(result) != 4:
            raise TypeError(
                f"from_gym expects `step` to return (obs, reward, done, info), but it returned {len(result)} "
                "values. An env with Gymnasium's API needs no from_gym"
            )
        obs, reward, done, info = result
        info = dict(info or {})
        try:
            done = one_flag("done", done)
        except TypeError:  # A wrapper may still make one flag of it. If none does, a vector env refuses it.
            return obs, reward, done, False, info
        truncated = bool(info.pop(_TRUNCATED, False) and done)
        return obs, reward, done and not truncated, truncated, info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        render = self.gym_env.render
        return render(mode=self.render_mode) if takes(render, "mode") else render()

    def close(self) -> None:
        if callable(close := getattr(self.gym_env, "close", None)):
            close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "gym_env":  # Copying and unpickling ask before there is an env.
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.gym_env, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Set an attribute where it lives: old Gym's wrappers pass reads inwards, but not writes."""
        if name in vars(self):
            setattr(self, name, value)
            return True
        if not (force or hasattr(self.gym_env, name)):
            return False
        owner = self.gym_env
        while not _owns(owner, name) and hasattr(inner := getattr(owner, "env", None), name):
            owner = inner
        setattr(owner, name, value)
        return True

    def __str__(self) -> str:
        return f"<from_gym {self.gym_env}>"


def _has_own_seed_method(env: Any) -> bool:
    """Tell whether the innermost env has a `seed` that does something, unlike old Gym's default."""
    method = getattr(getattr(env, "unwrapped", env), "seed", None)
    if getattr(method, "__module__", None) == "gym.core":
        return False
    code = getattr(method, "__code__", None)
    return callable(method) and (code is None or bool(code.co_names or code.co_freevars))


def _owns(env: Any, name: str) -> bool:
    return name in getattr(env, "__dict__", ()) or hasattr(type(env), name)


def _metadata(env: Any) -> dict[str, Any]:
    metadata = dict(getattr(env, "metadata", None) or {})
    modes = metadata.pop("render.modes", None) or metadata.get("render_modes")
    if not modes and callable(getattr(env, "render", None)):
        modes = ["rgb_array", "ansi", "human"]  # It does not say, so it is left to `render` to refuse.
    metadata["render_modes"] = list(modes or ())
    if "video.frames_per_second" in metadata:
        metadata.setdefault("render_fps", metadata.pop("video.frames_per_second"))
    return metadata


def _space_of(env: Any, name: str, given: Any) -> spaces.Space:
    space = getattr(env, name, None) if given is None else given
    if space is None:
        raise ValueError(f"{type(env).__name__} has no `{name}`; pass one, as in from_gym(env, {name}=...)")
    return _convert(space, name)


def _convert(space: Any, name: str) -> spaces.Space:
    """Return Gymnasium's twin of a space, which is recognised by the name of its class or of a base."""
    if isinstance(space, spaces.Space):
        return space
    kinds = {cls.__name__ for cls in type(space).__mro__}
    if "Box" in kinds:
        low, high = np.asarray(space.low), np.asarray(space.high)
        dtype: Any = np.dtype(getattr(space, "dtype", None) or np.float32)
        shape = getattr(space, "shape", None) or low.shape
        return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), dtype=dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(int(space.n), start=int(getattr(space, "start", 0)))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, dtype=getattr(space, "dtype", None) or np.int64)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Tuple" in kinds:
        return spaces.Tuple([_convert(part, name) for part in space.spaces])
    if "Dict" in kinds:
        return spaces.Dict([(key, _convert(part, name)) for key, part in space.spaces.items()])
    raise TypeError(
        f"from_gym cannot convert the {type(space).__name__} in `{name}`; "
        f"pass a Gymnasium space, as in from_gym(env, {name}=...)"
    )
