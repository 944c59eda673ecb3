"""What a step costs the client and the worker in CPU time as one worker's runners grow in number.

The envs wait instead of computing, so a machine with few cores can hold as many runners as one with many.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial

import psutil

from benchmarks import ours, released
from benchmarks.hosts import cpu_seconds
from benchmarks.report import Report
from benchmarks.workloads import OWN, Workload

RUNNERS = (2, 16, 64)
ENVS_PER_RUNNER = 2
MODES = {"plain": "raise", "replay": "replay"}  # Each with its `on_failure`.
# For the most runners: the largest share of the release's CPU time, by path and process.
SHARES_OF_RELEASE = {("direct", "client"): 1.3, ("tcp", "client"): 1.0, ("tcp", "worker"): 1.0}


@contextlib.contextmanager
def _contender(path: str, runners: int, on_failure: str) -> Iterator[Callable[[float], dict[str, float]]]:
    def measure(seconds: float) -> dict[str, float]:
        """Step for that long, and return each process's CPU time per step, in microseconds."""
        before, start = {name: cpu_seconds(pid) for name, pid in pids.items()}, time.perf_counter()
        steps = loop(seconds) / envs.num_envs * (time.perf_counter() - start)
        used = {name: 1e6 * (cpu_seconds(pid) - before[name]) / steps for name, pid in pids.items()}
        ours.require_no_restarts(envs)
        return used

    workload = Workload("Napping", OWN + "Napping", runners * ENVS_PER_RUNNER)
    with ours.open_envs(path, workload, processes=runners, on_failure=on_failure) as envs:
        if len(envs.stats()) != runners:
            raise RuntimeError(f"expected {runners} batches, got {len(envs.stats())}")
        client = psutil.Process()
        pids = {"client": client.pid}
        if path == "tcp":
            (pids["worker"],) = (child.pid for child in client.children() if "serve" in child.cmdline())
        loop = ours.step(envs)
        yield measure


def _race(report: Report, row: str, runners: int, on_failure: str) -> None:
    openers = {path: partial(_contender, path, runners, on_failure) for path in ("direct", "tcp")}
    turns = report.take_turns(row, released.with_twins(openers))
    for (path, process), most in SHARES_OF_RELEASE.items():
        what = f"{row}: {path} {process}"
        samples = {
            version: [used[process] for used in turns[name]]
            for version, name in (("today", path), ("release", released.name_of(path)))
            if name in turns
        }
        for version, microseconds in samples.items():
            report.add(f"{what}, {version}", microseconds, "µs")
        target = ("<=", most) if runners == max(RUNNERS) else None
        report.ratio(f"{what}, today / release", samples, "today", "release", target)


def run(report: Report) -> None:
    for runners in RUNNERS:
        for mode, on_failure in MODES.items():
            if report.wants(row := f"{runners} runners, {mode}"):
                _race(report, row, runners, on_failure)
    report.notes.append(
        f"Each runner has {ENVS_PER_RUNNER} envs that sleep for 0.5 ms in a step. A figure is CPU time per "
        "`step`, in all threads of one process, in user and kernel mode. The worker's leaves out its runners."
    )
