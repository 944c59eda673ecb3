"""Targets for requests of protocol 1: into a batch's session, and into a whole worker."""

import contextlib
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from tests.fuzz.inputs import (
    BATCH,
    JOURNAL,
    LIMITS,
    OTHER_BATCH,
    Nested,
    Plain,
    Small,
    check_reply,
    encode,
    join,
    new_session,
    requests,
    split,
)
from tests.support.in_process import Worker
from zmqvec.protocol.limits import MIB
from zmqvec.protocol.seals import read_sealed, write_sealed
from zmqvec.worker.settings import Served, Settings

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


SETTINGS = Settings(
    [Served("plain", Plain, envs_per_process=4), Served("nested", Nested, envs_per_process=4)],
    cores=1,
    max_envs=5,
    max_message_mb=LIMITS.max_message_bytes / MIB,
)
_OPEN = encode(op="open", id=0, env="plain", num_envs=2)


def ask_worker(*messages):
    """Return a new worker's replies to these messages."""
    with contextlib.closing(Worker(SETTINGS)) as worker:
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
        opening | {"env": "plain", "group": BATCH, "direct": True, "first_env": 1},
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
    SETTINGS,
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
    if refused:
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
