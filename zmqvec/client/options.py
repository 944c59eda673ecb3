"""The options of `connect` and `make_vec`, with their defaults and checks. docs/api.md explains each."""

from __future__ import annotations

import difflib
import enum
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode

from zmqvec.envs.autoreset import MODES
from zmqvec.envs.opening import MAX_THREADS
from zmqvec.protocol.limits import MIB, Limits
from zmqvec.transport import addresses


class _Inherit(enum.Enum):
    INHERIT = "inherit"

    def __repr__(self) -> str:
        return "..."


INHERIT: Any = _Inherit.INHERIT  # The default of a timeout, since None means "wait for ever".

EnvKwargs = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
Tasks = str | tuple[str, ...] | None  # The name of the env that workers serve, or one for each env.
Seed = int | Sequence[int | None] | np.ndarray | np.random.SeedSequence | None

_MODES = {name.replace("_", ""): name for name in MODES}
_TIMEOUTS = ("timeout", "reset_timeout", "connect_timeout", "open_timeout")
_OF_MAKE_VEC = {  # With what a user of `connect` can do instead.
    "wrappers": "wrap the env in the factory that the worker serves, or use Gymnasium's vector wrappers",
    "env_fns": "a worker builds the env that it was started with, as in `zmqvec serve file.py:make_env`",
    "inherit": "a worker that runs already cannot be a copy of this process",
    "max_concurrency": "use processes= for each worker",
}

_OF_CONNECT = {  # With why `make_vec` has no use for it.
    "min_workers": "make_vec has one worker, which it starts itself",
    "rebalance": "make_vec has one worker, so there is nowhere to move envs to",
    "same_revision": "make_vec builds its envs from this process's own code, not on workers that may differ",
}


@dataclass(frozen=True)
class Remote:
    """One worker for `connect`, with settings of its own. What is left out comes from `connect`.

    If the name has several addresses, `num_envs` is shared among them and `processes` is for each.

    Args:
        env: Which env these are, if not the one named in `connect`. A worker may be listed once for each.
        seed: This worker's env `j` gets `seed + j` in its first reset that is given no seed.
        env_kwargs: Added to `connect`'s: a dict, or a list with one for each of this worker's envs.
    """

    address: str
    _: KW_ONLY
    num_envs: int | None = None
    seed: int | None = None
    timeout: float | None = INHERIT
    reset_timeout: float | None = INHERIT
    connect_timeout: float | None = INHERIT
    open_timeout: float | None = INHERIT
    processes: int | None = None
    env_kwargs: EnvKwargs = None
    env: str | None = None

    def __post_init__(self) -> None:
        addresses.parse(self.address)
        if self.env is not None and not (isinstance(self.env, str) and self.env):
            raise TypeError(f"a Remote's env must be a name, got {self.env!r}; only `connect` takes a list")
        _check_shared(self, least_processes=1)
        if self.seed is not None:
            check_seed(self.seed)


def read_tasks(env: Any, remotes: Sequence[Remote], options: Options) -> Tasks:
    """Check `connect`'s `env`. A list also settles `options.num_envs`."""
    if env is None or isinstance(env, str):
        return env
    names = tuple(env) if isinstance(env, list | tuple | np.ndarray) else ()
    if not names or not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"env must be a name that the workers serve, or a list with one per env, got {env!r}")
    if (count := own_num_envs(options)) not in (None, len(names)):
        raise ValueError(f"env lists {len(names)} names for {count} envs; give one each, or one name")
    if any(remote.env for remote in remotes):
        raise ValueError("name the envs either in a list or in the Remotes, not in both")
    options.num_envs = len(names)
    return (*map(str, names),)


def own_num_envs(owner: Remote | Options) -> int | None:
    """Return the number of envs that it asks for, by `num_envs` or by listing their arguments."""
    return owner.num_envs or (len(owner.env_kwargs) if isinstance(owner.env_kwargs, list | tuple) else None)


@dataclass(frozen=True)
class Timeouts:
    """In seconds; infinite for "wait for ever"."""

    request: float
    reset: float
    connect: float
    open: float


@dataclass
class Options:
    num_envs: int | None = None
    env_kwargs: EnvKwargs = None
    render_mode: str | None = None
    processes: int | None = None
    threads: int = 1
    native: bool = False
    seed: Seed = None
    autoreset_mode: Any = AutoresetMode.NEXT_STEP  # Becomes the protocol's name for it.
    observation_mode: str | tuple[Space, Space] = "same"
    infos: str = "dict"
    info_steps: str = "all"
    timeout: float | None = 60.0
    reset_timeout: float | None = INHERIT
    connect_timeout: float | None = 10.0
    open_timeout: float | None = 300.0
    wait: float | None = 0.0
    on_failure: str = "raise"
    max_restarts: int = 5
    min_workers: int | None = None
    same_revision: bool | None = None
    rebalance: bool = False
    recycle_mb: float | None = None
    max_journal_mb: float = 64
    max_message_mb: float = Limits.max_message_bytes / MIB
    direct: bool = True
    compression: str | None = "auto"
    keys: str | os.PathLike[str] | None = None
    inherit: bool = False
    share: bool = False

    @classmethod
    def read(cls, given: dict[str, Any], *, least_processes: int) -> Options:
        names = [each.name for each in fields(cls)]
        # These tune AsyncVectorEnv's own processes and buffers, and change no result.
        ignored = ("shared_memory", "copy", "context", "daemon", "worker")
        if given.get("worker") is not None:
            raise ValueError("a custom AsyncVectorEnv `worker` cannot run here; put its logic in a wrapper")
        for name in given:
            if name in _OF_MAKE_VEC and least_processes:
                raise TypeError(f"only make_vec takes {name!r}; {_OF_MAKE_VEC[name]}")
            if name in _OF_CONNECT and not least_processes:
                raise TypeError(f"only connect takes {name!r}; {_OF_CONNECT[name]}")
            if name not in names and name not in ignored:
                close = difflib.get_close_matches(name, names, 1)
                hint = f"did you mean {close[0]!r}?" if close else "arguments for the env go in env_kwargs"
                raise TypeError(f"unknown option {name!r}; {hint}")
        options = cls(**{name: value for name, value in given.items() if name in names})
        options._check(least_processes)
        return options

    def _check(self, least_processes: int) -> None:
        _check_shared(self, least_processes)
        _count("threads", self.threads, 1, MAX_THREADS)
        _count("max_restarts", self.max_restarts, 0)
        if self.min_workers is not None:
            _count("min_workers", self.min_workers, 1)
        _choice("same_revision", self.same_revision, (None, False, True))
        _amount("wait", 0 if self.wait is None else self.wait, zero=True)
        _amount("max_journal_mb", self.max_journal_mb, zero=True)
        _amount("max_message_mb", self.max_message_mb, most=2047)
        _choice("inherit", self.inherit, (False, True))
        _choice("share", self.share, (False, True))
        _choice("infos", self.infos, ("dict", "list"))
        _choice("info_steps", self.info_steps, ("all", "done"))
        _choice("on_failure", self.on_failure, ("raise", "restart", "replay", "restore"))
        _choice("rebalance", self.rebalance, (False, True))
        if self.recycle_mb is not None:
            _amount("recycle_mb", self.recycle_mb)
            if self.processes == 0:
                raise ValueError("recycle_mb replaces the envs' processes, and processes=0 has none")
        for name in ("rebalance", "recycle_mb"):
            if getattr(self, name) and not self.takes_snapshots:
                raise ValueError(
                    f'{name} needs on_failure="restore", which keeps the snapshots that envs move by'
                )
        _choice("compression", self.compression, ("auto", "lz4", None))
        mode = (
            self.autoreset_mode.value
            if isinstance(self.autoreset_mode, AutoresetMode)
            else self.autoreset_mode
        )
        key = str(mode).lower().replace("_", "").replace("-", "")
        if key not in _MODES:
            raise ValueError(f"autoreset_mode must be an AutoresetMode, its string or 'freeze', got {mode!r}")
        self.autoreset_mode = _MODES[key]
        spaces = self.observation_mode
        if not (isinstance(spaces, tuple) and len(spaces) == 2):
            if spaces not in ("same", "different"):
                raise ValueError(
                    "Invalid `observation_mode`, expected: 'same' or 'different' or tuple of single and "
                    f"batch observation space, actual got {spaces}"
                )
        elif not all(isinstance(space, Space) for space in spaces):
            raise TypeError(f"both items of observation_mode must be spaces, got {spaces!r}")

    @property
    def recovers(self) -> bool:
        return self.on_failure != "raise"

    @property
    def replays(self) -> bool:
        return self.on_failure in ("replay", "restore")

    @property
    def takes_snapshots(self) -> bool:
        return self.on_failure == "restore"

    @property
    def limits(self) -> Limits:
        return Limits(max_message_bytes=int(self.max_message_mb * MIB))

    def timeouts(self, remote: Remote | None = None) -> Timeouts:
        chosen: dict[str, float] = {}
        for name in _TIMEOUTS:
            own = INHERIT if remote is None else getattr(remote, name)
            value = getattr(self, name) if own is INHERIT else own
            chosen[name] = chosen["timeout"] if value is INHERIT else seconds(value)
        return Timeouts(*chosen.values())

    def features(self) -> dict[str, str]:
        """Return the protocol features that these options need, each with the option that does."""
        wanted = {
            self.autoreset_mode: ("autoreset_mode", self.autoreset_mode != "next_step"),
            "info_steps": ("info_steps", self.info_steps != "all"),
            "threads": ("threads", self.threads != 1),
            "native": ("native", self.native),
            "restore": ("on_failure", self.recovers),
            "run": ("on_failure", self.replays),
            "lz4": ("compression", self.compression == "lz4"),
        }
        return {
            feature: f"{name}={getattr(self, name)!r}" for feature, (name, needed) in wanted.items() if needed
        }


def check_seed(seed: Any) -> int:
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise TypeError(
            f"a seed must be an integer, a list with one per env, or a SeedSequence, got {seed!r}"
        )
    if int(seed) < 0:
        raise ValueError(f"a seed must not be negative, got {seed}")
    return int(seed)


def wait_advice(wait: float | None) -> str:
    """Return the way out for an error that says that a worker has no room just now."""
    if not wait:
        return "Pass wait= with the seconds to wait for room, or ask for fewer envs"
    return f"No room came within wait={wait:g} s: wait longer, or ask for fewer envs"


def seconds(timeout: float | None) -> float:
    return math.inf if timeout is None else float(timeout)


def kwargs_per_env(env_kwargs: EnvKwargs, count: int) -> list[Mapping[str, Any]]:
    if env_kwargs is None or isinstance(env_kwargs, Mapping):
        return [env_kwargs or {}] * count
    if len(env_kwargs) != count:
        raise ValueError(
            f"env_kwargs lists {len(env_kwargs)} dicts for {count} envs; give one each, or one dict"
        )
    return list(env_kwargs)


def _check_shared(owner: Remote | Options, least_processes: int) -> None:
    for name, least in (("num_envs", 1), ("processes", least_processes)):
        if (value := getattr(owner, name)) is not None:
            _count(name, value, least)
            object.__setattr__(owner, name, int(value))
    for name in _TIMEOUTS:
        if (value := getattr(owner, name)) is not None and value is not INHERIT:
            _amount(name, value)
    given = owner.env_kwargs
    dicts = given if isinstance(given, list | tuple) else [{} if given is None else given]
    if not all(isinstance(each, Mapping) and all(isinstance(key, str) for key in each) for each in dicts):
        raise TypeError(f"env_kwargs must be a dict of arguments, or a list with one per env, got {given!r}")


def _count(name: str, value: Any, least: int, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be at least {least}{_at_most(most)}, got {value}")


def _amount(name: str, value: Any, *, zero: bool = False, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (0 < float(value) <= most or (zero and value == 0)):
        raise ValueError(f"{name} must be {'0 or more' if zero else 'above 0'}{_at_most(most)}, got {value}")


def _at_most(most: float) -> str:
    return "" if math.isinf(most) else f" and at most {most}"


def _choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
