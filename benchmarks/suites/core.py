"""The four workloads, as multiples of AsyncVectorEnv and as shares of the limit."""

from functools import partial

from benchmarks import bare, baselines, ours
from benchmarks.report import Report
from benchmarks.workloads import CAMERA, CARTPOLE, CHEETAH, PONG, Workload

MULTIPLES_OF_ASYNC: dict[Workload, dict[str, float]] = {
    CARTPOLE: {"direct": 12, "tcp": 7},
    CHEETAH: {"direct": 4, "tcp": 3},
    PONG: {"direct": 1.4, "tcp": 1.1},
    CAMERA: {"direct": 12, "tcp": 1.5},
}
SHARES_OF_LIMIT: dict[Workload, dict[str, float]] = {
    CARTPOLE: {"direct": 0.70, "tcp-ready": 0.50},
    CHEETAH: {"direct": 0.80, "tcp-ready": 0.70},
    PONG: {"direct": 0.90, "tcp-ready": 0.80},
    CAMERA: {"direct": 0.55, "tcp-ready": 0.08},
}


def run(report: Report) -> None:
    for workload in report.workloads():
        rates = report.race(
            workload,
            {
                "direct": partial(ours.contender, "direct", workload),
                "tcp": partial(ours.contender, "tcp", workload),
                "tcp-ready": partial(ours.contender, "tcp", workload, ours.send_recv),
                "bare": partial(bare.direct, workload),
                "bare-ready": partial(bare.tcp_ready, workload),
                "sync": partial(baselines.sync_env, workload),
                "async": partial(baselines.async_env, workload),
                "limit": partial(baselines.limit, workload),
            },
        )
        for base, targets in (("async", MULTIPLES_OF_ASYNC), ("limit", SHARES_OF_LIMIT)):
            for name, least in targets[workload].items():
                report.ratio(f"{workload}: {name} / {base}", rates, name, base, (">=", least))
        for name in ("bare", "bare-ready"):
            report.ratio(f"{workload}: {name} / limit", rates, name, "limit")
    report.notes.append(
        "direct: `make_vec` and `step`. tcp: `step` with `direct=False` to a `zmqvec serve` on loopback. "
        "tcp-ready: the same with `send` and `recv`. sync, async: Gymnasium's vector envs. limit: one pinned "
        "process on each core steps the same envs into an array, with no communication. bare, bare-ready: "
        "the processes and sockets of direct and tcp-ready, with no protocol, checks or infos."
    )
