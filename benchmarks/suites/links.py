"""Compression on loopback and on a narrow link, and `step_many` on a distant one."""

from functools import partial

from benchmarks import ours
from benchmarks.report import Report
from benchmarks.workloads import CARTPOLE, PONG


def run(report: Report) -> None:
    for workload in report.workloads():
        tcp = partial(ours.contender, "tcp", workload)
        rates = report.race(workload, {"auto": tcp, "none": partial(tcp, compression=None)})
        report.ratio(f"{workload}, loopback: auto / none", rates, "auto", "none", (">=", 0.95))

    for workload in report.workloads([PONG]):
        row = f"{workload}, 100 Mbit/s"
        tcp = partial(ours.contender, "tcp", workload, link={"bits_per_second": 100e6})
        openers = {
            "auto": tcp,
            "lz4": partial(tcp, compression="lz4"),
            "none": partial(tcp, compression=None),
        }
        rates = report.race(row, openers, rounds=7, longer=4)
        for name in ("auto", "lz4"):
            report.ratio(f"{row}: {name} / none", rates, name, "none", (">=", 10))

    for workload in report.workloads([CARTPOLE]):
        row = f"{workload}, 10 ms round trip"
        tcp = partial(ours.contender, "tcp", workload, link={"round_trip": 0.01})
        rates = report.race(row, {"step": tcp, "step_many": partial(tcp, ours.step_many)}, rounds=9, longer=2)
        report.ratio(f"{row}: `step_many` of {ours.CHUNK} / `step`", rates, "step_many", "step", (">=", 8))
    report.notes.append("The narrow and distant links are a proxy process on loopback, on the same cores.")
