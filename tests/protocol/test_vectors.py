"""Every Python codec here reads and writes the bytes in tests/vectors."""

import json
from pathlib import Path

import gymnasium as gym
import msgpack
import numpy as np
import pytest

from server import minimal_worker
from tests.vectors import make_vectors
from zmqvec.conformance import spaces as checker_spaces
from zmqvec.conformance import values as checker_values
from zmqvec.conformance.verdicts import Failure
from zmqvec.errors import ProtocolError
from zmqvec.protocol import spaces as wire_spaces
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.encode import Encoder
from zmqvec.protocol.limits import Limits

TEXT = (Path(__file__).parents[1] / "vectors" / "vectors.json").read_text()
VECTORS = json.loads(TEXT)
AS_FIELD = b"\x81\xa1x"  # A map whose one key is "x": codecs take whole headers.
MINIMAL_HAS = {"ext3", "ext4", *minimal_worker.SPACES}


def each(group, has=None, where=lambda vector: True):
    vectors = [v for v in VECTORS[group] if (has is None or has.issuperset(v["needs"])) and where(v)]
    return pytest.mark.parametrize("vector", vectors, ids=[vector["name"] for vector in vectors])


def data(vector):
    return bytes.fromhex(vector["hex"])


def frames(vector):
    return [bytes.fromhex(frame) for frame in vector["frames"]]


def numbers(array):
    return [make_vectors.number(x) for x in array.reshape(-1).tolist()]


def meaning(value):
    """Describe a decoded value as the vectors do."""
    match value:
        case None:
            return {"type": "nil"}
        case np.ndarray() if value.dtype.kind in "OU":
            items = [meaning(item) for item in value.reshape(-1).tolist()]
            return {"type": "objects", "kind": value.dtype.kind, "shape": list(value.shape), "items": items}
        case np.ndarray():
            return {
                "type": "array",
                "dtype": value.dtype.name,
                "shape": list(value.shape),
                "data": numbers(value),
            }
        case np.generic():
            return {"type": "scalar", "dtype": value.dtype.name, "value": numbers(value)[0]}
        case gym.spaces.GraphInstance():
            return {"type": "graph", **{name: meaning(part) for name, part in value._asdict().items()}}
        case list() | tuple():
            return {"type": type(value).__name__, "items": [meaning(item) for item in value]}
        case dict():
            return {"type": "map", "entries": [[meaning(key), meaning(item)] for key, item in value.items()]}
        case bytes():
            return {"type": "bin", "hex": value.hex()}
        case str():
            return {"type": "str", "value": value}
    return {"type": type(value).__name__, "value": make_vectors.number(value)}


def space_meaning(space):
    kind = type(space).__name__
    match kind:
        case "Box":
            fields = {"dtype": space.dtype.name, "shape": list(space.shape)}
            fields |= {"low": numbers(space.low), "high": numbers(space.high)}
            if space.dtype.kind == "i" and not space.is_bounded():
                fields["bounded_below"] = numbers(space.bounded_below)
                fields["bounded_above"] = numbers(space.bounded_above)
        case "Discrete":
            fields = {"n": space.n, "start": space.start, "dtype": space.dtype.name}
        case "MultiDiscrete":
            fields = {"dtype": space.dtype.name, "shape": list(space.shape)}
            fields |= {"nvec": numbers(space.nvec), "start": numbers(space.start)}
        case "MultiBinary":
            fields = {"n": np.asarray(space.n).tolist()}
        case "Text":
            fields = {"min_length": space.min_length, "max_length": space.max_length}
            fields["charset"] = "".join(space.character_list)
        case "Tuple" | "OneOf":
            fields = {"spaces": [space_meaning(part) for part in space.spaces]}
        case "Dict":
            fields = {"spaces": [[key, space_meaning(part)] for key, part in space.spaces.items()]}
        case "Sequence":
            fields = {"space": space_meaning(space.feature_space), "stack": space.stack}
        case "Graph":
            edges = None if space.edge_space is None else space_meaning(space.edge_space)
            fields = {"node_space": space_meaning(space.node_space), "edge_space": edges}
        case _:
            fields = {"name": space.name}
    return {"type": kind, **fields}


def wire_decode(payload):
    return Decoder(Limits()).decode([AS_FIELD + payload])["x"]


def wire_space(payload):
    return wire_spaces.build(wire_decode(payload), Limits())


def minimal_decode(payload):
    return minimal_worker.decode(minimal_worker.unpack(payload))


def buildable(vector):
    """Gymnasium 1.1 has no dtype for Discrete."""
    return (
        vector["name"] != "discrete_with_dtype"
        or "dtype" in gym.spaces.Discrete.__init__.__code__.co_varnames
    )


def test_the_file_is_what_its_script_writes():
    assert make_vectors.text() == TEXT


def test_the_hello_in_the_protocol_is_a_vector():
    protocol = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text()
    assert VECTORS["messages"][0]["frames"][0] in protocol.replace(" ", "")


@each("values")
def test_wire_reads_and_writes_values(vector):
    value = wire_decode(data(vector))
    assert meaning(value) == vector["value"]
    if vector["shortest"]:
        assert Encoder(Limits()).encode({"x": value}) == [AS_FIELD + data(vector)]


@each("invalid_values")
def test_wire_refuses_invalid_values(vector):
    with pytest.raises(ProtocolError):
        wire_decode(data(vector))


@each("spaces", where=buildable)
def test_wire_reads_and_writes_spaces(vector):
    space = wire_space(data(vector))
    assert space_meaning(space) == vector["space"]
    [header] = Encoder(Limits()).encode({"x": wire_spaces.describe(space)})
    checker_spaces.validate(checker_values.Reader([header]).read()["x"])
    assert space_meaning(wire_space(header[len(AS_FIELD) :])) == vector["space"]


@each("invalid_spaces")
def test_wire_refuses_invalid_spaces(vector):
    with pytest.raises(ProtocolError):
        wire_space(data(vector))


@each("messages")
def test_wire_reads_messages(vector):
    assert meaning(Decoder(Limits(), numpy_maps=True).decode(frames(vector))) == vector["header"]


@each("invalid_messages", where=lambda vector: "bad_request" in vector["errors"])
def test_wire_refuses_invalid_messages(vector):
    with pytest.raises(ProtocolError):
        Decoder(Limits(), numpy_maps=True).decode(frames(vector))


@each("values", MINIMAL_HAS)
def test_minimal_worker_reads_and_writes_values(vector):
    value = minimal_decode(data(vector))
    assert meaning(value) == vector["value"]
    if vector["shortest"]:
        assert minimal_worker.pack(value) == data(vector)


@each("invalid_values")
def test_minimal_worker_refuses_invalid_values(vector):
    with pytest.raises(minimal_worker.Refusal):
        minimal_decode(data(vector))


@each("spaces", MINIMAL_HAS, buildable)
def test_minimal_worker_writes_spaces(vector):
    written = minimal_worker.pack(minimal_worker.describe(wire_space(data(vector))))
    assert space_meaning(wire_space(written)) == vector["space"]


@each("messages", MINIMAL_HAS)
def test_minimal_worker_reads_messages(vector):
    assert meaning(minimal_decode(frames(vector)[0])) == vector["header"]


@each("invalid_messages", MINIMAL_HAS)
def test_minimal_worker_refuses_invalid_messages(vector):
    worker = minimal_worker.Worker(minimal_worker.Factory("CartPole-v1"))
    assert msgpack.unpackb(worker.answer(frames(vector)))["error"]["code"] in vector["errors"]


@each("values", {"ext3", "ext4", "ext5"})
def test_checker_reads_and_writes_values(vector):
    value = checker_values.Reader([AS_FIELD + data(vector)]).read()["x"]
    assert meaning(value) == vector["value"]
    if vector["shortest"]:
        assert checker_values.pack(value) == data(vector)


@each("spaces")
def test_checker_accepts_spaces(vector):
    checker_spaces.validate(checker_values.Reader([data(vector)]).read())


@each("invalid_spaces")
def test_checker_refuses_invalid_spaces(vector):
    with pytest.raises(Failure):
        checker_spaces.validate(checker_values.Reader([AS_FIELD + data(vector)]).read()["x"])
