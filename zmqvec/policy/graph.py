"""Rewriting an ONNX graph so that it takes any number of envs, and all its randomness comes in as inputs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from zmqvec.errors import printable
from zmqvec.policy.runtime import ROWS, RuntimeFailure, Session
from zmqvec.policy.signature import WATCHED, Signature, Tensor
from zmqvec.protocol.arrays import CODES

PREPARED = "zmqvec"  # The `producer_name` of a model that has been rewritten.

_NOISE_OF = {
    "RandomNormalLike": "normal",
    "RandomUniformLike": "uniform",
    "Bernoulli": "uniform",
    "Multinomial": "gumbel",
}
_HIDING_NAN = ("ArgMax", "Bernoulli", "Multinomial")  # They would make a legal action of it.
_PROBED_ROWS = (3, 5)
_MOST_AXES, _MOST_TENSORS, _MOST_ROW_VALUES = 16, 256, 1 << 26


def signature_of(model: onnx.ModelProto) -> Signature:
    """Return what a prepared model declares. Raises ValueError."""
    return Signature(_declared(model.graph.input), _declared(model.graph.output))


def prepare(model: onnx.ModelProto) -> None:
    """Rewrite a model in place, and declare all its shapes, unless that has been done. Raises ValueError."""
    graph = model.graph
    # Any model can bear the name, and no seed would decide a random node that it still has.
    if model.producer_name == PREPARED and not any(node.op_type in _NOISE_OF for node in _all_nodes(graph)):
        return
    _require_text_names(graph)
    _free_rows(graph)
    _refuse_other_randomness(graph, nested=False)
    probed = [
        node.input[0] for node in graph.node if node.op_type in (*_NOISE_OF, *_HIDING_NAN) and node.input
    ]
    found, folded = _probe(model, [*dict.fromkeys([*(output.name for output in graph.output), *probed])])
    for output in graph.output:
        if (tensor := found[output.name]) is None or output.name in folded:
            raise ValueError(
                f"the output `{printable(output.name, 80)}` must have a row for each env on its first axis. "
                "Export the model with that axis dynamic"
            )
        output.CopyFrom(_value_info(output.name, tensor))
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        like, is_folded = (found.get(node.input[0]), node.input[0] in folded) if node.input else (None, False)
        if node.op_type in _HIDING_NAN and like and like.dtype.kind == "f":
            graph.output.append(_value_info(name := f"{WATCHED}{len(graph.output)}", like))
            nodes += _reshaped(node.input[0], like.shape if is_folded else None, name)
        nodes += _from_noise(node, like, is_folded, graph) if node.op_type in _NOISE_OF else [node]
    del graph.node[:]
    graph.node.extend(nodes)
    model.producer_name = PREPARED
    _require_separate_rows(model)


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g)


def _declared(values: Any) -> dict[str, Tensor]:
    if len(values) > _MOST_TENSORS or len({value.name for value in values}) < len(values):
        raise ValueError(f"a model's inputs, and its outputs, must be up to {_MOST_TENSORS} distinct names")
    tensors = {}
    for value in values:
        declared, name = value.type.tensor_type, printable(value.name, 80)
        known = declared.elem_type in helper.get_all_tensor_dtypes()
        dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type) if known else np.dtype(object)
        if type(value.name) is not str or dtype not in CODES or dtype.kind not in "biuf":
            raise ValueError(f"the model's `{name}` must be a tensor of real numbers or bools")
        shape = tuple(axis.dim_value for axis in declared.shape.dim[1:])
        if not 0 < len(declared.shape.dim) <= _MOST_AXES or min(shape, default=1) < 1:
            raise ValueError(
                f"the model's `{name}` must have envs on its first axis, and fixed sizes after it"
            )
        if math.prod(shape) > _MOST_ROW_VALUES:
            raise ValueError(f"the model's `{name}` has over {_MOST_ROW_VALUES:,} values for each env")
        tensors[value.name] = Tensor(dtype, shape)
    return tensors


def _value_info(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(tensor.dtype), [ROWS, *tensor.shape]
    )


def _require_text_names(graph: onnx.GraphProto) -> None:
    """Protobuf reads a name that is not UTF-8 as bytes, and will not write it."""
    names = [name for node in graph.node for name in (*node.input, *node.output)]
    if any(type(name) is not str for name in (*names, *(output.name for output in graph.output))):
        raise ValueError("the model has a name that is not UTF-8, so it is damaged. Export it again")


def _free_rows(graph: onnx.GraphProto) -> None:
    """Leave as inputs only those without a value, and forget every shape that fixes the number of envs."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = _declared([each for each in graph.input if each.name not in weights])
    del graph.input[:], graph.value_info[:]
    graph.input.extend(map(_value_info, inputs, inputs.values()))
    for output in graph.output:
        output.ClearField("type")


def _refuse_other_randomness(graph: onnx.GraphProto, *, nested: bool) -> None:
    for node in graph.node:
        if node.op_type in ("RandomNormal", "RandomUniform") or (nested and node.op_type in _NOISE_OF):
            raise _no_rows(node)
        if node.op_type in _NOISE_OF:
            _require_distribution(node)
        if node.op_type == "Dropout" and len(node.input) > 2:
            raise ValueError("the model has dropout, which no seed would repeat. Export it after `eval()`")
        for attribute in node.attribute:
            _refuse_other_randomness(attribute.g, nested=True)


def _require_distribution(node: onnx.NodeProto) -> None:
    """Refuse the settings of a random node on which onnxruntime would abort the process."""
    given = {each.name: each.f for each in node.attribute}
    if len(given) < len(node.attribute) or not (
        given.get("low", 0.0) <= given.get("high", 1.0) and given.get("scale", 1.0) > 0
    ):
        raise ValueError(
            f"the model's random node {node.op_type} needs each setting at most once, a `scale` above 0, "
            "and a `low` that is not above its `high`"
        )


def _no_rows(node: onnx.NodeProto) -> ValueError:
    return ValueError(
        f"the model's random node {node.op_type} has no row for each env, so no env's seed can decide it. "
        "Draw with the envs on the first axis, as in `torch.randn_like(mean)`, and outside any branch"
    )


def _probe(model: onnx.ModelProto, names: list[str]) -> tuple[dict[str, Tensor | None], set[str]]:
    """Run a model on zeros, and return one env's part of each of these values; None if they have none.

    Also return those that are *folded*: they have several rows for each env, as after `reshape(-1, size)`.
    """
    probe, inputs = onnx.ModelProto(), _declared(model.graph.input)
    probe.CopyFrom(model)
    del probe.graph.output[:]
    for number, name in enumerate(names):
        probe.graph.node.append(helper.make_node("Identity", [name], [f"probe:{number}"]))
        probe.graph.output.add(name=f"probe:{number}")
    session, runs, folded = Session(probe.SerializeToString()), [], set()
    for rows in _PROBED_ROWS:
        zeros = {name: np.zeros((rows, *each.shape), each.dtype) for name, each in inputs.items()}
        runs.append(found := dict[str, Tensor | None].fromkeys(names))
        for name, value in zip(names, session.run(zeros).values(), strict=True):
            if type(value) is np.ndarray and value.ndim and value.dtype in CODES and not len(value) % rows:
                each = (len(value) // rows,) * (len(value) != rows)
                found[name] = Tensor(value.dtype, each + value.shape[1:])
                folded.update([name] * len(each))
    return {name: own if own == runs[1][name] else None for name, own in runs[0].items()}, folded


def _reshaped(value: str, row: tuple[int, ...] | None, name: str) -> list[onnx.NodeProto]:
    """Return nodes that give a value another name, and rows of another shape unless that is None."""
    if row is None:
        return [helper.make_node("Identity", [value], [name])]
    shape = helper.make_node(
        "Constant", [], [f"{name}/shape"], value=numpy_helper.from_array(np.array([-1, *row], np.int64))
    )
    return [shape, helper.make_node("Reshape", [value, shape.output[0]], [name])]


def _from_noise(
    node: onnx.NodeProto, like: Tensor | None, is_folded: bool, graph: onnx.GraphProto
) -> list[onnx.NodeProto]:
    """Return nodes that do what a random one does, from a new input of `graph`."""
    settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if like is None:
        raise _no_rows(node)
    if settings.get("sample_size", 1) != 1:
        raise ValueError("the model draws several samples from one Multinomial; draw one at a time")
    noise, result, nodes = f"{_NOISE_OF[node.op_type]}:{len(graph.input)}", node.output[0], list[Any]()
    graph.input.append(_value_info(noise, Tensor(np.dtype(np.float32), like.shape)))
    dtype = helper.np_dtype_to_tensor_dtype(like.dtype)
    if is_folded:
        nodes += _reshaped(noise, like.shape[1:], noise := f"{result}/noise")

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"{result}/{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(value: float) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    if node.op_type == "Multinomial":  # The largest logit after adding Gumbel noise is a sample.
        drawn = add("ArgMax", add("Add", node.input[0], add("Cast", noise, to=dtype)), axis=1)
        dtype = onnx.TensorProto.INT32
    elif node.op_type == "Bernoulli":
        drawn = add("Less", add("Cast", noise, to=dtype), node.input[0])
    else:
        start = settings.get("mean", settings.get("low", 0.0))
        scale = settings.get("scale", 1.0) if "Normal" in node.op_type else settings.get("high", 1.0) - start
        drawn = noise
        if (start, scale) != (0, 1):
            drawn = add("Add", add("Mul", noise, constant(scale)), constant(start))
    return [*nodes, helper.make_node("Cast", [drawn], [result], to=settings.get("dtype", dtype))]


def _require_separate_rows(model: onnx.ModelProto) -> None:
    """Refuse a model in which one env's outputs depend on the others, since those differ with the layout."""
    random, inputs, other_weights = np.random.default_rng(0), signature_of(model).inputs, onnx.ModelProto()
    _compare_rows(Session(model.SerializeToString()), inputs, random)
    other_weights.CopyFrom(model)  # A layer that starts as zeros would hide it until the first update.
    for tensor in other_weights.graph.initializer:
        if (
            tensor.dims
            and tensor.raw_data
            and tensor.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
        ):
            values = np.frombuffer(tensor.raw_data, helper.tensor_dtype_to_np_dtype(tensor.data_type))
            tensor.raw_data = np.where(
                values == 0, random.random(len(values), np.float32) / 10, values
            ).tobytes()
    with contextlib.suppress(RuntimeFailure):  # Some of those numbers may have been sizes.
        _compare_rows(Session(other_weights.SerializeToString()), inputs, random)


def _compare_rows(session: Session, inputs: dict[str, Tensor], random: np.random.Generator) -> None:
    one = {
        name: random.uniform(0, 1 if each.dtype.kind == "f" else 1.9, (8, *each.shape)).astype(each.dtype)
        for name, each in inputs.items()
    }
    other = {name: values[[0, 0, 0, 3, 0, 0, 0, 0]] for name, values in one.items()}
    first, second = session.run(one), session.run(other)
    for name, values in first.items():
        if np.shape(values)[:1] != (8,) or np.shape(second[name]) != values.shape:
            raise ValueError(
                f"the shape of the model's `{printable(name, 80)}` depends on its inputs' values"
            )
        if not np.array_equal(values[3], second[name][3], equal_nan=True):
            what = "choice" if name.startswith(WATCHED) else f"`{printable(name, 80)}`"
            raise ValueError(
                f"the model's {what} for one env depends on the other envs, as with batch "
                "statistics. Each env must get its outputs from its own row alone"
            )
