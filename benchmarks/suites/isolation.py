"""What it costs to give each env its own global generators and variables, against the release."""

import itertools
import operator
from functools import partial
from typing import Any

import numpy as np

from benchmarks import ours, released
from benchmarks.loops import Run, stepping
from benchmarks.report import Report
from benchmarks.suites.core import ROUNDS, TURN_SECONDS
from benchmarks.suites.footprint import starts
from benchmarks.workloads import CARTPOLE, GRID_WORLD, MINIGRID

LEAST_OF_RELEASE = {GRID_WORLD: 0.85, MINIGRID: 0.93}
MOST_ADDED_SECONDS = 0.15


def seeded_resets(envs: Any) -> Run:
    seeds = itertools.count()
    return stepping(lambda _: envs.reset(seed=next(seeds)), np.zeros((1, envs.num_envs)))


def _race(report: Report, row: object, least: float, *arguments: Any) -> None:
    if report.wants(str(row)):
        paths = ("direct", "tcp")
        openers = released.with_twins({path: partial(ours.contender, path, *arguments) for path in paths})
        rates = report.race(row, openers, ROUNDS, TURN_SECONDS)
        for path in paths:
            report.ratio(f"{row}: {path} / release", rates, path, released.name_of(path), (">=", least))


def run(report: Report) -> None:
    for workload, least in LEAST_OF_RELEASE.items():
        _race(report, workload, least, workload)
    _race(report, f"{CARTPOLE}, seeded reset", 3, CARTPOLE, seeded_resets)
    for workload in (CARTPOLE, GRID_WORLD, MINIGRID):
        if report.wants(row := f"{workload}, start"):
            seconds, _ = starts(report, workload, with_async=False)
            if len(seconds) == 2:
                added = map(operator.sub, seconds["direct"], seconds[released.name_of("direct")])
                report.add(f"{row}: direct - release", added, "s", ("<=", MOST_ADDED_SECONDS))
