"""What 64 CartPoles cost apart from stepping: start time, memory and idle CPU; and the memory of cameras.

AsyncVectorEnv's process imports this module, so zmqvec is imported only inside the functions that use it.
"""

import compileall
import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym

from benchmarks import released
from benchmarks.hosts import hosted, together
from benchmarks.report import Report, Samples
from benchmarks.workloads import CAMERA, CARTPOLE, Workload, draw_actions
from tests.support import release

START_ROUNDS = 10
MEMORY_ROUNDS = 3
MEMORY_CALLS = 2_000  # Of `step`: enough to have touched every buffer that is used in turn.
MOST_OF_RELEASE = 1.1
IDLE_SECONDS = 5
WARM_UP_STEPS = 100_000
LONG_RUN_STEPS = 1_000_000


@contextlib.contextmanager
def _starter(name: str, workload: Workload) -> Iterator[Callable[[], float]]:
    make: Callable[[], Any] = partial(gym.vector.AsyncVectorEnv, [workload.make] * workload.num_envs)
    if name == "direct":
        from zmqvec import make_vec

        make = partial(make_vec, workload.env, num_envs=workload.num_envs)

    def start() -> float:
        began = time.perf_counter()
        envs = stack.enter_context(contextlib.closing(make()))
        envs.reset(seed=0)
        elapsed = time.perf_counter() - began
        for _ in range(20):
            envs.step(envs.action_space.sample())
        return elapsed

    with contextlib.ExitStack() as stack:
        yield start


@contextlib.contextmanager
def _stepper(path: str, workload: Workload = CARTPOLE) -> Iterator[Callable[[int], None]]:
    from benchmarks import ours

    def step(env_steps: int) -> None:
        for number in range(env_steps // envs.num_envs):
            envs.step(actions[number % len(actions)])

    with ours.open_envs(path, workload) as envs:
        actions = draw_actions(envs.single_action_space, envs.num_envs)
        yield step


def _compile_both() -> None:
    """A package with no cached bytecode starts later and takes more memory, so both get it, as from pip."""
    release.unpack()
    for folder in (release.ROOT, release.FOLDER):
        compileall.compile_dir(folder / "zmqvec", quiet=1)


def starts(report: Report, workload: Workload, *, with_async: bool) -> tuple[Samples, Samples]:
    """Return the seconds and the memory of each contender's starts."""
    openers = released.with_twins({"direct": partial(_starter, "direct", workload)})
    if with_async:
        openers["async"] = partial(_starter, "async", workload)
    names, twin = report.contenders(openers), released.name_of("direct")
    if twin in names:
        _compile_both()
    seconds: Samples = {name: [] for name in names}
    memory: Samples = {name: [] for name in names}
    for _ in report.rounds(START_ROUNDS):
        for name in names:
            with hosted([openers[name]]) as (host,):
                seconds[name].append(host())
                memory[name].append(host.pss())
        names.reverse()
    return seconds, memory


def _start(report: Report) -> None:
    (seconds, memory), twin = starts(report, CARTPOLE, with_async=True), released.name_of("direct")
    for what, samples, unit, target in (
        ("Start", seconds, "s", ("<=", 2)),
        ("PSS", memory, "MiB", ("<", 0.5)),
    ):
        for name, values in samples.items():
            report.add(f"{what}: {name}", values, unit)
        report.ratio(f"{what}: direct / async", samples, "direct", "async", target)
    # The suite `isolation` compares the start with the release's.
    report.ratio("PSS: direct, today / release", memory, "direct", twin, ("<=", MOST_OF_RELEASE))


def _in_use(report: Report, workload: Workload, path: str) -> None:
    openers = released.with_twins({path: partial(_stepper, path, workload)})
    memory: Samples = {name: [] for name in report.contenders(openers)}
    for _ in report.rounds(MEMORY_ROUNDS):
        for name, values in memory.items():
            with hosted([openers[name]]) as (host,):  # Alone, or they would share their libraries' pages.
                host(MEMORY_CALLS * workload.num_envs)
                values.append(host.pss())
    what = f"PSS in use, {workload}"
    for name, values in memory.items():
        report.add(f"{what}: {name}", values, "MiB")
    report.ratio(f"{what}: {path} / release", memory, path, released.name_of(path), ("<=", MOST_OF_RELEASE))


def _long_run(report: Report) -> None:
    if not (paths := report.contenders(["direct", "tcp"])):
        return
    with hosted(partial(_stepper, path) for path in paths) as hosts:
        for path, host in zip(paths, hosts, strict=True):
            host(WARM_UP_STEPS)
            before = host.own_memory()
            host(LONG_RUN_STEPS)
            growth = host.own_memory() - before
            report.add(f"Memory growth over a million env steps: {path}", [growth], "MiB", ("<", 1))
        together(hosts, CARTPOLE.num_envs)
        used, start = [host.cpu_seconds() for host in hosts], time.perf_counter()
        time.sleep(IDLE_SECONDS)
        for path, host, before in zip(paths, hosts, used, strict=True):
            share = (host.cpu_seconds() - before) / (time.perf_counter() - start)
            report.add(f"Idle CPU: {path}", [100 * share], "% of a core", ("<", 1))


def run(report: Report) -> None:
    _start(report)
    _compile_both()
    for workload in report.workloads([CARTPOLE, CAMERA]):
        for path in ("direct", "tcp"):
            _in_use(report, workload, path)
    _long_run(report)
    report.notes += [
        f"{CARTPOLE}, unless a row names another. Memory and CPU are those of all processes: the caller, the "
        f"worker and the runners. Memory in use is that after {MEMORY_CALLS:,} calls of `step`.",
        "A start runs from the constructor to the end of the first reset, in a new interpreter that has "
        "imported the library.",
        f"Growth is that of anonymous and shared memory, counted after {WARM_UP_STEPS:,} env steps.",
        f"Idle CPU is that of the {IDLE_SECONDS} s that follow a step.",
    ]
