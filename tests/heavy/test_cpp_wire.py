"""The C++ library at the level of bytes, under the address and undefined-behaviour sanitizers."""

import contextlib
import json
import math
import os
import random
import struct
import subprocess
import time
from collections import Counter

import msgpack
import numpy as np
import pytest
import zmq
import zmq.auth

from tests.heavy import cpp

pytestmark = pytest.mark.timeout(600)  # The first test to need a program builds it.

VECTORS = json.loads((cpp.ROOT / "tests" / "vectors" / "vectors.json").read_text())
SUPPORTED = {"ext3", "ext4", "frames"}
IN_A_MAP = "81a178"  # {"x": ...}


def vectors(group):
    return [vector for vector in VECTORS[group] if SUPPORTED.issuperset(vector["needs"])]


def each(group):
    return pytest.mark.parametrize("vector", vectors(group), ids=lambda vector: vector["name"])


def pack_array(value):
    head = struct.pack(
        f"<cBB{value.ndim}I", value.dtype.kind.encode(), value.itemsize, value.ndim, *value.shape
    )
    return msgpack.ExtType(1, head + value.tobytes())


def unpack_array(extension):
    kind, size, ndim = struct.unpack_from("<cBB", extension.data)
    shape = struct.unpack_from(f"<{ndim}I", extension.data, 3)
    return np.frombuffer(extension.data[3 + 4 * ndim :], f"{kind.decode()}{size}").reshape(shape)


def pack(fields):
    return msgpack.packb(fields, default=pack_array)


class Peer:
    """A DEALER with one batch, which keeps track of the batch's next id."""

    def __init__(self, socket):
        self.socket, self.batch, self.next_id = socket, os.urandom(16), 0

    def exchange(self, frames):
        self.socket.send_multipart(frames)
        assert self.socket.poll(30_000), f"no reply to {frames!r:.2000}"
        header, *self.frames = self.socket.recv_multipart()
        return msgpack.unpackb(header or self.frames.pop(0), strict_map_key=False)

    def header(self, op, **fields):
        return {"v": 1, "op": op, "id": self.next_id, "batch": self.batch, **fields}

    def ask(self, op, **fields):
        reply = self.exchange([pack(self.header(op, **fields))])
        self.next_id += op not in ("hello", "renew")
        return reply


def code(reply):
    return reply.get("error", {}).get("code")


@contextlib.contextmanager
def connected(address, **socket_options):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        for name, value in {"linger": 0, "sndtimeo": 30_000, **socket_options}.items():
            setattr(socket, name, value)
        socket.connect(address)
        yield Peer(socket)


@pytest.fixture(scope="module")
def probe_address():
    with cpp.worker(program="probe_worker", sanitize=True) as running:
        yield running.address


@pytest.fixture
def probe(probe_address):
    with connected(probe_address) as peer:
        yield peer
        peer.ask("close")


def echo_actions(*choices):
    return [np.array(choices, np.int64), {"move": np.full((len(choices), 2), 0.25, np.float32)}]


def recode(*frames):
    program = cpp.build("recode", sanitize=True)
    done = subprocess.run([program], input=" ".join(frames), capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def as_shown(value):
    """A vector's value in the form that recode.cpp prints."""
    kind = value["type"]
    if kind in ("array", "scalar"):
        dtype = np.dtype(value["dtype"])
        read = {"c": lambda pair: complex(*map(float, pair)), "f": float}.get(dtype.kind, int)
        items = [read(item) for item in value.get("data", [value.get("value")])]
        return [kind, f"{dtype}{value.get('shape', [])}", np.array(items, dtype).tobytes().hex()]
    contents = {
        "nil": list,
        "bool": lambda: [value["value"]],
        "int": lambda: [int(value["value"])],
        "float": lambda: [struct.pack("<d", float(value["value"])).hex()],
        "str": lambda: [value["value"].encode().hex()],
        "bin": lambda: [value["hex"]],
        "list": lambda: [[as_shown(item) for item in value["items"]]],
        "tuple": lambda: [[as_shown(item) for item in value["items"]]],
        "map": lambda: [[as_shown(entry[side]) for entry in value["entries"]] for side in (0, 1)],
    }
    return [kind, *contents[kind]()]


@each("values")
def test_value_vector_decodes_and_encodes(vector):
    result = recode(IN_A_MAP + vector["hex"])
    assert result["header"][2] == [as_shown(vector["value"])]
    assert (result["encoded"] == IN_A_MAP + vector["hex"]) == vector["shortest"]


@pytest.mark.parametrize("vector", VECTORS["invalid_values"], ids=lambda vector: vector["name"])
def test_invalid_value_vector_is_refused(vector):
    assert recode(IN_A_MAP + vector["hex"]).get("error") in ("bad_message", "bad_request")


@each("messages")
def test_message_vector_decodes(vector):
    assert recode(*vector["frames"])["header"] == as_shown(vector["header"])


@each("invalid_messages")
def test_invalid_message_vector_is_refused(vector, probe):
    frames = [bytes.fromhex(frame).replace(bytes(range(16)), probe.batch) for frame in vector["frames"]]
    probe.next_id = 2
    assert code(probe.ask("open", env="discrete", num_envs=2)) is None
    assert code(probe.exchange(frames)) in vector["errors"]


def test_spaces_are_written_as_their_vectors(probe):
    spaces = {vector["name"]: msgpack.unpackb(bytes.fromhex(vector["hex"])) for vector in VECTORS["spaces"]}
    del spaces["discrete_with_start"]["dtype"]  # The default, which the library leaves out.
    names = [entry["name"] for entry in probe.ask("hello")["envs"][1:]]
    assert len(names) == 10
    for name in names:
        probe.batch = os.urandom(16)
        assert probe.ask("open", env=name, num_envs=1)["observation_space"] == spaces[name]
        probe.ask("close")


def test_nested_tuples_stop_at_the_depth_limit(probe):
    value = None
    for _ in range(5000):
        value = msgpack.ExtType(4, msgpack.packb([value]))
    reply = probe.ask("hello", x=value)
    assert (code(reply), reply["op"], reply["id"]) == ("bad_message", "hello", 0)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (100, "not UTF-8: ?"),
        (101, "asked for float64 items, but they are float32"),
        (102, "index 2 in 2 items"),
    ],
)
def test_an_env_that_throws_fails_alone(probe, choice, message):
    probe.ask("open", env="echo", num_envs=3)
    probe.ask("reset")
    reply = probe.ask("step", actions=echo_actions(1, choice, 2))
    assert reply["error"] == {"code": "env_error", "message": message, "envs": [1]}
    assert unpack_array(reply["obs"]["steps"])[[0, 2]].tolist() == [1, 1]
    assert probe.ask("step", actions=echo_actions(0, 0, 0))["error"]["message"] == "envs [1] need a reset"
    assert probe.ask("reset", envs=[1], options=[{"throw": True}])["error"]["envs"] == [1]
    reply = probe.ask("step", envs=[2, 0], actions=echo_actions(1, 2))
    assert unpack_array(reply["obs"]["steps"]).tolist() == [2, 2]


def test_a_stored_reply_keeps_its_frames(probe):
    probe.ask("open", env="echo", num_envs=2, frames=True)
    probe.ask("reset")
    request = [pack(probe.header("step", actions=echo_actions(0, 1)))]
    first = probe.exchange(request)
    assert probe.exchange(request) == first
    assert probe.frames == [b"\1" * (2 * 128 * 128 * 3)]


def test_an_expired_batch_gives_way_only_when_its_room_is_needed():
    with (
        cpp.worker("--max-envs", 4, "--lease", 1, sanitize=True) as running,
        connected(running.address) as silent,
        connected(running.address) as other,
    ):
        silent.ask("open", num_envs=3)
        deadline = time.monotonic() + 30
        while other.ask("hello")["free"]["envs"] < 4:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert code(other.ask("open", num_envs=1)) is None
        assert code(silent.ask("reset")) is None
        other.batch = os.urandom(16)
        assert code(other.ask("open", num_envs=2)) == "full"
        while code(other.ask("open", num_envs=2)) == "full":
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert code(silent.ask("reset")) == "unknown_batch"


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "authorized").mkdir()
    for name in ("server", "ann", "bob", "eve"):
        zmq.auth.create_certificates(tmp_path, name)
    for name in ("ann.key", "bob.key"):
        (tmp_path / name).rename(tmp_path / "authorized" / name)
    return tmp_path


def curve(keys, name):
    public, secret = zmq.auth.load_certificate(keys / f"{name}.key_secret")
    server, _ = zmq.auth.load_certificate(keys / "server.key")
    return {"curve_publickey": public, "curve_secretkey": secret, "curve_serverkey": server}


@pytest.mark.parametrize("name", ["eve", None], ids=["unlisted key", "no key"])
def test_a_stranger_fails_in_the_handshake(keys, name):
    failed = zmq.EVENT_HANDSHAKE_FAILED_AUTH if name else zmq.EVENT_DISCONNECTED
    with (
        cpp.worker("--keys", keys, sanitize=True) as running,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as socket,
        socket.get_monitor_socket(failed | zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor,
    ):
        for option, value in {"linger": 0, **(curve(keys, name) if name else {})}.items():
            setattr(socket, option, value)
        socket.connect(running.address)
        assert monitor.poll(30_000)
        event = struct.unpack_from("=H", monitor.recv_multipart()[0])[0]
        socket.disable_monitor()
        assert event == failed


def test_a_batch_belongs_to_its_key_until_that_is_revoked(keys):
    with (
        cpp.worker("--keys", keys, sanitize=True) as running,
        connected(running.address, **curve(keys, "ann")) as ann,
        connected(running.address, **curve(keys, "bob")) as bob,
    ):
        ann.ask("open", num_envs=1)
        bob.batch, bob.next_id = ann.batch, ann.next_id
        assert code(bob.ask("reset")) == "unknown_batch"
        assert code(bob.ask("close")) is None
        assert code(ann.ask("reset")) is None

        (keys / "authorized" / "ann.key").unlink()
        deadline = time.monotonic() + 30
        while code(ann.ask("hello")) != "unauthorized":
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert code(ann.ask("reset")) == "unauthorized"
        assert code(bob.ask("hello")) is None


def refused_start(*options):
    program = cpp.build(sanitize=True)
    command = [program, "--bind", "tcp://127.0.0.1:0", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert done.returncode in (1, 2) and not done.stdout
    return done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "pass --keys DIR, a folder from `zmqvec keygen DIR`; or --insecure"),
        (["--bind", "ipc:///x"], "must be tcp://HOST:PORT"),
        (["--bind", "tcp://127.0.0.1:70000"], "from 0 to 65535"),
        (["--keys", ""], "--keys needs a value"),
        (["--lease", "nan"], "positive number of seconds"),
        (["--max-envs=-1"], "--max-envs must be an integer"),
        (["--frobnicate"], "no such option"),
    ],
)
def test_a_wrong_command_line_is_refused(options, message):
    assert message in refused_start(*options)


def test_a_broken_key_folder_is_refused(keys):
    for file in (keys / "authorized").iterdir():
        file.write_text('public-key = "too short"')
    assert "no client's key" in refused_start("--keys", keys)
    (keys / "server.key_secret").write_text((keys / "server.key").read_text())
    assert "cannot read a key pair" in refused_start("--keys", keys)


def test_a_port_in_use_is_refused(probe_address):
    assert "Address already in use" in refused_start("--insecure", "--bind", probe_address)


ODD_VALUES = [
    *(None, True, False, 0, 1, 2, -1, 2**31, 2**32, 2**63, 2**64 - 1, -(2**63), 0.5, math.nan, math.inf),
    *("", "done", "same_step", "é" * 99, b"", bytes(16), [], [[]], [0, 0], {}, {1: 2}, {"throw": 1}),
    *(np.zeros(0), np.zeros((2, 0), np.float32), np.array([7, -7]), np.array([100, 102]), np.ones(2, bool)),
    *(
        msgpack.ExtType(3, item)
        for item in (b"f\2\0\x7c", b"i\1\xff", b"u\1\1", b"b\1\1", b"c\x08" + bytes(8))
    ),
    *(msgpack.ExtType(2, b"i\x08\1\2\0\0\0" + index + b"\0") for index in (bytes(4), b"\xff" * 4)),
    *(msgpack.ExtType(4, b"\x92\0\1"), msgpack.ExtType(5, b"\1"), msgpack.ExtType(100, b"x")),
]


def mutated_value(value, rng):
    """`value` with one part, at any depth, replaced or left out."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.3:
        return rng.choice(ODD_VALUES)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = mutated_value(value[key], rng)
    return value


def mutated_field(fields, keys, rng):
    key = rng.choice(keys)
    return fields | {key: mutated_value(fields[key], rng)}


def mutated_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        inserts = [b"", rng.randbytes(1), b"\xff" * 4, bytes([rng.randrange(0xC0, 0xE0)]), data[:at][-20:]]
        data[at : at + rng.choice([0, 1, 1, 1, 4, len(data)])] = rng.choice(inserts)
    return bytes(data)


@pytest.mark.parametrize(("program", "env"), [("cartpole_worker", "cartpole"), ("probe_worker", "echo")])
def test_mutated_messages_get_replies_and_disturb_no_other_batch(program, env):
    rng = random.Random(env)
    actions = echo_actions(0, 1) if env == "echo" else np.array([0, 1])
    kwargs = {"max_episode_steps": 4} if env == "echo" else {"render_mode": "rgb_array", "gravity": 5}
    outcomes = Counter()
    with (
        cpp.worker("--max-envs", 256, program=program, sanitize=True) as running,
        connected(running.address) as bystander,
        connected(running.address) as peer,
    ):
        bystander.ask("open", env=env, num_envs=2)
        obs = bystander.ask("reset", seeds=[1, 2])["obs"]
        requests = {
            "hello": {},
            "renew": {"batches": [bytes(16)]},
            "reset": {
                "seeds": [1, None],
                "options": [{"angle": 0.2}, None],
                "mask": [True, False],
                "envs": [1, 0],
            },
            "step": {"actions": actions, "envs": [1, 0]},
            "step_many": {"actions": [actions] * 4},
            "render": {"envs": [1]},
            "restore": {"states": ["running", "done"], "seeds": [1, 2], "obs": obs},
        }
        for _ in range(150):
            mode = rng.choice(["next_step", "same_step", "disabled", "freeze"])
            opening = {
                "env": env,
                "num_envs": 2,
                "kwargs": [kwargs, {}],
                "autoreset": mode,
                "info_steps": "all",
            }
            opening |= {"frames": True, "max_message_bytes": 2**20}
            for fields in [*(mutated_field(opening, list(opening), rng) for _ in range(4)), opening]:
                peer.ask("close")
                peer.batch = rng.randbytes(16)
                outcomes[code(peer.ask("open", **fields))] += 1
            assert code(peer.ask("reset")) is None
            for _ in range(40):
                op = rng.choice(list(requests))
                header = peer.header(op, **requests[op])
                if rng.random() < 0.7:
                    keys = list(requests[op] if requests[op] and rng.random() < 0.85 else header)
                    frames = [pack(mutated_field(header, keys, rng))]
                else:
                    frames = [mutated_bytes(pack(header), rng)]
                frames += [rng.randbytes(rng.choice([0, 1, 16])) for _ in range(rng.choice([0, 0, 1, 3]))]
                reply = peer.exchange(frames)
                outcomes[code(reply)] += 1
                unused = code(reply) in (
                    "bad_message",
                    "bad_version",
                    "unknown_op",
                    "unknown_batch",
                    "bad_id",
                )
                peer.next_id += not unused and op not in ("hello", "renew") and reply["id"] == peer.next_id

        after = bystander.ask("step", actions=actions)["obs"]
        bystander.ask("reset", seeds=[1, 2])
        assert bystander.ask("step", actions=actions)["obs"] == after
    # The mutations reached every layer, down to the envs.
    for outcome in (None, "bad_message", "bad_version", "bad_id", "bad_request", "needs_reset", "env_error"):
        assert outcomes[outcome] > 0, outcomes
    assert outcomes["bad_id"] < 300, outcomes
