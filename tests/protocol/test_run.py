"""The features `run` and `direct` of a real worker, through raw requests."""

import contextlib
import os
import signal
import socket
import struct
import sys
from functools import partial
from typing import NamedTuple

import msgpack
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import zmqvec
from tests.support.broken_workers import tampering
from tests.support.faulty_envs import WALK, Trap, Walk
from tests.support.operating import Raw
from tests.support.raw_run import encode, named, split
from tests.support.reference import assert_same_rollout
from tests.support.workers import Worker, wait_until
from zmqvec.protocol.limits import MIB
from zmqvec.protocol.reply import RUN_VERSION
from zmqvec.transport import keys
from zmqvec.transport.unix_connection import CONTROL, UnixConnection

FOREVER = 3600.0
REWARD, DIGEST = (8, "<f8"), (16, "<u8")  # Where they are in a record.


@pytest.fixture(scope="module")
def worker():
    with Worker(WALK, "--allow-kwarg", "all", "--max-message-mb", 1) as worker:
        yield worker
        assert "Traceback" not in worker.log


class Batch(NamedTuple):
    id: bytes
    envs: range
    opened: dict


class Group:
    """Opens batches of `Walk` in one group, and keeps a twin of each env to check every reward with."""

    def __init__(self, worker, stack, keys=None):
        self.connect = lambda: stack.enter_context(Raw(worker, keys))
        self._group, self._opener, self.link = os.urandom(16), self.connect(), self.connect()
        self.batches, self.twins, self.token, self.id, self.seen = [], [], None, 0, 0

    def open(self, size=1, kwargs=(), **fields):
        envs = range(len(self.twins), len(self.twins) + size)
        kwargs = [
            {"length": 9999, **dict(own)} for own in (kwargs if type(kwargs) is list else [kwargs] * size)
        ]
        fields = {"num_envs": size, "first_env": envs.start, "group": self._group, "kwargs": kwargs} | fields
        batch = Batch(batch_id := os.urandom(16), envs, self.ask(batch_id, "open", 0, **fields))
        self.batches.append(batch)
        self.token = self.token or batch.opened["token"]
        self.twins += [Walk(own.get("size", 2), own["length"]) for own in kwargs]
        return batch

    def start(self, *args, **fields):
        batch = self.open(*args, **fields)
        self.reset(batch)
        return batch

    def ask(self, batch_id, op, request_id, **fields):
        """Send a request of protocol 1."""
        return self._opener.ask(op, id=request_id, batch=batch_id, **fields)

    def close(self, batch):
        assert "error" not in self.ask(batch.id, "close", 0, force=True)

    def message(self, request, *batches, **fields):
        self.id += 1
        names = named(*((batch.id, len(batch.envs)) for batch in batches))
        head = {"v": 1, "op": "run", "id": self.id, "token": self.token, "after": 0, "seen": self.seen}
        return head | {"batches": names, "widths": [], "patience": FOREVER, "request": request} | fields

    def step_message(self, *batches, **fields):
        envs = [env for batch in batches for env in batch.envs]
        return self.message(encode("step", envs, [np.array(envs) % 3]), *batches, **fields)

    def send(self, message):
        self.link.dealer.socket.send(msgpack.packb(message))
        return message

    def receive(self):
        assert self.link.dealer.socket.poll(30_000), "no reply"
        header, *self.frames = self.link.dealer.socket.recv_multipart()
        reply = msgpack.unpackb(header)
        self.seen += reply.get("number") == self.seen + 1
        return reply

    def run(self, request, *batches, **fields):
        """Return the parts of the first reply."""
        self.send(self.message(request, *batches, **fields))
        return split(self.receive())

    def reset(self, *batches, header=(), **fields):
        envs = [env for batch in batches for env in batch.envs]
        for env in envs:
            self.twins[env].reset(seed=env)
        request = encode("reset", envs, columns={"seeds": [*map(msgpack.packb, envs)]}, header=header)
        parts = self.run(request, *batches, **fields)
        assert [part.fields for part in parts] == [{}] * len(batches)
        return parts

    def expect(self, *batches):
        """Take the next reply, which must be new and hold one step of just these batches."""
        number, reply = self.seen + 1, self.receive()
        assert (reply.get("number"), reply.get("token")) == (number, self.token), reply
        wanted = [[self.twins[env].step(env % 3)[1] for env in batch.envs] for batch in batches]
        assert [part.column(*REWARD) for part in split(reply)] == wanted
        return reply

    def step(self, *batches, **fields):
        self.send(self.step_message(*batches, **fields))
        return self.expect(*batches)

    def refusal(self):
        reply = self.receive()
        assert reply.keys() == {"v", "op", "batch", "error"}
        return reply["batch"], reply["error"]["code"]


@pytest.fixture
def group(worker):
    with contextlib.ExitStack() as stack:
        yield (group := Group(worker, stack))
        for batch in group.batches:
            group.close(batch)


@pytest.fixture
def trap(tmp_path):
    return Trap(tmp_path / "trap")


def test_one_reply_answers_any_batches_of_a_group_in_any_order(group):
    first, second, third = group.start(1), group.start(3), group.start(2)
    assert first.opened["token"] == second.opened["token"] == third.opened["token"]
    for batches in [(first, second, third), (third, first), (second,), (third, second, first)] * 2:
        assert group.step(*batches)["parts"][0] is None
    group.step(third, second._replace(envs=[3, 1]))
    group.close(second)
    group.step(first, third, group.start(2))


def test_the_records_of_several_steps_lie_by_env(group):
    batch, actions = group.start(2), np.array([0, 1, 2, 2, 1, 0])
    [part] = group.run(encode("step", batch.envs, [actions], header={"steps": 3}), batch)
    wanted = [group.twins[env].step(action)[1] for env in batch.envs for action in actions[env::2]]
    assert part.column(*REWARD, steps=3) == wanted


def test_large_observations_are_in_the_block_and_a_reply_is_split_to_fit(group):
    size = 50_000
    batches = [group.open(kwargs={"size": size}) for _ in range(3)]
    envs, rows = [0, 1, 2], {}
    request = encode("reset", envs, columns={"seeds": [*map(msgpack.packb, envs)]}, header={"large": [0]})
    group.send(group.message(request, *batches, widths=[8 * size]))
    for _ in range(2):
        own = [row for part in split(group.receive()) for row in part.rows]
        [block] = group.frames
        assert len(block) < MIB
        rows |= zip(own, np.frombuffer(block).reshape(-1, size), strict=True)
    for env in envs:
        assert np.array_equal(rows[env], group.twins[env].reset(seed=env)[0])


def test_replay_tells_which_envs_came_out_the_same_and_lose_ends_an_episode(group):
    batch = group.open(2, journal=True)
    [began] = group.reset(batch)
    digests = split(group.step(batch))[0].column(*DIGEST)
    group.reset(batch)
    played = [
        encode("reset", batch.envs, columns={"starts": [*map(msgpack.packb, began.starts)]}),
        encode("step", batch.envs, [np.array([0, 2])]),  # Env 1 had another action.
    ]
    columns, args = {"digests": [*map(msgpack.packb, digests)]}, {"requests": msgpack.packb(played)}
    assert group.run(encode("replay", batch.envs, (), columns, args), batch)[0].values == [True, False]
    [part] = group.run(encode("lose", [1], columns={"seeds": [b"\7"]}), batch._replace(envs=[1]))
    assert part.fields == {}
    [part] = group.run(encode("step", batch.envs, [np.array([0, 1])]), batch)
    assert part.column(2, bool) == [False, True]


@pytest.mark.parametrize("op", ["reset", "replay"])
@pytest.mark.parametrize("start", [{"seed": -1}, {"seed": [1, 2]}, {"earlier": "1"}])
def test_a_start_that_no_runner_gave_is_refused(group, op, start):
    batch = group.open(1, journal=True)
    request = encode(op, batch.envs, (), {"starts": [msgpack.packb(start)]}, {"requests": msgpack.packb([])})
    error = group.run(request, batch)[0].fields["error"]
    assert (error["code"], "`starts`" in error["message"]) == ("bad_request", True)


def test_a_repeat_never_runs_and_gets_the_replies_that_were_not_acknowledged(group):
    batch = group.start()
    first = group.send(group.step_message(batch))
    replies = [group.expect(batch)]
    second = group.send(group.step_message(batch, seen=first["seen"], after=first["id"]))
    replies.append(group.expect(batch))
    for message in (first, second):  # Only the oldest asks, so that a client that repeats all gets one copy.
        group.send(message)
    assert [group.receive(), group.receive()] == replies
    group.send(second | {"after": 0, "seen": replies[0]["number"]})
    assert group.receive() == replies[1]
    group.send(second | {"after": 0, "seen": group.seen})
    group.step(batch)


def test_a_request_that_overtakes_another_is_dropped_until_it_comes_again(group):
    batch = group.start()
    first = group.step_message(batch)
    second = group.send(group.step_message(batch, after=first["id"], id=first["id"] + 1000))
    for message in (first, second):
        group.send(message)
        assert group.expect(batch)["id"] == message["id"]
    group.send(group.step_message(batch))  # Its id is below the latest.
    group.id = second["id"]
    assert group.step(batch)["id"] == group.id


def test_queued_requests_run_in_order_and_wait_for_no_other_batch(group, trap):
    quick, slow = group.start(), group.start(2, {"trap": trap.path})
    trap.set("wait", step=1)
    queued = [group.send(group.step_message(slow, after=group.id))["id"] for _ in range(5)]
    wait_until(trap.sprung)
    group.step(quick, after=group.id)
    trap.release()
    assert [group.expect(slow)["id"] for _ in queued] == queued


def test_a_closing_batch_answers_what_it_owes_and_then_refuses_the_rest(group, trap):
    quick, slow = group.start(), group.start(2, {"trap": trap.path})
    trap.set("wait", step=1)
    group.send(group.step_message(slow))
    wait_until(trap.sprung)
    group.send({"v": 1, "op": "close", "id": 0, "batch": slow.id})
    group.send(group.step_message(quick, slow))
    group.expect(quick)
    trap.release()
    group.expect(slow)
    assert group.refusal() == (slow.id, "unknown_batch")


def test_a_new_connection_gets_the_stored_replies_and_all_later_ones(group, trap):
    quick, slow = group.start(2), group.start(3, {"trap": trap.path})
    trap.set("wait", step=1)
    message = group.send(group.step_message(quick, slow, patience=0))
    early = group.expect(quick)
    group.close(
        quick
    )  # Neither the stored reply nor the step under way depends on the group's other batches.
    new = group.open()
    group.link = group.connect()
    group.send(message | {"batches": named((slow.id, 3))})
    assert group.receive() == early
    group.reset(new)
    trap.release()
    assert group.expect(slow)["id"] == message["id"]
    group.step(new, slow)


@pytest.mark.parametrize("patience", [0, 0.05])
def test_a_batch_that_hangs_holds_up_the_others_only_for_the_requests_patience(group, trap, patience):
    slow, quick = group.start(2, {"trap": trap.path}), group.start()
    trap.set("wait", step=1)
    group.send(group.step_message(slow, quick, patience=patience))
    assert split(group.expect(quick))[0].rows == [2]
    trap.release()
    assert split(group.expect(slow))[0].rows == [0, 1]


def test_rows_wait_for_the_others_while_patience_lasts(group, trap):
    slow, quick, other = group.start(1, {"trap": trap.path}), group.start(), group.start()
    trap.set("wait", step=1)
    group.send(group.step_message(slow, quick))
    wait_until(trap.sprung)
    group.step(other)
    trap.release()
    group.expect(slow, quick)


def test_an_env_that_hangs_hides_no_env_on_another_thread(group, trap):
    batch = group.start(2, [{"trap": trap.path}, {}], threads=2, share=True)
    trap.set("wait", step=1)
    group.send(group.step_message(batch, patience=0.05))
    assert split(group.expect(batch._replace(envs=[1])))[0].rows == [1]
    trap.release()
    assert split(group.expect(batch._replace(envs=[0])))[0].rows == [0]


def test_a_runner_that_dies_fails_only_its_own_batch(group, trap):
    doomed, other = group.start(1, {"trap": trap.path}), group.start()
    trap.set("wait", step=1)
    group.send(group.step_message(doomed, other, patience=0))
    group.expect(other)
    wait_until(trap.sprung)
    os.kill(doomed.opened["pid"], signal.SIGKILL)
    assert group.refusal() == (doomed.id, "runner_died")
    group.send(group.step_message(doomed, other))
    assert group.refusal() == (doomed.id, "runner_died")
    assert split(group.expect(other))[0].rows == [1]


def test_a_client_that_acknowledges_nothing_is_cut_off_and_can_still_have_its_replies(group):
    batch, spare = group.start(), group.start()
    seen, most = group.seen, 256 + 4 * 2
    replies = [group.step(batch, seen=seen) for _ in range(most)]
    last = group.send(group.step_message(batch, seen=seen))
    assert group.refusal() == (batch.id, "busy")
    group.send(last | {"seen": replies[-2]["number"]})
    assert group.refusal() == (batch.id, "busy")
    assert group.receive() == replies[-1]
    group.send(group.step_message(batch, spare))  # It must not run in place of the one that was refused.
    assert group.refusal() == (batch.id, "busy")
    group.expect(spare)


def test_stored_replies_are_bounded_in_bytes_too(group):
    size = 100_000
    batch, request = group.open(kwargs={"size": size}), encode("reset", [0], header={"large": [0]})
    for _ in range(4 * MIB // (8 * size)):
        assert group.run(request, batch, widths=[8 * size], seen=0)[0].fields == {}
    group.send(group.message(request, batch, widths=[8 * size], seen=0))
    assert group.refusal() == (batch.id, "busy")


def test_requests_that_wait_count_towards_the_bound(group, trap):
    batch = group.start(1, {"trap": trap.path})
    trap.set("wait", step=1)
    for _ in range(256 + 4 + 1):
        group.send(group.step_message(batch))
    assert group.refusal() == (batch.id, "busy")


def test_a_bad_message_is_refused_in_words_and_changes_nothing(group):
    first, second = group.start(), group.start()
    one = named((first.id, 1))
    cases = [
        *(({name: None}, f"`{name}` must be of type") for name in ("token", "after", "seen", "batches")),
        ({"request": [0]}, "`request` must be of type binary"),
        ({"after": 1.0}, "`after` must be of type int"),
        ({"seen": True}, "`seen` must be of type int"),
        *(({"batches": each}, "20 bytes for each") for each in (b"", one[:-1], one * 2, one * 4097)),
        *(({"batches": named((first.id, rows))}, "20 bytes for each") for rows in (0, (1 << 32) - 1)),
        ({"batches": named((first.id, 2))}, "cannot have 2 rows"),
        *(({"widths": each}, "`widths`") for each in (1, [0], [-1], [1.0], [1] * 33)),
        *(({"widths": each}, "must fit a message") for each in ([MIB + 1], [(1 << 64) - 1], [MIB, MIB])),
        *(({"patience": each}, "`patience` must be") for each in (-1, 3601, float("nan"), "0")),
    ]
    stored = group.step(first, second)
    good = group.step_message(first, second, seen=stored["number"] - 1)
    for fields, words in cases:
        group.send(good | fields)
        reply = group.receive()
        assert (reply["id"], reply["error"]["code"]) == (good["id"], "bad_request"), fields
        assert words in reply["error"]["message"]
    group.send(good | {"id": stored["id"]})
    assert group.receive() == stored
    group.send(good)
    group.expect(first, second)


def test_a_bad_request_is_refused_in_words_by_each_batch_and_changes_nothing(group):
    batches, actions = (group.start(2, journal=True), group.start(1, journal=True)), np.zeros(3, np.int64)
    envs, nil = [0, 1, 2], msgpack.packb(None)

    def step(**header):
        return encode("step", envs, [actions], header=header)

    def replay(*requests):
        return encode("replay", envs, args={"requests": msgpack.packb(requests)})

    cases = [
        (b"", "malformed"),
        (b"\xff" * 5, "must be a map"),
        (struct.pack("<I", 1) + b"\xc1", "malformed"),
        (step()[:-1], "shorter than its header says"),
        (step(op=None), "`op` must be of type str"),
        (step(envs=[0, 1, 2]), "`envs` must be of type binary"),
        *((encode("step", each, [actions]), "once each and side by side") for each in ([], [7, 8, 9])),
        (encode("step", [0, 2, 2, 1], [actions]), "once each and side by side"),
        *((step(steps=each), "`steps` must be from 1") for each in (0, 1 << 21)),
        (step(steps=2), "shorter than its header says"),
        (step(steps=1 << 20, large=[0]), "would not fit"),
        (encode("reset", envs, header={"steps": 2}), "`steps` must be from 1 to 1"),
        (step(large=[0]), "`large` does not fit"),
        (step(schemas=b"\xc1"), "malformed"),
        (step(schemas=msgpack.packb([[["a", "int64", [1 << 20], False]]])), "4096 bytes at most"),
        (step(leaves=[]), "parts of their space"),
        (step(leaves=[["int64"]]), "a dtype and a shape"),
        (step(leaves=[["object", []]]), "cannot travel"),
        (step(leaves=[["int64", [-1]]]), "a shape is"),
        (step(leaves=[["int64", [1 << 31, 1 << 31]]]), "shorter than its header says"),
        (step(leaves=[None]), "malformed"),
        (step(args=["a"]), "malformed"),
        (encode("reset", envs, header={"columns": ["seeds"]}), "shorter than its header says"),
        (encode("reset", envs, columns={"seeds": [nil] * 3})[:-1], "pass its end"),
        (encode("reset", envs, columns={"seeds": [b"\xff"] * 3}), "must not be negative"),
        (encode("lose", envs), "`seeds` must be of type list"),
        (encode("restore", envs), "`states` must be of type list"),
        (replay(b"junk"), "malformed"),
        (replay(encode("render", envs)), "holds only step"),
        (encode("close", envs), "has no request close"),
    ]
    for request, words in cases:
        group.send(group.message(request, *batches))
        parts = []
        while len(parts) < len(batches):
            parts += split(group.receive())
        assert sorted(part.rows for part in parts) == [[0, 1], [2]]
        for part in parts:
            error = part.fields["error"]
            assert error["code"] == ("unknown_op" if "no request" in words else "bad_request"), error
            assert (words in error["message"], part.records) == (True, b""), (words, error)
    group.step(*batches)


def test_a_block_that_is_too_small_is_refused_before_any_env_changes(group):
    batch, large = group.open(kwargs={"size": 100_000}), {"large": [0]}
    group.reset(batch, header=large, widths=[8 * 100_000])
    step = encode("step", [0], [np.array([0])], header=large)
    for widths in ([], [8]):
        assert "too small" in group.run(step, batch, widths=widths)[0].fields["error"]["message"]
    group.send(group.message(step, batch, widths=[8 * 100_000]))
    group.expect(batch)


def test_a_batch_that_cannot_run_gets_its_own_error_beside_the_rows_of_others(group):
    batch, closed = group.start(), group.start()
    group.close(closed)
    for other, code in [
        (closed._replace(id=os.urandom(16)), "unknown_batch"),
        (closed, "unknown_batch"),
        (group.open(group=None), "bad_request"),
        (group.open(group=os.urandom(16)), "bad_request"),
        (group.open(max_message_bytes=5000), "bad_request"),
    ]:
        group.send(group.step_message(other, batch))
        assert group.refusal() == (other.id, code)
        assert split(group.expect(batch))[0].rows == [1]


def test_a_wrong_token_runs_nothing(group):
    batch = group.start()
    for token in (os.urandom(16), b""):
        group.send(group.step_message(batch, token=token, id=1 << 62))
        assert group.refusal() == (batch.id, "bad_request")
    group.step(batch)


def test_a_token_is_of_no_use_to_another_key(tmp_path):
    keys.generate(tmp_path)
    guest = keys.add_client(tmp_path, "guest")
    with Worker(WALK, "--allow-kwarg", "all", "--keys", tmp_path) as worker, contextlib.ExitStack() as stack:
        owner, other = Group(worker, stack, tmp_path), Group(worker, stack, guest)
        batch, own = owner.start(group=bytes(16)), other.start(group=bytes(16))
        assert owner.token != other.token
        stored = owner.step(batch)
        other.send(owner.step_message(batch, id=1 << 62, seen=1 << 62))
        assert other.refusal() == (batch.id, "unknown_batch")
        other.send(other.step_message(batch))
        assert other.refusal() == (batch.id, "unknown_batch")
        owner.send(owner.step_message(batch, id=stored["id"], seen=0))
        assert owner.receive() == stored
        owner.step(batch)
        other.step(own)


@pytest.mark.parametrize("fields", [{"group": b"short"}, {"encoding": "msgpack-numpy"}, {"journal": 1}])
def test_a_bad_open_for_run_is_refused(group, fields):
    reply = group.ask(os.urandom(16), "open", 0, num_envs=1, **{"group": bytes(16)} | fields)
    assert reply["error"]["code"] == "bad_request"


def test_run_uses_up_none_of_a_batchs_request_ids(group):
    batch = group.start()
    group.step(batch)
    assert group.ask(batch.id, "step", 1, actions=[0])["rewards"][0] == group.twins[0].step(0)[1]
    group.step(batch)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_batches_and_groups_that_come_and_go_leave_no_memory_behind(worker, group):
    steady, counts = group.start(), []
    for _ in range(5):
        group.step(steady, new := group.start())
        group.close(new)
        with contextlib.ExitStack() as stack:
            other = Group(worker, stack)
            other.close(other.start())
        with open(f"/proc/{worker.pid}/maps") as maps:
            counts.append(maps.read().count("memfd"))
    assert counts[-1] <= counts[0]


def test_a_draining_worker_runs_requests_until_its_client_has_moved_the_envs():
    with Worker(WALK, "--allow-kwarg", "all", "--handover", 100) as worker, contextlib.ExitStack() as stack:
        group = Group(worker, stack)
        moving, plain = group.start(handover=True), group.start(notify=True)
        worker.process.terminate()
        while (message := group.receive())["op"] != "notice":
            assert message == {"v": 1, "op": "leaving", "batch": moving.id}
        assert (message["batch"], message["error"]["code"]) == (plain.id, "draining")
        group.send(group.step_message(moving, plain))
        group.receive = partial(next, (each for each in iter(group.receive, None) if each["op"] != "leaving"))
        assert group.refusal() == (plain.id, "draining")
        group.expect(moving)
        group.close(moving)
        assert worker.process.wait(30) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the direct link")
@pytest.mark.parametrize("first_request", [None, "reset"])
def test_the_direct_token_lapses_with_a_request_of_protocol_1(group, first_request):
    batch = group.open(direct=True)
    offer = batch.opened["direct"]
    if first_request:
        assert "obs" in group.ask(batch.id, first_request, 1)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect("\0" + offer["socket"])
        link = UnixConnection(sock, 1000)
        link.control({"op": "attach", "token": offer["token"]})
        with pytest.raises(EOFError) if first_request else contextlib.nullcontext():
            assert wait_until(link.receive) == [(CONTROL, {"op": "attached"})]


def test_the_offer_of_a_direct_link_may_be_left_unused(group):
    group.step(group.start(direct=True))
    assert "direct" not in group.open(direct=True, group=None).opened


def test_a_client_recovers_on_a_worker_that_still_has_the_batch_that_it_gave_up(worker, trap):
    opened, used = set(), set()

    def before(request):
        if request["op"] == "open":
            opened.add(request["batch"])
        elif request["op"] == "run":
            used.add(request["batches"])
        elif request["op"] == "close" and len(used) < 2:  # It is lost until the new batch is in use.
            request["op"] = "hello"

    options = {
        "num_envs": 1,
        "direct": False,
        "on_failure": "restart",
        "env_kwargs": {"trap": trap.path, "length": 9},
    }
    with tampering(worker.address, before) as address, zmqvec.connect(address, **options) as envs:
        envs.reset(seed=0)
        envs.step(np.array([0]))
        trap.set("raise", step=2)
        assert envs.step(np.array([0]))[4]["worker_failure"].all()
        assert len(opened) == 2


@pytest.mark.parametrize("version", [RUN_VERSION + 1, None])
def test_a_worker_with_another_version_of_run_is_used_through_protocol_1(worker, version):
    requests = []

    def after(reply, _):
        if reply["op"] == "hello":
            reply["run"] = version

    with tampering(worker.address, requests.append, after) as address:
        with zmqvec.connect(address, num_envs=3, processes=2, on_failure="restart") as envs:
            assert_same_rollout(envs, SyncVectorEnv([Walk] * 3), 10)
        ops = {request["op"] for request in requests}
        assert "step" in ops and "run" not in ops
        assert not any("group" in request or "direct" in request for request in requests)
        with pytest.raises(zmqvec.RefusedError, match=r"on_failure.*replay.*same version of zmqvec"):
            zmqvec.connect(address, num_envs=3, on_failure="replay")
