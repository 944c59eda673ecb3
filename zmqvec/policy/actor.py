"""The loop of a rollout: run the model, check and clip its actions, step, and keep what the caller gets.

Runners use it, and so does a client whose workers may not. Both get the same bits, because of two rules:

- Random numbers depend only on each env's seed and count, as `noise.py` says.
- Env `i` has a row of the model that is `i` modulo 4, and the rows are padded to a multiple of 4. Vectorised
  sums and logarithms differ in the last bit between the lanes of a register and the values left over.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces

from zmqvec.errors import printable
from zmqvec.policy import noise
from zmqvec.policy.buffers import aligned_zeros
from zmqvec.policy.signature import WATCHED, Fit
from zmqvec.protocol.leaves import Column

if TYPE_CHECKING:
    from zmqvec.policy.loaded import Loaded

_LANES = 4
_NOISE_AT_ONCE = 1 << 14  # Values. More would not fit the cache.

State = dict[str, np.ndarray]  # One env's recurrent state by name, each with a row for each agent.
# Takes a step's number and actions. Gives the observations, terminations and truncations; for games, which
# agents act next; and which envs ignored the step because they were lost. The last two may be None.
Step = Callable[[int, list[Column]], tuple[list[Column], np.ndarray, np.ndarray, Any, Any]]


class Start(NamedTuple):
    """Where some envs stand before a rollout. Each field has an item for each."""

    seeds: list[int]
    counts: list[int]  # Of the steps that rollouts have taken since the seed was given.
    states: list[State | None]
    returns: list[float]
    lengths: list[int]
    idle: list[bool]  # Its next step ignores the action.


class PolicyError(ValueError):
    """The policy has failed in the middle of a rollout, for the envs at these positions."""

    def __init__(self, message: str, positions: Sequence[int]) -> None:
        super().__init__(message)
        self.positions = positions


class Actor:
    """Runs one model for some envs. Making it raises ValueError if the model cannot be loaded.

    Args:
        env_ids: Their numbers in the whole vector.
        resets_at_once, freezes: What the autoreset mode does when an episode ends.
        most_bytes: It raises MemoryError if its own arrays would take more.
    """

    def __init__(
        self,
        model: Loaded,
        fit: Fit,
        env_ids: Sequence[int],
        resets_at_once: bool,
        freezes: bool,
        most_bytes: float = math.inf,
    ) -> None:
        self._fit, self._resets_at_once, self._freezes = fit, resets_at_once, freezes
        self._envs, signature = len(env_ids), model.signature
        numbers = (np.array(env_ids)[:, None] * fit.rows + np.arange(fit.rows)).ravel()
        self._rows, self._size = rows, size = _place(numbers)
        if size * fit.row_bytes() > most_bytes:
            raise MemoryError
        self._inputs, _ = aligned_zeros(signature.inputs, (size,))
        self._outputs, self._floats = aligned_zeros(signature.outputs, (size,))
        self._model, self._run = model, model.bound(size, self._inputs, self._outputs)
        self._seen = [
            (
                self._inputs[name].reshape(size, *fit.observations.leaves[number].shape),
                rows if fit.rows == 1 else np.arange(size)[rows][agent :: fit.rows],
                number,
            )
            for name, leaves in fit.obs.items()
            for agent, number in enumerate(leaves)
        ]
        self._sampled = [
            (
                leaf,
                self._outputs[leaf.name].reshape(size, *leaf.returned.shape),
                isinstance(leaf.space, spaces.Box),
            )
            for leaf in fit.actions
        ]
        self._states = [
            (self._inputs[f"state.{name}"], self._outputs[f"next_state.{name}"]) for name in signature.states
        ]

    def run(self, start: Start, obs: list[Column], active: Any, steps: int, step: Step) -> np.ndarray:
        """Take the steps, and return a record for each env, as `Fit.record` has it. Raises PolicyError.

        Args:
            obs, active: As `step` would have given them last.
        """
        fit, rows = self._fit, self._rows
        records = self._begin(start, obs, steps)
        kept = {leaf.name: sampled for leaf, sampled, _ in self._sampled}
        kept |= {f"outputs.{name}": self._outputs[name] for name in fit.signature.extras}
        history = [(np.empty((steps, *each.shape), each.dtype), each) for each in kept.values()]
        idle, absent = np.zeros((steps + 1, self._envs), bool), np.zeros((steps, self._envs, fit.rows), bool)
        idle[0] = start.idle
        for number, _ in enumerate(self._fill_noise(start, steps)):
            for buffer, own, leaf in self._seen:
                buffer[own] = obs[leaf]
            if active is not None:
                np.logical_not(active, out=absent[number])
            clipped, suspect = self._act()
            if suspect:
                self._blame(~(idle[number, :, None] | absent[number]).ravel(), clipped, number)
            for column, buffer in history:
                column[number] = buffer
            obs, terminations, truncations, active, lost = step(number, fit.columns(clipped))
            if lost is not None:
                idle[number] |= lost
            if not self._resets_at_once:
                np.logical_or(terminations, truncations, out=idle[number + 1])
                if self._freezes:
                    idle[number + 1] |= idle[number]
            if self._states:
                over = terminations | truncations if self._resets_at_once else idle[number]
                self._carry_states((over[:, None] | absent[number]).ravel())
        records["valid"] = ~(idle[:steps, :, None] | absent).swapaxes(0, 1)
        columns = {name: column[:, rows] for name, (column, _) in zip(kept, history, strict=True)}
        columns |= {leaf.name: leaf.clip(columns[leaf.name]) for leaf, _, box in self._sampled if not box}
        for name, column in columns.items():
            records[name] = column.reshape(steps, self._envs, fit.rows, *column.shape[2:]).swapaxes(0, 1)
        self._keep_states(records, "next_state")
        return records

    def _begin(self, start: Start, obs: list[Column], steps: int) -> np.ndarray:
        fit = self._fit
        records = np.zeros(self._envs, fit.record(steps))
        records["return"], records["length"] = start.returns, start.lengths
        for number, leaf in enumerate(fit.observations.leaves):
            if leaf.dtype is not None:
                records[f"obs.{number}"] = obs[number]
        for buffer, _, leaf_number in self._seen:
            buffer[:] = obs[leaf_number][0]  # Zeros in the padding could give NaN, which costs time.
        if wanted := {
            name: (each.dtype, (fit.rows, *each.shape)) for name, each in fit.signature.states.items()
        }:
            zeros = {name: np.zeros(shape, dtype) for name, (dtype, shape) in wanted.items()}
            states = [
                own
                if own and {name: (each.dtype, each.shape) for name, each in own.items()} == wanted
                else zeros
                for own in start.states
            ]
            for name in wanted:
                self._inputs[f"state.{name}"][self._rows] = np.concatenate([own[name] for own in states])
        self._keep_states(records, "state")
        return records

    def _keep_states(self, records: np.ndarray, prefix: str) -> None:
        for name in self._fit.signature.states:
            field = records[f"{prefix}.{name}"]
            field[:] = self._inputs[f"state.{name}"][self._rows].reshape(field.shape)

    def _fill_noise(self, start: Start, steps: int) -> Iterator[None]:
        """Put each step's random numbers into the inputs, and yield."""
        agents, tensors = self._fit.rows, self._fit.signature.noise
        seeds, counts = np.zeros((2, self._size), np.uint64)
        seeds[self._rows] = noise.streams(
            np.array(start.seeds, np.uint64)[:, None], np.arange(agents)
        ).ravel()
        counts[self._rows] = np.repeat(np.array(start.counts, np.uint64), agents)
        at_once = (
            _NOISE_AT_ONCE // (self._size * sum(math.prod(each.shape) for each in tensors.values()) + 1) + 1
        )
        for first in range(0, steps, at_once):
            size, taken = min(at_once, steps - first), counts + np.uint64(first)
            drawn = [
                (
                    self._inputs[name],
                    noise.draw(name.partition(":")[0], noise.streams(seeds, n), taken, size, each.shape),
                )
                for n, (name, each) in enumerate(tensors.items())
            ]
            for number in range(size):
                for buffer, values in drawn:
                    buffer[:] = values[number]
                yield

    def _act(self) -> tuple[list[np.ndarray], bool]:
        """Return the actions for the envs, and whether any row has a NaN or an action outside its space."""
        try:
            self._run()
        except ValueError as error:
            raise PolicyError(f"the policy failed: {error}", range(self._envs)) from None
        clipped, suspect = [], False
        for values in self._floats:
            suspect |= math.isnan(np.maximum.reduce(values))
        for leaf, buffer, is_box in self._sampled:
            clipped.append(actions := leaf.clip(sampled := buffer[self._rows]))
            suspect |= not is_box and b"\1" in (actions != sampled).tobytes()
        return clipped, suspect

    def _blame(self, acting: np.ndarray, clipped: list[np.ndarray], step: int) -> None:
        """Raise PolicyError if the fault is in a row whose action counts."""

        def rows_with(fault: np.ndarray) -> list[int]:
            return np.flatnonzero(fault.reshape(len(acting), -1).any(1) & acting).tolist()

        def error(what: str, rows: list[int]) -> PolicyError:
            positions = sorted({row // self._fit.rows for row in rows})
            return PolicyError(f"the policy gave {what}, in step {step} of a rollout", positions)

        for name, buffer in self._outputs.items():
            if buffer.dtype.kind == "f" and (rows := rows_with(np.isnan(buffer[self._rows]))):
                where = "what it chooses by" if name.startswith(WATCHED) else f"`{printable(name, 80)}`"
                raise error(f"NaN in {where}", rows)
        for (leaf, buffer, is_box), actions in zip(self._sampled, clipped, strict=True):
            if not is_box and (rows := rows_with(actions != (own := buffer[self._rows]))):
                raise error(f"{own[rows[0]]} as `{leaf.name}`, which is outside {leaf.space}", rows)

    def _carry_states(self, restarting: np.ndarray) -> None:
        zeroed = np.arange(self._size)[self._rows][restarting] if b"\1" in restarting.tobytes() else None
        for state, following in self._states:
            state[self._rows] = following[self._rows]
            if zeroed is not None:
                state[zeroed] = 0


def _place(numbers: np.ndarray) -> tuple[Any, int]:
    """Return an index of the model's rows for these numbers, and how many rows the model needs."""
    rows = numbers % _LANES
    for own in [rows == lane for lane in range(_LANES)]:
        rows[own] += _LANES * np.arange(np.count_nonzero(own))
    in_order = rows.tolist() == [*range(len(rows))]
    return slice(len(rows)) if in_order else rows, (int(rows.max()) // _LANES + 1) * _LANES
