"""A worker's bad reply gives the client a ProtocolError: no hang, no other error and no wrong data."""

import contextlib
import pickle
import threading
from collections import defaultdict

import msgpack
import numpy as np
import pytest
import zmq
from msgpack import ExtType

import zmqvec
from tests.fuzz.targets import Plain, ask_worker, new_session
from tests.protocol.test_bad_input import Maker, extension, framed, list_of, nested, zeros
from zmqvec.protocol.limits import MIB
from zmqvec.protocol.messages import envelope, pack

TIMEOUT = 20  # A client that waits for a better reply raises WorkerTimeoutError, and fails the test.


@contextlib.contextmanager
def fake_worker(op, spoil):
    """Yield the address of a worker that sends `spoil(reply)`, a list of frames, as its replies to `op`."""
    stop, sessions = threading.Event(), defaultdict(lambda: new_session(Plain))

    def answer(frames):
        request = msgpack.unpackb(frames[0])
        if request["op"] == "close":
            return pack(envelope(request))
        if request["op"] == "hello":
            reply = msgpack.unpackb(ask_worker(frames)[0][0]) | {"features": []}
        else:
            reply = msgpack.unpackb(sessions[request["batch"]].handle(frames)[0])
        return spoil(reply) if request["op"] in op.split() else pack(reply)

    def serve():
        while not stop.is_set():
            if router.poll(10):
                route, *frames = router.recv_multipart()
                router.send_multipart([route, *answer(frames)])

    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger = 0
        port = router.bind_to_random_port("tcp://127.0.0.1")
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield f"tcp://127.0.0.1:{port}"
        finally:
            stop.set()
            thread.join()


def roll_out(address):
    timeouts = dict.fromkeys(("timeout", "connect_timeout", "open_timeout"), TIMEOUT)
    with zmqvec.connect(address, 2, env="plain", max_message_mb=4, **timeouts) as envs:
        envs.reset()
        return envs.step(np.array([0, 1]))


def changed(**fields):
    return lambda reply: pack(reply | fields)


def added(value, frames=()):
    return lambda reply: [msgpack.packb(reply | {"extra": None})[:-1] + value, *frames]


def array(head, count):
    return ExtType(1, head + b"\1" + count.to_bytes(4, "little") + bytes(count * head[1]))


def empty_box():
    bound = ExtType(1, b"f\2\0\0\0")
    return {
        "type": "Box",
        "dtype": "float16",
        "shape": [0, (1 << 32) - 1, 1 << 30],
        "low": bound,
        "high": bound,
    }


def binary(size):
    return {"type": "MultiBinary", "n": size}


UNREADABLE = {
    "no msgpack": (lambda reply: [b"\xc1"], "malformed"),
    "nothing": (lambda reply: [b""], "malformed"),
    "no map": (lambda reply: [b"\x90"], "must be a map"),
    "cut short": (lambda reply: [pack(reply)[0][:-1]], "malformed"),
    "too many frames": (added(b"\xc0", [b"x"] * 1025), "raw frames, over the limit"),
    "too many levels": (added(nested(64)), "limit of 64 levels"),
    "too many values": (added(list_of(1 << 20, b"\x80")), "limit of 1,048,576 values"),
    "a list that claims 32 GB": (added(b"\xdd\xff\xff\xff\xff"), "malformed"),
    "4 GB when decompressed": (added(framed((1 << 32) - 1), [zeros(MIB)]), "over the limit"),
    "an error that is no map": (changed(error="no"), "`error` must be a map"),
}
WRONG = {
    "no features": ("hello", changed(features=None), "`features`"),
    "no cores": ("hello", changed(cores=0), "`cores`"),
    "an empty catalog": ("hello", changed(envs=[]), "must not be empty"),
    "a batch's error": ("hello", changed(error={"code": "needs_reset", "message": "odd"}), "odd"),
    "no space": ("open", changed(action_space=None), "invalid space"),
    "a space of 2 GB": ("open", changed(observation_space=binary(1 << 31)), "over the limit"),
    "spaces that add up": (
        "open",
        changed(observation_spaces=[binary(1), binary(4 * MIB)]),
        "over the limit",
    ),
    "an empty space that cannot be batched": ("open", changed(action_space=empty_box()), "empty shape"),
    "too few rows": ("reset", changed(obs=array(b"i\x08", 1)), "must have 2 rows"),
    "another dtype": ("step", changed(obs=array(b"f\x04", 2)), "must be int64"),
    "no rewards": ("step", changed(rewards=None), "`rewards`"),
    "an info for no env": ("step", changed(infos={"a": {"rows": [2], "values": [1]}}), "not a column"),
    "no batch": ("step", changed(batch=None), "names no batch"),
    "too large": ("step", added(b"\xc0", [bytes(MIB)] * 4), "limit of 4,194,304"),
}
CASES = WRONG | {
    f"{name}, to {op}": (op, *case) for name, case in UNREADABLE.items() for op in ("hello", "step")
}


def test_large_observations_may_be_left_out_only_on_the_direct_path():
    def spoil(reply):
        return pack(
            reply | {"observation_space": binary(1 << 15)} if reply["op"] == "open" else reply | {"obs": None}
        )

    with (
        fake_worker("open reset", spoil) as address,
        zmqvec.connect(address, 2, env="plain", processes=2) as envs,
        pytest.raises(zmqvec.ProtocolError, match="`obs` must be"),
    ):
        envs.reset()


def test_the_fake_worker_is_sound_until_it_is_spoilt():
    with fake_worker("step", pack) as address:
        assert roll_out(address)[0].tolist() == [1, 1]


@pytest.mark.parametrize("case", CASES)
def test_a_bad_reply_raises_protocol_error(case):
    op, spoil, words = CASES[case]
    with fake_worker(op, spoil) as address, pytest.raises(zmqvec.ProtocolError, match=words) as caught:
        roll_out(address)
    assert caught.value.worker == address


@pytest.mark.parametrize("op", ["hello", "open", "step"])
def test_a_pickle_in_a_reply_is_never_loaded(tmp_path, op):
    spoil = added(extension(100, pickle.dumps(Maker(tmp_path / "unpickled"))))
    with fake_worker(op, spoil) as address, pytest.raises(zmqvec.ProtocolError, match="extension 100"):
        roll_out(address)
    assert not list(tmp_path.iterdir())
