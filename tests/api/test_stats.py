"""Where `stats()` says the time goes, in runs that have one large fault.

A busy machine can stall anything. So a figure is held to its lower bound, or to the time that was measured
beyond the fault, which is small unless there was a stall.
"""

import contextlib
import time

import numpy as np
import pytest

import zmqvec
from tests.support.link_envs import NativeTrail, Steady
from tests.support.links import LINKS
from tests.support.proxy import Proxy
from tests.support.slow_envs import SlowToStart
from tests.support.worker_programs import QUICK_MINIMAL_WORKER, listening
from tests.support.workers import wait_until

SLEEP, STEPS = 0.15, 3  # A step outlasts a request's patience, so the others' rows come before its own.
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


def parts(row):
    return row["env_seconds"] + row["waiting_seconds"] + row["transport_seconds"]


def assert_named(row, env, least_share):
    """An env that took at least this share is the slowest, unless a stall gave the rest to another."""
    if row["slowest_env"] == env:
        assert row["slowest_env_share"] >= 0.99 * least_share
    else:
        assert row["slowest_env"] in row["env_ids"] and row["slowest_env_share"] <= 1 - 0.99 * least_share


@pytest.mark.parametrize("link", [link for link in LINKS if link != "inline"])
def test_batches_wait_for_a_straggler_that_is_named(open_by, link):
    stats = warmed_up(envs := open_by(link, Steady, 6, 3, env_kwargs=one_sleeps(3)))
    started = time.monotonic()
    for _ in range(STEPS):
        envs.step(ZEROS)
    elapsed, (first, slow, third) = time.monotonic() - started, stats()

    assert slow["env_ids"] == [2, 3] and slow["env_seconds"] >= ASLEEP
    assert_named(slow, 3, ASLEEP / slow["env_seconds"])
    for row in (first, slow, third):
        assert row["slowest_env"] in row["env_ids"] and row["transport_seconds"] > 0
        assert ASLEEP <= parts(row) <= elapsed


@pytest.mark.parametrize("link", [link for link in LINKS if link != "inline"])
def test_the_time_after_a_batch_has_answered_is_waiting(open_by, link, tmp_path):
    """The straggler sleeps only once the others have answered, so their stalls cannot overlap it."""
    kwargs, gate = one_sleeps(3), tmp_path / "gate"
    kwargs[3]["gate"] = str(gate)
    stats = warmed_up(envs := open_by(link, Steady, 6, 3, env_kwargs=kwargs))

    def others_answered():
        with contextlib.suppress(zmqvec.WorkerTimeoutError):
            envs.step_wait(0.005)
        return [row["steps"] for row in stats()] == [4, 2, 4]

    gate.touch()
    started = time.monotonic()
    envs.step_async(ZEROS)
    wait_until(others_answered)
    gate.unlink()
    envs.step_wait(60)
    beyond, (first, _, third) = time.monotonic() - started - SLEEP, stats()
    for row in (first, third):
        assert max(row["env_seconds"], row["transport_seconds"]) <= beyond and parts(row) >= SLEEP


@pytest.mark.parametrize("link", ["direct", "remote", "v1"])
def test_no_batch_waits_for_another_after_send(open_by, link):
    stats = warmed_up(envs := open_by(link, Steady, 6, 3, env_kwargs=one_sleeps(3)))
    envs.send(ZEROS)
    envs.recv(min_envs=6)
    assert [row["waiting_seconds"] for row in stats()] == [0, 0, 0]
    assert all(row["transport_seconds"] > 0 for row in stats()) and stats()[1]["slowest_env"] == 3


@pytest.mark.parametrize("link", ["direct", "remote", "inline"])
def test_the_callers_own_work_is_not_transport(open_by, link):
    stats = warmed_up(envs := open_by(link, Steady, 6, 1))
    started = time.monotonic()
    for start, finish in ((envs.step_async, envs.step_wait), (envs.send, envs.recv)):
        start(ZEROS)
        time.sleep(SLEEP)  # The learner.
        finish()
    beyond, (row,) = time.monotonic() - started - 2 * SLEEP, stats()
    assert row["transport_seconds"] <= beyond and row["env_seconds"] + row["other_seconds"] > SLEEP


def test_chunks_subsets_and_threads_name_the_slowest_env(open_by):
    envs = open_by("remote", Steady, 6, 2, env_kwargs=one_sleeps(4), threads=2)
    envs.reset(seed=0)
    assert [row["slowest_env"] for row in envs.stats()] == [None, None]
    started = time.monotonic()
    envs.step_many(np.zeros((2, 3), int), env_ids=[5, 4, 0])
    elapsed, (quick, slow) = time.monotonic() - started, envs.stats()
    assert quick["slowest_env"] == 0 and parts(quick) >= 2 * SLEEP
    assert slow["transport_seconds"] <= elapsed - 2 * SLEEP
    assert_named(slow, 4, SLEEP / (2 * elapsed))  # Of two threads' time, in the second step.


def test_a_slow_first_step_makes_no_straggler():
    with zmqvec.make_vec(SlowToStart, 4, processes=1) as envs:
        stats = warmed_up(envs)
        for _ in range(10):
            envs.step(ZEROS[:4])
        (row,) = stats()
    others = 3 * 10 * 0.01  # What any three envs have slept since the first step.
    assert row["slowest_env_share"] <= 1 - 0.99 * others / row["env_seconds"]


def test_a_distant_workers_delay_is_its_transport_and_the_others_waiting(unlike_workers):
    with Proxy(unlike_workers["plain"].address, round_trip=SLEEP) as proxy:
        remotes = [
            zmqvec.Remote(each, num_envs=1) for each in (unlike_workers["full"].address, proxy.address)
        ]
        with zmqvec.connect(remotes, env="Steady") as envs:
            stats = warmed_up(envs)
            started = time.monotonic()
            for _ in range(STEPS):
                envs.step([0, 0])
            beyond, (near, far) = time.monotonic() - started - ASLEEP, stats()
    assert far["transport_seconds"] >= ASLEEP and far["waiting_seconds"] <= beyond
    assert parts(near) >= ASLEEP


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
