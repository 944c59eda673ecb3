"""The four workloads with `step`, against the release, AsyncVectorEnv, the limit and the barrier."""

from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode

from benchmarks import bare, baselines, ours, released
from benchmarks.report import Report, Samples
from benchmarks.workloads import CAMERA, CARTPOLE, WORKLOADS, Workload

# The release raced against itself agrees within 2% in this many short turns, and not in fewer, longer ones.
ROUNDS = 60
TURN_SECONDS = 0.05

LEAST_OF_RELEASE = 0.95
# A workload, the name of a mode, and its options.
MODES: tuple[tuple[Workload, str, dict[str, Any]], ...] = (
    (CARTPOLE, "replay", {"on_failure": "replay"}),
    (CARTPOLE, "same-step", {"autoreset_mode": AutoresetMode.SAME_STEP}),
    (CAMERA, "replay", {"on_failure": "replay"}),
)


def _add_multiple(report: Report, row: object, rates: Samples, path: str) -> None:
    report.ratio(f"{row}: {path} / release", rates, path, released.name_of(path), (">=", LEAST_OF_RELEASE))


def _default_mode(report: Report, workload: Workload) -> None:
    targets = ("direct", "tcp")
    openers = {
        **released.with_twins({path: partial(ours.contender, path, workload) for path in targets}),
        "bare-direct": partial(bare.direct, workload),
        "bare-tcp": partial(bare.tcp, workload),
        "barrier": partial(baselines.barrier, workload),
        "limit": partial(baselines.limit, workload),
        "sync": partial(baselines.sync_env, workload),
        "async": partial(baselines.async_env, workload),
    }
    rates = report.race(workload, openers, ROUNDS, TURN_SECONDS)
    for path in targets:
        _add_multiple(report, workload, rates, path)
    for base in ("async", "barrier", "limit"):
        for path in targets:
            report.ratio(f"{workload}: {path} / {base}", rates, path, base)
    for name in ("bare-direct", "bare-tcp", "barrier"):
        report.ratio(f"{workload}: {name} / limit", rates, name, "limit")


def run(report: Report) -> None:
    for workload in WORKLOADS:
        if report.wants(f"{workload}, default"):
            _default_mode(report, workload)
    for workload, mode, options in MODES:
        if report.wants(row := f"{workload}, {mode}"):
            openers = released.with_twins({"direct": partial(ours.contender, "direct", workload, **options)})
            _add_multiple(report, row, report.race(row, openers, ROUNDS, TURN_SECONDS), "direct")
    report.notes += [
        "direct: `make_vec` and `step`. tcp: `step` with `direct=False` to a `zmqvec serve` on loopback. "
        "release-: the same with the release's client and worker. sync, async: Gymnasium's vector envs.",
        "limit: one pinned process on each core steps the same envs into an array, with no communication. "
        "barrier: those processes spin until all have finished each step.",
        "bare-: a table in shared memory, its doorbell and one message for each step, with no protocol, "
        "checks, deadlines or infos.",
    ]
