"""A real worker under a cap on memory refuses whatever passes a limit, in words, and carries on."""

import itertools
import os
import pickle
import resource
import struct
import sys

import gymnasium as gym
import lz4.block
import msgpack
import numpy as np
import pytest
import zmq
from msgpack import ExtType

import zmqvec
from tests.support.raw_run import encode, named
from tests.support.workers import Worker
from zmqvec.protocol.limits import MIB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")

LIMIT = 4 * MIB
MEMORY_CAP = 768 * MIB
PATIENCE_MS = 20_000
WIDE = "tests.protocol.test_bad_input:Wide"


class Wide(gym.Env):
    """Observes `size` bytes of noise."""

    def __init__(self, size=1):
        self.observation_space = gym.spaces.Box(0, 255, (size,), np.uint8)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.integers(0, 256, self.observation_space.shape, np.uint8), 0.0, False, False, {}


@pytest.fixture(scope="module")
def worker():
    with Worker(
        *(f"wide={WIDE}", "--allow-kwarg", "size", "--max-message-mb", LIMIT // MIB, "--max-envs", 64),
        # Threads reserve address space for each core, which the cap would count.
        env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP)),
    ) as worker:
        yield worker
        assert "Traceback" not in worker.log


class Caller:
    """A client that sends whatever it is told to, with one open batch."""

    def __init__(self, socket):
        self.socket, self.batch, self.id = socket, os.urandom(16), 0
        self.pid = self.ask("open", num_envs=1)["pid"]

    def send(self, op, extra=b"\xc0", frames=(), **fields):
        """`extra` is the msgpack value of one more field, which no request knows."""
        fields = {"v": 1, "op": op, "id": self.id, "batch": self.batch, **fields, "extra": None}
        self.socket.send_multipart([msgpack.packb(fields)[:-1] + extra, *frames])

    def ask(self, op, *args, **fields):
        self.send(op, *args, **fields)
        assert self.socket.poll(PATIENCE_MS), f"no reply to {op}"
        reply = msgpack.unpackb(self.socket.recv_multipart()[0])
        self.id += (
            op != "hello"
            and reply.get("batch") == self.batch
            and reply.get("error", {}).get("code") != "bad_message"
        )
        return reply

    def check_unharmed(self):
        assert "obs" in self.ask("reset")


@pytest.fixture(scope="module")
def caller(worker):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.connect(worker.address)
        yield Caller(socket)


def extension(code, data):
    return msgpack.packb(ExtType(code, data))


def framed(size, index=0, codec=1):
    return extension(2, b"u\1\1" + struct.pack("<IIB", size, index, codec))


def list_of(count, item):
    return b"\xdd" + struct.pack(">I", count) + item * count


def nested(levels, inside=b"\xc0"):
    return b"\x91" * levels + inside


def wrapped(times, code, before, after=b"", levels=0):
    """Return extensions inside one another, with `levels` of lists between each and the next."""
    value = b"\xc0"
    for _ in range(times):
        value = extension(code, before + nested(levels, value) + after)
    return value


def zeros(size):
    return lz4.block.compress(bytes(size), store_size=False)


def huge_box():
    bound = ExtType(1, b"u\1\0\0")
    box = {"type": "Box", "dtype": "uint8", "shape": [1 << 31], "low": bound, "high": bound}
    return extension(8, msgpack.packb(box))


SIZE, DEPTH, VALUES = f"limit of {LIMIT:,}", "limit of 64 levels", "limit of 1,048,576 values"
# What makes the field and the frames, and what the refusal must say. The desk reads these in any request.
PAST_A_LIMIT = {
    "a long header": (lambda: (msgpack.packb(bytes(LIMIT)), ()), SIZE),
    "frames that add up": (lambda: (b"\xc0", [bytes(MIB)] * 4), SIZE),
    "one frame too many": (lambda: (b"\xc0", [b"x"] * 1025), "limit of 1024"),
    "far too many frames": (lambda: (b"\xc0", [b"x"] * 20_000), "limit of 1024"),
    "one level too many": (lambda: (nested(64), ()), DEPTH),
    "far too many levels": (lambda: (nested(100_000), ()), DEPTH),
    "too many values": (lambda: (list_of(1 << 20, b"\x80"), ()), VALUES),
    "a list that claims 32 GB": (lambda: (b"\xdd\xff\xff\xff\xff", ()), "malformed"),
    "lists that each claim 8 MB": (lambda: (b"\xdd\0\x0f\0\0" * 1000 + bytes(1_000_000), ()), "malformed"),
}
# Only a runner looks into extensions.
PAST_A_LIMIT_INSIDE = {
    "4 GB when decompressed": (lambda: (framed((1 << 32) - 1), [zeros(MIB)]), SIZE),
    "blocks that add up": (
        lambda: (b"\x95" + b"".join(framed(MIB, index) for index in range(5)), [zeros(MIB)] * 5),
        SIZE,
    ),
    "a block that is larger than it says": (lambda: (framed(100), [zeros(MIB)]), "not an LZ4 block"),
    "one frame for many arrays": (lambda: (list_of(1000, framed(MIB)), [zeros(MIB)]), "belongs to another"),
    "an array that claims 4 GB": (lambda: (extension(1, b"u\1\1\xff\xff\xff\xff"), ()), "needs 4294967295"),
    "strings padded to 40 GB": (
        lambda: (extension(6, msgpack.packb(["U", [100_001], ["x" * 100_000, *[""] * 100_000]])), ()),
        SIZE,
    ),
    "a space of 2 GB": (lambda: (huge_box(), ()), SIZE),
    "values in a tuple": (lambda: (extension(4, list_of(1 << 20, b"\x80")), ()), VALUES),
    "levels of tuples": (lambda: (wrapped(1000, 4, b"\x91"), ()), DEPTH),
    "levels in arrays of objects": (lambda: (wrapped(3, 6, b"\x93\xa1O\x91\x01\x91", levels=40), ()), DEPTH),
    "levels in graphs": (lambda: (wrapped(3, 7, b"\x93", b"\xc0\xc0", levels=40), ()), DEPTH),
}


@pytest.mark.parametrize(
    ("op", "case"),
    [("hello", case) for case in PAST_A_LIMIT]
    + [("reset", case) for case in PAST_A_LIMIT | PAST_A_LIMIT_INSIDE],
)
def test_a_message_past_a_limit_is_refused_in_words(caller, op, case):
    make, words = (PAST_A_LIMIT | PAST_A_LIMIT_INSIDE)[case]
    error = caller.ask(op, *make())["error"]
    assert error["code"] in ("bad_message", "bad_request")
    assert words in error["message"]
    caller.check_unharmed()


def test_messages_just_within_the_limits_are_served(caller):
    assert "obs" in caller.ask("reset", msgpack.packb(bytes(LIMIT - 100)))
    assert "obs" in caller.ask("reset", frames=[b"x"] * 1024)
    assert "obs" in caller.ask("reset", nested(63))
    assert "obs" in caller.ask("reset", list_of((1 << 20) - 5, b"\0"))
    assert "obs" in caller.ask("reset", framed(LIMIT - 100), [zeros(LIMIT - 100)])


def test_the_cap_on_memory_holds_for_runners(caller):
    assert resource.prlimit(caller.pid, resource.RLIMIT_AS) == (MEMORY_CAP, MEMORY_CAP)


def test_a_frame_far_past_the_limit_costs_only_its_connection(caller):
    with caller.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        caller.send("reset", frames=[bytes(4 * LIMIT)])
        assert monitor.poll(PATIENCE_MS)
        caller.socket.disable_monitor()
    caller.check_unharmed()


@pytest.mark.parametrize(
    ("num_envs", "code", "words"),
    [
        (65, "full", "of 64 envs"),
        (65537, "bad_request", "from 1 to 65536"),
        (1 << 62, "bad_request", "from 1 to 65536"),
        (-1, "bad_request", "from 1 to 65536"),
    ],
)
def test_too_many_envs_are_refused(caller, num_envs, code, words):
    error = caller.ask("open", batch=os.urandom(16), num_envs=num_envs)["error"]
    assert error["code"] == code
    assert words in error["message"]
    caller.check_unharmed()


def test_arguments_that_all_envs_share_are_checked_once(caller):
    kwargs = dict.fromkeys(map(str, range(100_000)))
    error = caller.ask("open", batch=os.urandom(16), num_envs=65536, kwargs=kwargs)["error"]
    assert error["code"] == "not_allowed"


@pytest.fixture(scope="module")
def run(caller):
    """Return a function that resets one env by `run`, with these arguments of `Caller.ask`."""
    batch, ids = os.urandom(16), itertools.count(1)
    token = caller.ask("open", batch=batch, num_envs=1, group=bytes(16))["token"]
    fields = {"batch": None, "token": token, "after": 0, "seen": 1 << 62, "batches": named((batch, 1))}
    fields |= {"widths": [], "patience": 0.0}

    def run(*args, request=None):
        return caller.ask("run", *args, id=next(ids), request=request or encode("reset", [0]), **fields)

    return run


def error_in_part(reply):
    return msgpack.unpackb(reply["parts"][4])[-1].get("error")


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_run_past_a_limit_is_refused_in_words(run, case):
    make, words = PAST_A_LIMIT[case]
    assert words in run(*make())["error"]["message"]
    assert error_in_part(run()) is None


@pytest.mark.parametrize("place", ["columns", "args"])
@pytest.mark.parametrize(
    "case",
    [*[*PAST_A_LIMIT][4:], *[*PAST_A_LIMIT_INSIDE][4:]],  # The first four of each are about frames.
)
def test_a_value_past_a_limit_inside_a_run_is_refused_in_words(run, case, place):
    make, words = (PAST_A_LIMIT | PAST_A_LIMIT_INSIDE)[case]
    value = make()[0]
    request = encode("reset", [0], **{place: {"extra": [value] if place == "columns" else value}})
    error = error_in_part(run(request=request))
    assert error["code"] == "bad_request"
    assert words in error["message"]
    assert error_in_part(run()) is None


class Maker:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("form", ["extension", "msgpack-numpy"])
def test_a_pickle_is_refused_and_never_loaded(caller, run, tmp_path, form):
    data = pickle.dumps(Maker(tmp_path / "unpickled"))
    value, words = ExtType(100, data), "extension 100 is not accepted"
    if form == "msgpack-numpy":
        value = {b"nd": True, b"type": "|O", b"kind": b"O", b"shape": [1], b"data": data}
        words = "dtype |O cannot travel"
    for reply in (
        caller.ask("reset", options=[{"a": value}]),
        caller.ask("open", batch=os.urandom(16), num_envs=1, kwargs={"size": value}),
        {"error": error_in_part(run(request=encode("reset", [0], args={"a": msgpack.packb(value)})))},
    ):
        assert reply["error"]["code"] == "bad_request"
        assert words in reply["error"]["message"]
    assert not list(tmp_path.iterdir())
    caller.check_unharmed()


@pytest.fixture(params=["direct", "tcp"])
def open_wide(request, worker):
    def open_wide(size, **options):
        direct = request.param == "direct"
        return zmqvec.connect(worker.address, 1, env_kwargs={"size": size}, direct=direct, **options)

    open_wide.path = request.param
    return open_wide


LIMITS = pytest.mark.parametrize(
    ("limit", "options"), [(LIMIT, {}), (MIB, {"max_message_mb": 1})], ids=["the worker's", "the client's"]
)


@LIMITS
def test_observations_just_under_the_limit_are_exact(open_wide, limit, options):
    size = limit - 512
    local = gym.vector.SyncVectorEnv([lambda: Wide(size)])
    with open_wide(size, **options) as envs:
        assert envs.stats()[0]["path"] == open_wide.path
        assert np.array_equal(envs.reset(seed=1)[0], local.reset(seed=1)[0])
        assert np.array_equal(envs.step(np.array([0]))[0], local.step(np.array([0]))[0])


@LIMITS
@pytest.mark.parametrize("excess", [1, -16], ids=["alone", "with the header"])
def test_observations_just_over_the_limit_say_how_to_raise_it(open_wide, limit, options, excess):
    advice = f"limit of {limit:,}; raise max_message_mb in the client and --max-message-mb on the worker"
    with pytest.raises(zmqvec.ZmqVecError, match=advice), open_wide(limit + excess, **options) as envs:
        envs.reset()


def test_a_request_over_the_limit_is_not_sent(open_wide):
    with open_wide(1) as envs:
        with pytest.raises(ValueError, match=SIZE):
            envs.reset(options={"map": np.zeros(LIMIT, np.uint8)})
        assert envs.reset()[0].shape == (1, 1)
