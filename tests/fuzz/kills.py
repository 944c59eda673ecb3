"""Real processes that are killed while they write: runners in their answers, and a client in its requests.

As a program it is those clients. It takes a worker's address, and how many lines each client survives.
"""

import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
from collections import Counter, deque
from pathlib import Path

import gymnasium as gym
import numpy as np

import zmqvec
from tests.fuzz.deaths import BY_SOCKET, DEATHS, POST_LINES, POSTING, Fused, die_at_line
from tests.support.faulty_envs import ended
from tests.support.operating import Raw
from tests.support.reference import assert_same
from tests.support.workers import ROOT, Worker, wait_until


def plan(seed, count):
    """Return `count` kills, each a kind and a moment from 0 to 1. Each kind's are spread over all moments."""
    rng, kinds = random.Random(seed), [*itertools.islice(itertools.cycle([*DEATHS, "outbox"]), count)]
    kills = [
        (kind, (n + rng.random()) / total) for kind, total in Counter(kinds).items() for n in range(total)
    ]
    return rng.sample(kills, count)


def _actions(values):
    return np.repeat(np.array(values)[:, None], *Fused.action_space.shape, axis=1)


def kill_runners(address, kills, seed, *, direct, on_failure):
    """Check each result against SyncVectorEnv's, while runners die. Returns how many were replaced."""

    rng, mode = random.Random(seed), gym.vector.AutoresetMode.SAME_STEP  # So that each step calls `step`.
    reference = gym.vector.SyncVectorEnv([Fused] * 4, autoreset_mode=mode)
    held, seeds = deque(maxlen=6), itertools.count(seed, 4)  # Older results are let go, so blocks are reused.

    def compare(got, expected):
        held.append((got, expected))
        for each in held:
            assert_same(*each)

    def reset():
        compare(envs.reset(seed=(own := next(seeds))), reference.reset(seed=own))

    def step(*values):
        actions = _actions(values or rng.choices((0, 1), k=4))
        try:
            got = envs.step(actions)
        except zmqvec.WorkerLostError:
            assert on_failure == "raise"
            reset()
        else:
            compare(got, reference.step(actions))

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = {"direct": direct, "on_failure": on_failure, "max_restarts": len(kills) + 1, "share": True}
        options["env_kwargs"] = [{"fuse": str(folder / str(env))} for env in range(4)]
        options["autoreset_mode"] = mode
        envs = stack.enter_context(zmqvec.connect(address, 4, processes=2, **options))
        assert {row["path"] for row in envs.stats()} == {"direct" if direct else "tcp"}
        reset()
        pids = {row["pid"] for row in envs.stats()}
        for kind, when in kills:
            step()
            env = rng.choice((1, 3)) if kind == "rows" else rng.randrange(4)
            victim = envs.stats()[env // 2]["pid"]
            (folder / str(env)).symlink_to(f"{kind} {when}")
            step(*[2 if kind in BY_SOCKET else 1] * 4)
            for _ in range(1000):  # It may have died after its answer, or not yet.
                if envs.stats()[env // 2]["pid"] != victim:
                    break
                step()
            assert ended(victim), (kind, when)
            pids |= {row["pid"] for row in envs.stats()}
        step()
    return len(pids) - 2


def kill_clients(worker, lines):
    """Check that a worker and its other client come to no harm from direct clients that die in mid-post."""

    def status():
        return raw.ask("status")["status"]

    def harm():
        return [*map(status().__getitem__, ("runner_crashes", "runner_kills", "env_errors"))]

    reference = gym.vector.SyncVectorEnv([Fused])
    with Raw(worker) as raw, zmqvec.connect(worker.address, 1, share=True) as bystander:
        assert_same(bystander.reset(seed=1), reference.reset(seed=1))
        before = harm()
        command = [sys.executable, "-m", "tests.fuzz.kills", worker.address, *map(str, lines)]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60 + len(lines))
        assert done.stdout.split() == [str(-signal.SIGKILL)] * len(lines), done.stderr
        wait_until(lambda: len(status()["batches"]) == 1, "the dead clients' batches to end")
        assert harm() == before
        assert_same(bystander.step(_actions([1])), reference.step(_actions([1])))
    assert "Traceback" not in worker.log


def _doomed_client(address, survived):
    envs = zmqvec.connect(address, 2, processes=2, share=True)
    assert {row["path"] for row in envs.stats()} == {"direct"}
    envs.reset(seed=0)
    die_at_line(POSTING, survived)
    for step in range(3):
        envs.step(_actions([step % 2] * 2))


def start_worker():

    return Worker("tests.fuzz.deaths:Fused", "--allow-kwarg", "fuse", "--cores", 2)


def long_round(count, seed):
    """Kill about `count` processes, and return how many."""
    rng, total = random.Random(seed), 0
    with start_worker() as worker:
        for direct, on_failure in itertools.product((True, False), ("replay", "raise")):
            own = rng.randrange(1 << 30)
            total += kill_runners(
                worker.address, plan(own, count // 5 + 1), own, direct=direct, on_failure=on_failure
            )
        kill_clients(worker, lines := [n % POST_LINES for n in range(seed, seed + count // 5 + 1)])
    return total + len(lines)


if __name__ == "__main__":
    for each in sys.argv[2:]:
        if not (pid := os.fork()):  # Much faster than a new interpreter.
            _doomed_client(sys.argv[1], int(each))
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
