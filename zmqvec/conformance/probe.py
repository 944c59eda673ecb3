"""The list of checks, and what each works with: connections, batches, and a rollout to compare with."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import zmq

from zmqvec.conformance import spaces
from zmqvec.conformance.connection import Connection, Reply
from zmqvec.conformance.values import pack, same
from zmqvec.conformance.verdicts import Skip, expect, is_array, show
from zmqvec.transport.addresses import Address
from zmqvec.transport.keys import ClientKeys

_AGENT_MASKS = ("agent_active", "agent_terminated", "agent_truncated", "agent_present")
SEEDS = [11, 22, 33]
EPISODE_STEPS = 3
ROLLOUT_STEPS = 9  # Crosses two autoresets.


class Check(NamedTuple):
    name: str
    section: str
    features: tuple[str, ...]
    body: Callable[[Probe], None]


CHECKS: list[Check] = []


def check(section: str, *features: str) -> Callable[[Callable[[Probe], None]], None]:
    """Register a check of a section of the protocol, for workers that list all of `features`."""
    return lambda body: CHECKS.append(Check(body.__name__, section, features, body))


class Row(NamedTuple):
    """One env's part of a reply. That of a reset has reward 0 and both flags false."""

    obs: Any
    reward: Any
    terminated: bool
    truncated: bool
    info: dict[Any, Any]

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    @property
    def result(self) -> dict[str, Any]:
        """All but the info, which may hold such things as the time of day."""
        return dict(zip(self._fields[:4], self, strict=False))


def expect_rows(rows: Sequence[Row], expected: Sequence[Row], why: str) -> None:
    for i, (row, other) in enumerate(zip(rows, expected, strict=True)):
        expect(same(row.result, other.result), f"in row {i}, {why}: {show(other.result)}", row.result)


def request(op: str, request_id: int = 0, /, **fields: Any) -> dict[str, Any]:
    return {"v": 1, "op": op, "id": request_id, **fields}


@dataclass
class Target:
    """The worker under test, and what all checks know of it."""

    context: zmq.Context
    address: Address
    keys: ClientKeys | None
    timeout: float
    hello: dict[str, Any] = field(default_factory=dict)
    entry: dict[str, Any] = field(default_factory=dict)
    reference: list[list[Row]] | None = None
    pays_vectors: bool | None = None  # The env cannot step without `vector_rewards`. None until tried.


class Probe:
    """One check's access to the worker. `close` gives back whatever the check took.

    Attributes:
        n: How many envs a batch has unless the check says otherwise.
    """

    def __init__(self, target: Target) -> None:
        self.target, self.hello, self.entry = target, target.hello, target.entry
        self._connections: list[Connection] = []
        self._undo: list[dict[str, Any]] = []
        self.link = self.connect()

    @property
    def n(self) -> int:
        return min(len(SEEDS), self.entry["max_batch_envs"], self.hello["limits"]["max_envs"])

    def has(self, feature: str) -> bool:
        return feature in self.hello["features"]

    def need_rows(self) -> None:
        if self.n < 2:
            raise Skip("a batch holds only one env")

    def connect(self, kind: int = zmq.DEALER, keys: ClientKeys | None = None) -> Connection:
        target = self.target
        connection = Connection(target.context, target.address, keys or target.keys, target.timeout, kind)
        self._connections.append(connection)
        return connection

    def ask(self, op: str, request_id: int = 0, /, **fields: Any) -> Reply:
        return self.link.ask(request(op, request_id, **fields))

    def new_batch(self, first_id: int = 0) -> Batch:
        """Return a batch that is not open yet."""
        batch = Batch(self, first_id)
        self._undo.append(request("close", batch=batch.id))
        return batch

    def new_ticket(self) -> bytes:
        ticket = os.urandom(16)
        self._undo.append(request("reserve", ticket=ticket, envs=0, batches=0))
        return ticket

    def open(self, limit: int = EPISODE_STEPS, **fields: Any) -> Batch:
        """Open a batch whose episodes end after `limit` steps at the latest."""
        batch = self.new_batch()
        batch.open(**{"kwargs": {"max_episode_steps": limit}, **fields}).ok()
        return batch

    def start(self, limit: int = EPISODE_STEPS, **fields: Any) -> Batch:
        """Open a batch, and reset it with the usual seeds."""
        batch = self.open(limit, **fields)
        batch.reset()
        return batch

    def refuses_open(self, code: str, name: str, *values: Any) -> None:
        """Expect that error for an `open` with each of these values of a field."""
        for value in values:
            self.new_batch().open(**{name: value}).refused(code, to=f"`{name}` {value!r}")

    def reference(self) -> list[list[Row]]:
        """Return the rows of a plain batch's reset and steps. Call it before opening another batch."""
        if self.target.reference is None:
            self.target.reference = self.rollout()
        return self.target.reference

    def rollout(self, **fields: Any) -> list[list[Row]]:
        batch = self.open(**fields)
        rollout = [batch.reset(), *(batch.step() for _ in range(ROLLOUT_STEPS))]
        batch.close()
        return rollout

    def follow(self, why: str, **fields: Any) -> Batch:
        """Open a batch with `fields`, and expect the reference rollout of it."""
        reference, batch = self.reference(), self.open(**fields)
        expect_rows(batch.reset(), reference[0], why)
        batch.follow(reference, why)
        return batch

    def close(self, patience: float) -> None:
        """Close what the check opened, waiting at most `patience` seconds for a worker that is silent."""
        try:
            if self._undo:
                link = self.connect()  # The check's own may hold replies that it never read.
                for message in self._undo:
                    link.send(pack(message))
                for _ in self._undo:
                    if not link.discard(patience):
                        break
        finally:
            for connection in self._connections:
                connection.close()


class Batch:
    """A batch on the worker. It numbers its requests, and checks the form of what comes back.

    Attributes:
        t: Steps taken since the latest reset. With an env's number, it picks that env's action.
    """

    def __init__(self, probe: Probe, first_id: int) -> None:
        self.id, self.next_id, self.t = os.urandom(16), first_id, 0
        self.link, self._probe = probe.link, probe
        self._asked: dict[str, Any] = {}

    def request(self, op: str, **fields: Any) -> dict[str, Any]:
        """Return the next request, and count its id as used."""
        self.next_id += 1
        self.last_request = request(op, self.next_id - 1, batch=self.id, **fields)
        return self.last_request

    def ask(self, op: str, raw_frames: Sequence[bytes] = (), /, **fields: Any) -> Reply:
        reply = self.last_reply = self.link.ask(self.request(op, **fields), raw_frames)
        if not self._asked.get("frames"):
            expect(not reply.raw_frames, "no raw frames, as `open` asked for none", reply.raw_frames, "7.1")
        if not self._asked.get("compression"):
            expect(1 not in reply.codecs, "no LZ4, as `open` asked for none", reply.codecs, "7.1")
        return reply

    def ask_with_id(self, op: str, request_id: int, /, **fields: Any) -> Reply:
        """Send a request that should leave the next id unused."""
        return self.link.ask(request(op, request_id, batch=self.id, **fields))

    def refuses(self, op: str, name: str, /, *values: Any, **fields: Any) -> None:
        """Expect `bad_request` for a request with each of these values of a field."""
        for value in values:
            self.ask(op, **fields | {name: value}).refused("bad_request", to=f"`{name}` {show(value)}")

    def open(self, **fields: Any) -> Reply:
        needed = {"vector_rewards": True} if self._probe.target.pays_vectors else {}
        self._asked = {"env": self._probe.entry["name"], "num_envs": self._probe.n, **needed, **fields}
        if self._asked.get("vector_rewards", True) is None:
            del self._asked["vector_rewards"]
        self.opened = reply = self.ask("open", **self._asked)
        if reply.code is None:
            self.n: int = self._asked["num_envs"]
            self.observation_space, self.action_space = reply["observation_space"], reply["action_space"]
            spaces.validate(self.observation_space)
            spaces.validate(self.action_space)
        return reply

    def close(self, **fields: Any) -> None:
        self.ask("close", **fields).ok()

    def actions(self, envs: Sequence[int] | None = None, t: int | None = None) -> Any:
        """Return the actions that those envs have in the reference rollout at step `t`."""
        step = self.t if t is None else t
        numbers = range(self.n) if envs is None else envs
        rows = [spaces.sample(self.action_space, np.random.default_rng([step, env])) for env in numbers]
        return spaces.stack(self.action_space, rows)

    def reset(self, **fields: Any) -> list[Row]:
        envs = fields.get("envs") or range(self.n)
        self.t = 0
        reply = self.ask("reset", **{"seeds": [SEEDS[env] for env in envs], **fields}).ok()
        obs = spaces.split(self.observation_space, reply["obs"], len(envs))
        infos = self._infos(reply["infos"], len(envs))
        return [Row(value, 0.0, False, False, info) for value, info in zip(obs, infos, strict=True)]

    def _infos(self, infos: Any, n: int) -> list[dict[Any, Any]]:
        """Return each row's info. A game's masks are left out, since they come where no other info may."""
        metadata = self.opened["metadata"]
        masks = _AGENT_MASKS if type(metadata) is dict and "turn_based" in metadata else ()
        return [{k: v for k, v in info.items() if k not in masks} for info in spaces.split_infos(infos, n)]

    def step(self, raw_frames: Sequence[bytes] = (), /, **fields: Any) -> list[Row]:
        envs = fields.get("envs")
        reply = self.ask("step", raw_frames, **{"actions": self.actions(envs), **fields}).ok()
        self.t += 1
        return self.rows(reply.header, len(envs) if envs else self.n)

    def rows(self, step: dict[str, Any], n: int) -> list[Row]:
        """Check the fields of a step's reply, and return its rows."""
        vectors = self._asked.get("vector_rewards")
        for name, dtype in {"rewards": "float64", "terminations": "bool", "truncations": "bool"}.items():
            column: Any = step.get(name)
            shape = [n, *np.shape(column)[1:]] if name == "rewards" and vectors else [n]
            expect(is_array(column, dtype, *shape), f"`{name}` as {dtype}{shape}", column, "5.4")
        obs = spaces.split(self.observation_space, step.get("obs"), n)
        infos = self._infos(step.get("infos"), n)
        rewards = [each.tolist() if each.any() else 0.0 for each in step["rewards"]]  # Zeros have any shape.
        flags = step["terminations"].tolist(), step["truncations"].tolist()
        return [*map(Row, obs, rewards, *flags, infos)]

    def follow(self, reference: list[list[Row]], why: str, steps: int = EPISODE_STEPS + 2) -> None:
        """Step on, and expect what the reference rollout gave."""
        for expected in reference[self.t + 1 :][:steps]:
            expect_rows(self.step(), expected, f"at step {self.t}, {why}")

    def finish_episodes(self) -> list[Row]:
        """Take the one step that ends every episode of a batch whose limit is 1."""
        rows = self.step()
        ended = all(row.done for row in rows)
        expect(ended, "every episode to end at `max_episode_steps`", [row.result for row in rows], "5.2")
        return rows
