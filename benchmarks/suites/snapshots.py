"""What automatic snapshots and clones cost, and whether recovery slows down as an episode grows."""

import contextlib
import itertools
import logging
import os
import re
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

import zmqvec
from benchmarks import ours
from benchmarks.hosts import cpu_seconds, hosted
from benchmarks.report import Report
from benchmarks.workloads import CHEETAH, OWN, PONG, Workload, draw_actions

INTERVALS = 4
MARGIN_STEPS = 2  # On each side of a snapshot, since the CPU clock of a running process lags.
CLONES = 15
KILLS = 10
EARLY, LATE = 10_000, 100_000
STEPS_BETWEEN_KILLS = 317  # So that they fall at different distances from a snapshot.


def _cpu_clock() -> Callable[[], float]:
    """Return a clock of the CPU time of this process and of all that it has started by now."""
    pids = [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]
    return lambda: sum(map(cpu_seconds, pids))


def _snapshot_marks() -> int:
    """Return how many snapshots of single envs have begun."""
    return os.path.getsize(os.environ["SNAPSHOT_MARKS"])


def _snapshot_shares(envs: Any, actions: np.ndarray, intervals: int) -> list[float]:
    """Return for each interval the percentage of its CPU time that its snapshot added to the steps nearby."""
    clock, rows = _cpu_clock(), itertools.cycle(actions)
    times, near, ends, latest = [clock()], set[int](), list[int](), _snapshot_marks()
    # The first interval follows a snapshot that had imports to make, so it is too long to count.
    while len(ends) <= intervals:
        envs.step(next(rows))
        times.append(clock())
        step, marks = len(times) - 2, _snapshot_marks()
        if marks != latest:
            near.update(range(step - MARGIN_STEPS, step + MARGIN_STEPS + 1))
            latest = marks
        elif step - 1 in near and step not in near:
            ends.append(step)
    ours.require_no_restarts(envs)
    costs, shares = np.diff(times), []
    for first, stop in itertools.pairwise(ends):
        own, plain = costs[first:stop], [costs[step] for step in range(first, stop) if step not in near]
        shares.append(100 * (1 - statistics.mean(plain) / own.mean()))
    return shares


def _clone_costs(envs: Any, actions: np.ndarray, targets: range, seed: int | None, count: int) -> list[float]:
    """Return the milliseconds of CPU time for each env that was made a copy."""
    clock, costs = _cpu_clock(), []
    for _ in range(count):
        for row in actions[:5]:
            envs.step(row)
        time.sleep(0.02)  # Until the runners have stopped spinning.
        before = clock()
        envs.clone(0, targets, seed=seed)
        time.sleep(0.02)
        costs.append(1e3 * (clock() - before) / len(targets))
    return costs


@contextlib.contextmanager
def _measurer(path: str, workload: Workload) -> Iterator[Callable[..., list[float]]]:
    with ours.open_envs(path, workload, on_failure="restore") as envs:
        actions = draw_actions(envs.single_action_space, envs.num_envs)
        yield lambda measure, *arguments: measure(envs, actions, *arguments)


@contextlib.contextmanager
def _marked_measurer(path: str, workload: Workload) -> Iterator[Callable[..., list[float]]]:
    with tempfile.NamedTemporaryFile() as marks:
        os.environ.update(MARKED_ENV=workload.env, SNAPSHOT_MARKS=marks.name)
        with _measurer(path, workload._replace(env=OWN + "marked")) as measurer:
            yield measurer


@contextlib.contextmanager
def _killer() -> Iterator[Callable[[int, int], tuple[list[float], float]]]:
    def step_to(last: int) -> None:
        nonlocal steps
        while steps < last:
            _, _, terminations, truncations, _ = envs.step(actions[steps % len(actions)])
            if terminations[0] or truncations[0]:
                raise RuntimeError(f"the episode ended at step {steps}")
            steps += 1

    def kill_near(step: int, kills: int) -> tuple[list[float], float]:
        """Return the milliseconds from each kill to the end of the next step, and then the client's MiB."""
        times = []
        for kill in range(kills):
            step_to(step + (kill - kills // 2) * STEPS_BETWEEN_KILLS)
            (before,), start = envs.stats(), time.perf_counter()
            os.kill(before["pid"], signal.SIGKILL)
            step_to(steps + 2)  # The runner may have lived to finish the first.
            times.append(1e3 * (time.perf_counter() - start))
            if envs.stats()[0]["restarts"] != before["restarts"] + 1:
                raise RuntimeError(f"expected one restart after a kill, got {envs.stats()[0]}")
        rollup = Path("/proc/self/smaps_rollup").read_text()
        return times, sum(map(int, re.findall(r"Anonymous: +(\d+)", rollup))) / 1024

    logging.getLogger("zmqvec").addHandler(logging.NullHandler())  # Each kill is logged as a warning.
    endless, steps = partial(gym.make, CHEETAH.env, max_episode_steps=-1), 0
    with zmqvec.make_vec([endless], on_failure="restore", max_restarts=10_000) as envs:
        actions = draw_actions(envs.single_action_space, 1)
        envs.reset(seed=0)
        yield kill_near


def _costs(report: Report, workload: Workload, path: str) -> None:
    name = f"{workload}, {path}"
    with hosted([partial(_marked_measurer, path, workload)]) as (host,):
        shares = host(_snapshot_shares, len(report.rounds(INTERVALS)))
        report.add(f"{name}: automatic snapshots", shares, "% of CPU time", ("<", 3), statistics.mean)
    with hosted([partial(_measurer, path, workload)]) as (host,):
        for what, targets, seed in (
            ("into all others, each", range(1, workload.num_envs), None),
            ("into all others with seeds, each", range(1, workload.num_envs), 0),
            ("into one", range(1, 2), None),
        ):
            costs = host(_clone_costs, targets, seed, len(report.rounds(CLONES)))
            report.add(f"{name}: a clone {what}", costs, "ms of CPU", ("<", 5))


def _recovery(report: Report) -> None:
    kills = len(report.rounds(KILLS))
    with hosted([_killer]) as (host,):
        (early, before), (late, after) = host(EARLY, kills), host(LATE, kills)
    for step, times in ((EARLY, early), (LATE, late)):
        report.add(f"Recovery near step {step:,}, mean", times, "ms", summary=statistics.mean)
    report.add("Recovery, late / early", [statistics.mean(late) / statistics.mean(early)], target=("<=", 2))
    report.add(f"The client's memory near step {EARLY:,}", [before], "MiB")
    report.add(f"Its growth by step {LATE:,}", [after - before], "MiB", ("<", 2))


def run(report: Report) -> None:
    workloads = report.workloads([PONG, CHEETAH])
    for workload, path in itertools.product(workloads, report.contenders(["direct", "tcp"])):
        _costs(report, workload, path)
    if CHEETAH in workloads and report.contenders(["direct"]):
        _recovery(report)
    report.notes += [
        'All is under "restore". CPU time is that of the client, the worker and the runners.',
        "A snapshot's share is what the steps around it took beyond the other steps of its interval.",
        f"Recovery is that of one {CHEETAH.name} with no time limit, from SIGKILL to two steps later.",
    ]
