"""Break real workers and connections at random, and compare every step with SyncVectorEnv's.

    python -m tests.chaos [--faults 1000] [--seed S]

Half of the faults run under "replay", and half under "restore", on stacks that only snapshots can recover.
Some of the latter have `rebalance=True`, and there workers also leave, join and die in the middle of moves.
Every result must be equal, bit for bit. An eighth as many faults again run under "restart", where each lost
env must be flagged, also between episodes, and every other must be equal. The exit status is 1 if not.

Unless autoreset is disabled, the calls are a mix of `step`, `rollout` and loops of `rollouts`, with a policy
that is recurrent in two rounds of three. SyncVectorEnv is fed a rollout's actions. The samples
must equal those of an undisturbed twin in this process, which gets the same calls.

A second runner death or timeout in one step truncates by design. So an env gets a fault only once it is over
the last, and its timeout follows how fast this machine starts a worker. Most faults are spent waiting,
so several arenas, each with two workers of its own, run side by side. The seed fixes the faults, their order
and the actions, but not the very instant at which a fault lands.
"""

import argparse
import contextlib
import itertools
import logging
import math
import os
import queue
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

import zmqvec
from tests.support import training_stacks
from tests.support.faulty_envs import minigrid
from tests.support.policies import assert_same, at, clipped, model_for
from tests.support.proxy import Proxy
from tests.support.shortages import little_memory, no_descriptors
from tests.support.workers import Worker
from zmqvec.transport import keys

ENVS = {
    "CartPole-v1": partial(gym.make, "CartPole-v1"),
    "tests.support.faulty_envs:minigrid": minigrid,
    "Hopper-v5": partial(gym.make, "Hopper-v5"),
}
STACKS = {
    f"{make.__module__}:{make.__name__}": make
    for make in (training_stacks.endless, training_stacks.cheetah, training_stacks.pong)
}
# Each with its share of --faults, its options for `connect`, and its envs.
SETTINGS = {
    "replay": (0.5, {"on_failure": "replay"}, ENVS),
    "restore": (0.35, {"on_failure": "restore"}, STACKS),
    "rebalance": (0.15, {"on_failure": "restore", "rebalance": True}, STACKS),
    "restart": (0.125, {"on_failure": "restart"}, ENVS),
}
# The methods of Faults, each with how often it comes up.
PROCESS_FAULTS = {
    "kill_runner": 7,
    "stop_runner": 1,
    "kill_worker": 1,
    "restart_worker": 1,
    "drain_worker": 1,
    "starve_of_descriptors": 1,
    "starve_of_memory": 1,
    "hide_keys": 1,
}
# A direct link would not notice these.
TCP_FAULTS = {
    "pause_worker": 3,
    "stop_worker": 1,
    "cut": 6,
    "lose_request": 3,
    "lose_reply": 3,
    "outage": 1,
    "outlast_lease": 1,
}
# The methods of PoolChanges, for "rebalance". The first takes the place of `drain_worker`.
POOL_CHANGES = {"leave_and_join": 6, "kill_while_leaving": 9, "kill_while_joining": 9}
NUM_ENVS = 6
FAULTS_PER_ROUND = 20
MOST_ROLLOUT_STEPS = 16
HANG_SECONDS = 120
LEASE = 2.0


class Round(NamedTuple):
    """One vector env, from `connect` to `close`."""

    env: str
    setting: str
    direct: bool
    mode: AutoresetMode
    seed: int
    faults: list[str]

    def __str__(self):
        path = "direct" if self.direct else "tcp"
        return f"{self.env.rpartition(':')[2]}, {self.setting}, {path}, {self.mode.value}, seed {self.seed}"


def deal(weights, rng):
    """Yield every kind once, and then kinds at random."""
    yield from rng.sample(list(weights), len(weights))
    while True:
        yield from rng.choices(list(weights), list(weights.values()))


def plan(faults, seed):
    rng, rounds = random.Random(seed), []
    for setting, (share, _, envs) in SETTINGS.items():
        count, weights = math.ceil(share * faults), dict(PROCESS_FAULTS)
        if setting == "rebalance":
            del weights["drain_worker"]
            weights |= POOL_CHANGES
        decks = {True: deal(weights, rng), False: deal(weights | TCP_FAULTS, rng)}
        # Of every four rounds one is direct, so that twelve cover each env on each path.
        number = max(-(-count // FAULTS_PER_ROUND), min(count // 2, 4), 1)
        for index, env in zip(range(number), itertools.cycle(envs)):
            direct, size = index % 4 == 3, len(range(index, count, number))
            kinds = list(itertools.islice(decks[direct], size))
            rounds.append(
                Round(env, setting, direct, rng.choice(list(AutoresetMode)), rng.getrandbits(31), kinds)
            )
    return rounds


class Host:
    """A worker behind a proxy, whose address stays the same when the worker is started again."""

    def __init__(self, key_folder):
        self.keys = Path(key_folder)
        flags = ["--cores", 2, "--allow-snapshots", "--allow-attr", "promote"]
        flags += ["--allow-policies", "--max-policy-seconds", HANG_SECONDS]  # The arenas share the cores.
        self._arguments = [*ENVS, *STACKS, "--keys", key_folder, "--lease", LEASE, *flags]
        self.worker = self._serve()
        self.proxy = Proxy(self.worker.address, round_trip=0.001)

    def _serve(self):
        started = time.monotonic()
        worker = Worker(*self._arguments)
        self.start_seconds = time.monotonic() - started
        return worker

    def end(self, *, gently):
        self.proxy.refuse()  # The worker's port may now go to anyone.
        if not gently:
            self.worker.kill()
        elif status := self.worker.stop():
            raise AssertionError(f"after SIGTERM the worker ended with status {status}:\n{self.worker.log}")

    def leave(self):
        """Shut down, but take connections until the end, as a client that moves its envs needs."""
        status = self.worker.stop()
        self.proxy.refuse()
        return status

    def start(self):
        self.worker = self._serve()
        self.proxy.target = self.worker.address
        self.proxy.accept()

    def start_elsewhere(self):
        """Start a worker at a new address, which the client has no reason to avoid."""
        self.worker, old = self._serve(), self.proxy
        self.proxy = Proxy(self.worker.address, round_trip=0.001)
        old.close()

    def __str__(self):
        last_lines = "".join(self.worker.log.splitlines(keepends=True)[-15:])
        status = self.worker.process.poll()
        return f"The worker behind {self.proxy.address}, with exit status {status}, wrote:\n{last_lines}"

    def close(self):
        self.proxy.close()
        self.worker.stop()


class Faults:
    """Each method does its harm, yields the batches that it costs, and then repairs the host."""

    def __init__(self, hosts, stats, rng):
        self._batch = rng.randrange(len(stats))
        target = stats[self._batch]
        self._runner = target["pid"]
        self._host = next(host for host in hosts if host.proxy.address == target["worker"])
        self._hosted = [batch for batch, row in enumerate(stats) if row["worker"] == target["worker"]]

    def kill_runner(self):
        os.kill(self._runner, signal.SIGKILL)
        yield [self._batch]

    def stop_runner(self):
        os.kill(self._runner, signal.SIGSTOP)
        yield [self._batch]

    def kill_worker(self):
        self._host.end(gently=False)
        yield self._hosted
        self._host.start()

    def restart_worker(self):
        self._host.end(gently=False)
        self._host.start()
        yield self._hosted

    def drain_worker(self):
        self._host.end(gently=True)
        yield self._hosted
        self._host.start()

    def starve_of_descriptors(self):
        with no_descriptors(self._host.worker.pid):
            os.kill(self._runner, signal.SIGKILL)
            time.sleep(0.6)  # Long enough for it to look for its keys, and to miss a renewal.
        yield [self._batch]

    def starve_of_memory(self):
        with little_memory(self._host.worker.pid, 16):
            os.kill(self._runner, signal.SIGKILL)
            yield [self._batch]

    def hide_keys(self):
        folder, away = self._host.keys / "authorized", self._host.keys / "away"
        folder.rename(away)
        time.sleep(1)
        # Neither worker opens a batch meanwhile, so a step that needs one would wait for good.
        repair = threading.Timer(2, away.rename, [folder])
        repair.start()
        self._host.proxy.cut()  # So the client must show its key again.
        yield []
        repair.join()

    def outlast_lease(self):
        self._host.worker.process.send_signal(signal.SIGSTOP)
        time.sleep(1.1 * LEASE)
        self._host.worker.process.send_signal(signal.SIGCONT)
        yield []

    def pause_worker(self):
        self._host.worker.process.send_signal(signal.SIGSTOP)
        time.sleep(0.05)
        self._host.proxy.cut()  # So the worker wakes up to a request whose sender is gone, and to its copy.
        time.sleep(0.15)
        self._host.worker.process.send_signal(signal.SIGCONT)
        yield []

    def stop_worker(self):
        self._host.worker.process.send_signal(signal.SIGSTOP)
        yield self._hosted
        self._host.worker.process.send_signal(signal.SIGCONT)

    def cut(self):
        self._host.proxy.cut()
        yield []

    def lose_request(self):
        self._host.proxy.silence(replies=False)
        yield []

    def lose_reply(self):
        self._host.proxy.silence(requests=False)
        yield []

    def outage(self):
        self._host.proxy.refuse()
        self._host.proxy.cut()
        yield self._hosted
        self._host.proxy.accept()


class PoolChanges:
    """Each method takes a worker out of the pool and adds another, while the envs step.

    Args:
        step_until: Steps until a condition holds, and tells whether it did within so many seconds.
    """

    def __init__(self, hosts, envs, rng, step_until, totals, timeout):
        self._hosts, self._envs, self._step_until, self._totals = hosts, envs, step_until, totals
        address = rng.choice(envs.stats())["worker"]
        self._host = next(host for host in hosts if host.proxy.address == address)
        self._patience = 3 * timeout  # On a busy machine, the client may see no gain in a move.
        self._by_hand, self._whole_worker = rng.random() < 0.7, rng.random() < 0.6
        self._side, self._phase = rng.choice(["old", "new"]), rng.choice(["opening", "loading", "switching"])

    def leave_and_join(self):
        assert self._leave() == 0, f"after SIGTERM the worker failed:\n{self._host.worker.log}"
        self._host.start_elsewhere()
        self._join()

    def kill_while_leaving(self):
        with self._ambush(spared=self._host):
            self._leave()
        self._host.start_elsewhere()
        self._join()

    def kill_while_joining(self):
        self._host.end(gently=False)
        assert self._step_until(lambda: not self._is_used(), HANG_SECONDS), "the fault was never noticed"
        self._host.start_elsewhere()
        with self._ambush() as sprung:
            self._join(sprung.is_set)

    def _is_used(self):
        return any(row["worker"] == self._host.proxy.address for row in self._envs.stats())

    def _leave(self):
        with ThreadPoolExecutor(1) as thread:
            leaving = thread.submit(self._host.leave)
            left = self._step_until(lambda: leaving.done() and not self._is_used(), HANG_SECONDS)
        assert left, "the envs stayed on a worker that has left"
        return leaving.result()

    def _join(self, enough=lambda: False):
        if self._by_hand:
            self._envs.rebalance()
        self._step_until(lambda: self._is_used() or enough(), self._patience)
        self._totals["joins"] += self._is_used()

    def _victim(self):
        """Return the worker and the runner of a batch in a move, once that is in the chosen phase.

        No public name tells of a move under way.
        """
        for transfer in self._envs._client.workers.rebalancer.mover.transfers[:]:
            opened = all(batch.pid for batch in transfer.new)
            phases = {"opening": True, "loading": opened, "switching": transfer.old[0].paused}
            if phases[self._phase]:
                batch = getattr(transfer, self._side)[0]
                return next(host for host in self._hosts if host.proxy.address == batch.address), batch.pid
        return None

    @contextlib.contextmanager
    def _ambush(self, spared=None):
        """Kill a worker or a runner in the next move. The `spared` host is not started again."""
        sprung, over = threading.Event(), threading.Event()

        def lie_in_wait():
            while not (victim := self._victim()):
                if over.wait(0.0005):
                    return
            host, runner = victim
            self._totals[f"kills while {self._phase}"] += 1
            if runner and not self._whole_worker:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(runner, signal.SIGKILL)
            else:
                host.end(gently=False)
                if host is not spared:
                    host.start()
            sprung.set()

        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(lie_in_wait)
            try:
                yield sprung
            finally:
                over.set()
        waiting.result()


class Collector:
    """Takes rollouts from a vector env, with a policy whose weights change inside each loop."""

    def __init__(self, envs, seed):
        self.envs = envs
        self._models = [model_for(envs, seed + each, recurrent=seed % 3 > 0) for each in range(2)]
        self._policy = zmqvec.Policy(self._models[0])

    def take(self, steps, count, meanwhile=lambda: None):
        """`meanwhile` is called in a loop, while its second rollout is under way."""
        if count == 1:
            return [self.envs.rollout(self._policy, steps)]
        taken = []
        for rollout in self.envs.rollouts(self._policy, steps, count):
            if not taken:
                meanwhile()
                self._policy.update(self._models[(self._policy.version + 1) % 2])
            taken.append(rollout)
        return taken


class Trial:
    """Steps a vector env and its reference together. Raises AssertionError at the first difference.

    Args:
        twin: An undisturbed vector env, or None for a round without rollouts.
    """

    def __init__(self, round_, envs, reference, twin, timeout):
        self._round, self._envs, self._reference, self._timeout = round_, envs, reference, timeout
        self._rng = random.Random(round_.seed)
        self._calls = random.Random(round_.seed + 1)  # How many calls there are depends on timing.
        self._twin, self._collectors = twin, [Collector(each, round_.seed) for each in (envs, twin) if twin]
        self._lost = np.zeros(NUM_ENVS, bool)  # These have new seeds, which the reference cannot know.
        self._done = np.zeros(NUM_ENVS, bool)
        self._victims, self._restarts_before = [], self._restarts()
        self.totals = Counter()
        reference.action_space.seed(round_.seed)
        self._reset(np.ones(NUM_ENVS, bool), round_.seed)

    def suffer(self, kind, hosts):
        for _ in range(self._rng.randrange(1, 12)):
            self._step()
        if self._round.env.endswith("endless"):  # It has a curriculum.
            for each in filter(None, (self._envs, self._reference, self._twin)):
                each.call("promote", [1])
        if kind in POOL_CHANGES:
            changes = PoolChanges(hosts, self._envs, self._rng, self._step_until, self.totals, self._timeout)
            getattr(changes, kind)()
            self._step()  # The next fault comes only once this one is over.
            self._step()
        else:
            self._suffer_fault(kind, hosts)
        self.totals[kind] += 1

    def _step_until(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while not (holds := condition()) and time.monotonic() < deadline:
            self._step()
            time.sleep(0.01)  # The other arenas need the cores.
        return holds

    def _suffer_fault(self, kind, hosts):
        stats = fault = None

        def strike():
            nonlocal stats, fault
            time.sleep(self._rng.random() * 0.002)
            self._restarts_before, stats = self._restarts(), self._envs.stats()
            fault = getattr(Faults(hosts, stats, self._rng), kind)()
            self._victims = next(fault)

        moment = self._rng.choice(["between calls", "in a step", *["in a loop"] * bool(self._twin)])
        if moment == "in a loop":
            self._roll(3, strike)
            self.totals["faults in loops"] += 1
        elif moment == "in a step":
            self._envs.step_async(actions := self._reference.action_space.sample())
            strike()
            self._check_plain_step(actions, self._envs.step_wait(HANG_SECONDS))
        else:
            strike()
            self._step()

        def noticed():
            if self._round.setting != "rebalance":
                return set(self._victims) <= set(self._restarted())
            runners = {row["pid"] for row in self._envs.stats()}  # Moves give batches other numbers.
            return not any(stats[batch]["pid"] in runners for batch in self._victims)

        assert self._step_until(noticed, HANG_SECONDS), "the fault was never noticed"
        self._step()  # A batch that recovered while it was idle flags its episodes only now.
        self._step()
        next(fault, None)
        if self._round.setting == "restart":
            assert self._restarted() == self._victims, f"batches {self._restarted()} were restarted"
            assert (self._lost == self._envs_of(self._victims)).all(), "a lost env was not flagged"
        self._victims = []
        if self._lost.any():  # A seeded reset brings them back in step with the reference.
            mask, self._lost = self._lost, np.zeros(NUM_ENVS, bool)
            self._reset(mask, self._rng.getrandbits(31))

    def _restarts(self):
        return np.array([row["restarts"] for row in self._envs.stats()])

    def _restarted(self):
        return np.flatnonzero(self._restarts() > self._restarts_before).tolist()

    def _envs_of(self, batches):
        stats = self._envs.stats()
        return np.isin(range(NUM_ENVS), [env for batch in batches for env in stats[batch]["env_ids"]])

    def _rows(self, obs):
        return list(iterate(self._envs.observation_space, obs))

    def _reset(self, mask, seed=None):
        self._envs.reset_async(seed, {"reset_mask": mask})
        got = self._envs.reset_wait(HANG_SECONDS)
        self._note_flags(got[1])
        self._compare(got, self._reference.reset(seed=seed, options={"reset_mask": mask}))
        if self._twin:
            self._twin.reset(seed=seed, options={"reset_mask": mask})
        self._done &= ~mask

    def _step(self):
        """Take a step, or now and then a rollout or a loop of them."""
        if self._twin and self._calls.random() < 0.2:
            self._roll(self._calls.choice([1, 1, 2, 3]))
            return
        actions, started = self._reference.action_space.sample(), time.monotonic()
        got = self._envs.step(actions)
        assert time.monotonic() - started < HANG_SECONDS, "a step hung"
        self._check_plain_step(actions, got)

    def _roll(self, count, *meanwhile):
        (ours, twins), steps = self._collectors, self._calls.randint(1, MOST_ROLLOUT_STEPS)
        started, taken = time.monotonic(), ours.take(steps, count, *meanwhile)
        assert time.monotonic() - started < HANG_SECONDS, "a rollout hung"
        for got, expected in zip(taken, twins.take(steps, count), strict=True):
            for t in range(steps):
                actions = clipped(self._reference.single_action_space, at(got.actions, t))
                flags = got.terminations[t], got.truncations[t]
                self._check_step(actions, (at(got.obs, t + 1), got.rewards[t], *flags, got.infos[t]))
            self._compare_samples(got, expected)
        self.totals["rollouts"] += count

    def _compare_samples(self, got, expected):
        if not self._lost.any():
            assert_same(got, expected)
            return
        kept = np.s_[:, ~self._lost]
        for name in ("obs", "actions", "outputs", "valid"):
            assert same(*(at(getattr(each, name), kept) for each in (got, expected))), f"`{name}` differs"

    def _check_plain_step(self, actions, got):
        if self._twin:
            self._twin.step(actions)
        self._check_step(actions, got)

    def _check_step(self, actions, got):
        mode = self._round.mode
        obs, rewards, terminations, truncations, infos = got
        expected = self._reference.step(actions)
        for env in self._note_flags(infos):
            if self._done[env]:  # Its step was a reset.
                assert (rewards[env], terminations[env], truncations[env]) == (0, False, False)
                continue
            assert (rewards[env], terminations[env], truncations[env]) == (0, False, True)
            last = infos["final_obs"][env] if mode == AutoresetMode.SAME_STEP else self._rows(obs)[env]
            assert same(last, self._last_obs[env]), f"env {env} did not end on its last observation"
        self._compare(got, expected)
        self.totals["steps"] += NUM_ENVS
        if mode != AutoresetMode.SAME_STEP:
            self._done = terminations | truncations
        if mode == AutoresetMode.DISABLED and (mask := self._done | expected[2] | expected[3]).any():
            self._reset(mask)

    def _note_flags(self, infos):
        """Return the envs that a result flags. No other env is excused from equalling the reference."""
        flagged = np.flatnonzero(infos.get("worker_failure", []))
        for env in flagged:
            assert self._round.setting == "restart", f"env {env} was flagged instead of rebuilt"
            assert self._envs_of(self._victims)[env], f"env {env} was flagged, but no fault touched it"
            self._lost[env] = True
            self.totals["flagged"] += 1
        return flagged

    def _compare(self, got, expected):
        self._last_obs = self._rows(got[0])
        if not self._lost.any():
            assert same(got, expected), f"got\n{got}\nbut SyncVectorEnv gives\n{expected}"
            return
        ours, theirs = (list(zip(self._rows(each[0]), *each[1:-1], strict=True)) for each in (got, expected))
        for env in np.flatnonzero(~self._lost):
            assert same(ours[env], theirs[env]), f"env {env} got\n{ours[env]}\nbut should get\n{theirs[env]}"


def same(first, second):
    return data_equivalence(first, second, exact=True)


def play(round_, hosts, timeout):
    """Return the round's counts."""
    _, options, makers = SETTINGS[round_.setting]
    options = options | {"direct": round_.direct, "autoreset_mode": round_.mode, "keys": hosts[0].keys}
    options |= {"timeout": timeout, "connect_timeout": 60, "max_restarts": 1000}
    if round_.setting != "rebalance":  # There it would forbid a worker to take in the other's envs.
        options["processes"] = 1
    if makers is STACKS:
        # A fault may fall into a snapshot, which has `open_timeout`, and Pong is slow to reset.
        options |= {"open_timeout": min(5 * timeout, HANG_SECONDS / 2), "reset_timeout": 2 * timeout}
        if round_.seed % 2 or round_.env.endswith("endless"):  # Many snapshots.
            options["max_journal_mb"] = 0.02
    pool = SimpleNamespace(addresses=lambda: [host.proxy.address for host in hosts], keys=hosts[0].keys)
    workers = pool if round_.setting == "rebalance" else pool.addresses()
    reference = SyncVectorEnv([makers[round_.env]] * NUM_ENVS, autoreset_mode=round_.mode)
    twin = contextlib.nullcontext()
    if round_.mode != AutoresetMode.DISABLED:
        twin = zmqvec.make_vec(makers[round_.env], NUM_ENVS, processes=0, autoreset_mode=round_.mode)
    with (
        contextlib.closing(reference),
        twin as twin,
        zmqvec.connect(workers, NUM_ENVS, env=round_.env, **options) as envs,
    ):
        trial = Trial(round_, envs, reference, twin, timeout)
        for number, kind in enumerate(round_.faults):
            try:
                trial.suffer(kind, hosts)
            except Exception as error:
                raise AssertionError(f"at fault {number}, {kind}, with {envs.stats()}") from error
        for row in envs.stats():
            trial.totals.update(recoveries=row["restarts"], replayed=row["replayed"], moves=row["moves"])
            assert round_.setting == "restart" or not row["truncated"], f"an episode was truncated: {row}"
        return trial.totals


def arena(rounds):
    """Play rounds until none is left or one fails. Return each with its counts, or None for the failure."""
    results = []
    with contextlib.ExitStack() as stack, contextlib.suppress(queue.Empty):
        keys.generate(folder := stack.enter_context(tempfile.TemporaryDirectory()))
        hosts = [stack.enter_context(contextlib.closing(Host(folder))) for _ in range(2)]
        while True:
            round_, timeout = rounds.get_nowait(), max(3.0, sum(host.start_seconds for host in hosts))
            try:
                results.append((round_, play(round_, hosts, timeout)))
            except Exception:
                print(f"FAILED  {round_}", traceback.format_exc(), *hosts, sep="\n", flush=True)
                return [*results, (round_, None)]
            print(f"ok      {round_}: {len(round_.faults)} faults, timeout {timeout:.1f} s", flush=True)
    return results


def run(planned, arenas):
    """Play these rounds. Return the counts under each setting, and how many failed or were never played."""
    rounds = queue.SimpleQueue()
    for round_ in planned:
        rounds.put(round_)
    for make in (ENVS | STACKS).values():
        make().close()  # Imports them before there are threads.
    # A worker that declined the policy would leave its own rollouts untested.
    warnings.filterwarnings("error", "the policy runs in this process")
    totals, passed = {round_.setting: Counter() for round_ in planned}, 0
    with ThreadPoolExecutor(arenas) as pool:
        try:
            for round_, counts in itertools.chain.from_iterable(pool.map(arena, [rounds] * arenas)):
                totals[round_.setting].update(counts)
                passed += counts is not None
        finally:  # After Ctrl-C, no further round starts.
            with contextlib.suppress(queue.Empty):
                while True:
                    rounds.get_nowait()
    return totals, len(planned) - passed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=1000, help="how many must change no bit")
    parser.add_argument("--only", choices=SETTINGS, help="play only this setting's share of them")
    parser.add_argument("--seed", type=int, default=random.getrandbits(31))
    parser.add_argument("--arenas", type=int, default=6, help="how many pairs of workers run side by side")
    parser.add_argument("--verbose", action="store_true", help="show the client's log of each recovery")
    arguments = parser.parse_args()
    if min(arguments.faults, arguments.arenas) < 1:
        parser.error("--faults and --arenas must be at least 1")
    logging.getLogger("zmqvec").setLevel(logging.WARNING if arguments.verbose else logging.ERROR)
    print(f"--faults {arguments.faults} --seed {arguments.seed}", flush=True)
    started = time.monotonic()
    planned = [
        each for each in plan(arguments.faults, arguments.seed) if arguments.only in (None, each.setting)
    ]
    totals, failed = run(planned, arguments.arenas)
    for setting, counts in totals.items():
        kinds = {kind: counts[kind] for kind in PROCESS_FAULTS | TCP_FAULTS | POOL_CHANGES if counts[kind]}
        print(
            f"\n{setting}: {sum(kinds.values())} faults in {counts['steps']} env steps; "
            f"{counts['recoveries']} recoveries, {counts['replayed']} episodes replayed, "
            f"{counts['flagged']} flagged as lost; {counts['rollouts']} rollouts, with "
            f"{counts['faults in loops']} faults inside their loops"
        )
        print("  " + ", ".join(f"{kind} {count}" for kind, count in kinds.items()))
        if moving := sorted(name for name in +counts if name.startswith(("moves", "joins", "kills while"))):
            print("  " + ", ".join(f"{name} {counts[name]}" for name in moving))
    verdict = f"{failed} rounds failed or were not played" if failed else "No difference from SyncVectorEnv"
    print(f"\n{verdict}, in {time.monotonic() - started:.0f} s.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
