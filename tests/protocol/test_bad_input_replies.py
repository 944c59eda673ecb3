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
from tests.fuzz.targets import TABLE_SETTINGS, Plain, ask_worker, new_session
from tests.protocol.test_bad_input import Maker, extension, framed, list_of, nested, zeros
from tests.support.in_process import Worker
from zmqvec.protocol.limits import MIB
from zmqvec.protocol.messages import envelope, pack

TIMEOUT = 20  # A client that waits for a better reply raises WorkerTimeoutError, and fails the test.


@contextlib.contextmanager
def fake_worker(op, spoil):
    """Yield the address of a worker that sends `spoil(reply)`, a list of frames, as its replies to `op`."""
    sessions = defaultdict(lambda: new_session(Plain))

    def answer(frames):
        request = msgpack.unpackb(frames[0])
        if request["op"] == "close":
            return pack(envelope(request))
        if request["op"] == "hello":
            reply = msgpack.unpackb(ask_worker(frames)[0][0]) | {"features": []}
        else:
            reply = msgpack.unpackb(sessions[request["batch"]].handle(frames)[0])
        return spoil(reply) if request["op"] in op.split() else pack(reply)

    with answering(lambda frames: [answer(frames)]) as address:
        yield address


@contextlib.contextmanager
def answering(answer):
    """Yield the address of a socket that sends the messages `answer(frames)` for each that it gets."""
    stop = threading.Event()

    def serve():
        while not stop.is_set():
            if router.poll(10):
                route, *frames = router.recv_multipart()
                for reply in answer(frames):
                    router.send_multipart([route, *reply])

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


def step_in_a_table(spoil, **options):
    """Step batches of two envs and of one, on a worker that sends `spoil(reply, raw_frames)` for rows."""

    def answer(frames):
        for header, *raw in worker.ask(frames):
            reply = msgpack.unpackb(header)
            yield spoil(reply, raw) if "rows" in reply else [header, *raw]

    options |= dict.fromkeys(("timeout", "connect_timeout", "open_timeout"), TIMEOUT)
    with (
        contextlib.closing(Worker(TABLE_SETTINGS)) as worker,
        answering(answer) as address,
        zmqvec.connect(address, 3, direct=False, compression="lz4", **options) as envs,
    ):
        envs.reset()
        return envs.step(np.array([0, 1, 1]))


def with_fields(**changes):
    """Set fields of a reply to values, or to functions of their old values."""

    def spoil(reply, raw):
        new = {name: each(reply.get(name)) if callable(each) else each for name, each in changes.items()}
        return [*pack(reply | new), *raw]

    return spoil


def with_frames(change, **changes):
    return lambda reply, raw: with_fields(**changes)(reply, change(raw))


def in_layout(**fields):
    return lambda old: msgpack.packb(msgpack.unpackb(old) | fields)


def in_extras(**fields):
    def change(extras):
        return [[position, msgpack.packb(msgpack.unpackb(header) | fields)] for position, header in extras]

    return with_fields(extras=change)


SCHEMA = [["a", "int64", [], "plain"]]
BAD_ROWS = {
    "no msgpack": (lambda reply, raw: [b"\xc1"], "malformed"),
    "too many levels": (lambda reply, raw: added(nested(64), raw)(reply), "limit of 64 levels"),
    "no batches": (with_fields(batches=b""), "one or more batches"),
    "half a batch": (with_fields(batches=lambda old: old[:30]), "20 bytes for each"),
    "a strange batch": (with_fields(batches=lambda old: bytes(16) + old[16:]), "not in its request"),
    "another size": (with_fields(batches=lambda old: old[:-4] + b"\2\0\0\0"), "not in its request"),
    "another order": (with_fields(batches=lambda old: old[20:] + old[:20]), "order of its request"),
    "a batch twice": (with_fields(batches=lambda old: old[:20] * 2), "order of its request"),
    "a short `batch`": (with_fields(batch=b"short"), "`batch` must be 16 bytes"),
    "an error that is no map": (with_fields(error="no"), "`error` must be a map"),
    "no layout": (with_fields(layout=None), "`layout` must be"),
    "a layout that is no map": (with_fields(layout=b"\x90"), "must be a map"),
    "a strange leaf": (with_fields(layout=in_layout(small=[[["x"], "int64", []]])), "space lacks"),
    "another dtype": (with_fields(layout=in_layout(small=[[["n"], "float64", []]])), "space lacks"),
    "rewards of 32 GB": (with_fields(layout=in_layout(reward_shape=[1 << 16] * 2)), "too wide"),
    "too many schemas": (with_fields(layout=in_layout(schemas=[SCHEMA] * 17)), "too many columns"),
    "an info of objects": (
        with_fields(layout=in_layout(schemas=[[["a", "O", [], "typed"]]])),
        "cannot travel",
    ),
    "a byte too few": (with_fields(rows=lambda old: old[:-1]), "`rows` must have"),
    "a byte too many": (with_fields(rows=lambda old: old + b"\0"), "`rows` must have"),
    "a schema that is not there": (
        with_fields(layout=in_layout(schemas=[SCHEMA]), rows=lambda old: b"\2" + old[1:]),
        "names schema 2",
    ),
    "seconds for one batch": (with_fields(seconds=bytes(8)), "`seconds` must hold 2"),
    "no frame": (with_frames(lambda raw: []), "a frame for each"),
    "a frame too many": (with_frames(lambda raw: raw * 2), "a frame for each"),
    "a short frame": (with_frames(lambda raw: [bytes(35_999)], blocks=None), "needs 36000 bytes"),
    "bytes after the blocks": (with_frames(lambda raw: [raw[0] + b"\0"]), "does not hold blocks"),
    "blocks that are not LZ4": (with_frames(lambda raw: [b"\xff" * len(raw[0])]), "not an LZ4 block"),
    "blocks for two leaves": (with_fields(blocks=lambda old: old * 2), "`blocks` must have 1"),
    "a block for one batch": (with_fields(blocks=lambda old: [old[0][:4]]), "must hold 2 numbers"),
    "blocks of 4 GB": (with_fields(blocks=[b"\xff" * 8]), "does not hold blocks"),
    "no extras": (with_fields(extras=None), "sent no extras"),
    "extras for no batch": (with_fields(extras=[[2, b"\x80"]]), "position of a batch"),
    "extras twice": (with_fields(extras=lambda old: old[:1] * 2), "position of a batch"),
    "extras with no header": (with_fields(extras=[[0], [1]]), "position of a batch"),
    "extras that are no msgpack": (with_fields(extras=[[0, b"\xc1"], [1, b"\xc1"]]), "malformed"),
    "no text": (in_extras(obs={"image": None, "n": None, "word": None}), "must be an array or a list"),
    "an info for no env": (in_extras(infos={"a": {"rows": [2], "values": [1]}}), "not a column"),
    "a start for no env": (in_extras(starts=[[2, None]]), "`starts`"),
    "rewards that are a list": (in_extras(rewards=[1.0, 1.0]), "`rewards` must be"),
    "a pickle": (in_extras(infos=ExtType(100, pickle.dumps(None))), "extension 100"),
}


def test_the_worker_with_a_table_is_sound_until_it_is_spoilt():
    obs, rewards, *_ = step_in_a_table(with_fields())
    assert (obs["n"].tolist(), obs["word"], rewards.shape) == ([1, 1, 1], ("a",) * 3, (3, 2))


@pytest.mark.parametrize("case", BAD_ROWS)
def test_bad_rows_raise_protocol_error(case):
    spoil, words = BAD_ROWS[case]
    with pytest.raises(zmqvec.ProtocolError, match=words):
        step_in_a_table(spoil)
