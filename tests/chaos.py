"""Break real workers and connections at random, and compare every step with SyncVectorEnv's.

    python -m tests.chaos [--faults 1000] [--seed S]

Under "replay" every result must be equal, bit for bit. A quarter as many faults again run under "restart",
where each lost episode must be flagged and every other env must be equal. The exit status is 1 if not.

A second runner death or timeout in one step truncates by design. So an env gets a fault only once it is over
the last, and its timeout follows how fast this machine starts a worker. Most faults are spent waiting,
so several arenas, each with two workers of its own, run side by side. The seed fixes the faults, their order
and the actions, but not the very instant at which a fault lands.
"""

import argparse
import contextlib
import itertools
import logging
import os
import queue
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

import zmqvec
from tests.support.faulty_envs import minigrid
from tests.support.proxy import Proxy
from tests.support.shortages import little_memory, no_descriptors
from tests.support.workers import Worker
from zmqvec.transport import keys

ENVS = {
    "CartPole-v1": partial(gym.make, "CartPole-v1"),
    "tests.support.faulty_envs:minigrid": minigrid,
    "Hopper-v5": partial(gym.make, "Hopper-v5"),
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
NUM_ENVS = 6
FAULTS_PER_ROUND = 20
HANG_SECONDS = 120
LEASE = 2.0


class Round(NamedTuple):
    """One vector env, from `connect` to `close`."""

    env: str
    on_failure: str
    direct: bool
    mode: AutoresetMode
    seed: int
    faults: list[str]

    def __str__(self):
        path = "direct" if self.direct else "tcp"
        return (
            f"{self.env.rpartition(':')[2]}, {self.on_failure}, {path}, {self.mode.value}, seed {self.seed}"
        )


def deal(weights, rng):
    """Yield every kind once, and then kinds at random."""
    yield from rng.sample(list(weights), len(weights))
    while True:
        yield from rng.choices(list(weights), list(weights.values()))


def plan(faults, seed):
    rng, rounds = random.Random(seed), []
    for on_failure, count in (("replay", faults), ("restart", -(-faults // 4))):
        decks = {True: deal(PROCESS_FAULTS, rng), False: deal(PROCESS_FAULTS | TCP_FAULTS, rng)}
        # Of every four rounds one is direct, so that twelve cover each env on each path.
        number = max(-(-count // FAULTS_PER_ROUND), min(count // 2, 4), 1)
        for index, env in zip(range(number), itertools.cycle(ENVS)):
            direct, size = index % 4 == 3, len(range(index, count, number))
            kinds = list(itertools.islice(decks[direct], size))
            rounds.append(
                Round(env, on_failure, direct, rng.choice(list(AutoresetMode)), rng.getrandbits(31), kinds)
            )
    return rounds


class Host:
    """A worker behind a proxy, whose address stays the same when the worker is started again."""

    def __init__(self, key_folder):
        self.keys = Path(key_folder)
        self._serve = partial(Worker, *ENVS, "--keys", key_folder, "--lease", LEASE)
        self.worker = self._serve()
        self.proxy = Proxy(self.worker.address, round_trip=0.001)

    def end(self, *, gently):
        self.proxy.refuse()  # The worker's port may now go to anyone.
        if not gently:
            self.worker.kill()
        elif status := self.worker.stop():
            raise AssertionError(f"after SIGTERM the worker ended with status {status}:\n{self.worker.log}")

    def start(self):
        self.worker = self._serve()
        self.proxy.target = self.worker.address
        self.proxy.accept()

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
        self._host.proxy.cut()  # So the client must show its key again.
        yield []
        away.rename(folder)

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


class Rollout:
    """Steps a vector env and its reference together. Raises AssertionError at the first difference."""

    def __init__(self, round_, envs, reference):
        self._round, self._envs, self._reference = round_, envs, reference
        self._rng = random.Random(round_.seed)
        self._lost = np.zeros(NUM_ENVS, bool)  # These have new seeds, which the reference cannot know.
        self._done = np.zeros(NUM_ENVS, bool)
        self._victims, self._restarts_before = [], self._restarts()
        self.totals = Counter()
        reference.action_space.seed(round_.seed)
        self._reset(np.ones(NUM_ENVS, bool), round_.seed)

    def suffer(self, kind, hosts):
        for _ in range(self._rng.randrange(1, 12)):
            self._step()
        self._restarts_before = self._restarts()
        fault = getattr(Faults(hosts, self._envs.stats(), self._rng), kind)()
        mid_step = self._rng.random() < 0.5
        if mid_step:
            self._envs.step_async(actions := self._reference.action_space.sample())
            time.sleep(self._rng.random() * 0.002)
        self._victims = next(fault)
        if mid_step:
            self._check_step(actions, self._envs.step_wait(HANG_SECONDS))
        else:
            self._step()
        deadline = time.monotonic() + HANG_SECONDS
        while not set(self._victims) <= set(self._restarted()):
            assert time.monotonic() < deadline, "the fault was never noticed"
            self._step()
        self._step()  # A batch that recovered while it was idle flags its episodes only now.
        self._step()
        next(fault, None)
        if self._round.on_failure == "restart":
            assert self._restarted() == self._victims, f"batches {self._restarted()} were restarted"
            assert (self._lost == self._envs_of(self._victims)).all(), "a lost episode was not flagged"
        self._victims = []
        if self._lost.any():  # A seeded reset brings them back in step with the reference.
            mask, self._lost = self._lost, np.zeros(NUM_ENVS, bool)
            self._reset(mask, self._rng.getrandbits(31))
        self.totals[kind] += 1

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
        self._excuse_finished()
        self._compare(got, self._reference.reset(seed=seed, options={"reset_mask": mask}))
        self._done &= ~mask

    def _step(self):
        actions, started = self._reference.action_space.sample(), time.monotonic()
        got = self._envs.step(actions)
        assert time.monotonic() - started < HANG_SECONDS, "a step hung"
        self._check_step(actions, got)

    def _check_step(self, actions, got):
        mode = self._round.mode
        obs, rewards, terminations, truncations, infos = got
        expected = self._reference.step(actions)
        self._excuse_finished()
        for env in np.flatnonzero(infos.get("worker_failure", [])):
            assert self._round.on_failure == "restart", f"env {env} was truncated instead of replayed"
            assert self._envs_of(self._victims)[env], f"env {env} was flagged, but no fault touched it"
            assert (rewards[env], terminations[env], truncations[env]) == (0, False, True)
            last = infos["final_obs"][env] if mode == AutoresetMode.SAME_STEP else self._rows(obs)[env]
            assert same(last, self._last_obs[env]), f"env {env} did not end on its last observation"
            self._lost[env] = True
            self.totals["flagged"] += 1
        self._compare(got, expected)
        self.totals["steps"] += NUM_ENVS
        if mode != AutoresetMode.SAME_STEP:
            self._done = terminations | truncations
        if mode == AutoresetMode.DISABLED and (mask := self._done | expected[2] | expected[3]).any():
            self._reset(mask)

    def _excuse_finished(self):
        """An env between two episodes has none to flag, and only gets a new seed."""
        if self._round.on_failure == "restart":
            self._lost |= self._done & self._envs_of(set(self._victims) & set(self._restarted()))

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
    options = {"on_failure": round_.on_failure, "direct": round_.direct, "autoreset_mode": round_.mode}
    options |= {"timeout": timeout, "connect_timeout": 60, "max_restarts": 1000, "keys": hosts[0].keys}
    addresses = [host.proxy.address for host in hosts]
    reference = SyncVectorEnv([ENVS[round_.env]] * NUM_ENVS, autoreset_mode=round_.mode)
    with (
        contextlib.closing(reference),
        zmqvec.connect(addresses, NUM_ENVS, env=round_.env, processes=1, **options) as envs,
    ):
        rollout = Rollout(round_, envs, reference)
        for number, kind in enumerate(round_.faults):
            try:
                rollout.suffer(kind, hosts)
            except Exception as error:
                raise AssertionError(f"at fault {number}, {kind}, with {envs.stats()}") from error
        for row in envs.stats():
            rollout.totals.update(recoveries=row["restarts"], replayed=row["replayed"])
        return rollout.totals


def arena(rounds):
    """Play rounds until none is left or one fails. Return each with its counts, or None for the failure."""
    results = []
    with contextlib.ExitStack() as stack, contextlib.suppress(queue.Empty):
        started = time.monotonic()
        keys.generate(folder := stack.enter_context(tempfile.TemporaryDirectory()))
        hosts = [stack.enter_context(contextlib.closing(Host(folder))) for _ in range(2)]
        timeout = max(3.0, time.monotonic() - started)
        while True:
            round_ = rounds.get_nowait()
            try:
                results.append((round_, play(round_, hosts, timeout)))
            except Exception:
                print(f"FAILED  {round_}", traceback.format_exc(), *hosts, sep="\n", flush=True)
                return [*results, (round_, None)]
            print(f"ok      {round_}: {len(round_.faults)} faults, timeout {timeout:.1f} s", flush=True)
    return results


def run(faults, seed, arenas):
    """Return the counts under each `on_failure`, and how many rounds failed or were never played."""
    planned, rounds = plan(faults, seed), queue.SimpleQueue()
    for round_ in planned:
        rounds.put(round_)
    for make in ENVS.values():
        make().close()  # Imports them before there are threads.
    totals, passed = {"replay": Counter(), "restart": Counter()}, 0
    with ThreadPoolExecutor(arenas) as pool:
        try:
            for round_, counts in itertools.chain.from_iterable(pool.map(arena, [rounds] * arenas)):
                totals[round_.on_failure].update(counts)
                passed += counts is not None
        finally:  # After Ctrl-C, no further round starts.
            with contextlib.suppress(queue.Empty):
                while True:
                    rounds.get_nowait()
    return totals, len(planned) - passed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=1000, help='how many under "replay"')
    parser.add_argument("--seed", type=int, default=random.getrandbits(31))
    parser.add_argument("--arenas", type=int, default=6, help="how many pairs of workers run side by side")
    parser.add_argument("--verbose", action="store_true", help="show the client's log of each recovery")
    arguments = parser.parse_args()
    if min(arguments.faults, arguments.arenas) < 1:
        parser.error("--faults and --arenas must be at least 1")
    logging.getLogger("zmqvec").setLevel(logging.WARNING if arguments.verbose else logging.ERROR)
    print(f"--faults {arguments.faults} --seed {arguments.seed}", flush=True)
    started = time.monotonic()
    totals, failed = run(arguments.faults, arguments.seed, arguments.arenas)
    for on_failure, counts in totals.items():
        kinds = {kind: counts[kind] for kind in PROCESS_FAULTS | TCP_FAULTS}
        print(
            f"\n{on_failure}: {sum(kinds.values())} faults in {counts['steps']} env steps; "
            f"{counts['recoveries']} recoveries, {counts['replayed']} episodes replayed, "
            f"{counts['flagged']} flagged as lost"
        )
        print("  " + ", ".join(f"{kind} {count}" for kind, count in kinds.items()))
    verdict = f"{failed} rounds failed or were not played" if failed else "No difference from SyncVectorEnv"
    print(f"\n{verdict}, in {time.monotonic() - started:.0f} s.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
