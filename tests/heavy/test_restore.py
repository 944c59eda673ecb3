"""`on_failure="restore"`: recovery from snapshots, what it does without them, and what the warnings say."""

import contextlib
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import zmqvec
from tests.support.faulty_envs import Trap
from tests.support.links import kill_runner
from tests.support.noise import user_warnings
from tests.support.reference import assert_same
from tests.support.stateful_envs import Climber, Fragile, Opaque, normalised
from tests.support.workers import TRUSTING, Worker, wait_until

ONES = np.ones(4, int)


@pytest.fixture(scope="module")
def worker():
    names = [
        f"{env.__name__}={env.__module__}:{env.__name__}" for env in (Climber, Fragile, Opaque, normalised)
    ]
    with Worker(*names, *TRUSTING) as worker:
        yield worker


@pytest.fixture
def pair(worker):
    """Return a function that opens and resets 4 envs in 2 batches, and their reference."""
    with contextlib.ExitStack() as stack:

        def pair(env, kwargs=None, mode=AutoresetMode.NEXT_STEP, on_failure="restore", **options):
            each = kwargs if isinstance(kwargs, list) else [kwargs or {}] * 4
            options |= {"env_kwargs": each, "autoreset_mode": mode, "on_failure": on_failure}
            envs = stack.enter_context(
                zmqvec.connect(worker.address, env=env.__name__, processes=2, **options)
            )
            reference = SyncVectorEnv(
                [partial(env, **own | {"trap": None}) for own in each], autoreset_mode=mode
            )
            assert_same(envs.reset(seed=0), reference.reset(seed=0))
            return envs, reference

        yield pair


def step_both(envs, reference, steps):
    for _ in range(steps):
        assert_same(envs.step(ONES), reference.step(ONES))


def total(envs, key):
    return sum(row[key] for row in envs.stats())


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_normalisers_calls_and_resets_all_survive(pair, caplog, mode, direct):
    envs, reference = pair(normalised, mode=mode, direct=direct, max_restarts=99, max_journal_mb=0.1)
    for turn in range(6):
        levels = [turn]
        for each in (envs, reference):
            each.call("promote", levels)
            each.set_attr("episodes", [turn] * 4)
            each.reset(options={"reset_mask": np.arange(4) == turn % 4, "bonus": turn})
        levels[0] = 1000  # The log must have its own copy.
        for _ in range(7 * turn):
            assert_same(envs.call("action_masks"), reference.call("action_masks"))
            step_both(envs, reference, 1)
        kill_runner(envs, turn % 2)
        step_both(envs, reference, 1)
    assert (total(envs, "restarts"), total(envs, "truncated")) == (6, 0)
    assert all("recovered from a snapshot" in each and "Lost" not in each for each in caplog.messages)


def test_global_generators_survive():
    make = partial(zmqvec.make_vec, Climber, 4, processes=2, env_kwargs={"source": "globals"})
    with make(on_failure="restore") as envs, make() as reference:
        assert_same(envs.reset(seed=0), reference.reset(seed=0))
        step_both(envs, reference, 9)
        kill_runner(envs, 0)
        step_both(envs, reference, 9)


def test_restore_clone_and_unseeded_resets_survive(pair):
    envs, _ = pair(Climber)
    twin, _ = pair(Climber, on_failure="raise")
    fresh = zmqvec.connect(envs.stats()[0]["worker"], 4, env="Climber", on_failure="restore")
    with fresh:
        fresh.reset()
        fresh.step(ONES)
        twin.restore(snapshot := fresh.snapshot())
        kill_runner(fresh, 0)
        step_both(fresh, twin, 9)
    for each in (envs, twin):
        each.restore(snapshot)
        each.clone(3, [0, 2], seed=5)
    for batch in (0, 1):
        kill_runner(envs, batch)
        step_both(envs, twin, 9)
    assert total(envs, "truncated") == 0


def test_an_episode_that_never_ends_needs_no_log_of_all_its_steps(pair):
    envs, reference = pair(Climber, {"length": 10**9}, max_journal_mb=0.02)
    step_both(envs, reference, 600)  # Their log would take 0.25 MiB.
    kill_runner(envs, 0)
    step_both(envs, reference, 3)


def test_only_an_env_that_comes_out_differently_is_truncated(worker, caplog):
    kwargs = [{"length": 5}, {"length": 5, "source": "entropy"}]
    reference = SyncVectorEnv([partial(normalised, **kwargs[0])])
    with zmqvec.connect(
        worker.address, env="normalised", env_kwargs=kwargs, processes=1, on_failure="restore"
    ) as envs:
        for each in (envs, reference):
            each.reset(seed=0)
        for step in range(20):
            if step == 8:
                kill_runner(envs, 0)
            obs, *_, infos = envs.step([1, 1])
            assert_same(obs[0], reference.step([1])[0][0])
            assert infos.get("worker_failure", np.zeros(2)).tolist() == [False, step == 8]
    (message,) = caplog.messages
    assert "1 truncated" in message and "env 1 came out differently" in message
    assert "Lost: the statistics of NormalizeReward; the statistics of NormalizeObservation" in message


def test_an_action_that_always_raises_ends_its_episode_and_no_more(pair, tmp_path):
    trap = Trap(tmp_path / "trap")
    envs, reference = pair(Climber, [{"length": 4, "trap": trap.path}] + [{"length": 4}] * 3)
    step_both(envs, reference, 6)
    trap.set("raise", 2, times=2)
    obs, _, _, truncations, _ = envs.step(ONES)
    assert truncations.tolist() == [True, False, False, False]
    assert_same(obs[1:], reference.step(ONES)[0][1:])
    kill_runner(envs, 0)
    assert envs.step(ONES)[0][0, 0] == 3  # Its count of episodes goes on.
    assert total(envs, "truncated") == 1


def test_without_snapshots_it_is_restart_with_one_warning(worker, caplog):
    with (
        user_warnings() as seen,
        zmqvec.connect(worker.address, 4, env="Opaque", processes=2, on_failure="restore") as envs,
    ):
        envs.reset(seed=0)
        envs.call("action_masks")
        kill_runner(envs, 0)
        envs.step(ONES)
        assert (total(envs, "replayed"), total(envs, "truncated")) == (0, 2)
    (warning,) = seen
    assert 'acts as "restart"' in str(warning.message) and "env.world" in str(warning.message)
    assert "Lost: any effect of the calls to `action_masks`" in caplog.text


@pytest.mark.parametrize("order", ["slow", "hang", "abort", "raise"])
def test_a_snapshot_in_trouble_fails_no_step(worker, tmp_path, order):
    (orders := tmp_path / "orders").write_text("")
    count = tmp_path / "orders.count"
    options = {"timeout": 1, "reset_timeout": 30, "max_restarts": 0, "max_journal_mb": 0.01}
    options |= {"env_kwargs": {"orders": str(orders)}, "open_timeout": 5 if order == "hang" else 60}
    reference = SyncVectorEnv([Climber])
    with (
        user_warnings() as seen,
        zmqvec.connect(worker.address, 1, env="Fragile", on_failure="restore", **options) as envs,
    ):
        assert_same(envs.reset(seed=0), reference.reset(seed=0))
        orders.write_text(order)
        taken = len(count.read_text())

        def step():
            assert_same(envs.step([1]), reference.step([1]))
            return len(count.read_text()) > taken if order == "slow" else seen

        wait_until(step)
        orders.write_text("")
        step()
    assert len(seen) == (order != "slow")


@pytest.mark.parametrize("on_failure", ["restart", "replay"])
def test_the_other_settings_say_what_was_lost_and_name_restore(pair, caplog, on_failure):
    envs, reference = pair(normalised, {"length": 4}, on_failure=on_failure)
    step_both(envs, reference, 7)
    envs.call("promote", [1])
    kill_runner(envs, 0)
    envs.step(ONES)
    (message,) = caplog.messages
    assert all(word in message for word in ("2 truncated", "NormalizeObservation", "`promote`", '"restore"'))
