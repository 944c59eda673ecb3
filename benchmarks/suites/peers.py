"""zmqvec beside the other ways to step many envs, each with plain `step`; and EnvPool hosted in zmqvec."""

import importlib.util
from functools import partial
from pathlib import Path

from benchmarks import baselines, ours, rivals
from benchmarks.hosts import CORES, Opener
from benchmarks.report import RACE_ROUNDS, Report
from benchmarks.workloads import CHEETAH, WORKLOADS, Workload

CHART = Path(__file__).parents[2] / "docs" / "benchmark.png"
NEEDED = ("stable_baselines3", "ray", "envpool", "matplotlib")
LABELS = {
    "direct": "zmqvec, same host",
    "tcp": "zmqvec, over TCP",
    "sync": "SyncVectorEnv",
    "async": "AsyncVectorEnv",
    "subproc": "SB3 SubprocVecEnv",
    "ray": "Ray actors",
    "envpool": "EnvPool (its own C++ envs)",
}


def _openers(workload: Workload) -> dict[str, Opener]:
    openers: dict[str, Opener] = {
        "direct": partial(ours.contender, "direct", workload),
        "tcp": partial(ours.contender, "tcp", workload),
        "sync": partial(baselines.sync_env, workload),
        "async": partial(baselines.async_env, workload),
        "subproc": partial(rivals.subproc, workload),
        "ray": partial(rivals.ray_actors, workload),
    }
    if workload.env in rivals.ENVPOOL_TASKS:
        openers["envpool"] = partial(rivals.envpool, workload)
    return openers


def run(report: Report) -> None:
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        raise ModuleNotFoundError(f"the peers suite needs {', '.join(missing)}; install them with pip")

    for workload in report.workloads():
        rates = report.race(workload, _openers(workload))
        for peer, target in (("subproc", (">", 1)), ("ray", (">", 1)), ("sync", None), ("envpool", None)):
            for path in ("direct", "tcp"):
                report.ratio(f"{workload}: {path} / {peer}", rates, path, peer, target)
    if len(report.rates) == len(WORKLOADS) and not report.settings.contenders:
        from benchmarks import chart

        chart.draw(
            report.rates,
            LABELS,
            f"{len(CORES)} cores; medians of {len(report.rounds(RACE_ROUNDS))} rounds",
            CHART,
        )
        report.notes.append("The chart is in docs/benchmark.png.")

    for workload in report.workloads([CHEETAH._replace(num_envs=64)]):
        row = f"EnvPool {workload}"
        factory = workload._replace(env="benchmarks.rivals:make_hosted_cheetahs")
        hosted = partial(ours.contender, "direct", factory, processes=1)  # As docs/hosting.md advises.
        rates = report.race(row, {"hosted": hosted, "envpool": partial(rivals.envpool, workload)})
        report.ratio(f"{row}: hosted / alone", rates, "hosted", "envpool", (">=", 0.8))
    report.notes.append(
        "EnvPool steps its own C++ versions of the envs, and has no Camera. Its Pong is set to single "
        "210x160 colour frames and sticky actions, as ALE/Pong-v5 has; it also max-pools the last two frames."
    )
