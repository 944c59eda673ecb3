"""Targets for what a worker sends: into a whole client, and into the reader of parts alone."""

import contextlib
import functools
import warnings
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import msgpack
import numpy as np
from gymnasium.error import ResetNeeded

from tests.fuzz.inputs import (
    ADDRESS,
    ERRORS,
    LIMITS,
    Mixed,
    Nested,
    check_reply,
    encode,
    join,
    small_model,
    split,
)
from tests.fuzz.running import ACTIONS, RUN, RUN_SETTINGS, worker_with_group
from tests.fuzz.serving import ask_worker
from tests.support import in_process
from tests.support.envs import SPACES
from tests.support.in_process import TOKEN, SilenceError, Worker, batch_id
from tests.support.policies import INT64, Graph
from zmqvec import Policy
from zmqvec.client.client import Client
from zmqvec.client.dispatch import Dispatcher
from zmqvec.client.links.remote import RemoteLink
from zmqvec.client.options import Options
from zmqvec.client.worker_info import WorkerInfo
from zmqvec.errors import ProtocolError, ZmqVecError
from zmqvec.pool.placement import Share, divide
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.leaves import FlatSpace
from zmqvec.protocol.limits import MIB
from zmqvec.protocol.messages import envelope, pack, peek
from zmqvec.protocol.request import Request, Selections
from zmqvec.protocol.result import ResultReader
from zmqvec.protocol.spaces import describe

CALLERS_ERRORS = (ZmqVecError, ResetNeeded, SilenceError)
_DECODER = Decoder(LIMITS)


def options(**given):
    return Options.read({"max_message_mb": LIMITS.max_message_bytes / MIB, **given}, least_processes=1)


def fuzz_hello(data):
    with contextlib.suppress(ZmqVecError):
        hello = WorkerInfo.read(ADDRESS, _DECODER.decode(split(data)[1]))
        remote = SimpleNamespace(num_envs=None, env_kwargs=None, processes=None)
        share = Share(remote, hello, hello.entry("plain"))
        divide([[share]], 3)
        assert sum(share.batch_sizes(_DEFAULTS)) == 3


def hello_seeds():
    yield join(0, ask_worker(encode(op="hello", id=0))[0])
    yield from (join(0, encode(op="hello", id=0, error=error)) for error in ERRORS)


_DEFAULTS = options()


@functools.cache
def offer(*, run=True):
    with contextlib.closing(Worker(RUN_SETTINGS)) as worker:
        hello = WorkerInfo.read(ADDRESS, check_reply(*worker.ask(encode(op="hello", id=0))))
    return replace(hello, lease=None, features=hello.features - (set() if run else {"run", "direct"}))


def step(envs, *, nested=False):
    actions = ACTIONS[: envs.num_envs]
    results = envs.step({"move": (actions,)} if nested else actions)
    assert {*map(len, results[1:4])} == {envs.num_envs}
    return results


def _steps(envs, _, **how):
    for _ in range(3):
        step(envs, **how)


def _some(envs, _):
    step(envs)
    envs.step_many(np.ones((3, 2), np.int64), env_ids=[2, 0])
    envs.reset(options={"reset_mask": np.array([True, False, True])})
    envs.send(ACTIONS)
    envs.recv(3)


def _calls(envs, _):
    envs.render()
    envs.set_attr("knob", 1)
    envs.call("echo", 1)
    envs.get_attr("action_space")


def _snapshots(envs, _):
    envs.restore(envs.snapshot())
    step(envs)


def _recovery(envs, worker):
    step(envs)
    worker.kill(0)
    step(envs)
    step(envs)


def _rollouts(envs, _):
    policy = Policy(small_model(Nested))
    for rollout in (envs.rollout(policy, 1), envs.rollout(policy, 3)):
        assert rollout.valid.shape == rollout.terminations.shape == (len([*rollout.infos]), envs.num_envs)


def _declined_rollouts(envs, worker):
    """The worker refuses a model with an op that is not on its list, so the client asks for `sampling`."""
    graph = Graph()
    graph.output("next_state.h", graph.Cosh(graph.input("state.h", [1])))
    graph.output("action", graph.Mod(graph.input("obs", [], INT64), 2))
    policy = Policy(graph.bytes())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            assert envs.rollout(policy, 1).valid.shape == (1, envs.num_envs)


class Talk(NamedTuple):
    """What a client does after its first reset. Without `run`, the worker has only protocol 1."""

    run: bool
    env: str
    num_envs: int
    calls: object
    options: Options

    def hold(self, worker):
        with in_process.client(worker, offer(run=self.run), self.env, self.num_envs, self.options) as envs:
            envs.reset(seed=1)
            self.calls(envs, worker)


def _talks(run):
    exact = "replay" if run else "restart"
    for env, num_envs, calls, given in (
        ("Mixed", 3, _steps, {"compression": "lz4"}),
        (
            "Nested",
            3,
            functools.partial(_steps, nested=True),
            {"on_failure": exact, "autoreset_mode": "same_step", "infos": "list"},
        ),
        ("Mixed", 3, _some, {"observation_mode": "different"}),
        ("Plain", 3, _some, {"on_failure": exact}),
        ("Plain", 1, _calls, {"render_mode": "rgb_array"}),
        ("Small", 1, _snapshots, {}),
        ("Small", 1, _recovery, {"on_failure": exact}),
        *[("Small", 1, _recovery, {"on_failure": "restore"})] * run,
        ("Nested", 3, _rollouts, {"on_failure": exact}),
        ("Plain", 1, _declined_rollouts, {}),
    ):
        yield Talk(run, env, num_envs, calls, options(direct=False, **given))


class Script:
    """Stands for a worker. It notes a real `worker`'s replies, and later repeats them, which is much faster.

    Args:
        known: The replies to each request, by its envelope.
        forged: The number of a reply, and the frames to send in its place.
    """

    turns = 0

    def __init__(self, known, worker=None, forged=(None, None)):
        self._known, self._worker, self._forged, self._replies, self.sent = known, worker, forged, [], []

    def send(self, frames):
        head = envelope(peek(bytes(frames[0])))
        key = head["op"], head.get("batch"), head["id"]
        if self._worker:
            self._known[key] = self._worker.ask(frames)
        if head["op"] == "close":
            self._replies.append(pack(head))
            return
        for reply in self._known.get(key, ()):
            self._replies.append(self._forged[1] if len(self.sent) == self._forged[0] else reply)
            self.sent.append(reply)

    def kill(self, runner):
        if self._worker:
            self._worker.kill(runner)

    def settle(self):
        replies, self._replies = self._replies, []
        return replies


@functools.cache
def situations(*, run):
    """Return each reply of each talk with a real worker: the talk, all its replies, its number and frames."""
    found = []
    for talk in _talks(run):
        with contextlib.closing(Worker(RUN_SETTINGS)) as worker:
            talk.hold(script := Script(known := {}, worker))
        found += [(talk, known, *each) for each in enumerate(script.sent)]
    assert len(found) <= 256
    return found


def fuzz_client(data, *, run=False):
    """The input takes the place of one reply in a talk. Returns the error that the caller gets, if any."""
    situation, frames = split(data)
    talk, known, number, _ = (each := situations(run=run))[situation % len(each)]
    try:
        talk.hold(Script(known, forged=(number, frames)))
    except CALLERS_ERRORS as error:
        str(error)
        return error
    return None


def real_replies(*, run):
    for situation, (*_, frames) in enumerate(situations(run=run)):
        yield join(situation, frames)


def _changed(frames, **fields):
    return encode(**check_reply(frames) | fields)


def client_seeds():
    yield from real_replies(run=False)
    each = [frames for *_, frames in situations(run=False)]
    alone = next(number for number, (talk, *_) in enumerate(situations(run=False)) if talk.num_envs == 1)
    for make in SPACES.values():
        yield join(alone, _changed(each[alone], observation_space=describe(make())))
    space = check_reply(each[0])["observation_space"]
    yield join(0, _changed(each[0], observation_spaces=[space] * 2, without=[], warnings=["w"]))
    first = next(number for number, frames in enumerate(each) if peek(frames[0])["op"] == "step")
    yield join(first, _changed(each[first], infos=[{"a": 1, "b": {"c": np.ones(1)}}, {"a": 0.5}]))
    yield from (join(first, _changed(each[first], error=error)) for error in ERRORS)


def fuzz_replies(data):
    return fuzz_client(data, run=True)


def replies_seeds():
    yield from real_replies(run=True)
    number, frames = next(each[2:] for each in situations(run=True) if peek(each[3][0])["op"] == "run")
    reply = msgpack.unpackb(frames[0])
    rows, sizes, times, records, tails, columns = reply["parts"]
    *first, last = _unpack_all(tails)
    for error in ERRORS:
        yield join(number, pack({"v": 1, "op": "run", "batch": batch_id(0), "error": error}))
        tail = msgpack.packb([*last[:-1], {"error": error}])
        own = sizes[:-8] + len(tail).to_bytes(4, "little") + sizes[-4:]
        parts = [rows, own, times, records, b"".join(map(msgpack.packb, first)) + tail, columns]
        yield join(number, [*pack(reply | {"parts": parts}), *frames[1:]])


def _unpack_all(data):
    unpacker = msgpack.Unpacker(strict_map_key=False)
    unpacker.feed(data)
    return [*unpacker]


_SPACE, _ENVS = FlatSpace(Mixed.observation_space), Selections(3)
REQUESTS = [
    Request("step", _ENVS.everyone, [ACTIONS]),
    Request("step", _ENVS.of([1, 2]), [ACTIONS[1:]]),
    Request("step", _ENVS.everyone, [np.tile(ACTIONS, 3)], 3),
    Request("reset", _ENVS.everyone),
    Request("render", _ENVS.everyone),
]


class Reader:
    """As much of a client, and of its one flight, as reads the replies to a request."""

    on_reply, waiting = Client.on_reply, 0b111

    def __init__(self, request):
        self.request, self.reader, self.results = request, ResultReader(_SPACE, _DECODER, digests=True), []
        self.large, self.widths = self.reader.block(request)
        self.spec, self.dispatcher = self, Dispatcher(_ENVS, 0)
        self.leg = SimpleNamespace(env_ids=request.env_ids, parts={})

    def on_result(self, _, result):
        if result.rewards is not None:
            steps = result.all_steps()
            for column in (*steps.obs, steps.rewards, steps.terminations):
                assert {*map(len, column)} == {result.env_ids.count}
            assert len([*steps.infos]) == len(steps.rewards)
        self.results.append(result)

    def _fail(self, *_):
        pass


def fuzz_reader(data):
    """The reply is read twice, since the reader remembers its form. Returns what was read."""
    situation, frames = split(data)
    reader = Reader(REQUESTS[situation % len(REQUESTS)])
    with contextlib.suppress(ProtocolError):
        for _ in range(2):
            link = RemoteLink(None, reader, None, TOKEN, "tcp")
            link._flights[RUN["id"]] = reader
            link.on_message(_DECODER.decode(frames), frames[1:])
    return reader.results


@functools.cache
def reader_seeds():
    seeds = []
    for situation, request in enumerate(REQUESTS):
        reader, names = Reader(request), RUN["batches"]
        if request.env_ids.count < 3:
            names = names[:16] + b"\1" + names[17:]
        with worker_with_group(journal=True, frames=True, compression="lz4") as worker:
            for number in (2, 3):  # The second has the schemas that the first has taught.
                fields = {"id": number, "seen": number - 1, "batches": names, "widths": reader.widths}
                fields["request"] = request.encode(reader.large, reader.reader.schemas)
                for header, *raw in worker.ask(pack(RUN | fields)):
                    reply = msgpack.unpackb(header) | {"id": RUN["id"], "number": 1}
                    seeds.append(join(situation, [*pack(reply), *raw]))
    return seeds
