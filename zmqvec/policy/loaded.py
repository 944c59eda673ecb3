"""A model as onnxruntime runs it, and taking on new weights without loading it again.

Loading takes 3 ms, as long as a small net takes for 200 steps. So a small net's weights are inputs of its
graph. Large nets, convolutions and recurrent layers run faster with constant weights, and are loaded for each
version. The two ways can differ in the last bit, so the choice depends on the model alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np
import onnx

from zmqvec.policy.buffers import aligned_zeros
from zmqvec.policy.model import Model, parse
from zmqvec.policy.runtime import Session
from zmqvec.policy.signature import Tensor

_MOST_INPUT_BYTES, _MOST_INPUTS, _MOST_AXES = 1 << 20, 128, 8
_PREPACKING = frozenset({"Conv", "GRU", "LSTM", "RNN"})
_FLOATS: dict[int, np.dtype] = {
    onnx.TensorProto.FLOAT: np.dtype(np.float32),
    onnx.TensorProto.DOUBLE: np.dtype(np.float64),
}


class Loaded:
    """A model, and then any later version that differs only in its weights.

    Args:
        source: The bytes that the model was read from.
    """

    def __init__(self, model: Model, source: bytes) -> None:
        self.signature, self._source, self._graph = model.signature, source, model.data
        self._weights: dict[str, np.ndarray] = {}
        self._places: list[tuple[memoryview, slice]] = []  # Each weight's memory, and its bytes in a version.
        self._rest: list[slice] = []  # All other bytes of a version, and what they must be.
        self._outline = b""
        if len(model.data) <= _MOST_INPUT_BYTES:
            self._make_weights_inputs(parse(model.data))
            self._copy_weights(model.data)

    def _make_weights_inputs(self, proto: onnx.ModelProto) -> None:
        graph = proto.graph
        if not _PREPACKING.isdisjoint(node.op_type for node in graph.node):
            return
        if not len({each.name for each in graph.initializer}) == len(graph.initializer) <= _MOST_INPUTS:
            return
        forms = {each.name: form for each in graph.initializer if (form := _form(each))}
        self._weights = aligned_zeros(forms, ())[0]
        filled = []
        for filler in (b"\0", b"\1"):  # The two differ just where the weights lie.
            for tensor in [each for each in graph.initializer if each.name in forms]:
                tensor.raw_data = filler * forms[tensor.name].nbytes
            filled.append(np.frombuffer(proto.SerializeToString(), np.uint8))
        edges = [0, *(np.flatnonzero(np.diff(filled[0] != filled[1], append=False)) + 1).tolist(), None]
        self._rest = [*map(slice, edges[::2], edges[1::2])]
        self._outline = b"".join(map(filled[0].tobytes().__getitem__, self._rest))
        memories = [each.data.cast("B") for each in self._weights.values()]
        self._places = [*zip(memories, map(slice, edges[1:-1:2], edges[2::2]), strict=True)]
        for at, tensor in reversed([*enumerate(graph.initializer)]):
            if tensor.name in forms:
                graph.input.append(
                    onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                )
                del graph.initializer[at]
        self._graph = proto.SerializeToString()

    def _copy_weights(self, data: bytes) -> None:
        for memory, own in self._places:
            memory[:] = memoryview(data)[own]

    def become(self, data: bytes) -> bool:
        """Take the weights of the model in `data` if nothing else differs, and tell whether it is now that.

        Such a version needs no check, since none of it is parsed.
        """
        if data is not self._source and data != self._source:
            same_size = self._places and len(data) == len(self._outline) + sum(
                len(own) for own, _ in self._places
            )
            if not same_size or b"".join(map(data.__getitem__, self._rest)) != self._outline:
                return False
            self._copy_weights(data)
        self._source = data
        return True

    def bound(
        self, rows: int, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]
    ) -> Callable[[], None]:
        """Load it for arrays with that many rows, and return `Session.bound`. The caller keeps this alive."""
        return Session(self._graph, rows).bound({**inputs, **self._weights}, outputs)


def _form(tensor: onnx.TensorProto) -> Tensor | None:
    """Return the dtype and shape of a tensor, if it is an array of floats that is held as plain bytes."""
    dtype, shape = _FLOATS.get(tensor.data_type), (*tensor.dims,)
    if dtype is None or not 0 < len(shape) <= _MOST_AXES or min(shape) < 1:
        return None
    return Tensor(dtype, shape) if len(tensor.raw_data) == math.prod(shape) * dtype.itemsize else None
