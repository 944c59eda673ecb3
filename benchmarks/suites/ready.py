"""First-ready stepping against `step`, with 16 envs in 16 batches whose steps are sometimes slow."""

from functools import partial

from benchmarks import ours
from benchmarks.report import Report
from benchmarks.workloads import OWN, Workload

UNEVEN = Workload("Uneven", OWN + "Uneven", 16)


def run(report: Report) -> None:
    openers = {}
    for path in ("direct", "tcp"):
        openers[path] = partial(ours.contender, path, UNEVEN, processes=16)
        openers[f"{path}-ready"] = partial(openers[path], ours.send_recv)
    rates = report.race(UNEVEN, openers, rounds=7, longer=5)
    for path in ("direct", "tcp"):
        report.ratio(f"{path}: `send` and `recv` / `step`", rates, f"{path}-ready", path, (">=", 4))
    report.notes.append("A step waits 1 ms, and 50 ms one time in twenty.")
