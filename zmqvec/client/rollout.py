"""`zmqvec.Rollout`: what some envs did under a policy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from zmqvec.envs.progress import summed

EPISODE = np.dtype([("env", np.int64), ("step", np.int64), ("return", np.float64), ("length", np.int64)])


@dataclass(eq=False, repr=False)
class Rollout:
    """What T calls of `step` would have returned for a policy's actions. Its arrays are the caller's own.

    Attributes:
        obs: `[T + 1, n, ...]`, in the space's dicts and tuples. The policy saw `obs[t]` in step `t`.
        actions: `[T, n, ...]`, as they were sampled. The envs got those of a Box clipped to its bounds.
        rewards, terminations, truncations: `[T, n]`.
        outputs: The model's other outputs by name, each `[T, n, ...]`.
        valid: `[T, n]`. False where the action was ignored: in a step that only reset its env, or was frozen
            or lost. Leave those steps out of a loss.
        infos: Each step's, built when it is read.
        episodes: A structured array with the `env`, `step`, `return` and `length` of each episode that ended.
        state, next_state: The recurrent state by name, before the first step and after the last.
        version: That of the policy.
    """

    __module__ = "zmqvec"

    obs: Any
    actions: Any
    rewards: Any
    terminations: Any
    truncations: Any
    outputs: dict[str, Any]
    valid: Any
    infos: Sequence[Any]
    episodes: np.ndarray
    state: dict[str, Any]
    next_state: dict[str, Any]
    version: int

    def __repr__(self) -> str:
        steps, envs = self.valid.shape
        return f"<zmqvec.Rollout of {steps} steps of {envs} envs, by version {self.version} of its policy>"


def find_episodes(
    rewards: np.ndarray, ended: np.ndarray, valid: np.ndarray, returns: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Return the episodes that ended in some steps, in order, less those that were lost. `env` is a column.

    Args:
        returns, lengths: Of each column's episode before the first step. They become those after the last.
    """
    steps, columns = ended.shape
    ends, earned, taken = np.ones((columns, steps + 1), bool), *np.zeros((2, columns, steps + 1))
    ends[:, :steps], earned[:, :steps], taken[:, :steps] = ended.T, summed(rewards, 2).T, valid.T
    if not len(lasts := np.flatnonzero(ends)):
        return np.zeros(0, EPISODE)
    found, firsts = np.zeros(len(lasts), EPISODE), np.append(0, lasts[:-1] + 1)
    with np.errstate(all="ignore"):  # Rewards may be infinite.
        earned[:, 0] += returns
        taken[:, 0] += lengths
        found["return"], found["length"] = (np.add.reduceat(each.ravel(), firsts) for each in (earned, taken))
    found["env"], found["step"] = np.divmod(lasts, steps + 1)
    unfinished, found = found[found["step"] == steps], found[found["step"] < steps]
    returns[:], lengths[:] = unfinished["return"], unfinished["length"]
    found = found[valid[found["step"], found["env"]]]
    return found[found["step"].argsort(kind="stable")]
