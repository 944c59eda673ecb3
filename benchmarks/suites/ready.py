"""First-ready stepping against `step` and the release, with 16 batches whose steps are sometimes slow."""

from functools import partial

from benchmarks import ours, released
from benchmarks.report import Report
from benchmarks.workloads import OWN, Workload

UNEVEN = Workload("Uneven", OWN + "Uneven", 16)


def run(report: Report) -> None:
    openers = {}
    for path in ("direct", "tcp"):
        openers[path] = partial(ours.contender, path, UNEVEN, processes=16)
        openers |= released.with_twins({f"{path}-ready": partial(openers[path], ours.send_recv)})
    rates = report.race(UNEVEN, openers, rounds=15, longer=5)
    for path in ("direct", "tcp"):
        name, what = f"{path}-ready", f"{path}: `send` and `recv`"
        report.ratio(f"{what} / `step`", rates, name, path, (">=", 4))
        report.ratio(f"{what}, today / release", rates, name, released.name_of(name), (">=", 0.95))
    report.notes.append("A step waits 1 ms, and 50 ms one time in twenty.")
