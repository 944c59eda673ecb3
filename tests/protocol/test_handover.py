"""The feature `handover`, and tables that take new batches while old ones step, through raw requests."""

import contextlib
import os
import socket
import struct

import msgpack
import numpy as np
import pytest

from tests.support.faulty_envs import WALK, Trap, Walk
from tests.support.operating import Raw, report
from tests.support.tool_env import TOOL
from tests.support.workers import ROOT, Worker, wait_until
from zmqvec.transport.unix_connection import CONTROL, UnixConnection

KEY = ROOT / "tests/support/snapshot.key"
LAYOUT = msgpack.packb({"actions": [[[[], "int64", []]]]})


@pytest.fixture(scope="module")
def worker():
    with Worker(WALK, "--allow-kwarg", "all", "--allow-snapshots", "--snapshot-key", KEY) as worker:
        yield worker


class Table:
    """Opens each batch on a connection of its own, steps them on another, and checks every reward."""

    def __init__(self, worker, stack):
        self._worker, self._stack, self._table, self._twins = worker, stack, os.urandom(16), {}
        self.stepper, self.id = stack.enter_context(Raw(worker)), 0

    def open(self, place, size, **kwargs):
        raw = self._stack.enter_context(Raw(self._worker))
        raw.ask("open", num_envs=size, table=self._table, place=place, kwargs={"length": 999, **kwargs})
        self._stack.callback(raw.ask, "close", force=True)
        seeds = [100 * len(self._twins) + env for env in range(size)]
        raw.ask("reset", seeds=seeds)
        self._twins[raw.batch] = twins = [Walk(length=999) for _ in seeds]
        for twin, seed in zip(twins, seeds, strict=True):
            twin.reset(seed=seed)
        return raw

    def send(self, *raws, repeat=None, **fields):
        sizes = [len(self._twins[raw.batch]) for raw in raws]
        names = b"".join(struct.pack("<16sI", raw.batch, size) for raw, size in zip(raws, sizes, strict=True))
        actions = np.concatenate([np.arange(size) for size in sizes]).tobytes()
        self.id += 1
        self.stepper.send(
            "step_batches", id=repeat or self.id, batches=names, layout=LAYOUT, actions=actions, **fields
        )

    def expect(self, *raws):
        reply = self.stepper.receive()
        assert [name for name, _ in struct.iter_unpack("<16sI", reply["batches"])] == [
            raw.batch for raw in raws
        ]
        wanted = [twin.step(action)[1] for raw in raws for action, twin in enumerate(self._twins[raw.batch])]
        assert np.frombuffer(reply["rows"], "<f8", len(wanted), len(wanted)).tolist() == wanted
        return reply

    def step(self, *raws):
        self.send(*raws)
        return self.expect(*raws)


@pytest.fixture
def table(worker):
    with contextlib.ExitStack() as stack:
        yield Table(worker, stack)


def test_places_may_be_sparse_equal_and_opened_in_any_order(table):
    last, old = table.open(1 << 60, 1), table.open(70_000, 3)
    table.step(old, last)
    first, head, tail = table.open(0, 2), table.open(70_000, 2), table.open(70_002, 1)
    for batches in [(first, old, last), (first, head, tail, last), (old,), (old, tail)] * 2:
        table.step(*batches)
    table.send(old, head)
    assert table.stepper.receive()["error"]["code"] == "bad_request"
    old.ask("close")
    table.step(first, head, tail, last)


def test_a_step_under_way_and_its_stored_reply_outlast_batches_that_come_and_go(table, tmp_path):
    trap = Trap(tmp_path / "trap")
    quick, slow = table.open(10, 2), table.open(20, 3, trap=trap.path)
    trap.set("wait", step=1)
    table.send(quick, slow, awaits=1)
    early, running = table.expect(quick), table.id
    wait_until(trap.sprung)
    new = table.open(0, 1)
    table.send(quick, repeat=running)
    assert table.stepper.receive() == early
    quick.ask("close")
    newer = table.open(15, 2)
    table.step(new, newer)
    table.send(new, slow)
    assert table.stepper.receive()["error"]["code"] == "busy"
    trap.release()
    late = table.expect(slow)
    table.send(slow, repeat=running)
    assert table.stepper.receive() == late
    table.step(new, newer, slow)


def test_batches_that_come_and_go_leave_no_table_behind(worker, table):
    steady, counts = table.open(5, 1), []
    for place in (0, 9) * 4:
        new = table.open(place, 1)
        table.step(*((new, steady) if place == 0 else (steady, new)))
        new.ask("close")
        table.step(steady)
        with open(f"/proc/{worker.pid}/maps") as maps:
            counts.append(maps.read().count("memfd"))
    assert counts[-1] <= counts[0] + 2


@pytest.mark.parametrize(("op", "attaches"), [("load", True), ("reset", False)])
def test_only_a_load_leaves_the_direct_token_valid(worker, op, attaches):
    with Raw(worker) as old, Raw(worker) as new, socket.socket(socket.AF_UNIX) as sock:
        old.ask("open", num_envs=1)
        old.ask("reset")
        saved, offer = old.ask("snapshot"), new.ask("open", num_envs=1, direct=True)["direct"]
        assert "obs" in new.ask(op, snapshots=saved["snapshots"], parts=saved["parts"])
        sock.connect("\0" + offer["socket"])
        link = UnixConnection(sock, 1000)
        link.control({"op": "attach", "token": offer["token"]})
        with contextlib.nullcontext() if attaches else pytest.raises(EOFError):
            assert wait_until(link.receive) == [(CONTROL, {"op": "attached"})]
        for raw in (old, new):
            raw.ask("close")


def test_renew_gives_each_batchs_memory(worker):
    with Raw(worker) as raw:
        raw.ask("open", num_envs=1)
        reply = raw.ask("renew", batches=[bytes(16), raw.batch], memory=True)
        assert reply["memory"][0] is None and reply["memory"][1] > 1e6
        assert "memory" not in raw.ask("renew", batches=[raw.batch])
        raw.ask("close")


def test_hello_gives_the_load_of_other_clients():
    with Worker(TOOL) as worker, Raw(worker) as raw, Raw(worker) as asker:
        raw.ask("open", num_envs=2, client="ada")
        raw.ask("reset")
        wait_until(lambda: raw.ask("step", actions=[0, 0]) and asker.ask("hello", client="bob")["busy_cores"])
        own = asker.ask("hello", client="ada")
        assert (own["runners"], own["busy_cores"]) == (1, 0)


def next_but_leaving(raw):
    while (message := raw.receive())["op"] == "leaving":
        pass
    return message


def test_a_draining_worker_serves_a_batch_until_its_client_has_moved_it():
    with Worker(TOOL, "--handover", 100) as worker, Raw(worker) as moving, Raw(worker) as plain:
        moving.ask("open", num_envs=1, handover=True)
        plain.ask("open", num_envs=1, notify=True)
        worker.process.terminate()
        assert plain.receive()["error"]["code"] == "draining"
        assert moving.receive() == {"v": 1, "op": "leaving", "batch": moving.batch}
        with Raw(worker, batch=moving.batch) as again:
            again.send("reset", id=1)
            assert "obs" in next_but_leaving(again)
            assert again.receive()["op"] == "leaving"
            assert report(worker)["draining"]
            again.send("close")
            assert "error" not in next_but_leaving(again)
        assert worker.process.wait(30) == 0


def test_a_batch_that_is_not_moved_in_time_is_closed_in_good_order(tmp_path):
    with Worker(WALK, "--allow-kwarg", "all", "--handover", 0.3, "--grace", 60) as worker, Raw(worker) as raw:
        raw.ask("open", num_envs=2, handover=True, notify=True, kwargs={"closed": str(tmp_path / "closed")})
        worker.process.terminate()
        assert raw.receive()["op"] == "leaving"
        assert next_but_leaving(raw)["error"]["code"] == "draining"
        assert worker.process.wait(30) == 0
    assert len((tmp_path / "closed").read_text().split()) == 2
