"""One way to drive each kind of native vector env, and what each kind can do.

Kinds are told by the names of their classes, so that neither ale-py nor EnvPool is imported. A vector wrapper
hides what is special about the env inside: it may keep state per env, which a partial reset would pass by.
"""

from __future__ import annotations

import logging
import sys
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from zmqvec.envs.vector_factory import VectorFactory, new_seed
from zmqvec.errors import ProtocolError
from zmqvec.protocol.messages import Refusal
from zmqvec.table.leaves import Column, FlatSpace

Seeds = list[int | None]

_INT32_LIMIT = 1 << 31
_ALE_WITH_MASKS = (0, 12, 1)

logger = logging.getLogger("zmqvec")


def host_for(env: Any, factory: VectorFactory) -> Host:
    classes = {cls.__name__ for cls in type(env.unwrapped).__mro__}
    if "EnvPoolMixin" in classes:
        return _EnvPoolHost(env, factory)
    return _AtariHost(env) if "AtariVectorEnv" in classes else Host(env)


class Host:
    """Any Gymnasium vector env. `ids` are env numbers: all, unless `masks` or `subsets` allows fewer.

    Attributes:
        mode: The env's own autoreset mode, as the protocol names it.
        masks: It can reset some envs and leave the others.
        subsets: It can also step some envs, and its results then have only their rows.
        reseeds: A reset can give it new seeds.
        seeds_each: Each env has a seed of its own, so results do not depend on how envs are split in batches.
    """

    subsets = False
    reseeds = True

    def __init__(self, env: Any) -> None:
        self.env = env
        self.name = type(env).__name__
        self.actions = FlatSpace(env.single_action_space)
        # The attribute comes first, as some envs write their mode into metadata that all instances share.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP).name.lower()
        self.masks = self.mode == "disabled" or isinstance(env, SyncVectorEnv)
        self.seeds_each = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)

    def begin(self) -> None:
        """Forget the last client's seed."""
        inner = self.env.unwrapped
        for env in inner.envs if isinstance(inner, SyncVectorEnv) else [inner]:
            env.unwrapped._np_random = None

    def reset(self, ids: np.ndarray, seeds: Seeds, options: dict[str, Any]) -> tuple[Any, Any]:
        """Raises Refusal only while the env is as it was."""
        seed = self._seed(ids, seeds)
        if len(ids) < self.env.num_envs:
            options = {**options, "reset_mask": np.isin(np.arange(self.env.num_envs), ids)}
        return self.env.reset(seed=seed, options=options or None)

    def _seed(self, ids: np.ndarray, seeds: Seeds) -> Any:
        if all(seed is None for seed in seeds):
            return None
        if self.seeds_each:
            by_env = dict(zip(ids.tolist(), seeds, strict=True))
            return [by_env.get(env) for env in range(self.env.num_envs)]
        whole = self._all_seeds(ids, seeds)
        return whole[0] if _consecutive(whole) else _mix(whole)

    def _all_seeds(self, ids: np.ndarray, seeds: Seeds) -> list[int]:
        given = [seed for seed in seeds if seed is not None]
        if len(given) < self.env.num_envs:
            raise Refusal("unsupported", f"{self.name} can be seeded only for all envs of a batch at once")
        return given

    def check_actions(self, actions: list[Column]) -> list[Column]:
        """Return the columns as `step` needs them, or raise ProtocolError."""
        return actions

    def step(self, ids: np.ndarray, actions: list[Column]) -> Any:
        leaves = zip(self.actions.leaves, actions, strict=True)
        return self.env.step(
            self.actions.batched([c if leaf.dtype is None else np.array(c) for leaf, c in leaves])
        )

    def infos(self, infos: Any) -> Any:
        """Return what a client should see of the env's infos."""
        return infos

    def render(self, ids: np.ndarray) -> list[Any]:
        frames = self.env.render()
        return [None if frames is None else frames[env] for env in ids]


class _CompiledHost(Host):
    """Compiled code trusts its input: a wrong action can hang it, or make it read past an array."""

    def __init__(self, env: Any, batch_size: int) -> None:
        super().__init__(env)
        if batch_size not in (0, env.num_envs):
            raise Refusal(
                "unsupported",
                f"{self.name} is in asynchronous mode (batch_size {batch_size} of {env.num_envs} envs); "
                "leave `batch_size` out, and use zmqvec's `send` and `recv` over several batches",
            )
        if not self.actions.flat:
            raise Refusal("unsupported", f"{self.name} cannot be hosted with nested actions")

    def check_actions(self, actions: list[Column]) -> list[Column]:
        space, (leaf,) = self.actions.space, self.actions.leaves
        try:
            column = np.asarray(actions[0]).astype(leaf.dtype, order="C", casting="same_kind", copy=False)
        except (TypeError, ValueError) as error:
            raise ProtocolError(f"{self.name} needs actions in {space}: {error}") from error
        if column.shape[1:] != leaf.shape:
            raise ProtocolError(f"{self.name} needs actions of shape {leaf.shape}, got {column.shape[1:]}")
        if isinstance(space, spaces.Discrete):
            for action in (column.min(), column.max()):
                if not space.start <= action < space.start + space.n:
                    raise ProtocolError(f"{self.name} needs actions in {space}, got {action}")
        return [column]

    def infos(self, infos: Any) -> Any:
        return _without_env_ids(infos)

    def _refuse_options(self, options: dict[str, Any]) -> None:
        if options:
            raise Refusal("unsupported", f"{self.name} takes no reset options")


class _AtariHost(_CompiledHost):
    def __init__(self, env: Any) -> None:
        super().__init__(env, env.unwrapped.batch_size)
        version = tuple(
            int(part) for part in sys.modules["ale_py"].__version__.split(".")[:3] if part.isdigit()
        )
        self.masks = env is env.unwrapped and version >= _ALE_WITH_MASKS
        self.seeds_each = True
        self._used = False

    def begin(self) -> None:
        if self._used:
            self.env.reset(seed=new_seed())
        self._used = True

    def reset(self, ids: np.ndarray, seeds: Seeds, options: dict[str, Any]) -> tuple[Any, Any]:
        self._refuse_options(options)
        return super().reset(ids, seeds, options)

    def _seed(self, ids: np.ndarray, seeds: Seeds) -> Any:
        return np.array([-1 if seed is None else _int32(seed) for seed in seeds])


class _EnvPoolHost(_CompiledHost):
    """EnvPool takes seeds only when it is built, so a seeded reset builds it again."""

    def __init__(self, env: Any, factory: VectorFactory) -> None:
        super().__init__(env, env.unwrapped.config["batch_size"])
        if env.unwrapped.config["max_num_players"] != 1:
            raise Refusal("unsupported", "an EnvPool with several players per env cannot be hosted")
        self.name = "EnvPool"
        self.masks = self.subsets = env is env.unwrapped
        self.reseeds = self.seeds_each = factory.accepts("seed")
        self._factory = factory
        self._asked: list[int] | None = None  # The seeds that the present pool was built for.
        self._first_reset = True

    def begin(self) -> None:
        self._first_reset = True

    def reset(self, ids: np.ndarray, seeds: Seeds, options: dict[str, Any]) -> tuple[Any, Any]:
        self._refuse_options(options)
        if any(seed is not None for seed in seeds):
            self._rebuild([_int32(seed) for seed in self._all_seeds(ids, seeds)])
        elif self._first_reset and self.reseeds and "seed" not in self._factory.kwargs:
            self._replace(self._factory.check(self._factory.build(seed=new_seed())), None)
        elif self._first_reset:
            logger.warning(
                "this EnvPool has a fixed seed, so all batches built like it play the same episodes; "
                "give its factory a `seed` parameter, and seed with reset(seed=...)"
            )
        self._first_reset = False
        return self.env.reset(ids) if self.subsets else self.env.reset()

    def _rebuild(self, seeds: list[int]) -> None:
        before = _seeds_of(self.env)
        if self.reseeds or before == seeds:
            extra = {"seed": seeds[0] if _consecutive(seeds) else seeds} if self.reseeds else {}
            env = self._factory.check(self._factory.build(**extra))
            # A factory may shift the seeds, but not drop them.
            if _seeds_of(env) != before or seeds in (before, self._asked):
                self._replace(env, seeds)
                return
            env.close()
        raise Refusal(
            "unsupported",
            "EnvPool takes seeds only when it is built. Give the factory a `seed` parameter and pass it on "
            "to envpool.make, or reset without a seed",
        )

    def _replace(self, env: Any, seeds: list[int] | None) -> None:
        old, self.env, self._asked = self.env, env, seeds
        old.close()

    def step(self, ids: np.ndarray, actions: list[Column]) -> Any:
        return self.env.step(actions[0], ids) if self.subsets else self.env.step(actions[0])

    def render(self, ids: np.ndarray) -> list[Any]:
        frames = self.env.unwrapped.render(ids)
        return [None] * len(ids) if frames is None else list(frames)


def _without_env_ids(infos: Any) -> Any:
    """Drop the env numbers, which count from 0 in every batch."""
    if isinstance(infos, list):
        return [_without_env_ids(info) for info in infos]
    kept = {key: value for key, value in infos.items() if key not in ("env_id", "players")}
    if "players" in infos and (players := _without_env_ids(infos["players"])):
        kept["players"] = players
    return kept


def _seeds_of(pool: Any) -> list[int]:
    config = pool.unwrapped.config
    return list(config.get("env_seed") or range(config["seed"], config["seed"] + config["num_envs"]))


def _consecutive(seeds: list[int]) -> bool:
    return all(seed == seeds[0] + row for row, seed in enumerate(seeds))


def _mix(seeds: list[int]) -> int:
    """Return one seed of 31 bits that depends on all of `seeds`."""
    return int(np.random.SeedSequence(seeds).generate_state(1)[0]) >> 1


def _int32(seed: int) -> int:
    return seed if seed < _INT32_LIMIT else _mix([seed])
