"""What replay needs to know of an episode: the random state at its start, and a digest of all of it."""

from __future__ import annotations

import random
import struct
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from zmqvec.envs.output import Output
from zmqvec.protocol.decode import generator
from zmqvec.protocol.leaves import Column

_hash = xxhash.xxh3_64_intdigest  # It takes some bytes and the digest so far.
_OUTCOME = struct.Struct("<d??")
_NO_REWARD = np.zeros(())


def capture_start(env: Any, seed: int | None) -> dict[str, Any]:
    """Return what `rewind` needs. Call this just before a reset."""
    rng = getattr(env.unwrapped, "np_random", None)
    if isinstance(rng, np.random.Generator):
        state: Any = rng.bit_generator.state
        if state["bit_generator"] != "PCG64":
            return {"seed": seed, "rng": state}
        # Gymnasium's own kind. Its numbers are too large for msgpack, and an extension is slow at both ends.
        numbers = [*map(hex, state["state"].values())]
        return {"seed": seed, "pcg64": [*numbers, state["has_uint32"], state["uinteger"]]}
    if isinstance(rng, np.random.RandomState):
        return {"seed": seed, "random_state": rng.get_state(legacy=False)}
    if type(rng) is random.Random:
        version, words, gauss = rng.getstate()
        return {"seed": seed, "random": [version, np.array(words, np.uint32), gauss]}
    return {"seed": seed}  # The digest will tell whether that was enough.


def rewind(env: Any, start: dict[str, Any]) -> None:
    """Give an env the generator that `capture_start` found."""
    env = env.unwrapped
    if "pcg64" in start:
        position, stream, has_half, half = start["pcg64"]
        state = {"bit_generator": "PCG64", "state": {"state": int(position, 16), "inc": int(stream, 16)}}
        env.np_random = generator(state | {"has_uint32": has_half, "uinteger": half})
    elif "rng" in start:
        env.np_random = generator(start["rng"])
    elif "random_state" in start:
        bits = generator(start["random_state"]).bit_generator  # This checks the state.
        # An engine may hold the env's generator too, so one of the right kind is changed in place.
        if not isinstance(getattr(env, "np_random", None), np.random.RandomState):
            env.np_random = np.random.RandomState(bits)
        env.np_random.set_state(start["random_state"])
    elif "random" in start:
        version, words, gauss = start["random"]
        if not isinstance(getattr(env, "np_random", None), random.Random):
            env.np_random = random.Random()
        env.np_random.setstate((version, tuple(words.tolist()), gauss))


class Digests:
    """Running digests of what each env gave: its observations as sent, its rewards and its flags.

    Attributes:
        values: Of each env's episode.
        earlier: Of all its episodes before that one.
    """

    def __init__(self, size: int) -> None:
        self.values, self.earlier = [0] * size, [0] * size

    def start(self, env: int, obs: list[Column], row: int) -> None:
        """Begin an episode with the observation in this row."""
        self.earlier[env] = _hash(self.values[env].to_bytes(8, "little"), self.earlier[env])
        self.values[env] = 0
        self.add(env, obs, row, _NO_REWARD, False, False)

    def add(
        self, env: int, obs: list[Column], row: int, reward: np.ndarray, terminated: Any, truncated: Any
    ) -> None:
        own = [column[row : row + 1] for column in obs]
        (self.values[env],) = self._after([self.values[env]], own, reward[None], [terminated], [truncated])

    def add_steps(self, envs: Sequence[int], out: Output, rewards: np.ndarray, unstepped: list[int]) -> None:
        """Add every row but the `unstepped` ones, and give `out` the digests of all."""
        before = [*map(self.values.__getitem__, envs)]
        after = self._after(before, out.obs, rewards, out.terminations.tolist(), out.truncations.tolist())
        for row in unstepped:
            after[row] = before[row]
        deque(map(self.values.__setitem__, envs, after), 0)  # Runs the assignments without a Python loop.
        assert out.digests is not None
        out.digests[:] = after

    def _after(
        self,
        digests: Any,
        obs: list[Column],
        rewards: np.ndarray,
        terminated: list[Any],
        truncated: list[Any],
    ) -> list[int]:
        if rewards.ndim > 1:
            obs, rewards = [*obs, rewards], np.zeros(len(rewards))
        digests = map(_hash, map(_OUTCOME.pack, rewards.tolist(), terminated, truncated), digests)
        for column in obs:
            digests = map(self._fold if type(column) is list else _hash, column, digests)
        return [*digests]

    def _fold(self, value: Any, digest: int) -> int:
        """Fold a value of any space into a digest, the same way in every process."""
        if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
            return _hash(value.tobytes(), digest)
        if isinstance(value, Mapping):
            value = list(value.values())
        if isinstance(value, list | tuple | np.ndarray):
            for item in value:
                digest = self._fold(item, digest)
            return digest
        return _hash(ascii(value).encode(), digest)
