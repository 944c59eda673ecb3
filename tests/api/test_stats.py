"""Where `stats()` says the time goes, in runs that have one large fault.

A loaded machine makes anything slower, so a figure is held to its lower bound or to half of the fault. A
stall can pass even that, so those runs get more than one try.
"""

import time

import numpy as np
import pytest

import zmqvec
from tests.support.links import LINKS
from tests.support.noise import despite_stalls
from tests.support.proxy import Proxy
from tests.support.slow_envs import SlowToStart
from tests.support.table_envs import NativeTrail, Steady
from tests.support.worker_programs import QUICK_MINIMAL_WORKER, listening

SLEEP, STEPS = 0.15, 3  # A step outlasts the patience of a table, so the others' rows come before its own.
ASLEEP = SLEEP * STEPS
ZEROS = np.zeros(6, int)


def one_sleeps(env):
    return [{"seconds": SLEEP * (each == env)} for each in range(6)]


def warmed_up(envs):
    """Return a function that gives each batch's `stats()`, with its seconds counted from now."""
    envs.reset(seed=0)
    envs.step(ZEROS[: envs.num_envs])
    before = envs.stats()
    return lambda: [
        row | {key: row[key] - old[key] for key in row if key.endswith("_seconds")}
        for old, row in zip(before, envs.stats(), strict=True)
    ]


@pytest.mark.parametrize("link", [link for link in LINKS if link != "inline"])
@despite_stalls
def test_batches_wait_for_a_straggler_that_is_named(open_by, link):
    stats = warmed_up(envs := open_by(link, Steady, 6, 3, env_kwargs=one_sleeps(3)))
    started = time.monotonic()
    for _ in range(STEPS):
        envs.step(ZEROS)
    elapsed, (first, slow, third) = time.monotonic() - started, stats()

    assert (slow["slowest_env"], slow["env_ids"]) == (3, [2, 3]) and slow["slowest_env_share"] > 0.5
    assert slow["env_seconds"] >= ASLEEP and slow["waiting_seconds"] < ASLEEP / 2
    assert min(first["waiting_seconds"], third["waiting_seconds"]) > ASLEEP / 2
    for row in (first, slow, third):
        assert row["slowest_env"] in row["env_ids"] and 0 < row["transport_seconds"] < ASLEEP / 2
        assert ASLEEP <= row["env_seconds"] + row["waiting_seconds"] + row["transport_seconds"] <= elapsed


@pytest.mark.parametrize("link", ["direct", "table", "per_batch"])
def test_no_batch_waits_for_another_after_send(open_by, link):
    stats = warmed_up(envs := open_by(link, Steady, 6, 3, env_kwargs=one_sleeps(3)))
    envs.send(ZEROS)
    envs.recv(min_envs=6)
    assert [row["waiting_seconds"] for row in stats()] == [0, 0, 0]
    assert all(row["transport_seconds"] > 0 for row in stats()) and stats()[1]["slowest_env"] == 3


@pytest.mark.parametrize("link", ["direct", "table", "inline"])
@despite_stalls
def test_the_callers_own_work_is_not_transport(open_by, link):
    stats = warmed_up(envs := open_by(link, Steady, 6, 1))
    for start, finish in ((envs.step_async, envs.step_wait), (envs.send, envs.recv)):
        start(ZEROS)
        time.sleep(SLEEP)  # The learner.
        finish()
    (row,) = stats()
    assert row["transport_seconds"] < SLEEP and row["other_seconds"] > SLEEP


@despite_stalls
def test_chunks_subsets_and_threads_name_the_slowest_env(open_by):
    envs = open_by("table", Steady, 6, 2, env_kwargs=one_sleeps(4), threads=2)
    envs.reset(seed=0)
    assert [row["slowest_env"] for row in envs.stats()] == [None, None]
    envs.step_many(np.zeros((2, 3), int), env_ids=[5, 4, 0])
    quick, slow = envs.stats()
    assert (quick["slowest_env"], slow["slowest_env"]) == (0, 4)
    assert quick["waiting_seconds"] > SLEEP > slow["transport_seconds"]


@despite_stalls
def test_a_slow_first_step_makes_no_straggler():
    with zmqvec.make_vec(SlowToStart, 4, processes=1) as envs:
        stats = warmed_up(envs)
        for _ in range(10):
            envs.step(ZEROS[:4])
        assert stats()[0]["slowest_env_share"] < 0.6


@despite_stalls
def test_a_distant_workers_delay_is_its_transport_and_the_others_waiting(unlike_workers):
    with Proxy(unlike_workers["plain"].address, round_trip=SLEEP) as proxy:
        remotes = [
            zmqvec.Remote(each, num_envs=1) for each in (unlike_workers["full"].address, proxy.address)
        ]
        with zmqvec.connect(remotes, env="Steady") as envs:
            stats = warmed_up(envs)
            for _ in range(STEPS):
                envs.step([0, 0])
            near, far = stats()
    assert far["transport_seconds"] > ASLEEP / 2 > near["transport_seconds"]
    assert near["waiting_seconds"] > ASLEEP / 2 > far["waiting_seconds"]


def test_a_native_batch_names_no_env(open_by):
    (row,) = warmed_up(open_by("direct", NativeTrail, 4, 1, native=True))()
    assert (row["slowest_env"], row["slowest_env_share"]) == (None, None)


def test_a_worker_that_times_nothing_gives_none():
    with (
        listening(*QUICK_MINIMAL_WORKER, "CartPole-v1") as address,
        zmqvec.connect(address, 2) as envs,
    ):
        envs.reset(seed=0)
        envs.step([0, 0])
        row = envs.stats()[0]
    assert [row[key] for key in ("transport_seconds", "slowest_env", "slowest_env_share")] == [None] * 3
    assert row["other_seconds"] > 0 == row["env_seconds"]
