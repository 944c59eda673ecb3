"""How far each env has come: its episode's return and length, and what a policy carries between rollouts."""

from __future__ import annotations

import math
import secrets
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import xxhash

from zmqvec.envs.autoreset import DONE, LOST, RUNNING, Mode
from zmqvec.envs.loop import add_rewards
from zmqvec.errors import ProtocolError
from zmqvec.policy.actor import Start, State
from zmqvec.protocol.arrays import CODES
from zmqvec.protocol.messages import count_field, field

_FOR_EVER = 1 << 62  # Steps, until an env that waits for a reset begins its next episode.


class Progress:
    """Reads only a step's rewards and flags, so it is the same for every kind of batch, and in the client.

    A reward that is an array counts as the sum of its parts.

    Attributes:
        states: By env, the recurrent state that its latest rollout left, if that was in this episode.
    """

    def __init__(self, size: int, mode: Mode) -> None:
        self._returns, self._lost = [0.0] * size, set[int]()
        # An episode's length is the steps of all envs together less its own start, which is later while the
        # env is between episodes. So a step of all envs has nothing to count for each.
        self._steps, self._starts = 0, [0] * size
        self._gap = 0 if mode.resets_at_once else 1 if mode.resets_next_step else _FOR_EVER
        self._seeds: list[int | None] = [None] * size
        self._counts = [0] * size
        self.states: dict[int, State] = {}

    def begin(self, envs: Sequence[int], state: int = RUNNING) -> None:
        """Start the episodes of `envs`. With DONE they are over, and with LOST they count for nothing."""
        start = self._steps + self._gap * (state == DONE)
        for env in envs:
            self._returns[env], self._starts[env] = 0.0, start
        (self._lost.update if state == LOST else self._lost.difference_update)(envs)
        if self.states:
            self._forget_states(envs)

    def seed(self, envs: Sequence[int], seeds: Sequence[int | None]) -> None:
        """Have the sampling of those envs that have a seed start over from it."""
        for env, seed in zip(envs, seeds, strict=True):
            if seed is not None:
                self._seeds[env], self._counts[env] = xxhash.xxh3_64_intdigest(hex(seed).encode()), 0

    def lose(self, envs: Sequence[int]) -> None:
        """Leave out the present episodes of `envs`, which a failure cut short."""
        self._lost.update(envs)

    def add_step(self, envs: Sequence[int], rewards: Any, *flags: Any) -> Collection[float]:
        """Add a step, with a row for each of `envs`. Return the returns of the episodes that it ended.

        Args:
            rewards, flags: Memoryviews of one float, and of the two bools, for each row.
        """
        ended, starts = add_rewards(self._returns, envs, rewards, *flags), self._starts
        if len(envs) == len(starts):
            self._steps += 1
        else:
            for env in envs:
                starts[env] -= 1
        for env in ended:
            starts[env] = self._steps + self._gap
        if self.states:
            self._forget_states([env for env in envs if starts[env] >= self._steps])
        if not self._lost:
            return ended.values()
        finished = [own for env, own in ended.items() if env not in self._lost]
        self._lost.difference_update(ended)
        return finished

    def forget_absent(self, envs: Sequence[int], active: Any) -> None:
        """Zero the states of the agents that do not act in these games' next step, since they have ended."""
        for env, acting in zip(envs, map(np.asarray, active), strict=True):
            if (state := self.states.get(env)) and not acting.all():
                self.states[env] = {name: rows.copy() for name, rows in state.items()}
                for rows in self.states[env].values():
                    if rows.shape[:1] == acting.shape:  # Or else the whole game has one state.
                        rows[~acting] = 0

    def _forget_states(self, envs: Collection[int]) -> None:
        for env in envs:
            self.states.pop(env, None)

    def before_rollout(self, envs: Sequence[int]) -> Start:
        lengths = [self._steps - self._starts[env] for env in envs]
        return Start(
            [*map(self._seed_of, envs)],
            [*map(self._counts.__getitem__, envs)],
            [*map(self.states.get, envs)],
            [*map(self._returns.__getitem__, envs)],
            [max(length, 0) for length in lengths],
            [length < 0 or env in self._lost for env, length in zip(envs, lengths, strict=True)],
        )

    def after_rollout(self, envs: Sequence[int], records: np.ndarray) -> None:
        """Take the envs' counts and states from a rollout, as `Fit.record` has it."""
        steps, names = records["valid"].shape[1], records.dtype.names or ()
        for env in envs:
            self._counts[env] += steps
        if states := {name[11:]: records[name].copy() for name in names if name.startswith("next_state.")}:
            for row, env in enumerate(envs):
                self.states[env] = {name: column[row] for name, column in states.items()}
        elif self.states:
            self._forget_states(envs)

    def _seed_of(self, env: int) -> int:
        if (seed := self._seeds[env]) is None:
            seed = self._seeds[env] = secrets.randbits(64)
        return seed

    def sampling(self, env: int) -> dict[str, Any]:
        """Return what an env's next samples depend on. The seed is None if none has been given or drawn."""
        return {"seed": self._seeds[env], "count": self._counts[env], "policy_state": self.states.get(env)}

    def set_sampling(self, env: int, given: dict[str, Any]) -> None:
        """Take what `sampling` or `saved` gave. Raises ProtocolError, and then changes nothing."""
        count = count_field(given, "count", 0, _FOR_EVER, 0)
        state = field(given, "policy_state", dict, {})
        if not all(type(each) is np.ndarray and each.dtype in CODES for each in state.values()):
            raise ProtocolError("each item of `policy_state` must be an array of numbers")
        if given.get("seed") is not None:
            self._seeds[env] = count_field(given, "seed", 0, (1 << 64) - 1)
        self._counts[env] = count
        self._forget_states([env])
        if state:
            self.states[env] = state

    def saved(self, env: int) -> dict[str, Any]:
        """Return all that is known of an env. Snapshots hold this, so its names must stay."""
        self._seed_of(env)
        length = max(self._steps - self._starts[env], 0)
        return {"return": self._returns[env], "length": length, **self.sampling(env)}

    def take_up(self, env: int, saved: dict[str, Any], state: int) -> None:
        """Go on from what `saved` gave, of which an older snapshot has less. Raises ProtocolError."""
        self.begin([env], state)
        self._returns[env], self._seeds[env] = field(saved, "return", float, 0.0), None
        self._starts[env] -= count_field(saved, "length", 0, _FOR_EVER, 0) * (state != DONE)
        self.set_sampling(env, saved)


def summed(rewards: np.ndarray, axes: int = 1) -> np.ndarray:
    """Return one number for each reward. The first `axes` are those of the rewards."""
    if rewards.ndim == axes:
        return rewards
    with np.errstate(all="ignore"):  # Rewards may be infinite.
        return rewards.sum(tuple(range(axes, rewards.ndim)))


def finite_sum(returns: Collection[float]) -> float:
    """Add up the returns that are finite, since one that is not would spoil a running total for good."""
    total = sum(returns)
    return total if math.isfinite(total) else sum(filter(math.isfinite, returns))
