"""Each kind of call against the release, and four workloads against other ways to step them too."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode

from benchmarks import bare, baselines, ours, released
from benchmarks.loops import Run
from benchmarks.report import Report, Samples
from benchmarks.workloads import CAMERA, CARTPOLE, CHEETAH, PONG, TEXT, Workload

# The release raced against itself agrees within 2% in this many short turns, and not in fewer, longer ones.
ROUNDS = 60
TURN_SECONDS = 0.05

PATHS = ("direct", "tcp")
# A goal is the least multiple of the release's speed, on each of the paths.
STEP_GOALS = {CARTPOLE: (1.15, 1.35), CHEETAH: (1, 1.15), PONG: (1, 1), CAMERA: (1, 1)}
# A workload, the name of a call, its loop, and its goal.
CALLS: tuple[tuple[Workload, str, Callable[[Any], Run], tuple[float, float]], ...] = (
    (TEXT, "default", ours.step_text, (2.2, 2)),
    (CARTPOLE, "every other env", ours.step_every_other, (2, 2)),
    (CARTPOLE, "reset", ours.reset, (1.7, 1.7)),
    (CARTPOLE, f"step_many of {ours.CHUNK}", ours.step_many, (1.5, 1.5)),
)
MODE_GOAL = 0.95  # On the direct path only.
# A workload, the name of a mode, and its options.
MODES: tuple[tuple[Workload, str, dict[str, Any]], ...] = (
    (CARTPOLE, "replay", {"on_failure": "replay"}),
    (CARTPOLE, "same-step", {"autoreset_mode": AutoresetMode.SAME_STEP}),
    (CAMERA, "replay", {"on_failure": "replay"}),
)


def _add_multiples(report: Report, row: object, rates: Samples, goal: tuple[float, ...]) -> None:
    for path, least in zip(PATHS, goal, strict=False):
        report.ratio(f"{row}: {path} / release", rates, path, released.name_of(path), (">=", least))


def _default_mode(report: Report, workload: Workload) -> None:
    openers = {
        **released.with_twins({path: partial(ours.contender, path, workload) for path in PATHS}),
        "bare-direct": partial(bare.direct, workload),
        "bare-tcp": partial(bare.tcp, workload),
        "barrier": partial(baselines.barrier, workload),
        "limit": partial(baselines.limit, workload),
        "sync": partial(baselines.sync_env, workload),
        "async": partial(baselines.async_env, workload),
    }
    rates = report.race(workload, openers, ROUNDS, TURN_SECONDS)
    _add_multiples(report, workload, rates, STEP_GOALS[workload])
    for base in ("async", "barrier", "limit"):
        for path in PATHS:
            report.ratio(f"{workload}: {path} / {base}", rates, path, base)
    for name in ("bare-direct", "bare-tcp", "barrier"):
        report.ratio(f"{workload}: {name} / limit", rates, name, "limit")


def run(report: Report) -> None:
    for workload in STEP_GOALS:
        if report.wants(f"{workload}, default"):
            _default_mode(report, workload)
    for workload, call, loop, goal in CALLS:
        if report.wants(row := f"{workload}, {call}"):
            openers = released.with_twins(
                {path: partial(ours.contender, path, workload, loop) for path in PATHS}
            )
            _add_multiples(report, row, report.race(row, openers, ROUNDS, TURN_SECONDS), goal)
    for workload, mode, options in MODES:
        if report.wants(row := f"{workload}, {mode}"):
            openers = released.with_twins({"direct": partial(ours.contender, "direct", workload, **options)})
            _add_multiples(report, row, report.race(row, openers, ROUNDS, TURN_SECONDS), (MODE_GOAL,))
    report.notes += [
        "direct: `make_vec` and `step`. tcp: `step` with `direct=False` to a `zmqvec serve` on loopback. "
        "release-: the same with the release's client and worker. sync, async: Gymnasium's vector envs.",
        "limit: one pinned process on each core steps the same envs into an array, with no communication. "
        "barrier: those processes spin until all have finished each step.",
        "bare-: a table in shared memory, its doorbell and one message for each step, with no protocol, "
        "checks, deadlines or infos.",
    ]
