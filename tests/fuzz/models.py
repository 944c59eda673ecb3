"""The target for a client's ONNX model: a shared worker's checks, and then a rollout within its limits."""

import contextlib
import functools
import re
from unittest import mock

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from gymnasium import spaces
from onnx import TensorProto, helper, numpy_helper

from tests.fuzz.inputs import Plain, check_reply, encode, join, new_session
from tests.support.policies import Graph, model_for
from zmqvec.policy import runtime
from zmqvec.policy.checker import ALLOWED_OPS
from zmqvec.policy.model import Model

_CONTROL_FLOW = ("Loop", "Scan", "SequenceMap")
_FORBIDDEN_KINDS = ("FunctionProto", "SparseTensorProto", "TrainingInfoProto")
_CLEAR = re.compile(r"model|policy|the (input|output|action space)|the reply would not fit")


class Strict(Plain):
    observation_space = spaces.Box(0, 9, (2,))

    def step(self, action):
        assert action in self.action_space, "an env got an action outside its space"
        return *super().step(action)[:4], {}

    def observe(self):
        return np.full(2, self.steps, np.float32)


class Parts(Strict):
    observation_space = spaces.Dict(n=spaces.Discrete(3), word=spaces.Text(2, charset="a"))
    action_space = spaces.Dict(push=spaces.Box(-1, 1, (2,)), keys=spaces.MultiBinary(2))

    def observe(self):
        return {"n": self.steps, "word": "a"}


_BATCHES = [(Strict, {}), (Parts, {"autoreset": "same_step"})]
_RESET = encode(op="reset", id=1, seeds=[1, 2])
_sessions = {}


def _messages(message):
    """Yield a message and all those within it, whatever fields they are in."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(each)


def forbidden_in(data):
    """Return what no shared worker may load of a model. Of the checker, this uses only its list of ops."""
    model, found = onnx.ModelProto.FromString(data), []
    for each in _messages(model):
        if (kind := type(each).__name__) in _FORBIDDEN_KINDS:
            found.append(kind)
        elif kind == "TensorProto" and (each.data_location or each.external_data):
            found.append("external data")
        elif kind == "NodeProto" and (
            each.op_type in _CONTROL_FLOW
            or each.op_type not in ALLOWED_OPS
            or each.domain not in ("", "ai.onnx")
        ):
            found.append(f"the op {each.domain!r} {each.op_type!r}")
    size = len(model.SerializeToString())
    model.DiscardUnknownFields()
    return found + ["unknown fields"] * (len(model.SerializeToString()) != size)


def fuzz_model(data):
    """All after the first byte is the model. Returns the reply's error, if any."""
    number, load, found = sum(data[:1]) % len(_BATCHES), runtime.onnxruntime.InferenceSession, []

    def load_unless_forbidden(model, *arguments, **options):
        found.extend(forbidden_in(model))
        assert not found
        return load(model, *arguments, **options)

    # It is kept from one input to the next, which is much faster, unless an input breaks it.
    if (session := _sessions.pop(number, None)) is None:
        env, fields = _BATCHES[number]
        session = new_session(env)
        assert "error" not in check_reply(session.handle(encode(op="open", id=0, num_envs=2, **fields)))
    session.handle(_RESET)
    with mock.patch.object(runtime.onnxruntime, "InferenceSession", load_unless_forbidden):
        reply = check_reply(session.handle(encode(op="rollout", id=2, steps=3, model=bytes(data[1:]))))
    assert not found, f"onnxruntime was given {found}"
    _sessions[number] = session
    if error := reply.get("error"):
        assert _CLEAR.search(error["message"]), f"the error does not name its cause: {error}"
    else:
        assert reply["valid"].shape == reply["rewards"].shape == (3, 2)
    return error


def _branching():
    """Return a model with graphs inside a node, tensors inside attributes, and a uniform draw."""
    graph = Graph()
    obs = graph.input("obs", [2])

    def branch(name, value):
        constant = helper.make_node("Constant", [], [f"{name}/c"], value=numpy_helper.from_array(value))
        nodes = [constant, helper.make_node("Mul", [obs, f"{name}/c"], [name])]
        return helper.make_graph(
            nodes, name, [], [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)]
        )

    branches = {f"{name}_branch": branch(name, np.ones(2, np.float32)) for name in ("then", "else")}
    scores = graph.Add(
        graph.If(graph.weight(True), **branches), graph.RandomUniformLike(obs, low=1.0, high=2.0)
    )
    return graph.output("action", graph.ArgMax(scores, axis=1, keepdims=0))


@functools.cache
def allowed_seeds():
    models = [(0, model_for(Strict, recurrent=True, width=2)), (1, model_for(Parts, width=2))]
    models.append((0, _branching().bytes()))
    # A client prepares its model, but a worker must also take one as it was exported.
    models += [(number, Model.read(data, trusted=True).data) for number, data in models]
    return [join(number, [data]) for number, data in models]


def forbidden_seeds():
    """Yield models that are valid but for one forbidden part, which lies as deep as it can."""
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(np.ones(1, np.float32), "s"), numpy_helper.from_array(np.zeros(1, int)), [2]
    )
    for spoil in (
        lambda model, inner: inner.node[0].attribute[0].t.external_data.add(key="location", value="absent"),
        lambda model, inner: setattr(model.graph.initializer[0], "data_location", TensorProto.EXTERNAL),
        lambda model, inner: inner.sparse_initializer.append(sparse),
        lambda model, inner: inner.node[0].attribute.append(helper.make_attribute("sparse_value", sparse)),
        lambda model, inner: model.functions.add(name="Mul"),
        lambda model, inner: model.training_info.add(),
        lambda model, inner: setattr(inner.node[1], "op_type", "Loop"),
        lambda model, inner: setattr(inner.node[1], "domain", "com.microsoft"),
    ):
        model = _branching().proto()
        spoil(model, model.graph.node[0].attribute[0].g)
        yield join(0, [model.SerializeToString()])


def model_seeds():
    return [*allowed_seeds(), *forbidden_seeds()]


_OPS = [*sorted(ALLOWED_OPS), *_CONTROL_FLOW, "Dropout", "RandomNormal", "Einsum"]
_NAMES = "obs action state.h next_state.h normal:1 gumbel:2 watched:1 probe:0 zmqvec ai.onnx n value axis to"
_NAMES += " dtype mean scale low high sample_size keepdims valid return obs.n obs.word action.push"
_NUMBERS = [*range(-2, 24), 1000, 1 << 16, 1 << 24, (1 << 31) - 1, 1 << 40, -(1 << 63)]
_FLOATS = [0.0, -1.0, 0.5, 3e38, float("inf"), float("nan")]


def change_model(data, rng):
    """Return an input with a few of its model's fields set, added or dropped, or None if it has no model."""
    if rng.random() < 0.5:  # libFuzzer sees nothing of onnxruntime, so it keeps few of the models that run.
        data = rng.choice(allowed_seeds())
    try:
        model = onnx.ModelProto.FromString(data[1:])
    except DecodeError:
        return None
    for _ in range(rng.choice((1, 1, 2, 3))):
        with contextlib.suppress(TypeError, ValueError):  # The field does not take that value.
            _change_field([*_messages(model)], rng)
    return data[:1] + model.SerializeToString()


def _change_field(messages, rng):
    message = rng.choice(messages)
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.7 else [*message.DESCRIPTOR.fields])
    old = getattr(message, field.name)
    is_list = hasattr(old, "extend")
    if is_list and old and rng.random() < 0.5:
        del old[rng.randrange(len(old))]
        if rng.random() < 0.3:
            return
    if not is_list and rng.random() < 0.1:
        message.ClearField(field.name)
    elif field.message_type:
        alike = [each.SerializeToString() for each in messages if each.DESCRIPTOR is field.message_type]
        (old.add() if is_list else old).ParseFromString(rng.choice([b"", *alike]))
    elif is_list:
        old.insert(rng.randint(0, len(old)), _new_value(field, None, messages, rng))
    else:
        setattr(message, field.name, _new_value(field, old, messages, rng))


def _new_value(field, old, messages, rng):
    if field.name == "op_type":
        return rng.choice(_OPS)
    if field.type == field.TYPE_STRING:
        used = [name for each in messages if type(each) is onnx.NodeProto for name in each.output]
        return rng.choice(used if used and rng.random() < 0.5 else ["", *_NAMES.split()])
    if field.type == field.TYPE_BYTES:
        values = np.array([rng.choice(_FLOATS)], np.float32), np.array([rng.choice(_NUMBERS)], np.int64)
        return (rng.choice(values).tobytes() * 64)[: len(old or b"12345678")]
    return rng.choice(_FLOATS if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE) else _NUMBERS)
