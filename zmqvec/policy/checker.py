"""What a shared worker asks of a client's model before onnxruntime sees it. See docs/security.md."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx

from zmqvec.errors import printable

MOST_NODES, MOST_DEPTH = 10_000, 8

# Each computes on its inputs and attributes alone, in a time that their sizes bound.
ALLOWED_OPS = frozenset(
    """
    Abs Add And Atan Atanh Ceil Clip Cos Div Equal Erf Exp Floor Greater GreaterOrEqual IsInf IsNaN Less
    LessOrEqual Log Max Mean Min Mod Mul Neg Not Or Pow Reciprocal Round Sign Sin Sqrt Sub Sum Where Xor

    Celu Elu Gelu HardSigmoid HardSwish LeakyRelu LogSoftmax Mish PRelu Relu Selu Sigmoid Softmax Softplus
    Softsign Tanh

    AveragePool BatchNormalization Conv GRU Gemm GlobalAveragePool GlobalMaxPool InstanceNormalization LSTM
    LayerNormalization MatMul MaxPool RNN

    ArgMax ArgMin CumSum ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare

    Cast CastLike Concat Constant ConstantOfShape Expand Flatten Gather GatherElements Identity If OneHot Pad
    Range Reshape Shape Size Slice Split Squeeze Tile Transpose Trilu Unsqueeze

    Bernoulli Multinomial RandomNormalLike RandomUniformLike
    """.split()  # noqa: SIM905
)
_PLAIN_FIELDS = {
    onnx.ModelProto: "ir_version opset_import producer_name producer_version domain model_version graph",
    onnx.GraphProto: "node name initializer input output value_info",
    onnx.NodeProto: "input output name op_type domain attribute",
    onnx.AttributeProto: "name type f i s t g floats ints strings",
    onnx.TensorProto: "dims data_type name raw_data data_location "
    "float_data int32_data int64_data double_data uint64_data",
}
_ALLOWED_FIELDS = {
    kind: frozenset({*names.split(), "doc_string", "metadata_props"}) for kind, names in _PLAIN_FIELDS.items()
}


class ForbiddenModelError(ValueError):
    """A model holds something that a shared worker does not run."""


def check_model(model: onnx.ModelProto) -> None:
    """Raise ForbiddenModelError, or else leave in `model` only what was checked."""
    model.DiscardUnknownFields()  # onnxruntime may know fields that this version of onnx does not.
    _check_fields(model)
    nodes = 0
    for graph in _graphs(model.graph, 0):
        if (nodes := nodes + len(graph.node)) > MOST_NODES:
            raise ForbiddenModelError(f"the model has over {MOST_NODES:,} nodes")
        _check_fields(graph)
        for tensor in graph.initializer:
            _check_tensor(tensor)
        for node in graph.node:
            _check_node(node)


def _graphs(graph: onnx.GraphProto, depth: int) -> Iterator[onnx.GraphProto]:
    if depth > MOST_DEPTH:
        raise ForbiddenModelError(f"the model has `If` nested over {MOST_DEPTH} deep")
    yield graph
    for node in graph.node:
        if node.op_type == "If":
            for attribute in node.attribute:
                yield from _graphs(attribute.g, depth + 1)


def _check_node(node: onnx.NodeProto) -> None:
    if node.op_type not in ALLOWED_OPS or node.domain not in ("", "ai.onnx"):
        name = printable(f"{node.domain}.{node.op_type}".lstrip("."), 80)
        raise ForbiddenModelError(f"the model uses the op `{name}`, which a shared worker does not run")
    _check_fields(node)
    for attribute in node.attribute:
        _check_fields(attribute)
        if attribute.HasField("t"):
            _check_tensor(attribute.t)
        if attribute.HasField("g") and node.op_type != "If":
            raise ForbiddenModelError("the model has a graph inside a node other than `If`")


def _check_tensor(tensor: onnx.TensorProto) -> None:
    if tensor.data_location != onnx.TensorProto.DEFAULT:
        raise ForbiddenModelError("the model keeps a tensor in another file")
    if tensor.data_type == onnx.TensorProto.STRING:
        raise ForbiddenModelError("the model has a tensor of strings")
    _check_fields(tensor)


def _check_fields(message: Any) -> None:
    allowed = _ALLOWED_FIELDS[type(message)]
    for field, _ in message.ListFields():
        if field.name not in allowed:
            raise ForbiddenModelError(f"the model has `{field.name}`, which a shared worker does not load")
