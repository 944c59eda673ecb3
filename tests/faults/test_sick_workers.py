"""Bad workers among good ones, with real processes. tests/unit/test_health.py has the rules over time."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import zmqvec
from tests.support.faulty_envs import Walk, ended
from tests.support.sick_envs import Ward
from tests.support.workers import wait_until


@pytest.fixture(scope="module")
def running_wards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wards")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        yield list(pool.map(lambda n: stack.enter_context(Ward(folder / str(n), "--cores", 1)), range(4)))


@pytest.fixture
def wards(running_wards):
    for ward in running_wards:
        ward.make("")
    return running_wards


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack):
    """Return a function that opens and resets Patients, and their reference."""

    def start(wards, num_envs, **options):
        workers = [ward.address if isinstance(ward, Ward) else ward for ward in wards]
        options = {"on_failure": "replay", "connect_timeout": 60, "env_kwargs": {"length": 1000}} | options
        envs = stack.enter_context(zmqvec.connect(workers, num_envs, **options))
        reference = SyncVectorEnv([lambda: Walk(length=1000)] * num_envs)
        np.testing.assert_equal(envs.reset(seed=0), reference.reset(seed=0))
        return envs, reference

    return start


def agree(envs, reference, steps=3):
    for _ in range(steps):
        actions = np.ones(envs.num_envs, np.int64)
        np.testing.assert_equal(envs.step(actions), reference.step(actions))


def homes(envs):
    return [row["worker"] for row in envs.stats()]


def kill_runners(envs, *batches):
    pids = [envs.stats()[batch]["pid"] for batch in batches]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: all(map(ended, pids)))


@pytest.mark.parametrize("sickness", ["import", "spaces", "crash", "raise"])
def test_a_batch_leaves_a_sick_worker_and_loses_nothing(wards, start, sickness):
    good, bad = wards[:2]
    envs, reference = start([good, bad], 2)
    if sickness != "raise":  # An episode whose replay raises is given up there and then.
        agree(envs, reference)
    bad.make(sickness)
    if sickness in ("import", "spaces"):
        kill_runners(envs, 1)
    agree(envs, reference)
    assert homes(envs) == [good.address] * 2
    assert bad.built == 1


def test_a_batch_leaves_a_worker_on_which_it_hangs(wards, start):
    good, bad = wards[:2]
    envs, _ = start([good, zmqvec.Remote(bad.address, timeout=0.5, reset_timeout=60)], 2, max_restarts=50)
    bad.make("hang")
    envs.step(np.ones(2, np.int64))
    assert good.built > 1


def test_under_restart_a_batch_leaves_a_worker_that_answers_all_but_real_steps(wards, start):
    good, bad = wards[:2]
    bad.make("crash")
    envs, _ = start([good, bad], 2, on_failure="restart")
    failures = sum("worker_failure" in envs.step(np.ones(2, np.int64))[4] for _ in range(10))
    assert (failures, homes(envs)) == (2, [good.address] * 2)


def test_one_kill_of_each_runner_sends_no_batch_away(wards, start):
    envs, reference = start(wards[:2], 4, processes=2)
    before = homes(envs)
    kill_runners(envs, 0, 1)
    agree(envs, reference)
    assert homes(envs) == before


@pytest.mark.parametrize("sickness", ["import", "crash"])
def test_several_bad_workers_do_not_spend_the_budget(wards, start, sickness):
    envs, _ = start(wards, 1, on_failure="restart", max_restarts=2)
    assert homes(envs) == [wards[0].address]
    good = max(wards[1:], key=lambda ward: ward.address)  # Of equal workers, the last to be tried.
    for ward in wards:
        ward.make("" if ward is good else sickness)
    kill_runners(envs, 0)
    for _ in range(20):
        envs.step(np.ones(1, np.int64))
    assert homes(envs) == [good.address]
    assert all(ward.built for ward in wards)


@pytest.mark.parametrize("sickness", ["import", "crash"])
def test_an_env_that_fails_everywhere_raises_and_a_reset_uses_the_least_bad(wards, start, sickness):
    envs, reference = start(wards[:2], 1, on_failure="restart", max_restarts=2)
    for ward in wards:
        ward.make(sickness)
    kill_runners(envs, 0)
    with pytest.raises(zmqvec.ZmqVecError, match="max_restarts=2 is spent"):
        for _ in range(20):
            envs.step(np.ones(1, np.int64))
    for ward in wards:
        ward.make("")
    np.testing.assert_equal(envs.reset(seed=1), reference.reset(seed=1))
    agree(envs, reference)
