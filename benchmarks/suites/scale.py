"""Many envs in few batches, and many batches on many workers."""

import contextlib
import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import psutil

import zmqvec
from benchmarks import ours
from benchmarks.hosts import hosted
from benchmarks.report import WARM_UP_SECONDS, Report
from benchmarks.workloads import CARTPOLE

SIZES = (64, 640, 6400)
WORKERS = 16
BATCHES = 256
DESCRIPTORS = 1024


def _growth(report: Report, path: str) -> None:
    row = f"{CARTPOLE.name}, {path}"
    names = {size: f"{path}-{size}" for size in SIZES}
    openers = {names[size]: partial(ours.contender, path, CARTPOLE._replace(num_envs=size)) for size in SIZES}
    rates = report.race(row, openers, longer=2)
    for small, large in pairwise(size for size in SIZES if names[size] in rates):
        what, factor = f"{path}, {small:,} to {large:,} envs: growth of", large / small
        pairs = zip(rates[names[small]], rates[names[large]], strict=True)
        report.add(f"{what} step time", (factor * few / many for few, many in pairs), "times", ("<=", factor))
        pss = report.pss[row]
        report.add(f"{what} PSS", [pss[names[large]] / pss[names[small]]], "times", ("<=", factor))


def _many_steps(report: Report, path: str) -> None:
    workload = CARTPOLE._replace(num_envs=SIZES[1])
    step, many = partial(ours.contender, path, workload), f"{path}-many"
    rates = report.race(f"{workload}, {path}", {path: step, many: partial(step, ours.step_many)}, longer=2)
    report.ratio(f"{path}, {workload}: `step_many` of {ours.CHUNK} / `step`", rates, many, path, (">=", 1))


@contextlib.contextmanager
def _wide_client(addresses: list[str], path: str) -> Iterator[Callable[[float], tuple[float, int]]]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))

    def measure(seconds: float) -> tuple[float, int]:
        cpu, start = time.process_time(), time.perf_counter()
        rate = loop(seconds)
        busy = (time.process_time() - cpu) / (time.perf_counter() - start)
        return 1e6 * busy / rate, psutil.Process().num_fds()  # With one env in a batch, `rate` counts both.

    with zmqvec.connect(
        addresses, num_envs=BATCHES, processes=BATCHES // WORKERS, direct=path == "direct"
    ) as envs:
        envs.reset(seed=0)
        ours.require_path(envs, path)
        if len(envs.stats()) != BATCHES:
            raise RuntimeError(f"expected {BATCHES} batches, got {len(envs.stats())}")
        loop = ours.step(envs)
        yield measure


def _many_batches(report: Report, paths: list[str]) -> None:
    with ours.workers(CARTPOLE.env, count=WORKERS) as addresses:
        for path in paths:
            with hosted([partial(_wide_client, addresses, path)]) as (host,):
                host(WARM_UP_SECONDS)
                cpu, descriptors = zip(*(host(3 * report.seconds()) for _ in report.rounds()), strict=True)
            what = f"{path}, {BATCHES} batches on {WORKERS} workers"
            report.add(f"{what}: client CPU per batch per step", cpu, "µs", ("<", 30))
            report.add(f"{what}: client's descriptors", [max(descriptors)], target=("<", DESCRIPTORS))
    report.notes.append(
        f"Each of the {BATCHES} batches holds one CartPole. Client CPU counts all its threads, ZeroMQ's too, "
        f"in user and kernel mode. Its hard limit on descriptors is {DESCRIPTORS:,}."
    )


def run(report: Report) -> None:
    for path in ("direct", "tcp"):
        _growth(report, path)
        _many_steps(report, path)
    if paths := report.contenders(["direct", "tcp"]):
        _many_batches(report, paths)
