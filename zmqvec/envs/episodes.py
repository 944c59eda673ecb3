"""What replay needs to know of an episode: the random state at its start, and a digest of all of it."""

from __future__ import annotations

import random
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from zmqvec.table.leaves import Column
from zmqvec.table.steps import Steps

_OUTCOME = struct.Struct("<d??")


class Episode(NamedTuple):
    start: Any
    options: dict[str, Any] | None
    digest: int
    actions: list[tuple[list[Column], int]]  # Chunks of columns, each with its number of steps.


def capture_start(env: Any, seed: int | None) -> dict[str, Any]:
    """Call this just before a reset."""
    return {"seed": seed, "rng": env.unwrapped.np_random.bit_generator.state}


def seed_globals(seed: int) -> None:
    random.seed(seed)
    # NumPy's global generator takes 32 bits at a time.
    words = [(seed >> shift) & 0xFFFFFFFF for shift in range(0, seed.bit_length(), 32)]
    np.random.seed(seed if seed < 1 << 32 else words)


def digest_value(value: Any, digest: int) -> int:
    """Fold a value of any space into a digest, the same way in every process."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return zlib.crc32(value.tobytes(), digest)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | np.ndarray):
        for item in value:
            digest = digest_value(item, digest)
        return digest
    return zlib.crc32(ascii(value).encode(), digest)


class Digests:
    """The running digest of each env's episode: its observations as sent, its rewards and its flags."""

    def __init__(self, size: int) -> None:
        self.values = [0] * size

    def add(
        self, env: int, out: list[Column], row: int, reward: float, terminated: bool, truncated: bool
    ) -> None:
        digest = zlib.crc32(_OUTCOME.pack(reward, terminated, truncated), self.values[env])
        for column in out:
            digest = (
                digest_value(column[row], digest) if type(column) is list else zlib.crc32(column[row], digest)
            )
        self.values[env] = digest

    def add_steps(self, envs: Sequence[int], steps: Steps, passed: list[int]) -> None:
        """As `add`, for every row but the `passed` ones, and give `steps` the digests of all."""
        before = [*map(self.values.__getitem__, envs)]
        outcomes = map(
            _OUTCOME.pack, steps.rewards.tolist(), steps.terminations.tolist(), steps.truncations.tolist()
        )
        digests = map(zlib.crc32, outcomes, before)
        for column in steps.obs:
            digests = map(digest_value if type(column) is list else zlib.crc32, column, digests)
        after = [*digests]
        for row in passed:
            after[row] = before[row]
        for env, digest in zip(envs, after, strict=True):
            self.values[env] = digest
        steps.digests = np.array(after, np.uint32)
