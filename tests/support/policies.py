"""Small ONNX models, built without PyTorch, and what a rollout of theirs must equal."""

import math

import gymnasium as gym
import numpy as np
import onnx
from gymnasium.utils.env_checker import data_equivalence
from onnx import helper, numpy_helper

from zmqvec.policy.signature import leaf_name
from zmqvec.protocol.leaves import FlatSpace

FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


class Graph:
    """`graph.Add(a, b)` adds a node and returns its output's name. An array or a number is a weight."""

    def __init__(self):
        self.nodes, self.weights, self.inputs, self.outputs = [], [], [], []

    def input(self, name, shape, dtype=FLOAT, rows="envs"):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, [rows, *shape]))
        return name

    def output(self, name, value):
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(onnx.ValueInfoProto(name=name))
        return self

    def weight(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.weights.append(numpy_helper.from_array(array, f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, op):
        def add(*inputs, **attributes):
            names = [each if isinstance(each, str) else self.weight(each) for each in inputs]
            self.nodes.append(helper.make_node(op, names, [f"value{len(self.nodes)}"], **attributes))
            return self.nodes[-1].output[0]

        return add

    def proto(self):
        graph = helper.make_graph(self.nodes, "policy", self.inputs, self.outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)

    def bytes(self):
        return self.proto().SerializeToString()


def model_for(envs, seed=0, *, recurrent=False, width=8):
    """Return a random actor and critic for an env's spaces, or a vector env's.

    A recurrent one has the state `h`, which it acts on, and `age`: the steps that it has seen in the episode.
    """
    observations, actions = (
        FlatSpace(getattr(envs, f"single_{name}", None) or getattr(envs, name))
        for name in ("observation_space", "action_space")
    )
    graph, random = Graph(), np.random.default_rng(seed)

    def layer(value, inputs, outputs):
        return graph.Gemm(
            value, random.normal(size=(inputs, outputs)) / inputs**0.5, random.normal(size=outputs) / 4
        )

    leaves = [leaf for leaf in observations.leaves if leaf.dtype is not None]
    flat = [graph.Flatten(graph.input(leaf_name("obs", leaf.path), leaf.shape)) for leaf in leaves]
    hidden = layer(graph.Concat(*flat, axis=1), sum(math.prod(leaf.shape) for leaf in leaves), width)
    if recurrent:
        hidden = graph.Add(hidden, layer(graph.input("state.h", [width]), width, width))
        graph.output("next_state.age", graph.Add(graph.input("state.age", []), 1.0))
        graph.output("age", "state.age")
    hidden = graph.Tanh(hidden)
    if recurrent:
        graph.output("next_state.h", hidden)
    graph.output("value", graph.ReduceSum(graph.Softplus(hidden), [1], keepdims=0))
    for leaf in actions.leaves:
        space, size = leaf.pick(actions.space), math.prod(leaf.shape)
        if isinstance(space, gym.spaces.Box):
            mean = layer(hidden, width, size)
            action = graph.Add(mean, graph.RandomNormalLike(mean))
        elif isinstance(space, gym.spaces.MultiBinary):
            action = graph.Bernoulli(graph.Sigmoid(layer(hidden, width, size)))
        else:
            counts = np.ravel(space.nvec if leaf.shape else space.n).tolist()
            drawn = [
                graph.Multinomial(graph.LogSoftmax(layer(hidden, width, n)), dtype=INT64) for n in counts
            ]
            action = graph.Add(graph.Concat(*drawn, axis=1), np.ravel(space.start).astype(np.int64))
        graph.output(leaf_name("action", leaf.path), graph.Reshape(action, [-1, *leaf.shape]))
    return graph.bytes()


def at(nested, index):
    """Return an item of each array in a rollout's dicts and tuples."""
    if isinstance(nested, dict):
        return {key: at(value, index) for key, value in nested.items()}
    is_part = isinstance(nested, tuple) and isinstance(nested[0], np.ndarray | dict)
    return tuple(at(value, index) for value in nested) if is_part else nested[index]


def clipped(space, actions):
    if isinstance(space, gym.spaces.Dict):
        return {key: clipped(part, actions[key]) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(map(clipped, space, actions))
    return np.clip(actions, space.low, space.high) if isinstance(space, gym.spaces.Box) else actions


def assert_replays(rollout, reference):
    """Feed a rollout's actions to a vector env that stands where the rollout began, and compare each step."""
    for t in range(len(rollout.rewards)):
        expected = reference.step(clipped(reference.single_action_space, at(rollout.actions, t)))
        got = at(rollout.obs, t + 1), rollout.rewards[t], rollout.terminations[t], rollout.truncations[t]
        assert data_equivalence((*got, rollout.infos[t]), tuple(expected), exact=True), (t, got, expected)


def contents(rollout):
    return vars(rollout) | {"infos": list(rollout.infos), "episodes": rollout.episodes.tolist()}


def assert_same(one, other):
    for name, value in contents(one).items():
        assert data_equivalence(value, contents(other)[name], exact=True), name
