"""From the name of an env, or a callable, to an env."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id

from zmqvec.envs.games import from_pettingzoo, is_pettingzoo
from zmqvec.envs.shortcuts import wrappers
from zmqvec.protocol.pickles import is_large

Target = str | Callable[..., Any]


def check_name(name: str) -> None:
    """Raise ValueError if `name` cannot name an env. No env code is imported."""
    if name in gym.registry:
        return
    source, colon, _ = name.rpartition(":")
    if not colon:
        if any(spec.name == name for spec in gym.registry.values()):
            return  # Gymnasium takes the latest version.
        close = difflib.get_close_matches(name, gym.registry, 1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise ValueError(
            f"no env is registered as {name!r}. {hint}For a package's env, name the package too, as in "
            "ale_py:ALE/Pong-v5; for your own, write module:callable or file.py:callable"
        )
    if source.endswith(".py"):
        if not Path(source).is_file():
            raise ValueError(
                f"the env {name!r} names the file {Path(source).resolve()}, which does not exist"
            )
        return
    package = source.partition(".")[0]
    if not package or not (
        package in sys.modules
        or importlib.util.find_spec(package)
        or Path(f"{package}.py").exists()
        or Path(package).is_dir()
    ):
        raise ValueError(f"the env {name!r} needs the module {package!r}, which is not installed")


def resolve(target: Target) -> Target:
    """Import what `target` names, and return a registered id or a callable. A registered id wins."""
    if isinstance(target, functools.partial) and target.func is build_wrapped:
        return functools.partial(build_wrapped, resolve(target.args[0]), *target.args[1:])
    if not isinstance(target, str) or target in gym.registry or ":" not in target:
        return target
    source, _, name = target.rpartition(":")
    module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    if name in gym.registry or not all(part.isidentifier() for part in name.split(".")):
        return name
    try:
        return attrgetter(name)(module)
    except AttributeError:
        if any(spec.name == name for spec in gym.registry.values()):
            return name
        raise


def latest_id(env_id: str) -> str:
    """Return the id that `gymnasium.make` takes for one that may lack its version."""
    if env_id in gym.registry:
        return env_id
    namespace, name, version = parse_env_id(env_id)
    return get_env_id(namespace, name, find_highest_version(namespace, name)) if version is None else env_id


def _import_file(path: Path) -> Any:
    path = path.resolve()
    known = sys.modules.get(path.stem)
    name = (
        path.stem if known is None or getattr(known, "__file__", None) == str(path) else f"_{path.stem}_env"
    )
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot import {path}")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # So that it can import its neighbours.
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def takes(factory: Callable[..., Any], argument: str) -> bool:
    """Tell whether `factory` has a parameter of that name."""
    try:
        return argument in inspect.signature(factory).parameters
    except (TypeError, ValueError):
        return False


def takes_options(env: Any) -> bool:
    """Tell whether an env's `reset` takes `options`. One for Stable-Baselines3 need not."""
    while (answer := _takes_options(getattr(type(env), "reset", None))) is None and isinstance(
        env, gym.Wrapper
    ):
        env = env.env
    return answer is not False


@functools.lru_cache(maxsize=256)
def _takes_options(reset: Any) -> bool | None:
    """None means that it takes any keyword, and so probably passes them on."""
    try:
        parameters = inspect.signature(reset).parameters
    except (TypeError, ValueError):
        return True
    if "options" in parameters:
        return True
    return None if any(each.kind is each.VAR_KEYWORD for each in parameters.values()) else False


def spec_of(env: Any) -> Any:
    """Return an env's spec. Each wrapper would keep a copy of large arguments, so they are not asked then."""
    spec = getattr(getattr(env, "unwrapped", env), "spec", None)
    if spec is None or not any(map(is_large, spec.kwargs.values())):
        return spec and env.spec
    limits = (each._max_episode_steps for each in wrappers(env) if isinstance(each, gym.wrappers.TimeLimit))
    return dataclasses.replace(spec, max_episode_steps=next(limits, None))


def make_env(target: Target, kwargs: dict[str, Any]) -> Any:
    """Build one env from a resolved target."""
    if isinstance(target, str):
        return gym.make(target, **kwargs)
    kwargs = dict(kwargs)
    limit = None if takes(target, "max_episode_steps") else kwargs.pop("max_episode_steps", None)
    env = target(**kwargs)
    if is_pettingzoo(env):
        env = from_pettingzoo(env)
    return env if limit is None else gym.wrappers.TimeLimit(env, limit)


def build_wrapped(
    target: Target,
    wrappers: Sequence[Callable[[Any], Any]],
    /,
    *,
    max_episode_steps: int | None = None,
    **kwargs: Any,
) -> Any:
    """Build one env from a resolved target, and put wrappers around it."""
    limit = {} if max_episode_steps is None else {"max_episode_steps": max_episode_steps}
    env = make_env(target, kwargs | limit)
    for wrapper in wrappers:
        env = wrapper(env)
    return env
