"""A small ONNX model that fits any spaces of arrays, written field by field as onnx.proto numbers them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from zmqvec.conformance import spaces
from zmqvec.conformance.spaces import Path, Space
from zmqvec.conformance.verdicts import Skip

_FLOAT, _INT64 = 1, 7  # ONNX's numbers for dtypes.
_INT_ATTRIBUTE = 2
_IR_VERSION, _OPSET = 8, 17
_MOST_SEEN, _MOST_CHOICES, _MOST_ACTION_VALUES = 8, 1024, 1 << 16


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _message(*fields: tuple[int, int | str | bytes]) -> bytes:
    """Return a protobuf message of these field numbers and values."""
    data = b""
    for number, value in fields:
        if isinstance(value, int):
            data += _varint(number << 3) + _varint(value)
        else:
            content = value.encode() if isinstance(value, str) else value
            data += _varint(number << 3 | 2) + _varint(len(content)) + content
    return data


def _declaration(name: str, dtype: int, shape: tuple[int, ...]) -> bytes:
    axes = [_message((2, "envs")), *(_message((1, size)) for size in shape)]
    tensor = _message((1, dtype), (2, _message(*((1, axis) for axis in axes))))
    return _message((1, name), (2, _message((1, tensor))))


def name_of(prefix: str, path: Path) -> str:
    return ".".join(map(str, (prefix, *path)))


class Model:
    """A policy that acts at random, and often outside the bounds of a Box. Checks may add to it.

    Its outputs are `draw`, a uniform number, and for each array of the observation `seen.KEY`, a few of its
    values. With a `state`, that counts the steps it has been carried through, and the output `age` shows it.

    Attributes:
        seen: For each array of the observation, which of its values that output has.
        outputs, states: The shape of one row of each, by name. All are float32.
    """

    def __init__(self, observations: Space, actions: Space, state: str = "", action_offset: int = 0) -> None:
        self._graph: list[tuple[int, bytes | str]] = [(2, "zmqvec check")]
        self.seen: dict[Path, np.ndarray] = {}
        self.outputs: dict[str, tuple[int, ...]] = {}
        self.states: dict[str, tuple[int, ...]] = {state: ()} if state else {}
        for path, layout in spaces.leaves(observations).items():
            if layout and layout[0].kind != "c" and (size := math.prod(layout[1])):
                self._flat = self.node("Flatten", self.input(name_of("obs", path), layout[1]))
                self.seen[path] = places = np.linspace(0, size - 1, min(size, _MOST_SEEN), dtype=np.int64)
                self.output(
                    name_of("seen", path), self.node("Gather", self._flat, places, axis=1), places.shape
                )
        if not self.seen:
            raise Skip("the observation space has no array for a model to read")
        self.output("draw", self.uniform())
        if state:
            self.output("age", self.input(f"state.{state}"))
            self._give(f"next_state.{state}", self.node("Add", f"state.{state}", np.float32(1)))
        for (path, space), layout in zip(
            spaces.leaf_spaces(actions).items(), spaces.leaves(actions).values(), strict=True
        ):
            if not layout or layout[0].kind == "c" or not 0 < math.prod(layout[1]) <= _MOST_ACTION_VALUES:
                raise Skip("the checker has no model for this action space")
            self._act(name_of("action", path), space, *layout, action_offset)

    def _act(self, name: str, space: Space, dtype: np.dtype, shape: tuple[int, ...], offset: int) -> None:
        if space["type"] == "Box":
            low, high = (space[bound].astype(float) for bound in ("low", "high"))
            reach = np.where(high / 2 - low / 2 < _MOST_CHOICES, high / 2 - low / 2, 1) * 2
            start, width = np.clip(0, low, high) - reach, 2 * reach
        else:
            start, count = spaces.choices(space)
            start, width = np.int64(start) + offset, np.minimum(np.int64(count), _MOST_CHOICES) - 0.01
        drawn = self.node("Mul", self.uniform(shape), np.float32(width))
        if dtype.kind == "f":
            self._give(name, self.node("Add", drawn, np.float32(start)), shape)
        else:
            self._give(
                name, self.node("Add", self.node("Cast", drawn, to=_INT64), np.int64(start)), shape, _INT64
            )

    def input(self, name: str, shape: tuple[int, ...] = ()) -> str:
        self._graph.append((11, _declaration(name, _FLOAT, shape)))
        return name

    def output(self, name: str, value: str, shape: tuple[int, ...] = ()) -> Model:
        self.outputs[name] = shape
        self._give(name, value, shape)
        return self

    def constant_output(self, name: str, number: float) -> Model:
        return self.output(name, self.node("Add", self.node("Floor", self.uniform()), np.float32(number)))

    def uniform(self, shape: tuple[int, ...] = ()) -> str:
        """Add random numbers from 0 to 1, of that shape for each env."""
        return self.node(
            "RandomUniformLike", self.node("Gather", self._flat, np.zeros(shape, np.int64), axis=1)
        )

    def node(self, op: str, *inputs: Any, **attributes: int) -> str:
        """Add a node, and return the name of its result. An input is such a name, or an array."""
        names = [each if isinstance(each, str) else self._weight(np.asarray(each)) for each in inputs]
        settings = [
            (5, _message((1, key), (3, each), (20, _INT_ATTRIBUTE))) for key, each in attributes.items()
        ]
        result = f"value{len(self._graph)}"
        self._graph.append((1, _message(*((1, name) for name in names), (2, result), (4, op), *settings)))
        return result

    def _weight(self, array: np.ndarray) -> str:
        name, dtype = f"weight{len(self._graph)}", _FLOAT if array.dtype.kind == "f" else _INT64
        sizes = [(1, size) for size in array.shape]
        self._graph.append((5, _message(*sizes, (2, dtype), (8, name), (9, array.tobytes()))))
        return name

    def _give(self, name: str, value: str, shape: tuple[int, ...] = (), dtype: int = _FLOAT) -> None:
        self._graph.append((1, _message((1, value), (2, name), (4, "Identity"))))
        self._graph.append((12, _declaration(name, dtype, shape)))

    def __bytes__(self) -> bytes:
        return _message((1, _IR_VERSION), (7, _message(*self._graph)), (8, _message((2, _OPSET))))
