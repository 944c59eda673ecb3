"""From the `seed` of a reset to one seed per env."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from zmqvec.client.options import check_seed


def expand(seed: Any, env_ids: Sequence[int], *, big: bool) -> list[int | None]:
    """Return the seed of each of `env_ids`. Unless `big`, the workers take 64 bits at most."""
    seeds: list[int | None]
    if seed is None:
        return [None] * len(env_ids)
    if isinstance(seed, np.random.SeedSequence):
        seeds = [_child_seed(seed, env, 4 if big else 2) for env in env_ids]
    elif isinstance(seed, list | tuple | range) or (isinstance(seed, np.ndarray) and seed.ndim):
        if len(seed) != len(env_ids):
            raise ValueError(
                f"If seeds are passed as a list the length must match num_envs={len(env_ids)} "
                f"but got length={len(seed)}."
            )
        seeds = [None if each is None else check_seed(each) for each in seed]
    else:
        first = check_seed(seed[()] if isinstance(seed, np.ndarray) else seed)
        seeds = [first + env for env in env_ids]
    if not big and any(each is not None and each >= 1 << 64 for each in seeds):
        raise ValueError("a worker of this env takes seeds below 2**64 only")
    return seeds


def _child_seed(parent: np.random.SeedSequence, env: int, words: int) -> int:
    # The same as `parent.spawn`, without changing the parent: one SeedSequence always gives one run.
    child = np.random.SeedSequence(
        parent.entropy, spawn_key=(*parent.spawn_key, env), pool_size=parent.pool_size
    )
    return int.from_bytes(child.generate_state(words).astype("<u4").tobytes(), "little")
