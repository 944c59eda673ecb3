"""What the fuzzer calls, and the valid inputs that it starts from. Nothing here needs atheris.

An input is one byte that picks a situation, and then a message's frames with SEPARATOR between them. A target
returns if the message was taken, or refused in the documented way; whatever it raises is a finding.
"""

import contextlib
import itertools
from collections import deque
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import msgpack
import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from tests.support.envs import SPACES
from tests.support.simulated import Vector
from zmqvec.client.batch_state import State
from zmqvec.client.options import Options
from zmqvec.client.placement import Share, divide
from zmqvec.client.results import Results
from zmqvec.client.worker_info import WorkerInfo
from zmqvec.envs.attributes import Access
from zmqvec.envs.session import Session
from zmqvec.errors import ProtocolError, ZmqVecError
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.encode import Encoder, NumpyMapEncoder
from zmqvec.protocol.limits import MIB, Limits
from zmqvec.protocol.messages import peek
from zmqvec.protocol.spaces import describe
from zmqvec.runner.counters import Counts
from zmqvec.table.layout import Layout
from zmqvec.transport.addresses import Address
from zmqvec.transport.unix_connection import CONTROL, PLAIN
from zmqvec.worker import batches, handlers
from zmqvec.worker.listener import Incoming
from zmqvec.worker.settings import Served, Settings

SEPARATOR = b"\xc1\xc1\xc1"  # The one byte that msgpack never uses.
LIMITS = Limits(max_message_bytes=MIB // 8)
BATCH, OTHER_BATCH = b"b" * 16, b"o" * 16
ADDRESS = Address(path="fuzz")
ERROR_CODES = {
    *("bad_message", "bad_version", "unknown_op", "unknown_batch", "bad_id", "busy", "unknown_env", "full"),
    *("bad_request", "unsupported", "not_allowed", "needs_reset", "env_error", "too_large"),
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


def new_session(env):
    return Session(LIMITS, Access(["knob", "echo"]), lambda: (env, {}), in_caller=True)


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
    (Plain, {"autoreset": "same_step", "journal": True, "encoding": "msgpack-numpy"}),
    (Nested, {"autoreset": "freeze", "journal": True, "frames": True, "compression": "lz4"}),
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


# A whole worker, but for its sockets and processes.


class Runner:
    """Stands for a runner's process and for the link to it."""

    slot, pid, size, leaving, closed = 0, None, 1, False, False

    def __init__(self, supervisor, served):
        self.link, self._supervisor, self._session = self, supervisor, new_session(served.target)

    def send(self, frames):
        self._supervisor.work.append(lambda: self._answer(frames))

    def _answer(self, frames):
        session, was_open = self._session, self._session.opened
        reply = session.handle(frames)
        if session.opened and not was_open:
            self._supervisor.on_message(self, CONTROL, {"op": "opened", "layout": Layout().packed})
        self._supervisor.on_message(self, PLAIN, reply)

    def close(self):
        if self._session.batch:
            self._session.batch.close()


class Supervisor:
    counters = SimpleNamespace(read=lambda slot: Counts(), writer=lambda slot: lambda *_: None)

    def __init__(self, poller, limits, on_message, on_exit, **_):
        self.processes, self.work = {}, deque()
        self.on_message, self._on_exit = on_message, on_exit

    def start(self, environ, size):
        runner = Runner(self, environ.__self__)
        return self.processes.setdefault(runner, runner)

    def tell(self, process, order):
        pass

    def stop(self, process, grace):
        self.processes.pop(process).close()
        self.work.append(lambda: self._on_exit(process, "exited", ""))


_SETTINGS = Settings(
    [Served("plain", Plain, envs_per_process=4), Served("nested", Nested, envs_per_process=4)],
    cores=1,
    max_envs=5,
    max_message_mb=LIMITS.max_message_bytes / MIB,
)
_OPEN = encode(op="open", id=0, env="plain", num_envs=2)


def ask_worker(*messages):
    """Return a new worker's replies to these messages."""
    replies = []
    listener = SimpleNamespace(names={}, send=lambda route, frames: replies.append(frames))
    with (
        mock.patch.object(batches, "Supervisor", Supervisor),
        mock.patch.object(batches, "HAS_DIRECT", False),
    ):
        hosted = batches.Batches(_SETTINGS, None, listener, None, None)
    front = handlers.Handlers(_SETTINGS, listener, hosted)
    try:
        for frames in messages:
            front.handle(Incoming((b"client",), None, frames))
            while hosted.supervisor.work:
                hosted.supervisor.work.popleft()()
    finally:
        for runner in hosted.supervisor.processes:
            runner.close()
    return replies


def fuzz_worker(data):
    situation, frames = split(data)
    messages = [_OPEN, frames] if situation % 4 == 1 else [frames]
    replies = ask_worker(*messages)
    assert len(replies) == len(messages), "each request gets one reply"
    check_reply(replies[-1])


def worker_seeds():
    opening = {"op": "open", "num_envs": 2, "client": "me", "ticket": OTHER_BATCH, "restart": True}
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

    abandon = place = answered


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
            Results(spec, 2).of(call)
            if call.op in ("reset", "step"):
                steps, partition = call.results[call.span], self.vector.scheduler.envs.partition
                parts = [steps.only(partition.of_envs(1 << env)) for env in (1, 0)]
                Results(spec, 2).steps(call.span, parts)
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


def spare_values():
    """Return msgpack values for the fuzzer to put in the place of others."""
    words = ["rows", "values", "array", "columns", "final_obs", "render_mode", "step", "env_error", "\ud800"]
    numbers = [0, 1, 2, 3, 65536, 1 << 31, (1 << 32) - 1, -(1 << 63), float("nan"), float("inf")]
    lists = [[each] * count for each, count in itertools.product((0, None, {}, [], (1 << 32) - 1), (1, 2))]
    header = encode(all=[*values(), *words, *numbers, *lists])[0]
    return msgpack.unpackb(header, strict_map_key=False, unicode_errors="surrogatepass")["all"]


# Each target, its seeds, and its share of the inputs. The slow ones get fewer.
TARGETS = {
    "client": (fuzz_client, client_seeds, 0.08),
    "session": (fuzz_session, session_seeds, 0.08),
    "worker": (fuzz_worker, worker_seeds, 0.08),
    "hello": (fuzz_hello, hello_seeds, 0.04),
    "decoder": (fuzz_decoder, decoder_seeds, 0.72),
}
