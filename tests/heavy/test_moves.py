"""Moving envs between real workers: rebalancing, hand-over and recycling."""

import itertools
import logging
import os
import signal
import tempfile
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

import zmqvec
from tests.support.mirror import Mirror
from tests.support.operating import report
from tests.support.pool_envs import Busy, Dice, Forgetful, Leaky, Machine, machines, shares, total
from tests.support.proxy import Proxy
from tests.support.reference import MODES, assert_same
from tests.support.workers import wait_until

ENVS = ("Busy", "Leaky", "Dice", "Forgetful")
PATIENT = {"on_failure": "restore", "reset_timeout": 60, "connect_timeout": 60}

without_snapshots = pytest.mark.filterwarnings("ignore:.*cannot take a snapshot")
both_paths = pytest.mark.parametrize("direct", [True, False], ids=["direct", "tcp"])


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with machines(tmp_path_factory.mktemp("pair"), 2, envs=ENVS) as workers:
        yield workers


@pytest.fixture
def connect(stack):
    """Return a function that opens `counts` envs on each of `workers`."""

    def connect(workers, counts, env=Busy, **options):
        remotes = [zmqvec.Remote(w.address, num_envs=count) for w, count in zip(workers, counts, strict=True)]
        return stack.enter_context(zmqvec.connect(remotes, env=name_of(env), **PATIENT | options))

    return connect


@pytest.fixture
def logged(caplog):
    """Return a function that gives the client's log lines that have a word."""
    caplog.set_level(logging.INFO, "zmqvec")
    return lambda word: [record.message for record in caplog.records if word in record.message]


class Twin:
    """Steps envs beside a SyncVectorEnv of `make`, and compares every result."""

    def __init__(self, envs, make=Busy):
        self.envs, self.reference = envs, SyncVectorEnv([make] * envs.num_envs)
        self.reference.action_space.seed(0)
        assert_same(envs.reset(seed=0), self.reference.reset(seed=0))

    def step(self, count=1):
        for _ in range(count):
            actions = self.reference.action_space.sample()
            assert_same(self.envs.step(actions), self.reference.step(actions))

    def until(self, condition, what):
        return wait_until(lambda: self.step() or condition(), what, 60)


def name_of(env):
    return f"{env.__module__}:{env.__name__}"


def pids(envs):
    return {row["pid"] for row in envs.stats()}


@both_paths
def test_rebalance_evens_the_shares_and_reports_each_move_once(pair, connect, logged, direct):
    envs = connect(pair, (12, 4), direct=direct)
    twin = Twin(envs)
    moves = envs.rebalance()
    assert shares(envs, pair) == [8, 8]
    assert [move["env_ids"] for move in moves if move["to"] == pair[1].address] == [[4, 5], [10, 11]]
    assert {move["from"] for move in moves} == {pair[0].address}
    assert total(envs, "moves") == len(logged("moved")) == 2
    assert [each["kind"] for each in report(pair[1])["events"] if each["kind"] != "close"][-1] == "move"
    assert envs.rebalance() == []
    assert [env for row in envs.stats() for env in row["env_ids"]] == [*range(16)]
    assert {row["path"] for row in envs.stats()} == {"direct" if direct else "tcp"}
    twin.step(12)
    assert total(envs, "restarts") == 0


@both_paths
def test_a_move_keeps_the_times_and_counts_each_episode_once(pair, connect, direct):
    def counted():
        return np.sum([[status["episodes"], status["return_sum"]] for status in map(report, pair)], 0)

    def times():
        return np.array([total(envs, f"{part}_seconds") for part in ("env", "waiting", "transport")])

    def play(steps):
        for _ in range(steps):
            infos = recorded.step(np.ones(16, int))[4]
            if "episode" in infos:
                returns.extend(infos["episode"]["r"][infos["_episode"]])

    before, envs, returns = counted(), connect(pair, (12, 4), direct=direct), []
    recorded = RecordEpisodeStatistics(envs)
    recorded.reset(seed=0)
    play(23)
    earlier = times()
    wait_until(lambda: envs.rebalance() or play(1), "a move")
    assert (times() >= 0.999 * earlier).all()
    play(40)
    assert all(row["slowest_env"] in row["env_ids"] for row in envs.stats())
    assert returns
    assert counted() - before == pytest.approx([len(returns), sum(returns)])


@pytest.mark.parametrize(
    ("mode", "direct"), [("next_step", True), ("same_step", False), ("disabled", True), ("freeze", False)]
)
def test_a_move_in_mid_run_changes_no_result_of_any_call(pair, connect, mode, direct):
    envs = connect(pair, (12, 4), direct=direct, autoreset_mode=MODES.get(mode, mode))
    mirror = Mirror(envs, Busy, [{}] * 16, mode)
    calls = [mirror.step, mirror.send_recv, mirror.subsets, mirror.step_async]
    calls += [mirror.step_many] * (mode != "disabled")
    for call in calls:
        call()
    steps = total(envs, "steps")
    wait_until(lambda: envs.rebalance() or mirror.step(), "a move")
    assert total(envs, "steps") >= steps
    for call in (*calls, mirror.reset_finished, *calls):
        call()
    mirror.check_kept()
    assert mirror.episodes
    assert total(envs, "restarts") == 0


@both_paths
def test_envs_move_in_the_background_while_some_are_always_busy(pair, connect, direct):
    envs = connect(pair, (12, 4), direct=direct, rebalance=True)
    references = [SyncVectorEnv([Busy]) for _ in range(16)]
    envs.reset(seed=0)
    for seed, reference in enumerate(references):
        reference.reset(seed=seed)
    envs.send(np.ones(16, int), range(16))

    def turn():
        obs, rewards, *_, ids = envs.recv()
        for row, env in enumerate(ids):
            assert_same((obs[[row]], rewards[[row]]), references[env].step([1])[:2])
        envs.send(np.ones(len(ids), int), ids)

    wait_until(lambda: turn() or total(envs, "moves") >= 2, "two moves", 60)
    for _ in range(30):
        turn()
    assert total(envs, "restarts") == 0


def test_an_attribute_that_is_set_during_a_move_goes_along(pair, connect):
    envs, gains = connect(pair, (12, 4), Forgetful, rebalance=True), itertools.count(2)
    envs.reset(seed=0)

    def turn():
        envs.set_attr("gain", gain := next(gains))
        for _ in range(3):
            assert envs.get_attr("gain") == (gain,) * 16
        envs.step(np.ones(16, int))

    wait_until(lambda: turn() or total(envs, "moves") >= 2, "two moves", 60)


def test_a_far_slower_worker_is_left(pair, connect, stack):
    envs = connect(pair, (2, 2), env_kwargs={"seconds": 0.002})
    twin = Twin(envs)
    pair[1].slow_down(100)
    stack.callback(pair[1].slow_down, 1)
    twin.until(lambda: envs.rebalance() and shares(envs, pair) == [4, 0], "the slow worker to be left")
    twin.step(10)


def test_a_worker_joins_and_then_hands_over_with_no_recovery(pair, stack, tmp_path, logged):
    addresses = [pair[0].address, f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/late"]
    options = PATIENT | {"min_workers": 1, "rebalance": True, "max_restarts": 0, "direct": False}
    envs = stack.enter_context(zmqvec.connect(addresses, env=name_of(Busy), num_envs=8, **options))
    twin = Twin(envs)
    workers = pair[0], (late := stack.enter_context(Machine(tmp_path / "late", bind=addresses[1])))
    twin.until(lambda: shares(envs, workers)[1], "the new worker to get envs")
    late.process.terminate()
    twin.until(lambda: late.process.poll() is not None, "the worker to end")
    assert shares(envs, workers) == [8, 0]
    twin.until(lambda: len(envs.stats()) == 2, "the parts to be joined")
    assert total(envs, "restarts") == late.process.returncode == 0
    assert len(logged("moved")) == total(envs, "moves")


def test_a_hand_over_takes_each_envs_global_generator_along(pair, connect, stack, tmp_path):
    leaving = stack.enter_context(Machine(tmp_path / "leaving", cores=1, envs=ENVS))
    options = {"env": Dice, "rebalance": True, "max_restarts": 0}
    clients = [connect([leaving, pair[0]], (3, 1), direct=direct, **options) for direct in (True, False)]
    reference = stack.enter_context(zmqvec.make_vec(Dice, 4, processes=4))
    for envs in (*clients, reference):
        envs.reset(seed=0)

    def step():
        expected = reference.step(np.ones(4, int))[0]
        for envs in clients:
            assert_same(envs.step(np.ones(4, int))[0], expected)

    step()
    leaving.process.terminate()
    wait_until(lambda: step() or leaving.process.poll() is not None, "the worker to end", 60)
    for _ in range(10):
        step()
    for envs in clients:
        assert total(envs, "moves")
        assert total(envs, "restarts") == 0


def test_a_batch_that_draws_from_a_global_generator_is_split_and_no_result_changes(pair, connect):
    envs, still = (connect(pair, (12, 2), Dice) for _ in range(2))
    assert_same(envs.reset(seed=0), still.reset(seed=0))
    for _ in range(3):
        for _ in range(4):
            assert_same(envs.step(np.ones(14, int)), still.step(np.ones(14, int)))
        envs.rebalance()
    assert [row["env_ids"] for row in envs.stats()] != [row["env_ids"] for row in still.stats()]


def test_moves_keep_to_processes_and_to_a_workers_limits(pair, connect, stack, tmp_path):
    envs = connect(pair, (12, 4), processes=2)
    envs.reset(seed=0)
    assert envs.rebalance() == []
    small = stack.enter_context(Machine(tmp_path / "small", "--max-envs", 6))
    envs = connect([pair[0], small], (20, 2))
    twin = Twin(envs)
    envs.rebalance()
    assert shares(envs, [pair[0], small]) == [16, 6]
    twin.step(3)
    assert "no room" not in small.log


@without_snapshots
def test_envs_without_snapshots_move_only_by_force(pair, connect, stack, logged):
    envs = connect(pair, (2, 2), env_kwargs={"seconds": 0.002, "opaque": True, "length": 1000})
    twin = Twin(envs, partial(Busy, length=1000))
    pair[1].slow_down(100)
    stack.callback(pair[1].slow_down, 1)
    for _ in range(2):
        twin.step()
        assert envs.rebalance() == []
    assert len(logged("cannot be moved")) == 1
    twin.until(lambda: envs.rebalance(force=True) and shares(envs, pair) == [4, 0], "the moves")
    assert envs.step(np.ones(4, int))[4]["worker_failure"].tolist() == [False, False, True, True]
    assert (total(envs, "restarts"), total(envs, "truncated")) == (0, 2)


@pytest.mark.parametrize("mode", ["replay", "restart"])
def test_a_forced_move_is_a_recovery_that_costs_no_restart(pair, connect, stack, mode):
    envs = connect(pair, (2, 2), env_kwargs={"seconds": 0.002, "length": 1000}, on_failure=mode)
    twin = Twin(envs, partial(Busy, length=1000))
    pair[1].slow_down(100)
    stack.callback(pair[1].slow_down, 1)
    twin.until(lambda: envs.rebalance(force=True) and shares(envs, pair) == [4, 0], "the moves")
    if mode == "replay":
        twin.step(3)
    else:
        assert envs.step(np.ones(4, int))[4]["worker_failure"].tolist() == [False, False, True, True]
    assert total(envs, "restarts") == 0


def test_without_rebalance_a_far_slower_worker_gets_one_warning(pair, connect, stack, logged):
    envs = connect(pair, (2, 2), env_kwargs={"seconds": 0.002}, on_failure="raise")
    twin = Twin(envs)
    pair[1].slow_down(100)
    stack.callback(pair[1].slow_down, 1)
    twin.until(lambda: logged("slower"), "the warning")
    twin.step(3)
    (warning,) = logged("slower")
    assert pair[1].address in warning
    assert "rebalance" in warning


@without_snapshots
def test_a_leaking_runner_without_snapshots_stays_with_one_warning(pair, connect, logged):
    options = {"env_kwargs": {"megabytes": 4, "opaque": True}, "recycle_mb": 120, "processes": 1}
    envs = connect(pair[:1], [1], Leaky, **options)
    twin, runners = Twin(envs, Leaky), pids(envs)
    (warning,) = twin.until(lambda: logged("cannot be kept"), "the warning")
    twin.step(10)
    assert "env.engine" in warning and pids(envs) == runners


@pytest.mark.parametrize("path", ["tcp", "make_vec"])
def test_a_leaking_runner_is_recycled_at_no_cost_to_the_budget(pair, connect, stack, path):
    options = {"env_kwargs": {"megabytes": 4}, "recycle_mb": 120, "max_restarts": 0}
    if path == "make_vec":
        envs = stack.enter_context(
            zmqvec.make_vec(name_of(Leaky), 2, processes=1, on_failure="restore", **options)
        )
    else:
        envs = connect(pair[:1], [2], Leaky, direct=False, processes=1, **options)
    twin, runners = Twin(envs, Leaky), set()
    twin.until(lambda: runners.update(pids(envs)) or len(runners) > 2, "two recyclings")
    twin.step(10)
    assert total(envs, "restarts") == total(envs, "truncated") == 0


def test_leases_rebalancing_recycling_and_a_search_share_one_thread(pair, stack):
    def new_threads():
        """Those of look-ups end with their answer."""
        names = [each.name for each in threading.enumerate() if each not in before]
        return [name for name in names if name.startswith("zmqvec") and name != "zmqvec-lookup"]

    before, listed, silent = (
        threading.enumerate(),
        [pair[0].address],
        stack.enter_context(Proxy(pair[1].address)),
    )
    silent.refuse()
    listings = []
    pool = SimpleNamespace(keys=None, addresses=lambda: listings.append(1) or listed[:])
    options = PATIENT | {"rebalance": True, "recycle_mb": 10_000, "processes": 2}
    with zmqvec.connect(pool, 2, env=name_of(Busy), **options) as envs:
        envs.reset(seed=0)
        listed[:], listings[:] = [silent.address], []
        os.kill(envs.stats()[0]["pid"], signal.SIGKILL)
        envs.send([1], [0])
        while len(listings) < 4:
            assert not len(envs.recv(timeout=0.05)[-1])
            assert new_threads() == ["zmqvec-pool"]
        listed.append(pair[0].address)
        assert envs.recv()[-1].tolist() == [0]
    assert new_threads() == []


def test_make_vec_starts_no_background_thread_until_it_needs_one():
    before = threading.enumerate()
    with zmqvec.make_vec(name_of(Busy), 1, on_failure="restore") as envs:
        Twin(envs).step(3)
        assert "zmqvec-pool" not in [each.name for each in threading.enumerate() if each not in before]
