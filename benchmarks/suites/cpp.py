"""The Python client on the C++ worker, over TCP."""

import contextlib
from collections.abc import Iterator

import zmqvec
from benchmarks import ours
from benchmarks.loops import Run
from benchmarks.report import Report
from tests.heavy import cpp

NUM_ENVS = 4096


@contextlib.contextmanager
def _contender() -> Iterator[Run]:
    with cpp.worker() as worker, zmqvec.connect(worker.address, num_envs=NUM_ENVS, direct=False) as envs:
        envs.reset(seed=0)
        yield ours.step(envs)


def run(report: Report) -> None:
    row = f"C++ cart-pole x {NUM_ENVS:,}"
    if rates := report.race(row, {"tcp": _contender}):
        report.add(row, rates["tcp"], "steps/s", (">=", 2e6))
