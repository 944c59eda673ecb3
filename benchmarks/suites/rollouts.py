"""Collecting with a policy: rollouts beside the other ways, over three links, and with other nets."""

from functools import partial
from pathlib import Path

from benchmarks import baselines, collecting, released
from benchmarks.collecting import Task
from benchmarks.hosts import CORES, Opener
from benchmarks.report import Report
from benchmarks.workloads import CARTPOLE, CHEETAH, STACKED_PONG

CHART = Path(__file__).parents[2] / "docs" / "rollouts.png"
ROUNDS, TURN_SECONDS = 9, 0.6
LINKS = {"": None, "-2ms": {"round_trip": 0.002}, "-20ms": {"round_trip": 0.02}}
# The least multiple of each peer's speed.
GOALS = {
    Task(CARTPOLE): {"torchrl": 4, "release-step-direct": 2.2, "envpool": 1.3, "limit": 0.68},
    Task(CHEETAH): {"torchrl": 2, "release-step-direct": 1.5, "envpool": 1.1, "limit": 0.82},
}
OTHERS = (
    *(Task(workload, steps) for workload in (CARTPOLE, CHEETAH) for steps in (16, 1024)),
    Task(CARTPOLE, net="lstm"),
    Task(CHEETAH, width=256),
    Task(STACKED_PONG, net="cnn"),
)
LABELS = {
    **{f"rollouts{name}": f"zmqvec rollouts, {name[1:-2] or 0} ms link" for name in LINKS},
    **{f"step{name}": f"zmqvec step, {name[1:-2] or 0} ms link" for name in LINKS},
    "envpool": "EnvPool (C++ envs), no link",
    "torchrl": "TorchRL collector, no link",
    "async": "AsyncVectorEnv, no link",
}


def _beside_peers(report: Report, task: Task) -> None:
    openers: dict[str, Opener] = {
        "limit": partial(baselines.limit, task.workload),
        **{f"rollouts{name}": partial(collecting.rollouts, task, link=link) for name, link in LINKS.items()},
        "unqueued-20ms": partial(collecting.rollouts, task, queued=False, link=LINKS["-20ms"]),
        **released.with_twins({"step-direct": partial(collecting.stepping, task, "direct")}),
        "envpool": partial(collecting.envpool, task),
        "torchrl": partial(collecting.torchrl, task),
        "async": partial(collecting.async_env, task),
        **{
            f"step{name}": partial(collecting.stepping, task, "tcp", link=link)
            for name, link in LINKS.items()
        },
    }
    rates = report.race(task.workload, openers, ROUNDS, TURN_SECONDS)
    for peer, least in GOALS[task].items():
        report.ratio(f"{task}: rollouts / {peer}", rates, "rollouts", peer, (">=", least))
    report.ratio(f"{task}: rollouts / async", rates, "rollouts", "async")
    for name, target in (("rollouts-2ms", None), ("rollouts-20ms", (">=", 0.9)), ("unqueued-20ms", None)):
        report.ratio(f"{task}: {name} / loopback", rates, name, "rollouts", target)
    used = report.take_turns(task, {"cpu": partial(collecting.rollouts, task, cpu=True)}, 5, TURN_SECONDS)
    if used:
        report.add(f"{task}: the client's CPU for an env step", used["cpu"], "µs", ("<", 1))


def run(report: Report) -> None:
    for task in GOALS:
        if report.wants(str(task)):
            _beside_peers(report, task)
    if len(report.rates) == len(GOALS) and not (report.settings.contenders or report.settings.vs_release):
        from benchmarks import chart

        subtitle = (
            f"with a 64 \N{MULTIPLICATION SIGN} 64 actor and critic; {len(CORES)} cores for client and envs"
        )
        chart.draw(report.rates, LABELS, subtitle, CHART)
        report.notes.append("The chart is in docs/rollouts.png.")
    for task in OTHERS:
        if report.wants(str(task)):
            openers = {
                "rollouts": partial(collecting.rollouts, task),
                "step-direct": partial(collecting.stepping, task, "direct"),
                "limit": partial(baselines.limit, task.workload),
            }
            rates = report.race(task, openers, 5, TURN_SECONDS)
            for peer in ("step-direct", "limit"):
                report.ratio(f"{task}: rollouts / {peer}", rates, "rollouts", peer)
    report.notes.append(
        "rollouts: a loop of `rollouts` over TCP, begun anew in each turn. step: a loop of `step` with the "
        "policy in PyTorch, as for envpool and async. A link with a delay is a proxy on the same cores."
    )
