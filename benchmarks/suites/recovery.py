"""How soon a killed runner is noticed and replaced, and what being ready to replay costs."""

import logging
import os
import signal
import time
from functools import partial
from typing import Any

from benchmarks import ours
from benchmarks.report import Report
from benchmarks.workloads import CARTPOLE, CHEETAH, draw_actions
from zmqvec import WorkerLostError


def _kill_runner(envs: Any, actions: Any) -> float:
    """Kill the first batch's runner in mid-episode, and return when."""
    for row in actions[:50]:
        envs.step(row)
    pid = envs.stats()[0]["pid"]
    start = time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    return start


def _time_to_notice(envs: Any, actions: Any) -> float:
    start = _kill_runner(envs, actions)
    try:
        for row in actions:
            envs.step(row)
    except WorkerLostError:
        elapsed = time.perf_counter() - start
        envs.reset(seed=0)
        return elapsed * 1e3
    raise RuntimeError("the client never noticed that its runner was killed")


def _time_to_step_again(envs: Any, actions: Any) -> float:
    restarts = envs.stats()[0]["restarts"]
    start = _kill_runner(envs, actions)
    for row in actions[:3]:  # After a restart: the truncation, the reset, and a true step.
        envs.step(row)
    elapsed = time.perf_counter() - start
    if envs.stats()[0]["restarts"] != restarts + 1:
        raise RuntimeError(f"expected one restart after a kill, got {envs.stats()[0]}")
    return elapsed * 1e3


def run(report: Report) -> None:
    logging.getLogger("zmqvec").addHandler(logging.NullHandler())  # Each kill is logged as a warning.
    for path in report.contenders(["direct", "tcp"]):
        for on_failure, measure, what, most in (
            ("raise", _time_to_notice, "the error", 100),
            ("restart", _time_to_step_again, "stepping again", 1000),
            ("replay", _time_to_step_again, "stepping again", 1000),
        ):
            kills = report.rounds()
            with ours.open_envs(path, CARTPOLE, on_failure=on_failure, max_restarts=len(kills) + 1) as envs:
                actions = draw_actions(envs.single_action_space, envs.num_envs)
                times = [measure(envs, actions) for _ in kills]
            report.add(f'{path}, "{on_failure}": SIGKILL to {what}, worst', times, "ms", ("<=", most), max)

    openers = {}
    for path in ("direct", "tcp"):
        openers[path] = partial(ours.contender, path, CHEETAH)
        openers[f"{path}-replay"] = partial(openers[path], on_failure="replay")
    rates = report.race(CHEETAH, openers)
    for path in ("direct", "tcp"):
        name = f'{path}, {CHEETAH} with no faults: step time with "replay" / without'
        report.ratio(name, rates, path, f"{path}-replay", ("<", 1.1))
    report.notes.append(f"The killed runner hosts one batch of {CARTPOLE}.")
