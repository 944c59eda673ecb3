"""After a recovery each env is exactly what it was, or its next result has `worker_failure`."""

import contextlib

import numpy as np
import pytest

import zmqvec
from tests.support.links import kill_runner
from tests.support.noise import user_warnings
from tests.support.stateful_envs import Climber, Fragile, Opaque, Tuned
from tests.support.workers import Worker, wait_until

ONES = np.ones(4, int)
FIRST_BATCH, NOBODY = [0, 1], []


@pytest.fixture(scope="module")
def worker():
    """It offers no snapshots."""
    name = f"{Tuned.__module__}:{Tuned.__name__}"
    with Worker(name, "--allow-kwarg", "all", "--allow-attr", "all") as worker:
        yield worker


@pytest.fixture
def start(worker):
    """Return a function that opens 4 envs in 2 batches, with episodes of 2 steps."""
    with contextlib.ExitStack() as stack:

        def start(on_failure="restart", **options):
            options = {"processes": 2, "env_kwargs": {"length": 2}, "max_restarts": 99} | options
            return stack.enter_context(zmqvec.connect(worker.address, 4, on_failure=on_failure, **options))

        yield start


def flagged(infos):
    if isinstance(infos, list):
        return [env for env, info in enumerate(infos) if info.get("worker_failure")]
    assert infos.get("worker_failure", np.zeros(0, bool)).dtype == bool
    return np.flatnonzero(infos.get("worker_failure", [])).tolist()


def play(envs, steps):
    envs.reset(seed=0)
    for _ in range(steps):
        envs.step(ONES)


def by_recv(envs):
    envs.send(ONES)
    return envs.recv(min_envs=4)[4]


def by_step_many(envs):
    first, second = envs.step_many([ONES, ONES])[4]
    assert flagged(second) == NOBODY
    return first


def by_send_reset(envs):
    envs.send_reset()
    return envs.recv(min_envs=4)[4]


STEPS = [lambda envs: envs.step(ONES)[4], by_recv, by_step_many]
RESETS = [lambda envs: envs.reset(seed=1)[1], by_send_reset]


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("next_step", {"info_steps": "done", "direct": False}),
        ("next_step", {"infos": "list"}),
        ("same_step", {"info_steps": "done"}),
        ("disabled", {}),
        ("freeze", {}),
    ],
)
def test_the_next_result_of_any_kind_is_flagged_and_no_later_one(start, mode, options):
    envs = start(autoreset_mode=mode, **options)
    for steps in (1, 2):  # In an episode, and at its end.
        for ask in RESETS + (STEPS if mode != "disabled" else STEPS[:2] if steps == 1 else []):
            play(envs, steps)
            kill_runner(envs, 0)
            assert flagged(ask(envs)) == FIRST_BATCH
            assert flagged(envs.reset()[1]) == NOBODY


def test_a_flag_keeps_the_other_infos_of_its_row(start):
    envs = start(autoreset_mode="freeze", infos="list")
    play(envs, 2)
    kill_runner(envs, 0)
    assert envs.step(ONES)[4] == [{"frozen": True, "worker_failure": True}] * 2 + [{"frozen": True}] * 2


def test_a_flag_waits_for_a_result_of_its_own_env(start):
    envs = start()
    play(envs, 2)
    kill_runner(envs, 0)
    envs.get_attr("level")
    assert flagged(envs.reset(options={"reset_mask": np.arange(4) == 0})[1]) == [0]
    assert flagged(envs.step([1, 1], env_ids=[0, 2])[4]) == NOBODY
    assert flagged(envs.step(ONES)[4]) == [1]


def test_under_raise_a_reset_flags_only_a_loss_that_no_error_has_told(start):
    envs = start("raise")
    play(envs, 1)
    kill_runner(envs, 1)
    with pytest.raises(zmqvec.WorkerLostError):
        envs.step([1, 1], env_ids=[2, 3])
    kill_runner(envs, 0)
    envs.send_reset()  # The reset below drops its results, and so has their flags.
    assert flagged(envs.reset()[1]) == FIRST_BATCH
    assert flagged(envs.step(ONES)[4]) == NOBODY


@pytest.mark.parametrize("on_failure", ["restart", "replay"])
def test_before_its_first_reset_an_env_can_lose_only_what_a_call_did(start, on_failure):
    envs = start(on_failure)
    envs.set_attr("level", 5)
    envs.call("promote", [1], env_ids=[1])
    kill_runner(envs, 0)
    obs, infos = envs.reset()
    assert (obs[:, 2].tolist(), flagged(infos)) == ([5] * 4, [1])


def test_replay_flags_an_env_that_lost_what_a_call_did_in_an_earlier_episode(start):
    envs = start("replay", env_kwargs={"length": 9})
    envs.call("promote", [0], env_ids=[1])  # No digest can show this one.
    play(envs, 1)
    kill_runner(envs, 0)
    *_, truncations, infos = envs.step(ONES)
    assert (truncations.any(), flagged(infos)) == (False, [1])
    kill_runner(envs, 0)
    assert flagged(envs.step(ONES)[4]) == NOBODY


def check_truncated(envs):
    """The envs are in their first episode, which a replay could rebuild."""
    kill_runner(envs, 0)
    *_, truncations, infos = envs.step(ONES)
    assert np.flatnonzero(truncations).tolist() == flagged(infos) == FIRST_BATCH


def test_restore_truncates_on_a_worker_that_offers_no_snapshots(start):
    with user_warnings() as seen:
        envs = start("restore")
        envs.reset(seed=0)
        check_truncated(envs)
    assert "--allow-snapshots" in str(seen[0].message)


@pytest.mark.parametrize("env", [Opaque, Climber], ids=["refused", "too large"])
def test_restore_truncates_envs_that_have_no_snapshot(env):
    def make():
        made = env(length=9)
        made.table = np.random.default_rng(0).random(1 << 17)
        return made

    options = {"processes": 2, "on_failure": "restore", "max_message_mb": 1}
    with user_warnings() as seen, zmqvec.make_vec(make, 4, **options) as envs:
        play(envs, 1)
        check_truncated(envs)
    assert len(seen) == 1


@pytest.mark.parametrize("asked_by", ["caller", "client"])
def test_no_older_snapshot_is_used_once_one_has_been_refused(tmp_path, asked_by):
    orders, others = tmp_path / "orders", tmp_path / "others"
    orders.touch()
    others.touch()
    kwargs = [{"orders": str(path), "length": 10**9} for path in (orders, orders, others, others)]
    options = {"env_kwargs": kwargs, "on_failure": "restore"}
    options["max_journal_mb"] = 0.01 if asked_by == "client" else 64  # A full log brings on a snapshot.
    with (
        user_warnings() as seen,
        zmqvec.make_vec(Fragile, 4, processes=2, **options) as envs,
    ):
        play(envs, 1)
        orders.write_text("raise")
        if asked_by == "caller":
            with pytest.raises(zmqvec.ZmqVecError, match="not now"):
                envs.snapshot([0])
        else:
            wait_until(lambda: envs.step([1, 1], env_ids=FIRST_BATCH) and seen)
        check_truncated(envs)


def test_a_snapshot_makes_up_for_a_loss():
    with zmqvec.make_vec(Climber, 4, processes=2, on_failure="restart") as envs:
        play(envs, 1)
        snapshot = envs.snapshot()
        kill_runner(envs, 0)
        assert flagged(envs.restore(snapshot)[1]) == flagged(envs.step(ONES)[4]) == NOBODY
