"""Capturing envs here, and restoring them in a fresh interpreter with another hash seed and history."""

import os
import pickle
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import cloudpickle
from gymnasium.utils.env_checker import data_equivalence

from zmqvec.envs.shortcuts import add_shortcuts
from zmqvec.envs.snapshots.state import before_building, capture, prepare, watch

ROOT = Path(__file__).parents[2]


def build(make):
    before_building()
    env = make()
    watch(env, {})
    return env


def actions_for(env, count, seed=0):
    space = deepcopy(env.action_space)
    space.seed(seed)
    return [space.sample() for _ in range(count)]


def play(env, actions):
    """Return all that the env gives, less wall-clock times."""
    results = []
    for action in actions:
        results.append(result := deepcopy(env.step(action)))
        result[4].get("episode", {}).pop("t", None)
        if result[2] or result[3]:
            results.append(deepcopy(env.reset()))
    return results


def started(make, seed=1, steps=23):
    env = build(make)
    env.reset(seed=seed)
    play(env, actions_for(env, steps, seed))
    add_shortcuts(env)
    return env


def copy_into(target, source):
    prepare(target, capture(source, {}, {}), {}).apply()
    return target


def first_difference(ours, theirs):
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next(
        (f"at {at}: {a} and {b}" for at, (a, b) in pairs if not data_equivalence(a, b, exact=True)), None
    )


def differences_in_fresh_interpreter(makers, steps=60):
    """Return for each name None, or how an env that was restored went on differently.

    Two states of each env are restored, one into an env that was never reset and one after other episodes.
    """
    jobs, found = {}, {}
    for name, make in makers.items():
        try:
            env, legs = started(make), []
            for leg in range(2):
                actions = actions_for(env, steps, leg)
                legs.append((capture(env, {}, {}), actions, play(env, actions)))
            env.close()
            jobs[name] = cloudpickle.dumps((make, legs))
        except Exception as error:  # One case must not hide the others.
            found[name] = repr(error)
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    child = subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps(jobs),
        capture_output=True,
        cwd=ROOT,
        env={**os.environ, "PYTHONHASHSEED": seed},
        timeout=300,
    )
    assert child.returncode == 0, child.stderr.decode()
    return found | pickle.loads(child.stdout)


def _difference(make, legs):
    env = build(make)
    for captured, actions, expected in legs:
        prepare(env, captured, {}).apply()
        if difference := first_difference(expected, play(env, actions)):
            return difference
        env.reset()
        play(env, actions_for(env, 17, 99))
        add_shortcuts(env)
    env.close()
    return None


if __name__ == "__main__":
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Engines print.
    found = {}
    for name, job in reversed(pickle.load(sys.stdin.buffer).items()):
        try:
            found[name] = _difference(*pickle.loads(job))
        except Exception as error:
            found[name] = repr(error)
    out.write(pickle.dumps(found))
    out.flush()
