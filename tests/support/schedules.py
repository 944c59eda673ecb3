"""One batch on real workers under a schedule of faults, and random calls with an oracle for their results.

A schedule is a list of a `Script`'s faults. It may begin with one from outside the envs:

    kill          the runner is killed between two calls
    cut           the connection is cut while a step is under way
    vanish        another worker answers at the address, as after a restart
    checkpoint    as "snapshot", but in one that the caller did not ask for
"""

import contextlib
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import zmqvec
from tests.support.faulty_envs import Walk, ended
from tests.support.proxy import Proxy
from tests.support.scripted_envs import Script
from tests.support.workers import TRUSTING, Worker, wait_until

SIZE = 4
ROWS = list(range(SIZE))
MODES = ["next_step", "same_step", "disabled", "freeze"]
# Two deaths in one request, which give up the episodes by design.
_LOSSY = [["step", "replay"], ["stepped", "step"], ["step", "set"]]
_MOST_CALLS = 1000  # For one schedule to come about.


@contextlib.contextmanager
def two_workers():
    names = ["walk=tests.support.scripted_envs:ScriptedWalk", "tuned=tests.support.stateful_envs:Tuned"]
    flags = [*TRUSTING, "--max-runners", 256]  # A worker that has vanished keeps the batch.
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        yield list(pool.map(lambda _: stack.enter_context(Worker(*names, *flags)).address, range(2)))


class World(contextlib.ExitStack):
    """`envs` is one batch of ScriptedWalks. Unless it is `direct`, it is reached through `proxy`."""

    def __init__(self, workers, folder, *, direct, kwargs=({},) * SIZE, **options):
        super().__init__()
        self._workers, self._script = workers, Script(folder / "script")
        self._turn = self._start = 0
        self.arm([])
        self.proxy = None if direct else self.enter_context(Proxy(workers[0]))
        self.options = {"processes": 1, "connect_timeout": 60, "reset_timeout": 60} | options
        kwargs = [{"script": self._script.path, **each} for each in kwargs]
        address = workers[0] if direct else self.proxy.address
        self.envs = self.enter_context(
            zmqvec.connect(address, env="walk", env_kwargs=kwargs, direct=direct, **self.options)
        )
        assert self.count("path") == ("direct" if direct else "tcp")

    def count(self, key):
        (row,) = self.envs.stats()
        return row[key]

    def arm(self, schedule):
        """Replace the faults that are to come."""
        first = schedule[0] if schedule else None
        outside = first in ("kill", "cut", "vanish")
        self._faults = [fault.replace("checkpoint", "snapshot") for fault in schedule[outside:]]
        self._cuts, self._start = first == "cut", self._script.fired()
        self._script.write(self._faults, self._turn, self._start)
        if first == "kill":
            kill(self.envs)
        elif first == "vanish":
            self.proxy.target = self._workers[self.proxy.target == self._workers[0]]
            self.proxy.cut()

    @property
    def fired(self):
        """How many of the schedule's faults in the envs have come about."""
        return self._script.fired() - self._start

    @property
    def spent(self):
        return self.fired == len(self._faults) and not self._cuts

    def actions(self, moves):
        """Begin a turn, and return its actions for a Walk's."""
        self._turn += 1
        self._script.write(self._faults, self._turn, self._start)
        return np.asarray(moves) + 3 * self._turn

    def step(self, moves=(1,) * SIZE, rows=None):
        if not self._cuts:
            return self.envs.step(self.actions(moves), env_ids=rows)
        self.envs.step_async(self.actions(moves), env_ids=rows)
        self.proxy.cut()
        self._cuts = False
        return self.envs.step_wait()

    def step_until_spent(self):
        for _ in range(_MOST_CALLS):
            if self.spent:
                return
            assert not self.step()[3].any()
        raise AssertionError(f"{self._faults} did not come about")


def kill(envs):
    """Kill the runner of the only batch, unless a fault has done so."""
    (row,) = envs.stats()
    with contextlib.suppress(ProcessLookupError):
        os.kill(row["pid"], signal.SIGKILL)
    wait_until(lambda: ended(row["pid"]), "the runner to end")


def running(world):
    """Take the envs two steps into their episodes."""
    world.envs.reset(seed=0)
    world.step()
    world.step()
    return world


class Twin:
    """What one env of the batch should do, as a SyncVectorEnv of its own.

    Attributes:
        lost: Its seed is unknown, so only its count of steps can be checked.
        given_up: It has begun no episode since it was flagged, so that a recovery has none to replay.
        flags: What its next result may have as `worker_failure`.
    """

    def __init__(self, mode, gain):
        autoreset = AutoresetMode.DISABLED if mode == "freeze" else AutoresetMode[mode.upper()]
        self._env, self._mode = SyncVectorEnv([Walk], autoreset_mode=autoreset), mode
        self._env.set_attr("gain", gain)
        self.done, self.lost, self.given_up, self.flags = False, True, False, {False}

    @property
    def walk(self):
        return self._env.envs[0]

    def _check_flag(self, flagged):
        assert flagged in self.flags, "a needless flag" if flagged else "a loss with no flag"
        self.flags, self.lost = {False}, self.lost or flagged

    def check_reset(self, obs, flagged, seed, options):
        self._check_flag(flagged)
        self.lost &= seed is None
        assert obs[0] == 0
        assert self.lost or (obs == self._env.reset(seed=seed, options=options)[0][0]).all()
        self.obs, self.done, self.given_up = obs, False, False

    def check_step(self, move, obs, reward, terminated, truncated, flagged):
        self._check_flag(flagged)
        assert truncated == (flagged and not self.done)  # A Walk is truncated only by a loss.
        frozen = self.done and self._mode == "freeze"
        if frozen:
            assert ((obs == self.obs).all(), reward, terminated) == (True, 0, False)
        elif truncated:
            assert (reward, terminated) == (0, False)
            assert obs[0] == 0 if self._mode == "same_step" else (obs == self.obs).all()
        elif self.lost:
            starts = self.done or (terminated and self._mode == "same_step")
            assert obs[0] == (0 if starts else self.obs[0] + 1), "an episode ended with no flag"
        else:
            expected = [each[0].tolist() for each in self._env.step(np.array([move]))[:3]]
            assert [obs.tolist(), reward, terminated] == expected
        self.obs, self.done = obs, frozen or ((terminated or truncated) and self._mode != "same_step")
        self.given_up = self.done and (flagged or self.given_up)


def every_schedule(on_failure, *, direct):
    """Return a schedule for each place in which a batch can be lost under that setting."""
    schedules = [["step"], ["stepped"], ["reset"], ["kill"], ["step", "build"]]
    schedules += [["step", "set"]] if direct else [["cut"], ["vanish", "set"]]
    if on_failure != "restart":
        schedules += [["stepped", "step"], ["step", "replay"] if direct else ["vanish", "replay"]]
    if on_failure == "restore":
        schedules += [["call"], ["set"], ["snapshot"], ["checkpoint"], ["load"], ["step", "load"]]
    return schedules


def wandering(workers, folder, mode, on_failure, *, direct, **options):
    options |= {"autoreset_mode": mode, "on_failure": on_failure, "max_restarts": 999}
    if on_failure == "restore":
        options["max_journal_mb"] = 0.1  # So that it often takes snapshots.
    return World(workers, folder, direct=direct, **options)


def wander(world, seed, schedules):
    """Make random calls and check each result, until every schedule has come about in full."""
    wanderer = _Wanderer(world, random.Random(seed))
    for schedule in wanderer.rng.sample(schedules, len(schedules)):
        print("the schedule", schedule)
        wanderer.undergo(schedule)
        for _ in range(wanderer.rng.randint(1, 4)):
            wanderer.move([])
    for twin, gain in zip(wanderer.twins, world.envs.get_attr("gain"), strict=True):
        assert gain == twin.walk.gain


class _Wanderer:
    def __init__(self, world, rng):
        self.world, self.envs, self.rng = world, world.envs, rng
        self.mode, self.on_failure = world.options["autoreset_mode"], world.options["on_failure"]
        self.envs.set_attr("gain", [2.0, 2.0], env_ids=[1, 2])
        self.twins = [Twin(self.mode, 2.0 if row in (1, 2) else 1.0) for row in ROWS]
        for twin, obs, seed in zip(self.twins, self.envs.reset(seed=0)[0], ROWS, strict=True):
            twin.check_reset(obs, False, seed, None)

    def undergo(self, schedule):
        world, restarts = self.world, self.world.count("restarts")
        world.arm(schedule)
        for _ in range(_MOST_CALLS):
            self.move(schedule)
            if world.spent:
                break
            if world.fired or schedule[0] == "vanish":  # The recovery had nothing to replay, say.
                world.arm(schedule)
        assert world.spent, f"{schedule} did not come about"
        world.arm([])
        self.move([])  # A death in a checkpoint shows only in the next call.
        assert world.count("restarts") > restarts or schedule == ["cut"]

    def move(self, schedule):
        rng, twins = self.rng, self.twins
        settled = all(twin.flags == {False} for twin in twins)
        if self.on_failure == "restore" and settled and rng.random() < 0.5:
            self.meddle(clones="checkpoint" not in schedule)
        rows = rng.choice([ROWS, rng.sample(ROWS, rng.randint(1, SIZE))])
        op = rng.choices(["step", "step_many", "reset"], [6, 2, 1.5])[0]
        if self.mode == "disabled":
            op = "reset" if any(twins[row].done for row in rows) else "step"
        restarts, fired = self.world.count("restarts"), self.world.fired
        check = self.reset(rows) if op == "reset" else self.step(rows, many=op == "step_many")
        recovered = self.world.count("restarts") > restarts
        twice = schedule in _LOSSY and fired < 2 == self.world.fired
        for twin in twins:
            if twice and self.on_failure == "restore" and "replay" in schedule:
                twin.flags = {False, True}  # It may blame the snapshot, and load that once more.
            elif twice or (recovered and self.on_failure == "restart"):
                twin.flags = {True}
            elif recovered and twin.given_up and self.on_failure == "replay":
                twin.flags = twin.flags | {True}
        check()

    def reset(self, rows):
        """Make the call, and return a function that checks its results."""
        rng = self.rng
        seeds = [rng.choice([None, rng.getrandbits(70)]) for _ in rows]
        options = [rng.choice([None, {"start": rng.random()}]) for _ in rows]
        given, mask = options, [True] * len(rows)
        if rng.random() < 0.5:  # A mask goes only with options that all envs share.
            mask = [at == 0 or rng.random() < 0.6 for at in range(len(rows))]
            given, options = {**(options[0] or {}), "reset_mask": np.array(mask)}, options[:1] * len(rows)
        obs, infos = self.envs.reset(seed=seeds, options=given, env_ids=rows)

        def check():
            for at, (row, flagged) in enumerate(zip(rows, _flags(infos, rows), strict=True)):
                if mask[at]:
                    self.twins[row].check_reset(obs[at], flagged, seeds[at], options[at])
                else:
                    assert (obs[at] == self.twins[row].obs).all() and not flagged

        return check

    def step(self, rows, *, many):
        """As `reset`."""
        turns = [self.rng.choices(range(3), k=len(rows)) for _ in range(3 if many else 1)]
        ids = None if rows is ROWS else rows
        if many:
            results = zip(*self.envs.step_many(self.world.actions(turns), env_ids=ids), strict=True)
        else:
            results = [self.world.step(turns[0], ids)]

        def check():
            for moves, (*columns, infos) in zip(turns, results, strict=True):
                for row, *outcome in zip(rows, moves, *columns, _flags(infos, rows), strict=True):
                    self.twins[row].check_step(*outcome)

        return check

    def meddle(self, *, clones):
        """Do one of the things that only "restore" survives."""
        rng, twins = self.rng, self.twins
        rows, value = rng.sample(ROWS, rng.randint(1, SIZE)), rng.random()
        what = rng.choice(["push", "gain", "clone"][: 2 + clones])
        if what == "push":
            self.envs.call("push", value, env_ids=rows)
            for row in rows:
                twins[row].walk.push(value)
        elif what == "gain":
            self.envs.set_attr("gain", [value] * len(rows), env_ids=rows)
            for row in rows:
                twins[row].walk.gain = value
        else:
            obs, _ = self.envs.clone(source := rng.choice(ROWS), rows)
            assert (obs == twins[source].obs).all()
            for row in rows:
                twins[row] = deepcopy(twins[source])


def _flags(infos, rows):
    return [bool(each) for each in infos.get("worker_failure", [False] * len(rows))]


def mend_by_resets(world, schedules):
    """Under "raise", check that each schedule gives errors that name the batch, and a reset mends it."""
    reference, ones = SyncVectorEnv([Walk] * SIZE), np.ones(SIZE, np.int64)
    reference.set_attr("gain", 2.0)
    world.envs.set_attr("gain", 2.0)

    def play():
        np.testing.assert_equal(world.envs.reset(seed=0)[0], reference.reset(seed=0)[0])
        for _ in range(3):
            np.testing.assert_equal(world.step(2 * ones)[:4], reference.step(2 * ones)[:4])

    for schedule in schedules:
        world.arm(schedule)
        errors = []
        for _ in range(len(schedule) + 1):
            try:
                play()
            except (zmqvec.WorkerLostError, zmqvec.WorkerTimeoutError) as error:
                errors.append(error.env_ids)
        assert world.spent and {*errors} <= {tuple(ROWS)} and len(errors) <= len(schedule), schedule
        assert errors or not schedule[0].startswith("step"), schedule  # A reset may mend its own failure.
        play()
