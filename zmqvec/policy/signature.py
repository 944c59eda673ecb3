"""What a model takes and gives, and how that fits an env's spaces."""

from __future__ import annotations

import enum
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from zmqvec.errors import ProtocolError, printable
from zmqvec.protocol.leaves import Column, FlatSpace, Leaf

NOISE_KINDS = ("normal", "uniform", "gumbel")  # An input `KIND:NUMBER` stands for a random node.
WATCHED = "watched:"  # An output `watched:NUMBER` is only checked for NaN.
_KEPT_RECORDS = 8
_BYTES_TO_DRAW = 48  # Of the arrays that one random number passes through.


class Tensor(NamedTuple):
    """One env's row of an input or an output."""

    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype} [{', '.join(['envs', *map(str, self.shape)])}]"


class Signature:
    """A model's inputs and outputs, sorted by what their names say. Raises ValueError.

    Attributes:
        states: By the name after `state.`.
        extras: The outputs that the caller gets as they are.
    """

    def __init__(self, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.obs, self.actions = _under("obs", inputs), _under("action", outputs)
        self.noise = {name: each for name, each in inputs.items() if name.partition(":")[0] in NOISE_KINDS}
        self.states = {name[6:]: each for name, each in inputs.items() if name.startswith("state.")}
        if unknown := inputs.keys() - {*self.obs, *self.noise, *(f"state.{name}" for name in self.states)}:
            raise ValueError(
                f"the model has the input {_listed(unknown)}. Name its inputs `obs`, or `obs.KEY` for the "
                "parts of a Dict or a Tuple, and `state.NAME` for recurrent state"
            )
        if not self.actions:
            raise ValueError(
                f"the model gives {_listed(outputs)}. Name one output `action`, or `action.KEY` for each "
                "part of a Dict or a Tuple"
            )
        following = {name[11:]: each for name, each in outputs.items() if name.startswith("next_state.")}
        for name in sorted({*self.states, *following}):
            if (given := self.states.get(name)) != (made := following.get(name)):
                name = printable(name, 80)
                raise ValueError(
                    f"the input `state.{name}` and the output `next_state.{name}` must be alike, but they "
                    f"are {given or 'missing'} and {made or 'missing'}"
                )
        self.extras = {
            name: each
            for name, each in outputs.items()
            if name not in self.actions and not name.startswith(("next_state.", WATCHED))
        }

    def shown(self) -> dict[str, str]:
        """Return the inputs and outputs that the model's author named, in words."""
        states = {f"state.{name}": each for name, each in self.states.items()}
        return {name: str(each) for name, each in (self.obs | states | self.actions | self.extras).items()}


class ActionLeaf(NamedTuple):
    """One part of the action, and the model's output for it."""

    name: str
    numbers: list[int]  # Of the leaf in the action space, for each agent.
    space: Any
    low: np.ndarray
    high: np.ndarray
    dtype: np.dtype  # What the env gets.
    returned: Tensor  # What the caller gets.

    def clip(self, sampled: np.ndarray) -> np.ndarray:
        """Return new actions that lie in the space, also in place of NaN."""
        return np.fmin(np.fmax(sampled, self.low), self.high).astype(self.dtype, copy=False)


class Fit:
    """Which leaves of the spaces a model's inputs and outputs stand for. Raises ValueError if it has no fit.

    Args:
        agents: Of a game whose agents each get a row of the model. Otherwise an env has one row.

    Attributes:
        rows: How many an env has.
        obs: For each of the model's observations, the number of its leaf for each agent.
    """

    def __init__(
        self, signature: Signature, observations: FlatSpace, actions: FlatSpace, agents: Sequence[Any] = ()
    ) -> None:
        self.signature, self.observations, self.rows = signature, observations, len(agents) or 1
        seen, self.action_space, self.by_agent = _by_name("obs", observations, agents), actions, bool(agents)
        self._records: dict[int, np.dtype] = {}
        self.obs = {
            name: _numbers(name, tensor, seen, observations) for name, tensor in signature.obs.items()
        }
        wanted = _by_name("action", actions, agents)
        if missing := wanted.keys() - signature.actions.keys():
            raise ValueError(
                f"the action space needs the output {_listed(missing)}, but the model gives "
                f"{_listed(signature.actions)}"
            )
        self.actions = [
            _action_leaf(name, tensor, _numbers(name, tensor, wanted, actions), actions)
            for name, tensor in signature.actions.items()
        ]

    def record(self, steps: int) -> np.dtype:
        """Return the layout of all that a rollout has for one env beside its steps' results.

        That is its episode's return and length, its observation and its state before the first step, and
        its state after the last. The rest is by step and agent.
        """
        if steps not in self._records:
            self._records = dict([*self._records.items()][-_KEPT_RECORDS:]) | {steps: self._record(steps)}
        return self._records[steps]

    def _record(self, steps: int) -> np.dtype:
        each_step, each_agent = (steps, self.rows), (self.rows,)
        fields: list[Any] = [("return", "<f8"), ("length", "<i8"), ("valid", bool, each_step)]
        fields += [
            (f"obs.{number}", leaf.dtype, leaf.shape)
            for number, leaf in enumerate(self.observations.leaves)
            if leaf.dtype is not None
        ]
        for prefix, tensors, first in (
            ("", {leaf.name: leaf.returned for leaf in self.actions}, each_step),
            ("outputs.", self.signature.extras, each_step),
            ("state.", self.signature.states, each_agent),
            ("next_state.", self.signature.states, each_agent),
        ):
            fields += [(prefix + name, each.dtype, first + each.shape) for name, each in tensors.items()]
        return np.dtype(fields)

    def record_bytes(self, steps: int) -> int:
        """Return the size of `record(steps)`, which may be too large to make."""
        fixed = self.record(0).itemsize
        return fixed + steps * (self.record(1).itemsize - fixed)

    def row_bytes(self) -> int:
        """Return about how much memory one row of the model's inputs and outputs needs."""
        signature = self.signature
        tensors = [*signature.inputs.values(), *signature.outputs.values()]
        drawn = sum(math.prod(each.shape) for each in signature.noise.values())
        return 4 * sum(each.nbytes for each in tensors) + _BYTES_TO_DRAW * drawn

    def columns(self, clipped: Sequence[np.ndarray]) -> list[Column]:
        """Return a column for each leaf of the action space. `clipped` has the agents side by side."""
        columns: list[Any] = [None] * len(self.action_space.leaves)
        for leaf, actions in zip(self.actions, clipped, strict=True):
            for agent, number in enumerate(leaf.numbers):
                columns[number] = actions[agent :: self.rows]
        return columns

    def played(self, records: np.ndarray) -> list[Column]:
        """Return the actions that the envs got in a rollout, as the leaves of a request for its steps."""
        by_step = (records[leaf.name].swapaxes(0, 1) for leaf in self.actions)
        return self.columns(
            [
                leaf.clip(actions.reshape(-1, *leaf.returned.shape))
                for leaf, actions in zip(self.actions, by_step, strict=True)
            ]
        )

    def sampled(self, by_step: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Return each leaf of the action space, from the model's actions by step, env and agent."""
        found = {
            number: by_step[leaf.name][:, :, agent]
            for leaf in self.actions
            for agent, number in enumerate(leaf.numbers)
        }
        return [found[number] for number in range(len(found))]

    def as_fields(self, records: np.ndarray) -> dict[str, Any]:
        """Return records as the fields of a reply in protocol 1."""
        fields: dict[str, Any] = {"outputs": {}, "state": {}, "next_state": {}}
        fields["actions"] = self.action_space.as_field(
            self.sampled({leaf.name: records[leaf.name].swapaxes(0, 1) for leaf in self.actions})
        )
        for path, column in self._field_views(records):
            (fields[path[0]] if len(path) > 1 else fields)[path[-1]] = column
        return fields

    def from_fields(self, fields: dict[str, Any], steps: int, envs: int) -> np.ndarray:
        """Return the records in a reply of protocol 1, less the observations. Raises ProtocolError."""
        records = np.zeros(envs, self.record(steps))
        actions = self.sampled({leaf.name: records[leaf.name].swapaxes(0, 1) for leaf in self.actions})
        paths = [("actions", *leaf.path) for leaf in self.action_space.leaves]
        for path, column in (*zip(paths, actions, strict=True), *self._field_views(records)):
            try:
                given: Any = functools.reduce(operator.getitem, path, fields)
            except (LookupError, TypeError):
                given = None
            if type(given) is not np.ndarray or (given.dtype, given.shape) != (column.dtype, column.shape):
                raise ProtocolError(
                    f"a rollout's `{leaf_name(path[0], path[1:])}` must be {column.dtype} {column.shape}"
                )
            column[...] = given
        return records

    def _field_views(self, records: np.ndarray) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
        """Yield all fields but the actions and observations, each as protocol 1 has it."""
        agents = slice(None) if self.by_agent else 0
        yield from ((("returns",), records["return"]), (("lengths",), records["length"]))
        yield ("valid",), records["valid"].swapaxes(0, 1)[:, :, agents]
        for name in self.signature.extras:
            yield ("outputs", name), records[f"outputs.{name}"].swapaxes(0, 1)[:, :, agents]
        for group, name in itertools.product(("state", "next_state"), self.signature.states):
            yield (group, name), records[f"{group}.{name}"][:, agents]


def leaf_name(prefix: str, path: Sequence[Any]) -> str:
    """Return a model's name for the leaf at `path`."""
    return ".".join([prefix, *(str(key.value if isinstance(key, enum.Enum) else key) for key in path)])


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: each for name, each in tensors.items() if name.partition(".")[0] == prefix}


def _listed(names: Iterable[str]) -> str:
    return printable(", ".join(f"`{name}`" for name in sorted(names)), 500) or "nothing"


def _by_name(prefix: str, space: FlatSpace, agents: Sequence[Any]) -> dict[str, list[int]]:
    """Return the numbers of a space's leaves by a model's names, each with one for every agent."""
    found: dict[str, list[int]] = {}
    for own in [(agent,) for agent in agents] or [()]:
        for number, leaf in enumerate(space.leaves):
            if leaf.path[: len(own)] == own:
                found.setdefault(leaf_name(prefix, leaf.path[len(own) :]), []).append(number)
    for name, numbers in found.items():
        if len(numbers) != max(len(agents), 1):
            raise ValueError(f"{_listed([name])} must name one part of the space, for each agent if any")
    if sum(map(len, found.values())) < len(space.leaves):
        raise ValueError("a game's spaces must have a part for each agent, and no other")
    return found


def _numbers(name: str, tensor: Tensor, by_name: dict[str, list[int]], space: FlatSpace) -> list[int]:
    if name not in by_name:
        raise ValueError(f"the model has {_listed([name])}, but the space has only {_listed(by_name)}")
    for number in by_name[name]:
        leaf: Leaf = space.leaves[number]
        if leaf.dtype is None or [*filter((1).__ne__, leaf.shape)] != [*filter((1).__ne__, tensor.shape)]:
            raise ValueError(
                f"the model's {_listed([name])} is {tensor}, which does not fit the space "
                f"{printable(str(leaf.pick(space.space)), 300)}"
            )
    return by_name[name]


def _action_leaf(name: str, tensor: Tensor, numbers: list[int], actions: FlatSpace) -> ActionLeaf:
    leaf = actions.leaves[numbers[0]]
    space, dtype = leaf.pick(actions.space), np.dtype(leaf.dtype)
    if any(actions.leaves[number].pick(actions.space) != space for number in numbers[1:]):
        raise ValueError("agents that share a policy need the same action space")
    returned = dtype
    low: Any
    high: Any
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
        if dtype.kind != "f":
            returned = tensor.dtype  # The space's own might not hold an action before it is clipped.
            if returned.kind == "f":
                raise ValueError(f"the model's {_listed([name])} is {tensor}, but {space} takes integers")
    elif isinstance(space, spaces.MultiBinary):
        low, high = 0, 1
    else:
        low = space.start
        high = low + (getattr(space, "nvec", None) if leaf.shape else space.n) - 1
    bounds = np.asarray(low, dtype), np.asarray(high, dtype)
    return ActionLeaf(name, numbers, space, *bounds, dtype, Tensor(returned, leaf.shape))
