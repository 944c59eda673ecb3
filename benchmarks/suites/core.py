"""The four workloads with `step`, against the release, AsyncVectorEnv, the limit and the barrier."""

from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode

from benchmarks import bare, baselines, ours, released
from benchmarks.report import Report, Samples
from benchmarks.workloads import CAMERA, CARTPOLE, CHEETAH, PONG, Workload

# The release raced against itself agrees within 2% in this many short turns, and not in fewer, longer ones.
ROUNDS = 60
TURN_SECONDS = 0.05

MULTIPLES_OF_RELEASE: dict[Workload, dict[str, float]] = {
    CARTPOLE: {"direct": 1.25, "tcp": 1.45},
    CHEETAH: {"direct": 1.05, "tcp": 1.15},
    PONG: {"direct": 1.0, "tcp": 1.05},
    CAMERA: {"direct": 1.1, "tcp": 1.15},
}
# A workload, the name of a mode, its options, and the direct path's least multiple of the release.
MODES: tuple[tuple[Workload, str, dict[str, Any], float], ...] = (
    (CARTPOLE, "replay", {"on_failure": "replay"}, 1.5),
    (CARTPOLE, "same-step", {"autoreset_mode": AutoresetMode.SAME_STEP}, 1.5),
    (CAMERA, "replay", {"on_failure": "replay"}, 2.5),
)


def _add_multiple(report: Report, row: object, rates: Samples, path: str, least: float) -> None:
    report.ratio(f"{row}: {path} / release", rates, path, released.name_of(path), (">=", least))


def _default_mode(report: Report, workload: Workload) -> None:
    targets = MULTIPLES_OF_RELEASE[workload]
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
    for path, least in targets.items():
        _add_multiple(report, workload, rates, path, least)
    for base in ("async", "barrier", "limit"):
        for path in targets:
            report.ratio(f"{workload}: {path} / {base}", rates, path, base)
    for name in ("bare-direct", "bare-tcp", "barrier"):
        report.ratio(f"{workload}: {name} / limit", rates, name, "limit")


def run(report: Report) -> None:
    for workload in MULTIPLES_OF_RELEASE:
        if report.wants(f"{workload}, default"):
            _default_mode(report, workload)
    for workload, mode, options, least in MODES:
        if report.wants(row := f"{workload}, {mode}"):
            openers = released.with_twins({"direct": partial(ours.contender, "direct", workload, **options)})
            _add_multiple(report, row, report.race(row, openers, ROUNDS, TURN_SECONDS), "direct", least)
    report.notes += [
        "direct: `make_vec` and `step`. tcp: `step` with `direct=False` to a `zmqvec serve` on loopback. "
        "release-: the same with the release's client and worker. sync, async: Gymnasium's vector envs.",
        "limit: one pinned process on each core steps the same envs into an array, with no communication. "
        "barrier: those processes spin until all have finished each step.",
        "bare-: a table in shared memory, its doorbell and one message for each step, with no protocol, "
        "checks, deadlines or infos.",
    ]
