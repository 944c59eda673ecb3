"""Targets for the feature `run`: its messages into a worker, and a request's bytes into a runner."""

import contextlib
import itertools
from dataclasses import replace

import msgpack
import numpy as np

from tests.fuzz.inputs import (
    BATCH,
    ERROR_CODES,
    JOURNAL,
    LIMITS,
    OTHER_BATCH,
    POLICY_LIMITS,
    Mixed,
    Nested,
    Plain,
    Small,
    check_reply,
    encode,
    join,
    new_session,
    requests,
    small_model,
    split,
)
from tests.fuzz.serving import SETTINGS
from tests.support import raw_run
from tests.support.in_process import TOKEN, Worker
from tests.support.policies import INT64, Graph
from tests.support.workers import SNAPSHOT_KEY
from zmqvec.protocol.encode import Encoder
from zmqvec.protocol.limits import MIB
from zmqvec.protocol.messages import pack
from zmqvec.protocol.records import pack_schemas, schema_of
from zmqvec.protocol.reply import Tail
from zmqvec.protocol.request import LENGTH
from zmqvec.protocol.seals import read_sealed, write_sealed
from zmqvec.worker.settings import Served

# Three envs make two batches.
RUN_SETTINGS = replace(
    SETTINGS,
    envs=[
        Served(env.__name__, env, envs_per_process=2, share=True, allow_attrs=("knob", "echo"))
        for env in (Mixed, Plain, Nested, Small)
    ],
    cores=2,
    allow_snapshots=True,
    allow_policies=True,
    max_policy_memory_mb=POLICY_LIMITS.memory_bytes / MIB,
    snapshot_keys=[SNAPSHOT_KEY],
)
IMAGE_BYTES = Mixed.observation_space["image"].shape[0]
ACTIONS = np.array([0, 1, 1])
STEP = raw_run.encode("step", range(3), [ACTIONS], header={"large": [0]})
RUN = {
    "v": 1,
    "op": "run",
    "id": 5,
    "token": TOKEN,
    "after": 0,
    "seen": 1,
    "batches": raw_run.named((BATCH, 2), (OTHER_BATCH, 1)),
    "widths": [IMAGE_BYTES],
    "patience": 1.0,
    "request": STEP,
}
_GROUPS = [
    {},
    {**JOURNAL, "autoreset": "same_step", "frames": True, "compression": "lz4"},
    {"autoreset": "disabled", "max_message_bytes": 30_000},
    {**JOURNAL, "threads": 2},
]


@contextlib.contextmanager
def worker_with_group(**fields):
    """Give a worker that has two batches in a group, of two envs and of one, which have been reset."""
    with contextlib.closing(Worker(RUN_SETTINGS)) as worker:
        for batch, size, first in ((BATCH, 2, 0), (OTHER_BATCH, 1, 2)):
            opening = {"env": "Mixed", "num_envs": size, "first_env": first, "group": bytes(16)}
            worker.ask(encode(op="open", id=0, batch=batch, vector_rewards=True, **opening | fields))
        reset = raw_run.encode("reset", range(3), header={"large": [0]})
        assert answered(worker.ask(pack(RUN | {"id": 1, "seen": 0, "request": reset}))) == {1: [0, 1, 2]}
        yield worker


def answered(replies):
    """Return the rows that these replies answer, by the id of their request. A second copy does not count."""
    rows, numbered = {}, {}
    for reply in map(check_reply, replies):
        if "parts" in reply:
            assert numbered.setdefault(reply["number"], reply) == reply
    for reply in numbered.values():
        own, sizes = reply["parts"][:2]
        total = np.frombuffer(sizes, "<u4")[::4].sum()
        rows.setdefault(reply["id"], []).extend(range(total) if own is None else np.frombuffer(own, "<i4"))
    return {request: sorted(own) for request, own in rows.items()}


def fuzz_run(data):
    situation, frames = split(data)
    with worker_with_group(**_GROUPS[situation % len(_GROUPS)]) as worker:
        if situation & 4:
            worker.ask(pack(RUN | {"id": 2}))  # Its reply is stored.
        for number in (3, 4) if situation & 8 else ():
            worker.send(pack(RUN | {"id": number}))  # They fill the cells, and have not run.
        rows = answered(worker.ask(frames))
        assert all(len(own) == len(set(own)) for own in rows.values()), "each row is answered once"
        answered(worker.ask(pack(RUN | {"id": (1 << 63) - 1})))
        return rows


def run_seeds():
    unknown = {"batches": raw_run.named((BATCH, 2), (bytes(16), 1))}
    alone = {"batches": raw_run.named((OTHER_BATCH, 1)), "widths": [], "patience": 0.0}
    alone["request"] = raw_run.encode("step", [2], [ACTIONS[:1]])
    for situation, changes in itertools.product((0, 1, 2, 3, 4, 9, 15), ({}, unknown, alone)):
        yield join(situation, pack(RUN | changes))
    graph = Graph()
    model = graph.output("action", graph.Mod(graph.input("obs.n", [], INT64), 2)).bytes()
    seeds, large = {"seeds": [b"\1", b"\xc0", b"\2"]}, {"large": [0]}
    for request in (  # Threads divide these among them.
        raw_run.encode("reset", range(3), columns=seeds, args={"options": b"\xc0"}, header=large),
        _request("invoke", range(3), kind="call", name="echo", args=[1]),
        _request("step", range(3), [np.tile(ACTIONS, 2)], {"steps": 2, **large}),
        _request("step", range(3), header={"steps": 2, **large}, model=model, model_id=1),
        _request("sampling", range(3)),
    ):
        yield join(3, pack(RUN | {"request": request, "widths": [2 * IMAGE_BYTES]}))


_BATCHES = [
    (Plain, {"kwargs": {"render_mode": "rgb_array"}}),
    (Nested, {"autoreset": "freeze", **JOURNAL}),
    (Small, {"autoreset": "same_step", **JOURNAL}),
    (Mixed, {"vector_rewards": True, "frames": True, "compression": "lz4", **JOURNAL}),
]
_RESET = memoryview(raw_run.encode("reset", [0, 1]))
_BLOCK = memoryview(bytearray(1 << 17))
_sessions = {}


def opened(env, **fields):
    """Return a session with two envs that have been reset."""
    session = new_session(env)
    assert "error" not in check_reply(session.handle(encode(op="open", id=0, num_envs=2, **fields)))
    session.parts.answer(_RESET, b"")
    return session


def fuzz_request(data):
    """Below situation 128 the first frame is the header, and gets its length. Returns the part's error."""
    situation, (header, *body) = split(data)
    message = data[1:] if situation >= 128 else b"".join([LENGTH.pack(len(header)), header, *body])
    env, fields = _BATCHES[number := situation % len(_BATCHES)]
    # It is kept from one input to the next, which is much faster, unless an input breaks it.
    session = _sessions.pop(number, None) or opened(env, **fields)
    session.parts.answer(_RESET, b"")
    part = session.parts.answer(memoryview(message), b"" if situation & 4 else _BLOCK)
    _sessions[number] = session
    head = b"\x82\xa1v\x01\xa1t"  # Makes the tail a field of a reply.
    tail = Tail(*check_reply([head + part.tail[0], *part.tail[1:]])["t"])
    assert 0 < len(part.rows) <= 2
    if error := tail.fields.get("error"):
        assert error["code"] in ERROR_CODES
    return error


def _packed(value):
    return Encoder(LIMITS).encode({"": value})[0][2:]


def _request(op, envs=(0, 1), leaves=(), header=(), **fields):
    """Fields with an item for each env are arguments too, which the fuzzer can change without offsets."""
    return raw_run.encode(op, envs, leaves, args={k: _packed(v) for k, v in fields.items()}, header=header)


def _requests_for(env, fields):
    pair, session = np.arange(2), opened(env, **fields)
    schemas = pack_schemas([schema_of({"steps": 1, "pair": np.ones(2, np.float32)})])
    large = {"large": [0]} if env is Mixed else {}
    step, reset = _request("step", leaves=[pair]), _request("reset", seeds=[1, None])
    yield from (step, reset, _request("step", [1], [pair[1:]], {"schemas": schemas}))
    yield _request("step", leaves=[np.tile(pair, 3)], header={"steps": 3, **large})
    yield _request("step", [5, 1, 0], [ACTIONS], large)
    yield _request("step", header={"leaves": [None]}) + raw_run.items([b"\0", b"\1"])
    yield raw_run.encode("reset", [1, 0], columns={"seeds": [b"\1", b"\xc0"], "mask": [b"\xc3", b"\xc2"]})
    yield _request("lose", seeds=[1, 2])
    state = {"h": np.ones((1, 1), np.float32), "age": np.ones(1, np.float32)}
    yield _request("sampling")
    yield _request("sampling", sampling=[{"seed": 1, "count": 2, "policy_state": state}, {}])
    if env is not Mixed:  # Weights for its image would make the input too long.
        yield _request("step", header={"steps": 3}, model=small_model(env), model_id=1, agents=False)
        yield _request("step", [1], model_id=1, progress=1.0)
    if env is Plain:
        for own in requests(env):
            if own["op"] in ("reset", "render", "invoke"):
                yield _request(**own)
        yield _request("restore", leaves=[pair], states=["running", "done"], seeds=[1, 2])
    if env is Small:
        rows = read_sealed(check_reply(session.handle(encode(op="snapshot", id=1))), 2)
        load = _request("load", [1], base=True, **write_sealed(rows[:1]))
        yield from (
            _request("snapshot"),
            load,
            _request("replay", requests=[load, step], from_snapshots=True),
        )
    if "journal" in fields:
        starts = Tail(*msgpack.unpackb(session.parts.answer(_RESET, b"").tail[0])).starts
        again = raw_run.encode("reset", [0, 1], args={"starts": msgpack.packb(starts)})
        others = [
            _request("invoke", kind="set", name="knob", values=[1, 2]),
            _request("lose", [1], seeds=[1]),
        ]
        yield again
        yield _request("replay", requests=[reset, step, *others], digests=[0, None], starts=[{}, None])


def request_seeds():
    for number, (env, fields) in enumerate(_BATCHES):
        for message in _requests_for(env, fields):
            end = LENGTH.size + LENGTH.unpack_from(message)[0]
            yield join(number, [message[LENGTH.size : end], message[end:]])
    yield join(128, [_RESET])
