"""The random numbers of a rollout. Each is a hash of its env's seed and step count, and of nothing else.

So they are the same however envs are divided into batches, or steps into rollouts.
"""

from __future__ import annotations

import math

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB)))
_LAST_SHIFT, _HALF, _LOW_HALF = np.uint64(31), np.uint64(32), np.uint64(0xFFFFFFFF)


def mix(words: np.ndarray) -> np.ndarray:
    """Scramble an array of uint64 in place, as the generator SplitMix64 does, and return it."""
    for shift, factor in _ROUNDS:
        words ^= words >> shift
        words *= factor
    words ^= words >> _LAST_SHIFT
    return words


def streams(seeds: np.ndarray, numbers: np.ndarray | int) -> np.ndarray:
    """Return the seeds of independent streams, such as one for each agent. Both arguments broadcast."""
    return mix(seeds + (np.array(numbers, np.uint64, ndmin=1) + np.uint64(1)) * _GOLDEN)


def draw(kind: str, seeds: np.ndarray, counts: np.ndarray, steps: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return float32 of shape `[steps, rows, *shape]`, for rows that have taken `counts` steps before."""
    each_step = streams(seeds, counts + np.arange(steps, dtype=np.uint64)[:, None])
    words = streams(each_step[..., None], np.arange(math.prod(shape))).reshape(steps, len(seeds), *shape)
    if kind == "uniform":  # With more bits, some would be rounded up to 1.
        return (words >> np.uint64(40)).astype(np.float32) * np.float32(2**-24)
    exponential = -np.log(((words >> _HALF).astype(np.float64) + 0.5) * 2.0**-32)
    if kind == "gumbel":
        return -np.log(exponential).astype(np.float32)
    angles = (words & _LOW_HALF).astype(np.float32) * np.float32(2 * math.pi * 2**-32)
    return np.sqrt(2 * exponential).astype(np.float32) * np.cos(angles)  # Box and Muller's method.
