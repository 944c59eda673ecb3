"""A worker's bad reply gives the client a ProtocolError: no hang, no other error and no wrong data."""

import contextlib
import pickle
import struct
import threading
from collections import defaultdict

import msgpack
import numpy as np
import pytest
import zmq
from msgpack import ExtType

import zmqvec
from tests.fuzz.inputs import Plain, new_session
from tests.fuzz.running import RUN_SETTINGS
from tests.fuzz.serving import ask_worker
from tests.protocol.test_bad_input import Maker, extension, framed, list_of, nested, zeros
from tests.support.in_process import Worker
from zmqvec.protocol.limits import MIB
from zmqvec.protocol.messages import envelope, pack
from zmqvec.protocol.reply import SIZES, Tail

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


def test_large_observations_may_not_be_left_out():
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


def step_by_run(spoil):
    """Step batches of two envs and of one, on a worker that sends `spoil(reply, raw_frames)` for that."""

    def answer(frames):
        for header, *raw in worker.ask(frames):
            reply = msgpack.unpackb(header)
            yield spoil(reply, raw) if stepping.is_set() and "parts" in reply else [header, *raw]

    options, stepping = (
        dict.fromkeys(("timeout", "connect_timeout", "open_timeout"), TIMEOUT),
        threading.Event(),
    )
    with (
        contextlib.closing(Worker(RUN_SETTINGS)) as worker,
        answering(answer) as address,
        zmqvec.connect(address, 3, env="Mixed", direct=False, compression=None, **options) as envs,
    ):
        envs.reset()
        stepping.set()
        return envs.step(np.array([0, 1, 1]))


def updated(fields, changes):
    """Set fields to values, or to functions of their old values."""
    return fields | {name: each(fields[name]) if callable(each) else each for name, each in changes.items()}


def with_fields(**changes):
    return lambda reply, raw: [*pack(updated(reply, changes)), *raw]


def with_parts(frames=lambda raw: raw, **changes):
    def spoil(reply, raw):
        parts = zip(("rows", "sizes", "times", "records", "tails", "columns"), reply["parts"], strict=True)
        return [*pack(reply | {"parts": [*updated(dict(parts), changes).values()]}), *frames(raw)]

    return spoil


def in_tails(skipped=0, frames=lambda raw: raw, **changes):
    """Change each part's tail, and keep its size right."""

    def spoil(reply, raw):
        sizes, tails, rest = b"", b"", reply["parts"][4]
        for rows, records, size, _ in SIZES.iter_unpack(reply["parts"][1]):
            tail, rest = Tail(*msgpack.unpackb(rest[:size])), rest[size:]
            tails += (packed := msgpack.packb([*updated(tail._asdict(), changes).values()]))
            sizes += SIZES.pack(rows, records, len(packed), skipped)
        return with_parts(frames, sizes=sizes, tails=tails)(reply, raw)

    return spoil


def in_format(**fields):
    return in_tails(format=lambda old: msgpack.packb(msgpack.unpackb(old) | fields))


def rows(*numbers):
    return with_parts(rows=struct.pack(f"<{len(numbers)}i", *numbers))


SCHEMA = [["a", "int64", [], True]]
BAD_PARTS = {
    "no msgpack": (lambda reply, raw: [b"\xc1"], "malformed"),
    "too many levels": (lambda reply, raw: added(nested(64), raw)(reply), "limit of 64 levels"),
    "no token": (with_fields(token=None), "names no batch"),
    "no number": (with_fields(number=None), "needs `id`, `number` and `parts`"),
    "too few items": (with_fields(parts=lambda old: old[:5]), "`parts` must hold"),
    "no parts": (with_parts(sizes=b"", times=b""), "of sizes and of times"),
    "times for one part": (with_parts(times=lambda old: old[:16]), "of sizes and of times"),
    "a strange row": (rows(0, 1, 3), "distinct rows of its request"),
    "a negative row": (rows(0, 1, -1), "distinct rows of its request"),
    "a row twice": (rows(0, 0, 2), "distinct rows of its request"),
    "a byte too few": (with_parts(records=lambda old: old[:-1]), "records of their format have"),
    "no format": (in_tails(format=b""), "malformed"),
    "a format that is no map": (in_tails(format=b"\x90"), "must be a map"),
    "rewards of 32 GB": (in_format(reward_shape=[1 << 16] * 2), "records of their format have"),
    "too many schemas": (in_format(schemas=msgpack.packb([SCHEMA] * 17)), "up to 16 lists"),
    "an info of objects": (in_format(schemas=msgpack.packb([[["a", "O", [], False]]])), "cannot travel"),
    "no frame": (with_parts(lambda raw: []), "a column for each"),
    "a frame too many": (with_parts(lambda raw: raw * 2, columns=2), "a column for each"),
    "a short frame": (with_parts(lambda raw: [raw[0][:-1]]), "must have 12000 bytes"),
    "no block": (in_tails(skipped=1), "lacks a column that it has compressed"),
    "blocks that are not LZ4": (in_tails(skipped=1, compressed=[b"\xff" * 9]), "not an LZ4 block"),
    "tails that are no msgpack": (with_parts(tails=lambda old: b"\xc1" * len(old)), "malformed"),
    "a tail of the wrong types": (in_tails(called=None), "wrong type"),
    "no text": (in_tails(values=[]), "lacks the observations"),
    "an info for no env": (in_tails(info_slots=[3], infos=[{"a": 1}]), "rows that it does not have"),
    "an info that is no map": (in_tails(infos=lambda old: [1] * len(old)), "must be a map"),
    "columns for too many envs": (in_tails(info_columns=[[0, 4, {}]]), "pass the last row"),
    "a start for no env": (in_tails(start_slots=[3], starts=[None]), "rows that it does not have"),
    "rewards that are a list": (in_tails(fields={"rewards": [[0, [1.0, 1.0]]]}), "`rewards` must be"),
    "an error that is no map": (in_tails(fields={"error": "no"}), "`error` must be a map"),
    "a pickle": (in_tails(values=[ExtType(100, pickle.dumps(None))]), "extension 100"),
}


def test_the_worker_with_run_is_sound_until_it_is_spoilt():
    obs, rewards, *_ = step_by_run(in_tails())
    assert (obs["n"].tolist(), obs["word"], rewards.shape) == ([1, 1, 1], ("a",) * 3, (3, 2))


@pytest.mark.parametrize("case", BAD_PARTS)
def test_bad_parts_raise_protocol_error(case):
    spoil, words = BAD_PARTS[case]
    with pytest.raises(zmqvec.ProtocolError, match=words):
        step_by_run(spoil)
