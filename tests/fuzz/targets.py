"""What the fuzzer calls, and the valid inputs that it starts from. Nothing here needs atheris.

An input is one byte that picks a situation, and then a message's frames with SEPARATOR between them. A target
returns if the message was taken, or refused in the documented way; whatever it raises is a finding.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import socket
import struct
import tempfile
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import msgpack
import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from zmqvec.client.batch_state import State
from zmqvec.client.requests import Call
from zmqvec.protocol.step_batches import read_batches, write_batches
from zmqvec.table.layout import Layout, read_layout, schema_of, table_leaves
from zmqvec.table.reader import Reader
from zmqvec.table.table import DONE_WITH_EXTRAS, ORDERED
from zmqvec.transport.doorbell import Doorbell

from tests.support import in_process
from tests.support.envs import SPACES
from tests.support.in_process import Worker, batch_id
from tests.support.simulated import Vector
from zmqvec.client.options import Options
from zmqvec.client.results import ResultBuilder
from zmqvec.client.snapshot import Snapshot, rows_of
from zmqvec.client.worker_info import WorkerInfo
from zmqvec.conformance.probe import JOURNAL
from zmqvec.envs.attributes import Access
from zmqvec.envs.session import Session
from zmqvec.errors import ProtocolError, WorkerLostError, WorkerTimeoutError, ZmqVecError
from zmqvec.pool.placement import Share, divide
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.encode import Encoder, NumpyMapEncoder
from zmqvec.protocol.leaves import FlatSpace
from zmqvec.protocol.limits import MIB, Limits
from zmqvec.protocol.messages import envelope, field, list_field, pack, peek
from zmqvec.protocol.seals import Sealed, read_sealed, write_sealed
from zmqvec.protocol.spaces import describe
from zmqvec.shm.files import shared_file
from zmqvec.transport.addresses import Address
from zmqvec.transport.unix_connection import CONTROL, REPLY_FOR_ROWS, RING, UnixConnection
from zmqvec.worker.settings import Served, Settings

SEPARATOR = b"\xc1\xc1\xc1"  # The one byte that msgpack never uses.
LIMITS = Limits(max_message_bytes=MIB // 8)
BATCH, OTHER_BATCH = b"b" * 16, b"o" * 16
ADDRESS = Address(path="fuzz")
ERROR_CODES = {
    *("bad_message", "bad_version", "unknown_op", "unknown_batch", "bad_id", "busy", "unknown_env", "full"),
    *("bad_request", "unsupported", "not_allowed", "needs_reset", "env_error", "too_large", "no_table"),
    "bad_snapshot",
}


def join(situation, frames):
    return bytes([situation]) + SEPARATOR.join(map(bytes, frames))


def split(data):
    return data[0] if data else 0, data[1:].split(SEPARATOR)


def encode(**fields):
    return Encoder(LIMITS, frames=True, compression="lz4").encode({"v": 1, "batch": BATCH, **fields})


def values():
    """Return a value of each kind that can travel."""
    return [
        *(None, True, -1, 1 << 63, 1 << 80, 0.5, "text", b"bytes", [], {}, (), (1, ("a",)), {1: [2], (): 3}),
        *(np.float32(1), np.bool_(True), np.uint64(7), np.complex64(1j), np.array(3), np.zeros((2, 0))),
        *(np.arange(2), np.ones((2, 2), np.float16), np.zeros(2, bool), np.array(["a", "bc"])),
        np.array([None, {}], object),
        spaces.GraphInstance(np.zeros((1, 2)), None, None),
        np.random.default_rng(0),
        np.random.Generator(np.random.Philox(0)),
        spaces.Discrete(2, seed=0),
    ]


class Plain(gym.Env):
    """Ends at its second step, and echoes its options and actions in its infos."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)
    steps = knob = 0
    _np_random = np.random.default_rng(0)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {"options": options}

    def step(self, action):
        self.steps += 1
        return self.observe(), 1.0, self.steps == 2, False, {"action": action, "more": {"steps": self.steps}}

    def observe(self):
        return self.steps

    def render(self):
        return np.zeros((1, 1, 3), np.uint8)

    def echo(self, *args, **kwargs):
        return args, kwargs


class Nested(Plain):
    observation_space = spaces.Dict(n=spaces.Discrete(3), more=spaces.Tuple([spaces.Text(2, charset="a")]))
    action_space = spaces.Dict(move=spaces.Tuple([spaces.Discrete(2)]))

    def observe(self):
        return {"n": self.steps, "more": ("a",)}


class Tabled(Plain):
    """Has a leaf that is small, one that is large and one with no column, and rewards that are vectors."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (12_000,), np.uint8), n=spaces.Discrete(3), word=spaces.Text(2, charset="a")
    )

    def step(self, action):
        self.steps += 1
        info = {"steps": self.steps, "pair": np.ones(2, np.float32)} if np.all(action) else {"flag": np.True_}
        return self.observe(), np.ones(2), self.steps == 2, False, info

    def observe(self):
        return {"image": np.zeros(12_000, np.uint8), "n": self.steps, "word": "a"}


def new_session(env):
    return Session(
        LIMITS, Access(["knob", "echo"], snapshot_keys=[b"key"]), lambda: (env, {}), in_caller=True
    )


def requests(env):
    """Return the fields of valid requests to a batch of two of `env`."""
    nested = env is Nested
    actions = {"move": [np.array([0, 1])]} if nested else np.array([0, 1])
    obs = {"n": np.array([0, 1]), "more": [["a", "a"]]} if nested else np.array([0, 1])
    start = {"seed": 1, "rng": np.random.default_rng(0).bit_generator.state}
    episode = {"start": start, "options": {}, "digest": 0, "actions": [actions]}
    return [
        {"op": "reset", "seeds": [1, None], "options": [{"a": 1}, None]},
        {"op": "reset", "envs": [1, 0], "mask": [True, False]},
        {"op": "step", "actions": actions},
        {"op": "step_many", "actions": [actions] * 3},
        {"op": "render"},
        {"op": "invoke", "kind": "set", "name": "knob", "values": [1, 2]},
        {"op": "invoke", "kind": "call", "name": "echo", "args": [1], "each": [[1], []], "kwargs": {"a": 1}},
        {"op": "invoke", "kind": "get", "name": "action_space"},
        {
            "op": "restore",
            "states": ["running", "done"],
            "seeds": [1, 2],
            "obs": obs,
            "episodes": [episode] * 2,
        },
    ]


def _named_entries(pairs):
    return {key: value for key, value in pairs if type(key) is str}


def check_reply(frames, *, plain=False):
    """A `plain` reply has lists for tuples, even as keys, which no dict can hold."""
    if plain:
        options = {"strict_map_key": False, "unicode_errors": "surrogatepass"}
        reply = msgpack.unpackb(frames[0], object_pairs_hook=_named_entries, **options)
    else:
        reply = Decoder(LIMITS, numpy_maps=True).decode(frames)
    assert reply["v"] == 1
    if "error" in reply:
        assert reply["error"]["code"] in ERROR_CODES and reply["error"]["message"] is not None
    return reply


# The decoder.

_TIGHT = Limits(max_message_bytes=LIMITS.max_message_bytes, max_frames=2, max_depth=8, max_values=24)
_DECODERS = [Decoder(LIMITS), Decoder(LIMITS, numpy_maps=True), Decoder(LIMITS, opaque=True), Decoder(_TIGHT)]


def fuzz_decoder(data):
    situation, frames = split(data)
    try:
        if situation % 5 == 4:
            peek(frames[0])
        else:
            assert type(_DECODERS[situation % 5].decode(frames)) is dict
    except ProtocolError:
        pass


def decoder_seeds():
    kinds = [*values(), *(make() for make in SPACES.values()), np.zeros(20000, np.uint8)]
    encoder = Encoder(LIMITS, frames=True, compression="lz4")
    yield from (join(situation, encoder.encode({"a": value})) for value in kinds for situation in (0, 3))
    yield from (join(1, NumpyMapEncoder(LIMITS).encode({"a": each})) for each in (np.arange(2), np.int8(1)))
    yield from (join(situation, encode(op="step", id=1, a=(1, 2))) for situation in (2, 4))
    yield join(0, [msgpack.packb({"a": msgpack.ExtType(2, b"u\1\1\2\0\0\0" + bytes(5))}), b"ab"])


# A batch's session, as a client on the direct link reaches it.

_BATCHES = [
    (Plain, {"kwargs": {"render_mode": "rgb_array"}}),
    (Plain, {"autoreset": "same_step", **JOURNAL, "encoding": "msgpack-numpy"}),
    (Nested, {"autoreset": "freeze", **JOURNAL, "frames": True, "compression": "lz4"}),
    (Nested, {"autoreset": "disabled", "info_steps": "done", "max_message_bytes": 4096}),
]
_RESET = encode(op="reset", id=1)
_sessions = {}


def fuzz_session(data):
    situation, frames = split(data)
    number = situation % len(_BATCHES)
    # It is kept from one input to the next, which is much faster, unless an input breaks it.
    if (session := _sessions.pop(number, None)) is None:
        env, fields = _BATCHES[number]
        session = new_session(env)
        assert "error" not in check_reply(session.handle(encode(op="open", id=0, num_envs=2, **fields)))
    session.handle(_RESET)
    check_reply(session.handle(frames), plain="encoding" in _BATCHES[number][1])
    _sessions[number] = session


def session_seeds():
    for number, (env, _) in enumerate(_BATCHES):
        yield from (join(number, encode(id=2, **fields)) for fields in requests(env))


# A whole worker, but for ZeroMQ and its processes.


_SETTINGS = Settings(
    [Served("plain", Plain, envs_per_process=4), Served("nested", Nested, envs_per_process=4)],
    cores=1,
    max_envs=5,
    max_message_mb=LIMITS.max_message_bytes / MIB,
)
_OPEN = encode(op="open", id=0, env="plain", num_envs=2)


def ask_worker(*messages):
    """Return a new worker's replies to these messages."""
    with contextlib.closing(Worker(_SETTINGS)) as worker:
        return [reply for frames in messages for reply in worker.ask(frames)]


def fuzz_worker(data):
    situation, frames = split(data)
    messages = [_OPEN, frames] if situation % 4 == 1 else [frames]
    replies = ask_worker(*messages)
    assert len(replies) == len(messages), "each request gets one reply"
    check_reply(replies[-1])


def worker_seeds():
    opening = {"op": "open", "num_envs": 2, "client": "me", "ticket": OTHER_BATCH, "restart": True}
    opening |= {"move": False}
    opening |= {"kwargs": [{"max_episode_steps": 2}, {}], "threads": 1, "native": False, "notify": True}
    for fields in (
        {"op": "hello", "client": "me"},
        {"op": "status"},
        {"op": "reserve", "ticket": OTHER_BATCH, "envs": 2, "batches": 1, "wait": True},
        *(opening | {"env": env.__name__.lower()} | more for env, more in _BATCHES),
    ):
        yield join(0, encode(id=0, **fields))
    for fields in ({"op": "close", "force": True}, {"op": "renew", "batches": [BATCH]}, {"op": "reset"}):
        yield join(1, encode(id=1, **fields))


class Pictured(Plain):
    observation_space = spaces.Box(0, 255, (2, 90, 300), np.uint8)

    def observe(self):
        return np.zeros((2, 90, 300), np.uint8)


_WATCHED = replace(
    _SETTINGS,
    envs=[Served("plain", Plain, render_mode="rgb_array"), Served("pictured", Pictured)],
    allow_watch=True,
)


def fuzz_pictures(data):
    """The input is sent twice, since a reply has the pictures that the request before it caused."""
    situation, frames = split(data)
    with contextlib.closing(Worker(_WATCHED)) as worker:
        for batch, env in ((BATCH, "plain"), (OTHER_BATCH, "pictured")):
            worker.ask(encode(op="open", id=0, batch=batch, env=env, num_envs=2, client="me", first_env=3))
            if situation & 1:
                worker.ask(encode(op="reset", id=1, batch=batch))
        for _ in range(2):
            (reply,) = worker.ask(frames)
            for picture in check_reply(reply, plain=True).get("pictures", ()):
                assert ("image" in picture) != ("reason" in picture)
            assert sum(map(len, reply)) <= LIMITS.max_message_bytes


def pictures_seeds():
    for situation, fields in enumerate(({}, {}, {"count": 1, "size": 1}, {"count": 99, "size": 1 << 20})):
        yield join(situation, encode(op="pictures", id=0, client="me", **fields))


# The client.


def fuzz_hello(data):
    with contextlib.suppress(ZmqVecError):
        offer = WorkerInfo.read(ADDRESS, _DECODERS[0].decode(split(data)[1]))
        share = Share(
            SimpleNamespace(num_envs=None, env_kwargs=None, processes=None), offer, offer.entry("plain")
        )
        divide([[share]], 3)
        assert sum(share.batch_sizes(_OPTIONS[0])) == 3


def hello_seeds():
    yield join(0, ask_worker(encode(op="hello", id=0))[0])
    yield from (join(0, encode(op="hello", id=0, error=error)) for error in _ERRORS)


class Links:
    """Keeps a batch's latest message, and does nothing else."""

    inline, with_table = None, 0

    def send(self, batch, frames, request, now):
        self.frames = frames

    def attach(self, batch, reply):
        return False

    def answered(self, *_, **__):
        pass

    abandon = find_worker = keep_lease = answered


_OPTIONS = [
    Options.read({"max_message_mb": LIMITS.max_message_bytes / MIB, **options}, least_processes=1)
    for options in (
        {},
        {"on_failure": "replay", "autoreset_mode": "same_step", "observation_mode": "different"},
    )
]
_ERRORS = [
    {"code": "env_error", "message": "m", "envs": [1], "type": "E", "traceback": "t", "bases": ["KeyError"]},
    *({"code": code, "message": "m"} for code in ("needs_reset", "runner_died", "too_large", "bad_id")),
]
# An env, the client's options, and the request that awaits its reply; None for `open`.
_WAITS = [
    (env, options, fields)
    for env, options in zip((Plain, Nested), _OPTIONS, strict=True)
    for fields in (None, *requests(env)[:7])
]
_openings = {}


class Client:
    """A batch that awaits a reply, after a real session has answered its `open`."""

    def __init__(self, situation):
        self.env, options, fields = _WAITS[situation % len(_WAITS)]
        self.links, self.call = Links(), None
        self.vector = vector = Vector(options, self.links, 2, {})
        vector.batch.open(vector.batch.worker, 0.0)
        if fields:
            if self.env not in _openings:
                known = {name: getattr(self.env, name) for name in ("observation_space", "action_space")}
                _openings[self.env] = self.opened_session()[1] | known  # Building them is slow.
            vector.batch.on_reply(_openings[self.env], 0.0)
            vector.scheduler.envs.new = 0
            if fields["op"] == "step_many":
                space = vector.spec.actions
                actions = space.nest(
                    [np.stack([leaf.pick(each) for each in fields["actions"]]) for leaf in space.leaves]
                )
                fields = fields | {"actions": actions}
            self.call = vector.submit(**fields)

    def opened_session(self):
        session = new_session(self.env)
        return session, check_reply(session.handle(self.vector.opening.seal(BATCH, 0)))

    def take(self, reply):
        """Do with a reply all that the vector env does. Returns the error that the caller would get."""
        batch, call, spec = self.vector.batch, self.call, self.vector.spec
        batch.on_reply(reply, 0.0)
        if batch.state is State.PLACING:
            batch.open(batch.worker, 0.0)
            batch.on_reply(_openings[self.env], 0.0)
        if call is None and batch.state is State.READY:
            spec.vector_spaces()
        elif call and call.answered == call.span.envs:
            ResultBuilder(spec, self.vector.scheduler.envs).of(call)
            if call.op in ("reset", "step"):
                steps, partition = call.results[call.span], self.vector.scheduler.envs.partition
                parts = [steps.only(partition.of_envs(1 << env)) for env in (1, 0)]
                ResultBuilder(spec, self.vector.scheduler.envs).steps(call.span, parts)
        return call.errors[0][0] if call and call.errors else batch.error


def fuzz_client(data):
    situation, frames = split(data)
    try:
        reply = _DECODERS[0].decode(frames)
    except ProtocolError:
        return
    error = Client(situation).take(reply)
    assert error is None or isinstance(error, ZmqVecError | ResetNeeded)
    str(error)


def client_seeds():
    for situation, (_, _, fields) in enumerate(_WAITS):
        client = Client(situation)
        session, opened = client.opened_session()
        if fields is None:
            for make in SPACES.values():
                yield join(situation, encode(**opened | {"observation_space": describe(make())}))
            more = {"observation_spaces": [opened["observation_space"]] * 2, "without": [], "warnings": ["w"]}
            yield join(situation, encode(**opened | more))
            continue
        session.handle(_RESET)
        reply = check_reply(session.handle(client.links.frames)) | {"batch": BATCH, "seconds": 0.5}
        yield join(situation, encode(**reply))
        if fields["op"] == "step":
            yield join(situation, encode(**reply | {"infos": [{"a": 1, "b": {"c": np.ones(1)}}, {"a": 0.5}]}))
            yield from (join(situation, encode(**reply | {"error": error})) for error in _ERRORS)


# Tables: their layouts, `step_batches` at both ends, and the direct link.

TABLE_SETTINGS = replace(_SETTINGS, envs=[Served("tabled", Tabled, envs_per_process=2)], cores=2)
_FORM = [[[], "int64", []]]
STEP = {
    "v": 1,
    "op": "step_batches",
    "id": 5,
    "batches": write_batches([(BATCH, 2), (OTHER_BATCH, 1)]),
    "layout": msgpack.packb({"actions": [_FORM]}),
    "actions": np.array([0, 1, 1]).tobytes(),
    "awaits": 2,
    "patience": 1.0,
}
_LEAVES = tuple(table_leaves(FlatSpace(Tabled.observation_space)).values())
_LAYOUT = Layout(
    _LEAVES[1:],
    _LEAVES[:1],
    (2,),
    True,
    (schema_of({"a": 1, "b": np.ones(2)}),),
    read_layout(STEP["layout"]).actions,
)


def fuzz_layout(data):
    with contextlib.suppress(ProtocolError):
        layout = read_layout(split(data)[1][0])
        assert read_layout(layout.packed) == layout
        assert Layout().extended(layout).sized_for(64).row_bytes >= 0
        Reader(layout, FlatSpace(Tabled.observation_space))


def layout_seeds():
    yield from (join(0, [layout.packed]) for layout in (_LAYOUT, Layout(), Layout(_LEAVES)))


@contextlib.contextmanager
def worker_with_table(**fields):
    """Give a worker that has two batches in a table, of two envs and of one, which have been reset."""
    with contextlib.closing(Worker(TABLE_SETTINGS)) as worker:
        for place, batch in enumerate((BATCH, OTHER_BATCH)):
            opening = {"num_envs": 2 - place, "table": b"t" * 16, "place": place, "vector_rewards": True}
            worker.ask(encode(op="open", id=0, batch=batch, **opening | fields))
            assert "obs" in check_reply(*worker.ask(encode(op="reset", id=1, batch=batch)))
        yield worker


def answered(replies):
    """Return the batches that these replies to a `step_batches` give rows for."""
    named = [check_reply(frames).get("batches") for frames in replies]
    return [batch for names in named if names for batch, _ in read_batches(names)]


_TABLES = [
    {},
    {**JOURNAL, "autoreset": "same_step", "frames": True, "compression": "lz4"},
    {"autoreset": "disabled", "max_message_bytes": 30_000},
]


def fuzz_step_batches(data):
    situation, frames = split(data)
    with worker_with_table(**_TABLES[situation % len(_TABLES)]) as worker:
        if situation & 4:
            worker.ask(pack(STEP | {"id": 4}))
        if situation & 8:
            worker.send(pack(STEP))  # It is still running when the input comes.
        replies = worker.ask(frames)
        assert replies, "each request gets a reply"
        if len(stepped := answered(replies)) > len(set(stepped)):
            assert situation & 8, "a step answers each batch once"
        for reply in worker.ask(pack(STEP | {"id": (1 << 63) - 1})):
            assert check_reply(reply)["op"] == "step_batches"


def step_batches_seeds():
    unknown = {"batches": write_batches([(BATCH, 2), (bytes(16), 1)])}
    alone = {"batches": write_batches([(OTHER_BATCH, 1)]), "actions": bytes(8), "awaits": 1}
    for situation, changes in itertools.product((0, 1, 2, 4, 5, 6, 8), ({}, unknown, alone)):
        yield join(situation, pack(STEP | changes))


_TABLE_OPTIONS = [
    Options.read({"max_message_mb": LIMITS.max_message_bytes / MIB, **options}, least_processes=1)
    for options in (
        {"direct": False, "compression": "lz4"},
        {"direct": False, "compression": "lz4", "on_failure": "replay", "autoreset_mode": "same_step"},
        {"direct": False, "compression": "lz4", "on_failure": "restart", "infos": "list"},
        {"direct": True},
        {"direct": True, "on_failure": "replay", "autoreset_mode": "same_step"},
    )
]
_ACTIONS = np.array([0, 1, 1])


@functools.cache
def _table_offer():
    with contextlib.closing(Worker(TABLE_SETTINGS)) as worker:
        offer = WorkerInfo.read(ADDRESS, check_reply(*worker.ask(encode(op="hello", id=0))))
    return replace(offer, lease=None)


def table_client(worker, number):
    """Return a context with a vector env of three envs in two batches."""
    return in_process.client(worker, _table_offer(), "tabled", 3, _TABLE_OPTIONS[number])


def try_step(envs):
    """Take a step without waiting, and return its results or the error that a caller may get."""
    try:
        envs.step_async(_ACTIONS)
        for _ in range(3):  # Each turn takes one round of messages.
            with contextlib.suppress(WorkerTimeoutError):
                results = envs.step_wait(0)
                assert results[0]["image"].shape == (3, 12_000) and {*map(len, results[1:4])} == {3}
                return results
    except (ZmqVecError, ResetNeeded) as error:
        return error
    return None


class Script:
    """Stands for a worker, and answers `step_batches` with `steps`, a list of messages for each in turn.

    It notes the replies of a real `worker` in `known`, and later repeats those, which is much faster.
    """

    def __init__(self, known, steps=(), worker=None):
        self._known, self._steps, self._worker, self._replies = known, deque(steps), worker, []

    def send(self, frames):
        head = envelope(peek(bytes(frames[0])))
        key = head["op"], head.get("batch"), head["id"]
        if self._worker:
            self._known[key] = self._worker.ask(frames)
        elif head["op"] == "step_batches":
            self._replies += self._steps.popleft() if self._steps else []
            return
        self._replies += self._known.get(key) or [pack(head)]

    def settle(self):
        replies, self._replies = self._replies, []
        return replies


@functools.cache
def _recording(number):
    """Return a real worker's replies to a client that takes four steps, by their envelopes."""
    known = {}
    with (
        contextlib.closing(Worker(TABLE_SETTINGS)) as worker,
        table_client(Script(known, worker=worker), number) as envs,
    ):
        envs.reset()
        for _ in range(4):
            envs.step(_ACTIONS)
    return known


def take_rows(situation, frames):
    """Return what a caller gets from a first step that is answered with this message."""
    number = situation % 3
    with table_client(Script(_recording(number), [[frames]]), number) as envs:
        envs.reset()
        return try_step(envs)


def fuzz_rows(data):
    str(take_rows(*split(data)))


def rows_seeds():
    head = {"v": 1, "op": "step_batches", "id": 1}
    for number, step in itertools.product(range(3), range(1, 5)):
        [(header, *raw)] = _recording(number)["step_batches", None, step]
        yield join(number, [*pack(msgpack.unpackb(header) | head), *raw])
    for error, batch in itertools.product(
        [*_ERRORS, {"code": "no_table", "message": "m"}], (None, batch_id(0))
    ):
        yield join(0, pack(head | {"batch": batch, "error": error}))


def fuzz_framing(data):
    """The situation is how many bytes arrive at a time."""
    situation, stream = data[0] if data else 0, data[1:]
    outcomes = []
    for size in (len(stream) or 1, situation % 64 + 8):
        near, far = socket.socketpair()
        with (
            far,
            contextlib.closing(UnixConnection(near, 1000, takes_fds=bool(situation & 64))) as connection,
        ):
            near.setblocking(False)
            messages = []
            try:
                for start in range(0, len(stream), size):
                    far.send(stream[start : start + size])
                    messages += connection.receive() + connection.receive()
            except EOFError:
                return
        assert all(type(message) is dict for tag, message in messages if tag == CONTROL)
        frames = [[*map(bytes, each)] for tag, each in messages if tag not in (CONTROL, RING)]
        outcomes.append(([tag for tag, _ in messages], frames))
    assert outcomes[0] == outcomes[1], "how a stream is cut does not change its messages"


def framing_seeds():
    near, far = socket.socketpair()
    with far, contextlib.closing(UnixConnection(near, 0)) as connection:
        for _ in range(2):
            connection.control({"op": "wish", "layout": _LAYOUT.packed})
            connection.ring()
            connection.send([encode(op="reset", id=1)[0], b"one", b"another"], REPLY_FOR_ROWS)
            yield b"\7" + far.recv(4096)


_TABLE_BYTES = 1 << 20


def fuzz_table(data):
    """A direct client sends a `table` message, and orders a step there with the bytes of the raw frames."""
    situation, (header, *raw) = split(data)
    order = b"".join(raw)
    with contextlib.closing(Worker(TABLE_SETTINGS)) as worker, contextlib.ExitStack() as stack:
        worker.ask(encode(op="open", id=0, num_envs=2, vector_rewards=True, **JOURNAL))
        worker.ask(encode(op="reset", id=1))
        [process], (near, far) = worker.processes, socket.socketpair()
        with far:
            process.link.control({"op": "attach"}, [far.fileno()])
        worker.settle()
        stack.enter_context(near)
        stack.callback(os.close, memory := shared_file(_TABLE_BYTES))
        os.pwrite(memory, order, 0)
        doorbell = stack.enter_context(contextlib.closing(Doorbell()))
        prefix = struct.pack("<QIiI", len(header), len(header), CONTROL, 0)
        socket.send_fds(near, [prefix + header], [memory, *doorbell.fds][: (4, 1, 2, 0)[situation % 4]])
        worker.settle()
        status = os.pread(memory, 1, 0)
        os.pwrite(memory, order, 0)
        doorbell.ring_runners()
        worker.settle()
        return status


def table_seeds():
    fields = {"op": "table", "layout": _LAYOUT.packed, "size": [2, 3], "batch": 0, "first": 1}
    for situation, more in itertools.product((0, 1), ({}, {"compression": "lz4", "room": 50_000})):
        yield join(situation, [msgpack.packb(fields | more), bytes([ORDERED, 0, 0, 1, 1, 0, 0, 0])])


def fuzz_scribbles(data):
    """After a step, a runner writes `bytes` into the table from each of `at`, and perhaps other `extras`."""
    situation, frames = split(data)
    try:
        fields = _DECODERS[2].decode(frames[:1])
        starts, written = list_field(fields, "at", None, [int]), field(fields, "bytes", bytes)
        extras = field(fields, "extras", bytes, None)
    except ProtocolError:
        return None
    number = situation % len(_TABLE_OPTIONS)

    def scribble():
        process, worker.after_runners = worker.processes[0], lambda: None
        for start in starts:
            place = start % 4096
            process.memory[place : place + len(written)] = written
        if extras:
            process.table.write_extras(range(2), [extras])
            process.memory[:1] = bytes([DONE_WITH_EXTRAS])

    with (
        contextlib.closing(Worker(TABLE_SETTINGS, direct=_TABLE_OPTIONS[number].direct)) as worker,
        table_client(worker, number) as envs,
    ):
        envs.reset()
        envs.step(_ACTIONS)
        worker.after_runners = scribble
        outcome = try_step(envs)
        return try_step(envs) if type(outcome) is tuple else outcome


def scribbles_seeds():
    extras = Encoder(LIMITS).encode(
        {"obs": {"image": None, "n": None, "word": ["a"] * 2}, "starts": [[0, 1]]}
    )
    for number, start in itertools.product(range(len(_TABLE_OPTIONS)), range(0, 512, 64)):
        fields = {"at": [start], "bytes": b"\2\xff", "extras": None if start % 128 else extras[0]}
        yield join(number, pack(fields))


# Snapshots: their file, the requests `snapshot` and `load`, and the replies to those.


def _as_file(body):
    return struct.pack("<16sIQ32s", b"zmqvec snapshot\n", 1, len(body), hashlib.sha256(body).digest()) + body


def fuzz_snapshot_file(data):
    """In even situations the input is only the body, and gets a header with the right checksum."""
    situation, content = split(data)[0], data[1:]
    with tempfile.NamedTemporaryFile() as file:
        file.write(content if situation % 2 else _as_file(content))
        file.flush()
        try:
            snapshot = Snapshot.load(file.name)
        except ValueError as error:
            assert str(error).startswith(file.name) and not str(error).endswith(" "), (
                "a refusal names the file, and then the cause"
            )
            return None
    again = Snapshot.__new__(Snapshot)
    again.__setstate__(snapshot.__getstate__())
    assert rows_of(again) == rows_of(snapshot[:])
    return snapshot


def snapshot_file_seeds():
    parts = {hashlib.sha256(b"model").hexdigest(): b"model"}
    for rows in ([Sealed.of(b"state", parts, b"key")] * 2, [Sealed.of(b"", {}, None)]):
        body = msgpack.packb(write_sealed(rows))
        yield from (b"\0" + body, b"\1" + _as_file(body))


class Small(Plain):
    """Its snapshots fit into an input, and are the same each time."""

    def __init__(self):
        self._np_random = np.random.default_rng(0)

    def step(self, action):
        return *super().step(action)[:4], {}


_LOADERS = [{}, JOURNAL, {**JOURNAL, "autoreset": "same_step"}]


def _session_with_snapshots(situation):
    session = new_session(Small)
    session.handle(encode(op="open", id=0, num_envs=2, **_LOADERS[situation % len(_LOADERS)]))
    if not situation & 8:
        session.handle(_RESET)
    return session


def fuzz_load(data):
    situation, frames = split(data)
    session, probe = _session_with_snapshots(situation), encode(op="snapshot", id=3)
    before = check_reply(session.handle(probe))["snapshots"]
    reply = check_reply(session.handle(frames))
    after = check_reply(session.handle(probe))
    refused = "error" in reply and reply["error"]["code"] in ("bad_request", "bad_snapshot")
    if refused and b"\xa3log" not in frames[0]:  # A log's items are checked only as they are played.
        assert after["snapshots"] == before, "a refused request changes no env"
    return reply


def load_seeds():
    for situation in (0, 1, 2, 9):
        session = _session_with_snapshots(situation % len(_LOADERS))
        session.handle(encode(op="step", id=2, actions=np.array([0, 1])))
        rows = read_sealed(check_reply(session.handle(encode(op="snapshot", id=3))), 2)
        both, one = write_sealed(rows), write_sealed(rows[:1]) | {"envs": [1]}
        yield join(situation, encode(op="snapshot", id=2, envs=[1, 0]))
        for fields in (both | {"seeds": [1, None]}, one, one | {"check": True}):
            yield join(situation, encode(op="load", id=2, **fields))
        events = [
            {"op": "steps", "envs": [0, 1], "turns": 2, "actions": np.array([0, 1, 1, 0])},
            {"op": "reset", "envs": [0], "seeds": [1]},
            {"op": "invoke", "kind": "set", "name": "knob", "values": [1, 2]},
            {"op": "lose", "envs": [1], "seeds": [1]},
            {"op": "load", "envs": [1], **one},
        ]
        for log in (events[:4], events[4:]) if _LOADERS[situation % len(_LOADERS)] else ():
            checks = {"digests": [0, None], "starts": [{"earlier": 0}, None]}
            yield join(situation, encode(op="load", id=2, log=log, **both | checks))


_RESTORING = Options.read(
    {"max_message_mb": LIMITS.max_message_bytes / MIB, "on_failure": "restore"}, least_processes=1
)


class Conversation:
    """A client that saves, loads and twice recovers, against real sessions.

    The reply to its `snapshot` or `load` with this `number` is replaced by `forged`.
    """

    def __init__(self, number=None, forged=None):
        self.replies, self._number, self._forged = [], number, forged
        self._links, self._session = Links(), None
        self.vector = Vector(_RESTORING, self._links, 2, {})

    def _settle(self):
        batch = self.vector.batch
        for _ in range(20):
            if batch.state is State.PLACING:
                batch.open(batch.worker, 0.0)
            if not batch.flight:
                return
            op = batch.flight.op
            self._session = new_session(Small) if op == "open" else self._session
            reply = check_reply(self._session.handle(self._links.frames))
            if op in ("snapshot", "load"):
                if len(self.replies) == self._number:
                    reply = self._forged | {"id": reply["id"]}
                self.replies.append(reply)
            batch.on_reply(reply, 0.0)
        raise AssertionError("a recovery comes to an end")

    def _result(self, call):
        self._settle()
        if call.errors or self.vector.batch.error:
            raise call.errors[0][0] if call.errors else self.vector.batch.error
        return ResultBuilder(self.vector.spec, self.vector.scheduler.envs).of(call)

    def run(self):
        vector, scheduler = self.vector, self.vector.scheduler
        self._settle()
        self._result(vector.submit("reset", seeds=1))
        rows = self._result(vector.submit("snapshot"))
        call = Call("reset", "load", scheduler.arguments.span(None))
        scheduler.submit(call, "restore", scheduler.arguments.load(call, rows, None, check=False))
        self._result(call)
        for _ in range(2):
            self._result(vector.submit("step", actions=np.array([0, 1])))
            vector.batch.take_snapshot(0.0)
            self._settle()
            vector.batch.fail(WorkerLostError("it was killed"), 0.0)
            self._settle()
        return self._result(vector.submit("step", actions=np.array([0, 1])))


def fuzz_loaded(data):
    situation, frames = split(data)
    try:
        return Conversation(situation % 8, _DECODERS[0].decode(frames)).run()
    except (ZmqVecError, ResetNeeded) as error:
        return str(error)


def loaded_seeds():
    (conversation := Conversation()).run()
    for number, reply in enumerate(conversation.replies):
        yield join(number, encode(**reply))
        yield join(number, encode(error=_ERRORS[number % len(_ERRORS)]))
        if "replayed" in reply:
            rows = read_sealed(conversation.replies[1], 2)
            yield join(number, encode(replayed=[True, False], **write_sealed([rows[0], None])))


def spare_values():
    """Return msgpack values for the fuzzer to put in the place of others."""
    words = ["rows", "values", "array", "columns", "final_obs", "render_mode", "step", "env_error", "\ud800"]
    words += ["typed", "plain", "bool", "uint8", "int64", "float64", "complex64", "image", "n", "no_table"]
    words += ["steps", "reset", "invoke", "load", "lose", "new", "running", "done"]
    numbers = [0, 1, 2, 3, 65536, 1 << 31, (1 << 32) - 1, -(1 << 63), float("nan"), float("inf")]
    lists = [[each] * count for each, count in itertools.product((0, None, {}, [], (1 << 32) - 1), (1, 2))]
    header = encode(all=[*values(), *words, *numbers, *lists])[0]
    return msgpack.unpackb(header, strict_map_key=False, unicode_errors="surrogatepass")["all"]


# Each target, its seeds, and its share of the inputs. The slow ones get fewer.
TARGETS = {
    "client": (fuzz_client, client_seeds, 70),
    "session": (fuzz_session, session_seeds, 70),
    "worker": (fuzz_worker, worker_seeds, 40),
    "pictures": (fuzz_pictures, pictures_seeds, 4),
    "hello": (fuzz_hello, hello_seeds, 40),
    "decoder": (fuzz_decoder, decoder_seeds, 456),
    "layout": (fuzz_layout, layout_seeds, 100),
    "step_batches": (fuzz_step_batches, step_batches_seeds, 20),
    "rows": (fuzz_rows, rows_seeds, 30),
    "framing": (fuzz_framing, framing_seeds, 60),
    "table": (fuzz_table, table_seeds, 20),
    "scribbles": (fuzz_scribbles, scribbles_seeds, 10),
    "snapshot": (fuzz_snapshot_file, snapshot_file_seeds, 50),
    "load": (fuzz_load, load_seeds, 20),
    "loaded": (fuzz_loaded, loaded_seeds, 10),
}
