"""A pool that changes in mid-run: workers come, go, slow down and restart, and a simulator leaks.

The envs wait while they hold one of their worker's stated cores, so two real cores can stand for many, and
more runners than cores gain nothing. Every result is compared with SyncVectorEnv's afterwards.
"""

import contextlib
import itertools
import logging
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psutil
from gymnasium.vector import SyncVectorEnv

import zmqvec
from benchmarks.report import Report
from benchmarks.workloads import draw_actions
from tests.support.pool_envs import Busy, Leaky, machines, shares, total

ENV_SECONDS = 0.02
NUM_ENVS = 24
DEADLINE = 15.0  # After a change in the pool. The rate is that of the last WINDOW before it.
WINDOW = 3.0
QUIET_SECONDS = 300.0
RECYCLINGS = 50


class Run:
    """A seeded rollout, which keeps the time of each step and a checksum of all results."""

    def __init__(self, envs: Any) -> None:
        self.envs = envs
        self._actions = itertools.cycle(draw_actions(envs.single_action_space, envs.num_envs))
        self.checksum = zlib.crc32(envs.reset(seed=0)[0].tobytes())
        self.times: list[float] = []

    def step(self) -> None:
        for array in self.envs.step(next(self._actions))[:4]:
            self.checksum = zlib.crc32(array.tobytes(), self.checksum)
        self.times.append(time.monotonic())

    def until(self, done: Callable[[], object], seconds: float = 120) -> None:
        deadline = time.monotonic() + seconds
        while not done():
            if time.monotonic() > deadline:
                raise RuntimeError(f"waited {seconds} s in vain; the batches are {self.envs.stats()}")
            self.step()

    def during(self, *chores: Callable[[], object]) -> None:
        """Go on stepping while the chores run at once."""
        with ThreadPoolExecutor() as threads:
            running = [threads.submit(chore) for chore in chores]
            self.until(lambda: all(each.done() for each in running))
        for each in running:
            each.result()

    def rate(self, seconds: float) -> float:
        """Step for `seconds`, and return the env steps per second of their last WINDOW."""
        end = time.monotonic() + seconds
        self.until(lambda: time.monotonic() >= end, 2 * seconds)
        first = max(sum(each <= end - WINDOW for each in self.times) - 1, 0)
        return (len(self.times) - 1 - first) * self.envs.num_envs / (self.times[-1] - self.times[first])

    def settle(self, report: Report, name: str) -> float:
        """Step until the DEADLINE, report how the moves went, and return the rate."""
        start, first, moved_at = time.monotonic(), max(len(self.times) - 1, 0), 0.0
        moves = total(self.envs, "moves")
        while time.monotonic() < start + DEADLINE - WINDOW:
            self.step()
            if moves != (moves := total(self.envs, "moves")):
                moved_at = time.monotonic() - start
        report.add(f"{name}: the last move ends after", [moved_at], "s")
        report.add(f"{name}: longest step", [1e3 * self.longest(first)], "ms")
        return self.rate(WINDOW)

    def longest(self, first: int) -> float:
        return max(after - before for before, after in itertools.pairwise(self.times[first:]))

    def check(self, report: Report, name: str, make: Callable[[], Any] = Busy) -> None:
        reference = Run(SyncVectorEnv([make] * self.envs.num_envs))
        for _ in self.times:
            reference.step()
        if reference.checksum != self.checksum:
            raise RuntimeError(f"{name}: the results differ from SyncVectorEnv's")
        report.add(f"{name}: recoveries", [total(self.envs, "restarts")], target=("<=", 0))
        report.notes.append(f"{name}: all {len(self.times)} steps equal SyncVectorEnv's.")


@contextlib.contextmanager
def _pool(count: int) -> Iterator[list[Any]]:
    with tempfile.TemporaryDirectory() as folder, machines(folder, count) as workers:
        yield workers


@contextlib.contextmanager
def _run(workers: list[Any], direct: bool, **options: Any) -> Iterator[Run]:
    addresses = [worker.address for worker in workers]
    options = {"rebalance": True, "on_failure": "restore", "env_kwargs": {"seconds": ENV_SECONDS}} | options
    with zmqvec.connect(addresses, num_envs=NUM_ENVS, direct=direct, **options) as envs:
        yield Run(envs)


def grow(report: Report, name: str, direct: bool) -> None:
    with _pool(4) as workers:
        for worker in workers[2:]:
            worker.stop()
        with _run(workers, direct, min_workers=2) as run:
            two = run.rate(WINDOW + 1)
            run.during(*(worker.start for worker in workers[2:]))
            four = run.settle(report, f"{name}, from 2 workers to 4")
            first = len(run.times) - 1
            run.during(*(worker.stop for worker in workers[2:]))
            report.add(f"{name}, while 2 drain: longest step", [1e3 * run.longest(first)], "ms")
            again = run.rate(DEADLINE)
            report.add(f"{name}: 2 workers", [two], "steps/s")
            report.add(f"{name}: 4 workers / 2", [four / two], target=(">=", 1.7))
            report.add(f"{name}: 2 again / 2", [again / two], target=(">=", 0.9))
            report.add(f"{name}: batches at the end", [len(run.envs.stats())], target=("<=", 4))
            run.check(report, name)


def slow(report: Report, name: str, direct: bool) -> None:
    quicker = {"seconds": ENV_SECONDS / 2}
    with _pool(3) as workers:
        with _run(workers[:2], direct, rebalance=False, env_kwargs=quicker) as run:
            alone = run.rate(WINDOW + 1)
        with _run(workers, direct, env_kwargs=quicker) as run:
            run.rate(WINDOW)
            workers[2].slow_down(20)
            rate = run.settle(report, name)
            report.add(
                f"{name}: one of 3 is 20 times slower / the 2 alone", [rate / alone], target=(">=", 0.8)
            )
            run.check(report, name)


def uneven(report: Report, name: str, direct: bool) -> None:
    slower = {"seconds": 2 * ENV_SECONDS}  # Each step takes several rounds of the rebalancer.
    with _pool(2) as workers:
        workers[1].slow_down(10)
        with _run(workers, direct, rebalance=False, env_kwargs=slower) as run:
            still = run.rate(2 * WINDOW)
        with _run(workers, direct, env_kwargs=slower) as run:
            rate = run.settle(report, name)
            report.add(
                f"{name}: one of 2 is 10 times slower from the start / no moves",
                [rate / still],
                target=(">=", 4),
            )
            run.check(report, name)


def rolling(report: Report, name: str, direct: bool) -> None:
    with _pool(3) as workers, _run(workers, direct) as run:
        before, first = run.rate(WINDOW + 1), len(run.times) - 1
        for worker in workers:
            run.during(worker.stop)
            run.during(worker.start)
        report.add(f"{name}, while 3 restart: longest step", [1e3 * run.longest(first)], "ms")
        after = run.settle(report, name)
        least = min(shares(run.envs, workers))
        report.add(f"{name}: smallest share of {NUM_ENVS} envs", [least], target=(">=", NUM_ENVS / 3))
        report.add(f"{name}: after / before", [after / before], target=(">=", 0.9))
        run.check(report, name)


def even(report: Report, name: str, direct: bool) -> None:
    seconds = report.seconds(QUIET_SECONDS)

    def cpu_share(run: Run, seconds: float) -> float:
        start, cpu = time.monotonic(), time.process_time()
        run.rate(seconds)
        return 100 * (time.process_time() - cpu) / (time.monotonic() - start)

    with _pool(3) as workers:
        with _run(workers, direct, rebalance=False) as run:
            plain = cpu_share(run, seconds / 5)
        with _run(workers, direct) as run:
            share = cpu_share(run, seconds)
            report.add(f"{name}: moves in {seconds:.0f} s", [total(run.envs, "moves")], target=("<=", 0))
            report.add(f"{name}: the client's CPU without rebalance", [plain], "% of a core")
            report.add(f"{name}: what rebalance adds", [share - plain], "% of a core")
            report.add(f"{name}: the same, of the client's CPU", [100 * (1 - plain / share)], "%", ("<", 2))
            run.check(report, name)


def busy(report: Report, name: str, direct: bool) -> None:
    """Rebalancing costs by the second and not by the step, so its share depends on how fast the envs are."""

    def cpu_per_step(run: Run) -> float:
        first, cpu, end = len(run.times), time.process_time(), time.monotonic() + 1
        run.until(lambda: time.monotonic() >= end)
        return (time.process_time() - cpu) / (len(run.times) - first)

    quick = {"env_kwargs": {"seconds": 0}}
    with (
        _pool(3) as workers,
        _run(workers, direct, rebalance=False, **quick) as plain,
        _run(workers, direct, **quick) as watchful,
    ):
        shares = []
        for number in report.rounds(20):
            costs = {run: cpu_per_step(run) for run in ((plain, watchful), (watchful, plain))[number % 2]}
            shares.append(100 * (1 - costs[plain] / costs[watchful]))
        report.add(f"{name}: what rebalance adds, of the client's CPU", shares, "%", ("<", 2))
        report.add(f"{name}: moves", [total(watchful.envs, "moves")], target=("<=", 0))


def leak(report: Report, name: str, direct: bool) -> None:
    with tempfile.TemporaryDirectory() as folder, machines(folder, 1, envs=["Leaky"]) as (worker,):
        options = {"env_kwargs": {"megabytes": 1, "length": 20}, "recycle_mb": 100, "max_restarts": 0}
        with zmqvec.connect(
            worker.address, num_envs=4, direct=direct, on_failure="restore", **options
        ) as envs:
            run, runners, most = Run(envs), set(), 0

            def recycled() -> bool:
                nonlocal most
                time.sleep(0.002)  # A learner's time. The runners each leak about 40 MiB in a second.
                for row in envs.stats():
                    runners.add(row["pid"])
                    with contextlib.suppress(psutil.NoSuchProcess):
                        most = max(most, psutil.Process(row["pid"]).memory_info().rss)
                return len(runners) - len(envs.stats()) >= RECYCLINGS

            run.until(recycled, 300)
            report.add(f"{name}: recyclings", [len(runners) - len(envs.stats())], target=(">=", RECYCLINGS))
            report.add(f"{name}: largest runner, with recycle_mb=100", [most / 2**20], "MiB")
            report.add(f"{name}: longest step", [1e3 * run.longest(0)], "ms")
            run.check(report, name, partial(Leaky, length=20))


def run(report: Report) -> None:
    logging.getLogger("zmqvec").addHandler(logging.NullHandler())
    for path in report.contenders(["tcp", "direct"]):
        for scenario in (grow, slow, uneven, rolling, leak, busy, even):
            name = f"{scenario.__name__} {path}"
            if report.wants(name) and (path == "tcp" or report.settings.only or report.settings.contenders):
                scenario(report, name, path == "direct")
    report.notes.append(
        f"{NUM_ENVS} envs wait {1e3 * ENV_SECONDS:.0f} ms in a step, half that in `slow`, twice that in "
        "`uneven` and 0 in `busy`. Each worker has 2 cores. For the direct path, add --contenders direct."
    )
