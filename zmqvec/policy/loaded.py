"""A model as onnxruntime runs it, and taking on new weights without loading it again.

Loading takes 3 ms, as long as a small net takes for 200 steps. So a small net's weights are inputs of its
graph. Large nets, convolutions and recurrent layers run faster with constant weights, and are loaded for each
version. The two ways can differ in the last bit, so the choice depends on the model alone.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping

import numpy as np
import onnx

from zmqvec.policy.buffers import aligned_zeros
from zmqvec.policy.model import Model, parse
from zmqvec.policy.runtime import Session
from zmqvec.policy.signature import Tensor

_MOST_INPUT_BYTES, _MOST_INPUTS, _MOST_SESSIONS = 1 << 20, 128, 4
_PREPACKING = frozenset({"Conv", "GRU", "LSTM", "RNN"})
_FLOATS: dict[int, np.dtype] = {
    onnx.TensorProto.FLOAT: np.dtype(np.float32),
    onnx.TensorProto.DOUBLE: np.dtype(np.float64),
}


class Loaded:
    """One version of a model. It never changes."""

    def __init__(self, model: Model) -> None:
        self.signature, self._graph = model.signature, model.data
        self._sessions: dict[int, Session] = {}  # By their rows. All versions of one outline share them.
        self._weights: dict[str, np.ndarray] = {}
        self._outline: bytes | None = None  # The model without the bytes of `_weights`.
        if len(model.data) > _MOST_INPUT_BYTES:
            return
        graph = (proto := parse(model.data)).graph
        if _PREPACKING.isdisjoint(node.op_type for node in graph.node) and (weights := _take_weights(proto)):
            self._weights, self._outline = weights, proto.SerializeToString()
            for at, tensor in reversed([*enumerate(graph.initializer)]):
                if tensor.name in weights:
                    graph.input.append(
                        onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                    )
                    del graph.initializer[at]
            self._graph = proto.SerializeToString()

    def next_version(self, data: bytes) -> Loaded | None:
        """Return the model in `data` if only its weights differ, so that it needs no check and no loading.

        Raises ValueError.
        """
        if self._outline is None or len(data) > _MOST_INPUT_BYTES:
            return None
        weights = _take_weights(proto := parse(data))
        if weights.keys() != self._weights.keys() or proto.SerializeToString() != self._outline:
            return None
        (version := copy.copy(self))._weights = weights
        return version

    def bound(
        self, rows: int, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]
    ) -> Callable[[], None]:
        """As `Session.bound`, for arrays with that many rows. The caller keeps this alive too."""
        if rows not in self._sessions:
            if len(self._sessions) >= _MOST_SESSIONS:
                del self._sessions[next(iter(self._sessions))]
            self._sessions[rows] = Session(self._graph, rows)
        return self._sessions[rows].bound({**inputs, **self._weights}, outputs)


def _take_weights(proto: onnx.ModelProto) -> dict[str, np.ndarray]:
    """Return the tensors of floats that a model holds as plain bytes, and leave those empty in it."""
    found, forms, tensors = {}, {}, proto.graph.initializer
    for tensor in tensors if len({each.name for each in tensors}) == len(tensors) <= _MOST_INPUTS else ():
        dtype, shape, data = _FLOATS.get(tensor.data_type), (*tensor.dims,), tensor.raw_data
        if (
            dtype is not None
            and 0 < len(shape) <= 8
            and min(shape) > 0
            and len(data) == math.prod(shape) * dtype.itemsize
        ):
            found[tensor.name], forms[tensor.name] = data, Tensor(dtype, shape)
            tensor.ClearField("raw_data")
    weights = aligned_zeros(forms, ())[0]
    for name, array in weights.items():
        array.data.cast("B")[:] = found[name]
    return weights
