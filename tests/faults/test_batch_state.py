"""The BatchState state machine over real Sessions, with a simulated network and clock instead of sockets."""

import heapq
import itertools
import logging
import random
from collections import Counter
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.support.faulty_envs import Trap, Walk
from tests.support.simulated import Vector
from tests.support.stateful_envs import Tuned
from zmqvec import EnvError, WorkerLostError, WorkerTimeoutError
from zmqvec.client.batch_state import State
from zmqvec.client.checkpoints import Checkpoint, Checkpoints, due
from zmqvec.client.options import Options
from zmqvec.envs.attributes import Access
from zmqvec.envs.session import Session
from zmqvec.protocol.messages import envelope, pack, peek
from zmqvec.table.steps import read_steps

SIZE = 4
ROWS = list(range(SIZE))
MODES = ["next_step", "same_step", "disabled", "freeze"]
TIMEOUT = 100.0
RESEND_SECONDS = 1.0


class World:
    """The links, and the network, worker and clock behind it.

    `script` lists what befalls the next requests that the worker runs: None, "hang", "die" (before it is
    run), "die late" (after), or "vanish", as when the worker restarts. `death` is their chance at random.
    """

    def __init__(self, seed=0, *, loss=0.0, death=0.0, env=Walk, env_kwargs=None, **options):
        self.rng, self.loss, self.death = random.Random(seed), loss, death
        self.now, self.script, self.seen, self.has_worker = 0.0, [], Counter(), True
        self.may_strike = True  # Two deaths of a runner in one request would truncate, by design.
        self._snapshot_died = False
        self._events, self._order = [], itertools.count()
        self._sessions, self._latest, self._fates = {}, {}, {}
        self._unanswered, self.open_batches = None, set()
        options = Options.read({"timeout": TIMEOUT, "connect_timeout": TIMEOUT, **options}, least_processes=1)
        self._limits, self._env = options.limits, env
        self.vector = Vector(options, self, SIZE, env_kwargs or {})
        self.spec, self.batch = self.vector.spec, self.vector.batch
        self.batch.open(self.batch.worker, self.now)
        self.death = 0.0  # A first open that fails is final.
        self.run(lambda: self.batch.state is State.READY and not self.batch.flight)
        self.death = death

    @property
    def tally(self):
        return self.vector.scheduler.envs.tally

    # The links.

    inline, with_table = None, 0

    @property
    def link_of(self):
        return [self]

    def send(self, batch, frames, request, now):
        assert self._unanswered is None, "two requests are in flight"
        self._unanswered = frames
        self.open_batches.add(batch.id)
        assert self.open_batches == {batch.id}, "an old batch was never closed"
        self._transmit(frames)

    def start_step(self, request):
        """A step in a table has no message to lose, but its runner can hang or die."""
        assert self._unanswered is None, "two requests are in flight"
        head = {"op": "step", "id": 0, "batch": self.batch.id}
        frames = self.spec.draft({"op": "step", "actions": request.turns[0][0]}).seal(self.batch.id, 0)
        self.seen["step in a table"] += 1
        self._later(self.rng.random(), partial(self._finish_step, request, head, frames))

    def _finish_step(self, request, head, frames):
        if head["batch"] not in self.open_batches:
            return
        answer, fate = self._run(head, frames), self._fates.get(head["batch"])
        if fate and fate != "hang":
            self.batch.resend_as_message(self.now)  # As when a runner hangs up, and its worker is asked why.
        elif not fate and "error" in (reply := self.spec.decoder.decode(answer)):
            self.batch.on_reply_for_rows(reply, self.now)
        elif not fate:
            steps = read_steps(reply, self.spec.observations, request.span, reset=False, placed=None)
            self.vector.on_steps(request, steps)

    def answered(self, batch, now):
        self._unanswered = None

    def keep_lease(self, batch):
        pass

    def attach(self, batch, reply):
        batch_id, self.with_table = batch.id, int(self.rng.random() < 0.5)
        if self.with_table:
            self._later(self.rng.random(), lambda: batch.id == batch_id and batch.attached(self.now))
        return self.with_table

    def abandon(self, batch, *, force):
        self.open_batches.remove(batch.id)
        self._unanswered = None

    def find_worker(self, batch):
        if self.has_worker:
            self._later(self.rng.random(), lambda: batch.open(batch.worker, self.now))

    # The network.

    def _later(self, delay, action):
        heapq.heappush(self._events, (self.now + delay, next(self._order), action))

    def _transmit(self, frames):
        if self._unanswered is frames:
            self._carry(partial(self._serve, frames))
            self._later(RESEND_SECONDS, partial(self._transmit, frames))

    def _carry(self, arrive):
        copies = self.rng.choices([0, 1, 2], [self.loss, 1, self.loss])[0]
        self.seen[("lost", "carried", "doubled")[copies]] += 1
        for _ in range(copies):
            self._later(self.rng.random() * (5 if self.rng.random() < self.loss else 0.1), arrive)

    def _deliver(self, frames):
        reply = self.spec.decoder.decode(frames)
        if reply["batch"] in self.open_batches:
            self.batch.on_reply(reply, self.now)

    # The worker.

    def _serve(self, frames):
        head = envelope(peek(frames[0]))
        batch = head["batch"]
        latest, reply = self._latest.get(batch, (-1, None))
        if head["id"] == latest + 1 and batch in self.open_batches and batch not in self._fates:
            reply = self._run(head, frames)
            self._latest[batch] = (head["id"], reply)
        elif head["id"] != latest:
            assert head["id"] < latest or batch not in self.open_batches or batch in self._fates
            reply = pack(head | {"error": {"code": "bad_id", "message": "out of order"}})
        if (fate := self._fates.get(batch)) == "hang":
            return
        if fate:
            code = "unknown_batch" if fate == "vanish" else "runner_died"
            reply = pack(head | {"error": {"code": code, "message": f"fate {len(self._fates)}"}})
        self._carry(partial(self._deliver, reply))

    def _run(self, head, frames):
        batch, fate = head["batch"], self.script.pop(0) if self.script else None
        spared = head["op"] == "snapshot" and self._snapshot_died  # More in a row would end them, by design.
        if self.rng.random() < self.death and not spared:
            fate = self.rng.choice(["vanish", "hang", "die", "die late"] if self.may_strike else ["vanish"])
            self.may_strike &= fate == "vanish"
        if head["op"] == "snapshot" and not self.batch.flight.call:
            self._snapshot_died = bool(fate)
        if fate:
            self._fates[batch] = fate
            self.seen.update([fate, f"death in {head['op']}"])
        if head["op"] == "open":
            access = Access(["all"], snapshot_keys=[b"key"])
            self._sessions[batch] = Session(self._limits, access, lambda: (self._env, {}), in_caller=True)
        return self._sessions[batch].handle(frames) if fate in (None, "die late") else None

    def notify(self):
        self.batch.on_reply({"op": "notice", "batch": self.batch.id}, self.now)

    # The caller.

    def run(self, until):
        deadline = self.now + 1000 * TIMEOUT
        while not until():
            assert self.now < deadline, "the batch hangs"
            if self._events:
                self.now, _, action = heapq.heappop(self._events)
                action()
            else:
                self.now += TIMEOUT / 10
            self.batch.tick(self.now, was_away=False)

    def submit(self, op, rows=ROWS, **arguments):
        with mock.patch("zmqvec.client.scheduler.time", SimpleNamespace(monotonic=lambda: self.now)):
            return self.vector.submit(op, rows, **arguments)

    def finish(self, call):
        with mock.patch("zmqvec.client.scheduler.time", SimpleNamespace(monotonic=lambda: self.now)):
            self.run(call.settled)
        if error := call.errors[0][0] if call.errors else call.stall:
            raise error
        self.may_strike = True
        (result,) = call.results.values()  # A request is finished once.
        return result

    def reset(self):
        return self.finish(self.submit("reset", seeds=ROWS))

    def step(self):
        return self.finish(self.submit("step", actions=np.ones(SIZE, np.int64)))

    def set_gain(self, gain, rows=ROWS):
        self.finish(self.submit("invoke", rows, kind="set", name="gain", values=[gain] * len(rows)))

    def call(self, name, *args, rows=ROWS):
        return self.finish(self.submit("invoke", rows, kind="call", name=name, args=[*args]))

    def checkpoint(self):
        self.batch.take_snapshot(self.now)
        self.run(lambda: self.batch.state is State.READY and not self.batch.flight)


class Twin:
    """What one env of the batch should do, as a SyncVectorEnv of its own."""

    def __init__(self, mode, gain):
        autoreset = AutoresetMode.DISABLED if mode == "freeze" else AutoresetMode[mode.upper()]
        self._env, self._mode = SyncVectorEnv([Walk], autoreset_mode=autoreset), mode
        self._env.set_attr("gain", gain)
        self.done = False
        self.lost = True  # Its seed is unknown.

    @property
    def walk(self):
        return self._env.envs[0]

    def check_reset(self, obs, seed, options):
        self.lost &= seed is None
        assert self.lost or (obs == self._env.reset(seed=seed, options=options)[0][0]).all()
        self.obs, self.done = obs, False

    def check_step(self, action, obs, reward, terminated, truncated):
        frozen = self.done and self._mode == "freeze"
        if frozen:
            assert ((obs == self.obs).all(), reward, terminated, truncated) == (True, 0, False, False)
        elif truncated:  # A Walk never is, so this is a lost episode.
            assert (self.done, reward, terminated) == (False, 0, False)
            assert obs[0] == 0 if self._mode == "same_step" else (obs == self.obs).all()
            self.lost = True
        elif self.lost:
            starts = self.done or (terminated and self._mode == "same_step")
            assert obs[0] == (0 if starts else self.obs[0] + 1), "an episode ended with no flag"
        else:
            expected = [each[0].tolist() for each in self._env.step(np.array([action]))[:3]]
            assert [obs.tolist(), reward, terminated] == expected
        self.obs, self.done = obs, frozen or ((terminated or truncated) and self._mode != "same_step")


def meddle(world, twins):
    """Do one of the things that only "restore" survives, or ask for a checkpoint and do not wait for it."""
    rng = world.rng
    rows, value = rng.sample(ROWS, rng.randint(1, SIZE)), rng.random()
    what = rng.choice(["push", "gain", "clone", "checkpoint", "checkpoint"])
    if what == "push":
        world.call("push", value, rows=rows)
        for row in rows:
            twins[row].walk.push(value)
    elif what == "gain":
        world.set_gain(value, rows)
        for row in rows:
            twins[row].walk.gain = value
    elif what == "clone":
        snapshots = world.finish(world.submit("snapshot", [source := rng.choice(ROWS)])) * len(rows)
        steps = world.finish(world.submit("load", rows, snapshots=snapshots))
        assert (steps.obs[0] == twins[source].obs).all()
        for row in rows:
            twins[row] = deepcopy(twins[source])
    else:
        world.batch.take_snapshot(world.now)


def wander(world, mode, calls=60):
    """Make random calls, checking each result. Return how many episodes were truncated."""
    rng, truncations = world.rng, 0
    forgets = world.spec.options.on_failure == "restart"
    world.set_gain(2.0, [1, 2])
    twins = [Twin(mode, 2.0 if row in (1, 2) else 1.0) for row in ROWS]
    for twin, obs, seed in zip(twins, world.reset().obs[0], ROWS, strict=True):
        twin.check_reset(obs, seed, None)
    for _ in range(calls):
        if world.spec.options.takes_snapshots and rng.random() < 0.5:
            meddle(world, twins)
        rows = rng.choice([ROWS, rng.sample(ROWS, rng.randint(1, SIZE))])
        op, restarts = rng.choices(["step", "step_many", "reset"], [6, 2, 1])[0], world.tally.restarts[0]
        if mode == "disabled":
            op = "reset" if any(twins[row].done for row in rows) else "step"
        if op == "reset":
            seeds = [rng.choice([None, rng.getrandbits(70)]) for _ in rows]
            options = [rng.choice([None, {"start": rng.random()}]) for _ in rows]
            mask = [at == 0 or rng.random() < 0.7 for at in range(len(rows))]
            request = world.submit(op, rows, seeds=seeds, options=options, mask=mask)
        else:
            turns = [np.array(rng.choices(range(3), k=len(rows))) for _ in range(1 if op == "step" else 3)]
            request = world.submit(op, rows, actions=turns[0] if op == "step" else np.array(turns))
        result = world.finish(request)
        if forgets and world.tally.restarts[0] > restarts:
            for twin in twins:
                twin.lost = True
        for at, twin in enumerate(twins[row] for row in rows):
            if op != "reset":
                for actions, steps in zip(turns, [result] if op == "step" else result, strict=True):
                    truncations += steps.truncations[at]
                    outcome = steps.obs[0], steps.rewards, steps.terminations, steps.truncations
                    twin.check_step(actions[at], *(column[at] for column in outcome))
            elif mask[at]:
                twin.check_reset(result.obs[0][at], seeds[at], options[at])
            else:
                assert (result.obs[0][at] == twin.obs).all()
    world.batch.close(force=False)
    assert not world.open_batches
    return truncations


@pytest.fixture(autouse=True)
def _quiet_and_repeatable(caplog, monkeypatch):
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)  # The seeds of new episodes.
    caplog.set_level(logging.ERROR, "zmqvec")


@pytest.mark.parametrize("mode", MODES)
def test_loss_duplication_and_delay_change_nothing(mode):
    for seed in range(5):
        world = World(seed, loss=0.3, autoreset_mode=mode)
        assert wander(world, mode) == world.tally.restarts[0] == 0
        assert world.seen["lost"] and world.seen["doubled"]


@pytest.mark.parametrize("on_failure", ["restore", "replay", "restart"])
@pytest.mark.parametrize("mode", MODES)
def test_deaths_are_replayed_or_flagged(mode, on_failure):
    seen = Counter()
    for seed in range(6 if on_failure == "restore" else 12):
        world = World(seed, loss=0.2, death=0.1, autoreset_mode=mode, on_failure=on_failure, max_restarts=99)
        seen["truncated"] += wander(world, mode)
        seen += world.seen
    assert bool(seen["truncated"]) == (on_failure == "restart")
    assert all(seen[fate] for fate in ("vanish", "hang", "die", "die late", "step in a table"))
    rebuilding = ("snapshot", "load") if on_failure == "restore" else ("restore",)
    assert all(seen[f"death in {op}"] for op in ("open", "invoke", "reset", "step", *rebuilding))


@pytest.mark.parametrize("seed", range(5))
def test_under_raise_a_reset_mends_any_failure(seed):
    world, failures = World(seed, loss=0.2, death=0.15), 0
    reference = SyncVectorEnv([Walk] * SIZE)
    for _ in range(30):
        world.may_strike = True
        try:
            np.testing.assert_equal(world.reset().obs[0], reference.reset(seed=0)[0])
            for _ in range(3):
                np.testing.assert_equal(world.step().obs[0], reference.step(np.ones(SIZE, np.int64))[0])
        except (WorkerLostError, WorkerTimeoutError) as error:
            assert error.env_ids == tuple(ROWS)
            failures += 1
    assert 0 < failures <= sum(world.seen[fate] for fate in ("vanish", "hang", "die", "die late"))


def running(**options):
    """Return a world whose envs are all two steps into long episodes."""
    world = World(**{"on_failure": "replay", "env_kwargs": {"length": 1000}} | options)
    world.reset()
    world.step()
    world.step()
    return world


def test_queued_requests_keep_their_order_through_a_recovery():
    world = running()
    world.script = [None, "die late"]
    requests = [world.submit("step", actions=np.ones(SIZE, np.int64)) for _ in range(4)]
    assert [world.finish(request).obs[0][0, 0] for request in requests] == [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("script", "truncated"),
    [
        (["die"], False),
        (["die", None, None, "die"], True),  # The open and the restore lie between.
        (["hang", None, "die"], True),
        (["die", "die"], False),  # No action can be to blame for a death in `open`,
        (["vanish", None, None, "vanish", None, None, "die"], False),  # or for the loss of a worker.
    ],
)
def test_a_step_that_fails_twice_is_truncated(script, truncated):
    world = running()
    world.script = list(script)
    assert world.step().truncations.tolist() == [truncated] * SIZE


def test_only_the_env_that_raises_twice_is_truncated(tmp_path):
    trap = Trap(tmp_path / "trap")
    world = running(env_kwargs=[{"length": 1000, "trap": trap.path if row == 2 else None} for row in ROWS])
    trap.set("raise", step=3, times=2)
    steps = world.step()
    assert steps.truncations.tolist() == [False, False, True, False]
    assert steps.obs[0][:, 0].tolist() == [3, 3, 2, 3]


def test_a_call_or_a_set_gives_up_the_episodes_that_it_touched_and_a_read_does_not():
    world = running()
    world.set_gain(2.0, [0])
    world.finish(world.submit("invoke", [1], kind="call", name="push", args=[0.0]))
    world.finish(world.submit("invoke", [2], kind="call", name="gain"))
    world.script = ["die"]
    assert world.step().truncations.tolist() == [True, True, False, False]
    assert world.finish(world.submit("invoke", kind="call", name="gain")) == [2.0, 1.0, 1.0, 1.0]


def test_a_journal_over_its_cap_gives_up_only_its_oldest_episodes():
    world = running(max_journal_mb=0.01)
    for number in range(40):
        world.step()
        if number % 10 == 5:
            world.finish(world.submit("reset", [1, 3]))
    world.script = ["die"]
    assert world.step().truncations.tolist() == [True, False, True, False]


def test_an_episode_that_is_lost_twice_before_its_flag_is_counted_once():
    world = running(on_failure="restart")
    world.script = ["die", None, None, "die"]
    assert world.step().truncations.all()
    assert world.tally.truncated[0] == SIZE


def test_the_budget_counts_ten_minutes():
    world = running(max_restarts=2)
    for pause in (0, 0, 600, 0):
        world.now += pause
        world.script = ["die"]
        world.step()
    world.script = ["die"]
    with pytest.raises(WorkerLostError, match=r"(?s)max_restarts=2.*fate 3.*fate 4.*fate 5"):
        world.step()
    world.reset()
    world.script = ["die"]
    assert not world.step().truncations.any()


def test_a_search_that_never_succeeds_ends_however_slowly_it_fails():
    world = running(connect_timeout=1000)
    world.script, world.has_worker = ["vanish"], False
    with pytest.raises(WorkerLostError, match=r"(?s)max_restarts=5.*found no worker"):
        world.step()


def test_a_worker_that_shuts_down_costs_none_of_the_budget():
    world = running(max_restarts=0)
    for step in range(3, 6):
        world.notify()
        assert world.step().obs[0][0, 0] == step
    assert world.tally.restarts[0] == 3


def test_under_raise_an_env_error_leaves_the_batch_open(tmp_path):
    trap = Trap(tmp_path / "trap")
    world = running(on_failure="raise", env_kwargs={"length": 1000, "trap": trap.path})
    batch = world.batch.id
    trap.set("raise", step=3)
    with pytest.raises(EnvError, match=r"env 0: .*solver diverged"):
        world.step()
    assert (world.batch.id, world.vector.scheduler.envs.new) == (batch, 0b0001)


def restoring(**options):
    return running(on_failure="restore", **options)


def test_a_runner_that_stalls_in_a_snapshot_now_and_then_goes_on_taking_them():
    world = restoring()
    for _ in range(3):
        world.script = ["hang"]
        world.checkpoint()
    world.call("push", 100.0)
    world.checkpoint()
    world.script = ["die"]
    assert (world.step().obs[0][:, 1] > 100).all()


def test_a_recovery_that_ended_in_an_error_leaves_nothing_to_the_next():
    world = restoring(max_restarts=2)
    world.script = ["die", None, None, "die", "die"]  # The episodes are given up, and then the batch.
    with pytest.raises(WorkerLostError, match="max_restarts"):
        world.step()
    world.reset()
    world.script = ["die"]
    assert not world.step().truncations.any()
    assert world.tally.truncated[0] == 0


def test_an_attribute_that_only_a_running_env_can_take_is_restored():
    world = restoring(env=Tuned)
    world.finish(world.submit("invoke", kind="set", name="end", values=[3] * SIZE))
    world.script = ["die"]
    assert world.step().terminations.all()


@pytest.mark.parametrize("on_failure", ["restore", "replay"])
def test_a_call_whose_result_cannot_be_sent_has_still_run(on_failure):
    world = running(on_failure=on_failure, env=Tuned)
    with pytest.raises(Exception, match="cannot be sent"):
        world.call("promote_and_tell")
    world.script = ["die"]
    steps = world.step()
    assert (steps.obs[0][:, 2] == 1).all() if on_failure == "restore" else steps.truncations.all()


def test_a_call_that_raises_only_when_it_is_played_again_is_reported_as_lost(tmp_path, caplog):
    caplog.set_level(logging.WARNING, "zmqvec")
    world = restoring(env=Tuned)
    with pytest.raises(EnvError, match="FileNotFoundError"):
        world.call("read_level", str(tmp_path / "missing"))
    (level := tmp_path / "level").write_text("7")
    world.call("read_level", str(level), rows=[1])
    level.unlink()
    world.script = ["die"]
    world.step()
    assert "env 1 came out differently" in caplog.text
    assert "Lost: any effect of the calls to `read_level`" in caplog.text


def test_a_worker_s_clock_cannot_keep_the_log_growing():
    kept = [Checkpoint(0, [])]
    batches = [Checkpoints(kept, interval=1.0), Checkpoints(kept, interval=1.0)]
    assert due(batches, np.array([np.nan, 1.5]), logged=0, most_bytes=100) == 0b10
    assert due(batches, np.array([np.nan, -np.inf]), logged=100, most_bytes=100) == 0b11
