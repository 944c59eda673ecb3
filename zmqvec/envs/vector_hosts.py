"""One way to drive each kind of native vector env, and what each kind can do.

Kinds are told by the names of their classes, so that neither ale-py nor EnvPool is imported. A vector wrapper
hides what is special about the env inside: it may keep state per env, which a partial reset would pass by.

One factory builds every batch, so a seed that it fixes would make all batches play the same episodes. The
client's first batch keeps that seed, and `begin` makes the others differ.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from zmqvec.envs.snapshots.seeding import seed_generators
from zmqvec.envs.vector_factory import VectorFactory, new_seed
from zmqvec.errors import ProtocolError, printable
from zmqvec.protocol.leaves import Column, FlatSpace
from zmqvec.protocol.messages import Refusal

Seeds = list[int | None]

_INT32_LIMIT = 1 << 31
_ALE_WITH_MASKS = (0, 12, 1)
_ENVPOOL_DEFAULT_SEED = 42


def host_for(env: Any, factory: VectorFactory) -> Host:
    classes = {cls.__name__ for cls in type(env.unwrapped).__mro__}
    if "EnvPoolMixin" in classes:
        return _EnvPoolHost(env, factory)
    return (_AtariHost if "AtariVectorEnv" in classes else Host)(env, factory)


class Host:
    """Any Gymnasium vector env. `ids` are env numbers: all, unless `masks` or `subsets` allows fewer.

    Attributes:
        mode: The env's own autoreset mode, as the protocol names it.
        masks: It can reset some envs and leave the others.
        subsets: It can also step some envs, and its results then have only their rows.
        seeds_each: Its `reset` takes a seed for each env.
        splits: Output do not depend on how envs are split in batches. A seed for each is not enough: the
            envs of a `SyncVectorEnv` share generators and variables, and its factory may number them.
    """

    subsets = splits = False

    def __init__(self, env: Any, factory: VectorFactory) -> None:
        self.env, self._factory = env, factory
        self.name = type(env).__name__
        self.actions = FlatSpace(env.single_action_space)
        # The attribute comes first, as some envs write their mode into metadata that all instances share.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP).name.lower()
        self.masks = self.mode == "disabled" or isinstance(env, SyncVectorEnv)
        self.seeds_each = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._first_env, self._used = 0, False
        self._unseeded: set[int] = set()  # Envs that must not go on with the seed that they have.

    def begin(self, first_env: int) -> None:
        """Forget the last client's seed, and differ from the batches that start at another env."""
        self._first_env, stale = first_env, self._used or first_env > 0
        self._used, self._unseeded = True, set()
        inner, fixed = self.env.unwrapped, self._factory.fixed_seed
        if fixed is not None:
            if stale:
                self._replace(self._factory.check(self._factory.build(seed=self._shift(fixed))))
        elif isinstance(inner, SyncVectorEnv):
            for env in inner.envs:
                env.unwrapped._np_random = None
        elif stale and self.seeds_each:
            self._unseeded = set(range(inner.num_envs))
        elif stale:
            seed_generators(self.env, new_seed())
        else:
            inner._np_random = None

    def _shift(self, seed: Any) -> Any:
        """Return the seed of this batch's first env, given that of the client's first."""
        if self._first_env and not isinstance(seed, int | np.integer):
            raise Refusal(
                "unsupported",
                f"every batch of {self.name} is built with the seeds {printable(seed, 60)}, so all would "
                "play the same episodes. Give it one integer, or leave that out and use reset(seed=...)",
            )
        return seed + self._first_env if self._first_env else seed

    def _replace(self, env: Any) -> None:
        old, self.env = self.env, env
        old.close()

    def reset(self, ids: np.ndarray, seeds: Seeds, options: dict[str, Any]) -> tuple[Any, Any]:
        """Raises Refusal only while the env is as it was."""
        if self._unseeded:
            fresh = {env: new_seed() for env in self._unseeded.intersection(ids.tolist())}
            seeds = [
                fresh.get(env) if seed is None else seed
                for env, seed in zip(ids.tolist(), seeds, strict=True)
            ]
            self._unseeded.difference_update(fresh)
        seed = self._seed(ids, seeds)
        if self._first_env and seed is not None and not self.seeds_each:
            seed_generators(self.env, seed)  # Its `reset` may leave one as the factory made it.
        if len(ids) < self.env.num_envs:
            options = {**options, "reset_mask": np.isin(np.arange(self.env.num_envs), ids)}
        return self.env.reset(seed=seed, options=options or None)

    def _seed(self, ids: np.ndarray, seeds: Seeds) -> Any:
        if all(seed is None for seed in seeds):
            return None
        if self.seeds_each:
            by_env = dict(zip(ids.tolist(), seeds, strict=True))
            return [by_env.get(env) for env in range(self.env.num_envs)]
        whole = _one_if_consecutive(self._all_seeds(ids, seeds))
        return _mix(whole) if isinstance(whole, list) else whole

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


def _may_mix_envs(env: Any) -> bool:
    """Tell whether a vector wrapper could make one env's results depend on the others, as a mean does."""
    while env is not env.unwrapped:
        if "Normalize" in type(env).__name__ or not type(env).__module__.startswith("gymnasium.wrappers."):
            return True
        env = env.env
    return False


class _CompiledHost(Host):
    """Compiled code trusts its input: a wrong action can hang it, or make it read past an array."""

    def __init__(self, env: Any, factory: VectorFactory, batch_size: int) -> None:
        super().__init__(env, factory)
        self.seeds_each, self.splits = True, not _may_mix_envs(env)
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
    def __init__(self, env: Any, factory: VectorFactory) -> None:
        super().__init__(env, factory, env.unwrapped.batch_size)
        version = tuple(
            int(part) for part in sys.modules["ale_py"].__version__.split(".")[:3] if part.isdigit()
        )
        self.masks = env is env.unwrapped and version >= _ALE_WITH_MASKS

    def reset(self, ids: np.ndarray, seeds: Seeds, options: dict[str, Any]) -> tuple[Any, Any]:
        self._refuse_options(options)
        return super().reset(ids, seeds, options)

    def _seed(self, ids: np.ndarray, seeds: Seeds) -> Any:
        return np.array([-1 if seed is None else _int32(seed) for seed in seeds])


class _EnvPoolHost(_CompiledHost):
    """EnvPool takes seeds only when it is built, so a seeded reset builds it again."""

    def __init__(self, env: Any, factory: VectorFactory) -> None:
        super().__init__(env, factory, env.unwrapped.config["batch_size"])
        if env.unwrapped.config["max_num_players"] != 1:
            raise Refusal("unsupported", "an EnvPool with several players per env cannot be hosted")
        self.name = "EnvPool"
        self.masks = self.subsets = env is env.unwrapped
        self._built_with = _seeds_of(env)
        # A factory that only passes on its `**kwargs` has chosen no seed, unless the pool shows one.
        chosen = not factory.accepts("seed") or self._built_with[0] != _ENVPOOL_DEFAULT_SEED
        self._is_fixed = factory.fixed_seed is not None or (chosen and not factory.wants_seed)

    def begin(self, first_env: int) -> None:
        self._first_env, self._unseeded = first_env, set(range(self.env.num_envs))

    def reset(self, ids: np.ndarray, seeds: Seeds, options: dict[str, Any]) -> tuple[Any, Any]:
        self._refuse_options(options)
        if any(seed is not None for seed in seeds):
            self._build(_one_if_consecutive([_int32(seed) for seed in self._all_seeds(ids, seeds)]))
        elif self._unseeded and self._is_fixed:
            self._rebuild_pool(self._shift(_one_if_consecutive(self._built_with)))
        elif self._unseeded:
            self._build(new_seed())
        self._unseeded = set()
        return self.env.reset(ids) if self.subsets else self.env.reset()

    def _build(self, seed: int | list[int]) -> None:
        """Have the factory build the env with these seeds. It may shift them, but not drop them."""
        if self._factory.wants_seed:
            self._replace(self._factory.check(self._factory.build(seed=seed)))
            if _seeds_of(self.env) != self._built_with or seed == self._factory.fixed_seed:
                return
        self._rebuild_pool(seed)

    def _rebuild_pool(self, seed: int | list[int]) -> None:
        """Put a pool with these seeds, and otherwise the same settings, inside the env's wrappers."""
        old = self.env.unwrapped
        given = {"seed": seed, "env_seed": []} if isinstance(seed, int) else {"seed": 0, "env_seed": seed}
        new = type(old)(type(old.spec)(old.spec.config._replace(**given)))
        vars(new).update({name: value for name, value in vars(old).items() if name.startswith("_render_")})
        if self.env is old:
            self.env = new
        else:
            wrapper = self.env
            while wrapper.env is not old:
                wrapper = wrapper.env
            wrapper.env = new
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


def _one_if_consecutive(seeds: list[int]) -> int | list[int]:
    return seeds[0] if all(seed == seeds[0] + row for row, seed in enumerate(seeds)) else seeds


def _mix(seeds: list[int]) -> int:
    """Return one seed of 31 bits that depends on all of `seeds`."""
    return int(np.random.SeedSequence(seeds).generate_state(1)[0]) >> 1


def _int32(seed: int) -> int:
    return seed if seed < _INT32_LIMIT else _mix([seed])
