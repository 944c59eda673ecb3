"""A Stable-Baselines3 VecEnv whose envs run in zmqvec's runners, on this machine or on others."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import VecEnv

import zmqvec
from zmqvec.adapters.pettingzoo import AgentRows
from zmqvec.envs.agent_masks import agents_of
from zmqvec.protocol.infos import from_batched
from zmqvec.protocol.leaves import FlatSpace

Indices = int | Iterable[int] | None

_CONVENTIONS: dict[str, Any] = {"autoreset_mode": AutoresetMode.SAME_STEP, "infos": "list"}


class SB3VecEnv(VecEnv):
    """A VecEnv that gives the same steps as DummyVecEnv, in place of it or of SubprocVecEnv.

    Unlike theirs, `set_attr` reaches the wrapper or env that has the attribute, and `env_method` refuses
    `step` and `close`. An episode lost under `on_failure` is done, with `TimeLimit.truncated` and
    `worker_failure` in its info.

    PettingZoo games get a row for each agent, as from `AgentRows`. Attributes and methods are then those of a
    row's game, which is asked once however many of its rows are named.

    Args:
        env_fns: A factory for each env, or anything else that `zmqvec.make_vec` takes. Or an `AgentRows`
            directly around a ZmqVectorEnv with same-step autoreset.
        start_method: Ignored, as it is here for calls written for SubprocVecEnv. `inherit=True` forks.
        options: Those of `zmqvec.make_vec`, except `autoreset_mode` and `infos`.

    Attributes:
        vector_env: The ZmqVectorEnv underneath, for its `stats()`.
    """

    def __init__(self, env_fns: Any, start_method: str | None = None, **options: Any) -> None:
        if isinstance(env_fns, AgentRows):
            self._adopt(_games_under(env_fns, options))
        else:
            self._adopt(zmqvec.make_vec(env_fns, **_with_conventions({"context": start_method, **options})))

    @classmethod
    def connect(cls, *args: Any, **options: Any) -> SB3VecEnv:
        """Use running workers. The arguments are `zmqvec.connect`'s, less `autoreset_mode` and `infos`."""
        self = cls.__new__(cls)
        self._adopt(zmqvec.connect(*args, **_with_conventions(options)))
        return self

    def _adopt(self, envs: zmqvec.ZmqVectorEnv) -> None:
        self.vector_env = envs
        self._step_pending = False
        self._recorded: tuple[Any, ...] | None = None
        try:
            self._rows = rows = AgentRows(envs) if agents_of(envs.metadata) else envs
            self._rows_per_env = rows.num_envs // envs.num_envs
            self._observations = FlatSpace(rows.single_observation_space)
            self._actions = FlatSpace(rows.single_action_space)
            super().__init__(rows.num_envs, rows.single_observation_space, rows.single_action_space)
        except BaseException:
            envs.close()
            raise
        self.metadata = {key: value for key, value in rows.metadata.items() if key != "autoreset_mode"}

    def reset(self) -> Any:
        if self._step_pending:  # A VecEnv's reset drops it, and replaces whatever it broke.
            with suppress(zmqvec.ZmqVecError):
                self.step_wait()
        seeds = self._seeds if any(seed is not None for seed in self._seeds) else None
        options = [own or None for own in self._options] if any(self._options) else None
        obs, infos = self._rows.reset(seed=seeds, options=options)
        self.reset_infos = self._listed(infos)
        self._reset_seeds()
        self._reset_options()
        return obs

    def step_async(self, actions: Any) -> None:
        if self._recorded:
            return
        if not self._actions.flat:  # A VecEnv takes one action per env; Gymnasium takes one column per part.
            columns = [[leaf.pick(action) for action in actions] for leaf in self._actions.leaves]
            actions = self._actions.nest(columns)
        self._rows.step_async(actions)
        self._step_pending = True

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        self._step_pending = False
        obs, rewards, terminations, truncations, infos = self._recorded or self._rows.step_wait()
        dones, infos = terminations | truncations, self._listed(infos)
        for env in np.flatnonzero(dones):
            reset_info = infos[env]
            infos[env] = reset_info.pop("final_info")
            infos[env]["terminal_observation"] = reset_info.pop("final_obs")
            reset_info.pop("worker_failure", None)  # It tells of the old episode, whose info has it too.
            self.reset_infos[env] = reset_info
        for info, cut_short in zip(infos, (truncations & ~terminations).tolist(), strict=True):
            info["TimeLimit.truncated"] = cut_short
        return obs, rewards.astype(np.float32), dones, infos

    @contextmanager
    def _replaying(self, rollout: zmqvec.Rollout, step: int) -> Iterator[None]:
        """Meanwhile, `step` leaves the envs alone and gives this step of a rollout, to any wrappers too."""
        obs = self._observations.nest(
            [leaf.pick(rollout.obs)[step + 1] for leaf in self._observations.leaves]
        )
        columns = rollout.rewards, rollout.terminations, rollout.truncations, rollout.infos
        self._recorded = obs, *(column[step] for column in columns)
        try:
            yield
        finally:
            self._recorded = None

    def _listed(self, infos: Any) -> list[dict[str, Any]]:
        return from_batched(infos, self.num_envs) if isinstance(infos, dict) else list(infos)

    def close(self) -> None:
        self.vector_env.close()

    def snapshot(self, indices: Indices = None) -> zmqvec.Snapshot:
        """Return the envs' state. It holds nothing of a VecEnvWrapper, such as VecNormalize's statistics."""
        return self.vector_env.snapshot(self._whole_envs(indices, "snapshot"))

    def restore(self, snapshot: zmqvec.Snapshot, indices: Indices = None, *, trust: bool = False) -> Any:
        """Give these envs the snapshot's rows, and return their observations, which no VecEnvWrapper sees.

        Their `reset_infos` are emptied. What `seed` and `set_options` gave still waits for the next `reset`.
        """
        env_ids = self._whole_envs(indices, "restore")
        if self._step_pending and indices is None:  # As in `reset`.
            with suppress(zmqvec.ZmqVecError):
                self.step_wait()
        obs, _ = self._rows.restore(snapshot, env_ids, trust=trust)  # type: ignore[arg-type]
        for env in self._env_ids(indices) if env_ids is None else env_ids:
            self.reset_infos[env] = {}
        return obs

    def clone(self, source: int, indices: Indices, seed: int | None = None) -> Any:
        """Make these envs copies of env `source`, with its `reset_infos`, and return their observations."""
        self._whole_envs(source, "clone")
        (source,), env_ids = self._env_ids(operator.index(source)), self._env_ids(indices)
        obs, _ = self.vector_env.clone(source, env_ids, seed)
        for env in env_ids:
            self.reset_infos[env] = deepcopy(self.reset_infos[source])
        return obs

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(f"images need render_mode='rgb_array', not {self.render_mode!r}", stacklevel=2)
            return [None] * self.num_envs
        return list(self.vector_env.render() or ())

    def has_attr(self, attr_name: str) -> bool:
        return all(self._invoke("has", attr_name, None))

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        if attr_name == "render_mode":  # VecEnv's constructor asks, and a minimal worker has no attributes.
            return [self.vector_env.render_mode for _ in self._env_ids(indices)]
        return self._invoke("get", attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        env_ids = self._env_ids(indices)
        self._invoke("set", attr_name, env_ids, values=[value] * len(env_ids))

    def env_method(self, method_name: str, *args: Any, indices: Indices = None, **kwargs: Any) -> list[Any]:
        if method_name == "reset":
            return self._reset_some(self._env_ids(indices), *args, **kwargs)
        return self._invoke("call", method_name, indices, args=args, kwargs=kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        name = f"{wrapper_class.__module__}.{wrapper_class.__qualname__}"
        return [name in names for names in self._invoke("wrappers", None, indices)]

    def _reset_some(self, env_ids: list[int], *, seed: int | None = None, options: Any = None) -> list[Any]:
        """Return what each env's own `reset` would; they all get the same seed."""
        if not env_ids:
            return []
        self._whole_envs(env_ids, "reset")
        obs, infos = self.vector_env.reset(env_ids=env_ids, seed=[seed] * len(env_ids), options=options)
        columns = [leaf.pick(obs) for leaf in self._observations.leaves]
        return list(zip(self._observations.values(columns, len(env_ids)), infos, strict=True))

    def _invoke(self, kind: str, name: str | None, indices: Indices, **fields: Any) -> list[Any]:
        env_ids = self._env_ids(indices)
        if self._rows is not self.vector_env and env_ids:
            games = sorted({row // self._rows_per_env for row in env_ids})
            own = fields | {"values": fields.get("values", ())[: len(games)]}
            answers = dict(zip(games, self.vector_env._invoke(kind, name, env_ids=games, **own), strict=True))
            return [answers[row // self._rows_per_env] for row in env_ids]
        if len(set(env_ids)) < len(env_ids):  # An env that is named twice is asked twice.
            own = fields | {"values": fields.get("values", ())[:1]}
            return [self._invoke(kind, name, env, **own)[0] for env in env_ids]
        return list(self.vector_env._invoke(kind, name, env_ids=env_ids, **fields)) if env_ids else []

    def _whole_envs(self, indices: Indices, call: str) -> list[int] | None:
        """Return the env ids for a call that cannot act on one agent of a game. None means all."""
        if indices is not None and self._rows is not self.vector_env:
            raise ValueError(f"these rows are agents, and `{call}` cannot take some without their games")
        return None if indices is None else self._env_ids(indices)

    def _env_ids(self, indices: Indices) -> list[int]:
        """Read indices as DummyVecEnv's list of envs does: negative ones count from the end."""
        everyone = range(self.num_envs)
        if indices is None:
            return list(everyone)
        chosen = list(map(operator.index, indices if isinstance(indices, Iterable) else [indices]))
        if wrong := [index for index in chosen if not -self.num_envs <= index < self.num_envs]:
            raise IndexError(f"there are {self.num_envs} envs, so the indices {wrong} are out of range")
        return [everyone[index] for index in chosen]


def _games_under(rows: AgentRows, options: dict[str, Any]) -> zmqvec.ZmqVectorEnv:
    games = rows.env
    if options:
        raise TypeError(f"these games are open already; pass `{next(iter(options))}` to make_vec or connect")
    if not isinstance(games, zmqvec.ZmqVectorEnv) or games.autoreset_mode != AutoresetMode.SAME_STEP:
        raise ValueError(
            "SB3VecEnv needs AgentRows directly around the result of make_vec or connect, with "
            "autoreset_mode='SameStep'. Or give it the game's factory, and it arranges that itself"
        )
    return games


def _with_conventions(options: dict[str, Any]) -> dict[str, Any]:
    if fixed := sorted(_CONVENTIONS.keys() & options.keys()):
        raise TypeError(
            f"SB3VecEnv does not take `{fixed[0]}`: Stable-Baselines3 needs same-step autoreset and a list "
            "of infos. Leave it out"
        )
    return {**options, **_CONVENTIONS}
