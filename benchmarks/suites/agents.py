"""A PettingZoo game in zmqvec, in SuperSuit's vector env, and with no vector env at all.

A step is one of a whole game. All contenders get the same actions, and reset a game in the step that ends it,
which is the only way that SuperSuit has.
"""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks import ours
from benchmarks.hosts import CORES, hosted, together
from benchmarks.loops import Run, stepping
from benchmarks.report import Report
from benchmarks.rivals import Fastest
from benchmarks.workloads import ACTION_STEPS, Workload
from zmqvec.adapters.pettingzoo import AgentRows

SPREAD = Workload("simple_spread", "mpe2.simple_spread_v4:parallel_env", 32)
AGENTS = ["agent_0", "agent_1", "agent_2"]
ACTIONS = np.random.default_rng(0).integers(5, size=(ACTION_STEPS, SPREAD.num_envs, len(AGENTS)))


def _game() -> Any:
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


def _by_game(envs: Any) -> Run:
    return stepping(lambda actions: envs.step(dict(zip(AGENTS, actions.T, strict=True))), ACTIONS)


def _by_row(envs: Any) -> Run:
    return stepping(envs.step, ACTIONS.reshape(ACTION_STEPS, -1), SPREAD.num_envs)


def _agent_rows(envs: Any) -> Run:
    return _by_row(AgentRows(envs))


def _best_supersuit() -> Fastest:
    counts = sorted({1, len(CORES), min(2 * len(CORES), SPREAD.num_envs)})
    return Fastest({f"num_cpus={count}": partial(_supersuit, count) for count in counts})


@contextlib.contextmanager
def _supersuit(processes: int) -> Iterator[Run]:
    import supersuit

    rows = supersuit.pettingzoo_env_to_vec_env_v1(_game())
    envs = supersuit.concat_vec_envs_v1(rows, SPREAD.num_envs, num_cpus=processes)
    envs.graceful_shutdown_timeout = 0  # Its processes never end by themselves, and it would wait 10 s.
    with contextlib.closing(envs):
        envs.reset(seed=0)
        yield _by_row(envs)


@contextlib.contextmanager
def _limit() -> Iterator[Run]:
    """One pinned process on each core steps its share of the plain games, and talks to no one."""
    with hosted(partial(_free_share, share) for share in range(min(len(CORES), SPREAD.num_envs))) as hosts:
        yield lambda seconds: sum(together(hosts, seconds))


@contextlib.contextmanager
def _free_share(share: int) -> Iterator[Run]:
    os.sched_setaffinity(0, {CORES[share]})
    ids = np.array_split(np.arange(SPREAD.num_envs), min(len(CORES), SPREAD.num_envs))[share].tolist()
    games = [_game() for _ in ids]
    for game, seed in zip(games, ids, strict=True):
        game.reset(seed=seed)

    def step(actions: np.ndarray) -> None:
        for game, own in zip(games, actions, strict=True):
            game.step(dict(zip(AGENTS, own, strict=True)))
            if not game.agents:
                game.reset()

    yield stepping(step, ACTIONS[:, ids])


def run(report: Report) -> None:
    if not importlib.util.find_spec("supersuit"):
        raise ModuleNotFoundError("the agents suite needs supersuit; install it with pip")
    contender = partial(ours.contender, autoreset_mode="same_step")
    openers = {
        "direct": partial(contender, "direct", SPREAD, _by_game),
        "rows": partial(contender, "direct", SPREAD, _agent_rows),
        "supersuit": _best_supersuit,
        "tcp": partial(contender, "tcp", SPREAD, _by_game),
        "limit": _limit,
    }
    rates = report.race(SPREAD, openers, rounds=35, longer=3)
    for name in ("direct", "rows", "tcp"):
        report.ratio(f"{name} / supersuit", rates, name, "supersuit", (">", 1))
    for name in ("direct", "rows", "tcp", "supersuit"):
        report.ratio(f"{name} / limit", rates, name, "limit")
    report.notes.append("A step is one of a whole game, with 3 agents. The column rows is AgentRows, direct.")
